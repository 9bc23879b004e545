"""Whether some states within a cell type become more common, and how much of a gene's change that accounts for."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors

from unbraid._stats._permutation import ALPHA
from unbraid.strastive.data._study import ALL
from unbraid.strastive.genes._comparisons import Comparison, Contrast
from unbraid.strastive.genes._count_test import Changes
from unbraid.strastive.genes._positions import state_positions, thinning_rates
from unbraid.strastive.genes._sums import CleanCounts, add_rows

MIN_CELLS = 40
"""A type with fewer is not divided into states."""
_N_NEIGHBOURHOODS = 300
_CELLS_PER_SAMPLE = (20, 4)
"""What a sample gives on average to a wide neighbourhood, which has power, and to a narrow one, for rare states."""
_WIDEST = 0.25
_MAX_STRATA = 30
_N_MARKERS = 25


@dataclass(repr=False)
class States:
    """The result of :meth:`unbraid.StrastiveVI.find_states`. Printing it gives the answer in words.

    Attributes
    ----------
    contrast
        What was compared.
    cells
        A row for each cell, with its `cell_type`. `abundance_log2fc` says how much more common cells like it are,
        within their type, and `abundance_q` is the FDR. `state_1` and `state_2` are its place on a map
        of the type. They are blank for a type with too few cells or donors.
    genes
        The markers of the states that rise or fall: `cell_type`, `direction`, `gene`, and its `log2fc` against the
        type's other cells. There are no p-values, since the same counts defined the states.
    """

    contrast: str
    cells: pd.DataFrame
    genes: pd.DataFrame

    @property
    def cell_types(self) -> pd.DataFrame:
        """For each type that was tested: `n_cells`, and the shares of them in states that are `rising` or `falling`."""
        tested = self.cells.dropna(subset="abundance_q")
        direction = _directions(tested)
        flags = tested.assign(rising=direction > 0, falling=direction < 0).groupby("cell_type")
        summary = flags.agg(n_cells=("rising", "size"), rising=("rising", "mean"), falling=("falling", "mean"))
        return summary.reset_index()

    def __repr__(self) -> str:
        types = self.cell_types
        if types.empty:
            return f"{self.contrast}: too few cells or donors to test the states within any cell type."
        lines = [
            f"{row.cell_type}: {row.rising:.0%} of the cells are in states that rise, {row.falling:.0%} in states "
            "that fall."
            for row in types[types["rising"] + types["falling"] > 0].itertuples()
        ]
        return "\n".join([f"States, {self.contrast}:", *lines]) if lines else f"{self.contrast}: no state shifts."


def _directions(cells: pd.DataFrame) -> np.ndarray:
    return np.where(cells["abundance_q"] < ALPHA, np.sign(cells["abundance_log2fc"]), 0)


@dataclass
class Landscape:
    """The cells of a comparison, placed among the states of their types.

    Attributes
    ----------
    types
        Under each type's name, its rows and their positions.
    """

    counts: CleanCounts
    units: np.ndarray
    types: dict[str, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, counts: CleanCounts, comparison: Comparison) -> Self:
        """Place the cells. The draws are fixed, since the result belongs to the data and not to a model's seed."""
        types = {}
        rates = thinning_rates(counts, comparison)
        for code, name in enumerate(counts.type_names):
            rows = np.flatnonzero((counts.types == code) & (comparison.units >= 0))
            if len(rows) >= MIN_CELLS and counts.cells.n_genes > 1:
                types[name] = rows, state_positions(counts, rows, rates, np.random.default_rng(0))
        return cls(counts, comparison.units, types)

    def states(self, contrast: Contrast) -> States:
        """Test the states, and describe those that change."""
        cells = self._test(contrast)
        return States(contrast.name, cells.set_axis(self.counts.cells.names), self._markers(_directions(cells)))

    def _test(self, contrast: Contrast) -> pd.DataFrame:
        names = ["abundance_log2fc", "abundance_q", "state_1", "state_2"]
        values = np.full((len(self.units), len(names)), np.nan)
        for rows, positions in self.types.values():
            values[rows, :2] = _test_neighbourhoods(positions, self.units[rows], contrast)
            values[rows, 2:] = positions[:, :2]
        tested = ~np.isnan(values[:, 1])
        values[tested, 1] = _fdr_by_type(values[tested, 1], self.counts.types[tested])
        table = pd.DataFrame(values, columns=names)
        table.insert(0, "cell_type", self.counts.type_names[self.counts.types])
        return table

    def _markers(self, direction: np.ndarray) -> pd.DataFrame:
        """Rank genes by the log ratio of their counts per 10,000, plus one, in the called cells and in the others."""
        tables = [pd.DataFrame({"cell_type": [], "direction": [], "gene": [], "log2fc": []}, dtype=object)]
        if direction.any():
            groups = np.where(self.units >= 0, direction + 1, -1).astype(int)
            sums = self.counts.sums(groups)[:, :, : self.counts.cells.n_genes]
            for name, by_direction in zip(self.counts.type_names, sums, strict=True):
                for word, inside in zip(("falls", "rises"), by_direction[::2], strict=False):
                    rest = by_direction.sum(axis=0) - inside
                    if inside.any() and rest.any():
                        ratio = np.log2((1 + 1e4 * inside / inside.sum()) / (1 + 1e4 * rest / rest.sum()))
                        best = np.argsort(-ratio, kind="stable")[: min(_N_MARKERS, (ratio > 0).sum())]
                        columns = {"gene": self.counts.cells.features.index[best], "log2fc": ratio[best]}
                        tables.append(pd.DataFrame({"cell_type": name, "direction": word} | columns))
        return pd.concat(tables[1:] or tables, ignore_index=True).astype({"log2fc": float})

    def expected_changes(self, contrast: Contrast, genes: pd.DataFrame, counts: CleanCounts) -> np.ndarray:
        """Return the log2 fold change that the shift between states alone would give, for some rows of a gene table.

        It is zero in a type in which no state changes significantly. Over all types it is the mean of theirs, weighted
        by the gene's reads. `counts` must hold the genes.
        """
        cells = self._test(contrast)
        shifting = set(cells["cell_type"][_directions(cells) != 0])
        if not shifting:
            return np.zeros(len(genes))
        names = pd.Index(genes["gene"].unique())
        columns = counts.cells.features.index.get_indexer(names)
        changes = {}
        reads = {}
        for name, (rows, positions) in self.types.items():
            strata = _strata(positions) if name in shifting else np.zeros(len(rows), int)
            sums = _sum_by_state(counts, rows, self.units[rows], strata, columns, len(contrast.donors))
            reads[name] = sums[:, :, :-2].sum(axis=(0, 1), dtype=float)
            changes[name] = _change_by_mixture(sums, contrast) if name in shifting else np.zeros(len(names))
        changes[ALL] = sum(changes[name] * reads[name] for name in reads) / np.maximum(sum(reads.values()), 1)
        table = pd.DataFrame(changes).reindex(columns=[*dict.fromkeys(genes["cell_type"])], fill_value=0.0)
        return table.to_numpy()[names.get_indexer(pd.Index(genes["gene"])), pd.factorize(genes["cell_type"])[0]]


