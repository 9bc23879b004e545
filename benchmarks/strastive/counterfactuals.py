"""kang-ifnb: how well `at=` predicts the response to interferon, beside adding a mean shift.

The change is that of log(1 + counts per 10,000) in a type's summed cells, in the model's 2,000 genes.

hidden  One type's stimulated cells are taken out. The mean shift is that of the other types, and all donors are scored.
seen    Nothing is hidden. The mean shift is the type's own in the training donors, and the other donors are scored.
"""

import numpy as np

import unbraid as ub
from benchmarks.harness import cached, parser, report
from benchmarks.strastive.common import QUIET, SEEDS, read, strastive

TYPES = ["CD14+ Monocytes", "CD4 T cells", "B cells"]


def profile(counts):
    sums = np.ravel(np.asarray(counts.sum(axis=0)))
    return np.log1p(1e4 * sums / sums.sum())


def change(cells, chosen):
    treated = (cells.obs["condition"] == "stim").to_numpy()
    return profile(cells.X[chosen & treated]) - profile(cells.X[chosen & ~treated])


def score(model, cells, scored, mean_shift):
    controls = cells[scored & (cells.obs["condition"] == "ctrl").to_numpy()]
    before, after = (profile(model.get_normalized_expression(controls, at={"condition": c})) for c in ("ctrl", "stim"))
    observed = change(cells, scored)
    figures = {}
    for name, predicted in {"at": after - before, "mean shift": mean_shift}.items():
        figures[f"{name}: r"] = np.corrcoef(predicted, observed)[0, 1]
        figures[f"{name}: RMSE"] = np.sqrt(np.mean((predicted - observed) ** 2))
    return figures


def run(cells, hidden, seed):
    types = cells.obs["cell_type"].to_numpy()
    kept = ~((types == hidden) & (cells.obs["condition"] == "stim").to_numpy())
    model = strastive(cells[kept].copy(), "condition", seed)
    model.train(**QUIET)
    train = cells.obs["donor"].isin(model.adata.obs["donor"].iloc[model.train_indices]).to_numpy()
    if hidden:
        others = np.mean([change(cells, train & (types == name)) for name in set(types) - {hidden}], axis=0)
        return [{"case": "hidden", "type": hidden} | score(model, cells, types == hidden, others)]
    return [
        {"case": "seen", "type": name} | score(model, cells, ~train & own, change(cells, train & own))
        for name in TYPES
        for own in [types == name]
    ]


if __name__ == "__main__":
    args = parser(__doc__, seeds=SEEDS).parse_args()
    kang = read(args.data, "kang-ifnb")
    kang = kang[:, ub.tl.informative_genes(kang)].copy()
    report(
        (
            {"seed": seed} | row
            for seed in args.seeds
            for hidden in ["", *TYPES]
            for row in cached(args, f"counterfactuals-{hidden}-{seed}", run, kang, hidden, seed)
        ),
        by="case",
    )
