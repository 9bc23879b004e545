"""What the trained proportions predict for every gene, without any response."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from unbraid._stats._moderation import moderate
from unbraid.buddi.data._study import MIN_READS, Study, tensor
from unbraid.buddi.mixture._codes import Codes
from unbraid.buddi.mixture._constants import BROAD, MISMATCH
from unbraid.buddi.mixture._module import BuDDIModule, log_counts
from unbraid.buddi.mixture._unknown import UnknownCells, find_unknown

_LEARNING_GENES = 4000
_BLOCK_VALUES = 4_000_000
_TRACE = 1e-9
"""The odds that unknown cells are given where none are found, which keeps logs finite."""


class Baseline:
    """The compared samples as sums of the reference's states and of unknown cells, which come last.

    Attributes
    ----------
    genes
        The numbers of the genes with reads. All other arrays have a row for each of these.
    learning
        The places among them of the genes from which factors and priors are learned.
    profiles, variance
        Each state's CPM, and the variance of its log in the bulk.
    amounts
        Samples by states: the RNA of each, on the scale of the sample's reads.
    hidden
        Each sample's log odds of unknown cells, or of something too faint to be reported as cells. None without either.
    """

    def __init__(self, module: BuDDIModule, codes: Codes, study: Study) -> None:
        self.study = study
        self.genes = np.flatnonzero(study.metadata.genes["has_reads"])
        self.learning = np.flatnonzero(np.isin(self.genes, study.draw_genes(_LEARNING_GENES)))
        self.type_of_state = module.type_of_state.cpu().numpy()
        known = study.profiles.cpm[self.genes]
        self.profiles = np.column_stack([known, np.median(known, axis=1)])
        known_variance = study.profiles.variance[self.genes] + MISMATCH**2
        self.variance = np.column_stack([known_variance, np.full(len(known), BROAD**2)])
        with torch.no_grad():
            latent = module.inference(codes)
            amounts = (latent["level"] + latent["departures"]).exp() * codes.depth[:, None] / 1e6
        self.amounts = np.pad(amounts.double().cpu().numpy(), [(0, 0), (0, 1)])
        self.level = np.concatenate([self._counts(block).mean(axis=1) for block in self.blocks()])
        traces = list(self._find_unknown())
        cells = [trace for trace in traces if trace.are_cells]
        hidden = cells or [trace for trace in traces if not trace.follow(self.proportions[:, :-1])]
        self.hidden = np.log(hidden[0].odds) if hidden else None
        self.has_unknown = bool(cells)
        if cells:
            self._add_unknown(cells[0])
        else:
            self.amounts[:, -1] = _TRACE * self.amounts.sum(axis=1)

    def blocks(self) -> list[np.ndarray]:
        """Divide the places of all genes into blocks that fit in memory."""
        return np.array_split(np.arange(len(self.genes)), len(self.genes) * len(self.amounts) // _BLOCK_VALUES + 1)

    def _counts(self, places: np.ndarray) -> np.ndarray:
        return self.study.counts(self.study.compared, self.genes[places]).numpy().T

    @property
    def proportions(self) -> np.ndarray:
        """Samples by states."""
        return self.amounts / self.amounts.sum(axis=1, keepdims=True)

    @property
    def marks_unknown(self) -> np.ndarray:
        """Flags the well-read genes that get most of their reads from unknown cells."""
        parts = self.profiles * self.proportions.mean(axis=0)
        return (2 * parts[:, -1] > parts.sum(axis=1)) & (self.level >= MIN_READS)

    @property
    def reported(self) -> np.ndarray:
        """Genes by types: flags the responses that are reported. Unknown cells have them only in their own genes."""
        measured = self.study.metadata.genes["measured"].to_numpy()[self.genes]
        columns = [measured] * len(self.study.metadata.cell_types) + [measured & self.marks_unknown] * self.has_unknown
        return np.column_stack(columns)

    def by_type(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis from states to types. Unknown cells are a type only where some were found."""
        member = np.eye(self.type_of_state.max() + 1)[self.type_of_state]
        return values @ (member if self.has_unknown else member[:, :-1])

    def residuals(self, places: np.ndarray, start: tuple[np.ndarray, np.ndarray] | None = None) -> np.ndarray:
        """Return genes by samples: the log of each count over the sum of the states.

        `start` is a known response (genes by types), and the weight with which each sample has it.
        """
        mixture = self.profiles[places] @ self.amounts.T
        if start is not None:
            response, weights = start
            responding = (self.profiles[places] * np.exp(response[places][:, self.type_of_state])) @ self.amounts.T
            mixture = mixture * (responding / mixture) ** weights
        counts = self._counts(places)
        expected = mixture / mixture.sum(axis=1, keepdims=True) * counts.sum(axis=1, keepdims=True).clip(min=1)
        return log_counts(tensor(counts), tensor(expected)).numpy() - np.log(mixture)

    def _add_unknown(self, found: UnknownCells) -> None:
        """Give unknown cells their amounts and their profile."""
        known = self.profiles @ self.proportions.mean(axis=0)
        resemblance = self.profiles[:, -1] / known  # Until the data say more, they are like the median type.
        odds = [found.odds_of_genes(self.residuals(block), resemblance[block]) for block in self.blocks()]
        self.profiles[:, -1] = np.concatenate(odds) * known / np.exp(np.log(found.odds).mean())
        self.amounts[:, -1] = found.odds * self.amounts.sum(axis=1)

    def _find_unknown(self) -> Iterator[UnknownCells]:
        design = self.study.design
        # The missing cells' best genes are those of which the reference has almost no reads.
        well_read = np.flatnonzero(self.study.well_read[self.genes])
        residuals = np.concatenate([self.residuals(block)[np.isin(block, well_read)] for block in self.blocks()])
        highest = self.profiles[well_read].max(axis=1)
        genes = {
            "share": self.level[well_read] / self.level[well_read].sum(),
            "marker": self.study.markers[self.genes[well_read]],
            "faint": highest < np.median(highest),
        }
        return find_unknown(residuals, pd.DataFrame(genes), design.matrix, design.controls)

    def moderated(self, squares: np.ndarray, df: int, places: np.ndarray | slice) -> tuple[np.ndarray, float]:
        """Shrink the variances behind the genes' sums of `squares`, and return their degrees of freedom too."""
        variance, total_df = moderate(squares / df, df, self.level[places])
        return variance, float(total_df[0])
