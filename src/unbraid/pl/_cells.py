"""Plots of the cells that StrastiveVI has annotated."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from scipy import sparse

from unbraid._runtime._checks import InputError, require_column
from unbraid.pl._common import legend_width, literal_names, new_axes, palette
from unbraid.pp._identifiers import gene_symbols

_MAX_HISTOGRAMS = 6


@literal_names
def embedding(
    adata: AnnData, color: str, *, space: str = "target", method: str = "umap", ax: Axes | None = None
) -> Axes:
    """Draw the cells in the target or background space, coloured by a column of `obs`.

    Parameters
    ----------
    adata
        Cells annotated by :meth:`unbraid.StrastiveVI.annotate`.
    color
        The column.
    space
        `"target"` or `"background"`.
    method
        `"umap"` or `"pca"`. A UMAP is kept in `obsm["X_<space>_umap"]` for later plots.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.embedding(cells, "age", method="pca")
    """
    return _scatter(adata, require_column(adata.obs, color, "`obs`", complete=False), color, space, method, ax)


@literal_names
def gene_embedding(
    adata: AnnData,
    gene: str,
    *,
    layer: str | None = None,
    space: str = "target",
    method: str = "umap",
    ax: Axes | None = None,
) -> Axes:
    """Draw the cells as :func:`embedding` does, coloured by a gene's log counts per 10,000.

    Parameters
    ----------
    adata, space, method
        As for :func:`embedding`.
    gene
        A gene's name or symbol.
    layer
        The layer with the counts, if they are not in `X`.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.gene_embedding(cells, "gene_0050", method="pca")
    """
    if not (named := (adata.var_names == gene) | (gene_symbols(adata.var) == gene)).any():
        raise InputError(f"The cells have no gene {gene!r}.")
    counts = sparse.csr_matrix(adata.layers[layer] if layer else adata.X)
    fraction = (counts @ named.astype(float)) / (counts @ np.ones(adata.n_vars)).clip(min=1)
    return _scatter(adata, pd.Series(np.log1p(1e4 * fraction)), gene, space, method, ax)


@literal_names
def prediction_histograms(adata: AnnData, target: str, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of held-out cells' predictions for each true value of a target.

    Cells that trained the model are left out. A number with many values is cut into quartiles.
    For classes, the histograms are of the probability given to the true class.

    Parameters
    ----------
    adata
        Cells annotated by :meth:`unbraid.StrastiveVI.annotate`.
    target
        One of the model's targets.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.prediction_histograms(cells, "age")
    """
    if f"predicted_{target}" not in adata.obs:
        raise InputError(f"The cells have no `predicted_{target}`. Call `model.annotate(adata)` first.")
    obs = adata.obs[
        require_column(adata.obs, target, "`obs`", complete=False).notna() & (adata.obs["split"] != "train")
    ]
    ax = ax or new_axes(4.5, 3.2)
    truth, predicted = obs[target], obs[f"predicted_{target}"]
    if pd.api.types.is_numeric_dtype(predicted):
        if pd.api.types.is_numeric_dtype(truth) and truth.nunique() > _MAX_HISTOGRAMS:
            truth = pd.qcut(truth, 4, precision=0, duplicates="drop")
        groups, label = dict(list(predicted.groupby(truth, observed=True))), f"predicted {target}"
    else:
        groups = {level: cells[f"probability_{target}_{level}"] for level, cells in obs.groupby(truth, observed=True)}
        label = "probability of the true class"
    if not groups:
        raise InputError(f"No held-out cell has a value of {target!r}.")
    bins = np.histogram_bin_edges(np.concatenate(list(groups.values())), 30).tolist()
    for level, values in groups.items():
        ax.hist(values, bins, density=True, histtype="stepfilled", alpha=0.5, label=str(level))
    ax.set(xlabel=label, ylabel="density of held-out cells")
    ax.legend(title=target, frameon=False)
    return ax


def _coordinates(adata: AnnData, space: str, method: str) -> np.ndarray:
    if f"X_{space}" not in adata.obsm:
        raise InputError(f"The cells have no `obsm['X_{space}']`. Call `model.annotate(adata)` first.")
    latent = np.asarray(adata.obsm[f"X_{space}"])
    if latent.shape[1] <= 2:
        return np.column_stack([latent, np.random.default_rng(0).random(len(latent))])[:, :2]
    if method == "pca":
        centred = latent - latent.mean(axis=0)
        return centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    if method != "umap":
        raise InputError(f"`method` must be 'umap' or 'pca', not {method!r}.")
    if f"X_{space}_umap" not in adata.obsm:
        from umap import UMAP

        adata.obsm[f"X_{space}_umap"] = UMAP(random_state=0, n_jobs=1).fit_transform(latent)
    return np.asarray(adata.obsm[f"X_{space}_umap"])


def _scatter(adata: AnnData, values: pd.Series, label: str, space: str, method: str, ax: Axes | None) -> Axes:
    import scanpy

    # Shuffled, so that no group is drawn on top of the others.
    order = np.random.default_rng(0).permutation(adata.n_obs)
    is_quantity = pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
    column = values.astype(float) if is_quantity else values.astype("category").cat.remove_unused_categories()
    if not is_quantity:  # matplotlib leaves a label that starts with an underscore out of the legend.
        column = column.cat.rename_categories(lambda level: f" {level}" if str(level).startswith("_") else str(level))
    # scanpy writes its colours into the data that it draws, so it gets a copy.
    shown = AnnData(obs=pd.DataFrame({"value": column.array[order]}, order.astype(str)))
    shown.obsm["X_space"] = _coordinates(adata, space, method)[order]
    ax = ax or new_axes(3.8 + (0.7 if is_quantity else legend_width(values.dropna().unique())), 3.8)
    scanpy.pl.embedding(
        shown,
        "space",
        color="value",
        palette=None if is_quantity else list(map(to_hex, palette(column.nunique()))),
        size=np.clip(80_000 / adata.n_obs, 4, 80),
        sort_order=False,
        legend_fontsize="small",
        title=f"{label}, {space} space",
        ax=ax,
        show=False,
    )
    name = "latent factor" if adata.obsm[f"X_{space}"].shape[1] <= 2 else "UMAP" if method == "umap" else "PC"
    ax.set(xlabel=f"{name} 1", ylabel=f"{name} 2" if adata.obsm[f"X_{space}"].shape[1] > 1 else "jitter")
    return ax
