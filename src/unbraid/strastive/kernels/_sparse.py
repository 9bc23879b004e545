"""Sparse rows as plain tensors, which every device can hold."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse, special
from torch import Tensor

from unbraid.strastive.kernels._compiled import kernel

_LARGE_COUNT = 64
_NORMAL_QUANTILES = special.ndtri((np.arange(1024) + 0.5) / 1024)


@kernel
def _gather(source: Any, first: Any, starts: Any, out: Any) -> None:
    """Copy each row's entries. On a minibatch, scipy's indexing spends longer on its checks."""
    for i in range(len(first)):
        row, copy = source[first[i] :], out[starts[i] : starts[i + 1]]
        for k in range(len(copy)):
            copy[k] = row[k]


@kernel
def _thin(starts: Any, columns: Any, values: Any, rates: Any, draws: Any, normal: Any) -> Any:
    """Draw binomial counts by inverting their distribution, and pack the non-zero ones. Returns the new CSR arrays."""
    new_starts, new_columns, new_values = np.zeros_like(starts), np.empty_like(columns), np.empty_like(values)
    none_kept, n = np.ones(_LARGE_COUNT + 1), 0
    for i in range(len(rates)):
        rate = rates[i]
        odds = rate / max(1 - rate, 1e-9)
        for x in range(_LARGE_COUNT):
            none_kept[x + 1] = none_kept[x] * (1 - rate)
        for j in range(starts[i], starts[i + 1]):
            x = int(values[j])
            if x == 1 or rate == 1:
                kept = x * (draws[j] < rate)
            elif x > _LARGE_COUNT:
                spread = np.sqrt(x * rate * (1 - rate)) * normal[int(draws[j] * len(normal))]
                kept = min(max(round(x * rate + spread), 0), x)
            else:
                kept, mass = 0, none_kept[x]
                rest = draws[j] - mass
                while rest > 0 and kept < x:
                    mass *= odds * (x - kept) / (kept + 1)
                    kept, rest = kept + 1, rest - mass
            new_columns[n], new_values[n] = columns[j], kept
            n += kept > 0
        new_starts[i + 1] = n
    return new_starts, new_columns[:n], new_values[:n]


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

    def thinned(self, rates: np.ndarray, rng: np.random.Generator) -> "SparseRows":
        """Keep each read with its row's rate, as shallower sequencing would. Large counts get a normal draw."""
        draws = rng.random(len(self.values), np.float32)
        arrays = _thin(*(tensor.numpy() for tensor in self[:3]), rates, draws, _NORMAL_QUANTILES)
        starts, columns, values = map(torch.from_numpy, arrays)
        return SparseRows(starts, columns, values, self.n_columns)

    def to(self, device: torch.device, non_blocking: bool = False) -> "SparseRows":
        """Move to a device."""
        starts, columns, values = (tensor.to(device, non_blocking=non_blocking) for tensor in self[:3])
        return SparseRows(starts, columns, values, self.n_columns)

    def to_dense(self) -> Tensor:
        """Return the whole matrix."""
        flat = self.values.new_zeros(self.n_rows * self.n_columns)
        return flat.scatter_(0, self.rows() * self.n_columns + self.columns, self.values).view(self.n_rows, -1)
