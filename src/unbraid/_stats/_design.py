"""Design matrices: which terms can be told apart, and what is left of a column beside them."""

import numpy as np
import pandas as pd
from scipy import sparse

_RANK_TOLERANCE = 1e-4


def centred(table: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Take each group's mean out of each column. A blank is taken as its group's mean."""
    codes = pd.factorize(groups)[0]
    member = sparse.csr_matrix((np.ones(len(codes)), (codes, np.arange(len(codes)))))
    known = ~np.isnan(table)
    means = (member @ np.nan_to_num(table)) / (member @ known).clip(min=1)
    return np.where(known, table - means[codes], 0)


def basis(terms: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span the `terms`, of which some may repeat others."""
    directions, lengths, _ = np.linalg.svd(terms, full_matrices=False)
    return directions[:, lengths > _RANK_TOLERANCE]


def residuals(columns: np.ndarray, terms: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Take each group's mean, and all that the `terms` explain, out of each column."""
    columns = centred(columns, groups)
    span = basis(centred(terms, groups))
    return columns - span @ (span.T @ columns)


def unit_length(columns: np.ndarray) -> np.ndarray:
    """Scale each column to a length of one, or to none if it all but vanishes."""
    length = np.linalg.norm(columns, axis=0)
    return columns / np.where(length > 1e-6, length, np.inf)
