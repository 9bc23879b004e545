"""Cells that the bulk has and the reference lacks.

Such cells leave two traces. Their own genes are far higher than the reference predicts, and rise and fall together.
And they add reads to the ordinary genes but not to the known types' markers, so they dilute the markers. A response or
a poor library can leave either trace alone, so the cells are taken to be there only if the dilution follows the own
genes among samples of one condition.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats
from statsmodels.regression.linear_model import OLS

from unbraid._stats import _design
from unbraid.buddi.mixture._constants import LEVEL, MISMATCH

_OUTLIER = 3
"""Own genes exceed the reference by this many SDs of the platform term, or of a profile's usual error."""
_FEWEST_OWN_GENES = 5
"""A few genes can vary together through one genotype, as those of the Y chromosome do."""
_MOST_SETS = 3
_LEAST_OWN_READS = 0.01
_LARGEST_FRACTION = 0.99


class UnknownCells(NamedTuple):
    """How many there are in each sample."""

    odds: np.ndarray
    """Their reads of an ordinary gene, over those of the known types."""
    solver: np.ndarray
    """Weights for the samples, which give a gene's slope on the log odds."""
    design: np.ndarray
    """The log odds, and then the study's design."""
    own_reads: float
    """The part of their reads that their own genes would make."""

    @property
    def are_cells(self) -> bool:
        """Cells spend several percent of their reads on their own genes. Genes that follow RNA quality are fainter."""
        return self.own_reads > _LEAST_OWN_READS

    def follow(self, proportions: np.ndarray) -> bool:
        """Whether the known types' `proportions` explain half of their variance, as for genes the reference missed."""
        design = self.design[:, 1:]
        with_types = OLS(self.odds, linalg.orth(np.column_stack([design, proportions]))).fit()
        return with_types.df_resid < 1 or 2 * with_types.scale < OLS(self.odds, design).fit().scale

    def odds_of_genes(self, residuals: np.ndarray, resemblance: np.ndarray) -> np.ndarray:
        """Return, for a sample with the typical `odds`, each gene's reads from these cells over its other reads.

        A gene's slope on the cells' log odds is their fraction of its reads. It is shrunk to what it would be if they
        had `resemblance` times the known types' level of it, under a beta prior with the weight of a uniform one.
        """
        odds = np.outer(resemblance, self.odds)
        expected = np.mean(odds / (1 + odds), axis=1)
        prior_variance = expected * (1 - expected) / 3
        left = _design.residuals(residuals.T, self.design, np.zeros(len(self.design))).T
        error = (left**2).sum(axis=1) / max(len(self.odds) - self.design.shape[1], 1) * (self.solver @ self.solver)
        fraction = expected + (residuals @ self.solver - expected) * prior_variance / (prior_variance + error)
        fraction = fraction.clip((1 - _LARGEST_FRACTION) * expected, _LARGEST_FRACTION)
        return fraction / (1 - fraction)


def find_unknown(
    residuals: np.ndarray, genes: pd.DataFrame, design: np.ndarray, controls: np.ndarray
) -> Iterator[UnknownCells]:
    """Yield what may be missing cells in the `residuals` (well-read genes by samples) of the known types' sum, in logs.

    `genes` has each one's `share` of the reads, and flags: it is a `marker`, or is `faint` in all known types. Each set
    of own genes that is tried gets half of the error rate that is left.
    """
    is_marker = genes["marker"].to_numpy()
    if is_marker.all() or len(design) < design.shape[1] + 2:
        return
    centred = residuals - residuals.mean(axis=1, keepdims=True)
    dilution = np.exp(np.median(centred[~is_marker], axis=0))
    excess = np.log(np.exp(residuals[:, controls]).mean(axis=1))
    spread = max(stats.median_abs_deviation(excess, scale="normal"), MISMATCH)
    is_outlier = excess - np.median(excess) > _OUTLIER * spread
    candidates = np.flatnonzero(is_outlier & genes["faint"] & ~is_marker)
    within = _design.residuals(centred[candidates].T, design, np.zeros(len(design))).T

    for number, own in enumerate(islice(_gene_sets(within, candidates), _MOST_SETS), 1):
        amount = np.exp(np.median(centred[own], axis=0))
        # An error in a sample's markers moves both measures alike, so the test takes the one relative to the other.
        test = OLS(np.log(dilution), np.column_stack([np.log(amount / dilution), design])).fit()
        follows = test.tvalues[0] > stats.t.isf(LEVEL / 2**number, test.df_resid)
        added = amount * np.linalg.lstsq(np.column_stack([amount, design]), dilution)[0][0]
        size = added.mean() / dilution.mean()
        if follows and size > 0:
            known = max(np.mean((dilution - added)[controls]), (1 - _LARGEST_FRACTION) * dilution.mean())
            terms = np.column_stack([np.log(added / known), design])
            yield UnknownCells(added / known, np.linalg.pinv(terms)[0], terms, genes["share"].iloc[own].sum() / size)


def _gene_sets(residuals: np.ndarray, candidates: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the numbers of `candidates` whose rows of `residuals` vary together, the most variable set first."""
    while len(candidates) >= _FEWEST_OWN_GENES:
        loadings = np.linalg.svd(residuals, full_matrices=False)[0][:, 0]
        together = loadings / loadings[np.abs(loadings).argmax()] > 1 / 2
        if together.sum() >= _FEWEST_OWN_GENES:
            yield candidates[together]
        candidates = candidates[~together]
        residuals = residuals[~together]
