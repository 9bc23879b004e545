"""Answers for each cell type, effects that bend, batches, and counterfactuals."""

import numpy as np
import pandas as pd
import pytest
from scvi.criticism import PosteriorPredictiveCheck
from sklearn.metrics import roc_auc_score

import unbraid as ub
from unbraid import InputError

QUIET = {"enable_progress_bar": False}
PLANTED = [f"gene_{i:04d}" for i in range(110, 120)]


def test_only_the_type_that_responds_has_a_signal(diseased):
    evaluation = diseased.evaluate(baselines=False)
    types = evaluation.cell_types.set_index("cell_type")
    assert types["signal"].to_dict() == {"B": False, "NK": False, "T": False, "monocyte": True}
    assert types.loc["monocyte", "score"] == 1
    assert evaluation.targets["condition"]["signal"]
    assert "Cell types with a signal: 'monocyte'" in str(evaluation)


def test_genes_that_rise_in_one_type_and_fall_in_another_are_read_in_both(simulate, plant, build):
    cells = simulate(effect=0, composition_shift=0, cells_per_donor=80)
    is_case = cells.obs["donor"].cat.codes % 2 == 1
    cells.obs["y"] = np.where(is_case, "case", "control")
    plant(cells, is_case & (cells.obs["cell_type"] == "T"), range(110, 120), 3)
    plant(cells, is_case & (cells.obs["cell_type"] == "monocyte"), range(110, 120), 1 / 3)
    model = build(cells, "y")
    model.train(40, **QUIET)
    held_out = model.predict().join(cells.obs).iloc[model.test_indices]
    for name, least in (("T", 0.95), ("monocyte", 0.7)):
        own = held_out[held_out["cell_type"] == name]
        assert roc_auc_score(own["y"] == "case", own["probability_y_case"]) > least


def test_at_moves_a_type_with_few_cells_if_it_follows_the_others(simulate, plant, build):
    cells = simulate(effect=0, composition_shift=0, n_donors=8, cells_per_donor=240)
    treated = np.arange(cells.n_obs) % 2 == 1
    cells.obs["arm"] = np.where(treated, "drug", "vehicle")
    plant(cells, treated & (cells.obs["cell_type"] != "B"), range(95, 120), 2)
    rank = cells.obs.groupby(["donor", "arm", "cell_type"], observed=True).cumcount()
    model = build(cells[(cells.obs["cell_type"] != "NK") | (rank < 3)].copy(), "arm")
    model.train(1, **QUIET)
    assert set(model.responses.query("moved")["cell_type"]) == {"NK", "T", "monocyte"}


def test_at_moves_only_the_type_that_responds(diseased):
    def change(**options):
        sick, well = (
            diseased.get_normalized_expression(at={"condition": value}, gene_list=PLANTED, **options)
            .groupby(diseased.adata.obs["cell_type"], observed=True)
            .mean()
            for value in ("Asthma", "Healthy")
        )
        return np.log2(sick / well).median(axis=1)

    assert change()["monocyte"] > 1
    assert (change().drop("monocyte") == 0).all()
    assert (change(cell_types=["B"]) != 0).to_dict() == {"B": True, "NK": False, "T": False, "monocyte": False}


def test_cells_without_labels_move_by_their_predicted_type(diseased):
    cells = diseased.adata[diseased.test_indices].copy()
    is_monocyte = (cells.obs.pop("cell_type") == "monocyte").to_numpy()
    sick, well = (diseased.get_normalized_expression(cells, at={"condition": v}) for v in ("Asthma", "Healthy"))
    assert ((sick != well).any(axis=1) == is_monocyte).mean() > 0.95


