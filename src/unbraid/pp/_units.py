"""Check that a matrix holds linear expression."""

from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from unbraid._runtime._checks import InputError, examples, without_rounding_errors

Unit = Literal["counts", "tpm", "cpm", "fpkm", "array"]

LARGEST_LOG = 30
"""log2(1e6) is 20, and no linear library of thousands of genes peaks this low."""
LINEAR = "Give raw counts, TPM, CPM or FPKM, or array intensities that are not logged."
_BLOCK_VALUES = 10_000_000


def row_totals(matrix: Any) -> np.ndarray:
    """Sum each row of a dense or sparse matrix."""
    return np.asarray(matrix.sum(axis=1, dtype=np.float64)).ravel()


def dense_blocks(matrix: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield stretches of rows, in memory or on disk, as dense arrays. They may be views: do not change them."""
    step = max(1, _BLOCK_VALUES // matrix.shape[1])
    for start in range(0, matrix.shape[0], step):
        block = matrix[rows := slice(start, min(start + step, matrix.shape[0]))]
        yield rows, without_rounding_errors(block.toarray() if sparse.issparse(block) else np.asarray(block))


def summarise(matrix: Any) -> pd.DataFrame:
    """Give each row's `total`, `low` and `high`, and how many of its values are `detected` and how many `whole`."""
    values: Any = sparse.csr_matrix(matrix) if sparse.issparse(matrix) else np.asarray(matrix)
    if sparse.issparse(values):
        whole = values.copy()
        whole.data = (values.data > 0) & (values.data == values.data.round())
        low, high = (extreme.toarray().ravel() for extreme in (values.min(axis=1), values.max(axis=1)))
    else:
        whole, low, high = (values > 0) & (values == values.round()), values.min(axis=1), values.max(axis=1)
    counted = {"total": values, "detected": values > 0, "whole": whole}
    return pd.DataFrame({"low": low, "high": high} | {name: row_totals(part) for name, part in counted.items()})


def require_values(matrix: Any, name: str) -> None:
    """Refuse a matrix that is missing or empty."""
    if matrix is None or 0 in matrix.shape:
        raise InputError(f"The {name} holds no expression values.")


def require_linear(summary: pd.DataFrame, name: str) -> None:
    """Refuse values that are missing or negative, or that were all logged. The index names the rows."""
    if len(broken := summary.index[~np.isfinite(summary["total"])]):
        raise InputError(
            f"The {name} has NaN or infinite values, in {examples(broken)}. Leave out those genes or rows."
        )
    if summary["low"].min() < 0:
        raise InputError(f"The {name} has negative values, so it was logged or scaled. {LINEAR}")
    # Counts that peak this low are mostly ones, and logs that were rounded are not.
    sums, high = summary.sum(), summary["high"].max()
    if high < LARGEST_LOG and (sums["whole"] < sums["detected"] or sums["total"] > 3 * sums["detected"]):
        raise InputError(f"The {name} looks logged or scaled: no value is above {high:.3g}. {LINEAR}")


def declared_unit(unit: str | None, name: str) -> str | None:
    """Check the name of a unit. FPKM is TPM on another scale."""
    if unit is not None and str(unit).lower() not in get_args(Unit):
        raise InputError(f"The unit of the {name} must be one of {examples(get_args(Unit), 5)}, not {unit!r}.")
    return unit and unit.lower().replace("fpkm", "tpm")


def has_one_depth(totals: Any) -> bool:
    """Whether several rows were scaled to one total."""
    return len(totals) > 1 and bool(np.ptp(totals) < 0.01 * np.mean(totals))


def check_expression(matrix: Any, rows: pd.Index, name: str) -> None:
    """Refuse what is not linear expression."""
    require_values(matrix, name)
    summary = pd.concat([summarise(block) for _, block in dense_blocks(matrix)]).set_axis(rows)
    require_linear(summary, name)
    if len(empty := rows[summary["total"] == 0]):
        raise InputError(f"The {name} has rows with no reads: {examples(empty)}. Leave them out.")


def per_million(matrix: Any) -> np.ndarray:
    """Scale each row to a million, as a dense array."""
    dense = matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)
    return np.multiply(dense, (1e6 / row_totals(dense))[:, None].astype(np.float32), dtype=np.float32)
