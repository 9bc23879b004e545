"""What a column means: classes, numbers or a graph."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid._stats._labels import is_unknown

Space = Literal["target", "background"]
Role = Literal["target", "background", "nuisance"]

MAX_TARGET_CLASSES = 100
MAX_VALUES_PER_DONOR = 12
_DURATION = re.compile(
    r"\s*(\d+(?:\.\d+)?)[\s_-]*(?:(h|d|w|m|y)(?:r|our|ay|k|eek|o|onth|ear)?s?(?:[\s_-]old.*)?)?\s*", re.I
)
_AGE = re.compile(r"(?<![a-z])age(?![a-z])", re.I)
_BLANK = ("", "nan", "<na>")
_NOT_AVAILABLE = ("na", "n/a", "#n/a", "n.a.", "null")
_NO_CLASS = ("unknown", "missing", "not reported", "not available")
# Words that mark a control, surest first. One must stand alone in the class's name, as in "Healthy donor".
_CONTROL_WORDS = (
    "controls?|ctrl|ctl|untreated|unstim(?:ulated)?|vehicle|placebo|dmso|pbs|mock|sham|wt|wild.?type",
    "healthy|normal|unaffected|uninfected|hc|hd|young|baseline",
    "non?|none|not|never|false|neg(?:ative)?|pre|before",
)


@dataclass
class Covariate:
    """A column that the model knows of: a target, a background, or a nuisance such as the batch.

    Attributes
    ----------
    name, space, kind
        The column, its role, and whether it is `categorical`, `continuous` or a `graph`.
    levels
        The classes of a categorical covariate. The first is the control.
    mean, scale
        What standardises a number inside the model.
    bend
        For a continuous target, the coefficients of a parabola in the standardised value, highest power first. Over
        the training donors it has unit variance and is uncorrelated with the value. Empty with under three values.
    by_cell
        Whether a number differs from cell to cell, as pseudotime does, and not only between samples.
    """

    name: str
    space: Role
    kind: Literal["categorical", "continuous", "graph"]
    levels: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    bend: list[float] = field(default_factory=list)
    by_cell: bool = False

    @property
    def width(self) -> int:
        """The number of columns in `design`, and of outputs from the covariate's head."""
        return len(self.levels) or 1 + bool(self.bend)

    @property
    def predicted(self) -> str:
        """The name of the column of predictions."""
        return f"predicted_{self.name}"

    @property
    def score_columns(self) -> list[str]:
        """The names of the numeric predictions: the value itself, or each class's probability."""
        return [f"probability_{self.name}_{level}" for level in self.levels] or [self.predicted]

    def read(self, column: pd.Series) -> pd.Series:
        """Return a user's column as floats, or as text in the spelling of `levels`, with NaN where it is blank."""
        if self.kind != "categorical":
            return _as_numbers(column, self.name)
        text = as_text(column)
        known = {spelling_key(level): level for level in self.levels}
        spelling = {
            name: name if name in self.levels else known.get(key, None if key in _NOT_AVAILABLE + _NO_CLASS else name)
            for name in text.dropna().unique()
            for key in [spelling_key(name)]
        }
        return text.map(spelling).astype(object)

    def design(self, values: pd.Series) -> np.ndarray:
        """Encode the result of `read` as cells x width: one-hot, or standardised with its bend. NaN where unknown."""
        if self.kind == "continuous":
            standard = (values.to_numpy(np.float32) - self.mean) / self.scale
            bend = [np.polyval(self.bend, standard)] if self.bend else []
            return np.column_stack([standard, *bend]).astype(np.float32)
        codes = pd.Index(self.levels).get_indexer(pd.Index(values))
        return np.vstack([np.eye(self.width), np.full(self.width, np.nan)]).astype(np.float32)[codes]

    def contrasts(self) -> dict[str, np.ndarray]:
        """Name each comparison, and give it as weights on the columns of `design`."""
        eye = np.eye(self.width)
        if self.kind == "continuous":
            return {f"per unit of {self.name}": eye[0]}
        return {f"{level} vs {self.levels[0]}": eye[i] - eye[0] for i, level in enumerate(self.levels) if i}

    def restate(self, scores: np.ndarray, other: Self) -> np.ndarray:
        """Bring predictions onto this covariate's scale, from that of a model that was fitted to other donors."""
        if self.levels:
            return scores
        value = (scores[:, 0] * other.scale + other.mean - self.mean) / self.scale
        bend = scores[:, 1] if other.bend else np.zeros(len(scores))
        return np.column_stack([value, bend])[:, : self.width]

    def fitted_to(self, values: pd.Series, donor: pd.Series) -> Self:
        """Standardise a number on these cells, counting each value of each donor once."""
        if self.kind != "continuous":
            return self
        numbers = pd.DataFrame({"donor": donor.to_numpy(), "x": values.to_numpy()}).dropna().drop_duplicates()["x"]
        if numbers.nunique() < 2:
            return self
        mean = float(numbers.mean())
        scale = float(numbers.std())
        bend = []
        if self.space == "target" and numbers.nunique() > 2:
            x = (numbers.to_numpy() - mean) / scale
            parabola = np.array([1, *-np.polyfit(x, x**2, 1)])
            bend = (parabola / np.polyval(parabola, x).std(ddof=1)).tolist()
        return replace(self, mean=mean, scale=scale, bend=bend, by_cell=varies_by_cell(donor, values))


