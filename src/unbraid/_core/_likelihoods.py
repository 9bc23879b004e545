"""A decoder's last layer and its count likelihood, for sparse observations.

Most counts are zero, so each likelihood is the probability of an all-zero row plus a correction
at the non-zero entries. The gamma functions, which dominate the cost, are needed only there.
"""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from unbraid._core import _kernels

Likelihood = Literal["zinb", "nb", "poisson"]


class CountDecoder(nn.Module):
    """From a hidden layer to a distribution of counts. Each modality's means share out its own library size."""

    def __init__(self, n_hidden: int, block_sizes: list[int], likelihood: Likelihood) -> None:
        super().__init__()
        self.block_sizes, n_features = block_sizes, sum(block_sizes)
        self.share_logits = nn.Linear(n_hidden, n_features)
        self.dropout_logits = nn.Linear(n_hidden, n_features) if likelihood == "zinb" else None
        self.log_theta = None if likelihood == "poisson" else nn.Parameter(torch.zeros(n_features))

    def forward(self, hidden: Tensor, library: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the log of the mean before zero inflation, and the logits of an extra zero: cells x features."""
        blocks, log_library = self.share_logits(hidden).split(self.block_sizes, dim=1), library.clamp(min=1e-6).log()
        log_mean = torch.cat([block.log_softmax(dim=1) + log_library[:, [i]] for i, block in enumerate(blocks)], dim=1)
        return log_mean, None if self.dropout_logits is None else self.dropout_logits(hidden)

    def log_likelihood(self, counts: Tensor, hidden: Tensor, library: Tensor) -> Tensor:
        """Log-probability of each cell's counts: a coalesced sparse COO tensor of whole numbers, without zeros."""
        if not can_use_kernels(hidden):
            log_mean, dropout_logits = self(hidden, library)
            return _in_torch(counts, log_mean, dropout_logits, self.log_theta)
        layers = [layer for layer in (self.share_logits, self.dropout_logits) if layer is not None]
        weights = (parameter for layer in layers for parameter in (layer.weight, layer.bias))
        return _Fused.apply(counts, library, self.block_sizes, hidden, self.log_theta, *weights)


def can_use_kernels(tensor: Tensor) -> bool:
    """Whether the compiled loops apply: on the CPU, in single precision."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def as_csr(rows: Tensor, columns: Tensor, values: Tensor, n_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return entries that are sorted by row as the row starts, columns and values that the kernels take."""
    return np.searchsorted(rows.numpy(), np.arange(n_rows + 1)), columns.numpy().view(np.uint64), values.numpy()


def _in_torch(counts: Tensor, log_mean: Tensor, dropout_logits: Tensor | None, log_theta: Tensor | None) -> Tensor:
    (rows, columns), x = counts.indices(), counts.values()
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


class _Fused(torch.autograd.Function):
    """The output layers, softmax and likelihood as one operation. `weights` is each layer's weight and bias."""

    @staticmethod
    def forward(
        ctx: Any,
        counts: Tensor,
        library: Tensor,
        sizes: list[int],
        hidden: Tensor,
        log_theta: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        logits = [(hidden @ weight.T).add_(bias) for weight, bias in zip(weights[::2], weights[1::2], strict=True)]
        peaks = torch.stack([block.amax(dim=1) for block in logits[0].split(sizes, dim=1)], dim=1)
        theta = hidden.new_empty(0) if log_theta is None else log_theta.exp()
        dropout = logits[1] if len(logits) > 1 else hidden.new_empty(len(hidden), 0)
        d_log_theta = hidden.new_empty(len(hidden), len(theta))
        arrays = (peaks, library, logits[0], dropout, theta, theta.double().lgamma(), theta.double().digamma())
        totals = _kernels.log_likelihood(
            *as_csr(counts.indices()[0], counts.indices()[1], counts.values(), len(hidden)),
            np.cumsum([0, *sizes]),
            *(array.numpy() for array in (*arrays, d_log_theta)),
        )
        ctx.save_for_backward(hidden, d_log_theta, *logits, *weights[::2])
        return torch.from_numpy(totals)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, d_log_theta, *layers = ctx.saved_tensors
        upstream, n = gradients[0].contiguous(), len(layers) // 2
        d_hidden = sum(d_logits @ weight for d_logits, weight in zip(layers[:n], layers[n:], strict=True))
        weighted = hidden * upstream[:, None]
        d_weights = (part for d_logits in layers[:n] for part in (d_logits.T @ weighted, upstream @ d_logits))
        d_log_theta = upstream @ d_log_theta if d_log_theta.shape[1] else None
        return None, None, None, d_hidden * upstream[:, None], d_log_theta, *d_weights
