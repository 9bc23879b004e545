"""Plots of what lies below a cell type's label: states, ambient RNA and patients' programmes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.pl._common import literal_names, new_axes

if TYPE_CHECKING:
    from unbraid.strastive import States, Subtypes

_Q = 0.05
_MAX_CELLS = 10_000


@literal_names
def state_map(states: States, cell_type: str, *, ax: Axes | None = None) -> Axes:
    """Draw a type's cells, coloured by how much more common their state is. Cells that are not called are grey.

    Parameters
    ----------
    states
        From :meth:`unbraid.StrastiveVI.find_states`.
    cell_type
        The type to draw.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.state_map(strastive.find_states(), "T")
    """
    tested = states.cells.dropna(subset="abundance_q")
    cells = tested[tested["cell_type"] == cell_type]
    if cells.empty:
        raise InputError(f"Choose a cell type whose states were tested: {examples(tested['cell_type'].unique(), 20)}.")
    cells = cells.sample(min(len(cells), _MAX_CELLS), random_state=0)
    called = cells[cells["abundance_q"] < _Q]
    limit = max(np.abs(called["abundance_log2fc"].to_numpy()).max(initial=0), 1)
    ax = ax or new_axes(4.4, 3.6)
    style: dict = {"s": 6, "linewidths": 0, "rasterized": True}
    ax.scatter(cells["state_1"], cells["state_2"], color="0.8", **style)
    colours = {"c": called["abundance_log2fc"], "cmap": "coolwarm", "vmin": -limit, "vmax": limit}
    points = ax.scatter(called["state_1"], called["state_2"], **colours, **style)
    ax.figure.colorbar(points, ax=ax, label="log2 change in abundance")
    ax.set(xlabel="first axis of states", ylabel="second axis of states", title=cell_type, xticks=[], yticks=[])
    return ax


@literal_names
def ambient_shares(samples: pd.DataFrame, target: str, *, ax: Axes | None = None) -> Axes:
    """Draw each sample's share of ambient RNA against a target.

    Parameters
    ----------
    samples
        The first table of :meth:`unbraid.StrastiveVI.estimate_ambient`.
    target
        The target's name.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.ambient_shares(strastive.estimate_ambient()[0], "age")
    """
    samples = samples[require_column(samples, target, "The table of samples", complete=False).notna()]
    ax = ax or new_axes(3.6, 3.2)
    x = samples[target].to_numpy()
    if not pd.api.types.is_numeric_dtype(samples[target]):
        codes, names = pd.factorize(samples[target], sort=True)
        x = codes + np.random.default_rng(0).uniform(-0.2, 0.2, len(codes))
        ax.set_xticks(range(len(names)), names)
    ax.plot(x, 100 * samples["ambient"], "o", ms=4)
    ax.set(xlabel=target, ylabel="ambient RNA, % of reads", ylim=(0, None))
    return ax


@literal_names
def donor_map(subtypes: Subtypes, *, axes: str = "programme", ax: Axes | None = None) -> Axes:
    """Draw the patients on two programmes, or on two principal components of their sums, coloured by subtype.

    Parameters
    ----------
    subtypes
        From :meth:`unbraid.StrastiveVI.find_subtypes`.
    axes
        `"programme"` or `"pc"`. The axis that parts the patients best comes first, if it is of this kind.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.donor_map(strastive.find_subtypes(), axes="pc")
    """
    names = [name for name in subtypes.donors.columns if name.startswith(f"{axes}_")]
    if not names:
        raise InputError(f"`axes` must be 'programme' or 'pc', not {axes!r}.")
    x, y, *_ = [*sorted(names, key=lambda name: name != subtypes.axis), "pc_1"]
    ax = ax or new_axes(3.8, 3.4)
    for number, donors in subtypes.donors.groupby("subtype"):
        ax.plot(donors[x], donors[y], "o", ms=5, label=f"subtype {number}")
    ax.set(xlabel=x.replace("_", " ").replace("pc", "PC"), ylabel=y.replace("_", " ").replace("pc", "PC"))
    if subtypes.donors["subtype"].nunique() > 1:
        ax.legend(frameon=False, fontsize="small")
    return ax
