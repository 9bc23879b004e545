"""Which cell types carry a signal: held-out predictions against donors' labels, corrected over types."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from unbraid._stats._design import residuals, unit_length
from unbraid._stats._permutation import ALPHA, Relabellings, adjusted_p_values
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL
from unbraid.strastive.data._units import find_units, unit_labels, unit_means
from unbraid.strastive.evaluation._probes import score

COLUMNS = ["cell_type", "signal", "score", "p_value", "verdict", "bend_p_value", "n_donors", "n_cells"]
_NEAR_ONE = 1 - 1e-6


@dataclass
class HeldOut:
    """Predictions of one target for cells that did not train the model that made them. Arrays have a row per cell.

    Attributes
    ----------
    values
        The true target, NaN for cells that are not to be judged.
    scores
        The predictions, in the columns of the target's design.
    cell_type
        None if there are no types.
    nuisances
        What the test is adjusted for.
    cross_validated
        Whether the donors helped to predict each other.
    """

    target: Covariate
    values: pd.Series
    scores: np.ndarray
    donor: pd.Series
    cell_type: pd.Series | None
    nuisances: np.ndarray
    cross_validated: bool = False

    def __post_init__(self) -> None:
        self.design = self.target.design(self.values)
        self.units = find_units(self.donor, self.values.where(~np.isnan(self.design[:, 0])))

    def figures(self, scores: np.ndarray) -> dict[str, dict[str, float]]:
        """Score any method's predictions, over cells and over donors."""
        held = self.units >= 0
        return {
            "cells": score(self.target, self.design[held], scores[held]),
            "donors": score(self.target, unit_means(self.design, self.units), unit_means(scores, self.units)),
        }

    def test(self, rng: np.random.Generator) -> pd.DataFrame:
        """Return a row for all cells together, and then one for each type.

        The statistic is the partial correlation of donors' mean predictions with their labels, given the nuisances
        and, in a paired study, the donor. Each is compared with the largest of all under each permutation (Westfall
        and Young, 1993). A number's bend is tested beside its trend. A type is `undetermined` if even perfect
        predictions of its donors would not be significant.
        """
        subsets = {ALL: self.units}
        if self.cell_type is not None:
            codes, names = pd.factorize(self.cell_type.where(self.units >= 0), sort=True)
            subsets |= {name: np.where(codes == code, self.units, -1) for code, name in enumerate(names)}
        table = pd.DataFrame([self._describe(name, units) for name, units in subsets.items()], columns=COLUMNS)
        if (self.units >= 0).any():
            p, best = map(self._p_values, self._statistics(list(subsets.values()), rng))
            can_reject = np.minimum(p.min(axis=1), best[:, 0]) <= ALPHA
            table["p_value"] = np.where(can_reject, p.min(axis=1), np.nan)
            table["bend_p_value"] = np.where(can_reject, p[:, 1], np.nan) if self.target.bend else np.nan
        return with_verdicts(table)

    def _p_values(self, statistics: np.ndarray) -> np.ndarray:
        null = statistics[1:].max(axis=(1, 2))
        # Across folds each pair of donors counts twice: one trains the model that predicts the other, and the reverse.
        return adjusted_p_values(statistics[0], np.sqrt(2) * null.clip(min=0) if self.cross_validated else null)

    def _describe(self, name: str, units: np.ndarray) -> dict[str, object]:
        figures = score(self.target, unit_means(self.design, units), unit_means(self.scores, units))
        return {
            "cell_type": name,
            "score": figures["auc" if self.target.levels else "r"],
            "n_donors": self.donor[units >= 0].nunique(),
            "n_cells": int((units >= 0).sum()),
        }

    def _statistics(self, subsets: list[np.ndarray], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return Fisher's z as permutations x subsets x tests, for the predictions and for perfect ones."""
        truth = unit_means(self.design, self.units)
        donors = unit_labels(self.donor, self.units)
        if self.target.bend:  # A trend must not pass for a bend in these donors either.
            truth = np.hstack([truth[:, :1], unit_residuals(truth[:, 1:], truth[:, :1], np.zeros(len(truth))).round(9)])
        codes = pd.factorize(donors)[0]
        paired = bool(self.target.levels) and (np.bincount(codes) > 1).mean() >= 0.5
        groups = codes * paired
        nuisances = unit_means(self.nuisances, self.units)
        orders = Relabellings.draw(donors, truth, rng).orders
        labels = np.stack([unit_residuals(column[orders].T, nuisances, groups) for column in truth.T])
        observed = []
        perfect = []
        for units in subsets:
            own = np.unique(units[units >= 0])
            both = np.zeros((len(truth), 2 * truth.shape[1]))
            if len(own):
                means = np.hstack([unit_means(self.scores, units), truth[own]])
                both[own] = unit_residuals(means, nuisances[own], groups[own])
            ours, ideal = np.hsplit(both, 2)
            observed.append(np.einsum("cup,uc->pc", labels, ours))
            perfect.append(np.einsum("cup,uc->pc", labels, ideal))
        return self._fisher(np.stack(observed, axis=1), truth), self._fisher(np.stack(perfect, axis=1), truth)[..., :1]

    def _fisher(self, r: np.ndarray, truth: np.ndarray) -> np.ndarray:
        if self.target.levels:
            r = r.sum(axis=-1, keepdims=True) / max(np.count_nonzero(np.ptp(truth, axis=0)), 1)
        return np.arctanh(r.clip(-_NEAR_ONE, _NEAR_ONE))


def with_verdicts(table: pd.DataFrame) -> pd.DataFrame:
    """Fill in `signal` and `verdict` from `p_value`, which is NaN where nothing can be said."""
    table = table.reindex(columns=COLUMNS).astype({"p_value": float, "bend_p_value": float, "score": float})
    signal = table["p_value"] <= ALPHA
    return table.assign(
        signal=signal, verdict=np.select([signal, table["p_value"].notna()], ["signal", "none"], "undetermined")
    )


def unit_residuals(columns: np.ndarray, nuisances: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Take each group's mean and the nuisances out of each column, and give it unit length, or none if it vanishes."""
    return unit_length(residuals(columns, nuisances, groups))
