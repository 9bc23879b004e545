"""Plots of BuDDI's latent spaces."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from sklearn.decomposition import PCA

from unbraid._runtime._checks import InputError, require_column
from unbraid.pl._common import (
    MAX_VECTOR_POINTS,
    color_bar,
    draw_matrix,
    group_colors,
    literal_names,
    new_axes,
    side_legend,
)
from unbraid.tl._bulk import scored_samples
from unbraid.tl._sources import latent_spaces as stored_spaces

_MAX_LEGEND = 12


@literal_names
def latent_spaces(adata: AnnData, color: str | Sequence[str], *, ax: np.ndarray | None = None) -> np.ndarray:
    """Draw each space's first two principal components: a column per space, and a row per `obs` column in `color`.

    A space of one dimension is drawn along the horizontal, with its points spread upwards at random.

    Parameters
    ----------
    adata
        Samples or pseudobulks after :meth:`unbraid.BuDDI.annotate`.
    color
        Columns of `obs`. Rows with no label are grey.
    ax
        An array with an axes for each panel. By default a new figure.

    Returns
    -------
    The axes, as columns of `obs` by spaces.

    Examples
    --------
    >>> axes = ub.pl.latent_spaces(bulk, ["condition", "subject"])
    """
    adata = scored_samples(adata)
    keys, spaces = [color] if isinstance(color, str) else list(color), stored_spaces(adata)
    shape = len(keys), len(spaces)
    if adata.n_obs < 2:
        raise InputError("A space can be drawn for two samples or more.")
    if ax is None:
        ax = plt.subplots(*shape, figsize=(1.6 + 1.8 * shape[1], 0.3 + 1.8 * shape[0]), layout="constrained")[1]
    if np.size(np.asarray(ax)) != np.prod(shape):
        raise InputError(f"This plot has {shape[0]} by {shape[1]} panels. Give as many axes, from `plt.subplots`.")
    axes = np.reshape(np.asarray(ax), shape)
    components = [_plane(code) for code in spaces.values()]
    size = np.clip(3000 / adata.n_obs, 4, 16)
    for row, key in zip(axes, keys, strict=True):
        values = require_column(adata.obs, key, "`adata.obs`", complete=False)
        codes, levels = values.factorize(sort=True)
        is_quantity = values.dtype.kind in "iuf" and len(levels) > _MAX_LEGEND
        colors = np.array([*group_colors(np.arange(len(levels))), (0.85, 0.85, 0.85, 1)])
        for panel, points in zip(row, components, strict=True):
            panel.scatter(*points[codes < 0].T, s=size, color=colors[-1], linewidths=0)
            shade = (values.to_numpy(float, na_value=np.nan) if is_quantity else colors[codes])[codes >= 0]
            drawn = panel.scatter(
                *points[codes >= 0].T, s=size, c=shade, linewidths=0, rasterized=adata.n_obs > MAX_VECTOR_POINTS
            )
            panel.set(xticks=[], yticks=[])
        row[0].set_ylabel(key)
        if is_quantity:
            color_bar(row[-1], drawn)
        elif len(levels) <= _MAX_LEGEND:
            side_legend(row[-1], [row[-1].scatter([], [], s=16, color=c) for c in colors[:-1]], levels)
    for panel, space in zip(axes[0], spaces, strict=True):
        panel.set_title(space)
    return axes


def _plane(code: np.ndarray) -> np.ndarray:
    if np.count_nonzero(varies := np.ptp(code, axis=0)) < 2:
        return np.column_stack([code[:, varies.argmax()], np.random.default_rng(0).random(len(code))])
    return PCA(2, random_state=0).fit_transform(code)


@literal_names
def factor_associations(table: pd.DataFrame, *, q: float = 0.05, n_columns: int = 15, ax: Axes | None = None) -> Axes:
    """Draw how much of each latent factor each column of the sheet explains, with a dot under `q`.

    Parameters
    ----------
    table
        From :func:`unbraid.tl.factor_associations`.
    q
        The FDR under which an association is marked.
    n_columns
        At most this many of the sheet's columns are drawn, the surest first.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> table = pd.DataFrame({"factor": ["factor_1", "factor_2"], "column": "batch", "r2": [0.8, 0], "q": [0.001, 1]})
    >>> ax = ub.pl.factor_associations(table)
    """
    if table.empty:
        raise InputError("There is nothing to draw: the model has no latent factor, or the sheet no column to test.")
    columns = table.sort_values("q", kind="stable")["column"].unique()[:n_columns]
    table = table.assign(factor=table["factor"].str.removeprefix("factor_").astype(int))
    r2, sure = (table.pivot(index="column", columns="factor", values=key).loc[columns] for key in ("r2", "q"))
    margin = 0.08 * max(len(str(name)) for name in columns)
    ax = ax or new_axes(1.3 + margin + 0.28 * max(r2.shape[1], 5), 0.8 + 0.25 * max(len(r2), 4))
    mesh = draw_matrix(ax, r2, cmap="Blues", vmin=0, vmax=1)
    rows, places = np.nonzero(sure.to_numpy() < q)
    ax.scatter(places, rows, s=10, c=np.where(r2.to_numpy()[rows, places] > 0.6, "w", "k"))
    ax.set_xlabel("latent factor")
    ax.set_title(f"• FDR < {q:g}" if len(rows) else f"none at FDR < {q:g}", loc="left", fontsize="small")
    color_bar(ax, mesh, label="R²", aspect=12, pad=0.02)
    return ax


@literal_names
def source_f1(adata: AnnData, *, ax: Axes | None = None) -> Axes:
    """Draw the matrix that :func:`unbraid.tl.source_f1` stored.

    Parameters
    ----------
    adata
        After :func:`unbraid.tl.source_f1`.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> scores = ub.tl.source_f1(bulk, {"perturbation": "condition"}, n_repeats=3)
    >>> ax = ub.pl.source_f1(bulk)
    """
    if "source_f1" not in adata.uns:
        raise InputError("There is no F1 matrix in these data. Call `unbraid.tl.source_f1` first.")
    scores = adata.uns["source_f1"]
    ax = ax or new_axes(1.5 + 0.7 * scores.shape[1], 3.2)
    draw_matrix(ax, scores, cmap="Blues", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(scores.to_numpy()):
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if value > 0.6 else "black")
    ax.set_xticks(range(scores.shape[1]), scores.columns, rotation=30, ha="right")
    ax.set(xlabel="source", ylabel="space", title="F1")
    return ax
