"""Tables as the page holds them: each column is its distinct cells in order, and each row's place among them.

The browser then sorts by comparing places and searches among the distinct cells, and a gene's name is stored once.
"""

import base64
import json
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

Q = 0.05
"""Genes and proportions under this q-value count as changed."""
MAX_ROWS = 1_000_000
"""A table of genes takes about 10 MB of the page at this length."""
_PROBABILITIES = ("p", "p_value", "q", "bend_p_value", "bend_q")
_SMALLEST_SHOWN = 1e-6
_LONGEST_NAME = 36
_COMPARISONS = ("target", "contrast")
_SIGNED = ("log2fc", "effect")
_MENUS = ("contrast", "target", "outcome", "cell_type", "cell_types")


@dataclass(frozen=True)
class Column:
    """One column. Its row `i` reads `labels[codes[i]]`, and a missing value is the last label, which is empty."""

    name: str
    labels: list[str]
    codes: np.ndarray
    numbers: list[str] | None = None
    """What a download holds for each label, if the column is of numbers."""

    @property
    def heading(self) -> str:
        """The name, in words."""
        return self.name.replace("_", " ")

    @property
    def style(self) -> str:
        """The class of its cells. Only a column of long texts is broken into lines."""
        if self.numbers:
            return "number"
        return "prose" if max(map(len, self.labels)) > _LONGEST_NAME else "name"


@dataclass(frozen=True)
class Table:
    """A table, ready for a template."""

    columns: list[Column]
    is_call: np.ndarray | None
    """Whether each row's q is under `Q`, if the table has q-values."""
    n_rows: int
    n_left_out: int
    constants: dict[str, str]
    """The target and the contrast, if every row has the same. They go in the caption, and have no column."""

    @property
    def n_calls(self) -> int:
        """The number of calls."""
        return 0 if self.is_call is None else int(self.is_call.sum())

    @property
    def signed(self) -> Column | None:
        """The column whose sign says whether a row went up or down. A `score` does so only for a test's."""
        names = _SIGNED if self.is_call is None else (*_SIGNED, "score")
        return next((column for column in self.columns if column.name in names and column.numbers), None)

    @property
    def menus(self) -> list[tuple[Column, list[str]]]:
        """The columns to filter by, each with its choices. A cell such as "A | B" is a choice of both."""
        menus = []
        for column in self.columns:
            if column.name in _MENUS:
                choices = sorted({name for label in column.labels if label for name in label.split(" | ")})
                menus.append((column, choices))
        return [(column, choices) for column, choices in menus if len(choices) > 1]

    def first_rows(self, n: int, calls_only: bool = False) -> list[int]:
        """Return the positions of the rows that the table opens on."""
        if calls_only and self.is_call is not None:
            return np.flatnonzero(self.is_call)[:n].tolist()
        return list(range(min(n, self.n_rows)))

    def packed(self) -> str:
        """Return every row, for `tables.js`."""
        columns = [
            {"name": column.name, "labels": column.labels, "numbers": column.numbers, "codes": column.codes.tolist()}
            for column in self.columns
        ]
        calls = None if self.is_call is None else self.is_call.astype(int).tolist()
        return packed({"columns": columns, "calls": calls, "signed": self.signed and self.signed.name})


def packed(content: Any) -> str:
    """Return JSON, compressed and in base64, which no name in it can turn into markup."""
    text = json.dumps(content, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), level=1)).decode()


def as_table(frame: pd.DataFrame, limit: int | None = None) -> Table:
    """Format a table. Of more than `limit` rows, by default `MAX_ROWS`, the first genes or rows are kept."""
    kept = _first_rows(frame, limit or MAX_ROWS)
    estimates = kept.filter(_SIGNED).select_dtypes("number").to_numpy(float).ravel()
    decimals = dict.fromkeys(["lower", "upper"], _decimals(estimates)) if len(estimates) else {}
    columns = [_column(str(name), values, decimals.get(name)) for name, values in kept.items()]
    constants = {c.name: c.labels[0] for c in columns if c.name in _COMPARISONS and len(c.labels) == 2}
    columns = [column for column in columns if column.name not in constants]
    is_call = (kept["q"] < Q).to_numpy(bool) if "q" in kept else None
    return Table(columns, is_call, len(kept), len(frame) - len(kept), constants)


def _first_rows(frame: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Cut a table short, so that a gene keeps all of its rows or none."""
    if len(frame) <= limit or "gene" not in frame:
        return frame.iloc[:limit]
    genes = frame["gene"].factorize(use_na_sentinel=False)[0]
    fits = np.bincount(genes).cumsum() <= limit
    return frame[fits[genes]]


def _column(name: str, values: pd.Series, decimals: int | None) -> Column:
    if values.dtype.kind in "iuf":
        return _number_column(name, values.to_numpy(float, na_value=np.nan), decimals)
    codes, distinct = values.factorize()
    labels = [("yes" if cell else "no") if isinstance(cell, bool | np.bool_) else str(cell) for cell in distinct]
    return Column(name, [*labels, ""], codes % (len(labels) + 1))


def _number_column(name: str, values: np.ndarray, decimals: int | None) -> Column:
    """Give probabilities three figures each. By default other numbers get the decimals that show three of most."""
    if name in _PROBABILITIES:
        codes, distinct = pd.factorize(to_three_figures(values), sort=True)
        numbers = [f"{value:.3g}" for value in distinct]
        labels = ["<1e-6" if value < _SMALLEST_SHOWN else text for value, text in zip(distinct, numbers, strict=True)]
    else:
        decimals = max(decimals or 0, _decimals(values))
        codes, distinct = pd.factorize(values.round(decimals), sort=True)
        numbers = [f"{value:z.{decimals}f}" for value in distinct]
        labels = ["no bound" if text.endswith("inf") else text for text in numbers]
    return Column(name, [*labels, ""], codes % (len(labels) + 1), [*numbers, ""])


def to_three_figures(values: np.ndarray) -> np.ndarray:
    """Round numbers that are not negative to three significant figures."""
    unit = 10 ** (np.floor(np.log10(values.clip(min=1e-300))) - 2)
    return (values / unit).round() * unit


def _decimals(values: np.ndarray) -> int:
    finite = values[np.isfinite(values)]
    sizes = np.abs(finite[finite != 0])
    if not len(sizes):
        return 0
    for_typical = 2 - math.floor(math.log10(np.median(sizes)))
    for_largest = 2 - math.floor(math.log10(sizes.max()))
    most = max(0, min(for_typical, max(for_largest, 3)))
    return next((fewer for fewer in range(most) if np.array_equal(finite, finite.round(fewer))), most)
