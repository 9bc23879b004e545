"""Genes that vary together across a latent space, by Hotspot."""

import contextlib
import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._backed import read_rows
from unbraid._runtime._checks import InputError, examples
from unbraid._stats._counts import require_counts, rounded


class _WritableFrame(pd.DataFrame):
    """Hotspot 1.1 writes into `frame.copy().values`, which is read-only from pandas 3 on."""

    _constructor = property(type)
    values = property(lambda self: self.to_numpy(copy=True))


def gene_modules(
    adata: AnnData,
    *,
    use_rep: str = "X_target",
    layer: str | None = None,
    genes: Sequence[str] | pd.Index | None = None,
    cell_types: Sequence[str] | None = None,
    n_genes: int = 200,
    min_module_size: int = 10,
    n_neighbors: int = 30,
    max_cells: int = 5000,
    seed: int = 0,
) -> pd.DataFrame:
    """Rank genes by their autocorrelation in the target space, and group the best into modules.

    This runs Hotspot (DeTomaso and Yosef, 2021) within cell types, on the part of each gene's log expression that the
    background space does not explain. Markers and the quality of cells, which the background holds, then drop out.
    Hotspot counts cells as replicates, and the space was learnt from these genes, so use its scores to rank and to
    group, not as evidence about donors.

    Parameters
    ----------
    adata
        Raw counts, annotated by :meth:`unbraid.StrastiveVI.annotate`.
    use_rep
        The space, in `obsm`. For any other than `X_target`, neither types nor the background are taken out.
    layer
        The layer with the counts, if they are not in `X`.
    genes
        The genes to rank, such as `model.genes`. By default all.
    cell_types
        The types to use. By default those that respond, or all if none was singled out.
    n_genes
        How many of the top genes to group.
    min_module_size
        The fewest genes in a module.
    n_neighbors
        Neighbours of each cell in the space.
    max_cells, seed
        Larger data are sampled down to this many cells.

    Returns
    -------
    A row per gene, best first: `autocorrelation`, its score `z`, and `module` (-1 for none).
    A gene that is constant in the sampled cells has a blank score.

    Examples
    --------
    >>> modules = ub.tl.gene_modules(cells, n_genes=20, min_module_size=3, max_cells=300)
    >>> bool(cells.var.loc[modules.index[0], "age_effect"] != 0)
    True
    """
    from hotspot import Hotspot

    if use_rep not in adata.obsm:
        raise InputError(f"The cells have no `obsm[{use_rep!r}]`. Call `model.annotate(adata)` first.")
    is_target = use_rep == "X_target"
    rows, types = _chosen_cells(adata, cell_types, responding=is_target)
    rows = np.sort(np.random.default_rng(seed).permutation(rows)[:max_cells])
    counts = read_rows(adata.layers[layer] if layer else adata.X, rows)
    require_counts(counts, f"`layers[{layer!r}]`" if layer else "`X`")
    counts = rounded(counts)
    names = adata.var_names if genes is None else adata.var_names[adata.var_names.isin(genes)]
    counts = counts[:, adata.var_names.isin(names)]
    codes, space = pd.factorize(types[rows])[0] * is_target, np.asarray(adata.obsm[use_rep])[rows]
    background = np.asarray(adata.obsm["X_background"])[rows] if is_target and "X_background" in adata.obsm else None
    varying, residuals = _residuals(counts, codes, background)
    # One more axis keeps the types so far apart that a cell's neighbours are of its own.
    space = np.column_stack([space, codes * (1 + np.linalg.norm(np.ptp(space, axis=0)))])
    cells = AnnData(residuals, var=pd.DataFrame(index=varying.astype(str)), obsm={use_rep: space})
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        hotspot = Hotspot(cells, model="none", latent_obsm_key=use_rep)
        hotspot.create_knn_graph(n_neighbors=min(n_neighbors, len(rows) - 1), approx_neighbors=False)
        scores = hotspot.compute_autocorrelations()
        best = scores.index[scores["FDR"] < 0.05][:n_genes]
        modules = pd.Series(dtype=float)
        if len(best) >= max(min_module_size, 2):
            hotspot.local_correlation_z = _WritableFrame(hotspot.compute_local_correlations(best))
            modules = hotspot.create_modules(min_gene_threshold=min_module_size)
    table = pd.DataFrame({"autocorrelation": scores["C"], "z": scores["Z"], "module": modules})
    table = table.reindex(np.arange(len(names)).astype(str)).set_axis(names.rename("gene"))
    return table.fillna({"module": -1}).astype({"module": int}).sort_values("z", ascending=False)


def _chosen_cells(adata: AnnData, names: Sequence[str] | None, *, responding: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the types to use, and every cell's type."""
    stored = adata.uns.get("strastive", {})
    key = stored.get("cell_type_key", "cell_type")
    types = np.asarray(adata.obs[key], dtype=str) if key in adata.obs else np.full(adata.n_obs, "")
    if names is not None and (unknown := set(names) - set(types)):
        raise InputError(f"No cell is of the type {examples(unknown)}. There are {examples(np.unique(types), 20)}.")
    if names is None and responding:
        names = list(stored.get("responding", ()))
    chosen = np.isin(types, list(names or ()))
    kept = np.asarray(adata.obs["split"] != "left out") if "split" in adata.obs else True
    return np.flatnonzero((chosen | ~chosen.any()) & kept), types


def _residuals(
    counts: sparse.csr_matrix, types: np.ndarray, background: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the genes that vary within types, and their standardised logs less what the background explains."""
    depth = np.asarray(counts.sum(axis=1)).clip(min=1)
    values = np.log1p(counts.toarray() * (np.median(depth) / depth))
    groups = [types == code for code in np.unique(types)]
    for rows in groups:
        values[rows] -= values[rows].mean(axis=0)
    (varying,) = np.nonzero((spread := values.std(axis=0)) > 1e-5)
    # Not scaled again afterwards: a gene that the background all but explains has little left to count.
    values = values[:, varying] / spread[varying]
    for rows in groups if background is not None else ():
        centred = background[rows] - background[rows].mean(axis=0)  # type: ignore[index]
        values[rows] -= centred @ np.linalg.lstsq(centred, values[rows], rcond=1e-4)[0]
    (kept,) = np.nonzero(np.ptp(values, axis=0) > 0)
    return varying[kept], values[:, kept].astype(float)
