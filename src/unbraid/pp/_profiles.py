"""Each cell type's expression profile in one reference or several, with its uncertainty."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid.pp import _keys

_PRIOR_COUNT = 0.5
_WELL_READ = 10  # As precise as this many reads.
_ITERATIONS = 20
_TINY = 1e-30


@dataclass(frozen=True)
class Profiles:
    """Arrays of genes by cell types, or by states."""

    cpm: np.ndarray
    """Reads per million of the type's RNA. Never zero: low counts lean on the gene's mean over types."""
    variance: np.ndarray
    """The variance of `log(cpm)`: from sampling, and from what the references disagree on."""
    counts: np.ndarray
    """The reads behind each value."""
    names: list[str]
    """The columns' names. States are in the order of their types."""
    types: list[str]
    """Each column's cell type."""


def reference_profiles(
    adata: AnnData,
    condition: str | None = None,
    *,
    by: Literal["cell_type", "cell_state"] = "cell_type",
    responses: Mapping[str, np.ndarray] | None = None,
) -> Profiles:
    """Pool the donors and references that `combine` kept, for the cells of one condition or of all.

    The cells of other conditions count too once their `responses` (log fold changes, as genes by the profiles'
    columns) are taken out. Without those, they stand in only for the types and states that the condition lacks.

    Several references are put on the first one's scale: see `_fit_platforms`. One that leaves whole a type that
    another divides into states informs the platform terms, but is not a state of its own.
    """
    settings = adata.uns[_keys.SETTINGS]
    groups = settings["reference_groups"]
    groups = groups.astype(dict.fromkeys(["reference", "condition", "cell_type", "cell_state"], str))
    wanted = groups["condition"].isin([condition, "", *(responses or {})]) | (condition is None)
    wanted |= ~wanted.groupby(groups[by]).transform("any")
    cell_types = [str(name) for name in settings["cell_types"]]
    names = types = cell_types
    usable = pd.Series(True, groups.index)
    if by == "cell_state":
        divided = groups["cell_state"] != groups["cell_type"]
        here = divided.groupby([groups["reference"], groups["cell_type"]]).transform("any")
        usable = here | ~divided.groupby(groups["cell_type"]).transform("any")
        states = groups[usable].drop_duplicates("cell_state").sort_values(["cell_type", "cell_state"])
        names, types = states["cell_state"].tolist(), states["cell_type"].tolist()
    reads = _without_responses(adata, groups["condition"], pd.Index(names).get_indexer(groups[by]), responses or {})
    counts, depth, scatter = _sums(adata, *reads, groups[by].where(wanted & usable), names)

    noise = (scatter + _PRIOR_COUNT) / (counts + _PRIOR_COUNT) ** 2
    if len(counts) == 1:
        return Profiles(1e6 * _shrunk_rate(counts[0], depth[0]), noise[0], counts[0], names, types)

    by_type = _sums(adata, *reads, groups["cell_type"].where(wanted), cell_types)
    platform, platform_variance, scale, spread = _fit_platforms(*by_type)
    depth = depth * platform * scale[..., pd.Index(cell_types).get_indexer(types)]
    weight = _weights(counts, depth, _overdispersion(counts, scatter), spread)
    weight /= np.maximum(weight.max(axis=0), _TINY)
    rate = _shrunk_rate((weight * counts).sum(axis=0), (weight * depth).sum(axis=0))
    part = (weight * depth + _TINY) / (weight * depth + _TINY).sum(axis=0)
    sampling = ((weight**2 * scatter).sum(axis=0) + _PRIOR_COUNT) / ((weight * counts).sum(axis=0) + _PRIOR_COUNT) ** 2
    apart = np.log((counts + _PRIOR_COUNT) / (depth * rate + _PRIOR_COUNT)) ** 2 - noise
    disagreement = np.maximum((part * apart).sum(axis=0), spread * (part**2).sum(axis=0))
    carried = (depth[0] == 0) * (part * platform_variance).sum(axis=0)
    return Profiles(1e6 * rate / rate.sum(axis=0), sampling + disagreement + carried, counts.sum(axis=0), names, types)


def _without_responses(
    adata: AnnData, conditions: pd.Series, columns: np.ndarray, responses: Mapping[str, np.ndarray]
) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Return each group's reads and their variance within it, as if it had not responded by its column's changes."""
    reads = adata.varm["reference_counts"].astype(float)
    scatter = adata.varm["reference_scatter"]
    for condition, change in responses.items():
        flagged = (conditions == condition).to_numpy() & (columns >= 0)
        factor = reads.tocoo(copy=True)
        factor.data = np.exp(-change[factor.row, columns[factor.col]] * flagged[factor.col])
        reads = reads.multiply(factor).tocsr()
        scatter = scatter.multiply(factor.power(2)).tocsr()
    return reads, scatter


def _sums(
    adata: AnnData, reads: sparse.csr_matrix, within: sparse.csr_matrix, labels: pd.Series, names: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the reads, the total that they are out of, and their variance, as references by genes by `names`.

    The total is zero where a reference lacks the column, or a gene that another one measured.
    """
    settings = adata.uns[_keys.SETTINGS]
    groups = settings["reference_groups"]
    n_cells, totals, squares = groups[["n_cells"]].to_numpy(), np.asarray(reads.sum(axis=0)).T, reads.power(2)
    measured = adata.varm["reference_measured"] | ~adata.var[["measured"]].to_numpy()
    member, found = labels.to_numpy()[:, None] == np.asarray(names, object), []
    for reference, genes in zip(settings["references"]["name"], measured.T, strict=True):
        pool = 1.0 * (member & (groups[["reference"]].to_numpy() == reference))
        counts, depth, rows = reads @ pool, (pool * totals).sum(axis=0), (pool * n_cells).sum(axis=0)
        rate = counts / np.maximum(depth, _TINY)
        between = squares @ (pool / n_cells) - 2 * rate * (reads @ (pool * totals / n_cells))
        between += rate**2 * (pool * totals**2 / n_cells).sum(axis=0)
        scatter = within @ (pool * (1 - 1 / n_cells)) + between
        found.append((counts, np.outer(genes, depth), np.maximum(scatter * rows / np.maximum(rows - 1, 1), counts)))
    counts, depth, scatter = np.stack(found, axis=1)
    return counts, depth, scatter


