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
from unbraid.pp._genes import is_technical, lacks_symbols, select_genes
from unbraid.pp._identifiers import gene_identifiers
from unbraid.pp._matching import sum_duplicate_genes
from unbraid.pp._pseudobulk import KINDS, as_labels, mix_cells
from unbraid.pp._reference import ReferenceKind
from unbraid.pp._references import Reference, cell_sizes_of, coverage_of, read_references
from unbraid.pp._samples import Samples, check_samples
from unbraid.pp._units import Unit, dense_blocks, require_values

_VALIDATION_SHARE = 0.2
_CELLS_PER_PSEUDOBULK = 5000
_FEW_CELLS = 20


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

    Failed libraries and copies are left out, and lanes of one library are summed: see :doc:`/sample-checks`.

    Parameters
    ----------
    bulk
        Samples by genes, on a linear scale.
    reference
        Cells, nuclei, sorted bulk samples or a mean profile of each type, by genes, on a linear scale. Give several
        in a list, or in a dict to name them. Each is read once, in blocks, so it may stay on disk.
    cell_type_key, cell_state_key, donor_key
        Columns of the reference's `obs`. States divide the types more finely; results are given by type.
        Cells with no type are left out. Among several references, some may lack states or donors.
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
    require_bulk_fits(bulk.n_obs, bulk.n_vars, n_pseudobulks)
    if bulk.obs_names.has_duplicates:
        raise InputError(f"The bulk names some samples twice: {examples(bulk.obs_names[bulk.obs_names.duplicated()])}.")
    if n_pseudobulks < 10:
        raise InputError(f"`n_pseudobulks` must be at least 10, not {n_pseudobulks}.")
    unit, notes, warned = unit or bulk.uns.get("unit"), list(bulk.uns.get("notes", [])), []
    require_values(bulk.X, "bulk")
    if bulk.var_names.has_duplicates:
        warned.append(f"Summed {bulk.var_names.duplicated().sum()} repeats of gene names in the bulk.")
    bulk = sum_duplicate_genes(bulk)
    keys = {"cell_type": cell_type_key, "cell_state": cell_state_key, "donor": donor_key, "condition": condition_key}
    references, types, findings = read_references(bulk, reference, keys, layer, reference_kind, reference_unit, seed)
    samples = check_samples(bulk, unit)
    sheet = bulk.obs.iloc[samples.fitted]
    known = _known_fractions(fractions, bulk.obs_names, types)[samples.fitted]
    known_sizes, coverage = cell_sizes_of(references, types, cell_sizes), coverage_of(references, types)
    sizes = pd.Series(1.0, types) if known_sizes is None else known_sizes

    reads, mixed, proportions = _mix(references, sizes, n_pseudobulks, seed)
    measured = np.column_stack([each.measured for each in references])
    var = gene_identifiers(bulk.var).dropna(axis=1, how="all").astype("category").assign(measured=measured.any(axis=1))
    var["technical"] = np.any([is_technical(bulk.var), *(each.technical for each in references)], axis=0)
    adata = AnnData(_stack_values(bulk.X, samples, reads), _stack_obs(sheet, mixed, condition_key), var)
    adata.obsm[_keys.PROPORTIONS] = pd.DataFrame(
        np.vstack([known, proportions]), adata.obs_names, _keys.storable(types)
    )
    for name in ("counts", "scatter"):
        adata.varm[f"reference_{name}"] = sparse.hstack([getattr(each.read, name) for each in references], "csr")
    adata.varm["reference_measured"] = measured
    groups = pd.concat({each.name: each.read.groups for each in references}, names=["reference", None])
    groups = groups.reset_index(level=0).reset_index(drop=True)

    findings = samples.findings + findings + _gene_findings(adata, len(sheet), [bulk.var, *(r.var for r in references)])
    if unit is None and samples.unit in ("tpm", "array"):
        taken = "corrected for gene length, as TPM and FPKM are" if samples.unit == "tpm" else "array intensities"
        findings.append(
            f"The bulk's unit was not declared, and its values are taken as {taken}. If not, give `--unit`."
        )
    warned += [note for each in references for note in each.notes] + _thin_types(groups, references, donor_key)
    if known_sizes is None:
        reasons = [f"the {each.title} {each.nature.no_sizes}" for each in references if each.nature.no_sizes]
        warned.append(
            f"Proportions are of RNA and not of cells, because {' and '.join(reasons)}. For proportions of cells, "
            "give the RNA per cell of each type (`--cell-sizes`, or `cell_sizes` in Python)."
        )
    for note in findings + warned:
        warnings.warn(note, stacklevel=2)
    shared = f"The reference measured {var['measured'].sum()} of the bulk's {bulk.n_vars} genes."
    notes += [note for each in references for note in each.read_notes]
    adata.uns["notes"] = [*notes, *warned, f"{shared} The bulk is in {samples.unit}."]
    others = [row for each in references for row in each.other_labels]
    adata.uns[_keys.SETTINGS] = {
        "cell_types": types,
        "cell_sizes": (sizes * coverage).to_numpy(),
        "coverage": coverage.to_numpy(),
        "shares_of": "RNA" if known_sizes is None else "cells",
        "unit": samples.unit,
        "reference_unit": references[0].nature.unit,
        "references": pd.DataFrame(
            [(each.name, each.nature.kind, each.nature.unit, each.nature.profiles) for each in references],
            columns=["name", "kind", "unit", "profiles"],
        ),
        "reference_groups": groups,
        "reference_labels": _storable(pd.DataFrame(others, columns=["column", "level", "n_cells"])),
        "sample_quality": samples.quality,
        "technical_replicates": _storable(samples.replicates),
        "library_conflicts": _storable(samples.conflicts),
        "findings": findings,
    }
    select_genes(adata, n_genes=n_genes)
    return adata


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


