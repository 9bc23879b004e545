"""Outcomes are related to proportions and scores. Most tests use made-up results, as `annotate` stores them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import stats

import unbraid as ub
from unbraid.cli import main

TYPES = ["B", "Mono", "T"]


def annotated(n=120, seed=0, **design):
    """Half are treated. Each type's strength is 0 in controls, and varies about 1 in the treated."""
    rng = np.random.default_rng(seed)
    names = [f"s{i}" for i in range(n)]
    treated = np.arange(n) % 2
    strength = pd.DataFrame(treated[:, None] * rng.normal(1, 0.4, (n, 3)), names, TYPES)
    scores = (strength + rng.normal(0, 0.1, (n, 3))).rename_axis(index="sample", columns="cell_type").stack()
    adata = ad.AnnData(obs=pd.DataFrame({"condition": np.where(treated, "ill", "well")}, names))
    adata.obsm["X_proportions"] = pd.DataFrame(rng.dirichlet([8, 8, 8, 1], n), names, [*TYPES, "unknown"])
    adata.uns["buddi"] = {
        "cell_types": [*TYPES, "unknown"],
        "shares_of": "cells",
        "patients": scores.rename("score").reset_index().assign(contrast="ill"),
        "design": {"condition_key": "condition", "control": "well", "trend": False} | design,
    }
    return adata, strength, rng


def found(table):
    return [(row.kind, row.cell_type, np.sign(row.effect)) for row in table.query("q < 0.05").itertuples()]


def test_a_planted_hazard_is_found_in_its_type():
    adata, strength, rng = annotated()
    times = rng.exponential(np.exp(-2 * strength["Mono"]))
    adata.obs["months"] = np.minimum(times, 1)
    adata.obs["status"] = np.where(times < 1, "1:DECEASED", "0:LIVING")
    table = ub.tl.outcomes(adata, "months", event_key="status")
    assert list(table) == ["outcome", "kind", "cell_type", "effect", "lower", "upper", "q"]
    assert found(table) == [("response", "Mono", 1)]
    high, _, low, _ = ub.pl.survival(adata, "months", "status", "Mono").lines
    assert np.interp(0.2, *high.get_data()) < np.interp(0.2, *low.get_data())
    assert ub.pl.outcomes(table).get_xlabel() == "log hazard ratio per standard deviation"
    plt.close("all")


def test_a_number_gets_the_slope_per_standard_deviation():
    adata, _, rng = annotated(condition_key=None)
    share = adata.obsm["X_proportions"]["B"]
    adata.obs["crp"] = -30 * share + rng.normal(size=120)
    table = ub.tl.outcomes(adata, "crp")
    assert found(table)[0] == ("proportion", "B", -1)
    assert table["effect"].iloc[0] == pytest.approx(stats.linregress(share, adata.obs["crp"]).slope * share.std())


def test_classes_that_do_not_overlap_are_found_among_the_patients_alone():
    adata, strength, _ = annotated()
    grade = np.where(strength["T"] > 1, "severe", "mild")
    adata.obs["grade"] = np.where(adata.obs["condition"] == "ill", grade, None)
    table = ub.tl.outcomes(adata, "grade")
    assert (set(table["outcome"]), found(table)) == ({"grade: severe"}, [("response", "T", 1)])
    assert table.attrs["n_subjects"] == 60


@pytest.mark.parametrize("kind", ["number", "class", "survival"])
def test_an_outcome_that_only_follows_the_condition_is_no_finding(kind):
    adata, _, rng = annotated()
    risk = 3 * (adata.obs["condition"] == "ill") + rng.normal(size=120)
    adata.obs["outcome"] = {"number": risk, "class": risk > 1.5, "survival": np.exp(-risk)}[kind]
    adata.obs["event"] = 1
    event_key = "event" if kind == "survival" else None
    assert not found(ub.tl.outcomes(adata, "outcome", event_key=event_key))
    adata.uns["buddi"]["design"] = {}
    assert {("response", name, 1) for name in TYPES} <= set(
        found(ub.tl.outcomes(adata, "outcome", event_key=event_key))
    )


@pytest.mark.parametrize("key", ["condition", "copy", "modifier"])
def test_scores_are_not_tested_against_the_labels_that_they_were_fitted_to(key):
    adata = annotated(interaction_key="modifier")[0]
    adata.obs["copy"] = (adata.obs["condition"] == "ill").astype(int)
    adata.obs["modifier"] = ["a", "a", "b", "b"] * 30
    with pytest.warns(UserWarning, match="were fitted to those labels"):
        assert set(ub.tl.outcomes(adata, key)["kind"]) == {"proportion"}


