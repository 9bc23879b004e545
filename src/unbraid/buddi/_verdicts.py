"""Decide, for the study as a whole, which cell types responded."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from unbraid.buddi._cohort import moderate
from unbraid.buddi._prior import fit_weights

LEVEL = 0.025
"""The chance that noise alone, however its genes are correlated, passes the rotation test for any type."""
RULED_OUT_SHARE = 0.02
"""A "no" rules out a twofold change in this share of the well-expressed genes."""
_ROTATIONS = 1999
_MIN_GAIN = 12.0
_MIN_SHARE_OF_GAIN = 0.005
_MIN_SHARE_OF_STRONGEST = 0.03
_MIN_LOSS_FOR_NO = 4.0
_MIN_DIFFERING_GENES = 5


@dataclass(frozen=True)
class Components:
    """Components of the prior, and how well each explains each gene."""

    likelihood: Tensor
    """Genes by components."""
    moves: Tensor
    """Components by types: whether the type changes at all."""
    twofold: Tensor
    """Components by types: whether it typically changes twofold or more."""

    def __add__(self, other: "Components") -> "Components":
        return Components(
            torch.cat([self.likelihood, other.likelihood], 1),
            torch.cat([self.moves, other.moves]),
            torch.cat([self.twofold, other.twofold]),
        )

    def start(self, silent: Tensor) -> Tensor:
        """Return starting weights for hypotheses (by types) that some types do not respond."""
        allowed = (self.moves.float() @ silent.T.float() == 0).float()
        allowed[0] = allowed.sum(0)  # No change is the first component, and the commonest.
        return allowed


@dataclass(frozen=True)
class Verdicts:
    """For each type."""

    yes: Tensor
    no: Tensor
    groups: list[list[int]]
    """Sets of types of which at least one responded, though the data cannot tell which."""
    evidence: Tensor
    """The log likelihood that is lost if the type is held still."""
    p: Tensor
    """Of the rotation test."""

    @property
    def chance(self) -> Tensor:
        """The chance of any response that each type carries into its genes: no gene is called without a "yes"."""
        return torch.where(self.yes, 1, torch.where(self.no, 0.02, 0.5))


def rotation_test(data: Tensor, column: Tensor, level: Tensor, weights: Tensor) -> Tensor:
    """Test whether sets of genes move along `column` more than along a random direction among the samples.

    Rotations keep the correlation between genes (as in ROAST, Wu et al. 2010), so a hidden batch cannot
    pass for thousands of independent witnesses. `data` is genes by independent rows, `level` each gene's
    expression, and `weights` genes by sets. The p-values are adjusted over sets.
    """
    random = torch.randn(len(column), _ROTATIONS, generator=torch.Generator().manual_seed(0))
    directions = torch.nn.functional.normalize(torch.cat([column[:, None], random], 1), dim=0)
    spread = moderate(data.square().sum(1), torch.full_like(level, len(column)), level)[0]
    statistics = (weights / spread[:, None]).T @ (data @ directions).square()
    ranks = statistics.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return (ranks.amin(0) <= ranks[:, :1]).float().mean(1)


def find_twins(cpm: Tensor, variance: Tensor) -> Tensor:
    """Label the types so that those which the reference hardly tells apart share a label."""
    logs = cpm.log()
    differing = [
        ((logs - own[:, None]).abs() > (4 * (variance + noise[:, None]).sqrt()).clamp(min=math.log(1.5))).sum(0)
        for own, noise in zip(logs.T, variance.T, strict=True)
    ]
    return torch.from_numpy(connected_components((torch.stack(differing) < _MIN_DIFFERING_GENES).numpy())[1])


def decide(
    components: Components, shared_without: Callable[[Tensor], Components], p: Tensor, df: int, twins: Tensor
) -> Verdicts:
    """Compare the best prior with the best ones in which a type is held still, or made to respond.

    `shared_without(silent)` gives the shared components with some types held still, and `p` each type's rotation
    test, with `df` degrees of freedom. `twins` is from `find_twins`: their shares are split by noise, so no verdict
    can fall on one of them alone.
    """
    n_types = len(p)
    alone = torch.eye(n_types, dtype=torch.bool)
    full = sum((shared_without(silent) for silent in alone), components)
    hypotheses = torch.cat([torch.zeros(1, n_types, dtype=torch.bool), alone])
    best, *without = fit_weights(full.likelihood, full.start(hypotheses))[1]
    evidence = best - torch.stack(without)
    # A model's flaws are repeated in every responding gene, so the bar rises with the whole response.
    gain = float(best - full.likelihood[:, 0].log().sum())
    bar = max(_MIN_GAIN, _MIN_SHARE_OF_GAIN * gain, _MIN_SHARE_OF_STRONGEST * float(evidence.max()))

    start = full.start(hypotheses[:1]).expand(-1, n_types)
    forced = fit_weights(full.likelihood, start, (full.twofold, RULED_OUT_SHARE))[1]
    # Forcing can cost at most one unit for each gene forced. Ask for an eighth of that, and for more of a small
    # study, in which one or two odd subjects move all genes together.
    loss = max(_MIN_LOSS_FOR_NO, len(full.likelihood) * RULED_OUT_SHARE / min(8, df))
    no = (evidence <= max(_MIN_GAIN, bar / 2)) & (best - forced > loss)
    # Once a type is silent the response is not general, and a faint echo of the strongest one is suspect.
    bar = max(bar, 2 * _MIN_SHARE_OF_STRONGEST * float(evidence.max() * no.any()))
    yes = (evidence > bar) & (p <= LEVEL)

    def needed(types: list[int]) -> bool:
        silent = alone[types].any(0)
        extended = full + shared_without(silent)
        both = torch.stack([torch.zeros_like(silent), silent])
        with_them, without_them = fit_weights(extended.likelihood, extended.start(both))[1]
        return bool(with_them - without_them - evidence[types].sum() > bar and p[types].min() <= LEVEL)

    groups = []
    for label in twins.unique():
        if (members := twins == label).sum() > 1 and not no[members].all():
            groups += [members.nonzero()[:, 0].tolist()] * bool(yes[members].any())
            yes[members] = no[members] = False
    settled = {k for group in groups for k in group}
    open_types = [k for k in evidence.argsort().tolist() if evidence[k] <= bar and not no[k] and k not in settled]
    while len(open_types) > 1 and needed(open_types):
        group = open_types
        for k in open_types:
            rest = [j for j in group if j != k]
            if len(rest) > 1 and needed(rest):
                group = rest
        groups.append(sorted(group))
        open_types = [k for k in open_types if k not in group]
    return Verdicts(yes, no, groups, evidence.clamp(min=0).float(), p)
