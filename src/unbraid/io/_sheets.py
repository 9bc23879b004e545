"""Sample sheets."""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, count
from os import PathLike
from pathlib import Path

import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid.io._grid import Grid, clean, read_grid
from unbraid.io._join import merge_runs
from unbraid.io._names import SAMPLE_HEADINGS, fold
from unbraid.io._notes import Notes
from unbraid.io._numbers import DecimalMark, is_missing, is_number
from unbraid.io._table import Table, split_header


def read_samples(path: str | PathLike[str], *, decimal: DecimalMark | None = None) -> pd.DataFrame:
    r"""Read a sample sheet.

    Parameters
    ----------
    path
        A table with a row for each sample or run, a GEO series matrix, a cBioPortal clinical file, or a data frame
        saved by R. The names are in the column headed ``sample``, ``sample_id`` or ``sample_name``, or else in the
        first.
    decimal
        The decimal mark, for a sheet whose numbers leave it open.

    Returns
    -------
    The other columns, indexed by sample. Columns of numbers are numeric, and the rest categorical.

    Examples
    --------
    >>> _ = Path("samples.csv").write_text("sample;group;dose\na;control;0\nb;treated;2,5")
    >>> ub.io.read_samples("samples.csv")
         group  dose
    a  control   0.0
    b  treated   2.5
    """
    notes = Notes()
    return merge_runs(load_sheet(path, decimal, notes), notes)


def load_sheet(
    source: str | PathLike[str] | pd.DataFrame,
    decimal: DecimalMark | None,
    notes: Notes,
    keys: frozenset[str] = SAMPLE_HEADINGS,
) -> pd.DataFrame:
    """Give a file or a DataFrame the form that `read_samples` returns, but with every row of a repeated name."""
    sheet = _from_frame(source) if isinstance(source, pd.DataFrame) else _from_file(Path(source), keys, decimal, notes)
    for column in sheet.columns:
        if pd.api.types.is_string_dtype(sheet[column].dtype) or sheet[column].dtype.kind in "Mm":
            sheet[column] = _labels(sheet[column], notes)
    # h5ad takes a slash in a column's name for a subfolder.
    for column in [column for column in sheet.columns if "/" in column]:
        notes.warn(f"Renamed the sheet's column {column!r} to {column.replace('/', '_')!r}, so that it can be saved.")
    return sheet.rename(columns=lambda column: column.replace("/", "_"))


def _from_file(path: Path, keys: frozenset[str], decimal: DecimalMark | None, notes: Notes) -> pd.DataFrame:
    grid = read_grid(path.expanduser(), notes)
    table = _characteristics(grid) if grid.metadata else split_header(grid, keys, notes)
    key = table.key_column(keys)
    columns = table.other_columns(key)
    if fold(table.headings[key]) == "sourcename":  # ArrayExpress repeats headings such as "Protocol REF".
        columns = sorted({table.headings[column]: column for column in reversed(columns)}.values())
    index, headings = table.names(key, "sample", unique=False), table.column_names(columns, "column")
    values = {h: _column(table, c, decimal, notes).array for h, c in zip(headings, columns, strict=True)}
    return pd.DataFrame(values, index)


def _characteristics(grid: Grid) -> Table:
    """Turn the metadata of a GEO series matrix into a row for each sample."""
    fields: dict[str, dict[int, str]] = defaultdict(dict)
    for label, *cells in grid.metadata:
        label = label.removeprefix("!Sample_").removesuffix("_ch1")
        wanted = label in ("title", "geo_accession", "source_name", "description", "characteristics")
        for sample, cell in enumerate(cells if wanted else (), 1):
            # A line may hold different characteristics for different samples, and a heading may recur.
            keyed = ":" in cell and (label == "characteristics" or cell.startswith("Library name:"))
            heading, value = map(str.strip, cell.split(":", 1)) if keyed else (label, cell)
            numbered = chain([heading], (f"{heading}_{n}" for n in count(2)))
            if cell:
                fields[next(name for name in numbered if sample not in fields[name])][sample] = value
    accessions = fields.get("geo_accession") or dict(enumerate(grid.cells.iloc[0, 1:], 1))
    body = pd.DataFrame({"": accessions} | fields, dtype=object).sort_index().fillna("")
    headings = dict(enumerate(body.columns, 1))
    return Table(replace(grid, points_are_decimal=True), headings, body.set_axis(list(headings), axis=1))


def _column(table: Table, column: int, decimal: DecimalMark | None, notes: Notes) -> pd.Series:
    cells = table.body[column]
    given = cells[~cells.map(is_missing)]
    text = given[[not is_number(cell) for cell in given]]
    # Leading zeros mark identifiers: as numbers, donors 01 and 1 would be one.
    if text.empty and not any(re.match(r"0\d", cell) for cell in given):
        numbers = pd.Series(table.numbers([column], decimal, blanks=True)[:, 0])
        if cells[(numbers % 1 > 0).to_numpy()].nunique() > numbers[numbers % 1 > 0].nunique():
            notes.warn(
                f"The sheet's column {table.headings[column]!r} spells one number in two ways, as in 1.1 and 1.10. "
                "They were read as equal. If they are different labels, start them with a letter."
            )
        if not (numbers.abs() > 2**53).any():
            return numbers.astype("int64") if (numbers % 1 == 0).all() else numbers
    elif 0 < len(text) < len(given) / 2:
        notes.warn(
            f"{table.place(text.index[0], column)}: {text.iloc[0]!r} is not a number, so the column was read as "
            "labels. If it is a quantity, correct the cell or leave it blank."
        )
    return given.reindex(cells.index)


def _from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    sheet = frame.rename(columns=lambda column: clean(str(column)))
    if sheet.columns.has_duplicates:
        raise InputError(
            f"The sheet repeats the column {examples(sheet.columns[sheet.columns.duplicated()])}. Rename one."
        )
    if sheet.index.name is None and pd.api.types.is_integer_dtype(sheet.index):
        # Row numbers, unless no column could hold the names.
        keys = [column for column in sheet.columns if fold(column) in SAMPLE_HEADINGS]
        if keys := keys or [column for column in sheet.columns[:1] if isinstance(sheet.index, pd.RangeIndex)]:
            sheet = sheet.set_index(keys[0])
    sheet.index = pd.Index([clean(str(name)) for name in sheet.index])
    return sheet.infer_objects()


def _labels(column: pd.Series, notes: Notes) -> pd.Series:
    """Make categories, with one spelling for labels that differ in case or a full stop."""
    labels = column.map(lambda label: clean(str(label)) or None, na_action="ignore")
    counts = Counter(labels.dropna())
    alike = defaultdict(list)
    for label in counts:
        alike[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(label)
    for plain, spellings in alike.items():
        # Ties go to the plainest spelling, whatever the order of the rows.
        commonest, *others = sorted(spellings, key=lambda s: (-counts[s], len(s), not s.isascii(), s.swapcase()))
        # In a short label the case may be the meaning, as in the genotypes Aa and aa.
        if others and len(plain) <= 2:
            notes.warn(
                f"The sheet's column {column.name!r} has {examples([commonest, *others])}, which were kept apart. "
                "If they mean the same, spell them alike."
            )
        elif others:
            notes.warn(f"Read {examples(others)} as {commonest!r} in the sheet's column {column.name!r}.")
            labels = labels.mask(labels.isin(others), commonest)
    return labels.astype("category")
