"""A quasi-likelihood test of counts, with donors as the replicates (Lund et al., 2012, as in edgeR)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

from unbraid._stats._effects import effect_table
from unbraid._stats._moderation import moderate
from unbraid._stats._regression import fit_counts
from unbraid.strastive.genes._comparisons import Replicates

_DISPERSION = 0.05
_PRIOR_COUNT = 0.25
_MAX_PRIOR_DF = 10
"""A few genes, such as those of the sex chromosomes, vary far more between donors than any fitted prior allows."""
_OUTLIER_RATIO = 2
_BLOCK_VALUES = 4_000_000


@dataclass
class Changes:
    """A regression of each gene, or of anything else that is counted. Each array has a row for each.

    Attributes
    ----------
    change, error
        Each term's coefficient in natural logs, and its standard error.
    precision
        That of one unit's log count, if the variance is as modelled. It does not depend on the change.
    bias
        The most by which each coefficient may be off. It widens the interval, and only what exceeds it is tested
        (as in TREAT; McCarthy and Smyth, 2009).
    """

    change: np.ndarray
    error: np.ndarray
    df: np.ndarray
    precision: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(cls, observed: np.ndarray, expected: np.ndarray, chosen: Replicates) -> Self:
        """Fit log E[observed] = log expected + an intercept per group + design · β, to the chosen units x genes.

        The variance is s² (μ + 0.05 μ²), with each gene's s² moderated towards the others', and never taken as less
        than that of Poisson counts.
        """
        n_blocks = min(observed.size * chosen.design.shape[1] // _BLOCK_VALUES + 1, observed.shape[1])
        blocks = zip(*(np.array_split(table.T, n_blocks) for table in (observed, expected)), strict=True)
        fits = [_fit(counts.astype(float), baseline.clip(min=1e-6), chosen) for counts, baseline in blocks]
        change, unscaled, scale, level = map(np.concatenate, zip(*fits, strict=True))
        scale, df = moderate(scale.clip(min=1e-3), chosen.df, level, max_prior_df=_MAX_PRIOR_DF)
        poisson = 1 / (1 + _DISPERSION * level)
        error = np.sqrt(np.maximum(scale, poisson)[:, None] * unscaled)
        return cls(change, error, df, level * poisson, np.zeros_like(change))

    @property
    def p(self) -> np.ndarray:
        """Each term's two-sided p-value."""
        excess = (np.abs(self.change) - self.bias).clip(min=0)
        return 2 * stats.t.sf(excess / self.error, self.df[:, None])

    def table(self, *, bend: bool = False) -> pd.DataFrame:
        """Return the first term's `log2fc`, `lower`, `upper` and `p`.

        With `bend`, the second term is given under that name, and `p` is for either being non-zero (Šidák).
        """
        p = self.p
        table = effect_table(self.change[:, 0], self.error[:, 0], self.df).drop(columns="q")
        table["lower"] -= self.bias[:, 0] / np.log(2)
        table["upper"] += self.bias[:, 0] / np.log(2)
        if not bend:
            return table.assign(p=p[:, 0])
        smaller = p[:, :2].min(axis=1)
        return table.assign(p=smaller * (2 - smaller), bend=self.change[:, 1] / np.log(2))


def _fit(observed: np.ndarray, expected: np.ndarray, chosen: Replicates) -> tuple[np.ndarray, ...]:
    """Return each row's coefficients, their variances if s² is 1, its own s², and its mean count."""
    counts = _with_prior(_without_outlier(observed, expected), expected)
    fit = fit_counts(counts, expected, chosen.design, _DISPERSION, chosen.groups)
    scale = (fit.weights * np.square(counts / fit.mean - 1)).sum(axis=1) / chosen.df
    return fit.coefficients, fit.covariance.diagonal(axis1=1, axis2=2), scale, counts.mean(axis=1)


def pooled_change(observed: np.ndarray, expected: np.ndarray, chosen: Replicates) -> np.ndarray:
    """Return genes x terms from the same regression with Poisson weights: the change in all cells taken together."""
    expected = expected.T.clip(min=1e-6)
    return fit_counts(_with_prior(observed.T, expected), expected, chosen.design, 0, chosen.groups).coefficients


def _with_prior(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Add a prior count in proportion to the expectation. It keeps fits finite, and favours neither direction."""
    return observed + _PRIOR_COUNT * expected / expected.mean(axis=1, keepdims=True)


def _without_outlier(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Hold each row's highest unit to twice the level of the next, so that no call rests on one sample alone."""
    levels = (observed + 1) / expected
    levels[np.arange(len(levels)), (observed / expected).argmax(axis=1)] = 0
    return np.minimum(observed, _OUTLIER_RATIO * levels.max(axis=1, keepdims=True) * expected)
