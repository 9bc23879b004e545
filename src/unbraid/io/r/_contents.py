"""What a file of R's holds: an experiment with matrices of expression, or a table."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._limits import require_memory
from unbraid.io._notes import Notes, repeats_allowed
from unbraid.io._numbers import number_text
from unbraid.io._scverse import library_errors
from unbraid.io.r._bioconductor import expression_set, has_counts, list_of_counts, summarized_experiment
from unbraid.io.r._frames import columns_of, is_frame, row_names, to_vector
from unbraid.io.r._matrices import PLAIN_MATRIX, Experiment, is_matrix, plain_matrix
from unbraid.io.r._serialized import read_objects
from unbraid.io.r._seurat import seurat
from unbraid.io.r._values import RValue

# For each unit, what Seurat, Bioconductor, TCGAbiolinks, recount3 and tximport call its matrix.
_MATRIX_NAMES = {
    "counts": ("counts", "unstranded", "raw_counts", "count", "raw_count", "htseq - counts"),
    "tpm": ("tpm", "tpm_unstrand", "abundance"),
    "fpkm": ("fpkm", "rpkm", "fpkm_unstrand"),
    "cpm": ("cpm",),
}
# Classes that look like expression and are not, with what they hold and what to save in their place.
_NOT_READ = {
    "DESeqTransform": ("logged values", "the DESeqDataSet that it came from: `saveRDS(dds, 'exported.rds')`"),
    "DESeqResults": ("results of tests", "the DESeqDataSet that it came from: `saveRDS(dds, 'exported.rds')`"),
    "EList": ("logged values", "the DGEList that it came from, or for arrays run `saveRDS(2^x$E, 'exported.rds')`"),
    "seurat": ("the layout of Seurat 2", "it anew: `saveRDS(Seurat::UpdateSeuratObject(x), 'exported.rds')`"),
    "MultiAssayExperiment": ("several experiments", "one: `saveRDS(getWithColData(x, 1), 'exported.rds')`"),
}

_BLOCK_ROWS = 500

Columns = list[tuple[str, np.ndarray]]
"""A table as its headings and columns. Names of rows are the first column, with an empty heading."""


def read_contents(path: Path, notes: Notes) -> Experiment | Columns:
    """Read the one data object of an `.rds` or `.RData` file."""
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}. Check the name and the folder.")
    with _naming(path):
        stored = _the_object(read_objects(path), notes)
        if known := next((name for name in stored.classes if name in _NOT_READ), None):
            holds, remedy = _NOT_READ[known]
            raise InputError(f"The {known} object has {holds}, which are not read. In R, save {remedy}.")
        if stored["assays"] and stored["meta.data"]:
            return seurat(stored, notes)
        if stored["assays"] and stored["colData"]:
            return summarized_experiment(stored)
        if stored["assayData"]:
            return expression_set(stored)
        if is_frame(stored):
            return _with_names(row_names(stored), list(columns_of(stored)))
        if has_counts(stored):
            return list_of_counts(stored)
        if is_matrix(stored):
            return plain_matrix(stored)
        if stored.is_vector and stored["names"]:
            return _with_names(stored["names"].names(), [("value", np.asarray(to_vector(stored)))])
        raise InputError(_why_unread(stored))


def read_matrix(
    experiment: Experiment, path: Path, notes: Notes, *, layer: str | None = None, unit: str | None = None
) -> AnnData:
    """Read the matrix `layer`, or the one of that `unit`, or else the counts.

    The unit is in `uns` if the object vouches for it. A name such as "counts" does not: any values are put there.
    """
    matrices = experiment.matrices
    if not matrices:
        raise InputError(f"{path.name} holds no counts. Save the object as it was before they were removed.")
    if layer not in (None, "X", *matrices):
        raise InputError(f"{path.name} has no layer {layer!r}. Choose from {examples(matrices, 20)}.")
    with _naming(path):
        name = layer if layer in matrices else _named_for(unit, matrices) or _named_for("counts", matrices)
        name = name or _likeliest_counts(experiment)
        data = matrices[name]()
    if len(matrices) > 1 and name != "counts":
        notes.append(f"Took the values of {path.name} from {name!r}.")
    if named := next((key for key in ("tpm", "fpkm", "cpm") if name.lower() in _MATRIX_NAMES[key]), None):
        data.uns["unit"] = named
    elif name == "counts" and {"abundance", "length"} <= set(matrices):  # tximport's, which have decimals.
        data.uns["unit"] = "counts"
    return data


def as_columns(contents: Experiment | Columns, path: Path) -> Columns:
    """Return the table in a file: a data frame or a matrix, or else the annotations of an experiment's samples."""
    if not isinstance(contents, Experiment):
        return contents
    table = contents.obs
    if contents.kind == PLAIN_MATRIX:
        data = read_matrix(contents, path, Notes())
        require_memory(16 * data.n_obs * data.n_vars, f"Reading {path.name}", "Check that it is the right file.")
        table = data.to_df().T
    return _with_names(table.index.tolist(), [(str(name), np.asarray(column)) for name, column in table.items()])


