"""What the reference's patients say of each contrast: a response of each type, with its uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError, examples
from unbraid._stats._multivariate import shrink_jointly
from unbraid.buddi.data._design import MIN_SUBJECTS, Coding
from unbraid.buddi.data._donor_changes import Sums, measure_changes, sum_by_donor
from unbraid.pp import _keys
from unbraid.pp._pseudobulk import as_labels

_LEARNING_GENES = 2000
_NOBODY = ["reference", "unknown"]
"""The donors that `combine` gives to cells with none."""


@dataclass(frozen=True)
class CellResponse:
    """The posterior of the cells' log fold changes."""

    changed: np.ndarray
    """The probability that each gene changed in any type."""
    size: np.ndarray
    """Genes by types: the mean, if it did."""
    covariance: np.ndarray
    """Genes by types by types, likewise."""
    compared: np.ndarray
    """Flags the types with cells in both conditions. The others' responses follow from theirs."""
    donors: list[str]

    @property
    def mean(self) -> np.ndarray:
        """Genes by types."""
        return self.changed[:, None] * self.size


@dataclass(frozen=True)
class PatientCells:
    """All that the study takes from the reference's conditions."""

    responses: dict[str, CellResponse] = field(default_factory=dict)
    """By the name of the bulk's contrast or, if the bulk has no conditions, by the cells' own condition."""
    by_state: dict[str, np.ndarray] = field(default_factory=dict)
    """For each of the cells' conditions, genes by states: the log fold changes from the control."""


@dataclass(frozen=True)
class CellComparison:
    """Some of the reference's conditions against another."""

    levels: tuple[str, ...]
    baseline: str


def reference_control(adata: AnnData, control: str | float | None) -> str | None:
    """Return the reference's name for the `control`, or None if all its cells stand for the controls."""
    levels = _levels(adata)
    if control is None or not levels:
        return None
    control = str(as_labels(pd.Series([control])).iloc[0])
    if (found := _spelling(control, levels)) is None:
        raise InputError(
            f"The reference has no cells in the control condition {control!r}. Its conditions are "
            f"{examples(levels, 20)}. Give the controls one name in the reference and in the sample sheet."
        )
    return found


def cell_comparisons(
    adata: AnnData, control: str | None, coding: Coding, contrasts: Sequence[Sequence[str]]
) -> dict[str, CellComparison]:
    """Match each contrast to the cells of its own condition or, if there are none, to those of all the patients."""
    patients = [level for level in _levels(adata) if level != control]
    if control is None or not patients:
        return {}
    if coding.condition_key is None:
        return {level: CellComparison((level,), control) for level in patients}
    comparisons = {}
    for name in coding.levels if coding.span is None else [coding.condition_key]:
        own = _spelling(name, patients)
        comparisons[name] = CellComparison(tuple(patients) if own is None else (own,), control)
    for level, baseline in contrasts:
        first = _spelling(level, patients)
        second = _spelling(baseline, patients)
        if first is not None and second is not None:
            comparisons[f"{level} vs {baseline}"] = CellComparison((first,), second)
    return comparisons


def has_replicates(adata: AnnData, comparison: CellComparison) -> bool:
    """Whether the cells of some state come from enough donors to tell a response from the differences between them."""
    return _replicated(_sums(adata, comparison, sorted(set(_groups(adata)["cell_state"]))))


def cell_donors(adata: AnnData, comparison: CellComparison) -> list[str]:
    """Return the people whose cells are compared."""
    groups = _groups(adata)
    donors = groups["donor"][groups["condition"].isin([*comparison.levels, comparison.baseline])]
    return sorted(set(donors) - set(_NOBODY))


def read_patient_cells(
    adata: AnnData, control: str | None, comparisons: dict[str, CellComparison], states: pd.Series, learning: np.ndarray
) -> PatientCells:
    """Estimate the responses that have replicates.

    `states` gives the type of each state, and `learning` flags the genes from which the prior may be learned. States
    are compared one by one, so that a shift between them is not a response.
    """
    lot = pd.util.hash_array(adata.var_names.to_numpy(object))
    drawn = np.flatnonzero(learning)[np.argsort(lot[learning])][:_LEARNING_GENES]
    groups = _groups(adata)
    reads = pd.Series(np.asarray(adata.varm["reference_counts"].sum(axis=0)).ravel())
    reads = reads.groupby(groups["cell_state"].to_numpy()).sum()[states.index].to_numpy()
    member = states.to_numpy()[:, None] == np.asarray(adata.uns[_keys.SETTINGS]["cell_types"], object)
    to_types = (member * reads[:, None] / (reads @ member)).astype(np.float32)

    found = {}
    by_state: dict[str, np.ndarray] = {}
    # A condition that is also compared by itself keeps that estimate, so the pooled ones come first.
    for comparison in sorted(set(comparisons.values()), key=lambda each: -len(each.levels)):
        sums = _sums(adata, comparison, list(states.index))
        if not _replicated(sums):
            continue
        changed, size, covariance = shrink_jointly(measure_changes(sums), drawn)
        compared = member[[each is not None for each in sums]].any(axis=0)
        donors = cell_donors(adata, comparison)
        found[comparison] = CellResponse(changed, size @ to_types, to_types.T @ covariance @ to_types, compared, donors)
        if comparison.baseline == control:
            by_state |= dict.fromkeys(comparison.levels, changed[:, None] * size)
    return PatientCells({name: found[each] for name, each in comparisons.items() if each in found}, by_state)


def _groups(adata: AnnData) -> pd.DataFrame:
    columns = ["reference", "donor", "condition", "cell_state"]
    return adata.uns[_keys.SETTINGS]["reference_groups"][columns].astype(str).reset_index(drop=True)


def _levels(adata: AnnData) -> list[str]:
    return sorted(set(_groups(adata)["condition"]) - {""})


def _spelling(name: str, levels: list[str]) -> str | None:
    """Find a level whatever its letter case."""
    return name if name in levels else next((level for level in levels if level.casefold() == name.casefold()), None)


def _sums(adata: AnnData, comparison: CellComparison, states: list[str]) -> list[Sums | None]:
    groups = _groups(adata)
    groups["reference"] = pd.Index(adata.uns[_keys.SETTINGS]["references"]["name"]).get_indexer(groups["reference"])
    groups["treated"] = groups["condition"].isin(comparison.levels)
    groups = groups[groups["treated"] | (groups["condition"] == comparison.baseline)]
    counts = adata.varm["reference_counts"].tocsc()
    return sum_by_donor(
        groups, counts, adata.varm["reference_scatter"].tocsc(), adata.varm["reference_measured"], states
    )


def _replicated(states: list[Sums | None]) -> bool:
    sizes = [min(sums.treated.sum(), (~sums.treated).sum()) for sums in states if sums is not None]
    return max(sizes, default=0) >= MIN_SUBJECTS
