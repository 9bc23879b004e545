"""Find two samples whose conditions were exchanged.

Each pair, or else each sample, is scored by how far it goes the way that the others go from one condition to the
other. A responder scores about 1, a subject who does not respond about 0, and a swap about -1. A swap is named only
where the scores fall into such groups beyond doubt, and where an unrecorded trait would seldom sort them so.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special, stats

from unbraid._stats._design import Design
from unbraid.pp._columns import completed

_N_GENES = 3000
_FEWEST = 4
_MOST_SAMPLES = 200
"""Beyond this many in two conditions, one swap moves a fold change by 2% at most."""
_MOST_CONDITIONS = 12
_MOST_TURNED = 4
_FOLDS = 20
_RIDGE = 0.1
_ALPHA = 0.005
_RARER = 10
"""How much rarer each further swap is taken to be."""
_SURE = 0.01
_POSSIBLE = 0.1
_ODDS = 20
"""How much likelier a swap must be than a subject who does not respond."""


@dataclass(frozen=True)
class Swap:
    """Samples that look like each other's condition."""

    rows: np.ndarray
    chance: float
    """That of so good a match with the conditions, for a trait of two levels that has nothing to do with them."""

    @property
    def is_sure(self) -> bool:
        """Whether the study is large enough to rule out such a trait."""
        return self.chance < _SURE


def find_swaps(values: np.ndarray, design: Design, sheet: pd.DataFrame, strata: np.ndarray) -> list[Swap]:
    """Find the swaps among samples by genes. Subjects of different `strata` may respond in opposite ways.

    Samples are no swap if a column of the `sheet`, such as sex or batch, sorts them as their expression does.
    """
    conditions = np.unique(design.effects, axis=0, return_inverse=True)[1].ravel()
    first_rows = np.unique(design.units, return_index=True)[1]
    units = pd.DataFrame({"subject": design.subjects, "condition": conditions, "stratum": strata}).iloc[first_rows]
    units = units.reset_index(drop=True)
    comparisons = _comparisons(units)
    if not comparisons:
        return []
    logs = design.unit_means(_logs(values))
    labels = [completed(column.iloc[first_rows]).to_numpy() for _, column in sheet.items()]
    alpha = _ALPHA / len(comparisons)
    candidates = []
    for side in comparisons:
        for found in (_in_pairs(logs, units["subject"], side, alpha), _across_subjects(logs, side, alpha)):
            if found and not any(_explains(column, side, found) for column in labels):
                candidates += found
                break
    return [Swap(np.flatnonzero(np.isin(design.units, swap.rows)), swap.chance) for swap in _distinct(candidates)]


def _comparisons(units: pd.DataFrame) -> list[pd.Series]:
    """For each two conditions of a stratum, give the units of the first -1, and those of the second 1."""
    comparisons = []
    for _, members in units.groupby("stratum"):
        sizes = members["condition"].value_counts().sort_index().nlargest(_MOST_CONDITIONS)
        for first, second in combinations(sizes.index[sizes >= _FEWEST], 2):
            if sizes[first] + sizes[second] <= _MOST_SAMPLES:
                comparisons.append(members["condition"].map({first: -1, second: 1}).dropna())
    return comparisons


def _logs(values: np.ndarray) -> np.ndarray:
    """Return the log expression of the best-expressed genes, with each sample's median gene at zero."""
    shares = (1 / values.sum(axis=1, dtype=float)).astype(np.float32)
    mean = shares @ values / len(values)
    genes = np.argsort(-mean, kind="stable")[: min(_N_GENES, np.count_nonzero(mean))]
    logs = np.log(values[:, genes] * shares[:, None] / mean[genes] + 0.05)
    return logs - np.median(logs, axis=1, keepdims=True)


def _in_pairs(logs: np.ndarray, subjects: pd.Series, side: pd.Series, alpha: float) -> list[Swap]:
    """Find the subjects whose change is the mirror image of the others'."""
    table = pd.DataFrame({"unit": side.index, "subject": subjects[side.index], "side": side})
    pairs = table.pivot(index="subject", columns="side", values="unit").dropna().to_numpy(int)
    if len(pairs) < _FEWEST:
        return []
    changes = logs[pairs[:, 1]] - logs[pairs[:, 0]]
    scores = _scores(changes)
    kept = np.arange(len(pairs))
    swapped = _mirrored(scores, alpha)
    if not swapped.any() and (scores < 0).any():
        # Subjects who do not respond would hide a swap, so try again without them.
        kept = np.flatnonzero(np.abs(scores) > np.median(np.abs(scores)) / 3)
        if not len(pairs) * 3 / 4 <= len(kept) < len(pairs):
            return []
        swapped = _mirrored(_scores(changes[kept]), alpha / 2)
    # Such a trait rises in a quarter of the pairs, and falls in a quarter.
    sizes = [swapped.sum(), len(pairs) - len(kept), len(kept) - swapped.sum()]
    chance = 2 * stats.multinomial.pmf(sizes, len(pairs), [0.25, 0.5, 0.25])
    return [Swap(rows, chance) for rows in pairs[kept[swapped]] if chance < _POSSIBLE]


