"""Design matrices: which terms can be told apart, and what is left of a column beside them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

_RANK_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Design:
    """The samples that enter the comparisons."""

    effects: np.ndarray
    """Samples by effects. Each cell type may respond to each in its own way."""
    covariates: np.ndarray
    """Samples by centred columns that move a gene alike in every type."""
    subjects: np.ndarray
    """An integer per sample."""

    @property
    def matrix(self) -> np.ndarray:
        """An intercept, the effects and the covariates."""
        return np.column_stack([np.ones(len(self.effects)), self.effects, self.covariates])

    @property
    def controls(self) -> np.ndarray:
        """Flags the samples without any effect or, on a trend, the half nearest to that."""
        distance = np.abs(self.effects).sum(axis=1)
        is_trend = not np.isin(self.effects, (0, 1)).all()
        return distance <= (np.median(distance) if is_trend else distance.min())

    @property
    def units(self) -> np.ndarray:
        """An integer per sample, shared by the samples of one subject in one condition."""
        return np.unique(np.column_stack([self.subjects, self.effects]), axis=0, return_inverse=True)[1].ravel()

    def unit_means(self, table: np.ndarray) -> np.ndarray:
        """Average the rows of each unit."""
        return pd.DataFrame(table).groupby(self.units).mean().to_numpy()

    def adjusted_for(self, columns: np.ndarray) -> Self:
        """Return the design with more covariates."""
        return replace(self, covariates=np.hstack([self.covariates, columns]))

    def spare_units(self) -> int:
        """Count the degrees of freedom for noise, or give -1 if the columns cannot be told apart."""
        means = self.unit_means(self.matrix)
        return len(means) - means.shape[1] if np.linalg.matrix_rank(means, tol=1e-6) == means.shape[1] else -1


def covariate_columns(column: pd.Series) -> np.ndarray:
    """Encode numbers as one standardised column, and text as a centred column for each level but the first."""
    if column.dtype.kind in "iuf":
        return ((column - column.mean()) / column.std()).to_numpy(float)[:, None]
    indicators = pd.get_dummies(column.astype(object), drop_first=True, dtype=float).to_numpy()
    return indicators - indicators.mean(axis=0)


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
