"""What the plots share."""

import math
import textwrap
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_rgba_array
from matplotlib.text import Text

from unbraid._runtime._checks import InputError

MAX_VECTOR_POINTS = 2000
P = ParamSpec("P")
Drawn = TypeVar("Drawn", Axes, np.ndarray)
UP = "#b2182b"
DOWN = "#2166ac"
NEITHER = "0.7"
_LEGEND_ROWS = 16
# Paul Tol's "muted" scheme.
_COLOUR_BLIND_SAFE = ["#CC6677", "#332288", "#DDCC77", "#117733", "#88CCEE", "#882255", "#44AA99", "#999933", "#AA4499"]
# Okabe and Ito's scheme, so that groups of samples do not have the cell types' colours.
_GROUP_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]


def literal_names(plot: Callable[P, Drawn]) -> Callable[P, Drawn]:
    """Keep a plot's labels as they are written: matplotlib would typeset a name with two dollar signs as a formula."""

    @wraps(plot)
    def literal(*args: P.args, **kwargs: P.kwargs) -> Drawn:
        drawn = plot(*args, **kwargs)
        for ax in np.ravel(np.asarray(drawn)):
            for text in ax.findobj(Text):
                # The axes' own numbers are formulas too, on a log scale.
                if "$" in text.get_text() and "\\mathdefault" not in text.get_text():
                    text.set_parse_math(False)
        return drawn

    return literal


def new_axes(width: float, height: float) -> Axes:
    """Start a figure, sized in inches, that makes room for its labels and legend."""
    ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def new_panels(n: int, width: float, height: float, ax: np.ndarray | None, columns: int | None = None) -> np.ndarray:
    """Return `n` axes: the user's, or those of a new figure about as wide as a page, with panels of this size."""
    if ax is not None:
        if np.size(np.asarray(ax)) != n:
            raise InputError(f"This plot has {n} panels. Give as many axes, from `plt.subplots`.")
        return np.ravel(np.asarray(ax))
    rows = math.ceil(n / (columns or max(1, int(10.5 / width))))
    columns = math.ceil(n / rows)
    figure = plt.figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = np.array([figure.add_subplot(rows, columns, place + 1) for place in range(n)])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return axes


def wrapped(name: object, width: int) -> str:
    """Break a long name into lines."""
    return textwrap.fill(str(name), width, break_long_words=False)


def palette(n: int) -> list[Any]:
    """Return `n` colours, none of them grey, which is kept for what is unknown. Beyond 50 or so they repeat."""
    if n <= len(_COLOUR_BLIND_SAFE):
        return list(to_rgba_array(_COLOUR_BLIND_SAFE[:n]))
    tab20 = colormaps["tab20"](np.arange(20))
    colors = [*tab20[::2], *tab20[1::2], *colormaps["tab20b"](np.arange(20)), *colormaps["tab20c"](np.arange(20))]
    colors = [color for color in colors if np.ptp(color[:3]) > 0.05]
    return [colors[k % len(colors)] for k in range(n)]


def group_colors(codes: np.ndarray) -> np.ndarray:
    """Return a colour for each code of a group of samples."""
    n = codes.max(initial=0) + 1
    return to_rgba_array(_GROUP_COLORS if n <= len(_GROUP_COLORS) else palette(n))[codes]


def legend_width(names: Collection[object]) -> float:
    """Return about how many inches `side_legend` takes."""
    return math.ceil(len(names) / _LEGEND_ROWS) * (0.6 + 0.07 * max((len(str(name)) for name in names), default=0))


def side_legend(ax: Axes, handles: Iterable[Any], names: Iterable[object]) -> None:
    """Put a legend to the right of the axes."""
    labels = [str(name) for name in names]
    style: dict[str, Any] = {
        "ncols": max(1, math.ceil(len(labels) / _LEGEND_ROWS)),
        "frameon": False,
        "fontsize": "small",
    }
    ax.legend(list(handles), labels, loc="center left", bbox_to_anchor=(1, 0.5), **style)


def color_bar(ax: Axes, drawn: Any, **options: Any) -> None:
    """Add a colour bar that stays shapes in a vector file."""
    if (solids := ax.figure.colorbar(drawn, ax=ax, **options).solids) is not None:
        solids.set(rasterized=False, edgecolor="face")


def call_colors(table: pd.DataFrame, q: float) -> np.ndarray:
    """Return red for each row that rose at an FDR under `q`, blue for each that fell, and grey for the others."""
    return np.where(table["q"] < q, np.where(table["log2fc"] > 0, UP, DOWN), NEITHER)


def draw_intervals(ax: Axes, table: pd.DataFrame, estimate: str, names: Iterable[str], colors: Iterable[str]) -> None:
    """Draw a forest plot: for each row, a point at `estimate` and a line from `lower` to `upper`."""
    rows = np.arange(len(table))
    colors = list(colors)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.hlines(rows, table["lower"], table["upper"], colors=colors)
    ax.scatter(table[estimate], rows, s=20, c=colors, zorder=3)
    ax.set_yticks(rows, list(names))
    ax.set_ylim(len(rows) - 0.5, -0.5)


def draw_matrix(ax: Axes, table: pd.DataFrame, **style: Any) -> QuadMesh:
    """Draw a table as coloured cells, centred on whole numbers. Unlike an image, they stay shapes in a vector file."""
    rows, columns = (np.arange(size) for size in table.shape)
    edges = (np.arange(size + 1) - 0.5 for size in table.shape[::-1])
    mesh = ax.pcolormesh(*edges, table.to_numpy(float), edgecolors="white", linewidth=0.5, **style)
    ax.set_xticks(columns, map(str, table.columns))
    ax.set_yticks(rows, map(str, table.index))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return mesh


def draw_calls(ax: Axes, values: pd.DataFrame, q_values: pd.DataFrame, q: float, label: str) -> None:
    """Draw signed values as a matrix in which those under `q` fill their cell, and the others are only a dot."""
    is_guess = (q_values >= q).to_numpy()
    limit = float(np.nanmax(values.abs().to_numpy(float), initial=0)) or 1
    style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    mesh = draw_matrix(ax, values.mask(is_guess), **style)
    rows, columns = np.nonzero(is_guess)
    ax.scatter(columns, rows, s=14, c=values.to_numpy(float)[is_guess], edgecolors="0.75", linewidths=0.3, **style)
    ax.set_xlim(-0.5, values.shape[1] - 0.5)
    if q_values.notna().any(axis=None):
        key = f"filled: FDR < {q:g}; dots: guesses" if (q_values < q).any(axis=None) else f"none at FDR < {q:g}"
        ax.annotate(key, (0, 1), (0, 4), "axes fraction", "offset points", fontsize="small", color="0.35")
    color_bar(ax, mesh, label=label, aspect=12, pad=0.02)
