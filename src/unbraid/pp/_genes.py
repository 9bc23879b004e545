"""Markers, and the genes that BuDDI's autoencoder reads."""

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid.pp import _keys
from unbraid.pp._identifiers import Genes, gene_symbols
from unbraid.pp._profiles import Profiles, reference_profiles
from unbraid.pp._units import dense_blocks, per_million

RIBOSOMAL = r"RP[LS]\d+[AXYL]?\d?|RPLP\d|RPSA"
MARKERS_PER_TYPE = 50
_MIN_REFERENCE_READS = 10
_MARKER_FLOOR_CPM = 5


def is_technical(genes: Genes) -> np.ndarray:
    """Flag the genes whose levels tell more of the protocol than of the cells.

    These are ribosomal, mitochondrial and haemoglobin genes, and the variable segments of antibodies and T-cell
    receptors, which differ by clone and which 3′ libraries do not reach.
    """
    pattern = rf"{RIBOSOMAL}|MT-.+|HB[ABDGM](\d?|-.+)|(IG[HKL]|TR[AB])[VJ]\d.*"
    return np.asarray(gene_symbols(genes).str.fullmatch(pattern, case=False))


def lacks_symbols(genes: Genes) -> bool:
    """Whether most genes are known only by an Ensembl, Entrez or RefSeq ID."""
    return bool(gene_symbols(genes).str.match(r"ENS[A-Z]*[GT]\d|[NX][MR]_\d|\d+$").mean() > 0.5)


def usable_genes(var: pd.DataFrame, profiles: Profiles) -> np.ndarray:
    """Flag the genes that the reference measured well enough to tell proportions."""
    return ~var["technical"].to_numpy() & (profiles.counts.sum(axis=1) >= _MIN_REFERENCE_READS)


def find_markers(profiles: Profiles, allowed: np.ndarray) -> np.ndarray:
    """Flag each type's best markers among the allowed genes.

    A gene is scored by the lower confidence bound of its ratio to the median of the other types. Against the
    median, genes that mark a lineage count too, and these carry across platforms better than exclusive ones.
    """
    level = np.log(profiles.cpm + _MARKER_FLOOR_CPM)
    markers = np.zeros(len(level), bool)
    for k in range(level.shape[1]):
        score = level[:, k] - 2 * np.sqrt(profiles.variance[:, k]) - np.median(np.delete(level, k, axis=1), axis=1)
        markers[np.argsort(np.where(allowed, -score, np.inf), kind="stable")[:MARKERS_PER_TYPE]] = True
    return markers & allowed


def select_genes(adata: AnnData, *, n_genes: int = 2000) -> None:
    """Choose the genes that BuDDI's autoencoder reads: each type's markers, then the most dispersed genes.

    :func:`combine` calls this. The default model takes only the number of genes from it, and estimates responses for
    every gene.

    Parameters
    ----------
    adata
        The output of :func:`combine`. Gains `var["marker"]` and `var["selected"]`.
    n_genes
        How many to choose; markers are kept even beyond it. The paper takes 7,000.

    Examples
    --------
    >>> adata = ub.pp.combine(*ub.simulate.cohort(n_subjects=3, n_genes=500, n_cells=200), n_pseudobulks=30)
    >>> ub.pp.select_genes(adata, n_genes=300)
    >>> int(adata.var["selected"].sum())
    300
    """
    profiles = reference_profiles(adata)
    is_bulk = (adata.obs[_keys.TECHNOLOGY] != _keys.PSEUDOBULK).to_numpy()
    (mean, variance), mixed = _moments(adata, is_bulk), _moments(adata, ~is_bulk)
    markers = find_markers(profiles, usable_genes(adata.var, profiles) & (mean > 1))
    # Ranks within each technology, so that neither one's depth nor the gap between them decides.
    dispersion = [pd.Series(spread / (level + 1)).rank() for level, spread in ((mean, variance), mixed)]
    allowed = adata.var["measured"].to_numpy() & ~adata.var["technical"].to_numpy()
    score = np.where(markers, np.inf, np.where(allowed, np.maximum(*dispersion), -1))
    selected = markers.copy()
    selected[np.argsort(-score, kind="stable")[:n_genes]] = True
    adata.var["marker"], adata.var["selected"] = markers, selected & allowed


def _moments(adata: AnnData, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's mean and variance in CPM, with no copy of the whole matrix."""
    sums = np.zeros((2, adata.n_vars))
    for part, block in dense_blocks(adata.X):
        cpm = per_million(block[rows[part]])
        sums += cpm.sum(axis=0, dtype=float), np.square(cpm).sum(axis=0, dtype=float)
    mean, square = sums / rows.sum()
    return mean, square - mean**2
