"""Measures of dependence between the rows of two matrices, for use as penalties."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

TINY = 1e-12
WHITENING_FLOOR = 1e-3
NORM_FLOOR = 1e-6


def dependence(target: Tensor, background: Tensor, labels: list[Tensor], bags: Tensor | None = None) -> Tensor:
    """Return the normalised HSIC of the whitened target, and of the background, with each other and with each label.

    The result has those two rows. Its columns are the target, the background, and then `labels`.
    """
    n = len(target)
    dtype = target.dtype
    apart = 1 - torch.eye(n, dtype=dtype, device=target.device) if bags is None else (bags != bags[:, None]).to(dtype)
    width = max(target.shape[1], background.shape[1])
    points = [pad(space, (0, width - space.shape[1])) for space in (whiten(target), background)]
    kernels = gaussian_kernel(torch.stack(points))
    with torch.no_grad():
        centred = u_centred(torch.cat([kernels, *(label_kernel(label)[None] for label in labels)]), apart).flatten(1)
        products = centred @ centred.T
    # Centring is a projection, so in a product with a centred kernel it need not be done again, or differentiated.
    own = kernels.flatten(1) @ centred.T
    own = own - own.detach()
    products = products + pad(own, (0, 0, 0, len(labels))) + pad(own.T, (0, len(labels)))
    scale = (products.diagonal() + NORM_FLOOR).rsqrt()
    return products[:2] * scale * scale[:2, None]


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
    """Gaussian kernel of each set of points, whose bandwidth is their mean squared distance."""
    centred = points - points.mean(dim=-2, keepdim=True)
    norms = centred.square().sum(dim=-1, keepdim=True)
    # Everything but one product and the exponential is done on the narrow matrices.
    ones = torch.ones_like(norms)
    bandwidth = norms.mean(dim=-2, keepdim=True) + TINY
    left = torch.cat([centred, norms, ones], dim=-1) / bandwidth
    return (left @ torch.cat([centred, ones / -2, norms / -2], dim=-1).mT).exp_()


def label_kernel(design: Tensor) -> Tensor:
    """Linear kernel of labels. A cell with an unknown (NaN) label is like no other."""
    centred = (design - design.nanmean(dim=0)).nan_to_num()
    return centred @ centred.T


def u_centred(kernels: Tensor, apart: Tensor) -> Tensor:
    """Centre a stack of kernels on the pairs of cells that are `apart` (1), and set the other pairs (0) to zero.

    Leaving out each cell's pair with itself removes the bias of small batches (Székely and Rizzo, 2014). Cells that
    were drawn as a bag are alike by construction, so their pairs are left out too.
    """
    n = len(apart)
    others = apart.sum(dim=1, keepdim=True)
    sums = (kernels * apart).sum(dim=2, keepdim=True)
    half_mean = sums.sum(dim=1, keepdim=True) / (2 * others.sum()).clamp(min=1)
    margins = (sums - n * half_mean) / (2 * others - n).clamp(min=1)
    return (kernels - margins - margins.mT) * apart


def paper_hsic(a: Tensor, b: Tensor) -> Tensor:
    """Compute the paper's statistic, tr(KHLH) / (n - 1)², with a bandwidth fixed by the dimension."""

    def centred_kernel(points: Tensor) -> Tensor:
        d = points.shape[1]
        bandwidth = 2 * math.exp(math.lgamma((d + 1) / 2) - math.lgamma(d / 2))
        kernel = torch.exp(-squared_distances(points, points) / (2 * bandwidth))
        return kernel - kernel.mean(dim=0)

    return (centred_kernel(a) * centred_kernel(b).T).sum() / (len(a) - 1) ** 2
