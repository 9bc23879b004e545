from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import unbraid as ub
from unbraid import InputError, StrastiveVI
from unbraid.strastive.evaluation._distribution import Sums, misfit, misfit_limit

INPUTS = Path(__file__).parent / "inputs"
QUIET = {"enable_progress_bar": False}


def test_a_cohort_needs_no_labels(trained, cohort):
    predicted = trained.predict(ad.AnnData(cohort.X, var=cohort.var[[]]))["predicted_age"].to_numpy()
    cohort.obs["cell_type"] = "never seen"
    donors = trained.predict_donors(cohort, by_cell_type=True)
    np.testing.assert_allclose(donors["predicted_age"], predicted.reshape(16, -1).mean(axis=1), rtol=1e-5)
    assert donors["age"].corr(donors["predicted_age"]) > 0.9
    assert set(donors["split"]) == {"new"}


def test_reordered_and_extra_genes_change_nothing(trained, cohort):
    extra = ad.AnnData(cohort.X[:, :5], obs=cohort.obs, var=pd.DataFrame(index=list("vwxyz")))
    shuffled = ad.concat([extra, cohort[:, np.random.default_rng(0).permutation(cohort.n_vars)]], axis=1)
    pd.testing.assert_frame_equal(trained.predict(shuffled), trained.predict(cohort))


def test_missing_genes_are_reported_and_not_read_as_zero(trained, cohort):
    rising = cohort.var["age_effect"] > 0
    kept = ~(rising & (rising.cumsum() <= 4)) & (np.arange(cohort.n_vars) % 10 > 0)
    with pytest.warns(UserWarning, match=f"{(~kept).sum()} of the model's 120 features"):
        partial = trained.predict(cohort[:, kept])["predicted_age"]
        assert set(trained.missing_genes(cohort[:, kept])) == set(cohort.var_names[~kept])
    whole = trained.predict(cohort)["predicted_age"]
    assert abs(partial.mean() - whole.mean()) < 2
    cohort.X = cohort.X.toarray() * kept.to_numpy()
    with pytest.warns(UserWarning, match="zero in every cell"):
        pd.testing.assert_series_equal(trained.predict(cohort)["predicted_age"], partial)
    assert trained.missing_genes(trained.adata[:2]).empty
    with pytest.raises(InputError, match="only 60 of the model's 120"):
        trained.predict(trained.adata[:, :60])


def test_genes_are_matched_through_ensembl_ids(cells, cohort, build):
    ids = [f"ENSG{i:011d}" for i in range(cells.n_vars)]
    cells.var["gene_ids"] = [f"{name}.3" for name in ids]
    model = build(cells)
    model.train(1, enable_progress_bar=False)
    expected = model.predict(cohort)
    cohort.var_names, cohort.var["id"] = ["renamed", *cohort.var_names[1:]], ids
    pd.testing.assert_frame_equal(model.predict(cohort), expected)
    cohort.var_names = [f"{name}.12" for name in cohort.var.pop("id")]
    pd.testing.assert_frame_equal(model.predict(cohort), expected)


def test_decoding_a_new_batch_asks_for_a_known_one(trained, cohort):
    with pytest.raises(InputError, match=r"transform_batch.*'batch_0_0'"):
        trained.get_normalized_expression(cohort)
    decoded = trained.get_normalized_expression(cohort, transform_batch="batch_0_0")
    assert np.corrcoef(decoded.mean(), np.ravel(cohort.X.mean(axis=0)))[0, 1] > 0.95


def test_an_untrained_model_refuses_to_predict(cells, build):
    with pytest.raises(RuntimeError, match="train the model first"):
        build(cells).predict()


def test_a_treatment_that_rejuvenates_is_found(trained, cohort):
    treated = cohort.obs["donor"].cat.codes % 2 == 1
    cohort.obs["drug"] = np.where(treated, "drug", "placebo")
    cohort.obs["age"] += 15 * treated
    result = ub.tl.treatment_effect(trained.annotate(cohort), "drug", "placebo", donor_key="donor").iloc[0]
    assert -18 < result["effect"] < -6
    assert result["q"] < 0.01


def test_cells_padded_with_zeros_are_refused_as_if_the_genes_were_absent(build):
    model, padded = build(ad.read_h5ad(INPUTS / "zero-padded-train.h5ad")), ad.read_h5ad(INPUTS / "zero-padded.h5ad")
    model.train(1, **QUIET)
    for cells in (padded, padded[:, np.ravel(padded.X.sum(axis=0)) > 0]):
        with pytest.raises(InputError, match="only 50 of the model's 100"):
            model.predict(cells)


@pytest.mark.filterwarnings("ignore:5 of the model's")
def test_training_cells_keep_their_split_without_some_genes(trained, tmp_path):
    trained.save(tmp_path)
    fewer, expected = trained.adata[:, 5:], trained.predict_donors()[["donor", "split", "n_cells"]]
    for model in (trained, StrastiveVI.load(tmp_path)):
        pd.testing.assert_frame_equal(model.predict_donors(fewer)[list(expected)], expected)
    assert trained.predict_donors(fewer[::-2])["split"].tolist() == expected["split"].tolist()


