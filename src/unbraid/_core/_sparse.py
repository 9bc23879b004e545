"""Sparse rows as plain tensors, which every device can hold."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from unbraid._core._compiled import kernel


@kernel
def _gather(source: Any, first: Any, starts: Any, out: Any) -> None:
    """Copy each row's entries. On a minibatch, scipy's indexing spends longer on its checks."""
    for i in range(len(first)):
        row, copy = source[first[i] :], out[starts[i] : starts[i + 1]]
        for k in range(len(copy)):
            copy[k] = row[k]


class SparseRows(NamedTuple):
    """A CSR matrix without zeros, whose columns are sorted within each row."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    n_columns: int

    @classmethod
    def of(cls, matrix: sparse.csr_matrix, rows: np.ndarray | None = None) -> "SparseRows":
        """Copy a matrix in canonical form, or some `rows` of it."""
        rows = np.arange(matrix.shape[0]) if rows is None else rows
        first = matrix.indptr[rows].astype(np.int64)
        starts = np.concatenate([[0], np.cumsum(matrix.indptr[rows + 1] - first)])
        columns, values = np.empty(starts[-1], np.int32), np.empty(starts[-1], matrix.dtype)
        _gather(matrix.indices, first, starts, columns)
        _gather(matrix.data, first, starts, values)
        return cls(torch.from_numpy(starts), torch.from_numpy(columns), torch.from_numpy(values), matrix.shape[1])

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.starts.shape[0] - 1

    def rows(self) -> Tensor:
        """Return each entry's row."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def to(self, device: torch.device, non_blocking: bool = False) -> "SparseRows":
        """Move to a device."""
        starts, columns, values = (tensor.to(device, non_blocking=non_blocking) for tensor in self[:3])
        return SparseRows(starts, columns, values, self.n_columns)

    def to_dense(self) -> Tensor:
        """Return the whole matrix."""
        flat = self.values.new_zeros(self.n_rows * self.n_columns)
        return flat.scatter_(0, self.rows() * self.n_columns + self.columns, self.values).view(self.n_rows, -1)
