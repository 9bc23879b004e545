"""Score samples for responses that were not fitted to them: those of the patients' cells, or the user's own."""

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from unbraid.buddi.data._samples import Samples
from unbraid.buddi.data._study import Study, tensor
from unbraid.buddi.mixture._constants import LEVEL
from unbraid.buddi.mixture._describe import PATIENT_COLUMNS
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._replication import MISPLACED
from unbraid.buddi.mixture._sample_fit import fit_responses, genes_for

_SPREAD = 0.25
"""The prior SD of a type's strength about the sample's overall one: nearly all lie within half a response."""

Programme = dict[str, Tensor]
"""For some of the cell types, each gene's log fold change."""


def cell_programmes(study: Study) -> dict[str, Programme]:
    """Return the responses of the reference's patients, in the types that were seen in both conditions."""
    types = study.metadata.cell_types
    return {
        name: {types[k]: tensor(cells.mean[:, k]) for k in np.flatnonzero(cells.compared)}
        for name, cells in study.cell_responses.items()
    }


def score_programmes(
    module: BuDDIModule, cell_types: list[str], samples: Samples, programmes: dict[str, Programme]
) -> pd.DataFrame:
    """Lay out each sample's strength of each type's response, where 0 is the training controls' or cohort's mean."""
    tables = []
    for name, programme in programmes.items():
        scored = torch.tensor([each in programme for each in cell_types] + [False])
        names = [each for each in cell_types if each in programme]
        strength, sd = _fit(module, samples, torch.stack([programme[each] for each in names], 1), scored)
        margin = stats.norm.isf(LEVEL) * sd
        values = torch.stack([strength, strength - margin, strength + margin]).mT.flatten(1).T
        rows = pd.MultiIndex.from_product([[name], names, samples.names], names=PATIENT_COLUMNS[:3])
        tables.append(pd.DataFrame(values.double().numpy(), rows, PATIENT_COLUMNS[3:]).reset_index())
    return pd.concat(tables, ignore_index=True)


def _fit(module: BuDDIModule, samples: Samples, changes: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Return samples by the `scored` types: the strengths of `changes` (genes by those types), and their SDs.

    The other types share a strength for the mean of the changes, or their response would pass for a scored type's.
    Where the bulk barely tells a type's response from the others', its strength leans on the one of all together.
    """
    response = changes.mean(1, keepdim=True).repeat(1, len(scored))
    response[:, scored] = changes
    masks = torch.cat([torch.eye(len(scored), dtype=torch.bool)[scored], ~scored[None]])
    responses = (response[:, None] * masks).to(module.device)
    genes = genes_for(module, responses[:, :-1])
    genes = genes[samples.present[genes]]
    responses = responses[genes]

    def strengths(responses: Tensor) -> tuple[Tensor, Tensor]:
        is_scored = torch.arange(responses.shape[1], device=module.device) < responses.shape[1] - 1
        fit = fit_responses(module, samples.counts(genes), genes, responses, is_scored, tensor(samples.measured), 0)
        return fit.strength[:, :-1], fit.strength_sd[:, :-1]

    own, own_sd = strengths(responses)
    if own.shape[1] == 1:
        return own, own_sd
    overall, overall_sd = strengths(torch.stack([responses[:, :-1].sum(1), responses[:, -1]], 1))
    misfit, misplaced = _systematic_errors(module, genes, responses[:, :-1])
    error = own_sd**2 + misfit + (misplaced * overall) ** 2
    weight = _SPREAD**2 / (_SPREAD**2 + error)
    return overall + weight * (own - overall), (weight * error + ((1 - weight) * overall_sd) ** 2).sqrt()


def _systematic_errors(module: BuDDIModule, genes: np.ndarray, responses: Tensor) -> tuple[Tensor, Tensor]:
    """Return each strength's variance from the latent factors' genes, and its SD for each unit of the others'.

    A factor's part along a response counts as that response, though some of it lies there by chance.
    """
    fractions = module.by_type((module.profiles[genes] + module.usual.log()).softmax(1))
    parts = (fractions[:, None] * responses).sum(2).double().cpu()
    columns = torch.cat([parts, fractions.double().cpu()], 1)
    loadings = module.loadings[genes].double().cpu()
    weights = module.noise[genes, None].rsqrt().double().cpu()
    solver = torch.linalg.pinv(columns * weights) * weights.T
    misfit = solver.square() @ (loadings - columns @ (solver @ loadings)).square().sum(1)
    products = (parts * weights).T @ (parts * weights)
    of_others = products.sum(1) / products.diagonal().clamp(min=1e-12) - 1
    return misfit[: parts.shape[1]].float(), MISPLACED * of_others.float()
