"""Maximum-likelihood weights of a mixture."""

import torch
from torch import Tensor

from unbraid.buddi.mixture._constants import RULED_OUT

_ITERATIONS = 100


@torch.no_grad()
def fit_weights(likelihood: Tensor, required: Tensor | None = None) -> Tensor:
    """Fit the weights by EM, from half of the weight on the first component.

    `likelihood` is observations by components. One pseudo-observation, spread over the components, keeps each of them
    possible. Those that `required` flags keep the weight `RULED_OUT` between them, or more.
    """
    likelihood, n = likelihood.contiguous(), likelihood.shape[1]
    weights = likelihood.new_full((n,), 0.5 / n)
    weights[0] += 0.5
    for _ in range(_ITERATIONS):
        counts = weights * ((likelihood @ weights).reciprocal() @ likelihood) + 1 / n
        weights = counts / counts.sum()
        if required is not None:
            held = weights[required].sum()
            wanted = held.clamp(min=RULED_OUT)
            weights = weights * torch.where(required, wanted / held, (1 - wanted) / (1 - held))
    return weights


def best_fit(likelihood: Tensor, required: Tensor | None = None) -> Tensor:
    """Return the log likelihood at the fitted weights."""
    return (likelihood @ fit_weights(likelihood, required)).log().double().sum()


def relative(log_likelihood: Tensor) -> Tensor:
    """Scale each observation's likelihoods to a largest of one, with none so small that products underflow."""
    return (log_likelihood - log_likelihood.amax(1, keepdim=True)).clamp(min=-40).exp()
