"""Plots of the cells that StrastiveVI has annotated."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import sparse

from unbraid._core._checks import InputError, require_column
from unbraid.pl._common import color_bar, legend_width, literal_names, new_axes, palette, side_legend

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
    """Draw the cells as :func:`embedding` does, coloured by a gene's log counts per 10,000."""
    if gene not in adata.var_names:
        raise InputError(f"The cells have no gene {gene!r}.")
    counts = sparse.csr_matrix(adata.layers[layer] if layer else adata.X)
    share = (counts @ (adata.var_names == gene).astype(float)) / (counts @ np.ones(adata.n_vars)).clip(min=1)
    return _scatter(adata, pd.Series(np.log1p(1e4 * share)), gene, space, method, ax)


@literal_names
def prediction_histograms(adata: AnnData, target: str, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of held-out cells' predictions for each true value of a target.

    Cells that trained the model are left out. A number with many values is cut into quartiles.
    For classes, the histograms are of the probability given to the true class.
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
    # Shuffled, so that no group is drawn on top of the others.
    order = np.random.default_rng(0).permutation(adata.n_obs)
    x, y = _coordinates(adata, space, method)[order].T
    is_quantity = pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
    ax = ax or new_axes(3.8 + (0.7 if is_quantity else legend_width(values.dropna().unique())), 3.8)
    style: dict[str, Any] = {"s": np.clip(20_000 / len(x), 1, 20), "linewidths": 0, "rasterized": len(x) > 2000}
    if is_quantity:
        color_bar(ax, ax.scatter(x, y, c=values.to_numpy(float, na_value=np.nan)[order], **style), shrink=0.7)
    else:
        codes, levels = pd.factorize(values, sort=True)
        colors = np.array([*palette(len(levels)), (0.85, 0.85, 0.85, 1)])
        ax.scatter(x, y, c=colors[codes[order]], **style)
        side_legend(ax, [ax.scatter([], [], color=color, s=20) for color in colors[:-1]], levels)
    ax.set(title=f"{label}, {space} space", xticks=[], yticks=[])
    return ax
