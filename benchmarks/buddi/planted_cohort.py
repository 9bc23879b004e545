"""Bulk samples mixed from real Kang cells with a known response, and the scores for it.

The reference holds control cells of four donors; the bulk is mixed from the other four.
Responding types change by their real IFN-beta fold changes, and the others not at all.
Every cohort also has subject variation, a platform effect, and fewer T cells under treatment.

auprc ranks all gene and type pairs by |log2fc|, against true changes beyond twofold; power is the
share of those called at q < 0.05. false_calls is the share of calls with no true change or the
wrong sign. r and slope compare fold changes on the responding types' expressed genes.
"""

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

LABELS = {
    "CD14+ Monocytes": "CD14",
    "FCGR3A+ Monocytes": "CD16",
    "CD4 T cells": "CD4T",
    "CD8 T cells": "CD8T",
    "NK cells": "NK",
    "B cells": "B",
}
TYPES = list(LABELS.values())
MEAN_SHARES = np.array([0.20, 0.05, 0.38, 0.15, 0.11, 0.11])
TREATED_SHIFT = np.array([1.2, 1.0, 0.8, 0.8, 1.0, 1.0])
SHARE_CONCENTRATION = 25
PLATFORM_SD, SUBJECT_SD, SAMPLE_SD = 0.7, 0.15, 0.10  # natural-log scale, per gene
READS = 2e7
EXPRESSED_CPM = 20


def real_response(cells):
    """Return the log fold change of each gene in one type, zero where it is not clear."""
    groups = [cells.X[(cells.obs["condition"] == c).to_numpy()].toarray() for c in ("ctrl", "stim")]
    means = [(g.sum(0) + 1) / len(g) for g in groups]
    variance = sum((g.var(0) / m**2 + 1 / (len(g) * m)) / len(g) for g, m in zip(groups, means, strict=True))
    change = np.log(means[1] / means[0])
    change -= np.median(change[np.minimum(*means) > 0.1])
    return np.where(np.abs(change) > 3 * np.sqrt(variance), change, 0.0)


def simulate(data, respond, seed, subjects=16, paired=True, shift=TREATED_SHIFT):
    """Return the bulk, the reference, the true responses and the true shares."""
    rng = np.random.default_rng(seed)
    kang = ad.read_h5ad(data / "kang-ifnb.h5ad")
    kang = kang[kang.obs["cell_type"].isin(LABELS)].copy()
    kang.obs["cell_type"] = kang.obs["cell_type"].map(LABELS).astype(str)
    control = kang[kang.obs["condition"] == "ctrl"]
    by_size = control.obs["donor"].value_counts().index.to_numpy().reshape(-1, 2)
    in_reference = control.obs["donor"].isin([rng.choice(pair) for pair in by_size])
    reference, pool = control[in_reference].copy(), control[~in_reference]
    reference.obs = reference.obs[["donor", "cell_type"]]

    pools = [pool.X[(pool.obs["cell_type"] == t).to_numpy()].toarray().astype(float) for t in TYPES]
    still = np.zeros(kang.n_vars)
    change = np.array([real_response(kang[kang.obs["cell_type"] == t]) if t in respond else still for t in TYPES])

    def lognormal(sd):
        return np.exp(rng.normal(0, sd, kang.n_vars))

    def new_subject():
        """Reweight the real cells, which keeps their covariance and heavy tails."""
        profiles = [rng.dirichlet(np.ones(len(p))) @ p + 0.5 / len(p) for p in pools]
        return np.array(profiles) * lognormal(SUBJECT_SD), rng.dirichlet(SHARE_CONCENTRATION * MEAN_SHARES)

    platform = lognormal(PLATFORM_SD)
    bulk, sheet, shares = {}, {}, {}
    for i in range(subjects):
        for treated in (0, 1):
            if not (paired and treated):
                subject, (profiles, usual) = f"P{len(bulk):02d}", new_subject()
            mean = usual * shift**treated
            share = rng.dirichlet(200 * mean / mean.sum())
            mix = share @ (profiles * np.exp(change * treated)) * platform * lognormal(SAMPLE_SD)
            name = f"S{2 * i + treated:02d}"
            bulk[name] = rng.poisson(mix / mix.sum() * READS * rng.uniform(0.5, 1.5))
            sheet[name] = {"subject": subject, "condition": ("control", "treated")[treated]}
            shares[name] = share

    base = np.array([p.mean(0) + 0.5 / len(p) for p in pools])
    peak_cpm = 1e6 * base * np.exp(np.maximum(change, 0)) / base.sum(1, keepdims=True)
    index = pd.MultiIndex.from_product([TYPES, kang.var_names], names=["cell_type", "gene"])
    truth = pd.DataFrame({"log2fc": change.ravel() / np.log(2), "expressed": peak_cpm.ravel() > EXPRESSED_CPM}, index)
    truth["treated_cpm"] = (1e6 * base * np.exp(change) / base.sum(1, keepdims=True)).ravel()
    samples = ad.AnnData(pd.DataFrame(bulk, kang.var_names).T.astype(np.float32), pd.DataFrame(sheet).T)
    return samples, reference, truth, pd.DataFrame(shares, TYPES).T


def score(truth, responses):
    """Score a table with cell_type, gene, log2fc and q. A pair left out counts as no change."""
    found = responses.set_index(["cell_type", "gene"]).reindex(truth.index)
    estimate, called = found["log2fc"].fillna(0), found["q"] < 0.05
    large = truth["log2fc"].abs() > 1
    responding = truth["log2fc"].ne(0).groupby("cell_type").transform("any")
    right = called & (np.sign(estimate) == np.sign(truth["log2fc"]))
    figures = {"calls": int(called.sum()), "false_calls": float((called & ~right).sum() / max(called.sum(), 1))}
    if large.any():
        seen = responding & truth["expressed"]
        figures["auprc"] = float(average_precision_score(large, estimate.abs()))
        figures["r"] = float(np.nan_to_num(estimate[seen].corr(truth["log2fc"][seen])))
        figures["slope"] = float(estimate[seen].cov(truth["log2fc"][seen]) / truth["log2fc"][seen].var())
        figures["power"] = float(right[large].mean())
    return figures
