"""What the BuDDI benchmarks share: arguments, a cache of finished runs, and the default analysis."""

import argparse
import pickle
import warnings
from pathlib import Path

import anndata as ad
import pandas as pd
import scvi

import unbraid as ub


def parser(description):
    warnings.simplefilter("ignore")
    scvi.settings.verbosity = "ERROR"
    pd.set_option("display.width", 200, "display.max_columns", 30, "display.precision", 3)
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("data", type=Path, help="the folder of data sets")
    options.add_argument("--cache", type=Path, help="a folder of your own that keeps finished runs")
    return options


def cached(args, name, compute, *inputs):
    if args.cache is None:
        return compute(*inputs)
    path = args.cache / f"{name}.pickle"
    if not path.exists():
        args.cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(compute(*inputs)))
    return pickle.loads(path.read_bytes())


def read_cohort(data, name):
    return ub.io.read_bulk(data / name / "expression.tsv.gz", data / name / "samples.csv")


def read_reference(data, name):
    cells = ad.read_h5ad(data / f"{name}.h5ad")
    return cells[cells.obs["condition"] == "ctrl"].copy() if name == "kang-ifnb" else cells


def combine(bulk, reference, seed):
    donor_key = "donor" if "donor" in reference.obs else None
    return ub.pp.combine(bulk, reference, cell_type_key="cell_type", donor_key=donor_key, seed=seed)


def fit(bulk, reference, *, seed=0, decoder="mixture", **setup):
    """Run the default analysis. `setup` goes to `setup_anndata`."""
    adata = combine(bulk, reference, seed)
    ub.BuDDI.setup_anndata(adata, **setup)
    model = ub.BuDDI(adata, decoder=decoder, seed=seed)
    model.train(enable_progress_bar=False)
    # scvi-tools keeps every registered AnnData alive, which adds up over a hundred runs.
    ub.BuDDI._setup_adata_manager_store.clear()
    ub.BuDDI._per_instance_manager_store.clear()
    return model
