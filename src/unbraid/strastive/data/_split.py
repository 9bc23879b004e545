"""Which cells train, which validate and which test."""

import math

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._strata import deal_folds, draw_evenly, order_by_target
from unbraid.strastive.data._study import Study

PARTS = ("train", "validation", "test")
LEFT_OUT = "left out"
MIN_DONORS = 4
MIN_TRAINING_CELLS = 16
TEST_FRACTION = 0.25
VALIDATION_FRACTION = 0.1
_N_DRAWS = 50


def split_cells(study: Study, rng: np.random.Generator) -> np.ndarray:
    """Name each cell's part: as the user's split column says, or else by holding out whole donors."""
    if study.roles.split_key:
        split = study.cells.labels(study.roles.split_key).to_numpy()
        if stray := set(split) - set(PARTS):
            raise InputError(f"The split column may hold only {examples(PARTS)}, not {examples(sorted(stray))}.")
    else:
        split = _hold_out_donors(study, rng)
    split = np.where(study.kept, split, LEFT_OUT)
    require_trainable(study, split == "train")
    return split


def donor_folds(study: Study, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Give each cell its donor's fold, or -1 if it is left out."""
    targets = _donor_targets(study)
    if not 2 <= n_folds <= len(targets):
        raise InputError(f"The number of folds must be from 2 to the number of donors ({len(targets)}), not {n_folds}.")
    for _ in range(_N_DRAWS):
        dealt = study.donor.map(deal_folds(order_by_target(targets, rng), n_folds, rng))
        folds = dealt.where(study.kept, -1).to_numpy(int)
        if not any(_lacking(study, folds != fold) for fold in range(n_folds)):
            break
    for fold in range(n_folds):
        require_trainable(study, study.kept & (folds != fold))
    return folds


def require_trainable(study: Study, train: np.ndarray) -> None:
    """Refuse a training set from which a target cannot be learnt."""
    if train.sum() < MIN_TRAINING_CELLS:
        raise InputError(f"Only {train.sum()} cells are left to train on; at least {MIN_TRAINING_CELLS} are needed.")
    if lacking := _lacking(study, train):
        raise InputError(
            f"Too few donors to hold some out: the training set would lack {examples(lacking)}. "
            "Add donors, merge rare classes, or leave the rare class's labels blank."
        )


def _hold_out_donors(study: Study, rng: np.random.Generator) -> np.ndarray:
    targets = _donor_targets(study)
    if len(targets) < MIN_DONORS:
        raise InputError(
            f"Too few donors to hold some out: {study.roles.donor_key!r} has {len(targets)}, and {MIN_DONORS} are "
            "needed. For a spatial target, hold out blocks with `split_key` (`--split`); see `tl.spatial_blocks`."
        )
    n_test = math.ceil(TEST_FRACTION * len(targets))
    n_validation = round(VALIDATION_FRACTION * len(targets))
    best = pd.Series()
    least = (math.inf, math.inf, math.inf)
    classes = (
        _donor_classes(study, study.labelled("target")),
        _donor_classes(study, study.labelled("background", "nuisance")),
    )
    for _ in range(_N_DRAWS):
        ordered = order_by_target(targets, rng)
        part = pd.Series("train", index=ordered)
        part[draw_evenly(ordered, n_test, rng)] = "test"
        part[draw_evenly(ordered[part == "train"], n_validation, rng)] = "validation"
        # A rare class can miss a part by chance: of the target above all, and then of a background or batch.
        train, test = (part.index[part == name] for name in ("train", "test"))
        gaps = _gaps(classes[0], train), _gaps(classes[0], test), _gaps(classes[1], train) + _gaps(classes[1], test)
        if gaps < least:
            best = part
            least = gaps
        if not any(gaps):
            break
    return study.donor.map(best).to_numpy()


def _donor_classes(study: Study, covariates: list[Covariate]) -> pd.DataFrame:
    """Whether each donor has cells of each class, and on each side of each number's median."""
    columns = [c if c.dtype.kind == "O" else (c > c.median()).where(c.notna()) for c in map(study.column, covariates)]
    tables = [pd.crosstab(study.donor.to_numpy(), column.to_numpy()) for column in columns]
    donors = study.donor.unique()
    return pd.DataFrame(np.hstack([np.empty((len(donors), 0)), *(t.reindex(donors) for t in tables)]) > 0, donors)


def _gaps(classes: pd.DataFrame, donors: pd.Index) -> int:
    return int((~classes.loc[donors].any()).sum())


def _donor_targets(study: Study) -> pd.DataFrame:
    """Each donor's mean of each target's design."""
    designs = [study.design(target) for target in study.labelled("target")]
    table = pd.DataFrame(np.hstack([np.empty((len(study.donor), 0)), *designs]))
    return table[study.kept].groupby(study.donor.to_numpy()[study.kept]).mean().round(5)


def _lacking(study: Study, rows: np.ndarray) -> list[str]:
    lacking = []
    for target in study.labelled("target"):
        seen = study.column(target)[rows].dropna().unique()
        lacking += [f"{target.name} = {level}" for level in target.levels if level not in seen]
        if not target.levels and len(seen) < 2:
            lacking.append(f"a second value of {target.name}")
    return lacking + [f"edges of {name}" for name, graph in study.graphs.items() if not graph[rows][:, rows].nnz]