def varies_by_cell(donor: pd.Series, values: pd.Series) -> bool:
    """Whether donors have more values of a number than they could have samples."""
    return bool(values.groupby(donor.to_numpy()).nunique().median() > MAX_VALUES_PER_DONOR)


def as_text(column: pd.Series) -> pd.Series:
    """Labels as plain strings without outer spaces, with NaN for blanks and the "nan" that `astype(str)` leaves."""
    codes, values = pd.factorize(column)
    names = [None if (name := str(value).strip()).lower() in _BLANK else name for value in values]
    return pd.Series(np.array([*names, None], dtype=object)[codes], index=column.index, dtype=object)


def spelling_key(name: object) -> str:
    """Return what two spellings of one class share: `Control` and `control`, or `0` and `0.0`."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(name).strip().casefold())


def _stated(column: pd.Series) -> pd.Series:
    text = as_text(column)
    return text.mask(text.isin([name for name in text.dropna().unique() if name.lower() in _NOT_AVAILABLE]))


def _known(column: pd.Series) -> pd.Series:
    """Return a quantity's labels, with NaN for those such as `unknown`."""
    text = as_text(column)
    return text.mask(text.isin([name for name in text.dropna().unique() if is_unknown(name)]))


def _as_numbers(column: pd.Series, name: str) -> pd.Series:
    text = None if pd.api.types.is_numeric_dtype(column) else _known(column)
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


def is_quantity(column: pd.Series, name: str, role: Role) -> bool:
    """Whether a column that nobody has declared holds numbers, and not classes."""
    if pd.api.types.is_bool_dtype(column):
        return False
    if pd.api.types.is_numeric_dtype(column):
        return True
    levels = pd.Series(_known(column).dropna().unique(), dtype=str)
    if _AGE.search(name) and levels.str.contains(r"\d").any():
        return True
    if role != "target" and levels.str.fullmatch(r"\d+").all():
        return False  # Numbers of clusters or of lanes.
    numeric = levels.str.fullmatch(_DURATION) | pd.to_numeric(levels, errors="coerce").notna()
    return bool(numeric.mean() > 0.5)


def is_measurement(column: pd.Series, name: str, donor: pd.Series) -> bool:
    """Whether to adjust for a column as a number. Whole numbers that three donors share on average label batches."""
    if not is_quantity(column, name, "nuisance"):
        return False
    values = _as_numbers(column, name).dropna()
    return bool((values % 1).any() or _AGE.search(name) or 3 * values.nunique() > donor.nunique())