def test_shallow_cells_give_the_same_ages(trained, cohort):
    deep = trained.predict_donors(cohort)["predicted_age"]
    cohort.X.data = np.random.default_rng(0).binomial(cohort.X.data, 0.25)
    shallow = trained.predict_donors(cohort)["predicted_age"]
    assert abs(shallow.mean() - deep.mean()) < 3
    assert shallow.corr(deep) > 0.9


def test_donors_like_the_training_data_get_a_class(diseased, disease):
    donors = diseased.predict_donors(disease(cohort=1, n_donors=10))
    assert donors["in_distribution"].all()
    assert donors["predicted_condition"].notna().all()


def test_donors_outside_the_training_data_get_scores_and_no_class(diseased, other_lab):
    query = StrastiveVI.load_query_data(other_lab, diseased, donor_key="patient")
    with pytest.warns(UserWarning, match="12 of 12 donors .* outside the training data") as caught:
        donors, cells = query.predict_donors(), query.annotate().obs
    assert len(caught) == 1
    for table in (donors, cells):
        assert not table["in_distribution"].any()
        assert table["predicted_condition"].isna().all()
        assert table["probability_condition_Asthma"].notna().all()
    with pytest.warns(UserWarning, match="The cells lie outside"):
        assert diseased.predict(other_lab)["predicted_condition"].isna().all()


@pytest.mark.filterwarnings("ignore:.*outside the training data")
def test_a_cohort_is_calibrated_to_its_controls_and_judged_on_its_labels(diseased, other_lab):
    before, options = diseased.predict(), {"donor_key": "patient", "condition_key": "status"}
    plain = StrastiveVI.load_query_data(other_lab, diseased, donor_key="patient").predict_donors()
    query = StrastiveVI.load_query_data(other_lab, diseased, control="hd", **options)
    donors = query.predict_donors()
    controls, at_home = (
        donors["status"] == "HD",
        diseased.predict_donors().query("condition == 'Healthy' and split != 'train'"),
    )
    errors = [
        abs(t["probability_condition_Asthma"][controls].mean() - at_home["probability_condition_Asthma"].mean())
        for t in (donors, plain)
    ]
    assert errors[0] < 0.07 < 0.15 < errors[1]
    assert donors["in_distribution"].all()
    assert (donors["predicted_condition"][controls] == "Healthy").mean() > 0.6
    asthma = donors["probability_condition_Asthma"]
    assert asthma[controls].max() < asthma[~controls].min()
    result = query.evaluate().targets["condition"]
    assert (result["signal"], result["held_out"], result["n_donors"]) == (True, "a new cohort", 12)
    pd.testing.assert_frame_equal(diseased.predict(), before)
    with pytest.raises(InputError, match=r"No cell has the control 'well'.*'HD'"):
        StrastiveVI.load_query_data(other_lab, diseased, control="well", **options)


def test_ages_are_calibrated_to_controls_of_known_age(trained, cohort):
    cohort.obs["age"] += 30
    cohort.obs["arm"] = np.where(cohort.obs["donor"].cat.codes % 2, "drug", "placebo")
    donors = StrastiveVI.load_query_data(cohort, trained, condition_key="arm", control="placebo").predict_donors()
    assert abs((donors["predicted_age"] - donors["age"]).mean()) < 3


def test_a_query_fits_its_own_batches_and_nothing_else(trained, cohort, tmp_path):
    cohort.X = sparse.csr_matrix(
        np.random.default_rng(0).binomial(cohort.X.toarray(), np.where(np.arange(120) % 2, 1, 0.7))
    )
    query = StrastiveVI.load_query_data(cohort, trained)
    ages, elbo = query.predict(), query.get_elbo()
    query.train(20, lr=0.03, **QUIET)
    assert query.get_elbo() > elbo + 0.5
    pd.testing.assert_frame_equal(query.predict(), ages)
    weights = query.module.state_dict()
    assert all(torch.equal(value, weights[name]) for name, value in trained.module.state_dict().items())
    query.save(tmp_path)
    assert StrastiveVI.load(tmp_path).get_elbo(cohort) == pytest.approx(query.get_elbo())
    with pytest.raises(InputError, match="'unfrozen' cannot apply"):
        StrastiveVI.load_query_data(cohort, trained, unfrozen=True)


@pytest.fixture(scope="module")
def two_sexes(simulate):
    """Every other donor is male, and five genes are on in males alone."""

    def two_sexes(**options):
        cells = simulate(**options)
        male, counts = (cells.obs["donor"].cat.codes % 2 == 1).to_numpy(), cells.X.toarray()
        counts[:, 115:] = np.random.default_rng(0).poisson(3, (cells.n_obs, 5)) * male[:, None]
        cells.X, cells.obs["sex"] = sparse.csr_matrix(counts), np.where(male, "male", "female")
        return cells

    return two_sexes


@pytest.fixture(scope="module")
def age_and_sex(two_sexes, build):
    model = build(two_sexes(), ["age", "sex"])
    model.train(15, **QUIET)
    return model