def _test_neighbourhoods(positions: np.ndarray, units: np.ndarray, contrast: Contrast) -> np.ndarray:
    """Return each cell's log2 fold change and p-value: those of the neighbourhoods about the nearest index cell.

    Each unit's cells in a neighbourhood are counted, and tested against its number of cells of the type, as in Milo
    (Dann et al., 2022, Nat. Biotechnol. 40:245). The two widths share the error rate. The change is that in the wide
    neighbourhood, unless only the narrow one shows any.
    """
    n_units = len(contrast.donors)
    n_cells = np.bincount(units, minlength=n_units)
    curved = contrast.replicates_with_bend(n_cells)
    chosen = curved or contrast.replicates(n_cells)
    if chosen is None:
        return np.full((len(units), 2), np.nan)
    centres = positions[np.random.default_rng(0).permutation(len(units))[:_N_NEIGHBOURHOODS]]
    widest = int(_WIDEST * len(units))
    sizes = sorted({min(each * int(np.count_nonzero(n_cells)), widest) for each in _CELLS_PER_SAMPLE}, reverse=True)
    neighbours = NearestNeighbors(n_neighbors=sizes[0]).fit(positions).kneighbors(centres, return_distance=False)
    tables = []
    for size in sizes:
        observed = np.column_stack([np.bincount(units[own[:size]], minlength=n_units) for own in neighbours])
        expected = np.outer(n_cells, np.full(len(centres), size / len(units)))
        tables.append(Changes.fit(observed[chosen.rows], expected[chosen.rows], chosen).table(bend=curved is not None))
    wide = tables[0]
    narrow = tables[-1]
    only_narrow = (narrow["p"] < ALPHA / len(sizes)) & (wide["p"] >= ALPHA / len(sizes))
    change = wide["log2fc"].mask(only_narrow, narrow["log2fc"])
    p = np.minimum(len(sizes) * np.minimum(wide["p"], narrow["p"]), 1)
    nearest = NearestNeighbors(n_neighbors=1).fit(centres).kneighbors(positions, return_distance=False)[:, 0]
    return np.column_stack([change, p])[nearest]


