"""Refine the samples' shares of RNA under the mixture decoder."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from unbraid.buddi._cohort import MOST_SAMPLES_TRUSTED, Cohort, Noise, tensor
from unbraid.buddi._gene_fit import GeneFit
from unbraid.buddi._optimise import minimise

_TAIL_DF = 4
# Genes vary together from sample to sample, so their variation counts for less than its likelihood says.
_VARIATION_WEIGHT = 0.15
_MEASUREMENT_SD = 0.01
_KEEP_POSITIVE = 0.3


def _student(squares: Tensor, scale: Tensor, df: float = _TAIL_DF, n: int = 1) -> Tensor:
    return (df + n) / 2 * torch.log1p(squares / (df * scale)).sum()


def _measurement_loss(shares: Tensor, sizes: Tensor, measured: Tensor) -> Tensor:
    """Compare shares of cells with measured ones, among the types measured in each sample."""
    rows = measured.nansum(1) > 0
    cells = (shares[rows, : len(sizes)] / sizes) * ~measured[rows].isnan()
    truth = measured[rows].nan_to_num()
    roots = [(part / part.sum(1, keepdim=True) + 1e-4).sqrt() for part in (cells, truth)]
    return ((roots[0] - roots[1]) / _MEASUREMENT_SD).square().sum() / 2


@dataclass(frozen=True)
class ShareProblem:
    """What stays fixed while a cohort's shares are fitted."""

    markers: Tensor
    """Flags the genes that tell shares."""
    anchors: Tensor
    """Flags the markers whose level the reference knows: all but those of the unknown type."""
    sizes: Tensor
    measured: Tensor
    """Samples by the reference's types: measured shares of cells, or NaN."""


def uncorrected(fit: GeneFit, n_known: int) -> GeneFit:
    """Return to the reference's own profiles. Those fitted to the shares would only confirm the shares' errors."""
    return replace(fit, correction=fit.correction * (torch.arange(fit.correction.shape[1]) >= n_known))


def fit_shares(
    problem: ShareProblem, cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor, weights: Tensor
) -> Tensor:
    """Fit all samples' shares together, with each gene's platform term and design effects left free.

    Three things pin them. Markers' mean levels match the reference, up to a platform term. Markers follow
    their type from sample to sample. And along each column of the design, most genes stay as they were.
    """
    markers, anchors, fit = problem.markers, problem.anchors, uncorrected(fit, len(problem.sizes))
    matrix, solve, log, pseudocount = tensor(cohort.design.matrix), noise.coefficients(), cohort.log, cohort.pseudocount
    weighted = torch.linalg.pinv(matrix * weights.sqrt()[:, None]) * weights.sqrt()
    marker_profiles = fit.genes(markers).parts(torch.ones_like(shares), cohort.effects)
    profile, mean_cpm = fit.profile, cohort.cpm.mean(1, keepdim=True)
    marker_log, anchor_log, anchor_reference = log[markers], log[anchors], fit.reference[anchors]
    n_samples, n_known = len(shares), len(problem.sizes)
    log_shares, trust = shares.log(), min(1, MOST_SAMPLES_TRUSTED / n_samples)

    def misfit(values: Tensor, mixture: Tensor, mean: Tensor) -> Tensor:
        return values - (mixture * (mean / mixture.mean(1, keepdim=True)) + pseudocount).log()

    def terms() -> tuple[Tensor, Tensor, Tensor]:
        current = log_shares.exp()
        level = (anchor_log - (anchor_reference @ current.T).log()) @ weighted[0]
        variation = misfit(marker_log, (marker_profiles * current).sum(2), mean_cpm[markers])
        variation = (variation - variation @ weighted.T @ matrix.T).square() @ weights
        return level, variation, misfit(log, profile @ current.T, mean_cpm) if len(solve) > 1 else log[:0]

    def loss() -> Tensor:
        level, variation, unchanged = terms()
        value = _student(level.square(), level_scale)
        value = value + trust * _VARIATION_WEIGHT * _student(variation, variation_scale, n=n_samples - len(solve))
        value = value + _VARIATION_WEIGHT * _student((unchanged @ solve[1:].T).square(), shift_scale, df=2)
        value = value - 0.5 * log_shares[:, :n_known].log_softmax(1).sum() / n_samples
        if shares.shape[1] > n_known:  # Nothing else tells how much of the unknown there is.
            odds = log_shares[:, -1] - log_shares[:, :-1].logsumexp(1) - start_odds
            value = value + 1e3 * odds.mean().square() + 0.1 * trust * odds.square().sum()
        return (value + trust * _measurement_loss(log_shares.exp(), problem.sizes, problem.measured)) / 10

    start_odds = log_shares[:, -1] - log_shares[:, :-1].logsumexp(1)
    for _ in range(2):
        level, variation, unchanged = terms()
        parts = torch.nn.functional.normalize(anchor_reference * log_shares.exp().mean(0), p=1)
        level_scale = _spread(level).square() + (parts.square() * fit.prior_variance[anchors]).sum(1)
        variation_scale = variation.median() / n_samples + 0.2 * pseudocount / marker_log.mean(1).exp()
        shift_scale = _shift_scale(unchanged, matrix, solve)
        minimise(loss, [log_shares], steps=30)
    return log_shares.exp()


def _spread(values: Tensor) -> Tensor:
    """Return the scale of a Student distribution with the values' median deviation."""
    return 1.3 * (values - values.median()).abs().median() + 0.01


