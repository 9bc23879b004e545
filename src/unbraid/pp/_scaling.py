"""Scaling to the interval from 0 to 1."""

import numpy as np
from anndata import AnnData

from unbraid.pp._units import per_million


def scaling_range(expression: np.ndarray, quantile: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's minimum, and the distance from there to its clipping point (never zero)."""
    low, top = expression.min(axis=0), expression.max(axis=0)
    high = np.quantile(expression, quantile, axis=0)
    # A gene seen in few rows would be clipped to a constant.
    high = np.where(high > low, high, top)
    return low, np.where(high > low, high - low, 1).astype(low.dtype)


def scale(adata: AnnData, *, quantile: float = 0.9, key_added: str = "scaled") -> None:
    """Give the samples equal depths, clip each gene at a quantile, and scale it from 0 to 1.

    BuDDI's dense decoder does this itself on its training rows, with `quantile=1`. Call it to give other methods
    such input.

    Parameters
    ----------
    adata
        Samples by genes, in a linear unit.
    quantile
        Where each gene is clipped.
    key_added
        The layer to write.

    Examples
    --------
    >>> adata = ad.AnnData(np.array([[1.0, 3.0], [3.0, 1.0]]))
    >>> ub.pp.scale(adata)
    >>> adata.layers["scaled"].tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    expression = per_million(adata.X)
    low, span = scaling_range(expression, quantile)
    adata.layers[key_added] = ((expression - low) / span).clip(0, 1)
