"""Which columns of a sample sheet BuDDI's latent factors follow."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from unbraid._runtime._checks import require_column
from unbraid.tl._bulk import scored_samples, stored


def factors(adata: AnnData) -> pd.DataFrame:
    """Return the stored latent factors, as samples by `factor_1` and so on."""
    stored(adata)
    values = np.asarray(adata.obsm["X_slack"])
    return pd.DataFrame(values, adata.obs_names, [f"factor_{j + 1}" for j in range(values.shape[1])])


def factor_associations(adata: AnnData, keys: Sequence[str] | None = None) -> pd.DataFrame:
    """Test which columns of the sheet each latent factor follows, to tell what the factor is.

    A factor's ranks are regressed on a column's ranks, if it holds numbers, or else on its levels. That is Spearman's
    test, or Kruskal and Wallis's in its F form. Samples count as independent, so a subject's repeated samples make
    the subject's columns look surer than they are.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    keys
        Columns of `obs`. By default all but BuDDI's own. Samples with a blank are left out of that column's tests.

    Returns
    -------
    A row for each `factor` and `column`, surest first: `r2`, the part of the variance of the factor's ranks that the
    column explains, adjusted for its number of levels; `p_value`; and `q` (Benjamini-Hochberg). Columns that cannot
    be tested, because they are constant or differ in every sample, are left out.

    Examples
    --------
    >>> ub.tl.factor_associations(bulk, ["subject"]).columns.tolist()
    ['factor', 'column', 'r2', 'p_value', 'q']
    """
    adata = scored_samples(adata)
    values = factors(adata)
    rows: list[tuple[str, str, float, float]] = []
    if keys is None:
        keys = [key for key in adata.obs if key not in ("misfit", "poor_fit") and not str(key).startswith("unbraid_")]
    for key in keys:
        column = require_column(adata.obs, key, "`adata.obs`", complete=False)
        known = column.notna().to_numpy()
        column, is_number = column[known], column.dtype.kind in "iuf"
        n_terms = 1 if is_number else column.nunique() - 1
        n_free = len(column) - n_terms - 1
        if column.nunique() < 2 or n_free < 2:
            continue
        ranks = values[known].rank()
        ranks = ranks.loc[:, ranks.nunique() > 1]
        if is_number:
            r2 = ranks.corrwith(column.astype(float).rank()) ** 2
        else:
            r2 = ranks.groupby(column.factorize()[0]).transform("mean").var() / ranks.var()
        p = stats.beta.sf(r2.to_numpy(float), n_terms / 2, n_free / 2)  # The F test, in terms of r2.
        adjusted = (1 - (1 - r2) * (len(column) - 1) / n_free).clip(0, 1)
        rows += zip(ranks.columns, [key] * len(p), adjusted, p, strict=True)
    table = pd.DataFrame(rows, columns=["factor", "column", "r2", "p_value"]).astype({"r2": float, "p_value": float})
    table["q"] = stats.false_discovery_control(table["p_value"])
    return table.sort_values(["p_value", "r2"], ascending=[True, False], ignore_index=True)
