"""Which types respond: the whole study's likelihood under each regime, and a search among regimes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from unbraid.buddi.mixture._constants import TRUST_IN_RISES, TWOFOLD
from unbraid.buddi.mixture._lineages import Lineages
from unbraid.buddi.mixture._measurement import Measurement
from unbraid.buddi.mixture._prior import Evidence, Prior, Regime, Terms, fit_prior

_TRUSTED_GENES = 200
"""However many genes change, they count for no more than this many when regimes are compared."""
_BOOSTS = (1.0, 2.0, 4.0, 0.5)
_STEPS = 25


class Fit(NamedTuple):
    """A regime's best weights, and what they explain."""

    prior: Prior
    genes: Terms
    score: float
    """The log likelihood at the best shift of composition, less one for each rate (AIC), with the boost's prior."""
    shift_step: np.ndarray
    """Newton's step to that shift."""
    shift_covariance: np.ndarray


class Regimes:
    """Fits regimes to the learning genes, each one once. Only the sizes of their changes are used, and no slopes.

    No prior describes a real response exactly, and its small errors add up over the genes that changed. So log
    likelihoods are divided by `doubt`, which grows with their number: the coarsened likelihood of Miller and Dunson
    (2019, J. Am. Stat. Assoc. 114:1113).
    """

    def __init__(self, measurement: Measurement, lineages: Lineages) -> None:
        self.measurement = measurement
        self.lineages = lineages
        self.evidence = Evidence(measurement.changes()[measurement.baseline.learning])
        self.doubt = 1 + self.evidence.changes.count_changed() / _TRUSTED_GENES
        self._rises = self.evidence.changes.change > 2 * np.sqrt(self.evidence.changes.variance)
        self.fits: dict[Regime, Fit] = {}

    def fit(self, regime: Regime) -> Fit:
        """Fit the weights. Each regime may move the composition, so that an error in it is evidence for none."""
        if regime not in self.fits:
            prior = fit_prior(self.evidence, regime.groups, steps=_STEPS)
            genes = prior.marginal(self.evidence)
            columns = self.evidence.changes.state_fractions.astype(float)
            prior_gradient, prior_precision = self.measurement.shift_prior(self.measurement.shift)
            gradient = columns.T @ genes.pull + prior_gradient
            covariance = np.linalg.inv(columns.T @ (columns * genes.information[:, None]) + prior_precision)
            step = covariance @ gradient
            penalty = len(prior.groups) / self.doubt + (np.log(regime.boost) / TWOFOLD) ** 2 / 2
            log_likelihood = np.log(genes.likelihood).sum(dtype=float) - self._discount(regime, genes)
            score = (log_likelihood + gradient @ step / 2) / self.doubt - penalty
            self.fits[regime] = Fit(prior, genes, score, step, covariance)
        return self.fits[regime]

    def _discount(self, regime: Regime, genes: Terms) -> float:
        """Return what is not trusted of a regime's gain, on rising genes, over its best single type."""
        if len(regime.types) < 2:
            return 0.0
        single = self.best([frozenset([k]) for k in sorted(regime.types)], self.score)
        gain = np.log(genes.likelihood / self.fit(single).genes.likelihood)[self._rises].sum(dtype=float)
        return (1 - TRUST_IN_RISES) * max(gain, 0)

    def score(self, regime: Regime) -> float:
        """See `Fit.score`."""
        return self.fit(regime).score

    def log_prior(self, regime: Regime) -> float:
        """Return the log prior. No type or all are likeliest, and each exception picks one of the tree's branches."""
        return -self.lineages.count_switches(regime.types) * np.log(2 * self.lineages.n_types)

    def log_posterior(self, regime: Regime) -> float:
        """Return the score plus the log prior."""
        return self.score(regime) + self.log_prior(regime)

    def variants(self, types: frozenset[int], boost: float) -> list[Regime]:
        """List the regimes of some types.

        A type cannot lose more reads than it has. So if its proportion is too low, its deepest falls would need a
        second type to respond. A lone type or lineage is therefore also tried at other proportions, and any other set
        at the `boost` of the regime that it is compared with.
        """
        if len(types) in (0, self.lineages.n_types):
            return [Regime(types)]
        return [Regime(types, each) for each in (_BOOSTS if types in self.lineages.nodes else sorted({1.0, boost}))]

    def best(
        self, candidates: Iterable[frozenset[int]], value: Callable[[Regime], float], boost: float = 1.0
    ) -> Regime:
        """Return the regime with the highest value among sets of types."""
        return max((regime for types in candidates for regime in self.variants(types, boost)), key=value)

    def best_lineage(self) -> Regime:
        """Return the most probable among no type, each type alone, and each lineage."""
        return self.best([frozenset(), *self.lineages.nodes], self.log_posterior)

    def climb(self, start: Regime, value: Callable[[Regime], float], silent: frozenset[int] = frozenset()) -> Regime:
        """Switch one lineage on or off at a time while the value rises, and keep the `silent` types out."""
        while True:
            switched = [types for node in self.lineages.nodes for types in (start.types - node, start.types | node)]
            found = self.best([types - silent for types in switched], value, start.boost)
            if value(found) <= value(start):
                return start
            start = found

    def dependence(self, first: Regime, second: Regime) -> float:
        """Return how many times more the two regimes' log likelihood ratio varies than `doubt` allows for.

        To first order, each gene's error moves the ratio by the difference in its pull. Summing those within each
        person before squaring gives the variance under resampling of people.
        """
        pull = self.fit(first).genes.pull - self.fit(second).genes.pull
        noise = self.measurement.common_noise
        independent = pull**2 @ np.einsum("gu,gu->g", noise, noise)
        return max(1.0, float(np.square(pull @ noise).sum() / (independent + 1e-30)) / self.doubt)

    def probable(self, best: Regime, most: int) -> dict[Regime, float]:
        """Return the posterior probabilities of the `most` probable regimes that were fitted."""
        regimes = list(self.fits)
        logs = np.array(
            [
                (self.score(each) - self.score(best)) / self.dependence(best, each) + self.log_prior(each)
                for each in regimes
            ]
        )
        kept = np.argsort(-logs, kind="stable")[:most]
        weights = np.exp(logs[kept] - logs.max())
        return {regimes[place]: weight / weights.sum() for place, weight in zip(kept, weights, strict=True)}
