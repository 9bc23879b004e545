"""What `combine` tells the user about inputs that it can use, but that limit the results."""

import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import examples
from unbraid.pp import _keys
from unbraid.pp._genes import lacks_symbols
from unbraid.pp._references import Reference

FEW_CELLS = 20
_TAKEN_AS = {
    "cpm": "scaled to one depth, as CPM are",
    "tpm": "corrected for gene length, as TPM and FPKM are",
    "array": "array intensities",
}


def unit_findings(unit: str) -> list[str]:
    """Say which unit was told from the values, unless they are counts."""
    if unit == "counts":
        return []
    return [f"The bulk's unit was not declared, and its values are taken as {_TAKEN_AS[unit]}. If not, give --unit."]


def gene_findings(adata: AnnData, bulk_var: pd.DataFrame, references: list[Reference]) -> list[str]:
    """Say if the references lack most of the bulk's genes, or if no gene has a symbol."""
    findings = []
    n_samples = (adata.obs[_keys.KIND] == _keys.BULK).sum()
    totals = adata.X[:n_samples].sum(axis=0, dtype=float)
    expressed = totals > 1e-6 * totals.sum()
    if (n_measured := (expressed & adata.var["measured"]).sum()) < expressed.sum() / 2:
        findings.append(
            f"The reference covers only {n_measured:,} of the {expressed.sum():,} genes that the bulk expresses. The "
            "others get no result per cell type. Use a reference that was not cut to its variable genes."
        )
    if not adata.var["technical"].any() and all(map(lacks_symbols, [bulk_var, *(each.var for each in references)])):
        findings.append(
            "The genes have IDs and no symbols, so ribosomal, mitochondrial and haemoglobin genes cannot be kept out "
            "of the fit. They follow the protocol and not the cells, and can move proportions by several points. "
            "Add a column `symbol` to the reference's `var`, or give `--gene-table`."
        )
    return findings


def reference_cautions(adata: AnnData, references: list[Reference], donor_key: str | None) -> list[str]:
    """Say what was assumed of the references, which types rest on little, and why cell sizes are missing."""
    settings = adata.uns[_keys.SETTINGS]
    cautions = [note for each in references for note in each.notes]
    cautions += _thin_types(settings["reference_groups"], references, donor_key)
    if settings["shares_of"] == "RNA":
        reasons = [f"the {each.title} {each.nature.no_sizes}" for each in references if each.nature.no_sizes]
        cautions.append(
            f"Proportions are of RNA and not of cells, because {' and '.join(reasons)}. For proportions of cells, "
            "give the RNA per cell of each type (`--cell-sizes`, or `cell_sizes` in Python)."
        )
    return cautions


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
    if len(rare := by_type.index[(by_type["n_cells"] < FEW_CELLS) & ~by_type["deep"]]):
        notes.append(f"The reference has under {FEW_CELLS} cells of {examples(rare, 10)}: their results are rough.")
    return notes
