"""Errors of the proportions that all samples share, and what they do to a response's evidence."""

from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor, nn

from unbraid.buddi.mixture._constants import BROAD
from unbraid.buddi.mixture._gaussian import blur, subtract
from unbraid.buddi.mixture._prior import Evidence, default_groups, log_likelihoods
from unbraid.buddi.mixture._verdicts import likelihood_of_silence
from unbraid.buddi.mixture._weights import best_fit, relative

_GENES, _STEPS = 3000, 12


class Errors(NamedTuple):
    """Errors of each type's log proportion."""

    level: Tensor
    """In all samples."""
    shift: Tensor
    """Of its change with the contrast."""


def corrected(evidence: Evidence, errors: Errors) -> Evidence:
    """Return the evidence as it would be, to first order, if the log proportions were higher by these `errors`."""
    change = errors.level
    ratios = change.exp() / (evidence.fractions @ change.exp())[:, None]
    fractions = evidence.fractions * ratios
    columns = ratios.diag_embed() + (1 - ratios)[:, :, None] * fractions[:, None]
    columns = nn.functional.pad(columns, (0, 1, 0, 1)).double()
    columns[:, -1, -1] = 1
    matrix = subtract(columns.mT @ evidence.gram @ columns, errors.shift.expand(len(columns), -1))
    return replace(evidence, gram=matrix, fractions=fractions)


@torch.enable_grad()
def fit_errors(evidence: Evidence, covariance: Tensor, silent: int | None = None) -> Errors:
    """Let the responses correct the known types' levels, by two SDs of their error at most.

    A type cannot lose more reads than it has. So falls that are too deep for it say that its proportion was set too
    low, and would otherwise be put down to other types as well. If a type is taken to be `silent`, its shift is
    fitted too: another type's response may have raised most of its markers.
    """
    evidence = evidence[torch.arange(0, len(evidence.df), -(-len(evidence.df) // _GENES))]
    n_types = len(covariance)
    root = nn.functional.pad(torch.linalg.cholesky(covariance[:-1, :-1]), (0, 0, 0, 1))
    is_silent = (torch.arange(n_types, device=root.device) == (-1 if silent is None else silent)).float()
    values = covariance.new_zeros(n_types, requires_grad=True)
    optimiser, tried = torch.optim.Rprop([values], lr=0.3), []
    for _ in range(_STEPS):
        errors = Errors(root @ values[:-1], values[-1] * is_silent)
        moved = corrected(evidence, errors)
        if silent is None:
            logs = log_likelihoods(moved, default_groups(n_types, root.device))
            total = best_fit(relative(logs)) + logs.amax(1).double().sum()
        else:
            total = likelihood_of_silence(moved, silent)
        loss = values[:-1].square().sum() / 2 - total
        tried.append((loss.item(), Errors(*(part.detach() for part in errors))))
        (values.grad,) = torch.autograd.grad(loss, values)
        optimiser.step()
        values.data.clamp_(-2, 2)
    return min(tried, key=itemgetter(0))[1]


def with_doubt(evidence: Evidence, disagreement: Tensor) -> Evidence:
    """Add an error to each type's shift, on which two estimates have that `disagreement`."""
    directions = (disagreement / 2**0.5).diag().expand(len(evidence.df), -1, -1)
    return replace(evidence, gram=blur(evidence.gram, directions).gram)


def rarest(evidence: Evidence, k: int, usual: Tensor, covariance: Tensor, tail: float) -> Evidence:
    """Move as much of type `k` as the error allows to the type most confused with it, and shift it as its genes do.

    Between two types that are nearly the same, a search from the `usual` proportions would not come so far.
    """
    j = int((covariance[k] / covariance.diag().sqrt())[:-1].argmin())
    log_odds = stats.norm.isf(tail) * (covariance[k, k] + covariance[j, j] - 2 * covariance[k, j]).sqrt()
    level, none = torch.zeros(2, len(usual), device=usual.device)
    level[j] = log_odds
    level[[j, k]] -= ((usual[k] + usual[j] * log_odds.exp()) / (usual[k] + usual[j])).log()
    rarer = corrected(evidence, Errors(level, none))
    return centre(rarer, (rarer.fractions[:, k] / rarer.fractions[:, k].max()).square())


def centre(evidence: Evidence, importance: Tensor) -> Evidence:
    """Take out a change that a type shows in all its genes, by median regression with a weight for each gene.

    That is an error of its proportion, or of the samples' scale, which training saw through fewer genes.
    """
    matrix = evidence.gram
    for _ in range(12):
        own = matrix[importance > 0]
        information, score = own[:, :-1, :-1].sum((1, 2)), own[:, :-1, -1].sum(1)
        weights = importance[importance > 0] * (information.median() / (information + score.square())).sqrt()
        total = torch.einsum("g,gij->ij", weights, own)
        shift = torch.linalg.solve(
            total[:-1, :-1] + torch.eye(len(total) - 1, device=total.device) / BROAD**2, total[:-1, -1]
        )
        matrix = subtract(matrix, shift.expand(len(matrix), -1))
    return replace(evidence, gram=matrix)


def discount_slopes(evidence: Evidence, n_samples: int) -> Evidence:
    """Weigh how a change follows the types' proportions by the share of its degrees of freedom that could refute it.

    Patients differ in many genes at once. Among few of them, some type's proportion matches any such difference, and
    every one of those genes would count as a witness. The size of the change is not discounted.
    """
    matrix, n_known = evidence.gram, evidence.fractions.shape[1] - 1
    trust = max(0.0, 1 - (n_known - 1) / max(n_samples - 1, 1))
    along = matrix[:, :, :-1].sum(2, keepdim=True)
    discounted = torch.lerp(along * along.mT / along[:, :-1].sum(1, keepdim=True), matrix, trust)
    discounted[:, -1, -1] = matrix[:, -1, -1]
    return replace(evidence, gram=discounted)
