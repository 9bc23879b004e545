"""Plots of what changed between conditions: composition, genes and pathways."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from unbraid import tl
from unbraid._runtime._checks import InputError, examples
from unbraid.pl._common import call_colors, draw_calls, draw_intervals, literal_names, new_axes
from unbraid.pl._volcano import draw_volcano
from unbraid.pp import gene_symbols
from unbraid.tl._bulk import ANY_TYPE, known_types, largest_first

_MAX_NAMED_TYPES = 3
_REPLICATION_COLORS = {"yes": "#009E73", "no": "#D55E00", "undetermined": "0.7"}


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
    draw_intervals(ax, table, "log2fc", names, call_colors(table, q))
    ax.set_title(table["contrast"].iloc[0])
    ax.set_xlabel(f"log2 fold change in {tl.proportions(adata).columns.name}")
    return ax


@literal_names
def regulation(
    adata: AnnData,
    *,
    contrast: str | None = None,
    genes: Sequence[str] | None = None,
    n_genes: int = 12,
    q: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw genes' changes in the tissue at a fixed composition, with 90% intervals, and the types that hold them.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    contrast
        Needed if there are several.
    genes
        By default the `n_genes` calls in each direction whose intervals lie farthest from zero or, if no gene is
        called, the surest guesses.
    n_genes
        See `genes`.
    q
        The FDR under which a gene is a call, and drawn in colour.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.regulation(bulk)
    """
    table = tl.regulation(adata, contrast=contrast)
    if genes is not None:
        if absent := sorted(set(genes) - set(table["gene"])):
            raise InputError(f"The table of regulation lacks {examples(absent)}.")
        table = table.set_index("gene").loc[list(genes)].reset_index()
    else:
        calls = largest_first(table[table["q"] < q])
        table = calls.groupby(calls["log2fc"] > 0).head(n_genes) if len(calls) else table.head(n_genes)
        table = table.sort_values("log2fc", ascending=False)
    names = _symbols(adata, table["gene"])
    places = [_place(types) if sure else "" for types, sure in zip(table["cell_types"], table["q"] < q, strict=True)]
    margins = 0.075 * (max(map(len, names)) + max(map(len, places)))
    ax = ax or new_axes(3.6 + margins, 1.1 + 0.19 * len(table))
    draw_intervals(ax, table, "log2fc", names, call_colors(table, q))
    for label in ax.get_yticklabels():
        label.set(fontstyle="italic", fontsize="small")
    for row, place in enumerate(places):
        ax.text(1.02, row, place, transform=ax.get_yaxis_transform(), va="center", fontsize="small", color="0.35")
    ax.set(xlabel="log2 fold change at a fixed composition", title=table["contrast"].iloc[0])
    return ax


@literal_names
def replication(adata: AnnData, *, contrast: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw how much of each type's response in the reference's patients is found in the bulk, with 90% intervals.

    An agreement of 1, the dashed line, is the same response in both, and 0 is none of it in the bulk.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`, by a model whose reference has patients' cells.
    contrast
        Needed if there are several.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.replication(bulk)  # doctest: +SKIP
    """
    table = tl.replication(adata, contrast=contrast)
    verdicts = table["replicates"].astype(str)
    ax = ax or new_axes(5 + 0.07 * table["cell_type"].str.len().max(), 1.1 + 0.25 * len(table))
    draw_intervals(ax, table, "agreement", table["cell_type"], verdicts.map(_REPLICATION_COLORS))
    ax.axvline(1, color="0.3", linewidth=0.8, linestyle="--")
    for row, words in enumerate(verdicts.replace({"yes": "replicates", "no": "does not replicate"})):
        ax.text(1.02, row, words, transform=ax.get_yaxis_transform(), va="center", fontsize="small", color="0.35")
    ax.set(xlabel="agreement of the bulk with the cells", title=table["contrast"].iloc[0])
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
        The type to draw, or `"any"` for the tissue's change at a fixed composition.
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
    if cell_type == ANY_TYPE:
        table = tl.regulation(adata, contrast=contrast)
    else:
        table = tl.responses(adata, contrast=contrast, cell_type=cell_type)
    if table["q"].isna().all():
        raise InputError("The dense decoder gives no q-values. Use `response_heatmap`, or the mixture decoder.")
    named = table[table["q"] < q].head(n_labels)
    ax = draw_volcano(table, pd.Series(_symbols(adata, named["gene"]), named.index, dtype=object), q, ax)
    ax.set_title(f"{'The tissue' if cell_type == ANY_TYPE else cell_type}: {table['contrast'].iloc[0]}")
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
    score = score.sort_index(axis=1, key=lambda types: types != ANY_TYPE, kind="stable")
    sure = sure[score.columns]
    margins = 0.075 * sets.str.len().max(), 0.055 * score.columns.str.len().max()
    ax = ax or new_axes(1.3 + margins[0] + max(2.6, 0.3 * score.shape[1]), 0.9 + margins[1] + 0.22 * max(len(sets), 4))
    draw_calls(ax, score, sure, q, "score (t)")
    types = ["the tissue" if name == ANY_TYPE else name for name in score.columns]
    ax.set_xticks(range(score.shape[1]), types, rotation=40, ha="right", rotation_mode="anchor")
    ax.tick_params(axis="y", labelsize="small")
    ax.set_title(contrast or "", loc="left", pad=18)
    return ax


def _symbols(adata: AnnData, genes: Iterable[str]) -> list[str]:
    return list(gene_symbols(adata.var[~adata.var_names.duplicated()].reindex(list(genes))))


def _place(cell_types: str) -> str:
    """Put a cell of the column `cell_types` in words."""
    names = cell_types.split(" | ")
    if cell_types == ANY_TYPE:
        return "type unknown"
    return f"one of {len(names)} types" if len(names) > _MAX_NAMED_TYPES else " or ".join(names)
