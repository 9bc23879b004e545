"""Plots of StrastiveVI's tables."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.pl._common import draw_matrix, literal_names, new_axes
from unbraid.pl._volcano import draw_volcano

_Q = 0.05
_SPLIT_COLORS = {
    "train": "0.75",
    "validation": "C1",
    "test": "C0",
    "new": "C2",
    "out of fold": "C0",
    "out of distribution": "C3",
}


@literal_names
def predictions(donors: pd.DataFrame, target: str, *, ax: Axes | None = None) -> Axes:
    """Draw predicted against true values, a point per row of :meth:`unbraid.StrastiveVI.predict_donors`.

    Training donors are grey. For classes, the height is the probability of the last class if there are two,
    and otherwise of the true one.

    Parameters
    ----------
    donors
        The table of donors.
    target
        The target's name.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.predictions(strastive.predict_donors(), "age")
    """
    donors = donors[require_column(donors, target, "The table of donors", complete=False).notna()]
    ax = ax or new_axes(3.8, 3.6)
    if f"predicted_{target}_lower" in donors:
        x, columns, label = donors[target].to_numpy(float), [f"predicted_{target}"] * len(donors), f"predicted {target}"
        ax.axline((x.mean(), x.mean()), slope=1, color="0.5", linewidth=0.8, linestyle="--")
    else:
        prefix = f"probability_{target}_"
        levels = [
            name.removeprefix(prefix)
            for name in donors.columns
            if name.startswith(prefix) and f"{name}_lower" in donors
        ]
        donors = donors[donors[target].isin(levels)]
        x = pd.Index(levels).get_indexer(pd.Index(donors[target])) + np.random.default_rng(0).uniform(
            -0.2, 0.2, len(donors)
        )
        columns = [prefix + (levels[1] if len(levels) == 2 else level) for level in donors[target]]
        label = f"probability of {levels[1] if len(levels) == 2 else 'the true class'}"
        ax.set_xticks(range(len(levels)), levels)
    y, lower, upper = (
        np.array([donors[name + end].iloc[i] for i, name in enumerate(columns)]) for end in ("", "_lower", "_upper")
    )
    parts = np.full(len(donors), "out of fold") if "fold" in donors else donors["split"].to_numpy()
    if "in_distribution" in donors:
        parts = np.where(donors["in_distribution"].fillna(True), parts, "out of distribution")
    for part, color in _SPLIT_COLORS.items():
        if (rows := parts == part).any():
            ax.errorbar(
                x[rows], y[rows], np.abs([y - lower, upper - y])[:, rows], fmt="o", ms=4, color=color, label=part
            )
    ax.set(xlabel=target, ylabel=label)
    ax.legend(frameon=False, fontsize="small")
    return ax


@literal_names
def donor_scores(donors: pd.DataFrame, target: str, *, ax: Axes | None = None) -> Axes:
    """Draw a cohort's predictions in rising order. No labels are needed.

    Parameters
    ----------
    donors
        From :meth:`unbraid.StrastiveVI.predict_donors`, or :meth:`~unbraid.StrastiveVI.predict` for cells.
    target
        The target's name. For classes, the height is the probability of not being the control.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.donor_scores(strastive.predict_donors(), "age")
    """
    predicted = require_column(donors, f"predicted_{target}", "The table of predictions", complete=False)
    label = f"predicted {target}"
    if isinstance(predicted.dtype, pd.CategoricalDtype):
        control, *others = predicted.cat.categories
        predicted = 1 - donors[f"probability_{target}_{control}"]
        label = f"probability of {others[0] if len(others) == 1 else f'not being {control}'}"
    order = np.argsort(predicted.to_numpy(), kind="stable")
    flags = donors["in_distribution"].fillna(True) if "in_distribution" in donors else np.ones(len(donors))
    inside = np.asarray(flags, bool)[order]
    ax = ax or new_axes(4.2, 3.2)
    for rows, color, name in ((inside, "C0", "in distribution"), (~inside, "C3", "out of distribution")):
        if rows.any():
            ax.plot(np.flatnonzero(rows) + 1, predicted.to_numpy()[order][rows], "o", ms=4, color=color, label=name)
    ax.set(xlabel=f"{'donors' if 'n_cells' in donors else 'cells'}, in rising order", ylabel=label)
    ax.locator_params(axis="x", integer=True)
    if not inside.all():
        ax.legend(frameon=False, fontsize="small")
    return ax


@literal_names
def attributions(
    genes: pd.DataFrame,
    *,
    cell_type: str = "all",
    contrast: str | None = None,
    n_genes: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Draw the largest attributions of :meth:`unbraid.StrastiveVI.rank_genes`.

    Bars are dark where the donor-level test agrees: q < 0.05, with an effect of the same sign.

    Parameters
    ----------
    genes
        The table of genes.
    cell_type, contrast
        The rows to draw. Name the contrast if the table has several.
    n_genes
        How many genes to draw.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.attributions(strastive.rank_genes(max_cells=20), cell_type="monocyte")
    """
    rows = _one_comparison(genes, cell_type, contrast)
    top = rows.loc[rows["attribution"].abs().nlargest(n_genes).index[::-1]]
    ax = ax or new_axes(4, 1 + 0.18 * len(top))
    agrees = (top["q"] < _Q) & (top["effect"] * top["attribution"] > 0)
    colors = np.where(agrees, "C0", "0.75").tolist()
    ax.barh(range(len(top)), top["attribution"], color=colors, tick_label=list(top.get("symbol", top["gene"])))
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set(xlabel="attribution", title=f"{top['contrast'].iloc[0]}, {cell_type}")
    ax.tick_params(axis="y", labelsize="small")
    ax.locator_params(axis="x", nbins=4)
    if rows["q"].notna().any():
        ax.set_xlabel("attribution (blue: q < 0.05 in donors)")
    return ax


