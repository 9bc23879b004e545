"""Find the columns of a sample sheet that follow the condition, and so could pass for its effect."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats

from unbraid._stats._bulk_test import compare_bulk
from unbraid._stats._design import Design, basis, covariate_columns
from unbraid.pp._columns import completed, role_of

_ALPHA = 0.05
# Cohen's small to medium effect. A batch need not be significantly unbalanced to bias a small study.
_UNBALANCED = 0.06
_FEWEST_LEFT = 3
"""With fewer, adjusting would remove any response with the column's effect, so the user must choose."""
_MOST_LEVELS = 100
_MOST_COUNTED = 5
_MOST_VALUES = 1_500_000
_ADJUST = "`--adjust {0}`, or as a covariate in Python"
_IGNORE = "`--ignore {0}`, or `ignore_keys` in Python"


@dataclass(frozen=True)
class Association:
    """How closely a column follows the effect of the design that it follows most."""

    effect: int
    explained: float
    """The share of that effect's variance that the column explains, beyond chance: the adjusted partial R²."""
    p: float
    samples_left: float
    """How many samples would tell as much of the effect, as all do beside the column."""

    @property
    def is_total(self) -> bool:
        """Whether nothing is left of the effect beside the column."""
        return self.explained > 1 - 1e-6


@dataclass
class Confounders:
    """What was found and done."""

    adjusted: dict[str, pd.Series] = field(default_factory=dict)
    """The columns to adjust for, as `completed` gives them."""
    findings: list[str] = field(default_factory=list)


def find_confounders(
    sheet: pd.DataFrame, design: Design, effect_names: list[str], values: np.ndarray, *, counts: bool
) -> Confounders:
    """Choose the columns of the measurement to adjust for, and say what adjusting for the others would cost.

    `sheet` holds the columns that the design does not use, and `values` the samples by genes, which may be `counts`.
    """
    roles = {key: role_of(sheet[key]) for key in sheet}
    columns = {key: completed(sheet[key]) for key in sheet if _could_confound(sheet[key], design)}
    found = Confounders()

    technical = {key: column for key, column in columns.items() if roles[key] == "measurement"}
    while (key := _next_to_adjust(technical, design)) is not None:
        found.adjusted[key] = technical.pop(key)
        design = design.adjusted_for(covariate_columns(found.adjusted[key]))
        found.findings.append(
            f"Adjusted for {key!r}, which describes the measurement and differs between the conditions. Unadjusted, "
            f"its effect would pass for a response. To leave it out, give {_IGNORE.format(key)}."
        )

    left = {key: columns[key] for key in columns if key not in found.adjusted and roles[key] != "consequence"}
    following = {key: each for key in left if (each := associate(left[key], design)).p < _ALPHA}
    tested = _GeneTests(values, design, counts)
    for key, association in sorted(following.items(), key=lambda item: item[1].p):
        name = effect_names[association.effect]
        if not association.is_total:
            found.findings += tested.cost_of(left[key], association.effect, name)
        elif roles[key] != "other":  # Any other such column is most likely the condition again, in other words.
            found.findings.append(
                f"The effect of {name!r} cannot be told from that of {key!r}, because one follows from the other in "
                "these samples. Every finding may be due to either, and no adjustment can separate them."
            )
    return found


def _could_confound(column: pd.Series, design: Design) -> bool:
    """Pass over constants, identifiers, and what was recorded for one condition alone, such as the day of illness."""
    values = completed(column)
    most_levels = min(_MOST_LEVELS, (design.units.max() + 1) / 2)
    if values.nunique() < 2 or (values.dtype.kind == "O" and values.nunique() > most_levels):
        return False
    conditions = np.unique(design.effects != 0, axis=0, return_inverse=True)[1].ravel()
    return role_of(column) == "measurement" or bool(column.notna().groupby(conditions).any().all())


