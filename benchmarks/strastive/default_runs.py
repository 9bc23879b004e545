"""liu-covid: the time of `unbraid isolate`, from files to files, beside the peers' `train()` on its defaults.

A peer's whole run is long. `--stop-at 10` ends it once it has taken ten times as long as the command.
"""

import time
from datetime import timedelta

import anndata as ad
import numpy as np
from common import options, peer, probes, report
from disease import command, peer_spaces

if __name__ == "__main__":
    parser = options(__doc__, ["SCVI", "ContrastiveVI"], seeds=[0])
    parser.add_argument("--stop-at", type=float, help="a multiple of our time at which to stop a peer")
    args, rows = parser.parse_args(), []
    cells = ad.read_h5ad(path := args.data / "liu-covid.h5ad")
    for seed in args.seeds:
        results, ours = command(path, seed)
        split = results.obs["split"].to_numpy()
        figures = probes([results.obsm["X_target"], results.obsm["X_background"]], cells, split == "test")
        rows.append({"method": "unbraid", "seed": seed, "seconds": ours["seconds"]} | figures)
        limit = {"max_time": timedelta(seconds=args.stop_at * ours["seconds"])} if args.stop_at else {}
        for method in args.methods:
            start = time.perf_counter()
            model = peer(method, cells, np.flatnonzero(split == "train"), seed, None, "batch", "healthy", **limit)
            seconds = time.perf_counter() - start
            row = {"method": method, "seed": seed, "seconds": seconds, "times ours": seconds / ours["seconds"]}
            row |= {"epochs": model.trainer.current_epoch, "of": model.trainer.max_epochs}
            rows.append(row | probes(peer_spaces(method, model, cells), cells, split == "test"))
            print(rows[-1], flush=True)
    report(rows)
