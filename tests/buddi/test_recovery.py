import anndata as ad
import numpy as np
import pandas as pd
import pytest

import unbraid as ub


def with_truth(responses, bulk):
    truth = bulk.varm["true_log2fc"].stack().rename("truth")
    return responses.astype({"gene": str, "cell_type": str}).join(truth, on=["gene", "cell_type"], how="inner")


def test_planted_proportions_are_recovered(model, bulk):
    found, truth = model.get_proportions(), bulk.obsm["true_proportions"]
    assert list(found.index) == list(bulk.obs_names)
    assert found.columns[-1] == "unknown"
    np.testing.assert_allclose(found.sum(axis=1), 1, atol=1e-5)
    assert ((found[truth.columns] - truth) ** 2).mean(axis=None) ** 0.5 < 0.03
    assert found["unknown"].max() < 0.05


def test_shares_of_rna_favour_large_cells(model):
    assert (model.get_proportions(of="RNA")["Monocytes"] > model.get_proportions()["Monocytes"]).all()


def test_share_intervals_hold_the_truth_and_are_narrow(model, bulk):
    truth = bulk.obsm["true_proportions"].stack()
    bounds = model.get_proportion_intervals().set_index(["sample", "cell_type"]).loc[truth.index]
    assert truth.between(bounds["lower"], bounds["upper"]).mean() > 0.8
    assert (bounds["upper"] - bounds["lower"]).mean() < 0.25


def test_only_the_responding_type_is_named(model):
    verdicts = model.get_responders().set_index("cell_type")["responded"]
    assert verdicts.to_dict() == {"B cells": "no", "Monocytes": "yes", "NK cells": "no", "T cells": "no"}


def test_planted_response_is_recovered_with_few_false_calls(model, bulk):
    table = with_truth(model.differential_expression(), bulk)
    own, calls = table.query("cell_type == 'Monocytes'"), table.query("q < 0.05")
    assert own["log2fc"].corr(own["truth"]) > 0.9
    assert (np.sign(calls["log2fc"]) != np.sign(calls["truth"])).mean() < 0.1
    assert len(calls) > 0.7 * (table["truth"] != 0).sum()
    assert calls["truth"].between(calls["lower"], calls["upper"]).mean() > 0.75


def test_every_gene_with_reads_is_reported_and_the_rest_are_listed(model, bulk):
    responses = model.differential_expression()
    assert set(responses["gene"]) == set(bulk.var_names[:-1])
    assert responses.notna().all(axis=None)
    unassigned = responses.query("cell_type == 'unassigned'").set_index("gene")
    assert list(unassigned.index) == list(bulk.var_names[:40])
    rising = bulk.varm["true_log2fc"]["Monocytes"][:40].idxmax()
    assert unassigned.loc[rising, "lower"] > 0
    assert list(model.get_dropped_genes()["gene"]) == [*bulk.var_names[:40], bulk.var_names[-1]]


def test_every_gene_has_its_change_in_the_bulk(model, bulk):
    found = model.differential_bulk_expression().set_index("gene")
    assert list(found.index) == list(bulk.var_names[:-1])
    logs = np.log2(bulk.to_df().div(bulk.X.sum(axis=1), axis=0) + 1e-6).groupby(bulk.obs["condition"], observed=True)
    assert found["log2fc"].corr(logs.mean().diff().loc["treated"]) > 0.95


def test_composed_profiles_agree_with_the_responses(model):
    control, treated = (model.compose("Monocytes", condition=level).iloc[0] for level in ("control", "treated"))
    own = model.differential_expression().query("cell_type == 'Monocytes'").set_index("gene")["log2fc"]
    np.testing.assert_allclose(np.log2(treated / control)[own.index], own, atol=1e-3)
    assert control.sum() == pytest.approx(1e6, rel=1e-3)
    assert control[:40].isna().all()


def test_a_sample_composed_from_its_own_proportions_matches_its_counts(model, bulk):
    def misfit(**options):
        composed = model.compose(model.get_proportions().loc[["sample2"]], **options).iloc[0]
        return np.log((bulk["sample2"].to_df().iloc[0] + 1) / (composed + 0.2)).dropna().std()

    assert misfit(sample="sample2") < misfit(condition="treated") < 0.25
    assert misfit(condition="treated", technology="pseudobulk") > 0.4


def test_expression_per_sample_and_type_ranks_the_response(model, bulk):
    treated, control = (model.get_cell_type_expression(condition=level) for level in ("treated", "control"))
    assert treated.n_obs == 4 * bulk.n_obs
    ranks = ub.tl.rank_differences(treated, control)
    assert ranks["Monocytes"].corr(bulk.varm["true_log2fc"]["Monocytes"]) > 0.8


def test_the_planted_shift_in_composition_is_found(model):
    change = model.differential_composition().set_index("cell_type")
    assert change.loc["Monocytes", "lower"] > 0 > change.loc["NK cells", "log2fc"]


