"""Review a study's sheet against its design, and mend what would falsify the comparison."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples
from unbraid.buddi.data._design import MIN_SUBJECTS, Coding
from unbraid.buddi.data._fields import OWN_PREFIXES
from unbraid.buddi.data._patient_cells import cell_comparisons, cell_donors, has_replicates, reference_control
from unbraid.buddi.data._study import read_comparison
from unbraid.pp import _keys
from unbraid.pp._confounders import find_confounders
from unbraid.pp._design_checks import check_design, reference_findings
from unbraid.pp._pseudobulk import as_labels
from unbraid.pp._swaps import find_swaps

_COVARIATES = "categorical_covariate_keys", "continuous_covariate_keys"


@dataclass
class Review:
    """The arguments of `setup_anndata` as they are registered, and the samples that are kept out of comparisons."""

    setup: dict[str, Any]
    swapped: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)


def review_study(adata: AnnData, setup: dict[str, Any], sheet: pd.DataFrame, subjects: pd.Series) -> Review:
    """Refuse a design that cannot be analysed, and find swapped samples and columns that follow the condition.

    The findings are given as warnings, and stored for the report in place of those of an earlier design.
    """
    settings = adata.uns[_keys.SETTINGS]
    _require_known(setup["ignore_keys"], adata)
    coding, _, _ = read_comparison(sheet, setup, subjects)
    check_design(
        adata,
        setup["condition_key"],
        setup["control"],
        setup["subject_key"],
        covariate_keys=[*setup[_COVARIATES[0]], *setup[_COVARIATES[1]], setup["interaction_key"]],
        ignore_keys=setup["ignore_keys"],
        trend=bool(setup["trend"]),
    )
    review = Review(dict(setup))
    if setup["condition_key"] is not None:
        values = adata.X if setup["layer"] is None else adata.layers[setup["layer"]]
        values = values[adata.obs_names.get_indexer(sheet.index)]
        values = values.toarray() if sparse.issparse(values) else np.asarray(values)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # They were given above.
            if setup["condition_key"] not in setup["ignore_keys"]:
                _leave_out_swaps(review, values, sheet, subjects)
            _adjust(review, adata, values, without_swapped(sheet, setup, review.swapped), subjects)
        review.findings += reference_findings(adata, setup["control"], setup["ignore_keys"])
    review.findings += _patient_findings(adata, setup, coding, subjects)
    for finding in review.findings:
        warnings.warn(finding, stacklevel=3)
    settings["design_findings"] = review.findings
    settings["swapped"] = review.swapped
    return review


def stored_design(setup: dict[str, Any], combined: AnnData | None) -> dict[str, Any]:
    """Return what later analyses must know of a design, in a form that an h5ad file can hold."""
    design = {key: setup[key] for key in ("condition_key", "subject_key", "interaction_key") if setup[key] is not None}
    design |= {key: list(setup[key] or []) for key in _COVARIATES}
    order = [] if isinstance(setup["trend"], bool | np.bool_) else list(setup["trend"])
    control = setup["control"] if setup["control"] is not None else order[0] if order else ""
    return design | {
        "control": as_labels(pd.Series([control])).iloc[0],
        "trend": not order and bool(setup["trend"]),
        "swapped": [] if combined is None else list(combined.uns[_keys.SETTINGS].get("swapped", [])),
    }


def without_swapped(sheet: pd.DataFrame, setup: dict[str, Any], swapped: list[str]) -> pd.DataFrame:
    """Blank the condition of the swapped samples."""
    key = setup["condition_key"]
    return sheet.assign(**{key: sheet[key].mask(sheet.index.isin(swapped))})


def _require_known(keys: list[str], adata: AnnData) -> None:
    of_reference = adata.uns[_keys.SETTINGS].get("reference_labels", {"column": []})["column"]
    if stray := [key for key in keys if key not in adata.obs and key not in set(of_reference)]:
        raise InputError(
            f"There is no column {examples(stray)} to ignore. The sheet has {examples(_columns(adata.obs), 20)}."
        )


def _patient_findings(adata: AnnData, setup: dict[str, Any], coding: Coding, subjects: pd.Series) -> list[str]:
    """Say how the reference's patients are used, and refuse to score a cohort by cells that have no replicates."""
    control = reference_control(adata, setup["control"] if coding.control is None else coding.control)
    comparisons = cell_comparisons(adata, control, coding, [])
    usable = {name: each for name, each in comparisons.items() if has_replicates(adata, each)}
    needs = (
        f"the cells of {MIN_SUBJECTS} patients and {MIN_SUBJECTS} controls or more in one reference, and their column "
        "of donors (`--donor`, or `donor_key` of `pp.combine`)"
    )
    if coding.condition_key is None and setup["control"] is not None and not usable:
        raise InputError(
            "A control level needs the column that holds the condition. To score a cohort with "
            f"no conditions, the reference must have {needs}."
        )
    findings = []
    if unused := [name for name in comparisons if name not in usable]:
        findings.append(
            f"The reference's patients do not inform the response to {examples(unused)}: that needs {needs}."
        )
    if coding.condition_key is None:
        return findings
    for name, comparison in usable.items():
        if coding.span is None and [level.casefold() for level in comparison.levels] != [name.casefold()]:
            findings.append(
                f"The reference has no cells of {name!r}, so that response is compared with the one in its cells of "
                f"{examples(comparison.levels, 6)}."
            )
    if both := sorted({donor for each in usable.values() for donor in cell_donors(adata, each)} & set(subjects)):
        findings.append(
            f"{len(both)} of the reference's donors are subjects of the bulk too ({examples(both)}). Each counts once, "
            "and replication is judged in the other subjects. If they are different people, give them different names."
        )
    return findings


