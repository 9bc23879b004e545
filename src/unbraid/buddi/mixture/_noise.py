"""The design of one contrast, transformed so that ordinary least squares weighs the samples as it should."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from unbraid._stats._design import Design
from unbraid.buddi.mixture._constants import TAIL_DF

_REWEIGHTINGS = 2
_USEFUL_FACTOR = 2
"""A factor costs a degree of freedom, so it must explain twice what an average direction does (Mallows' Cp)."""


@dataclass(frozen=True)
class Regression:
    """Generalised least squares over a subject's means in each condition, which are called units.

    A unit's noise is its own, plus its subject's. `subject_variance` is the ratio of the two. If it is infinite,
    only differences within subjects are used, as in a paired test.
    """

    design: Design
    contrast: np.ndarray
    """A weight for each column of the design."""
    precision: np.ndarray
    """Of each unit."""
    subject_variance: float = 0.0

    @classmethod
    def fitted(cls, design: Design, contrast: np.ndarray, data: np.ndarray) -> Self:
        """Learn from `data` (genes by samples) how alike a subject's units are, and how noisy each unit is."""
        regression = cls(design, contrast, np.ones(design.units.max() + 1))
        paired = replace(regression, subject_variance=np.inf)
        if len(set(design.subjects)) < len(regression.precision) and paired.df > 0:
            ratio = np.median(regression.variance(data) / (paired.variance(data) + 1e-12))
            regression = replace(regression, subject_variance=max(ratio - 1, 0))
            # Genes differ in how alike a subject's samples are. So where pairs carry most of the information, only
            # differences within pairs tell a gene's noise.
            if paired.is_estimable and paired.df > 1 and paired.unit_variance < 2 * regression.unit_variance:
                regression = paired
        for _ in range(_REWEIGHTINGS):
            regression = regression._reweighted(data)
        return regression

    def _reweighted(self, data: np.ndarray) -> Self:
        """Divide each unit's precision by its mean squared residual, as limma's array weights do."""
        variance = self.variance(data)
        squares = (self.residuals(data) ** 2 / (variance + np.median(variance) + 1e-12)[:, None]).mean(axis=0)
        spare = 1 - np.einsum("up,pu->u", self.matrix, self.solver) - self._subject_leverage
        told = (spare > 1e-6) & (squares > 0)
        excess = np.ones(len(squares))
        excess[told] = squares[told] / spare[told]
        excess[told] /= np.exp(np.log(excess[told]).sum() / max(told.sum(), 1))
        return replace(self, precision=self.precision / excess)

    @cached_property
    def _to_units(self) -> sparse.csr_matrix:
        units = self.design.units
        return sparse.csr_matrix((1 / np.bincount(units)[units], (np.arange(len(units)), units)))

    @cached_property
    def _subjects(self) -> sparse.csr_matrix:
        """Units by subjects: the direction, of length one, in which a subject's own effect moves the weighted units."""
        subjects = np.rint(self.design.subjects @ self._to_units).astype(int)
        weights = np.sqrt(self.precision / np.bincount(subjects, self.precision)[subjects])
        return sparse.csr_matrix((weights, (np.arange(len(subjects)), subjects)))

    @property
    def _subject_leverage(self) -> np.ndarray:
        return self._subjects.data**2 * np.isinf(self.subject_variance)

    def whiten(self, data: np.ndarray) -> np.ndarray:
        """Turn any by samples into any by units, with independent noise of one size."""
        weighted = (data @ self._to_units) * np.sqrt(self.precision)
        total_precision = self.precision @ (self._subjects > 0)
        removed = 1 - 1 / np.sqrt(1 + self.subject_variance * total_precision)
        return weighted - ((weighted @ self._subjects) * removed) @ self._subjects.T

    @cached_property
    def matrix(self) -> np.ndarray:
        """Units by terms."""
        return self.whiten(self.design.matrix.T).T

    @cached_property
    def solver(self) -> np.ndarray:
        """Terms by units."""
        return np.linalg.pinv(self.matrix, rcond=1e-8)

    @cached_property
    def df(self) -> int:
        """The degrees of freedom of the residuals."""
        used = np.trace(self.solver @ self.matrix) + self._subject_leverage.sum()
        return len(self.matrix) - round(used)

    @property
    def is_estimable(self) -> bool:
        """Whether the data tell the contrast from the other terms."""
        return np.allclose(self.contrast @ self.solver @ self.matrix, self.contrast, atol=1e-6)

    @property
    def unit_variance(self) -> float:
        """The variance of the contrast, where the noise's is one."""
        return float(np.square(self.contrast @ self.solver).sum())

    def chance_of(self, residuals: np.ndarray) -> np.ndarray:
        """Return the SD of the contrast in each column of `residuals` (units by any), by the sandwich estimate."""
        return np.sqrt(np.square(self.contrast @ self.solver) @ residuals**2 * len(residuals) / self.df)

    def change(self, data: np.ndarray) -> np.ndarray:
        """Return the contrast in each row of `data`."""
        return self.whiten(data) @ (self.contrast @ self.solver)

    def residuals(self, data: np.ndarray) -> np.ndarray:
        """Return any by units."""
        whitened = self.whiten(data)
        return whitened - (whitened @ self.solver.T) @ self.matrix.T

    def variance(self, data: np.ndarray) -> np.ndarray:
        """Return each row's residual variance."""
        return np.square(self.residuals(data)).sum(axis=1) / max(self.df, 1)

    def mean(self, data: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Average `data` (samples by any) with `weights`, times the precision that each sample has in the contrast."""
        return np.average(data, axis=0, weights=weights * (self._to_units @ self.precision))


def student_weights(residuals: np.ndarray, variance: np.ndarray, excess: float) -> tuple[np.ndarray, float]:
    """Take a step in a regression over genes, whose errors are Student's t with their own `variance` plus an `excess`.

    Returns each gene's weight in least squares, and the next estimate of the excess, by Fisher scoring.
    """
    total = variance + excess
    weights = (TAIL_DF + 1) / (TAIL_DF * total + residuals**2)
    return weights, max(excess + np.average((weights * residuals**2 - 1) * total, weights=total**-2), 0)


def find_factors(standardised: np.ndarray, df: int, most: int, fewest: int = 0) -> np.ndarray:
    """Return columns by factors: the principal axes of `standardised` residuals (genes by columns) that are useful."""
    if standardised.shape[1] <= len(standardised):
        variances, axes = np.linalg.eigh(standardised.T @ standardised)
    else:
        variances, gene_axes = np.linalg.eigh(standardised @ standardised.T)
        axes = standardised.T @ gene_axes / np.sqrt(variances.clip(min=1e-12))
    variances = variances[::-1][:df]
    axes = axes[:, ::-1]
    n_factors = 0
    while n_factors < min(most, len(variances) // 2):
        if n_factors >= fewest and variances[n_factors] <= _USEFUL_FACTOR * variances[n_factors + 1 :].mean():
            break
        n_factors += 1
    axes = axes[:, :n_factors]
    return axes * np.sign(((standardised @ axes) ** 3).sum(axis=0))
