"""The paper's VAE: its loss, its steps, its simulated responses, and its way from files to a report."""

from dataclasses import replace
from functools import partialmethod

import numpy as np
import pandas as pd
import pytest
import torch

import unbraid as ub
from unbraid.buddi.vae._batches import DenseBatches
from unbraid.buddi.vae._rows import predictor_noise
from unbraid.buddi.vae._simulation import Simulation
from unbraid.cli import main

SMALL = {"decoder": "dense", "n_hidden": 16, "n_latent": 4}


def test_the_terms_have_the_authors_weights():
    module = ub.buddi.DenseModule(3, 2, {"technology": 2}, n_hidden=4, n_latent=1, n_decoded=10)
    zero = torch.zeros(1, 1)
    spaces = {"sample": (zero, zero), "technology": (zero, zero), "slack": (zero, zero)}
    unknown = torch.tensor([-1])
    batch = {"target": torch.zeros(1, 10), "sample": unknown, "technology": unknown}
    batch["sample_classifier"] = torch.nn.Linear(1, 2)

    def loss(error=0.0, **moved):
        outputs = {"posteriors": spaces | moved, "codes": dict.fromkeys(spaces, zero)}
        return float(module.loss(batch, outputs, {"mean": torch.full((1, 10), error)}).loss.detach())

    # Their code has 500 × the mean squared error + 2 β KL, and a mean of 1 has a KL divergence of 1/2.
    unit = loss(error=1.0) / 500
    assert loss(sample=(zero + 1, zero)) / unit == pytest.approx(100)
    assert loss(slack=(zero + 1, zero)) / unit == pytest.approx(0.1)


def test_batches_alternate_and_the_predictor_learns_only_from_known_proportions(dense):
    module = ub.BuDDI(dense.adata, **SMALL).module
    batches = iter(DenseBatches(dense._study(), dense._decoder.decoded_genes, 16).train_dataloader())
    supervised, unsupervised = (next(batches) | {"sample_classifier": torch.nn.Linear(4, 16)} for _ in range(2))
    assert (supervised["technology"] == 0).all() and (unsupervised["technology"] == 1).all()
    module(unsupervised)[2].loss.backward()
    assert all(weight.grad is None for weight in module.predictor.parameters())
    assert all(weight.grad is not None for weight in module.encoders.parameters())
    module(supervised)[2].loss.backward()
    assert all(weight.grad.abs().sum() > 0 for weight in module.predictor.parameters())


def test_the_predictor_relies_less_on_genes_that_respond(dense, bulk):
    noise = predictor_noise(dense._study(), np.arange(bulk.n_vars)).numpy()
    responds = (bulk.varm["true_log2fc"]["Monocytes"] != 0).to_numpy()
    assert np.median(noise[responds]) > 1.5 * np.median(noise[~responds])


def test_the_noise_of_a_huge_response_leaves_the_loss_finite(dense):
    batches = DenseBatches(dense._study(), dense._decoder.decoded_genes, 16)
    batches.read_genes[0] = 0  # The reference never measured it, so it is zero in the pseudobulks.
    batches.noise_sd[:] = 1000
    batch = batches.supervised(batches.known_rows) | {"sample_classifier": torch.nn.Linear(16, 16)}
    assert dense.module(batch)[2].loss.isfinite()


def test_it_ranks_all_expressed_genes_but_claims_no_error_rate(dense, bulk):
    assert dense.get_proportions()["T cells"].corr(bulk.obsm["true_proportions"]["T cells"]) > 0.8
    own = dense.differential_expression().query("cell_type == 'Monocytes'").set_index("gene")
    assert own["log2fc"].corr(bulk.varm["true_log2fc"]["Monocytes"]) > 0.7
    assert len(own) > 2 * dense.adata.var["selected"].sum()
    assert set(own.index) == set(bulk.var_names) - set(dense.get_dropped_genes()["gene"])
    assert own["q"].isna().all()
    with pytest.raises(ub.InputError, match="no measure of uncertainty"):
        dense.get_responders()


def test_a_model_that_learned_nothing_finds_no_response(fit, bulk, reference):
    model = fit(bulk, reference, model=SMALL, train={"max_epochs": 1, "lr": 0})
    assert model.differential_expression()["log2fc"].abs().max() < 0.05


@pytest.mark.parametrize(
    ("design", "expected"),
    [
        ({"condition_key": "arm", "control": "a", "contrasts": [("c", "b")]}, {"b": 1, "c": 3, "c vs b": 2}),
        (
            {"condition_key": "condition", "control": "control", "interaction_key": "site"},
            {"treated": 1, "treated x y": 2},
        ),
    ],
)
def test_each_contrast_compares_the_right_conditions(combine, bulk, reference, design, expected, monkeypatch):
    """The first gene's log2 CPM is set to be 10, 11 and 13 in the three classes of the perturbation space."""
    bulk.obs["site"] = np.where(bulk.obs["subject"].factorize()[0] % 2, "y", "x")
    bulk.obs["arm"] = np.where(bulk.obs["condition"] == "control", "a", bulk.obs["site"].map({"x": "b", "y": "c"}))
    adata = combine(bulk, reference, n_pseudobulks=10)
    ub.BuDDI.setup_anndata(adata, **design)
    model = ub.BuDDI(adata, **SMALL)

    def profiles(self, condition):
        return torch.tensor([2.0 ** [10, 11, 13][condition] - 1, 5, 5]).expand(4, -1)

    monkeypatch.setattr(Simulation, "pure_profiles", profiles)
    table = Simulation(model.module, model._study(), {}, 0).responses(pd.Index(["moved", "still", "also still"]))
    assert table.query("gene == 'moved'").groupby("contrast")["log2fc"].mean().to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("paired", [True, False])
