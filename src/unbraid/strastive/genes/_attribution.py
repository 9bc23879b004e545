"""Which genes the model's prediction rests on, by Integrated Gradients."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from unbraid.strastive._inference import Inference
from unbraid.strastive._module import StrastiveModule
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL, Study

MIN_CELLS = 10
_N_STEPS = 8
_CELLS_AT_ONCE = 64


def attribute(
    inference: Inference,
    study: Study,
    target: Covariate,
    *,
    bends: bool,
    max_cells: int,
    seed: int,
) -> pd.DataFrame:
    """Attribute a target to each gene, in each cell type and over all.

    Gradients are integrated from the mean cell of the same type, so that what merely tells types apart gets nothing.
    A gene's `contribution` is the slope of its cells' attributions on the true target, given the nuisances: the part
    of the predicted change that passes through the gene. If a number's effect `bends`, the predicted bend is
    attributed too, and `attribution` has the size of both. A graph has no value to regress on, so there it is the
    gene's part of the mean squared distance from the type's centre.
    """
    tables = []
    slopes = partial(_slopes, inference, study, target, max_cells, seed)
    if target.kind == "graph":
        contrasts = {"neighbours": slopes(np.ones(1), np.where(study.kept, 1, np.nan))}
    else:
        contrasts = {name: slopes(w, study.exposure(target, w)) for name, w in target.contrasts().items()}
    curved = slopes(np.array([0.0, 1.0]), study.design(target)[:, 1] * target.scale) if bends else {}
    for contrast, by_type in contrasts.items():
        for cell_type, (contribution, direction) in by_type.items():
            bend, bend_direction = curved.get(cell_type, (0 * contribution, direction))
            sign = np.sign(np.where(np.abs(bend) > np.abs(contribution), bend_direction, direction))
            attribution = contribution if target.kind == "graph" else sign * np.hypot(contribution, bend)
            names = {"contrast": contrast, "cell_type": cell_type, "gene": study.cells.features.index}
            tables.append(pd.DataFrame(names | {"attribution": attribution, "contribution": contribution}))
    empty = pd.DataFrame(columns=["contrast", "cell_type", "gene", "attribution", "contribution"])
    return pd.concat(tables) if tables else empty.astype({"attribution": float, "contribution": float})


def _slopes(
    inference: Inference,
    study: Study,
    target: Covariate,
    max_cells: int,
    seed: int,
    weights: np.ndarray,
    exposure: np.ndarray,
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each type: the slope of each gene's attributions on `exposure`, and whether more of it raises the output."""
    module = inference.module
    rng = np.random.default_rng(seed)
    known = ~np.isnan(exposure)
    nuisances = study.nuisances()
    sums = {}
    for cell_type, members in pd.Series(np.flatnonzero(known)).groupby(study.cell_type.to_numpy()[known]):
        rows = np.sort(rng.permutation(members)[:max_cells])
        regressor = exposure[rows]
        if target.kind != "graph":  # The batch's columns add up to an intercept.
            regressor = regressor - nuisances[rows] @ np.linalg.lstsq(nuisances[rows], regressor, rcond=1e-6)[0]
        if len(rows) < MIN_CELLS or np.abs(regressor).max() < 1e-4 * target.scale:
            continue
        x = torch.from_numpy(inference.expression(rows)).to(module.device)
        centre = x.mean(dim=0, keepdim=True)
        gradients = _integrate(partial(_output, module, target, weights, centre), x, centre)
        direction = (gradients * (x - centre)).sum(dim=0).cpu().numpy()
        spread = np.full(len(direction), regressor @ regressor)
        sums[str(cell_type)] = (
            np.stack([regressor @ gradients.cpu().numpy(), spread, direction]) * len(members) / len(rows)
        )
    overall = {ALL: np.sum(list(sums.values()), axis=0)} if sums else {}
    by_type = overall | (sums if study.cell_type_key else {})
    return {name: (covariance / spread, direction) for name, (covariance, spread, direction) in by_type.items()}


def _output(module: StrastiveModule, target: Covariate, weights: np.ndarray, centre: Tensor, x: Tensor) -> Tensor:
    """Return what is attributed: the log odds of a contrast, a number in its own unit, or a squared distance."""
    latent = module.encode(x, "target")
    if target.kind == "graph":
        return (latent - module.encode(centre, "target")).square().sum(dim=1)
    return module.head(target)(latent) @ latent.new_tensor(weights) * target.scale


def _integrate(output: Callable[[Tensor], Tensor], x: Tensor, centre: Tensor) -> Tensor:
    method = IntegratedGradients(output)
    parts = [method.attribute(part, centre, n_steps=_N_STEPS).detach().float() for part in x.split(_CELLS_AT_ONCE)]
    return torch.cat(parts)
