"""Saving and training as both models use them, on a model of one weight."""

import os
import signal
import sys
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData, read_h5ad
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from scipy import sparse
from scvi.data import AnnDataManager, fields
from scvi.model.base import BaseModelClass
from scvi.train import SaveCheckpoint

from unbraid import InputError
from unbraid._runtime._devices import choose_accelerator
from unbraid._runtime._digest import digest
from unbraid._runtime._saving import SafeSaving
from unbraid._runtime._training import fit, seeded


class Plan(LightningModule):
    """Raises the weight by 1 an epoch. The validation loss is lowest at 2."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def training_step(self, batch):
        return -self.module.weight.sum()

    def on_train_epoch_end(self):
        self.log("validation_loss", (self.module.weight.sum() - 2).abs())


class Data(LightningDataModule):
    def train_dataloader(self):
        return torch.zeros(1, 1)


class Toy(SafeSaving):
    _personal_fields = ("donor",)

    def __init__(self, adata=None, registry=None):
        BaseModelClass.__init__(self, adata, registry)
        with seeded(0):
            self.module = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.module.weight)

    @classmethod
    def setup_anndata(cls, adata):
        manager = AnnDataManager([fields.CategoricalObsField("donor", "donor")], cls._get_setup_method_args(**locals()))
        manager.register_fields(adata)
        cls.register_manager(manager)

    def train(self, **options):
        fit(self, Plan(self.module), Data(), max_epochs=5, seed=0, run={}, **{"enable_progress_bar": False} | options)
        return self.module.weight.item()

    def _saved_state(self):
        return {"table": np.arange(1.0, 5000)}

    @classmethod
    def _from_saved_state(cls, state, registry, adata):
        if adata is not None:
            cls.setup_anndata(adata)
        return cls(adata, registry)


@pytest.fixture
def toy():
    adata = AnnData(np.ones((6, 2)), pd.DataFrame({"donor": ["Ann", "Bob"] * 3}, list("abcdef")))
    Toy.setup_anndata(adata)
    return Toy(adata)


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def test_a_log_gets_one_line_for_a_step(toy, capsys):
    toy.train(enable_progress_bar=True)
    assert tuple(capsys.readouterr()) == ("", "Training...\n")
    toy.train(enable_progress_bar=False)
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_terminal_gets_one_bar_for_a_step(toy, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("unbraid._runtime._progress._DELAY_SECONDS", 0)
    toy.train(enable_progress_bar=True)
    (line,) = capsys.readouterr().err.rstrip("\n").split("\n")
    assert line.rpartition("\r")[2].startswith("Training: 100%")


def test_a_zeroed_block_is_found(toy, tmp_path):
    toy.save(tmp_path)
    data = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(data[:-9000] + bytes(4096) + data[-9000 + 4096 :])
    with pytest.raises(InputError, match=r"damaged.*checksum"):
        Toy.load(tmp_path)


def test_the_registry_names_nobody_and_can_be_viewed_without_data(toy, tmp_path, capsys):
    toy.save(tmp_path)
    assert b'Ann\\"' not in (tmp_path / "model.safetensors").read_bytes()
    assert list(toy.get_state_registry("donor").categorical_mapping) == ["Ann", "Bob"]
    Toy.load(tmp_path).view_anndata_setup()
    assert "n_donor" in capsys.readouterr().out


def test_overwriting_a_save_removes_its_data_but_no_other_save(toy, tmp_path):
    toy.save(tmp_path, save_anndata=True)
    toy.save(tmp_path, prefix="b_", overwrite=True)
    toy.save(tmp_path, overwrite=True)
    assert names(tmp_path) == ["b_model.safetensors", "model.safetensors"]


def test_saving_again_keeps_the_data_that_the_model_was_loaded_with(toy, tmp_path):
    toy.save(tmp_path, save_anndata=True)
    loaded = Toy.load(tmp_path)
    for save_anndata in (False, True, True, False):
        loaded.save(tmp_path, overwrite=True, save_anndata=save_anndata)
        assert list(Toy.load(tmp_path).adata.obs_names) == list("abcdef")


@pytest.mark.parametrize("name", ["adata.h5ad", "model.safetensors"])
def test_saving_does_not_replace_the_users_file(toy, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="no record"):
        toy.save(tmp_path, overwrite=True, save_anndata=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_end"])
def test_sigterm_in_training_is_a_failure(toy, hook):
    with pytest.raises(SystemExit) as exit:
        toy.train(callbacks=[LambdaCallback(**{hook: lambda *_: os.kill(os.getpid(), signal.SIGTERM)})])
    assert exit.value.code == 143
    assert not toy.is_trained


def test_a_slurm_job_of_several_tasks_trains_and_loads(toy, tmp_path, monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert toy.train() == 5
    toy.save(tmp_path)
    assert Toy.load(tmp_path).module.weight.item() == 5


def test_a_gpu_that_cannot_start_leaves_the_cpu(toy, monkeypatch):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "_lazy_init", old_driver)
    with pytest.warns(UserWarning, match="so the CPU is used.*too old"):
        assert toy.train() == 5
    with pytest.raises(InputError, match=r"too old.*--accelerator cpu"):
        toy.train(accelerator="gpu")


@pytest.mark.parametrize("accelerator", ["mps", "gpu"])
def test_on_a_mac_a_model_in_double_precision_runs_on_the_cpu(toy, tmp_path, monkeypatch, accelerator):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="--accelerator cpu"):
        toy.train(accelerator=accelerator)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_accelerator(accelerator, toy.module) == "mps"
    monkeypatch.setattr(torch.nn.Linear, "needs_float64", True, raising=False)
    with pytest.warns(UserWarning, match="double precision.*CPU is used"):
        assert toy.train(accelerator=accelerator) == 5
    toy.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="double precision.*CPU is used"):
        assert Toy.load(tmp_path / "model", accelerator=accelerator).module.weight.device.type == "cpu"


def test_the_data_are_saved_with_anndatas_options(toy, tmp_path):
    toy.adata.X = sparse.csr_matrix(toy.adata.X)
    toy.save(tmp_path, save_anndata=True, as_dense=["X"], compression="gzip")
    np.testing.assert_array_equal(Toy.load(tmp_path).adata.X, toy.adata.X.toarray(), strict=True)


def test_gradients_are_clipped_and_training_stops_early(toy):
    assert toy.train(gradient_clip_val=0.1) == pytest.approx(0.5, abs=1e-4)
    torch.nn.init.zeros_(toy.module.weight)
    assert toy.train(early_stopping=True, early_stopping_patience=2) == 4


def test_scvi_checkpoints_are_saved_models_and_the_best_is_loaded(toy, tmp_path):
    callback = SaveCheckpoint(tmp_path, load_best_on_end=True)
    assert toy.train(callbacks=[callback], finish=lambda: None) == 2
    best = Toy.load(callback.best_model_path)
    assert (best.module.weight.item(), best.is_trained) == (2, True)


def test_checkpointing_can_be_switched_on_or_left_to_lightning(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("scvi.settings._logging_dir", tmp_path / "log")
    toy.train(enable_checkpointing=True)
    assert len(list(tmp_path.glob("log/*/*/model.safetensors"))) == 1
    toy.train(callbacks=[ModelCheckpoint(tmp_path / "plain")], check_val_every_n_epoch=1)
    assert len(list(tmp_path.glob("plain/*.ckpt"))) == 1


def test_data_that_stay_on_disk_are_saved_and_stay_readable(toy, tmp_path):
    toy.adata.X = sparse.csr_matrix(toy.adata.X)
    toy.adata.write_h5ad(tmp_path / "cells.h5ad")
    Toy.setup_anndata(backed := read_h5ad(tmp_path / "cells.h5ad", backed="r"))
    Toy(backed).save(tmp_path / "model", save_anndata=True)
    assert backed.X[:].sum() == Toy.load(tmp_path / "model").adata.X.sum() == 12


def test_a_run_resumes_only_from_its_own_checkpoint(toy, tmp_path, capsys):
    def resumes(setup=None, **options):
        model = Toy(toy.adata)
        model.registry_["setup_args"] = setup or {}
        model.train(checkpoint_dir=tmp_path, **options)
        return "Resuming" in capsys.readouterr().out

    assert not resumes({"contrasts": [("A", "B")]})
    assert resumes({"contrasts": [("A", "B")]}, log_every_n_steps=3)
    assert not resumes({"contrasts": [("B", "A")]})
    assert not resumes({"contrasts": [("A", "B")]}, limit_train_batches=1)


def test_a_digest_sees_every_value_of_a_dataclass():
    study = make_dataclass("Study", ["table", "values", "nested"])

    def make(label="a", value=0.0, pair=("A", "B")):
        values = np.zeros(5000)  # A repr would leave out its middle.
        values[2500] = value
        return study(pd.DataFrame({"x": pd.Categorical([label])}), values, {"contrasts": [pair]})

    digests = [digest(each) for each in (make(), make("b"), make(value=1.0), make(pair=("B", "A")))]
    assert len(set(digests)) == 4
    assert digest(make()) == digests[0]
