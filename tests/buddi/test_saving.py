import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import unbraid as ub
from unbraid._runtime import _saving

FIXTURE = Path(__file__).parent / "saved"


@pytest.mark.parametrize("name", ["model", "dense"])
def test_a_reloaded_model_gives_the_same_answers(request, name, bulk, tmp_path):
    model = request.getfixturevalue(name)
    model.save(tmp_path / "model")
    alone, with_data = ub.BuDDI.load(tmp_path / "model"), ub.BuDDI.load(tmp_path / "model", model.adata.copy())
    for loaded, answer in (
        (alone, lambda m: m.get_proportions(bulk)),
        (alone, lambda m: m.differential_expression()),
        (alone, lambda m: m.compose({"B cells": 1, "T cells": 2}, condition="treated")),
        (alone, lambda m: pd.DataFrame(m.get_latent_representation(bulk, space="sample"))),
        (alone, lambda m: m.history["loss_train"].astype(float)),
        (with_data, lambda m: m.get_proportions()),
        (with_data, lambda m: m.compose({"B cells": 1, "T cells": 2}, sample="sample4")),
    ):
        pd.testing.assert_frame_equal(answer(loaded), answer(model), check_exact=True)
    with pytest.raises(ub.InputError, match="needs the training data"):
        alone.train()
    alone.view_anndata_setup()


@pytest.mark.parametrize("name", ["model", "dense"])
def test_a_saved_model_holds_nothing_about_one_person(request, name, tmp_path):
    request.getfixturevalue(name).save(tmp_path)
    assert not re.search(rb"(subject|sample|donor)\d", (tmp_path / "model.safetensors").read_bytes())
    loaded = ub.BuDDI.load(tmp_path)
    # Nothing is as long as the 24 samples, or as the 12 subjects and 4 donors.
    assert not [key for key, weight in loaded.module.state_dict().items() if {24, 16} & set(weight.shape[:1])]
    for ask in (loaded.get_proportions, loaded.get_cell_type_expression):
        with pytest.raises(ub.InputError, match="no results for its training samples"):
            ask()


def test_one_patients_own_programme_is_not_saved(fit, bulk, reference):
    own = np.random.default_rng(0).normal(0, 0.7, bulk.n_vars)
    bulk.X[bulk.obs["subject"] == "subject3"] *= np.exp(own)
    loadings = pd.DataFrame(fit(bulk, reference).module.loadings.numpy())
    assert loadings.loc[:, loadings.any()].corrwith(pd.Series(own)).abs().max() < 0.5


def test_a_model_saved_with_its_data_can_rehearse(model, bulk, tmp_path):
    model.save(tmp_path, save_anndata=True)
    assert ub.BuDDI.load(tmp_path).rehearse(["T cells"]).iloc[0]["responded"] == "yes"
    with pytest.raises(ub.InputError, match="not this model's training data"):
        ub.BuDDI.load(tmp_path, bulk[:5].copy())


def test_a_model_of_format_1_opens_whole():
    model = ub.BuDDI.load(FIXTURE)
    bulk = ub.io.read_bulk(FIXTURE / "counts.csv")
    expected = pd.read_csv(FIXTURE / "proportions.csv", index_col=0)
    np.testing.assert_allclose(model.get_proportions(), expected, atol=1e-5)
    np.testing.assert_allclose(model.get_proportions(bulk), expected, atol=0.01)
    responses = pd.read_csv(FIXTURE / "responses.csv")
    np.testing.assert_allclose(model.differential_expression()[["log2fc", "q"]], responses, atol=1e-3)
    control, treated = (model.compose("Monocytes", condition=level).iloc[0] for level in ("control", "treated"))
    np.testing.assert_allclose(
        np.log2(treated / control), responses["log2fc"][bulk.n_vars : 2 * bulk.n_vars], atol=2e-3
    )
    assert list(model.get_responders().query("responded == 'yes'")["cell_type"]) == ["Monocytes"]
    assert len(model.differential_bulk_expression()) == bulk.n_vars


def test_a_newer_format_is_refused(tmp_path):
    with safe_open(FIXTURE / "model.safetensors", "pt") as file:
        header = file.metadata() | {"format_version": "99", "unbraid_version": "7.0"}
    save_file(load_file(FIXTURE / "model.safetensors"), tmp_path / "model.safetensors", header)
    with pytest.raises(ub.InputError, match=r"format 99, from unbraid 7\.0.*upgrade"):
        ub.BuDDI.load(tmp_path)


def test_files_that_are_not_this_model_are_refused(tmp_path):
    with pytest.raises(ub.InputError, match="not a saved unbraid model"):
        ub.BuDDI.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((FIXTURE / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(ub.InputError, match="damaged"):
        ub.BuDDI.load(tmp_path)
    with pytest.raises(ub.InputError, match=r"BuDDI\.load"):
        ub.StrastiveVI.load(FIXTURE)


def test_an_earlier_model_survives_a_refused_or_failed_save(model, dense, tmp_path, monkeypatch):
    model.save(tmp_path)
    with pytest.raises(ub.InputError, match="already holds files"):
        dense.save(tmp_path)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(_saving.os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        dense.save(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    pd.testing.assert_frame_equal(ub.BuDDI.load(tmp_path).get_responders(), model.get_responders())


def test_a_dense_model_of_format_1_opens_whole():
    model, bulk = ub.BuDDI.load(FIXTURE / "dense"), ub.io.read_bulk(FIXTURE / "counts.csv")
    expected = pd.read_csv(FIXTURE / "dense" / "proportions.csv", index_col=0)
    for found in (model.get_proportions(), model.get_proportions(bulk)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    composed = model.compose("Monocytes", sample="sample2").iloc[0].dropna()
    np.testing.assert_allclose(composed, pd.read_csv(FIXTURE / "dense" / "composed.csv")["cpm"], rtol=1e-4)


def test_a_model_of_format_1_composes_its_samples_as_it_did():
    composed = ub.BuDDI.load(FIXTURE).compose("Monocytes", sample="sample2").iloc[0]
    np.testing.assert_allclose(composed, pd.read_csv(FIXTURE / "composed.csv")["cpm"], rtol=1e-4)


def test_a_covariate_that_names_people_is_not_saved(fit, bulk, reference, tmp_path):
    design = {"condition_key": "condition", "control": "control", "categorical_covariate_keys": ["subject"]}
    model = fit(bulk, reference, design=design)
    model.save(tmp_path)
    assert not re.search(rb"subject\d", (tmp_path / "model.safetensors").read_bytes())
    assert model.module.loadings[:, -11:].any(0).sum() == 0
    assert list(model.get_responders().query("responded == 'yes'")["cell_type"]) == ["Monocytes"]
