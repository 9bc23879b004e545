"""From columns of a sample sheet to outcomes that can be tested: one value for each subject, with its covariates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid._stats._design import basis, covariate_columns
from unbraid._stats._labels import is_unknown, words
from unbraid.pp._pseudobulk import as_labels

_SHEET = "the sample sheet"
_MOST_CLASSES = 10
_FEWEST = 3
"""Subjects in a class, events, and degrees of freedom for noise."""
_YES = re.compile(r"1|yes|y|true|t")
_NO = re.compile(r"0|no|n|false|f")
_EVENT = re.compile(
    rf"{_YES.pattern}|(1 )?(dead|death|died|deceased|event|relapsed?|recur(red|rence)|progress(ed|ion))"
)
_CENSORED = re.compile(rf"{_NO.pattern}|(0 )?(alive|living|censored|no event|.*free)")
_BASELINE = re.compile(rf"{_CENSORED.pattern}|(non?|not|un).*|nr|control|healthy|normal|negative|mild|low|survived")


@dataclass(frozen=True, eq=False)
class Endpoint:
    """One outcome to test. Series are indexed by subject."""

    name: str
    kind: Literal["number", "class", "survival"]
    values: pd.Series
    """The number, whether the subject is in the class, or the time."""
    events: pd.Series | None
    samples: pd.Series
    """The subject of each sample that stands for one."""
    covariates: np.ndarray
    """Centred columns that span the study's covariates, and the labels that the scores were fitted to."""
    adjusted_for: list[str]
    """The columns of the sheet behind them."""
    is_condition: bool
    """The outcome follows from those labels, so they are not among the covariates, and scores cannot be tested."""

    def adjusted(self, by_sample: pd.Series) -> pd.Series | None:
        """Return what the covariates leave of each subject's mean, in standard deviations, or None if nothing."""
        means = by_sample.reindex(self.samples.index).groupby(self.samples).mean()[self.values.index]
        left = _residuals(means.fillna(means.mean()).to_numpy(float), self.covariates)
        spread = np.sqrt(left @ left / (len(left) - 1 - self.covariates.shape[1]))
        return pd.Series(left / spread, means.index) if spread > 1e-6 else None


def read_endpoints(
    sheet: pd.DataFrame, design: Mapping[str, Any], outcome_key: str, event_key: str | None
) -> list[Endpoint]:
    """Read an outcome, and refuse one that cannot be tested. One of several classes gives an endpoint for each.

    `design` is what `BuDDI.annotate` stores. Its columns are used if the sheet has them: new samples need none.
    """
    sheet = sheet.drop(index=list(design.get("swapped", [])), errors="ignore")
    outcome = _read_outcome(require_column(sheet, outcome_key, _SHEET, complete=False), survival=event_key is not None)
    events = None if event_key is None else _read_events(require_column(sheet, event_key, _SHEET, complete=False))
    known = outcome.notna() if events is None else outcome.notna() & events.notna()
    subjects = _choose_samples(sheet[known], design, outcome[known], averaged=events is None)
    _require_enough(subjects.nunique() > _FEWEST, outcome_key)
    sheet = sheet.loc[subjects.index]
    first = subjects.drop_duplicates()
    if outcome.dtype.kind == "O":
        values = outcome[first.index].set_axis(first)
    else:
        values = outcome[subjects.index].groupby(subjects).mean()[first]
    events = None if events is None else events[first.index].set_axis(first).astype(bool)
    labels = _fitted_labels(sheet, design).groupby(subjects).mean().loc[first]
    covariates = _covariates(sheet, design, [outcome_key, event_key]).groupby(subjects).mean().loc[first]

    kind: Any = "survival" if events is not None else "class" if outcome.dtype.kind == "O" else "number"
    found = []
    for name, own in (_classes(values, outcome_key) if kind == "class" else {outcome_key: values}).items():
        found.append(_endpoint(name, kind, own, events, subjects, labels, covariates))
    return found