def _shift_scale(residuals: Tensor, matrix: Tensor, solve: Tensor) -> Tensor:
    """Return how far an ordinary gene moves along each column of the design, as a variance."""
    if not len(residuals):
        return torch.ones(0, len(solve) - 1)
    shift = residuals @ solve.T
    scatter = (residuals - shift @ matrix.T).square().mean(1, keepdim=True) + 1e-6
    variance = (scatter + 0.3 * scatter.median()) * solve[1:].square().sum(1)
    return variance * ((shift - shift.median(0).values)[:, 1:].square() / variance).median(0).values.clamp(min=0.05)


def centre_and_weigh(cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each sample so that its median gene fits, and weigh it by the inverse of its noise."""
    matrix, solve = tensor(cohort.design.matrix), noise.coefficients()
    residuals = cohort.log - (fit.expected(shares, cohort.effects) + cohort.pseudocount).log()
    residuals = residuals - residuals @ solve.T @ matrix.T
    centre = residuals.median(0).values
    spare = 1 - (matrix * solve.T).sum(1)
    squares = (residuals - centre).square()
    variance = (squares / (squares.mean(1, keepdim=True) + 1e-8)).mean(0) / spare.clamp(min=0.05)
    # With few spare samples, one that is weighted up fits itself and earns still more weight.
    trust = float(spare.sum() / (spare.sum() + 4))
    weights = (variance / variance.median().clamp(min=1e-8)).clamp(1 / 3, 20) ** -trust
    return shares * centre.exp()[:, None], weights / weights.mean()


class SampleFit(NamedTuple):
    """Shares fitted one sample at a time, with the decoder fixed."""

    shares: Tensor
    """Samples by types; their sum is the sample's scale."""
    covariance: Tensor
    """Of `shares`, for each sample."""
    misfit: Tensor
    """The median absolute log residual of the markers."""


def fit_samples(
    cpm: Tensor, pseudocount: float, profiles: Tensor, variance: Tensor, start: Tensor, sizes: Tensor, measured: Tensor
) -> SampleFit:
    """Fit each sample alone by reweighted Newton steps, so that no sample's result depends on another's.

    `cpm` is samples by markers, `profiles` samples by markers by types, and `variance` each marker's noise.
    """
    log, profiles, variance = (cpm + pseudocount).log().double(), profiles.double(), variance.double()
    start = start.double() + 0.01
    scale = (log - (profiles @ start[..., None])[..., 0].log()).median(1, keepdim=True).values
    log_shares = start.log() + scale
    for _ in range(200):
        parts = profiles * log_shares.exp()[:, None]
        total = parts.sum(2) + pseudocount
        parts, residuals = parts / total[..., None], log - total.log()
        weights = (_TAIL_DF + 1) / (_TAIL_DF * variance + residuals.square())
        weighted = parts * weights[..., None]
        information = weighted.mT @ parts
        pull, stiffness = _measurement_pull(log_shares, sizes.double(), measured.double())
        gradient = (weighted * residuals[..., None]).sum(1) + pull
        gradient = gradient + _KEEP_POSITIVE * (1 - log_shares.shape[1] * log_shares.softmax(1))
        curvature = information + stiffness + torch.diag_embed(gradient.abs() + _KEEP_POSITIVE)
        step = torch.linalg.solve(curvature, gradient)
        log_shares = log_shares + step.clamp(-1, 1)
        if step.abs().max() < 1e-5:
            break
    shares = log_shares.exp()
    inflation = (weights * residuals.square()).mean(1).clamp(min=1)[:, None, None]
    # A weak prior in linear space bounds the error of a type that is almost absent.
    bound = torch.diag_embed(log_shares.softmax(1).square() / 0.2**2)
    covariance = torch.linalg.inv(information / inflation + stiffness + bound) * shares[:, None] * shares[:, :, None]
    return SampleFit(shares.float(), covariance.float(), residuals.abs().median(1).values.float())


def _measurement_pull(log_shares: Tensor, sizes: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Return minus the gradient of `_measurement_loss` in the log shares, and its Gauss-Newton curvature."""
    padding = log_shares.shape[1] - len(sizes)
    truth = torch.nn.functional.pad(measured, (0, padding), value=torch.nan)
    cells = log_shares.exp() / torch.nn.functional.pad(sizes, (0, padding), value=1)
    cells, truth = (torch.nn.functional.normalize(x, p=1) for x in (cells * ~truth.isnan(), truth.nan_to_num()))
    root = (cells + 1e-4).sqrt()
    jacobian = (torch.diag_embed(cells) - cells[:, :, None] * cells[:, None]) / (2 * _MEASUREMENT_SD * root[..., None])
    residuals = ((truth + 1e-4).sqrt() - root) / _MEASUREMENT_SD
    return (jacobian * residuals[..., None]).sum(1), jacobian.mT @ jacobian


def level_covariance(problem: ShareProblem, fit: GeneFit, shares: Tensor) -> Tensor:
    """Return the covariance of the error in log shares that all samples have in common."""
    n_known, anchors = len(problem.sizes), fit.genes(problem.anchors)
    parts = torch.nn.functional.normalize(anchors.reference * shares.mean(0), p=1)
    scale = _spread(anchors.platform).square() + (parts.square() * anchors.prior_variance).sum(1)
    information = (parts / scale[:, None]).T @ parts * (_TAIL_DF + 1) / (_TAIL_DF + 3)
    information[:n_known, :n_known] += _measurement_pull(shares.log(), problem.sizes, problem.measured)[1].sum(0)[
        :n_known, :n_known
    ]
    return torch.linalg.inv(information + torch.eye(len(information)) / 0.7**2)