def associate(column: pd.Series, design: Design) -> Association:
    """Test by an F test whether a column explains each effect, beyond the rest of the design.

    A subject's samples of one condition count once.
    """
    terms = design.unit_means(design.matrix)
    own = design.unit_means(covariate_columns(column))
    n_effects = design.effects.shape[1]
    found = [Association(0, 0.0, 1.0, len(terms))]
    for effect in range(n_effects):
        target = terms[:, 1 + effect]
        without = basis(np.delete(terms, 1 + effect, axis=1))
        within = basis(np.hstack([without, own]))
        added = within.shape[1] - without.shape[1]
        spare = len(target) - within.shape[1]
        if added < 1 or spare < 1:
            continue
        before, after = (np.square(target - span @ (span.T @ target)).sum() for span in (without, within))
        p = stats.f.sf((before - after) / added / max(after / spare, 1e-300), added, spare)
        explained = 1 - (after / spare) / (before / (spare + added))
        found.append(Association(effect, explained, min(1.0, p * n_effects), len(target) * after / before))
    return max(found, key=lambda each: (-each.p, each.explained))


def _next_to_adjust(columns: dict[str, pd.Series], design: Design) -> str | None:
    """Return the most unbalanced column that the design has room for."""
    candidates = {}
    for key, column in columns.items():
        association = associate(column, design)
        unbalanced = association.explained > _UNBALANCED or association.p < _ALPHA
        has_room = design.adjusted_for(covariate_columns(column)).spare_units() >= 2
        if unbalanced and has_room and association.samples_left >= _FEWEST_LEFT:
            candidates[key] = association.p
    return min(candidates, key=candidates.__getitem__, default=None)


class _GeneTests:
    """Tests the bulk's genes with and without a column, for a few columns: each costs a regression of all genes."""

    def __init__(self, values: np.ndarray, design: Design, counts: bool) -> None:
        self.values = values
        self.design = design
        self.counts = counts
        self.unadjusted: dict[int, pd.DataFrame] = {}
        self.n_counted = 0

    def cost_of(self, column: pd.Series, effect: int, name: str) -> list[str]:
        """Say how many changed genes do not survive adjusting for the column, in one sentence or none."""
        opening = f"The column {column.name!r} follows the condition, and was not adjusted for."
        advice = f"Unless the condition causes it, adjust for it ({_ADJUST.format(column.name)})."
        if role_of(column) == "measurement":
            opening = f"The column {column.name!r} follows the condition too closely to be adjusted for by default."
            advice = "This study cannot tell whether they are due to the condition or to the measurement."
        adjusted = self.design.adjusted_for(covariate_columns(column))
        if adjusted.spare_units() < 2:
            return [f"{opening} The design has no room for it, so any finding may be due to it."]
        if self.n_counted == _MOST_COUNTED:
            return [opening]
        self.n_counted += 1
        if effect not in self.unadjusted:
            self.unadjusted[effect] = self._test(self.design, effect)
        before = self.unadjusted[effect].query(f"q < {_ALPHA}")
        if before.empty:
            return [f"{opening} No gene changes in the bulk with {name!r}, but a weak response may be due to it."]
        after = self._test(adjusted, effect).loc[before.index]
        lost = ~((after["q"] < _ALPHA) & (after["log2fc"] * before["log2fc"] > 0))
        among = "" if len(self.unadjusted[effect]) == self.values.shape[1] else " well-expressed"
        return [
            f"{opening} Of the {len(before):,}{among} genes that change in the bulk with {name!r}, {lost.sum():,} do "
            f"not survive adjusting for it.{f' {advice}' * bool(lost.any())}"
        ]

    def _test(self, design: Design, effect: int) -> pd.DataFrame:
        n_genes = max(2000, _MOST_VALUES // len(self.values))
        genes = np.sort(np.argsort(-self.values.sum(axis=0), kind="stable")[:n_genes])
        contrast = np.eye(design.matrix.shape[1])[1 + effect]
        return compare_bulk(self.values[:, genes], design.matrix, design.subjects, contrast, counts=self.counts)
