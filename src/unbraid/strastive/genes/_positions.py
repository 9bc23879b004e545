"""Where each cell lies among the states of its type."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from unbraid._stats._design import centred
from unbraid.strastive.genes._comparisons import Comparison
from unbraid.strastive.genes._sums import CleanCounts

_MAX_FITTING_CELLS = 4000
_N_AXES = 10
_SHALLOW = 0.25
"""Samples are thinned to this quantile of the shallower group's depths. The lowest may be a failed library."""


def thinning_rates(counts: CleanCounts, comparison: Comparison) -> np.ndarray:
    """Return, for every cell, the share of its reads to keep, so that the compared groups are equally deep.

    Shallow cells scatter more widely, so that no normalisation keeps a shallow sample from seeming to have other
    states. A sample's depth is the median, over its cells, of their reads beside the usual number for their type.
    """
    (rows,) = np.nonzero(comparison.units >= 0)
    logs = np.log(counts.cells.summary["depth"].to_numpy()[rows].clip(min=1))
    cells = pd.DataFrame({"depth": centred(logs[:, None], counts.types[rows])[:, 0], "unit": comparison.units[rows]})
    samples = cells.groupby(counts.samples[rows]).agg({"depth": "median", "unit": "first"})
    groups = (samples["depth"].groupby(contrast.sides[samples["unit"]]) for contrast in comparison.contrasts)
    common = min(group.quantile(_SHALLOW).min() for group in groups)
    return np.exp(common - samples["depth"]).clip(upper=1).reindex(counts.samples, fill_value=1).to_numpy()


def state_positions(counts: CleanCounts, rows: np.ndarray, rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Place the cells of one type on the axes along which cells of the same sample differ, largest first.

    Plain principal components would be led by differences between donors, and a cell's neighbours would be of its own
    donor. The background space will not do either, as it is trained to hide what follows the target.
    Cells are thinned to their `rates`, what remains of depth is regressed out, and each axis is scaled down by the
    share of its variance that noise alone would give.
    """

    def chunks(rows: np.ndarray) -> Iterator[sparse.csr_matrix]:
        for chunk, whole in counts.cells.chunks(rows):
            genes = whole[:, : counts.cells.n_genes]
            kept = rng.binomial(genes.data.astype(int), np.repeat(rates[chunk], np.diff(genes.indptr)))
            thinned = sparse.csr_matrix((kept.astype(np.float32), genes.indices, genes.indptr), genes.shape)
            yield counts.cleaned(chunk, thinned)

    fitting = np.sort(rng.permutation(rows)[:_MAX_FITTING_CELLS])
    sample = sparse.vstack(list(chunks(fitting)), format="csr")
    depth = float(np.median(sample.sum(axis=1).A1))
    logs, log_depth = _normalised(sample, depth)
    within = centred(logs, counts.samples[fitting]).astype(np.float32)
    within_depth = centred(log_depth, counts.samples[fitting]).astype(np.float32)
    depth_slopes = np.linalg.lstsq(within_depth, within, rcond=None)[0]
    within -= within_depth @ depth_slopes

    _, lengths, axes = randomized_svd(within, min(_N_AXES + 1, *within.shape), random_state=0)
    signal = np.sqrt((1 - (lengths[-1] / lengths[:-1].clip(min=1e-9)) ** 2).clip(min=0))
    axes = axes[:-1].T * signal
    # The fitting cells keep their draw: the axes also follow their noise, and only thinned cells would get another.
    others = np.setdiff1d(rows, fitting)
    parts = chain([(logs, log_depth)], (_normalised(chunk, depth) for chunk in chunks(others)))
    positions = np.vstack([logs @ axes - log_depth @ (depth_slopes @ axes) for logs, log_depth in parts])
    return positions[np.argsort(np.concatenate([fitting, others]))]


def _normalised(counts: sparse.csr_matrix, depth: float) -> tuple[np.ndarray, np.ndarray]:
    totals = np.asarray(counts.sum(axis=1)).clip(min=1)
    return np.log1p(counts.toarray() * (depth / totals)), np.log(totals)
