"""Which samples a test compares, and under what design."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, require_column
from unbraid._stats._design import basis, centred
from unbraid.strastive._options import require_choice
from unbraid.strastive.data._covariates import Covariate, describe, is_quantity
from unbraid.strastive.data._study import Study, group_codes
from unbraid.strastive.data._units import find_units, unit_labels, unit_means

MIN_CELLS = 3
MIN_RESIDUAL_DF = 2


@dataclass
class Replicates:
    """The units that enter a regression, with its design. In a paired study each donor is a group.

    The design starts with the tested columns. It is centred within the groups, and has full rank.
    """

    rows: np.ndarray
    groups: np.ndarray
    design: np.ndarray

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return len(self.rows) - self.design.shape[1] - self.groups.max() - 1

    @property
    def with_intercepts(self) -> np.ndarray:
        """The design, and then a column for each group."""
        return np.hstack([self.design, np.eye(self.groups.max() + 1)[self.groups]])


@dataclass
class Contrast:
    """One comparison. Each array has a row for each unit.

    Attributes
    ----------
    tested
        The columns whose effect is asked for, with NaN for units that are on neither side.
    adjusters
        The columns that are held fixed.
    is_trend
        Whether the tested column is a number, whose effect may bend.
    """

    name: str
    tested: np.ndarray
    adjusters: np.ndarray
    donors: np.ndarray
    is_trend: bool = False

    @property
    def sides(self) -> np.ndarray:
        """Each unit's side: 1 above the mean of the tested column, 0 for the others, and -1 for those on neither."""
        values = self.tested[:, 0]
        known = ~np.isnan(values)
        return np.where(known, values > (values[known].mean() if known.any() else 0), -1)

    def replicates(self, n_cells: np.ndarray, *, min_df: int = MIN_RESIDUAL_DF) -> Replicates | None:
        """Compare within donors if half of them have several units, else between. None if that cannot be done."""
        usable = pd.DataFrame({"donor": self.donors, "n": n_cells})
        usable = usable[(n_cells >= MIN_CELLS) & ~np.isnan(self.tested[:, 0])]
        per_donor = usable.groupby("donor")["n"]
        if (per_donor.size() > 1).mean() >= 0.5:
            rows = usable.index[per_donor.transform("size") > 1].to_numpy()
            groups = pd.factorize(self.donors[rows])[0]
        else:
            rows = per_donor.idxmax().to_numpy(int)
            groups = np.zeros(len(rows), int)
        if len(rows) < 2 + min_df:
            return None
        design = np.hstack([centred(self.tested[rows], groups), basis(centred(self.adjusters[rows], groups))])
        chosen = Replicates(rows, groups, design)
        full_rank = np.linalg.matrix_rank(design, tol=1e-6) == design.shape[1]
        return chosen if full_rank and chosen.df >= min_df else None

    def replicates_with_bend(self, n_cells: np.ndarray) -> Replicates | None:
        """Also test a parabola that is 1 in the middle of a number's range, and 0 at both ends."""
        low = np.nanmin(self.tested, initial=np.inf)
        high = np.nanmax(self.tested, initial=-np.inf)
        if not (self.is_trend and high > low):
            return None
        position = (self.tested - low) / (high - low)
        chosen = replace(self, tested=np.hstack([self.tested, 4 * position * (1 - position)])).replicates(n_cells)
        if chosen is not None:  # The trend stays that of a straight line.
            trend, bend = chosen.design.T[:2]
            bend -= trend * (trend @ bend) / (trend @ trend)
        return chosen


@dataclass
class Comparison:
    """The contrasts of one column.

    Attributes
    ----------
    units
        Each cell's unit, or -1 if it takes no part.
    samples
        Each cell's sample, as far as the compared columns and the choice of cells tell a donor's samples apart.
    """

    target: str
    units: np.ndarray
    samples: np.ndarray
    contrasts: list[Contrast]

    @classmethod
    def of(cls, study: Study, target: Covariate, chosen: np.ndarray | None = None) -> Self:
        """Compare each class of a target with its control, or follow a number, in the `chosen` cells."""
        units = find_units(study.donor, study.column(target).where(study.kept if chosen is None else chosen))
        donors = unit_labels(study.donor, units)
        adjusters = unit_means(study.adjusters(target), units)
        contrasts = [
            Contrast(name, exposure, adjusters, donors, target.kind == "continuous")
            for name, exposure in _exposures(study, target, units).items()
        ]
        return cls(target.name, units, _samples(study, [target], chosen), contrasts)

    @classmethod
    def of_interaction(cls, study: Study, target: Covariate, modifier: Covariate, chosen: np.ndarray) -> Self:
        """Ask whether a target's effect differs with another column, beside the effect of each."""
        parts = [find_units(study.donor, study.column(column).where(chosen)) for column in (target, modifier)]
        units = find_units(pd.Series(parts[0]), pd.Series(parts[1], dtype=object).where(np.minimum(*parts) >= 0))
        donors = unit_labels(study.donor, units)
        adjusters = unit_means(study.adjusters(target), units)
        contrasts = [
            Contrast(f"{name} × {label}", first * second, np.hstack([adjusters, first, second]), donors)
            for name, first in _exposures(study, target, units).items()
            for other, second in _exposures(study, modifier, units).items()
            for label in [f"{modifier.name} {other}" if modifier.levels else other]
        ]
        return cls(target.name, units, _samples(study, [target, modifier], chosen), contrasts)

    def pooled(self, study: Study) -> Self:
        """Compare all the classes together with the control. A donor's cells of several classes become one unit."""
        first, *others = self.contrasts
        if not others:
            return self
        control = first.name.rpartition(" vs ")[2]
        target = Covariate(self.target, "target", "categorical", [control, "the other classes"])
        sides = np.fmax.reduce([contrast.tested[:, 0] for contrast in self.contrasts])
        values = pd.Series(sides[self.units], study.donor.index).where(self.units >= 0)
        pooled = self.of(study.with_values(target, values.map(dict(enumerate(target.levels)))), target)
        return replace(pooled, samples=self.samples)


