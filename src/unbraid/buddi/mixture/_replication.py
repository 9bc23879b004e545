"""How much of the response in the patients' cells is found in the bulk."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from unbraid._stats._design import Design
from unbraid.buddi.data._patient_cells import CellResponse
from unbraid.buddi.mixture._changes import Changes, normalised
from unbraid.buddi.mixture._constants import LEVEL
from unbraid.buddi.mixture._measurement import Measurement
from unbraid.buddi.mixture._noise import Regression, student_weights

_STEPS = 10
_RIDGE = 1e-6
MISPLACED = 0.25
"""The SD of the part of other types' responses that errors in the profiles and proportions credit to a type."""
_HALF = 0.5
"""A `no` rules out this agreement."""


class Agreement(NamedTuple):
    """The bulk's response as a multiple of the cells'."""

    estimate: np.ndarray
    variance: np.ndarray
    df: int

    def shrunk(self, centre: np.ndarray | float, prior_variance: np.ndarray | float) -> "Agreement":
        """Return the posterior under a normal prior."""
        weight = prior_variance / (prior_variance + self.variance)
        return Agreement(centre + weight * (self.estimate - centre), prior_variance * (1 - weight), self.df)

    @property
    def p(self) -> np.ndarray:
        """Against no agreement, on one side."""
        return stats.t.sf(self.estimate / np.sqrt(self.variance), self.df)


@dataclass(frozen=True)
class Replication:
    """The agreement of all types together, and of each known type beside the others."""

    overall: Agreement
    types: Agreement
    compared: np.ndarray
    """Flags the types whose cells were seen in both conditions. The others have an infinite variance."""
    inflation: float
    """The variance of the bulk's contrast without the people who gave cells, over that with them."""

    @property
    def reported(self) -> Agreement:
        """Under a standard normal prior, so that a type which the bulk barely holds gets no wild estimate."""
        return self.types.shrunk(0, 1)

    @property
    def p(self) -> np.ndarray:
        """For each type, adjusted over types and for the bulk's own test of them."""
        return (2 * self.compared.sum() * self.reported.p).clip(max=1)

    @property
    def holds(self) -> bool:
        """Whether the cells may inform the responses: a type passes its test, or all together pass the same."""
        return bool(min(self.p.min(), 2 * self.compared.sum() * self.overall.p[0]) < LEVEL)

    def table(self, cell_types: list[str]) -> pd.DataFrame:
        """Lay out the compared types."""
        agreement = self.reported
        margin = stats.t.isf(LEVEL, agreement.df) * np.sqrt(agreement.variance)
        upper = agreement.estimate + margin
        columns = {
            "cell_type": cell_types,
            "agreement": agreement.estimate,
            "lower": agreement.estimate - margin,
            "upper": upper,
            "replicates": np.select([self.p < LEVEL, upper < _HALF], ["yes", "no"], "undetermined").astype(object),
        }
        return pd.DataFrame(columns)[self.compared]


def replicate(measurement: Measurement, changes: Changes, cells: CellResponse) -> Replication:
    """Regress the bulk's change on the cells' responses, in the subjects who gave no cells.

    With too few such subjects, the bulk says nothing of the agreement, and each type keeps its prior.
    """
    baseline = measurement.baseline
    changes = changes[baseline.learning]
    others = ~np.isin(baseline.study.people, cells.donors)
    residuals = measurement.residuals(baseline.learning)[:, others]
    regression = _among(measurement.regression, others, residuals)
    estimate = np.zeros(len(cells.compared))
    variance = np.full(len(cells.compared), np.inf)
    if regression is None:
        return Replication(
            Agreement(estimate[:1], variance[:1], 1), Agreement(estimate, variance, 1), cells.compared, 1
        )

    response = cells.mean[baseline.genes[baseline.learning]] @ with_unknown(len(cells.compared), changes.n_types)
    parts = _parts_of_change(changes.fractions, response)
    overall = _regress(regression, residuals, parts.sum(axis=1, keepdims=True), changes)
    each = _regress(regression, residuals, parts, changes)
    compared = np.flatnonzero(cells.compared)
    estimate[compared] = each.estimate[compared]
    variance[compared] = each.variance[compared]
    inflation = max(1, regression.unit_variance / measurement.regression.unit_variance)
    return Replication(overall, Agreement(estimate, variance, each.df), cells.compared, inflation)


def with_unknown(n_known: int, n_types: int) -> np.ndarray:
    """Return known types by all types: a map that gives unknown cells, if there are any, the others' mean."""
    return np.pad(np.eye(n_known, dtype=np.float32), [(0, 0), (0, n_types - n_known)], constant_values=1 / n_known)


def _among(regression: Regression, samples: np.ndarray, data: np.ndarray) -> Regression | None:
    """Return the contrast's regression in some samples, if they can give it."""
    if samples.all():
        return regression
    whole = regression.design
    design = Design(whole.effects[samples], whole.covariates[samples], pd.factorize(whole.subjects[samples])[0])
    if not samples.any() or design.units.max() + 1 < np.linalg.matrix_rank(design.matrix) + 2:
        return None
    found = Regression.fitted(design, regression.contrast, data)
    return found if found.is_estimable else None


def _parts_of_change(fractions: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Divide the tissue's change `log Σ f exp(β)` among the types: each has β times its mean fraction on the way."""
    points, weights = np.polynomial.legendre.leggauss(4)
    on_the_way = [normalised(fractions * np.exp(response * (point + 1) / 2)) for point in points]
    return response * np.tensordot(weights / 2, on_the_way, 1)


def _regress(regression: Regression, residuals: np.ndarray, parts: np.ndarray, changes: Changes) -> Agreement:
    """Fit the genes' changes by `parts` (genes by any), beside a shift of composition, with Student's t errors.

    The fit is linear in the samples' residuals, so each sample has a score, and the scores' regression on the design
    gives an error with people as the replicates. To that are added the errors from the genes that the fit misses,
    and from the other parts that resemble each one.
    """
    change = regression.change(residuals)
    columns = np.column_stack([parts, changes.state_fractions]).astype(float)
    left = change
    excess = np.median(change**2)
    for _ in range(_STEPS):
        weights, excess = student_weights(left, changes.variance, excess)
        weighted = columns.T * weights
        covariance = np.linalg.inv(weighted @ columns + _RIDGE * np.eye(len(weighted)))
        solver = covariance @ weighted
        left = change - columns @ (solver @ change)
    of_people = regression.variance(solver @ residuals) * regression.unit_variance
    of_genes = np.maximum(solver**2 @ left**2, covariance.diagonal())
    n = parts.shape[1]
    estimate = (solver @ change)[:n]
    products = weighted[:n] @ parts
    of_others = (products - np.diag(products.diagonal())) @ estimate / (products.diagonal() + _RIDGE)
    return Agreement(estimate, (of_people + of_genes)[:n] + (MISPLACED * of_others) ** 2, regression.df)