def describe(
    column: pd.Series, name: str, role: Role, *, continuous: bool, literal: bool = False, control: str | None = None
) -> tuple[Covariate, list[str]]:
    """Read a column as numbers or classes. Returns it with notes on whatever had to be interpreted.

    If `literal`, each spelling is a class of its own, even `NA`.
    """
    notes: list[str] = []
    if continuous:
        covariate = Covariate(name, role, "continuous")
    else:
        levels = sorted(as_text(column).dropna().unique()) if literal else _classes(column, name, role, notes)
        if role == "target" and len(levels) > MAX_TARGET_CLASSES:
            raise InputError(f"The target {name!r} has {len(levels)} classes. Group them into {MAX_TARGET_CLASSES}.")
        if control is not None or (role == "target" and len(levels) > 1):
            first = _named(control, levels, name) if control is not None else _guess(column, levels, name, notes)
            levels.sort(key=lambda level: level != first)
        covariate = Covariate(name, role, "categorical", levels)
    values = covariate.read(column)
    if continuous and not pd.api.types.is_numeric_dtype(column) and values.notna().any():
        row = values.notna().argmax()
        notes.append(
            f"Column {name!r} is read as numbers ({column.iloc[row]!r} is {values.iloc[row]:g}). "
            "Name it in `categorical_keys` (`--categorical`) if its values are unordered classes."
        )
    if blank := values.isna().sum():
        fate = "They are taken as average in it." if role == "nuisance" else "They train everything but its head."
        notes.append(f"Column {name!r} is blank in {blank} of {len(values)} cells. {fate}")
    return covariate, notes


def _classes(column: pd.Series, name: str, role: Role, notes: list[str]) -> list[str]:
    """Return the classes in alphabetical order, each in its commonest spelling."""
    spellings: dict[str, list[str]] = {}
    for level in _stated(column).value_counts().sort_index().sort_values(ascending=False, kind="stable").index:
        if role != "target" or spelling_key(level) not in _NO_CLASS:
            spellings.setdefault(spelling_key(level), []).append(level)
    for key, (first, *others) in spellings.items():
        # In a word, case is a slip. In a short code, such as the genotypes AA, Aa and aa, it may be the meaning.
        if others and len(key) < 3 and key.isalpha() and not re.fullmatch("|".join(_CONTROL_WORDS), key):
            raise InputError(
                f"Column {name!r} has {examples([first, *others])}, which differ only in case. Spell them alike or, "
                "if they are different classes, name the column in `categorical_keys` (`--categorical`)."
            )
        if others:
            notes.append(f"In column {name!r}, {examples(others)} is read as {first!r}.")
    return sorted(first for first, *_ in spellings.values())


def _named(control: str, levels: list[str], name: str) -> str:
    matches = [level for level in levels if level == control or spelling_key(level) == spelling_key(control)]
    if not matches:
        raise InputError(f"The control {control!r} is not among the classes of {name!r} ({examples(levels, 10)}).")
    return control if control in matches else matches[0]


def _guess(column: pd.Series, levels: list[str], name: str, notes: list[str]) -> str:
    """Find the control by its name, or else by the order of an ordered column."""
    named = [level for level in levels if re.fullmatch("|".join(_CONTROL_WORDS[:2]), level, re.I)]
    for words in _CONTROL_WORDS:
        named = named or [level for level in levels if re.search(rf"(?<![a-z])(?:{words})(?![a-z])", level, re.I)]
    if len(named) == 1:
        return named[0]
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        order = [spelling_key(level) for level in column.cat.categories]
        return min(levels, key=lambda level: order.index(spelling_key(level)))
    first = (named or levels)[0]
    notes.append(
        f"No one class of {name!r} is plainly the control, so the others are compared with {first!r}. "
        "Name the control with `controls` (`--control`)."
    )
    return first
