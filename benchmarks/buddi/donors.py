"""Responses planted in real donors: the main test of BuDDI. See donor_cohorts.py for the cohorts.

Beside the figures of planted_cohort.py: named (the type got "yes"), wrong_yes and wrong_no (counts of verdicts),
covered (the share of true changes inside their intervals), width (the median interval of the calls), and strength_r
(the treated patients' scores in that type against their true strength). `--methods` also leaves out each space in turn.
"""

from unittest import mock

import pandas as pd

import unbraid as ub
from benchmarks.buddi import planted_cohort
from benchmarks.buddi.common import DESIGN, as_bulk, fit
from benchmarks.buddi.donor_cohorts import COHORTS, simulate
from benchmarks.harness import cached, parser
from unbraid.buddi.mixture._analysis import Analysis


def without_scale(name):
    """Build a model in which one variance component is held at zero."""

    def build(adata, **options):
        model = ub.BuDDI(adata, **options)
        model.module.log_scale[name].requires_grad_(False).fill_(-7)
        return model

    return build


class Untrained(ub.BuDDI):
    def train(self, **options):
        super().train(1, lr=0, **options)


class EqualStrengths(ub.BuDDI):
    def train(self, **options):
        with mock.patch.object(Analysis, "_strengths", lambda self, index, contrast: contrast.column):
            super().train(**options)


METHODS = {
    "buddi": ub.BuDDI,
    "no-slack": lambda adata, **options: ub.BuDDI(adata, n_latent=0, **options),
    "no-perturbation": EqualStrengths,
    "no-technology": without_scale("platform"),
    "no-sample": without_scale("within"),
    "untrained": Untrained,
}


def run(data, cohort, respond, seed, method):
    counts, sheet, reference, truth = simulate(data, COHORTS[cohort][0], respond, seed)
    model = fit(as_bulk(counts, sheet[["condition"]]), reference, build=METHODS[method], **DESIGN)
    responses = model.differential_expression().astype({"cell_type": str, "gene": str})
    verdicts = model.get_responders().set_index("cell_type")["responded"]
    figures = planted_cohort.score(truth, responses) | {
        "wrong_yes": (verdicts.drop(respond, errors="ignore") == "yes").sum()
    }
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
    for keys in (["method", "cohort"], ["method"]):
        print(runs.groupby(keys, sort=False)[list(runs.columns[4:])].apply(summarise))
