"""Empirical Bayes over genes: variances are shrunk to their trend, and estimates to zero."""

import numpy as np
from scipy import optimize, special, stats

_GENES_PER_DEGREE = 30
_EM_STEPS = 100


def moderate(
    variance: np.ndarray, df: np.ndarray | float, level: np.ndarray, *, max_prior_df: float = 2000
) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each gene's variance to a trend in expression (Smyth, 2004, Stat. Appl. Genet. Mol. Biol. 3:3).

    The variances get a scaled F prior with d₀ degrees of freedom about the trend s₀², fitted by the moments of their
    logs. The moderated variance is (d₀ s₀² + d s²) / (d₀ + d).

    Parameters
    ----------
    variance, df
        Each gene's estimate s², and its degrees of freedom d.
    level
        Anything that orders the genes by expression.
    max_prior_df
        The most that the prior may count for.

    Returns
    -------
    The moderated variances, and their degrees of freedom d₀ + d.
    """
    df = np.broadcast_to(df, variance.shape)
    floor = 1e-4 * np.median(variance) + 1e-12
    logs = np.log(variance.clip(min=floor)) - special.digamma(df / 2) + np.log(df / 2)
    noise = special.polygamma(1, df / 2)
    rank = stats.rankdata(level) / len(level)
    degree = min(3, len(np.unique(level)) // _GENES_PER_DEGREE)
    trend = np.polyval(np.polyfit(rank, logs, degree, w=noise**-0.5), rank)
    excess = np.average((logs - trend) ** 2 - noise, weights=1 / noise)
    excess = max(excess, special.polygamma(1, max_prior_df / 2))
    prior_df = 2 * optimize.brentq(lambda half: special.polygamma(1, half) - excess, 1e-3, max_prior_df)
    prior = np.exp(trend + special.digamma(prior_df / 2) - np.log(prior_df / 2))
    return (prior_df * prior + df * variance) / (prior_df + df), prior_df + df


def shrink(estimate: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return posterior means under a prior that is learnt from all the estimates (Stephens, 2017, Biostatistics 18).

    Each estimate is normal about its true value, with the positive standard deviation `error`. The prior is on their
    ratio, since a precisely measured gene can show a smaller change: a mixture of normals about zero, of which the
    first has no width.
    """
    z = estimate / error
    widths = np.append(0, np.geomspace(0.25, max(2 * np.abs(z).max(), 1), 12))
    total = widths**2 + 1
    likelihood = special.softmax(-(z[:, None] ** 2 / total + np.log(total)) / 2, axis=1)
    weights = np.full(len(widths), 1 / len(widths))
    for _ in range(_EM_STEPS):
        weights = weights * ((1 / (likelihood @ weights)) @ likelihood) / len(estimate)
    posterior = likelihood * weights / (likelihood @ weights)[:, None]
    return estimate * (posterior * widths**2 / total).sum(axis=1)
