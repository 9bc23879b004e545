"""BuDDI's report."""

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
from unbraid.pl._samples import MAX_GROUPS
from unbraid.pp import _keys
from unbraid.pp._pseudobulk import as_labels
from unbraid.report._bulk_contrasts import describe_contrasts
from unbraid.report._bulk_design import describe_design, describe_reference
from unbraid.report._bulk_outcomes import describe_outcomes
from unbraid.report._bulk_samples import describe_samples, gene_values
from unbraid.report._page import Q, as_image, require_free, write_page
from unbraid.report._vae_report import write_vae_report
from unbraid.tl._bulk import scored_samples
from unbraid.tl._factors import factors

if TYPE_CHECKING:
    from unbraid.buddi import BuDDI


def deconvolution(
    model: BuDDI,
    bulk: AnnData,
    path: str | PathLike[str],
    *,
    title: str | None = None,
    pathways: pd.DataFrame | None = None,
    outcomes: pd.DataFrame | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report of a BuDDI model: one page that opens offline.

    Parameters
    ----------
    model
        Trained, with either decoder. It may have been loaded without its data.
    bulk
        The samples that it was trained on, with their sheet. They are not changed.
    path
        The HTML file to write.
    title
        The name of the study. By default `bulk.uns["title"]`, if there is one.
    pathways, outcomes
        The tables of :func:`unbraid.tl.response_pathways` and :func:`unbraid.tl.outcomes`, to show them too.
    settings
        Anything else that the page should record, such as the names of the input files.
    overwrite
        Replace a file that is already there.

    Returns
    -------
    The file's path.

    Examples
    --------
    >>> ub.report.deconvolution(buddi, bulk, "report.html").name
    'report.html'
    """
    path = require_free(path, overwrite)
    if model.adata is None:
        fitted = AnnData(bulk.X, bulk.obs.copy(), bulk.var.copy(), dict(bulk.uns))
    else:
        given = set(model.adata.uns[_keys.SETTINGS].get("sample_quality", {"sample": bulk.obs_names})["sample"])
        if not set(model.get_proportions().index) <= set(bulk.obs_names) <= given:
            raise InputError("The report describes a study. Give it the bulk samples that the model was trained on.")
        fitted = fitted_samples(bulk, model.adata)
    model.annotate(fitted)
    if (scored := scored_samples(fitted)).n_obs < fitted.n_obs:
        fitted = scored.copy()
    return write_deconvolution(model, fitted, path, pathways, settings or {}, title, outcomes)


def fitted_samples(bulk: AnnData, combined: AnnData) -> AnnData:
    """Return the bulk as it is fitted, with what the checks found. Its values are a view of the combined ones."""
    rows = np.flatnonzero(combined.obs[_keys.KIND] == _keys.BULK)
    checks = combined.uns[_keys.SETTINGS]
    uns = {**bulk.uns, **{key: checks[key] for key in ("unit", "sample_quality") if key in checks}}
    uns["findings"] = [*checks.get("design_findings", []), *checks.get("findings", [])]
    var = bulk.var[~bulk.var_names.duplicated()].reindex(combined.var_names)
    values = combined.X[: len(rows)] if rows[-1] < len(rows) else combined.X[rows]
    return AnnData(values, bulk.obs.loc[combined.obs_names[rows]], var, uns | {"notes": combined.uns.get("notes", [])})


def write_deconvolution(
    model: BuDDI,
    fitted: AnnData,
    path: Path,
    pathways: pd.DataFrame | None,
    settings: Mapping[str, Any],
    title: str | None = None,
    outcomes: pd.DataFrame | None = None,
) -> Path:
    """Write the report, from `fitted_samples` that `model` has annotated."""
    if not model.has_intervals:
        return write_vae_report(model, fitted, path, settings, title)
    design = describe_design(fitted, model.registry_["setup_args"]) if "responders" in fitted.uns["buddi"] else {}
    key = design.get("key")
    shown = AnnData(None, fitted.obs.copy(), fitted.var, fitted.uns, obsm=dict(fitted.obsm))
    if design.get("order"):
        shown.obs[key] = pd.Categorical(as_labels(shown.obs[key]), design["order"])
    groupby = key if key and (shown.obs[key].nunique() <= MAX_GROUPS or not design["order"]) else None
    factor_facts, figures = _describe_factors(shown, key, groupby)
    if groupby is not None:
        by_condition = pl.proportions_by_condition(shown, groupby, subject_key=design["subject_key"])
        figures["by_condition"] = as_image(by_condition)
    if model.history:
        figures["training"] = as_image(pl.training(model.history))
    return write_page(
        "deconvolution.html",
        path,
        {**settings, **model._options},
        **describe_samples(shown, groupby),
        **describe_contrasts(shown, pathways),
        **describe_reference(model.adata),
        **factor_facts,
        study=title or fitted.uns.get("title"),
        design=design,
        outcome=describe_outcomes(fitted, outcomes),
        unit=fitted.uns.get("unit"),
        n_genes=fitted.n_vars,
        values=gene_values(fitted, shown.obs[key]) if key else None,
        dropped=model.get_dropped_genes(),
        figures=figures,
    )


def _describe_factors(bulk: AnnData, key: str | None, groupby: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Return what the latent factors follow, and their figures. The depths of the samples are tested too."""
    if (quality := bulk.uns.get("sample_quality")) is not None:
        depth = quality.set_index("sample")[["reads", "genes_detected"]].apply(pd.to_numeric)
        obs = bulk.obs.join(depth.drop(columns=bulk.obs.columns, errors="ignore"))
        bulk = AnnData(None, obs, bulk.var, bulk.uns, obsm=dict(bulk.obsm))
    n_factors = factors(bulk).shape[1]
    follows = tl.factor_associations(bulk)
    sure = follows[follows["q"] < Q]
    others = [name for name in sure["column"] if name != key and bulk.obs[name].nunique() <= MAX_GROUPS]
    colors = [key, *others[:1]] if key else others[:1]
    figures = {}
    if n_factors:
        figures["factors"] = as_image(pl.factors(bulk, groupby=groupby))
    if len(follows):
        figures["associations"] = as_image(pl.factor_associations(follows, q=Q))
    if colors and bulk.n_obs > 2:
        figures["spaces"] = as_image(pl.latent_spaces(bulk, colors))
    return {"n_factors": n_factors, "follows": sure}, figures
