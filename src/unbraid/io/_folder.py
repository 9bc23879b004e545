"""A folder with a file for each sample."""

import re
from pathlib import Path

import pandas as pd

from unbraid._core._checks import InputError, examples
from unbraid.io._formats import Expression, Options, read_expression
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
        r"\.(txt|tsv|csv|tab|counts?|htseq|gct|xlsx)",
    )
]


def read_folder(folder: Path, sheet: Path | None, options: Options, notes: Notes) -> Expression:
    """Join the files in a folder, or else in its subfolders, in the order of their names."""
    parts: dict[Path, Expression] = {}
    samples: dict[str, Path] = {}
    for file in _sample_files(folder, sheet, notes):
        name = file.relative_to(folder)
        try:
            part = read_expression(file, options, notes)
        except InputError as error:
            raise InputError(f"In the folder {str(file.parent)!r}: {error}") from error
        if part.values.shape[1] > 1:
            raise InputError(f"{name} holds several samples. Give that file alone, or move it out of the folder.")
        # A heading that the sheet lists outranks the file's name.
        heading = part.values.columns[0]
        sample = heading if heading in options.listed else clean(sample_of_file(str(file.absolute())))
        if sample in samples:
            raise InputError(f"{samples[sample]} and {name} are both the sample {sample!r}. Rename or remove one.")
        parts[name], samples[sample] = part, name

    first_name, first = next(iter(parts.items()))
    genes = first.values.index
    columns = {}
    for sample, name in samples.items():
        part = parts[name]
        if (part.layout, part.unit) != (first.layout, first.unit):
            raise InputError(
                f"{first_name} is {first.layout} ({first.unit or 'no unit'}), but {name} is {part.layout} "
                f"({part.unit or 'no unit'}). Keep files of one kind in the folder; for STAR, `strand` sets the column."
            )
        values = part.values.iloc[:, 0]
        if not values.index.equals(genes):
            if (odd := genes.symmetric_difference(values.index)).size:
                raise InputError(
                    f"{first_name} and {name} list different genes: only one has {examples(odd, 3)}. "
                    "Count every sample against one annotation, and check that no file was cut short."
                )
            # A repeated name is summed later, so its whole total goes to its first row.
            values = values.groupby(level=0).sum().reindex(genes).where(~genes.duplicated(), 0)
        columns[sample] = values.to_numpy()
    return Expression(pd.DataFrame(columns, genes), first.var, f"a folder of files, each {first.layout}", first.unit)


def _sample_files(folder: Path, sheet: Path | None, notes: Notes) -> list[Path]:
    files = [
        file
        for file in sorted([*folder.glob("*"), *folder.glob("*/*")])
        if file.is_file()
        and not any(part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(folder).parts)
        and not (sheet and file.samefile(sheet))
    ]
    for kind in _KINDS:
        if chosen := [file for file in files if kind.search(file.name)]:
            break
    else:
        raise InputError(
            f"The folder {str(folder)!r} holds no count files. Give the folder that has one for each sample."
        )
    chosen = [file for file in chosen if file.parent == folder] or chosen
    if unread := [file.relative_to(folder) for file in files if file not in chosen]:
        notes.append(f"Did not read the folder's other files: {examples(unread)}.")
    subfolders = {sub for sub in folder.glob("[!.]*") if sub.is_dir()}
    if chosen[0].parent != folder and (lacking := sorted(subfolders - {file.parent for file in chosen})):
        names = examples((sub.name for sub in lacking), 20)
        notes.warn(f"Found no file like {chosen[0].name} in the subfolders {names}.")
    return chosen
