"""The inner loops of a training step on the CPU, compiled by numba, which needs no compiler on the machine.

torch would make a pass through memory for each operation of the likelihood. Here one pass over a cell's
genes, which fit in the cache, gives its value and its gradients. Arrays are float32 and C-contiguous.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32


def _compiled(function: Callable[..., Any]) -> Any:
    # Sums may be reordered, so that loops vectorise, but NaN must still spread.
    options: dict[str, Any] = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}
    options["forceinline"] = function.__name__.startswith("_")
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(function, **options)


@_compiled
def _exp(x: Any) -> Any:
    """Exponential, of x held within ±60. A call to the C library would keep the loop from vectorising."""
    x = f32(-60) if x < f32(-60) else x
    x = f32(60) if x > f32(60) else x
    n = np.floor(x * f32(1 / math.log(2)) + f32(0.5))
    r = x - n * f32(math.log(2))
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    return (f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * tail))) * i32((i32(n) + 127) << 23).view(f32)


@_compiled
def _log(y: Any, y_less_one: Any) -> Any:
    """Logarithm, by the series of artanh on y's mantissa. Near 1 it takes its precision from `y_less_one`."""
    bits = f32(y).view(i32)
    power = i32(i32(bits - 0x3F3504F3) >> 23)  # The constant is √½, so that the mantissa lies from √½ to √2.
    excess = y_less_one if power == 0 else i32(bits - (power << 23)).view(f32) - f32(1)
    s = excess / (excess + f32(2))
    s2 = s * s
    return s * (f32(2) + s2 * (f32(2 / 3) + s2 * (f32(2 / 5) + s2 * f32(2 / 7)))) + f32(power) * f32(math.log(2))


@_compiled
def _log_gamma(a: float) -> tuple[float, float]:
    """Return log Γ(a) and its derivative by Stirling's series, to within 1e-5 for a ≥ 2."""
    log, r = math.log(a), 1 / a
    r2 = r * r
    value = (a - 0.5) * log - a + 0.5 * math.log(2 * math.pi)
    value += r * (1 / 12 - r2 * (1 / 360 - r2 * (1 / 1260 - r2 / 1680)))
    return value, log - r / 2 - r2 * (1 / 12 - r2 * (1 / 120 - r2 * (1 / 252 - r2 / 240)))


@_compiled
def _block(x: Any, logits: Any, peak: Any, library: Any, parameters: Any, share: Any) -> Any:
    """Do one modality of one cell, without the gamma terms. The logits become their gradients.

    With s = 1 + μ/θ, the negative binomial is -θ log s + x log(μ/s). Zero inflation with probability π adds
    log(1 - π) where x > 0, and turns a zero's term into log(π + (1 - π) s^-θ).
    """
    (theta, dropout, d_log_theta), norm = parameters, f32(0)
    for g in range(len(x)):
        share[g] = _exp(logits[g] - peak)
        norm += share[g]
    scale = max(library, f32(1e-6)) / norm
    offset, total, pull = f32(math.log(scale)) - peak, f32(0), f32(0)
    if not len(theta):
        for g in range(len(x)):
            total += x[g] * (logits[g] + offset) - share[g] * scale
            logits[g] = x[g] - share[g] * scale
            pull += logits[g]
    else:
        for g in range(len(x)):
            mean = share[g] * scale
            ratio = mean / theta[g]
            log_s, shrink = _log(f32(1) + ratio, ratio), f32(1) / (f32(1) + ratio)
            log_zero, undropped = -theta[g] * log_s, f32(1)
            total += x[g] * (logits[g] + offset - log_s)
            if len(dropout):
                odds = _exp(-dropout[g])
                pi, counted = f32(1) / (f32(1) + odds), x[g] > 0
                own = odds * pi * (f32(1) if counted else _exp(log_zero))
                either = own if counted else own + pi
                total += _log(either, either - f32(1)) + (log_zero if counted else f32(0))
                undropped = own / either
                dropout[g] = odds * pi - undropped
            else:
                total += log_zero
            logits[g] = (x[g] - undropped * mean) * shrink
            d_log_theta[g] = undropped * (log_zero + mean * shrink) + x[g] * ratio * shrink
            pull += logits[g]
    for g in range(len(x)):
        logits[g] -= share[g] * (pull / norm)
    return total


@_compiled
def log_likelihood(
    starts: Any, columns: Any, values: Any, bounds: Any, peaks: Any, library: Any, logits: Any, dropout: Any,
    theta: Any, log_gamma_theta: Any, digamma_theta: Any, d_log_theta: Any,
) -> Any:  # fmt: skip
    """Return each cell's log-likelihood, and overwrite `logits`, `dropout` and `d_log_theta` with its gradients.

    Counts are CSR. Modality m runs from `bounds[m]` to `bounds[m + 1]`, and `peaks` holds its largest logits.
    An array without columns stands for a parameter that the likelihood lacks.
    """
    totals = np.empty(len(logits), f32)
    x, share, log_theta = np.zeros(logits.shape[1], f32), np.empty(logits.shape[1], f32), np.log(theta * 1.0)
    above_one = np.empty(logits.shape[1] + 1, np.int64)
    for i in range(len(logits)):
        n_above, total = 0, 0.0
        for k in range(starts[i], starts[i + 1]):
            x[columns[k]], above_one[n_above] = values[k], columns[k]
            n_above += values[k] > 1
        for m in range(len(bounds) - 1):
            a, b = bounds[m], bounds[m + 1]
            parameters = theta[a:b], dropout[i, a:b], d_log_theta[i, a:b]
            total += _block(x[a:b], logits[i, a:b], peaks[i, m], library[i, m], parameters, share)
        # log Γ(x + θ) - log Γ(θ) - x log θ - log x! is zero up to x = 1.
        for j in range(n_above):
            g = above_one[j]
            count = np.float64(x[g])
            total -= _log_gamma(count + 1)[0]
            if len(theta):
                value, slope = _log_gamma(count + theta[g])
                total += value - log_gamma_theta[g] - count * log_theta[g]
                d_log_theta[i, g] += theta[g] * (slope - digamma_theta[g]) - count
        totals[i] = total
        x[:] = 0
    return totals


@_compiled
def add_masked_product(
    starts: Any, columns: Any, values: Any, masks: Any, choice: Any, by_gene: Any, by_cell: Any, transposed: bool
) -> None:
    """With X the CSR matrix times `masks[choice]`, add X @ `by_gene` to `by_cell`, or Xᵀ @ `by_cell` to `by_gene`."""
    genes, factors = np.zeros(len(by_gene) + 4, np.uint64), np.zeros(len(by_gene) + 4, f32)
    for i in range(len(by_cell)):
        n, mask = 0, masks[choice[i]]
        for k in range(starts[i], starts[i + 1]):
            genes[n], factors[n] = columns[k], values[k] * mask[columns[k]]
            n += factors[n] != 0  # A branch here would be mispredicted half the time.
        factors[n : n + 4] = 0
        for j in range(0, n, 4):
            a, b, c, d = genes[j], genes[j + 1], genes[j + 2], genes[j + 3]
            fa, fb, fc, fd = factors[j], factors[j + 1], factors[j + 2], factors[j + 3]
            if transposed:
                for g, factor in ((a, fa), (b, fb), (c, fc), (d, fd)):
                    for h in range(by_cell.shape[1]):
                        by_gene[g, h] += factor * by_cell[i, h]
            else:
                for h in range(by_cell.shape[1]):
                    by_cell[i, h] += fa * by_gene[a, h] + fb * by_gene[b, h] + fc * by_gene[c, h] + fd * by_gene[d, h]
