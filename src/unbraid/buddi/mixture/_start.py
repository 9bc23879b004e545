"""Where training starts: the reference's profiles, and equal proportions."""

import numpy as np
import torch

from unbraid.buddi.data._study import Metadata, Study, tensor
from unbraid.buddi.mixture._codes import Codes
from unbraid.buddi.mixture._constants import N_WITHIN
from unbraid.buddi.mixture._module import BuDDIModule


def to_cells(metadata: Metadata) -> torch.Tensor:
    """Return states by types: the cells of each type that a unit of each state's RNA stands for."""
    cells_per_rna = np.diag(metadata.cell_sizes.mean() / metadata.cell_sizes)
    return tensor(cells_per_rna[metadata.type_of_state])


def load_reference(module: BuDDIModule, study: Study) -> None:
    """Put the reference's profiles in a new module."""
    module.profiles[:, :-1] = tensor(np.log(study.profiles.cpm))
    module.profile_variance[:] = tensor(study.profiles.variance)
    module.to_cells[:] = to_cells(study.metadata)
    module.fitted[:] = torch.tensor(study.metadata.genes["selected"].to_numpy())
    genes = np.flatnonzero(study.metadata.genes["selected"])
    for number, reads in enumerate(study.donor_reads):
        module.within[genes, number] = tensor(_directions_of_variation(reads[genes].toarray()))


def _directions_of_variation(reads: np.ndarray) -> np.ndarray:
    """Return the leading directions in which one type's log expression varies, from its `reads` (genes by donors)."""
    directions = np.zeros((len(reads), N_WITHIN))
    reads = reads[:, reads.any(axis=0)]
    if reads.shape[1] <= N_WITHIN + 1:  # The directions would be those of single people.
        return directions
    expected = np.outer(reads.sum(axis=1), reads.sum(axis=0)) / reads.sum()
    # A count of `expected` reads has that much information, so a shallow one is shrunk to no departure.
    departures = np.log((reads + 1) / (expected + 1)) * expected / (expected + 1)
    departures -= departures.mean(axis=1, keepdims=True)
    axes, sizes, _ = np.linalg.svd(departures, full_matrices=False)
    axes *= np.sign((axes**3).sum(axis=0))
    noise = np.mean(sizes[N_WITHIN : reads.shape[1] - 1] ** 2)  # As in probabilistic PCA.
    return axes[:, :N_WITHIN] * np.sqrt((sizes[:N_WITHIN] ** 2 - noise) / (reads.shape[1] - 1))


def new_codes(study: Study) -> Codes:
    """Return the codes of the compared samples, before any training."""
    design = study.design
    depth = study.expression[study.compared] @ study.informative.astype(np.float32) * study.scale[study.compared]
    return Codes(
        tensor(design.matrix),
        torch.from_numpy(design.controls),
        tensor(depth),
        tensor(study.proportions[study.compared]),
        len(study.metadata.states),
    )
