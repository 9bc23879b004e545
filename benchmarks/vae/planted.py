"""The VAE, CVAE and PCA on a response that is planted in CD14 monocytes: see buddi/planted_cohort.py."""

import time

import numpy as np
import pandas as pd

from benchmarks.buddi.planted_cohort import TYPES, score, simulate
from benchmarks.harness import cached, parser, report
from benchmarks.vae.common import METHODS, combine, predict


def bulk_change(bulk):
    """Give every type the bulk's own change, with the median gene taken as unchanged."""
    logs = np.log2(1e6 * bulk.to_df().div(bulk.X.sum(axis=1), axis=0) + 1).groupby(bulk.obs["condition"]).mean()
    change = (logs.loc["treated"] - logs.loc["control"]).rename("log2fc").rename_axis("gene")
    change -= change[logs.min() > 1].median()
    return pd.concat(dict.fromkeys(TYPES, change), names=["cell_type"]).reset_index().assign(q=np.nan)


def run(data, method, seed):
    bulk, reference, truth, _ = simulate(data, ["CD14"], seed)
    start = time.process_time()
    if method == "bulk change":
        responses = bulk_change(bulk)
    else:
        responses = predict(method, combine(bulk, reference, seed), seed).responses
    figures = score(truth, responses)
    return {name: figures[name] for name in ("r", "slope", "auprc")} | {"cpu_seconds": time.process_time() - start}


if __name__ == "__main__":
    args = parser(__doc__, seeds=range(2, 5), methods=[*METHODS, "bulk change"]).parse_args()
    report(
        {"method": method, "seed": seed} | cached(args, f"vae-planted-{method}-{seed}", run, args.data, method, seed)
        for method in args.methods
        for seed in args.seeds
    )