def test_a_conditions_sample_codes_come_from_its_own_subjects(dense, paired):
    """Only the sample codes differ here, and they follow the condition."""
    study = dense._study()
    if not paired:
        study = replace(study, labels=study.labels | {"sample": np.arange(len(study.names))})
    still = torch.zeros(len(study.names), 16)
    posteriors = dict.fromkeys(dense.module.encoders, (still, still - 30))
    posteriors["sample"] = (still + torch.tensor(study.effects).float(), still - 30)
    largest = np.abs(Simulation(dense.module, study, posteriors, 0).effects()).max()
    assert largest < 1e-3 if paired else largest > 0.05


def test_a_subclassed_module_and_plan_are_what_trains(dense, tmp_path):
    steps = []

    class Module(ub.buddi.DenseModule):
        def reconstruction_loss(self, cpm, decoded):
            return decoded.sum(1)

    class Plan(ub.buddi.DensePlan):
        def training_step(self, batch, batch_idx):
            steps.append("proportions" in batch)
            return super().training_step(batch, batch_idx)

    class Model(ub.BuDDI):
        _module_cls = Module
        _training_plan_cls = Plan

    adata = dense.adata.copy()
    Model.setup_anndata(adata, "condition", "control", "subject")
    model = Model(adata, **SMALL)
    model.train(1, lr=0.05, enable_progress_bar=False)
    assert steps == [True, False] * 25
    assert model.compose("T cells").iloc[0].sum() < 0.5 * dense.compose("T cells").iloc[0].sum()
    model.save(tmp_path)
    assert isinstance(Model.load(tmp_path).module, Module)


def test_covariates_are_not_ignored_in_silence(dense):
    adata = dense.adata.copy()
    adata.obs["age"] = np.arange(adata.n_obs) // 2
    ub.BuDDI.setup_anndata(adata, "condition", "control", continuous_covariate_keys=["age"])
    with pytest.warns(UserWarning, match="does not adjust for covariates"):
        ub.BuDDI(adata, **SMALL)


def test_a_rare_class_cannot_be_predicted_by_chance():
    obs = pd.DataFrame({"condition": ["treated"] * 4 + ["control"] * 96}, index=list(map(str, range(100))))
    adata = ub.simulate.cohort(n_subjects=50, n_genes=50, n_cells=50)[0]
    adata.obs = obs
    adata.obsm = {"X_proportions": pd.DataFrame({"T cells": 1.0}, obs.index)}
    adata.uns["buddi"] = {"cell_types": ["T cells"], "shares_of": "cells"}
    assert ub.tl.source_f1(adata, {"perturbation": "condition"}).iloc[0, 0] < 0.5


@pytest.fixture
def command(bulk, reference, tmp_path):
    bulk.to_df().T.to_csv(tmp_path / "counts.csv")
    bulk.obs.to_csv(tmp_path / "samples.csv")
    reference.write_h5ad(tmp_path / "cells.h5ad")
    files = {"--bulk": "counts.csv", "--samples": "samples.csv", "--reference": "cells.h5ad", "--out": "results"}
    paths = [part for option, name in files.items() for part in (option, str(tmp_path / name))]
    return ["deconvolve", *paths, "--donor", "donor", "--condition", "condition", "--control", "control"]


def test_the_command_goes_from_files_to_a_report(command, bulk, tmp_path, monkeypatch, open_report):
    monkeypatch.setattr(ub.BuDDI, "train", partialmethod(ub.BuDDI.train, max_epochs=3))
    main([*command, "--subject", "subject", "--decoder", "dense"])
    results = tmp_path / "results"
    responses = pd.read_csv(results / "responses.csv").query("cell_type == 'Monocytes'").set_index("gene")
    assert responses["log2fc"].corr(bulk.varm["true_log2fc"]["Monocytes"]) > 0.5
    assert not (results / "cell_types.csv").exists()
    page = open_report(results / "report.html")
    assert "no intervals, q-values or verdicts" in page.inner_text("#answer")
    assert page.locator("#f1 th").all_inner_texts() == ["space", "sample", "perturbation", "technology", "main type"]
    assert page.locator("#f1 tbody tr").count() == 5
    assert page.locator("img[alt^='The first two principal components']").count() == 1


def test_the_command_refuses_what_the_vae_would_ignore(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*command, "--decoder", "dense", "--adjust", "dose"])
    assert "cannot use `--adjust`" in f"{stop.value} {capsys.readouterr().err}"
    without_sheet = [*command[:3], *command[5:]]
    with pytest.raises(SystemExit) as stop:
        main([*without_sheet, "--decoder", "dense", "--reference-condition"])
    assert "cannot score them" in f"{stop.value} {capsys.readouterr().err}"


def test_a_model_without_its_data_has_a_report(dense, bulk, tmp_path):
    dense.save(tmp_path / "model")
    path = ub.report.deconvolution(ub.BuDDI.load(tmp_path / "model"), bulk, tmp_path / "report.html")
    assert "F1 scores of naive Bayes" in path.read_text(encoding="utf-8")
