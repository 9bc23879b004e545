"""The encoders' input and first layer on the CPU, compiled.

Matrices are CSR, with sorted columns. Each sum is made by one thread, so their number changes nothing.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import float32 as f32
from numpy import uint32 as u32
from numpy import uint64 as u64

from unbraid.strastive.kernels._arithmetic import log
from unbraid.strastive.kernels._compiled import inline, kernel, parallel_kernel

_CELLS_AT_ONCE = 4
_GENES_AT_ONCE = 512


@inline
def _normalise_cell(
    columns: Any, counts: Any, modality: Any, coverage: Any, depth: Any, scale: Any, library: Any, values: Any
) -> None:
    start = 0
    for m in range(len(library)):
        stop = start
        while stop < len(columns) and modality[u32(columns[u32(stop)])] == m:
            values[u32(stop)] = scale[u32(columns[u32(stop)])]
            stop += 1
        x, out, total = counts[start:stop], values[start:stop], 0.0
        for k in range(len(x)):
            total += x[k]
        library[m] = total / coverage[m]
        factor = depth[m] / max(library[m], f32(1))
        for k in range(len(x)):
            out[k] = log(f32(1) + x[k] * factor, x[k] * factor) / out[k]
        start = stop


@parallel_kernel
def normalise(
    starts: Any, columns: Any, counts: Any, modality: Any, coverage: Any, depth: Any, scale: Any, library: Any,
    values: Any,
) -> None:  # fmt: skip
    """Fill `library` with each modality's total over its `coverage`, and `values` with the scaled logs."""
    for i in prange(len(library)):
        a, b = starts[i], starts[i + 1]
        _normalise_cell(columns[a:b], counts[a:b], modality, coverage, depth, scale, library[i], values[a:b])


@kernel
def keep_from(draws: Any, cut: int, out: Any) -> None:
    """Put in `out` a zero for each byte below `cut`, and for the others a factor that keeps the mean at one."""
    for k in range(len(out)):
        out[k] = f32(256 / (256 - cut)) if draws[k] >= cut else f32(0)


@inline
def _keep(columns: Any, values: Any, mask: Any, genes: Any, factors: Any) -> Any:
    """Pack the entries that the mask keeps into `genes` and `factors`, and return their number."""
    n = u64(0)
    for k in range(len(columns)):
        factor = values[k] * mask[u32(columns[k])]
        genes[n], factors[n] = columns[k], factor
        n += u64(factor != 0)  # A branch here would be mispredicted half the time.
    return np.int64(n)


@inline
def _add_cells(
    first: int, starts: Any, columns: Any, values: Any, masks: Any, choice: Any, weight: Any, out: Any
) -> None:
    genes, factors = np.zeros(len(weight) + 4, u32), np.zeros(len(weight) + 4, f32)
    for i in range(u64(first), u64(min(first + _CELLS_AT_ONCE, len(out)))):
        start, stop = starts[i], starts[i + u64(1)]
        n = _keep(columns[start:stop], values[start:stop], masks[choice[i]], genes, factors)
        factors[n] = factors[n + 1] = factors[n + 2] = 0
        for j in range(0, n, 4):
            a, b, c, d = genes[u64(j)], genes[u64(j + 1)], genes[u64(j + 2)], genes[u64(j + 3)]
            fa, fb, fc, fd = factors[u64(j)], factors[u64(j + 1)], factors[u64(j + 2)], factors[u64(j + 3)]
            for h in range(out.shape[1]):
                out[i, h] += fa * weight[a, h] + fb * weight[b, h] + fc * weight[c, h] + fd * weight[d, h]


@parallel_kernel
def add_product(starts: Any, columns: Any, values: Any, masks: Any, choice: Any, weight: Any, out: Any) -> None:
    """With X the matrix times `masks[choice]`, add X @ `weight` to `out`."""
    for chunk in prange(-(-len(out) // _CELLS_AT_ONCE)):
        _add_cells(chunk * _CELLS_AT_ONCE, starts, columns, values, masks, choice, weight, out)


@inline
def _add_genes(
    first: int, starts: Any, columns: Any, values: Any, masks: Any, choice: Any, by_cell: Any, out: Any
) -> None:
    genes, factors = np.empty(_GENES_AT_ONCE + 1, u32), np.empty(_GENES_AT_ONCE + 1, f32)
    for i in range(len(by_cell)):
        own = columns[starts[i] : starts[i + 1]]
        a, b = starts[i] + np.searchsorted(own, first), starts[i] + np.searchsorted(own, first + _GENES_AT_ONCE)
        for j in range(_keep(columns[a:b], values[a:b], masks[choice[i]], genes, factors)):
            g, factor = genes[j], factors[j]
            for h in range(by_cell.shape[1]):
                out[g, h] += factor * by_cell[i, h]


@parallel_kernel
def add_transposed_product(
    starts: Any, columns: Any, values: Any, masks: Any, choice: Any, by_cell: Any, out: Any
) -> None:
    """With X the matrix times `masks[choice]`, add Xᵀ @ `by_cell` to `out`, a cacheful of genes at a time."""
    for tile in prange(-(-len(out) // _GENES_AT_ONCE)):
        _add_genes(tile * _GENES_AT_ONCE, starts, columns, values, masks, choice, by_cell, out)
