"""Read a reference once, a block of cells at a time, so that it need not fit in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from tqdm.auto import tqdm

from unbraid._core._backed import read_rows
from unbraid.pp._units import Summary, row_totals, summarise

_BLOCK_VALUES = 50_000_000
_CELLS_KEPT = 20_000
_KEPT_OF_RARE_TYPE = 200


@dataclass(frozen=True)
class Digest:
    """All that BuDDI needs of a reference. Genes are the bulk's."""

    summary: Summary
    """Of the reference as it was given."""
    shared_totals: np.ndarray
    """Each cell's reads in the bulk's genes."""
    groups: pd.DataFrame
    """Each `donor`, `condition` and `cell_type`, with its `n_cells`."""
    counts: sparse.csr_matrix
    """Genes by groups."""
    scatter: np.ndarray
    """The sampling variance of a type's reads: genes by pairs of condition and type, sorted."""
    kept: np.ndarray
    """Flags the cells that pseudobulks are mixed from: all of a small reference, and a draw from a large one."""
    cells: sparse.csr_matrix
    """The kept cells."""


def digest(matrix: Any, labels: pd.DataFrame, onto_bulk: sparse.csr_matrix, seed: int) -> Digest:
    """Sum the cells of `matrix`, in memory or on disk, by their `labels`. `onto_bulk` maps its genes to the bulk's."""
    by_group, by_pair = (
        labels.groupby(keys) for keys in (["donor", "condition", "cell_type"], ["condition", "cell_type"])
    )
    group, pair = (_membership(grouped.ngroup().to_numpy()) for grouped in (by_group, by_pair))
    rank = pd.Series(np.random.default_rng(seed).random(len(labels))).groupby(by_pair.ngroup()).rank().to_numpy()
    size = row_totals(pair)
    kept = rank <= pair.T @ np.maximum(size * _CELLS_KEPT / len(labels), _KEPT_OF_RARE_TYPE)

    matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
    counts = sparse.csr_matrix((by_group.ngroups, onto_bulk.shape[1]))
    reads, squares, by_depth = np.zeros((3, by_pair.ngroups, onto_bulk.shape[1]))
    summaries, depths, cells = [], [], []
    step = max(1, _BLOCK_VALUES // matrix.shape[1])
    for start in tqdm(range(0, len(labels), step), desc="Reading the reference", delay=5):
        rows = slice(start, min(start + step, len(labels)))
        block = read_rows(matrix, np.arange(rows.start, rows.stop))
        summaries.append(summarise(block))
        block = block @ onto_bulk
        depths.append(row_totals(block))
        cells.append(block[kept[rows]])
        counts += group[:, rows] @ block
        member = pair[:, rows].tocsr()
        reads += (member @ block).toarray()
        squares += (member @ block.power(2, dtype=np.float64)).toarray()
        by_depth += (member @ sparse.diags(depths[-1]) @ block).toarray()

    depth = np.concatenate(depths)
    with np.errstate(invalid="ignore"):  # The caller refuses what is not finite, or has no reads.
        rate = reads / (pair @ depth)[:, None]
        scatter = squares - 2 * rate * by_depth + rate**2 * (pair @ depth**2)[:, None]
    totals, low, high, whole = zip(*summaries, strict=True)
    return Digest(
        Summary(np.concatenate(totals), min(low), max(high), all(whole)),
        depth,
        by_group.size().rename("n_cells").reset_index(),
        counts.T.tocsr().astype(np.float32),
        (scatter.T * size / np.maximum(size - 1, 1)).astype(np.float32),
        kept,
        sparse.vstack(cells, "csr"),
    )


def _membership(codes: np.ndarray) -> sparse.csc_matrix:
    return sparse.csc_matrix((np.ones(len(codes)), (codes, np.arange(len(codes)))))
