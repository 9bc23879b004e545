"""The steps from trained proportions to the answer for one contrast."""

from typing import NamedTuple

import numpy as np

from unbraid.buddi.data._patient_cells import CellResponse
from unbraid.buddi.data._study import Study
from unbraid.buddi.mixture._baseline import Baseline
from unbraid.buddi.mixture._changes import Changes, normalised
from unbraid.buddi.mixture._constants import TWOFOLD
from unbraid.buddi.mixture._lineages import Lineages
from unbraid.buddi.mixture._measurement import Comparison, Measurement
from unbraid.buddi.mixture._patients import joint_posterior
from unbraid.buddi.mixture._posterior import Posterior, find_posterior
from unbraid.buddi.mixture._prior import Evidence, Group, Prior, Regime, fit_prior, fit_trend
from unbraid.buddi.mixture._regimes import Regimes
from unbraid.buddi.mixture._replication import Replication, replicate
from unbraid.buddi.mixture._verdicts import Verdicts, judge

_SHIFT_STEPS = 3
_TREND_STEPS = 3
_AVERAGED_REGIMES = 8
_EM_STEPS = 60


class Answer(NamedTuple):
    """What was found for one contrast."""

    measurement: Measurement
    changes: Changes
    regime: Regime
    """The most probable one."""
    verdicts: Verdicts
    posterior: Posterior
    shift_error: np.ndarray
    """For each state, the SD of the error in its log shift that all samples share."""
    replication: Replication | None = None
    """Of the response in the reference's patients, if it has any."""

    @property
    def response(self) -> np.ndarray:
        """Genes by types, with a last column for unknown cells whether or not there are any."""
        mean = self.posterior.types.mean
        return np.pad(mean, [(0, 0), (0, len(self.verdicts.p) + 1 - mean.shape[1])])


def analyse(baseline: Baseline, max_factors: int) -> list[Answer]:
    """Answer each contrast, in the order of their names."""
    proportions = baseline.proportions.mean(axis=0)
    profiles = baseline.by_type(baseline.profiles * proportions) / baseline.by_type(proportions)
    lineages = Lineages(profiles[baseline.learning])
    answers: list[Answer] = []
    metadata = baseline.study.metadata
    for name, (effect, against) in zip(metadata.contrast_names, metadata.comparisons, strict=True):
        comparison = _comparison(baseline.study, effect, against, answers)
        answer = _answer(Measurement(baseline, comparison, max_factors), lineages)
        cells = baseline.study.cell_responses.get(name)
        answers.append(answer if cells is None else _with_patients(answer, cells))
    return answers


def _with_patients(answer: Answer, cells: CellResponse) -> Answer:
    """Name the types whose cells' response replicates. The cells inform the genes only if it does."""
    replication = replicate(answer.measurement, answer.changes, cells)
    answer = answer._replace(replication=replication, verdicts=answer.verdicts.either(replication.p))
    if not replication.holds:
        return answer
    posterior = joint_posterior(answer.measurement, cells, replication, answer.verdicts.yes)
    return answer._replace(posterior=posterior, changes=answer.measurement.changes())


def _comparison(study: Study, effect: int, against: int | None, earlier: list[Answer]) -> Comparison:
    """Compare an effect with the control or `against` another. An interaction is compared with its main effect."""
    effects = study.design.effects
    treated = effects[:, effect]
    contrast = np.zeros(study.design.matrix.shape[1])
    contrast[1 + effect] = 1
    n_main = effects.shape[1] // max(len(study.metadata.coding.modifiers), 1)
    if against is not None:
        contrast[1 + against] = -1
        start = earlier[against].response, effects[:, against] + treated
        return Comparison(contrast, treated, effects[:, against] != 0, start)
    if effect >= n_main:
        main = effect % n_main
        start = earlier[main].response, effects[:, main]
        return Comparison(contrast, treated, (effects[:, main] != 0) & (treated == 0), start)
    return Comparison(contrast, treated, study.design.controls, None)


def _answer(measurement: Measurement, lineages: Lineages) -> Answer:
    """Settle the composition, find the probable regimes, test the types, and then each gene."""
    baseline = measurement.baseline
    regimes = Regimes(measurement, lineages)
    best = regimes.best_lineage()
    for _ in range(_SHIFT_STEPS):
        measurement.shift = measurement.shift + regimes.fit(best).shift_step.clip(-TWOFOLD, TWOFOLD)
        regimes = Regimes(measurement, lineages)
    best = regimes.climb(regimes.best_lineage(), regimes.log_posterior)
    verdicts = judge(regimes, best, len(baseline.study.metadata.cell_types))
    probable = regimes.probable(best, _AVERAGED_REGIMES)

    changes = measurement.changes()
    named = frozenset(np.flatnonzero(verdicts.yes).tolist())
    priors, trend = _fit_priors(changes[baseline.learning], probable, named, regimes.doubt)
    posterior = find_posterior(changes, priors, trend, baseline.reported, named)
    return Answer(measurement, changes, next(iter(probable)), verdicts, posterior, _shift_error(regimes, best))


def _fit_priors(
    changes: Changes, probable: dict[Regime, float], named: frozenset[int], doubt: float
) -> tuple[list[tuple[Prior, float]], np.ndarray]:
    """Fit each regime's weights with the slopes, which tell a shared change from one type's. Returns the trend too.

    The slopes can also show that the `named` types share genes among themselves. They become a further group if that
    gains more than an exception costs in the regimes' prior.
    """
    everything = frozenset(range(changes.n_types))
    first = next(iter(probable))

    def fit(evidence: Evidence, regime: Regime, subset: frozenset[int] = frozenset()) -> Prior:
        groups = regime.groups
        if 1 < len(regime.types) < changes.n_types:
            # A type that changes few of its own genes may be left out of the regime, and share the others' response.
            groups.append(Group(everything))
        if subset and subset < regime.types:
            groups.append(Group(subset))
        prior = fit_prior(evidence, groups, steps=_EM_STEPS)
        # Even if no type is shown to respond, the genes that a plain t-test calls have changed.
        return prior if groups else prior._replace(stray=(1 + changes.count_changed()) / len(changes))

    def score(subset: frozenset[int]) -> float:
        log_likelihood = np.log(fit(evidence, first, subset).marginal(evidence).likelihood).sum(dtype=float)
        return log_likelihood / doubt - bool(subset) * np.log(2 * changes.n_types)

    evidence = Evidence(changes)
    for _ in range(_TREND_STEPS):
        trend = fit_trend(evidence, fit(evidence, first))
        evidence = Evidence(changes, trend)
    may_share = len(named) > 1 and named < first.types
    subset = max([frozenset(), named], key=score) if may_share else frozenset()
    return [(fit(evidence, regime, subset), weight) for regime, weight in probable.items()], trend


def _shift_error(regimes: Regimes, best: Regime) -> np.ndarray:
    """Return the SD of each state's shift in proportion.

    The shift has two estimates, from the markers and from all genes. A response moves them differently, so each is
    taken to be off by their difference over √2, beside the error that noise gives it.
    """
    measurement = regimes.measurement
    centring = np.eye(len(measurement.shift)) - normalised(measurement.treated * np.exp(measurement.shift))
    noise = np.diag(centring @ regimes.fit(best).shift_covariance @ centring.T)
    return np.sqrt(noise.clip(min=0) + (centring @ measurement.shift) ** 2 / 2)
