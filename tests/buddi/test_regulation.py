"""Responses that several types share, and answers at the resolution that the data support."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid._stats._design import Design
from unbraid.buddi.mixture._chance import due_to_chance
from unbraid.buddi.mixture._lineages import Lineages
from unbraid.buddi.mixture._noise import Regression
from unbraid.buddi.mixture._posterior import q_values


@pytest.fixture(scope="module")
def shared(fit):
    """Every type changes the same fifth of the genes by the same factors."""
    bulk, reference = ub.simulate.cohort(respond=[], n_genes=1000, n_cells=800, seed=4)
    rng = np.random.default_rng(0)
    truth = pd.Series(rng.choice([-1, 1], 1000) * rng.uniform(1, 3, 1000) * (rng.random(1000) < 0.2), bulk.var_names)
    bulk.X[bulk.obs["condition"] == "treated"] *= 2 ** truth.to_numpy()
    bulk.X = bulk.X.round()
    return fit(bulk, reference), bulk, truth


def test_a_shared_response_is_found_in_every_type(shared):
    model, _, truth = shared
    assert set(model.get_responders()["responded"]) == {"yes"}
    for _, own in model.differential_expression().groupby("cell_type", observed=True):
        own = own.astype({"gene": str}).set_index("gene")
        assert own["log2fc"].corr(truth) > 0.9
        assert (own["q"][truth != 0] < 0.05).mean() > 0.5
        assert (truth[own["q"] < 0.05] == 0).mean() < 0.1


def test_a_shared_response_is_no_change_in_composition(shared):
    model, bulk, _ = shared
    found, true = (
        np.log2(table.groupby(bulk.obs["condition"], observed=True).mean()).diff().loc["treated"]
        for table in (model.get_proportions().drop(columns="unknown"), bulk.obsm["true_proportions"])
    )
    assert (found - true).abs().max() < 0.15


def test_regulation_places_one_types_genes_in_that_type(model, bulk):
    truth = bulk.varm["true_log2fc"]["Monocytes"]
    calls = model.differential_regulation().query("q < 0.05").set_index("gene")
    assert len(calls) > 0.6 * (truth != 0).sum()
    assert (np.sign(calls["log2fc"]) != np.sign(truth[calls.index])).mean() < 0.1
    assert (calls["cell_types"] == "Monocytes").mean() > 0.7
    assert set(calls["cell_types"][calls.index.isin(bulk.var_names[:40])]) == {"any"}  # The reference lacks these.


def test_the_types_changes_add_up_to_the_tissues(shared):
    model, bulk, _ = shared
    proportions = model.get_proportions()[(bulk.obs["condition"] == "treated").to_numpy()].mean().drop("unknown")
    before, after = (model.compose(proportions.to_dict(), condition=level).iloc[0] for level in ("control", "treated"))
    calls = model.differential_regulation().query("q < 0.05").set_index("gene")["log2fc"]
    np.testing.assert_allclose(np.log2(after / before)[calls.index], calls, atol=0.1)


def test_an_interval_leaves_out_zero_just_if_the_gene_is_called(model, shared):
    for table in (model.differential_regulation(), shared[0].differential_expression()):
        assert (((table["lower"] > 0) | (table["upper"] < 0)) == (table["q"] < 0.05)).all()
        assert table["log2fc"].between(table["lower"], table["upper"]).all()


def test_the_seed_and_the_order_of_genes_and_samples_change_nothing(fit, model, bulk, reference):
    rng = np.random.default_rng(0)
    bulk = bulk[rng.permutation(bulk.n_obs), rng.permutation(bulk.n_vars)].copy()
    other = fit(bulk, reference, seed=1, model={"seed": 1}, train={"max_epochs": 10})
    assert (other.get_proportions() - model.get_proportions()).abs().max(axis=None) < 0.002
    np.testing.assert_allclose(other.get_responders()["evidence"], model.get_responders()["evidence"], atol=0.2)
    first, second = (each.differential_regulation().set_index("gene")["log2fc"] for each in (model, other))
    assert (first - second).abs().max() < 0.02


def test_fine_labels_are_answered_by_their_lineage(fit, bulk, reference):
    fine = ad.concat([reference] * 3, index_unique="-")
    fine.X = np.random.default_rng(0).binomial(fine.X.toarray().astype(int), 0.7).astype(np.float32)
    fine.obs["cell_type"] = fine.obs["cell_type"].astype(str) + np.repeat([" 1", " 2", " 3"], reference.n_obs)
    model = fit(bulk, fine)
    verdicts = model.get_responders()
    named = verdicts[(verdicts["responded"] == "yes") | (verdicts["group"] != "")]["cell_type"]
    assert len(named)
    assert named.str.startswith("Monocytes").all()
    sets = model.differential_regulation().query("q < 0.05")["cell_types"]
    assert sets.str.fullmatch(r"Monocytes \d( \| Monocytes \d)+").mean() > 0.5


def test_a_lineage_is_one_switch_and_two_strangers_are_two():
    profiles = np.random.default_rng(0).lognormal(5, 1, (200, 3)).repeat(2, axis=1)
    lineages = Lineages(profiles * np.random.default_rng(1).lognormal(0, 0.1, profiles.shape))
    counts = [lineages.count_switches(frozenset(types)) for types in ([], range(6), [0, 1], [0], [0, 2])]
    assert counts == [0, 0, 1, 1, 2]


def test_pairs_give_the_paired_test():
    design = Design(np.tile([[0.0], [1.0]], (6, 1)), np.zeros((12, 0)), np.arange(12) // 2)
    data = np.random.default_rng(0).normal(size=(5, 12))
    regression = Regression(design, np.array([0, 1]), np.ones(12), subject_variance=np.inf)
    differences = data[:, 1::2] - data[:, ::2]
    assert regression.df == 5
    np.testing.assert_allclose(regression.change(data), differences.mean(axis=1))
    np.testing.assert_allclose(
        regression.variance(data) * regression.unit_variance, differences.var(axis=1, ddof=1) / 6
    )


def test_a_factors_ordinary_difference_is_chance_and_a_huge_one_is_not():
    mean, variance = due_to_chance(np.array([1.0, -0.5, 0.2, 15.0]), np.zeros(4), df=30)
    np.testing.assert_allclose(mean[:3], [1, -0.5, 0.2], atol=0.15)
    assert abs(mean[3]) < 1
    assert variance[3] > 0.9


def test_q_is_the_running_mean_of_the_chances_of_being_wrong():
    np.testing.assert_allclose(q_values(np.array([0.5, 0.0, 0.1, 0.1])), [0.175, 0, 0.2 / 3, 0.2 / 3])
