"""Sparse rows as plain tensors, which every device can hold."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import uint64 as u64
from scipy import sparse, special
from torch import Tensor

from unbraid.strastive.kernels._compiled import inline, kernel

_LARGE_COUNT = 64
_NORMAL_QUANTILES = special.ndtri((np.arange(256) + 0.5) / 256)


@kernel
def _gather(indptr: Any, indices: Any, data: Any, rows: Any) -> Any:
    """Return the CSR arrays of some rows. On a minibatch, scipy's indexing spends longer on its checks."""
    starts = np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(rows):
        starts[i + 1] = starts[i] + indptr[row + 1] - indptr[row]
    columns = np.empty(starts[-1], np.int32)
    values = np.empty(starts[-1], data.dtype)
    for i, row in enumerate(rows):
        _copy(indices[indptr[row] : indptr[row + 1]], columns[starts[i] :])
        _copy(data[indptr[row] : indptr[row + 1]], values[starts[i] :])
    return starts, columns, values


@inline
def _copy(source: Any, out: Any) -> None:
    for k in range(len(source)):
        out[k] = source[k]


@kernel
def _draws_needed(starts: Any, values: Any, cuts: Any) -> Any:
    needed = np.zeros(len(cuts), np.int64)
    for i in np.flatnonzero(cuts < 256):
        counts = values[starts[i] : starts[i + 1]]
        for k in range(len(counts)):
            needed[i] += int(min(counts[k], _LARGE_COUNT))
    return needed


@inline
def _thin_cell(genes: Any, counts: Any, cut: int, draws: Any, normal: Any, new_genes: Any, new_counts: Any) -> Any:
    """Keep each read whose byte in `draws` is below the `cut`. Pack the counts that are left, and return their number.

    A count is the difference of two running totals of kept reads, so that no branch depends on a small count.
    """
    totals = np.empty(len(draws) + 1, np.int32)
    totals[0] = total = 0
    for k in range(len(draws)):
        total += draws[k] < cut
        totals[k + 1] = total
    n = first = u64(0)
    for k in range(len(counts)):
        last = first + u64(min(counts[k], _LARGE_COUNT))
        kept = totals[last] - totals[first]
        if counts[k] > _LARGE_COUNT:
            mean = counts[k] * cut / 256
            kept = int(min(max(mean + np.sqrt(mean * (1 - cut / 256)) * normal[draws[first]] + 0.5, 0), counts[k]))
        new_genes[n] = genes[k]
        new_counts[n] = kept
        n += u64(kept > 0)
        first = last
    return np.int64(n)


@kernel
def _thin(starts: Any, columns: Any, values: Any, cuts: Any, needed: Any, draws: Any, normal: Any) -> Any:
    """Return the CSR arrays of the thinned rows. Each row uses up as many `draws` as it `needed`."""
    new_starts = np.zeros_like(starts)
    new_columns = np.empty_like(columns)
    new_values = np.empty_like(values)
    n = 0
    for i in range(len(cuts)):
        genes = columns[starts[i] : starts[i + 1]]
        counts = values[starts[i] : starts[i + 1]]
        if needed[i]:
            n += _thin_cell(genes, counts, cuts[i], draws[: needed[i]], normal, new_columns[n:], new_values[n:])
            draws = draws[needed[i] :]
        else:
            _copy(genes, new_columns[n:])
            _copy(counts, new_values[n:])
            n += len(genes)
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
        starts, columns, values = map(torch.from_numpy, _gather(matrix.indptr, matrix.indices, matrix.data, rows))
        return cls(starts, columns, values, matrix.shape[1])

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.starts.shape[0] - 1

    def rows(self) -> Tensor:
        """Return each entry's row."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def thinned(self, rates: np.ndarray, rng: np.random.Generator) -> "SparseRows":
        """Keep each read with its row's rate, to the nearest 1/256. Large counts get a normal draw."""
        starts, columns, values = (tensor.numpy() for tensor in self[:3])
        cuts = np.rint(256 * rates).astype(int)
        needed = _draws_needed(starts, values, cuts)
        draws = rng.bit_generator.random_raw(needed.sum() // 8 + 1).view(np.uint8)
        arrays = _thin(starts, columns, values, cuts, needed, draws, _NORMAL_QUANTILES)
        kept = [torch.from_numpy(array) for array in arrays]
        return self._replace(starts=kept[0], columns=kept[1], values=kept[2])

    def to(self, device: torch.device, non_blocking: bool = False) -> "SparseRows":
        """Move to a device."""
        starts, columns, values = (tensor.to(device, non_blocking=non_blocking) for tensor in self[:3])
        return SparseRows(starts, columns, values, self.n_columns)

    def to_dense(self) -> Tensor:
        """Return the whole matrix."""
        flat = self.values.new_zeros(self.n_rows * self.n_columns)
        return flat.scatter_(0, self.rows() * self.n_columns + self.columns, self.values).view(self.n_rows, -1)
