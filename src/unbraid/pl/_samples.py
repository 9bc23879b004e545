"""Plots of what BuDDI finds in each sample: its proportions, scores and latent factors."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from unbraid import tl
from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.pl._common import (
    MAX_VECTOR_POINTS,
    color_bar,
    group_colors,
    legend_width,
    literal_names,
    new_axes,
    new_panels,
    palette,
    side_legend,
    wrapped,
)
from unbraid.tl._bulk import scored_samples
from unbraid.tl._factors import factors as stored_factors

MAX_NAMED_SAMPLES = 80
MAX_BARS = 600
MAX_GROUPS = 12
_MAX_PAIRS = 200


@literal_names
def proportions(adata: AnnData, *, groupby: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw a stacked bar for each sample.

    Up to 80 samples are named. More are sorted by the largest type, and of over 600 an evenly spaced 600 are drawn.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    groupby
        A column of `obs`. Its groups are drawn as blocks; over 12 different numbers only set the order.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.proportions(bulk, groupby="condition")
    """
    adata = scored_samples(adata)
    table = tl.proportions(adata)
    by_largest = np.argsort(-table[table.mean().idxmax()].to_numpy(), kind="stable")
    layout = _Layout(adata, groupby, np.arange(len(table)) if len(table) <= MAX_NAMED_SAMPLES else by_largest)
    table = table.iloc[layout.rows]
    ax = ax or new_axes(layout.width + legend_width(table.columns), 3.2 + layout.margin)
    tops, colors = table.cumsum(axis=1), [*palette(table.shape[1] - 1), "0.85"]
    # One outline per type: a shape for each bar is slow to draw and to open.
    edges, drawn = layout.edges(0.45 if layout.names else 0.5), []
    for name, color in zip(table, colors, strict=True):
        low, high = (np.insert(y.to_numpy(), range(1, len(y)), 0) for y in (tops[name] - table[name], tops[name]))
        drawn.append(ax.stairs(high, edges, baseline=low, fill=True, color=color, linewidth=0))
    ax.set(ylabel=table.columns.name, ylim=(0, 1))
    layout.label(ax)
    side_legend(ax, drawn[::-1], table.columns[::-1])
    return ax


@literal_names
def proportions_by_condition(
    adata: AnnData,
    groupby: str,
    *,
    subject_key: str | None = None,
    cell_types: Sequence[str] | None = None,
    ax: np.ndarray | None = None,
) -> np.ndarray:
    """Draw each type's proportion by condition, with a point for each sample and a bar at each group's median.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    groupby
        A column of `obs`. Over 12 different numbers are drawn on a scale.
    subject_key
        A column of subjects, to join each one's samples by a line. Over 200 lines are not drawn.
    cell_types
        By default all, and `unknown`.
    ax
        An array with an axes for each type. By default a new figure.

    Returns
    -------
    The axes, one for each type.

    Examples
    --------
    >>> axes = ub.pl.proportions_by_condition(bulk, "condition", subject_key="subject")
    """
    adata = scored_samples(adata)
    table, column = tl.proportions(adata), _column(adata, groupby)
    if absent := [name for name in cell_types or () if name not in table]:
        raise InputError(f"There is no cell type {examples(absent)}, only {examples(table.columns, 20)}.")
    table, (codes, levels) = table[list(cell_types or table.columns)], _levels(column)
    subjects = np.full(len(table), -1) if subject_key is None else _column(adata, subject_key).factorize()[0]
    subjects = np.where(subjects < 0, len(table) + np.arange(len(table)), subjects)
    # A subject's points share their sideways offset, so that the lines between them stay parallel.
    jitter = np.random.default_rng(0).uniform(-0.18, 0.18, 2 * len(table))[subjects]
    on_scale = _is_quantity(column)
    x = column.to_numpy(float, na_value=np.nan) if on_scale else codes + jitter
    order = np.lexsort((x, subjects))
    paths = np.split(order, np.flatnonzero(np.diff(subjects[order])) + 1)
    paths = [rows for rows in paths if codes[rows[0]] != codes[rows[-1]]]

    width, longest = 2.0 if on_scale else 0.75 + 0.42 * max(len(levels), 2.5), max(map(len, levels))
    axes = new_panels(table.shape[1], width, 1.9 + (0 if on_scale else 0.045 * longest), ax)
    colors = group_colors(codes * (not on_scale))
    for panel, (name, values) in zip(axes, table.items(), strict=True):
        y = values.to_numpy()
        if len(paths) <= _MAX_PAIRS:
            lines = [np.column_stack([x[rows], y[rows]]) for rows in paths]
            panel.add_collection(LineCollection(lines, colors="0.7", linewidths=0.6, zorder=1))
        panel.scatter(
            x, y, s=np.clip(1500 / len(y), 1, 14), c=colors, linewidths=0, rasterized=len(y) > MAX_VECTOR_POINTS
        )
        if on_scale:
            panel.set_xlabel(groupby)
        else:
            places = np.arange(len(levels))
            panel.hlines(values.groupby(codes).median(), places - 0.3, places + 0.3, color="k", lw=1.2, zorder=0)
            panel.set_xticks(places, levels, rotation=40, ha="right", rotation_mode="anchor")
            panel.set_xlim(-0.6, len(levels) - 0.4)
        panel.set_title(wrapped(name, int(10 * width)), fontsize="medium")
        panel.set_ylim(0, max(1.08 * y.max(), 0.01))
        panel.locator_params(axis="y", nbins=4)
        panel.tick_params(labelsize="small")
        if (place := panel.get_subplotspec()) is None or place.is_first_col():
            panel.set_ylabel(table.columns.name)
    return axes


