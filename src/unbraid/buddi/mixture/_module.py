"""Bulk expression as a sum over cell types, and the loss that finds the samples' proportions."""

import math
from typing import Any

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn
from torch.distributions import StudentT

from unbraid.buddi.mixture._codes import Codes, measured_cells
from unbraid.buddi.mixture._constants import MISMATCH, N_WITHIN, TAIL_DF, TWOFOLD

_TRUSTED_CONTROLS = 50
"""Errors in the fitted proportions bias the slopes, and do not average out. So controls count for at most this many."""


class BuDDIModule(BaseModuleClass):
    """Bulk expression as a sum over cell types, with a platform term, latent factors and responses.

    Training finds the proportions from the markers: a batch holds every sample, and each gene's own terms are
    integrated out. The buffers then take each gene's terms, from which any sample can be fitted or composed. In them,
    the last state and the last type are the unknown cells.

    Parameters
    ----------
    type_of_state
        The number of each state's cell type.
    n_genes, n_effects, n_contrasts
        The genes, the design's effects, and those plus the named contrasts.
    n_loadings
        The most latent factors, plus the covariates.

    Examples
    --------
    >>> isinstance(buddi.module, ub.buddi.BuDDIModule)
    True
    """

    needs_float64 = True

    type_of_state: Tensor
    to_cells: Tensor
    """States by types: the cells that a unit of RNA stands for."""
    profiles: Tensor
    """Genes by states: log CPM on the reference's platform."""
    profile_variance: Tensor
    within: Tensor
    """Genes by types by directions: how each type varies between donors."""
    fitted: Tensor
    """Flags the genes that single samples are fitted to."""
    platform: Tensor
    loadings: Tensor
    """Genes by latent factors, and then covariates, for codes of unit variance."""
    n_factors: Tensor
    noise: Tensor
    """Each gene's variance in logs, beyond factors and counting."""
    counting: Tensor
    """The variance of a count, over its mean."""
    response: Tensor
    """Genes by contrasts by types: log fold changes."""
    unassigned: Tensor
    """Genes by effects: the change in the bulk that no type's response accounts for."""
    scored: Tensor
    """Contrasts by types: whose response gets a strength of its own in each sample."""
    usual: Tensor
    """The mean proportions of RNA."""
    level_covariance: Tensor
    """Of the error in log proportions that all samples share."""
    unknown_size: Tensor
    """The RNA in the unknown cells' profile, beside the average type's."""
    unknown_floor: Tensor
    """The odds of unknown cells that cannot be told from the platform."""

    def __init__(self, type_of_state: Tensor, n_genes: int, n_effects: int, n_contrasts: int, n_loadings: int) -> None:
        super().__init__()
        n_states = len(type_of_state) + 1
        n_types = int(type_of_state.max()) + 2
        self.n_effects = n_effects
        buffers = {
            "type_of_state": nn.functional.pad(type_of_state, (0, 1), value=n_types - 1),
            "to_cells": torch.zeros(n_states - 1, n_types - 1),
            "profiles": torch.zeros(n_genes, n_states),
            "profile_variance": torch.zeros(n_genes, n_states - 1),
            "within": torch.zeros(n_genes, n_types - 1, N_WITHIN),
            "fitted": torch.zeros(n_genes, dtype=torch.bool),
            "platform": torch.zeros(n_genes),
            "loadings": torch.zeros(n_genes, n_loadings),
            "n_factors": torch.tensor(0),
            "noise": torch.ones(n_genes),
            "counting": torch.ones(()),
            "response": torch.zeros(n_genes, n_contrasts, n_types),
            "unassigned": torch.zeros(n_genes, n_effects),
            "scored": torch.zeros(n_contrasts, n_types, dtype=torch.bool),
            "usual": torch.full((n_states,), 1 / n_states),
            "level_covariance": torch.eye(n_states),
            "unknown_size": torch.ones(()),
            "unknown_floor": torch.zeros(()),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)
        # Logs of SDs, all estimated. These values are only where the search starts.
        start = {"platform": -0.5, "noise": -1.5, "design": -1.5}
        self.log_scale = nn.ParameterDict({name: torch.tensor(value) for name, value in start.items()})

    def by_type(self, values: Tensor) -> Tensor:
        """Sum the last axis from states to types."""
        n_types = self.response.shape[2]
        if len(self.type_of_state) == n_types:
            return values
        return values.new_zeros(*values.shape[:-1], n_types).index_add(-1, self.type_of_state, values)

    def parts(self, genes: Tensor, log_proportions: Tensor, change: Tensor | None = None) -> Tensor:
        """Return genes by samples by states: the expression that each state contributes, before the platform.

        `log_proportions` is samples by states. `change` is genes by samples by types, in logs.
        """
        parts = self.profiles[genes].exp()[:, None] * log_proportions.exp()
        return parts if change is None else parts * change.exp()[..., self.type_of_state]

    def within_change(self, genes: Tensor, within: Tensor) -> Tensor:
        """Decode the sample space (samples by known types by directions) to a `change` for :meth:`parts`."""
        return nn.functional.pad(torch.einsum("gkd,skd->gsk", self.within[genes], within), (0, 1))

    def _get_inference_input(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {"codes": tensors["codes"]}

    def inference(self, codes: Codes) -> dict[str, Tensor]:
        """Return the controls' log amounts of RNA (`level`), and each sample's `departures` from them."""
        return {"level": codes.level - math.log(len(codes.level)), "departures": codes.departures()}

    def _get_generative_input(self, tensors: dict[str, Any], inference_outputs: dict[str, Any]) -> dict[str, Any]:
        return {"genes": tensors["genes"], **inference_outputs}

    def generative(self, genes: Tensor, level: Tensor, departures: Tensor) -> dict[str, Tensor]:
        """Return each state's `parts` of each gene in the controls, and each sample's log `mixture` beside those."""
        parts = (self.profiles[genes, :-1] + level).exp()
        # The level is found from the controls alone: a response or a few odd samples would otherwise move it.
        fractions = nn.functional.normalize(parts.detach(), p=1)
        return {"parts": parts, "mixture": (fractions @ departures.exp().T).log()}

    def loss(
        self, tensors: dict[str, Any], inference_outputs: dict[str, Any], generative_outputs: dict[str, Tensor]
    ) -> LossOutput:
        """Return minus the log likelihood of the genes, and minus the log prior of the proportions, for one gene."""
        counts = tensors["X"]
        codes = tensors["codes"]
        parts = generative_outputs["parts"]
        mismatch = self.profile_variance[tensors["genes"]] + MISMATCH**2

        expected = counts.sum(1, keepdim=True).clamp(min=1) * codes.depth / codes.depth.sum()
        data = log_counts(counts, expected) - codes.depth.log() - generative_outputs["mixture"]
        coefficients = data @ codes.solver.T
        residuals = data - coefficients @ codes.design.T
        scatter, variance = self._scatter(residuals, codes)

        log_likelihood = (
            scatter
            + self._platform(counts, codes, parts, mismatch)
            + self._design(coefficients, variance, codes)
            + self._slopes(residuals.detach(), variance, codes, parts, inference_outputs["departures"], mismatch)
        )
        penalty = -self._log_prior(codes, **inference_outputs) / len(counts)
        return LossOutput(
            loss=penalty - log_likelihood.mean(),
            reconstruction_loss=-log_likelihood,
            kl_local=penalty.expand(len(counts)),
        )

    def _scatter(self, residuals: Tensor, codes: Codes) -> tuple[Tensor, Tensor]:
        """Score the residuals within groups: normal, with an inverse-gamma variance for each gene.

        Returns the multivariate t's log likelihood, and the posterior variance.
        """
        df = TAIL_DF + max(codes.design.shape[0] - codes.design.shape[1], 0)
        prior_squares = TAIL_DF * self.log_scale["noise"].exp().square()
        squares = prior_squares + residuals.square().sum(1)
        return (TAIL_DF * prior_squares.log() - df * squares.log()) / 2, squares.detach() / df

    def _platform(self, counts: Tensor, codes: Codes, parts: Tensor, mismatch: Tensor) -> Tensor:
        """Score the ratio of the controls' mean to the sum of the reference's profiles, as a Student's t in logs."""
        cpm = 1e6 * ((counts + 0.5) / codes.depth)[:, codes.controls].mean(1)
        fractions = nn.functional.normalize(parts.detach(), p=1)
        variance = self.log_scale["platform"].exp().square() + (fractions.square() * mismatch).sum(1)
        return _student(cpm.log() - parts.sum(1).log(), variance)

    def _design(self, coefficients: Tensor, variance: Tensor, codes: Codes) -> Tensor:
        """Score how a marker moves with each term of the design beyond the proportions, as a Student's t."""
        sampling = variance[:, None] * codes.solver[1:].square().sum(1)
        return _student(coefficients[:, 1:], self.log_scale["design"].exp().square() + sampling).sum(1)

    def _slopes(
        self, residuals: Tensor, variance: Tensor, codes: Codes, parts: Tensor, departures: Tensor, mismatch: Tensor
    ) -> Tensor:
        """Score the level by how each gene follows the types' proportions among the controls.

        A gene's slope on a type's log proportion is that type's fraction of its reads, whatever the platform. With the
        fractions `F` (controls by states) and profiles that are off by `δ ~ N(0, D)`, the residuals are `F δ` plus
        noise, and a change `l` of the level acts as `δ + l`. With `δ` integrated out, the log likelihood is
        `l' u - l' (D + v (F'F)⁻¹)⁻¹ l / 2`, whose gradient at the present level is `u = D⁻¹ E[δ]`.
        """
        with torch.no_grad():
            fractions = nn.functional.normalize(parts[:, None] * departures.exp(), p=1, dim=2)
            columns = codes.among_controls(fractions) * mismatch.sqrt()[:, None]
            # Heavy tails make a sample's noise count for more than its variance.
            variance = TAIL_DF * variance * (1 + codes.controls.sum() / _TRUSTED_CONTROLS)
            noise = variance[:, None, None] * torch.eye(parts.shape[1], device=parts.device)
            moments = columns.mT @ residuals[:, codes.controls, None]
            gradient = torch.linalg.solve(columns.mT @ columns + noise, moments)[..., 0] / mismatch.sqrt()
        return (gradient * (parts.log() - parts.log().detach())).sum(1)

    def _log_prior(self, codes: Codes, level: Tensor, departures: Tensor) -> Tensor:
        """Return a uniform prior on the mean proportions, a t on departures, and the likelihood of measured ones."""
        centred = departures - departures.mean(1, keepdim=True)
        counts, cells = measured_cells((level + departures).log_softmax(1), self.to_cells, codes.measured)
        return (
            level.log_softmax(0).sum()
            + _student(centred, centred.new_tensor(TWOFOLD**2)).sum()
            + (counts * (cells + 1e-9).log()).sum()
        )


def _student(values: Tensor, squared_scale: Tensor) -> Tensor:
    return StudentT(TAIL_DF, 0.0, squared_scale.sqrt(), validate_args=False).log_prob(values)


def log_counts(counts: Tensor, expected: Tensor) -> Tensor:
    """Return `log(counts + 1)`, less its bias for `log(expected)`, so that depth cannot pass for a change."""
    return counts.log1p() - expected.reciprocal().log1p() + expected / (2 * (expected + 1).square())
