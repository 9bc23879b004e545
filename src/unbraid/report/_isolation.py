"""StrastiveVI's report."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid import pl
from unbraid.report._page import Q, as_image, require_free, write_page

if TYPE_CHECKING:
    from unbraid.strastive import StrastiveVI
    from unbraid.strastive._covariates import Covariate
    from unbraid.strastive._evaluation import Evaluation

_MAX_DRAWN_CELLS, _MAX_DRAWN_CONTRASTS = 10_000, 4
_CHANCE = {"r": 0.0, "auc": 0.5}
_RIVAL_SHARE = 0.5
"""Depth is named as a rival if it gets this share of the way from chance to the model's score."""


def isolation(
    model: StrastiveVI,
    path: str | PathLike[str],
    *,
    evaluation: Evaluation | None = None,
    genes: pd.DataFrame | None = None,
    dropped: pd.DataFrame | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report of a StrastiveVI model, and return its path.

    Parameters
    ----------
    model
        Trained, and with its training data.
    path
        The HTML file to write.
    evaluation, genes
        The results of the model's `evaluate` and `rank_genes`, to save computing them again.
    dropped
        Each `gene` that was left out, with its `reason`. By default, the data's genes that the model lacks.
    settings
        Anything else that the page should record, such as the name of the input file.
    overwrite
        Replace a file that is already there.
    """
    path, study = require_free(path, overwrite), model._own_study()
    evaluation = model.evaluate() if evaluation is None else evaluation
    genes = model.rank_genes() if genes is None else genes
    if dropped is None:
        absent = study.cells.rna.var_names.difference(model.genes, sort=False)
        dropped = pd.DataFrame({"gene": absent, "reason": "not among the genes given at setup"})
    donors = model.predict_donors(out_of_fold=model._out_of_fold is not None)
    cells = pd.DataFrame({"split": model._split, "donor": study.donor.to_numpy()})
    surest = genes.assign(per_type=genes["cell_type"] != "all").sort_values(["per_type", "q"], kind="stable")
    return write_page(
        "isolation.html",
        path,
        {**(settings or {}), **model._architecture, **model._training_options, "seed": model.seed},
        seed=model.seed,
        roles=study.roles,
        likelihood=model._architecture["gene_likelihood"],
        n_cells=len(cells),
        n_donors=cells["donor"].nunique(),
        n_genes=len(model.genes),
        n_proteins=len(model._features) - len(model.genes),
        n_folds=donors["fold"].nunique() if "fold" in donors else 0,
        covariates=[(c, int(study.values[c.name].isna().sum()) if c.kind != "graph" else 0) for c in study.covariates],
        split=cells.groupby("split")["donor"].agg(cells="size", donors="nunique").reset_index(),
        confounders=model.confounders,
        dropped=dropped,
        donors=donors,
        genes=surest.drop(columns=["per_type", "contribution", "p_value"]),
        scores=evaluation.scores.reset_index(),
        targets=[
            _target(target, evaluation.targets[target.name], donors, genes[genes["target"] == target.name])
            for target in study.covariates
            if target.space == "target"
        ],
        figures={
            "training": as_image(pl.training(model.history)),
            "probes": as_image(pl.probe_matrix(evaluation.probes)) if len(evaluation.probes) else None,
            "spaces": _spaces(model),
        },
    )


def _target(target: Covariate, result: dict[str, Any], donors: pd.DataFrame, genes: pd.DataFrame) -> dict[str, Any]:
    """Gather what the page says of one target."""
    is_graph = target.kind == "graph"
    metric = "r" if target.kind == "continuous" else "auc"
    scores = {method: units["cells" if is_graph else "donors"] for method, units in result["scores"].items()}
    gain = {method: figures[metric] - _CHANCE[metric] for method, figures in scores.items()}
    contrasts = dict(list(genes[genes["cell_type"] == "all"].groupby("contrast", observed=True)))
    drawn = list(contrasts)[:_MAX_DRAWN_CONTRASTS] if result["signal"] else []
    return result | {
        "name": target.name,
        "kind": target.kind,
        "metric": metric,
        "scores": scores,
        "depth_rivals": gain.get("depth", np.nan) >= _RIVAL_SHARE * gain["model"],
        "changed": {
            name: list(rows[rows["q"] < Q].sort_values("p_value")["gene"]) if rows["q"].notna().any() else None
            for name, rows in contrasts.items()
            if not is_graph
        },
        "predictions": None if is_graph else as_image(pl.predictions(donors, target.name)),
        "attributions": {name: as_image(pl.attributions(genes, contrast=name)) for name in drawn},
    }


def _spaces(model: StrastiveVI) -> dict[str, str]:
    """Draw test cells only: the training cells separate by the target whether or not there is a signal."""
    study = model._own_study()
    rows = np.sort(np.random.default_rng(0).permutation(model.test_indices)[:_MAX_DRAWN_CELLS])
    keys = [covariate.name for space in ("target", "background") for covariate in study.labelled(space)[:1]]
    if len(rows) < 3:
        return {}
    spaces = {space: model.get_latent_representation(indices=rows, space=space) for space in ("target", "background")}
    cells = AnnData(obs=study.values.iloc[rows].set_axis(rows.astype(str)))
    cells.obsm = {f"X_{space}": latent for space, latent in spaces.items()}
    return {
        f"The {space} space by {key}.": as_image(pl.embedding(cells, key, space=space, method="pca"))
        for key in keys
        for space in spaces
    }
