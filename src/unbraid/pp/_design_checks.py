"""Checks of the samples and the reference that need the study's design."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from unbraid._runtime._checks import InputError, examples
from unbraid._stats._labels import words
from unbraid.pp import _keys
from unbraid.pp._pseudobulk import as_labels
from unbraid.pp._reference_labels import TREATED, names_condition
from unbraid.pp._replicates import fingerprints

_WHO = "(subject|subj|donor|patient|individual|participant|person|volunteer|animal|mouse|rat)"
_ID = r"[\W_]*(id|identifier|no|nr|num|number|name|code|barcode)"
_PERSON = re.compile(rf"({_WHO}|(.*[\W_])?{_WHO}{_ID}|case[\W_]*id|pid|eid)(:ch\d)?", re.IGNORECASE)
_ANY_COLUMN_HAS = re.compile(r"[\d.]+|yes|no|true|false|.", re.IGNORECASE)
_OF_DISEASE = r"((donor|patient|sample) )?(disease|diagnosis)( (state|status|name|group|type))?"
_DISEASE = re.compile(_OF_DISEASE)
_AFFECTED = re.compile(rf"{_OF_DISEASE}|condition|treatment|stim(ulus|ulation)?|infection|drug|perturbation")
_HEALTHY = re.compile(r"\b(healthy|hc)\b")
# Groups that are fewer or larger than this are batches or sites, not people.
_FEWEST_PEOPLE, _MOST_REPEATS = 4, 8
_BY_CHANCE = 1e-3
_NAME_SUBJECTS = "`--subject`, or `subject_key` in Python"


def check_design(
    adata: AnnData,
    condition_key: str | None,
    control: str | float | None = None,
    subject_key: str | None = None,
    *,
    covariate_keys: Collection[str | None] = (),
    ignore_keys: Collection[str] = (),
    trend: bool = False,
) -> None:
    """Refuse a comparison that the samples or the reference would falsify.

    `adata` is the output of `combine`, with valid keys. `covariate_keys` are all other columns that the design uses.
    """
    if condition_key is None:
        return
    settings, is_bulk = adata.uns[_keys.SETTINGS], (adata.obs[_keys.KIND] == _keys.BULK).to_numpy()
    sheet = adata.obs[is_bulk]
    condition = as_labels(sheet[condition_key])
    if "library_conflicts" not in settings:  # Combined by 0.1.0, with no checks.
        return
    _refuse_split_libraries(settings["library_conflicts"], sheet, condition_key, subject_key)
    if subject_key is None:
        used = {
            condition_key,
            *covariate_keys,
            *ignore_keys,
            _keys.SAMPLE,
            _keys.TECHNOLOGY,
            _keys.KIND,
            _keys.SPLIT,
            _keys.REFERENCE,
        }
        _refuse_unnamed_subjects(adata, is_bulk, sheet.drop(columns=list(used), errors="ignore"), condition, trend)
        replicates = settings["technical_replicates"]
        replicates = replicates[replicates["sample"].isin(sheet.index)]
        groups = [" = ".join(group) for _, group in replicates.groupby("group")["sample"] if len(group) > 1]
        if groups:
            raise InputError(
                f"Some samples differ by technical noise alone, as lanes of one library do: {examples(groups, 10)}. "
                "As separate subjects they would make every cell type respond. Merge them, or add a column that says "
                f"which samples are of one subject, and name it ({_NAME_SUBJECTS})."
            )
    if control is not None and not trend:
        control = as_labels(pd.Series([control])).iloc[0]
        labels = _reference_labels(adata, ignore_keys)
        _refuse_treated_reference(labels, condition_key, str(control), set(condition.dropna()))


def reference_findings(adata: AnnData, control: str | float | None, ignore_keys: Collection[str]) -> list[str]:
    """Say if a column of the reference marks all its cells as diseased or treated, and none as the study's control."""
    findings = []
    control = None if control is None else as_labels(pd.Series([control])).iloc[0].casefold()
    for column, levels in _reference_labels(adata, ignore_keys).groupby("column")["level"]:
        if _all_affected(str(column), levels) and control not in set(levels.str.casefold()):
            findings.append(
                f"The reference stands for the controls, but none of its cells is marked as one: their {column!r} is "
                f"{examples(levels, 6)}. Unless the study's controls are like them, a response may be given to the "
                "wrong cell type. Check the result with a reference of control cells."
            )
    return findings


def _reference_labels(adata: AnnData, ignore_keys: Collection[str]) -> pd.DataFrame:
    """Return the levels of the reference's columns in which `combine` found no controls."""
    labels = adata.uns[_keys.SETTINGS].get("reference_labels", pd.DataFrame(columns=["column", "level", "n_cells"]))
    labels = labels.astype({"column": str, "level": str})
    return labels[~labels["column"].isin(list(ignore_keys))]


def _all_affected(column: str, levels: pd.Series) -> bool:
    return bool(_AFFECTED.fullmatch(words(column))) and not levels.str.casefold().isin(["no", "false", "0"]).any()


