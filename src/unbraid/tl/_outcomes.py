"""Relate proportions and patients' scores to an outcome."""

import warnings
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from unbraid._runtime._checks import examples
from unbraid.pp._keys import UNKNOWN
from unbraid.tl._bulk import known_types, proportions, scored_samples, stored
from unbraid.tl._endpoints import Endpoint, read_endpoints

COLUMNS = ["outcome", "kind", "cell_type", "effect", "lower", "upper", "q"]
_MEASURES = {"number": "change in the outcome", "class": "log odds ratio", "survival": "log hazard ratio"}
_TAIL = 0.05
_TRACE = 0.005
"""Less `unknown` than this rounds to none."""
_SAME_SCORE = 0.95
"""Scores that correlate so well share nine tenths of their variance."""


def outcomes(adata: AnnData, outcome_key: str, *, event_key: str | None = None) -> pd.DataFrame:
    """Test whether each cell type's proportion, and each patient's score for its response, goes with an outcome.

    A number is tested by linear regression, a class by logistic regression, and a time to an event by Cox regression.
    Each subject counts once. The tests are adjusted for the model's covariates and for the condition, because the
    scores were fitted to it. See :doc:`/outcomes`.

    Parameters
    ----------
    adata
        Samples after :meth:`unbraid.BuDDI.annotate`.
    outcome_key
        The column of `obs` with a number, a class, or the time to an event or to the last follow-up.
        Samples in which it is blank are left out.
    event_key
        For a time, the column that says whether the event was seen (1) or the subject was censored (0).

    Returns
    -------
    `outcome`, `kind` (`proportion` or `response`), `cell_type`, the `effect` of one standard deviation, its 90%
    interval from `lower` to `upper`, and the Benjamini–Hochberg `q` over all rows. The effect is a change in the
    number, or the natural log of an odds or hazard ratio. `attrs` holds that `measure`, `n_subjects`, the
    columns that were `adjusted_for`, and any `notes`.

    Examples
    --------
    >>> bulk.obs["crp"] = 100 * bulk.obsm["true_proportions"]["B cells"]
    >>> table = ub.tl.outcomes(bulk, "crp").set_index(["kind", "cell_type"])
    >>> bool(table.loc[("proportion", "B cells"), "q"] < 0.05)
    True
    """
    endpoints = stored_endpoints(adata, outcome_key, event_key)
    candidates = predictors(adata)
    several = candidates.columns.get_level_values("contrast").nunique() > 2
    rows = []
    notes = []
    for endpoint in endpoints:
        if endpoint.is_condition and "response" in candidates:
            notes.append(f"The scores were not tested against {endpoint.name!r}: they were fitted to those labels.")
        for (kind, contrast, cell_type), by_sample in candidates.items():
            values = endpoint.adjusted(by_sample)
            if values is not None and not (kind == "response" and endpoint.is_condition):
                name = f"{endpoint.name} [{contrast}]" if several and contrast else endpoint.name
                rows.append((name, kind, cell_type, *_TESTS[endpoint.kind](endpoint, values.to_numpy())))

    table = pd.DataFrame(rows, columns=[*COLUMNS[:4], "error", "df"])
    margin = stats.t.isf(_TAIL, table["df"]) * table["error"]
    p = 2 * stats.t.sf(np.abs(table["effect"] / table["error"]), table["df"])
    table["lower"] = table["effect"] - margin
    table["upper"] = table["effect"] + margin
    table["q"] = stats.false_discovery_control(np.nan_to_num(p, nan=1))
    table = table[COLUMNS]
    notes += _doubts_about_types(table[table["q"] < _TAIL], candidates)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    table.attrs = {
        "outcome_key": outcome_key,
        "event_key": event_key,
        "measure": _MEASURES[endpoints[0].kind],
        "n_subjects": max(len(endpoint.values) for endpoint in endpoints),
        "adjusted_for": list(dict.fromkeys(key for endpoint in endpoints for key in endpoint.adjusted_for)),
        "notes": notes,
    }
    return table


def _doubts_about_types(found: pd.DataFrame, candidates: pd.DataFrame) -> list[str]:
    """Say which findings may belong to another type than the one in their row."""
    notes = []
    if ("proportion", "", UNKNOWN) in candidates and (found["kind"] == "proportion").any():
        notes.append(
            "The reference lacks some cells (`unknown`). The types that resemble them take part of their reads, so a "
            "finding for such a type may belong to the missing cells."
        )
    types = found.loc[found["kind"] == "response", "cell_type"].unique()
    if len(types) > 1:
        scores = candidates["response"].stack("contrast", future_stack=True)[types]
        alike = (scores.corr() > _SAME_SCORE).sum() > 1
        if alike.any():
            notes.append(
                f"The bulk hardly tells the scores of {examples(types[alike], 20)} apart. Report their findings for "
                "these types together, and not for any one of them."
            )
    return notes


