"""Estimating each cell type's response from the training donors' sums."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats
from statsmodels.regression.linear_model import OLS

from unbraid._stats._moderation import shrink
from unbraid._stats._permutation import ALPHA
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL, Study
from unbraid.strastive.data._units import unit_means
from unbraid.strastive.genes._comparisons import Comparison, Contrast, Replicates
from unbraid.strastive.genes._count_test import pooled_change
from unbraid.strastive.genes._gene_tests import TypeSums
from unbraid.strastive.genes._responses import Response, log_profile
from unbraid.strastive.genes._sums import CleanCounts

_MIN_DONORS = 3
_MIN_GENES = 3
"""A response is this many genes. One donor with red cells in their sample can make one or two look certain."""


@dataclass
class _Measured:
    """One type's response to one contrast, as terms x features: the shift, its standard error, and p-values.

    `profiles` has the log(1 + counts per 10,000) of each of the `chosen` units.
    """

    shift: np.ndarray
    error: np.ndarray
    p: np.ndarray
    profiles: np.ndarray
    chosen: Replicates

    def follows(self, shift: np.ndarray) -> float:
        """Return the one-sided p-value of the units moving along other types' `shift`, with donors as replicates."""
        if not shift.any():
            return 1.0
        fit = OLS(self.profiles @ shift, self.chosen.with_intercepts).fit()
        return float(stats.t.sf(fit.tvalues[0], fit.df_resid))


def fit_response(study: Study, counts: CleanCounts, target: Covariate, train: np.ndarray) -> Response:
    """Regress each type's genes on a target in the `train` cells, and let the types learn from each other.

    A type responds if its k-th smallest p-value is below k / m of 5%, where m is the number of tests in all types and
    k is 3 (Rüger, 1978). A type with too few cells for that responds if its donors move as those types do, by one test.
    A type that cannot be tested, such as one that was never seen treated, takes after the types that resemble it.
    """
    comparison = Comparison.of(study, target, train)
    versions = counts.sums_with_raw(comparison.units)
    n_cells = counts.n_cells(comparison.units)
    donors = comparison.contrasts[0].donors
    types = [i for i, sizes in enumerate(n_cells) if len(set(donors[sizes > 0])) >= _MIN_DONORS]
    design = unit_means(study.design(target), comparison.units)
    baseline = np.array([_baseline(versions[0][i], design, target) for i in types])

    shifts = np.zeros((len(types), target.width, versions[0].shape[2]), np.float32)
    responds = np.zeros(len(types), bool)
    bends = False
    testable = False
    for columns, contrast in _terms(comparison, target, design):
        fits = {k: _measure(versions, i, n_cells[i], contrast, counts.cells.modalities) for k, i in enumerate(types)}
        measured = {k: fit for k, fit in fits.items() if fit is not None}
        if not measured:
            continue
        testable = True
        limit = ALPHA * _MIN_GENES / len(comparison.contrasts) / sum(fit.p.size for fit in measured.values())
        called = {k: (fit.p <= limit).sum(axis=1) for k, fit in measured.items()}
        found = np.array([called[k].sum() >= _MIN_GENES for k in measured])
        bends |= any(number[1:].sum() >= _MIN_GENES for number in called.values())
        # Only the surest genes are followed. The others' shifts hold chance differences, which a donor's types share.
        surest = np.array([fit.shift * (fit.p <= limit) for fit in measured.values()]) * found[:, None, None]
        borrowed = _borrowed(surest, np.array(list(measured)), baseline)[0]
        found |= [fit.follows(borrowed[k, 0]) < ALPHA / len(measured) for k, fit in measured.items()]
        shifts[:, columns], responding = _share(measured, found, baseline)
        responds |= responding

    names = [str(counts.type_names[i]) for i in types]
    if not testable:
        return Response([])
    by_type = dict(zip(names, shifts, strict=True)) | {ALL: shifts[responds if responds.any() else ...].mean(axis=0)}
    return Response([name for name, moves in zip(names, responds, strict=True) if moves], by_type, bends=bends)


