"""Plots of how proportions and patients' scores go with an outcome."""

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from unbraid._runtime._checks import InputError, examples
from unbraid.pl._common import DOWN, UP, call_colors, draw_intervals, literal_names, new_axes
from unbraid.tl._outcomes import predictors, stored_endpoints


@literal_names
def outcomes(table: pd.DataFrame, *, q: float = 0.05, n_rows: int = 40, ax: Axes | None = None) -> Axes:
    """Draw a forest plot of each proportion's and each score's effect on an outcome, with its 90% interval.

    Parameters
    ----------
    table
        From :func:`unbraid.tl.outcomes`.
    q
        The FDR under which an effect is drawn in colour.
    n_rows
        Of a longer table, this many of the surest rows are drawn.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> bulk.obs["crp"] = 100 * bulk.obsm["true_proportions"]["B cells"]
    >>> ax = ub.pl.outcomes(ub.tl.outcomes(bulk, "crp"))
    """
    if table.empty:
        raise InputError("The table of outcomes has no rows to draw.")
    measure = table.attrs.get("measure", "effect")
    shown = table.reset_index(drop=True).nsmallest(n_rows, "q").sort_index()
    names = shown["cell_type"].astype(str) + " " + shown["kind"].astype(str)
    several = shown["outcome"].nunique() > 1
    if several:
        names = shown["outcome"].astype(str) + ", " + names
    ax = ax or new_axes(3.8 + 0.07 * names.str.len().max(), 1.1 + 0.25 * len(shown))
    draw_intervals(ax, shown, "effect", names, call_colors(shown.assign(log2fc=shown["effect"]), q))
    ax.set_title("" if several else str(shown["outcome"].iloc[0]))
    ax.set_xlabel(f"{measure} per standard deviation")
    return ax


@literal_names
def survival(
    adata: AnnData,
    outcome_key: str,
    event_key: str,
    cell_type: str,
    *,
    kind: Literal["proportion", "response"] = "response",
    contrast: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw Kaplan–Meier curves of the subjects above and below the median of a type's score or proportion.

    The subjects and the adjusted values are those of :func:`unbraid.tl.outcomes`, whose test needs no such split.

    Parameters
    ----------
    adata, outcome_key, event_key
        As for :func:`unbraid.tl.outcomes`.
    cell_type, kind
        Whose `"response"` or `"proportion"` splits the subjects.
    contrast
        Needed for a response if there are several.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes. Ticks on the curves mark the censored subjects.

    Examples
    --------
    >>> bulk.obs["months"] = 100 * bulk.obsm["true_proportions"]["B cells"]
    >>> bulk.obs["died"] = 1
    >>> ax = ub.pl.survival(bulk, "months", "died", "Monocytes")
    """
    (endpoint,) = stored_endpoints(adata, outcome_key, event_key)
    values = endpoint.adjusted(_predictor(adata, kind, contrast, cell_type))
    if values is None or endpoint.events is None or (endpoint.is_condition and kind == "response"):
        raise InputError(f"The {kind} of {cell_type!r} cannot be told from the condition and the covariates.")
    ax = ax or new_axes(4.2, 3.2)
    high = values > values.median()
    for name, group, color in (("higher half", high, UP), ("lower half", ~high, DOWN)):
        _draw_curve(ax, endpoint.values[group], endpoint.events[group], f"{name} ({group.sum()})", color)
    ax.set(xlabel=outcome_key, ylabel="share with no event", title=f"{cell_type} {kind}", ylim=(0, 1.03))
    ax.set_xlim(left=0)
    ax.legend(frameon=False, fontsize="small")
    return ax


def _predictor(adata: AnnData, kind: str, contrast: str | None, cell_type: str) -> pd.Series:
    table = predictors(adata)
    found = {key[1]: table[key] for key in table if (key[0], key[2]) == (kind, cell_type)}
    if not found:
        known = examples(dict.fromkeys(f"{key[2]} {key[0]}" for key in table), 20)
        raise InputError(f"There is no {kind} of {cell_type!r} here, only {known}.")
    if kind == "proportion" or (contrast is None and len(found) == 1):
        return next(iter(found.values()))
    if contrast not in found:
        raise InputError(f"Name a contrast: one of {examples(found, 20)}.")
    return found[contrast]


def _draw_curve(ax: Axes, times: pd.Series, events: pd.Series, label: str, color: str) -> None:
    from statsmodels.duration.survfunc import SurvfuncRight

    curve = SurvfuncRight(times.to_numpy(), events.to_numpy(int))
    steps = np.append(0, curve.surv_times)
    shares = np.append(1, curve.surv_prob)
    ax.step([*steps, times.max()], [*shares, shares[-1]], where="post", color=color, label=label)
    censored = times[~events]
    ax.plot(censored, shares[np.searchsorted(steps, censored, side="right") - 1], "|", color=color)
