"""From predictions for cells to predictions for donors."""

import numpy as np
import pandas as pd
from scipy import stats

from unbraid.strastive.data._covariates import Covariate, varies_by_cell


def prediction_table(target: Covariate, scores: np.ndarray) -> pd.DataFrame:
    """Name the columns of a target's scores, and add the most probable class if it has classes."""
    table = pd.DataFrame(scores, columns=target.score_columns)
    if target.levels:
        table.insert(0, target.predicted, pd.Categorical.from_codes(scores.argmax(axis=1), pd.Index(target.levels)))
    return table


def predictions(targets: list[Covariate], scores: dict[str, np.ndarray], n_cells: int) -> pd.DataFrame:
    """Turn every target's scores into the columns that users get."""
    tables = [
        prediction_table(t, scores[t.name] if t.levels else scores[t.name][:, :1] * t.scale + t.mean) for t in targets
    ]
    return pd.concat([pd.DataFrame(index=range(n_cells)), *tables], axis=1)


def without_classes(table: pd.DataFrame, targets: list[Covariate], outside: np.ndarray) -> pd.DataFrame:
    """Blank the predicted class in some rows."""
    return table.assign(**{t.predicted: table[t.predicted].mask(outside) for t in targets if t.levels})


def summarise_donors(
    groups: pd.DataFrame, truth: pd.DataFrame, predictions: pd.DataFrame, targets: list[Covariate]
) -> pd.DataFrame:
    """Average cells' predictions, with 90% t intervals for the mean over cells.

    Each row is one combination of `groups`, whose first column is the donor, and of the targets
    in `truth` that vary within it. The three tables have a row per cell, in one order.
    """
    groups, truth, predictions = (table.reset_index(drop=True) for table in (groups, truth, predictions))
    keys = [groups[name] for name in groups]
    for name, values in truth.items():
        by_cell = pd.api.types.is_numeric_dtype(values) and varies_by_cell(groups.iloc[:, 0], values)
        if not by_cell and values.groupby(keys, dropna=False).nunique().max() > 1:
            keys.append(truth[name])
    row = groups.groupby(keys, dropna=False).ngroup()
    table = groups.groupby(row).first()
    table["n_cells"] = row.value_counts()
    quantile = stats.t.ppf(0.95, table["n_cells"] - 1)
    for target in targets:
        if target.name in truth:
            table[target.name] = truth[target.name].groupby(row).agg("first" if target.levels else "mean")
        scores = predictions[target.score_columns].astype(float).groupby(row)
        table = table.join(prediction_table(target, scores.mean().to_numpy()))
        limits = (0, 1) if target.levels else (None, None)
        for name, error in scores.sem().items():
            table[f"{name}_lower"] = (table[name] - quantile * error).clip(*limits)
            table[f"{name}_upper"] = (table[name] + quantile * error).clip(*limits)
    return table.reset_index(drop=True)
