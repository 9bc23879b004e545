"""Minibatches of sparse counts, drawn so that donors count alike and the target is independent of the rest."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from scipy import sparse
from torch.utils.data import DataLoader

from unbraid._runtime._ranks import own_share, shared_rng
from unbraid.strastive._module import Batch
from unbraid.strastive.data._cells import CHUNK_SIZE, Cells
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import Study, group_codes
from unbraid.strastive.kernels._sparse import SparseRows

MAX_WEIGHT = 5.0
POOL_NONZEROS = 24_000_000
BLOCKS_PER_POOL = 256
MAX_VALIDATION_CELLS = 4096
BAG_SIZE = 16
MIN_BAGS = 8
LOWEST_DEPTH = 0.05
"""Half the cells are thinned, to a fraction of their reads that is log-uniform from this to 1."""


def balancing_weights(targets: list[np.ndarray], others: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Change `weights` until each target is independent of each other covariate, as far as a fivefold limit allows.

    Covariates are integer codes, with -1 for unknown. A cell's weight is multiplied by p(t) p(b) / p(t, b),
    for one pair of covariates after another (raking).
    """
    weights = weights / weights.mean()
    for target in targets:
        for other in others:
            known = (target >= 0) & (other >= 0)
            if known.any():
                t = target[known]
                b = other[known]
                joint = sparse.coo_matrix((weights[known], (t, b))).toarray()
                independent = np.outer(joint.sum(axis=1), joint.sum(axis=0)) / joint.sum()
                weights[known] *= ((independent + 1) / (joint + 1))[t, b]
    return weights.clip(1 / MAX_WEIGHT, MAX_WEIGHT)


def _strata(values: pd.Series, covariate: Covariate) -> np.ndarray:
    if covariate.kind == "continuous" and values.nunique() > 4:
        values = np.ceil(4 * values.rank(pct=True))
    return pd.factorize(values)[0]


def _sampling_weights(study: Study, rows: np.ndarray) -> np.ndarray:
    """Donors are the replicates, so each counts alike, and so does each class of a target."""
    donors = pd.factorize(study.donor.iloc[rows])[0]
    targets = study.labelled("target")
    weights = 1 / np.bincount(donors)[donors] if targets else np.ones(len(rows))
    codes = [_strata(study.column(target).iloc[rows], target) for target in targets]
    for target, classes in zip(targets, codes, strict=True):
        if target.levels:
            known = classes >= 0
            totals = np.bincount(classes[known], weights[known])
            weights[known] *= totals.mean() / totals[classes[known]]
    others = [_strata(study.column(c).iloc[rows], c) for c in study.labelled("background", "nuisance")]
    return balancing_weights(codes, others, weights)


