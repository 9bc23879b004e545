"""Two cohorts in which nothing is simulated, and each cell type's response was measured.

covid: each bulk sample sums one liu-covid donor's cells; six healthy donors are the reference.
ifnb: whole blood of three patients before and after IFN-beta (linsley-blood), with the healthy
donors' sorted cells as reference and the patients' own sorted cells as truth.
Prints the RMSE and Pearson's r of log2 fold changes on expressed genes, averaged over types,
and specific_r, the correlation of each type's departure from its gene's mean over types.
"""

import anndata as ad
import numpy as np
import pandas as pd
from common import cached, parser
from methods import METHODS, respond

COVID_TYPES = {
    "B": ["B_Mem", "B_Naive"],
    "Plasmablast": ["Plasmablast"],
    "CD4T": ["CD4_Mem", "CD4_Naive"],
    "CD8T": ["CD8_Mem", "CD8_Naive", "CD8_Va7.2", "T_Vd2", "T_gd"],
    "NK": ["NK"],
    "Mono": ["Mono_Classical", "Mono_Nonclassical"],
}
EXPRESSED_CPM = 50


def measured_change(control, treated):
    """Compare two tables of samples by genes, with the median gene taken as unchanged."""
    before, after = (1e6 * table.sum() / table.sum().sum() + 5 for table in (control, treated))
    expressed = np.maximum(before, after) > EXPRESSED_CPM
    change = np.log2(after / before)[expressed]
    return (change - change.median()).rename_axis("gene")


def covid(data, seed):
    cells = ad.read_h5ad(data / "liu-covid.h5ad")
    broad = {fine: name for name, members in COVID_TYPES.items() for fine in members}
    cells = cells[cells.obs["cell_type"].isin(broad)]
    obs = cells.obs[["donor", "condition", "batch", "cell_type"]].astype(str)
    obs["cell_type"] = obs["cell_type"].map(broad)
    obs["condition"] = obs["condition"].map({"healthy": "control", "COVID-19": "treated"})
    donors = obs.groupby("donor")[["condition", "batch"]].first()
    chosen = donors[donors["condition"] == "control"].groupby("batch").sample(2, random_state=seed).index
    in_reference = obs["donor"].isin(chosen).to_numpy()
    reference = ad.AnnData(cells.X[in_reference], obs.loc[in_reference, ["donor", "cell_type"]], cells.var[[]])
    counts, obs = cells.to_df()[~in_reference], obs[~in_reference]
    sums = counts.groupby([obs[key] for key in ("cell_type", "condition", "batch")]).sum()
    by_batch = sums.div(sums.sum(axis=1), axis=0)  # each batch weighs the same in both conditions
    truth = {
        name: measured_change(by_batch.loc[name, "control"], by_batch.loc[name, "treated"])
        for name in ("B", "CD4T", "CD8T", "NK", "Mono")
    }
    return counts.groupby(obs["donor"]).sum().T, donors.drop(chosen), reference, truth


def ifnb(data, seed):
    cpm = pd.read_csv(data / "linsley-blood" / "expression.tsv.gz", sep="\t", index_col=0).T
    sheet = pd.read_csv(data / "linsley-blood" / "samples.csv", index_col=0).loc[cpm.index]
    sheet["condition"] = sheet["diseasestatus"].map({"MS pretreatment": "control", "MS posttreatment": "treated"})
    blood = sheet["celltype"] == "Whole Blood"
    healthy = ~blood & (sheet["diseasestatus"] == "Healthy Control")
    obs = sheet.loc[healthy, ["subject", "celltype"]].set_axis(["donor", "cell_type"], axis=1).rename_axis(None)
    reference = ad.AnnData(cpm[healthy].to_numpy(np.float32), obs, pd.DataFrame(index=cpm.columns.rename(None)))
    truth = {
        name: measured_change(
            *(cpm[(sheet["celltype"] == name) & (sheet["condition"] == c)] for c in ("control", "treated"))
        )
        for name in ("Neutrophils", "Monocytes")
    }
    patients = blood & sheet["condition"].notna()
    return cpm[patients].T, sheet.loc[patients, ["subject", "condition"]], reference, truth


def score(truth, responses):
    """Score a table with cell_type, gene and log2fc. A pair left out counts as no change."""
    found = responses.set_index(["cell_type", "gene"])["log2fc"].reindex(truth.index).fillna(0)
    types = truth.index.unique("cell_type")
    true_own, found_own = (x - x.groupby("gene").transform("mean") for x in (truth, found))
    return {
        "rmse": float(np.mean([np.sqrt(((found[t] - truth[t]) ** 2).mean()) for t in types])),
        "r": float(np.mean([found[t].corr(truth[t]) if found[t].std() else 0 for t in types])),
        "specific_r": float(found_own.corr(true_own)) if found_own.std() > 1e-9 else 0.0,
    }


def run(data, name, seed, method):
    counts, sheet, reference, truth = {"covid": covid, "ifnb": ifnb}[name](data, seed)
    bulk, truth = ad.AnnData(counts.T.astype(np.float32), sheet), pd.concat(truth, names=["cell_type"])
    setup = {"categorical_covariate_keys": ["batch"]} if name == "covid" else {"subject_key": "subject"}
    return score(truth, respond(method, bulk, reference, seed, **setup)[0])


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--methods", nargs="+", default=METHODS)
    args = options.parse_args()
    rows = [
        {"cohort": name, "method": method}
        | cached(args, f"real-{name}-{method}-{seed}", run, args.data, name, seed, method)
        for name, seeds in (("covid", range(3)), ("ifnb", range(1)))
        for method in args.methods
        for seed in seeds
    ]
    print(pd.DataFrame(rows).groupby(["cohort", "method"], sort=False).mean())
