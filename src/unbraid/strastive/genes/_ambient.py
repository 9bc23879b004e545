"""Ambient RNA: the reads in a droplet that leaked from other cells.

Empty droplets are rarely at hand, so it is estimated from the filtered cells, by the markers of each type that turn up
in the others (as in SoupX; Young and Behjati, 2020, GigaScience 9:giaa151).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

_MARKER_RATIO = 5.0
"""A gene is foreign to a type if another type has this many times as much of it."""
_MAX_MARKERS = 300
_MIN_MARKERS = 10
SOUP_ERROR = 0.3
"""The relative error of one gene's share in the ambient RNA. Cells do not leak all their genes equally."""
_OUTLIER = 2.0
_STEPS = 150
_TINY = 1e-20


@dataclass
class Ambient:
    """Each sample's ambient RNA, and what each cell type makes itself.

    The share of gene g in the reads of type t in sample s is modelled as

        own[t, g] + shares[s] · soup[g] + foreignness[t, g] · departures[s, g] - floor[t, g]

    Attributes
    ----------
    own
        What the type makes, and what leaks into every sample alike. That cannot be told apart, and harms no comparison.
    shares, soup
        The ambient share of each sample's reads, and its mean profile.
    departures
        How a sample's leaked reads differ from that profile, as its own cells do.
    foreignness
        1 - the type's level over the soup's, or 0. Where a type makes as much of a gene as the soup holds, leaked reads
        only replace its own.
    floor
        The least that leaks into any sample.
    """

    own: np.ndarray
    shares: np.ndarray
    soup: np.ndarray
    departures: np.ndarray
    foreignness: np.ndarray
    floor: np.ndarray

    @classmethod
    def estimate(cls, sums: np.ndarray) -> Self:
        """Fit counts that are summed as types x samples x genes. Without types that differ, none is found.

        A sample's ambient RNA is a mixture of the types' reads, both its own and the whole study's, since pooled
        samples share their droplets. All samples have the same weights in that mixture, and each has its own level.
        """
        reads = sums.sum(axis=2, dtype=float)
        profiles = sums.sum(axis=1, dtype=float) / reads.sum(axis=1, keepdims=True).clip(min=1)
        foreign = _MARKER_RATIO * profiles < profiles.max(axis=0)
        foreign &= reads.any(axis=1)[:, None]
        abundance = reads.sum(axis=1) @ (profiles * ~foreign) * foreign.any(axis=0)
        markers = np.argsort(-abundance, kind="stable")[: min(_MAX_MARKERS, np.count_nonzero(abundance))]
        leaked = np.zeros(sums.shape[1:])
        if len(markers) >= _MIN_MARKERS:
            levels, local, pooled = _fit_leak(sums[:, :, markers], reads, foreign[:, markers])
            leaked += np.einsum("t,tsg->sg", local, sums) / reads.sum(axis=0).clip(min=1)[:, None]
            leaked += (pooled * reads.sum(axis=1) / reads.sum()) @ profiles
            leaked *= levels[:, None]
            leaked /= leaked.sum(axis=1, keepdims=True).clip(min=1)
        return cls._of(leaked, profiles, reads)

    @classmethod
    def _of(cls, leaked: np.ndarray, profiles: np.ndarray, reads: np.ndarray) -> Self:
        """Take the `leaked` part of each sample's reads, samples x genes, out of the types' mean `profiles`."""
        shares = leaked.sum(axis=1)
        soup = leaked.sum(axis=0) / (shares.sum() + _TINY)
        departures = leaked - np.outer(shares, soup)
        foreignness = (1 - profiles / (soup + _TINY)).clip(min=0)
        floor = np.zeros_like(profiles)
        own = profiles.copy()
        for t in np.flatnonzero(reads.any(axis=1)):
            received = np.outer(shares, soup) + foreignness[t] * departures
            floor[t] = received[reads[t] > 0].min(axis=0)
            own[t] -= reads[t] @ received / reads[t].sum() - floor[t]
        tables = own.clip(min=0), shares, soup, departures, foreignness, floor
        return cls(*(table.astype(np.float32) for table in tables))

    def own_share(self, counts: sparse.csr_matrix, types: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return, for each stored count of some cells, the chance that one of its reads is the cell's own.

        Columns past the genes, which are antibodies, are all the cell's own.
        """
        per_row = np.diff(counts.indptr)
        n_genes = self.own.shape[1]
        genes = np.minimum(counts.indices, n_genes - 1)
        of_type = np.repeat(types * n_genes, per_row) + genes
        of_sample = np.repeat(samples * n_genes, per_row) + genes
        leaked = np.repeat(self.shares[samples], per_row) * self.soup.take(genes)
        leaked += self.foreignness.take(of_type) * self.departures.take(of_sample)
        leaked = (leaked - self.floor.take(of_type)).clip(min=0)
        own = self.own.take(of_type)
        return np.where(counts.indices < n_genes, (own + _TINY) / (own + leaked + _TINY), 1)


def _fit_leak(sums: np.ndarray, reads: np.ndarray, foreign: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the counts of markers in the types to which they are `foreign`, by multiplicative updates.

    Each such count has the mean reads · (baseline + level · soup). A count far above its mean is cut down: ambient RNA
    raises all of a type's markers together, and a gene that the cells truly induce must not pass for it.

    Returns
    -------
    Each sample's level, and each type's weight in the soup through the sample's own cells and through the study's.
    """
    n_types = len(sums)
    native = sums * ~foreign[:, None]
    local = native / reads.sum(axis=0).clip(min=1)[:, None]
    pooled = np.broadcast_to(native.sum(axis=1, keepdims=True) / reads.sum(), local.shape)
    sources = np.concatenate([local, pooled]).astype(np.float32)
    exposure = (reads[:, :, None] * foreign[:, None]).astype(np.float32)
    counts = sums * foreign[:, None]

    weights = np.full(2 * n_types, 0.5, np.float32)
    soup = np.tensordot(weights, sources, axes=1)
    ratios = counts.sum(axis=0) / ((exposure * soup).sum(axis=0) + _TINY)
    levels = np.full(sums.shape[1], np.median(ratios[reads.any(axis=0)]) + 1e-3, np.float32)
    baseline = counts.sum(axis=1, keepdims=True) / (2 * exposure.sum(axis=1, keepdims=True) + _TINY)
    for _ in range(_STEPS):
        rate = baseline + levels[:, None] * soup + _TINY
        mean = exposure * rate
        inflation = 1 + SOUP_ERROR**2 * mean
        capped = np.minimum(counts, mean + 1 + _OUTLIER * np.sqrt(mean * inflation))
        seen = capped / (rate * inflation)
        due = exposure / inflation
        baseline *= seen.sum(axis=1, keepdims=True) / (due.sum(axis=1, keepdims=True) + _TINY)
        seen = seen.sum(axis=0)
        due = due.sum(axis=0)
        change = (seen * soup).sum(axis=1) / ((due * soup).sum(axis=1) + _TINY)
        levels *= change
        weights *= np.tensordot(sources, seen * (levels / (change + _TINY))[:, None]) / (
            np.tensordot(sources, due * levels[:, None]) + _TINY
        )
        soup = np.tensordot(weights, sources, axes=1)
    return levels, weights[:n_types], weights[n_types:]
