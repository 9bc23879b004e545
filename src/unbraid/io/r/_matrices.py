"""R's matrices, dense or sparse, which have genes in rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError
from unbraid.io.r._frames import columns_of, is_frame
from unbraid.io.r._values import RValue

PLAIN_MATRIX = "a matrix"


@dataclass(frozen=True)
class Experiment:
    """An object that holds matrices of expression.

    Attributes
    ----------
    kind
        What it is, for messages.
    matrices
        By its name, the function that reads each matrix, with its annotations.
    obs
        The annotations of the samples or cells.
    """

    kind: str
    matrices: Mapping[str, Callable[[], AnnData]]
    obs: pd.DataFrame


def is_matrix(value: RValue) -> bool:
    """Whether the value is a plain matrix of numbers, or one of the package Matrix."""
    return bool(value["Dim"] and value["Dimnames"]) or (value.is_numeric and len(value["dim"].names()) == 2)


def dimnames(matrix: RValue) -> tuple[list[str], list[str]]:
    """Return the names of the rows and of the columns. Either may be empty."""
    names = [axis.names() for _, axis in (matrix["Dimnames"] or matrix["dimnames"]).pairs()]
    return (names[0], names[1]) if names else ([], [])


def transposed(matrix: RValue, export: str) -> Any:
    """Convert to columns × rows, dense or CSR. `export` is the R code for the matrix, within the object `x`."""
    kind = "".join(matrix.classes[:1])
    if is_frame(matrix):
        return np.array([column for _, column in columns_of(matrix)], float)
    if matrix.is_numeric and is_matrix(matrix):
        return matrix.numbers().reshape(matrix["dim"].numbers()[::-1])
    if kind not in ("dgCMatrix", "dgRMatrix", "dgTMatrix", "dgeMatrix"):
        raise InputError(
            f"The values are in a {kind or 'form'} that is not read; it may keep them on disk. In R, with the object "
            f"as `x`, run `{export} <- as({export}, 'dgCMatrix')`, and save it again."
        )
    shape = tuple(matrix["Dim"].numbers()[::-1])
    values = matrix["x"].numbers()
    if kind == "dgeMatrix":
        return values.reshape(shape)
    if kind == "dgTMatrix":
        return sparse.csr_matrix((values, (matrix["j"].numbers(), matrix["i"].numbers())), shape)
    layout, positions = (sparse.csr_matrix, "i") if kind == "dgCMatrix" else (sparse.csc_matrix, "j")
    converted = layout((values, matrix[positions].numbers(), matrix["p"].numbers()), shape)
    converted.check_format()  # A position outside the matrix would crash the process later.
    return converted.tocsr()


def require_names(names: list[str], what: str, setter: str) -> list[str]:
    """Return the names of the genes or of the samples, which R does not insist on."""
    if not any(names):
        raise InputError(f"The {what} have no names. In R, set the object's `{setter}`, and save it again.")
    return names


def plain_matrix(matrix: RValue) -> Experiment:
    """Describe a matrix that has nothing but names."""
    genes, samples = dimnames(matrix)
    var = pd.DataFrame(index=require_names(genes, "genes", "rownames"))
    obs = pd.DataFrame(index=require_names(samples, "columns", "colnames"))
    return Experiment(PLAIN_MATRIX, {"X": lambda: AnnData(transposed(matrix, "x"), obs, var)}, obs)
