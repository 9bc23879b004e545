"""How well `at=` predicts the change in held-out donors, beside adding the training donors' mean shift."""

from typing import Any

import numpy as np

from unbraid.strastive._inference import Inference
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL, Study, capped
from unbraid.strastive.genes._responses import Response, log_profile, shifted, travel
from unbraid.strastive.genes._sums import CleanCounts

COLUMNS = ["target", "contrast", "cell_type", "moved", "seen", "r", "rmse", "mean_shift_r", "mean_shift_rmse"]
_MIN_CELLS = 10
_MAX_DECODED = 200


def check_response(
    inference: Inference, study: Study, counts: CleanCounts, target: Covariate, response: Response, train: np.ndarray
) -> list[dict[str, Any]]:
    """Return a row for each contrast and type that the response describes.

    The change is that of log(1 + counts per 10,000) in the summed cells, from the controls to a class, or from the
    lower half of a number to the upper half. The mean shift is the type's own in the training donors or, if they lack
    one side, the mean of the other types'.
    """
    held = ~study.donor.isin(study.donor[train].unique()).to_numpy()
    design = study.design(target)
    nuisances = study.nuisances()
    genes = counts.cells.modalities[0]
    rows = []
    for contrast, weights in target.contrasts().items():
        exposure = study.exposure(target, weights)
        upper = exposure > (0.5 if target.levels else target.mean)
        groups = np.where((train | held) & ~np.isnan(exposure), 2 * held + upper, -1)
        profiles = np.zeros((len(counts.type_names), 4, genes.stop))
        profiles[:, : groups.max() + 1] = log_profile(counts.sums(groups)[:, :, genes])
        members = [[(counts.types == i) & (groups == g) for g in range(4)] for i in range(len(profiles))]
        slopes = {
            i: (profiles[i, 1] - profiles[i, 0]) / (exposure[cells[1]].mean() - exposure[cells[0]].mean())
            for i, cells in enumerate(members)
            if min(cells[0].sum(), cells[1].sum()) >= _MIN_CELLS
        }
        for i, name in enumerate(counts.type_names):
            if name not in response.shifts:
                continue
            moved = name in response.cell_types
            row = {"target": target.name, "contrast": contrast, "moved": moved, "seen": i in slopes}
            row["cell_type"] = name if study.cell_type_key else ALL
            start, end = members[i][2:]
            if moved and slopes and min(start.sum(), end.sum()) >= _MIN_CELLS:
                distance = design[end].mean(axis=0) - design[start].mean(axis=0)
                distance[1:] *= bool(target.levels) or response.bends
                sample = capped(np.flatnonzero(start), groups, _MAX_DECODED, np.random.default_rng(0))
                shift = travel(response.shifts, distance[None], np.array([name]), len(counts.cells.features))
                observed = profiles[i, 3] - profiles[i, 2]
                slope = slopes[i] if i in slopes else np.mean(list(slopes.values()), axis=0)
                row["r"], row["rmse"] = _agreement(_change(inference, sample, nuisances[sample], shift), observed)
                rival = slope * (exposure[end].mean() - exposure[start].mean())
                row["mean_shift_r"], row["mean_shift_rmse"] = _agreement(rival, observed)
            rows.append({column: row.get(column, np.nan) for column in COLUMNS})
    return rows


def _change(inference: Inference, rows: np.ndarray, nuisances: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Decode some cells, and return what a `shift` does to their mean profile."""
    modalities = inference.cells.modalities
    before = np.vstack(list(inference.decode(inference.encode(rows), nuisances)))
    after = shifted(before, np.broadcast_to(shift, before.shape), modalities)
    return log_profile(after[:, modalities[0]].mean(axis=0)) - log_profile(before[:, modalities[0]].mean(axis=0))


def _agreement(predicted: np.ndarray, observed: np.ndarray) -> tuple[float, float]:
    r = np.corrcoef(predicted, observed)[0, 1] if predicted.std() * observed.std() > 0 else np.nan
    return float(r), float(np.sqrt(np.mean(np.square(predicted - observed))))
