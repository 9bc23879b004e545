"""Plots of StrastiveVI's tables."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from unbraid._core._checks import InputError, examples, require_column
from unbraid.pl._common import draw_matrix, literal_names, new_axes

_SPLIT_COLORS = {"train": "0.75", "validation": "C1", "test": "C0", "new": "C2", "out of fold": "C0"}


@literal_names
def predictions(donors: pd.DataFrame, target: str, *, ax: Axes | None = None) -> Axes:
    """Draw predicted against true values, a point per row of :meth:`unbraid.StrastiveVI.predict_donors`.

    Training donors are grey. For classes, the height is the probability of the last class if there are two,
    and otherwise of the true one.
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
    for part, color in _SPLIT_COLORS.items():
        if (rows := parts == part).any():
            ax.errorbar(
                x[rows], y[rows], np.abs([y - lower, upper - y])[:, rows], fmt="o", ms=4, color=color, label=part
            )
    ax.set(xlabel=target, ylabel=label)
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
    Name the `contrast` if the table has several.
    """
    rows = genes[(genes["cell_type"] == cell_type) & ((genes["contrast"] == contrast) | (contrast is None))]
    if len(rows[["target", "contrast"]].drop_duplicates()) != 1:
        raise InputError(
            f"Choose one contrast ({examples(genes['contrast'].unique(), 10)}) of one target, "
            f"and one cell type ({examples(genes['cell_type'].unique(), 20)})."
        )
    top = rows.loc[rows["attribution"].abs().nlargest(n_genes).index[::-1]]
    ax = ax or new_axes(4, 1 + 0.18 * len(top))
    agrees = (top["q"] < 0.05) & (top["effect"] * top["attribution"] > 0)
    ax.barh(top["gene"], top["attribution"], color=np.where(agrees, "C0", "0.75").tolist())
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
        ax.text(j, i, f"{value:.2f}", ha="center", va="center", color="white" if shades[i, j] > 0.6 else "black")
    return ax