def _samples(study: Study, compared: list[Covariate], chosen: np.ndarray | None) -> np.ndarray:
    """Types of which no cell is chosen stay with the chosen cells, since their RNA leaks into those."""
    if chosen is None:
        return study.samples(compared)
    return group_codes(study.samples(compared), ~chosen & study.cell_type.isin(study.cell_type[chosen].unique()))


def _exposures(study: Study, covariate: Covariate, units: np.ndarray) -> dict[str, np.ndarray]:
    return {
        name: unit_means(study.exposure(covariate, weights)[:, None], units)
        for name, weights in covariate.contrasts().items()
    }


def comparisons(
    study: Study,
    groupby: str | None = None,
    group1: str | Sequence[str] | None = None,
    group2: str | None = None,
    *,
    interaction: str | None = None,
    rows: np.ndarray | None = None,
) -> list[Comparison]:
    """Read the arguments of a test: the column `groupby`, or else every target, in some `rows` or in all."""
    targets = [target.name for target in study.labelled("target")]
    named = group1 is not None or group2 is not None
    if groupby is None and (not targets or (named and len(targets) > 1)):
        raise InputError("Name the column to test, with `groupby`.")
    if groupby == study.cell_type_key is not None:
        raise InputError("The test is made within each cell type. For markers, use `scanpy.tl.rank_genes_groups`.")
    if interaction == study.cell_type_key is not None:
        raise InputError("To ask whether two cell types respond differently, name them with `between`.")
    names = [groupby] if groupby else [name for name in targets if name != interaction]
    if not names or interaction in names:
        raise InputError(f"The interaction needs another column than {interaction!r}, which is the one that is tested.")
    chosen = study.kept.copy()
    if rows is not None:
        chosen &= np.isin(np.arange(len(chosen)), rows)
    found = []
    for name in names:
        target, own = read_groups(study, name, group1, group2)
        if interaction is None:
            found.append(Comparison.of(own, target, chosen))
        else:
            modifier, own = read_groups(own, interaction)
            found.append(Comparison.of_interaction(own, target, modifier, chosen))
        if found[-1].units.max() < 0:
            raise InputError(f"None of the cells to be tested has a value of {name!r}.")
    return found


def read_groups(
    study: Study, name: str, group1: str | Sequence[str] | None = None, group2: str | None = None
) -> tuple[Covariate, Study]:
    """Describe a column that is to be tested. Returns it, and the study that holds its values."""
    column = require_column(study.cells.obs(), name, "`obs`", complete=False)
    column = column.where(study.kept) if not study.kept.all() else column
    declared = next((c for c in study.labelled("target", "background", "nuisance") if c.name == name), None)
    if declared is not None and declared.space == "target" and group2 is None:
        covariate = declared
    else:
        # Digits in text or categories, such as the clusters "0" and "1", are names.
        continuous = is_quantity(column, name, "background") if declared is None else not declared.levels
        continuous &= group1 is None and group2 is None
        control = None if group2 is None else str(group2)
        literal = name in study.roles.categorical_keys
        covariate = describe(column, name, "target", continuous=continuous, literal=literal, control=control)[0]
    if group1 is not None:
        several = isinstance(group1, Iterable) and not isinstance(group1, str)
        groups = list(map(str, group1 if several else [group1]))
        for group in groups:
            require_choice("group1", group, covariate.levels[1:])
        covariate = replace(covariate, levels=[covariate.levels[0], *groups])
    if len(covariate.levels) == 1:
        raise InputError(f"Column {name!r} has the one value {covariate.levels[0]!r}, so there is nothing to compare.")
    return covariate, study.with_values(covariate, covariate.read(column))
