"""The prior on responses: a mixture over which types change a gene, and by how much."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch
from torch import Tensor

from unbraid.buddi.mixture._constants import OWN, SIZES, SPREAD


@dataclass(frozen=True)
class Evidence:
    """What the samples say about one contrast in each gene, with all other terms of that gene integrated out.

    The bulk is linear in `θ`, a coefficient for each type's fraction of the gene's reads in the treated samples.
    """

    gram: Tensor
    """Of `θ` and the data."""
    fractions: Tensor
    """Genes by types: each type's part of the reads, in the treated samples but without the response."""
    profile_variance: Tensor
    """Genes by types: the uncertainty of their logs."""
    unseen: Tensor
    """One over one more than the reads of the type in which the reference saw the gene most."""
    prior_scatter: Tensor
    """What the prior on the gene's variance adds to its sum of squares."""
    df: Tensor
    """The samples, plus the degrees of freedom of that prior."""
    normaliser: Tensor
    """The terms of the log likelihood that no response changes."""

    def __getitem__(self, genes: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[genes] for field in fields(self)))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Stack blocks of genes."""
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def log_likelihood(self, gain: Tensor) -> Tensor:
        """Return the multivariate t log density, if a response takes `gain` (genes by any) from the sum of squares."""
        squares = (self.gram[:, -1:, -1].float() - gain).clamp(min=0)
        return self.normaliser[:, None] - self.df[:, None] / 2 * (self.prior_scatter[:, None] + squares).log()

    @property
    def unchanged(self) -> Tensor:
        """The log likelihood of no response, as a column."""
        return self.log_likelihood(torch.zeros_like(self.df)[:, None])


class Components(NamedTuple):
    """Genes by groups by sizes. The posterior of each member's response has the members as a last axis."""

    log_likelihood: Tensor
    mean: Tensor
    variance: Tensor


def components(evidence: Evidence, groups: Tensor) -> Components:
    """Score the components in which the types of a group change by about one size, and the others not at all.

    `groups` is groups by members, as numbers of types. If they hold the fraction `f` of a gene's reads and change by
    `β`, the bulk changes by `log R`, with `R = 1 + f (e^β - 1)`. To first order in how `f` varies between samples,
    that is `θ = log R + b (member - f)`, with `b = (e^β - 1) / R`.
    """
    fractions, sizes, n = evidence.fractions, SIZES.to(evidence.df.device), groups.shape[1]
    members = torch.nn.functional.one_hot(groups, fractions.shape[1]).float()
    f = fractions[:, groups].sum(2, keepdim=True).clamp(min=1e-9)
    ratio, centred = 1 + f * sizes.expm1(), members.sum(1) - f
    level, b, slope, spread = ratio.log(), sizes.expm1() / ratio, sizes.exp() / ratio, SPREAD * sizes

    # The members depart from the size by `root @ z`, for a normal z that also carries the error of f.
    identity, common = torch.eye(n, device=f.device), torch.full((n, n), 1 / n, device=f.device)
    root = n**0.5 * common + OWN / SPREAD * (identity - common)
    error = ((fractions[:, None] * centred / f).square() * evidence.profile_variance[:, None]).sum(2, keepdim=True)
    scale = (slope * spread).square() + b.square() * error
    # One direction of z changes R, and with it b: it moves θ by `along - c * centred`.
    gradient = fractions[:, groups] @ root
    length = gradient.square().sum(2, keepdim=True).add(1e-24).sqrt()
    along, c = (gradient / length) @ root, b * length

    # θ moves along three directions, whose products with each other and with the data are the same at every size.
    basis = torch.stack([torch.einsum("gnm,nmk->gnk", along, members), centred, torch.ones_like(centred)], 2)
    matrix = evidence.gram.float()
    weighed = (basis.flatten(1, 2) @ matrix[:, :-1]).unflatten(1, (-1, 3))
    products = torch.cat([weighed[..., :-1] @ basis.mT, weighed[..., -1:]], 3)[..., None]
    (aa, ac, a1, ay), (_, cc, c1, cy), (_, _, ones, y1) = (row.unbind(2) for row in products.unbind(2))
    left_c, left_1 = cy - level * c1 - b * cc, y1 - level * ones - b * c1
    gain, left = level * (y1 + left_1) + b * (cy + left_c), ay - level * a1 - b * ac - c * left_c
    curvature, log_determinant = aa - c * (2 * ac - c * cc), torch.zeros_like(gain)
    along, mean, uncertain = along[:, :, None], gain.new_zeros(()), gain.new_zeros(())

    if n > 1:  # The other directions of z leave R as it is, so one rotation makes them independent at every size.
        across = root - (gradient / length)[..., None] * along
        block = across @ matrix[:, groups[:, :, None], groups[:, None]] @ across.mT
        vectors = torch.linalg.eigh(block.detach().nan_to_num()).eigenvectors
        block, across = vectors.mT @ block @ vectors, vectors.mT @ across
        to_members = torch.cat([weighed[..., :-1], matrix[:, None, -1:, :-1].expand(-1, len(groups), -1, -1)], 2)
        to_a, to_c, to_1, to_y = (torch.einsum("gnik,nmk->gnim", to_members, members) @ across.mT).split(1, 2)
        to_left, to_main = to_y - level[..., None] * to_1 - b[..., None] * to_c, to_a - c[..., None] * to_c
        values = block.diagonal(dim1=2, dim2=3)
        growth = 1 + scale[..., None] * values.clamp(min=0)[:, :, None]
        shrunk, log_determinant = scale[..., None] / growth, growth.log().sum(3)
        mode, overlap = to_left * shrunk, to_main * shrunk
        if block.requires_grad:  # These terms are zero. They stand in for the eigenvectors' unstable derivative.
            mode, overlap = (x - x @ (block - values.diag_embed()) * shrunk for x in (mode, overlap))
        gain, left = gain + (mode * to_left).sum(3), left - (mode * to_main).sum(3)
        curvature = curvature - (overlap * to_main).sum(3)
        with torch.no_grad():
            along, mean, uncertain = along - overlap @ across, mode @ across, shrunk @ across.square()

    growth = 1 + scale * curvature.clamp(min=0)
    step = left * scale / growth
    log_likelihood = evidence.log_likelihood((gain + step * left).flatten(1)).view_as(gain)
    log_likelihood = log_likelihood - (log_determinant + growth.log()) / 2
    with torch.no_grad():
        back, prior = (slope * spread.square() / scale)[..., None], root.square().sum(1)
        learned = scale[..., None] * (prior - along.square() / growth[..., None]) - uncertain
        variance = (spread.square()[:, None] * prior - back.square() * learned).clamp(min=1e-8)
        return Components(log_likelihood, sizes[:, None] + back * (mean + step[..., None] * along), variance)


def default_groups(n_types: int, device: torch.device) -> list[Tensor]:
    """Return each type alone, and all together."""
    types = torch.arange(n_types, device=device)
    return [types[:, None], types[None]]


def log_likelihoods(evidence: Evidence, groups: list[Tensor]) -> Tensor:
    """Return genes by components: no response, and then every size for each group in turn."""
    return torch.cat([evidence.unchanged, *(components(evidence, g).log_likelihood.flatten(1) for g in groups)], 1)


def new_cells(evidence: Evidence, unchanged: Tensor, together: Tensor) -> Tensor:
    """Return the likelihoods of a rise that comes from no known type, from those of a change in all types `together`.

    Cells that appear only under treatment bring genes that the reference has hardly read, such as the cell cycle's.
    """
    return torch.lerp(unchanged, together[:, SIZES > 0], evidence.unseen[:, None])
