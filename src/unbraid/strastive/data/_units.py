"""The units of a test: a donor's cells with one value of the target."""

import numpy as np
import pandas as pd

from unbraid.strastive.data._covariates import varies_by_cell


def find_units(donor: pd.Series, values: pd.Series) -> np.ndarray:
    """Label the units of a test: a donor's cells with one value of the target. Unlabelled cells get -1.

    A number that differs from cell to cell, such as pseudotime, is cut at its median.
    """
    if pd.api.types.is_numeric_dtype(values) and varies_by_cell(donor, values):
        values = (values > values.median()).where(values.notna())
    table = pd.DataFrame({"donor": donor.to_numpy(), "value": values.to_numpy()})
    return table.groupby(["donor", "value"]).ngroup().fillna(-1).to_numpy(int)


def unit_means(table: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Average the rows of `table` in each unit, skipping NaN."""
    return pd.DataFrame(table[units >= 0].astype(float)).groupby(units[units >= 0]).mean().to_numpy()


def unit_labels(labels: pd.Series | np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return the label of each unit's first cell."""
    return pd.Series(np.asarray(labels)[units >= 0]).groupby(units[units >= 0]).first().to_numpy()
