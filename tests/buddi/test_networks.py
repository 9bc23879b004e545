import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scvi.train import SaveCheckpoint

import unbraid as ub
from unbraid.buddi.mixture._gaussian import blur, gram, integrate
from unbraid.buddi.mixture._module import _errors_of_response
from unbraid.buddi.mixture._prior import Evidence, components, default_groups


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


def test_integration_agrees_with_the_full_covariance():
    generator = torch.Generator().manual_seed(0)
    columns, precision = torch.randn(1, 7, 3, generator=generator), torch.linspace(0.5, 2, 7)
    units, subjects = torch.tensor([0, 0, 1, 2, 3, 3, 4]), torch.tensor([0, 0, 0, 1, 2, 2, 2])
    matrix, log_determinant = gram(
        columns, precision[None], [units, torch.tensor([0, 0, 1, 2, 2])], torch.tensor([[0.5, 2.0]])
    )
    integral = integrate(matrix, torch.tensor([[1.0, 3.0]]))
    design, data = columns[0, :, :2], columns[0, :, 2]
    covariance = (1 / precision).diag() + 0.25 * (units[:, None] == units) + 4 * (subjects[:, None] == subjects)
    covariance += design * torch.tensor([1, 9]) @ design.T
    assert float(integral.gram) == pytest.approx(float(data @ covariance.inverse() @ data), rel=1e-4)
    assert float(log_determinant + integral.log_determinant) == pytest.approx(float(covariance.logdet()), rel=1e-4)


@pytest.mark.parametrize("response", [-1.3, 2.1, 3.4])
def test_a_response_between_two_sizes_stays_in_its_type_however_precise_the_data(response):
    generator = torch.Generator().manual_seed(0)
    fractions = (torch.tensor([0.0, 0.5, 1.0]) + torch.randn(2000, 3, generator=generator) / 10).softmax(1)
    data = (fractions[:, 0] * math.expm1(response)).log1p() + torch.randn(2000, generator=generator) / 50
    columns, one = torch.column_stack([fractions, data]).double() * 50, torch.ones(1)
    evidence = Evidence(
        (columns.T @ columns)[None], fractions.mean(0)[None], torch.zeros(1, 3), one, one, 2000 * one, one
    )
    errors = _errors_of_response(0 * one, data.mean()[None], evidence.fractions)[:, 1:]
    evidence = replace(evidence, gram=blur(evidence.gram, errors).gram)
    alone, together = (components(evidence, groups) for groups in default_groups(3, "cpu"))
    assert alone.log_likelihood[0, 0].max() > together.log_likelihood.max()
    assert float(alone.mean[0, 0, alone.log_likelihood[0, 0].argmax()]) == pytest.approx(response, abs=0.1)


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
                loss=output.loss + 100 * self.log_scale["df"] ** 2,
                n_obs_minibatch=1,
                reconstruction_loss=output.reconstruction_loss,
            )

    class Model(ub.BuDDI):
        _module_cls = Module

    Model.setup_anndata(adata, "condition", "control", "subject")
    model = Model(adata)
    model.train(4, enable_progress_bar=False)
    assert abs(model.module.log_scale["df"].item()) < 0.1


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
        assert error.iloc[-1] < error.iloc[1]
        assert len(trained.history["loss_bulk"]) == len(trained.history["loss_train"]) == len(error)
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
