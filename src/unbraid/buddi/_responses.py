"""Each gene's posterior response in each cell type, for one effect."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from unbraid.buddi._cohort import PSEUDOCOUNT_READS, Cohort, Noise, strongest
from unbraid.buddi._evidence import SCALES, Evidence, Patterns, Quadratic, Scores, join, log_likelihood
from unbraid.buddi._gene_fit import GeneFit
from unbraid.buddi._prior import Tilt, candidate_patterns, fit_shape, fit_tilt, fit_weights
from unbraid.buddi._verdicts import Components, Verdicts, decide, rotation_test

_MAX_DF = 60.0
_SITS_OUT = 0.45
"""The prior chance that a type takes no part in a gene's shared response. It weighs on q and the intervals."""
_COST_PER_TYPE = 0.1
"""Log likelihood per gene that a pattern pays for each type in it, so that ties go to the simpler one."""
_COST_OF_OPEN_TYPE, _COST_OF_SILENT_TYPE = 0.2, 1.0
_LEAST_PART_OF_PATTERNS = 0.15
_SHIFT_SD_BESIDE_UNKNOWN = 0.25
"""The known types take up part of a missing type, and so part of its change in numbers."""
_ERRATIC_SD = 0.28
_OWNER_SHARE = 0.7
_MAX_KEPT = 100
_PER_GENE = 24


class Posterior(NamedTuple):
    """Genes by types, in natural-log units."""

    mean: Tensor
    variance: Tensor
    false_sign: Tensor
    """The chance that the effect is zero, or opposite in sign to the mean."""
    lower: Tensor
    upper: Tensor


class View(NamedTuple):
    """One weighting of the prior's components, and its part in the average of posteriors."""

    part: float
    log_weights: Tensor
    tilt: Tilt


@dataclass(frozen=True)
class Prior:
    """A mixture of patterns and then shared components."""

    patterns: Patterns
    root: Tensor
    views: list[View]