@dataclass
class Examples:
    """Some cells to train on. Every array has an entry for each of `rows`.

    Attributes
    ----------
    arrays
        What goes into a minibatch beside the counts, by its key.
    weights
        How often each cell is drawn.
    graphs
        The edges among `rows`, by the covariate's position. `arrays` then has each cell's group as its label.
    bags
        Cells of one code are drawn several at a time.
    thin
        Whether the target encoder reads some cells at a lower depth.
    own_share
        Given rows and their counts, returns the part of each stored count that is not ambient RNA.
    """

    cells: Cells
    rows: np.ndarray
    arrays: dict[str, np.ndarray]
    weights: np.ndarray
    graphs: dict[int, sparse.csr_matrix] = field(default_factory=dict)
    bags: np.ndarray | None = None
    thin: bool = False
    own_share: Callable[[np.ndarray, sparse.csr_matrix], np.ndarray] | None = None

    def counts(self, rows: np.ndarray) -> sparse.csr_matrix:
        """Read the counts of some of the data's rows. Ambient RNA is taken out, and the rest rounded at random."""
        counts = self.cells.counts(rows)
        if self.own_share is None:
            return counts
        rng = np.random.default_rng(rows[:8])
        for start in range(0, len(rows), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            part = counts[chunk]
            own = part.data * self.own_share(rows[chunk], part)
            counts.data[counts.indptr[start] :][: part.nnz] = np.floor(own + rng.random(part.nnz))
        counts.eliminate_zeros()
        return counts

    @classmethod
    def of(cls, study: Study, rows: np.ndarray, *, plain: bool = False) -> "Examples":
        """Take cells of a study. If `plain`, they are drawn uniformly, one by one, and read whole."""
        examples = cls(study.cells, rows, {"nuisances": study.nuisances()[rows]}, np.ones(len(rows)))
        for i, covariate in enumerate(study.covariates):
            if covariate.kind == "graph":
                examples.arrays[f"label_{i}"] = study.graph_groups(covariate)[rows, None].astype(np.float32)
                examples.graphs[i] = study.graphs[covariate.name][rows][:, rows]
            elif covariate.space != "nuisance":
                examples.arrays[f"label_{i}"] = study.design(covariate)[rows]
        if not plain:
            targets = study.labelled("target")
            examples.weights = _sampling_weights(study, rows)
            examples.thin = bool(targets)
            if numbers := [study.column(target) for target in targets if not (target.levels or target.by_cell)]:
                examples.bags = group_codes(study.donor, study.cell_type, *numbers)[rows]
        return examples


class Batches:
    """Minibatches of even size, drawn anew on each pass.

    Counts are read a pool at a time, which bounds the memory. Scattered rows are slow to read from disk, so a
    pool is many short blocks of rows from all over the file, shuffled. Most studies fit in a single pool.
    Under DDP each process reads its own blocks, and gives its part of every minibatch.

    For a graph, `neighbour_i` holds the counts of one neighbour of each cell, and `label_i` that
    neighbour's group: its donor and, for a target, its cell type.
    """

    def __init__(self, examples: Examples, batch_size: int) -> None:
        self.examples = examples
        self.rows = examples.rows
        self.n_batches = max(1, round(len(self.rows) / batch_size))
        self.bag_size = min(BAG_SIZE, batch_size // MIN_BAGS)
        nonzeros = examples.cells.summary["detected"].iloc[self.rows].sum() * (1 + len(examples.graphs))
        self.n_pools = min(math.ceil(nonzeros / POOL_NONZEROS), self.n_batches)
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
        edges = np.cumsum(self.examples.weights[order])
        points = (np.arange(n) + rng.random()) * edges[-1] / n
        return order[np.searchsorted(edges, points).clip(max=n - 1)]

    def serve(self, drawn: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
        """Cut drawn positions into pools, and each pool into minibatches."""
        bounds = np.arange(self.n_batches + 1) * len(drawn) // self.n_batches
        for members in np.array_split(np.arange(self.n_batches), self.n_pools):
            cuts = bounds[members[0] : members[-1] + 2]
            yield from self._pool(rng.permutation(drawn[cuts[0] : cuts[-1]]), cuts - cuts[0], rng)

    def _in_bags(self, codes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return an order in which cells of one code come several in a row, and each one's bag in that order."""
        bags = group_codes(codes, pd.Series(codes).groupby(codes).cumcount() // self.bag_size)
        order = np.argsort(bags := rng.permutation(bags.max() + 1)[bags], kind="stable")
        return order, bags[order]

    def _read(self, positions: np.ndarray) -> tuple[sparse.csr_matrix, np.ndarray]:
        """Return counts that hold the cells at `positions`, and the row of each. A single pool is read only once."""
        if self.n_pools > 1:
            unique, rows = np.unique(positions, return_inverse=True)
            return self.examples.counts(self.rows[unique]), rows
        if self.kept is None:
            self.kept = self.examples.counts(self.rows)
        return self.kept, positions

    def _pool(self, positions: np.ndarray, cuts: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
        examples = self.examples
        arrays = {}
        if examples.bags is not None:
            order, arrays["bag"] = self._in_bags(examples.bags[positions], rng)
            positions = positions[order]
        cells = {"counts": positions}
        arrays |= {name: array[positions] for name, array in examples.arrays.items()}
        for i, graph in examples.graphs.items():
            neighbours = cells[f"neighbour_{i}"] = _draw_neighbours(graph, positions, rng)
            groups = examples.arrays[f"label_{i}"][neighbours]
            arrays[f"label_{i}"] = np.where((neighbours != positions)[:, None], groups, np.nan)
        counts = {name: self._read(chosen) for name, chosen in cells.items()}
        rates = LOWEST_DEPTH ** rng.uniform(-1, 1, len(positions)).clip(min=0)
        for start, stop in pairwise(cuts):
            batch: Batch = {name: SparseRows.of(matrix, rows[start:stop]) for name, (matrix, rows) in counts.items()}
            if examples.thin:
                batch["thinned"] = batch["counts"].thinned(rates[start:stop], rng)
            if not examples.cells.present.all():
                batch["present"] = torch.from_numpy(examples.cells.present)
            yield batch | {name: torch.from_numpy(array[start:stop]) for name, array in arrays.items()}


def _draw_neighbours(graph: sparse.csr_matrix, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a neighbour of each cell, or the cell itself if it has none."""
    start = graph.indptr[cells]
    degree = graph.indptr[cells + 1] - start
    neighbours = cells.copy()
    linked = degree > 0
    neighbours[linked] = graph.indices[start[linked] + rng.integers(degree[linked])]
    return neighbours


class DonorSplitter(LightningDataModule):
    """Serves the training and validation cells of a split. Test cells are never read."""

    def __init__(self, train: Examples, validation: Examples | None, batch_size: int, seed: int) -> None:
        super().__init__()
        self.train = Batches(train, batch_size)
        self.validation: list[Batch] = []
        if validation is not None:
            rng = np.random.default_rng(seed)
            batches = Batches(validation, batch_size)
            n_batches = -(-MAX_VALIDATION_CELLS // batch_size)
            self.validation = list(islice(batches.serve(batches.draw(rng), rng), n_batches))

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Move a minibatch. They are made on the CPU, where Lightning's walk through them would only take time."""
        return batch if device.type == "cpu" else super().transfer_batch_to_device(batch, device, dataloader_idx)

    def teardown(self, stage: str) -> None:
        """Let go of the counts: the model keeps its trainer, and with it these batches."""
        self.train.kept = None

    def train_dataloader(self) -> Batches:
        """Return the training batches."""
        return self.train

    def val_dataloader(self) -> DataLoader:
        """Return the validation batches, the same on every pass and in every process."""
        return DataLoader(self.validation, batch_size=None)  # type: ignore[arg-type]
