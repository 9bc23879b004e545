"""Where each cell lies among the states of its type."""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from unbraid._stats._design import centred
from unbraid.strastive.genes._sums import CleanCounts

_MAX_FITTING_CELLS = 4000
_N_AXES = 10


def state_positions(counts: CleanCounts, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Place the cells of one type on the axes along which cells of the same sample differ, largest first.

    Plain principal components would be led by differences between donors, and a cell's neighbours would be of its own
    donor. The background space will not do either, as it is trained to hide what follows the target.
    Depth is taken out, and each axis is scaled down by the share of its variance that noise alone would give.
    """
    fitting = np.sort(rng.permutation(rows)[:_MAX_FITTING_CELLS])
    sample = sparse.vstack([chunk for _, chunk in counts.chunks(fitting)], format="csr")
    depth = float(np.median(sample.sum(axis=1).A1))
    logs, log_depth = _normalised(sample, depth)
    within = centred(logs, counts.samples[fitting]).astype(np.float32)
    within_depth = centred(log_depth, counts.samples[fitting]).astype(np.float32)
    depth_slopes = np.linalg.lstsq(within_depth, within, rcond=None)[0]
    within -= within_depth @ depth_slopes

    _, lengths, axes = randomized_svd(within, min(_N_AXES + 1, *within.shape), random_state=0)
    signal = np.sqrt((1 - (lengths[-1] / lengths[:-1].clip(min=1e-9)) ** 2).clip(min=0))
    axes = axes[:-1].T * signal
    positions = []
    for _, chunk in counts.chunks(rows):
        logs, log_depth = _normalised(chunk, depth)
        positions.append(logs @ axes - log_depth @ (depth_slopes @ axes))
    return np.vstack(positions)


def _normalised(counts: sparse.csr_matrix, depth: float) -> tuple[np.ndarray, np.ndarray]:
    totals = np.asarray(counts.sum(axis=1)).clip(min=1)
    return np.log1p(counts.toarray() * (depth / totals)), np.log(totals)
