"""Minibatches of sparse counts, drawn so that the target is balanced within each background."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from scipy import sparse
from torch import Tensor

from unbraid.strastive._covariates import Covariate
from unbraid.strastive._study import Study

MAX_WEIGHT = 5.0


def to_tensor(counts: sparse.csr_matrix) -> Tensor:
    """Wrap counts with sorted indices as a coalesced sparse tensor."""
    rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    indices = torch.from_numpy(np.stack([rows, counts.indices]))
    values = torch.from_numpy(counts.data)
    return torch.sparse_coo_tensor(indices, values, counts.shape, is_coalesced=True, check_invariants=False)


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
    """Minibatches of even size from some of a study's cells; a new draw on each pass if `reshuffle`.

    A batch holds `counts`, one-hot `batch` and, for the i-th covariate, `label_i` (NaN where unknown).
    For a graph, `neighbour_i` holds the counts of one neighbour of each cell, and `label_i` that
    neighbour's group: its donor and, for a target, its cell type. Edges never leave `rows`.
    """

    def __init__(
        self, study: Study, rows: np.ndarray, batch_size: int, *, balance: bool, seed: int, reshuffle: bool
    ) -> None:
        self.study, self.rows, self.seed, self.reshuffle = study, rows, seed, reshuffle
        self.n_batches = max(1, round(len(rows) / batch_size))
        self.n_passes = 0
        strata = {
            space: [_strata(study.values[c.name].iloc[rows], c) for c in study.labelled(space) if balance]
            for space in ("target", "background")
        }
        self.weights = balancing_weights(strata["target"], strata["background"], len(rows))
        codes, batches = pd.factorize(study.batch, sort=True)
        self.batch_codes, self.n_batch_levels = torch.from_numpy(codes[rows]), len(batches)
        self.graphs = {name: graph[rows][:, rows] for name, graph in study.graphs.items()}
        self.labels = [self._label(covariate)[rows] for covariate in study.covariates]

    def __len__(self) -> int:
        return self.n_batches

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        rng = np.random.default_rng([self.seed, self.n_passes])
        self.n_passes += self.reshuffle
        # Systematic sampling: with equal weights, every cell comes exactly once.
        order = rng.permutation(len(self.rows))
        edges = np.cumsum(self.weights[order])
        points = (np.arange(len(order)) + rng.random()) * edges[-1] / len(order)
        drawn = rng.permutation(order[np.searchsorted(edges, points).clip(max=len(order) - 1)])
        for positions in np.array_split(drawn, self.n_batches):
            yield self._batch(positions, rng)

    def _label(self, covariate: Covariate) -> np.ndarray:
        if covariate.kind != "graph":
            return self.study.design(covariate)
        return self.study.graph_groups(covariate).astype(np.float32)[:, None]

    def _batch(self, positions: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        batch = {
            "counts": to_tensor(self.study.cells.counts(self.rows[positions])),
            "batch": torch.nn.functional.one_hot(self.batch_codes[positions], self.n_batch_levels).float(),
        }
        for i, (covariate, labels) in enumerate(zip(self.study.covariates, self.labels, strict=True)):
            if covariate.kind == "graph":
                graph = self.graphs[covariate.name]
                start = graph.indptr[positions]
                degree = graph.indptr[positions + 1] - start
                neighbours, linked = positions.copy(), degree > 0
                neighbours[linked] = graph.indices[start[linked] + rng.integers(degree[linked])]
                batch[f"neighbour_{i}"] = to_tensor(self.study.cells.counts(self.rows[neighbours]))
                batch[f"label_{i}"] = torch.from_numpy(np.where(linked[:, None], labels[neighbours], np.nan))
            else:
                batch[f"label_{i}"] = torch.from_numpy(labels[positions])
        return batch


class DonorSplitter(LightningDataModule):
    """Serves the training and validation cells of a split. Test cells are never read."""

    def __init__(self, study: Study, split: np.ndarray, batch_size: int, *, balance: bool, seed: int) -> None:
        super().__init__()
        self.train_idx, self.val_idx, self.test_idx = (
            np.flatnonzero(split == part) for part in ("train", "validation", "test")
        )
        self.train = Batches(study, self.train_idx, batch_size, balance=balance, seed=seed, reshuffle=True)
        self.validation = [
            Batches(study, rows, batch_size, balance=balance, seed=seed, reshuffle=False)
            for rows in [self.val_idx]
            if len(rows) >= 4
        ]

    def train_dataloader(self) -> Batches:
        """Return the training batches."""
        return self.train

    def val_dataloader(self) -> list[Batches]:
        """Return the validation batches, the same on every pass."""
        return self.validation
