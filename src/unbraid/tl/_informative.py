"""Choosing genes for StrastiveVI without looking at any label."""

from itertools import pairwise

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError
from unbraid._stats._counts import require_counts, rounded

_CHUNK_SIZE = 2048


def informative_genes(adata: AnnData, n_genes: int = 2000, *, layer: str | None = None) -> pd.Index:
    """Return the genes whose counts depart most from a constant share, in the data's order.

    Genes are ranked by Poisson deviance (Townes et al., 2019), which keeps well-measured genes that vary
    a little as well as markers that vary a lot. No label is used, so the choice cannot leak into a test.

    Parameters
    ----------
    adata
        Raw counts.
    n_genes
        The most genes to return. Genes without counts are never returned.
    layer
        The layer with the counts, if they are not in `X`.

    Returns
    -------
    Their names.

    Examples
    --------
    >>> len(ub.tl.informative_genes(ub.simulate.atlas(n_donors=2), n_genes=50))
    50
    """
    matrix = adata.X if layer is None else adata.layers.get(layer)
    where = "`X`" if layer is None else f"`layers[{layer!r}]`"
    if matrix is None:
        raise InputError(f"The cells have no {where}. Name the layer of raw counts with `layer` (`--layer`).")
    totals, log_likelihood = np.zeros(adata.n_vars), np.zeros(adata.n_vars)
    bounds = np.linspace(0, adata.n_obs, -(-adata.n_obs // _CHUNK_SIZE) + 1).astype(int)
    for start, stop in pairwise(bounds):
        block = sparse.csr_matrix(matrix[start:stop], dtype=float, copy=True)
        require_counts(block, where)
        counts = rounded(block).tocoo()
        depth = np.bincount(counts.row, counts.data)
        totals += np.bincount(counts.col, counts.data, adata.n_vars)
        log_likelihood += np.bincount(counts.col, counts.data * np.log(counts.data / depth[counts.row]), adata.n_vars)
    (seen,) = np.nonzero(totals)
    deviance = log_likelihood[seen] - totals[seen] * np.log(totals[seen] / totals.sum())
    return adata.var_names[np.sort(seen[np.argsort(-deviance, kind="stable")[:n_genes]])].unique()
