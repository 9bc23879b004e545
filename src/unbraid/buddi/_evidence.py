"""The likelihood of each gene's data under each component of the response prior, for one effect."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from unbraid.buddi._cohort import MOST_SAMPLES_TRUSTED, Cohort, Noise, tensor
from unbraid.buddi._gene_fit import FLAT_VARIANCE, SHARED_VARIANCE, GeneFit, linearise

SCALES = torch.tensor([0.06, 0.12, 0.25, 0.5, 1.0, 2.0])
"""Standard deviations of the shared components, in natural-log units."""
_SLACK_SD = 0.02
_SPREAD_IN_PATTERN = 0.25
_CACHE_ELEMENTS = 200_000


class Scores(NamedTuple):
    """Genes by components; the posterior moments have types as a last axis."""

    distance: Tensor
    log_determinant: Tensor
    mean: Tensor
    variance: Tensor


@dataclass(frozen=True)
class Patterns:
    """Components in which some types change by about one amount, and the others not at all."""

    types: Tensor
    """Components by types, 0 or 1."""
    effect: Tensor
    spread: Tensor

    def __getitem__(self, which: Tensor) -> "Patterns":
        return Patterns(self.types[which], self.effect[which], self.spread[which])


class Evidence:
    """What a cohort says about one effect, with all else that is uncertain integrated out.

    That is: the profiles, the platform term, covariates, the other effects, and errors in how each type's
    share (`shift_sd`) and the median gene move with this effect.
    """

    def __init__(
        self, cohort: Cohort, noise: Noise, fit: GeneFit, shares: Tensor, effect: int, shift_sd: Tensor
    ) -> None:
        self.cohort, self.noise, self.fit, self.shares, self.effect = cohort, noise, fit, shares, effect
        self.column = cohort.effects[:, effect]
        # What the samples tell of this effect, as the size of a study with two equal groups.
        size = 4 * float(self.column.var(correction=0)) * len(noise.matrix)
        self.weight = (fit.noise * max(1, size / MOST_SAMPLES_TRUSTED)).rsqrt()
        residuals, parts = linearise(cohort, fit, shares)
        n_genes, n_types = fit.reference.shape
        slopes = parts * self.column[:, None]
        fixed = torch.cat([torch.ones(len(shares), 1), tensor(cohort.design.covariates)], 1) * FLAT_VARIANCE**0.5
        fixed = torch.cat([fixed, _SLACK_SD * self.column[:, None]], 1)
        nuisance = [parts * fit.prior_variance.sqrt()[:, None], slopes * shift_sd, fixed.expand(n_genes, -1, -1)]
        # The nuisance terms were fitted; their priors are centred elsewhere.
        self.recentring = (parts * fit.correction[:, None]).sum(2)
        for other, column in enumerate(cohort.effects.T):
            if other != effect:
                moved = parts * column[:, None]
                nuisance += [moved * fit.response_variance[:, None, other].sqrt()]
                nuisance += [moved.sum(2, keepdim=True) * SHARED_VARIANCE**0.5]
                self.recentring += (moved * (fit.response - fit.response_mean)[:, None, other]).sum(2)
        basis = self._whiten(torch.cat(nuisance, 2))
        root = torch.linalg.cholesky(basis.mT @ basis + torch.eye(basis.shape[2]))
        explained = torch.linalg.solve_triangular(root, basis.mT, upper=False)
        self.explained = explained.float()

        target = residuals + self.recentring + (slopes * fit.response[:, None, effect]).sum(2)
        stacked = self._whiten(torch.cat([slopes, target[..., None]], 2))
        taken = explained @ stacked
        moments = (stacked.mT @ stacked - taken.mT @ taken).float()
        self.quadratic = Quadratic(moments[:, :n_types, :n_types], moments[:, :n_types, -1], moments[:, -1, -1])

    def _whiten(self, columns: Tensor) -> Tensor:
        return (self.noise.rotate(columns, 1) * self.weight[..., None]).double().contiguous()

    def score(self, patterns: Patterns, *, moments: bool = False) -> Scores:
        """Score patterns with the sum over types kept exact; only the spread about each is linearised."""
        fit, pseudocount = self.fit, self.cohort.pseudocount
        centre = patterns.types * patterns.effect[:, None]
        others = self.cohort.effects.clone()
        others[:, self.effect] = 0
        before = fit.parts(self.shares, others)
        distance, score, information = self._distances(before, centre)

        # The spread, and doubt about which type a gene's reads come from, both move the bulk along the column.
        usual = self.column.abs() @ before / self.column.abs().sum()
        fold = centre.exp()
        after = usual @ fold.T
        reach = usual @ (fold * patterns.types).T / (after + pseudocount)
        own = (_SPREAD_IN_PATTERN * centre).square() * (patterns.types.sum(1, keepdim=True) > 1)
        freedom = (reach * patterns.spread).square() + usual.square() @ (own * fold**2).T / (after + pseudocount) ** 2
        doubt, total = usual.square() * fit.correction_variance, usual.sum(1, keepdim=True)
        freedom += (
            doubt @ fold.square().T / after**2
            - 2 * doubt @ fold.T / (after * total)
            + doubt.sum(1, keepdim=True) / total**2
        ).clamp(min=0)
        gain = 1 / (1 + freedom * information)
        mean = variance = torch.empty(*gain.shape, 0)
        if moments:
            parts = usual[:, None] * fold / (after + pseudocount)[..., None]
            covariance = (reach * patterns.spread**2)[..., None] * patterns.types + parts * own
            mean = centre + covariance * (score * gain)[..., None]
            variance = patterns.spread[:, None] ** 2 * patterns.types + own
            variance = variance - covariance.square() * (information * gain)[..., None]
        return Scores(distance - score.square() * freedom * gain, -gain.log(), mean, variance)

    def _distances(self, before: Tensor, centre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each pattern's squared distance from the data, and the score and information of a further shift."""
        n_genes, n_samples, _ = before.shape
        folds = (self.column[:, None, None] * centre.T).exp()
        target, before = (self.cohort.log + self.recentring).T, before.transpose(0, 1)
        column = (self.noise.rotate(self.column, 0) * self.weight)[:, None]
        free_column = column - (column @ self.explained.mT) @ self.explained
        projections = torch.cat([free_column, self.explained], 1)
        distance, score = torch.empty(2, n_genes, len(centre))
        size = max(4, _CACHE_ELEMENTS // (n_samples * len(centre)))
        for start in range(0, n_genes, size):
            rows = slice(start, start + size)
            residuals = target[:, rows, None] - (before[:, rows] @ folds).add_(self.cohort.pseudocount).log_()
            residuals = self.noise.rotate(residuals, 0).transpose(0, 1).mul_(self.weight[rows, :, None])
            projected = projections[rows] @ residuals
            score[rows] = projected[:, 0]
            distance[rows] = residuals.square_().sum(1) - projected[:, 1:].square().sum(1)
        return distance, score, (free_column * column).sum(2)


class Quadratic(NamedTuple):
    """The squared distance of a response `b` from a gene's data, near the fit: `null - 2 b·score + b·information·b`."""

    information: Tensor
    score: Tensor
    null: Tensor

    def shared(self, root: Tensor, *, moments: bool = False) -> Scores:
        """Score the components `N(0, scale² root rootᵀ)`."""
        values, vectors = torch.linalg.eigh(root.T @ self.information @ root)
        values, variances = values.clamp(min=0)[:, None], SCALES[:, None].square()
        score = (self.score @ root)[:, None] @ vectors
        shrunk = variances / (1 + variances * values)
        mean = variance = torch.empty(len(values), len(SCALES), 0)
        if moments:
            back = (root @ vectors).mT
            mean, variance = (score * shrunk) @ back, shrunk @ back.square()
        distance = self.null[:, None] - (score.square() * shrunk).sum(2)
        return Scores(distance, torch.log1p(variances * values).sum(2), mean, variance)


def join(*scores: Scores) -> Scores:
    """Put components side by side."""
    return Scores(*(torch.cat(parts, 1) for parts in zip(*scores, strict=True)))


def log_likelihood(scores: Scores, best: Tensor, df: float) -> Tensor:
    """Turn distances beyond each gene's `best` into log likelihoods, with the tails that an estimated noise has."""
    return -scores.log_determinant / 2 - (df + 3) / 2 * torch.log1p((scores.distance - best).clamp(min=0) / df)
