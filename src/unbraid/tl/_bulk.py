"""Summaries of the results that `BuDDI.annotate` stored."""

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.pp import _keys
from unbraid.tl._enrichment import GeneSets, StrPath, pathways

ANY_TYPE = "any"
"""Stands in a column of cell types for the tissue as a whole."""


def stored(adata: AnnData) -> dict:
    """Return `uns["buddi"]`."""
    if "buddi" not in adata.uns:
        raise InputError("These data hold no BuDDI results. Call `model.annotate` on them first.")
    return adata.uns["buddi"]


def known_types(adata: AnnData) -> list[str]:
    """Return the reference's cell types."""
    return [str(name) for name in stored(adata)["cell_types"] if name != _keys.UNKNOWN]


def scored_samples(adata: AnnData) -> AnnData:
    """Return a view without the failed libraries, which have no results."""
    return adata[proportions(adata).notna().all(axis=1).to_numpy()]


def largest_first(table: pd.DataFrame) -> pd.DataFrame:
    """Sort fold changes by how far their intervals lie from zero, so that a large and unsure one does not lead."""
    at_least = table["lower"].where(table["log2fc"] > 0, -table["upper"]).fillna(table["log2fc"].abs())
    return table.iloc[np.argsort(-at_least.to_numpy(), kind="stable")]


def proportions(adata: AnnData, *, groupby: str | None = None) -> pd.DataFrame:
    """Return the stored proportions.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    groupby
        A column of `obs`, to get the mean of each of its groups.

    Returns
    -------
    Samples or groups by cell types, and then `unknown`. The columns' name says whether they are of cells or of RNA.

    Examples
    --------
    >>> ub.tl.proportions(bulk, groupby="condition").index.tolist()
    ['control', 'treated']
    """
    names = pd.Index(stored(adata)["cell_types"], name=f"proportion of {stored(adata)['shares_of']}")
    table = adata.obsm["X_proportions"].set_axis(names, axis=1)
    if groupby is None:
        return table
    return table.groupby(require_column(adata.obs, groupby, "`adata.obs`", complete=False), observed=True).mean()


def regulation(adata: AnnData, *, contrast: str | None = None) -> pd.DataFrame:
    """Return each gene's stored change in the tissue at a fixed composition, for one contrast, surest first.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.

    Returns
    -------
    The columns of `regulation.csv`.

    Examples
    --------
    >>> calls = ub.tl.regulation(bulk).query("q < 0.05")
    """
    if "regulation" not in stored(adata) and "responders" in stored(adata):
        raise InputError("This model was saved before unbraid 0.3, and has no table of regulation. Train it again.")
    return _surest_first(_one_contrast(adata, "regulation", contrast))


def replication(adata: AnnData, *, contrast: str | None = None) -> pd.DataFrame:
    """Return how much of the response in the reference's patients was found in the bulk, for one contrast.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.

    Returns
    -------
    The columns of `replication.csv`.

    Examples
    --------
    >>> table = ub.tl.replication(bulk)  # doctest: +SKIP
    """
    if "replication" not in stored(adata):
        raise InputError(
            "A replication needs patients' cells in the reference, and conditions in the bulk. Give `condition_key` "
            "to both `combine` and `setup_anndata`."
        )
    return _one_contrast(adata, "replication", contrast).reset_index(drop=True)


def responses(adata: AnnData, *, contrast: str | None = None, cell_type: str | None = None) -> pd.DataFrame:
    """Return the stored responses of one contrast, surest first.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.
    cell_type
        By default all.

    Returns
    -------
    The columns of :meth:`unbraid.BuDDI.differential_expression`.

    Examples
    --------
    >>> ub.tl.responses(bulk).query("q < 0.05")["cell_type"].unique().tolist()
    ['Monocytes']
    """
    return _surest_first(_one_contrast(adata, "responses", contrast, cell_type))


def composition(adata: AnnData, *, contrast: str | None = None) -> pd.DataFrame:
    """Return the stored change in each type's proportion, for one contrast.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.

    Returns
    -------
    The columns of :meth:`unbraid.BuDDI.differential_composition`.

    Examples
    --------
    >>> changes = ub.tl.composition(bulk).set_index("cell_type")["log2fc"]
    """
    table = _one_contrast(adata, "composition", contrast).reset_index(drop=True)
    return table.assign(cell_state=table["cell_state"].astype("string").fillna("")) if "cell_state" in table else table