def test_the_studys_covariates_are_adjusted_for():
    adata, _, rng = annotated()
    adata.obs["age"] = 100 * adata.obsm["X_proportions"]["T"] + rng.normal(0, 3, 120)
    adata.obs["frailty"] = adata.obs["age"] + rng.normal(size=120)
    assert ("proportion", "T", 1) in found(ub.tl.outcomes(adata, "frailty"))
    adata.uns["buddi"]["design"]["continuous_covariate_keys"] = ["age", "frailty"]
    assert not found(ub.tl.outcomes(adata, "frailty"))


def test_only_columns_that_were_used_are_said_to_be_adjusted_for():
    adata, _, rng = annotated(categorical_covariate_keys=["site", "kit"])
    adata.obs = adata.obs.assign(site=["a", "b", "c"] * 40, kit="one", crp=rng.normal(size=120))
    assert ub.tl.outcomes(adata, "crp").attrs["adjusted_for"] == ["condition", "site"]
    adata.obs["crp"] = adata.obs["crp"].where(adata.obs["condition"] == "ill")
    assert ub.tl.outcomes(adata, "crp").attrs["adjusted_for"] == ["site"]


def test_a_subject_counts_once_by_their_treated_samples():
    adata, strength, rng = annotated(subject_key="subject")
    adata.obs["subject"] = np.arange(120) // 2
    adata.obs["gain"] = np.repeat(strength["B"][1::2].to_numpy() + rng.normal(0, 0.3, 60), 2)
    table = ub.tl.outcomes(adata, "gain")
    pd.testing.assert_frame_equal(table, ub.tl.outcomes(adata[1::2].copy(), "gain"))
    assert ("response", "B", 1) in found(table)


@pytest.mark.parametrize(
    ("outcome", "event", "message"),
    [
        (["12", "3", "7", ">60"], None, "must be numbers, but has '>60'"),
        ([1, 2, 3, 4], [1, 2, 1, 2], "Write 1 for an event"),
        ([1, 2, 3, -4], [1, 0, 1, 0], "negative"),
        ([1, 2, 3, 4], [0, 0, 0, 0], "Too few subjects"),
        (["a", "a", "NA", "a"], None, "Too few subjects"),
    ],
)
def test_an_outcome_that_cannot_be_tested_is_refused(outcome, event, message):
    adata = annotated()[0]
    adata.obs["outcome"] = outcome * 30
    adata.obs["event"] = (event or [1] * 4) * 30
    with pytest.raises(ub.InputError, match=message):
        ub.tl.outcomes(adata, "outcome", event_key=event and "event")


def test_the_command_writes_the_outcomes_and_shows_them(tmp_path):
    bulk, reference = ub.simulate.cohort(paired=False, n_subjects=16, n_genes=300, n_cells=200)
    rng = np.random.default_rng(0)
    times = rng.exponential(np.exp(-15 * bulk.obsm["true_proportions"]["B cells"]))
    bulk.obs = bulk.obs[["condition"]].assign(months=times, died=1)
    bulk.obs["batch"] = np.where((np.arange(32) % 2 == 0) ^ (np.arange(32) < 6), "first", "second")
    bulk.write_h5ad(tmp_path / "bulk.h5ad")
    reference.write_h5ad(tmp_path / "cells.h5ad")
    command = f"deconvolve --bulk {tmp_path}/bulk.h5ad --reference {tmp_path}/cells.h5ad --out {tmp_path}/out"
    options = "--condition condition --control control --outcome months --event died --skip-expression"
    main([*command.split(), *options.split()])
    assert ("proportion", "B cells", 1) in found(pd.read_csv(tmp_path / "out/outcomes.csv"))
    stored = ub.tl.outcomes(ad.read_h5ad(tmp_path / "out/results.h5ad"), "months", event_key="died")
    np.testing.assert_allclose(stored["q"], pd.read_csv(tmp_path / "out/outcomes.csv")["q"], rtol=1e-3)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    for text in ("A larger proportion of B cells", "Kaplan–Meier", "describes the measurement"):
        assert text in page


def test_an_outcome_that_follows_the_missing_cells_is_found_in_unknown():
    adata, _, rng = annotated(condition_key=None)
    adata.obs["crp"] = 60 * adata.obsm["X_proportions"]["unknown"] + rng.normal(size=120)
    with pytest.warns(UserWarning, match="may belong to the missing cells"):
        table = ub.tl.outcomes(adata, "crp")
    assert table.loc[table["q"].idxmin(), "cell_type"] == "unknown"


def test_scores_that_are_nearly_one_are_said_to_be_one_finding():
    adata, strength, rng = annotated()
    scores = adata.uns["buddi"]["patients"]
    scores.loc[scores["cell_type"] == "B", "score"] = strength["T"].to_numpy()
    adata.obs["crp"] = 5 * strength["T"] + 5 * strength["Mono"] + rng.normal(size=120)
    with pytest.warns(UserWarning, match="hardly tells the scores of '[BT]', '[BT]' apart"):
        ub.tl.outcomes(adata, "crp")
