"""Tables, figures and a template to one HTML file."""

import base64
import io
import math
import platform
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from unbraid._runtime._checks import InputError
from unbraid._runtime._output import move_in, scratch_folder

Q = 0.05
"""Genes and proportions under this q-value count as changed."""
MAX_ROWS = 150_000
_MAX_VECTOR_POINTS = 2000
_HEADINGS = {name: name.replace("_", " ") for name in ("cell_type", "cell_state", "gene_set", "poor_fit")}
_PACKAGES = ("unbraid", "scvi-tools", "torch", "lightning", "anndata", "numpy", "pandas", "scipy", "scikit-learn")


@dataclass(frozen=True)
class Table:
    """A table as text. Each row is one string, with tabs between its cells."""

    columns: list[str]
    numeric: list[bool]
    rows: list[str]
    n_rows: int
    """Before the cut."""


def as_table(frame: pd.DataFrame, limit: int | None = None) -> Table:
    """Format the first `limit` rows; by default `MAX_ROWS`."""
    cells = [_formatted(column).tolist() for _, column in frame.iloc[: limit or MAX_ROWS].items()]
    rows = ["\t".join(row) for row in zip(*cells, strict=True)]
    names = [_HEADINGS.get(name, str(name)) for name in frame.columns]
    return Table(names, [kind.kind in "iuf" for kind in frame.dtypes], rows, len(frame))


def _formatted(column: pd.Series) -> pd.Series:
    """Give numbers the decimals that show a typical one to three figures, and probabilities three figures each."""
    if column.dtype.kind == "b":
        text = column.map({True: "yes", False: "no"})
    elif column.dtype.kind != "f":
        text = column.astype(str).str.replace("\t", " ")
    elif column.name in ("p", "p_value", "q"):
        text = column.map("{:.3g}".format).mask(column < 1e-6, "<1e-6")
    else:
        sizes = column[np.isfinite(column) & (column != 0)].abs()
        typical, largest = (2 - math.floor(math.log10(size)) for size in sizes.quantile([0.5, 1]).fillna(1))
        decimals = max(0, min(typical, max(largest, 3)))
        decimals = next((fewer for fewer in range(decimals) if column.equals(column.round(fewer))), decimals)
        text = column.map(f"{{:z.{decimals}f}}".format)
    return text.astype(object).where(column.notna(), "")


def as_image(drawn: Axes | np.ndarray) -> str:
    """Close a plot, and return it as the address of an SVG image whose text stays text."""
    axes, file = np.ravel(np.asarray(drawn)), io.BytesIO()
    for ax in axes:
        for line in ax.lines:
            line.set_rasterized(len(line.get_xdata()) > _MAX_VECTOR_POINTS)
    with plt.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        axes[0].figure.savefig(file, format="svg", dpi=200, bbox_inches="tight")
    plt.close(axes[0].figure)
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def listed(names: Iterable[object], limit: int = 12) -> str:
    """Join names as in a sentence: "A, B and C", or "A, B and 7 more"."""
    words = [str(name) for name in names]
    if len(words) > limit:
        words[limit - 1 :] = [f"{len(words) - limit + 1:,} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)


def counted(n: int, noun: str) -> str:
    """Return "1 gene" or "1,200 genes"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def require_free(path: str | PathLike[str], overwrite: bool) -> Path:
    """Refuse a path that is taken, before any figure is drawn."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the file to write, such as {path / 'report.html'}.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Name another file, or pass `overwrite=True`.")
    return path


def write_page(template: str, path: Path, settings: Mapping[str, Any], **content: Any) -> Path:
    """Fill a template, in which every value is escaped, and write it in one step."""
    pages = Environment(loader=PackageLoader("unbraid.report"), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {"as_table": as_table, "listed": listed, "counted": counted}
    text = pages.get_template(template).render(
        content,
        q=Q,
        today=date.today().isoformat(),
        settings={name: words for name, value in settings.items() if (words := _setting(value))},
        versions={name: version(name) for name in _PACKAGES} | {"Python": platform.python_version()},
    )
    with scratch_folder(path.parent.resolve()) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")
        move_in(scratch, path.parent)
    return path


def _setting(value: Any) -> str:
    """Put a setting in words, or give nothing if it is unset. A page gets passed on, so files lose their folders."""
    if isinstance(value, Path):
        return value.absolute().name
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {_setting(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value))
    return "" if value is None or value is False else "yes" if value is True else str(value)
