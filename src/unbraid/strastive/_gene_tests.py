"""A test of each gene on donors' summed counts. It uses the labels and counts, not the networks."""

import numpy as np
import pandas as pd
from scipy import sparse, stats

from unbraid.strastive._covariates import Covariate
from unbraid.strastive._permutation import find_units, unit_labels, unit_means
from unbraid.strastive._regression import fit_counts
from unbraid.strastive._study import Study

COLUMNS = ["contrast", "cell_type", "gene", "effect", "lower", "upper", "p_value", "q"]
MIN_CELLS = 3
MIN_COUNTS = 10


def gene_effects(study: Study, target: Covariate) -> pd.DataFrame:
    """Test each gene in each cell type and over all types, with `q` controlled within a contrast.

    A unit's counts are compared with what its own mix of cell types would give, so that a change
    of composition is no effect. Genes and types that cannot be tested have no row.
    """
    if target.kind == "graph":
        return _no_effects()
    units = find_units(study.donor, study.values[target.name])
    donors = unit_labels(study.donor, units)
    adjusters = unit_means(_adjusters(study, target), units)
    sums, n_cells = _sum_counts(study, units)
    tables = []
    for contrast, weights in target.contrasts().items():
        exposure = unit_means(study.exposure(target, weights)[:, None], units)[:, 0]
        parts = []
        for modality in study.cells.features["modality"].unique():
            chosen = (study.cells.features["modality"] == modality).to_numpy()
            observed = {name: counts[:, chosen] for name, counts in sums.items()}
            expected = {name: _expected(counts) for name, counts in observed.items()}
            sets = {"all": list(sums)} | {name: [name] for name in sums if study.cell_type_key}
            for name, members in sets.items():
                counts, baseline, sizes = (
                    np.sum([table[member] for member in members], axis=0) for table in (observed, expected, n_cells)
                )
                result = _test(counts, baseline, sizes, np.column_stack([exposure, adjusters]), donors)
                genes = study.cells.features.index[chosen][result.index.to_numpy(int)]
                parts.append(result.assign(contrast=contrast, cell_type=name, gene=genes))
        if parts := [part for part in parts if len(part)]:
            table = pd.concat(parts)
            tables.append(table.assign(q=stats.false_discovery_control(table["p_value"])))
    return pd.concat(tables)[COLUMNS] if tables else _no_effects()


def _no_effects() -> pd.DataFrame:
    return pd.DataFrame(columns=COLUMNS).astype(dict.fromkeys(COLUMNS[3:], float))


def _adjusters(study: Study, target: Covariate) -> np.ndarray:
    """Cells x columns: batch, and the covariates other than the target and the cell type."""
    others = [c for c in study.covariates if c.kind != "graph" and c.name not in (target.name, study.cell_type_key)]
    return np.hstack([pd.get_dummies(study.batch).to_numpy(np.float32), *map(study.design, others)])


def _sum_counts(study: Study, units: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """For each cell type: counts as units x features, and the number of cells in each unit."""
    codes, names = pd.factorize(study.cell_type, sort=True)
    n_units = units.max() + 1
    group = codes * n_units + units
    sums = np.zeros((len(names) * n_units, len(study.cells.features)))
    for rows, counts in study.cells.chunks(np.flatnonzero(units >= 0)):
        used, position = np.unique(group[rows], return_inverse=True)
        sums[used] += (sparse.csr_matrix((np.ones(len(rows)), (position, np.arange(len(rows))))) @ counts).toarray()
    n_cells = np.bincount(group[units >= 0], minlength=len(sums))
    return dict(zip(names, np.split(sums, len(names)), strict=True)), dict(
        zip(names, np.split(n_cells, len(names)), strict=True)
    )


def _expected(counts: np.ndarray) -> np.ndarray:
    """Return the counts if every unit had the type's mean profile, scaled so that the median gene is unchanged."""
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1)
    for unit, row in enumerate(expected):
        if (measured := row >= MIN_COUNTS).sum() >= 20:
            row *= max(np.median(counts[unit, measured] / row[measured]), 0.05)
    return expected


def _test(
    observed: np.ndarray, expected: np.ndarray, n_cells: np.ndarray, design: np.ndarray, donors: np.ndarray
) -> pd.DataFrame:
    """Test the first column of `design`: within donors if half of them have several units, else between."""
    usable = pd.DataFrame({"donor": donors, "n": n_cells})[
        (n_cells >= MIN_CELLS) & ~np.isnan(design[:, 0]) & expected.any(axis=1)
    ]
    per_donor = usable.groupby("donor")["n"]
    paired = (per_donor.size() > 1).mean() >= 0.5
    rows = usable.index[per_donor.transform("size") > 1].to_numpy() if paired else per_donor.idxmax().to_numpy(int)
    if len(rows) < 4:
        return pd.DataFrame()
    groups = pd.factorize(donors[rows])[0] if paired else np.zeros(len(rows), int)
    terms = pd.DataFrame(design[rows])
    centred = (terms - terms.groupby(groups).transform("mean")).fillna(0).to_numpy()
    basis, lengths, _ = np.linalg.svd(centred[:, 1:], full_matrices=False)
    full = np.column_stack([centred[:, 0], basis[:, lengths > 1e-4]])
    genes = np.flatnonzero((observed[rows].sum(axis=0) >= MIN_COUNTS) & expected[rows].any(axis=0))
    if (
        np.linalg.matrix_rank(full, tol=1e-6) < full.shape[1]
        or len(rows) - full.shape[1] - groups.max() < 3
        or not len(genes)
    ):
        return pd.DataFrame()
    observed, expected = observed[np.ix_(rows, genes)], expected[np.ix_(rows, genes)].clip(min=1e-6)
    return pd.DataFrame(fit_counts(observed, expected, full, groups), index=genes)
