"""Shares of cells against flow cytometry, for two cohorts with each of three references.

Both sides are summed into the broad types that the cohort measured (B, CD4 T, CD8 T, NK,
monocytes; Hoek has T cells whole) and rescaled to one. Other types are left out.
Prints the RMSE over samples and types, and Pearson's r across samples, averaged over types.
NNLS runs on BuDDI's markers, and is scored as returned and divided by cell size.
"""

import re

import numpy as np
import pandas as pd
from common import cached, fit, parser, read_cohort, read_reference
from scipy.optimize import nnls

BROAD = {
    "CD8 T": r"CD8",
    "CD4 T": r"CD4(?!\d)|Treg",
    "T": r"^T$",
    "B": r"(^|\s)B(\b|$)|Plasma cells",
    "NK": r"NK",
    "Mono": r"Mono",
}


def broad_type(name):
    return next((broad for broad, pattern in BROAD.items() if re.search(pattern, name)), None)


def broad_shares(table, whole_t):
    names = [broad_type(name) for name in table.columns]
    if whole_t:
        names = ["T" if name in ("CD4 T", "CD8 T") else name for name in names]
    summed = table.T.groupby(pd.Series(names, table.columns)).sum().T
    return summed.div(summed.sum(axis=1), axis=0)


def score(measured, estimated):
    whole_t = "T" in measured.columns
    truth = broad_shares(measured, whole_t)
    found = broad_shares(estimated.loc[measured.index], whole_t)[truth.columns]
    return {
        "rmse": float(np.sqrt(((found - truth) ** 2).to_numpy().mean())),
        "r": float(found.corrwith(truth).fillna(0).mean()),
    }


def least_squares(bulk, reference, markers):
    genes = markers.intersection(reference.var_names)
    means = reference[:, genes].to_df().groupby(reference.obs["cell_type"], observed=True).mean()
    sizes = pd.Series(np.ravel(reference.X.sum(axis=1)), reference.obs_names)
    sizes = sizes.groupby(reference.obs["cell_type"], observed=True).mean()
    signature = means.div(sizes, axis=0).to_numpy().T
    rna = pd.DataFrame([nnls(signature, row)[0] for row in bulk[:, genes].X], bulk.obs_names, list(means.index))
    return rna, rna / sizes.to_numpy()


def run(data, cohort, reference_name):
    bulk, reference = read_cohort(data, cohort), read_reference(data, reference_name)
    model = fit(bulk, reference)
    as_returned, by_size = least_squares(bulk, reference, model.adata.var_names[model.adata.var["marker"]])
    shares = {"BuDDI": model.get_proportions(), "NNLS": as_returned, "NNLS by size": by_size}
    return shares, model.get_proportion_intervals()


def coverage(measured, intervals):
    """Count the flow values inside the broad types' intervals. These are sums of bounds, which is generous."""
    whole_t = "T" in measured.columns
    share, lower, upper = (
        intervals.pivot(index="sample", columns="cell_type", values=key).loc[measured.index]
        for key in ("share", "lower", "upper")
    )
    truth, known = broad_shares(measured, whole_t), [name for name in share if broad_type(name)]
    lower, upper = (
        broad_shares(bound, whole_t)[truth.columns].mul(bound[known].sum(axis=1) / share[known].sum(axis=1), axis=0)
        for bound in (lower, upper)
    )
    return {"covered": ((lower <= truth) & (truth <= upper)).mean(axis=None), "width": (upper - lower).mean(axis=None)}


if __name__ == "__main__":
    args, rows = parser(__doc__).parse_args(), []
    for cohort in ("finotello-tpm", "hoek"):
        measured = pd.read_csv(args.data / cohort / "fractions.csv", index_col=0)
        for reference in ("hao", "pbmc3k", "kang-ifnb"):
            shares, intervals = cached(args, f"flow-{cohort}-{reference}", run, args.data, cohort, reference)
            for method, table in shares.items():
                own = coverage(measured, intervals) | {"unknown": table["unknown"].mean()} if method == "BuDDI" else {}
                rows.append({"method": method, "cohort": cohort, "reference": reference} | score(measured, table) | own)
    table = pd.DataFrame(rows).sort_values("method", kind="stable")
    print(table.to_string(index=False), table.groupby("method").mean(numeric_only=True), sep="\n")
    unknown = cached(args, "flow-newman-pbmc3k", run, args.data, "newman", "pbmc3k")[0]["BuDDI"]["unknown"]
    neutrophils = pd.read_csv(args.data / "newman" / "fractions.csv", index_col=0)["Neutrophils"]
    print(
        f"newman: unknown {unknown.mean():.2f}, neutrophils {neutrophils.mean():.2f}, r {unknown.corr(neutrophils):.2f}"
    )
