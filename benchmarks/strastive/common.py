"""What the StrastiveVI benchmarks share: arguments, a cache of finished runs, and the peers."""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scvi
from sklearn.linear_model import Ridge

from unbraid import StrastiveVI

SEEDS = (0, 1, 2)
QUIET = {"enable_progress_bar": False}
OBJECTIVES = {"unbraid": "scaled", "paper": "paper"}


def arguments(description, methods):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--cache", type=Path, help="a folder that keeps finished runs")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    warnings.simplefilter("ignore")
    scvi.settings.verbosity = "ERROR"
    pd.set_option("display.width", 200, "display.max_columns", 30, "display.precision", 3)
    return parser.parse_args()


def cached(args, name, compute, *inputs):
    """Return compute(*inputs), which must fit in JSON, from the cache if it is there."""
    if args.cache is None:
        return compute(*inputs)
    path = args.cache / f"{name}.json"
    if not path.exists():
        args.cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute(*inputs)))
    return json.loads(path.read_text())


def report(rows, by="method"):
    table = pd.DataFrame(rows)
    print(table.to_string(index=False), "\nMean over seeds", sep="\n")
    print(table.drop(columns="seed").groupby(by, sort=False).mean(numeric_only=True).to_string())


def strastive(cells, target, seed, method="unbraid", **setup):
    """Build an untrained model on the defaults. Its split is the one that every method uses."""
    StrastiveVI.setup_anndata(cells, [target], ["cell_type"], donor_key="donor", **setup)
    return StrastiveVI(cells, objective=OBJECTIVES[method], seed=seed)


def log_normalised(cells):
    counts = cells.X.toarray().astype(np.float32)
    return np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))


def ridge(cells, labels, train, alpha=1e4):
    return Ridge(alpha).fit(log_normalised(cells[train]), labels[train])


def peer(method, cells, train, seed, epochs, batch_key=None, control=None):
    """Train SCVI or ContrastiveVI on the training cells, with our learning rate and share of KL warm-up."""
    scvi.settings.seed = seed
    subset = cells[train].copy()
    options = {"max_epochs": epochs, "plan_kwargs": {"lr": 4e-3, "n_epochs_kl_warmup": max(1, epochs // 5)}, **QUIET}
    kind = scvi.model.SCVI if method == "SCVI" else scvi.external.ContrastiveVI
    kind.setup_anndata(subset, batch_key=batch_key)
    model = kind(subset)
    if method == "SCVI":
        model.train(train_size=1.0, **options)
    else:
        is_control = (subset.obs["condition"] == control).to_numpy()
        model.train(np.flatnonzero(is_control), np.flatnonzero(~is_control), train_size=0.99, **options)
    return model
