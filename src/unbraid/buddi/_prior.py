"""Learn, across genes, what responses look like in this study (empirical Bayes)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from unbraid.buddi._evidence import SCALES, Patterns, Quadratic, Scores, log_likelihood
from unbraid.buddi._optimise import minimise

# Natural-log effects, with widths that make neighbours overlap. Induction reaches further than repression.
_EFFECTS = torch.tensor([-3, -2, -1.4, -0.9, -0.55, -0.25, 0.25, 0.55, 0.9, 1.4, 2, 2.8, 3.8, 5])
_SPREADS = torch.tensor([0.55, 0.4, 0.3, 0.22, 0.17, 0.12, 0.12, 0.17, 0.22, 0.3, 0.38, 0.48, 0.6, 0.8])
_MAX_PAIRS = 28
_OWN_TO_SHARED = 0.55
_SHAPE_SD = 0.1
_MAX_LOG_RATIO = 0.4


def candidate_patterns(profiles: Tensor) -> Patterns:
    """Return no change, then each effect in each type alone, and in pairs (the most alike first)."""
    n_types = profiles.shape[1]
    alone = torch.eye(n_types)
    first, second = torch.triu_indices(n_types, n_types, 1)
    logs = profiles.log().T
    pairs = torch.cdist(logs, logs)[first, second].argsort(stable=True)[:_MAX_PAIRS]
    types = torch.cat([alone, alone[first[pairs]] + alone[second[pairs]]])
    return Patterns(
        torch.cat([torch.zeros(1, n_types), types.repeat_interleave(len(_EFFECTS), 0)]),
        torch.cat([torch.zeros(1), _EFFECTS.repeat(len(types))]),
        torch.cat([torch.zeros(1), _SPREADS.repeat(len(types))]),
    )


def fit_weights(likelihood: Tensor, start: Tensor, floor: tuple[Tensor, float] | None = None) -> tuple[Tensor, Tensor]:
    """Fit mixture weights by EM, for several hypotheses at once. Returns them and the log likelihoods.

    `likelihood` is genes by components, and `start` components by hypotheses, zero where a component is barred.
    `floor` flags components, in that shape, that must together keep at least the given weight.
    """
    # With hypotheses as rows, the matrix products run about three times as fast.
    weights, allowed = (start / start.sum(0)).T.contiguous(), start.T > 0
    for _ in range(80):
        # A power above one over-relaxes the step, which about halves the iterations.
        weights = weights * ((weights @ likelihood.T).reciprocal() @ likelihood / len(likelihood)) ** 1.8
        weights = normalize(weights.clamp(min=1e-12) * allowed, p=1).contiguous()
        if floor is not None:
            held = (weights * floor[0].T).sum(1, keepdim=True)
            wanted = held.clamp(min=floor[1])
            weights *= torch.where(floor[0].T, wanted / held, (1 - wanted) / (1 - held).clamp(min=1e-9))
    return weights.T, (weights @ likelihood.T).log().double().sum(1)


class Tilt:
    """Shifts a gene's weights among the shared components, by its traits: level, noise and specificity.

    Genes that vary more between people also respond more. Patterns are left alone.
    """

    def __init__(self, traits: Tensor) -> None:
        self.centre, self.spread = traits.mean(0), traits.std(0).nan_to_num() + 0.05
        self.slopes = torch.zeros(traits.shape[1], 2)

    def __call__(self, log_weights: Tensor, traits: Tensor) -> Tensor:
        """Turn the study's log weights, with the shared components last, into each gene's."""
        features = torch.stack([torch.ones_like(SCALES), SCALES.log()]) / 10
        shift = ((traits - self.centre) / self.spread).clamp(-4, 4) @ self.slopes @ features
        return (log_weights + torch.nn.functional.pad(shift, (len(log_weights) - len(SCALES), 0))).log_softmax(1)

    def penalty(self) -> Tensor:
        """Return minus the log prior of the slopes."""
        return self.slopes.square().sum() / 100


def fit_tilt(log_likelihoods: Tensor, weights: Tensor, traits: Tensor) -> tuple[Tensor, Tilt]:
    """Fit a tilt, and refit the log weights under it."""
    tilt, change = Tilt(traits), torch.zeros_like(weights)
    start, step = weights.log(), (weights * len(traits) + 1).rsqrt()

    def loss() -> Tensor:
        fitness = (log_likelihoods + tilt(start + step * change, traits)).logsumexp(1).sum()
        return tilt.penalty() + (step * change).square().sum() / 20 - fitness

    minimise(loss, [tilt.slopes, change], steps=30)
    return start + step * change, tilt


def fit_shape(quadratic: Quadratic, traits: Tensor, df: float) -> Tensor:
    """Learn how strongly each type takes part in a shared response, and how much it adds of its own.

    Returns a root of the covariance `loading loadingᵀ + diag(own²)`. Bulk tells these only weakly,
    so they are held near a shape in which all types are alike and correlate at about 0.75. Left free, the shape
    would mimic a response of one type, which the patterns describe better.
    """
    n_types = quadratic.score.shape[1]
    shape, log_weights = torch.zeros(2, n_types), torch.zeros(len(SCALES) + 1)
    tilt = Tilt(traits)
    null, variances = quadratic.null[:, None], SCALES[:, None].square()

    def root() -> Tensor:
        logs = _SHAPE_SD * (shape - shape.mean(1, keepdim=True))
        loading, ratio = (_MAX_LOG_RATIO * (logs / _MAX_LOG_RATIO).tanh()).exp()
        return torch.linalg.cholesky(torch.outer(loading, loading) + (loading * ratio * _OWN_TO_SHARED).square().diag())

    best = quadratic.shared(root()).distance[:, -1:] - 1

    def loss() -> Tensor:
        current = root()
        information, score = current.T @ quadratic.information @ current, (quadratic.score @ current)[:, None]
        # At the posterior mode the gradient needs no derivative of the eigenvectors, which is unstable.
        values, vectors = torch.linalg.eigh(information.detach())
        values = values.clamp(min=0)[:, None]
        shrunk = variances / (1 + variances * values)
        mode = ((score.detach() @ vectors) * shrunk) @ vectors.mT
        distance = null + (mode * (mode @ information - 2 * score + mode / variances)).sum(2)
        moved = (((information - information.detach()) @ vectors) * vectors).sum(1)[:, None]
        determinant = (torch.log1p(variances * values) + shrunk * moved).sum(2)
        scores = Scores(torch.cat([null, distance], 1), torch.cat([0 * null, determinant], 1), null, null)
        prior = tilt(log_weights / 10, traits)
        return (
            -(log_likelihood(scores, best, df) + prior).logsumexp(1).sum() + shape.square().sum() / 2 + tilt.penalty()
        )

    minimise(loss, [shape, log_weights, tilt.slopes], steps=25)
    return root() / root().square().sum(1).mean().sqrt()
