"""From counts to the encoders' first hidden layer, without making sparse counts dense where that is slower."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from unbraid.strastive.data._cells import Detection
from unbraid.strastive.kernels import _input_kernels as kernels
from unbraid.strastive.kernels._compiled import Backward, WrittenOut, can_use_kernels, matmul
from unbraid.strastive.kernels._sparse import SparseRows

MAX_DEPTH = 1e4
MAX_SPARSE_DENSITY = 0.4
N_MASKS = 16


@dataclass
class Inputs:
    """Normalised expression, cells x features: a `baseline`, plus an `excess` at the non-zero counts.

    The baseline is what a count of zero becomes. It has one row if that is the same for all cells.
    """

    excess: SparseRows
    baseline: Tensor
    library: Tensor

    @property
    def is_sparse(self) -> bool:
        """Whether products are faster on the non-zero counts alone."""
        values = self.excess.values
        size = self.excess.n_rows * self.excess.n_columns
        return can_use_kernels(values) and len(self.baseline) == 1 and len(values) < MAX_SPARSE_DENSITY * size

    @cached_property
    def dense(self) -> Tensor:
        """The whole matrix."""
        return self.excess.to_dense().add_(self.baseline)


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

    def fit(self, chunks: list[SparseRows]) -> None:
        """Learn the scaling from sparse chunks of training cells."""
        n_cells = sum(chunk.n_rows for chunk in chunks)
        self.mean = torch.zeros_like(self.mean)
        self.scale = torch.ones_like(self.scale)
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

    def detection(self) -> Detection:
        """Bound how often each feature was non-zero in training: by Cauchy-Schwarz, at least E[x]² / E[x²]."""
        rate = self.mean.square() / (self.mean.square() + self.scale.square())
        return Detection(rate.cpu().numpy(), float(self.depth[0]))

    def forward(self, counts: SparseRows, present: Tensor | None = None) -> Inputs:
        """Normalise counts. Features not `present`, and a modality with no counts, sit at the mean."""
        x = counts.values
        n_modalities = len(self.block_sizes)
        library = x.new_zeros(counts.n_rows, n_modalities)
        coverage = torch.ones_like(self.depth)
        baseline = (-self.mean / self.scale)[None]
        if present is not None:
            coverage = torch.zeros_like(self.depth).scatter_add_(0, self.modality, self.share * present)
            baseline = baseline * present
        if can_use_kernels(x):
            values = torch.empty_like(x)
            kernels.normalise(*counts[:3], self.modality, coverage, self.depth, self.scale, library, values)
        else:
            slots = counts.rows() * n_modalities + self.modality.index_select(0, counts.columns)
            library = library.view(-1).index_add_(0, slots, x).view_as(library) / coverage
            factors = (self.depth / library.clamp(min=1)).view(-1)
            values = (x * factors.index_select(0, slots)).log1p_().div_(self.scale.index_select(0, counts.columns))
        if n_modalities > 1:
            baseline = baseline * (library > 0).index_select(1, self.modality)
        return Inputs(counts._replace(values=values), baseline, library)


def dropout_mask(like: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
    """Draw zeros at the `rate`, rounded down to 1/256, and scale the rest up. A random word makes eight draws."""
    size = math.prod(shape)
    cut = int(256 * rate)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=like.device).random_(-(2**63), None)
    if not can_use_kernels(like):
        return words.view(torch.uint8)[:size].view(shape).to(like.dtype).ge_(cut).mul_(256 / (256 - cut))
    mask = np.empty(shape, np.float32)
    kernels.keep_from(words.numpy().view(np.uint8), cut, mask.ravel())
    return torch.from_numpy(mask)


class Dropout(nn.Dropout):
    """Dropout with cheaper random draws than torch's."""

    def forward(self, input: Tensor) -> Tensor:
        """Drop some units, in training."""
        return input * dropout_mask(input, input.shape, self.p) if self.training else input


class GeneLayer(nn.Module):
    """A linear layer that, in training, holds a random share of each cell's genes at their mean.

    That keeps the encoder from memorising cells. Each cell takes one of `N_MASKS` masks drawn for the minibatch:
    a mask of its own would give it a baseline of its own, and the product could not stay sparse.
    Each gene is also multiplied by its `reliability`, which is fixed before training.
    """

    reliability: Tensor
    ignored: Tensor | None

    def __init__(self, n_features: int, n_hidden: int, dropout_rate: float) -> None:
        super().__init__()
        self.dropout_rate = dropout_rate
        bound = n_features**-0.5
        self.weight = nn.Parameter(torch.empty(n_features, n_hidden).uniform_(-bound, bound))
        self.register_buffer("reliability", torch.ones(n_features))
        self.register_buffer("ignored", None, persistent=False)

    @torch.no_grad()
    def ignore(self, direction: Tensor) -> None:
        """From now on, let `project` make the output the same wherever the input lies along a direction."""
        self.ignored = nn.functional.normalize(direction.to(self.weight) * self.reliability, dim=0)

    @torch.no_grad()
    def project(self) -> None:
        """Take the ignored direction out of the weights. Training does so every few steps."""
        if self.ignored is not None and self.weight.requires_grad:
            self.weight.addr_(self.ignored, self.ignored @ self.weight, alpha=-1)

    def forward(self, inputs: Inputs | Tensor) -> Tensor:
        """Multiply normalised expression by the weights. A plain matrix is never masked."""
        if isinstance(inputs, Tensor):
            return inputs @ (self.weight * self.reliability[:, None])
        if inputs.is_sparse:
            return WrittenOut.apply(lambda: self._sparse_product(inputs), self.weight)
        masks, choice = self._masks(inputs)
        return masks.index_select(0, choice).mul_(inputs.dense) @ self.weight

    def _sparse_product(self, inputs: Inputs) -> tuple[Tensor, Backward]:
        masks, choice = self._masks(inputs)
        entries = (*inputs.excess[:3], masks, choice)
        baselines = masks * inputs.baseline
        product = matmul(baselines, self.weight).index_select(0, choice)
        kernels.add_product(*entries, self.weight, product)

        def back(upstream: Tensor) -> list[Tensor]:
            upstream = upstream.contiguous()
            d_weight = baselines.T @ upstream.new_zeros(len(masks), upstream.shape[1]).index_add_(0, choice, upstream)
            kernels.add_transposed_product(*entries, upstream, d_weight)
            return [d_weight]

        return product, back

    def _masks(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the masks, and each cell's choice among them."""
        weight = self.weight
        n_cells = inputs.excess.n_rows
        if not self.training:
            return self.reliability[None], inputs.excess.starts.new_zeros(n_cells)
        masks = dropout_mask(weight, (N_MASKS, len(weight)), self.dropout_rate).mul_(self.reliability)
        return masks, torch.randint(N_MASKS, (n_cells,), device=weight.device)
