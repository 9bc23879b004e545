"""Groups of samples that differ for a reason that no column names."""

from typing import NamedTuple

import numpy as np
from scipy import stats

_MIN_SAMPLES = 6
_MIN_GROUP = 2
_MIN_SEPARATION = 0.8
_MIN_SHARE_OF_GENES = 0.05
_COMPONENTS = 2


class Hidden(NamedTuple):
    """One finding."""

    members: np.ndarray
    """Flags the smaller side of the split, among all samples."""
    n_genes: int
    """How many genes differ between the sides, at a false discovery rate of 5%."""
    variance_share: float


def find_hidden(residuals: np.ndarray, classes: np.ndarray, units: np.ndarray) -> list[Hidden]:
    """Look within each condition for a clean split of the residuals (genes by samples) that moves many genes."""
    found = []
    for condition in np.unique(classes):
        own = np.unique(units[classes == condition])
        if len(own) < _MIN_SAMPLES:
            continue
        values = np.stack([residuals[:, units == unit].mean(axis=1) for unit in own])
        values -= values.mean(axis=0)
        left, singular, _ = np.linalg.svd(values / (values.std(axis=0) + 1e-3), full_matrices=False)
        for scores, share in zip(left.T[:_COMPONENTS], singular**2 / (singular**2).sum(), strict=False):
            side, separation = _best_split(scores)
            if separation < _MIN_SEPARATION:
                continue
            p = np.nan_to_num(stats.ttest_ind(values[side], values[~side]).pvalue, nan=1)
            n_genes = int((stats.false_discovery_control(p) < 0.05).sum())
            if n_genes >= _MIN_SHARE_OF_GENES * len(p):
                found.append(Hidden(np.isin(units, own[side]), n_genes, float(share)))
    return found


def _best_split(scores: np.ndarray) -> tuple[np.ndarray, float]:
    """Cut centred scores in two. Returns the smaller side, and the share of their variance between the sides."""
    order, n = np.argsort(scores), len(scores)
    sizes = np.arange(_MIN_GROUP, n - _MIN_GROUP + 1)
    between = scores[order].cumsum()[sizes - 1] ** 2 * n / (sizes * (n - sizes))
    side = np.isin(np.arange(n), order[: sizes[between.argmax()]])
    return side if side.sum() <= n / 2 else ~side, float(between.max() / (scores @ scores))
