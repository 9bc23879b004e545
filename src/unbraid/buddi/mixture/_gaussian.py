"""Linear models of many genes at once, whose coefficients are integrated out.

A *Gram matrix* is `[A y]ᵀ Σ⁻¹ [A y]` for each gene, with the columns `A` of the model, the data `y` last, and the
noise covariance `Σ`. It is all that a Gaussian likelihood needs, whatever the number of samples.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDING = 1e-6
"""A ridge above the rounding error of float32, which keeps collinear columns of many samples positive definite."""


def gram(columns: Tensor, precision: Tensor, groups: Sequence[Tensor], group_sd: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Gram matrix of `columns` (genes by samples by columns), and `log |Σ|`.

    `Σ` is `1 / precision` on the diagonal, plus a random intercept for each of `groups`: integer codes, the first of
    the samples and each other of the groups before it. `group_sd` is genes by groupings.
    """
    sums, log_determinant = columns * precision[..., None], -precision.log().sum(1)
    matrix = (sums.mT @ columns).double()
    matrix = matrix + _ROUNDING * matrix.detach().diagonal(dim1=1, dim2=2).diag_embed()
    for codes, variance in zip(groups, group_sd.square().T[..., None], strict=True):  # By Woodbury's identity.
        shape = len(columns), int(codes.max()) + 1
        precision = precision.new_zeros(shape).index_add_(1, codes, precision)
        totals = sums.new_zeros(*shape, columns.shape[2]).index_add_(1, codes, sums)
        growth = 1 + variance * precision
        precision, sums = precision / growth, totals / growth[..., None]
        matrix = matrix - variance[..., None] * (sums.mT @ totals).double()
        log_determinant = log_determinant + growth.log().sum(1)
    return (matrix + matrix.mT) / 2, log_determinant


class Integral(NamedTuple):
    """A Gram matrix after its first columns were integrated out."""

    gram: Tensor
    """Of the other columns."""
    log_determinant: Tensor
    """What the integration adds to `log |Σ|`."""
    cholesky: Tensor
    explained: Tensor
    sd: Tensor

    def mean(self, others: Tensor) -> Tensor:
        """Return the posterior mean of the integrated coefficients, given those of the other columns."""
        left = self.explained[..., -1:] - self.explained[..., :-1] @ others[..., None]
        return (torch.linalg.solve_triangular(self.cholesky.mT, left, upper=True)[..., 0] * self.sd).float()

    def variance(self, directions: Tensor) -> Tensor:
        """Return the posterior variance along each of `directions` (coefficients by directions), given the others."""
        scaled = self.sd[..., None] * directions
        return torch.linalg.solve_triangular(self.cholesky, scaled, upper=False).square().sum(1).float()


def integrate(matrix: Tensor, sd: Tensor) -> Integral:
    """Integrate out the first columns' coefficients, which have independent normal priors with the SDs `sd`."""
    n, sd = sd.shape[1], sd.double()
    identity = torch.eye(n, dtype=sd.dtype, device=sd.device)
    cholesky = torch.linalg.cholesky_ex(matrix[:, :n, :n] * sd[:, :, None] * sd[:, None] + identity).L
    explained = torch.linalg.solve_triangular(cholesky, matrix[:, :n, n:] * sd[:, :, None], upper=False)
    log_determinant = 2 * cholesky.diagonal(dim1=1, dim2=2).log().sum(1).float()
    return Integral(matrix[:, n:, n:] - explained.mT @ explained, log_determinant, cholesky, explained, sd)


def blur(matrix: Tensor, directions: Tensor) -> Integral:
    """Add a standard normal error to the coefficients along each of `directions` (coefficients by directions)."""
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device).expand_as(matrix)
    columns = torch.cat([torch.nn.functional.pad(directions.double(), (0, 0, 0, 1)), identity], 2)
    return integrate(columns.mT @ matrix @ columns, torch.ones_like(directions[:, 0]))


def sharpen(matrix: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Take `variance` out of the noise along the first column. Returns the Gram matrix, and the change in `log |Σ|`."""
    left = (1 - variance * matrix[:, 0, 0]).clamp(min=1e-4)
    return matrix + matrix[:, :, :1] * matrix[:, :1] * (variance / left)[:, None, None], left.log().float()


def subtract(matrix: Tensor, coefficients: Tensor) -> Tensor:
    """Take the columns, times known `coefficients`, from the data."""
    change = torch.nn.functional.pad(-coefficients.to(matrix.dtype), (0, 1), value=1.0)[..., None]
    last = matrix @ change
    return torch.cat(
        [torch.cat([matrix[:, :-1, :-1], last[:, :-1]], 2), torch.cat([last[:, :-1], change.mT @ last], 1).mT], 1
    )
