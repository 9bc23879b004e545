"""Cells trained a second beside SCVI and ContrastiveVI, and how far a step is from its matrix products alone."""

import time

import anndata as ad
import pandas as pd
import torch
from common import QUIET, Stopwatch, options, peer, strastive

import unbraid as ub

BATCH_SIZE = WIDTH = 128
# Whole epochs, for StrastiveVI and for a peer. Each then runs for several seconds.
EPOCHS = {2000: (6, 2), 10_000: (3, 1)}


def products_alone(n_genes):
    """Seconds for a step's wide products if all were dense: two for each input layer, three for each output layer."""
    hidden, weight, wide = (
        torch.randn(shape) for shape in ((BATCH_SIZE, WIDTH), (n_genes, WIDTH), (BATCH_SIZE, n_genes))
    )
    start = time.perf_counter()
    for _ in range(50):
        for _ in range(2):
            hidden @ weight.T
        for _ in range(4):
            wide @ weight, wide.T @ hidden
    return (time.perf_counter() - start) / 50


def rate(cells, method, seed):
    model, watch = strastive(cells, "condition", seed), Stopwatch()
    trainer, (ours, theirs) = {"callbacks": [watch], "limit_val_batches": 0}, EPOCHS[cells.n_vars]
    if method == "unbraid":
        model.train(ours, batch_size=BATCH_SIZE, **trainer, **QUIET)
    else:
        peer(method, cells, model.train_indices, seed, theirs, control="ctrl", **trainer)
    return watch.rate


if __name__ == "__main__":
    args = options(__doc__, ["unbraid", "SCVI", "ContrastiveVI"], seeds=range(7)).parse_args()
    kang = ad.read_h5ad(args.data / "kang-ifnb.h5ad")
    for n_genes in EPOCHS:
        cells = kang[:, ub.tl.informative_genes(kang, n_genes)].copy()
        # The methods take turns, so that a slow spell of the machine falls on them all.
        rates = pd.DataFrame(
            {method: rate(cells, method, seed) for method in args.methods}
            | {"products alone": BATCH_SIZE / products_alone(n_genes)}
            for seed in args.seeds
        )
        print(f"\n{n_genes} genes on {torch.get_num_threads()} threads, cells a second", rates.round(), sep="\n")
        print("Medians", rates.median().round().to_dict())
        if "unbraid" in rates:
            print("Ours over each", rates.rdiv(rates["unbraid"], axis=0).agg(["min", "median", "max"]), sep="\n")
