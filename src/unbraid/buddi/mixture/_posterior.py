"""Each gene's response in each cell type and in the tissue, with intervals, q-values and sets of types."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from unbraid.buddi.mixture._changes import Changes, normalised
from unbraid.buddi.mixture._constants import LEVEL, NEGLIGIBLE, SIZES, TRUST_IN_RISES, TWOFOLD
from unbraid.buddi.mixture._prior import Evidence, Group, Prior

_BLOCK_VALUES = 1_000_000
_BISECTIONS = 13
_LARGEST = 12.0
_SUBSTANTIAL = np.abs(SIZES) > TWOFOLD / 1.5
"""The sizes from about twofold."""


class Estimates(NamedTuple):
    """In natural logs."""

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    q: np.ndarray


class Posterior(NamedTuple):
    """What is reported of one contrast."""

    types: Estimates
    """Genes by types."""
    tissue: Estimates
    sets: np.ndarray
    """Genes by types: flags the smallest set that surely holds a type with the tissue's change."""


class Normals(NamedTuple):
    """Mixtures of normals over the last axis, whose first component is no change of the gene's own."""

    weight: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    def cdf(self, values: np.ndarray | float) -> np.ndarray:
        """Return the probability of being below `values`."""
        weight, mean, sd = map(torch.from_numpy, self)
        bounds = torch.as_tensor(values, dtype=torch.float32)[..., None]
        return (weight * torch.special.ndtr((bounds - mean) / sd)).sum(-1).numpy()

    def quantile(self, probability: np.ndarray) -> np.ndarray:
        """Invert `cdf` by bisection."""
        values = np.zeros(probability.shape, np.float32)
        for step in range(1, _BISECTIONS + 1):
            values += np.sign(probability - self.cdf(values)) * _LARGEST / 2**step
        return values


def find_posterior(
    changes: Changes, priors: list[tuple[Prior, float]], trend: np.ndarray, reported: np.ndarray, named: frozenset[int]
) -> Posterior:
    """Average over the regimes' `priors`, each with its probability, the most probable first."""
    mixtures, alone = zip(
        *(_mix(Evidence(changes[block], trend), priors, named) for block in _blocks(changes.fractions)), strict=True
    )
    for group in priors[0][0].groups[:1]:
        changes = changes.with_more_of(sorted(group.types), group.boost)
    normals = Normals(*map(np.concatenate, zip(*mixtures, strict=True)))
    return summarise_normals(normals, np.concatenate(alone), changes.fractions, reported, _SUBSTANTIAL)