@pytest.mark.filterwarnings("ignore:5 of the model's")
def test_a_class_that_rests_on_genes_that_are_off_is_withheld(age_and_sex, two_sexes, tmp_path):
    age_and_sex.save(tmp_path)
    model, cohort = StrastiveVI.load(tmp_path), two_sexes(cohort=1, n_donors=12)
    together = model.predict_donors(cohort)
    assert together["predicted_sex"].tolist() == together["sex"].tolist()
    with pytest.warns(UserWarning, match="switched off or were not measured"):
        alone = model.predict_donors(cohort[cohort.obs["sex"] == "female"])
    assert (alone["probability_sex_male"] > 0.5).any()
    assert not (alone["predicted_sex"] == "male").any()
    assert model.predict_donors(cohort[:, 5:])["in_distribution"].all()


def test_controls_are_not_calibrated_against_their_own_labels(age_and_sex, two_sexes, diseased, disease):
    cohort = two_sexes(cohort=1, n_donors=12)
    cohort.obs["arm"] = np.where(cohort.obs["donor"].cat.codes % 4 < 2, "placebo", "drug")
    query = StrastiveVI.load_query_data(cohort, age_and_sex, condition_key="arm", control="placebo")
    pd.testing.assert_series_equal(*(m.predict(cohort)["probability_sex_male"] for m in (query, age_and_sex)))
    assert query.evaluate().targets["sex"]["signal"]
    with pytest.raises(InputError, match="must be 'Healthy' in 'condition'"):
        StrastiveVI.load_query_data(disease(cohort=1), diseased, condition_key="condition", control="Asthma")


@pytest.mark.filterwarnings("ignore:.*outside the training data")
def test_a_donor_of_one_cell_gets_no_class(diseased, other_lab):
    other_lab.obs["donor"] = other_lab.obs["patient"]
    assert diseased.predict_donors(other_lab[::80])["predicted_condition"].isna().all()


def test_ages_that_cannot_be_read_do_not_stop_prediction(trained, cohort):
    expected = trained.predict_donors(cohort).drop(columns="age")
    cohort.obs["age"] = np.where(cohort.obs["age"] > 70, "70+", cohort.obs["age"].astype(str))
    with pytest.warns(UserWarning, match="'age' is not all finite numbers"):
        pd.testing.assert_frame_equal(trained.predict_donors(cohort), expected)


def test_a_cohorts_signal_says_what_it_assumes(trained, cohort):
    assert "only if none of these donors trained the model" in str(trained.evaluate(cohort))


def test_a_held_out_donor_of_one_cell_does_not_widen_the_limit():
    misfits, counts = np.linspace(0.15, 0.25, 15), np.arange(1.0, 101)[None]
    one_cell = misfit(Sums(counts, counts[:, ::-1], np.square(counts - counts[:, ::-1])))
    assert misfit_limit(np.append(misfits, one_cell)) == misfit_limit(misfits) < 0.4


def test_a_saved_model_gives_no_verdict_until_donors_are_said_to_be_new(trained, cohort, tmp_path):
    trained.save(tmp_path)
    model = StrastiveVI.load(tmp_path)
    for cells in (trained.adata[::-1].copy(), cohort):
        evaluation = model.evaluate(cells)
        assert set(evaluation.cell_types["verdict"]) == {evaluation.targets["age"]["verdict"]} == {"undetermined"}
        assert "--new-donors" in str(evaluation)
    assert model.evaluate(cohort, new_donors=True).targets["age"]["signal"]
    assert model.evaluate(trained.adata.copy()).targets["age"]["n_donors"] == 8


def test_other_cells_of_training_donors_are_not_held_out(trained):
    others = trained.adata.copy()
    others.X.data = np.random.default_rng(0).binomial(others.X.data, 0.8)
    renamed = trained.adata[::-1].copy()
    renamed.obs["donor"] = "x" + renamed.obs["donor"].astype(str)
    for cells in (others, renamed):
        assert trained.evaluate(cells).targets["age"]["n_donors"] == 8
    assert trained.evaluate(others, new_donors=True).targets["age"]["n_donors"] == 24
    assert trained.evaluate(renamed, new_donors=True).targets["age"]["n_donors"] == 8


def test_of_several_targets_the_one_to_calibrate_must_be_certain(age_and_sex, two_sexes):
    cohort = two_sexes(cohort=1, n_donors=12)
    cohort.obs["group"] = cohort.obs.pop("sex").map({"female": "A", "male": "B"})
    options = {"condition_key": "group", "control": "A"}
    with pytest.raises(InputError, match=r"several targets .* `--target`"):
        StrastiveVI.load_query_data(cohort, age_and_sex, **options)
    assert (
        StrastiveVI.load_query_data(cohort, age_and_sex, target_key="sex", **options)
        .evaluate()
        .targets["sex"]["signal"]
    )
    query = StrastiveVI.load_query_data(cohort, age_and_sex, target_key="age", **options)
    pd.testing.assert_series_equal(*(m.predict(cohort)["probability_sex_male"] for m in (query, age_and_sex)))
