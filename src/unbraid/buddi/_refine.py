"""The last stage of training: fit the mixture decoder to the bulk exactly, from where the networks left it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unbraid.buddi._cohort import Cohort, Noise, strongest
from unbraid.buddi._gene_fit import GeneFit, fit_genes, profile_mismatch
from unbraid.buddi._responses import Posterior, Response
from unbraid.buddi._shares import ShareProblem, centre_and_weigh, fit_shares, level_covariance
from unbraid.buddi._unknown import PROFILE_VARIANCE, find_unknown
from unbraid.buddi._verdicts import Verdicts

_CORE_GENES = 3000
_INFORMATIVE_GENES = 6000
_START_MISMATCH = 0.3**2


@dataclass(frozen=True)
class Reference:
    """What the reference says of the genes that it measured, and the bulk has reads for."""

    cpm: Tensor
    variance: Tensor
    """Of the log CPM."""
    sizes: Tensor
    markers: Tensor
    usable: Tensor
    """Flags the genes that are measured well enough to tell shares."""
    technical: Tensor


@dataclass(frozen=True)
class Answer:
    """One contrast."""

    posterior: Posterior
    verdicts: Verdicts


@dataclass(frozen=True)
class Solution:
    """A cohort's shares, and what else all genes have in common."""

    shares: Tensor
    """Samples by types, with the unknown last if there is one."""
    weights: Tensor
    """Of the samples."""
    level_covariance: Tensor
    cpm: Tensor
    """Genes by types."""
    prior_variance: Tensor
    markers: Tensor


def solve_shares(cohort: Cohort, reference: Reference, shares: Tensor, measured: Tensor) -> Solution:
    """Alternate between the shares, starting at `shares`, and the profiles, noise and responses of a core of genes."""
    cpm, sampling, markers = reference.cpm, reference.variance.clamp(max=2), reference.markers
    weights, mismatch = torch.ones(len(shares)), _START_MISMATCH
    noise = Noise(cohort.design, weights)
    well_measured = strongest(torch.minimum(cohort.cpm.mean(1), cpm.mean(1)) * reference.usable, _CORE_GENES)

    def start() -> tuple[Tensor, Cohort, ShareProblem, GeneFit]:
        core = markers | well_measured
        problem = ShareProblem(markers[core], reference.markers[core], reference.sizes, measured)
        part = cohort.genes(core)
        return core, part, problem, GeneFit.start(part, noise, shares, cpm[core], sampling[core] + mismatch)

    core, part, problem, fit = start()
    shares = fit_shares(problem, part, noise, fit, shares, weights)
    if unknown := find_unknown(cohort, noise, cpm, sampling, shares, ~reference.technical):
        cpm = torch.column_stack([cpm, unknown.cpm])
        sampling = torch.column_stack([sampling, torch.full_like(unknown.cpm, PROFILE_VARIANCE)])
        shares, markers = torch.column_stack([shares, unknown.shares]), markers | unknown.markers
    core, part, problem, fit = start()

    for turn in range(5 if cohort.effects.shape[1] else 3):
        shares = fit_shares(problem, part, noise, fit, shares, weights)
        fit, _ = fit_genes(part, noise, fit, shares, steps=1)
        shares, weights = centre_and_weigh(part, noise, fit, shares)
        noise = Noise(cohort.design, weights)
        fit, df = fit_genes(part, noise, fit, shares, steps=2)
        mismatch = profile_mismatch(fit, mismatch)
        fit = replace(fit, prior_variance=sampling[core] + mismatch)
        if turn == 2 and cohort.effects.shape[1]:
            fit, df = _move_to_posterior(part, noise, fit, shares, df)
    return Solution(shares, weights, level_covariance(problem, fit, shares), cpm, sampling + mismatch, markers)


def solve_genes(
    cohort: Cohort, weights: Tensor, shares: Tensor, cpm: Tensor, prior_variance: Tensor, effects: Sequence[int]
) -> tuple[GeneFit, list[Answer]]:
    """Fit every gene with the shares fixed, and answer for the given effects."""
    noise = Noise(cohort.design, weights)
    fit, df = fit_genes(cohort, noise, GeneFit.start(cohort, noise, shares, cpm, prior_variance), shares, steps=3)
    if effects:
        fit, df = _move_to_posterior(cohort, noise, fit, shares, df)
    answers = []
    for effect in effects:
        response = Response(cohort, noise, fit, shares, df, effect)
        prior, verdicts = response.learn(_best_expressed(cohort, _INFORMATIVE_GENES))
        answers.append(Answer(response.posterior(prior, verdicts.chance), verdicts))
    return fit, answers


def _best_expressed(cohort: Cohort, limit: int) -> Tensor:
    return strongest(cohort.log.mean(1).exp(), limit)


def _move_to_posterior(
    cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor, df: Tensor
) -> tuple[GeneFit, Tensor]:
    """Centre the working prior on a first posterior, so that the mixture is linearised where it matters."""
    posteriors = []
    for effect in range(cohort.effects.shape[1]):
        response = Response(cohort, noise, fit, shares, df, effect)
        posteriors.append(response.posterior(response.learn(_best_expressed(cohort, _CORE_GENES))[0]))
    mean = torch.stack([posterior.mean for posterior in posteriors], 1)
    variance = torch.stack([posterior.variance for posterior in posteriors], 1)
    fit = replace(fit, response=mean, response_mean=mean, response_variance=variance + 0.01)
    return fit_genes(cohort, noise, fit, shares, steps=2)