def _stack_values(matrix: Any, samples: Samples, pseudobulks: np.ndarray) -> np.ndarray:
    values = np.zeros((len(samples.fitted) + len(pseudobulks), matrix.shape[1]), np.float32)
    values[len(samples.fitted) :] = pseudobulks
    for rows, block in dense_blocks(matrix):
        for destination, row in zip(samples.destination[rows], block, strict=True):
            if destination >= 0:
                values[destination] += row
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


def _gene_findings(adata: AnnData, n_samples: int, tables: list[pd.DataFrame]) -> list[str]:
    findings, totals = [], adata.X[:n_samples].sum(axis=0, dtype=float)
    expressed = totals > 1e-6 * totals.sum()
    if (n_measured := (expressed & adata.var["measured"]).sum()) < expressed.sum() / 2:
        findings.append(
            f"The reference covers only {n_measured:,} of the {expressed.sum():,} genes that the bulk expresses. The "
            "others get no result per cell type. Use a reference that was not cut to its variable genes."
        )
    if not adata.var["technical"].any() and all(map(lacks_symbols, tables)):
        findings.append(
            "The genes have IDs and no symbols, so ribosomal, mitochondrial and haemoglobin genes cannot be kept out "
            "of the fit. They follow the protocol and not the cells, and can move proportions by several points. "
            "Add a column `symbol` to the reference's `var`, or give `--gene-table`."
        )
    return findings


def _thin_types(groups: pd.DataFrame, references: list[Reference], donor_key: str | None) -> list[str]:
    """Name the types that rest on one donor or on few cells. Mean profiles and sorted samples are of many cells."""
    pooled = groups["reference"].isin([each.name for each in references if each.nature.profiles])
    deep = groups["reference"].isin([each.name for each in references if each.nature.kind == "sorted"])
    groups = groups.assign(donor=groups["reference"] + groups["donor"], pooled=pooled, deep=deep | pooled)
    by_type = groups.groupby("cell_type").agg({"donor": "nunique", "n_cells": "sum", "pooled": "any", "deep": "any"})
    notes = []
    if donor_key is not None and len(lone := by_type.index[(by_type["donor"] == 1) & ~by_type["pooled"]]):
        notes.append(
            "The reference has one donor, so its profiles may not be typical."
            if groups["donor"].nunique() == 1
            else f"The reference has {examples(lone, 10)} from one donor only."
        )
    if len(rare := by_type.index[(by_type["n_cells"] < _FEW_CELLS) & ~by_type["deep"]]):
        notes.append(f"The reference has under {_FEW_CELLS} cells of {examples(rare, 10)}: their results are rough.")
    return notes
