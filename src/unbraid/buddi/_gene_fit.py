"""Fit each gene's profile, platform term and noise, given the samples' shares."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from unbraid.buddi._cohort import Cohort, Noise, tensor

SHARED_VARIANCE = 2.0
"""While the rest is fitted, all types together may move this freely with each effect."""
FLAT_VARIANCE = 100.0
_START_SPECIFIC_VARIANCE = 0.2
_CHUNK_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class GeneFit:
    """The mixture decoder's parameters for some genes. Genes are the first axis, and types the last."""

    reference: Tensor
    """The reference's CPM."""
    prior_variance: Tensor
    """How far the log profile may lie from the reference's."""
    correction: Tensor
    """The fitted log ratio of the profile to the reference's."""
    correction_variance: Tensor
    platform: Tensor
    response: Tensor
    """Genes by effects by types: the log fold changes about which the mixture is linearised."""
    response_mean: Tensor
    """The centre of the working prior on `response`: zero, and later the posterior mean."""
    response_variance: Tensor
    noise: Tensor
    """Genes by the rows of `Noise`."""

    @classmethod
    def start(cls, cohort: Cohort, noise: Noise, shares: Tensor, reference: Tensor, prior_variance: Tensor) -> Self:
        """Start from the reference, with every type given the bulk's own fold change."""
        ratio = ((cohort.cpm + 0.1 * cohort.pseudocount) / (reference @ shares.T)).log() @ noise.coefficients().T
        response = ratio[:, 1 : 1 + cohort.effects.shape[1], None].expand(-1, -1, shares.shape[1]).clone()
        return cls(
            reference,
            prior_variance,
            torch.zeros_like(reference),
            prior_variance,
            ratio[:, 0],
            response,
            torch.zeros_like(response),
            torch.full_like(response, _START_SPECIFIC_VARIANCE),
            (0.04 * (1 + noise.load)).expand(len(reference), -1),
        )

    def genes(self, which: Tensor | slice) -> "GeneFit":
        """Keep some genes."""
        return GeneFit(*(getattr(self, field.name)[which] for field in fields(self)))

    @property
    def profile(self) -> Tensor:
        """Each type's CPM in controls, as the bulk's platform would read it."""
        return self.reference * (self.correction + self.platform[:, None]).exp()

    def parts(self, shares: Tensor, effects: Tensor) -> Tensor:
        """Return genes by samples by types: what each type adds to each sample."""
        return shares * self.profile[:, None] * (effects @ self.response).exp()

    def expected(self, shares: Tensor, effects: Tensor) -> Tensor:
        """Return the mixtures, genes by samples."""
        return torch.cat([self.genes(rows).parts(shares, effects).sum(2) for rows in self.chunks(shares.numel())])

    def chunks(self, elements_per_gene: int) -> list[slice]:
        """Split the genes so that no working array outgrows a fixed size."""
        size = max(1, _CHUNK_ELEMENTS // elements_per_gene)
        return [slice(start, start + size) for start in range(0, len(self.reference), size)]


def linearise(cohort: Cohort, fit: GeneFit, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log residuals, and each type's part of each value: the derivative in its log expression."""
    parts = fit.parts(shares, cohort.effects)
    total = parts.sum(2) + cohort.pseudocount
    return cohort.log - total.log(), parts / total[..., None]


def fit_genes(cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor, steps: int) -> tuple[GeneFit, Tensor]:
    """Take Gauss-Newton steps on all genes at once. Also returns the degrees of freedom of each row's noise."""
    n_types, level = shares.shape[1], cohort.log.mean(1)
    width = n_types * (1 + fit.response.shape[1]) + noise.matrix.shape[1]
    for _ in range(steps):
        results = [
            _step(cohort.genes(rows), noise, fit.genes(rows), shares)
            for rows in fit.chunks(width * max(width, len(shares)))
        ]
        step, uncertainty, residuals, leverage = (torch.cat(part) for part in zip(*results, strict=True))
        variances, df = noise.variances(residuals, leverage, level)
        fit = replace(
            fit,
            correction=fit.correction + step[:, :n_types],
            correction_variance=uncertainty,
            response=fit.response + step[:, n_types:-1].reshape(fit.response.shape),
            platform=fit.platform + step[:, -1],
            noise=variances,
        )
    return fit, df


def _step(cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    residuals, parts = linearise(cohort, fit, shares)
    n_genes, n_effects, n_types = fit.response.shape
    covariates = tensor(cohort.design.covariates).expand(n_genes, -1, -1)
    by_effect = [parts * effect[:, None] for effect in cohort.effects.T]
    jacobian = noise.rotate(torch.cat([parts, *by_effect, parts.sum(2, keepdim=True), covariates], 2), 1).contiguous()
    residuals = noise.rotate(residuals, 1)[..., None]

    n_flat = 1 + covariates.shape[2]
    variance = [fit.prior_variance, fit.response_variance.flatten(1), torch.full((n_genes, n_flat), FLAT_VARIANCE)]
    precision = torch.diag_embed(1 / torch.cat(variance, 1))
    for effect in range(n_effects):
        block, own = slice(n_types * (1 + effect), n_types * (2 + effect)), 1 / fit.response_variance[:, effect]
        shared = 1 / SHARED_VARIANCE + own.sum(1)
        precision[:, block, block] -= own[:, :, None] * own[:, None] / shared[:, None, None]  # Sherman-Morrison
    position = [fit.correction, (fit.response - fit.response_mean).flatten(1), torch.zeros(n_genes, n_flat)]

    weighted = jacobian / fit.noise[..., None]
    covariance = torch.linalg.inv((weighted.mT @ jacobian).double() + precision).float()
    step = covariance @ (weighted.mT @ residuals - precision @ torch.cat(position, 1)[..., None])
    left = (residuals - jacobian @ step)[..., 0]
    step = step[:, : n_types * (1 + n_effects) + 1, 0]
    return (
        step / step.abs().amax(1, keepdim=True).clamp(min=1),  # The linearisation holds for about one log unit.
        covariance.diagonal(dim1=1, dim2=2)[:, :n_types],
        left,
        ((jacobian @ covariance) * weighted).sum(2),
    )


def profile_mismatch(fit: GeneFit, current: float) -> float:
    """Update the variance by which real profiles miss the reference's beyond its sampling error (MacKay's rule)."""
    weight = fit.prior_variance**-2
    seen = (fit.correction.square() * weight).sum()
    expected = ((fit.prior_variance - fit.correction_variance) * weight).sum()
    return float((current * (seen / expected.clamp(min=1e-6)) ** 2).clamp(0.1**2, 1.0))
