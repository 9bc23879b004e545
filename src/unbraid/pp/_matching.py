"""The one matcher of genes: between bulk and reference, and between a model and new data."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples
from unbraid.io._names import SYMBOL_HEADINGS, fold
from unbraid.pp._identifiers import Genes, approved_symbols, as_var, gene_identifiers, without_version

MIN_SHARED_GENES = 50
MIN_SHARED_FRACTION = 0.2


def align_genes(genes: Genes, onto: Genes, *, priority: np.ndarray | None = None) -> sparse.csr_matrix:
    """Match two lists of genes, by Ensembl ID, name, symbol or, for human genes, a previous symbol.

    IDs match whatever their versions. Identifiers may be the names, a part of compound names such as
    `ENSG00000170458|CD14`, or columns of `var`.

    Parameters
    ----------
    genes
        The `var` table, or the names, of the data to align. Genes that share an identifier are summed.
    onto
        The `var` table, or the names, to align them to.
    priority
        A number for each of `onto`, such as its reads. Where several share an identifier, the highest is matched.
        By default the first is.

    Returns
    -------
    A sparse matrix of zeros and ones, `genes` × `onto`, so that `adata.X @ matrix` has the columns of `onto`.
    A gene of `onto` that was not found has an empty column.

    Examples
    --------
    >>> ub.pp.align_genes(pd.Index(["IL8", "ENSG00000170458.14"]), pd.Index(["CD14", "CXCL8", "NKG7"])).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.]], dtype=float32)
    """
    source, target = as_var(genes), as_var(onto)
    order = np.arange(len(target)) if priority is None else np.argsort(-np.asarray(priority), kind="stable")
    columns = np.full(len(source), -1)
    for theirs, ours in _identifier_pairs(source, target):
        free = order[~np.isin(order, columns)]
        found = _positions(theirs, ours[free])
        new = (columns < 0) & (found >= 0)
        columns[new] = free[found[new]]
        if (columns >= 0).all() or np.isin(order, columns).all():
            break
    # A repeat of a matched name goes with it, even under another ID.
    columns = np.where(columns >= 0, columns, pd.Series(columns).groupby(source.index.astype(str)).transform("max"))
    (rows,) = np.nonzero(columns >= 0)
    return sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns[rows])), (len(source), len(target)))


def _identifier_pairs(source: pd.DataFrame, target: pd.DataFrame) -> Iterator[tuple[pd.Index, pd.Index]]:
    """Yield the identifiers to compare, surest first."""
    names = source.index.astype(str), target.index.astype(str)
    known = gene_identifiers(source), gene_identifiers(target)
    ids, symbols = ([pd.Index(side[key]) for side in known] for key in ("ensembl_id", "symbol"))
    # Name and ID together come first: IDs can repeat, and symbols can pass from one gene to another.
    yield names[0] + " " + ids[0].fillna(""), names[1] + " " + ids[1].fillna("")
    yield ids[0], ids[1]
    yield without_version(names[0]), without_version(names[1])
    yield symbols[0], symbols[1]
    # Any other kind of identifier, such as Entrez IDs, where one side has it as names and the other as a column.
    yield from ((column, names[1]) for column in _identifying_columns(source))
    yield from ((names[0], column) for column in _identifying_columns(target))
    yield approved_symbols(known[0]), approved_symbols(known[1])


def _identifying_columns(var: pd.DataFrame) -> list[pd.Index]:
    text = var.select_dtypes(exclude=["number", "bool"])
    return [pd.Index(column.astype(object)) for _, column in text.items() if column.nunique() > len(var) / 2]


def _positions(keys: pd.Index, among: pd.Index) -> np.ndarray:
    """Return the first position of each key, or -1."""
    (usable,) = np.nonzero(among.notna() & ~among.duplicated())
    return np.append(usable, -1)[among[usable].astype(object).get_indexer(keys.astype(object))]


def align_reference(bulk: AnnData, reference: pd.DataFrame) -> sparse.csr_matrix:
    """Align the reference's `var` to the bulk's genes, and stop if they share too few."""
    alignment = align_genes(reference, bulk.var, priority=np.asarray(bulk.X.sum(axis=0)).ravel())
    shared = np.count_nonzero(alignment.getnnz(axis=0))
    if shared < max(MIN_SHARED_GENES, MIN_SHARED_FRACTION * min(bulk.n_vars, len(reference))):
        if bulk.obs_names.isin(reference.index).sum() > max(shared, bulk.n_obs / 10):
            raise InputError("The bulk is transposed: its sample names match the reference's genes. Swap its axes.")
        raise InputError(
            f"The bulk and the reference share only {shared} genes, of {bulk.n_vars} and {len(reference)}. "
            f"The bulk has {examples(bulk.var_names)} and the reference {examples(reference.index)}. "
            "Check that both are of one species and use the same identifiers, or give a table that joins them "
            "(`--gene-table`, or `pp.rename_genes` in Python)."
        )
    return alignment


def sum_duplicate_genes(adata: AnnData) -> AnnData:
    """Return `adata` with the columns that share a name summed, in order of first appearance."""
    return _sum_by_name(adata, adata.var_names) if adata.var_names.has_duplicates else adata


def _sum_by_name(adata: AnnData, names: pd.Index) -> AnnData:
    codes, unique = pd.factorize(names)
    merge = sparse.csr_matrix((np.ones(adata.n_vars, np.float32), (np.arange(adata.n_vars), codes)))
    return AnnData(adata.X @ merge, adata.obs.copy(), adata.var[~names.duplicated()].set_axis(unique))


def rename_genes(bulk: AnnData, table: pd.Series) -> AnnData:
    """Translate gene or transcript identifiers, and sum those that become one gene.

    Counts of transcripts from salmon, kallisto or RSEM are corrected for changes in the length of each gene's
    transcripts between samples, by pytximport's `length_scaled_tpm`.

    Parameters
    ----------
    bulk
        Samples by genes or transcripts.
    table
        From :func:`unbraid.io.read_gene_table`. It is read in the direction that fits the bulk's names.

    Returns
    -------
    A copy of the bulk's `X`, `obs` and `uns`. Names that the table lacks, or has among its translations, stay as
    they are. `var["other_name"]` has their names on the table's other side, by which they match too.

    Examples
    --------
    >>> transcripts = ad.AnnData(pd.DataFrame({"tx1": [3.0], "tx2": [4.0]}, index=["a"]))
    >>> ub.pp.rename_genes(transcripts, pd.Series({"tx1": "CD14", "tx2": "CD14"})).to_df()
       CD14
    a   7.0
    """
    given, table = bulk.var_names, table.dropna()
    sides = pd.Index(table.index).astype(str), pd.Index(table).astype(str)
    forward, backward = _translated(given, *sides), _translated(given, *sides[::-1])
    if forward.equals(given) and backward.equals(given) and not given.isin(sides[0]).any():
        raise InputError(
            f"The gene table names none of the bulk's genes. It has {examples(sides[0])} and {examples(sides[1])}, "
            f"and the bulk {examples(bulk.var_names)}."
        )
    # Symbols are never turned back into aliases or IDs, though the reference may know them by those.
    turn = forward.equals(given) and fold(str(table.name)) not in SYMBOL_HEADINGS
    names, others = (backward, given) if turn else (forward, backward)
    renamed = _sum_by_name(bulk, names)
    if not backward.equals(given):
        renamed.var["other_name"] = others[~names.duplicated()]
    notes = [
        f"Renamed {(names != given).sum()} of {bulk.n_vars} rows by the gene table, giving {renamed.n_vars} genes."
    ]
    if "effective_length" in bulk.layers:
        renamed.X = _length_scaled(bulk, names)
        notes.append("Corrected the counts for changes in transcript length between samples, as tximport does.")
    renamed.uns = {**bulk.uns, "notes": [*bulk.uns.get("notes", []), *notes]}
    return renamed


def _translated(names: pd.Index, old: pd.Index, new: pd.Index) -> pd.Index:
    # GENCODE's transcripts are named `ENST…|ENSG…|…`.
    keys, rows = without_version(names.str.split("|").str[0]), _positions(names, old)
    rows = np.where(rows >= 0, rows, _positions(keys, without_version(old)))
    # One gene's alias is often another's symbol, as ARC is for NOL3.
    return pd.Index(np.where((rows >= 0) & ~names.isin(new), new[rows], names))


def _length_scaled(bulk: AnnData, genes: pd.Index) -> np.ndarray:
    import xarray as xr
    from pytximport.utils import convert_transcripts_to_genes

    # RSEM gives a transcript that is shorter than the fragments a length of 0, and no reads.
    counts, length = bulk.X.T, np.maximum(bulk.layers["effective_length"].T, 1)
    measures = {"counts": counts, "length": length, "abundance": counts / length}
    transcripts = xr.Dataset(
        {name: (("transcript_id", "file"), values) for name, values in measures.items()},
        {"transcript_id": bulk.var_names.tolist(), "file_path": bulk.obs_names.tolist()},
    )
    # Numbered in order of appearance, so that the rows keep that order whether or not the library sorts them.
    table = pd.DataFrame({"transcript_id": bulk.var_names.tolist(), "gene_id": pd.factorize(genes)[0]})
    return convert_transcripts_to_genes(transcripts, table, "length_scaled_tpm")["counts"].to_numpy().T
