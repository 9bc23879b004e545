"""The terms of `_independence.dependence` and their gradients, compiled for the CPU. Points are dimensions x cells."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy import float32 as f32

from unbraid._core._arithmetic import exp, product, row_products
from unbraid._core._compiled import kernel
from unbraid.strastive._independence import NORM_FLOOR, TINY, WHITENING_FLOOR


def penalty(points: np.ndarray, bounds: np.ndarray, pairs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the dependence within each pair, and their weighted sum's gradients for the target and the background.

    `bounds` cuts the rows of `points` into the target, the background, and each of the labels.
    """
    n, points = points.shape[1], _centred(points)
    x, z, *labels = (points[start:stop] for start, stop in pairwise(bounds))
    whitening = _whitening(row_products(x, x), WHITENING_FLOOR, TINY * n)
    y = product(whitening.T.copy(), x)
    kernels = [product(rows, rows) for rows in (y, z, *labels)]
    bandwidths = [_make_gaussian(matrix, TINY) for matrix in kernels[:2]]
    centred = np.empty((len(kernels), n, n), f32)
    for matrix, out in zip(kernels, centred, strict=True):
        _u_centre(matrix, out)
    flat = centred.reshape(len(kernels), -1)
    values, mix = _cosines(row_products(flat, flat), pairs, weights)
    # Centring is a projection, so the gradient need not go back through it.
    d_kernels = product(mix, flat).reshape(2, n, n)
    d_y, d_z = map(_through_gaussian, d_kernels, kernels, (y, z), bandwidths)
    d_x = product(whitening, d_y)
    through_scatter = row_products(y, d_x)
    d_x -= product(through_scatter, y) + WHITENING_FLOOR * np.vdot(through_scatter, whitening) * x
    return values, d_x, d_z


def _through_gaussian(d_kernel: np.ndarray, gaussian: np.ndarray, points: np.ndarray, bandwidth: float) -> np.ndarray:
    """Take a symmetric gradient back to the points, through the bandwidth too."""
    d_kernel *= gaussian
    d_points = (row_products(points, d_kernel) - points * d_kernel.sum(axis=1)) * (4 / bandwidth)
    return d_points - points * ((d_points * points).sum() * 2 / (bandwidth * len(gaussian)))


@kernel
def _centred(points: Any) -> Any:
    """Subtract each row's mean. NaN, which is an unknown label, sits at the mean."""
    out = np.empty(points.shape, f32)
    for k in range(len(out)):
        total, n = 0.0, 0
        for value in points[k]:
            if value == value:
                total, n = total + value, n + 1
        for i in range(out.shape[1]):
            out[k, i] = points[k, i] - total / n if points[k, i] == points[k, i] else 0.0
    return out


@kernel
def _whitening(scatter: Any, share: float, floor: float) -> Any:
    """Return the inverse of the Cholesky factor, after adding `floor` and a `share` of the trace to the diagonal.

    Unlike LAPACK it passes NaN on, so that divergence is reported by the training plan.
    """
    for k in range(len(scatter)):
        floor += share * scatter[k, k]
    factor, inverse = np.empty(scatter.shape, f32), np.empty(scatter.shape, f32)
    for i in range(len(scatter)):
        for j in range(i + 1):
            rest = scatter[i, j] + floor * (i == j)
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            factor[i, j] = np.sqrt(rest) if i == j else rest / factor[j, j]
        for j in range(len(scatter)):
            rest = 1.0 * (i == j)
            for k in range(j, i):
                rest -= factor[i, k] * inverse[k, j]
            inverse[i, j] = rest / factor[i, i]
    return inverse


@kernel
def _make_gaussian(products: Any, floor: float) -> Any:
    """Turn the inner products of centred points into their Gaussian kernel, and return its bandwidth."""
    norms, bandwidth = np.empty(len(products), f32), floor
    for i in range(len(norms)):
        norms[i] = products[i, i]
        bandwidth += 2 * norms[i] / len(norms)
    for i in range(len(norms)):
        for j in range(len(norms)):
            products[i, j] = exp((f32(2) * products[i, j] - norms[i] - norms[j]) / f32(bandwidth))
    return bandwidth


@kernel
def _u_centre(matrix: Any, out: Any) -> None:
    n, margins, grand = len(matrix), np.empty(len(matrix), f32), f32(0)
    for i in range(n):
        total = -matrix[i, i]
        for j in range(n):
            total += matrix[i, j]
        margins[i] = total / (n - 2)
        grand += margins[i] / f32(n - 1)
    for i in range(n):
        for j in range(n):
            out[i, j] = matrix[i, j] - margins[i] - margins[j] + grand
        out[i, i] = 0


def _cosines(products: np.ndarray, pairs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each pair's cosine, and the mix of all kernels that is the gradient of each of the first two."""
    scale = (products.diagonal() + NORM_FLOOR) ** -0.5
    scales, mix, (a, b) = scale * scale[:, None], np.zeros_like(products), pairs.T
    cosines = products * scales
    mix[a, b] = mix[b, a] = weights
    mix -= np.diag((mix * cosines).sum(axis=1))
    return cosines[a, b], (mix * scales)[:, :2].copy()