def _endpoint(
    name: str,
    kind: Any,
    values: pd.Series,
    events: pd.Series | None,
    subjects: pd.Series,
    labels: pd.DataFrame,
    covariates: pd.DataFrame,
) -> Endpoint:
    """Keep the groups of subjects in which the outcome varies, and adjust for the groups."""
    _require_enough(values.nunique() > 1, name)
    unexplained = _residuals(values.to_numpy(float), _span(labels))
    is_condition = bool(unexplained.std() < 1e-6 * values.std())
    kept = values.index
    if is_condition:
        labels = labels.iloc[:, :0]
    elif labels.shape[1] and labels.isin([0, 1]).all(axis=None):
        # Where nobody, or everybody, has the outcome, as among healthy controls, there is nothing to learn.
        groups = [column for _, column in labels.items()]
        varies = values.groupby(groups).transform("nunique") > 1
        kept = kept[varies if events is None else events.groupby(groups).transform("any")]
    values = values[kept]
    events = None if events is None else events[kept]
    columns = pd.concat([labels, covariates], axis=1).loc[kept]
    terms = _span(columns)
    adjusted_for = list(columns.columns[columns.nunique() > 1].unique())
    rarest = (
        events.sum() if events is not None else min(values.sum(), (1 - values).sum()) if kind == "class" else np.inf
    )
    _require_enough(min(rarest, len(kept) - 2 - terms.shape[1]) >= _FEWEST, name)
    return Endpoint(name, kind, values, events, subjects[subjects.isin(kept)], terms, adjusted_for, is_condition)


def _require_enough(enough: bool, name: str) -> None:
    if not enough:
        raise InputError(
            f"Too few subjects differ in {name!r} to test it. It must vary among the subjects, with {_FEWEST} or more "
            "events or in each class, and with some subjects to spare beside the covariates. To compare the "
            "conditions' proportions, see `composition.csv`."
        )


def _known(column: pd.Series) -> pd.Series:
    labels = as_labels(column)
    return labels.mask(labels.isin(list(filter(is_unknown, labels.dropna().unique())))).astype(object)


def _read_outcome(column: pd.Series, *, survival: bool) -> pd.Series:
    """Return an outcome as floats or, if it has classes, as text. Ordered categories are numbered."""
    labels = _known(column)
    numbers = pd.to_numeric(labels, errors="coerce").astype(float)
    stray = labels[labels.notna() & ~np.isfinite(numbers)].unique()
    if len(stray) and (survival or numbers.count() > labels.count() / 2):
        raise InputError(f"{column.name!r} must be numbers, but has {examples(stray)}. Leave unknown values blank.")
    if survival and (numbers < 0).any():
        raise InputError(f"{column.name!r} must be times to the event or to the last follow-up, but has negative ones.")
    if survival or (not len(stray) and numbers.nunique() > 2):
        return numbers
    if column.dtype == "category" and column.cat.ordered and labels.nunique() > 2:
        return column.cat.codes.astype(float).where(labels.notna())
    if labels.nunique() > _MOST_CLASSES:
        raise InputError(f"{column.name!r} has {labels.nunique()} classes. Group them into {_MOST_CLASSES} or fewer.")
    return labels.groupby(labels.map(str.casefold, na_action="ignore")).transform("first").astype(object)


def _read_events(column: pd.Series) -> pd.Series:
    labels = _known(column)
    meaning = {}
    for label in labels.dropna().unique():
        if not (_EVENT.fullmatch(words(label)) or _CENSORED.fullmatch(words(label))):
            raise InputError(
                f"{column.name!r} must say whether the event was seen, but has {label!r}. Write 1 for an event, and 0 "
                "for a subject who was censored."
            )
        meaning[label] = float(bool(_EVENT.fullmatch(words(label))))
    return labels.map(meaning).astype(float)


