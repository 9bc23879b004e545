"""Measures of dependence between the rows of two matrices, for use as penalties."""

import math

import torch
from torch import Tensor

_TINY = 1e-12


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Squared distance from each row of `a` to each row of `b`."""
    return a.square().sum(dim=1, keepdim=True) + b.square().sum(dim=1) - 2 * a @ b.T


def whiten(points: Tensor) -> Tensor:
    """Give every direction about the same variance.

    A direction that the model barely uses still reaches users, and a classifier can read cell types
    from it. Without whitening, a kernel cannot see it.
    """
    centred = points - points.mean(dim=0)
    covariance = centred.T @ centred / len(points)
    floor = (1e-3 * covariance.trace() + _TINY) * torch.eye(len(covariance), device=points.device)
    # The `_ex` form passes NaN on, so that divergence is reported by the training plan.
    factor = torch.linalg.cholesky_ex(covariance + floor).L
    return torch.linalg.solve_triangular(factor, centred.T, upper=False).T


def gaussian_kernel(points: Tensor) -> Tensor:
    """Gaussian kernel whose bandwidth is the batch's mean squared distance."""
    distances = squared_distances(points, points)
    return torch.exp(distances * (-1 / (distances.mean() + _TINY)))


def label_kernel(design: Tensor) -> Tensor:
    """Linear kernel of labels. A cell with an unknown (NaN) label is like no other."""
    centred = (design - design.nanmean(dim=0)).nan_to_num()
    return centred @ centred.T


def unit_centred(kernel: Tensor) -> Tensor:
    """U-centre a kernel of four or more rows, and flatten it to unit length.

    The dot product of two results is the normalised HSIC, without the bias of small batches
    (Székely and Rizzo, 2014): about 0 for independent variables, and at most 1.
    """
    n = len(kernel)
    off_diagonal = 1 - torch.eye(n, device=kernel.device)
    kernel = kernel * off_diagonal
    margin = kernel.sum(dim=1) / (n - 2)
    centred = ((kernel - margin - margin[:, None] + margin.sum() / (n - 1)) * off_diagonal).flatten()
    return centred * (centred @ centred + 1e-6).rsqrt()


def paper_hsic(a: Tensor, b: Tensor) -> Tensor:
    """Compute the paper's statistic, tr(KHLH) / (n - 1)², with a bandwidth fixed by the dimension."""

    def centred_kernel(points: Tensor) -> Tensor:
        d = points.shape[1]
        bandwidth = 2 * math.exp(math.lgamma((d + 1) / 2) - math.lgamma(d / 2))
        kernel = torch.exp(-squared_distances(points, points) / (2 * bandwidth))
        return kernel - kernel.mean(dim=0)

    return (centred_kernel(a) * centred_kernel(b).T).sum() / (len(a) - 1) ** 2
