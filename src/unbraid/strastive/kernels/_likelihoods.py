"""A decoder's last layer and its count likelihood, for sparse observations.

Most counts are zero, so each likelihood is the probability of an all-zero row plus a correction
at the non-zero entries. The gamma functions, which dominate the cost, are needed only there.
"""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from unbraid.strastive.kernels import _likelihood_kernels
from unbraid.strastive.kernels._compiled import Backward, WrittenOut, can_use_kernels, matmul
from unbraid.strastive.kernels._sparse import SparseRows

Likelihood = Literal["zinb", "nb", "poisson"]


class OutputLayer(nn.Module):
    """A linear layer whose `weight` is units x features. Training then never has to transpose a wide matrix."""

    def __init__(self, n_hidden: int, n_features: int) -> None:
        super().__init__()
        bound = n_hidden**-0.5
        self.weight = nn.Parameter(torch.empty(n_hidden, n_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(n_features))

    def forward(self, hidden: Tensor) -> Tensor:
        """Return cells x features."""
        return torch.addmm(self.bias, hidden, self.weight)


class CountDecoder(nn.Module):
    """From a hidden layer to a distribution of counts. Each modality's means share out its own library size."""

    def __init__(self, n_hidden: int, block_sizes: list[int], likelihood: Likelihood) -> None:
        super().__init__()
        self.block_sizes = block_sizes
        n_features = sum(block_sizes)
        self.share_logits = OutputLayer(n_hidden, n_features)
        self.dropout_logits = OutputLayer(n_hidden, n_features) if likelihood == "zinb" else None
        self.log_theta = None if likelihood == "poisson" else nn.Parameter(torch.zeros(n_features))

    def forward(self, hidden: Tensor, library: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the log of the mean before zero inflation, and the logits of an extra zero: cells x features."""
        blocks = self.share_logits(hidden).split(self.block_sizes, dim=1)
        log_library = library.clamp(min=1e-6).log()
        log_mean = torch.cat([block.log_softmax(dim=1) + log_library[:, [i]] for i, block in enumerate(blocks)], dim=1)
        return log_mean, None if self.dropout_logits is None else self.dropout_logits(hidden)

    def log_likelihood(self, counts: SparseRows, hidden: Tensor, library: Tensor) -> Tensor:
        """Return the mean log-probability of a cell's counts, which are whole numbers."""
        if not can_use_kernels(hidden):
            return self.log_prob(counts, hidden, library).mean()
        return WrittenOut.apply(lambda: self._fused(counts, hidden, library), hidden, *self.parameters())

    def log_prob(self, counts: SparseRows, hidden: Tensor, library: Tensor) -> Tensor:
        """Return each cell's log-probability."""
        log_mean, dropout_logits = self(hidden, library)
        return _in_torch(counts, log_mean, dropout_logits, self.log_theta)

    def _fused(self, counts: SparseRows, hidden: Tensor, library: Tensor) -> tuple[Tensor, Backward]:
        """Compute `log_likelihood` on the CPU outside autograd, with the way back to `hidden` and each parameter."""
        layers = [layer for layer in (self.share_logits, self.dropout_logits) if layer is not None]
        logits = [matmul(hidden, layer.weight) for layer in layers]
        n_cells = len(hidden)
        lacking = hidden.new_empty(0)
        dropout = (logits[1], layers[1].bias) if len(layers) > 1 else (lacking.view(n_cells, 0), lacking)
        theta = lacking if self.log_theta is None else self.log_theta.exp()
        totals = hidden.new_empty(-(-n_cells // _likelihood_kernels.CELLS_AT_ONCE))
        sums = hidden.new_zeros(len(totals), 3, counts.n_columns)
        bounds = np.cumsum([0, *self.block_sizes])
        _likelihood_kernels.log_likelihood(
            *counts[:3], bounds, library, logits[0], layers[0].bias, *dropout, theta, totals, sums
        )

        def back(upstream: Tensor) -> list[Tensor]:
            factor = upstream / n_cells
            *d_biases, d_log_theta = sums.sum(dim=0).mul_(factor)
            d_hidden = hidden.new_zeros(hidden.shape)
            weighted = (hidden * factor).T.contiguous()
            gradients = [d_log_theta] if len(theta) else []
            for layer, d_logits, d_bias in zip(layers, logits, d_biases, strict=False):
                gradients += [matmul(weighted, d_logits), d_bias]
                d_hidden += matmul(d_logits, layer.weight.T)
            return [d_hidden.mul_(factor), *gradients]

        return totals.sum() / n_cells, back


def _in_torch(counts: SparseRows, log_mean: Tensor, dropout_logits: Tensor | None, log_theta: Tensor | None) -> Tensor:
    rows = counts.rows()
    columns = counts.columns
    x = counts.values
    flat = rows * counts.n_columns + columns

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
