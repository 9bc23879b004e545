import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightning import Callback

import unbraid as ub
from unbraid.pp import _reference


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_a_reference_read_from_disk_in_blocks_gives_the_same_data(
    combine, bulk, reference, tmp_path, monkeypatch, name
):
    expected = combine(bulk, reference)
    (reference.write_zarr if name.endswith("zarr") else reference.write_h5ad)(tmp_path / name)
    monkeypatch.setattr(_reference, "_BLOCK_VALUES", 70 * reference.n_vars)
    found = combine(bulk, ub.io.read_cells(tmp_path / name, backed=True))
    np.testing.assert_array_equal(found.X, expected.X)
    assert (found.varm["reference_counts"] != expected.varm["reference_counts"]).nnz == 0
    np.testing.assert_allclose(
        found.varm["reference_scatter"].toarray(), expected.varm["reference_scatter"].toarray(), rtol=1e-5
    )


def test_a_large_reference_is_sampled_for_mixing_but_summed_whole(combine, bulk, reference, monkeypatch):
    monkeypatch.setattr(_reference, "_CELLS_KEPT", 100)
    monkeypatch.setattr(_reference, "_KEPT_OF_RARE_STATE", 10)
    adata = combine(bulk, reference)
    assert adata.varm["reference_counts"].sum() == reference.X.sum()
    assert (adata.obsm["proportions"].max() > 0.9).all()


def test_a_bad_value_in_the_last_block_is_refused(combine, bulk, reference, monkeypatch):
    monkeypatch.setattr(_reference, "_BLOCK_VALUES", 70 * reference.n_vars)
    reference.X.data[-1] = -1
    with pytest.raises(ub.InputError, match="negative"):
        combine(bulk, reference)


class Interrupt(Callback):
    def __init__(self, epoch=None):
        self.epoch, self.finished = epoch, []

    def on_train_batch_end(self, trainer, plan, outputs, batch, index):
        self.finished.append(trainer.current_epoch)
        if trainer.current_epoch == self.epoch:
            raise ConnectionAbortedError


def test_an_interrupted_run_resumes_to_the_same_model(fit, model, bulk, reference, tmp_path):
    options = {"max_epochs": 10, "checkpoint_dir": tmp_path}
    with pytest.raises(ConnectionAbortedError):
        fit(bulk, reference, train=options | {"callbacks": [Interrupt(6)]})
    resumed = fit(bulk, reference, train=options | {"callbacks": [watch := Interrupt()]})
    assert watch.finished[0] == 6
    pd.testing.assert_frame_equal(resumed.history["loss_train"], model.history["loss_train"])
    pd.testing.assert_frame_equal(resumed.differential_expression(), model.differential_expression(), check_exact=True)


@pytest.mark.slow
def test_two_processes_train_one_model(model, tmp_path):
    model.adata.write_h5ad(tmp_path / "combined.h5ad")
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("two_processes.py")],
        env=os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    first, second = (ub.BuDDI.load(tmp_path / f"model{rank}") for rank in (0, 1))
    pd.testing.assert_frame_equal(first.differential_expression(), second.differential_expression(), check_exact=True)
    np.testing.assert_allclose(first.get_proportions(model.adata)[:24], model.get_proportions(), atol=0.02)
    assert list(first.get_responders()["responded"]) == list(model.get_responders()["responded"])
