import numpy as np
import pytest
import torch
from scvi.train import SaveCheckpoint

import unbraid as ub


@pytest.fixture
def adata(combine, bulk, reference):
    bulk.obs["age"], bulk.obs["batch"] = np.arange(24.0) // 2, np.arange(24) % 3
    adata = combine(bulk, reference)
    ub.BuDDI.setup_anndata(
        adata,
        "condition",
        "control",
        "subject",
        categorical_covariate_keys=["batch"],
        continuous_covariate_keys=["age"],
    )
    return adata


def test_the_design_is_registered_and_read_from_the_fields(adata):
    model = ub.BuDDI(adata)
    fields = {"condition", "subject", "proportions", "extra_categorical_covs", "extra_continuous_covs"}
    assert fields <= set(model.adata_manager.data_registry)
    assert model._study().design.matrix.shape == (24, 5)


def test_a_subclass_loss_is_what_trains(adata):
    class Module(ub.buddi.BuDDIModule):
        def loss(self, *outputs):
            output = super().loss(*outputs)
            return type(output)(
                loss=output.loss + 100 * self.log_scale["design"] ** 2,
                n_obs_minibatch=1,
                reconstruction_loss=output.reconstruction_loss,
            )

    class Model(ub.BuDDI):
        _module_cls = Module

    Model.setup_anndata(adata, "condition", "control", "subject")
    model = Model(adata)
    model.train(4, enable_progress_bar=False)
    assert abs(model.module.log_scale["design"].item()) < 0.1


def test_scvi_tools_trainer_options_work(adata, tmp_path):
    model, saver = ub.BuDDI(adata), SaveCheckpoint(dirpath=tmp_path, every_n_epochs=4)
    model.train(
        4,
        early_stopping=True,
        enable_checkpointing=True,
        gradient_clip_val=10.0,
        callbacks=[saver],
        enable_progress_bar=False,
    )
    saved = ub.BuDDI.load(saver.best_model_path)
    assert list(saved.get_responders().query("responded == 'yes'")["cell_type"]) == ["Monocytes"]


def test_training_uses_every_bulk_sample_and_improves_on_held_out_data(model, dense):
    for trained, term in ((model, "validation_loss"), (dense, "proportions_validation")):
        assert set(range(24)) <= set(trained.train_indices)
        error = trained.history[term].iloc[:, 0]
        assert error.iloc[-1] < error.iloc[0]
        assert len(trained.history["loss_train"]) == len(error)
    assert set(dense.adata.obs["unbraid_split"].iloc[dense.validation_indices]) == {"validation"}


@pytest.mark.parametrize("name", ["model", "dense"])
def test_each_space_knows_its_own_source(request, name):
    model = request.getfixturevalue(name)
    adata = model.adata.copy()
    model.annotate(adata)
    f1 = ub.tl.source_f1(adata, {"technology": "unbraid_technology", "perturbation": "condition"}, n_repeats=5)
    assert f1.loc["technology", "technology"] > 0.9
    assert f1.loc["perturbation", "perturbation"] > 0.9


def test_without_a_perturbation_space_there_are_no_responses(fit, bulk, reference):
    model = fit(bulk, reference, model={"perturbation_space": False})
    with pytest.raises(ub.InputError, match="spaces are 'sample', 'technology', 'slack'"):
        model.get_latent_representation(space="perturbation")
    with pytest.raises(ub.InputError, match="compares no conditions"):
        model.differential_expression()


def test_training_leaves_the_callers_random_state_and_folder_alone(fit, bulk, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    fit(bulk, reference, design={}, train={"batch_size": 95})
    assert torch.equal(state, torch.get_rng_state())
    assert not list(tmp_path.iterdir())
