"""Telling cells' counts, which may have been corrected for ambient RNA, from normalised values."""

import numpy as np
from scipy import sparse

from unbraid._runtime._checks import InputError, without_rounding_errors

_LARGEST_LOG = 20
"""log2 of a million."""
_WHOLE = 1e-3


def require_counts(counts: sparse.csr_matrix, where: str) -> bool:
    """Refuse a block of cells that holds no counts. Returns whether they have decimals, as SoupX and DecontX leave.

    Taking ambient RNA out only lowers counts, so nearly every cell keeps a value of one or less, and cells still
    differ in depth. Scaling to one depth, or taking logs, does not leave both so.
    """
    values = without_rounding_errors(counts.data)
    broken = ~np.isfinite(values) | (values < 0)
    if broken.any():
        raise _refusal(where, values[broken][0])
    decimals = np.abs(values - np.rint(values)) > _WHOLE
    if not decimals.any():
        return False
    starts = counts.indptr[:-1][np.diff(counts.indptr) > 0]
    totals = np.add.reduceat(values.astype(float), starts)
    lowest = np.minimum.reduceat(np.where(values > 0, values, np.inf), starts)
    one_depth = len(totals) > 1 and np.ptp(totals) < 0.01 * totals.mean()
    scaled_up = ((lowest > 1 + _WHOLE) & (np.abs(lowest - np.rint(lowest)) > _WHOLE)).mean() > 0.25
    if values.max() < _LARGEST_LOG or one_depth or scaled_up:
        raise _refusal(where, values[decimals][0])
    return True


def rounded(counts: sparse.csr_matrix) -> sparse.csr_matrix:
    """Round counts to whole reads, in place."""
    np.rint(counts.data, out=counts.data)
    counts.eliminate_zeros()
    return counts


def _refusal(where: str, value: float) -> InputError:
    return InputError(
        f"{where} must hold raw counts, but has values such as {value:.4g}: it looks normalised, logged or scaled. "
        "Put the counts there, or name the layer of RNA counts with `layer` (`--layer`)."
    )
