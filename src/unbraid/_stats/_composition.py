"""The test of a change in cell types' proportions."""

import numpy as np
import pandas as pd
from statsmodels.regression.linear_model import OLS

from unbraid._stats._effects import effect_table


def compare_proportions(
    logs: np.ndarray,
    design: np.ndarray,
    *,
    term: int,
    subjects: np.ndarray | None = None,
    shared_error: np.ndarray | float = 0.0,
) -> pd.DataFrame:
    """Regress each type's log proportion on a design, and test one term by Student's t.

    Parameters
    ----------
    logs
        Samples by types: natural logs of proportions or of odds, kept finite by the caller.
    design
        Samples by terms, of full rank and with an intercept.
    term
        The column of `design` to test.
    subjects
        A code for each sample, if the design has no terms for them. Where a subject has several samples, the variance
        is summed over subjects (a sandwich estimate).
    shared_error
        The standard deviation of an error in the change that no scatter between samples would show, in natural logs,
        for all types or for each.

    Returns
    -------
    A row for each type, with `log2fc`, its 90% interval from `lower` to `upper`, `p` and `q`.
    """
    n_subjects = len(logs) if subjects is None else len(set(subjects))
    options = {"cov_type": "cluster", "cov_kwds": {"groups": subjects}} if n_subjects < len(logs) else {}
    fits = [OLS(column, design).fit(**options) for column in logs.T]
    change = np.array([fit.params[term] for fit in fits])
    # Rounding can make the variance of a constant proportion negative.
    variance = np.array([fit.cov_params()[term, term] for fit in fits]).clip(min=0)
    error = np.sqrt(variance + np.square(shared_error))
    return effect_table(change, error, min(fits[0].df_resid, n_subjects - 1))
