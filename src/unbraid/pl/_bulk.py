"""Plots of BuDDI's proportions and responses."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from unbraid import tl
from unbraid._core._checks import InputError, examples, require_column
from unbraid.pl._common import color_bar, draw_matrix, legend_width, literal_names, new_axes, palette, side_legend

_SMALLEST_Q = 1e-6
_MAX_NAMED_SAMPLES = 60
_UP, _DOWN, _NEITHER = "#b2182b", "#2166ac", "0.7"


@literal_names
def proportions(adata: AnnData, *, groupby: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw a stacked bar for each sample, in blocks by the `obs` column `groupby`."""
    table = tl.proportions(adata)
    x = np.arange(len(table), dtype=float)
    ticks, labels = (x, table.index) if len(table) <= _MAX_NAMED_SAMPLES else (x[:0], table.index[:0])
    if groupby is not None:
        groups = require_column(adata.obs, groupby, "`adata.obs`").sort_values(kind="stable")
        codes, labels = groups.factorize()
        table, x = table.loc[groups.index], x + codes * max(1, len(table) / 30)
        ticks = np.bincount(codes, x) / np.bincount(codes)
    longest = max((len(str(label)) for label in labels), default=0)
    width = min(10, 1.5 + 0.15 * len(table))
    upright = len(labels) < 2 or 0.085 * longest < np.diff(ticks).min() * width / (x[-1] + 1)
    ax = ax or new_axes(width + 0.7 + legend_width(table.columns), 3.5 + (0 if upright else 0.07 * longest))
    bottoms, colors = table.cumsum(axis=1) - table, [*palette(table.shape[1] - 1), "0.85"]
    drawn: list[object]
    if len(table) <= _MAX_NAMED_SAMPLES:
        drawn = [ax.bar(x, table[name], 0.9, bottoms[name], color=c) for name, c in zip(table, colors, strict=True)]
    else:  # One outline per type: a shape for each of thousands of bars is slow to draw and to open.
        edges = np.column_stack([x - 0.5, x + 0.5]).ravel()
        heights = np.zeros((len(edges) - 1, table.shape[1]))
        heights[::2] = table
        tops = heights.cumsum(axis=1)
        drawn = [
            ax.stairs(tops[:, k], edges, baseline=tops[:, k] - heights[:, k], fill=True, color=color)
            for k, color in enumerate(colors)
        ]
    ax.set_xticks(ticks, map(str, labels), rotation=0 if upright else 90)
    ax.tick_params(axis="x", length=0)
    ax.set(ylabel=table.columns.name, ylim=(0, 1), xlim=(-1, x[-1] + 1))
    side_legend(ax, drawn[::-1], table.columns[::-1])
    return ax


@literal_names
def composition(adata: AnnData, *, contrast: str | None = None, q: float = 0.05, ax: Axes | None = None) -> Axes:
    """Draw the change in each type's share with its 90% interval, in colour under `q`."""
    table = tl.composition(adata, contrast=contrast)
    ax = ax or new_axes(4.5, 1.1 + 0.25 * len(table))
    rows, colors = np.arange(len(table)), _colors(table, q)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.hlines(rows, table["lower"], table["upper"], colors=list(colors))
    ax.scatter(table["log2fc"], rows, s=20, c=colors, zorder=3)
    ax.set_yticks(rows, table["cell_type"])
    ax.set(ylim=(len(rows) - 0.5, -0.5), title=table["contrast"].iloc[0])
    ax.set_xlabel(f"log2 fold change of the {tl.proportions(adata).columns.name}")
    return ax


