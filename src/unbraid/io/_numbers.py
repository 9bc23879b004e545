"""Text to numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Callable
from typing import Literal, get_args

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError

DecimalMark = Literal[".", ","]
MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "[not available]", "[not applicable]", "--", "'--"}
)


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{thousands} '’])\d{{3}}(?:\1\d{{3}})*"
    return re.compile(rf"[+-]?(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d{{1,3}})?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return any(spelling.fullmatch(text) for spelling in _SPELLINGS.values())


def is_missing(text: str) -> bool:
    """Whether the text is a usual way to write that there is no value."""
    return text.lower() in MISSING


def number_text(number: float) -> str:
    """Write a stored number. A fourth decimal shows that its point is no thousands separator."""
    text = str(number)
    return f"{text}0" if text[-4:-3] == "." and text[-3:].isdecimal() else text


def parse_numbers(
    cells: np.ndarray, place: Callable[[int], str], *, decimal: DecimalMark | None, points_are_decimal: bool
) -> tuple[np.ndarray, DecimalMark | None]:
    """Convert a flat array of text, all by one decimal mark, and return that too if they show it. Gaps become NaN.

    Parameters
    ----------
    cells
        The text.
    place
        Says where the cell at a position is, for errors.
    decimal
        The decimal mark. By default, the one under which every cell is a number.
    points_are_decimal
        Whether to rule out that ``1.234`` means 1234.
    """
    if decimal not in (None, *_SPELLINGS):
        raise InputError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    codes, texts = pd.factorize(cells)
    missing = np.array([is_missing(text) for text in texts])

    def read(mark: str) -> np.ndarray:
        fits, plain = _SPELLINGS[mark].fullmatch, _TO_PLAIN[mark]
        return np.array([float(text.translate(plain)) if fits(text) else np.nan for text in texts])

    def first(which: np.ndarray) -> tuple[str, str]:
        position = int(which[codes].argmax())
        return place(position), cells[position]

    if decimal is None and points_are_decimal and any("." in text and "," not in text for text in texts):
        decimal = "."
    readings = {mark: read(mark) for mark in ([decimal] if decimal else get_args(DecimalMark))}
    best, *others = sorted(readings, key=lambda mark: np.isnan(readings[mark]).sum())
    values = readings[best]
    if (unread := ~np.isfinite(values) & ~missing).any():
        where, text = first(unread)
        if is_number(text):
            raise InputError(f"{where}: {text!r} does not fit the table's decimal mark. Use one mark throughout.")
        raise InputError(
            f"{where}: {text!r} is not a number. Correct it, or delete the row or column if it holds no data."
        )
    for other in map(readings.__getitem__, others):
        if np.isfinite(other[~missing]).all() and (differs := (values != other) & ~missing).any():
            where, text = first(differs)
            raise InputError(
                f"{where}: {text!r} may have a decimal mark or a thousands separator, and no other value shows "
                "which. Save the table as xlsx or without thousands separators, or name the mark with "
                "`--decimal` (`decimal='.'` or `decimal=','` in Python)."
            )
    return values[codes], decimal or (best if any("." in text or "," in text for text in texts) else None)
