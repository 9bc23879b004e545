"""A table of labels, joined to cells by their barcodes."""

import re
from itertools import islice
from os import PathLike
from pathlib import Path

import pandas as pd
from anndata import AnnData
from mudata import MuData

from unbraid._runtime._checks import InputError, examples
from unbraid.io._names import BARCODE_HEADINGS, is_r_file
from unbraid.io._notes import Notes
from unbraid.io._sheets import load_sheet
from unbraid.io._text import read_lines
from unbraid.io._workbooks import WORKBOOKS

_TABLE = re.compile(r"(?!\.|~\$|.*(features|genes)\.).*\.(csv|tsv|txt)(\.gz)?", re.IGNORECASE)
_LABELS = re.compile(r"label|meta|annot|cell.?type|cluster|ident", re.IGNORECASE)


def add_labels(
    cells: AnnData | MuData, labels: str | PathLike[str] | pd.DataFrame | None, path: Path, notes: Notes
) -> AnnData | MuData:
    """Join the given table, or else the one near `path` that lists the cells, and keep the cells that it has."""
    if labels is None and (labels := _find(path, cells.obs_names, notes)) is None:
        return cells
    table = load_sheet(labels, None, notes, BARCODE_HEADINGS)
    columns = [table.index, *(pd.Index(column.astype(str)) for _, column in table.items())]
    # Tools drop Cell Ranger's ending, and R turns it into `.1`.
    ours = _stems(cells.obs_names)
    names = max(map(_stems, columns), key=lambda column: column.isin(ours).sum())
    if not (kept := ours.isin(names)).any():
        raise InputError(
            f"The labels name none of the cells. They have {examples(table.index)}, and the cells are "
            f"{examples(cells.obs_names)}. Use the same barcodes, with the same prefix."
        )
    if isinstance(labels, str | PathLike) and _is_text(Path(labels)):
        first_line = next(read_lines(Path(labels).expanduser(), Notes()))
        if _words(first_line).isin(ours[~kept]).any():
            raise InputError(f"{Path(labels).name} starts with a barcode. Add a header, such as 'barcode,cell_type'.")
    if (repeated := names[names.duplicated() & names.isin(ours)]).size:
        raise InputError(f"The labels have several rows for {examples(repeated)}. Keep the rows of this sample only.")
    joined = table.set_axis(names).loc[ours[kept]].set_axis(cells.obs_names[kept])
    if not kept.all():
        notes.warn(f"Left out {(~kept).sum():,} of {len(kept):,} cells, which the labels do not list.")
        cells = cells[kept].to_memory(copy=True) if isinstance(cells, AnnData) else cells[kept].copy()
    for key, column in joined.items():
        cells.obs[key] = column.cat.remove_unused_categories() if column.dtype == "category" else column
    return cells


def _is_text(path: Path) -> bool:
    return path.suffix.lower() not in WORKBOOKS and not is_r_file(path)


def _stems(barcodes: pd.Index) -> pd.Index:
    return barcodes.str.replace(r"[-.]1$", "", regex=True)


def _words(line: str) -> pd.Index:
    return _stems(pd.Index(re.findall(r'[^\s,;"]+', line), dtype=object))


def _find(path: Path, barcodes: pd.Index, notes: Notes) -> Path | None:
    path, known = path.absolute(), set(_stems(barcodes))
    path = path.parent if ".mtx" in path.suffixes else path
    beside = [file for file in path.parent.iterdir() if _LABELS.search(file.name) and file != path]
    near = [*path.glob("*"), *path.glob("filtered*/*"), *beside]

    def lists_them(file: Path) -> bool:
        # Barcodes recur between samples by chance, but not in most rows.
        rows = [_words(line) for line in islice(read_lines(file, Notes()), 200)]
        return 2 * sum(len(row) > 1 and not known.isdisjoint(row) for row in rows) >= len(rows) > 0

    found = sorted(file for file in near if _TABLE.fullmatch(file.name) and file.is_file() and lists_them(file))
    if len(found) > 1:
        raise InputError(
            f"{examples(f.name for f in found)} all label the cells of {path.name}. Keep one, or name it as `labels`."
        )
    if found:
        notes.append(f"Took the labels of {path.name} from {found[0].name}.")
    return found[0] if found else None
