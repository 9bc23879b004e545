"""Each sample's latent variables, given the genes' posteriors. No sample's result depends on another's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unbraid.buddi.mixture._codes import measured_cells
from unbraid.buddi.mixture._constants import BROAD, TAIL_DF
from unbraid.buddi.mixture._module import BuDDIModule, log_counts

_STEPS = 30
_TOLERANCE = 1 / 20
"""A sample has converged when no step moves it by this share of its standard error."""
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


def response_terms(module: BuDDIModule, contrasts: list[int]) -> tuple[Tensor, Tensor]:
    """List the responses that get a strength: each contrast's in each type that is scored, and in the others together.

    Returns the contrast of each, and its types as a mask.
    """
    terms = []
    for contrast in contrasts:
        scored = module.scored[contrast]
        alone = torch.eye(len(scored), dtype=torch.bool, device=scored.device)[scored]
        terms += [(contrast, types) for types in (*alone, ~scored)]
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
    fitter = _Fitter(module, numbers, responses, loadings, usual)
    fits = [
        fitter.fit(own.to(module.device).T, known.to(module.device))
        for own, known in zip(counts.split(size), measured.split(size), strict=True)
    ]
    return SampleFit(*(torch.cat(parts).cpu() for parts in zip(*fits, strict=True)))


def _apart_from_responses(module: BuDDIModule, genes: Tensor, responses: Tensor) -> Tensor:
    """Take the responses out of the loadings. Strengths that differ between samples were a factor in training."""
    parts = module.by_type(module.profiles[genes].exp() * module.usual)
    changes = (nn.functional.normalize(parts, p=1)[:, None] * responses.exp()).sum(2).log()
    loadings, weights = module.loadings[genes], module.noise[genes, None].rsqrt()
    return loadings - changes @ torch.linalg.pinv(changes * weights) @ (loadings * weights)


class _Fitter:
    """Gauss–Newton steps on each sample's `values`: log amounts, strengths, the technology, and the factors."""

    def __init__(self, module: BuDDIModule, genes: Tensor, responses: Tensor, loadings: Tensor, usual: float) -> None:
        self.module = module
        self.genes = genes
        self.responses = responses
        self.loadings = loadings
        self.linear = torch.cat([module.platform[genes, None], loadings], 1)
        self.n_states = module.profiles.shape[1]
        self.sizes = [self.n_states, responses.shape[1], 1, loadings.shape[1]]
        # The normal prior on the values. The technology is 1 for the bulk.
        sizes = torch.tensor(self.sizes, device=genes.device)
        self.centre = loadings.new_tensor([0, usual, 1, 0]).repeat_interleave(sizes)
        self.precision = loadings.new_tensor([0, BROAD**-2, 1, 1]).repeat_interleave(sizes)

    def fit(self, counts: Tensor, measured: Tensor) -> SampleFit:
        """Fit `counts`, which is genes by samples."""
        n_samples = counts.shape[1]
        values = self.centre.repeat(n_samples, 1)
        values[:, : self.n_states] += (counts.sum(0) / self._decode(values[:1])[0].exp().sum()).log()[:, None]
        covariance = counts.new_zeros(n_samples, len(self.centre), len(self.centre))
        inflation = counts.new_ones(n_samples)
        active = torch.arange(n_samples, device=counts.device)
        for step in range(_STEPS):
            scale = inflation[active] if step else None
            gradient, information, inflation[active] = self._likelihood(values[active], counts[:, active], scale)
            self._add_priors(gradient, information, values[active], measured[active])
            inverse = torch.linalg.inv(information).float()
            covariance[active] = inverse
            move = (inverse @ gradient[..., None])[..., 0]
            values[active] += move / move[:, : self.n_states].abs().amax(1, keepdim=True).clamp(min=1)
            active = active[(move.square() > _TOLERANCE**2 * inverse.diagonal(dim1=1, dim2=2)).any(1)]
            if not len(active):
                break
        return self._result(values, covariance, counts)

    def _decode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log means (genes by samples), and each state's fractions of them."""
        log_proportions, strength, *codes = values.split(self.sizes, 1)
        parts = self.module.parts(self.genes, log_proportions, torch.einsum("gtk,st->gsk", self.responses, strength))
        mixture = parts.sum(2)
        return mixture.log() + self.linear @ torch.cat(codes, 1).T, parts / mixture[..., None]

    def _likelihood(self, values: Tensor, counts: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradient and information under Student's t, and the update of each sample's `scale` of noise."""
        log_mean, fractions = self._decode(values)
        expected = log_mean.exp().clamp(min=1e-3)
        residuals = log_counts(counts, expected) - log_mean
        variance = self.module.noise[self.genes, None] + self.module.counting / (expected + 1)
        squares = residuals.square() / variance
        if scale is None:
            scale = squares.median(0).values.clamp(min=1)
        weights = (TAIL_DF + 1) / (TAIL_DF * scale + squares)

        of_strengths = self.module.by_type(fractions) @ self.responses.mT
        of_codes = self.linear[:, None].expand(-1, len(values), -1)
        jacobian = torch.cat([fractions, of_strengths, of_codes], 2).transpose(0, 1)
        slope = expected / (expected + 1)  # Of `log_counts` in the log mean.
        weighted = (jacobian * (weights / variance * slope).T[..., None]).mT
        gradient = (weighted @ residuals.T[..., None])[..., 0]
        return gradient, (weighted @ jacobian).double(), (scale * (weights * squares).mean(0)).clamp(min=1)

    def _add_priors(self, gradient: Tensor, information: Tensor, values: Tensor, measured: Tensor) -> None:
        """Add the priors and the measured proportions, in place."""
        gradient -= self.precision * (values - self.centre)
        information += self.precision.diag()
        states = slice(self.n_states)
        for seen, shares in _counts_of_states(self.module, values[:, states], measured):
            expected = seen.sum(1, keepdim=True) * shares
            gradient[:, states] += seen - expected
            information[:, states, states] += expected.diag_embed() - expected[..., None] * shares[:, None]
        # In logs, the curvature that Gauss–Newton leaves out is the gradient itself. It matters for an absent type.
        information[:, states, states] += gradient[:, states].abs().diag_embed()

    def _result(self, values: Tensor, covariance: Tensor, counts: Tensor) -> SampleFit:
        log_proportions, strength, technology, slack = values.split(self.sizes, 1)
        log_mean, fractions = self._decode(values)
        residuals = log_counts(counts, log_mean.exp().clamp(min=1e-3)) - log_mean
        biological = self.module.noise[self.genes] + self.loadings.square().sum(1)
        variance = biological[:, None] + self.module.counting / (log_mean.exp() + 1)
        return SampleFit(
            log_proportions=log_proportions,
            within=_within(self.module, self.genes, fractions, residuals + self.loadings @ slack.T, variance),
            strength=strength,
            technology=technology,
            slack=slack,
            covariance=covariance[:, : self.n_states, : self.n_states],
            strength_sd=covariance.diagonal(dim1=1, dim2=2).sqrt().split(self.sizes, 1)[1],
            misfit=residuals.abs().median(0).values,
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
