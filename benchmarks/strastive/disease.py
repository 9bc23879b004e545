"""liu-covid: what boosted trees read from each space in held-out donors, and the cost of `unbraid isolate`."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import anndata as ad
import numpy as np
from common import QUIET, arguments, cached, log_normalised, peer, probes, report, ridge, strastive
from sklearn.metrics import roc_auc_score

PEER_EPOCHS = 8


def command(path, seed):
    """Run the whole command in a new process, from files to files."""
    with tempfile.TemporaryDirectory() as folder:
        options = f"--target condition --background cell_type --donor donor --batch batch --seed {seed}".split()
        start = time.perf_counter()
        process = subprocess.Popen(
            ["unbraid", "isolate", "--cells", path, "--out", folder, *options], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError("`unbraid isolate` failed")
        figures = {"seconds": time.perf_counter() - start, "GiB": usage.ru_maxrss / 2**20}
        result = json.loads((Path(folder) / "evaluation.json").read_text())["condition"]
        figures["own prediction"] = result["scores"]["model"]["cells"]["auc"]
        return ad.read_h5ad(Path(folder) / "cells.h5ad"), figures | {key: result[key] for key in ("signal", "p_value")}


def peer_spaces(method, model, cells):
    kinds = [{}] if method == "SCVI" else [{"representation_kind": kind} for kind in ("salient", "background")]
    return [model.get_latent_representation(cells, **kind) for kind in kinds]


def run(path, method, seed):
    cells = ad.read_h5ad(path)
    model = strastive(cells, "condition", seed, "paper", batch_key="batch")
    train, test = model.train_indices, np.isin(np.arange(cells.n_obs), model.test_indices)
    figures = {}
    if method == "ridge":
        sick = (cells.obs["condition"] == "COVID-19").to_numpy()
        scores = ridge(cells, sick, train).predict(log_normalised(cells[test]))
        return {"condition from target": roc_auc_score(sick[test], scores)}
    if method == "unbraid":
        results, figures = command(path, seed)
        if not np.array_equal(results.obs["split"] == "test", test):
            raise RuntimeError("the command held out other donors than the peers")
        spaces = results.obsm["X_target"], results.obsm["X_background"]
    elif method == "paper":
        model.train(**QUIET)
        spaces = [model.get_latent_representation(space=space) for space in ("target", "background")]
    else:
        other = peer(method, cells, train, seed, PEER_EPOCHS, batch_key="batch", control="healthy")
        spaces = peer_spaces(method, other, cells)
    return figures | probes(spaces, cells, test)


if __name__ == "__main__":
    args = arguments(__doc__, ["unbraid", "paper", "SCVI", "ContrastiveVI", "ridge"])
    report(
        {"method": method, "seed": seed}
        | cached(args, f"disease-{method}-{seed}", run, args.data / "liu-covid.h5ad", method, seed)
        for method in args.methods
        for seed in args.seeds
    )
