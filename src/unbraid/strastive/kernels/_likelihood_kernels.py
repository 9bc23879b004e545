"""The count likelihoods on the CPU, compiled.

torch would make a pass through memory for each operation. Here a few passes over a cell's genes, which fit
in the cache, give its value and its gradients. Cells are summed in fixed groups, whatever the number of threads.
"""

import math
from typing import Any

import numpy as np
from numba import prange
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint32 as u32
from numpy import uint64 as u64

from unbraid.strastive.kernels._arithmetic import exp, log
from unbraid.strastive.kernels._compiled import inline, parallel_kernel

CELLS_AT_ONCE = 8


@inline
def _add_and_find_peak(logits: Any, bias: Any) -> Any:
    """Add the bias, and return the largest logit. Only a maximum of integers vectorises, so compare their bits."""
    peak = i32(-(2**31))
    for g in range(len(logits)):
        logits[g] += bias[g]
        bits = f32(logits[g]).view(i32)
        peak = max(peak, i32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return i32(peak ^ ((peak >> 31) & 0x7FFFFFFF)).view(f32)


@inline
def _block(x: Any, logits: Any, bias: Any, library: Any, theta: Any, dropout: Any, d_log_theta: Any, spare: Any) -> Any:
    """Do one modality of one cell, without the gamma terms. The logits become their gradients.

    With s = 1 + μ/θ, the negative binomial is -θ log s + x log(μ/s), and its first term is all of a zero's.
    The loops are short, because the processor overlaps the rounds of a loop only if several fit in its window.
    """
    mean, undropped, log_zero = spare[0], spare[1], spare[2]
    peak, norm, total, pull = _add_and_find_peak(logits, bias), f32(0), f32(0), f32(0)
    for g in range(len(x)):
        mean[g] = exp(logits[g] - peak)
        norm += mean[g]
    library = max(library, f32(1e-6))
    offset = f32(math.log(library / norm)) - peak
    for g in range(len(x)):
        mean[g] *= library / norm
        total += x[g] * (logits[g] + offset)
    if not len(theta):
        for g in range(len(x)):
            logits[g] = x[g] - mean[g]
            pull += logits[g]
        total -= library
    else:
        for g in range(len(x)):
            ratio = mean[g] / theta[g]
            log_s = log(f32(1) + ratio, ratio)
            log_zero[g], undropped[g] = -theta[g] * log_s, 1
            total += (f32(0) if len(dropout) and x[g] == 0 else log_zero[g]) - x[g] * log_s
        total += _inflate_zeros(x, log_zero, dropout, undropped, spare[3])
        for g in range(len(x)):
            weight = mean[g] / (theta[g] + mean[g])
            logits[g] = (x[g] - undropped[g] * mean[g]) * (theta[g] / (theta[g] + mean[g]))
            d_log_theta[g] += undropped[g] * (log_zero[g] + theta[g] * weight) + x[g] * weight
            pull += logits[g]
    for g in range(len(x)):
        logits[g] -= mean[g] * (pull / library)
    return total


@inline
def _inflate_zeros(x: Any, log_zero: Any, dropout: Any, undropped: Any, either: Any) -> Any:
    """Sum log(1 - π) where x > 0, and log(π + (1 - π) exp(`log_zero`)) elsewhere.

    The logits of π in `dropout` become their gradients, and `undropped` the chance that a gene was not dropped.
    """
    for g in range(len(dropout)):
        undropped[g] = exp(f32(0) if x[g] > 0 else log_zero[g])
    for g in range(len(dropout)):
        dropout[g] = exp(-dropout[g])
    for g in range(len(dropout)):
        pi = f32(1) / (f32(1) + dropout[g])
        own = dropout[g] * pi * undropped[g]
        either[g] = own if x[g] > 0 else own + pi
        undropped[g] = own / either[g]
        dropout[g] = dropout[g] * pi - undropped[g]
    total = f32(0)
    for g in range(len(dropout)):
        total += log(either[g], either[g] - f32(1))
    return total


@inline
def _stirling(a: Any) -> Any:
    """Return log Γ(a) - (a - ½) log a + a - ½ log 2π, and ψ(a) - log a, to within 1e-5 for a ≥ 2."""
    r = f32(1) / a
    r2 = r * r
    value = r * (f32(1 / 12) - r2 * (f32(1 / 360) - r2 * (f32(1 / 1260) - r2 * f32(1 / 1680))))
    return value, -r * f32(0.5) - r2 * (f32(1 / 12) - r2 * (f32(1 / 120) - r2 * (f32(1 / 252) - r2 * f32(1 / 240))))


@inline
def _log_factorials(x: Any) -> Any:
    total = f32(0)
    for j in range(len(x)):
        a = x[j] + f32(1)
        total += (a - f32(0.5)) * log(a, x[j]) - a + f32(0.5 * math.log(2 * math.pi)) + _stirling(a)[0]
    return total


@inline
def _rising_factorials(x: Any, thetas: Any) -> Any:
    """Sum log Γ(x + θ) - log Γ(θ) - x log θ for x ≥ 2, and overwrite each θ with the gradient for its log.

    That is the sum of log(1 + k/θ) for k below x. Past k = 1 Stirling's series holds whatever θ is, and in
    this form nothing large cancels, so single precision is enough.
    """
    total = f32(0)
    for j in range(len(x)):
        theta, rest = thetas[j], x[j] - f32(2)
        step, low, high = f32(1) / theta, theta + f32(2), theta + x[j]
        growth = log(high / low, rest / low)
        (low_value, low_slope), (high_value, high_slope) = _stirling(low), _stirling(high)
        total += log(f32(1) + step, step) + rest * log(low * step, step + step)
        total += (high - f32(0.5)) * growth - rest + high_value - low_value
        thetas[j] = theta * (growth + high_slope - low_slope) - rest - f32(1) / (theta + f32(1))
    return total


@inline
def _gamma_terms(columns: Any, values: Any, theta: Any, d_log_theta: Any, genes: Any, spare: Any) -> Any:
    """Sum one cell's gamma terms, which are zero up to a count of one. The rest are packed, so that loops vectorise."""
    x, thetas, n = spare[0], spare[1], u64(0)
    for k in range(len(columns)):
        genes[n], x[n] = columns[k], values[k]
        n += u64(values[k] > 1)
    total = -_log_factorials(x[:n])
    if len(theta):
        for j in range(n):
            thetas[j] = theta[genes[j]]
        total += _rising_factorials(x[:n], thetas)
        for j in range(n):
            d_log_theta[genes[j]] += thetas[j]
    return total


@inline
def _cells(
    first: int, starts: Any, columns: Any, values: Any, bounds: Any, library: Any, logits: Any, bias: Any, dropout: Any,
    dropout_bias: Any, theta: Any, sums: Any,
) -> Any:  # fmt: skip
    x, spare, genes = np.empty(len(bias), f32), np.empty((4, len(bias)), f32), np.empty(len(bias), u32)
    total = 0.0
    for i in range(first, min(first + CELLS_AT_ONCE, len(logits))):
        own, counts = columns[starts[i] : starts[i + 1]], values[starts[i] : starts[i + 1]]
        for g in range(len(x)):
            x[g] = 0
        for k in range(len(own)):
            x[u32(own[k])] = counts[k]
        _add(dropout[i], dropout_bias)
        for m in range(len(bounds) - 1):
            a, b = bounds[m], bounds[m + 1]
            total += _block(
                x[a:b], logits[i, a:b], bias[a:b], library[i, m], theta[a:b], dropout[i, a:b], sums[2, a:b], spare
            )
        total += _gamma_terms(own, counts, theta, sums[2], genes, spare)
        _add(sums[0], logits[i])
        _add(sums[1], dropout[i])
    return total


@inline
def _add(row: Any, other: Any) -> None:
    for g in range(len(other)):
        row[g] += other[g]


@parallel_kernel
def log_likelihood(
    starts: Any, columns: Any, values: Any, bounds: Any, library: Any, logits: Any, bias: Any, dropout: Any,
    dropout_bias: Any, theta: Any, totals: Any, sums: Any,
) -> None:  # fmt: skip
    """Overwrite `logits` and `dropout`, which come without their bias, with the log-likelihood's gradients.

    For each `CELLS_AT_ONCE` cells, `totals` gets its value, and its gradients for `bias`, `dropout_bias` and log θ
    are added to the three rows of `sums`. Counts are CSR, and modality m runs from `bounds[m]` to `bounds[m + 1]`.
    An array without columns stands for a parameter that the likelihood lacks.
    """
    for k in prange(len(totals)):
        totals[k] = _cells(
            k * CELLS_AT_ONCE, starts, columns, values, bounds, library, logits, bias, dropout, dropout_bias, theta,
            sums[k],
        )  # fmt: skip
