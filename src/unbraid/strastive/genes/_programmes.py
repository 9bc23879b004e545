"""Programmes: sets of genes, across cell types, in which donors differ together. No network and no label is used."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.utils.extmath import randomized_svd

from unbraid._stats._design import residuals
from unbraid.pp._identifiers import gene_symbols
from unbraid.strastive.genes._responses import log_profile
from unbraid.strastive.genes._sums import CleanCounts, expected_counts

_MAX_PROGRAMMES = 5
_DONORS_PER_PROGRAMME = 4
_N_COMPONENTS = 3
_MAX_COLUMNS = 10_000
_WELL_MEASURED = 20
"""The count at which sampling noise falls to the usual variation between donors, a CV of about 0.2."""
_SEX_GENES = re.compile(r"XIST|TSIX|RPS4Y[12]|DDX3Y|EIF1AY|EIF2S3Y|KDM5D|UTY|USP9Y|ZFY|PRKY|NLGN4Y|TMSB4Y|TTTY.*", re.I)


@dataclass
class Profiles:
    """Donors' expression, in two forms. Each array has a row for each donor.

    Attributes
    ----------
    within
        For each pair of a type and a gene in `columns`: the log ratio to the type's mean, shrunk where counts are few.
    whole
        For each of the `genes`: the donor's summed counts, in which the mix of cell types counts too.
    adjusters
        What is taken out of both.
    """

    within: np.ndarray
    whole: np.ndarray
    adjusters: np.ndarray
    columns: pd.DataFrame
    genes: pd.Index

    @classmethod
    def of(cls, counts: CleanCounts, donors: np.ndarray, adjusters: np.ndarray) -> Self:
        """Sum the cells by their numbers in `donors`. The few genes that tell the sexes apart are left out."""
        genes = counts.cells.features.iloc[: counts.cells.n_genes].drop(columns="modality")
        (used,) = np.nonzero([not _SEX_GENES.fullmatch(str(symbol)) for symbol in gene_symbols(genes)])
        sums = counts.sums(donors)[:, :, used]
        within = np.hstack([_log_ratios(observed) for observed in sums])
        (varying,) = np.nonzero(within.any(axis=0))
        varying = np.sort(varying[np.argsort(-within[:, varying].var(axis=0), kind="stable")[:_MAX_COLUMNS]])
        types, positions = np.divmod(varying, len(used))
        columns = pd.DataFrame({"cell_type": counts.type_names[types], "gene": genes.index[used[positions]]})
        return cls(within[:, varying], sums.sum(axis=0, dtype=float), adjusters, columns, genes.index[used])

    def take(self, rows: np.ndarray) -> Self:
        """Keep some donors."""
        return replace(self, within=self.within[rows], whole=self.whole[rows], adjusters=self.adjusters[rows])

    def without_leading_genes(self, upper: np.ndarray, n_genes: int) -> Self:
        """Leave out the genes in which the donors flagged as `upper` differ most from the others, over all types."""
        within = self.adjusted(self.within)
        difference = within[upper].mean(axis=0) - within[~upper].mean(axis=0)
        leading = pd.Series(np.square(difference)).groupby(self.columns["gene"].to_numpy()).sum().nlargest(n_genes)
        columns = ~self.columns["gene"].isin(leading.index).to_numpy()
        genes = ~self.genes.isin(leading.index)
        changes = {"within": self.within[:, columns], "whole": self.whole[:, genes], "genes": self.genes[genes]}
        return replace(self, columns=self.columns[columns], **changes)

    def adjusted(self, table: np.ndarray) -> np.ndarray:
        """Take the mean and the adjusters out of a table with a row for each donor."""
        return residuals(table, self.adjusters, np.zeros(len(table)))

    def programmes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return donors' scores with unit variance, and each column's log2 change per unit, largest programme first.

        These are principal components of `within`, rotated so that each rests on few genes (varimax; Kaiser, 1958).
        """
        n_programmes = int(np.clip(len(self.within) // _DONORS_PER_PROGRAMME, 1, _MAX_PROGRAMMES))
        scores, weights = _components(self.adjusted(self.within), n_programmes)
        rotation = _varimax(weights)
        weights = weights @ rotation
        order = np.argsort(-np.square(weights).sum(axis=0), kind="stable")
        signs = np.where((weights**3).sum(axis=0) < 0, -1, 1)
        return (scores @ rotation * signs)[:, order], (weights * signs / np.log(2))[:, order]

    def components(self) -> np.ndarray:
        """Return donors' scores on the first plain principal components of their sums, with unit variance."""
        return _components(self.adjusted(log_profile(self.whole)), _N_COMPONENTS)[0]


def _log_ratios(observed: np.ndarray) -> np.ndarray:
    expected = expected_counts(observed)
    prior = 1 + expected / _WELL_MEASURED
    ratios = np.log((observed + prior) / (expected + prior))
    return (ratios * np.sqrt(expected / (expected + _WELL_MEASURED))).astype(np.float32)


def _components(table: np.ndarray, n_components: int) -> tuple[np.ndarray, np.ndarray]:
    scores, lengths, axes = randomized_svd(table, min(n_components, *table.shape), random_state=0)
    scale = np.sqrt(len(table))
    return scores * scale * (lengths > 1e-6), axes.T * lengths / scale


def _varimax(weights: np.ndarray) -> np.ndarray:
    """Return the rotation that maximises the variance of the squared weights."""
    rotation = np.eye(weights.shape[1])
    for _ in range(50):
        turned = weights @ rotation
        squares = np.square(turned)
        left, _, right = np.linalg.svd(weights.T @ (turned * (squares - squares.mean(axis=0))))
        previous = rotation
        rotation = left @ right
        if np.abs(rotation - previous).max() < 1e-3:
            break
    return rotation
