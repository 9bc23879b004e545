"""Moving cells to another value of a target."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL

SCALE = 1e4
_LEAST_LEFT = 0.01


@dataclass
class Response:
    """How the cell types respond to one target. The entry `all` stands for any type that has none of its own.

    Attributes
    ----------
    cell_types
        The types that respond.
    shifts
        For each type: the slope of each feature's log(1 + counts per 10,000) on each column of the target's design.
    steps
        For each type: the slope of the target space on that design. Only models of formats 1 and 2 have them.
    bends
        Whether a number's effect is found not to be linear.
    checks
        The rows of :attr:`unbraid.StrastiveVI.responses`.
    """

    cell_types: list[str]
    shifts: dict[str, np.ndarray] = field(default_factory=dict)
    steps: dict[str, np.ndarray] = field(default_factory=dict)
    bends: bool = False
    checks: list[dict[str, Any]] = field(default_factory=list)

    def distance(self, target: Covariate, value: str | float, start: np.ndarray) -> np.ndarray:
        """Return the way from each cell's `start` to `value`, in the columns of the target's design."""
        readable = target.levels or not isinstance(value, str)
        goal = target.design(target.read(pd.Series([value]))) if readable else np.nan
        if np.isnan(goal).any():
            raise InputError(
                f"{value!r} is not a value of {target.name!r}. Give {examples(target.levels, 10) or 'a number'}."
            )
        distance = goal - start
        if target.bend and not self.bends:
            distance[:, 1] = 0
        return distance


def travel(slopes: dict[str, np.ndarray], distance: np.ndarray, types: np.ndarray, width: int) -> np.ndarray:
    """Multiply each cell's `distance` by its type's `slopes`. Returns cells x `width`: zeros if there are none."""
    change = np.zeros((len(types), width), np.float32)
    for name in np.unique(types) if slopes else ():
        change[types == name] = distance[types == name] @ slopes.get(name, slopes[ALL])
    return change


def shifted(fractions: np.ndarray, shift: np.ndarray, modalities: list[slice]) -> np.ndarray:
    """Add `shift` to the cells' log(1 + counts per 10,000), and make each modality add up to one again.

    On this scale a change is a factor for abundant genes and a sum for rare ones, so that a gene can be switched on.
    """
    (rows,) = np.nonzero(shift.any(axis=1))
    before = SCALE * fractions[rows]
    after = np.maximum(np.expm1(np.log1p(before) + shift[rows]), _LEAST_LEFT * before)
    for block in modalities:
        after[:, block] /= after[:, block].sum(axis=1, keepdims=True)
    result = fractions.copy()
    result[rows] = after
    return result


def log_profile(sums: np.ndarray) -> np.ndarray:
    """Return log(1 + counts per 10,000) along the last axis."""
    return np.log1p(SCALE * sums / sums.sum(axis=-1, keepdims=True, dtype=float).clip(min=1e-30))