@literal_names
def patient_scores(
    adata: AnnData,
    *,
    groupby: str | None = None,
    contrast: str | None = None,
    cell_type: str | Sequence[str] | None = None,
    ax: np.ndarray | None = None,
) -> np.ndarray:
    """Draw how strongly each sample shows each type's response, with its 90% credible interval.

    Samples stand in the same order in every panel: by group, and then by the first type's score. Up to 80 are named,
    and up to 600 have their intervals drawn.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    groupby
        A column of `obs`, such as the condition or an outcome. Over 12 different numbers are drawn on a scale.
    contrast
        Needed if there are several.
    cell_type
        One type or several. By default all that have scores.
    ax
        An array with an axes for each type. By default a new figure.

    Returns
    -------
    The axes, one for each type.

    Examples
    --------
    >>> axes = ub.pl.patient_scores(bulk, groupby="condition")
    """
    chosen = [cell_type] if cell_type is None or isinstance(cell_type, str) else cell_type
    table = pd.concat([tl.patient_scores(adata, contrast=contrast, cell_type=name) for name in chosen])
    if table.empty:
        raise InputError("The samples have no scores for this contrast.")
    types, first = table["cell_type"].unique(), table.drop_duplicates("sample").sort_values("score")["sample"]
    column = None if groupby is None else _column(adata, groupby).loc[first]
    codes, levels = (np.zeros(len(first), int), []) if column is None else _levels(column)
    places = pd.Series(codes, first.to_numpy()).sort_values(kind="stable")
    on_scale = column is not None and _is_quantity(column)
    x = (
        column.astype(float)
        if column is not None and on_scale
        else places * max(1, len(first) / 40) + np.arange(len(first))
    )
    named, many = not on_scale and len(first) <= MAX_NAMED_SAMPLES, len(first) > MAX_BARS

    width = np.clip(1.5 + 0.14 * len(first), 4.5, 11) if named else 6
    margin = 0.5 + named * 0.06 * max(map(len, first))
    axes = new_panels(len(types), width, 1.6 + margin / len(types), ax, columns=1)
    colors = pd.DataFrame(group_colors(places.to_numpy() * (not on_scale)), places.index)
    for panel, name in zip(axes, types, strict=True):
        rows = table[table["cell_type"] == name]
        at, shade = x[rows["sample"]].to_numpy(), colors.loc[rows["sample"]].to_numpy()
        for level in (0, 1):
            panel.axhline(level, color="0.6", linewidth=0.6, linestyle="--" if level else "-", zorder=0)
        if not many:
            panel.vlines(at, rows["lower"], rows["upper"], colors=shade, linewidth=1 if named else 0.5)
        size = np.clip(1500 / len(rows), 1, 14)
        panel.scatter(at, rows["score"], s=size, c=shade, linewidths=0, rasterized=len(rows) > MAX_VECTOR_POINTS)
        panel.set_ylabel(f"{wrapped(name, 18)}\nscore")
        if not on_scale:
            panel.set(xlim=(-1, x.max() + 1), xticks=[])
    if named:
        axes[-1].set_xticks(x, x.index, rotation=90, fontsize="x-small")
    else:
        axes[-1].set_xlabel(str(groupby) if on_scale else "samples")
    if column is not None and not on_scale:
        _name_blocks(axes[0], x.to_numpy(), places.to_numpy(), levels)
    return axes


