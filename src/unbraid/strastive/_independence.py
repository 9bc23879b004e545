"""Measures of dependence between the rows of two matrices, for use as penalties."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from unbraid.strastive.kernels._compiled import Backward, WrittenOut

TINY = 1e-12
WHITENING_FLOOR = 1e-3
NORM_FLOOR = 1e-6
Gradient = Callable[[Tensor], Tensor]
"""From the gradient for a step's result to that for its input. Gradients for square matrices are symmetric."""


def dependence(target: Tensor, background: Tensor, labels: list[Tensor], bags: Tensor | None = None) -> Tensor:
    """Return the normalised HSIC of the whitened target, and of the background, with each other and with each label.

    The result has those two rows. Its columns are the target, the background, and then `labels`.
    Each step below returns its own gradient, because autograd is slow over so many small operations.
    """

    def compute() -> tuple[Tensor, Backward]:
        whitened, to_target = _whitened_products(target - target.mean(dim=0))
        centred = background - background.mean(dim=0)
        kernels, to_products = _gaussian_kernels(torch.stack([whitened, centred @ centred.T]))
        alignments, to_kernels = _alignments(torch.stack([*kernels, *label_kernels(labels)]), bags)

        def back(upstream: Tensor) -> list[Tensor]:
            d_whitened, d_plain = to_products(to_kernels(upstream))
            return [to_target(d_whitened), 2 * (d_plain @ centred)]

        return alignments, back

    with torch.autocast(target.device.type, enabled=False):
        dtype = torch.promote_types(target.dtype, torch.float32)
        target = target.to(dtype)
        background = background.to(dtype)
        return WrittenOut.apply(compute, target, background)


def _whitened_products(centred: Tensor) -> tuple[Tensor, Gradient]:
    """Return X S⁻¹ Xᵀ, with S = XᵀX plus a floor: the inner products if every direction had about the same variance.

    A direction that the model barely uses still reaches users, and a classifier can read cell types
    from it. Without whitening, a kernel cannot see it.
    """

    def floored(square: Tensor, least: float = 0.0) -> Tensor:
        square.diagonal().add_(square.trace() + least, alpha=WHITENING_FLOOR)
        return square

    # The `_ex` form passes NaN on, so that divergence is reported by the training plan.
    scaled = centred @ torch.linalg.inv_ex(floored(centred.T @ centred, TINY)).inverse

    def back(upstream: Tensor) -> Tensor:
        direct = upstream @ scaled
        return torch.addmm(direct, centred, floored(scaled.T @ direct), beta=2, alpha=-2)

    return scaled @ centred.T, back


def _gaussian_kernels(products: Tensor) -> tuple[Tensor, Gradient]:
    """Turn a stack of centred points' inner products G into exp((Gᵢⱼ - Gᵢᵢ / 2 - Gⱼⱼ / 2) / the mean of Gᵢᵢ)."""
    norms = products.diagonal(dim1=1, dim2=2)[:, :, None]
    bandwidth = norms.mean(dim=1, keepdim=True) + TINY
    exponents = products.sub(norms + norms.mT, alpha=0.5).div_(bandwidth)
    kernels = exponents.exp()

    def back(upstream: Tensor) -> Tensor:
        d_exponents = upstream * kernels
        through_bandwidth = (d_exponents * exponents).sum(dim=2).mean(dim=1, keepdim=True)
        d_exponents.diagonal(dim1=1, dim2=2).sub_(d_exponents.sum(dim=2) + through_bandwidth)
        return d_exponents.div_(bandwidth)

    return kernels, back


def _alignments(kernels: Tensor, bags: Tensor | None) -> tuple[Tensor, Gradient]:
    """Return the cosines between the first two centred kernels and all of them. The gradient is for those two."""
    cells = torch.arange(kernels.shape[1], device=kernels.device) if bags is None else bags
    centred = u_centred(kernels, (cells != cells[:, None]).to(kernels.dtype)).flatten(1)
    products = centred @ centred.T
    scale = (products.diagonal() + NORM_FLOOR).rsqrt()
    scales = scale[:2].outer(scale)
    cosines = products[:2] * scales

    def back(upstream: Tensor) -> Tensor:
        both_ways = upstream.clone()
        both_ways[:, :2] += upstream[:, :2].T
        weights = both_ways * scales
        weights.diagonal().sub_((both_ways * cosines).sum(dim=1) * scales.diagonal())
        # Centring is a projection, and leaves a sum of centred kernels as it is. With bags, that holds approximately.
        return (weights @ centred).view_as(kernels[:2])

    return cosines, back


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Squared distance from each row of `a` to each row of `b`."""
    return a.square().sum(dim=1, keepdim=True) + b.square().sum(dim=1) - 2 * a @ b.T


def label_kernels(designs: list[Tensor]) -> list[Tensor]:
    """Return the linear kernel of each label. A cell with an unknown (NaN) label is like no other."""
    if not designs:
        return []
    columns = torch.cat(designs, dim=1)
    centred = (columns - columns.nanmean(dim=0)).nan_to_num_()
    return [part @ part.T for part in centred.split([design.shape[1] for design in designs], dim=1)]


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
    return (kernels - margins).sub_(margins.mT).mul_(apart)


def paper_hsic(a: Tensor, b: Tensor) -> Tensor:
    """Compute the paper's statistic, tr(KHLH) / (n - 1)², with a bandwidth fixed by the dimension."""

    def centred_kernel(points: Tensor) -> Tensor:
        d = points.shape[1]
        bandwidth = 2 * math.exp(math.lgamma((d + 1) / 2) - math.lgamma(d / 2))
        kernel = torch.exp(-squared_distances(points, points) / (2 * bandwidth))
        return kernel - kernel.mean(dim=0)

    return (centred_kernel(a) * centred_kernel(b).T).sum() / (len(a) - 1) ** 2
