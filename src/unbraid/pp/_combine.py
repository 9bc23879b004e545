"""Stack bulk samples and pseudobulks in one AnnData."""

import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._core._checks import InputError, examples
from unbraid._core._limits import require_bulk_fits
from unbraid.pp import _keys
from unbraid.pp._genes import is_technical, select_genes
from unbraid.pp._matching import match_genes, sum_duplicate_genes
from unbraid.pp._pseudobulk import KINDS, as_labels, cell_labels, mix_cells
from unbraid.pp._reference import digest
from unbraid.pp._units import Unit, check_expression, check_summary, require_values

MAX_CELL_TYPES = 60
_VALIDATION_SHARE = 0.2
_CELLS_PER_PSEUDOBULK = 5000
_FEW_CELLS = 20
# Deeper rows are sorted bulk or full-length reads, whose totals tell sequencing depth and not cell size.
_MAX_UMI_DEPTH = 1e5


def combine(
    bulk: AnnData,
    reference: AnnData,
    *,
    cell_type_key: str,
    donor_key: str | None = None,
    condition_key: str | None = None,
    unit: Unit | None = None,
    reference_unit: Unit | None = None,
    cell_sizes: Mapping[str, float] | pd.Series | None = None,
    fractions: pd.DataFrame | None = None,
    n_genes: int = 2000,
    n_pseudobulks: int = 900,
    seed: int = 0,
) -> AnnData:
    """Put bulk samples, and pseudobulks mixed from a reference, in one AnnData for :class:`~unbraid.BuDDI`.

    Parameters
    ----------
    bulk
        Samples by genes: counts, TPM or CPM.
    reference
        Single cells or sorted bulk samples, by genes, with linear values in `X`. It is read once, in blocks,
        so it may stay on disk (`backed=True` in :func:`unbraid.io.read_cells`).
    cell_type_key, donor_key
        Columns of `reference.obs`.
    condition_key
        For a reference with treated cells: their column, named as in `bulk.obs`.
        Without it, all of the reference is taken as control.
    unit, reference_unit
        By default `uns["unit"]`, or else what the values show.
    cell_sizes
        RNA per cell of each type, in any one unit. By default the reference's mean UMI counts. A normalised or
        sorted-bulk reference has none, and then the proportions are shares of RNA.
    fractions
        Measured shares of cells, samples by the reference's types, for some or all of either.
    n_genes
        See :func:`select_genes`.
    n_pseudobulks
        How many to mix, a third of each kind (see :func:`pseudobulk`). A fifth are for validation,
        and come from cells that the others never use.
    seed
        Seeds the split of cells and the mixing.

    Returns
    -------
    The bulk samples and then the pseudobulks, by every bulk gene.

    `obs`
        The bulk's columns, and `unbraid_sample`, `unbraid_technology`, `unbraid_kind` and `unbraid_split`.
    `obsm["proportions"]`
        Known shares of cells; NaN where unknown.
    `var`
        `measured` (by the reference), `technical`, `marker` and `selected`.
    `varm["reference_counts"]`
        The reads of each donor's cell types: a column per row of `uns["unbraid"]["reference_groups"]`.
    `uns["unbraid"]`
        Also the cell types, their sizes and the units.
    """
    require_bulk_fits(bulk.n_obs, bulk.n_vars, n_pseudobulks)
    if bulk.obs_names.has_duplicates:
        raise InputError(f"The bulk names some samples twice: {examples(bulk.obs_names[bulk.obs_names.duplicated()])}.")
    unit = check_expression(bulk.X, bulk.obs_names, "bulk", unit or bulk.uns.get("unit"))
    require_values(reference.X, "reference")
    labels = cell_labels(reference, cell_type_key, donor_key, condition_key)
    types = _cell_types(labels, cell_type_key)
    known = _known_fractions(fractions, bulk.obs_names, types)

    notes = []
    for name, data in (("bulk", bulk), ("reference", reference)):
        if data.var_names.has_duplicates:
            notes.append(f"Summed {data.var_names.duplicated().sum()} repeats of gene names in the {name}.")
    earlier_notes = list(bulk.uns.get("notes", []))
    bulk, repeated = sum_duplicate_genes(bulk), reference.var_names.duplicated()
    columns = match_genes(bulk, reference.var[~repeated])
    measured = columns >= 0
    target = pd.Series(np.flatnonzero(measured), reference.var_names[~repeated][columns[measured]])
    sources = np.flatnonzero(reference.var_names.isin(target.index))
    onto_bulk = sparse.csr_matrix(
        (np.ones(len(sources), np.float32), (sources, target[reference.var_names[sources]])),
        (reference.n_vars, bulk.n_vars),
    )
    sizes = None if cell_sizes is None else _cell_sizes(cell_sizes, types)
    read = digest(reference.X, labels, onto_bulk, seed)
    reference_unit = check_summary(
        read.summary, reference.obs_names, "reference", reference_unit or reference.uns.get("unit")
    )
    depth, shared_depth = (
        pd.Series(totals).groupby(labels["cell_type"]).mean()[types]
        for totals in (read.summary.totals, read.shared_totals)
    )
    has_sizes = reference_unit == "counts" and depth.median() < _MAX_UMI_DEPTH
    sizes = sizes if sizes is not None else depth if has_sizes else depth * 0 + 1
    if (shared_depth == 0).any():
        raise InputError(
            f"The reference's {examples(shared_depth.index[shared_depth == 0])} has no reads in bulk genes."
        )
    groups, labels = read.groups, labels[read.kept].reset_index(drop=True)
    to_size = (sizes / depth * depth.mean() / sizes.mean())[labels["cell_type"]].to_numpy(np.float32)
    reads, mixed, proportions = _mix(sparse.diags(to_size) @ read.cells, labels, types, n_pseudobulks, seed)

    obs = _stack_obs(bulk.obs, mixed, condition_key)
    var = pd.DataFrame({"measured": measured, "technical": is_technical(bulk.var_names)}, bulk.var_names)
    var["technical"] |= measured & is_technical(reference.var_names[~repeated])[columns]
    adata = AnnData(np.vstack([bulk.to_df().to_numpy(np.float32), reads]), obs, var)
    adata.obsm[_keys.PROPORTIONS] = pd.DataFrame(np.vstack([known, proportions]), obs.index, _keys.storable(types))
    adata.varm["reference_counts"], adata.varm["reference_scatter"] = read.counts, read.scatter

    notes += _reference_notes(groups, donor_key, sorted_bulk=depth.median() >= _MAX_UMI_DEPTH)
    shares_of = "cells" if has_sizes or cell_sizes is not None else "RNA"
    if shares_of == "RNA":
        notes.append(
            "The reference gives no cell sizes, so proportions are shares of RNA. Give sizes for shares of cells."
        )
    if unit == "tpm" and has_sizes:
        notes.append(
            "TPM is corrected for gene length and UMI counts need not be: a term per gene absorbs the difference."
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    notes.append(f"The reference measured {measured.sum()} of the bulk's {bulk.n_vars} genes. The bulk is in {unit}.")
    adata.uns["notes"] = earlier_notes + notes
    adata.uns[_keys.SETTINGS] = {
        "cell_types": types,
        "cell_sizes": (sizes * shared_depth / depth).to_numpy() if shares_of == "cells" else sizes.to_numpy(),
        "shares_of": shares_of,
        "unit": unit,
        "reference_unit": reference_unit,
        "reference_groups": groups,
    }
    select_genes(adata, n_genes=n_genes)
    return adata


def _cell_types(labels: pd.DataFrame, key: str) -> list[str]:
    types = sorted(set(labels["cell_type"]))
    if not 2 <= len(types) <= MAX_CELL_TYPES:
        raise InputError(
            f"Column {key!r} of the reference names {len(types)} cell types ({examples(types)}). "
            f"BuDDI takes 2 to {MAX_CELL_TYPES}: choose another column, or merge similar types."
        )
    for name in {_keys.UNKNOWN, _keys.UNASSIGNED}.intersection(types):
        raise InputError(f"The reference has a cell type {name!r}, which the results reserve. Drop or rename it.")
    return types


def _cell_sizes(given: Mapping[str, float] | pd.Series, types: list[str]) -> pd.Series:
    sizes = pd.Series(given, dtype=float).rename(index=str).reindex(types)
    bad = sizes.index[~(np.isfinite(sizes) & (sizes > 0))]
    if len(bad):
        raise InputError(f"The cell sizes lack a positive number for {examples(bad)}.")
    return sizes


def _known_fractions(fractions: pd.DataFrame | None, samples: pd.Index, types: list[str]) -> np.ndarray:
    if fractions is None:
        return np.full((len(samples), len(types)), np.nan)
    for axis, known, what in ((fractions.columns, types, "cell types"), (fractions.index, samples, "samples")):
        if len(stray := axis.difference(known)):
            raise InputError(f"The fractions name {examples(stray)}, but the {what} are {examples(known, 20)}.")
    if (fractions < 0).any(axis=None) or (fractions.sum(axis=1) > 1.05).any():
        raise InputError("Fractions cannot be negative, and a sample's cannot sum above 1. Divide percentages by 100.")
    if (fractions.count(axis=1) == 1).any():
        raise InputError("Give each sample's fractions for two cell types or more: only their ratios are used.")
    return fractions.reindex(index=samples, columns=types).to_numpy(float)


def _mix(
    cells: sparse.csr_matrix, labels: pd.DataFrame, types: list[str], n_pseudobulks: int, seed: int
) -> tuple[np.ndarray, pd.DataFrame, np.ndarray]:
    """Hold out a share of each type's cells, spread over donors, and mix both parts."""
    if n_pseudobulks < 10:
        raise InputError(f"`n_pseudobulks` must be at least 10, not {n_pseudobulks}.")
    rng = np.random.default_rng(seed)
    held_out = np.zeros(len(labels), bool)
    shuffled = labels.iloc[rng.permutation(len(labels))].sort_values("donor", kind="stable")
    for _, group in shuffled.groupby(["condition", "cell_type"]):
        held_out[group.index[1 :: round(1 / _VALIDATION_SHARE)]] = True
    n_validation = round(n_pseudobulks * _VALIDATION_SHARE) if held_out.any() else 0
    parts = []
    for split, rows, n in (("train", ~held_out, n_pseudobulks - n_validation), ("validation", held_out, n_validation)):
        if n:
            kinds = [KINDS[i % len(KINDS)] for i in range(n)]
            reads, obs, shares = mix_cells(cells[rows], labels[rows], types, kinds, _CELLS_PER_PSEUDOBULK, rng)
            parts.append((reads, obs.assign(split=split), shares))
    all_reads, all_obs, all_shares = zip(*parts, strict=True)
    return np.vstack(all_reads), pd.concat(all_obs, ignore_index=True), np.vstack(all_shares)


def _stack_obs(sheet: pd.DataFrame, mixed: pd.DataFrame, condition_key: str | None) -> pd.DataFrame:
    names = sheet.index.append("unbraid_pseudobulk_" + mixed.index.astype(str)).rename(None)
    text = [key for key, column in sheet.items() if column.dtype.kind not in "iuf"]
    obs = sheet.assign(**{key: as_labels(sheet[key]) for key in text}).reindex(names)
    if condition_key is not None:
        given = as_labels(sheet[condition_key]) if condition_key in sheet else [None] * len(sheet)
        obs[condition_key] = pd.Categorical([*given, *mixed["condition"]])
    for key, of_bulk, of_mixed in (
        (_keys.SAMPLE, sheet.index, mixed["donor"]),
        (_keys.TECHNOLOGY, [_keys.BULK] * len(sheet), [_keys.PSEUDOBULK] * len(mixed)),
        (_keys.KIND, [_keys.BULK] * len(sheet), mixed["kind"]),
        (_keys.SPLIT, ["train"] * len(sheet), mixed["split"]),
    ):
        obs[key] = pd.Categorical([*of_bulk, *of_mixed])
    return obs.astype(dict.fromkeys(text, "category"))


def _reference_notes(groups: pd.DataFrame, donor_key: str | None, *, sorted_bulk: bool) -> list[str]:
    by_type = groups.groupby("cell_type").agg(donors=("donor", "nunique"), cells=("n_cells", "sum"))
    notes = []
    if donor_key is not None and groups["donor"].nunique() == 1:
        notes.append("The reference has one donor, so its profiles may not be typical.")
    elif donor_key is not None and len(lone := by_type.index[by_type["donors"] == 1]):
        notes.append(f"The reference has {examples(lone, 10)} from one donor only.")
    if not sorted_bulk and len(rare := by_type.index[by_type["cells"] < _FEW_CELLS]):
        notes.append(f"The reference has under {_FEW_CELLS} cells of {examples(rare, 10)}: their results are rough.")
    return notes
