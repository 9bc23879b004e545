"""Measures of dependence between the rows of two matrices, for use as penalties."""

import math

import torch
from torch import Tensor

TINY = 1e-12
WHITENING_FLOOR = 1e-3
NORM_FLOOR = 1e-6


def dependence(target: Tensor, background: Tensor, labels: list[Tensor], pairs: list[tuple[int, int]]) -> Tensor:
    """Return the normalised HSIC of each pair: 0 is the whitened target, 1 the background, and 2 + k `labels[k]`."""
    matrix = normalised_hsic(gaussian_kernel(whiten(target)), gaussian_kernel(background), *map(label_kernel, labels))
    return torch.stack([matrix[pair] for pair in pairs])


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
    floor = (WHITENING_FLOOR * covariance.trace() + TINY) * torch.eye(len(covariance), device=points.device)
    # The `_ex` form passes NaN on, so that divergence is reported by the training plan.
    factor = torch.linalg.cholesky_ex(covariance + floor).L
    return torch.linalg.solve_triangular(factor, centred.T, upper=False).T


def gaussian_kernel(points: Tensor) -> Tensor:
    """Gaussian kernel whose bandwidth is the batch's mean squared distance."""
    centred = points - points.mean(dim=0)
    norms = centred.square().sum(dim=1, keepdim=True)
    # Everything but one product and the exponential is done on the narrow matrices.
    left = torch.cat([centred, norms, torch.ones_like(norms)], dim=1) / (2 * norms.mean() + TINY)
    return (left @ torch.cat([2 * centred, -torch.ones_like(norms), -norms], dim=1).T).exp_()


def label_kernel(design: Tensor) -> Tensor:
    """Linear kernel of labels. A cell with an unknown (NaN) label is like no other."""
    centred = (design - design.nanmean(dim=0)).nan_to_num()
    return centred @ centred.T


def normalised_hsic(*kernels: Tensor) -> Tensor:
    """Return the dependence between each two kernels of four or more rows: about 0 if there is none, and at most 1.

    Kernels are U-centred, which removes the bias of small batches (Székely and Rizzo, 2014).
    """
    stack, n = torch.stack(kernels), len(kernels[0])
    off_diagonal = 1 - torch.eye(n, device=stack.device)
    margins = (stack * off_diagonal).sum(dim=2, keepdim=True) / (n - 2)
    margins = margins - margins.sum(dim=1, keepdim=True) / (2 * n - 2)
    flat = ((stack - margins - margins.mT) * off_diagonal).flatten(1)
    products = flat @ flat.T
    scale = (products.diagonal() + NORM_FLOOR).rsqrt()
    return products * scale * scale[:, None]


def paper_hsic(a: Tensor, b: Tensor) -> Tensor:
    """Compute the paper's statistic, tr(KHLH) / (n - 1)², with a bandwidth fixed by the dimension."""

    def centred_kernel(points: Tensor) -> Tensor:
        d = points.shape[1]
        bandwidth = 2 * math.exp(math.lgamma((d + 1) / 2) - math.lgamma(d / 2))
        kernel = torch.exp(-squared_distances(points, points) / (2 * bandwidth))
        return kernel - kernel.mean(dim=0)

    return (centred_kernel(a) * centred_kernel(b).T).sum() / (len(a) - 1) ** 2
