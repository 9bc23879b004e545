"""Arithmetic for the compiled loops, in single precision.

The C library's functions would keep a loop from vectorising.
"""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from unbraid.strastive.kernels._compiled import inline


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