def stored_endpoints(adata: AnnData, outcome_key: str, event_key: str | None) -> list[Endpoint]:
    """Read an outcome of annotated samples, under the design that their model was fitted to."""
    return read_endpoints(scored_samples(adata).obs, stored(adata).get("design", {}), outcome_key, event_key)


def predictors(adata: AnnData) -> pd.DataFrame:
    """Return samples by `kind`, `contrast` and `cell_type`. A proportion's contrast is blank."""
    shares = proportions(adata)
    types = [name for name in shares if name in known_types(adata) or shares[name].max() > _TRACE]
    columns = {("proportion", "", name): shares[name] for name in types}
    if "patients" in stored(adata):
        scores = stored(adata)["patients"].astype(dict.fromkeys(["contrast", "cell_type", "sample"], str))
        for (contrast, name), own in scores.groupby(["contrast", "cell_type"], sort=False):
            columns["response", contrast, name] = own.set_index("sample")["score"].reindex(adata.obs_names)
    return pd.DataFrame(columns).rename_axis(columns=["kind", "contrast", "cell_type"])


def _linear(endpoint: Endpoint, values: np.ndarray) -> tuple[float, float, float]:
    """Return the slope, its standard error and its degrees of freedom.

    The error is the larger of the usual one and HC3 (MacKinnon and White 1985), so that one patient who is extreme in
    both makes no finding.
    """
    from statsmodels.regression.linear_model import OLS

    terms = np.column_stack([values, np.ones(len(values)), endpoint.covariates])
    fit = OLS(endpoint.values.to_numpy(), terms).fit()
    with np.errstate(all="ignore"):  # A subject who is alone in a batch has no HC3.
        return fit.params[0], np.fmax(fit.bse[0], np.nan_to_num(fit.HC3_se[0], posinf=0)), fit.df_resid


def _logistic(endpoint: Endpoint, values: np.ndarray) -> tuple[float, float, float]:
    """Return the log odds ratio, under a log-F(1, 1) prior that keeps it finite where the classes do not overlap.

    For each slope the prior is one more subject, who is half in the class (Greenland and Mansournia 2015).
    """
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    terms = np.column_stack([values, endpoint.covariates, np.ones(len(values))])
    prior = np.eye(terms.shape[1])[:-1]
    fit = GLM(np.append(endpoint.values, np.full(len(prior), 0.5)), np.vstack([terms, prior]), Binomial()).fit()
    return fit.params[0], fit.bse[0], np.inf


def _cox(endpoint: Endpoint, values: np.ndarray) -> tuple[float, float, float]:
    """Return the log hazard ratio.

    The error is the larger of Wald's and the one that the likelihood ratio implies, so that a patient with an extreme
    value and an early event makes no finding.
    """
    try:
        without = np.append(0, _cox_of_covariates(endpoint))
        fit = _fit_cox(endpoint, np.column_stack([values, endpoint.covariates]), without)
    except np.linalg.LinAlgError:
        return np.nan, np.nan, np.inf
    with np.errstate(all="ignore"):
        ratio = 2 * (fit.llf - fit.model.loglike(without))
        return fit.params[0], np.fmax(fit.bse[0], abs(fit.params[0]) / np.sqrt(ratio)), np.inf


@lru_cache(maxsize=1)
def _cox_of_covariates(endpoint: Endpoint) -> np.ndarray:
    start = np.zeros(endpoint.covariates.shape[1])
    return _fit_cox(endpoint, endpoint.covariates, start).params if len(start) else start


def _fit_cox(endpoint: Endpoint, terms: np.ndarray, start: np.ndarray) -> Any:
    from statsmodels.duration.hazard_regression import PHReg
    from statsmodels.tools.sm_exceptions import ConvergenceWarning

    model = PHReg(endpoint.values.to_numpy(), terms, np.asarray(endpoint.events, int), ties="efron")
    # A covariate's level with no events has no finite coefficient, which leaves the others as they are.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), np.errstate(all="ignore"):
        return model.fit(start_params=start, tol=1e-4)


_TESTS = {"number": _linear, "class": _logistic, "survival": _cox}
