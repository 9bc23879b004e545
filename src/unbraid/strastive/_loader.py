"""Minibatches of sparse counts, drawn so that the target is balanced within each background."""

import math
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from scipy import sparse
from torch.utils.data import DataLoader

from unbraid._core._ranks import own_share, shared_rng
from unbraid._core._sparse import SparseRows
from unbraid.strastive._covariates import Covariate
from unbraid.strastive._module import Batch
from unbraid.strastive._study import Study

MAX_WEIGHT = 5.0
POOL_NONZEROS = 24_000_000
BLOCKS_PER_POOL = 256
MAX_VALIDATION_CELLS = 4096


def balancing_weights(targets: list[np.ndarray], backgrounds: list[np.ndarray], n_cells: int) -> np.ndarray:
    """Weights under which each target is independent of each background, as far as a fivefold limit allows.

    Covariates are integer codes, with -1 for unknown. A cell's weight is p(t) p(b) / p(t, b),
    applied to one pair of covariates after another (raking).
    """
    weights = np.ones(n_cells)
    for target in targets:
        for background in backgrounds:
            known = (target >= 0) & (background >= 0)
            if known.any():
                t, b = target[known], background[known]
                joint = sparse.coo_matrix((weights[known], (t, b))).toarray()
                independent = np.outer(joint.sum(axis=1), joint.sum(axis=0)) / joint.sum()
                weights[known] *= ((independent + 1) / (joint + 1))[t, b]
    return weights.clip(1 / MAX_WEIGHT, MAX_WEIGHT)


def _strata(values: pd.Series, covariate: Covariate) -> np.ndarray:
    if covariate.kind == "continuous" and values.nunique() > 4:
        values = np.ceil(4 * values.rank(pct=True))
    return pd.factorize(values)[0]


