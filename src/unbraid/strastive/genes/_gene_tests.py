"""A test of each gene on donors' summed counts. It uses the labels and counts, and not the networks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from unbraid._stats._permutation import ALPHA
from unbraid.strastive.data._study import ALL
from unbraid.strastive.genes._ambient import SOUP_ERROR
from unbraid.strastive.genes._comparisons import Comparison, Contrast, Replicates
from unbraid.strastive.genes._count_test import Changes
from unbraid.strastive.genes._sums import MIN_COUNTS, CleanCounts, expected_counts

KEYS = ["contrast", "cell_type", "gene"]
_NUMBERS = ["log2fc", "lower", "upper", "p", "q", "bend", "expression", "weight", "log2fc_ambient"]
COLUMNS = [*KEYS, *_NUMBERS, "cause"]
Results = Iterator[tuple[Contrast, str, pd.DataFrame]]


class TypeSums(NamedTuple):
    """Versions x units x genes, where the versions are the counts without ambient RNA and those with it."""

    observed: np.ndarray
    expected: np.ndarray

    @classmethod
    def of(cls, versions: list[np.ndarray], position: int) -> Self:
        """Take one type from the result of `CleanCounts.sums_with_raw`."""
        observed = np.stack([sums[position] for sums in versions])
        return cls(observed, np.stack(list(map(expected_counts, observed))))

    def take(self, rows: np.ndarray) -> "TypeSums":
        """Keep some units."""
        return TypeSums(self.observed[:, rows], self.expected[:, rows])

    @property
    def has_reads(self) -> np.ndarray:
        """Whether each unit has any."""
        return self.expected[0].any(axis=1)

    @property
    def measured(self) -> np.ndarray:
        """Whether each gene has enough counts for a test."""
        return self.observed[1].sum(axis=0) >= MIN_COUNTS

    def fit(self, chosen: Replicates, genes: np.ndarray) -> tuple[Changes, Changes]:
        """Regress some genes without ambient RNA, allowing for the error in what was taken out, and with it."""
        clean, raw = (
            Changes.fit(observed[:, genes], expected[:, genes], chosen)
            for observed, expected in zip(*self, strict=True)
        )
        return replace(clean, bias=SOUP_ERROR * np.abs(raw.change - clean.change)), raw


def gene_effects(
    counts: CleanCounts, comparison: Comparison, *, by_type: bool, between: Sequence[str] | None = None
) -> pd.DataFrame:
    """Test each gene over all types and, if `by_type`, in each. Those that cannot be tested have no row.

    With `between`, the test is of whether the first of two types changes more than the second.
    `cause` is `expression` for a called gene, and `ambient` for one that only ambient RNA would have got called.
    `weight` is the gene's in the FDR.
    """
    features = counts.cells.features
    versions = counts.sums_with_raw(comparison.units)
    n_cells = counts.n_cells(comparison.units)
    names = list(counts.type_names)
    tables = []
    for block in counts.cells.modalities:
        own = [sums[:, :, block] for sums in versions]
        if between is None:
            results = _within_types(own, n_cells, names if by_type else [], comparison.contrasts)
        else:
            results = _between_types(own, n_cells, names, between, comparison.contrasts)
        for contrast, cell_type, table in results:
            if len(table):
                genes = features.index[block][table.index]
                tables.append(table.assign(contrast=contrast.name, cell_type=cell_type, gene=genes))
    if not tables:
        return no_effects()
    joined = pd.concat(tables, ignore_index=True).sort_values("cell_type", key=lambda name: name != ALL, kind="stable")
    parts = [joined[joined["contrast"] == contrast.name] for contrast in comparison.contrasts]
    return pd.concat([_call(part) for part in parts if len(part)], ignore_index=True).reindex(columns=COLUMNS)


def no_effects() -> pd.DataFrame:
    """Return the table without rows."""
    return pd.DataFrame(columns=COLUMNS).astype(dict.fromkeys(_NUMBERS, float))


def _call(table: pd.DataFrame) -> pd.DataFrame:
    """Control the FDR over one contrast's genes and types.

    Within a type, each gene is weighted by its precision (Genovese, Roeder and Wasserman, 2006), so that the many
    genes of a few reads do not cost the others their calls. The share of unchanged genes is estimated from the
    p-values above a half (Storey, 2002).
    """
    q, raw_q = (_weighted_fdr(table[p].to_numpy(), table["weight"].to_numpy()) for p in ("p", "raw_p"))
    mostly_ambient = table["log2fc_ambient"].abs() > table["log2fc"].abs()
    cause = np.full(len(table), None, dtype=object)
    cause[(raw_q < ALPHA) & mostly_ambient] = "ambient"
    cause[q < ALPHA] = "expression"
    return table.assign(q=q, cause=pd.Series(cause, table.index, dtype=object))


def beside_states(table: pd.DataFrame) -> pd.DataFrame:
    """Put one contrast's calls down to `states` where `log2fc_states` accounts for them, and call the others anew.

    It does if it is over half of the change. States are told apart imperfectly, so their part is underestimated: over
    a quarter will do, if the rest would not be called. The FDR is then controlled among the remaining calls, since
    every hundred genes of a shift between states would otherwise bring five false ones with them.
    """
    part = (table["log2fc_states"] / table["log2fc"]).fillna(0).to_numpy()
    p = table["p"].to_numpy()
    of_rest = 2 * stats.norm.sf(stats.norm.isf(p.clip(min=1e-300) / 2) * (1 - part))
    q = _weighted_fdr(np.select([part > 0.5, part > 0.25], [1, of_rest], p), table["weight"].to_numpy())
    by_states = (part > 0.25) & (q >= ALPHA)
    cause = table["cause"].to_numpy(object, copy=True)
    cause[(cause == "expression") & (q >= ALPHA)] = None
    cause[by_states] = "states"
    return table.assign(q=np.where(by_states, table["q"], q), cause=pd.Series(cause, table.index, dtype=object))


def _weighted_fdr(p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    unchanged = min((weights.max() + weights @ (p > 0.5)) / (0.5 * len(p)), 1)
    return np.maximum(stats.false_discovery_control((unchanged * p / weights).clip(max=1)), p)


def _within_types(
    versions: list[np.ndarray], n_cells: np.ndarray, names: list[str], contrasts: list[Contrast]
) -> Results:
    """Over all types, a unit is compared with what its own mix of types would give, so composition is no effect."""
    together = np.zeros((2, len(versions), *versions[0].shape[1:]))
    for position in range(len(n_cells)):
        sums = TypeSums.of(versions, position)
        together += sums
        for contrast in contrasts if names else ():
            yield contrast, names[position], _test(sums, n_cells[position], contrast)
    for contrast in contrasts:
        yield contrast, ALL, _test(TypeSums(*together), n_cells.sum(axis=0), contrast)


def _between_types(
    versions: list[np.ndarray], n_cells: np.ndarray, names: list[str], pair: Sequence[str], contrasts: list[Contrast]
) -> Results:
    """Give each unit an intercept, and let the whole design act on the ratio of its two types."""
    positions = [names.index(name) for name in pair]
    first, second = (TypeSums.of(versions, position) for position in positions)
    for contrast in contrasts:
        chosen = contrast.replicates(n_cells[positions].min(axis=0) * first.has_reads * second.has_reads)
        if chosen is not None:
            half = chosen.with_intercepts / 2
            units = np.tile(np.arange(len(half)), 2)
            both = Replicates(np.arange(len(units)), units, np.vstack([half, -half]))
            top, bottom = (sums.take(chosen.rows) for sums in (first, second))
            stacked = TypeSums(*np.concatenate([top, bottom], axis=2))
            yield contrast, " vs ".join(pair), _table(stacked, both, top.measured & bottom.measured)


def _test(sums: TypeSums, n_cells: np.ndarray, contrast: Contrast) -> pd.DataFrame:
    """Test each gene for a trend and, if the target is a number and the donors suffice, for a bend."""
    n_cells = n_cells * sums.has_reads
    curved = contrast.replicates_with_bend(n_cells)
    chosen = curved or contrast.replicates(n_cells)
    if chosen is None:
        return pd.DataFrame()
    sums = sums.take(chosen.rows)
    return _table(sums, chosen, sums.measured, bend=curved is not None)


def _table(sums: TypeSums, chosen: Replicates, measured: np.ndarray, *, bend: bool = False) -> pd.DataFrame:
    (genes,) = np.nonzero(measured)
    if not len(genes):
        return pd.DataFrame()
    clean, raw = sums.fit(chosen, genes)
    totals = sums.observed[0].sum(axis=0, dtype=float)
    table = clean.table(bend=bend).assign(
        raw_p=raw.table(bend=bend)["p"],
        weight=raw.precision / raw.precision.mean(),
        expression=1e6 * totals[genes] / totals.sum(),
        log2fc_ambient=(raw.change - clean.change)[:, 0] / np.log(2),
    )
    return table.set_axis(genes)
