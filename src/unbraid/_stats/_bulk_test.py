"""Each gene's change in the bulk as a whole, whichever cells it comes from.

The mean of the counts is log-linear in the design, so that depth cannot bias it as it biases a mean of logs. The
variance of a contrast is summed over subjects (a sandwich estimate with Satterthwaite's degrees of freedom), which
holds for pairs, repeats and groups of unequal depth alike, and is moderated over genes (Smyth 2004).
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unbraid._stats._effects import effect_table
from unbraid._stats._moderation import moderate
from unbraid._stats._regression import fit_counts, information

_BLOCK_VALUES = 4_000_000
_GENES_FOR_SCALE = 2000
_PRIOR_COUNT = 0.125  # edgeR's. It keeps a change finite when one group has no reads.
_NOMINAL_DEPTH = 1e7


def compare_bulk(
    values: np.ndarray,
    design: np.ndarray,
    subjects: np.ndarray,
    contrast: np.ndarray,
    *,
    counts: bool = True,
    extra_variance: np.ndarray | None = None,
) -> pd.DataFrame:
    """Test one contrast in every gene, with the median well-expressed gene taken as unchanged.

    Parameters
    ----------
    values
        Samples by genes, on a linear scale.
    design
        Samples by terms, of full rank and with an intercept. It needs no terms for the subjects.
    subjects
        A code for each sample.
    contrast
        A weight for each term.
    counts
        Whether the values are reads, whose counting noise is known. Otherwise their depth is guessed.
    extra_variance
        For each gene, the variance of an error in its log change that the samples' scatter does not show.

    Returns
    -------
    For each gene: `log2fc`, its 90% interval from `lower` to `upper`, `p` and the Benjamini–Hochberg `q`.
    A gene with no reads has NaN.
    """
    design = np.asarray(design, float)
    contrast = np.asarray(contrast, float)
    subjects = pd.factorize(subjects)[0]
    to_reads = np.ones(len(values)) if counts else _reads_per_unit(values)
    level = np.einsum("sg,s->g", values, to_reads.astype(values.dtype if values.dtype.kind == "f" else float))
    (genes,) = np.nonzero(level > 0)
    level = level[genes].astype(float) / len(values)
    typical = np.argsort(-level, kind="stable")[: min(_GENES_FOR_SCALE, max(len(genes) // 2, 1))]
    reads = values[:, genes[typical]] * to_reads[:, None]
    size = _size_factors(reads)
    dispersion = _dispersion(reads, size, design)

    # A subject's repeats in one condition share their biological noise, so they share one sample's weight.
    units = np.unique(np.column_stack([subjects, design]), axis=0, return_inverse=True)[1].ravel()
    biological = dispersion * np.bincount(units)[units]
    member = sparse.csr_matrix((np.ones(len(subjects)), (subjects, np.arange(len(subjects)))))
    blocks = np.array_split(genes, len(genes) * design.size // _BLOCK_VALUES + 1)
    fits = [
        _fit(values[:, block].T * to_reads, size, design, biological, member, contrast)
        for block in blocks
        if len(block)
    ]
    change, expected, poisson, ratio, df = map(np.concatenate, zip(*fits, strict=True))
    ratio, df = moderate(ratio, df, level)
    variance = np.maximum(ratio * expected, poisson)
    error = np.sqrt(variance if extra_variance is None else variance + extra_variance[genes])
    table = effect_table(change - np.median(change[typical]), error, df)
    return table.set_axis(genes).reindex(range(values.shape[1]))


def _reads_per_unit(values: np.ndarray) -> np.ndarray:
    """Guess the depth of normalised samples. In one that misses genes which others have, the least value is a read."""
    nominal = _NOMINAL_DEPTH / values.sum(axis=1, dtype=float)
    detected, least = np.array([(np.count_nonzero(row), row[row > 0].min()) for row in values]).T
    return np.where(detected < 0.95 * detected.max(), np.minimum(1 / least, nominal), nominal)


def _size_factors(reads: np.ndarray) -> np.ndarray:
    """Return each sample's median ratio to the mean profile. A ratio of few reads is coarse, and counts for less."""
    profile = (reads / reads.sum(axis=1, keepdims=True).clip(min=1e-30)).mean(axis=0)
    size = np.empty(len(reads))
    for sample, row in enumerate(reads):
        weights = 1 / (1 + 100 / (profile * row.sum() + 1e-30))
        size[sample] = np.quantile(row / profile, 0.5, weights=weights, method="inverted_cdf") or row.sum() or 1
    return size / size.mean()


def _dispersion(reads: np.ndarray, size: np.ndarray, design: np.ndarray) -> float:
    """Return the median gene's squared biological CV. It only sets the samples' weights."""
    reads = reads.T[:: max(1, reads.size * design.shape[1] // _BLOCK_VALUES)]
    mean = fit_counts(reads + _PRIOR_COUNT * size, size, design, 0.1).mean
    weights = 1 / (1 / mean + 0.1) ** 2
    squares = (reads / mean - 1) ** 2 * len(size) / max(len(size) - design.shape[1], 1)
    return max(float(np.median(np.average(squares - 1 / mean, axis=1, weights=weights))), 1e-4)


def _fit(
    reads: np.ndarray, size: np.ndarray, design: np.ndarray, biological: np.ndarray, member: Any, contrast: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return each gene's contrast, its modelled and its Poisson variance, observed / modelled variance, and df."""
    coefficients, mean, weights, inverse = fit_counts(reads + _PRIOR_COUNT * size, size, design, biological)
    change = coefficients @ contrast
    direction = inverse @ contrast
    variance = direction @ contrast
    influence = weights * (direction @ design.T)  # How each sample's relative residual moves the contrast.
    observed = np.square((influence * ((reads + _PRIOR_COUNT * size) / mean - 1)) @ member.T).sum(axis=1)

    # The subjects' terms have the covariance diag(own) - shared @ inverse @ shared', as the fit has used up a part.
    own = (influence**2 / weights) @ member.T
    shared = np.stack([(influence * column) @ member.T for column in design.T], axis=2)
    used = np.einsum("gjp,gjp->gj", shared @ inverse, shared)
    overlap = inverse @ (shared.transpose(0, 2, 1) @ shared)
    spare = (own - used).sum(axis=1).clip(min=1e-9 * variance)
    df = spare**2 / ((own * (own - 2 * used)).sum(axis=1) + np.einsum("gpq,gqp->g", overlap, overlap)).clip(min=1e-300)

    # With the variance taken a third of the way to no change, Wald's test follows the likelihood ratio at few reads.
    nearer = mean * np.exp(-(change / variance / 3)[:, None] * (direction @ design.T))
    weights = 1 / (1 / nearer + biological)
    direction = np.linalg.inv(information(weights, design)) @ contrast
    poisson = (np.square(weights * (direction @ design.T)) / nearer).sum(axis=1)
    return change, direction @ contrast, poisson, observed / spare, df.clip(1, member.shape[0])
