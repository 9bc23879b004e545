"""Tell a chance difference in a latent factor from a response that lies along it."""

import torch
from torch import Tensor

from unbraid.buddi.mixture._codes import Contrast
from unbraid.buddi.mixture._weights import fit_weights


def principal_axes(factors: Tensor) -> Tensor:
    """Return the rotation that makes the columns of `factors` uncorrelated, the strongest first."""
    return torch.linalg.eigh(factors.T @ factors).eigenvectors.flip(1)


def due_to_chance(contrast: Contrast, factors: Tensor) -> Contrast:
    """Keep the part of each factor's difference between the groups that randomisation explains.

    Genes tell the whole difference `a`, in units of its SD under randomisation. It is a standard normal plus a true
    shift, whose prior is a scale mixture fitted over the factors, with one pseudo-observation of no shift. Only the
    first part is adjusted for, and what is uncertain about it widens each gene's error.
    """
    if not factors.shape[1]:
        return contrast
    axes = principal_axes(factors)
    sd = (axes.T @ contrast.chance).norm(dim=1) + 1e-9
    whole = contrast.difference @ axes / sd
    variances = 1 + torch.tensor([0, *(4.0**power for power in range(7))], device=sd.device)
    likelihood = (-(whole[:, None].square() / variances + variances.log()) / 2).softmax(1)
    weights = fit_weights(torch.cat([likelihood, (variances == 1).float()[None]]))
    share = torch.nn.functional.normalize(likelihood * weights, p=1) @ variances.reciprocal()
    return contrast._replace(
        difference=axes @ (share * whole * sd), uncertainty=axes * sd * (1 - share).clamp(min=0).sqrt()
    )
