"""The volcano plot that both models use."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from unbraid.pl._common import NEITHER, call_colors, new_axes

_POINTS_INCHES = 3.0
_LETTER_INCHES = 0.07
"""The width of a wide letter at the size of the labels."""


def draw_volcano(table: pd.DataFrame, names: pd.Series, q: float, ax: Axes | None, smallest_q: float = 1e-6) -> Axes:
    """Draw `log2fc` against `q`, and write `names`, which are indexed as the table is, beside their points.

    The surest genes crowd together, so the names stand in a margin on either side, as wide as the longest needs.
    """
    table = table.assign(height=-np.log10(table["q"].clip(lower=smallest_q)))
    named = table.loc[names.index].assign(label=names)
    sides = {side: named[side * named["log2fc"] > 0] for side in (-1, 1)}
    margins = {side: 0.15 + _LETTER_INCHES * max(map(len, rows["label"]), default=0) for side, rows in sides.items()}
    ax = ax or new_axes(0.65 + _POINTS_INCHES + sum(margins.values()), 3.8)
    for color, rows in table.groupby(call_colors(table, q), sort=False):
        ax.plot(rows["log2fc"], rows["height"], "o", ms=2.5, mew=0, color=color, zorder=2 + (color != NEITHER))

    # Changes per year may all be small. With no call, though, a narrow axis would only magnify the noise.
    reach = max(1.05 * table["log2fc"].abs().max(), 0 if (table["q"] < q).any() else 1)
    top = 1.05 * max(table["height"].max(), -1.5 * np.log10(q))
    for side, rows in sides.items():
        _write_names(ax, rows, side, reach, top)
    per_inch = 2 * reach / _POINTS_INCHES
    ax.set_xlim(-reach - per_inch * margins[-1], reach + per_inch * margins[1])
    ax.axhline(-np.log10(q), color="0.5", linewidth=0.8, linestyle="--")
    ax.set(xlabel="log2 fold change", ylabel="−log10 q", ylim=(0, top))
    return ax


def _write_names(ax: Axes, rows: pd.DataFrame, side: int, reach: float, top: float) -> None:
    rows = rows.assign(size=rows["log2fc"].abs()).sort_values(["height", "size"], ascending=False)
    for place, row in enumerate(rows.itertuples()):
        ax.annotate(
            row.label,
            (row.log2fc, row.height),
            (side * 1.04 * reach, top * (0.96 - place * min(0.065, 0.9 / len(rows)))),
            fontsize="x-small",
            fontstyle="italic",
            ha="left" if side > 0 else "right",
            va="center",
            arrowprops={"arrowstyle": "-", "color": "0.6", "linewidth": 0.4, "relpos": (float(side < 0), 0.5)},
        )
