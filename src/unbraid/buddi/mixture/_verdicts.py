"""Which cell types responded: split likelihood-ratio tests (Wasserman, Ramdas and Balakrishnan 2020)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster import hierarchy
from torch import Tensor

from unbraid.buddi.mixture._constants import NEGLIGIBLE, OWN_GENES, SIZES, TWOFOLD
from unbraid.buddi.mixture._prior import Evidence, default_groups, log_likelihoods, new_cells
from unbraid.buddi.mixture._weights import best_fit, fit_weights, relative

LEVEL = 0.05
_VALUES = 2_000_000


def score_groups(evidence: Evidence, groups: list[Tensor]) -> Tensor:
    """Return the log likelihood of each component, computed a block of genes at a time."""
    size = max(1, _VALUES // sum(group.numel() * max(len(SIZES), group.shape[1]) for group in groups))
    blocks = torch.arange(len(evidence.df)).split(size)
    return torch.cat([log_likelihoods(evidence[genes], groups) for genes in blocks])


class Hypotheses(NamedTuple):
    """The components' relative likelihoods, for the question whether any type of a set responded."""

    free: Tensor
    """Those that hold if the set is silent: its types change by negligible sizes at most, while the other types do
    as they like, alone or together, and may switch on the set's own genes more often than others."""
    tested: Tensor
    """Those in which it responds."""

    def log_e(self) -> Tensor:
        """Return the evidence against silence. The alternative is learned on each half, and scored on the other."""
        both, ratios = torch.cat(self, 1), []
        for learn, score in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
            learned = fit_weights(both[learn])[self.free.shape[1] :]
            alternative = (1 - learned.sum()) * self.free[score] + (self.tested[score] @ learned)[:, None]
            ratios.append(best_fit(alternative) - best_fit(self.free[score]))
        return (torch.logaddexp(*ratios) - math.log(2)).float().cpu()

    def log_e_of_silence(self) -> Tensor:
        """Return the evidence against twofold changes or larger in the set with a weight of `RULED_OUT` or more."""
        large = TWOFOLD[~NEGLIGIBLE].repeat(self.tested.shape[1] // int((~NEGLIGIBLE).sum()))
        required = torch.nn.functional.pad(large, (self.free.shape[1], 0)).to(self.free.device)
        return (best_fit(self.free) - best_fit(torch.cat(self, 1), required)).float().cpu()


def hypotheses(evidence: Evidence, sets: Sequence[Sequence[int]]) -> Iterator[Hypotheses]:
    """Yield the hypotheses about each set of types."""
    groups = default_groups(evidence.fractions.shape[1], evidence.df.device)
    common = score_groups(evidence, groups)
    for members in sets:
        yield _hypotheses(evidence, common, members)[0]


def both_ways(evidence: Evidence, sets: Sequence[Sequence[int]]) -> Tensor:
    """Return two rows of log e-values: that a type of each set responded, and that none did."""
    return torch.tensor([[own.log_e(), own.log_e_of_silence()] for own in hypotheses(evidence, sets)]).T


def likelihood_of_silence(evidence: Evidence, k: int) -> Tensor:
    """Return the largest log likelihood under which type `k` is silent."""
    common = score_groups(evidence, default_groups(evidence.fractions.shape[1], evidence.df.device))
    (free, _), log_scale = _hypotheses(evidence, common, [k])
    return best_fit(free) + log_scale.double().sum()


def _hypotheses(evidence: Evidence, common: Tensor, members: Sequence[int]) -> tuple[Hypotheses, Tensor]:
    """Sort the `common` components and the other types' shared ones. Also returns each gene's log scale."""
    n_types, negligible = evidence.fractions.shape[1], NEGLIGIBLE.to(common.device)
    types = torch.arange(n_types, device=common.device)
    own = torch.isin(types, types.new_tensor(members))
    logs = torch.cat([common, score_groups(evidence, [types[~own][None]])[:, 1:]], 1)
    unchanged, by_group = relative(logs).tensor_split([1], 1)
    alone, together, rest = by_group.unflatten(1, (-1, len(SIZES))).split([n_types, 1, 1], 1)
    touching, others = torch.cat([alone[:, own], together], 1), torch.cat([alone[:, ~own], rest], 1)
    appearing = new_cells(evidence, unchanged, together[:, 0])
    free = torch.cat([unchanged, others.flatten(1), touching[..., negligible].flatten(1), appearing], 1)
    usual, fraction = free @ fit_weights(free)[:, None], evidence.fractions[:, own].sum(1, keepdim=True)
    steps = fraction > fraction.detach().quantile(1 - fraction.new_tensor(OWN_GENES))
    switched_on = torch.where(steps[..., None], others[..., SIZES > 0].flatten(1)[:, None], usual[..., None])
    free = torch.cat([free, switched_on.flatten(1)], 1)
    tested = touching[..., ~negligible].flatten(1)
    # One gene in the study may do anything, so that no verdict rests on one.
    return Hypotheses(free + tested.mean(1, keepdim=True) / len(free), tested), logs.amax(1)


def p_values(log_e: Tensor, n_tests: int) -> Tensor:
    """Turn log e-values into p-values by Markov's inequality, with Bonferroni's correction."""
    return (n_tests * (-log_e).exp()).clamp(max=1)


def significant(log_e: Tensor) -> Tensor:
    """Flag the types whose log e-values pass the test."""
    return p_values(log_e, len(log_e)) < LEVEL


def similar_sets(log_profiles: Tensor, types: list[int]) -> list[list[int]]:
    """Return the nested clusters of `types` by their profiles (genes by types), the smallest first."""
    if len(types) < 2:
        return []
    tree = hierarchy.linkage(log_profiles[:, types].T.cpu().numpy(), "average")
    nodes = hierarchy.to_tree(tree, rd=True)[1][len(types) :]
    return sorted((sorted(np.array(types)[node.pre_order()].tolist()) for node in nodes), key=len)
