"""Moving cells to another value of a target."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid.strastive.analysis._permutation import ALPHA
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL, Study


@dataclass
class Response:
    """How the cell types respond to one target.

    Attributes
    ----------
    steps
        For each type, and for all together, the slope of the target space on each column of the target's design.
    cell_types
        The types with a signal in held-out donors. Empty if none was singled out, and every type then counts.
    bends
        Whether held-out donors show that a number's effect is not linear.
    """

    steps: dict[str, np.ndarray]
    cell_types: list[str]
    bends: bool = False

    def judged_by(self, table: pd.DataFrame) -> "Response":
        """Take the verdicts of a table from `HeldOut.test`."""
        types = table["cell_type"][table["signal"] & (table["cell_type"] != ALL)]
        return Response(self.steps, list(types), bool((table["bend_p_value"] <= ALPHA).any()))

    def shift(
        self, target: Covariate, value: str | float, start: np.ndarray, types: np.ndarray, moved: list[str]
    ) -> np.ndarray:
        """Return each cell's step from `start`, its design, to `value`. If `moved` names types, no other moves."""
        goal = (
            np.nan if isinstance(value, str) and not target.levels else target.design(target.read(pd.Series([value])))
        )
        if np.isnan(goal).any():
            raise InputError(
                f"{value!r} is not a value of {target.name!r}. Give {examples(target.levels, 10) or 'a number'}."
            )
        distance = goal - start
        if target.bend and not self.bends:
            distance[:, 1] = 0
        shift = np.zeros((len(start), self.steps[ALL].shape[1]), np.float32)
        for name in moved or np.unique(types):
            shift[types == name] = distance[types == name] @ self.steps.get(name, self.steps[ALL])
        return shift


def latent_steps(study: Study, target: Covariate, rows: np.ndarray, latent: np.ndarray) -> dict[str, np.ndarray]:
    """Regress the target space of `rows` on a target's design within each type, given the other covariates.

    A type gets no step of its own if it lacks a class or a spread of values, or comes from under three donors.
    """
    design, types = study.design(target)[rows], study.cell_type.to_numpy()[rows]
    known, rank = ~np.isnan(design[:, 0]), target.width - bool(target.levels)
    table = pd.DataFrame(np.hstack([latent, design, study.adjusters(target)[rows]])[known], dtype=float)
    centred = (table - table.groupby(types[known]).transform("mean")).fillna(0).to_numpy()
    donors, steps = study.donor.to_numpy()[rows][known], {}
    for name in [ALL, *(np.unique(types[known]) if study.cell_type_key else ())]:
        own = (types[known] == name) | (name == ALL)
        y, x = np.hsplit(centred[own], [latent.shape[1]])
        if name == ALL or (np.linalg.matrix_rank(x[:, : target.width], tol=1e-3) >= rank and len(set(donors[own])) > 2):
            steps[str(name)] = np.linalg.lstsq(x, y, rcond=1e-6)[0][: target.width]
    return steps
