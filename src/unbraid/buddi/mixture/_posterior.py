"""Each gene's response in each type, under the mixture prior."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from unbraid.buddi.mixture._constants import NEGLIGIBLE, SIZES
from unbraid.buddi.mixture._prior import Evidence, components, default_groups, new_cells
from unbraid.buddi.mixture._verdicts import score_groups
from unbraid.buddi.mixture._weights import fit_weights, relative

TAIL = 0.05
"""Intervals are 90%."""
_BLOCK = 1000


class Posterior(NamedTuple):
    """Genes by types, in natural logs."""

    mean: Tensor
    lower: Tensor
    upper: Tensor
    false_sign: Tensor
    """The probability that the response is zero, negligible, or not of the mean's sign."""


def posterior(evidence: Evidence, informative: Tensor, responded: Tensor, level_variance: Tensor) -> Posterior:
    """Fit the prior's weights on the `informative` genes, and return the posterior of all.

    The types that `responded` may also change a gene together. The others get no calls. `level_variance` is the
    error of each type's log proportion in all samples, which scales all its responses alike.
    """
    n_types, device = evidence.fractions.shape[1], evidence.df.device
    groups = default_groups(n_types, device)
    if 1 < responded.sum() < n_types - 1:
        groups.append(responded.nonzero().T.to(device))
    likelihood, large = relative(score_groups(evidence, groups)), ~NEGLIGIBLE.to(device)
    n, together = likelihood.shape[1], likelihood[:, 1:].view(len(likelihood), -1, len(SIZES))[:, n_types]
    everything = torch.cat([likelihood, new_cells(evidence, likelihood[:, :1], together)], 1)
    weights = fit_weights(everything[informative])
    chances = torch.nn.functional.normalize(everything * weights, p=1)[:, 1:n]
    # Where the data say little, a prior under which most genes are unchanged would give a narrow interval about zero.
    # So the interval also covers the one that holds if the gene did change, by any size alike.
    any_size = likelihood[:, 1:] * ((weights[1:n].view(-1, len(SIZES)) * large).sum(1, keepdim=True) * large).flatten()
    blocks = [
        _summarise(evidence[genes], groups, torch.stack([chances[genes], any_size[genes]]), level_variance)
        for genes in torch.arange(len(chances)).split(_BLOCK)
    ]
    result = Posterior(*(torch.cat(parts).cpu() for parts in zip(*blocks, strict=True)))
    return result._replace(false_sign=torch.where(responded, result.false_sign, 1))


def _summarise(evidence: Evidence, groups: list[Tensor], chances: Tensor, level_variance: Tensor) -> Posterior:
    """Summarise `chances` (two by genes by components): the posterior, and weights given that the gene changed."""
    n_types, sizes, negligible = evidence.fractions.shape[1], SIZES.to(chances.device), NEGLIGIBLE.to(chances.device)
    kinds = torch.stack([(sizes < 0) & ~negligible, (sizes > 0) & ~negligible, negligible], 1).float()
    # For falls, rises and negligible changes: the probability, two moments, and the probability of that sign.
    sums = chances.new_zeros(4, *chances.shape[:2], 3, n_types)
    for members, own in zip(groups, chances.split([len(g) * len(sizes) for g in groups], 2), strict=True):
        _, mean, variance = components(evidence, members)
        signed = torch.special.ndtr(mean * sizes.sign()[:, None] / variance.sqrt())
        terms = torch.stack([torch.ones_like(mean), mean, mean.square() + variance, signed])[:, None]
        terms = terms * own.unflatten(2, (len(members), len(sizes), 1))
        sums.index_add_(4, members.flatten(), torch.einsum("tpgnsm,sd->tpgdnm", terms, kinds).flatten(4))
    chance, first, second, signed = sums
    mean, centre = first[0].sum(1), first / chance.clamp(min=1e-30)
    sd = (second / chance.clamp(min=1e-30) - centre.square()).clamp(min=1e-8).sqrt()
    chance[1] = torch.nn.functional.normalize(chance[1], p=1, eps=1e-30)

    def quantiles(level: float) -> Tensor:
        """Bisect a normal for each kind, and no change with the weight that is left."""
        value, unchanged = torch.zeros_like(chance[:, :, 0]), 1 - chance.sum(2)
        for halving in range(16):
            below = (chance * torch.special.ndtr((value[:, :, None] - centre) / sd)).sum(2) + unchanged * (value > 0)
            value = value + torch.where(below < level, 1.0, -1.0) * float(sizes.max()) / 2**halving
        return value

    lower, upper = quantiles(TAIL).amin(0).minimum(mean), quantiles(1 - TAIL).amax(0).maximum(mean)
    # If a type's fraction f is too low by some factor, e^β - 1 is too far from zero by the same factor.
    factor = (stats.norm.isf(TAIL) * level_variance.sqrt() * (1 - evidence.fractions)).exp()
    lower = (lower.expm1() * factor ** -lower.sign()).clamp(min=-1).log1p().maximum(lower.clamp(max=-sizes.max()))
    upper = (upper.expm1() * factor ** upper.sign()).log1p()
    return Posterior(mean, lower, upper, (1 - torch.where(mean > 0, signed[0, :, 1], signed[0, :, 0])).clamp(min=0))


def q_values(false_sign: np.ndarray) -> np.ndarray:
    """Return, for each call, the mean probability of a false sign among the calls that are at least as sure."""
    ordered = np.sort(false_sign.astype(float))
    return (ordered.cumsum() / np.arange(1, len(ordered) + 1))[np.searchsorted(ordered, false_sign, side="right") - 1]
