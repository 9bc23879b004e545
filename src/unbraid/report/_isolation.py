"""StrastiveVI's reports: of a study, and of a new cohort."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid import pl, tl
from unbraid._runtime._checks import InputError
from unbraid.pp._identifiers import gene_symbols
from unbraid.report._below_labels import below_labels, count_calls
from unbraid.report._cell_sums import summed_values
from unbraid.report._page import Q, as_image, require_free, write_page

if TYPE_CHECKING:
    from unbraid.strastive import Covariate, Evaluation, States, StrastiveQuery, StrastiveVI, Subtypes

_MAX_DRAWN_CELLS = 10_000
_MAX_DRAWN_CONTRASTS = 4
_MAX_VOLCANOES = 12
_MAX_ATTRIBUTIONS = 2
_CHANCE = {"r": 0.0, "auc": 0.5}
_RIVAL_FRACTION = 0.5
"""Depth is named as a rival if it gets this fraction of the way from chance to the model's score."""


def isolation(
    model: StrastiveVI,
    path: str | PathLike[str],
    *,
    title: str | None = None,
    evaluation: Evaluation | None = None,
    genes: pd.DataFrame | None = None,
    states: States | None = None,
    subtypes: Subtypes | None = None,
    modules: pd.DataFrame | None = None,
    pathways: pd.DataFrame | None = None,
    dropped: pd.DataFrame | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report of a StrastiveVI model.

    Parameters
    ----------
    model
        Trained, and with its training data.
    path
        The HTML file to write.
    title
        The name of the study. By default the data's `uns["title"]`, if there is one.
    evaluation, genes, states, subtypes
        The results of the model's `evaluate`, `rank_genes`, `find_states` and `find_subtypes`, to save computing them
        again.
    modules
        The result of :func:`unbraid.tl.gene_modules`. By default it is computed if there is a signal.
    pathways
        The result of :func:`unbraid.tl.pathways`, to be shown too.
    dropped
        Each `gene` that was left out, with its `reason`. By default, the data's genes that the model lacks.
    settings
        Anything else that the page should record, such as the name of the input file.
    overwrite
        Replace a file that is already there.

    Returns
    -------
    The path.

    Examples
    --------
    >>> evaluation = strastive.evaluate(n_folds=0)
    >>> ub.report.isolation(strastive, "report.html", evaluation=evaluation).name
    'report.html'
    """
    path = require_free(path, overwrite)
    evaluation = model.evaluate() if evaluation is None else evaluation
    genes = model.rank_genes() if genes is None else genes
    cells = model.annotate(copy=True)
    roles = model.settings
    if modules is None and any(result["signal"] for result in evaluation.targets.values()):
        modules = tl.gene_modules(cells, genes=model.genes, seed=model.seed)
    if dropped is None:
        absent = cells.var_names.difference(model.genes, sort=False)
        dropped = pd.DataFrame({"gene": absent, "reason": "not among the genes given at setup"})
    donors = model.predict_donors(out_of_fold=evaluation.n_folds)
    targets = [covariate for covariate in model.module.covariates if covariate.space == "target"]
    surest = genes.assign(per_type=genes["cell_type"] != "all").sort_values(["per_type", "q"], kind="stable")
    kept = cells.obs["split"] != "left out"
    split = cells.obs.groupby("split", observed=True)[roles["donor_key"]].agg(cells="size", donors="nunique")
    return write_page(
        "isolation.html",
        path,
        dict(settings or {}) | {name: value for name, value in roles.items() if not (settings and "_key" in name)},
        study=title or cells.uns.get("title"),
        roles=roles,
        notes=cells.uns["notes"],
        n_cells=cells.n_obs,
        n_donors=donors["donor"].nunique(),
        n_genes=len(model.genes),
        n_proteins=sum(model.module.normaliser.block_sizes[1:]),
        n_folds=evaluation.n_folds,
        below=below_labels(model, genes, states, subtypes),
        covariates=[
            (c, 0 if c.kind == "graph" else int(c.read(cells.obs[c.name][kept]).isna().sum()))
            for c in model.module.covariates
            if c.space != "nuisance" or c.name in _adjusted(roles)
        ],
        adjusted=_adjusted(roles),
        **_groups(cells, roles, targets),
        n_called=_n_called(genes),
        split=split.reset_index(),
        confounders=model.confounders,
        dropped=dropped,
        donors=donors,
        genes=surest.drop(columns=["per_type", "contribution", "p", "p_value", "effect", "expression"]).dropna(
            axis=1, how="all"
        ),
        scores=evaluation.scores.reset_index(),
        cell_types=_type_table(evaluation),
        unscored=evaluation.probes[evaluation.probes["note"] != ""].drop_duplicates("covariate"),
        modules=None if modules is None else _module_table(modules, cells.var),
        pathways=pathways if pathways is None else pathways.sort_values("q", kind="stable"),
        targets=[
            _verdict(target, evaluation, donors)
            | _genes(target, evaluation, genes[genes["target"] == target.name], pathways)
            for target in targets
        ],
        figures={
            "training": as_image(pl.training(model.history)),
            "probes": as_image(pl.probe_matrix(evaluation.probes)) if len(evaluation.probes) else None,
            "spaces": _spaces(model, cells),
        },
    )


def cohort(
    model: StrastiveQuery,
    path: str | PathLike[str],
    *,
    title: str | None = None,
    evaluation: Evaluation | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report of a new cohort's predictions.

    Parameters
    ----------
    model
        From :meth:`unbraid.StrastiveVI.load_query_data`.
    path
        The HTML file to write.
    title
        The name of the study. By default the data's `uns["title"]`, if there is one.
    evaluation
        The result of the model's `evaluate`, if the cohort has labels.
    settings
        Anything else that the page should record, such as the name of the input file.
    overwrite
        Replace a file that is already there.

    Returns
    -------
    The path.

    Examples
    --------
    >>> new = ub.simulate.atlas(n_donors=8, cells_per_donor=40, n_genes=120, n_programme=16, effect=2, cohort=1)
    >>> ub.report.cohort(ub.StrastiveVI.load_query_data(new, strastive), "report.html").name
    'report.html'
    """
    path = require_free(path, overwrite)
    cells = model.annotate(copy=True)
    roles = model.settings
    try:
        donors = model.predict_donors()
    except InputError:
        donors = None
    inside = cells.obs.get("in_distribution")
    outside = [] if donors is None or inside is None else donors["donor"][~donors["in_distribution"]].unique()
    rows = cells.obs if donors is None else donors
    return write_page(
        "cohort.html",
        path,
        settings or {},
        study=title or cells.uns.get("title"),
        roles=roles,
        notes=cells.uns["notes"],
        n_cells=cells.n_obs,
        n_donors=0 if donors is None else donors["donor"].nunique(),
        n_genes=len(model.genes),
        n_seen=int((cells.obs["split"] == "train").sum()),
        all_inside=None if inside is None else bool(inside.all()),
        outside=list(outside),
        missing=model.missing_genes().to_frame(index=False, name="gene"),
        donors=donors,
        cell_types=None if evaluation is None else _type_table(evaluation),
        targets=[
            {
                "name": target.name,
                "calls": rows[target.predicted].value_counts().to_dict() if target.levels else None,
                "range": None if target.levels else rows[target.predicted].quantile([0, 0.5, 1]).tolist(),
                "scores": as_image(pl.donor_scores(rows, target.name)),
                "verdict": _verdict(target, evaluation, donors)
                if evaluation and target.name in evaluation.targets
                else None,
            }
            for target in model.module.targets
        ],
    )


def _n_called(genes: pd.DataFrame) -> dict[str, int]:
    """Count the genes whose expression changes anywhere, for each target whose genes were tested."""
    tested = genes.dropna(subset="q").groupby("target", observed=True)
    return {name: rows["gene"][rows["cause"] == "expression"].nunique() for name, rows in tested}


def _groups(cells: AnnData, roles: dict[str, Any], targets: list[Covariate]) -> dict[str, Any]:
    """Count the donors at each value of each target, and sum their cells by the first. A graph has no values."""
    labels = {}
    for target in targets:
        if target.kind != "graph":
            kept = cells.obs[target.name].where(cells.obs["split"] != "left out")
            values = target.read(kept).rename(target.name)
            labels[target.name] = values.astype(pd.CategoricalDtype(target.levels)) if target.levels else values
    donors = cells.obs[roles["donor_key"]]
    first = next(iter(labels.values()), None)
    return {
        "groups": {name: donors.groupby(values, observed=True).nunique() for name, values in labels.items()},
        "values": None if first is None else summed_values(cells, roles["layer"], roles["donor_key"], first),
    }


def _adjusted(roles: dict[str, Any]) -> list[str]:
    keys = [roles["batch_key"], *roles["categorical_covariate_keys"], *roles["continuous_covariate_keys"]]
    return [key for key in keys if key]


def _type_table(evaluation: Evaluation) -> pd.DataFrame:
    table = evaluation.cell_types.drop(columns="signal").sort_values(["target", "p_value"], kind="stable")
    return table.drop(columns="bend_p_value") if table["bend_p_value"].isna().all() else table


def _verdict(target: Covariate, evaluation: Evaluation, donors: pd.DataFrame | None) -> dict[str, Any]:
    """Gather what a page says of one target's test."""
    result = evaluation.targets[target.name]
    is_graph = target.kind == "graph"
    scores = {method: units["cells" if is_graph else "donors"] for method, units in result["scores"].items()}
    gain = {method: figures[result["metric"]] - _CHANCE[result["metric"]] for method, figures in scores.items()}
    own = evaluation.cell_types[evaluation.cell_types["target"] == target.name]
    best = (
        np.nanmax([gain["model"], *(own["score"][own["signal"]] - _CHANCE[result["metric"]]), 0])
        if result["linear"]
        else 0
    )
    has_types = (evaluation.cell_types["cell_type"] != "all").any()
    labelled = (
        donors is not None
        and target.name in donors
        and (not target.levels or donors[target.name].isin(target.levels).any())
    )
    return result | {
        "name": target.name,
        "kind": target.kind,
        "scores": scores,
        "depth_rivals": gain.get("depth", np.nan) >= _RIVAL_FRACTION * best > 0,
        "by_type": as_image(pl.cell_type_signal(evaluation.cell_types, target.name)) if has_types else None,
        "predictions": as_image(pl.predictions(donors, target.name)) if labelled and donors is not None else None,
    }


def _genes(
    target: Covariate, evaluation: Evaluation, genes: pd.DataFrame, pathways: pd.DataFrame | None
) -> dict[str, Any]:
    """Count each cell type's calls, and draw the types that have most."""
    calls = count_calls(genes)
    called = calls[calls["called"] > 0].sort_values("called", ascending=False, kind="stable")
    by_type = called[called["cell_type"] != "all"]
    drawn = by_type if len(by_type) else calls[calls["cell_type"] == "all"]
    figures = {}
    for contrast, name in drawn[["contrast", "cell_type"]].to_numpy()[:_MAX_VOLCANOES]:
        image = as_image(pl.gene_volcano(genes, cell_type=name, contrast=contrast))
        figures[f"Each gene's change with donors as replicates: {_where(contrast, name)}."] = image
    result = evaluation.targets[target.name]
    n_types = (evaluation.cell_types["target"] == target.name).sum()
    shown = result["cell_types"] if 0 < len(result["cell_types"]) < n_types / 2 else ["all"]
    used = genes[genes["cell_type"].isin(shown) & genes["attribution"].notna() & result["signal"]]
    for contrast, name in used[["contrast", "cell_type"]].drop_duplicates().to_numpy()[:_MAX_ATTRIBUTIONS]:
        image = as_image(pl.attributions(genes, cell_type=name, contrast=contrast))
        figures[f"The genes that the model uses most: {_where(contrast, name)}."] = image
    own = pathways if pathways is None else pathways[pathways["target"] == target.name]
    for contrast, part in [] if own is None else list(own.groupby("contrast"))[:_MAX_DRAWN_CONTRASTS]:
        if (part["q"] < Q).any():
            figures[f"Gene sets in each cell type: {contrast}."] = as_image(pl.pathways(part))
    contrasts = [] if target.kind == "graph" else list(genes["contrast"].unique())
    return {"calls": calls, "contrasts": contrasts, "gene_figures": figures}


def _where(contrast: str, cell_type: str) -> str:
    return f"{contrast}, in {'all cell types together' if cell_type == 'all' else cell_type}"


def _module_table(modules: pd.DataFrame, var: pd.DataFrame) -> pd.DataFrame:
    symbols = pd.Series(gene_symbols(var), var.index)
    members = modules[modules["module"] > 0]
    table = members.assign(symbol=members.index.map(symbols[~symbols.index.duplicated()])).groupby("module")
    summary = table.agg(
        n_genes=("z", "size"), mean_z=("z", "mean"), genes=("symbol", lambda names: ", ".join(names[:15]))
    )
    return summary.sort_values("mean_z", ascending=False).reset_index()


def _spaces(model: StrastiveVI, cells: AnnData) -> dict[str, str]:
    """Draw test cells only: the training cells separate by the target whether or not there is a signal."""
    rows = np.sort(np.random.default_rng(0).permutation(model.test_indices)[:_MAX_DRAWN_CELLS])
    if len(rows) < 3:
        return {}
    spaces = ("target", "background")
    labels = {}
    for space in spaces:
        for covariate in [c for c in model.module.covariates if c.space == space and c.kind != "graph"][:1]:
            labels[covariate.name] = covariate.read(cells.obs[covariate.name].iloc[rows]).to_numpy()
    shown = AnnData(obs=pd.DataFrame(labels, index=rows.astype(str)))
    shown.obsm = {f"X_{space}": cells.obsm[f"X_{space}"][rows] for space in spaces}
    return {
        f"The {space} space by {key}.": as_image(pl.embedding(shown, key, space=space, method="pca"))
        for key in labels
        for space in spaces
    }
