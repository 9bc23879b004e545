from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid import InputError, StrastiveVI

SAVED = Path(__file__).parent / "saved"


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
    cohort.X = cohort.X.toarray() * kept.to_numpy()
    assert abs(partial.mean() - whole.mean()) < 2 < abs(trained.predict(cohort)["predicted_age"].mean() - whole.mean())
    with pytest.raises(InputError, match="only 60 of the model's 120"):
        trained.predict(cohort[:, :60])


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


def test_a_loaded_model_gives_the_same_answers(trained, cohort, tmp_path):
    trained.save(tmp_path)
    alone = StrastiveVI.load(tmp_path)
    pd.testing.assert_frame_equal(alone.predict_donors(cohort), trained.predict_donors(cohort))
    options = {"at": {"age": 30}, "transform_batch": "batch_0_1"}
    pd.testing.assert_frame_equal(
        alone.get_normalized_expression(cohort, **options), trained.get_normalized_expression(cohort, **options)
    )
    for model in (alone, StrastiveVI.load(tmp_path, adata=cohort)):
        with pytest.raises(InputError, match="cells that the model was trained on"):
            model.evaluate()
    again = StrastiveVI.load(tmp_path, adata=trained.adata.copy())
    assert again.evaluate(baselines=False).targets == trained.evaluate(baselines=False).targets
    again.train(1, enable_progress_bar=False)
    assert len(again.history["objective_train"]) == 51


def test_a_model_saved_by_the_first_release_still_loads():
    expected = pd.read_csv(SAVED / "expected.csv", index_col=0)
    counts = pd.read_csv(SAVED / "counts.csv", index_col=0)
    predicted = StrastiveVI.load(SAVED).predict(ad.AnnData(counts))
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, check_categorical=False, rtol=1e-4)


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
