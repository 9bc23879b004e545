"""Real cells of liu-covid's 43 donors, with a programme of 30 genes planted under a label that means nothing else.

rare      up by 1.5 log2 units in non-classical monocytes, which are 5% of the cells
opposite  up in CD4 T cells and down in CD8 T cells
hump      the label is an age, and the programme peaks in mid-life, in every type
site      the programme follows a declared site, which agrees with the label in 85% of the donors
none      nothing is planted; 60 cells a donor and two epochs make many seeds affordable

The verdicts of hump and site are those of the test donors, without folds.
"""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import unbraid as ub
from benchmarks.harness import cached, parser, report
from benchmarks.strastive.common import QUIET, SEEDS, read, strastive

TYPES = ["CD4_Mem", "CD8_Mem", "B_Mem", "NK", "Mono_Classical", "Mono_Nonclassical"]
CELLS_PER_DONOR, N_GENES, SIZE = 180, 30, 1.5
DIRECTIONS = {
    "rare": {"Mono_Nonclassical": 1},
    "opposite": {"CD4_Mem": 1, "CD8_Mem": -1},
    "hump": dict.fromkeys(TYPES, 1),
    "site": {},
    "none": {},
}


def simulate(cells, case, seed):
    """Return the cells, with the label `y`, and the planted genes."""
    rng = np.random.default_rng(seed)
    obs = cells.obs[cells.obs["cell_type"].isin(TYPES)].sample(frac=1, random_state=seed)
    obs = obs.groupby("donor", observed=True).head(60 if case == "none" else CELLS_PER_DONOR)
    obs = obs[["donor", "cell_type", "condition"]].astype(str)
    counts, types = cells[obs.index].X.toarray().astype(int), obs["cell_type"].to_numpy()
    means = np.array([counts[types == name].mean(0) for name in TYPES])
    genes = rng.choice(np.flatnonzero((means.min(0) > 0.25) & (means.max(0) < 4)), N_GENES, replace=False)

    # Labels alternate within each real condition, so that the real disease does not follow them.
    donors = obs.drop_duplicates("donor").sort_values("condition", kind="stable")["donor"]
    rank = pd.Index(donors).get_indexer(obs["donor"])
    dose = rank % 2
    obs = obs.drop(columns="condition").assign(y=np.array(["control", "case"])[dose])
    if case == "hump":
        obs["y"] = rng.permutation(np.linspace(20, 80, len(donors))).round()[rank]
        dose = np.exp(-(((obs["y"].to_numpy() - 50) / 14) ** 2))
    change = (SIZE * dose * np.array([DIRECTIONS.get(case, {}).get(name, 0) for name in types]))[:, None]
    if case == "site":
        change = (dose ^ (rank % 7 == 3))[:, None]
        obs["site"] = np.array(["north", "south"])[change[:, 0]]

    for name in TYPES:
        rows = np.flatnonzero(types == name)
        own, depth, factor = counts[np.ix_(rows, genes)], counts[rows].sum(1, keepdims=True), 2.0 ** change[rows]
        gained = rng.poisson((factor - 1).clip(min=0) * depth * own.sum(0) / depth.sum())
        counts[np.ix_(rows, genes)] = rng.binomial(own, factor.clip(max=1)) + gained
    return ad.AnnData(sparse.csr_matrix(counts), obs, cells.var[[]]), cells.var_names[genes]


def run(liu, case, seed):
    (cells, planted), right = simulate(liu, case, seed), set(DIRECTIONS[case])
    model = strastive(cells, "y", seed, batch_key="site" if case == "site" else None)
    model.train(2 if case == "none" else None, **QUIET)
    result = model.evaluate(baselines=False, n_folds=0 if case in ("hump", "site") else None).targets["y"]
    named = set(result["cell_types"])
    figures = {"signal": result["signal"], "all named": named >= right, "wrong types": len(named - right)}
    if case == "none":
        return figures
    genes = model.rank_genes()
    parts = [genes[genes["cell_type"] == name].set_index("gene") for name in right or ["all"]]
    figures["found"] = np.mean([(part["q"].reindex(planted) < 0.05).mean() for part in parts])
    figures["top"] = np.mean([part["attribution"].abs().nlargest(N_GENES).index.isin(planted).mean() for part in parts])
    if case == "site":
        # The same cells without the programme show how far the site moves held-out donors' predictions.
        donors = cells.obs["donor"].iloc[model.train_indices]
        rows = np.flatnonzero((cells.obs["site"] == "south") & ~cells.obs["donor"].isin(donors))
        scores = [model.predict(x, rows)["probability_y_case"].mean() for x in (cells, simulate(liu, "plain", seed)[0])]
        figures["moved by site"] = scores[0] - scores[1]
    if case in ("rare", "opposite"):
        moved = [model.get_normalized_expression(at={"y": value}, gene_list=planted) for value in ("case", "control")]
        change = np.log2(np.divide(*(table.groupby(cells.obs["cell_type"]).mean() for table in moved)))
        figures["at: silent"] = change.drop(right).abs().median(axis=1).max()
        figures |= {f"at: {name}": change.loc[name].median() for name in sorted(right)}
        figures["in Hotspot's 60"] = ub.tl.gene_modules(model.annotate(), n_genes=0).index[:60].isin(planted).sum()
    return figures


if __name__ == "__main__":
    args = parser(__doc__, seeds=SEEDS, methods=list(DIRECTIONS)).parse_args()
    liu = read(args.data, "liu-covid")
    report(
        (
            {"case": case, "seed": seed} | cached(args, f"programmes-{case}-{seed}", run, liu, case, seed)
            for case in args.methods
            for seed in args.seeds
        ),
        by="case",
    )
