"""Arithmetic for the compiled loops, in single precision.

The C library's functions would keep a loop from vectorising, and BLAS would bring threads of its own.
"""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from unbraid._core._compiled import inline, kernel


@inline
def exp(x: Any) -> Any:
    """Exponential, of x held within ±60."""
    x = f32(-60) if x < f32(-60) else x
    x = f32(60) if x > f32(60) else x
    n = np.floor(x * f32(1 / math.log(2)) + f32(0.5))
    r = x - n * f32(math.log(2))
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    return (f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * tail))) * i32((i32(n) + 127) << 23).view(f32)


@inline
def log(y: Any, y_less_one: Any) -> Any:
    """Logarithm, by the series of artanh on y's mantissa. Near 1 it takes its precision from `y_less_one`."""
    bits = f32(y).view(i32)
    power = i32(i32(bits - 0x3F3504F3) >> 23)  # The constant is √½, so that the mantissa lies from √½ to √2.
    excess = y_less_one if (power == 0) | (y != y) else i32(bits - (power << 23)).view(f32) - f32(1)
    s = excess / (excess + f32(2))
    s2 = s * s
    return s * (f32(2) + s2 * (f32(2 / 3) + s2 * (f32(2 / 5) + s2 * f32(2 / 7)))) + f32(power) * f32(math.log(2))


@kernel
def product(a: Any, b: Any) -> Any:
    """Return aᵀ @ b."""
    out, n = np.empty((a.shape[1], b.shape[1]), f32), len(a)
    for i in range(len(out)):
        for j in range(b.shape[1]):
            out[i, j] = 0
        for k in range(0, n, 4):  # Four rows at a time spare three stores in four. Past the end they count for nothing.
            p, q, r = k + (k + 1 < n), k + 2 * (k + 2 < n), k + 3 * (k + 3 < n)
            fk, fp, fq, fr = a[k, i], a[p, i] * f32(p > k), a[q, i] * f32(q > k), a[r, i] * f32(r > k)
            for j in range(b.shape[1]):
                out[i, j] += fk * b[k, j] + fp * b[p, j] + fq * b[q, j] + fr * b[r, j]
    return out


@kernel
def row_products(a: Any, b: Any) -> Any:
    """Return a @ bᵀ."""
    out = np.empty((len(a), len(b)), f32)
    for i in range(len(a)):
        for j in range(len(b)):
            total = f32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * b[j, k]
            out[i, j] = total
    return out
