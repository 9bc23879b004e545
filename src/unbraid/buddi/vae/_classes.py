"""The classes that the labelled spaces are trained to tell apart."""

import numpy as np

from unbraid.buddi.data._study import Study

_MAX_TREND_CLASSES = 10


def class_labels(study: Study) -> dict[str, np.ndarray]:
    """Return each row's class in each labelled space, or -1 where it is not known."""
    if not study.metadata.coding.names:
        return study.labels
    return study.labels | {"perturbation": _conditions(study)}


def condition_effects(study: Study) -> np.ndarray:
    """Return the classes of the perturbation space by the design's effects."""
    conditions = _conditions(study)
    means = [study.effects[conditions == number].mean(axis=0) for number in range(conditions.max() + 1)]
    return np.stack(means).round(1)


def _conditions(study: Study) -> np.ndarray:
    """Group the rows by their effects. A long trend is cut into bins."""
    known = ~np.isnan(study.effects).any(axis=1)
    effects = study.effects[known]
    if study.metadata.coding.span is not None and len(np.unique(effects, axis=0)) > _MAX_TREND_CLASSES:
        effects = (effects * (_MAX_TREND_CLASSES // 2 - 1)).round()
    conditions = np.full(len(known), -1)
    conditions[known] = np.unique(effects[:, ::-1], axis=0, return_inverse=True)[1].ravel()
    return conditions