def test_modules_come_from_the_type_that_responds(diseased, monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", True)  # Compiling takes longer than this little data.
    table = ub.tl.gene_modules(diseased.annotate(copy=True), n_genes=0, n_neighbors=10)
    assert table.index[:10].isin(PLANTED).sum() >= 8


def test_an_effect_that_peaks_in_mid_life_is_found(simulate, plant, build):
    cells = simulate(effect=0, composition_shift=0)
    plant(cells, cells.obs["age"].between(38, 62), range(110, 120), 3)
    model = build(cells)
    model.train(12, **QUIET)
    result = model.evaluate(baselines=False, n_folds=3).targets["age"]
    assert (result["signal"], result["linear"]) == (True, False)
    genes = model.rank_genes(max_cells=50).query("cell_type == 'all'")
    assert genes["gene"][:10].isin(PLANTED).sum() >= 8
    planted = genes[genes["gene"].isin(PLANTED)]
    assert (planted["q"] < 0.05).all()
    assert (planted["bend"] > 1).all()


@pytest.mark.parametrize("declared", ["batch_key", "categorical_covariate_keys", "continuous_covariate_keys"])
def test_a_declared_site_stays_out_of_the_target(simulate, plant, build, declared):
    cells = simulate(effect=0, composition_shift=0, n_donors=42, cells_per_donor=30)
    donor = cells.obs["donor"].cat.codes
    cells.obs["y"], cells.obs["site"] = np.where(donor % 2, "case", "control"), (donor % 2) ^ (donor % 7 == 3)
    plain = cells.copy()
    plant(cells, cells.obs["site"] == 1, range(115, 120), 2)
    model = build(cells, "y", **{declared: "site"})
    model.train(15, **QUIET)
    genes = model.rank_genes(max_cells=50).query("cell_type == 'all'")
    assert not genes["gene"][:10].isin(PLANTED[5:]).any()
    assert not (genes["q"] < 0.05).any()
    assert not model.evaluate(baselines=False, n_folds=0).targets["y"]["signal"]
    at_site = np.flatnonzero(cells.obs["site"] == 1)
    assert abs((model.predict(indices=at_site).iloc[:, 2] - model.predict(plain, at_site).iloc[:, 2]).mean()) < 0.06


def test_a_signal_does_not_come_from_a_background(simulate, build):
    cells = simulate(effect=4)
    cells.obs["years"] = cells.obs["age"]
    cells.obs["frailty"] = cells.obs["age"] + np.random.default_rng(0).normal(0, 5, 99)[cells.obs["donor"].cat.codes]
    model = build(cells, "frailty", ["cell_type", "years"])
    model.train(10, **QUIET)
    result = model.evaluate(baselines=False, n_folds=0).targets["frailty"]
    assert result["scores"]["model"]["donors"]["r"] > 0.7
    assert result["verdict"] == "none"


def test_at_moves_nothing_where_nothing_responds_whatever_was_called_before(simulate, build):
    model = build(simulate(effect=0, composition_shift=0))
    model.train(1, **QUIET)
    with pytest.warns(UserWarning, match="moves none"):
        moved = model.get_normalized_expression(at={"age": 80})
    pd.testing.assert_frame_equal(moved, model.get_normalized_expression())
    assert moved.attrs["moved"] == {"age": []}
    before = model.evaluate(baselines=False).cell_types, model.responses
    model.evaluate(baselines=False, n_folds=2)
    pd.testing.assert_frame_equal(model.evaluate(baselines=False).cell_types, before[0])
    pd.testing.assert_frame_equal(model.responses, before[1])


def test_at_predicts_a_type_that_was_never_seen_treated(simulate, plant, build):
    cells = simulate(effect=0, composition_shift=0, n_donors=12, cells_per_donor=160)
    treated = np.arange(cells.n_obs) % 2 == 1
    cells.obs["arm"] = np.where(treated, "drug", "vehicle")
    plant(cells, treated, range(110, 120), 4)
    is_b = (cells.obs["cell_type"] == "B").to_numpy()
    model = build(cells[~(is_b & treated)].copy(), "arm")
    model.train(3, **QUIET)
    before, after = (
        model.get_normalized_expression(cells[is_b & ~treated], at={"arm": a}) for a in ("vehicle", "drug")
    )
    change = np.log2(after.mean() / before.mean())
    assert change[PLANTED].median() - change.median() == pytest.approx(2, abs=0.5)
    assert after.attrs["moved"] == {"arm": ["B"]}
    checks = pd.DataFrame(after.attrs["accuracy"]).set_index("cell_type")
    assert checks["seen"].to_dict() == {"B": False, "NK": True, "T": True, "monocyte": True}
    assert checks.loc["T", "r"] > 0.8


def test_distances_between_donors_do_not_know_the_split(diseased):
    distances = diseased.get_donor_distances(cell_type="monocyte").to_numpy()
    alike = np.equal.outer(*[np.arange(24) % 2] * 2)
    assert distances[~alike].mean() > 1.2 * distances[alike & (distances > 0)].mean()


def test_patients_of_one_kind_have_no_subtypes(diseased):
    assert diseased.find_subtypes().p_value > 0.05


def test_abundance_follows_the_planted_shift(trained, diseased):
    table = trained.differential_abundance().set_index("cell_type")
    assert table.loc["T", "upper"] < 0 < table.loc["monocyte", "lower"]
    assert (table.loc[["T", "monocyte"], "q"] < 0.001).all()
    assert (diseased.differential_abundance()["q"] > 0.05).all()


def test_differential_expression_compares_any_groups_of_donors(diseased):
    forward = diseased.differential_expression().query("cell_type == 'monocyte'").set_index("gene")
    assert set(forward.nsmallest(10, "p_value").index) == set(PLANTED)
    back = diseased.differential_expression(groupby="condition", group1="Healthy", group2="Asthma")
    back = back.query("cell_type == 'monocyte'")
    assert (set(forward["contrast"]), set(back["contrast"])) == ({"Asthma vs Healthy"}, {"Healthy vs Asthma"})
    np.testing.assert_allclose(back["effect"], -forward["effect"], atol=1e-6)
    with pytest.raises(InputError, match="'mode' cannot apply: this test compares donors"):
        diseased.differential_expression(mode="change")
    with pytest.raises(InputError, match="within each cell type"):
        diseased.differential_expression(groupby="cell_type")


def test_groups_may_be_named_by_numbers(disease, build):
    cells = disease()
    model = build(cells, "condition")
    cells.obs["half"] = (cells.obs["donor"].cat.codes < 12).astype(int)
    assert set(model.differential_abundance(groupby="half", group1=1, group2=0)["contrast"]) == {"1 vs 0"}


def test_the_elbo_is_that_of_the_history(trained):
    rows = trained.validation_indices
    elbo, error = trained.get_elbo(indices=rows), trained.get_reconstruction_error(indices=rows)["reconstruction_loss"]
    assert elbo == pytest.approx(-trained.history["elbo_validation"].iloc[-1, 0], rel=0.05)
    assert 0 < error < -elbo
    each = trained.get_elbo(indices=rows, return_mean=False, batch_size=7)
    assert each.mean() == pytest.approx(elbo, rel=0.01)
    assert np.corrcoef(each, np.ravel(trained.adata.X[rows].sum(axis=1)))[0, 1] < -0.7


def test_posterior_samples_scatter_about_the_mean(trained):
    mean, variance = trained.get_latent_representation(return_dist=True)
    scaled = (trained.get_latent_representation(give_mean=False) - mean) / np.sqrt(variance)
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=0.05)
    draws = trained.get_normalized_expression(indices=range(9), n_samples=4, return_mean=False, library_size="latent")
    assert draws.shape == (4, 9, 120)
    assert not np.allclose(draws[0], draws[1])
    np.testing.assert_allclose(draws[2].sum(axis=1), np.ravel(trained.adata.X[:9].sum(axis=1)), rtol=1e-4)


def test_scvi_criticism_runs_on_predictive_samples(trained):
    check = PosteriorPredictiveCheck(trained.adata, {"ours": trained}, n_samples=2, indices=list(range(0, 1200, 3)))
    check.coefficient_of_variation("cells")
    variation = check.metrics["cv_gene"]
    assert variation["ours"].corr(variation["Raw"]) > 0.8
