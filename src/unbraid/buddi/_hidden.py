"""Groups of samples that differ for a reason that no column names."""

from typing import NamedTuple

import numpy as np
from scipy import stats

_MIN_UNITS = 6
_MIN_GROUP = 2
_MIN_SHARE_OF_GENES = 0.15
_DIRECTIONS = 8


class Hidden(NamedTuple):
    """One finding."""

    members: np.ndarray
    """Flags the smaller side of the split, among all samples."""
    n_genes: int
    """How many genes differ between the sides, at a false discovery rate of 5%."""
    variance_share: float


def find_hidden(residuals: np.ndarray, classes: np.ndarray, units: np.ndarray) -> list[Hidden]:
    """Look within each condition for a split of the residuals (genes by samples) that moves many genes."""
    found = []
    for condition in np.unique(classes):
        own = np.unique(units[classes == condition])
        if len(own) < _MIN_UNITS:
            continue
        values = np.stack([residuals[:, units == unit].mean(axis=1) for unit in own])
        values = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-3)
        side, variance_share = _best_split(values)
        p = np.nan_to_num(stats.ttest_ind(values[side], values[~side]).pvalue, nan=1)
        n_genes = int((stats.false_discovery_control(p) < 0.05).sum())
        if n_genes >= _MIN_SHARE_OF_GENES * len(p):
            found.append(Hidden(np.isin(units, own[side]), n_genes, variance_share))
    return found


def _best_split(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Cut centred rows in two across their first components. Returns the smaller side, and its share of variance."""
    gram, n = (values @ values.T).astype(float), len(values)
    angles, sizes = np.linspace(0, np.pi, _DIRECTIONS, endpoint=False), np.arange(1, n)
    best, members = -1.0, np.arange(_MIN_GROUP)
    for scores in np.column_stack([np.sin(angles), np.cos(angles)]) @ np.linalg.eigh(gram)[1][:, -2:].T:
        order = np.argsort(scores)
        between = gram[np.ix_(order, order)].cumsum(0).cumsum(1).diagonal()[:-1] * n / (sizes * (n - sizes))
        between[np.minimum(sizes, n - sizes) < _MIN_GROUP] = -1
        if between.max() > best:
            best, members = between.max(), order[: sizes[between.argmax()]]
    side = np.isin(np.arange(n), members)
    return side if side.sum() <= n / 2 else ~side, best / max(gram.trace(), 1e-9)
