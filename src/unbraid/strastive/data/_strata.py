"""Splits that keep each donor whole and spread the target evenly over the parts."""

import numpy as np
import pandas as pd


def order_by_target(targets: pd.DataFrame, rng: np.random.Generator) -> pd.Index:
    """Sort the rows of a donors x targets table by target, breaking ties at random."""
    shuffled = targets.iloc[rng.permutation(len(targets))]
    if targets.shape[1] == 0:
        return shuffled.index
    return shuffled.sort_values(list(targets.columns), kind="stable").index


def draw_evenly(ordered: pd.Index, n: int, rng: np.random.Generator) -> pd.Index:
    """Draw `n` of the ordered donors at equal spacing, from a random start."""
    positions = (np.arange(n) + rng.random()) * len(ordered) / max(n, 1)
    return ordered[positions.astype(int)]


def deal_folds(ordered: pd.Index, n_folds: int, rng: np.random.Generator) -> pd.Series:
    """Give each ordered donor a fold, so that each run of `n_folds` donors covers every fold."""
    n_runs = -(-len(ordered) // n_folds)
    folds = np.concatenate([rng.permutation(n_folds) for _ in range(n_runs)])
    return pd.Series(folds[: len(ordered)], index=ordered)
