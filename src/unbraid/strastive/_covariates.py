"""What a target or background column means: classes, numbers or a graph."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from unbraid._core._checks import InputError, examples

Space = Literal["target", "background"]

_DURATION = re.compile(
    r"\s*(\d+(?:\.\d+)?)[\s_-]*(?:(h|d|w|m|y)(?:r|our|ay|k|eek|o|onth|ear)?s?(?:[\s_-]old.*)?)?\s*", re.I
)
_AGE = re.compile(r"(?<![a-z])age(?![a-z])", re.I)
_CONTROLS = {"control", "ctrl", "ctl", "healthy", "normal", "wt", "untreated", "unstimulated", "vehicle", "young"}
MAX_TARGET_CLASSES = 100


@dataclass
class Covariate:
    """A label that one latent space predicts.

    The first of a categorical's `levels` is its control. A continuous covariate is standardised
    by `mean` and `scale` inside the model.
    """

    name: str
    space: Space
    kind: Literal["categorical", "continuous", "graph"]
    levels: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0

    @property
    def width(self) -> int:
        """The number of columns in `design`, and of outputs from the covariate's head."""
        return len(self.levels) or 1

    @property
    def predicted(self) -> str:
        """The name of the column of predictions."""
        return f"predicted_{self.name}"

    @property
    def score_columns(self) -> list[str]:
        """The names of the numeric predictions: the value itself, or each class's probability."""
        return [f"probability_{self.name}_{level}" for level in self.levels] or [self.predicted]

    def read(self, column: pd.Series) -> pd.Series:
        """Return a user's column as floats or as text, with NaN where it is blank."""
        if self.kind == "categorical":
            return as_text(column)
        return _as_numbers(column, self.name)

    def design(self, values: pd.Series) -> np.ndarray:
        """Encode the result of `read` as cells x width: one-hot or standardised, NaN where unknown."""
        if self.kind == "continuous":
            return ((values.to_numpy(np.float32) - self.mean) / self.scale)[:, None]
        codes = pd.Index(self.levels).get_indexer(pd.Index(values))
        return np.vstack([np.eye(self.width), np.full(self.width, np.nan)]).astype(np.float32)[codes]

    def contrasts(self) -> dict[str, np.ndarray]:
        """Name each comparison, and give it as weights on the columns of `design`."""
        if self.kind == "continuous":
            return {f"per unit of {self.name}": np.ones(1)}
        eye = np.eye(self.width)
        return {f"{level} vs {self.levels[0]}": eye[i] - eye[0] for i, level in enumerate(self.levels) if i}


def as_text(column: pd.Series) -> pd.Series:
    """Labels as plain strings, with NaN for blanks and for the "nan" that `astype(str)` leaves."""
    text = column.astype(object).astype(str)
    return text.where(column.notna() & ~text.str.strip().isin(["", "nan", "<NA>"]))


def _as_numbers(column: pd.Series, name: str) -> pd.Series:
    text = None if pd.api.types.is_numeric_dtype(column) else as_text(column)
    if text is None:
        numbers = column.astype(float)
    elif (parsed := _parse(text.dropna().unique())) is not None:
        numbers = text.map(parsed).astype(float)
    else:
        raise InputError(
            f"Column {name!r} looks like a quantity, but its values ({examples(text.dropna().unique(), 6)}) are not "
            "all numbers in one unit. Convert it to numbers, leaving unknown values blank, or name it in "
            "`categorical_keys` (`--categorical`) to treat the values as unordered classes."
        )
    if np.isinf(numbers).any():
        raise InputError(f"Column {name!r} holds infinite values. Leave unknown values blank.")
    return numbers


def _parse(levels: np.ndarray) -> dict[str, float] | None:
    """Read plain numbers, or durations in one unit such as "3m" and "18 months"."""
    plain = pd.to_numeric(pd.Series(levels, index=levels), errors="coerce")
    if plain.notna().all():
        return dict(zip(levels, plain, strict=True))
    matches = [match for level in levels if (match := _DURATION.fullmatch(level))]
    if len(matches) < len(levels) or len({(match[2] or "").lower() for match in matches}) > 1:
        return None
    return {match.string: float(match[1]) for match in matches}


def _is_quantity(column: pd.Series, name: str, space: Space) -> bool:
    if pd.api.types.is_bool_dtype(column):
        return False
    if pd.api.types.is_numeric_dtype(column):
        return True
    levels = pd.Series(as_text(column).dropna().unique(), dtype=str)
    if _AGE.search(name) and levels.str.contains(r"\d").any():
        return True
    if space == "background" and levels.str.fullmatch(r"\d+").all():
        return False  # Cluster numbers.
    numeric = levels.str.fullmatch(_DURATION) | pd.to_numeric(levels, errors="coerce").notna()
    return bool(numeric.mean() > 0.5)


def describe(column: pd.Series, name: str, space: Space, *, categorical: bool, control: str | None) -> Covariate:
    """Decide what a column holds, and refuse one that cannot be learnt."""
    if not categorical and _is_quantity(column, name, space):
        values = _as_numbers(column, name)
        covariate = Covariate(name, space, "continuous")
        if not pd.api.types.is_numeric_dtype(column) and values.notna().any():
            first = values.notna().argmax()
            warnings.warn(
                f"Column {name!r} is read as numbers ({column.iloc[first]!r} is {values.iloc[first]:g}). "
                "Name it in `categorical_keys` if its values are unordered classes.",
                stacklevel=2,
            )
    else:
        values = as_text(column)
        levels = sorted(
            values.dropna().unique(), key=lambda level: (level != control, level.lower() not in _CONTROLS, level)
        )
        covariate = Covariate(name, space, "categorical", levels)
    if values.nunique() < 2:
        raise InputError(
            f"The {space} {name!r} is constant ({examples(values.dropna().unique()) or 'all blank'}), "
            "so there is nothing to learn from it. Leave it out, or add cells with another value."
        )
    if control is not None and control not in covariate.levels:
        raise InputError(
            f"The control {control!r} is not among the classes of {name!r} ({examples(covariate.levels, 10)})."
        )
    if space == "target" and covariate.width > MAX_TARGET_CLASSES:
        raise InputError(
            f"The target {name!r} has {covariate.width} classes. Group them into at most {MAX_TARGET_CLASSES}."
        )
    if blank := values.isna().sum():
        warnings.warn(
            f"Column {name!r} is blank in {blank} of {len(values)} cells. They train everything but its head.",
            stacklevel=2,
        )
    return covariate
