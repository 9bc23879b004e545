"""A folder with a file for each sample."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._limits import require_bulk_size, require_memory
from unbraid.io._expression_tables import Expression, Options, read_expression
from unbraid.io._grid import clean
from unbraid.io._names import sample_of_file
from unbraid.io._notes import Notes

# The first kind that the folder holds is the one that is read.
_KINDS = [
    re.compile(rf"({ending})(\.gz)?$", re.IGNORECASE)
    for ending in (
        r"quant\.genes\.sf",
        r"\.sf",
        r"genes\.results",
        r"isoforms\.results",
        r"abundance\.tsv",
        r"ReadsPerGene\.out\.tab",
        r"star_(gene_)?counts\.tsv",
        r"htseq[._]counts(\.txt)?",
        r"\.FPKM\.txt",
        r"\.FPKM-UQ\.txt",
        r"\.(txt|tsv|csv|tab|counts?|htseq|gct|xlsx?)",
    )
]
_NOT_COUNTS = re.compile(
    r"^(gdc_)?(manifest|annotations?|clinical|sample.?sheet|readme|md5(sums?)?)\b|^gdc_manifest", re.IGNORECASE
)


def read_folder(
    folder: Path, sheet: Path | None, mentioned: Collection[str], options: Options, notes: Notes
) -> Expression:
    """Join the files in a folder, or else in its subfolders, by name. `mentioned` is every text in the sheet."""
    files = _sample_files(folder, sheet, notes)
    if options.limited:
        require_bulk_size(len(files), 0)
    # GDC's sheet knows a file by its File ID, which is the name of its folder.
    parents = [file.parent.name for file in files]
    by_folder = len(set(parents)) == len(files) and any(name in mentioned for name in parents)
    by_folder &= not any(sample_of_file(str(file)) in options.listed for file in files)
    first, first_name = _read_sample(files[0], options, notes), files[0].relative_to(folder)
    genes, shape = first.var.index, (len(files), len(first.var))
    require_memory(16 * shape[0] * shape[1], f"Reading {folder.name}", "Keep fewer samples.")
    values, lengths = np.empty(shape), None if first.lengths is None else np.empty(shape)
    samples: dict[str, Path] = {}
    for row, file in enumerate(files):
        part, name = _read_sample(file, options, notes) if row else first, file.relative_to(folder)
        # A heading that the sheet lists outranks the file's name.
        sample = part.samples[0]
        if sample not in options.listed:
            sample = clean(file.parent.name if by_folder else sample_of_file(str(file.absolute())))
        if sample in samples:
            raise InputError(f"{samples[sample]} and {name} are both the sample {sample!r}. Rename or remove one.")
        samples[sample] = name
        if (part.layout, part.unit) != (first.layout, first.unit):
            raise InputError(
                f"{first_name} is {first.layout} ({first.unit or 'no unit'}), but {name} is {part.layout} "
                f"({part.unit or 'no unit'}). Keep files of one kind in the folder; for STAR, `strand` sets the column."
            )
        column = pd.Series(part.values[0], part.var.index)
        if not column.index.equals(genes):
            if (odd := genes.symmetric_difference(column.index)).size:
                raise InputError(
                    f"{first_name} and {name} list different genes: only one has {examples(odd, 3)}. "
                    "Count every sample against one annotation, and check that no file was cut short."
                )
            # A repeated name is summed later, so its whole total goes to its first row.
            column = column.groupby(level=0).sum().reindex(genes).where(~genes.duplicated(), 0)
        values[row] = column
        if lengths is not None and part.lengths is not None:
            length = pd.Series(part.lengths[0], part.var.index)
            lengths[row] = length[~length.index.duplicated()].reindex(genes)
        else:
            lengths = None
    layout = f"a folder of files, each {first.layout}"
    return Expression(values, pd.Index(list(samples)), first.var, layout, first.unit, lengths)


def _read_sample(file: Path, options: Options, notes: Notes) -> Expression:
    try:
        part = read_expression(file, options, notes)
    except InputError as error:
        raise InputError(f"In the folder {str(file.parent)!r}: {error}") from error
    if len(part.samples) > 1:
        raise InputError(f"{file.name} holds several samples. Give that file alone, or move it out of the folder.")
    return part


def _sample_files(folder: Path, sheet: Path | None, notes: Notes) -> list[Path]:
    files = [
        file
        for file in sorted([*folder.glob("*"), *folder.glob("*/*"), *folder.glob("*/*/*")])
        if file.is_file()
        and not any(part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(folder).parts)
        and not (sheet and file.samefile(sheet))
    ]
    for kind in _KINDS:
        if chosen := [file for file in files if kind.search(file.name) and not _NOT_COUNTS.search(file.name)]:
            break
    else:
        raise InputError(
            f"The folder {str(folder)!r} holds no count files. Give the folder that has one for each sample."
        )
    depth = min(len(file.parts) for file in chosen)
    chosen = [file for file in chosen if len(file.parts) == depth]
    if unread := [file.relative_to(folder) for file in sorted(set(files) - set(chosen))]:
        notes.append(f"Did not read the folder's other files: {examples(unread)}.")
    siblings = chosen[0].parent.parent.glob("[!.]*") if chosen[0].parent != folder else ()
    subfolders = {sub for sub in siblings if sub.is_dir()}
    if lacking := sorted(subfolders - {file.parent for file in chosen}):
        names = examples((sub.name for sub in lacking), 20)
        notes.warn(f"Found no file like {chosen[0].name} in the subfolders {names}.")
    return chosen
