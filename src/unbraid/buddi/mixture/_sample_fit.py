"""Each sample's latent variables, given the genes' posteriors. No sample's result depends on another's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unbraid.buddi.mixture._codes import measured_cells
from unbraid.buddi.mixture._constants import BROAD, TAIL_DF
from unbraid.buddi.mixture._module import BuDDIModule, log_counts

_STEPS = 30
_VALUES = 3_000_000


class SampleFit(NamedTuple):
    """The posterior mode, a row for each sample."""

    log_proportions: Tensor
    """Of RNA, by state and then unknown. Their exponentials sum to the sample's scale."""
    within: Tensor
    strength: Tensor
    """For each of the responses that the samples were fitted with."""
    technology: Tensor
    slack: Tensor
    covariance: Tensor
    """Of `log_proportions`."""
    strength_sd: Tensor
    misfit: Tensor
    """The median absolute log residual."""


def response_terms(module: BuDDIModule, contrasts: list[int], *, by_type: bool = True) -> tuple[Tensor, Tensor]:
    """List the responses that get a strength: each contrast's in each type that is scored, and in the others together.

    Returns the contrast of each, and its types as a mask.
    """
    terms = []
    for contrast in contrasts:
        scored = module.scored[contrast]
        alone = torch.eye(len(scored), dtype=torch.bool, device=scored.device)[scored]
        terms += [(contrast, types) for types in (*(alone if by_type else scored[None]), ~scored)]
    masks = torch.stack([types for _, types in terms]) if terms else module.scored[:0]
    return torch.tensor([contrast for contrast, _ in terms], dtype=torch.long, device=masks.device), masks


def genes_to_fit(module: BuDDIModule, contrasts: list[int]) -> np.ndarray:
    """Return the genes of training, and half as many again in which the responses stand out most from the noise."""
    return genes_for(module, module.response[:, contrasts] * module.scored[contrasts])


def genes_for(module: BuDDIModule, responses: Tensor) -> np.ndarray:
    """Do as :func:`genes_to_fit` for any `responses`: genes by any by types."""
    weights = module.by_type((module.profiles + module.usual.log()).softmax(1))[:, None]
    change = (weights * responses).square().sum((1, 2))
    clearest = (change / module.noise * (module.platform + module.profiles.logsumexp(1)).sigmoid()).topk(
        int(module.fitted.sum()) // 2
    )
    return np.union1d(module.fitted.nonzero()[:, 0].cpu(), clearest.indices[clearest.values > 0].cpu())


def fit_samples(
    module: BuDDIModule, counts: Tensor, genes: np.ndarray, terms: tuple[Tensor, Tensor], measured: Tensor
) -> SampleFit:
    """Fit `counts` (samples by `genes`), with a strength for each of the :func:`response_terms`."""
    responses = module.response[genes][:, terms[0]] * terms[1]
    is_scored = (terms[1] & module.scored[terms[0]]).any(1)
    # Strengths lie between the controls' 0 and the treated samples' 1.
    return fit_responses(module, counts, genes, responses, is_scored, measured, 0.5)


