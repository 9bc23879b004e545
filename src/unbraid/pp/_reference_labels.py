"""Read a reference's labels, and choose the cells that stand for each type."""

import re

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid._stats._labels import is_unknown, left_out, no_cell_type, no_person
from unbraid.pp._pseudobulk import as_labels

_CONDITION = re.compile(
    r"condition|treat|(?<!e)stim|disease|diagnos|perturb|infect|drug|^(group|status|label)$", re.IGNORECASE
)
_CONTROL = re.compile(
    r"(healthy[ _-]?)?(control|ctrl|ctl)s?|healthy([ _-]?donors?)?|hc|normal|vehicle|dmso|pbs|mock|sham|none"
    r"|wt|wild[ _-]?type"
    r"|(un|no[nt]?[ _-]?)(treated|treatment|stim(ulated|ulation)?|infected|affected|disease|diabetic)",
    re.IGNORECASE,
)
# In these columns "none" marks the controls. Elsewhere it is a blank.
_TREATMENT = re.compile(r"treatment|stim(ulus|ulation)?|drug|perturbation|infection|disease", re.IGNORECASE)
TREATED = re.compile(r"stim(ulated)?|treated|infected|diseased?", re.IGNORECASE)
_MOST_CONDITIONS = 50


def names_condition(column: str) -> bool:
    """Whether a column's name says that it holds a treatment or a disease."""
    return bool(_CONDITION.search(column))


def _text(column: pd.Series, keep: str | None = None) -> pd.Series:
    """Return labels as text, and null for every spelling of "no label" but `keep`."""
    codes, levels = pd.factorize(column)
    names = [None if is_unknown(x) and x.lower() != keep else x for x in as_labels(pd.Series(levels))]
    return pd.Series(np.array([*names, None], object)[codes])


def read_labels(obs: pd.DataFrame, keys: dict[str, str | None], name: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the `cell_type`, `cell_state`, `donor` and `condition` of the cells to use, and what was left out.

    `keys` gives the column of each, or None. The index holds row numbers.
    """
    labels = pd.DataFrame({"donor": "reference", "condition": "", "cell_state": None}, pd.RangeIndex(len(obs)))
    for role in ("cell_type", "cell_state"):
        if (key := keys[role]) is not None:
            column = require_column(obs, key, f"the {name}", complete=False)
            labels[role] = _text(column).mask(no_cell_type(column))
    findings = []
    untyped = labels["cell_type"].isna().to_numpy()
    if untyped.all():
        raise InputError(f"No cell of the {name} has a label in {keys['cell_type']!r}. Choose another column.")
    if untyped.any():
        findings.append(left_out(obs[keys["cell_type"]], untyped, "cell type", f"the {name}'s"))
    labels = labels[~untyped]
    if keys["donor"] is not None:
        labels, more = _with_donors(labels, require_column(obs, keys["donor"], f"the {name}", complete=False), name)
        findings += more
    if (key := keys["condition"]) is not None:
        labels["condition"] = as_labels(require_column(obs.iloc[labels.index], key, f"the {name}")).to_numpy()
    if keys["condition"] is None:
        labels, more = _controls(labels, _few_levels(obs, keys), name)
        findings += more
    return labels, findings


def _with_donors(labels: pd.DataFrame, donors: pd.Series, name: str) -> tuple[pd.DataFrame, list[str]]:
    """Name the donors, and leave out the cells of no one person, except of types that have no other cells."""
    nobody = no_person(donors)[labels.index]
    labels = labels.assign(donor=np.where(nobody, "unknown", as_labels(donors.iloc[labels.index])))
    dropped = nobody & labels["cell_type"].isin(labels["cell_type"][~nobody]).to_numpy()
    if not dropped.any():
        return labels, []
    flagged = np.isin(np.arange(len(donors)), labels.index[dropped])
    return labels[~dropped].copy(), [left_out(donors, flagged, "one donor", f"the {name}'s")]


def _few_levels(obs: pd.DataFrame, keys: dict[str, str | None]) -> dict[str, pd.Series]:
    others = obs.drop(columns=[key for key in keys.values() if key is not None])
    return {
        str(key): _text(column, keep="none" if _TREATMENT.fullmatch(str(key)) else None)
        for key, column in others.items()
        if column.nunique() <= _MOST_CONDITIONS
    }


def _control_levels(key: str, column: pd.Series) -> list[str]:
    """Return the levels that mean "control", if the column's name or another level shows it to hold a condition."""
    levels = column.dropna().unique()
    is_condition = names_condition(key) or any(map(TREATED.fullmatch, levels))
    return [level for level in levels if is_condition and _CONTROL.fullmatch(level)]


def _controls(labels: pd.DataFrame, columns: dict[str, pd.Series], name: str) -> tuple[pd.DataFrame, list[str]]:
    """Leave out the cells that `obs` says are not controls, except of types that only they have."""
    findings = []
    for key, column in columns.items():
        levels = column[labels.index]
        if not (controls := _control_levels(key, levels)):
            continue
        treated = levels.notna() & ~levels.isin(controls)
        only_treated = sorted(set(labels["cell_type"]) - set(labels["cell_type"][~treated]))
        dropped = treated & ~labels["cell_type"].isin(only_treated)
        if dropped.any():
            findings.append(
                f"Left out {dropped.sum():,} cells of the {name} that are not controls: their {key!r} is "
                f"{examples(levels[dropped].unique(), 6)}, not {examples(controls)}."
            )
        if only_treated:
            findings.append(
                f"The {name} has no control cells of {examples(only_treated, 10)} by its {key!r}, so their profiles "
                "are those of the other cells."
            )
        labels = labels[~dropped]
    return labels, findings


def other_labels(obs: pd.DataFrame, labels: pd.DataFrame, keys: dict[str, str | None]) -> list[tuple[str, str, int]]:
    """Count the levels of the other columns of `obs`, in which a study may later find its treatment."""
    rows = []
    for key, column in _few_levels(obs, keys).items() if keys["condition"] is None else ():
        levels = column[labels.index]
        if not _control_levels(key, column):
            rows += [(key, level, n) for level, n in levels.value_counts().items()]
    return rows


def harmonise(tables: list[pd.DataFrame]) -> tuple[list[pd.DataFrame], list[str]]:
    """Give each type one spelling, and each state a name that no other type's state has."""
    spellings = pd.concat([table["cell_type"] for table in tables]).value_counts().index.to_series()
    usual = spellings.groupby(spellings.str.casefold()).transform("first")
    tables = [table.assign(cell_type=table["cell_type"].map(usual)) for table in tables]
    tables = [
        table.assign(cell_state=table["cell_state"].where(table["cell_state"].notna(), table["cell_type"]))
        for table in tables
    ]
    owners = pd.concat(tables).groupby("cell_state")["cell_type"].nunique()
    for table in tables:
        shared = table["cell_state"].map(owners).gt(1) & (table["cell_state"] != table["cell_type"])
        table.loc[shared, "cell_state"] = table["cell_type"][shared] + ": " + table["cell_state"][shared]
    twins = [f"{old} = {new}" for old, new in usual.items() if old != new]
    return tables, [f"Merged cell types that differ only in letter case: {examples(twins, 10)}."][: len(twins)]