def text_rows(columns: Columns) -> Iterator[tuple[int, list[str]]]:
    """Yield the numbered rows that `write.csv` would, so that a table means the same in either file."""
    yield 1, [heading for heading, _ in columns]
    n_rows = len(columns[0][1]) if columns else 0
    for start in range(0, n_rows, _BLOCK_ROWS):
        texts = [_as_text(column[start : start + _BLOCK_ROWS]) for _, column in columns]
        yield from enumerate(map(list, zip(*texts, strict=True)), start=start + 2)


def _as_text(column: np.ndarray) -> list[str]:
    codes, values = pd.factorize(column)
    texts = [value if isinstance(value, str) else number_text(value).removesuffix(".0") for value in values.tolist()]
    return np.array([*texts, "NA"], object)[codes].tolist()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Name the file in the errors that speak of its object."""
    try:
        with library_errors(path), repeats_allowed():
            yield
    except InputError as error:
        if path.name in str(error):
            raise
        raise InputError(f"{path.name}: {error}") from error


def _the_object(objects: dict[str, RValue], notes: Notes) -> RValue:
    """Pass over the functions and settings of a workspace, and open a list of one item, as GEOquery returns."""
    data = {name: value for name, value in objects.items() if _may_be_data(value)} or objects
    if len(data) != 1:
        raise InputError(
            f"The file holds {len(data)} objects with data ({examples(data, 10)}). In R, load it and save the one "
            f"that you mean, as with `saveRDS({next(iter(data), 'x')}, 'exported.rds')`."
        )
    ((name, stored),) = data.items()
    if len(objects) > 1:
        notes.append(f"Read the object {name!r}, and not {examples(other for other in objects if other != name)}.")
    items = [] if stored.classes else list(stored.items.values())
    return items[0] if len(items) == 1 and _may_be_data(items[0]) else stored


def _may_be_data(value: RValue) -> bool:
    is_container = bool(value["assays"] or value["assayData"]) or has_counts(value)
    return is_container or is_frame(value) or is_matrix(value)


def _why_unread(stored: RValue) -> str:
    parts = [] if stored.classes else [name for name, item in stored.pairs() if _may_be_data(item)]
    if parts:
        first = parts[0] if parts[0].isdecimal() else repr(parts[0])
        return (
            f"The file holds a list of several objects ({examples(parts, 10)}). In R, with the list as `x`, save one "
            f"with `saveRDS(x[[{first}]], 'exported.rds')`, or join Seurat objects with `merge(x[[1]], x[-1])`."
        )
    kind = f"an object of the class {stored.classes[0]!r}" if stored.classes else "no data frame or matrix of numbers"
    return (
        f"The file holds {kind}, and so nothing that is read. In R, make a numeric matrix `counts`, with genes as its "
        "row names, and run `saveRDS(counts, 'exported.rds')`."
    )


def _with_names(names: Sequence[str], columns: Columns) -> Columns:
    return [("", np.array(names, object)), *columns] if len(names) else columns


def _named_for(unit: str | None, names: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in names}
    return next((by_lower_case[name] for name in _MATRIX_NAMES.get(unit or "", ()) if name in by_lower_case), None)


def _likeliest_counts(experiment: Experiment) -> str:
    """Among matrices with unknown names, take the first of whole numbers, or else the first."""
    names = list(experiment.matrices)
    # Seurat's other assays follow its layers, and are of other features.
    if len(names) > 1 and "Seurat" not in experiment.kind:
        for name in names:
            values = experiment.matrices[name]().X
            if not ((values.data if sparse.issparse(values) else values) % 1).any():
                return name
    return names[0]