def _across_subjects(logs: np.ndarray, side: pd.Series, alpha: float) -> list[Swap]:
    """Find samples that lie in the other group, as many in each. A treated sample alone there did not respond."""
    given = side.to_numpy()
    logs = logs[side.index]
    strays = _mirrored(_scores(logs, given), alpha)
    n_treated = np.sum(given > 0)
    chance = 2 * stats.hypergeom.pmf(n_treated - strays.sum() // 2, len(given), n_treated, n_treated)
    if not strays.any() or given[strays].sum() != 0 or chance > _POSSIBLE:
        return []
    return [Swap(side.index[strays].to_numpy(), chance)]


def _scores(rows: np.ndarray, sides: np.ndarray | None = None) -> np.ndarray:
    """Score each row by the others. The most negative is turned round, so that it does not mislead, and so on.

    The rows are changes or, with `sides` of ±1, samples. Those are measured from the midpoint of the two sides.
    """
    given = np.ones(len(rows)) if sides is None else sides
    signs = given.copy()
    folds = np.arange(len(rows)) % _FOLDS
    scores = np.zeros(len(rows))
    for _ in range(_MOST_TURNED + 1):
        for fold in np.unique(folds):
            others = folds != fold
            origin = 0 if sides is None else _midpoint(rows[others], signs[others])
            weights = _discriminant((rows[others] - origin) * signs[others, None])
            scores[~others] = given[~others] * ((rows[~others] - origin) @ weights)
        unturned = np.where(signs == given, scores, 0)
        if unturned.min() >= 0:
            break
        signs[unturned.argmin()] *= -1
    return scores


def _midpoint(rows: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.mean([rows[sides == side].mean(axis=0) for side in np.unique(sides)], axis=0)


def _discriminant(rows: np.ndarray) -> np.ndarray:
    """Return the genes' weights that give the rows' mean a score of 1, by Fisher's discriminant with a ridge.

    They look past the genes, and the directions, in which the rows differ among themselves, such as composition.
    """
    mean = rows.mean(axis=0)
    variance = rows.var(axis=0, ddof=1)
    spread = np.sqrt(variance + np.median(variance) + 1e-12)
    target = mean / spread
    scatter = (rows - mean) / spread
    gram = scatter @ scatter.T
    ridge = (_RIDGE * gram.diagonal().mean() + 1e-12) * np.eye(len(rows))
    weights = target - np.linalg.solve(gram + ridge, scatter @ target) @ scatter
    return weights / spread / (weights @ target + 1e-12)


def _mirrored(scores: np.ndarray, alpha: float) -> np.ndarray:
    """Flag the negative scores, if they are a minority and surely mirror the others.

    That is a t-test between two groups about ±μ, corrected for all the ways to choose the groups.
    """
    negative = scores < 0
    n_negative = negative.sum()
    if not 0 < n_negative < len(scores) / 2:
        return np.zeros(len(scores), bool)
    mean = np.abs(scores).mean()
    variance = np.abs(scores).var(ddof=1) + 1e-12
    t = 2 * mean / np.sqrt(variance * (1 / n_negative + 1 / (len(scores) - n_negative)))
    p = stats.t.sf(t, len(scores) - 1) * special.comb(len(scores), n_negative)
    # The log odds of a normal about the mirrored mean, against one about zero.
    log_odds = (scores**2 - (scores + mean) ** 2) / (2 * variance)
    sure = p * _RARER ** (n_negative - 1) < alpha and (log_odds[negative] > np.log(_ODDS)).all()
    return negative & sure


def _explains(column: np.ndarray, side: pd.Series, swaps: list[Swap]) -> bool:
    """Whether a column's levels give the groups that the samples seem to be in."""
    levels = pd.Series(column[side.index], side.index)
    apparent = side.where(~side.index.isin(np.concatenate([swap.rows for swap in swaps])), -side)
    return bool(levels.nunique() <= len(levels) / 2 and (apparent.groupby(levels).nunique() == 1).all())


def _distinct(candidates: list[Swap]) -> list[Swap]:
    """Keep the surest of the swaps that share a sample."""
    kept: list[Swap] = []
    for swap in sorted(candidates, key=lambda swap: swap.chance):
        if not any(np.isin(swap.rows, other.rows).any() for other in kept):
            kept.append(swap)
    return kept
