"""The report of the paper's VAE. It shows what that model gives, and says what it cannot."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from anndata import AnnData

from unbraid import pl, tl
from unbraid.pl._samples import MAX_GROUPS
from unbraid.pp import _keys
from unbraid.pp._pseudobulk import as_labels
from unbraid.report._bulk_design import describe_reference
from unbraid.report._bulk_samples import describe_samples, gene_values, symbols_of, with_symbols
from unbraid.report._page import as_image, write_page
from unbraid.tl._sources import MIN_ROWS

if TYPE_CHECKING:
    from unbraid.buddi import BuDDI

_FEWEST_OF_A_CLASS = 3
_MAX_DRAWN_CONTRASTS = 6


def write_vae_report(
    model: BuDDI, fitted: AnnData, path: Path, settings: Mapping[str, Any], title: str | None = None
) -> Path:
    """Write the report, from `fitted_samples` that `model` has annotated."""
    setup = model.registry_["setup_args"]
    key = setup["condition_key"] if setup["condition_key"] in fitted.obs else None
    groupby = key if key and fitted.obs[key].nunique() <= MAX_GROUPS else None
    rows = _labelled_rows(model, fitted)
    scores = _source_scores(rows)
    responses = fitted.uns["buddi"].get("responses")
    figures = {}
    if rows.n_obs > 2 and len(rows.obs.columns):
        figures["spaces"] = as_image(pl.latent_spaces(rows, list(rows.obs.columns)))
    if scores is not None:
        figures["f1"] = as_image(pl.source_f1(rows))
    if groupby is not None:
        by_condition = pl.proportions_by_condition(fitted, groupby, subject_key=setup["subject_key"])
        figures["by_condition"] = as_image(by_condition)
    if model.history:
        figures["training"] = as_image(pl.training(model.history, "reconstruction"))
    contrasts = [] if responses is None else list(responses["contrast"].unique())
    return write_page(
        "vae.html",
        path,
        {**settings, **model._options},
        **describe_samples(fitted, groupby),
        **describe_reference(model.adata),
        study=title or fitted.uns.get("title"),
        setup=setup,
        levels=None if key is None else _levels(fitted.obs[key]),
        contrasts=contrasts,
        heat_maps={
            name: as_image(pl.response_heatmap(fitted, contrast=name)) for name in contrasts[:_MAX_DRAWN_CONTRASTS]
        },
        responses=None if responses is None else _largest_first(responses, fitted.var),
        values=None if key is None else gene_values(fitted, fitted.obs[key]),
        f1=None if scores is None else scores.round(2).reset_index(),
        has_pseudobulks=model.adata is not None,
        dropped=model.get_dropped_genes(),
        figures=figures,
    )


def _labelled_rows(model: BuDDI, fitted: AnnData) -> AnnData:
    """Return the codes of the bulk and, if the model has its data, of the pseudobulks. `obs` holds the sources."""
    setup = model.registry_["setup_args"]
    data = fitted if model.adata is None else model.adata
    obs = data.obs.reindex(columns=[setup["subject_key"], setup["sample_key"], setup["condition_key"]])
    subject, donor, condition = (as_labels(column) for _, column in obs.items())
    sources = pd.DataFrame({"sample": subject.where(subject.notna(), donor), "perturbation": condition.astype(object)})
    obsm = {name: codes for name, codes in fitted.obsm.items() if name.startswith("X_")}
    if model.adata is not None:
        is_unlabelled_mixture = (data.obs[_keys.KIND] != _keys.BULK) & condition.isna()
        if setup["control"] is not None:
            sources.loc[is_unlabelled_mixture, "perturbation"] = as_labels(pd.Series([setup["control"]])).iloc[0]
        sources["technology"] = data.obs[setup["technology_key"]]
        spaces = [name.removeprefix("X_") for name in obsm if name != "X_proportions"]
        obsm = {f"X_{space}": model.get_latent_representation(space=space) for space in spaces}
        obsm["X_proportions"] = model.get_proportions(data)
        known = pd.DataFrame(data.obsm[setup["proportions_key"]], data.obs_names).dropna()
        sources["main type"] = known.idxmax(axis=1)
    varied = sources.columns[sources.nunique() > 1]
    return AnnData(obs=sources[varied], obsm=obsm, uns={"buddi": fitted.uns["buddi"]})


def _source_scores(rows: AnnData) -> pd.DataFrame | None:
    """Score each space on each source. Classes of a row or two cannot be learned and then tested, and are left out."""
    labels = rows.obs.apply(
        lambda column: column.where(column.map(column.value_counts()).astype(float) >= _FEWEST_OF_A_CLASS)
    )
    scored = [name for name, column in labels.items() if column.nunique() > 1 and column.count() >= MIN_ROWS]
    if not scored:
        return None
    common = AnnData(obs=labels, obsm=dict(rows.obsm), uns=dict(rows.uns))
    rows.uns["source_f1"] = tl.source_f1(common, {name: name for name in scored})
    return rows.uns["source_f1"]


def _levels(condition: pd.Series) -> pd.DataFrame:
    return as_labels(condition).value_counts().sort_index().rename_axis("level").rename("samples").reset_index()


def _largest_first(responses: pd.DataFrame, var: pd.DataFrame) -> pd.DataFrame:
    table = responses[["contrast", "cell_type", "gene", "log2fc"]]
    return with_symbols(table.sort_values("log2fc", key=abs, ascending=False, ignore_index=True), symbols_of(var))
