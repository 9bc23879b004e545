"""Real cells of liu-covid's 43 donors, in which cases differ from controls in ways that a cell type's label hides.

shift     under a random label, cases have more CD8 T and fewer NK cells within one label. No cell changes.
ambient   under a random label, about 8% of the cases' reads are ambient RNA, and 2% of the controls'
both      that ambient RNA, and 30 genes up by 1.5 log2 units in the cases' CD4 T cells
subtypes  the label is the real disease, and each patient has one of two programmes of 30 genes
patients  the label is the real disease, and nothing is planted

Only the verdicts of ambient and both need training.
"""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from benchmarks.harness import cached, parser, report
from benchmarks.strastive.common import QUIET, SEEDS, read, strastive

LABELS = {"CD4_Mem": "CD4", "B_Mem": "B", "Mono_Classical": "Mono", "CD8_Mem": "Cytotoxic", "NK": "Cytotoxic"}
CASES = ["shift", "ambient", "both", "subtypes", "patients"]
CELLS_PER_DONOR = 300
N_GENES = 30
GAIN = 2**1.5 - 1
LOST = 0.7
AMBIENT = (0.02, 0.08)


def simulate(cells, case, seed):
    rng = np.random.default_rng(seed)
    obs = cells.obs[cells.obs["cell_type"].isin(LABELS)].sample(frac=1, random_state=seed)
    obs = (
        obs.groupby("donor", observed=True)
        .head(CELLS_PER_DONOR)[["donor", "cell_type", "condition", "batch"]]
        .astype(str)
    )
    state, donors = obs["cell_type"], obs.drop_duplicates("donor").sort_values(["condition", "batch"], kind="stable")
    rank = pd.Index(donors["donor"]).get_indexer(obs["donor"])
    sick = obs.pop("condition").eq("COVID-19").to_numpy()
    is_case = sick if case in ("subtypes", "patients") else rank % 2 == 1
    obs = obs.assign(cell_type=state.map(LABELS), y=np.where(is_case, "case", "control"))
    counts, truth = cells[obs.index].X.toarray().astype(int), {"case": case, "genes": [], "types": []}
    lowest = pd.DataFrame(counts).groupby(obs["cell_type"].to_numpy()).mean().min().to_numpy()
    pool = rng.permutation(np.flatnonzero(lowest > 0.2))

    def plant(rows, genes):
        counts[np.ix_(rows, genes)] += rng.poisson(GAIN * counts[np.ix_(rows, genes)])

    if case == "subtypes":
        for kind in (0, 1):
            plant(sick & (rank % 2 == kind), pool[kind * N_GENES :][:N_GENES])
        truth["subtypes"] = pd.Series(rank[sick] % 2).groupby(obs["donor"][sick].to_numpy()).first().to_dict()
    if case == "both":
        plant(is_case & obs["cell_type"].eq("CD4").to_numpy(), pool[:N_GENES])
        truth |= {"genes": list(cells.var_names[pool[:N_GENES]]), "types": ["CD4"]}
    if case in ("ambient", "both"):
        monocytes = counts[obs["cell_type"].eq("Mono").to_numpy()].sum(0)
        soup = (monocytes / monocytes.sum() + counts.sum(0) / counts.sum()) / 2
        share = (np.take(AMBIENT, is_case.astype(int)) * rng.lognormal(0, 0.3, len(donors))[rank])[:, None]
        counts = rng.binomial(counts, 1 - share) + rng.poisson(counts.sum(1, keepdims=True) * share * soup)
    kept = np.ones(len(obs), bool)
    if case == "shift":
        kept = (state != np.where(is_case, "NK", "CD8_Mem")).to_numpy() | (rng.random(len(obs)) > LOST)
        truth |= {
            "types": ["Cytotoxic"],
            "rises": state[kept & obs["cell_type"].eq("Cytotoxic")].eq("CD8_Mem").to_dict(),
        }
    return ad.AnnData(sparse.csr_matrix(counts), obs, cells.var[[]])[kept].copy(), truth


def score_subtypes(model, truth):
    donors = model.find_subtypes().donors
    figures = {"subtypes": donors["subtype"].nunique()}
    figures["ARI with the split"] = adjusted_rand_score(donors["split"] == "train", donors["subtype"])
    if "subtypes" in truth:
        figures["ARI"] = adjusted_rand_score(donors["donor"].map(truth["subtypes"]), donors["subtype"])
    return figures


def score_states(model, truth):
    cells = model.find_states().cells
    rises = pd.Series(truth["rises"])
    called = cells["abundance_q"] < 0.05
    change = cells["abundance_log2fc"][rises.index].fillna(0)
    return {
        "AUC": roc_auc_score(rises, change),
        "cells found": (called[rises.index] & ((change > 0) == rises)).mean(),
        "other cells called": called.drop(rises.index).mean(),
    }


def run(liu, case, seed):
    cells, truth = simulate(liu, case, seed)
    model = strastive(cells, "y", seed, batch_key="batch")
    if case in ("subtypes", "patients"):
        return score_subtypes(model, truth)
    genes = model.differential_expression().query("cell_type != 'all'")
    figures = genes["cause"].value_counts().drop("expression", errors="ignore").to_dict()
    called = genes[genes["cause"] == "expression"]
    planted = called["gene"].isin(truth["genes"]) & called["cell_type"].isin(truth["types"])
    figures |= {"false calls": (~planted).sum(), "found": planted.sum()}
    if case == "shift":
        return figures | score_states(model, truth)
    model.cross_validate(4, **QUIET)  # These are the folds that `evaluate` would run.
    model.train(1, **QUIET)  # The verdicts do not use this model.
    named = set(model.evaluate(baselines=False).targets["y"]["cell_types"])
    return figures | {"named": len(named & set(truth["types"])), "wrong types": len(named - set(truth["types"]))}


if __name__ == "__main__":
    args = parser(__doc__, seeds=SEEDS, methods=CASES).parse_args()
    liu = read(args.data, "liu-covid")
    report(
        (
            {"case": case, "seed": seed} | cached(args, f"states-{case}-{seed}", run, liu, case, seed)
            for case in args.methods
            for seed in args.seeds
        ),
        by="case",
    )