def _refuse_split_libraries(conflicts: pd.DataFrame, sheet: pd.DataFrame, condition: str, subject: str | None) -> None:
    conflicts = conflicts[conflicts["sample"].isin(sheet.index)].astype(str)
    for (column, sample), members in conflicts.groupby(["column", "sample"]):
        # Which of two subjects it is matters only if one of them gave another sample.
        paired = column == subject and as_labels(sheet[column]).drop(sample).isin(members["value"]).any()
        if column == condition or paired:
            described = ", ".join(f"{row.member!r} ({row.value})" for row in members.itertuples())
            raise InputError(
                f"{described} are one library, but differ in {column!r}. One of them is mislabelled, or a column was "
                "pasted twice. Correct the table or the sheet, or leave them all out."
            )


def _refuse_unnamed_subjects(
    adata: AnnData, is_bulk: np.ndarray, sheet: pd.DataFrame, condition: pd.Series, trend: bool
) -> None:
    """Pairs across conditions only lose power without their subjects. Repeats within one are false replicates."""
    strata, nearest = pd.Series("", sheet.index) if trend else condition, None
    for key in sheet.columns:
        labels = as_labels(sheet[key]).rename("label")
        cells = labels.groupby([labels, strata.rename("stratum")])
        sizes, size = cells.size(), cells.transform("size").to_numpy(float)
        repeated = size > 1
        if not repeated.any() or (trend and (pd.crosstab(labels, condition) == 1).all(axis=None)):
            continue
        if _PERSON.fullmatch(str(key).strip()):
            if labels.nunique() == 1 or set(labels.dropna().str.casefold()) <= {"yes", "no", "true", "false", "0", "1"}:
                continue
            evidence = ""
        elif (sizes > 1).sum() >= _FEWEST_PEOPLE and labels.count() / labels.nunique() <= _MOST_REPEATS:
            nearest = _nearest(adata, is_bulk, strata) if nearest is None else nearest
            alike = (labels.to_numpy()[nearest] == labels.to_numpy())[repeated]
            chance = np.mean((size[repeated] - 1) / (strata.map(strata.value_counts()).to_numpy()[repeated] - 1))
            # Neighbours are often mutual, so two samples count as one trial.
            if alike.mean() < 0.75 or stats.binom.sf(alike.sum() // 2 - 1, len(alike) // 2, chance) > _BY_CHANCE:
                continue
            evidence = ", and they resemble each other as samples of one person do"
        else:
            continue
        first = sheet.index[repeated & (labels == labels[repeated].iloc[0]).to_numpy()]
        raise InputError(
            f"{repeated.sum()} samples share their {key!r} with another{'' if trend else ' of the same condition'}, "
            f"such as {examples(first)}{evidence}. As separate subjects they would make every cell type respond. "
            f"Name {key!r} as the subjects ({_NAME_SUBJECTS}). If it is a batch, adjust for it."
        )


def _nearest(adata: AnnData, is_bulk: np.ndarray, strata: pd.Series) -> np.ndarray:
    """Return each sample's nearest other sample in its stratum."""
    prints, nearest = fingerprints(adata.X, is_bulk), np.arange(len(strata))
    # Genes count alike, or the few that follow the composition would decide.
    prints.values[:] /= prints.values.std(axis=0) + 1e-6
    for members in strata.groupby(strata).indices.values():
        for rows in np.array_split(members, len(members) // 500 + 1):
            distances = np.where(rows[:, None] == members, np.inf, prints.distances(rows, members))
            nearest[rows] = members[distances.argmin(axis=1)]
    return nearest


def _refuse_treated_reference(labels: pd.DataFrame, key: str, control: str, levels: set[str]) -> None:
    folded = {level.casefold() for level in levels}
    # Where the controls are said to be healthy, any disease will do. Elsewhere they may be patients too.
    diseased = {
        column
        for column, own in labels.groupby("column")["level"]
        if _HEALTHY.search(words(control)) and _DISEASE.fullmatch(words(column)) and _all_affected(str(column), own)
        if control.casefold() not in set(own.str.casefold())
    }
    for row in labels.itertuples():
        same_column = row.column.casefold() == key.casefold()
        telling = names_condition(row.column) or not _ANY_COLUMN_HAS.fullmatch(row.level)
        treated = (row.level.casefold() in folded and (same_column or telling)) or TREATED.fullmatch(row.level)
        if (treated or row.column in diseased) and row.level.casefold() != control.casefold():
            raise InputError(
                f"The reference stands for the controls, but {row.n_cells:,} of its cells have {row.level!r} in "
                f"{row.column!r}. Remove those cells, or name the column {key!r} and give "
                "`--reference-condition` (`condition_key` of `pp.combine` in Python). To take them for controls all "
                f"the same, give `--ignore {row.column}` (`ignore_keys` of `setup_anndata`)."
            )
