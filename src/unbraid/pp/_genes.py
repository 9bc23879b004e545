"""Markers, and the genes that BuDDI's networks read."""

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid.pp import _keys
from unbraid.pp._profiles import Profiles, reference_profiles
from unbraid.pp._units import per_million

MARKERS_PER_TYPE = 50
_MIN_REFERENCE_READS = 10
_MARKER_FLOOR_CPM = 5


def is_technical(names: pd.Index) -> np.ndarray:
    """Flag ribosomal, mitochondrial and haemoglobin genes, whose levels tell more of the protocol than the cells."""
    return np.asarray(names.str.fullmatch(r"RP[LS]\d+[AXYL]?\d?|RPLP\d|RPSA|MT-.+|HB[ABDGM](\d?|-.+)", case=False))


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
    """Choose the genes that BuDDI's networks read: each type's markers, then the most dispersed genes.

    :func:`combine` calls this. Responses are estimated for every gene, chosen or not.

    Parameters
    ----------
    adata
        The output of :func:`combine`. Gains `var["marker"]` and `var["selected"]`.
    n_genes
        How many to choose; markers are kept even beyond it. The paper takes 7,000.
    """
    profiles = reference_profiles(adata)
    is_bulk = (adata.obs[_keys.TECHNOLOGY] != _keys.PSEUDOBULK).to_numpy()
    bulk, mixed = per_million(adata.X[is_bulk]), per_million(adata.X[~is_bulk])
    markers = find_markers(profiles, usable_genes(adata.var, profiles) & (bulk.mean(axis=0) > 1))
    # Ranks within each technology, so that neither one's depth nor the gap between them decides.
    dispersion = [pd.Series(part.var(axis=0) / (part.mean(axis=0) + 1)).rank() for part in (bulk, mixed)]
    allowed = adata.var["measured"].to_numpy() & ~adata.var["technical"].to_numpy()
    score = np.where(markers, np.inf, np.where(allowed, np.maximum(*dispersion), -1))
    selected = markers.copy()
    selected[np.argsort(-score, kind="stable")[:n_genes]] = True
    adata.var["marker"], adata.var["selected"] = markers, selected & allowed
