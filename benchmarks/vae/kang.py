"""The BuDDI paper's two experiments on Kang's cells.

matched: two donors; the reference and the "bulk" both hold control and stimulated cells. Prints the F1 of each
space for each source of variation, and the error of the proportions.
monocytes: the reference is two donors' control cells, and the "bulk" is 120 mixtures of the other six, in half of
which the CD14 monocytes are stimulated. Prints the F1 for the perturbation with and without a perturbation space,
and how well each method predicts the stimulated monocytes.

Half of each donor's cells are held out for the test mixtures and the true response. "Bulk" is pseudobulk times a
lognormal platform effect, so that technology is a real source of variation.
"""

import anndata as ad
import numpy as np
import pandas as pd

import unbraid as ub
from benchmarks.harness import cached, parser
from benchmarks.vae.common import METHODS, combine, fit, from_baseline, from_model

TYPES = ["CD14+ Monocytes", "FCGR3A+ Monocytes", "CD4 T cells", "CD8 T cells", "NK cells", "B cells"]
RESPONDER = TYPES[0]
PLATFORM_SD = 0.7
EXPRESSED_CPM = 20
SOURCES = {"sample": "subject", "perturbation": "condition", "technology": "technology", "main type": "main_type"}


class Kang:
    """Kang's cells, dealt into a training and a test half."""

    def __init__(self, data, seed):
        self.rng = np.random.default_rng(seed)
        cells = ad.read_h5ad(data / "kang-ifnb.h5ad")
        self.cells = cells[cells.obs["cell_type"].isin(TYPES)].copy()
        obs = self.cells.obs
        obs["condition"] = np.where(obs["condition"] == "ctrl", "control", "treated")
        obs["held_out"] = self.rng.permutation(len(obs)) % 2 == 1
        obs["in_reference"] = obs["donor"].isin(obs["donor"].value_counts().index[:2])
        self.platform = self.rng.lognormal(0, PLATFORM_SD, cells.n_vars).astype(np.float32)

    def take(self, query):
        return self.cells[self.cells.obs.eval(query).to_numpy()].copy()

    def mix(self, cells, kinds, n, technology="bulk"):
        keys = {"cell_type_key": "cell_type", "donor_key": "donor", "condition_key": "condition"}
        mixed = ub.pp.pseudobulk(cells, **keys, kinds=kinds, n_samples=n, seed=int(self.rng.integers(1e9)))
        if technology == "bulk":
            mixed.X = (mixed.X * self.platform).round()
        mixed.obs["technology"] = technology
        mixed.obs["subject"] = mixed.obs.pop("donor")
        mixed.obs["main_type"] = mixed.obsm["proportions"].idxmax(axis=1)
        return mixed


def only_monocytes_stimulated(cells):
    """Let the control cells of the other types stand in both conditions."""
    is_control = cells.obs["condition"] == "control"
    is_responder = cells.obs["cell_type"] == RESPONDER
    unmoved = cells[is_control & ~is_responder].copy()
    unmoved.obs["condition"] = "treated"
    return ad.concat([cells[is_control | is_responder], unmoved], index_unique="-")


def judge_spaces(model, test, sources):
    error = model.get_proportions(test)[TYPES] - test.obsm["proportions"][TYPES]
    model.annotate(test)
    return {"f1": ub.tl.source_f1(test, sources), "rmse": float((error**2).mean(axis=None) ** 0.5)}


def matched(data, seed):
    kang = Kang(data, seed)
    training = kang.take("in_reference and not held_out")
    held_out = kang.take("in_reference and held_out")
    kinds = ["random", "dominant"]
    model = fit(combine(kang.mix(training, kinds, 240), training, seed, condition_key="condition"), seed)
    test = [kang.mix(held_out, kinds, 300, technology) for technology in ("bulk", "pseudobulk")]
    return judge_spaces(model, ad.concat(test, index_unique="-"), SOURCES)


def monocytes(data, method, seed):
    kang = Kang(data, seed)
    reference = kang.take("in_reference and condition == 'control'")
    bulk = kang.mix(only_monocytes_stimulated(kang.take("not in_reference and not held_out")), ["realistic"], 120)
    held_out = kang.take("not in_reference and held_out")
    adata = combine(bulk, reference, seed)
    if method in ("CVAE", "PCA"):
        return judge_response(from_baseline(method, adata, seed), held_out, kang.platform)
    model = fit(adata, seed, perturbation_space=method == "VAE")
    test = kang.mix(only_monocytes_stimulated(held_out), ["realistic"], 300)
    figures = judge_spaces(model, test, {"perturbation": "condition"})
    if method == "VAE":
        figures |= judge_response(from_model(model), held_out, kang.platform)
    return figures


def judge_response(prediction, cells, platform):
    """Compare with the held-out monocytes, on the genes that they express. The other types truly did not change."""
    cpm = {}
    for level in ("control", "treated"):
        own = cells[(cells.obs["cell_type"] == RESPONDER) & (cells.obs["condition"] == level)]
        reads = pd.Series(np.ravel(own.X.sum(axis=0)) * platform, cells.var_names)[prediction.treated.columns]
        cpm[level] = 1e6 * reads / reads.sum()
    cpm = pd.DataFrame(cpm).loc[lambda table: table.max(axis=1) > EXPRESSED_CPM]
    truth = np.log2((cpm["treated"] + 1) / (cpm["control"] + 1))
    changes = prediction.responses.pivot(index="gene", columns="cell_type", values="log2fc").loc[cpm.index]
    sizes = (changes**2).mean() ** 0.5
    return {
        "r_expression": np.log1p(prediction.treated.loc[RESPONDER]).corr(np.log1p(cpm["treated"])),
        "r_change": changes[RESPONDER].corr(truth),
        "size_true": truth.std(),
        "size_monocytes": sizes[RESPONDER],
        "size_others": sizes.drop(RESPONDER).mean(),
    }


def print_range(tables, heading):
    print(f"\n{heading}", pd.concat(tables).groupby(level=0, sort=False).agg(["mean", "min", "max"]), sep="\n")


if __name__ == "__main__":
    options = parser(__doc__, seeds=range(3), methods=[*METHODS, "VAE without perturbation space"])
    options.add_argument("--experiments", nargs="+", default=["matched", "monocytes"])
    args = options.parse_args()
    if "matched" in args.experiments:
        runs = [cached(args, f"vae-matched-{seed}", matched, args.data, seed) for seed in args.seeds]
        print_range([run["f1"] for run in runs], "Matched: F1 of each space for each source")
        print("RMSE of the proportions:", [round(run["rmse"], 3) for run in runs], flush=True)
    for method in args.methods if "monocytes" in args.experiments else ():
        runs = [
            cached(args, f"vae-monocytes-{method}-{seed}", monocytes, args.data, method, seed) for seed in args.seeds
        ]
        if "f1" in runs[0]:
            print_range([run.pop("f1") for run in runs], f"Monocytes, {method}: F1 for the perturbation")
        print(f"\nMonocytes, {method}", pd.DataFrame(runs).agg(["mean", "min", "max"]), sep="\n", flush=True)
