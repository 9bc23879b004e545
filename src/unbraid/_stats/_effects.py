"""The columns in which every test of either model reports a change."""

import numpy as np
import pandas as pd
from scipy import stats

COLUMNS = ["log2fc", "lower", "upper", "p", "q"]
_TAIL = 0.05


def effect_table(change: np.ndarray, error: np.ndarray, df: np.ndarray | float) -> pd.DataFrame:
    """Test changes in natural logs against their standard errors, by Student's t.

    Returns `log2fc`, its 90% interval from `lower` to `upper`, the two-sided `p` and the Benjamini–Hochberg `q`.
    """
    log2fc = change / np.log(2)
    margin = stats.t.isf(_TAIL, df) * error / np.log(2)
    p = 2 * stats.t.sf(np.abs(change) / np.maximum(error, 1e-12), df)
    q = stats.false_discovery_control(np.nan_to_num(p, nan=1))
    return pd.DataFrame({"log2fc": log2fc, "lower": log2fc - margin, "upper": log2fc + margin, "p": p, "q": q})