def test_a_shift_in_composition_alone_names_no_type(fit):
    model = fit(*ub.simulate.cohort(respond=[], n_genes=800, n_cells=800, paired=False, seed=1))
    assert "yes" not in set(model.get_responders()["responded"])
    assert model.differential_expression()["q"].min() > 0.05


def test_one_seed_gives_one_result(fit, model, bulk, reference):
    again = fit(bulk, reference, train={"max_epochs": 10})
    pd.testing.assert_frame_equal(again.get_proportions(), model.get_proportions(), check_exact=True)
    pd.testing.assert_frame_equal(again.differential_expression(), model.differential_expression(), check_exact=True)
    np.testing.assert_array_equal(*(m.get_latent_representation(space="slack") for m in (again, model)))


def test_a_missing_type_that_expands_goes_to_unknown_and_its_genes_are_named(fit):
    bulk, reference = ub.simulate.cohort(respond=[], doses=(0, 4), n_genes=1000, n_cells=800, seed=2)
    model = fit(bulk, reference[reference.obs["cell_type"] != "Monocytes"].copy(), train={"max_epochs": 10})
    assert "yes" not in set(model.get_responders()["responded"])
    assert model.get_proportions()["unknown"].corr(bulk.obsm["true_proportions"]["Monocytes"]) > 0.8
    means = reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean()
    assert set(means[model.get_unknown_markers()["gene"][:10]].idxmax()) == {"Monocytes"}


def test_types_that_bulk_cannot_tell_apart_are_not_named_alone(fit, bulk, reference):
    labels = reference.obs["cell_type"].astype(str)
    reference.obs["cell_type"] = labels.mask((labels == "Monocytes") & (np.arange(len(labels)) % 8 == 0), "Twin")
    verdicts = fit(bulk, reference).get_responders().set_index("cell_type")
    assert list(verdicts.loc[["Monocytes", "Twin"], "responded"]) == ["undetermined"] * 2
    assert verdicts.loc["Twin", "group"] == "Monocytes | Twin"


def test_a_hidden_batch_is_a_factor_and_no_response(fit):
    bulk, reference = ub.simulate.cohort(respond=[], n_genes=800, n_cells=800, paired=False, seed=3)
    in_batch = np.isin(np.arange(bulk.n_obs), [1, 3, 5, 7, 9, 11, 0, 2])  # Six treated, and two controls.
    bulk.X[in_batch] *= np.random.default_rng(0).lognormal(0, 0.5, bulk.n_vars)
    model = fit(bulk, reference)
    assert abs(np.corrcoef(model.get_factors()["factor_1"], in_batch)[0, 1]) > 0.95
    assert "yes" not in set(model.get_responders()["responded"])
    assert (model.differential_regulation()["q"] < 0.05).sum() <= 1
    assert model.differential_expression()["log2fc"].abs().quantile(0.99) < 0.1
    assert (model.differential_bulk_expression()["q"] < 0.05).mean() < 0.3


def test_training_is_what_finds_the_proportions(fit):
    bulk, reference = ub.simulate.cohort(n_subjects=30, n_genes=500, n_cells=400)
    bulk = bulk[bulk.obsm["true_proportions"]["T cells"] > 0.3].copy()  # Far from the equal ones of the start.
    with pytest.warns(UserWarning, match="cannot converge|poorly"):
        untrained = fit(bulk, reference, design={}, train={"lr": 1e-9, "max_epochs": 1})
    truth = bulk.obsm["true_proportions"]["T cells"]
    errors = [
        (each.get_proportions()["T cells"] - truth).abs().mean()
        for each in (untrained, fit(bulk, reference, design={}))
    ]
    assert errors[0] > 2 * errors[1]
    assert errors[1] < 0.05


@pytest.fixture(scope="module")
def uneven(fit):
    """Patients respond with strengths from none to double."""
    doses = (0, 0, 0, 0, 0.25, 0.75, 1.25, 1.75)
    bulk, reference = ub.simulate.cohort(doses=doses, n_subjects=5, paired=False, n_genes=800, n_cells=800)
    bulk.obs["condition"] = np.where(bulk.obs["dose"] > 0, "treated", "control")
    return fit(bulk[:32].copy(), reference), bulk


def test_patients_scores_follow_their_strengths_also_in_new_samples(uneven):
    model, bulk = uneven
    unlabelled = bulk[32:].copy()
    unlabelled.obs = unlabelled.obs[[]]
    own, new = (model.get_patient_scores(data).set_index("sample") for data in (None, unlabelled))
    assert set(own["cell_type"]) == {"Monocytes"}
    means = own["score"].groupby(bulk.obs["condition"]).mean()
    assert means.to_dict() == pytest.approx({"control": 0, "treated": 1}, abs=1e-3)
    for scores in (own, new):
        assert (scores["score"] - bulk.obs["dose"]).dropna().abs().max() < 0.3
        assert (scores["lower"] < scores["score"]).all()


