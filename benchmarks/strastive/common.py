"""What the StrastiveVI benchmarks share: arguments, a cache of finished runs, and the peers."""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scvi
from lightning import Callback
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from unbraid import StrastiveVI

SEEDS = (0, 1, 2)
QUIET = {"enable_progress_bar": False}
OBJECTIVES = {"unbraid": "scaled", "paper": "paper"}


def options(description, methods, seeds=SEEDS):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seeds", nargs="+", type=int, default=seeds)
    warnings.simplefilter("ignore")
    scvi.settings.verbosity = "ERROR"
    pd.set_option("display.width", 200, "display.max_columns", 30, "display.precision", 3)
    return parser


def arguments(description, methods):
    """Read the arguments of a benchmark whose runs can be kept."""
    parser = options(description, methods)
    parser.add_argument("--cache", type=Path, help="a folder that keeps finished runs")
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


def probe(space, labels, test):
    labels = np.asarray(labels, dtype=str)
    train = np.random.default_rng(0).permutation(np.flatnonzero(~test))[:8000]
    trees = HistGradientBoostingClassifier(max_iter=40, l2_regularization=1, early_stopping=False, random_state=0)
    trees.fit(space[train], labels[train])
    if len(trees.classes_) == 2:
        return float(roc_auc_score(labels[test], trees.predict_proba(space[test])[:, 1]))
    return float(trees.score(space[test], labels[test]))


def probes(spaces, cells, test):
    return {
        f"{label} from {name}": probe(space, cells.obs[label], test)
        for label in ("condition", "cell_type")
        for name, space in zip(("target", "background"), spaces, strict=False)
    }


def random_split(n_cells, seed):
    """Split cells 64:16:20 as the paper does, so that every donor is in the training set."""
    rank = np.random.default_rng(seed).permutation(n_cells) / n_cells
    return np.select([rank < 0.64, rank < 0.8], ["train", "validation"], "test")


class Stopwatch(Callback):
    """Counts the cells trained on after the first step, and their rate by the clock, loading included."""

    def __init__(self):
        self.start, self.cells = None, 0

    def on_train_batch_end(self, trainer, plan, outputs, batch, index):
        now = time.perf_counter()
        if self.start is None:
            self.start = now
            return
        parts = [batch["background"], batch["target"]] if "target" in batch else [batch]
        self.cells += sum(len(part["batch"]) for part in parts)
        self.rate = self.cells / (now - self.start)


def peer(method, cells, train, seed, epochs, batch_key=None, control=None, **trainer):
    """Train SCVI or ContrastiveVI on the training cells: on its defaults, or for `epochs` with our schedule."""
    scvi.settings.seed = seed
    subset = cells[train].copy()
    settings = QUIET | trainer
    if epochs:
        settings |= {"max_epochs": epochs, "plan_kwargs": {"lr": 4e-3, "n_epochs_kl_warmup": max(1, epochs // 5)}}
        settings["train_size"] = 1.0 if method == "SCVI" else 0.99
    kind = scvi.model.SCVI if method == "SCVI" else scvi.external.ContrastiveVI
    kind.setup_anndata(subset, batch_key=batch_key)
    model = kind(subset)
    if method == "SCVI":
        model.train(**settings)
    else:
        is_control = (subset.obs["condition"] == control).to_numpy()
        model.train(np.flatnonzero(is_control), np.flatnonzero(~is_control), **settings)
    return model
