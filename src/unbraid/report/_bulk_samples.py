"""What both of BuDDI's reports say of each sample."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid import pl, tl
from unbraid.pl._samples import MAX_BARS, MAX_GROUPS
from unbraid.pp import _keys, gene_symbols
from unbraid.report._gene_view import sample_values, shown_samples
from unbraid.report._page import as_image

_MAX_SCORED_CONTRASTS = 6
_MAX_SCORED_TYPES = 4


def describe_samples(bulk: AnnData, groupby: str | None) -> dict[str, Any]:
    """Gather the checks, proportions, scores and fit of annotated samples."""
    results = bulk.uns["buddi"]
    table = tl.proportions(bulk).rename_axis(index="sample", columns="cell_type")
    each = table.stack(future_stack=True).rename("proportion").reset_index()
    for bound in ("lower", "upper"):
        if f"proportions_{bound}" in bulk.obsm:
            each[bound] = np.ravel(bulk.obsm[f"proportions_{bound}"])
    summary = table.agg(["mean", "min", "max"]).T.set_axis(["mean", "lowest", "highest"], axis=1)
    if groupby is not None and bulk.obs[groupby].nunique() <= MAX_GROUPS / 2:
        summary = summary.join(tl.proportions(bulk, groupby=groupby).T.rename(columns="mean in {}".format))
    means = table.iloc[:, :-1].mean().sort_values(ascending=False)
    fit = _fit(bulk, table.iloc[:, -1])
    markers = results.get("unknown_markers", pd.DataFrame(columns=["gene"]))
    return {
        "findings": list(bulk.uns.get("findings", [])),
        "quality": bulk.uns.get("sample_quality"),
        "notes": list(bulk.uns.get("notes", [])),
        "patients": results.get("patients"),
        "scores": _score_figures(bulk, groupby, list(means.index)),
        "samples": {
            "n": bulk.n_obs,
            "n_drawn": min(bulk.n_obs, MAX_BARS),
            "of": results["shares_of"],
            "means": means,
            "unknown": table.iloc[:, -1],
            "markers": with_symbols(markers, symbols_of(bulk.var[bulk.var_names.isin(markers["gene"])])),
            "summary": summary.round(3).reset_index(),
            "each": each.round(3),
            "fit": fit,
            "poor": [] if fit is None else list(fit["sample"][fit["poor_fit"]]),
            "bars": as_image(pl.proportions(bulk, groupby=groupby)),
        },
    }


def _fit(bulk: AnnData, unknown: pd.Series) -> pd.DataFrame | None:
    """Return both figures that can flag a sample, with the flagged samples first and then the worst."""
    if "misfit" not in bulk.obs:
        return None
    fit = pd.DataFrame({"poor_fit": bulk.obs["poor_fit"], "misfit": bulk.obs["misfit"], _keys.UNKNOWN: unknown})
    fit = fit.sort_values(["poor_fit", "misfit"], ascending=False)
    return fit.round(3).rename_axis("sample").reset_index()


def _score_figures(bulk: AnnData, groupby: str | None, by_abundance: list[str]) -> dict[str, str]:
    """Draw each contrast's scores in a few types: those that responded, and then the most abundant."""
    results = bulk.uns["buddi"]
    if "patients" not in results:
        return {}
    verdicts = results.get("responders", pd.DataFrame(columns=["contrast", "cell_type", "responded"]))
    figures = {}
    for contrast in results["patients"]["contrast"].unique()[:_MAX_SCORED_CONTRASTS]:
        scored = set(results["patients"].query("contrast == @contrast")["cell_type"])
        responded = set(verdicts.query("contrast == @contrast and responded == 'yes'")["cell_type"])
        types = [name for name in by_abundance if name in (scored & responded or scored)][:_MAX_SCORED_TYPES]
        if types:
            figures[contrast] = as_image(pl.patient_scores(bulk, groupby=groupby, contrast=contrast, cell_type=types))
    return figures


def gene_values(fitted: AnnData, condition: pd.Series) -> dict[str, Any] | None:
    """Return each sample's genes per million of its total, for the view of one gene."""
    if fitted.X is None:
        return None
    rows = shown_samples(condition, fitted.n_vars)
    values = fitted[rows].to_df().T.groupby(level=0, sort=False).sum().T
    per_million = values.div(values.sum(axis=1), axis=0) * 1e6
    unit = "counts per million" if fitted.uns.get("unit") in ("counts", "cpm") else "per million"
    return sample_values(per_million, condition.iloc[rows], unit, fitted.n_obs)


def symbols_of(var: pd.DataFrame) -> pd.Series:
    """Return each gene's symbol by its name in the bulk."""
    var = var[~var.index.duplicated()]
    return pd.Series(gene_symbols(var) if len(var) else [], var.index, dtype=object)


def with_symbols(table: pd.DataFrame, symbols: pd.Series) -> pd.DataFrame:
    """Name the genes by their symbols. Where the bulk has other names, these follow as `id`."""
    names = table["gene"].astype(str)
    renamed = names.map(symbols).fillna(names).astype(str)
    return table if renamed.equals(names) else table.assign(gene=renamed, id=names)
