"""Match the genes of a bulk table to those of a reference."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._core._checks import InputError, examples

MIN_SHARED_GENES = 50
MIN_SHARED_FRACTION = 0.2


def without_version(names: pd.Index) -> pd.Index:
    """Drop the version from Ensembl IDs. Dots in symbols, as in RP11-34P13.7, stay."""
    return names.astype(str).str.replace(r"^(ENS[A-Z]*[GT]\d+)\.\d+$", r"\1", regex=True)


def sum_duplicate_genes(adata: AnnData) -> AnnData:
    """Return `adata` with the columns that share a name summed, in order of first appearance."""
    return _sum_by_name(adata, adata.var_names) if adata.var_names.has_duplicates else adata


def _sum_by_name(adata: AnnData, names: pd.Index) -> AnnData:
    codes, unique = pd.factorize(names)
    merge = sparse.csr_matrix((np.ones(adata.n_vars, np.float32), (np.arange(adata.n_vars), codes)))
    return AnnData(adata.X @ merge, adata.obs.copy(), adata.var[~names.duplicated()].set_axis(unique))


def locate(names: pd.Index, among: pd.Index) -> np.ndarray:
    """Return the position of each name, or -1, whatever the versions of Ensembl IDs."""
    positions = pd.Series(np.arange(len(among)), without_version(among))
    return positions[~positions.index.duplicated()].reindex(without_version(names), fill_value=-1).to_numpy()


def rename_genes(bulk: AnnData, table: pd.Series) -> AnnData:
    """Translate gene or transcript identifiers, and sum those that become one gene.

    Parameters
    ----------
    bulk
        Samples by genes or transcripts.
    table
        From :func:`unbraid.io.read_gene_table`. It is read in the direction that fits the bulk's names.

    Returns
    -------
    A copy of the bulk's `X`, `obs` and `uns`. Names that the table lacks stay as they are.
    """
    sides = pd.Index(table.index), pd.Index(table)
    rows, target = max(
        ((locate(bulk.var_names, a), b) for a, b in (sides, sides[::-1])), key=lambda x: (x[0] >= 0).sum()
    )
    if (rows < 0).all():
        raise InputError(
            f"The gene table names none of the bulk's genes. It has {examples(sides[0])} and {examples(sides[1])}, "
            f"and the bulk {examples(bulk.var_names)}."
        )
    names = pd.Index(np.where(rows >= 0, target[rows], bulk.var_names))
    renamed = _sum_by_name(bulk, names)
    note = f"Renamed {(rows >= 0).sum()} of {bulk.n_vars} rows by the gene table, giving {renamed.n_vars} genes."
    renamed.uns = {**bulk.uns, "notes": [*bulk.uns.get("notes", []), note]}
    return renamed


def match_genes(bulk: AnnData, reference: pd.DataFrame) -> np.ndarray:
    """Return the row of the reference's `var` for each bulk gene, or -1.

    Names are tried first, then its columns, then the bulk's own symbols.
    Where several bulk genes reach one reference gene, the first route, then the most reads, wins.
    """
    routes = [locate(bulk.var_names, reference.index)]
    names = reference.select_dtypes(exclude=["number", "bool"])
    routes += [locate(bulk.var_names, pd.Index(column)) for _, column in names.items()]
    if "symbol" in bulk.var:
        routes.append(locate(pd.Index(bulk.var["symbol"]), reference.index))

    by_reads = np.argsort(-np.asarray(bulk.X.sum(axis=0)).ravel(), kind="stable")
    columns = np.full(bulk.n_vars, -1)
    for route in routes:
        free = by_reads[(columns[by_reads] < 0) & (route[by_reads] >= 0) & ~np.isin(route[by_reads], columns)]
        free = free[~pd.Index(route[free]).duplicated()]
        columns[free] = route[free]

    shared = int((columns >= 0).sum())
    if shared < max(MIN_SHARED_GENES, MIN_SHARED_FRACTION * min(bulk.n_vars, len(reference))):
        if bulk.obs_names.isin(reference.index).sum() > max(shared, bulk.n_obs / 10):
            raise InputError("The bulk is transposed: its sample names match the reference's genes. Swap its axes.")
        raise InputError(
            f"The bulk and the reference share only {shared} genes, of {bulk.n_vars} and {len(reference)}. "
            f"The bulk has {examples(bulk.var_names)} and the reference {examples(reference.index)}. "
            "Check that both are of one species and use the same identifiers, or give a table that joins them "
            "(`--gene-table`, or `pp.rename_genes` in Python)."
        )
    return columns
