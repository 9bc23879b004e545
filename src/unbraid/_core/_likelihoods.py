"""Count likelihoods in log space, for sparse observations.

Most counts are zero, so each likelihood is the probability of an all-zero row plus a correction
at the non-zero entries. The gamma functions, which dominate the cost, are needed only there.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

Likelihood = Literal["zinb", "nb", "poisson"]


def count_log_likelihood(
    counts: Tensor,
    log_mean: Tensor,
    log_theta: Tensor | None = None,
    dropout_logits: Tensor | None = None,
) -> Tensor:
    """Log-probability of each row of counts.

    Parameters
    ----------
    counts
        Coalesced sparse COO tensor, cells x features, with no stored zeros.
    log_mean
        Log of the mean before zero inflation, cells x features.
    log_theta
        Log inverse dispersion of each feature. `None` gives the Poisson.
    dropout_logits
        Logits of an extra zero, cells x features. `None` gives no zero inflation.

    Returns
    -------
    One value per cell, summed over features.
    """
    rows, columns = counts.indices()
    x = counts.values()
    flat = rows * counts.shape[1] + columns

    def at_counts(dense: Tensor) -> Tensor:
        return dense.flatten().index_select(0, flat)

    if log_theta is None:
        log_zero = -log_mean.exp()
        correction = x * at_counts(log_mean)
    else:
        theta = log_theta.exp()
        log_odds = log_mean - log_theta
        log_zero = softplus(log_odds) * -theta
        correction = (
            x * logsigmoid(at_counts(log_odds))
            + torch.lgamma(x + theta.index_select(0, columns))
            - torch.lgamma(theta).index_select(0, columns)
        )
    if dropout_logits is not None:
        kept_zero = log_zero - dropout_logits
        correction = correction + logsigmoid(at_counts(kept_zero))
        log_zero = softplus(kept_zero) + logsigmoid(dropout_logits)
    return log_zero.sum(dim=1).index_add(0, rows, correction - torch.lgamma(x + 1))
