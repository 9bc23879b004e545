"""Check that a matrix holds linear expression, and tell its unit."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from unbraid._core._checks import InputError, examples

Unit = Literal["counts", "tpm", "cpm"]

# log2(1e6) is 20, and no linear library of thousands of genes peaks this low.
_LARGEST_LOG = 30


def row_totals(matrix: Any) -> np.ndarray:
    """Sum each row of a dense or sparse matrix."""
    return np.asarray(matrix.sum(axis=1, dtype=np.float64)).ravel()


class Summary(NamedTuple):
    """What the checks need of a matrix, which can be gathered a block of rows at a time."""

    totals: np.ndarray
    low: float
    high: float
    whole: bool


def summarise(matrix: Any) -> Summary:
    """Summarise a dense or sparse matrix."""
    values = matrix.data if sparse.issparse(matrix) else np.asarray(matrix)
    whole = np.array_equal(values, values.round())
    return Summary(row_totals(matrix), values.min(initial=0), values.max(initial=0), whole)


def require_values(matrix: Any, name: str) -> None:
    """Refuse a matrix that is missing or empty."""
    if matrix is None or 0 in matrix.shape:
        raise InputError(f"The {name} holds no expression values.")


def check_expression(matrix: Any, rows: pd.Index, name: str, declared: str | None = None) -> Unit:
    """Refuse what is not linear expression, and return its unit: the declared one, or else the evident one."""
    require_values(matrix, name)
    return check_summary(summarise(matrix), rows, name, declared)


def check_summary(summary: Summary, rows: pd.Index, name: str, declared: str | None) -> Unit:
    """Do as `check_expression`, from a summary."""
    totals = summary.totals
    if not np.isfinite(totals).all():
        raise InputError(
            f"The {name} has NaN or infinite values, in {examples(rows[~np.isfinite(totals)])}. "
            "Leave out those genes or rows."
        )
    remedy = "Give raw counts, TPM or CPM."
    if summary.low < 0:
        raise InputError(f"The {name} has negative values, so it was logged or scaled. {remedy}")
    if (totals == 0).any():
        raise InputError(f"The {name} has rows with no reads: {examples(rows[totals == 0])}. Leave them out.")
    if not summary.whole and summary.high < _LARGEST_LOG:
        raise InputError(
            f"The {name} looks logged or scaled: it has fractions, and none is above {summary.high:.3g}. {remedy}"
        )
    if declared is not None:
        if declared.lower() not in get_args(Unit):
            raise InputError(f"The unit of the {name} must be 'counts', 'tpm' or 'cpm', not {declared!r}.")
        return declared.lower()  # type: ignore[return-value]
    # Rounded CPM looks like counts, but for its totals. So does any table scaled to one depth.
    near_a_million = np.abs(totals / 1e6 - 1).max() < 0.15
    one_depth = len(totals) > 1 and np.ptp(totals) < 0.01 * totals.mean()
    fractional_and_shallow = not summary.whole and 2e5 < totals.min() <= totals.max() < 1e6
    return "cpm" if near_a_million or one_depth or fractional_and_shallow else "counts"


def per_million(matrix: Any) -> np.ndarray:
    """Scale each row to a million, as a dense array."""
    dense = matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)
    return dense.astype(np.float32) * (1e6 / row_totals(dense))[:, None].astype(np.float32)
