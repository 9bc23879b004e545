from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

from unbraid import InputError, StrastiveVI

SAVED = Path(__file__).parent / "saved"
FORMAT_2 = Path(__file__).parent / "format_2"
FORMAT_3 = Path(__file__).parent / "format_3"
WITH_DATA = Path(__file__).parent / "saved_with_data"


def test_a_loaded_model_gives_the_same_answers(trained, cohort, tmp_path):
    trained.save(tmp_path)
    alone = StrastiveVI.load(tmp_path)
    pd.testing.assert_frame_equal(alone.predict_donors(cohort), trained.predict_donors(cohort))
    options = {"at": {"age": 30}, "transform_batch": "batch_0_1"}
    pd.testing.assert_frame_equal(*(model.get_normalized_expression(cohort, **options) for model in (alone, trained)))
    for model in (alone, StrastiveVI.load(tmp_path, adata=cohort)):
        with pytest.raises(InputError, match="cells that the model was trained on"):
            model.evaluate()
    again = StrastiveVI.load(tmp_path, adata=trained.adata.copy())
    pd.testing.assert_frame_equal(*(m.evaluate(baselines=False, n_folds=0).cell_types for m in (again, trained)))
    again.train(1, enable_progress_bar=False)
    assert len(again.history["objective_train"]) == 41


def contents(folder):
    with safe_open(folder / "model.safetensors", framework="np") as file:
        return file.metadata()["content"], [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118


def test_a_saved_model_holds_nothing_about_one_person(trained, tmp_path):
    trained.save(tmp_path)
    text, arrays = contents(tmp_path)
    assert "donor_0" not in text
    assert "cell_0" not in text
    assert not any({24, trained.adata.n_obs} & set(array.shape) for array in arrays)


def test_a_batch_that_is_one_donor_is_saved_as_the_average(simulate, build, tmp_path):
    cells = simulate(n_donors=6)
    cells.obs["arm"] = np.where(np.arange(cells.n_obs) % 2, "drug", "placebo")
    model = build(cells, "arm", batch_key="donor")
    model.train(2, enable_progress_bar=False)
    model.save(tmp_path)
    assert "donor_0" not in contents(tmp_path)[0]
    again = StrastiveVI.load(tmp_path, adata=cells.copy())
    pd.testing.assert_frame_equal(again.predict_donors(), model.predict_donors())
    names = cells.obs["donor"].iloc[model.train_indices].unique()[:2]
    for each, alike in ((again, True), (model, False)):
        assert np.allclose(*(each.get_normalized_expression(transform_batch=name) for name in names)) == alike


def test_a_background_that_one_donor_has_is_not_saved(cells, build, tmp_path):
    donor = cells.obs["donor"].cat.codes
    cells.obs["ancestry"] = np.where(donor == 5, "Sami", np.where(donor % 2, "European", "African"))
    cells.obs["cell_type"] = (
        cells.obs["cell_type"].astype(str).mask((donor == 7) & (cells.obs["cell_type"] == "B"), "CLL")
    )
    model = build(cells, "age", ["cell_type", "ancestry"])
    model.train(1, enable_progress_bar=False)
    model.save(tmp_path)
    text = contents(tmp_path)[0]
    assert "Sami" not in text and "CLL" not in text and "European" in text
    again = StrastiveVI.load(tmp_path, adata=cells.copy())
    assert "Sami" in again.module.covariates[2].levels
    pd.testing.assert_frame_equal(again.predict_donors(), model.predict_donors())


def test_a_model_and_a_query_of_format_2_give_what_they_gave(tmp_path):
    def assert_same(table, name, **options):
        expected = pd.read_csv(FORMAT_2 / f"{name}.csv", **options)
        pd.testing.assert_frame_equal(table, expected, check_dtype=False, check_categorical=False, rtol=1e-3)

    StrastiveVI.load(FORMAT_2 / "model").save(tmp_path, save_anndata=True)
    for model in map(StrastiveVI.load, (FORMAT_2 / "model", tmp_path)):
        assert_same(model.predict_donors(), "donors")
        moved = model.get_normalized_expression(indices=range(5), at={"age": 30, "condition": "Asthma"})
        assert_same(moved, "moved", index_col=0)
    query, new = StrastiveVI.load(FORMAT_2 / "query"), ad.read_h5ad(FORMAT_2 / "new.h5ad")
    assert_same(query.predict_donors(new), "query_donors")
    assert_same(query.get_normalized_expression(new, indices=range(5)), "query_decoded", index_col=0)


def test_a_model_of_format_3_decodes_as_before():
    cells = ad.AnnData(pd.read_csv(FORMAT_3 / "counts.csv", index_col=0))
    types = ["B", "NK", "T", "monocyte"]
    moved = StrastiveVI.load(FORMAT_3).get_normalized_expression(cells, at={"age": 80}, cell_types=types)
    np.testing.assert_allclose(moved, pd.read_csv(FORMAT_3 / "moved.csv", index_col=0), rtol=1e-3)


def test_a_model_saved_by_the_first_release_predicts_as_before():
    expected = pd.read_csv(SAVED / "expected.csv", index_col=0)
    counts = pd.read_csv(SAVED / "counts.csv", index_col=0)
    predicted = StrastiveVI.load(SAVED).predict(ad.AnnData(counts))
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, check_categorical=False, rtol=1e-4)


def test_a_model_of_format_1_keeps_its_folds_cells_and_steps(tmp_path):
    cells, model = ad.read_h5ad(WITH_DATA / "adata.h5ad"), StrastiveVI.load(WITH_DATA)
    expected = pd.read_csv(WITH_DATA / "out_of_fold.csv")
    pd.testing.assert_frame_equal(
        model.predict_donors(out_of_fold=True), expected, check_dtype=False, check_categorical=False, rtol=1e-4
    )
    moved = model.get_normalized_expression(indices=range(5), at={"age": 30, "sex": "male"})
    np.testing.assert_allclose(moved, pd.read_csv(WITH_DATA / "moved.csv", index_col=0), rtol=1e-3)
    assert model.evaluate().targets["age"]["held_out"] == "every donor, in folds"
    assert model.predict_donors(cells[::-1].copy())["in_distribution"].all()

    alone = StrastiveVI.load(WITH_DATA, adata=cells[::-2].copy())
    with pytest.warns(UserWarning, match="cannot tell whether new donors resemble"):
        donors = alone.predict_donors()
    assert donors["split"].tolist() == expected["split"].tolist()
    assert donors["in_distribution"].isna().all()
    assert donors["predicted_sex"].notna().all()
    alone.save(tmp_path)
    assert not any(cells.n_obs in array.shape for array in contents(tmp_path)[1])
    model = StrastiveVI.load(tmp_path, adata=cells)
    model.train(1, enable_progress_bar=False)
    assert len(model.rank_genes(max_cells=10)) > 0
