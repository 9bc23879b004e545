"""How donors differ for reasons other than the target, so that the target encoder can learn to ignore that."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from unbraid.strastive._cells import CHUNK_SIZE
from unbraid.strastive._study import Study

MAX_DONORS = 128
EXAGGERATION = 1.5


def donor_shifts(study: Study, rows: np.ndarray, inputs: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return donors' mean `inputs` over `rows`, less what cell type and the targets explain, exaggerated.

    The result is donors x features. Only cells with every target known count, or a shift would hold the target's
    own effect.
    """
    targets = np.hstack([study.design(target)[rows] for target in study.labelled("target")])
    known = ~np.isnan(targets).any(axis=1)
    rows, shifts = rows[known], np.zeros((1, len(study.cells.features)), np.float32)
    if not len(rows):
        return shifts
    design = np.hstack([targets[known], pd.get_dummies(study.cell_type.to_numpy()[rows], dtype=float)])
    donors = study.donor.to_numpy()[rows]
    members = pd.Series(donors).value_counts().index[:MAX_DONORS].to_numpy()[:, None] == donors
    means = members / members.sum(axis=1, keepdims=True)
    weights = EXAGGERATION * (means - means @ design @ np.linalg.pinv(design, rcond=1e-6)).astype(np.float32)
    for start in range(0, len(rows), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        shifts = shifts + weights[:, chunk] @ inputs(rows[chunk])
    return shifts
