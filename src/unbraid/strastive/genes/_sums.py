"""Counts without ambient RNA, cell by cell or summed over groups of cells."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from unbraid.strastive.data._cells import Cells
from unbraid.strastive.data._study import Study
from unbraid.strastive.genes._ambient import Ambient

MIN_COUNTS = 10
_GENES_FOR_SCALE = 20


class CleanCounts:
    """Some cells' counts, each multiplied by the chance that its reads are the cell's own.

    Parameters
    ----------
    cells
        Where the counts are.
    cell_type, samples
        Each cell's type as text, and its sample's number.
    rows
        The cells from which the ambient RNA is estimated. Only cells of their types and samples are cleaned.
    """

    def __init__(self, cells: Cells, cell_type: np.ndarray, samples: np.ndarray, rows: np.ndarray) -> None:
        self.cells = cells
        self.samples = samples
        self.types, self.type_names = pd.factorize(cell_type, sort=True)
        (sums,) = self._sum(samples, ((chunk, [counts]) for chunk, counts in cells.chunks(rows)), 1)
        self.ambient = Ambient.estimate(sums[:, :, : cells.n_genes])

    @classmethod
    def of(
        cls,
        study: Study,
        rows: np.ndarray | None = None,
        *,
        every_gene: bool = False,
        samples: np.ndarray | None = None,
    ) -> Self:
        """Clean a study's cells, or some `rows`, in the model's genes or in all. `samples` replaces the study's."""
        cells = study.cells.with_every_gene if every_gene else study.cells
        rows = np.flatnonzero(study.kept) if rows is None else rows
        return cls(cells, study.cell_type.to_numpy(), study.samples() if samples is None else samples, rows)

    def own_share(self, rows: np.ndarray, counts: sparse.csr_matrix) -> np.ndarray:
        """Return the chance of being the cell's own, for each stored value in the `counts` of `rows`."""
        return self.ambient.own_share(counts, self.types[rows], self.samples[rows])

    def cleaned(self, rows: np.ndarray, counts: sparse.csr_matrix) -> sparse.csr_matrix:
        """Return the expected number of the cell's own reads in the `counts` of `rows`."""
        values = counts.data * self.own_share(rows, counts)
        return sparse.csr_matrix((values, counts.indices, counts.indptr), counts.shape)

    def chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, sparse.csr_matrix]]:
        """Yield rows and their cleaned counts, a few at a time."""
        for chunk, counts in self.cells.chunks(rows):
            yield chunk, self.cleaned(chunk, counts)

    def sums(self, groups: np.ndarray) -> np.ndarray:
        """Sum the cleaned counts as types x groups x features. Cells of the group -1 are left out."""
        chunks = self.chunks(np.flatnonzero(groups >= 0))
        return self._sum(groups, ((rows, [counts]) for rows, counts in chunks), 1)[0]

    def sums_with_raw(self, groups: np.ndarray) -> list[np.ndarray]:
        """Return `sums`, and the same of the counts as they were measured."""
        chunks = self.cells.chunks(np.flatnonzero(groups >= 0))
        return self._sum(groups, ((rows, [self.cleaned(rows, counts), counts]) for rows, counts in chunks), 2)

    def n_cells(self, groups: np.ndarray) -> np.ndarray:
        """Count the cells, as types x groups."""
        table = np.zeros((len(self.type_names), groups.max() + 1), int)
        np.add.at(table, (self.types[groups >= 0], groups[groups >= 0]), 1)
        return table

    def _sum(
        self, groups: np.ndarray, chunks: Iterable[tuple[np.ndarray, list[sparse.csr_matrix]]], n_versions: int
    ) -> list[np.ndarray]:
        n_types = len(self.type_names)
        n_groups = groups.max() + 1
        n_features = len(self.cells.features)
        tables = [np.zeros((n_types * n_groups, n_features), np.float32) for _ in range(n_versions)]
        for rows, versions in chunks:
            for table, counts in zip(tables, versions, strict=True):
                add_rows(table, self.types[rows] * n_groups + groups[rows], counts)
        return [table.reshape(n_types, n_groups, n_features) for table in tables]


def add_rows(table: np.ndarray, positions: np.ndarray, counts: sparse.csr_matrix) -> None:
    """Add each row of `counts` to the row of `table` at its position."""
    used, position = np.unique(positions, return_inverse=True)
    member = sparse.csr_matrix((np.ones(len(position), np.float32), (position, np.arange(len(position)))))
    table[used] += (member @ counts).toarray()


def expected_counts(sums: np.ndarray) -> np.ndarray:
    """Return units x genes if every unit had the mean profile, scaled so that its median gene is unchanged."""
    expected = np.outer(sums.sum(axis=1, dtype=float), sums.sum(axis=0, dtype=float)) / max(sums.sum(dtype=float), 1)
    for unit, row in enumerate(expected):
        measured = row >= MIN_COUNTS
        if measured.sum() >= _GENES_FOR_SCALE:
            row *= max(np.median(sums[unit, measured] / row[measured]), 0.05)
    return expected
