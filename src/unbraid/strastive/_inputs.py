"""From counts to the encoders' first hidden layer, without making sparse counts dense where that is slower."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from unbraid._core._kernels import add_masked_product
from unbraid._core._likelihoods import as_csr, can_use_kernels

MAX_DEPTH = 1e4
MAX_SPARSE_DENSITY = 0.4
N_MASKS = 16


@dataclass
class Inputs:
    """Normalised expression, cells x features: a `baseline`, plus `values` at the non-zero counts.

    The baseline is what a count of zero becomes. It has one row if that is the same for all cells.
    """

    rows: Tensor
    columns: Tensor
    values: Tensor
    baseline: Tensor
    library: Tensor

    @property
    def is_sparse(self) -> bool:
        """Whether products are faster on the non-zero counts alone."""
        size = len(self.library) * self.baseline.shape[1]
        return can_use_kernels(self.values) and len(self.baseline) == 1 and len(self.values) < MAX_SPARSE_DENSITY * size

    @cached_property
    def dense(self) -> Tensor:
        """The whole matrix."""
        dense = self.baseline.expand(len(self.library), -1).clone(memory_format=torch.contiguous_format)
        dense.view(-1).scatter_add_(0, self.rows * dense.shape[1] + self.columns, self.values)
        return dense


class Normaliser(nn.Module):
    """Counts to the encoders' input: divided by each modality's depth, logged, and standardised."""

    depth: Tensor
    share: Tensor
    mean: Tensor
    scale: Tensor
    modality: Tensor

    def __init__(self, block_sizes: list[int]) -> None:
        super().__init__()
        self.block_sizes = block_sizes
        for name in ("depth", "share", "mean", "scale"):
            self.register_buffer(name, torch.ones(len(block_sizes) if name == "depth" else sum(block_sizes)))
        self.register_buffer("modality", torch.repeat_interleave(torch.tensor(block_sizes)), persistent=False)

    def fit(self, chunks: list[Tensor]) -> None:
        """Learn the scaling from sparse chunks of training cells."""
        n_cells = sum(map(len, chunks))
        self.mean, self.scale = torch.zeros_like(self.mean), torch.ones_like(self.scale)
        libraries = torch.cat([self(chunk).library for chunk in chunks])
        self.depth = (
            libraries.where(libraries > 0, torch.nan).nanmedian(dim=0).values.nan_to_num(1).clamp(max=MAX_DEPTH)
        )
        totals = torch.stack([chunk.to_dense().sum(dim=0) for chunk in chunks]).sum(dim=0) + 0.1
        self.share = torch.cat([block / block.sum() for block in totals.split(self.block_sizes)])
        self.mean = torch.stack([self(chunk).dense.sum(dim=0) for chunk in chunks]).sum(dim=0) / n_cells
        variance = torch.stack([self(chunk).dense.square().sum(dim=0) for chunk in chunks]).sum(dim=0) / n_cells
        # The floor keeps a gene seen in a handful of cells from being blown up to the size of a marker.
        self.scale = (variance + 0.3 * variance.mean() + 1e-8).sqrt()

    def forward(self, counts: Tensor, present: Tensor | None = None) -> Inputs:
        """Normalise coalesced sparse counts. Features not `present`, and a modality with no counts, sit at the mean."""
        (rows, columns), x, n_modalities = counts.indices(), counts.values(), len(self.block_sizes)
        slots = rows if n_modalities == 1 else rows * n_modalities + self.modality.index_select(0, columns)
        # Entries are sorted, so each library is a difference of running totals.
        ends = torch.searchsorted(slots, torch.arange(len(counts) * n_modalities + 1, device=x.device))
        totals = torch.cat([x.new_zeros(1), x]).long().cumsum(dim=0)
        library = totals[ends].diff().to(x.dtype).view(-1, n_modalities)
        baseline = (-self.mean / self.scale)[None]
        if present is not None:
            library = library / torch.zeros_like(self.depth).scatter_add_(0, self.modality, self.share * present)
            baseline = baseline * present
        if n_modalities > 1:
            baseline = baseline * (library > 0).index_select(1, self.modality)
        factors = (self.depth / library.clamp(min=1)).view(-1)
        values = (x * factors.index_select(0, slots)).log1p_().div_(self.scale.index_select(0, columns))
        return Inputs(rows, columns, values, baseline, library)


class GeneLayer(nn.Module):
    """A linear layer that, in training, holds a random share of each cell's genes at their mean.

    That keeps the encoder from memorising cells. Each cell takes one of `N_MASKS` masks drawn for the minibatch:
    a mask of its own would give it a baseline of its own, and the product could not stay sparse.
    """

    def __init__(self, n_features: int, n_hidden: int, dropout_rate: float) -> None:
        super().__init__()
        self.dropout_rate = dropout_rate
        bound = n_features**-0.5
        self.weight = nn.Parameter(torch.empty(n_features, n_hidden).uniform_(-bound, bound))

    def forward(self, inputs: Inputs | Tensor) -> Tensor:
        """Multiply normalised expression by the weights. A plain matrix is never masked."""
        if isinstance(inputs, Tensor):
            return inputs @ self.weight
        if not self.training:
            masks, choice = torch.ones_like(inputs.baseline[:1]), inputs.rows.new_zeros(len(inputs.library))
        else:
            masks = self._masks()
            choice = torch.randint(N_MASKS, (len(inputs.library),), device=masks.device)
        if not inputs.is_sparse:
            return masks.index_select(0, choice).mul_(inputs.dense) @ self.weight
        return _SparseProduct.apply(self.weight, inputs, masks, choice)

    def _masks(self) -> Tensor:
        """Draw zeros at the dropout rate, rounded to 1/256, and scale the rest up. A random word makes eight draws."""
        words = torch.empty(N_MASKS * len(self.weight) // 8, dtype=torch.int64, device=self.weight.device)
        draws, cut = words.random_(-(2**63), None).view(torch.uint8).view(N_MASKS, -1), int(256 * self.dropout_rate)
        return draws.to(self.weight.dtype).ge_(cut).mul_(256 / (256 - cut))


class _SparseProduct(torch.autograd.Function):
    """(`inputs` * `masks[choice]`) @ `weight`, with a gradient for the weight alone."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, inputs: Inputs, masks: Tensor, choice: Tensor) -> Tensor:
        ctx.entries = *as_csr(inputs.rows, inputs.columns, inputs.values, len(choice)), masks.numpy(), choice.numpy()
        ctx.baselines, ctx.choice = masks * inputs.baseline, choice
        product = (ctx.baselines @ weight).index_select(0, choice)
        add_masked_product(*ctx.entries, weight.detach().numpy(), product.numpy(), False)
        return product

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        upstream = gradients[0].contiguous()
        by_baseline = upstream.new_zeros(len(ctx.baselines), upstream.shape[1]).index_add_(0, ctx.choice, upstream)
        d_weight = ctx.baselines.T @ by_baseline
        add_masked_product(*ctx.entries, d_weight.numpy(), upstream.numpy(), True)
        return d_weight, None, None, None
