"""Expression profiles, composed from proportions, a sample, a condition and a technology."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from unbraid._runtime._checks import InputError, examples
from unbraid.buddi._constants import N_WITHIN
from unbraid.buddi._dense import DenseModule
from unbraid.buddi._module import BuDDIModule, log_counts
from unbraid.buddi.data._design import Coding
from unbraid.buddi.data._study import Metadata, tensor
from unbraid.buddi.inference._description import Description, cell_sizes
from unbraid.buddi.inference._findings import Findings
from unbraid.buddi.inference._samples import response_terms

Condition = str | float | Mapping[str, str | float]


def encode_condition(coding: Coding, condition: Condition) -> Tensor:
    """Return the effects of a level, of a value of a trend, or of a mapping from columns to levels."""
    if coding.condition_key is None:
        raise InputError("This model compares no conditions, so it cannot compose one.")
    given = dict(condition) if isinstance(condition, Mapping) else {coding.condition_key: condition}
    first_modifier = {coding.interaction_key: coding.modifiers[0]} if coding.interaction_key else {}
    effects = coding.encode(pd.DataFrame([first_modifier | given]))[0]
    if np.isnan(effects).any():
        levels = examples(dict.fromkeys([coding.control, *coding.levels, *coding.modifiers]), 20)
        raise InputError(f"The model has no response for that condition. It knows {levels}.")
    return tensor(effects)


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
    findings: Findings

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
        module, fit, samples, device = self.module, description.fit, description.samples, genes.device
        effects = tensor(np.nan_to_num(description.effects[row])).to(device)
        if fit is None or samples is None:
            response = (effects @ module.response[genes, : module.n_effects])[:, None]
            shared = description.codes["departure"][row].to(device)[genes]
            return self._average(self.findings.state_proportions.to(device))._replace(response=response, shared=shared)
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
        biological = variance / (variance + module.log_scale["counting"].exp() / expected)
        states = log_proportions[0].softmax(0) / cell_sizes(self.metadata).to(device)
        present = torch.from_numpy(samples.present[self.genes]).to(device)
        return _Departure(states.clamp(min=1e-30), within, response, present * biological * residuals)


@dataclass(frozen=True)
class DenseComposer:
    """Composes from the dense decoder, for the selected genes."""

    module: DenseModule
    metadata: Metadata
    findings: Findings

    @property
    def genes(self) -> np.ndarray:
        """The numbers of the genes that can be composed."""
        return np.flatnonzero(self.metadata.genes["selected"])

    @torch.no_grad()
    def compose(
        self, proportions: Tensor, sample: tuple[Description, int] | None, effects: Tensor | None, technology: int
    ) -> tuple[Tensor, None]:
        """Return a profile for each row of `proportions`, from the sample's codes and the classes' mean codes."""
        if proportions[:, -1].any():
            raise InputError("The dense decoder has no profile for unknown cells.")
        means = self.findings.mean_codes
        codes = {
            space: means[space][0] if sample is None else sample[0].codes[space][sample[1]]
            for space in ("sample", "slack")
        }
        codes["technology"] = means["technology"][technology]
        if "perturbation" in means:
            if effects is None:
                effects = torch.zeros(1) if sample is None else tensor(np.nan_to_num(sample[0].effects[sample[1]]))
            codes["perturbation"] = means["perturbation"][
                (tensor(self.metadata.condition_effects) - effects).norm(dim=1).argmin()
            ]
        repeated = {space: code.expand(len(proportions), -1) for space, code in codes.items()}
        scaled = self.module.generative(nn.functional.normalize(proportions[:, :-1], p=1), repeated)["mean"]
        return (scaled * self.module.span + self.module.low).cpu(), None

    def responses(self, description: Description) -> pd.DataFrame:
        """Compare the pure profiles under each effect and under the control, averaged over samples."""
        metadata = self.metadata
        names, pure = metadata.coding.names, torch.eye(len(metadata.cell_types) + 1)[:-1]

        def logs(effects: Tensor) -> Tensor:
            samples = ((description, row) for row in range(len(description.names)))
            total = sum((self.compose(pure, sample, effects, -1)[0] + 1).log2() for sample in samples)
            return torch.as_tensor(total).flatten() / len(description.names) / metadata.coding.unit

        control = logs(torch.zeros(len(names)))
        rows = [names, metadata.cell_types, metadata.genes.index[self.genes]]
        changes = torch.cat([torch.empty(0), *(logs(effects) - control for effects in torch.eye(len(names)))])
        table = pd.DataFrame(
            {"log2fc": changes.numpy()}, pd.MultiIndex.from_product(rows, names=["contrast", "cell_type", "gene"])
        )
        return table.assign(lower=np.nan, upper=np.nan, q=np.nan).reset_index()
