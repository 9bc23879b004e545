"""The prior on a gene's response, given which types respond at all. Its weights are fitted across genes."""

from typing import NamedTuple

import numpy as np

from unbraid.buddi.mixture._changes import Changes, normalised
from unbraid.buddi.mixture._components import Components, student
from unbraid.buddi.mixture._constants import SIZES

_PRIOR_GENES = 0.5
"""Jeffreys' prior on each weight."""


class Group(NamedTuple):
    """Types that change together in a gene."""

    types: frozenset[int]
    boost: float = 1.0
    """The ratio of their true proportion to the one that the markers gave."""


class Regime(NamedTuple):
    """The types that respond in a study. A gene changes in none of them, in one, or in all."""

    types: frozenset[int]
    boost: float = 1.0

    @property
    def groups(self) -> list[Group]:
        """The types together and then, if there are several, each one alone."""
        alone = [Group(frozenset([k])) for k in sorted(self.types)] if len(self.types) > 1 else []
        return [Group(self.types, self.boost), *alone] if self.types else []


class Terms(NamedTuple):
    """A likelihood, and its products with the residual's pull and weight, which sum over components as it does."""

    likelihood: np.ndarray
    pull: np.ndarray
    information: np.ndarray


class Evidence:
    """The likelihoods of some genes under any group, computed once and scaled by a constant for each gene.

    With a `trend` (see `Components.slope_log_likelihood`) they include the slopes.
    """

    def __init__(self, changes: Changes, trend: np.ndarray | None = None) -> None:
        self.changes = changes
        self.trend = trend
        self._terms: dict[Group, Terms] = {}
        self._classes: dict[frozenset[int], np.ndarray] = {}
        every = Regime(frozenset(range(changes.n_types))).groups
        components = [self.components(group) for group in every]
        logs = [self._log_likelihood(each) for each in components]
        unchanged, information = student(changes.change, changes.variance, changes.df)
        self._top = np.max([unchanged, *(log.max(axis=1) for log in logs)], axis=0)
        likelihood = np.exp(unchanged - self._top)
        self.unchanged = Terms(likelihood, likelihood * information * changes.change, likelihood * information)
        for group, each, log in zip(every, components, logs, strict=True):
            self._terms[group] = self._scaled(each, log)
        self.stray_shares = dict(zip(every, [1 / 2, *[1 / (2 * changes.n_types)] * changes.n_types], strict=True))
        """A stray gene changes by any size alike: in all types, or in any one."""
        strays = [share * np.mean(self.terms(group), axis=2) for group, share in self.stray_shares.items()]
        self.stray = Terms(*np.sum(strays, axis=0))

    def components(self, group: Group) -> Components:
        """Return a group's components."""
        types = sorted(group.types)
        return Components(self.changes if group.boost == 1 else self.changes.with_more_of(types, group.boost), types)

    def _log_likelihood(self, components: Components) -> np.ndarray:
        if self.trend is None:
            return components.log_likelihood
        return components.log_likelihood + components.slope_log_likelihood(self.trend)

    def _scaled(self, components: Components, log_likelihood: np.ndarray) -> Terms:
        likelihood = np.exp((log_likelihood - self._top[:, None]).clip(-60, 60))  # Within single precision.
        information = likelihood * components.information
        return Terms(likelihood, information * components.residual, information)

    def terms(self, group: Group) -> Terms:
        """Return a group's terms, as genes by sizes."""
        if group not in self._terms:
            components = self.components(group)
            self._terms[group] = self._scaled(components, self._log_likelihood(components))
        return self._terms[group]

    def classes(self, groups: list[Group]) -> np.ndarray:
        """Return groups by genes: the class of the gene's expression in the group's types."""
        for group in groups:
            if group.types not in self._classes:
                self._classes[group.types] = self.changes.level_class(sorted(group.types))
        return np.array([self._classes[group.types] for group in groups], int).reshape(-1, len(self.changes))