@torch.no_grad()
def fit_responses(
    module: BuDDIModule,
    counts: Tensor,
    genes: np.ndarray,
    responses: Tensor,
    is_scored: Tensor,
    measured: Tensor,
    usual: float,
) -> SampleFit:
    """Fit a strength, with the prior mean `usual`, for each of the `responses`: `genes` by any by types."""
    numbers = torch.from_numpy(genes).to(module.device)
    loadings = _apart_from_responses(module, numbers, responses[:, is_scored])
    width = module.profiles.shape[1] * 3 + module.loadings.shape[1] + responses.shape[1]
    size = max(1, _VALUES // (len(genes) * width))
    fits = [
        _fit(module, own.to(module.device).T, numbers, responses, loadings, known.to(module.device), usual)
        for own, known in zip(counts.split(size), measured.split(size), strict=True)
    ]
    return SampleFit(*(torch.cat(parts).cpu() for parts in zip(*fits, strict=True)))


def _apart_from_responses(module: BuDDIModule, genes: Tensor, responses: Tensor) -> Tensor:
    """Take the responses out of the loadings. Strengths that differ between samples were a factor in training."""
    parts = module.by_type(module.profiles[genes].exp() * module.usual)
    changes = (nn.functional.normalize(parts, p=1)[:, None] * responses.exp()).sum(2).log()
    loadings, weights = module.loadings[genes], module.noise[genes, None].rsqrt()
    return loadings - changes @ torch.linalg.pinv(changes * weights) @ (loadings * weights)


def _fit(
    module: BuDDIModule,
    counts: Tensor,
    genes: Tensor,
    responses: Tensor,
    loadings: Tensor,
    measured: Tensor,
    usual: float,
) -> SampleFit:
    """Take Gauss–Newton steps, reweighted for heavy tails, until none moves a sample by a twentieth of its error."""
    n, n_states = counts.shape[1], module.profiles.shape[1]
    linear, counting = torch.cat([module.platform[genes, None], loadings], 1), module.counting
    sizes = [n_states, responses.shape[1], 1, loadings.shape[1]]
    # The technology is the bulk's 1.
    centre, precision = (
        torch.cat([counts.new_full((size,), value) for size, value in zip(sizes, values, strict=True)])
        for values in ((0, usual, 1, 0), (0, BROAD**-2, 1, 1))
    )

    def decode(values: Tensor) -> tuple[Tensor, Tensor]:
        log_proportions, strength, *codes = values.split(sizes, 1)
        parts = module.parts(genes, log_proportions, torch.einsum("gtk,st->gsk", responses, strength))
        mixture = parts.sum(2)
        return mixture.log() + linear @ torch.cat(codes, 1).T, parts / mixture[..., None]

    values, active = centre.repeat(n, 1), torch.arange(n, device=counts.device)
    values[:, :n_states] += (counts.sum(0) / decode(values[:1])[0].exp().sum()).log()[:, None]
    covariance, inflation = counts.new_zeros(n, len(centre), len(centre)), counts.new_ones(n)
    for step in range(_STEPS):
        log_mean, fractions = decode(values[active])
        expected = log_mean.exp().clamp(min=1e-3)
        residuals, slope = log_counts(counts[:, active], expected) - log_mean, expected / (expected + 1)
        variance = module.noise[genes, None] + counting / (expected + 1)
        squares = residuals.square() / variance
        scale = inflation[active] if step else squares.median(0).values.clamp(min=1)
        weights = (TAIL_DF + 1) / (TAIL_DF * scale + squares)
        inflation[active] = (scale * (weights * squares).mean(0)).clamp(min=1)
        columns = [fractions, module.by_type(fractions) @ responses.mT, linear[:, None].expand(-1, len(active), -1)]
        jacobian = torch.cat(columns, 2).transpose(0, 1)
        weighted = (jacobian * (weights / variance * slope).T[..., None]).mT
        information = (weighted @ jacobian).double() + precision.diag()
        gradient = (weighted @ residuals.T[..., None])[..., 0] - precision * (values[active] - centre)
        for seen, shares in _counts_of_states(module, values[active, :n_states], measured[active]):
            total = seen.sum(1, keepdim=True)
            gradient[:, :n_states] += seen - total * shares
            information[:, :n_states, :n_states] += (total * shares).diag_embed() - (total * shares)[
                ..., None
            ] * shares[:, None]
        # In logs, the curvature that Gauss–Newton leaves out is the gradient itself. It matters for an absent type.
        information[:, :n_states, :n_states] += gradient[:, :n_states].abs().diag_embed()
        covariance[active] = inverse = torch.linalg.inv(information).float()
        move = (inverse @ gradient[..., None])[..., 0]
        values[active] += move / move[:, :n_states].abs().amax(1, keepdim=True).clamp(min=1)
        if not len(active := active[(move.square() > inverse.diagonal(dim1=1, dim2=2) / 400).any(1)]):
            break

    log_proportions, strength, technology, slack = values.split(sizes, 1)
    log_mean, fractions = decode(values)
    residuals = log_counts(counts, log_mean.exp().clamp(min=1e-3)) - log_mean
    variance = (module.noise[genes] + loadings.square().sum(1))[:, None] + counting / (log_mean.exp() + 1)
    within = _within(module, genes, fractions, residuals + loadings @ slack.T, variance)
    sd, misfit = covariance.diagonal(dim1=1, dim2=2).sqrt().split(sizes, 1)[1], residuals.abs().median(0).values
    return SampleFit(
        log_proportions, within, strength, technology, slack, covariance[:, :n_states, :n_states], sd, misfit
    )


def _counts_of_states(module: BuDDIModule, log_proportions: Tensor, measured: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the uniform prior on proportions, and the measured ones, as multinomial counts and their probabilities."""
    known = log_proportions[:, :-1].log_softmax(1)
    observed, cells = measured_cells(known, module.to_cells, measured)
    states = nn.functional.normalize(known.exp() * ((cells > 0).float() @ module.to_cells.T), p=1)
    seen = states * (observed / cells.clamp(min=1e-20))[:, module.type_of_state[:-1]]
    uniform = torch.ones_like(log_proportions), log_proportions.softmax(1)
    return [uniform, (nn.functional.pad(seen, (0, 1)), nn.functional.pad(states, (0, 1)))]


def _within(module: BuDDIModule, genes: Tensor, fractions: Tensor, departure: Tensor, variance: Tensor) -> Tensor:
    """Find the part of each sample's departure that lies along the ways in which each type varies.

    This comes after the proportions. Fitted with them, these codes would take up the markers' variation.
    """
    columns = (module.by_type(fractions)[..., :-1, None] * module.within[genes, None]).flatten(2).transpose(0, 1)
    weighted = (columns / variance.T[..., None]).mT
    information = weighted @ columns + torch.eye(columns.shape[2], device=genes.device)
    return torch.linalg.solve(information, weighted @ departure.T[..., None])[..., 0]
