"""Stack bulk samples and pseudobulks in one AnnData."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._limits import require_bulk_fits
from unbraid.pp import _keys
from unbraid.pp._cautions import gene_findings, reference_cautions, unit_findings
from unbraid.pp._genes import is_technical, select_genes
from unbraid.pp._identifiers import gene_identifiers
from unbraid.pp._libraries import Libraries, check_libraries
from unbraid.pp._matching import sum_duplicate_genes
from unbraid.pp._pseudobulk import KINDS, as_labels, mix_cells
from unbraid.pp._reference import ReferenceKind
from unbraid.pp._references import Reference, cell_sizes_of, coverage_of, read_references
from unbraid.pp._units import Unit, require_values

_VALIDATION_SHARE = 0.2
_CELLS_PER_PSEUDOBULK = 5000


def combine(
    bulk: AnnData,
    reference: AnnData | Sequence[AnnData] | Mapping[str, AnnData],
    *,
    cell_type_key: str = "cell_type",
    cell_state_key: str | None = None,
    donor_key: str | None = None,
    condition_key: str | None = None,
    layer: str | None = None,
    unit: Unit | None = None,
    reference_unit: Unit | Sequence[Unit | None] | None = None,
    reference_kind: ReferenceKind | Sequence[ReferenceKind | None] | None = None,
    cell_sizes: Mapping[str, float] | pd.Series | None = None,
    fractions: pd.DataFrame | None = None,
    n_genes: int = 2000,
    n_pseudobulks: int = 900,
    seed: int = 0,
) -> AnnData:
    """Check bulk samples, and put them in one AnnData with pseudobulks of a reference, for :class:`~unbraid.BuDDI`.

    Failed libraries and copies are left out, and lanes of one library are merged: see :doc:`/sample-checks`.

    Parameters
    ----------
    bulk
        Samples by genes, on a linear scale.
    reference
        Cells, nuclei, their sums with `obs["n_cells"]`, sorted bulk samples or a mean profile of each type, by genes,
        on a linear scale. Give several in a list, or in a dict to name them. Each is read once, in blocks, so it may
        stay on disk.
    cell_type_key, cell_state_key, donor_key
        Columns of the reference's `obs`. States divide the types more finely; results are given by type.
        Cells with no type or no one donor are left out. Among several references, some may lack states or donors.
    condition_key
        To use a reference's treated cells too: their column, named as in `bulk.obs`. Without it the reference
        stands for the controls, and cells that its `obs` marks as treated or diseased are left out.
    layer
        The reference's layer with the counts, if they are not in `X`.
    unit, reference_unit
        By default `uns["unit"]`, or else what the values show. `"array"` is any linear scale that is not from reads.
    reference_kind
        By default recognised from the data. This and `reference_unit` may be a list, with an entry for each reference.
    cell_sizes
        RNA per cell of each type, in any one unit. By default the reference's mean UMI counts. Nuclei, sorted samples
        and normalised cells have none, and then the proportions are of RNA.
    fractions
        Measured proportions of cells, samples by the reference's types, for some or all of either.
    n_genes
        See :func:`select_genes`.
    n_pseudobulks
        How many to mix, a third of each kind (see :func:`pseudobulk`). A fifth are for validation,
        and come from cells that the others never use.
    seed
        Seeds the split of cells and the mixing.

    Returns
    -------
    The bulk samples to fit and then the pseudobulks, by every bulk gene.

    `obs`
        The bulk's columns, and `unbraid_sample`, `unbraid_technology`, `unbraid_kind`, `unbraid_split` and
        `unbraid_reference`.
    `obsm["proportions"]`
        Known proportions of cells; NaN where unknown.
    `var`
        `measured` (by any reference), `technical`, `marker` and `selected`, and `symbol` and `ensembl_id` if known.
    `varm["reference_counts"]`, `varm["reference_scatter"]`
        The reads of each donor's cell states, and their sampling variance: a column for each row of
        `uns["unbraid"]["reference_groups"]`.
    `varm["reference_measured"]`
        A column for each row of `uns["unbraid"]["references"]`.
    `uns["unbraid"]`
        Also `sample_quality`, `findings` (what the checks found and did), the cell types, their sizes and the unit.

    Examples
    --------
    >>> bulk, reference = ub.simulate.cohort(n_subjects=3, n_genes=300, n_cells=200)
    >>> adata = ub.pp.combine(bulk, reference, cell_type_key="cell_type", donor_key="donor", n_pseudobulks=30)
    >>> adata.uns["unbraid"]["sample_quality"]["action"].unique().tolist()
    ['kept']
    """
    _check_arguments(bulk, n_pseudobulks)
    unit = unit or bulk.uns.get("unit")
    bulk_notes = list(bulk.uns.get("notes", []))
    repeats = bulk.var_names.duplicated().sum()
    bulk = sum_duplicate_genes(bulk)

    keys = {"cell_type": cell_type_key, "cell_state": cell_state_key, "donor": donor_key, "condition": condition_key}
    references, types, findings = read_references(bulk, reference, keys, layer, reference_kind, reference_unit, seed)
    libraries = check_libraries(bulk, unit)
    known = _known_fractions(fractions, bulk.obs_names, types)[libraries.fitted]
    known_sizes = cell_sizes_of(references, types, cell_sizes)
    sizes = pd.Series(1.0, types) if known_sizes is None else known_sizes

    reads, mixed, proportions = _mix(references, sizes, n_pseudobulks, seed)
    adata = AnnData(
        _stack_values(bulk.X, libraries, reads),
        _stack_obs(bulk.obs.iloc[libraries.fitted], mixed, condition_key),
        _describe_genes(bulk.var, references),
    )
    adata.obsm[_keys.PROPORTIONS] = pd.DataFrame(
        np.vstack([known, proportions]), adata.obs_names, _keys.storable(types)
    )
    _store_references(adata, references, sizes, shares_of="RNA" if known_sizes is None else "cells")
    _store_libraries(adata, libraries)

    findings = libraries.findings + findings + gene_findings(adata, bulk.var, references)
    findings += unit_findings(libraries.unit) if unit is None else []
    cautions = [f"Summed {repeats} repeats of gene names in the bulk."] if repeats else []
    cautions += reference_cautions(adata, references, donor_key)
    _tell(adata, findings, cautions, bulk_notes + [note for each in references for note in each.read_notes])
    select_genes(adata, n_genes=n_genes)
    return adata


def _check_arguments(bulk: AnnData, n_pseudobulks: int) -> None:
    require_bulk_fits(bulk.n_obs, bulk.n_vars, n_pseudobulks)
    if bulk.obs_names.has_duplicates:
        raise InputError(f"The bulk names some samples twice: {examples(bulk.obs_names[bulk.obs_names.duplicated()])}.")
    if n_pseudobulks < 10:
        raise InputError(f"`n_pseudobulks` must be at least 10, not {n_pseudobulks}.")
    require_values(bulk.X, "bulk")


def _describe_genes(var: pd.DataFrame, references: list[Reference]) -> pd.DataFrame:
    genes = gene_identifiers(var).dropna(axis=1, how="all").astype("category")
    genes["measured"] = np.any([each.measured for each in references], axis=0)
    genes["technical"] = np.any([is_technical(var), *(each.technical for each in references)], axis=0)
    return genes


def _store_references(adata: AnnData, references: list[Reference], sizes: pd.Series, shares_of: str) -> None:
    """Keep the sums of each donor's cell states, and what is known of the references and their types."""
    adata.varm["reference_counts"] = sparse.hstack([each.read.counts for each in references], "csr")
    adata.varm["reference_scatter"] = sparse.hstack([each.read.scatter for each in references], "csr")
    adata.varm["reference_measured"] = np.column_stack([each.measured for each in references])
    groups = pd.concat({each.name: each.read.groups for each in references}, names=["reference", None])
    coverage = coverage_of(references, list(sizes.index))
    others = [row for each in references for row in each.other_labels]
    adata.uns[_keys.SETTINGS] = {
        "cell_types": list(sizes.index),
        "cell_sizes": (sizes * coverage).to_numpy(),
        "coverage": coverage.to_numpy(),
        "shares_of": shares_of,
        "reference_unit": references[0].nature.unit,
        "references": pd.DataFrame(
            [(each.name, each.nature.kind, each.nature.unit, each.nature.profiles) for each in references],
            columns=["name", "kind", "unit", "profiles"],
        ),
        "reference_groups": groups.reset_index(level=0).reset_index(drop=True),
        "reference_labels": _storable(pd.DataFrame(others, columns=["column", "level", "n_cells"])),
    }


