"""Responses planted in real donors: the second test of BuDDI. See donor_cohorts.py for the cohorts.

Beside the figures of planted_cohort.py: named (the type got "yes"), wrong_yes and wrong_no (counts of verdicts),
covered (the share of true changes inside their intervals), width (the median interval of the calls), and strength_r
(the treated patients' scores in that type against their true strength).
"""

import numpy as np
import pandas as pd

import unbraid as ub
from benchmarks.buddi import planted_cohort
from benchmarks.buddi.common import DESIGN, as_bulk, fit, score_regulation
from benchmarks.buddi.donor_cohorts import COHORTS, simulate
from benchmarks.harness import cached, parser

METHODS = {"buddi": ub.BuDDI, "no-factors": lambda adata, **options: ub.BuDDI(adata, n_latent=0, **options)}


def run(data, cohort, respond, seed, method):
    counts, sheet, reference, truth = simulate(data, COHORTS[cohort][0], respond, seed)
    model = fit(as_bulk(counts, sheet[["condition"]]), reference, build=METHODS[method], **DESIGN)
    responses = model.differential_expression().astype({"cell_type": str, "gene": str})
    verdicts = model.get_responders().set_index("cell_type")["responded"]
    figures = planted_cohort.score(truth, responses) | {
        "wrong_yes": (verdicts.drop(respond, errors="ignore") == "yes").sum()
    }
    figures |= score_regulation(truth["log2fc"], truth["log2fc"].abs() > 1, model.differential_regulation())
    if respond == "none":
        return figures
    change, calls = truth["log2fc"][truth["log2fc"] != 0], responses.query("q < 0.05")
    found = responses.set_index(["cell_type", "gene"]).reindex(change.index)
    scores = model.get_patient_scores().query("cell_type == @respond").set_index("sample")["score"].astype(float)
    return figures | {
        "named": int(verdicts[respond] == "yes"),
        "wrong_no": int(verdicts[respond] == "no"),
        "covered": change.between(found["lower"], found["upper"]).mean(),
        "width": (calls["upper"] - calls["lower"]).median(),
        "strength_r": sheet.query("strength > 0")["strength"].corr(scores),
    }


def summarise(runs):
    return pd.Series(
        {
            **runs[["auprc", "power", "covered", "width", "strength_r"]].mean(),
            "false_calls": (runs["calls"] * runs["false_calls"]).sum() / max(runs["calls"].sum(), 1),
            "regulation_false": np.average(runs["regulation_false"], weights=runs["regulation_calls"] + 1e-9),
            "regulation_placed": np.average(runs["regulation_placed"], weights=runs["regulation_calls"] + 1e-9),
            "null_cohorts_with_calls": (runs["auprc"].isna() & (runs["calls"] + runs["regulation_calls"] > 0)).sum(),
            "worst_false_calls": runs.query("calls >= 20")["false_calls"].max(),
            **runs[["named", "wrong_no"]].sum(),
            "cohorts_with_wrong_yes": (runs["wrong_yes"] > 0).sum(),
        }
    )


if __name__ == "__main__":
    options = parser(__doc__, seeds=[0, 1])
    options.add_argument("--methods", nargs="+", choices=METHODS, default=["buddi"])
    options.add_argument("--cohorts", nargs="+", choices=COHORTS, default=list(COHORTS))
    args = options.parse_args()
    cases = [
        {"cohort": cohort, "respond": respond, "seed": seed, "method": method}
        for method in args.methods
        for cohort in args.cohorts
        for respond in [*COHORTS[cohort][1], "none"]
        for seed in args.seeds
    ]
    runs = pd.DataFrame(
        case | cached(args, "-".join(map(str, ["donors", *case.values()])), run, args.data, *case.values())
        for case in cases
    )
    print(runs.drop(columns=["r", "slope"]).to_string(index=False))
    for keys in (["method", "cohort"], ["method", "seed"], ["method"]):
        print(runs.groupby(keys, sort=False)[list(runs.columns[4:])].apply(summarise))
