"""Tests that permute donors' labels, and so count donors, not cells, as replicates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from unbraid._stats._design import centred, unit_length

ALPHA = 0.05
N_PERMUTATIONS = 4000


@dataclass
class Relabellings:
    """Orders of the units that are equally likely if the target has no effect. The first is the true one."""

    orders: np.ndarray

    @classmethod
    def draw(cls, donors: np.ndarray, design: np.ndarray, rng: np.random.Generator) -> "Relabellings":
        """Exchange whole sets of labels among donors with equally many units, and shuffle each set."""
        codes = pd.factorize(donors)[0]
        by_donor = np.argsort(codes, kind="stable")
        sizes = np.bincount(codes)[codes[by_donor]]
        orders = np.tile(np.arange(len(codes)), (N_PERMUTATIONS, 1))
        for size in np.unique(sizes):
            units = by_donor[sizes == size].reshape(-1, size)
            partners = rng.permuted(np.tile(np.arange(len(units)), (N_PERMUTATIONS - 1, 1)), axis=1)
            orders[1:, units] = rng.permuted(units[partners], axis=2)
        labels = np.unique(design, axis=0, return_inverse=True)[1].ravel()
        distinct = np.unique(labels[orders], axis=0, return_index=True)[1]
        # With few donors the draws cover every labelling, and counting each once makes the test exact.
        return cls(orders[np.sort(distinct)] if len(distinct) < N_PERMUTATIONS / 10 else orders)

    def correlations(self, design: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Pearson's r under each order: orders x columns of `design` x columns of `scores`."""
        together = np.zeros(len(design))
        design = unit_length(centred(design, together))
        scores = unit_length(centred(scores, together))
        return np.stack([column[self.orders] @ scores for column in design.T], axis=1)


def p_value(statistics: np.ndarray) -> float:
    """Return the fraction of statistics that are at least as large as the first."""
    return float(adjusted_p_values(statistics[:1], statistics[1:])[0])


def adjusted_p_values(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Compare each statistic with `null`, which holds the largest of them under each other permutation."""
    return (1 + (null >= observed[..., None] - 1e-9).sum(axis=-1)) / (1 + len(null))