def _classes(labels: pd.Series, key: str) -> dict[str, pd.Series]:
    """Name each class that is compared with the rest. Of two, that is the one which does not read as a baseline."""
    sizes = labels.value_counts().sort_index()
    if len(sizes) == 2:
        tested = sorted(sizes.index, key=lambda level: not _BASELINE.fullmatch(words(level)))[1:]
    else:
        tested = list(sizes.index[sizes >= _FEWEST])
    _require_enough(bool(tested), key)
    plain = len(sizes) == 2 and _YES.fullmatch(words(tested[0]))
    return {key if plain else f"{key}: {level}": (labels == level).astype(float) for level in tested}


def _choose_samples(sheet: pd.DataFrame, design: Mapping[str, Any], outcome: pd.Series, *, averaged: bool) -> pd.Series:
    """Return the subject of each sample that stands for one. Of a subject who was treated, those are the treated."""
    subjects = sheet.index.to_series()
    if design.get("subject_key") in sheet:
        subjects = as_labels(sheet[design["subject_key"]]).fillna(subjects)
    if design.get("condition_key") in sheet:
        treated = as_labels(sheet[design["condition_key"]]) != design["control"]
        subjects = subjects[treated | ~treated.groupby(subjects).transform("any")]
    differ = outcome[subjects.index].groupby(subjects).nunique() > 1
    if differ.any() and (outcome.dtype.kind == "O" or not averaged):
        raise InputError(
            f"The samples of {examples(differ.index[differ])} differ in {outcome.name!r}, but a subject has one "
            "outcome. Keep it for one sample of each subject, and leave it blank for the others."
        )
    return subjects


def _fitted_labels(sheet: pd.DataFrame, design: Mapping[str, Any]) -> pd.DataFrame:
    """Encode the labels that the responses were fitted to: a column for each group, or a long trend's value.

    Here and in `_covariates`, every column is named for the sheet's column that it encodes.
    """
    keys = [design[role] for role in ("condition_key", "interaction_key") if design.get(role) in sheet]
    labels = pd.DataFrame({key: as_labels(sheet[key]).fillna("") for key in keys}, sheet.index)
    if not keys:
        return labels
    if design["trend"] and labels.iloc[:, 0].nunique() > len(sheet) / _FEWEST:
        numbers = pd.to_numeric(labels.iloc[:, 0], errors="coerce")
        groups = pd.get_dummies(labels.iloc[:, -1] if len(keys) > 1 else pd.Series("", sheet.index), dtype=float)
        columns = pd.concat([groups, groups.mul(numbers.fillna(numbers.mean()), axis=0)], axis=1)
    else:
        columns = pd.get_dummies(labels.groupby(keys).ngroup(), dtype=float)
    return columns.set_axis([" × ".join(keys)] * columns.shape[1], axis=1)


def _covariates(sheet: pd.DataFrame, design: Mapping[str, Any], outcome_keys: list[str | None]) -> pd.DataFrame:
    parts = [sheet[[]]]
    for kind in ("categorical", "continuous"):
        for key in design.get(f"{kind}_covariate_keys", []):
            if key in sheet and key not in outcome_keys and _known(sheet[key]).nunique() > 1:
                labels = _known(sheet[key])
                numbers = pd.to_numeric(labels, errors="coerce").astype(float)
                column = numbers.fillna(numbers.mean()) if kind == "continuous" else labels.fillna("").str.casefold()
                values = covariate_columns(column)
                parts.append(pd.DataFrame(values, sheet.index, [key] * values.shape[1]))
    return pd.concat(parts, axis=1)


def _span(terms: pd.DataFrame) -> np.ndarray:
    """Return uncorrelated columns of unit variance that span the centred `terms`."""
    centred = (terms - terms.mean()).to_numpy(float)
    return basis(centred) * np.sqrt(len(terms)) if centred.size else centred


def _residuals(values: np.ndarray, span: np.ndarray) -> np.ndarray:
    centred = values - values.mean()
    return centred - span @ (span.T @ centred) / len(values)
