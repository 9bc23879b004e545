"""R's data frames, and Bioconductor's, as tables with the types that an h5ad can hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique
from rdata.parser import RObjectType

from unbraid.io.r._values import RValue


def is_frame(value: RValue) -> bool:
    """Whether the value is a data frame of any kind: plain, a tibble, a data.table or a `DataFrame`."""
    return "data.frame" in value.classes or bool(value["listData"] and value["nrows"])


def row_names(frame: RValue) -> list[str]:
    """Return the names of a data frame's rows, or none if it only numbers them."""
    names = (frame["rownames"] or frame["row.names"]).texts()
    # R stores the numbers 1 to n as a gap and the count.
    return [] if names[:1] == [None] and len(names) == 2 else [name or "" for name in names]


def to_frame(frame: RValue, index: Sequence[str] | None = None) -> pd.DataFrame:
    """Convert a data frame, with its text as categories. `index` replaces the names of its rows."""
    columns = list(columns_of(frame))
    headings = make_index_unique(pd.Index([heading.replace("/", "_") for heading, _ in columns], dtype=object), ".")
    rows = pd.Index(list(row_names(frame) if index is None else index), dtype=object)
    table = {heading: _storable(column) for heading, (_, column) in zip(headings, columns, strict=True)}
    return pd.DataFrame(table, rows if len(rows) else None)


def columns_of(frame: RValue) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the headings and columns of a data frame. One that holds a table is spread out, as R prints it."""
    for heading, column in (frame["listData"] or frame).pairs():
        if is_frame(column):
            yield from ((f"{heading}.{inner}", values) for inner, values in columns_of(column))
        elif column.is_vector and len(column["dim"].names()) == 2:
            yield from _matrix_columns(column, heading)
        elif (values := to_vector(column)) is not None:
            yield heading, values


def to_vector(value: RValue) -> np.ndarray | None:
    """Convert a vector to numbers with NaN, or to text with None. A list of longer vectors gives nothing."""
    classes = value.classes
    if "Rle" in classes:
        return np.repeat(np.asarray(to_vector(value["values"])), value["lengths"].numbers())
    if value.kind is RObjectType.VEC:
        cells = [to_vector(item) for _, item in value.pairs()]
        single = [cell for cell in cells if cell is not None and len(cell) == 1]
        return np.concatenate(single) if cells and len(single) == len(cells) and "POSIXlt" not in classes else None
    if not value.is_numeric:
        return np.array(value.texts(), object) if value.is_vector else None
    numbers = value.numbers()
    if "factor" in classes:
        return _labelled(numbers - 1, value["levels"].texts())
    if value.kind is RObjectType.LGL:
        return _labelled(numbers, ["False", "True"])
    if "Date" in classes or "POSIXct" in classes:
        times = pd.to_datetime(numbers, unit="D" if "Date" in classes else "s", errors="coerce")
        return np.where(times.isna(), np.array(None), times.astype(str))
    if "integer64" in classes:
        whole = numbers.view(np.int64)
        return np.where(whole == np.iinfo(np.int64).min, np.nan, whole)
    return numbers


def _labelled(codes: np.ndarray, labels: Sequence[str | None]) -> np.ndarray:
    return np.array([*labels, None], object)[np.nan_to_num(codes, nan=-1).astype(int)]


def _matrix_columns(matrix: RValue, heading: str) -> Iterator[tuple[str, np.ndarray]]:
    n_rows, n_columns = map(int, matrix["dim"].numbers())
    names = [axis.names() for _, axis in matrix["dimnames"].pairs()][1:]
    columns = np.asarray(to_vector(matrix)).reshape(n_columns, n_rows)
    for number, column in enumerate(columns):
        name = names[0][number] if names and names[0] else number + 1
        yield heading if n_columns == 1 else f"{heading}.{name}", column


def _storable(column: np.ndarray) -> Any:
    if column.dtype.kind in "iuf":
        return column.astype(np.promote_types(column.dtype, np.int64))
    return pd.Categorical([None if pd.isna(label) else str(label) for label in column])
