import anndata as ad
import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.buddi.data._design import read_coding
from unbraid.pp._columns import is_quantity

SMALL = {"n_genes": 600, "n_cells": 600}
DESIGN = {"condition_key": "condition", "control": "control", "subject_key": "subject"}


def slope(model, bulk, contrast):
    """Regress the monocytes' estimated responses on the planted ones."""
    table = model.differential_expression().query("contrast == @contrast and cell_type == 'Monocytes'")
    truth = bulk.varm["true_log2fc"]["Monocytes"][table["gene"]].to_numpy()
    return table["log2fc"].to_numpy() @ truth / (truth @ truth)


def test_each_level_and_named_contrast_gets_its_own_effect(fit):
    bulk, reference = ub.simulate.cohort(doses=(0, 1.5, 0.5, 1), n_subjects=8, **SMALL)
    bulk = bulk[(bulk.obs["condition"] != "treated 3") | (bulk.obs["subject"] == "subject1")].copy()
    with pytest.warns(UserWarning, match="Left out of the comparisons.*'treated 3'"):
        model = fit(bulk, reference, design=DESIGN | {"contrasts": [("treated", "treated 2")]})
    slopes = {name: slope(model, bulk, name) for name in model.get_responders()["contrast"].unique()}
    # A small response is mostly below the noise, so its posterior means are shrunk the most.
    assert slopes == pytest.approx({"treated": 1.5, "treated 2": 0.5, "treated vs treated 2": 1}, rel=0.35, abs=0.25)
    assert len(model.get_proportions()) == bulk.n_obs


def test_a_trend_is_per_unit(fit):
    bulk, reference = ub.simulate.cohort(doses=(0, 0.3, 0.6, 1), n_subjects=6, **SMALL)
    bulk.obs["mg"] = 10 * bulk.obs["dose"]
    model = fit(bulk, reference, design={"condition_key": "mg", "trend": True, "subject_key": "subject"})
    assert slope(model, bulk, "mg") == pytest.approx(0.1, rel=0.25)
    low, middle, high = (np.log(model.compose("Monocytes", condition=mg).iloc[0]) for mg in (0, 5, 10))
    np.testing.assert_allclose(middle, (low + high) / 2, atol=1e-3)


def test_an_interaction_finds_who_responds(fit):
    bulk, reference = ub.simulate.cohort(doses=(0, 1, 0), n_subjects=16, **SMALL)
    responder = bulk.obs["subject"].cat.codes % 2 == 0
    bulk.obs["outcome"] = np.where(responder, "responder", "non-responder")
    bulk = bulk[bulk.obs["condition"] != np.where(responder, "treated 2", "treated")].copy()
    bulk.obs["condition"] = np.where(bulk.obs["condition"] == "control", "control", "treated")
    model = fit(bulk, reference, design=DESIGN | {"interaction_key": "outcome"})
    named = model.get_responders().query("responded == 'yes'")
    assert named[["contrast", "cell_type"]].to_numpy().tolist() == [["treated x responder", "Monocytes"]]
    assert slope(model, bulk, "treated x responder") == pytest.approx(1, abs=0.3)


def test_a_covariate_removes_an_unbalanced_batch(fit):
    bulk, reference = ub.simulate.cohort(respond=[], paired=False, **SMALL)
    late = (bulk.obs["condition"] == "treated").to_numpy() ^ (np.arange(bulk.n_obs) < 6)
    bulk.obs["batch"] = np.where(late, "late", "early")
    bulk.X[late] *= np.random.default_rng(0).lognormal(0, 0.5, bulk.n_vars)
    model = fit(bulk, reference, design=DESIGN | {"categorical_covariate_keys": ["batch"]})
    assert model.differential_expression()["q"].min() > 0.05


def test_repeats_of_a_sample_are_not_counted_twice(fit):
    bulk, reference = ub.simulate.cohort(n_subjects=6, paired=False, **SMALL)
    once, twice = (fit(data, reference) for data in (bulk, ad.concat([bulk, bulk], index_unique="-")))
    errors = [np.ptp(m.differential_composition()[["lower", "upper"]].to_numpy(), axis=1) for m in (once, twice)]
    np.testing.assert_allclose(*errors, rtol=0.1)
    calls = [(m.differential_expression()["q"] < 0.05).sum() for m in (once, twice)]
    assert calls[0] > 10
    assert calls[1] == pytest.approx(calls[0], rel=0.15)


