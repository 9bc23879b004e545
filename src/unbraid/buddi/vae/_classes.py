"""The classes that the labelled spaces are trained to tell apart."""

import numpy as np

from unbraid.buddi.data._study import Study
from unbraid.buddi.vae._networks import UNKNOWN_CLASS

_MAX_TREND_CLASSES = 10


def class_labels(study: Study) -> dict[str, np.ndarray]:
    """Return each row's class in each labelled space."""
    if not study.metadata.coding.names:
        return study.labels
    return study.labels | {"perturbation": condition_classes(study)}


def condition_effects(study: Study) -> np.ndarray:
    """Return the classes of the perturbation space by the design's effects."""
    conditions = condition_classes(study)
    means = [study.effects[conditions == number].mean(axis=0) for number in range(conditions.max() + 1)]
    return np.stack(means).round(1)


def condition_classes(study: Study) -> np.ndarray:
    """Group the rows by their effects, with a long trend cut into bins. Returns the number of each row's group."""
    known = ~np.isnan(study.effects).any(axis=1)
    effects = study.effects[known]
    if study.metadata.coding.span is not None and len(np.unique(effects, axis=0)) > _MAX_TREND_CLASSES:
        effects = (effects * (_MAX_TREND_CLASSES // 2 - 1)).round()
    conditions = np.full(len(known), UNKNOWN_CLASS)
    conditions[known] = np.unique(effects[:, ::-1], axis=0, return_inverse=True)[1].ravel()
    return conditions