class Prior(NamedTuple):
    """A gene's odds of a response of some size in some group are `rate × tilt × size`, against one for no change."""

    groups: list[Group]
    rates: np.ndarray
    """One for each group."""
    sizes: np.ndarray
    """Groups by sizes. The types alone share one distribution, and the shared group has its own."""
    tilt: np.ndarray
    """One for each class of expression: a type is likelier to change the genes that it uses."""
    stray: float
    """The odds of a stray gene: one in the study may do anything."""

    def odds(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        """Return each gene's odds of a response in each group (groups by genes), and the sum of all its odds."""
        odds = self.rates[:, None] * self.tilt[evidence.classes(self.groups)]
        return odds, 1 + self.stray + odds.sum(axis=0)

    def marginal(self, evidence: Evidence) -> Terms:
        """Return each gene's likelihood, and the posterior means of its pull and its weight."""
        odds, normaliser = self.odds(evidence)
        sums = np.array(evidence.unchanged) + self.stray * np.array(evidence.stray)
        for group, own, sizes in zip(self.groups, odds, self.sizes, strict=True):
            sums += own * np.array([term @ sizes for term in evidence.terms(group)])
        return Terms(sums[0] / normaliser, sums[1] / sums[0], sums[2] / sums[0])


def fit_prior(evidence: Evidence, groups: list[Group], *, steps: int) -> Prior:
    """Maximise the genes' marginal likelihood by EM. Each weight is scaled by its posterior over its prior count."""
    stray = 1 / len(evidence.changes)
    is_alone = np.array([len(group.types) == 1 for group in groups], bool)
    n_classes = len(evidence.changes.level_bounds) + 1
    prior = Prior(
        groups,
        rates=np.where(is_alone, 0.2 / max(is_alone.sum(), 1), 0.2).astype(np.float32),
        sizes=np.full((len(groups), len(SIZES)), 1 / len(SIZES), np.float32),
        tilt=np.ones(n_classes, np.float32),
        stray=stray,
    )
    if not groups:
        return prior
    likelihoods = np.stack([evidence.terms(group).likelihood for group in groups])
    classes = evidence.classes(groups)
    for step in range(steps):
        odds = prior.rates[:, None] * prior.tilt[classes]
        joint = odds * (likelihoods @ prior.sizes[..., None])[..., 0]
        total = evidence.unchanged.likelihood + joint.sum(axis=0) + stray * evidence.stray.likelihood
        normaliser = 1 + odds.sum(axis=0) + stray
        posterior = joint / total
        expected = odds / normaliser

        counts = prior.sizes * ((odds / total)[:, None] @ likelihoods)[:, 0]
        counts[is_alone] = counts[is_alone].sum(axis=0)
        unchanged = _ratio((evidence.unchanged.likelihood / total).sum(), (1 / normaliser).sum())
        rates = prior.rates * _ratio(posterior.sum(axis=1), expected.sum(axis=1)) / unchanged
        prior = prior._replace(rates=rates, sizes=normalised(counts + _PRIOR_GENES))
        if step % 2:
            found = np.bincount(classes.ravel(), posterior.ravel(), n_classes)
            wanted = np.bincount(classes.ravel(), expected.ravel(), n_classes)
            # The rates carry the total, and a class without genes keeps the mean tilt.
            exposure = wanted * found.sum() / wanted.sum() / prior.tilt
            prior = prior._replace(tilt=((found + 2) / (exposure + 2 / prior.tilt.mean())).astype(np.float32))
    return prior


def _ratio(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (found + _PRIOR_GENES) / (expected + _PRIOR_GENES)


def fit_trend(evidence: Evidence, prior: Prior) -> np.ndarray:
    """Return how the patients' strengths follow each type's log proportion: the slopes that all changed genes share."""
    changes = evidence.changes
    odds, normaliser = prior.odds(evidence)
    total = prior.marginal(evidence).likelihood * normaliser
    observed = np.zeros(changes.n_types)
    predicted = np.zeros(changes.n_types)
    information = 1.0
    for group, own, sizes in zip(prior.groups, odds, prior.sizes, strict=True):
        components = evidence.components(group)
        effect = components.effect
        weighted = evidence.terms(group).likelihood * sizes * (own / total)[:, None] * effect
        observed += weighted.sum(axis=1) @ changes.slopes
        weighted = weighted * changes.slope_precision[:, None]
        predicted += (weighted * components.slope_size).sum(axis=1) @ components.slope_direction
        information += (weighted * effect).sum()
    slopes = np.linalg.pinv(changes.slope_information, rcond=1e-4, hermitian=True) @ observed
    return ((slopes - predicted) / information).astype(np.float32)
