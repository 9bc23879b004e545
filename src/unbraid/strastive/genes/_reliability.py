"""What the target encoder should not read: genes that follow a declared covariate, and ambient RNA."""

import numpy as np
from scipy import sparse

from unbraid.strastive._inference import Inference
from unbraid.strastive.data._study import Study, capped, group_codes
from unbraid.strastive.data._units import unit_means
from unbraid.strastive.genes._sums import CleanCounts

_CELLS_PER_TYPE = 200
_STEEPNESS = 3
"""The genes of a batch add up, so each must count for far less than its fraction that is free of the batch."""


def gene_reliability(inference: Inference, study: Study, rows: np.ndarray) -> np.ndarray:
    """Return a weight for each feature, below 1 if nuisances explain more of it than of the median feature.

    What is explained is the variance of samples' means, within cell types.
    Balancing and penalties make the target space independent of a batch in the training donors. A network can still
    read the batch, and put the few donors who go against it right by heart. So it gets the batch's genes turned down.
    The nuisances' effects are estimated beside the targets', less what chance would give.
    """
    targets = study.labelled("target")
    reliability = np.ones(len(study.cells.features), np.float32)
    nuisances = study.nuisances()[rows]
    classes = [study.column(c) for c in (*targets, *study.labelled("nuisance")) if not c.by_cell]
    units = np.unique(group_codes(study.donor, *classes)[rows], return_inverse=True)[1]
    types = np.unique(study.cell_type.to_numpy()[rows], return_inverse=True)[1]
    if not targets or not np.ptp(nuisances, axis=0).any():
        return reliability
    own, others = (
        np.nan_to_num(means - np.nanmean(means, axis=0))
        for table in (np.hstack([study.design(target)[rows] for target in targets]), nuisances)
        for means in [unit_means(table, units)]
    )
    design = np.hstack([own, others])
    if (df := len(design) - 1 - np.linalg.matrix_rank(design, tol=1e-4)) < 2:
        return reliability
    by_unit, by_type = (
        sparse.csr_matrix((1 / np.bincount(c)[c], (c, np.arange(len(c))))).tocsc() for c in (units, types)
    )
    averages = sparse.vstack([by_unit, by_type], format="csc")
    means = 0
    start = 0
    for inputs in inference.inputs(rows):
        means = means + averages[:, start : (start := start + inputs.excess.n_rows)] @ inputs.dense.cpu().numpy()
    unit_mean, type_mean = np.vsplit(np.asarray(means), [len(design)])
    y = unit_mean - (by_unit @ by_type.sign().T) @ type_mean
    y = y - y.mean(axis=0)
    solver = np.linalg.pinv(design, rcond=1e-6)
    noise = np.square(y - design @ (solver @ y)).sum(axis=0) / df
    explained = [
        (np.square(fit @ y).sum(axis=0) - np.square(fit).sum() * noise).clip(min=0) / len(y)
        for fit in (own @ solver[: own.shape[1]], others @ solver[own.shape[1] :])
    ]
    rest = (noise + explained[0] + 1e-12) / (noise + sum(explained) + 1e-12)
    return (np.minimum(rest / np.median(rest), 1) ** _STEEPNESS).astype(np.float32)


def ambient_direction(inference: Inference, counts: CleanCounts, rows: np.ndarray) -> np.ndarray:
    """Return the direction in which more ambient RNA moves the encoders' input, on average over the cell types.

    The types' own directions differ as the types do. An encoder that was blind to them all could not tell the types
    apart, and would miss a gene that rises in one and falls in another.

    With x a count and f the cell's scaling, a read of the soup adds log(1 + (x + 1) f) - log(1 + x f) to one gene,
    and every gene is diluted by it.
    """
    normaliser = inference.module.normaliser
    n_genes = counts.cells.n_genes
    soup = counts.ambient.soup
    rows = capped(rows, counts.types, _CELLS_PER_TYPE, np.random.default_rng(0))
    moves = []
    for code in np.unique(counts.types[rows]):
        x = counts.cells.counts(rows[counts.types[rows] == code])[:, :n_genes].toarray()
        depth = x.sum(axis=1, keepdims=True)
        factor = float(normaliser.depth[0]) / depth
        gained = depth * soup * np.log1p(factor / (1 + x * factor))
        moves.append((gained - x * factor / (1 + x * factor)).mean(axis=0))
    return np.pad(np.mean(moves, axis=0), (0, len(normaliser.scale) - n_genes)) / normaliser.scale.cpu().numpy()
