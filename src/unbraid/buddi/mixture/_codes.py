"""The training samples' latent variables. They describe people, so they are never saved with the module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unbraid.buddi.mixture._constants import MEASURED_CELLS, N_WITHIN


class Contrast(NamedTuple):
    """One effect of the design, as the likelihood needs it."""

    column: Tensor
    """Each sample's value of the effect."""
    strength: Tensor
    """The column, times how strongly each sample responds."""
    others: Tensor
    """Samples by the design's other effects."""
    difference: Tensor
    """How far each latent factor moves with the column."""
    uncertainty: Tensor
    """Factors by any number: a root of the covariance of `difference`."""
    chance: Tensor
    """Likewise, for the differences that randomisation alone would give."""
    baseline: Tensor | None = None
    """Genes by types: how the state that the effect starts from differs from the control."""


class Codes(nn.Module):
    """Each training row's proportions and codes, beside the design that constrains them.

    Parameters
    ----------
    effects, covariates
        Samples by the columns of the design.
    subjects, units
        An integer for each sample's subject, and for its subject and condition.
    depth
        A first guess at each sample's log scale.
    measured
        Samples by types: measured proportions of cells, or NaN.
    n_states, n_factors, n_pseudobulks
        The reference's states, the latent factors, and the pseudobulks.
    genes_per_marker
        How many other well-read genes there are for each marker.
    """

    effects: Tensor
    covariates: Tensor
    subjects: Tensor
    units: Tensor
    depth: Tensor
    measured: Tensor
    matrix: Tensor
    solver: Tensor

    def __init__(
        self,
        effects: Tensor,
        covariates: Tensor,
        subjects: Tensor,
        units: Tensor,
        depth: Tensor,
        measured: Tensor,
        *,
        n_states: int,
        n_factors: int,
        n_pseudobulks: int,
        genes_per_marker: float,
    ) -> None:
        super().__init__()
        self.genes_per_marker = genes_per_marker
        (n, n_effects), n_types = effects.shape, measured.shape[1]
        matrix = torch.cat([torch.ones(n, 1), effects, covariates], 1)
        given = {"effects": effects, "covariates": covariates, "subjects": subjects, "units": units, "depth": depth}
        given |= {"measured": measured, "matrix": matrix, "solver": torch.linalg.pinv(matrix)}
        for name, value in given.items():
            self.register_buffer(name, value, persistent=False)
        # What all samples or a whole group share has its own parameter, or Adam would find it only slowly.
        # Unknown cells start rare, or they would take the place of the type that is most like the median one.
        self.level = nn.Parameter(torch.cat([torch.zeros(n_states), torch.tensor([-4.0])]))
        self.shift = nn.Parameter(torch.zeros(n_effects, n_states + 1))
        self.own = nn.Parameter(torch.zeros(n, n_states + 1))
        self.scale = nn.Parameter(torch.zeros(n))
        self.noise = nn.Parameter(torch.zeros(n))
        self.slack = nn.Parameter(torch.randn(n, n_factors) / 20)
        self.difference = nn.Parameter(torch.zeros(n_effects, n_factors))
        self.pseudobulks = nn.Parameter(torch.zeros(n_pseudobulks, n_types, N_WITHIN))

    @property
    def groups(self) -> list[Tensor]:
        """The groupings whose samples share a random intercept: the samples' units, then their subjects."""
        of_units = self.units.new_zeros(int(self.units.max()) + 1).scatter_(0, self.units, self.subjects)
        if len(of_units) == len(self.units):
            return [self.subjects] if self.subjects.max() + 1 < len(of_units) else []
        return [self.units, of_units] if of_units.max() + 1 < len(of_units) else [self.units]

    def proportions(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log proportions of RNA among the reference's states, and the log odds of unknown cells.

        Last come the proportions again, with a gradient only for how they shift with the design. It is weighted up,
        because a batch has as many markers as other genes.

        Missing cells vary between samples at least as much as known ones. What is the same in every sample cannot
        be told from the platform, and this leaves it there.
        """
        effects = self.effects - self.effects.mean(0)
        own = self.level + self.own - self.own.mean(0) - effects @ (self.solver[1 : 1 + effects.shape[1]] @ self.own)
        shift = effects @ self.shift
        known, unknown = (own + shift - self.level).tensor_split([-1], 1)
        known, usual = known.detach(), self.level[:-1].detach().softmax(0)
        variance = (known - (known @ usual)[:, None]).square().mean(0) @ usual
        unknown = unknown * ((variance + 1e-4) / (unknown.square().mean() + 1e-4)).clamp(min=1).sqrt()
        weighted = torch.lerp(shift.detach(), shift, self.genes_per_marker)
        free, shifting = (logits[:, :-1].log_softmax(1) for logits in (own + shift, own.detach() + weighted))
        return free, self.level[-1] + unknown, shifting

    def apart_from_design(self, codes: Tensor) -> Tensor:
        """Take the design out of `codes`, or they would absorb the response."""
        return codes - self.matrix @ (self.solver @ codes)

    def contrast(self, effect: int, baseline: int | None = None) -> Contrast:
        """Describe an effect or, given another as its `baseline`, the difference between the two."""
        effects, weights = self.effects.clone(), self.solver[1 + effect]
        factors = self.apart_from_design(self.slack).detach()
        differences = (
            self.difference
            * torch.stack([self._chance(factors, w).norm(dim=1) for w in self.solver[1:]])[: len(self.difference)]
        )
        difference = differences[effect]
        if baseline is not None:
            effects[:, baseline] += effects[:, effect]
            weights, difference = weights - self.solver[1 + baseline], difference - differences[baseline]
        column, others = effects[:, effect], effects[:, torch.arange(effects.shape[1]) != effect]
        chance = self._chance(factors, weights)
        return Contrast(column, column, others, difference, chance[:, :0], chance)

    def _chance(self, factors: Tensor, weights: Tensor) -> Tensor:
        """Return a root of the sandwich covariance, over subjects, of the factors' coefficients on an effect."""
        n, n_terms = self.matrix.shape
        n_subjects = int(self.subjects.max()) + 1
        sums = factors.new_zeros(n_subjects, factors.shape[1]).index_add(0, self.subjects, factors * weights[:, None])
        correction = n_subjects / max(n_subjects - 1, 1) * (n - 1) / max(n - n_terms, 1)
        return torch.linalg.qr(sums, mode="r").R.T * correction**0.5


def measured_cells(log_proportions: Tensor, to_cells: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Return the counts of cells that measured proportions stand for, and the model's proportions of the same types.

    `to_cells` is states by types, and turns RNA into cells. The counts are multinomial, and zero if not measured.
    """
    known = ~measured.isnan()
    cells = (log_proportions.exp() @ to_cells) * known
    counts = MEASURED_CELLS * nn.functional.normalize(measured.nan_to_num(), p=1)
    return counts, nn.functional.normalize(cells, p=1)
