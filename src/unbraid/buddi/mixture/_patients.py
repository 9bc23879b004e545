"""The responses given both the patients' cells and the bulk.

The cells' posterior `N(m, C)` is the prior of the cohort's response: `β = z (a m + e) + r`. In each type, `z` says
whether it responds in the cohort at all, and `a` is its agreement if so. `e ~ N(0, C)` is what the cells left open,
and the remainder `r ~ N(0, t R)` is whatever the cohort does that the cells do not. Each gene draws `t` from a grid,
whose weights are fitted to the bulk. A gene that did not change in the cells has the remainder alone. The bulk
measures `log Σ f exp(β)`, which is linearised about the posterior mean.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special, stats

from unbraid.buddi.data._patient_cells import CellResponse
from unbraid.buddi.mixture._changes import Changes, normalised
from unbraid.buddi.mixture._constants import TWOFOLD
from unbraid.buddi.mixture._measurement import Measurement
from unbraid.buddi.mixture._posterior import Normals, Posterior, summarise_normals
from unbraid.buddi.mixture._replication import Agreement, Replication, with_unknown

_REMAINDERS = np.append(0, 0.01 * 4.0 ** np.arange(6))
"""The variances `t`: none, and SDs a factor of two apart from a negligible change to a 25-fold one."""
_SCATTER = TWOFOLD / 2
"""The relative SD of the responding types' agreements: nearly all lie within a factor of two of the usual one."""
_STEPS = 5
_LINEARISATIONS = 3
_EM_STEPS = 30


@dataclass(frozen=True)
class _Prior:
    """Of the cohort's responses, without the remainder."""

    mean: np.ndarray
    covariance: np.ndarray
    responding: np.ndarray
    """For each type, the probability that `z` is one."""

    def __getitem__(self, genes: np.ndarray) -> Self:
        return replace(self, mean=self.mean[genes], covariance=self.covariance[genes])


class _Update:
    """The posterior under each remainder, with the bulk's likelihood linearised `about` some responses."""

    def __init__(self, prior: _Prior, changes: Changes, about: np.ndarray) -> None:
        self.prior = prior
        self.noise = changes.variance[:, None]
        parts = changes.fractions * np.exp(about)
        self.fractions = normalised(parts)
        self.predicted = np.log(parts.sum(axis=1)) + (self.fractions * (prior.mean - about)).sum(axis=1)
        self.residual = (changes.change - self.predicted)[:, None]
        # Nothing says whether a remainder is shared, so half of its variance is, and half is each type's own.
        self.of_remainder = (1 + self.fractions[..., None]) / 2 * _REMAINDERS
        self.with_tissue = prior.covariance @ self.fractions[..., None] + self.of_remainder
        self.variance = (self.fractions[:, None] @ self.with_tissue)[:, 0] + self.noise
        self.log_likelihood = -(self.residual**2 / self.variance + np.log(self.variance)) / 2

    @property
    def means(self) -> np.ndarray:
        """Genes by types by remainders."""
        return self.prior.mean[..., None] + self.with_tissue * (self.residual / self.variance)[:, None]

    def mean(self, weights: np.ndarray) -> np.ndarray:
        """Return genes by types, given the `weights` of the remainders."""
        return (self.means * special.softmax(self.log_likelihood + np.log(weights), axis=1)[:, None]).sum(axis=2)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and variances in each type, given that it responds, and then in the tissue."""
        responding = self.prior.responding[:, None]
        remainder = self.of_remainder * (self.residual / self.variance)[:, None]
        mean = (self.means - remainder) / responding + remainder
        # Given that a type responds, the doubt whether it does is no part of its variance.
        own = self.prior.covariance.diagonal(axis1=1, axis2=2)[..., None]
        doubt = self.prior.mean[..., None] ** 2 * (1 - responding) / responding
        left = 1 - self.with_tissue**2 / self.variance[:, None] / (own + _REMAINDERS + 1e-30)
        variance = ((own - doubt) / responding + _REMAINDERS) * left

        explained = 1 - self.noise / self.variance
        tissue = self.predicted[:, None] + explained * self.residual
        return np.hstack([mean, tissue[:, None]]), np.hstack([variance, (explained * self.noise)[:, None]])


class _Genes:
    """Some genes' posterior in two cases: that they did not change in the cells, and that they did."""

    def __init__(self, prior: _Prior, changed: np.ndarray, changes: Changes, weights: np.ndarray) -> None:
        unchanged = replace(prior, mean=np.zeros_like(prior.mean), covariance=np.zeros_like(prior.covariance))
        self.cases = []
        for case in (unchanged, prior):
            update = _Update(case, changes, case.mean)
            for _ in range(_LINEARISATIONS):
                update = _Update(case, changes, update.mean(weights))
            self.cases.append(update)
        self._log_joint = np.stack([update.log_likelihood for update in self.cases], axis=1)
        self._log_joint += np.log(np.column_stack([1 - changed, changed]).clip(min=1e-12))[..., None]

    def probabilities(self, weights: np.ndarray) -> np.ndarray:
        """Return genes by cases by remainders."""
        return special.softmax(self._log_joint + np.log(weights), axis=(1, 2))

    def normals(self, weights: np.ndarray) -> Normals:
        """Return the types and then the tissue. The first component is no change at all."""
        mean, variance = np.concatenate([update.moments() for update in self.cases], axis=3)
        responding = np.append(self.cases[0].prior.responding, 1)[:, None]
        weight = self.probabilities(weights).reshape(len(mean), 1, -1) * responding
        weight[..., :1] += 1 - responding
        return Normals(*(each.astype(np.float32) for each in (weight, mean, np.sqrt(variance.clip(min=1e-12)))))


