"""Measures of dependence between the rows of two matrices, for use as penalties."""

import math
from typing import Any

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
    centred = points - points.mean(dim=0)
    norms = centred.square().sum(dim=1, keepdim=True)
    # Everything but one product and the exponential is done on the narrow matrices.
    left = torch.cat([centred, norms, torch.ones_like(norms)], dim=1) / (2 * norms.mean() + _TINY)
    return (left @ torch.cat([2 * centred, -torch.ones_like(norms), -norms], dim=1).T).exp_()


def label_kernel(design: Tensor) -> Tensor:
    """Linear kernel of labels. A cell with an unknown (NaN) label is like no other."""
    centred = (design - design.nanmean(dim=0)).nan_to_num()
    return centred @ centred.T


def normalised_hsic(*kernels: Tensor) -> Tensor:
    """Return the dependence between each two kernels of four or more rows: about 0 if there is none, and at most 1.

    Kernels are U-centred, which removes the bias of small batches (Székely and Rizzo, 2014).
    """
    products = _CentredProducts.apply(*kernels)
    scale = (products.diagonal() + 1e-6).rsqrt()
    return products * scale * scale[:, None]


class _CentredProducts(torch.autograd.Function):
    """Inner products of U-centred kernels. Centring is a projection, so the gradient need not go back through it."""

    @staticmethod
    def forward(ctx: Any, *kernels: Tensor) -> Tensor:
        stack, n = torch.stack(kernels), len(kernels[0])
        diagonals = stack.diagonal(dim1=1, dim2=2).zero_()
        margin = stack.sum(dim=2, keepdim=True) / (n - 2)
        margin -= margin.sum(dim=1, keepdim=True) / (2 * n - 2)
        ctx.flat, ctx.n = stack.sub_(margin).sub_(margin.mT).flatten(1), n
        diagonals.zero_()
        return ctx.flat @ ctx.flat.T

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return ((gradients[0] + gradients[0].T) @ ctx.flat).view(-1, ctx.n, ctx.n).unbind()


def paper_hsic(a: Tensor, b: Tensor) -> Tensor:
    """Compute the paper's statistic, tr(KHLH) / (n - 1)², with a bandwidth fixed by the dimension."""

    def centred_kernel(points: Tensor) -> Tensor:
        d = points.shape[1]
        bandwidth = 2 * math.exp(math.lgamma((d + 1) / 2) - math.lgamma(d / 2))
        kernel = torch.exp(-squared_distances(points, points) / (2 * bandwidth))
        return kernel - kernel.mean(dim=0)

    return (centred_kernel(a) * centred_kernel(b).T).sum() / (len(a) - 1) ** 2
