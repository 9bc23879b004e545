"""Patients' cells beside the bulk. How much they add to real responses is in `studies`.

null: liu-covid's patients beside real samples that are split at random, so that nothing may replicate.
one: the cells respond in all types, and the bulk in one, whose cells alone come from treated people.
scores: cohorts with no labels, and the same samples after a change of composition alone.
"""

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks import harness
from benchmarks.buddi import donor_cohorts
from benchmarks.buddi.common import DESIGN, as_bulk, fit, read_cohort, table
from benchmarks.buddi.real import COVID_TYPES, linsley

CELLS = {"condition_key": "condition"}
ONE_TYPE = {"kang-ifnb": ["CD14+ Monocytes", "CD4 T cells", "B cells"], "liu-covid": ["Mono", "CD4T", "B"]}
PLATFORM_SD = 0.5


def read_cells(data, name):
    """Return a study's cells, with the conditions `control` and `treated`."""
    cells = ad.read_h5ad(data / f"{name}.h5ad")
    obs = cells.obs[["donor", "condition", "cell_type"]].astype(str)
    obs["condition"] = np.where(obs["condition"].isin(["ctrl", "healthy"]), "control", "treated")
    if name == "liu-covid":
        obs["cell_type"] = obs["cell_type"].map({fine: name for name, own in COVID_TYPES.items() for fine in own})
    return ad.AnnData(cells.X, obs, cells.var[[]])[obs["cell_type"].notna()].copy()


def null(data, seed):
    counts, sheet, _, _ = donor_cohorts.simulate(data, donor_cohorts.covid, "none", seed)
    model = fit(as_bulk(counts, sheet[["condition"]]), read_cells(data, "liu-covid"), inputs=CELLS, **DESIGN)
    replicates = model.get_replication()["replicates"]
    row = {
        "yes": (model.get_responders()["responded"] == "yes").sum(),
        "calls": (model.differential_expression()["q"] < 0.05).sum(),
        "regulation": (model.differential_regulation()["q"] < 0.05).sum(),
        "replicates": (replicates == "yes").sum(),
    }
    return {"seed": seed, **row, "says_no": (replicates == "no").any() and not row["replicates"]}


def one_type(data, name, responder, seed):
    """Split each control's cells in two samples, and give the second the `responder` cells of a treated person."""
    rng = np.random.default_rng(seed)
    cells = read_cells(data, name)
    obs = cells.obs
    is_control = obs["condition"] == "control"
    is_responder = obs["cell_type"] == responder
    treated = rng.permutation(obs["donor"][~is_control].unique())
    controls = treated if name == "kang-ifnb" else rng.permutation(obs["donor"][is_control].unique())
    first_half = rng.random(len(obs)) < 0.5

    def reads(flags):
        return np.ravel(cells.X[flags.to_numpy()].sum(axis=0))

    samples = {}
    for control, patient in zip(controls[2:], treated[2:], strict=False):
        own = is_control & (obs["donor"] == control)
        response = reads(~is_control & (obs["donor"] == patient) & is_responder)
        response = rng.poisson(response * reads(own & ~first_half & is_responder).sum() / max(response.sum(), 1))
        samples["control", control] = reads(own & first_half)
        samples["treated", control] = reads(own & ~first_half & ~is_responder) + response
    counts = pd.DataFrame(samples, cells.var_names)
    sheet = counts.columns.to_frame(index=False, name=["condition", "subject"]).rename(index=str)
    counts = counts.set_axis(sheet.index, axis=1).mul(rng.lognormal(0, PLATFORM_SD, len(counts)), axis=0).round()
    reference = cells[obs["donor"].isin([*treated[:2], *controls[:2]])].copy()
    model = fit(as_bulk(counts, sheet), reference, inputs=CELLS, subject_key="subject", **DESIGN)
    replicating = model.get_replication().query("replicates == 'yes'")["cell_type"]
    called = model.differential_expression().query("q < 0.05")["cell_type"]
    return {
        "case": f"{name} {responder}",
        "seed": seed,
        "replicates": (replicating == responder).sum(),
        "others_replicate": (replicating != responder).sum(),
        "calls": (called == responder).sum(),
        "others_calls": (called != responder).sum(),
    }


def by_sample(model, bulk=None):
    return model.get_patient_scores(bulk).pivot(index="sample", columns="cell_type", values="score")


def covid_scores(data):
    bulk = read_cohort(data, "arunachalam-covid")
    state = bulk.obs["disease_state"].astype(str).loc[lambda labels: labels != "Convalescent"]
    bulk.obs = bulk.obs[[]]
    model = fit(bulk, read_cells(data, "liu-covid"), inputs=CELLS, **DESIGN)
    scores = by_sample(model).loc[state.index]
    scores["mean"] = scores.mean(axis=1)
    print("AUC of patients against the healthy")
    print(scores.apply(lambda column: roc_auc_score(state == "COVID-19", column)).to_string())

    reads, _ = donor_cohorts.covid(data, None)
    counts = table(data / "arunachalam-covid").T
    usual = by_sample(model, as_bulk(counts.T))
    moves = {}
    for name, part in reads.items():
        grown = counts.add(part * (donor_cohorts.GROWTH - 1), fill_value=0).round()
        moves[name] = (by_sample(model, as_bulk(grown.T)) - usual).mean()
    print("The mean move of each score (columns) when one type grows by half (rows)")
    print(pd.DataFrame(moves).T.to_string())


def interferon_scores(data):
    cpm, sheet, _ = linsley(data)
    sheet = sheet[(sheet["celltype"] == "Whole Blood") & sheet["diseasestatus"].str.startswith("MS")]
    model = fit(
        as_bulk(cpm.loc[sheet.index].T), read_cells(data, "kang-ifnb"), inputs=CELLS | {"unit": "cpm"}, **DESIGN
    )
    scores = by_sample(model).loc[sheet.index]
    scores["mean"] = scores.mean(axis=1)
    scores = scores.set_axis(pd.MultiIndex.from_frame(sheet[["diseasestatus", "subject"]]))
    print("After interferon beta, less before")
    print((scores.loc["MS posttreatment"] - scores.loc["MS pretreatment"]).to_string())


def main():
    options = harness.parser(__doc__, seeds=[0])
    options.add_argument("test", choices=["null", "one", "scores"])
    args = options.parse_args()
    if args.test == "null":
        rows = [harness.cached(args, f"patients-null-{seed}", null, args.data, seed) for seed in args.seeds]
        print(pd.DataFrame(rows).to_string(index=False))
    elif args.test == "one":
        cases = [(name, each, seed) for name, types in ONE_TYPE.items() for each in types for seed in args.seeds]
        harness.report([harness.cached(args, f"patients-{case}", one_type, args.data, *case) for case in cases], "case")
    else:
        covid_scores(args.data)
        interferon_scores(args.data)


if __name__ == "__main__":
    main()
