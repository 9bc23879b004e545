"""Test the change in each type's proportion."""

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression.linear_model import OLS

from unbraid.buddi.data._design import Design
from unbraid.buddi.data._study import Metadata
from unbraid.buddi.mixture._constants import DRIFT
from unbraid.buddi.mixture._posterior import TAIL
from unbraid.pp import _keys

_RESOLUTION = 0.005
"""Added before the log, so that noise in a proportion near zero is no large fold change."""


def compare_composition(states: pd.DataFrame, metadata: Metadata, matrix: np.ndarray, design: Design) -> pd.DataFrame:
    """Regress log proportions on `matrix`, and test its second column by a t-test with subjects as the unit.

    If the types are divided into `states`, each state's proportion within its type is tested too.
    """
    types = np.array([*metadata.cell_types, _keys.UNKNOWN], object)[np.append(metadata.type_of_state, -1)]
    whole = states.T.groupby(types, sort=False).sum().T
    divided = pd.Series(types).duplicated(keep=False).to_numpy()
    values = np.hstack([whole, states.to_numpy()[:, divided] / whole[types[divided]].to_numpy()])
    table = pd.DataFrame({"cell_type": [*whole.columns, *types[divided]]})
    if divided.any():
        table["cell_state"] = [""] * whole.shape[1] + list(states.columns[divided])

    logs, matrix, subjects = (
        pd.DataFrame(part).groupby(design.units).mean().to_numpy()
        for part in (np.log(values + _RESOLUTION), matrix, design.subjects)
    )
    subjects = subjects[:, 0].astype(int)
    repeated = len(set(subjects)) < len(subjects)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": subjects}} if repeated else {}
    fits = [OLS(column, matrix).fit(**options) for column in logs.T]
    df = min(fits[0].df_resid, len(set(subjects)) - 1)
    # A change in a type's markers can pass for a small change in its numbers.
    change, error = (
        np.array([(fit.params[1], np.hypot(fit.bse[1], DRIFT)) for fit in fits]).T / np.log(2) / metadata.coding.unit
    )
    margin, p = stats.t.isf(TAIL, df) * error, 2 * stats.t.sf(np.abs(change / error), df)
    return table.assign(
        log2fc=change, lower=change - margin, upper=change + margin, p=p, q=stats.false_discovery_control(p)
    )
