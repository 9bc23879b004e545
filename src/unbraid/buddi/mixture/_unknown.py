"""Cells that the bulk has and the reference lacks.

Such cells leave two traces. Their own genes are far higher than the reference predicts, and rise and fall together.
And they add reads to the ordinary genes but not to the known types' markers, so they dilute the markers. A response or
a poor library can leave either trace alone, so the cells are taken to be there only if the dilution follows the own
genes among samples of one condition.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats
from statsmodels.regression.linear_model import OLS

from unbraid.buddi.mixture._constants import LEVEL

_OUTLIER = 3
"""Own genes exceed the reference by this many SDs of the platform term."""
_FEWEST_OWN_GENES = 5
"""A few genes can vary together through one genotype, as those of the Y chromosome do."""
_LARGEST_FRACTION = 0.99


class UnknownCells(NamedTuple):
    """How many there are in each sample."""

    odds: np.ndarray
    """Their reads of an ordinary gene, over those of the known types."""
    solver: np.ndarray
    """Weights for the samples, which give a gene's slope on the log odds."""
    design: np.ndarray

    def odds_of_genes(self, residuals: np.ndarray) -> np.ndarray:
        """Return, for a sample with the typical `odds`, each gene's reads from these cells over its other reads.

        A gene's slope on the cells' log odds is their fraction of its reads. It is shrunk to an ordinary gene's, under
        a prior with the variance of a uniform fraction.
        """
        ordinary = np.mean(self.odds / (1 + self.odds))
        left = residuals - residuals @ np.linalg.pinv(self.design).T @ self.design.T
        error = (left**2).sum(axis=1) / max(len(self.odds) - self.design.shape[1], 1) * (self.solver @ self.solver)
        fraction = ordinary + (residuals @ self.solver - ordinary) / (1 + 12 * error)
        fraction = fraction.clip(1 - _LARGEST_FRACTION, _LARGEST_FRACTION)
        return fraction / (1 - fraction)


def find_unknown(
    residuals: np.ndarray, is_marker: np.ndarray, is_faint: np.ndarray, design: np.ndarray, controls: np.ndarray
) -> UnknownCells | None:
    """Look for missing cells in the `residuals` (well-read genes by samples) of the known types' sum, in logs.

    Own genes are sought among those that `is_faint` flags: the known types express them little.
    """
    amount = _follow_own_genes(residuals, is_faint & ~is_marker, design, controls)
    if amount is None or is_marker.all():
        return None
    centred = residuals - residuals.mean(axis=1, keepdims=True)
    dilution = np.exp(np.median(centred[~is_marker], axis=0))
    # An error in a sample's markers moves both measures alike, so the test takes the one relative to the other.
    test = OLS(np.log(dilution), np.column_stack([np.log(amount / dilution), design])).fit()
    if test.tvalues[0] < stats.t.isf(LEVEL, test.df_resid):
        return None
    terms = np.column_stack([amount, design])
    slope = np.linalg.lstsq(terms, dilution)[0][0]
    if slope <= 0:
        return None
    added = slope * amount
    known = max(np.mean((dilution - added)[controls]), (1 - _LARGEST_FRACTION) * dilution.mean())
    odds = added / known
    terms[:, 0] = np.log(odds)
    return UnknownCells(odds, np.linalg.pinv(terms)[0], terms)


def _follow_own_genes(
    residuals: np.ndarray, eligible: np.ndarray, design: np.ndarray, controls: np.ndarray
) -> np.ndarray | None:
    """Return each sample's relative amount of the genes that exceed the reference in the controls and vary together."""
    excess = np.log(np.exp(residuals[:, controls]).mean(axis=1))
    is_outlier = excess - np.median(excess) > _OUTLIER * stats.median_abs_deviation(excess, scale="normal")
    candidates = residuals[is_outlier & eligible]
    within = candidates - candidates @ np.linalg.pinv(design).T @ design.T
    if len(candidates) < _FEWEST_OWN_GENES or len(design) < design.shape[1] + 2:
        return None
    loadings = np.linalg.svd(within, full_matrices=False)[0][:, 0]
    loadings *= np.sign(loadings.sum())
    own = candidates[loadings > loadings.max() / 2]
    if len(own) < _FEWEST_OWN_GENES:
        return None
    return np.exp(np.median(own - own.mean(axis=1, keepdims=True), axis=0))