def joint_posterior(
    measurement: Measurement, cells: CellResponse, replication: Replication, named: np.ndarray
) -> Posterior:
    """Return the posterior, and leave `measurement` at the shift of composition that goes with it.

    `named` flags the types that have a `yes`.
    """
    baseline = measurement.baseline
    prior = _prior(cells, baseline.genes, replication, named, baseline.reported.shape[1])
    changed = cells.changed[baseline.genes]

    def counted_once() -> Changes:
        changes = measurement.changes()
        return replace(changes, variance=changes.variance * replication.inflation)

    weights = np.full(len(_REMAINDERS), 1 / len(_REMAINDERS))
    for _ in range(_STEPS):
        changes = counted_once()[baseline.learning]
        genes = _Genes(prior[baseline.learning], changed[baseline.learning], changes, weights)
        for _ in range(_EM_STEPS):
            weights = (genes.probabilities(weights).sum(axis=(0, 1)) + 1 / len(weights)) / (len(changes) + 1)
        measurement.shift = measurement.shift + _shift_step(measurement, changes, genes, weights)

    changes = counted_once()
    normals = _Genes(prior, changed, changes, weights).normals(weights)
    never_alone = np.zeros_like(changes.fractions)
    every_size = np.ones(normals.weight.shape[2] - 1, bool)
    return summarise_normals(normals, never_alone, changes.fractions, baseline.reported, every_size)


def _prior(cells: CellResponse, genes: np.ndarray, replication: Replication, named: np.ndarray, n_types: int) -> _Prior:
    """Return the mean and covariance of `z (a m + e)`."""
    unknown = 0, n_types - len(named)
    types = replication.types
    types = Agreement(
        np.pad(types.estimate, unknown), np.pad(types.variance, unknown, constant_values=np.inf), types.df
    )
    responding, agreement, square = _agreements(types, np.pad(named, unknown))

    to_all = with_unknown(len(named), n_types)
    mean = cells.size[genes] @ to_all
    covariance = to_all.T @ cells.covariance[genes] @ to_all
    # What the cells left open shrinks with their response.
    scale = responding * agreement.clip(max=1)
    own = (responding * square - (responding * agreement) ** 2) * mean**2
    own += (responding * square.clip(max=1) - scale**2).clip(min=0) * covariance.diagonal(axis1=1, axis2=2)
    covariance *= np.outer(scale, scale)
    covariance[:, range(n_types), range(n_types)] += own
    return _Prior((responding * agreement * mean).astype(np.float32), covariance, responding)


def _agreements(types: Agreement, named: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the probability that each type responds in the cohort and, if it does, the first two moments of `a`.

    Some share of the types respond, and their agreements scatter about a usual one. Both have a flat prior on a grid.
    So a type that the bulk barely holds follows the others, and is as sure as they are alike. The `named` respond.
    """
    share = np.linspace(0, 1, 21)[:, None, None]
    usual = 2 ** np.arange(-3, 2.1, 0.25)[:, None]
    spread = (_SCATTER * usual) ** 2
    variance = types.variance.clip(max=1e6)
    if_silent = (1 - share) * stats.t.pdf(types.estimate, types.df, 0, np.sqrt(variance)) * ~named
    if_responding = share * stats.t.pdf(types.estimate, types.df, usual, np.sqrt(variance + spread))
    either = if_silent + if_responding + 1e-300
    weights = special.softmax(np.log(either).sum(axis=2, keepdims=True)) * if_responding / either + 1e-300
    given = types.shrunk(usual, spread)
    responding = weights.sum(axis=(0, 1))
    first = (weights * given.estimate).sum(axis=(0, 1)) / responding
    second = (weights * (given.estimate**2 + given.variance)).sum(axis=(0, 1)) / responding
    return responding.clip(1e-6, 1), first.clip(min=0), second


def _shift_step(measurement: Measurement, changes: Changes, genes: _Genes, weights: np.ndarray) -> np.ndarray:
    """Return Newton's step for the composition. The cells' responses keep their markers from passing for a shift."""
    type_of_state = measurement.baseline.type_of_state.clip(max=changes.n_types - 1)
    gradient, information = measurement.shift_prior(measurement.shift)
    for update, probabilities in zip(genes.cases, genes.probabilities(weights).swapaxes(0, 1), strict=True):
        columns = changes.state_fractions * (update.fractions / changes.fractions)[:, type_of_state]
        precision = (probabilities / update.variance).sum(axis=1)
        gradient = gradient + columns.T @ (precision * update.residual[:, 0])
        information = information + columns.T @ (columns * precision[:, None])
    return np.linalg.solve(information, gradient).clip(-TWOFOLD, TWOFOLD)
