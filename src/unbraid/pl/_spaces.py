"""Plots of BuDDI's latent spaces."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from sklearn.decomposition import PCA

from unbraid._core._checks import InputError, require_column
from unbraid.tl._sources import latent_spaces as stored_spaces

_MAX_LEGEND = 12


def latent_spaces(adata: AnnData, color: str | Sequence[str], *, ax: np.ndarray | None = None) -> np.ndarray:
    """Draw each space's first two principal components: a column per space, and a row per `obs` column in `color`."""
    keys, spaces = [color] if isinstance(color, str) else list(color), stored_spaces(adata)
    shape = len(keys), len(spaces)
    axes = plt.subplots(*shape, figsize=(2.2 * shape[1], 2.2 * shape[0]))[1] if ax is None else ax
    axes = np.reshape(axes, shape)
    for column, (space, code) in zip(axes.T, spaces.items(), strict=True):
        points = PCA(2, random_state=0).fit_transform(code)
        column[0].set_title(space)
        for panel, key in zip(column, keys, strict=True):
            codes, levels = require_column(adata.obs, key, "`adata.obs`", complete=False).factorize(sort=True)
            palette = plt.get_cmap("tab10" if len(levels) <= 10 else "viridis", max(10, len(levels)))
            panel.scatter(*points[codes < 0].T, s=8, color="0.85")
            for code_, level in enumerate(levels):
                panel.scatter(*points[codes == code_].T, s=8, color=palette(code_), label=str(level))
            panel.set(xticks=[], yticks=[])
    for row, key in zip(axes, keys, strict=True):
        row[0].set_ylabel(key)
        if adata.obs[key].nunique() <= _MAX_LEGEND:
            row[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return axes


def source_f1(adata: AnnData, *, ax: Axes | None = None) -> Axes:
    """Draw the matrix that :func:`unbraid.tl.source_f1` stored."""
    if "source_f1" not in adata.uns:
        raise InputError("There is no F1 matrix in these data. Call `unbraid.tl.source_f1` first.")
    scores = adata.uns["source_f1"]
    ax = ax or plt.subplots(figsize=(1.5 + 0.7 * scores.shape[1], 3))[1]
    ax.imshow(scores, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), value in np.ndenumerate(scores.to_numpy()):
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if value > 0.6 else "black")
    ax.set_xticks(range(scores.shape[1]), scores.columns, rotation=30, ha="right")
    ax.set_yticks(range(len(scores)), scores.index)
    ax.set(xlabel="source", ylabel="space", title="F1")
    return ax