class Batches:
    """Minibatches of even size from some of a study's cells, drawn anew on each pass.

    Counts are read a pool at a time, which bounds the memory. Scattered rows are slow to read from disk, so a
    pool is many short blocks of rows from all over the file, shuffled. Most studies fit in a single pool.
    Under DDP each process reads its own blocks, and gives its share of every minibatch.

    A batch holds `counts`, one-hot `batch` and, for the i-th covariate, `label_i` (NaN where unknown).
    For a graph, `neighbour_i` holds the counts of one neighbour of each cell, and `label_i` that
    neighbour's group: its donor and, for a target, its cell type. Edges never leave `rows`.
    """

    def __init__(self, study: Study, rows: np.ndarray, batch_size: int, *, balance: bool) -> None:
        self.study, self.rows = study, rows
        self.n_batches = max(1, round(len(rows) / batch_size))
        nonzeros = study.cells.summary["detected"].iloc[rows].sum() * (1 + len(study.graphs))
        self.n_pools = min(math.ceil(nonzeros / POOL_NONZEROS), self.n_batches)
        strata = {
            space: [_strata(study.values[c.name].iloc[rows], c) for c in study.labelled(space) if balance]
            for space in ("target", "background")
        }
        self.weights = balancing_weights(strata["target"], strata["background"], len(rows))
        codes, batches = pd.factorize(study.batch, sort=True)
        self.batch_codes, self.n_batch_levels = codes[rows], len(batches)
        self.graphs = {name: graph[rows][:, rows] for name, graph in study.graphs.items()}
        self.labels = [self._label(covariate)[rows] for covariate in study.covariates]
        self.kept: sparse.csr_matrix | None = None

    def __len__(self) -> int:
        return self.n_batches

    def __iter__(self) -> Iterator[Batch]:
        rng = shared_rng()
        yield from self.serve(own_share(self.draw(rng)), rng)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Draw an epoch's positions in `rows`, block after block. With equal weights, each comes exactly once."""
        n = len(self.rows)
        n_blocks = n if self.n_pools == 1 else self.n_pools * BLOCKS_PER_POOL
        block = (np.arange(n) + rng.integers(n)) % n * n_blocks // n
        order = np.argsort(rng.permutation(n_blocks)[block] + rng.random(n))
        edges = np.cumsum(self.weights[order])
        points = (np.arange(n) + rng.random()) * edges[-1] / n
        return order[np.searchsorted(edges, points).clip(max=n - 1)]

    def serve(self, drawn: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
        """Cut drawn positions into pools, and each pool into minibatches."""
        bounds = np.arange(self.n_batches + 1) * len(drawn) // self.n_batches
        for members in np.array_split(np.arange(self.n_batches), self.n_pools):
            cuts = bounds[members[0] : members[-1] + 2]
            yield from self._pool(rng.permutation(drawn[cuts[0] : cuts[-1]]), cuts - cuts[0], rng)

    def _label(self, covariate: Covariate) -> np.ndarray:
        if covariate.kind != "graph":
            return self.study.design(covariate)
        return self.study.graph_groups(covariate).astype(np.float32)[:, None]

    def _read(self, positions: np.ndarray) -> tuple[sparse.csr_matrix, np.ndarray]:
        """Return counts that hold the cells at `positions`, and the row of each. A single pool is read only once."""
        if self.n_pools > 1:
            unique, rows = np.unique(positions, return_inverse=True)
            return self.study.cells.counts(self.rows[unique]), rows
        if self.kept is None:
            self.kept = self.study.cells.counts(self.rows)
        return self.kept, positions

    def _pool(self, positions: np.ndarray, cuts: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
        cells, labels = {"counts": positions}, {}
        for i, (covariate, label) in enumerate(zip(self.study.covariates, self.labels, strict=True)):
            if covariate.kind == "graph":
                neighbours = cells[f"neighbour_{i}"] = _draw_neighbours(self.graphs[covariate.name], positions, rng)
                labels[f"label_{i}"] = np.where((neighbours != positions)[:, None], label[neighbours], np.nan)
            else:
                labels[f"label_{i}"] = label[positions]
        counts = {name: self._read(chosen) for name, chosen in cells.items()}
        for start, stop in pairwise(cuts):
            one_hot = self.batch_codes[positions[start:stop], None] == np.arange(self.n_batch_levels)
            yield (
                {name: SparseRows.of(matrix, rows[start:stop]) for name, (matrix, rows) in counts.items()}
                | {name: torch.from_numpy(label[start:stop]) for name, label in labels.items()}
                | {"batch": torch.from_numpy(one_hot.astype(np.float32))}
            )


def _draw_neighbours(graph: sparse.csr_matrix, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a neighbour of each cell, or the cell itself if it has none."""
    start = graph.indptr[cells]
    degree = graph.indptr[cells + 1] - start
    neighbours, linked = cells.copy(), degree > 0
    neighbours[linked] = graph.indices[start[linked] + rng.integers(degree[linked])]
    return neighbours


class DonorSplitter(LightningDataModule):
    """Serves the training and validation cells of a split. Test cells are never read."""

    def __init__(self, study: Study, split: np.ndarray, batch_size: int, *, balance: bool, seed: int) -> None:
        super().__init__()
        train, validation = (np.flatnonzero(split == part) for part in ("train", "validation"))
        self.train = Batches(study, train, batch_size, balance=balance)
        self.validation: list[Batch] = []
        if len(validation) >= 4:
            rng, batches = np.random.default_rng(seed), Batches(study, validation, batch_size, balance=balance)
            self.validation = list(
                islice(batches.serve(batches.draw(rng), rng), -(-MAX_VALIDATION_CELLS // batch_size))
            )

    def teardown(self, stage: str) -> None:
        """Let go of the counts: the model keeps its trainer, and with it these batches."""
        self.train.kept = None

    def train_dataloader(self) -> Batches:
        """Return the training batches."""
        return self.train

    def val_dataloader(self) -> DataLoader:
        """Return the validation batches, the same on every pass and in every process."""
        return DataLoader(self.validation, batch_size=None)  # type: ignore[arg-type]