def _store_libraries(adata: AnnData, libraries: Libraries) -> None:
    adata.uns[_keys.SETTINGS] |= {
        "unit": libraries.unit,
        "sample_quality": libraries.quality,
        "technical_replicates": _storable(libraries.replicates),
        "library_conflicts": _storable(libraries.conflicts),
    }


def _tell(adata: AnnData, findings: list[str], cautions: list[str], notes: list[str]) -> None:
    """Warn of findings and cautions. A report opens with the findings, and lists the rest as its notes."""
    for sentence in findings + cautions:
        warnings.warn(sentence, stacklevel=3)
    settings = adata.uns[_keys.SETTINGS]
    shared = f"The reference measured {adata.var['measured'].sum()} of the bulk's {adata.n_vars} genes."
    settings["findings"] = findings
    adata.uns["notes"] = [*notes, *cautions, f"{shared} The bulk is in {settings['unit']}."]


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """Give an empty table columns of numbers: HDF5 has no type for an empty column of objects."""
    return table if len(table) else pd.DataFrame(columns=table.columns, dtype=float)


def _known_fractions(fractions: pd.DataFrame | None, samples: pd.Index, types: list[str]) -> np.ndarray:
    if fractions is None:
        return np.full((len(samples), len(types)), np.nan)
    if fractions.index.isin(types).all() and fractions.columns.isin(samples).all():
        fractions = fractions.T
    for axis, known, what in ((fractions.columns, types, "cell types"), (fractions.index, samples, "samples")):
        if len(stray := axis.difference(known)):
            raise InputError(f"The fractions name {examples(stray)}, but the {what} are {examples(known, 20)}.")
    if (fractions < 0).any(axis=None) or (fractions.sum(axis=1) > 1.05).any():
        raise InputError("Fractions cannot be negative, and a sample's cannot sum above 1. Divide percentages by 100.")
    if (fractions.count(axis=1) == 1).any():
        raise InputError("Give each sample's fractions for two cell types or more: only their ratios are used.")
    return fractions.reindex(index=samples, columns=types).to_numpy(float)