def patient_scores(adata: AnnData, *, contrast: str | None = None, cell_type: str | None = None) -> pd.DataFrame:
    """Return how strongly each sample shows each type's response, beside its row of the sheet.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.
    cell_type
        By default all.

    Returns
    -------
    The columns of :meth:`unbraid.BuDDI.get_patient_scores`, and then those of `obs` that have other names.

    Examples
    --------
    >>> means = ub.tl.patient_scores(bulk).groupby("condition", observed=True)["score"].mean()
    """
    # A cohort with no labels has scores and no verdicts, and a model saved before 0.3 may have verdicts and no scores.
    named_in = "responders" if "responders" in stored(adata) else "patients"
    contrast = _one_contrast(adata, named_in, contrast)["contrast"].iloc[0]
    empty = pd.DataFrame(columns=["contrast", "cell_type", "sample", "score", "lower", "upper"], dtype=float)
    table = stored(adata).get("patients", empty).astype(dict.fromkeys(["contrast", "cell_type", "sample"], str))
    table = table[(table["contrast"] == contrast) & table["sample"].isin(adata.obs_names)]
    sheet = adata.obs.drop(columns=table.columns, errors="ignore")
    return _choose(table, "cell_type", cell_type).join(sheet, on="sample").reset_index(drop=True)


def response_pathways(
    adata: AnnData, gene_sets: GeneSets, *, homologs: StrPath | pd.DataFrame | None = None
) -> pd.DataFrame:
    """Score and test gene sets in each cell type's response, and in the tissue's, for every contrast.

    This is :func:`pathways`, given each gene's symbol and its level in each type. The rows whose cell type is `any`
    test the tissue's change at a fixed composition. They find a set whose genes cannot be placed in one type.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    gene_sets, homologs
        As for :func:`pathways`.

    Returns
    -------
    The table of :func:`pathways`.

    Examples
    --------
    >>> planted = bulk.var_names[bulk.varm["true_log2fc"]["Monocytes"] > 0]
    >>> table = ub.tl.response_pathways(bulk, {"planted": planted})
    >>> table.query("q < 0.05 and cell_type != 'any'")["cell_type"].tolist()
    ['Monocytes']
    """
    table, types = _compared(adata, "responses"), known_types(adata)
    table = table[table["cell_type"].isin(types)].astype(dict.fromkeys(["contrast", "cell_type", "gene"], str))
    if "mean_expression" in adata.varm:
        levels = adata.varm["mean_expression"][_keys.storable(types)].set_axis(types, axis=1)
        levels = levels[~levels.index.duplicated()].unstack().rename("expression")
        table = table.join(levels, on=["cell_type", "gene"])
    if "regulation" in stored(adata):
        table = pd.concat([_tissue_rows(adata), table], ignore_index=True)
    return pathways(table, gene_sets, var=adata.var, homologs=homologs)


def _tissue_rows(adata: AnnData) -> pd.DataFrame:
    """Return the regulation as one more cell type, with each gene's mean in the bulk as its level."""
    table = stored(adata)["regulation"].astype({"contrast": str, "gene": str}).assign(cell_type=ANY_TYPE)
    if adata.X is None:
        return table
    levels = pd.Series(np.ravel(adata.X.mean(axis=0)), adata.var_names).groupby(level=0).sum()
    return table.assign(expression=table["gene"].map(levels))


def _surest_first(table: pd.DataFrame) -> pd.DataFrame:
    order = np.lexsort((-table["log2fc"].abs(), table["q"].round(4)))
    return table.iloc[order].astype({"gene": str}).reset_index(drop=True)


def _compared(adata: AnnData, name: str) -> pd.DataFrame:
    if name not in stored(adata):
        raise InputError(
            "The dense decoder has no tests, which this needs. Use the mixture decoder."
            if "responses" in stored(adata)
            else "These results compare no conditions. Give `condition_key` to `setup_anndata`."
        )
    return stored(adata)[name]


def _one_contrast(adata: AnnData, name: str, contrast: str | None, cell_type: str | None = None) -> pd.DataFrame:
    table = _compared(adata, name)
    if contrast is None and table["contrast"].nunique() > 1:
        raise InputError(f"Name a contrast: one of {examples(table['contrast'].unique(), 20)}.")
    table = _choose(_choose(table, "contrast", contrast), "cell_type", cell_type)
    return table.astype(dict.fromkeys(table.filter(["contrast", "cell_type", "cell_types"]), str))


def _choose(table: pd.DataFrame, column: str, value: str | None) -> pd.DataFrame:
    if value is not None and not (table[column] == value).any():
        raise InputError(f"There is no {column} {value!r} here, only {examples(table[column].unique(), 20) or 'none'}.")
    return table if value is None else table[table[column] == value]