def test_a_patients_response_shows_in_the_responding_type_alone(uneven):
    model, bulk = uneven
    expression, truth = model.get_cell_type_expression(), bulk.varm["true_log2fc"]["Monocytes"]
    along = np.log2(expression.to_df() + 1) @ truth / (truth @ truth)
    dose = bulk.obs["dose"][expression.obs["sample"]].to_numpy()
    slopes = {
        name: np.polyfit(dose[rows], along.iloc[rows], 1)[0]
        for name, rows in expression.obs.groupby("cell_type", observed=True).indices.items()
    }
    assert slopes.pop("Monocytes") > 0.7
    assert max(map(abs, slopes.values())) < 0.15
    own = expression[dose > 1][:, truth != 0]
    specificity = pd.Series(own.layers["specificity"].mean(axis=1)).groupby(own.obs["cell_type"].to_numpy()).mean()
    assert specificity.pop("Monocytes") > 0.6 > specificity.max()


def test_a_shift_between_named_states_is_no_response(fit):
    bulk, reference = ub.simulate.cohort(respond=[], doses=(0, 5), n_types=5, n_genes=1000, n_cells=1000)
    reference.obs["state"] = reference.obs["cell_type"]
    reference.obs["cell_type"] = reference.obs["state"].astype(str).replace({"Type 5": "Monocytes"})
    unnamed, named = (fit(bulk, reference, cell_state_key=key) for key in (None, "state"))
    assert "yes" not in set(named.get_responders()["responded"])
    assert named.differential_expression()["q"].min() > 0.05 > unnamed.differential_expression()["q"].min()
    states = named.differential_composition().query("cell_state != ''").sort_values("log2fc")
    assert states["cell_state"].str.contains("Type 5").tolist() == [True, False]
    assert states["q"].max() < 0.05


def test_a_type_that_the_bulk_lacks_is_not_named_and_has_wide_intervals(fit, bulk, reference):
    stranger = ub.simulate.cohort(n_genes=1000, n_cells=200, seed=5)[1][::4, 40:].copy()
    stranger.obs["cell_type"] = "Astrocytes"
    model = fit(bulk, ad.concat([reference, stranger], index_unique="-"))
    assert model.get_proportions()["Astrocytes"].max() < 0.02
    assert model.get_responders().set_index("cell_type").loc["Astrocytes", "responded"] != "yes"
    absent = model.differential_expression().query("cell_type == 'Astrocytes'")
    assert (absent["upper"] - absent["lower"]).median() > 1


def test_tpm_gives_the_same_verdicts_and_no_unknown_cells(fit, bulk, reference):
    bulk.X /= np.random.default_rng(0).lognormal(0, 0.8, bulk.n_vars)
    bulk.X *= 1e6 / bulk.X.sum(axis=1, keepdims=True)
    model = fit(bulk, reference, unit="tpm")
    assert list(model.get_responders().query("responded == 'yes'")["cell_type"]) == ["Monocytes"]
    assert model.get_proportions()["unknown"].mean() < 0.05


def test_pairs_that_are_not_declared_name_no_bystander(fit, bulk, reference):
    bulk.obs = bulk.obs[["condition"]]
    model = fit(bulk, reference, design={"condition_key": "condition", "control": "control"})
    assert list(model.get_responders().query("responded == 'yes'")["cell_type"]) == ["Monocytes"]


def test_a_rehearsal_finds_a_large_response_and_misses_a_tiny_one(model):
    large, tiny = (model.rehearse(["B cells"], log2fc=size).iloc[0] for size in (2, 0.02))
    assert (large["responded"], large["other_types_named"]) == ("yes", 0)
    assert large["power"] > 0.5
    assert tiny["power"] == 0


def test_one_gene_that_goes_silent_falls_in_every_type_and_names_none(fit):
    bulk, reference = ub.simulate.cohort(respond=[], n_genes=800, n_cells=800, paired=False, seed=1)
    gene = reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().min().idxmax()
    bulk.X[bulk.obs["condition"] == "treated", bulk.var_names.get_loc(gene)] /= 30
    model = fit(bulk, reference)
    assert (model.differential_expression().set_index("gene").loc[gene, "log2fc"] < -2).all()
    assert "yes" not in set(model.get_responders()["responded"])


def test_a_large_study_names_no_bystander_and_no_factor_follows_one_gene(fit):
    bulk, reference = ub.simulate.cohort(n_subjects=200, n_genes=400, n_cells=800)
    large = fit(bulk, reference)
    assert large.get_responders().query("responded == 'yes'")["cell_type"].tolist() == ["Monocytes"]
    variance = large.module.noise[np.flatnonzero(bulk.X.min(axis=0) > 100)]
    assert variance.min() > variance.median() / 10
