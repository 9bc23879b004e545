"""Expression profiles, composed from proportions, a sample, a condition and a technology."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unbraid._runtime._checks import InputError
from unbraid.buddi._results import Description
from unbraid.buddi.data._study import Metadata, tensor
from unbraid.buddi.mixture._constants import N_WITHIN
from unbraid.buddi.mixture._describe import MixtureDescription, cell_sizes
from unbraid.buddi.mixture._module import BuDDIModule, log_counts
from unbraid.buddi.mixture._sample_fit import response_terms
from unbraid.buddi.mixture._summary import MixtureFindings


class _Departure(NamedTuple):
    """How a sample departs from the average control, in logs."""

    states: Tensor
    """Its proportions of cells."""
    within: Tensor
    response: Tensor
    shared: Tensor
    """In all types alike."""


@dataclass(frozen=True)
class MixtureComposer:
    """Composes from the mixture model, for the genes that the reference measured."""

    module: BuDDIModule
    metadata: Metadata
    findings: MixtureFindings

    @property
    def genes(self) -> np.ndarray:
        """The numbers of the genes that can be composed."""
        return np.flatnonzero(self.metadata.genes["measured"])

    @torch.no_grad()
    def compose(
        self, proportions: Tensor, sample: tuple[Description, int] | None, effects: Tensor | None, technology: int
    ) -> tuple[Tensor, Tensor]:
        """Return a profile for each row of `proportions` (of types, then unknown), and its specificity.

        Profiles are CPM of the average control. Without `effects`, a sample responds with its own strengths.
        """
        module, device = self.module, self.module.device
        genes, states = torch.from_numpy(self.genes).to(device), self.findings.state_proportions.to(device)
        if proportions[:, -1].any() and not module.unknown_size > 0:
            raise InputError("The model found no unknown cells, so it has no profile for them.")
        own = self._average(states) if sample is None else self._sample(*sample, genes)
        if effects is not None:
            own = own._replace(response=(effects.to(device) @ module.response[genes, : module.n_effects])[:, None])

        def mix(states: Tensor, change: Tensor | None) -> Tensor:
            within_type = states / module.by_type(states)[module.type_of_state]
            amounts = proportions.to(device)[:, module.type_of_state] * within_type * sizes
            amounts[:, -1] /= module.unknown_size.clamp(min=1e-9)
            parts = module.parts(genes, torch.zeros_like(states), change)[:, 0]
            return amounts @ parts.T * (module.platform[genes] * (technology > 0)).exp()

        sizes = cell_sizes(self.metadata).to(device)
        control, profiles = mix(states, None), mix(own.states, own.within + own.response)
        specific = (profiles / control.clamp(min=1e-30)).clamp(min=1e-30).log().abs()
        profiles = 1e6 * profiles * own.shared.exp() / control.sum(1, keepdim=True)
        return profiles.cpu(), (specific / (specific + own.shared.abs()).clamp(min=1e-30)).cpu()

    def _average(self, states: Tensor) -> _Departure:
        nothing = states.new_zeros(len(self.genes), 1, self.module.response.shape[2])
        return _Departure(states, nothing, nothing, nothing[:, 0, 0])

    def _sample(self, description: Description, row: int, genes: Tensor) -> _Departure:
        module, device = self.module, genes.device
        effects = tensor(np.nan_to_num(description.effects[row])).to(device)
        if not isinstance(description, MixtureDescription):  # Stored in a file of format 1.
            response = (effects @ module.response[genes, : module.n_effects])[:, None]
            shared = description.codes["departure"][row].to(device)[genes]
            return self._average(self.findings.state_proportions.to(device))._replace(response=response, shared=shared)
        fit, samples = description.fit, description.samples
        log_proportions, within, strength, technology = (part[row : row + 1].to(device) for part in fit[:4])
        contrasts, types = response_terms(module, list(range(module.n_effects)))
        response = (strength[0] @ (module.response[genes][:, contrasts] * types))[:, None]
        within = module.within_change(genes, within.view(1, -1, N_WITHIN))
        log_mean = module.parts(genes, log_proportions, within + response).sum((1, 2)).log()
        # A change in the bulk that belongs to no type is in none of their profiles.
        log_mean += technology[0] * module.platform[genes] + module.unassigned[genes] @ effects
        expected, counts = log_mean.exp().clamp(min=1e-3), samples.counts(self.genes, slice(row, row + 1))[0]
        residuals = log_counts(counts.to(device), expected) - expected.log()
        variance = module.noise[genes] + module.loadings[genes].square().sum(1)
        biological = variance / (variance + module.counting / expected)
        states = log_proportions[0].softmax(0) / cell_sizes(self.metadata).to(device)
        present = torch.from_numpy(samples.present[self.genes]).to(device)
        return _Departure(states.clamp(min=1e-30), within, response, present * biological * residuals)
