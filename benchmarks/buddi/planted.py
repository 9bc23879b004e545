"""Planted responses: the ranking of genes, the error rate of calls, the verdicts and the share intervals.

See planted_cohort.py for the cohorts and the scores. A case is the responding types joined by "+", or "all".
"""

import pandas as pd
from common import bulk_fold_change, cached, fit, parser
from planted_cohort import TYPES, score, simulate


def run(data, case, seed, paired, method):
    respond = {"all": TYPES, "none": []}.get(case, case.split("+"))
    bulk, reference, truth, shares = simulate(data, respond, seed, paired=paired)
    if method == "bulk fold change":
        return score(truth, bulk_fold_change(bulk, TYPES, "subject" if paired else None))
    design = {"condition_key": "condition", "control": "control", "subject_key": "subject"}
    model = fit(bulk, reference, seed=seed, decoder=method, **design)
    responses = model.differential_expression()
    figures = score(truth, responses) | {"share_rmse": ((model.get_proportions() - shares) ** 2).mean(axis=None) ** 0.5}
    if method == "dense":
        return figures
    bounds = model.get_proportion_intervals().set_index(["sample", "cell_type"]).reindex(shares.stack().index)
    figures["share_covered"] = shares.stack().between(bounds["lower"], bounds["upper"]).mean()
    figures["share_width"] = (bounds["upper"] - bounds["lower"]).mean()
    calls = responses.query("q < 0.05").astype({"cell_type": str, "gene": str}).set_index(["cell_type", "gene"])
    figures["calls_covered"] = truth["log2fc"].reindex(calls.index).between(calls["lower"], calls["upper"]).mean()
    verdicts = model.get_responders().set_index("cell_type")["responded"]
    return figures | {"verdicts": [(name, verdict, name in respond) for name, verdict in verdicts.items()]}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", default=["CD14", "CD4T+B", "NK", "all"])
    options.add_argument("--seeds", nargs="+", type=int, default=range(5))
    options.add_argument("--methods", nargs="+", default=["mixture", "bulk fold change", "dense"])
    options.add_argument("--unpaired", action="store_true")
    args, rows = options.parse_args(), []
    for seed in args.seeds:
        for case in args.cases:
            for method in args.methods:
                inputs = case, seed, not args.unpaired, method
                figures = cached(args, "planted-" + "-".join(map(str, inputs)), run, args.data, *inputs)
                rows.append({"case": case, "method": method, "seed": seed} | figures)
    table = pd.DataFrame(rows)
    print(table.drop(columns="seed").groupby(["case", "method"], sort=False).mean(numeric_only=True))
    if "verdicts" in table:
        verdicts = [
            (row.case, *entry) for row in table.dropna(subset="verdicts").itertuples() for entry in row.verdicts
        ]
        verdicts = pd.DataFrame(verdicts, columns=["case", "cell_type", "verdict", "responds"])
        print(pd.crosstab([verdicts["case"], verdicts["cell_type"]], verdicts["verdict"]))
        print(pd.crosstab(verdicts["responds"], verdicts["verdict"]))
