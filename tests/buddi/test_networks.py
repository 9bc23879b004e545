import numpy as np
import pytest
import torch

import unbraid as ub
from unbraid.buddi._splitter import BuDDISplitter


@pytest.mark.parametrize("decoder", ["mixture", "dense"])
def test_the_predictor_takes_no_gradient_from_bulk(combine, bulk, reference, decoder):
    adata = combine(bulk, reference)
    ub.BuDDI.setup_anndata(adata, "condition", "control")
    model = ub.BuDDI(adata, decoder=decoder, n_hidden=16)
    supervised, unsupervised = next(iter(BuDDISplitter(model._study(), 16).train_dataloader()))
    model.module(unsupervised)[2].loss.backward()
    assert all(weight.grad is None for weight in model.module.predictor.parameters())
    assert all(weight.grad is not None for weight in model.module.encoders.parameters())
    model.module(supervised)[2].loss.backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.module.predictor.parameters())


def test_training_uses_every_bulk_sample_and_validates_on_held_out_cells(model):
    obs = model.adata.obs
    assert set(np.flatnonzero(obs["unbraid_technology"] == "bulk")) <= set(model.train_indices)
    assert set(obs["unbraid_split"].iloc[model.validation_indices]) == {"validation"}
    error = model.history["proportions_validation"].iloc[:, 0]
    assert error.iloc[-1] < error.iloc[0] / 5
    assert len(model.history["loss_bulk"]) == len(error) == 25


@pytest.mark.parametrize("name", ["model", "dense"])
def test_each_space_knows_its_own_source(request, name):
    model = request.getfixturevalue(name)
    adata = model.adata.copy()
    model.annotate(adata)
    f1 = ub.tl.source_f1(adata, {"technology": "unbraid_technology", "perturbation": "condition"}, n_repeats=5)
    assert f1.loc["technology", "technology"] > 0.9
    assert f1.loc["perturbation", "perturbation"] > 0.9


def test_the_dense_decoder_ranks_genes_but_claims_no_error_rate(dense, bulk):
    assert dense.get_proportions()["T cells"].corr(bulk.obsm["true_proportions"]["T cells"]) > 0.8
    own = dense.differential_expression().query("cell_type == 'Monocytes'").set_index("gene")
    assert own["log2fc"].corr(bulk.varm["true_log2fc"]["Monocytes"]) > 0.3
    assert own["q"].isna().all()
    with pytest.raises(ub.InputError, match="no measure of doubt"):
        dense.get_responders()


def test_without_a_perturbation_space_there_are_no_responses(fit, bulk, reference):
    model = fit(bulk, reference, model={"perturbation_space": False})
    with pytest.raises(ub.InputError, match="spaces are 'sample', 'technology', 'slack'"):
        model.get_latent_representation(space="perturbation")
    with pytest.raises(ub.InputError, match="compares no conditions"):
        model.differential_expression()


def test_training_leaves_the_callers_random_state_and_folder_alone(fit, bulk, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    fit(bulk, reference, design={}, train={"batch_size": 95})  # The 96 training pseudobulks would leave one over.
    assert torch.equal(state, torch.get_rng_state())
    assert not list(tmp_path.iterdir())
