"""Which genes the model's prediction rests on, by Integrated Gradients."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from unbraid.strastive._covariates import Covariate
from unbraid.strastive._module import StrastiveModule
from unbraid.strastive._study import Study

MIN_CELLS = 10
_N_STEPS = 8
_CELLS_AT_ONCE = 64


def attribute(
    module: StrastiveModule,
    study: Study,
    target: Covariate,
    inputs: Callable[[np.ndarray], np.ndarray],
    *,
    max_cells: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Attribute a target to each gene, in each cell type and over all.

    Gradients are integrated from the mean cell of the same type, so that what merely tells types apart
    gets nothing. A gene's `contribution` is the slope of its cells' attributions on the true target:
    the part of the predicted change that passes through the gene. A graph has no value to regress on,
    so there it is the gene's part of the mean squared distance from the type's centre.
    """
    tables = []
    for contrast, weights in ({"neighbours": np.ones(1)} if target.kind == "graph" else target.contrasts()).items():
        exposure = np.ones(len(study.cells)) if target.kind == "graph" else study.exposure(target, weights)
        groups = pd.Series(np.flatnonzero(~np.isnan(exposure))).groupby(study.cell_type.to_numpy()[~np.isnan(exposure)])
        sums = {}
        for cell_type, members in groups:
            rows = np.sort(rng.permutation(members)[:max_cells])
            if len(rows) < MIN_CELLS or (target.kind != "graph" and np.ptp(exposure[rows]) == 0):
                continue
            x = torch.from_numpy(inputs(rows)).to(module.device)
            centre = x.mean(dim=0, keepdim=True)
            gradients = _integrate(partial(_output, module, target, weights, centre), x, centre)
            regressor = exposure[rows] - (0 if target.kind == "graph" else exposure[rows].mean())
            direction = (gradients * (x - centre)).sum(dim=0).cpu().numpy()
            spread = np.full(len(direction), regressor @ regressor)
            sums[cell_type] = (
                np.stack([regressor @ gradients.cpu().numpy(), spread, direction]) * len(members) / len(rows)
            )
        if sums:
            overall = {"all": np.sum(list(sums.values()), axis=0)}
            for cell_type, (covariance, spread, direction) in (overall | (sums if study.cell_type_key else {})).items():
                contribution = covariance / spread
                attribution = contribution if target.kind == "graph" else np.sign(direction) * np.abs(contribution)
                names = {"contrast": contrast, "cell_type": cell_type, "gene": study.cells.features.index}
                tables.append(pd.DataFrame(names | {"attribution": attribution, "contribution": contribution}))
    return (
        pd.concat(tables)
        if tables
        else pd.DataFrame(columns=["contrast", "cell_type", "gene", "attribution", "contribution"])
    )


def _output(module: StrastiveModule, target: Covariate, weights: np.ndarray, centre: Tensor, x: Tensor) -> Tensor:
    """Return what is attributed: the log odds of a contrast, a number in its own unit, or a squared distance."""
    latent = module.encode(x, "target")
    if target.kind == "graph":
        return (latent - module.encode(centre, "target")).square().sum(dim=1)
    return module.heads[module.covariates.index(target)](latent) @ latent.new_tensor(weights) * target.scale


def _integrate(output: Callable[[Tensor], Tensor], x: Tensor, centre: Tensor) -> Tensor:
    method = IntegratedGradients(output)
    parts = [method.attribute(part, centre, n_steps=_N_STEPS).detach().float() for part in x.split(_CELLS_AT_ONCE)]
    return torch.cat(parts)
