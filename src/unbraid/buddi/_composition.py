"""Shares of cells with their intervals, and the test of composition."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unbraid.buddi._cohort import Noise, regress
from unbraid.buddi._design import Design
from unbraid.buddi._shares import SampleFit
from unbraid.buddi._tables import t_test_columns

COMPOSITION_COLUMNS = ["contrast", "cell_type", "log2fc", "lower", "upper", "p", "q"]
_DRAWS = 400
_SIZE_SD = 0.08
"""How far a type's RNA per cell in the bulk may lie from the reference's, on the log scale."""
_SHIFT_SD = 0.04
"""The error of a log share that goes with a condition, where a response can pass for a change in numbers."""
_SMALL_SHARE = 0.005


def with_unknown(sizes: Tensor) -> Tensor:
    """Give the unknown the RNA per cell of the median type."""
    return torch.cat([sizes, sizes.quantile(0.5)[None]])


def to_proportions(shares: Tensor, sizes: Tensor) -> Tensor:
    """Divide shares of RNA by the types' sizes, and scale to one."""
    return torch.nn.functional.normalize(shares / sizes[: shares.shape[-1]], p=1, dim=-1)


def share_intervals(fit: SampleFit, level_covariance: Tensor, sizes: Tensor) -> Tensor:
    """Return lower and upper 90% bounds, from each sample's own error and the error that all samples share."""
    n_types = fit.shares.shape[1]
    own, common = torch.randn(2, _DRAWS, n_types, generator=torch.Generator().manual_seed(0)).double()
    level = common @ torch.linalg.cholesky(level_covariance.double() + _SIZE_SD**2 * torch.eye(n_types)).T
    variances, axes = torch.linalg.eigh(fit.covariance.double())
    root = axes * variances.clamp(min=0).sqrt()[:, None] @ axes.mT
    draws = to_proportions((fit.shares[:, None] + own @ root).clamp(min=0) * level.exp(), sizes)
    lower, upper = torch.from_numpy(np.quantile(draws.numpy(), [0.05, 0.95], axis=1)).float()
    estimate = to_proportions(fit.shares, sizes)
    return torch.stack([lower.minimum(estimate), upper.maximum(estimate)])


def compare_composition(
    name: str, proportions: Tensor, types: Sequence[str], design: Design, effect: int, unit: float
) -> pd.DataFrame:
    """Test each type's log share along one effect of a design, by a t-test with subjects as the unit."""
    noise = Noise(design, torch.ones(len(proportions)))
    free, column = noise.contrast(effect, 1 + noise.load)
    change, error = regress((proportions + _SMALL_SHARE).log().T @ free.T, column)
    columns = t_test_columns(change, (error.square() + _SHIFT_SD**2).sqrt(), len(column) - 1, unit)
    return pd.DataFrame({"contrast": name, "cell_type": types, **columns})
