"""All that the bulk says of a contrast in each gene, at a fixed composition."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import stats

from unbraid.buddi.mixture._constants import LEVEL

_OF_GENES = (
    "change",
    "variance",
    "fractions",
    "fraction_variance",
    "state_fractions",
    "level",
    "slopes",
    "slope_precision",
)


@dataclass(frozen=True)
class Changes:
    """Arrays have a row for each gene, and a column for each cell type, unless they say otherwise."""

    change: np.ndarray
    """In natural logs, less what composition and chance explain."""
    variance: np.ndarray
    df: float
    fractions: np.ndarray
    """Each type's part of the gene's reads in the treated samples, had they not responded."""
    fraction_variance: np.ndarray
    """Of the log of each type's expression."""
    state_fractions: np.ndarray
    """The same parts, by state."""
    level: np.ndarray
    """The log of the mean reads."""
    slopes: np.ndarray
    """`Ω' r / v`, for the residuals `r` of variance `v`, and the treated samples' centred log proportions `Ω`."""
    slope_precision: np.ndarray
    """`1 / v`."""
    slope_information: np.ndarray
    """`Ω' Ω`: types by types."""
    proportions: np.ndarray
    """Of RNA in the treated samples: one for each type."""
    level_bounds: np.ndarray
    """The levels that divide the well-read genes into equal classes."""

    def __len__(self) -> int:
        return len(self.change)

    def __getitem__(self, genes: np.ndarray) -> Self:
        return replace(self, **{name: getattr(self, name)[genes] for name in _OF_GENES})

    @property
    def n_types(self) -> int:
        """The number of cell types."""
        return len(self.proportions)

    def count_changed(self) -> int:
        """Count the genes whose change a plain t-test calls."""
        p = 2 * stats.t.sf(np.abs(self.change) / np.sqrt(self.variance), self.df)
        return int(np.sum(stats.false_discovery_control(p) < LEVEL))

    def level_class(self, types: list[int]) -> np.ndarray:
        """Return the class of each gene's expression in some types."""
        enrichment = self.fractions[:, types].sum(axis=1) / self.proportions[types].sum()
        return np.searchsorted(self.level_bounds, self.level + np.log(enrichment + 1e-30))

    def with_more_of(self, types: list[int], factor: float) -> Self:
        """Multiply the amount of some types, as if their proportions had been estimated too low."""
        scale = np.ones(self.n_types, np.float32)
        scale[types] = factor
        return replace(self, fractions=normalised(self.fractions * scale))


def normalised(parts: np.ndarray) -> np.ndarray:
    """Scale the last axis to sum to one."""
    return parts / parts.sum(axis=-1, keepdims=True)
