"""kang-ifnb: cells trained a second beside SCVI and ContrastiveVI, at 2,000 and 10,000 genes."""

import time

import pandas as pd
import torch

import unbraid as ub
from benchmarks.harness import parser
from benchmarks.strastive.common import QUIET, Stopwatch, peer, read, strastive

# Whole epochs, for StrastiveVI and for a peer. Each then runs for several seconds.
EPOCHS = {2000: (4, 2), 10_000: (2, 1)}


def rate(cells, method, seed, args):
    model, watch = (
        strastive(cells, "condition", seed),
        Stopwatch(time.process_time if args.cpu_time else time.perf_counter),
    )
    trainer, (ours, theirs) = {"callbacks": [watch], "limit_val_batches": 0}, EPOCHS[cells.n_vars]
    if method == "unbraid":
        model.train(ours, accelerator=args.accelerator, **trainer, **QUIET)
    else:
        peer(method, cells, model.train_indices, seed, theirs, control="ctrl", accelerator=args.accelerator, **trainer)
    return watch.rate


if __name__ == "__main__":
    options = parser(__doc__, seeds=range(5), methods=["unbraid", "SCVI", "ContrastiveVI"])
    options.add_argument("--accelerator", default="cpu")
    options.add_argument("--cpu-time", action="store_true", help="count CPU time, for one thread on a busy machine")
    options.add_argument("--genes", nargs="+", type=int, choices=list(EPOCHS), default=list(EPOCHS))
    args = options.parse_args()
    kang = read(args.data, "kang-ifnb")
    for n_genes in args.genes:
        cells = kang[:, ub.tl.informative_genes(kang, n_genes)].copy()
        # The methods take turns, so that a slow spell of the machine falls on them all.
        rates = pd.DataFrame(
            {method: rate(cells, method, seed, args) for method in args.methods} for seed in args.seeds
        )
        print(f"\n{n_genes} genes on {torch.get_num_threads()} threads, cells a second", rates.round(), sep="\n")
        print("Medians", rates.median().round().to_dict())
        if "unbraid" in rates:
            print("Ours over each", rates.rdiv(rates["unbraid"], axis=0).agg(["min", "median", "max"]), sep="\n")
