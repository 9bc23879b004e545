"""How far a new donor lies from the training data, by how badly the decoder reproduces its summed counts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from unbraid.strastive._inference import Inference
from unbraid.strastive.data._study import Study, capped, filled, group_codes

CELLS_PER_DONOR = 300
COVERAGE = 0.99
"""The fraction of donors like those of the study that should be taken as in distribution."""
_PRIOR_SPREAD = 0.25
_PRIOR_DF = 4
_MAX_DONORS = 100
_CELLS_PER_CONTROL = 500
_UNMEASURABLE = 0.01
"""The misfit of a group in which sampling explains every difference."""


class Sums(NamedTuple):
    """Groups x genes: the counts, what the decoder expects, and the sampling variance of their difference."""

    observed: np.ndarray
    expected: np.ndarray
    variance: np.ndarray


def sum_counts(
    inference: Inference, rows: np.ndarray, groups: np.ndarray, factors: np.ndarray | None, rng: np.random.Generator
) -> Sums:
    """Sum some cells of each group, over the genes that are present. `groups` numbers every cell from 0.

    Each cell is encoded, and decoded at the average batch, so that no label is needed. `factors` rescale the genes.
    """
    module = inference.module
    cells = inference.cells
    rows = capped(rows, groups, CELLS_PER_DONOR, rng)
    genes = np.flatnonzero(cells.present[: cells.n_genes])
    average = [filled(np.full((len(rows), c.width), np.nan), c) for c in module.covariates if c.space == "nuisance"]
    average.append(np.zeros((len(rows), 0 if module.query_batches is None else len(module.query_batches))))
    decoded = inference.decode(inference.encode(rows), np.hstack(average))
    sums = np.zeros((3, groups.max() + 1, len(genes)))
    for (chunk, counts), fractions in zip(cells.chunks(rows, inference.chunk_size), decoded, strict=True):
        observed = counts[:, genes].toarray()
        expected = fractions[:, genes] * (1 if factors is None else factors[genes])
        expected *= observed.sum(axis=1, keepdims=True) / expected.sum(axis=1, keepdims=True)
        used, position = np.unique(groups[chunk], return_inverse=True)
        member = sparse.csr_matrix((np.ones(len(chunk), np.float32), (position, np.arange(len(chunk)))))
        sums[:, used] += [member @ table for table in (observed, expected, np.square(observed - expected))]
    return Sums(*sums)


def misfit(sums: Sums) -> np.ndarray:
    """Return each group's root mean square relative error over genes, beyond what sampling explains."""
    level = (sums.observed + sums.expected) / 2
    excess = (np.square(sums.observed - sums.expected) - sums.variance) / np.square(level + 1e-9)
    weights = level / (level + 20)
    square = (weights * excess).sum(axis=1) / weights.sum(axis=1).clip(min=1e-9)
    return np.sqrt(square.clip(min=0)).clip(min=_UNMEASURABLE)


@dataclass
class Reference:
    """What held-out donors of the training study look like to the model.

    Attributes
    ----------
    limit
        The largest misfit of a donor that is in distribution.
    controls
        For each target with classes, the mean logits of held-out controls.
    can_be_off
        Whether each gene had no count in some held-out donor, so that zero is a value that it can truly have.
    factors
        After calibration to a cohort's controls: how much higher each gene is in them than the decoder expects.
    """

    limit: float
    controls: dict[str, np.ndarray]
    can_be_off: np.ndarray | None = None
    factors: np.ndarray | None = None


def misfit_limit(misfits: np.ndarray) -> float:
    """Return the upper end of a prediction interval for one more donor's log misfit, with a moderated variance."""
    # A donor of a cell or two has no measurable misfit. Its log would widen the interval until any cohort passed.
    if (measured := misfits > _UNMEASURABLE).any():
        misfits = misfits[measured]
    logs = np.log(misfits)
    n = len(misfits)
    df = _PRIOR_DF + n - 1
    variance = (_PRIOR_DF * _PRIOR_SPREAD**2 + n * logs.var()) / df
    return float(np.exp(logs.mean() + stats.t.ppf(COVERAGE, df) * np.sqrt(variance * (1 + 1 / n))))


def find_reference(inference: Inference, study: Study, train: np.ndarray, seed: int) -> Reference:
    """Describe the held-out cells, or the training cells where a split leaves none."""
    rng = np.random.default_rng(seed)
    held = study.kept & (~train | train[study.kept].all())
    donors = rng.permutation(study.donor[held].unique())[:_MAX_DONORS]
    classes = [target for target in study.labelled("target") if target.levels]
    groups = group_codes(study.donor, *map(study.column, classes))
    rows = np.flatnonzero(held & study.donor.isin(donors))
    sums = sum_counts(inference, rows, groups, None, rng)
    used = np.unique(groups[rows])
    controls = {}
    for target in classes:
        is_control = (study.column(target) == target.levels[0]).to_numpy()
        rows = np.flatnonzero(is_control & held if (is_control & held).any() else is_control)
        rows = capped(rows, groups, _CELLS_PER_CONTROL, rng)
        logits = pd.DataFrame(inference.output(target, inference.encode(rows, ["target"])["target"]))
        controls[target.name] = logits.groupby(groups[rows]).mean().mean().to_numpy()
    return Reference(misfit_limit(misfit(sums)[used]), controls, (sums.observed[used] == 0).any(axis=0))