def _fdr_by_type(p: np.ndarray, types: np.ndarray) -> np.ndarray:
    """Select types, and then cells within them (Benjamini and Bogomolov, 2014), so no type gains by another's calls."""
    if not len(p):
        return p
    codes = pd.factorize(types)[0]
    within = pd.Series(p).groupby(codes).transform(stats.false_discovery_control)
    of_type = stats.false_discovery_control(within.groupby(codes).min())
    selected = max(int((of_type < ALPHA).sum()), 1) / len(of_type)
    return np.maximum(within / selected, of_type[codes]).to_numpy().clip(max=1)


def _strata(positions: np.ndarray) -> np.ndarray:
    n_strata = int(np.clip(len(positions) // MIN_CELLS, 2, _MAX_STRATA))
    return KMeans(n_strata, n_init=1, random_state=0).fit_predict(positions)


def _sum_by_state(
    counts: CleanCounts, rows: np.ndarray, units: np.ndarray, strata: np.ndarray, columns: np.ndarray, n_units: int
) -> np.ndarray:
    """Return units x strata x the `columns`, followed by all reads and by the number of cells."""
    n_strata = strata.max() + 1
    groups = units * n_strata + strata
    sums = np.zeros((n_units * n_strata, len(columns)), np.float32)
    depths = []
    for chunk, cleaned in counts.chunks(rows):
        add_rows(sums, groups[np.searchsorted(rows, chunk)], cleaned[:, columns])
        depths.append(cleaned.sum(axis=1).A1)
    totals = [np.bincount(groups, weights, len(sums)) for weights in (np.concatenate(depths), None)]
    return np.column_stack([sums, *totals]).reshape(n_units, n_strata, -1)


def _change_by_mixture(sums: np.ndarray, contrast: Contrast) -> np.ndarray:
    """Give every unit the same profile of each state, and regress the log of the resulting mixtures on the design.

    The profiles are taken from either side of the contrast in turn, and the smaller change is returned. A treatment
    that moves all cells makes new states, which one side lacks, and that is a change of expression.
    """
    reads = sums[:, :, -2]
    chosen = contrast.replicates(sums[:, :, -1].sum(axis=1))
    if chosen is None:
        return np.zeros(sums.shape[2] - 2)
    shares = reads[chosen.rows] / reads[chosen.rows].sum(axis=1, keepdims=True).clip(min=1e-9)
    slope = np.linalg.pinv(chosen.design)[0]
    first, second = (slope @ np.log2(shares @ _state_profiles(sums[contrast.sides == side]) + 1e-9) for side in (0, 1))
    return np.where(first * second > 0, np.sign(first) * np.minimum(np.abs(first), np.abs(second)), 0)


def _state_profiles(sums: np.ndarray) -> np.ndarray:
    """Fit counts = reads · the unit's level · the state's factor, by proportional fitting. Returns states x genes.

    Each state gets one more, average, cell, so that one which these units all but lack has a factor near one.
    """
    counts = sums[:, :, :-2]
    reads = sums[:, :, -2]
    prior = 0.5 + counts.sum(axis=(0, 1)) / max(sums[:, :, -1].sum(), 1)
    by_unit = counts.sum(axis=1)
    by_state = counts.sum(axis=0)
    factors = np.ones(by_state.shape)
    for _ in range(10):
        levels = by_unit / (reads @ factors).clip(min=1e-9)
        factors = (by_state + prior) / (reads.T @ levels + prior)
    return factors
