"""Neighbour graphs and held-out blocks for spatial data."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, require_column


def spatial_graph(
    adata: AnnData, section_key: str, *, basis: str = "spatial", n_neighbors: int = 6, key_added: str = "neighbours"
) -> None:
    """Join each cell to its nearest neighbours within its own section, in `obsp[key_added]`.

    Parameters
    ----------
    adata
        Cells with coordinates in `obsm[basis]`.
    section_key
        The column of tissue sections, or of donors if each gave one. Their coordinates may overlap.
    basis, n_neighbors, key_added
        The coordinates, the neighbours per cell, and the name of the graph.

    Examples
    --------
    >>> row = ad.AnnData(obs=pd.DataFrame({"section": "a"}, list("abcdefgh")))
    >>> row.obsm["spatial"] = np.column_stack([np.arange(8) ** 2, np.zeros(8)])
    >>> ub.tl.spatial_graph(row, "section", n_neighbors=1)
    >>> sorted(row.obsp["neighbours"][3].indices.tolist())
    [2, 4]
    """
    from sklearn.neighbors import kneighbors_graph

    points, sections = _sections(adata, section_key, basis)
    blocks = [
        kneighbors_graph(points[rows], min(n_neighbors, len(rows) - 1)) if len(rows) > 1 else sparse.csr_matrix((1, 1))
        for rows in sections
    ]
    order = np.argsort(np.concatenate(sections))
    graph = sparse.block_diag(blocks, format="csr")[order][:, order]
    adata.obsp[key_added] = graph.maximum(graph.T)


def spatial_blocks(
    adata: AnnData,
    section_key: str,
    *,
    basis: str = "spatial",
    n_blocks: int = 16,
    seed: int = 0,
    key_added: str = "split",
) -> None:
    """Cut each section into blocks of equal cell number, and deal them to a split in `obs[key_added]`.

    A quarter of the blocks are `test`, an eighth `validation` and the rest `train`. Pass the column as
    `split_key`. It tests new places in the same tissue, which says nothing about new donors.

    Parameters
    ----------
    adata, section_key, basis
        As in :func:`spatial_graph`.
    n_blocks
        Blocks in each section, at least 4.
    seed, key_added
        Fixes which blocks are held out; the name of the column.

    Examples
    --------
    >>> row = ad.AnnData(obs=pd.DataFrame({"section": "a"}, list("abcdefgh")))
    >>> row.obsm["spatial"] = np.column_stack([np.arange(8) ** 2, np.zeros(8)])
    >>> ub.tl.spatial_blocks(row, "section", n_blocks=4)
    >>> row.obs["split"].value_counts().to_dict()
    {'train': 6, 'test': 2}
    """
    if n_blocks < 4:
        raise InputError("`n_blocks` must be at least 4, so that a quarter can be held out.")
    points, sections = _sections(adata, section_key, basis)
    rng = np.random.default_rng(seed)
    parts = np.repeat(
        ["test", "validation", "train"], [n_blocks // 4, n_blocks // 8, n_blocks - n_blocks // 4 - n_blocks // 8]
    )
    split = np.empty(adata.n_obs, dtype=object)
    for rows in sections:
        for block, part in zip(_halve(points, rows, n_blocks), rng.permutation(parts), strict=True):
            split[block] = str(part)
    adata.obs[key_added] = pd.Categorical(split)


def _halve(points: np.ndarray, rows: np.ndarray, n_blocks: int) -> list[np.ndarray]:
    """Cut across the longest side, again and again."""
    if n_blocks == 1 or not len(rows):
        return [rows] * n_blocks
    ordered = rows[np.argsort(points[rows, np.ptp(points[rows], axis=0).argmax()], kind="stable")]
    half = n_blocks // 2
    cut = len(rows) * half // n_blocks
    return _halve(points, ordered[:cut], half) + _halve(points, ordered[cut:], n_blocks - half)


def _sections(adata: AnnData, section_key: str, basis: str) -> tuple[np.ndarray, list[np.ndarray]]:
    if basis not in adata.obsm or not np.isfinite(points := np.asarray(adata.obsm[basis], dtype=float)).all():
        raise InputError(f"`obsm[{basis!r}]` must hold coordinates for every cell.")
    codes = pd.factorize(require_column(adata.obs, section_key, "`obs`"), sort=True)[0]
    return points, [np.flatnonzero(codes == code) for code in range(codes.max() + 1)]