def _terms(comparison: Comparison, target: Covariate, design: np.ndarray) -> list[tuple[slice, Contrast]]:
    """Pair each contrast with the columns of the target's design that it estimates."""
    if target.levels:
        return [(slice(i, i + 1), contrast) for i, contrast in enumerate(comparison.contrasts, 1)]
    return [(slice(None), replace(comparison.contrasts[0], tested=design))]


def _baseline(sums: np.ndarray, design: np.ndarray, target: Covariate) -> np.ndarray:
    """Return a type's profile in the controls, or in all units if it has none."""
    controls = sums[design[:, 0] == 1] if target.levels else sums
    return log_profile((controls if controls.any() else sums).sum(axis=0))


def _measure(
    versions: list[np.ndarray], position: int, n_cells: np.ndarray, contrast: Contrast, modalities: list[slice]
) -> _Measured | None:
    """Fit the counts, and restate the fitted means as slopes of log(1 + counts per 10,000)."""
    n_terms = contrast.tested.shape[1]
    chosen = contrast.replicates(n_cells)
    if chosen is None and n_terms > 1:  # Too few donors for a bend.
        straight = _measure(versions, position, n_cells, replace(contrast, tested=contrast.tested[:, :1]), modalities)
        return straight and replace(
            straight,
            shift=np.vstack([straight.shift, 0 * straight.shift]),
            error=np.vstack([straight.error, straight.error]),
            p=np.vstack([straight.p, 1 + 0 * straight.p]),
        )
    if chosen is None:
        return None
    terms = contrast.tested[chosen.rows] - contrast.tested[chosen.rows].mean(axis=0)
    parts = []
    for block in modalities:
        sums = TypeSums.of([table[:, :, block] for table in versions], position).take(chosen.rows)
        changes = sums.fit(chosen, np.arange(sums.observed.shape[2]))[0]
        pooled = pooled_change(sums.observed[0], sums.expected[0], chosen)
        relative = np.exp((terms @ pooled[:, :n_terms].T).clip(-20, 20))
        level = sums.observed[0].sum(axis=0) / (sums.observed[0].sum(axis=1) @ relative).clip(min=1e-30)
        fitted = log_profile(level * relative)
        sensitivity = (1 - np.exp(-fitted)).mean(axis=0)
        error = (changes.error + changes.bias)[:, :n_terms].T * sensitivity
        shift = np.linalg.pinv(terms) @ fitted
        parts.append([shift, error.clip(min=1e-4), changes.p[:, :n_terms].T, log_profile(sums.observed[0])])
    shift, error, p, profiles = map(np.hstack, zip(*parts, strict=True))
    return _Measured(shift, error, p, profiles, chosen)


def _borrowed(alone: np.ndarray, tested: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for every type, an average of the other `tested` types' shifts, and the mean weight of each in it.

    The weights are 1 / (D + d)², where d is the squared difference of the gene's baselines and D its mean over genes.
    """
    shifts = np.zeros((len(baseline), *alone.shape[1:]))
    likeness = np.zeros((len(baseline), len(tested)))
    for k, profile in enumerate(baseline):
        squares = np.square(baseline[tested] - profile)
        weights = (tested != k)[:, None] / np.square(squares + squares.mean(axis=1, keepdims=True) + 1e-9)
        weights /= weights.sum(axis=0).clip(min=1e-30)
        shifts[k] = (weights[:, None] * alone).sum(axis=0)
        likeness[k] = weights.mean(axis=1)
    return shifts, likeness


def _share(measured: dict[int, _Measured], found: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each type's shifts, and whether it responds. `found` says so for those that were `measured`.

    A measured type is shrunk to the combination of what it could borrow, and of each other type, that fits it best.
    """
    tested = np.array(list(measured))
    alone = np.array([list(map(shrink, fit.shift, fit.error)) for fit in measured.values()]) * found[:, None, None]
    shifts, likeness = _borrowed(alone, tested, baseline)
    responds = likeness @ found > 0.5
    responds[tested] = found
    for k, fit in measured.items():
        others = np.concatenate([shifts[k][None], alone[tested != k]])
        for term, (own, error) in enumerate(zip(fit.shift, fit.error, strict=True)):
            expected = np.linalg.lstsq(others[:, term].T, own, rcond=None)[0] @ others[:, term]
            shifts[k, term] = expected + shrink(own - expected, error)
    return shifts, responds