class Response:
    """Learns the prior on some genes, then applies it to all."""

    def __init__(
        self, cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor, df: Tensor, effect: int, unknown_moves: bool
    ) -> None:
        self.cohort, self.noise, self.fit, self.shares, self.effect = cohort, noise, fit, shares, effect
        self.row_variance = fit.noise.median(0).values
        # Each row counts by what it tells of this effect.
        told = torch.linalg.pinv(noise.matrix * self.row_variance.rsqrt()[:, None])[1 + effect].square()
        self.df = min(float(told @ df / told.sum()), _MAX_DF)
        self.parts = torch.nn.functional.normalize(fit.profile * shares.mean(0), p=1)
        usual = torch.nn.functional.normalize(shares.mean(0), p=1, dim=0)
        specificity = torch.xlogy(self.parts, self.parts / usual).sum(1)
        self.traits = torch.stack([cohort.log.mean(1), (fit.noise @ told).log(), (specificity + 0.05).log()], 1)
        well_read = cohort.cpm.mean(1) > 10 * cohort.pseudocount
        counting = (
            (cohort.cpm / (cohort.cpm + cohort.pseudocount) ** 2).mean(1) * cohort.pseudocount / PSEUDOCOUNT_READS
        )
        self.erratic = fit.noise @ told / told.sum() > (3 * counting).clamp(min=_ERRATIC_SD**2)
        # The more of a type's own genes respond, the less they tell how its share moved.
        own = self.parts.square() * well_read[:, None]
        self.shift_sd = 0.015 + 0.12 * (own * fit.response_mean[:, effect].abs()).sum(0) / (own.sum(0) + 1)
        self.shift_sd += _SHIFT_SD_BESIDE_UNKNOWN * unknown_moves

    def _chunks(self, genes: Tensor) -> Iterator[tuple[Tensor, Evidence]]:
        n_samples, n_types = self.shares.shape
        fit = self.fit.genes(genes)
        for rows in fit.chunks(n_types * max(_MAX_KEPT, 4 * n_samples * self.cohort.effects.shape[1])):
            yield (
                genes[rows],
                Evidence(
                    self.cohort.genes(genes[rows]), self.noise, fit.genes(rows), self.shares, self.effect, self.shift_sd
                ),
            )

    def learn(self, informative: Tensor, twins: Tensor, *, final: bool) -> tuple[Prior, Verdicts]:
        """Decide who responded, and fit the prior, on the flagged genes.

        Until the `final` pass, patterns count only if a type is silent: their errors would feed on themselves.
        """
        genes = informative.nonzero()[:, 0]
        patterns, traits = candidate_patterns(self.fit.profile[genes]), self.traits[genes]
        n_patterns, n_types = patterns.types.shape
        scored, quadratics = zip(*((e.score(patterns), e.quadratic) for _, e in self._chunks(genes)), strict=True)
        quadratic = Quadratic(*_stack(quadratics))
        root = fit_shape(quadratic, traits, self.df)

        scores = join(Scores(*_stack(scored)), quadratic.shared(root))
        best = scores.distance.amin(1, keepdim=True)
        logs = log_likelihood(scores, best, self.df)
        top = logs.amax(1, keepdim=True)

        def relative(log_likelihoods: Tensor) -> Tensor:
            return (log_likelihoods - top).clamp(-40, 40).exp()

        def components(log_likelihoods: Tensor, moves: Tensor, size: Tensor) -> Components:
            return Components(relative(log_likelihoods), moves, moves & (size > math.log(2)))

        def shared_without(silent: Tensor) -> Components:
            held = log_likelihood(quadratic.shared(root * ~silent[:, None]), best, self.df)
            return components(held, ~silent.expand(len(SCALES), -1), SCALES[:, None] * root.norm(dim=1))

        nobody = torch.zeros(n_types, dtype=torch.bool)
        offered = components(
            logs[:, :n_patterns] - _COST_PER_TYPE * patterns.types.sum(1),
            patterns.types > 0,
            patterns.effect.abs()[:, None],
        )
        offered += shared_without(nobody)
        verdicts = decide(offered, shared_without, *self._rotation_test(genes), twins)

        named = verdicts.yes | _flags([k for group in verdicts.groups for k in group], n_types)
        # If no type is named, none is held still: the few genes that change all the same, as Y genes do with sex,
        # would otherwise be pinned on one type.
        still = verdicts.no & (named.any() or not final)
        if still.any():
            root = root * ~still[:, None]
            logs[:, n_patterns:] = log_likelihood(quadratic.shared(root), best, self.df)
            cost = torch.where(still, _COST_OF_SILENT_TYPE, _COST_OF_OPEN_TYPE * ~named)
            logs[:, :n_patterns] -= patterns.types @ cost
        # Where few types respond, the shared components, being linearised, only blur the patterns.
        allowed = torch.ones(len(offered.moves), dtype=torch.bool)
        allowed[n_patterns:] = verdicts.yes.sum() > 2 or not still.any()
        # Each member of a group gets its turn at explaining the response, which widens all their intervals.
        silent = [nobody] + [_flags(group, n_types) & ~_flags([k], n_types) for group in verdicts.groups for k in group]
        start = offered.start(torch.stack(silent)) * allowed[:, None]
        weights = fit_weights(relative(logs), start[:, (start > 0).sum(0) > 1])[0].mean(1)
        kept = strongest(weights * (weights > 2e-5), _MAX_KEPT)
        kept[0] = kept[n_patterns:] = True

        # Real responses are mostly shared, and patterns overfit them, so the likelihood cannot choose between the
        # two. Their posteriors are averaged instead: the more types are shown to be silent, the more patterns count.
        n_no, n_yes = int(still.sum()), int(verdicts.yes.sum())
        part = min(1, max(final * _LEAST_PART_OF_PATTERNS, 2 * n_no / max(n_no + n_yes, 1)))
        views = [View(part, *fit_tilt(logs[:, kept], weights[kept] + 1e-20, traits))] if part else []
        if part < 1:
            few = _flags([0, *range(n_patterns, len(kept))], len(kept))
            weights = fit_weights(relative(logs[:, few]), few[few, None].float())[0][:, 0]
            log_weights = torch.full((int(kept.sum()),), -torch.inf)
            log_weights[few[kept]], tilt = fit_tilt(logs[:, few], weights + 1e-20, traits)
            views.append(View(1 - part, log_weights, tilt))
        return Prior(patterns[kept[:n_patterns]], root, views), verdicts

    def _rotation_test(self, genes: Tensor) -> tuple[Tensor, int]:
        """Test each type on the genes whose reads are mostly its own. Returns p-values and degrees of freedom.

        Whatever was fitted with the design in view would make its direction stand out among the random ones. So the
        profiles are the reference's, samples weigh alike, and each sample's shares are corrected on its own.
        """
        cohort, fit = self.cohort.genes(genes), self.fit.genes(genes)
        profile = fit.reference * fit.platform.exp()[:, None]
        residuals = cohort.log - (profile @ self.shares.T + cohort.pseudocount).log()
        residuals = residuals - residuals.mean(1, keepdim=True)
        parts = torch.nn.functional.normalize(fit.reference * self.shares.mean(0), p=1)
        weight = (residuals.var(1, keepdim=True) + 0.01).rsqrt()
        residuals = residuals - parts @ (torch.linalg.pinv(parts * weight) @ (residuals * weight))
        free, column = Noise(cohort.design, torch.ones(len(self.shares))).contrast(self.effect, self.row_variance)
        return rotation_test(residuals @ free.T, column, cohort.log.mean(1), parts**2), len(column) - 1

    def posterior(self, prior: Prior, responds: Tensor | None = None) -> Posterior:
        """Apply the prior to every gene.

        `responds` holds the chance that each type responds at all; without it, only the moments are computed.
        """
        pieces = [self._posterior(prior, responds, *chunk) for chunk in self._chunks(torch.arange(len(self.parts)))]
        return Posterior(*_stack(pieces))

    def _posterior(self, prior: Prior, responds: Tensor | None, genes: Tensor, evidence: Evidence) -> Posterior:
        scores = join(evidence.score(prior.patterns, moments=True), evidence.quadratic.shared(prior.root, moments=True))
        best = scores.distance.amin(1, keepdim=True)
        logs = log_likelihood(scores, best, self.df)
        weights = torch.zeros_like(logs)
        for part, log_weights, tilt in prior.views:
            weights += part * (logs + tilt(log_weights, self.traits[genes])).softmax(1)
        variances = scores.variance.clamp(min=0) * (self.df + 2) / self.df
        mean = (weights[..., None] * scores.mean).sum(1)
        variance = (weights[..., None] * (variances + (scores.mean - mean[:, None]).square())).sum(1)
        if responds is None:
            return Posterior(mean, variance, *torch.empty(3, len(mean), 0))

        # What is not on a moving component is a point mass at zero.
        moving = weights[..., None] * (variances > 0) * responds.minimum(self._traceable(genes, mean))[:, None]
        shared = slice(-len(SCALES), None)
        for k, silent in enumerate(torch.eye(len(responds))):
            without = log_likelihood(evidence.quadratic.shared(prior.root * (1 - silent)[:, None]), best, self.df)
            moving[:, shared, k] *= (logs[:, shared] - without - torch.logit(torch.tensor(_SITS_OUT))).sigmoid()
        moving, top = moving.topk(min(_PER_GENE, moving.shape[1]), dim=1)
        centres, spreads = scores.mean.gather(1, top), variances.gather(1, top).sqrt().clamp(min=1e-6)
        right_sign = (moving * torch.special.ndtr(mean.sign()[:, None] * centres / spreads)).sum(1)
        lower, upper = -_quantile(moving, -centres, spreads), _quantile(moving, centres, spreads)
        return Posterior(mean, variance, (1 - right_sign).clamp(0, 1), lower.minimum(mean) + 0.0, upper.maximum(mean))

    def _traceable(self, genes: Tensor, mean: Tensor) -> Tensor:
        """Cap the chance of a response at a half in genes whose rise may come from cells that the reference lacks.

        Such a gene rises in amounts that differ between samples for reasons that no type's share explains.
        A type that already holds most of the gene's reads keeps its claim.
        """
        parts = self.parts[genes]
        erratic = self.erratic[genes] & ((parts * mean.exp()).sum(1) > 2)
        return torch.where(erratic[:, None] & (parts < _OWNER_SHARE), 0.5, 1)


def _stack(chunks: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*chunks, strict=True)]


def _flags(types: list[int], n_types: int) -> Tensor:
    return torch.isin(torch.arange(n_types), torch.tensor(types))


def _quantile(weights: Tensor, centres: Tensor, spreads: Tensor, tail: float = 0.05) -> Tensor:
    """Return the upper quantile of Gaussian mixtures (along axis 1) whose missing weight sits at zero."""
    at_zero = 1 - weights.sum(1)

    def above(point: Tensor) -> Tensor:
        return (weights * torch.special.ndtr((centres - point[:, None]) / spreads)).sum(1) + at_zero * (point < 0)

    point, step = torch.zeros_like(at_zero), 8.0
    positive = above(point)
    for _ in range(14):
        point += torch.where(above(point) > tail, step, -step)
        step /= 2
    return torch.where((positive <= tail) & (positive + at_zero > tail), 0, point)