def _shrunk_rate(counts: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Return reads over their total, with a prior of half a read at the gene's mean over the columns."""
    mean = (counts / np.maximum(depth, _TINY)).sum(axis=1) / np.maximum((depth > 0).sum(axis=1), 1)
    mean += _PRIOR_COUNT / counts.sum()
    return (counts + _PRIOR_COUNT) / (depth + _PRIOR_COUNT / mean[:, None])


def _overdispersion(counts: np.ndarray, scatter: np.ndarray) -> np.ndarray:
    """Pool each gene's variance over its mean across types, and lean on its reference's. Or zeros would weigh most."""
    counts, scatter = counts.sum(axis=2, keepdims=True), scatter.sum(axis=2, keepdims=True)
    usual = np.ma.median(np.ma.divide(scatter, counts), axis=1, keepdims=True).filled(1)
    return (scatter + _PRIOR_COUNT * usual**2) / (counts + _PRIOR_COUNT * usual)


def _weights(counts: np.ndarray, depth: np.ndarray, overdispersion: np.ndarray, spread: float) -> np.ndarray:
    """Return what a read is worth: its count's mean over its variance, when references differ by `spread` in logs."""
    expected = depth * counts.sum(axis=0) / np.maximum(depth.sum(axis=0), _TINY)
    return (depth > 0) / (overdispersion + spread * expected)


def _fit_platforms(
    counts: np.ndarray, depth: np.ndarray, scatter: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Fit reads = total x platform(reference, gene) x scale(reference, type) x profile(gene, type).

    Only values that two references share tell the terms apart. The fit is by quasi-likelihood, and not of logs,
    because zeros in a shallow and in a deep reference would then pass for a difference of platform.

    Returns the platform terms, relative to the first reference that measured each gene; the variance of their logs;
    the scales; and the variance of log expression between references that is left, by the method of moments.
    """
    first = (depth > 0).any(axis=2, keepdims=True).argmax(axis=0)[None]
    shared = (depth > 0).sum(axis=0) > 1
    counts, depth = counts * shared, depth * shared
    # A zero in a few cells says little, but has no scatter to show that. So only precise values tell the spread.
    well_read = (counts**2 > _WELL_READ * scatter).sum(axis=0) > 1
    overdispersion = _overdispersion(counts, scatter)
    platform, scale, spread = np.ones_like(depth[..., :1]), np.ones_like(depth[:, :1]), 0.0
    for _ in range(_ITERATIONS):
        exposure = depth * platform * scale
        weight = _weights(counts, exposure, overdispersion, spread)
        reads = weight * counts
        rate = reads.sum(axis=0) / np.maximum((weight * exposure).sum(axis=0), _TINY)

        # Pearson's statistic beyond its expectation moves the spread, as in Paule and Mandel's estimator.
        information = weight * exposure * rate
        leverage = information / np.maximum(information.sum(axis=0), _TINY)
        free = (1 - leverage) * (1 - information / np.maximum(information.sum(axis=2, keepdims=True), _TINY))
        excess = (well_read * ((reads - information) ** 2 - free * information)).sum()
        spread = max(0.0, spread + excess / max((well_read * free * information**2).sum(), 1.0))

        evidence = reads.sum(axis=2, keepdims=True) + _PRIOR_COUNT
        platform = evidence / ((weight * depth * scale * rate).sum(axis=2, keepdims=True) + _PRIOR_COUNT)
        # The usual gene's term is one, since genes that only one reference measured are given that.
        informed = well_read.any(axis=1, keepdims=True) * (reads.sum(axis=2, keepdims=True) > 0)
        usual = (informed * np.log(platform)).sum(axis=1, keepdims=True) / informed.sum(axis=1, keepdims=True).clip(
            min=1
        )
        platform = np.where(shared.any(axis=1, keepdims=True), platform / np.exp(usual), 1)
        # A type's scale comes from the genes that it expresses. In the others, references differ by their ambient RNA.
        own = weight * rate / np.maximum(rate.max(axis=1, keepdims=True), _TINY)
        seen, fitted = ((own * part).sum(axis=1, keepdims=True) for part in (counts, depth * platform * rate))
        scale = (seen + _PRIOR_COUNT) / (fitted + _PRIOR_COUNT)
    is_first = np.arange(len(counts))[:, None, None] == first
    variance = ~is_first * (1 / evidence + 1 / np.take_along_axis(evidence, first, 0))
    return platform / np.take_along_axis(platform, first, 0), variance, scale, spread
