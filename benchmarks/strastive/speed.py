"""Cells trained a second beside SCVI and ContrastiveVI, and how far a step is from its matrix products alone."""

import time

import anndata as ad
import numpy as np
import torch
from common import QUIET, Stopwatch, arguments, cached, peer, report, strastive
from scvi.model._utils import get_max_epochs_heuristic

import unbraid as ub

BATCH_SIZE = WIDTH = 128
N_STEPS = {1000: 150, 2000: 70, 10_000: 20}


def products_alone(n_genes, n_layers_in):
    """Seconds for the dense products of a step: two for each input layer, three for each of two output layers."""
    hidden, weight, wide = (torch.randn(shape) for shape in ((128, WIDTH), (n_genes, WIDTH), (128, n_genes)))
    start = time.process_time()
    for _ in range(20):
        for _ in range(2):
            hidden @ weight.T
        for _ in range(2 + n_layers_in):
            wide @ weight, wide.T @ hidden
    return (time.process_time() - start) / 20


def rate(cells, method, seed, control):
    """Time part of an epoch."""
    model, watch = strastive(cells, "condition", seed), Stopwatch()
    options = {"callbacks": [watch], "limit_val_batches": 0, "limit_train_batches": N_STEPS[cells.n_vars]}
    if method == "unbraid":
        model.train(1, batch_size=BATCH_SIZE, **options, **QUIET)
    else:
        peer(method, cells, model.train_indices, seed, 1, control=control, **options)
    figures = {"cells/s": watch.rate, "cells/s by the clock": watch.cells / watch.elapsed}
    if method == "unbraid":
        step = BATCH_SIZE / watch.rate
        return figures | {f"step / {n} products": step / products_alone(cells.n_vars, k) for n, k in ((10, 2), (6, 0))}
    n_epochs = get_max_epochs_heuristic(len(model.train_indices))
    is_control = cells.obs["condition"].to_numpy()[model.train_indices] == control
    # ContrastiveVI pairs each batch of the larger group with one of the smaller.
    per_epoch = len(is_control) if method == "SCVI" else 2 * np.bincount(is_control).max()
    return figures | {"default run, extrapolated (s)": n_epochs * per_epoch / watch.rate}


if __name__ == "__main__":
    args = arguments(__doc__, ["unbraid", "SCVI", "ContrastiveVI"])
    rows = []
    for name, n_genes, control in (
        ("kang-ifnb", 2000, "ctrl"),
        ("kang-ifnb", 10_000, "ctrl"),
        ("liu-covid", 1000, "healthy"),
    ):
        cells = ad.read_h5ad(args.data / f"{name}.h5ad")
        cells = cells[:, ub.tl.informative_genes(cells, n_genes)].copy()
        # The methods take turns, so that a slow spell of the machine falls on them all.
        rows += [
            {"data": f"{name} x {n_genes}", "method": method, "seed": seed}
            | cached(args, f"speed-{name}-{n_genes}-{method}-{seed}", rate, cells, method, seed, control)
            for seed in args.seeds
            for method in args.methods
        ]
    report(rows, by=["data", "method"])
