"""Undoing the shrinkage of predicted numbers."""

import numpy as np
import pandas as pd
import torch

from unbraid.strastive._module import StrastiveModule
from unbraid.strastive.data._study import Study

MAX_STRETCH = 2.0
_CALIBRATED = 1e-6


@torch.no_grad()
def calibrate_heads(module: StrastiveModule, study: Study, rows: np.ndarray, latent: np.ndarray) -> None:
    """Rescale each continuous target's head to fit the donors of `rows`, whose target space is `latent`.

    A head fitted to single cells hedges against their noise, and that shrinkage is needless once a donor's cells are
    averaged. Training donors flatter the model, so the stretch is limited.
    """
    for covariate in module.targets:
        if not covariate.levels:
            head = module.head(covariate)
            predicted = head(torch.from_numpy(latent).to(module.device))[:, 0].cpu().numpy()
            keys = [study.donor.to_numpy()[rows], study.design(covariate)[rows, 0]]
            means = pd.Series(predicted, dtype=float).groupby(keys).mean()
            x = means.to_numpy()
            y = means.index.get_level_values(1).to_numpy(float)
            # The weights of a checkpoint come calibrated, and must not be stretched a second time.
            if len(x) > 1 and x.std() > 0 and abs(x.mean() - y.mean()) > _CALIBRATED:
                stretch = float(np.clip(np.cov(x, y)[0, 1] / x.var(ddof=1), 1, MAX_STRETCH))
                weight, bias = head.parameters()
                weight[0].mul_(stretch)
                bias[0].sub_(x.mean()).mul_(stretch).add_(y.mean())