def _blocks(fractions: np.ndarray) -> list[np.ndarray]:
    return np.array_split(np.arange(len(fractions)), fractions.size * len(SIZES) // _BLOCK_VALUES + 1)


def summarise_normals(
    normals: Normals, alone: np.ndarray, fractions: np.ndarray, reported: np.ndarray, substantial: np.ndarray
) -> Posterior:
    """Report a posterior of genes by types and then the tissue.

    `alone` is the probability that a type changed by itself, and `reported` flags the genes and types among which the
    FDR is counted. `substantial` flags the components, after the first, that bound a gene which is not called.
    """
    blocks = _blocks(fractions)
    mixtures = [Normals(*(values[block] for values in normals)) for block in blocks]
    mean = (normals.weight * normals.mean).sum(axis=2)
    falls = np.concatenate([each.cdf(-NEGLIGIBLE) for each in mixtures])
    rises = np.concatenate([1 - each.cdf(NEGLIGIBLE) for each in mixtures])
    wrong = 1 - np.where(mean > 0, rises, falls)
    q = np.ones_like(wrong)
    q[:, :-1][reported] = q_values(wrong[:, :-1][reported])
    q[:, -1] = q_values(wrong[:, -1])

    mean[:, :-1] = _add_up(mean[:, :-1], fractions, mean[:, -1])
    bounds = [
        _interval(each, mean[block], q[block] < LEVEL, substantial)
        for each, block in zip(mixtures, blocks, strict=True)
    ]
    estimates = [mean, *np.concatenate(bounds, axis=1), q]

    along = np.where(mean[:, -1:] > 0, rises, falls)
    in_group = np.concatenate([1 - each.weight[..., 0] for each in mixtures])
    sets = _smallest_sets(along[:, :-1], alone, in_group[:, :-1], along[:, -1])
    return Posterior(
        Estimates(*(values[:, :-1] for values in estimates)), Estimates(*(values[:, -1] for values in estimates)), sets
    )


def _prior_weights(evidence: Evidence, priors: list[tuple[Prior, float]]) -> tuple[np.ndarray, dict[Group, np.ndarray]]:
    """Return each gene's weights of no change, and of each group's sizes, which its likelihoods turn into a posterior.

    A regime holds for the whole study. So its weights are divided by the gene's likelihood under it, and no gene can
    choose a regime for itself.
    """
    unchanged = np.zeros(len(evidence.changes), np.float32)
    weights: dict[Group, np.ndarray] = defaultdict(lambda: np.zeros((len(unchanged), len(SIZES)), np.float32))
    for prior, probability in priors:
        odds, normaliser = prior.odds(evidence)
        scale = probability / normaliser / prior.marginal(evidence).likelihood
        unchanged += scale
        for group, own, sizes in zip(prior.groups, odds, prior.sizes, strict=True):
            weights[group] += np.outer(scale * own, sizes)
        for group, share in evidence.stray_shares.items():
            weights[group] += (scale * prior.stray * share / len(SIZES))[:, None]
    return unchanged, weights


def _mix(evidence: Evidence, priors: list[tuple[Prior, float]], named: frozenset[int]) -> tuple[Normals, np.ndarray]:
    """Return the posterior as genes by types (and then the tissue) by sizes, and the probability of each type alone.

    The groups' components of one size are merged into one normal with their mean and variance.
    """
    unchanged, weights = _prior_weights(evidence, priors)
    joint = {group: weight * evidence.terms(group).likelihood for group, weight in weights.items()}
    _doubt_rises(joint, weights, named)
    total = unchanged * evidence.unchanged.likelihood + sum(each.sum(axis=1) for each in joint.values())
    n_types = evidence.changes.n_types
    weight, first, second = np.zeros((3, len(total), n_types + 1, len(SIZES) + 1))
    alone = np.zeros((len(total), n_types))
    for group, own in joint.items():
        components = evidence.components(group)
        mean, variance = components.responses()
        mean = np.concatenate([mean, components.effect[:, None]], axis=1)
        variance = np.concatenate([variance, components.effect_variance[:, None]], axis=1)
        probability = (own / total[:, None]).astype(float)[:, None]
        columns = [*components.group, n_types]
        weight[:, columns, 1:] += probability
        first[:, columns, 1:] += probability * mean
        second[:, columns, 1:] += probability * (mean**2 + variance)
        if len(group.types) == 1:
            alone[:, components.group] += probability.sum(axis=2)
    weight[..., 0] = (1 - weight.sum(axis=2)).clip(min=0)
    mean = first / (weight + 1e-300)
    sd = np.sqrt((second / (weight + 1e-300) - mean**2).clip(min=1e-12))
    return Normals(*(values.astype(np.float32) for values in (weight, mean, sd))), alone


def _doubt_rises(joint: dict[Group, np.ndarray], weights: dict[Group, np.ndarray], named: frozenset[int]) -> None:
    """Temper, in place, the evidence that a rise is of one type without a `yes`, and not of one of the `named` types.

    The probability that some type raised the gene alone stays as it is.
    """
    rises = SIZES > 0
    alone = [group for group in joint if len(group.types) == 1]
    sure = [group for group in alone if group.types <= named]
    if not sure:
        return

    def mass(table: dict[Group, np.ndarray], groups: list[Group]) -> np.ndarray:
        return np.sum([table[group][:, rises] for group in groups], axis=(0, 2), dtype=float)[:, None] + 1e-300

    before = mass(joint, alone)
    likelihood_of_named = mass(joint, sure) / mass(weights, sure)
    for group in alone:
        if group not in sure:
            ratio = likelihood_of_named * mass(weights, [group]) / mass(joint, [group])
            joint[group][:, rises] *= ratio.clip(max=1) ** (1 - TRUST_IN_RISES)
    scale = before / mass(joint, alone)
    for group in alone:
        joint[group][:, rises] *= scale


def q_values(wrong: np.ndarray) -> np.ndarray:
    """Return the mean probability of being `wrong` among the calls that are at least as sure."""
    ordered = np.sort(wrong.clip(0, 1))
    running = np.cumsum(ordered, dtype=float) / np.arange(1, len(wrong) + 1)
    return running[np.searchsorted(ordered, wrong.clip(0, 1), side="right") - 1]


def _add_up(mean: np.ndarray, fractions: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Stretch the types' posterior means until their sum gives the tissue's change.

    If either of two types may have risen a hundredfold, each has a mean of tenfold, which does not add up.
    """
    direction = np.abs(mean)
    stretch = np.zeros((len(mean), 1))
    for _ in range(8):
        parts = fractions * np.exp(mean + stretch * direction)
        gap = tissue - np.log(parts.sum(axis=1))
        stretch = (stretch + (gap / ((normalised(parts) * direction).sum(axis=1) + 1e-12))[:, None]).clip(-1, 1)
    return mean + stretch * direction


def _interval(normals: Normals, estimate: np.ndarray, is_call: np.ndarray, substantial: np.ndarray) -> np.ndarray:
    """Return the bounds, given that the gene did change: in the direction of a call, or else substantially.

    Most genes do not change, so the plain interval of a gene about which the data say little would be zero alone.
    """
    weight = normals.weight.copy()
    weight[..., 0] = 0
    weight[..., 1:] *= is_call[..., None] | substantial
    changed = normals._replace(weight=normalised(weight + np.float32(1e-35)))
    start = np.where(is_call & (estimate > 0), changed.cdf(NEGLIGIBLE), 0)
    end = np.where(is_call & (estimate < 0), changed.cdf(-NEGLIGIBLE), 1)
    lower = changed.quantile(start + LEVEL * (end - start))
    upper = changed.quantile(end - LEVEL * (end - start))
    also = np.where(is_call, estimate, 0)
    return np.stack([np.minimum.reduce([lower, estimate, also]), np.maximum.reduce([upper, estimate, also])])


def _smallest_sets(changed: np.ndarray, alone: np.ndarray, in_group: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Add the likeliest types until one of them has changed as the tissue did, with a probability of 95% if it did.

    The arguments are the probabilities that a type `changed` so, that it responds `alone`, and that it is `in_group`
    with those that respond. Changes in one type alone exclude each other, so their probabilities add. Within a shared
    response, each type is a further chance of a change in the tissue's direction.
    """
    order = np.argsort(-changed, axis=1, kind="stable")
    own = np.minimum(alone, changed)
    parts = (own, changed - own, (in_group - alone).clip(min=0))
    own, shared, sharing = (np.take_along_axis(values, order, axis=1) for values in parts)
    reach = np.maximum.accumulate(np.maximum(sharing, shared), axis=1) + 1e-9
    held = own.cumsum(axis=1) + reach * (1 - np.cumprod(1 - shared / reach, axis=1))
    size = (held < (1 - LEVEL) * tissue[:, None]).sum(axis=1) + 1
    return order.argsort(axis=1) < size[:, None]
