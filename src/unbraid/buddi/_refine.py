"""The last stage of training: fit the mixture decoder to the bulk exactly, from where the networks left it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unbraid.buddi._cohort import Cohort, Noise, strongest
from unbraid.buddi._design import Design
from unbraid.buddi._gene_fit import GeneFit, fit_genes, profile_mismatch
from unbraid.buddi._responses import Posterior, Response
from unbraid.buddi._shares import ShareProblem, centre_and_weigh, fit_shares, level_covariance
from unbraid.buddi._unknown import PROFILE_VARIANCE, find_unknown
from unbraid.buddi._verdicts import Verdicts, find_twins

Tick = Callable[[], object]
"""Called after each step, to show progress."""
TURNS = 5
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
    twins: Tensor
    unknown_moves: bool

    def design(self, given: Design) -> Design:
        """Add the share of a moving unknown type as a covariate: what its rough profile misses is no response."""
        share = torch.nn.functional.normalize(self.shares, p=1)[:, -1:].sqrt()
        return given.adjusted_if_possible((share / share.std()).numpy()) if self.unknown_moves else given


def solve_shares(cohort: Cohort, reference: Reference, shares: Tensor, measured: Tensor, tick: Tick) -> Solution:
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
    twins, moves = find_twins(cpm, sampling), unknown is not None and unknown.moves

    for turn in range(TURNS):
        shares = fit_shares(problem, part, noise, fit, shares, weights)
        fit, _ = fit_genes(part, noise, fit, shares, steps=1)
        shares, weights = centre_and_weigh(part, noise, fit, shares)
        noise = Noise(cohort.design, weights)
        fit, df = fit_genes(part, noise, fit, shares, steps=2)
        mismatch = profile_mismatch(fit, mismatch)
        fit = replace(fit, prior_variance=sampling[core] + mismatch)
        if turn == 2 and cohort.effects.shape[1]:
            fit, df = _move_to_posterior(part, noise, fit, shares, df, twins, moves)
        tick()
    covariance = level_covariance(problem, fit, shares)
    return Solution(shares, weights, covariance, cpm, sampling + mismatch, markers, twins, moves)


def solve_genes(
    cohort: Cohort, solution: Solution, effects: Sequence[int], tick: Tick = lambda: None
) -> tuple[GeneFit, list[Answer]]:
    """Fit every gene with the shares fixed, and answer for the given effects."""
    cohort, shares = replace(cohort, design=solution.design(cohort.design)), solution.shares
    noise = Noise(cohort.design, solution.weights)
    fit = GeneFit.start(cohort, noise, shares, solution.cpm, solution.prior_variance)
    fit, df = fit_genes(cohort, noise, fit, shares, steps=3)
    if effects:
        fit, df = _move_to_posterior(cohort, noise, fit, shares, df, solution.twins, solution.unknown_moves)
    tick()
    answers = []
    for effect in effects:
        response = Response(cohort, noise, fit, shares, df, effect, solution.unknown_moves)
        prior, verdicts = response.learn(_best_expressed(cohort, _INFORMATIVE_GENES), solution.twins, final=True)
        answers.append(Answer(response.posterior(prior, verdicts.chance), verdicts))
        tick()
    return fit, answers


def _best_expressed(cohort: Cohort, limit: int) -> Tensor:
    return strongest(cohort.log.mean(1).exp(), limit)


def _move_to_posterior(
    cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor, df: Tensor, twins: Tensor, unknown_moves: bool
) -> tuple[GeneFit, Tensor]:
    """Centre the working prior on a first posterior, so that the mixture is linearised where it matters."""
    posteriors = []
    for effect in range(cohort.effects.shape[1]):
        response = Response(cohort, noise, fit, shares, df, effect, unknown_moves)
        prior, _ = response.learn(_best_expressed(cohort, _CORE_GENES), twins, final=False)
        posteriors.append(response.posterior(prior))
    mean = torch.stack([posterior.mean for posterior in posteriors], 1)
    variance = torch.stack([posterior.variance for posterior in posteriors], 1)
    fit = replace(fit, response=mean, response_mean=mean, response_variance=variance + 0.01)
    return fit_genes(cohort, noise, fit, shares, steps=2)
