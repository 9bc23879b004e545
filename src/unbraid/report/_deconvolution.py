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
from unbraid._runtime._checks import InputError, require_column
from unbraid.pl._samples import MAX_GROUPS
from unbraid.pp import _keys
from unbraid.pp._pseudobulk import as_labels
from unbraid.report._bulk_contrasts import describe_contrasts
from unbraid.report._bulk_samples import describe_samples
from unbraid.report._page import Q, as_image, require_free, write_page
from unbraid.tl._bulk import scored_samples
from unbraid.tl._factors import factors

if TYPE_CHECKING:
    from unbraid.buddi import BuDDI


def deconvolution(
    model: BuDDI,
    bulk: AnnData,
    path: str | PathLike[str],
    *,
    pathways: pd.DataFrame | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report of a BuDDI model: one page that opens offline.

    Parameters
    ----------
    model
        Trained, with the mixture decoder. It may have been loaded without its data.
    bulk
        The samples that it was trained on, with their sheet. They are not changed.
    path
        The HTML file to write.
    pathways
        The table of :func:`unbraid.tl.response_pathways`, to show it too.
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
    if not model.has_intervals:
        raise InputError("The report needs intervals, which the dense decoder lacks. Use the mixture decoder.")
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
    return write_deconvolution(model, fitted, path, pathways, settings or {})


def fitted_samples(bulk: AnnData, combined: AnnData) -> AnnData:
    """Return the bulk as it is fitted, with what the checks found. Its values are a view of the combined ones."""
    rows = np.flatnonzero(combined.obs[_keys.KIND] == _keys.BULK)
    checks = combined.uns[_keys.SETTINGS]
    uns = {**bulk.uns, **{key: checks[key] for key in ("unit", "sample_quality", "findings") if key in checks}}
    var = bulk.var[~bulk.var_names.duplicated()].reindex(combined.var_names)
    values = combined.X[: len(rows)] if rows[-1] < len(rows) else combined.X[rows]
    return AnnData(values, bulk.obs.loc[combined.obs_names[rows]], var, uns | {"notes": combined.uns.get("notes", [])})


def write_deconvolution(
    model: BuDDI, fitted: AnnData, path: Path, pathways: pd.DataFrame | None, settings: Mapping[str, Any]
) -> Path:
    """Write the report, from `fitted_samples` that `model` has annotated."""
    setup = model.registry_["setup_args"]
    design = _design(fitted, setup) if "responders" in fitted.uns["buddi"] else {}
    key = design.get("key")
    shown = AnnData(None, fitted.obs.copy(), fitted.var, fitted.uns, obsm=dict(fitted.obsm))
    if design.get("order"):
        shown.obs[key] = pd.Categorical(as_labels(shown.obs[key]), design["order"])
    groupby = key if key and (shown.obs[key].nunique() <= MAX_GROUPS or not design["order"]) else None

    quality = fitted.uns.get("sample_quality")
    if quality is not None:
        depth = quality.set_index("sample")[["reads", "genes_detected"]].apply(pd.to_numeric)
        shown.obs = shown.obs.join(depth.drop(columns=shown.obs.columns, errors="ignore"))
    n_factors, follows = factors(shown).shape[1], tl.factor_associations(shown)
    sure = follows[follows["q"] < Q]
    colors = [name for name in sure["column"] if name != key and shown.obs[name].nunique() <= MAX_GROUPS][:1]
    colors = [key, *colors] if key else colors
    return write_page(
        "deconvolution.html",
        path,
        {**settings, **model._options},
        **describe_samples(shown, groupby),
        **describe_contrasts(shown, groupby, pathways),
        design=design,
        unit=fitted.uns.get("unit"),
        n_genes=fitted.n_vars,
        reference=None if model.adata is None else _reference(model.adata.uns[_keys.SETTINGS]),
        dropped=model.get_dropped_genes(),
        n_factors=n_factors,
        follows=sure,
        figures={
            "by_condition": groupby
            and as_image(pl.proportions_by_condition(shown, groupby, subject_key=design["subject_key"])),
            "factors": as_image(pl.factors(shown, groupby=groupby)) if n_factors else None,
            "associations": as_image(pl.factor_associations(follows, q=Q)) if len(follows) else None,
            "spaces": as_image(pl.latent_spaces(shown, colors)) if colors and shown.n_obs > 2 else None,
            "training": as_image(pl.training(model.history)) if model.history else None,
        },
    )


def _reference(settings: Mapping[str, Any]) -> pd.DataFrame:
    groups = settings["reference_groups"].groupby(["reference", "cell_type"], observed=True)
    table = groups.agg(cells=("n_cells", "sum"), donors=("donor", "nunique"), states=("cell_state", "nunique"))
    table = table.reset_index()
    table.insert(1, "kind", table["reference"].map(settings["references"].set_index("name")["kind"]))
    return table


def _design(bulk: AnnData, setup: Mapping[str, Any]) -> dict[str, Any]:
    """Say how the sheet was read, and count the samples and subjects of each level."""
    key, subject_key, interaction_key = (setup[f"{role}_key"] for role in ("condition", "subject", "interaction"))
    trend, contrasts = setup["trend"], list(bulk.uns["buddi"]["responders"]["contrast"].unique())
    labels = as_labels(require_column(bulk.obs, key, "`bulk.obs`"))
    steps = [] if isinstance(trend, bool | np.bool_) else list(as_labels(pd.Series(list(trend))))
    trend = bool(steps) or bool(trend)
    control = None if setup["control"] is None else as_labels(pd.Series([setup["control"]])).iloc[0]
    compared = labels.isin(steps or [control, *contrasts]) | (trend and not steps)
    subjects = bulk.obs_names if subject_key is None else require_column(bulk.obs, subject_key, "`bulk.obs`")
    rows = pd.DataFrame({"level": labels, "subject": subjects, "compared": compared})
    levels = rows.groupby("level").agg(
        samples=("subject", "size"), subjects=("subject", "nunique"), compared=("compared", "any")
    )
    if trend and not steps:
        levels = levels.sort_index(key=pd.to_numeric)
    else:
        levels = levels.loc[[name for name in dict.fromkeys([*steps, control, *levels.index]) if name in levels.index]]
    used = rows[compared].groupby("subject", observed=True)["level"]
    modifiers = sorted(as_labels(bulk.obs[interaction_key])[compared].unique()) if interaction_key else []
    return {
        "key": key,
        "control": levels.index[0] if control is None else control,
        "trend": trend,
        "per": "step" if steps else "unit",
        "order": [] if trend and not steps else list(levels.index),
        "subject_key": subject_key,
        "adjusted": [*(setup["categorical_covariate_keys"] or ()), *(setup["continuous_covariate_keys"] or ())],
        "interaction_key": interaction_key,
        "modifiers": modifiers,
        "differences": [f"{name} x {modifier}" for name in contrasts for modifier in modifiers[1:]],
        "levels": levels.reset_index(),
        "left_out": list(levels.index[~levels["compared"]]),
        "n_subjects": used.ngroups,
        "n_paired": int((used.nunique() > 1).sum()),
        "n_repeats": int(rows[compared].duplicated().sum()),
        "fewest": int(levels.loc[levels["compared"], "subjects"].min()),
    }