@literal_names
def factors(adata: AnnData, *, groupby: str | None = None, n_factors: int = 8, ax: Axes | None = None) -> Axes:
    """Draw the strongest latent factors in each sample, so that a batch or an outlier shows.

    Samples keep their order within a group. Up to 80 are named, and of over 600 an evenly spaced 600 are drawn.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    groupby
        A column of `obs`. Its groups are drawn as blocks; over 12 different numbers only set the order.
    n_factors
        At most this many are drawn.
    ax
        Where to draw. By default a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.factors(bulk, groupby="condition")
    """
    adata = scored_samples(adata)
    table = stored_factors(adata).iloc[:, :n_factors]
    if table.empty:
        raise InputError("The model found no latent factor.")
    table = ((table - table.mean()) / table.std()).fillna(0)
    layout = _Layout(adata, groupby, np.arange(len(table)))
    ax = ax or new_axes(layout.width + 1, 0.9 + 0.2 * max(table.shape[1], 4) + layout.margin)
    cells = np.insert(table.to_numpy(float)[layout.rows], range(1, len(layout.rows)), np.nan, axis=0).T
    edges = layout.edges(0.5), np.arange(table.shape[1] + 1) + 0.5
    mesh = ax.pcolormesh(*edges, cells, cmap="PuOr_r", vmin=-3, vmax=3, rasterized=cells.size > MAX_VECTOR_POINTS)
    ax.set(ylabel="latent factor", yticks=range(1, table.shape[1] + 1), ylim=(table.shape[1] + 0.5, 0.5))
    layout.label(ax)
    color_bar(ax, mesh, label="z-score", aspect=12, pad=0.02)
    return ax


class _Layout:
    """Places for samples along the horizontal: in blocks by `groupby`, and within a block in the given order."""

    def __init__(self, adata: AnnData, groupby: str | None, order: np.ndarray) -> None:
        column = None if groupby is None else _column(adata, groupby)
        codes, self.levels = (np.zeros(adata.n_obs, int), []) if column is None else _levels(column)
        order = order[np.argsort(codes[order], kind="stable")]
        self.rows = order[np.linspace(0, len(order) - 1, min(len(order), MAX_BARS)).round().astype(int)]
        self.rising = groupby if column is not None and _is_quantity(column) else None
        self.codes = codes[self.rows] * (self.rising is None)
        self.x = np.arange(len(self.rows)) + self.codes * max(1, len(self.rows) / 40)
        self.names = list(adata.obs_names[self.rows]) if adata.n_obs <= MAX_NAMED_SAMPLES else []
        self.width, self.margin = min(11, 2.2 + 0.14 * self.x[-1]), 0.06 * max(map(len, self.names), default=0)

    def edges(self, half_width: float) -> np.ndarray:
        return np.add.outer(self.x, [-half_width, half_width]).ravel()

    def label(self, ax: Axes) -> None:
        ax.set_xticks(self.x[: len(self.names)], self.names, rotation=90, fontsize="x-small")
        ax.tick_params(axis="x", length=0)
        ax.set_xlim(-1, self.x[-1] + 1)
        if self.rising:
            ax.set_xlabel(f"samples, by rising {self.rising}")
        elif self.levels:
            _name_blocks(ax, self.x, self.codes, self.levels)


def _column(adata: AnnData, key: str) -> pd.Series:
    return require_column(adata.obs, key, "`adata.obs`", complete=False)


def _is_quantity(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" and column.nunique() > MAX_GROUPS


def _levels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's code and the levels' names, in order, with blanks last."""
    codes, levels = column.factorize(sort=True, use_na_sentinel=False)
    return codes, ["(blank)" if pd.isna(x) else f"{x:g}" if isinstance(x, float) else str(x) for x in levels]


def _name_blocks(ax: Axes, x: np.ndarray, codes: np.ndarray, levels: list[str]) -> None:
    """Write each group's name above its block, slanted if neighbours would touch."""
    centres = pd.Series(x).groupby(codes).mean()
    names = [levels[code] for code in centres.index]
    inches = np.diff(centres) / (np.ptp(x) + 2) * 0.7 * ax.figure.bbox.width / ax.figure.dpi
    fits = all(0.045 * (len(a) + len(b)) < gap for a, b, gap in zip(names, names[1:], inches, strict=False))
    style = {"ha": "center"} if fits else {"ha": "left", "rotation": 30, "rotation_mode": "anchor"}
    for centre, name in zip(centres, names, strict=True):
        ax.text(centre, 1.02, name, transform=ax.get_xaxis_transform(), va="bottom", fontdict=style)
