"""From a sample sheet to the matrices of a study design."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from formulaic import model_matrix
from natsort import natsorted, ns

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid._stats._design import Design, covariate_columns
from unbraid.pp._pseudobulk import as_labels

Condition = str | float | Mapping[str, str | float]

MIN_SUBJECTS = 2
_SHEET = "the sample sheet"


@dataclass(frozen=True)
class Coding:
    """How a sample's condition becomes a row of effects. A row of zeros is the reference's state."""

    condition_key: str | None = None
    control: str | None = None
    levels: list[str] = field(default_factory=list)
    """The levels that are compared with the control; for an ordered trend, all levels in order."""
    span: list[float] | None = None
    """For a trend: the values that are coded as 0 and as 1."""
    interaction_key: str | None = None
    modifiers: list[str] = field(default_factory=list)
    """The levels of the interacting column. Main effects hold in the first."""

    @property
    def names(self) -> list[str]:
        """The name of each effect."""
        main = self.levels if self.span is None else [str(self.condition_key)]
        return main + [f"{name} x {modifier}" for modifier in self.modifiers[1:] for name in main]

    @property
    def unit(self) -> float:
        """The change in the condition that a coded effect stands for. Negative if a trend runs downwards."""
        return 1.0 if self.span is None else self.span[1] - self.span[0]

    def encode_one(self, condition: Condition) -> np.ndarray:
        """Return the effects of a level, of a value of a trend, or of a mapping from columns to levels."""
        if self.condition_key is None:
            raise InputError("This model compares no conditions, so it cannot compose one.")
        given = dict(condition) if isinstance(condition, Mapping) else {self.condition_key: condition}
        first_modifier = {self.interaction_key: self.modifiers[0]} if self.interaction_key else {}
        effects = self.encode(pd.DataFrame([first_modifier | given]))[0]
        if np.isnan(effects).any():
            levels = examples(dict.fromkeys([self.control, *self.levels, *self.modifiers]), 20)
            raise InputError(f"The model has no response for that condition. It knows {levels}.")
        return effects

    def encode(self, sheet: pd.DataFrame) -> np.ndarray:
        """Return samples by effects, with a row of NaN where the condition is missing or not modelled."""
        if self.condition_key is None:
            return np.zeros((len(sheet), 0))
        labels = as_labels(sheet.reindex(columns=[self.condition_key]).iloc[:, 0])
        if self.span is None:
            levels = [str(self.control), *self.levels]
            known = labels.isin(levels)
            frame = pd.DataFrame({"condition": pd.Categorical(labels.where(known, levels[0]), levels)})
            changed = labels != levels[0]
        else:
            values = labels.map({level: i for i, level in enumerate(self.levels)}) if self.levels else labels
            values = (pd.to_numeric(values, errors="coerce") - self.span[0]) / self.unit
            known, changed, frame = (
                values.notna(),
                values != 0,
                pd.DataFrame({"condition": values.fillna(0).to_numpy()}),
            )
        terms = ["condition"]
        if self.interaction_key is not None:
            modifier = as_labels(sheet.reindex(columns=[self.interaction_key]).iloc[:, 0])
            known &= modifier.isin(self.modifiers) | ~changed
            frame["modifier"] = pd.Categorical(
                modifier.where(modifier.isin(self.modifiers), self.modifiers[0]), self.modifiers
            )
            terms.append("condition:modifier")
        matrix = model_matrix(" * ".join(frame.columns), frame)
        columns = [column for term in terms for column in matrix.model_spec.term_indices[term]]
        return np.where(known.to_numpy()[:, None], matrix.to_numpy(float)[:, columns], np.nan)


def read_coding(
    sheet: pd.DataFrame,
    condition_key: str | None,
    control: str | float | None,
    subjects: pd.Series,
    trend: bool | Sequence[str],
    interaction_key: str | None,
) -> Coding:
    """Find the effects that a sheet allows. Levels with too few subjects are named and left out."""
    if condition_key is None:
        if control is not None or trend or interaction_key is not None:
            raise InputError("A control level, trend or interaction needs the column that holds the condition.")
        return Coding()
    labels = as_labels(sheet[condition_key]).dropna()  # Swapped samples have no condition.
    control = None if control is None else as_labels(pd.Series([control])).iloc[0]
    present = f"The levels of {condition_key!r} are {examples(sorted(set(labels)), 20)}."
    _refuse_near_twins(labels, condition_key)
    if trend:
        coding = _read_trend(labels, condition_key, control, trend)
    else:
        if control is None:
            raise InputError(f"Name the control level. {present}")
        if control not in set(labels):
            raise InputError(f"There are no control samples: none has the level {control!r}. {present}")
        size = subjects.groupby(labels).nunique()
        few = size.index[size < MIN_SUBJECTS]
        levels = natsorted(size.index.difference([control, *few]), alg=ns.FLOAT)
        if control in few or not levels:
            raise InputError(
                f"A comparison needs {MIN_SUBJECTS} subjects or more in the control and in another level, "
                f"but {condition_key!r} has {size.to_dict()}. For a dose, time or age, ask for a trend."
            )
        if len(few):
            warnings.warn(
                f"Left out of the comparisons, with under {MIN_SUBJECTS} subjects: {examples(few, 20)}.", stacklevel=4
            )
        coding = Coding(condition_key, control, levels)
    if interaction_key is None:
        return coding
    modifiers = sorted(set(as_labels(require_column(sheet, interaction_key, _SHEET))))
    if len(modifiers) < 2:
        raise InputError(f"{interaction_key!r} has one level, so nothing can interact with it.")
    return replace(coding, interaction_key=interaction_key, modifiers=modifiers)


def _refuse_near_twins(labels: pd.Series, key: str) -> None:
    """Refuse 'Control' beside 'control', which would silently split a group."""
    levels = pd.Series(sorted(set(labels)))
    twins = levels[levels.str.casefold().duplicated(keep=False)]
    if len(twins):
        raise InputError(f"Levels of {key!r} differ only in letter case: {examples(twins, 6)}. Spell each one way.")


def _read_trend(labels: pd.Series, key: str, control: str | None, trend: bool | Sequence[str]) -> Coding:
    order = [] if isinstance(trend, bool) else list(as_labels(pd.Series(list(trend))))
    steps = {level: i for i, level in enumerate(order)}
    values = pd.to_numeric(labels.map(steps) if order else labels, errors="coerce")
    if values.isna().any():
        raise InputError(
            f"A trend needs numbers, or all levels in order, but {key!r} has {examples(set(labels[values.isna()]))}."
        )
    if control is not None and control not in set(labels):
        raise InputError(f"No sample has {key!r} at the control value {control!r}.")
    if values.nunique() < 2:
        raise InputError(f"{key!r} is the same in every sample, so it has no trend.")
    control = labels[values.idxmin()] if control is None else control
    start = float(values[labels == control].iloc[0])
    far_end = values.max() if values.max() - start >= start - values.min() else values.min()
    return Coding(key, control, order, [start, float(far_end)])


def read_design(
    sheet: pd.DataFrame, coding: Coding, subjects: pd.Series, categorical: Sequence[str], continuous: Sequence[str]
) -> Design:
    """Build the design of the samples in `sheet`, and refuse one whose effects cannot be estimated."""
    design = Design(coding.encode(sheet), np.zeros((len(sheet), 0)), pd.factorize(subjects, sort=True)[0])
    done = [repr(coding.condition_key)] if coding.condition_key else []
    modifier = [coding.interaction_key] if coding.interaction_key else []
    for key in dict.fromkeys([*modifier, *categorical, *continuous]):
        column = require_column(sheet, key, _SHEET)
        if column.nunique() < 2:
            continue
        if key in continuous:
            values = pd.to_numeric(as_labels(column), errors="coerce")
            if not np.isfinite(values).all():
                raise InputError(
                    f"Covariate {key!r} must be numbers, but has {examples(column[~np.isfinite(values)])}."
                )
        else:
            values = as_labels(column)
            _refuse_near_twins(values, key)
        design = design.adjusted_for(covariate_columns(values))
        if design.spare_units() < 0:
            raise InputError(
                f"The design is confounded: the effect of {key!r} cannot be told from that of "
                f"{' and '.join(done) or 'the subjects'}, because one follows from the other in these samples. "
                f"Leave {key!r} out, and read the result as the effect of both."
            )
        done.append(repr(key))
    if coding.names and design.spare_units() < 2:
        raise InputError(
            f"{design.units.max() + 1} independent samples are too few to estimate noise beside "
            f"{design.matrix.shape[1]} terms of the design. Add samples, or adjust for less."
        )
    return design
