"""Real studies with nothing planted: each sample's cells are summed to a bulk, and the truth is what each type shows.

The bulk gets a platform effect of its own in every gene. `kang` and `berlin` have another laboratory's reference,
which lacks Berlin's plasmablasts and neutrophils. With `patients`, that many treated people and as many controls
leave the bulk, and their cells are the reference.
"""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.buddi.real import COVID_TYPES

PLATFORM_SD, EXPRESSED_CPM, SCORED_SHARE, FEWEST_READS, PRIOR_DF = 0.5, 30, 0.03, 5000, 4
BLOOD = {
    "B": ["B", "B cells"],
    "CD4T": ["Naive CD4 T", "Memory CD4 T", "CD4 T cells", "CD4 T"],
    "CD8T": ["CD8 T", "CD8 T cells"],
    "NK": ["NK", "NK cells"],
    "CD14": ["CD14+ Mono", "CD14+ Monocytes", "CD14 monocytes"],
    "CD16": ["FCGR3A+ Mono", "FCGR3A+ Monocytes", "CD16 monocytes"],
    "DC": ["DC", "Dendritic cells"],
}


def labelled(cells, control, treated, types):
    """Keep two conditions, and give every study the same columns and names."""
    cells = cells[cells.obs["condition"].isin([control, treated])]
    obs = cells.obs[["donor", "condition", "cell_type"]].astype(str)
    obs["condition"] = obs["condition"].map({control: "control", treated: "treated"})
    obs["cell_type"] = obs["cell_type"].replace({label: name for name, labels in types.items() for label in labels})
    return ad.AnnData(cells.X, obs, cells.var[[]])


def pbmc3k(data):
    cells = ad.read_h5ad(data / "pbmc3k.h5ad")
    cells.obs["donor"], cells.obs["condition"] = "one", "control"
    return labelled(cells, "control", "treated", BLOOD)


def schulte(data):
    sums = ad.read_h5ad(data / "schulte-covid-berlin.h5ad")
    return labelled(sums[:, sums.var.filter(like="complete").all(axis=1)], "mild", "severe", BLOOD), pbmc3k(data)


STUDIES = {  # Each gives its cells, and a reference or the number of controls to set aside as one.
    "kang": lambda data: (labelled(ad.read_h5ad(data / "kang-ifnb.h5ad"), "ctrl", "stim", BLOOD), pbmc3k(data)),
    "berlin": schulte,
    "liu": lambda data: (labelled(ad.read_h5ad(data / "liu-covid.h5ad"), "healthy", "COVID-19", COVID_TYPES), 4),
    "soelter": lambda data: (labelled(ad.read_h5ad(data / "soelter-3xtg.h5ad"), "WT", "3xTg-AD", {}), 1),
}


def summed(cells):
    """Return the reads by type, condition and donor."""
    groups = cells.obs.groupby(["cell_type", "condition", "donor"], observed=True).indices
    return pd.DataFrame(
        {key: np.asarray(cells.X[rows].sum(0)).ravel() for key, rows in groups.items()}, cells.var_names
    ).T


def compare(reads, everywhere=False):
    """A moderated t-test of rows by condition and donor. Rows weigh by the root of their reads."""
    reads = reads[reads.sum(axis=1) >= min(FEWEST_READS, reads.sum(axis=1).median())]
    cpm, weights = 1e6 * reads.div(reads.sum(axis=1), axis=0), np.sqrt(reads.sum(axis=1))
    means = cpm.mul(weights, axis=0).groupby(level=0).sum().div(weights.groupby(level=0).sum(), axis=0)
    if len(means) < 2:
        return pd.DataFrame({"log2fc": [], "q": []})
    expressed = means.max() > EXPRESSED_CPM
    change = np.log2((means.loc["treated"] + 5) / (means.loc["control"] + 5))
    change -= change[expressed].median()
    groups = [np.log2(cpm.loc[name] + 1e6 / reads.sum(axis=1).median()) for name in ("control", "treated")]
    pairs = (groups[1] - groups[0]).dropna()
    parts = [pairs] if len(pairs) > len(reads) / 3 else groups
    df = sum(len(part) - 1 for part in parts)
    variance = sum(((part - part.mean()) ** 2).sum() for part in parts) / max(df, 1)
    trend = variance.groupby(pd.qcut(means.mean().rank(method="first"), 20), observed=True).transform("median")
    error = np.sqrt((df * variance + PRIOR_DF * trend) / (df + PRIOR_DF) * sum(1 / len(part) for part in parts)) + 1e-6
    table = pd.DataFrame({"log2fc": change, "q": 2 * stats.t.sf(change.abs() / error, df + PRIOR_DF)})[
        expressed | everywhere
    ]
    return table.assign(q=stats.false_discovery_control(table["q"])).rename_axis("gene")


def simulate(data, load, seed, patients=0):
    """Return the bulk, its sample sheet, the reference, the true responses and the true proportions of RNA."""
    rng, (cells, reference) = np.random.default_rng(seed), load(data)
    obs, aside = cells.obs, []
    if patients or isinstance(reference, int):
        treated, controls = (
            rng.permutation(obs.query("condition == @name")["donor"].unique()) for name in ("treated", "control")
        )
        aside = list(treated[:patients])
        controls = sorted(controls, key=lambda donor: donor not in aside)  # in a paired study they are the same people
        aside += controls[: patients or reference]
        reference = cells[obs["donor"].isin(aside)].copy()
    if not patients:
        reference = reference[reference.obs["condition"] == "control"].copy()
        del reference.obs["condition"]
    reads = summed(cells[~obs["donor"].isin(aside)])
    bulk = reads.groupby(level=[1, 2]).sum()
    shares = reads.sum(axis=1).unstack(0).fillna(0).div(bulk.sum(axis=1), axis=0)
    scored = [
        name for name in shares if shares[name].mean() >= SCORED_SHARE and name in set(reference.obs["cell_type"])
    ]
    truth = pd.concat({name: compare(reads.loc[name]) for name in scored}, names=["cell_type", "gene"])
    names = pd.Index([f"{donor}_{condition}" for condition, donor in bulk.index], name="sample")
    sheet = bulk.index.to_frame(name=["condition", "subject"]).set_axis(names)
    bulk = (bulk * rng.lognormal(0, PLATFORM_SD, bulk.shape[1])).round().astype(int).set_axis(names)
    return bulk.T.rename_axis("gene"), sheet, reference, truth, shares[scored].set_axis(names)
