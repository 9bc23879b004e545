"""Decoded expression, and moving cells to another value of a target."""

import numpy as np
import pandas as pd
import torch

from unbraid._core._checks import InputError, examples
from unbraid.strastive._cells import CHUNK_SIZE
from unbraid.strastive._covariates import Covariate
from unbraid.strastive._module import StrastiveModule
from unbraid.strastive._study import Study


def latent_slopes(study: Study, rows: np.ndarray, latent: np.ndarray) -> dict[str, np.ndarray]:
    """Regress the target space of `rows` on each target's design, with the other covariates held fixed."""
    covariates = study.labelled("target") + study.labelled("background")
    designs = [pd.DataFrame(study.design(covariate)[rows]) for covariate in covariates]
    slopes = {}
    for i, target in enumerate(study.labelled("target")):
        known = designs[i][0].notna().to_numpy()
        table = pd.concat([designs[i], *designs[:i], *designs[i + 1 :]], axis=1, ignore_index=True)[known].astype(float)
        centred = (table - table.mean()).fillna(0).to_numpy()
        slopes[target.name] = np.linalg.lstsq(centred, latent[known], rcond=1e-6)[0][: target.width]
    return slopes


def latent_shift(
    target: Covariate, value: str | float, truth: pd.DataFrame, predictions: pd.DataFrame, slopes: np.ndarray
) -> np.ndarray:
    """Find the step that takes each cell to `value` from its own label or, lacking one, from its prediction."""
    goal = target.design(target.read(pd.Series([value])))
    if np.isnan(goal).any() or (isinstance(value, str) and not target.levels):
        raise InputError(
            f"{value!r} is not a value of {target.name!r}. Give {examples(target.levels, 10) or 'a number'}."
        )
    start = (predictions[target.score_columns].to_numpy() - target.mean) / target.scale
    if target.name in truth:
        own = target.design(truth[target.name])
        start = np.where(np.isnan(own), start, own)
    return (goal - start) @ slopes


@torch.inference_mode()
def decode(
    module: StrastiveModule, latents: dict[str, np.ndarray], batches: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Each feature's expected share of its modality's counts, for the chosen `columns`."""
    sizes = module.normaliser.block_sizes
    arrays = (latents["target"], latents["background"], batches, np.ones((len(batches), len(sizes))))
    parts = []
    for chunk in zip(*(torch.tensor(array, dtype=torch.float32).split(CHUNK_SIZE) for array in arrays), strict=True):
        log_mean, dropout_logits = module.output(**module.generative(*(tensor.to(module.device) for tensor in chunk)))
        mean = log_mean.exp()
        if dropout_logits is not None:
            # The decoder is free to lower a gene through its dropout, so that is part of the expression.
            mean = mean * torch.sigmoid(-dropout_logits)
        shares = torch.cat([block / block.sum(dim=1, keepdim=True) for block in mean.split(sizes, dim=1)], dim=1)
        parts.append(shares.cpu().numpy()[:, columns])
    return np.vstack(parts)
