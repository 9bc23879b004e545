"""Summaries of the results that `BuDDI.annotate` stored."""

import pandas as pd
from anndata import AnnData

from unbraid._core._checks import InputError, examples, require_column


def _stored(adata: AnnData) -> dict:
    if "buddi" not in adata.uns:
        raise InputError("These data hold no BuDDI results. Call `model.annotate` on them first.")
    return adata.uns["buddi"]


def proportions(adata: AnnData, *, groupby: str | None = None) -> pd.DataFrame:
    """Return the stored proportions: a row per sample or, with `groupby`, the mean of each group in `obs`."""
    stored = _stored(adata)
    names = pd.Index(stored["cell_types"], name=f"share of {stored['shares_of']}")
    table = adata.obsm["X_proportions"].set_axis(names, axis=1)
    if groupby is None:
        return table
    return table.groupby(require_column(adata.obs, groupby, "`adata.obs`", complete=False), observed=True).mean()


def responses(adata: AnnData, *, contrast: str | None = None, cell_type: str | None = None) -> pd.DataFrame:
    """Return the stored responses of one contrast, surest first. Name the contrast if there are several."""
    table = _choose(_one_contrast(adata, "responses", contrast), "cell_type", cell_type).astype({"gene": str})
    order = table.assign(size=-table["log2fc"].abs(), q=table["q"].round(4)).sort_values(["q", "size"]).index
    return table.loc[order].reset_index(drop=True)


def composition(adata: AnnData, *, contrast: str | None = None) -> pd.DataFrame:
    """Return the stored change in each type's share, for one contrast. Name the contrast if there are several."""
    return _one_contrast(adata, "composition", contrast).reset_index(drop=True)


def _one_contrast(adata: AnnData, name: str, contrast: str | None) -> pd.DataFrame:
    if name not in _stored(adata):
        raise InputError(
            "The dense decoder has no test of composition. Use the mixture decoder."
            if "responses" in _stored(adata)
            else "These results compare no conditions. Give `condition_key` to `setup_anndata`."
        )
    table = adata.uns["buddi"][name]
    if contrast is None and table["contrast"].nunique() > 1:
        raise InputError(f"Name a contrast: one of {examples(table['contrast'].unique(), 20)}.")
    return _choose(table, "contrast", contrast).astype({"contrast": str, "cell_type": str})


def _choose(table: pd.DataFrame, column: str, value: str | None) -> pd.DataFrame:
    if value is not None and not (table[column] == value).any():
        raise InputError(f"There is no {column} {value!r}, only {examples(table[column].unique(), 20)}.")
    return table if value is None else table[table[column] == value]
