"""Plots of what changed between conditions: composition, genes and pathways."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from unbraid import tl
from unbraid._runtime._checks import InputError, examples
from unbraid.pl._common import draw_calls, literal_names, new_axes
from unbraid.pp import gene_symbols
from unbraid.tl._bulk import known_types

_SMALLEST_Q = 1e-6
_UP, _DOWN, _NEITHER = "#b2182b", "#2166ac", "0.7"


@literal_names
def composition(adata: AnnData, *, contrast: str | None = None, q: float = 0.05, ax: Axes | None = None) -> Axes:
    """Draw the change in each type's proportion, and in each state's within its type, with its 90% interval.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.
    q
        The FDR under which a change is drawn in colour.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.composition(bulk)
    """
    table = tl.composition(adata, contrast=contrast)
    names = table["cell_type"]
    if "cell_state" in table:
        table = table.iloc[np.lexsort((table["cell_state"] != "", names.factorize()[0]))]
        names = table["cell_type"].where(table["cell_state"] == "", table["cell_state"] + " in " + table["cell_type"])
    ax = ax or new_axes(3.8 + 0.07 * names.str.len().max(), 1.1 + 0.25 * len(table))
    rows, colors = np.arange(len(table)), _colors(table, q)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.hlines(rows, table["lower"], table["upper"], colors=list(colors))
    ax.scatter(table["log2fc"], rows, s=20, c=colors, zorder=3)
    ax.set_yticks(rows, names)
    ax.set(ylim=(len(rows) - 0.5, -0.5), title=table["contrast"].iloc[0])
    ax.set_xlabel(f"log2 fold change in {tl.proportions(adata).columns.name}")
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
    """Draw one type's fold changes against their q-values. A q-value under 10⁻⁶ is drawn at 10⁻⁶.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    cell_type
        The type to draw.
    contrast
        Needed if there are several.
    q
        The FDR under which a gene is a call, and drawn in colour.
    n_labels
        How many of the surest calls to name.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.volcano(bulk, "Monocytes")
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
    named = named.assign(gene=_symbols(adata, named["gene"]))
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
    """Draw fold changes as types by genes. A call fills its cell; a guess is only a dot.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.
    genes
        By default each type's `n_genes` surest calls or, if no gene is called, the surest guesses.
    n_genes
        See `genes`.
    q
        The FDR under which a fold change is a call. The dense decoder has no q-values, and all its cells are filled.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.response_heatmap(bulk, n_genes=20)
    """
    table = tl.responses(adata, contrast=contrast)
    table = table[table["cell_type"].isin(known_types(adata))]
    if genes is None:
        called = table[~(table["q"] >= q)]
        best = (table.head(4 * n_genes) if called.empty else called).groupby("cell_type").head(n_genes)
        genes = list(best.sort_values(["cell_type", "log2fc"], ascending=[True, False])["gene"].unique())
    elif absent := sorted(set(genes) - set(table["gene"])):
        raise InputError(f"No cell type has a response for {examples(absent)}.")
    table = table[table["gene"].isin(genes)]
    change, sure = (table.pivot(index="cell_type", columns="gene", values=key)[list(genes)] for key in ("log2fc", "q"))
    names = _symbols(adata, genes)
    margins = 0.08 * change.index.str.len().max(), 0.07 * max(map(len, names))
    ax = ax or new_axes(1.3 + margins[0] + max(2.6, 0.19 * len(genes)), 0.9 + margins[1] + 0.22 * max(len(change), 4))
    draw_calls(ax, change, sure, q, "log2 fold change")
    ax.set_xticks(range(len(genes)), names, rotation=90, fontsize="small", fontstyle="italic")
    ax.set_title(table["contrast"].iloc[0], loc="left", pad=18)
    return ax


@literal_names
def pathways(
    table: pd.DataFrame, *, contrast: str | None = None, n_sets: int = 15, q: float = 0.05, ax: Axes | None = None
) -> Axes:
    """Draw gene sets' scores as sets by cell types. A call fills its cell; a guess is only a dot.

    Parameters
    ----------
    table
        From :func:`unbraid.tl.response_pathways` or :func:`unbraid.tl.pathways`.
    contrast
        The contrast or target. Needed if there are several.
    n_sets
        At most this many sets are drawn: each type's surest calls in turn or, if none is called, the highest scores.
    q
        The FDR under which a set is a call.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sets = {"planted": bulk.var_names[bulk.varm["true_log2fc"]["Monocytes"] > 0], "other": bulk.var_names[:50]}
    >>> ax = ub.pl.pathways(ub.tl.response_pathways(bulk, sets))
    """
    if table.empty:
        raise InputError("The table has no gene sets.")
    labels = table[keys[0]].astype(str) if (keys := list(table.filter(["contrast", "target"]))) else None
    if labels is not None:
        if (labels.nunique() > 1 and contrast is None) or contrast not in (None, *labels.unique()):
            raise InputError(f"Name a {keys[0]}: one of {examples(labels.unique(), 20)}.")
        contrast = contrast or labels.iloc[0]
        table = table[labels == contrast]
    table = table.iloc[np.lexsort((-table["score"].abs(), table["q"]))].astype({"cell_type": str, "gene_set": str})
    best = table[table["q"] < q]
    best = table if best.empty else best.iloc[np.argsort(best.groupby("cell_type").cumcount(), kind="stable")]
    sets = best.drop_duplicates("gene_set").head(n_sets).sort_values("score", ascending=False)["gene_set"]
    score, sure = (table.pivot(index="gene_set", columns="cell_type", values=key).loc[sets] for key in ("score", "q"))
    margins = 0.075 * sets.str.len().max(), 0.055 * score.columns.str.len().max()
    ax = ax or new_axes(1.3 + margins[0] + max(2.6, 0.3 * score.shape[1]), 0.9 + margins[1] + 0.22 * max(len(sets), 4))
    draw_calls(ax, score, sure, q, "score (t)")
    ax.set_xticks(range(score.shape[1]), score.columns, rotation=40, ha="right", rotation_mode="anchor")
    ax.tick_params(axis="y", labelsize="small")
    ax.set_title(contrast or "", loc="left", pad=18)
    return ax


def _symbols(adata: AnnData, genes: Iterable[str]) -> list[str]:
    return list(gene_symbols(adata.var[~adata.var_names.duplicated()].reindex(list(genes))))


def _colors(table: pd.DataFrame, q: float) -> np.ndarray:
    return np.where(table["q"] < q, np.where(table["log2fc"] > 0, _UP, _DOWN), _NEITHER)
