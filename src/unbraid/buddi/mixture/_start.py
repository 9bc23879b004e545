"""Where training starts. For the mixture that is the reference, with equal proportions and no factors."""

import math

import numpy as np
import torch
from scipy import stats

from unbraid.buddi.data._study import Metadata, Study, tensor
from unbraid.buddi.mixture._codes import Codes
from unbraid.buddi.mixture._constants import N_WITHIN, TAIL_DF
from unbraid.buddi.mixture._module import BuDDIModule


def count_factors(study: Study, most: int) -> int:
    """Return as many latent factors as the residuals can identify (Ledermann's bound), up to `most`."""
    spare = max(len(study.compared) - study.design.matrix.shape[1], 0)
    return min(most, int((2 * spare + 1 - math.sqrt(8 * spare + 1)) / 2))


def to_cells(metadata: Metadata) -> torch.Tensor:
    """Return states by types: the cells of each type that a unit of each state's RNA stands for."""
    return tensor(
        (np.eye(len(metadata.cell_types)) * metadata.cell_sizes.mean() / metadata.cell_sizes)[metadata.type_of_state]
    )


@torch.no_grad()
def load_reference(module: BuDDIModule, study: Study) -> None:
    """Put the reference's profiles in a new module. The prior profile of unknown cells is the median state's."""
    log_cpm, fitted = tensor(np.log(study.profiles.cpm)), torch.tensor(study.metadata.genes["selected"].to_numpy())
    module.reference[:] = torch.cat([log_cpm, log_cpm.median(1, keepdim=True).values], 1)
    module.reference_variance[:], module.to_cells[:] = tensor(study.profiles.variance), to_cells(study.metadata)
    between_states = (log_cpm - log_cpm.roll(1, 1))[torch.from_numpy(study.informative)].abs().median()
    module.type_scale.fill_(float(between_states) / stats.t.ppf(0.75, TAIL_DF) / math.sqrt(2))
    module.unseen[:] = tensor(1 / (1 + study.profiles.counts.max(axis=1)))
    module.markers[:], module.fitted[:] = torch.tensor(study.markers), fitted
    traits = torch.stack([log_cpm.logsumexp(1), log_cpm.amax(1) - log_cpm.median(1).values], 1)
    module.traits[:] = ((traits - traits[fitted].mean(0)) / (traits[fitted].std(0) + 1e-6)).clamp(-3, 3)
    module.within[fitted] = torch.randn(int(fitted.sum()), len(study.metadata.cell_types), N_WITHIN) / 100


def new_codes(module: BuDDIModule, study: Study, n_factors: int) -> Codes:
    """Return the codes of the training rows, before any training."""
    genes, design = np.flatnonzero(study.metadata.genes["selected"]), study.design
    logs = study.counts(study.compared, genes).log1p()
    level = logs.mean(0)
    depth = (logs - level).median(1).values + (level - module.reference.cpu()[genes].exp().mean(1).log()).median()
    return Codes(
        tensor(design.effects),
        tensor(design.covariates),
        torch.tensor(design.subjects),
        torch.tensor(design.units),
        depth,
        tensor(study.proportions[study.compared]),
        n_states=len(study.metadata.states),
        n_factors=n_factors,
        n_pseudobulks=int(study.is_reference.sum()),
        genes_per_marker=float((study.informative & ~study.markers).sum() / study.markers.sum()),
    )
