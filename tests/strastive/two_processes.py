"""Run by test_scaling.py, in two processes. Each writes what it saw to the folder that is named."""

import sys
import warnings
from pathlib import Path

import torch
from lightning import Callback

import unbraid as ub
from unbraid._runtime._ranks import gather_rows, own_share
from unbraid.strastive._independence import dependence


class Watch(Callback):
    def on_train_start(self, trainer, plan):
        points = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
        weight = torch.eye(4, requires_grad=True)
        for name, rows in (("shared", gather_rows(own_share(points) @ weight)), ("whole", points @ weight)):
            value = dependence(rows[:, :2], rows[:, 2:], [])[0, 1]
            seen[name] = (value.detach(), *torch.autograd.grad(value, weight))

    def on_train_batch_start(self, trainer, plan, batch, index):
        if trainer.current_epoch == 0:
            seen["cells"] += [tuple(cell) for cell in batch["counts"].to_dense().tolist()]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, seen = Path(sys.argv[1]), {"cells": []}
    cells = ub.io.read_cells(folder / "cells.h5ad", backed=True)
    ub.StrastiveVI.setup_anndata(cells, "age", "cell_type", donor_key="donor", batch_key="batch")
    model = ub.StrastiveVI(cells, n_hidden=32)
    model.train(
        15, accelerator="cpu", devices=2, checkpoint_dir=folder / "run", callbacks=[Watch()], enable_progress_bar=False
    )
    seen["ages"] = torch.tensor(model.predict()["predicted_age"].to_numpy())
    seen["objective"] = model.history["objective_train"].to_numpy().tolist()
    torch.save(seen, folder / f"{model.trainer.global_rank}.pt")
