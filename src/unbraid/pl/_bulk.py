"""Plots of BuDDI's proportions and responses."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from unbraid import tl
from unbraid._core._checks import InputError, examples, require_column

_SMALLEST_Q = 1e-6


def proportions(adata: AnnData, *, groupby: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw a stacked bar for each sample, in blocks by the `obs` column `groupby`."""
    table = tl.proportions(adata)
    ax = ax or plt.subplots(figsize=(min(14, 2.5 + 0.2 * len(table)), 3.5))[1]
    x, ticks, labels = np.arange(len(table), dtype=float), np.arange(len(table), dtype=float), table.index
    if groupby is not None:
        groups = require_column(adata.obs, groupby, "`adata.obs`").sort_values(kind="stable")
        codes, labels = groups.factorize()
        table, x = table.loc[groups.index], x + codes * max(1, len(table) / 30)
        ticks = np.bincount(codes, x) / np.bincount(codes)
    colors = [*plt.get_cmap("tab10" if table.shape[1] <= 8 else "tab20")(np.arange(table.shape[1] - 1) % 20), "0.85"]
    bottom = np.zeros(len(table))
    for (name, values), color in zip(table.items(), colors, strict=True):
        ax.bar(x, values, 0.9, bottom, color=color, label=name)
        bottom = bottom + values.to_numpy()
    ax.set_xticks(ticks, labels, rotation=90 if len(labels) > 5 else 0)
    ax.set(ylabel=table.columns.name, ylim=(0, 1), xmargin=0.01)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, reverse=True, fontsize="small")
    return ax


def volcano(
    adata: AnnData,
    cell_type: str,
    *,
    contrast: str | None = None,
    q: float = 0.05,
    n_labels: int = 8,
    ax: Axes | None = None,
) -> Axes:
    """Draw one type's fold changes against their q-values, naming the `n_labels` largest of those under `q`."""
    table = tl.responses(adata, contrast=contrast, cell_type=cell_type)
    if table["q"].isna().all():
        raise InputError("The dense decoder gives no q-values. Use `response_heatmap`, or the mixture decoder.")
    ax = ax or plt.subplots(figsize=(4.2, 3.8))[1]
    table["height"], called = -np.log10(table["q"].clip(lower=_SMALLEST_Q)), table["q"] < q
    colors = np.where(called, np.where(table["log2fc"] > 0, "C3", "C0"), "0.75")
    ax.scatter(table["log2fc"], table["height"], s=6, c=colors, linewidths=0, rasterized=True)
    largest = table.loc[table.loc[called, "log2fc"].abs().nlargest(n_labels).index].sort_values("height")
    # The surest genes crowd at the top, so their names stand in a column beside the plot.
    for place, row in enumerate(largest.itertuples()):
        ax.annotate(
            row.gene,
            (row.log2fc, row.height),
            (1.03, 0.95 - 0.06 * (len(largest) - 1 - place)),
            textcoords="axes fraction",
            fontsize="small",
            va="center",
            arrowprops={"arrowstyle": "-", "color": "0.6", "linewidth": 0.4, "relpos": (0, 0.5)},
        )
    ax.axhline(-np.log10(q), color="0.5", linewidth=0.8, linestyle="--")
    ax.set(xlabel="log2 fold change", ylabel="−log10 q", title=f"{cell_type}: {table['contrast'].iloc[0]}")
    return ax


def response_heatmap(
    adata: AnnData,
    *,
    contrast: str | None = None,
    genes: Sequence[str] | None = None,
    n_genes: int = 6,
    q: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw fold changes as types by genes, with a dot under `q`. By default, each type's `n_genes` surest calls."""
    table = tl.responses(adata, contrast=contrast).query("cell_type not in ('unassigned', 'unknown')")
    if genes is None:
        called = table[~(table["q"] >= q)]
        genes = list(
            (table.head(n_genes) if called.empty else called).groupby("cell_type").head(n_genes)["gene"].unique()
        )
    elif absent := sorted(set(genes) - set(table["gene"])):
        raise InputError(f"No cell type has a response for {examples(absent)}.")
    change, sure = (table.pivot(index="cell_type", columns="gene", values=key)[list(genes)] for key in ("log2fc", "q"))
    ax = ax or plt.subplots(figsize=(2.5 + 0.22 * len(genes), 1.2 + 0.3 * len(change)))[1]
    limit = max(0.5, float(change.abs().max(axis=None)))
    image = ax.imshow(change, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    rows, columns = np.nonzero(sure.to_numpy() < q)
    ax.scatter(columns, rows, s=5, c="black")
    ax.set_xticks(range(len(genes)), genes, rotation=90)
    ax.set_yticks(range(len(change)), change.index)
    ax.set_title(table["contrast"].iloc[0])
    ax.figure.colorbar(image, ax=ax, label="log2 fold change")
    return ax
