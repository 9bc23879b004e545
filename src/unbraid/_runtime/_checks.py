"""Input checks that need no torch, so that bad input fails before the slow imports."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import pandas as pd

_ROUNDING = 1e-6
"""A few steps of single precision, relative to the largest value."""
_MAX_ROUNDING = 0.005
"""What writing two decimals can lose. Beside a million reads, a millionth would be a whole read."""


class InputError(ValueError):
    """The input cannot be used. The message names the cause and a remedy."""


def examples(names: Iterable[object], limit: int = 3) -> str:
    """Quote the first few names for a message."""
    first = [repr(str(name)) for name in islice(names, limit + 1)]
    return ", ".join(first[:limit]) + (", ..." if len(first) > limit else "")


def require_column(table: pd.DataFrame, key: str, where: str, *, complete: bool = True) -> pd.Series:
    """Return a column of `table`, which the messages call `where`. If `complete`, refuse blanks."""
    if key not in table.columns:
        present = f"Its columns are {examples(table.columns, 20)}." if len(table.columns) else "It has no columns."
        raise InputError(f"{where} has no column {key!r}. {present}")
    blank = table.index[table[key].isna()]
    if complete and len(blank):
        raise InputError(
            f"Column {key!r} of {where} is blank in {len(blank)} of {len(table)} rows ({examples(blank)}). "
            "Fill them in, or leave those rows out."
        )
    return table[key]


def without_rounding_errors(values: np.ndarray) -> np.ndarray:
    """Set values that are only a rounding error below zero, as subtracting ambient RNA leaves them, to zero."""
    lowest = values.min(initial=0)
    tolerance = min(_ROUNDING * values.max(initial=0), _MAX_ROUNDING)
    return values.clip(min=0) if -tolerance <= lowest < 0 else values
