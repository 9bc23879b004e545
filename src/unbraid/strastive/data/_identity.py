"""Recognising the training cells in data that a user hands back."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from unbraid.strastive.data._cells import Cells
from unbraid.strastive.data._covariates import as_text
from unbraid.strastive.data._split import PARTS
from unbraid.strastive.data._study import Study

NEW = "new"
_GENES_TO_RECOGNISE = 20


@dataclass
class Identity:
    """What a model remembers of its cells.

    Attributes
    ----------
    digest
        One digest of all the counts.
    checksums
        A digest of each gene over all cells. It recognises the whole data set, whichever genes are dropped.
    cells
        A digest of each cell. It would tell whether a person took part, so only files of format 1 hold it.
    """

    n_cells: int
    digest: str
    checksums: np.ndarray | None
    cells: np.ndarray | None = None

    @classmethod
    def of(cls, cells: Cells) -> "Identity":
        """Describe the training cells."""
        return cls(len(cells), digest_of(cells.summary["digest"].to_numpy()), cells.checksums)

    def matches(self, cells: Cells) -> bool:
        """Whether these are the training cells, whole and in order."""
        return digest_of(cells.summary["digest"].to_numpy()) == self.digest

    def is_whole(self, cells: Cells) -> bool:
        """Whether these are the training cells in order, whichever genes are dropped."""
        same_genes = self.checksums is not None and np.array_equal(
            cells.checksums[cells.present], self.checksums[cells.present]
        )
        return len(cells) == self.n_cells and (same_genes or self.matches(cells))

    def split_of(
        self, cells: Cells, split: np.ndarray, study: Study | None, donor: np.ndarray, *, by_name: bool
    ) -> np.ndarray:
        """Return each cell's part of the split, or "new".

        Beside the training `study`, single cells are recognised by their counts and, if `by_name`, donors by their
        names. Any other cell of a recognised donor has that donor's part.
        """
        if self.is_whole(cells):
            return split
        parts = pd.Series(None, range(len(cells)), dtype=object)
        digests = self.cells if study is None else study.cells.digests(cells.present)
        if digests is not None:
            known = pd.Series(split, index=digests)
            found = cells.summary["digest"].map(known[~known.index.duplicated()]).reset_index(drop=True)
            # Cells of very few genes can match by chance, but not most of a donor's.
            telling = cells.summary["detected"].to_numpy() >= _GENES_TO_RECOGNISE
            parts = found.where(telling | (found.notna().groupby(donor).transform("mean") > 0.5)).astype(object)
        of_donor = _part_of_donors(parts, donor)
        parts = parts.where(parts.notna(), pd.Series(donor).map(of_donor))
        if study is not None and by_name:
            named = _part_of_donors(pd.Series(split), study.donor.to_numpy())
            own_key = cells.obs().get(study.roles.donor_key)
            for names in [donor, *([] if own_key is None else [as_text(own_key).to_numpy()])]:
                parts = parts.where(parts.notna(), pd.Series(names).map(named))
        return parts.where(parts.notna(), NEW).to_numpy(object)


def _part_of_donors(parts: pd.Series, donor: np.ndarray) -> dict[str, str]:
    """Give each donor the first of training, validation and test to which any of their cells belong."""
    return {name: part for part in reversed(PARTS) for name in pd.unique(donor[(parts == part).to_numpy()])}


def digest_of(digests: np.ndarray) -> str:
    """Join the cells' digests into one."""
    return hashlib.sha256(np.ascontiguousarray(digests).tobytes()).hexdigest()
