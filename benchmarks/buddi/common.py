"""What the BuDDI benchmarks share: reading the data, and the default analysis."""

import anndata as ad
import numpy as np
import pandas as pd

import unbraid as ub

DESIGN = {"condition_key": "condition", "control": "control"}


def per_million(table):
    return 1e6 * table.div(table.sum(axis=1), axis=0)


def sums(cells, *keys):
    groups = cells.obs.groupby(list(keys), observed=True).indices
    totals = {key: np.asarray(cells.X[rows].sum(0)).ravel() for key, rows in groups.items()}
    return pd.DataFrame(totals, cells.var_names).T


def table(folder, name="expression"):
    return pd.read_csv(folder / f"{name}.tsv.gz", sep="\t", index_col=0)


def as_reference(profiles):
    """Turn mean profiles (genes by types) into a reference with one row for each type, in CPM."""
    obs = pd.DataFrame({"cell_type": profiles.columns, "donor": "pooled"}, index=list(profiles.columns))
    return ad.AnnData(per_million(profiles.T).to_numpy(np.float32), obs, pd.DataFrame(index=list(profiles.index)))


def as_bulk(counts, sheet=None):
    """Turn genes by samples into an AnnData."""
    return ad.AnnData(counts.T.astype(np.float32), None if sheet is None else sheet.loc[counts.columns])


def read_cohort(data, name):
    return ub.io.read_bulk(data / name / "expression.tsv.gz", data / name / "samples.csv")


def read_reference(data, name):
    cells = ad.read_h5ad(data / f"{name}.h5ad")
    return cells[cells.obs["condition"] == "ctrl"].copy() if name == "kang-ifnb" else cells


def combine(bulk, reference, seed, **options):
    donor_key = "donor" if "donor" in reference.obs else None
    return ub.pp.combine(bulk, reference, cell_type_key="cell_type", donor_key=donor_key, seed=seed, **options)


def fit(bulk, reference, *, seed=0, decoder="mixture", inputs=None, build=ub.BuDDI, **setup):
    """Run the default analysis. `inputs` go to `combine`, and `setup` to `setup_anndata`."""
    few = {"n_pseudobulks": 10} if decoder == "mixture" else {}  # Only the VAE reads them.
    adata = combine(bulk, reference, seed, **few | (inputs or {}))
    (build if isinstance(build, type) else ub.BuDDI).setup_anndata(adata, **setup)
    model = build(adata, decoder=decoder, seed=seed)
    model.train(enable_progress_bar=False)
    # scvi-tools keeps every registered AnnData alive, which adds up over a hundred runs.
    ub.BuDDI._setup_adata_manager_store.clear()
    ub.BuDDI._per_instance_manager_store.clear()
    return model


def score_regulation(change, is_large, regulation):
    """Score the table of regulation, whose rows say that a gene changed in one or more of a set of types.

    A call is false if none of its types changes that way by 0.1. Power is over the genes with a large change in any
    type, and `placed` is the share of right calls whose set leaves some type out.
    """
    change, calls = change.unstack("cell_type"), regulation.query("q < 0.05").set_index("gene")
    calls = calls[calls.index.isin(change.index)]
    named = [[types == "any" or name in types.split(" | ") for name in change] for types in calls["cell_types"]]
    along = change.loc[calls.index].mul(np.sign(calls["log2fc"]), axis=0)
    best = along.where(np.reshape(named, along.shape).astype(bool)).max(axis=1).dropna()
    right, wanted = best.index[best >= 0.1], is_large[is_large].index.unique("gene")
    return {
        "regulation_calls": len(best),
        "regulation_false": float((best < 0.1).sum() / max(len(best), 1)),
        "regulation_power": float(wanted.isin(right).sum() / max(len(wanted), 1)),
        "regulation_placed": float((calls.loc[right, "cell_types"] != "any").sum() / max(len(right), 1)),
    }