@literal_names
def volcano(
    adata: AnnData,
    cell_type: str,
    *,
    contrast: str | None = None,
    q: float = 0.05,
    n_labels: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw one type's fold changes against their q-values, naming the `n_labels` surest of those under `q`.

    A q-value under 10⁻⁶ is drawn at 10⁻⁶.
    """
    table = tl.responses(adata, contrast=contrast, cell_type=cell_type)
    if table["q"].isna().all():
        raise InputError("The dense decoder gives no q-values. Use `response_heatmap`, or the mixture decoder.")
    ax = ax or new_axes(4.6, 3.8)
    table["height"] = -np.log10(table["q"].clip(lower=_SMALLEST_Q))
    for color, rows in table.groupby(_colors(table, q), sort=False):
        ax.plot(rows["log2fc"], rows["height"], "o", ms=2.5, mew=0, color=color, zorder=2 + (color != _NEITHER))
    reach, top = max(1, 1.05 * table["log2fc"].abs().max()), 1.05 * max(table["height"].max(), -1.5 * np.log10(q))
    named = table[table["q"] < q].head(n_labels)
    # The surest genes crowd together, so their names stand in a margin on either side.
    for side, rows in named.groupby(np.sign(named["log2fc"])):
        rows = rows.assign(size=rows["log2fc"].abs()).sort_values(["height", "size"], ascending=False)
        for place, row in enumerate(rows.itertuples()):
            ax.annotate(
                row.gene,
                (row.log2fc, row.height),
                (side * 1.08 * reach, top * (0.96 - place * min(0.065, 0.9 / len(rows)))),
                fontsize="x-small",
                fontstyle="italic",
                ha="left" if side > 0 else "right",
                va="center",
                arrowprops={"arrowstyle": "-", "color": "0.6", "linewidth": 0.4, "relpos": (float(side < 0), 0.5)},
            )
    reach *= 1.7 if len(named) else 1
    ax.axhline(-np.log10(q), color="0.5", linewidth=0.8, linestyle="--")
    ax.set(xlabel="log2 fold change", ylabel="−log10 q", xlim=(-reach, reach), ylim=(0, top))
    ax.set_title(f"{cell_type}: {table['contrast'].iloc[0]}")
    return ax


@literal_names
def response_heatmap(
    adata: AnnData,
    *,
    contrast: str | None = None,
    genes: Sequence[str] | None = None,
    n_genes: int = 6,
    q: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw fold changes as types by genes, with a dot under `q`. By default, each type's `n_genes` surest calls.

    A cell with no dot is a best guess. If no gene is called, the surest are drawn all the same.
    """
    table = tl.responses(adata, contrast=contrast)
    table = table[table["cell_type"].isin(tl.proportions(adata).columns[:-1])]
    if genes is None:
        called = table[~(table["q"] >= q)]
        best = (table.head(4 * n_genes) if called.empty else called).groupby("cell_type").head(n_genes)
        genes = list(best.sort_values(["cell_type", "log2fc"], ascending=[True, False])["gene"].unique())
    elif absent := sorted(set(genes) - set(table["gene"])):
        raise InputError(f"No cell type has a response for {examples(absent)}.")
    change, sure = (table.pivot(index="cell_type", columns="gene", values=key)[list(genes)] for key in ("log2fc", "q"))
    ax = ax or new_axes(3 + 0.17 * len(genes), 1.7 + 0.22 * len(change))
    limit = max(0.5, float(change.abs().max(axis=None)))
    mesh = draw_matrix(ax, change, cmap="RdBu_r", vmin=-limit, vmax=limit)
    rows, columns = np.nonzero(sure.to_numpy() < q)
    ax.scatter(columns, rows, s=6, c=np.where(np.abs(change.to_numpy()[rows, columns]) > 0.6 * limit, "w", "k"))
    ax.set_xticks(range(len(genes)), genes, rotation=90, fontsize="small", fontstyle="italic")
    ax.set_title(table["contrast"].iloc[0], loc="left")
    if sure.notna().any(axis=None):
        ax.set_title(f"• q < {q:g}" if len(rows) else f"none at q < {q:g}", loc="right", fontsize="small")
    color_bar(ax, mesh, label="log2 fold change", aspect=12, pad=0.01)
    return ax


def _colors(table: pd.DataFrame, q: float) -> np.ndarray:
    return np.where(table["q"] < q, np.where(table["log2fc"] > 0, _UP, _DOWN), _NEITHER)