def _mix(
    references: list[Reference], sizes: pd.Series, n_pseudobulks: int, seed: int
) -> tuple[np.ndarray, pd.DataFrame, np.ndarray]:
    """Hold out a part of each state's cells, spread over donors, and mix both parts of each reference."""
    rng, parts = np.random.default_rng(seed), []
    for place, each in enumerate(references):
        labels, depth = each.labels[each.read.kept].reset_index(drop=True), each.depth("total")
        to_size = (sizes[depth.index] / depth * depth.mean() / sizes[depth.index].mean())[labels["cell_type"]]
        cells = sparse.diags(to_size.to_numpy(np.float32)) @ each.read.cells
        held_out = np.zeros(len(labels), bool)
        shuffled = labels.iloc[rng.permutation(len(labels))].sort_values("donor", kind="stable")
        for _, group in shuffled.groupby(["condition", "cell_type", "cell_state"]):
            held_out[group.index[1 :: round(1 / _VALIDATION_SHARE)]] = True
        total = len(range(place, n_pseudobulks, len(references)))
        n_validation = round(total * _VALIDATION_SHARE) if held_out.any() else 0
        for split, rows, n in (("train", ~held_out, total - n_validation), ("validation", held_out, n_validation)):
            if n:
                kinds = [KINDS[i % len(KINDS)] for i in range(n)]
                reads, obs, known = mix_cells(cells[rows], labels[rows], sizes.index, kinds, _CELLS_PER_PSEUDOBULK, rng)
                donor = obs["donor"] if len(references) == 1 else f"{each.name}: " + obs["donor"]
                parts.append((reads, obs.assign(split=split, reference=each.name, donor=donor), known))
    all_reads, all_obs, all_known = zip(*parts, strict=True)
    return np.vstack(all_reads), pd.concat(all_obs, ignore_index=True), np.vstack(all_known)


def _stack_values(matrix: Any, libraries: Libraries, pseudobulks: np.ndarray) -> np.ndarray:
    n_samples = len(libraries.fitted)
    values = np.zeros((n_samples + len(pseudobulks), matrix.shape[1]), np.float32)
    libraries.merge(matrix, out=values[:n_samples])
    values[n_samples:] = pseudobulks
    return values


def _stack_obs(sheet: pd.DataFrame, mixed: pd.DataFrame, condition_key: str | None) -> pd.DataFrame:
    names = sheet.index.append("unbraid_pseudobulk_" + mixed.index.astype(str)).rename(None)
    text = [key for key, column in sheet.items() if column.dtype.kind not in "iuf"]
    obs = sheet.assign(**{key: as_labels(sheet[key]) for key in text}).reindex(names)
    if condition_key is not None:
        given = as_labels(sheet[condition_key]) if condition_key in sheet else [None] * len(sheet)
        obs[condition_key] = pd.Categorical([*given, *(level or None for level in mixed["condition"])])
    for key, of_bulk, of_mixed in (
        (_keys.SAMPLE, sheet.index, mixed["donor"]),
        (_keys.TECHNOLOGY, [_keys.BULK] * len(sheet), [_keys.PSEUDOBULK] * len(mixed)),
        (_keys.KIND, [_keys.BULK] * len(sheet), mixed["kind"]),
        (_keys.SPLIT, ["train"] * len(sheet), mixed["split"]),
        (_keys.REFERENCE, [_keys.BULK] * len(sheet), mixed["reference"]),
    ):
        obs[key] = pd.Categorical([*of_bulk, *of_mixed])
    return obs.astype(dict.fromkeys(text, "category"))