def test_measured_fractions_correct_wrong_cell_sizes_in_all_samples(fit, bulk, reference):
    truth = bulk.obsm["true_proportions"]
    sizes = dict.fromkeys(truth.columns, 1.0)
    plain, informed = (
        fit(bulk, reference, design={}, cell_sizes=sizes, fractions=given) for given in (None, truth[:6])
    )
    errors = [(m.get_proportions() - truth)[6:].abs().mean(axis=None) for m in (plain, informed)]
    assert errors[1] < errors[0] / 2


def test_a_normalised_reference_gives_shares_of_rna(fit, bulk, reference):
    sorted_bulk = ub.pp.pseudobulk(
        reference, cell_type_key="cell_type", donor_key="donor", kinds=["dominant"], n_samples=16
    )
    sorted_bulk.obs["cell_type"] = sorted_bulk.obsm["proportions"].idxmax(axis=1)
    sorted_bulk.X = np.round(1e6 * sorted_bulk.X / sorted_bulk.X.sum(axis=1, keepdims=True))
    with pytest.warns(UserWarning, match="are of RNA"):
        model = fit(bulk, sorted_bulk, design={})
    assert model.get_proportions().columns.name == "share of RNA"
    assert model.get_proportions()["T cells"].corr(bulk.obsm["true_proportions"]["T cells"]) > 0.9
    with pytest.raises(ub.InputError, match="need cell sizes"):
        model.get_proportions(of="cells")
    with pytest.raises(ub.InputError, match="compares no conditions"):
        model.differential_expression()


def test_many_covariates_and_levels_leave_the_fit_stable(fit):
    bulk, reference = ub.simulate.cohort(doses=(0, 1, 0.4, 0), n_subjects=8, paired=False, **SMALL)
    bulk.obs["batch"], bulk.obs["age"] = np.arange(32) // 4 % 4, np.random.default_rng(0).normal(size=32)
    design = {
        "categorical_covariate_keys": ["batch"],
        "continuous_covariate_keys": ["age"],
        "contrasts": [("treated 2", "treated")],
    }
    model = fit(bulk, reference, design=DESIGN | design, train={"max_epochs": 10})
    assert np.isfinite(model.differential_expression()["log2fc"]).all()
    named = model.get_responders().query("responded == 'yes'")
    assert set(named["cell_type"]) == {"Monocytes"}
    assert {"treated", "treated 2 vs treated"} <= set(named["contrast"]) - {"treated 3"} == set(named["contrast"])
    scores = model.get_patient_scores().query("contrast == 'treated 2 vs treated'").set_index("sample")["score"]
    means = scores.groupby(bulk.obs["condition"], observed=True).mean()
    assert means[["treated", "treated 2"]].tolist() == pytest.approx([0, 1], abs=1e-3)


def test_a_trend_may_run_down_from_its_control(fit):
    bulk, reference = ub.simulate.cohort(doses=(0, 0.3, 0.6, 1), n_subjects=6, **SMALL)
    bulk.obs["oxygen"] = 20 - 10 * bulk.obs["dose"]
    model = fit(
        bulk, reference, design={"condition_key": "oxygen", "control": 20, "trend": True, "subject_key": "subject"}
    )
    assert slope(model, bulk, "oxygen") == pytest.approx(-0.1, rel=0.25)
    for table in (
        model.differential_expression(),
        model.differential_composition(),
        model.differential_bulk_expression(),
    ):
        assert table["log2fc"].between(table["lower"], table["upper"]).all()


def test_a_reversed_contrast_does_not_resume_from_the_first_ones_checkpoint(fit, tmp_path):
    study = ub.simulate.cohort(doses=(0, 0, 1), n_subjects=4, n_types=2, n_genes=200, n_cells=100)
    changes = []
    for pair in (("treated 2", "treated"), ("treated", "treated 2")):
        design = {"condition_key": "condition", "control": "control", "subject_key": "subject", "contrasts": [pair]}
        table = fit(*study, design=design, train={"checkpoint_dir": tmp_path}).differential_expression()
        changes.append(table.loc[table["contrast"] == " vs ".join(pair), "log2fc"].to_numpy())
    assert np.corrcoef(*changes)[0, 1] < -0.5


def test_a_few_shared_whole_numbers_are_labels_unless_they_are_ages():
    numbers = [34, 41, 52, 63] * 6
    assert is_quantity(pd.Series(numbers, name="age_years"))
    assert not is_quantity(pd.Series(numbers, name="cage"))


def test_numbered_levels_are_compared_in_their_order():
    sheet = pd.DataFrame({"hour": np.repeat([0, 24, 6, 0.5, 0.25], 3)})
    assert read_coding(sheet, "hour", 0, pd.Series(sheet.index), False, None).levels == ["0.25", "0.5", "6", "24"]
