"""Genes that vary together across a latent space, by Hotspot."""

import contextlib
import io

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._core._checks import InputError


class _WritableFrame(pd.DataFrame):
    """Hotspot 1.1 writes into `frame.copy().values`, which is read-only from pandas 3 on."""

    _constructor = property(type)
    values = property(lambda self: self.to_numpy(copy=True))


def gene_modules(
    adata: AnnData,
    *,
    use_rep: str = "X_target",
    layer: str | None = None,
    n_genes: int = 200,
    min_module_size: int = 10,
    n_neighbors: int = 30,
    max_cells: int = 5000,
    seed: int = 0,
) -> pd.DataFrame:
    """Rank genes by their autocorrelation in the target space, and group the best into modules.

    This runs Hotspot (DeTomaso and Yosef, 2021). Its statistics count cells as replicates, and the space was
    learnt from these genes, so use them to rank and to group, not as evidence about donors.

    Parameters
    ----------
    adata
        Raw counts, annotated by :meth:`unbraid.StrastiveVI.annotate`.
    use_rep
        The space, in `obsm`.
    layer
        The layer with the counts, if they are not in `X`.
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
    """
    from hotspot import Hotspot

    if use_rep not in adata.obsm:
        raise InputError(f"The cells have no `obsm[{use_rep!r}]`. Call `model.annotate(adata)` first.")
    rows = np.sort(np.random.default_rng(seed).permutation(adata.n_obs)[:max_cells])
    counts = sparse.csc_matrix((adata.layers[layer] if layer else adata.X)[rows], dtype=float)
    if (counts.data < 0).any() or (counts.data % 1).any():
        raise InputError("Hotspot needs raw counts. Name their layer with `layer`.")
    (varying,) = np.nonzero((counts.max(axis=0) - counts.min(axis=0)).toarray().ravel())
    cells = AnnData(counts[:, varying], obsm={use_rep: np.asarray(adata.obsm[use_rep])[rows]})
    cells.var_names = pd.Index(varying.astype(str))
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        hotspot = Hotspot(cells, model="danb", latent_obsm_key=use_rep)
        hotspot.create_knn_graph(n_neighbors=min(n_neighbors, len(rows) - 1), approx_neighbors=False)
        scores = hotspot.compute_autocorrelations()
        best = scores.index[scores["FDR"] < 0.05][:n_genes]
        modules = pd.Series(dtype=float)
        if len(best) >= max(min_module_size, 2):
            hotspot.local_correlation_z = _WritableFrame(hotspot.compute_local_correlations(best))
            modules = hotspot.create_modules(min_gene_threshold=min_module_size)
    table = pd.DataFrame({"autocorrelation": scores["C"], "z": scores["Z"], "module": modules})
    table = table.reindex(np.arange(adata.n_vars).astype(str)).set_axis(adata.var_names.rename("gene"))
    return table.fillna({"module": -1}).astype({"module": int}).sort_values("z", ascending=False)
