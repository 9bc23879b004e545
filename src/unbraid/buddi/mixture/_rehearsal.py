"""Plant a response in a copy of the user's study."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unbraid.buddi.data._study import Study, tensor
from unbraid.buddi.mixture._constants import LEVEL
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._sample_fit import SampleFit

_EXPRESSED_GENES = 5000
_SHARE_UP = 0.7


def draw_response(study: Study, responder: int, n_genes: int, log2fc: float, rng: np.random.Generator) -> Tensor:
    """Return genes by types: log fold changes for some of one type's best-expressed genes."""
    level = study.profiles.cpm[:, study.metadata.type_of_state == responder].mean(axis=1) * study.informative
    expressed = np.argsort(-level, kind="stable")[: min(_EXPRESSED_GENES, study.informative.sum())]
    planted = rng.choice(expressed, min(n_genes, len(expressed) // 4), replace=False)
    response = torch.zeros(len(level), len(study.metadata.cell_types) + 1)
    response[planted, responder] = tensor(np.where(rng.random(len(planted)) < _SHARE_UP, 1, -1) * log2fc * math.log(2))
    return response


@torch.no_grad()
def plant(
    module: BuDDIModule, study: Study, fit: SampleFit, effect: int, response: Tensor, rng: np.random.Generator
) -> Study:
    """Mix the compared samples anew, with `response` in place of the one that they have.

    The mixtures keep the design, the fitted proportions and the control profiles. The noise is the study's own
    residuals, with each subject's sign drawn at random, so it keeps its size and its correlation between genes.
    """
    device, genes = module.device, np.flatnonzero(study.metadata.genes["measured"] & study.metadata.genes["has_reads"])
    n, n_terms = (matrix := tensor(study.design.matrix)).shape
    flips = tensor(
        rng.choice([-1, 1], study.design.subjects.max() + 1)[study.design.subjects] * math.sqrt(n / (n - n_terms))
    )
    log_proportions = fit.log_proportions.to(device)
    effects, expression = tensor(study.design.effects).to(device), study.expression.copy()
    for block in np.array_split(genes, -(-len(genes) * n // 1_000_000)):
        numbers = torch.from_numpy(block).to(device)
        changes = (
            effects @ module.response[numbers, : module.n_effects],
            effects[:, effect, None] * response[block, None].to(device),
        )
        old, new = (
            module.parts(numbers, log_proportions, change).sum(2).T * module.platform[numbers].exp()
            for change in changes
        )
        residuals = study.counts(study.compared, block).log1p() - old.log1p().cpu()
        residuals -= matrix @ (torch.linalg.pinv(matrix) @ residuals)
        counts = (new.log1p().cpu() + flips[:, None] * residuals).expm1().clamp(min=0).numpy()
        expression[np.ix_(study.compared, block)] = counts / study.scale[study.compared, None]
    return replace(study, expression=expression)


def judge(
    verdicts: pd.DataFrame, responses: pd.DataFrame, contrast: str, responder: str, planted: pd.Series
) -> dict[str, object]:
    """Compare what a fit found with the `planted` changes of the `responder`'s genes."""
    named = verdicts[verdicts["contrast"] == contrast].set_index("cell_type")["responded"]
    calls = responses[
        (responses["contrast"] == contrast) & (responses["q"] < LEVEL) & responses["cell_type"].isin(named.index)
    ]
    right = (calls["cell_type"] == responder) & (calls["log2fc"] * planted[calls["gene"]].to_numpy() > 0)
    return {
        "responded": named[responder],
        "n_planted": np.count_nonzero(planted),
        "power": right.sum() / np.count_nonzero(planted),
        "false_calls": (~right).sum() / max(len(calls), 1),
        "other_types_named": int((named.drop(responder) == "yes").sum()),
    }