@literal_names
def probe_matrix(probes: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw how well each space gives each covariate, from the `probes` of an evaluation.

    The shade runs from chance (white) to perfect. Each covariate should be dark in its own space alone.

    Parameters
    ----------
    probes
        The table of probes.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.probe_matrix(strastive.evaluate(n_folds=0).probes)
    """
    if probes.empty:
        raise InputError("There are no probes. Call `model.evaluate()` with `baselines=True`.")
    table = probes.assign(shade=(probes["value"] - probes["chance"]) / (1 - probes["chance"]))
    row, covariates = pd.factorize(
        table["covariate"] + "\n" + table["metric"] + ", chance " + table["chance"].map("{:.2f}".format)
    )
    column, spaces = pd.factorize(table["space"])
    shades = np.full((len(covariates), len(spaces)), np.nan)
    shades[row, column] = table["shade"]
    ax = ax or new_axes(4.2, 0.8 + 0.7 * len(covariates))
    draw_matrix(ax, pd.DataFrame(shades, covariates, spaces + "\nspace"), cmap="Blues", vmin=0, vmax=1)
    for i, j, value in zip(row, column, table["value"], strict=True):
        text = "not scored" if np.isnan(value) else f"{value:.2f}"
        ax.text(j, i, text, ha="center", va="center", color="white" if shades[i, j] > 0.6 else "black")
    return ax


@literal_names
def cell_type_signal(cell_types: pd.DataFrame, target: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each cell type's held-out score and adjusted p-value. Types with a signal are blue.

    Parameters
    ----------
    cell_types
        The table of that name from :meth:`unbraid.StrastiveVI.evaluate`.
    target
        The target, if there are several.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.cell_type_signal(strastive.evaluate(baselines=False, n_folds=0).cell_types)
    """
    rows = cell_types[(cell_types["target"] == target) | (target is None)]
    if rows["target"].nunique() != 1:
        raise InputError(f"Choose one target: {examples(cell_types['target'].unique(), 10)}.")
    rows = rows.sort_values(["signal", "score"], na_position="first")
    is_auc = rows["metric"].iloc[0] == "auc"
    chance, y, colors = 0.5 * is_auc, np.arange(len(rows)), np.where(rows["signal"], "C0", "0.65").tolist()
    ax = ax or new_axes(5.5, 1.1 + 0.22 * len(rows))
    ax.hlines(y, chance, rows["score"], colors)
    ax.scatter(rows["score"], y, c=colors, zorder=3)
    ax.axvline(chance, color="black", linewidth=0.8)
    ax.set_yticks(y, rows["cell_type"])
    notes = [
        "no verdict" if np.isnan(p) else f"p = {p:.2g}" + ", not linear" * (bend <= _Q)
        for p, bend in zip(rows["p_value"], rows["bend_p_value"], strict=True)
    ]
    side = ax.secondary_yaxis("right")
    side.set_yticks(y, notes, fontsize="small")
    side.tick_params(length=0)
    side.spines[:].set_visible(False)
    label = f"held-out {'AUC' if is_auc else 'r'} (blue: signal)"
    ax.set(xlabel=label, title=rows["target"].iloc[0], ylim=(-0.7, len(rows) - 0.3), xlim=(None, 1.03))
    return ax


@literal_names
def gene_volcano(
    genes: pd.DataFrame,
    *,
    cell_type: str = "all",
    contrast: str | None = None,
    n_labels: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """Draw each gene's fold change against its FDR, with donors as the replicates.

    Parameters
    ----------
    genes
        From :meth:`unbraid.StrastiveVI.differential_expression` or :meth:`~unbraid.StrastiveVI.rank_genes`.
    cell_type, contrast
        The rows to draw. Name the contrast if the table has several.
    n_labels
        How many of the most significant genes to name.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.gene_volcano(strastive.differential_expression())
    """
    rows = _one_comparison(genes, cell_type, contrast)
    name = rows["contrast"].iloc[0]
    rows = rows.dropna(subset="q").sort_values("p_value", ignore_index=True)
    names = rows.get("symbol", rows["gene"])[rows["q"] < _Q].head(n_labels)
    ax = draw_volcano(rows.assign(log2fc=rows["effect"]), names, _Q, ax, smallest_q=1e-300)
    unit = " per unit" * name.startswith("per unit of ")
    ax.set(xlabel=f"log2 fold change{unit}", ylabel="−log10 FDR", title=f"{name}, {cell_type}")
    ax.locator_params(axis="x", nbins=5)
    return ax


def _one_comparison(genes: pd.DataFrame, cell_type: str, contrast: str | None) -> pd.DataFrame:
    rows = genes[(genes["cell_type"] == cell_type) & ((genes["contrast"] == contrast) | (contrast is None))]
    if len(rows[["target", "contrast"]].drop_duplicates()) != 1:
        raise InputError(
            f"Choose one contrast ({examples(genes['contrast'].unique(), 10)}) of one target, "
            f"and one cell type ({examples(genes['cell_type'].unique(), 20)})."
        )
    return rows
