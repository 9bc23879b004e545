import os
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer

import unbraid as ub
from unbraid import InputError
from unbraid.strastive.data._loader import Batches, Examples

QUIET = {"enable_progress_bar": False}


class Interrupt(Callback):
    """Notes each epoch that starts, and breaks one off."""

    def __init__(self, epoch=None):
        self.epoch, self.started = epoch, []

    def on_train_epoch_start(self, trainer, plan):
        self.started.append(trainer.current_epoch)

    def on_train_batch_end(self, trainer, plan, outputs, batch, index):
        if (trainer.current_epoch, index) == (self.epoch, 2):
            raise ConnectionAbortedError


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.predict(), second.predict(), check_exact=True)
    pd.testing.assert_frame_equal(*(pd.concat(dict(sorted(m.history.items())), axis=1) for m in (first, second)))


@pytest.mark.parametrize("kind", ["h5ad", "backed", "zarr", "dense"])
def test_training_from_disk_gives_the_same_model(cells, build, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("unbraid.strastive.data._loader.POOL_NONZEROS", 30_000)
    path, genes = tmp_path / "cells.h5ad", cells.var_names[10:]
    cells.layers["counts"] = cells.X.toarray() if kind == "dense" else cells.X
    if kind == "zarr":
        cells.write_zarr(path := tmp_path / "cells.zarr")
    else:
        cells.write_h5ad(path)
    opened = ad.read_h5ad(path, backed="r") if kind == "backed" else ub.io.read_cells(path, backed=True)
    models = build(opened, genes=genes, layer=None if kind == "backed" else "counts"), build(cells[:, genes].copy())
    for model in models:
        model.train(2, **QUIET)
    assert_same(*models)
    pd.testing.assert_frame_equal(*(model.predict(indices=[700, 1, 3, 1]) for model in models))
    ranked = (model.rank_genes(max_cells=10).dropna(subset="attribution") for model in models)
    np.testing.assert_array_equal(*(table["attribution"] for table in ranked))


def test_counts_stored_by_gene_are_refused(cells, build, tmp_path):
    cells.X = cells.X.tocsc()
    cells.write_h5ad(tmp_path / "cells.h5ad")
    with pytest.raises(InputError, match="tocsr"):
        build(ad.read_h5ad(tmp_path / "cells.h5ad", backed="r"))


def test_a_file_sorted_by_donor_is_shuffled_well(simulate, build, monkeypatch):
    monkeypatch.setattr("unbraid.strastive.data._loader.POOL_NONZEROS", 100_000)
    cells = simulate(cells_per_donor=400)
    batches = Batches(Examples.of(build(cells)._study, np.arange(cells.n_obs), plain=True), 128)
    assert batches.n_pools >= 8
    assert sorted(batches.draw(np.random.default_rng(0))) == list(range(cells.n_obs))
    torch.manual_seed(0)
    # Each donor has an age of their own. A perfect shuffle gives a batch 23.9 of the 24.
    assert np.mean([len(batch["label_0"].unique()) for batch in batches]) > 23


@pytest.mark.parametrize("options", [{}, {"early_stopping": True, "early_stopping_patience": 1, "lr": 0.1}])
def test_an_interrupted_run_resumes_to_the_same_model(cells, build, tmp_path, options):
    whole, resumed, finished = (build(cells) for _ in range(3))
    options = options | QUIET | {"max_epochs": 15 if options else 4}
    whole.train(**options)
    n_epochs = len(whole.history["objective_train"])
    assert n_epochs < 15
    with pytest.raises(ConnectionAbortedError):
        build(cells).train(checkpoint_dir=tmp_path, callbacks=[Interrupt(2)], **options)
    for model, expected in ((resumed, list(range(2, n_epochs))), (finished, [])):
        model.train(checkpoint_dir=tmp_path, callbacks=[watch := Interrupt()], **options)
        assert watch.started == expected
        assert_same(model, whole)


def test_another_run_does_not_take_the_checkpoint(cells, build, tmp_path):
    build(cells).train(1, checkpoint_dir=tmp_path, **QUIET)
    older = cells.copy()
    older.obs["age"] += 1
    for model, options in ((build(older), {}), (build(cells), {"lr": 1e-3})):
        model.train(1, checkpoint_dir=tmp_path, callbacks=[watch := Interrupt()], **options, **QUIET)
        assert watch.started == [0]


def test_a_failed_save_leaves_the_last_checkpoint_whole(cells, build, tmp_path, monkeypatch):
    def save_until_the_disk_fills(trainer, path):
        save(trainer, path)
        if trainer.current_epoch == 1:
            path.write_bytes(path.read_bytes()[:100])
            raise OSError

    save = Trainer.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Trainer, "save_checkpoint", save_until_the_disk_fills)
        build(cells).train(3, checkpoint_dir=tmp_path, **QUIET)
    build(cells).train(3, checkpoint_dir=tmp_path, callbacks=[watch := Interrupt()], **QUIET)
    assert watch.started == [1, 2]
    (checkpoint,) = tmp_path.iterdir()
    checkpoint.write_text("spoilt")
    with pytest.raises(InputError, match="damaged"):
        build(cells).train(3, checkpoint_dir=tmp_path, **QUIET)


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
@pytest.mark.slow
def test_two_processes_train_one_model(cells, trained, tmp_path):
    cells.write_h5ad(tmp_path / "cells.h5ad")
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("two_processes.py")
    # Reading the output to its end also waits for the second process, which Lightning starts.
    run = subprocess.run(
        [sys.executable, script, tmp_path],
        env=os.environ | loopback,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"cells.h5ad", "run", "0.pt", "1.pt"}
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert torch.equal(first["ages"], second["ages"])
    assert first["objective"] == second["objective"]
    assert len(first["cells"]) == len(second["cells"]) == len(trained.train_indices) // 2
    assert len(set(first["cells"]) & set(second["cells"])) <= 1
    averaged = [(a + b) / 2 for a, b in zip(first["shared"], second["shared"], strict=True)]
    torch.testing.assert_close(averaged, list(first["whole"]))
    held = trained.test_indices
    ours, alone = (
        np.corrcoef(np.asarray(ages)[held], cells.obs["age"].iloc[held])[0, 1]
        for ages in (first["ages"], trained.predict()["predicted_age"])
    )
    assert ours > alone - 0.05
