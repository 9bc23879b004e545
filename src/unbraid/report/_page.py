"""Tables, figures and a template to one HTML file."""

import base64
import io
import platform
import re
import warnings
from collections.abc import Iterable, Mapping
from datetime import date
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from unbraid._runtime._checks import InputError
from unbraid._runtime._output import move_in, scratch_folder
from unbraid.pl._common import MAX_VECTOR_POINTS
from unbraid.report._tables import Q, as_table

_PACKAGES = ("unbraid", "scvi-tools", "torch", "lightning", "anndata", "numpy", "pandas", "scipy", "scikit-learn")


def as_image(drawn: Axes | np.ndarray) -> str:
    """Close a plot, and return it as the address of an SVG image whose text stays text."""
    axes, file = np.ravel(np.asarray(drawn)), io.BytesIO()
    for ax in axes:
        for line in ax.lines:
            line.set_rasterized(len(line.get_xdata()) > MAX_VECTOR_POINTS)
        for points in ax.collections:
            points.set_rasterized(points.get_rasterized() or np.size(points.get_offsets(), 0) > MAX_VECTOR_POINTS)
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


def file_name(words: str) -> str:
    """Return the first sentence's words as the stem of a file's name: "Genes in B cells." gives "genes-in-b-cells"."""
    sentence = re.split(r"\.(?:\s|$)", words)[0]
    return "-".join(re.findall(r"\w+", sentence.lower()))[:100]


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
    pages.filters |= {"as_table": as_table, "listed": listed, "counted": counted, "file_name": file_name}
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
