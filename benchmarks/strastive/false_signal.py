"""Whether `signal` stays silent on velmeshev-autism, and on liu-covid with conditions shuffled among donors."""

import anndata as ad
import numpy as np
import pandas as pd
from common import QUIET, arguments, cached, strastive

import unbraid as ub

CELLS_PER_DONOR = 30
N_SHUFFLES = 20
N_BRIEF_SHUFFLES = 200


def verdict(model, n_folds=0, epochs=None):
    if n_folds:
        model.cross_validate(n_folds, **QUIET)
    model.train(1 if n_folds else epochs, **QUIET)  # After folds, the verdict rests on them alone.
    result = model.evaluate(baselines=False).targets["condition"]
    return {key: result[key] for key in ("verdict", "p_value", "n_donors")} | result["scores"]["model"]["donors"]


def autism(data, seed, n_folds=0):
    cells = ad.read_h5ad(data / "velmeshev-autism.h5ad")
    cells = cells[:, ub.tl.informative_genes(cells)].copy()
    return verdict(strastive(cells, "condition", seed, batch_key="batch"), n_folds)


def covid(cells, seed, shuffle, epochs=None):
    rng = np.random.default_rng([seed, 1])
    cells = cells[cells.obs.sample(frac=1, random_state=rng).groupby("donor").head(CELLS_PER_DONOR).index].copy()
    if shuffle:
        condition = cells.obs.groupby("donor")["condition"].first()
        cells.obs["condition"] = cells.obs["donor"].map(
            dict(zip(condition.index, rng.permutation(condition), strict=True))
        )
    return verdict(strastive(cells, "condition", seed, batch_key="batch"), epochs=epochs)


if __name__ == "__main__":
    args = arguments(__doc__, ["unbraid"])
    runs = {("autism", seed): (autism, args.data, seed) for seed in args.seeds}
    runs |= {("autism-folds", seed): (autism, args.data, seed, 4) for seed in args.seeds[:2]}
    liu = ad.read_h5ad(args.data / "liu-covid.h5ad")
    runs |= {("covid-subsample", seed): (covid, liu, seed, False) for seed in args.seeds}
    runs |= {("covid-shuffled", seed): (covid, liu, seed, True) for seed in range(N_SHUFFLES)}
    # Twenty shuffles say little about an error rate, and the test's validity does not rest on long training.
    brief = range(N_SHUFFLES, N_SHUFFLES + N_BRIEF_SHUFFLES)
    runs |= {("covid-shuffled-briefly", seed): (covid, liu, seed, True, 1) for seed in brief}
    table = pd.DataFrame.from_dict(
        {key: cached(args, "signal-{}-{}".format(*key), *run) for key, run in runs.items()}, orient="index"
    )
    print(table.drop("covid-shuffled-briefly").to_string(), table.groupby(level=0)["verdict"].value_counts(), sep="\n")
