"""Reading rows of a matrix that stays on disk."""

from typing import Any

import numpy as np
from scipy import sparse

from unbraid._runtime._checks import InputError

_MAX_GAP = 128
_MAX_SPAN = 2048


def read_rows(matrix: Any, rows: np.ndarray) -> sparse.csr_matrix:
    """Read `rows`, which may repeat and be in any order, from a matrix in memory or in an h5ad or zarr file."""
    if sparse.issparse(matrix) or isinstance(matrix, np.ndarray):
        return sparse.csr_matrix(matrix[rows], dtype=np.float32)
    if getattr(matrix, "format", None) == "csc":
        raise InputError(
            "The counts on disk are stored by gene (CSC), so reading any cell means reading them all. "
            "Load them into memory, or save them again after `adata.X = adata.X.tocsr()`."
        )
    # Each read has a fixed cost, so rows that lie close together are cut from one slice.
    unique, order = np.unique(rows, return_inverse=True)
    breaks = (np.diff(unique) > _MAX_GAP) | (np.diff(unique // _MAX_SPAN) > 0)
    parts = []
    for run in np.split(unique, np.flatnonzero(breaks) + 1):
        part = sparse.csr_matrix(matrix[int(run[0]) : int(run[-1]) + 1], dtype=np.float32)
        parts.append(part if part.shape[0] == len(run) else part[run - run[0]])
    stacked = sparse.vstack(parts, format="csr") if len(parts) > 1 else parts[0]
    parts.clear()
    return stacked if np.array_equal(unique, rows) else stacked[order]
