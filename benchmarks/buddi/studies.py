"""Real responses, which many types share: the first test of BuDDI. See study_cohorts.py for the studies.

Figures are on each type's expressed genes, in the types with 3% of the reads or more. A real change is one beyond 0.5
that the type's own cells show at an FDR of 0.05. auprc ranks them by |log2fc| and with the right sign, and power is
the share of them that are called. A call is false if the measured change is under 0.1 or of the other sign. A type
responds if 2% of its genes have a real change. composition is the RMSE of the types' log2 changes in proportion.
The method `bulk` gives every type the bulk's own change. With `--patients`, that many patients and controls give their
cells as the reference, and the method `cells` gives each type the change in those.
"""

import numpy as np
import pandas as pd

from benchmarks.buddi import real
from benchmarks.buddi.common import DESIGN, as_bulk, fit, score_regulation
from benchmarks.buddi.study_cohorts import STUDIES, compare, simulate, summed
from benchmarks.harness import cached, parser


def real_changes(truth):
    return (truth["q"] < 0.05) & (truth["log2fc"].abs() > 0.5)


def score_responses(truth, responses):
    figures = real.score(truth["log2fc"], responses)
    found = responses.set_index(["cell_type", "gene"]).reindex(truth.index)
    estimate, called, changed = found["log2fc"].fillna(0), found["q"] < 0.05, real_changes(truth)
    along = np.sign(estimate) * truth["log2fc"]
    figures["false_calls"] = float((called & (along < 0.1)).sum() / max(called.sum(), 1))
    hits = (changed & (along > 0)).to_numpy()[np.argsort(-estimate.abs().to_numpy(), kind="stable")]
    figures["auprc"] = float((hits.cumsum() / np.arange(1, len(hits) + 1))[hits].sum() / max(changed.sum(), 1))
    return figures | {"power": float((called & changed & (along > 0)).sum() / max(changed.sum(), 1))}


def score_composition(model, shares, condition):
    def log_ratios(table):
        return np.log2(table.groupby(condition).mean()).diff().iloc[1]

    found = model.get_proportions(of="RNA")[shares.columns]
    true, estimated = (log_ratios(table.div(table.sum(axis=1), axis=0)) for table in (shares, found))
    calls = model.differential_composition().set_index("cell_type").reindex(shares.columns).query("q < 0.05")
    return {
        "composition": ((estimated - true) ** 2).mean() ** 0.5,
        "composition_calls": len(calls),
        "composition_false": (np.sign(calls["log2fc"]) * log_ratios(shares)[calls.index] < 0.15).sum(),
    }


def run(data, patients, study, seed, method):
    counts, sheet, reference, truth, shares = simulate(data, STUDIES[study], seed, patients)
    if method == "cells":
        reads = summed(reference)
        changes = {name: compare(reads.loc[name], everywhere=True) for name in truth.index.unique("cell_type")}
        return score_responses(truth, pd.concat(changes, names=["cell_type", "gene"]).reset_index())
    if method == "bulk":
        change = compare(counts.T.set_axis(pd.MultiIndex.from_frame(sheet)), everywhere=True)
        responses = pd.concat(dict.fromkeys(truth.index.unique("cell_type"), change), names=["cell_type", "gene"])
        return score_responses(truth, responses.reset_index())
    subject_key = "subject" if sheet["subject"].duplicated().any() else None
    inputs = {"condition_key": "condition"} if patients else {}
    model = fit(as_bulk(counts, sheet), reference, inputs=inputs, subject_key=subject_key, **DESIGN)
    responding = real_changes(truth).groupby("cell_type").mean() >= 0.02
    verdicts = model.get_responders().set_index("cell_type")["responded"][responding.index[responding]]
    return (
        score_responses(truth, model.differential_expression().astype({"cell_type": str, "gene": str}))
        | score_regulation(truth["log2fc"], real_changes(truth), model.differential_regulation())
        | score_composition(model, shares, sheet["condition"])
        | {"responding": len(verdicts), "named": (verdicts == "yes").sum(), "wrong_no": (verdicts == "no").sum()}
    )


if __name__ == "__main__":
    options = parser(__doc__, seeds=[0, 1, 2], methods=["buddi", "bulk"])
    options.add_argument("--patients", type=int, default=0)
    options.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    args = options.parse_args()
    cases = [
        (args.patients, study, seed, method) for study in args.studies for method in args.methods for seed in args.seeds
    ]
    runs = pd.DataFrame(
        [cached(args, "-".join(map(str, ["studies", *case])), run, args.data, *case) for case in cases],
        pd.MultiIndex.from_tuples(cases, names=["patients", "study", "seed", "method"]),
    )
    print(runs.groupby(["study", "method"], sort=False).agg(["mean", "min", "max"]).T.to_string())