def _columns(sheet: pd.DataFrame) -> list[str]:
    return [key for key in sheet if not str(key).startswith(OWN_PREFIXES)]


def _leave_out_swaps(review: Review, values: np.ndarray, sheet: pd.DataFrame, subjects: pd.Series) -> None:
    """Keep swapped samples out of the comparisons. To relabel them would be to assume what the study tests."""
    setup = review.setup
    key = setup["condition_key"]
    _, compared, design = read_comparison(sheet, setup, subjects)
    sheet = sheet[compared]
    modifier = setup["interaction_key"]
    strata = np.zeros(len(sheet)) if modifier is None else as_labels(sheet[modifier]).to_numpy()
    for swap in find_swaps(values[compared], design, sheet[_columns(sheet)], strata):
        labels = as_labels(sheet[key]).iloc[swap.rows]
        named = " and ".join(f"{sample!r} ({label})" for sample, label in labels.items())
        if swap.is_sure:
            review.swapped += list(labels.index)
            review.findings.append(
                f"{named} seem to be swapped: each has the expression of the other condition. They are left out of "
                f"the comparisons. Check your records and correct the sheet or, if it is right, give `--ignore {key}` "
                "(`ignore_keys` in Python)."
            )
        else:
            review.findings.append(
                f"{named} may be swapped: each has the expression of the other condition. The study is too small to "
                "be sure, so they are kept, and may hide a response. Check your records."
            )


def _adjust(review: Review, adata: AnnData, values: np.ndarray, sheet: pd.DataFrame, subjects: pd.Series) -> None:
    """Add the columns of the measurement that follow the condition to the covariates, with their blanks filled."""
    setup = review.setup
    coding, compared, design = read_comparison(sheet, setup, subjects)
    roles = [setup[f"{role}_key"] for role in ("condition", "subject", "interaction", "sample", "technology")]
    named = {*roles, *setup[_COVARIATES[0]], *setup[_COVARIATES[1]], *setup["ignore_keys"]}
    others = sheet.loc[compared, [key for key in _columns(sheet) if key not in named]]
    counts = adata.uns[_keys.SETTINGS]["unit"] == "counts"
    found = find_confounders(others, design, coding.names, values[compared], counts=counts)
    review.findings += found.findings
    for key, column in found.adjusted.items():
        continuous = column.dtype.kind != "O"
        setup[_COVARIATES[continuous]] = [*setup[_COVARIATES[continuous]], key]
        others_too = (
            pd.to_numeric(as_labels(adata.obs[key]), errors="coerce") if continuous else as_labels(adata.obs[key])
        )
        filled = column.reindex(adata.obs_names).where(adata.obs_names.isin(column.index), others_too)
        adata.obs[key] = filled if continuous else filled.astype("category")
