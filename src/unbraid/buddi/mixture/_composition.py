"""Test the change in each type's proportion."""

import numpy as np
import pandas as pd

from unbraid._stats._composition import compare_proportions
from unbraid._stats._design import Design
from unbraid.buddi.data._study import Metadata
from unbraid.buddi.mixture._constants import DRIFT
from unbraid.pp import _keys

_RESOLUTION = 0.005
"""Added before the log, so that noise in a proportion near zero is no large fold change."""


def compare_composition(
    states: pd.DataFrame, metadata: Metadata, matrix: np.ndarray, design: Design, shift_error: np.ndarray
) -> pd.DataFrame:
    """Regress log proportions on `matrix`, and test its second column with subjects as the unit.

    `shift_error` is each state's error that all samples share. If the types are divided into `states`, each state's
    proportion within its type is tested too.
    """
    types = np.array([*metadata.cell_types, _keys.UNKNOWN], object)[np.append(metadata.type_of_state, -1)]
    whole = states.T.groupby(types, sort=False).sum().T
    divided = pd.Series(types).duplicated(keep=False).to_numpy()
    values = np.hstack([whole, states.to_numpy()[:, divided] / whole[types[divided]].to_numpy()])
    table = pd.DataFrame({"cell_type": [*whole.columns, *types[divided]]})
    if divided.any():
        table["cell_state"] = [""] * whole.shape[1] + list(states.columns[divided])
    of_types = ((states.mean() + _RESOLUTION) * shift_error).groupby(types, sort=False).sum() / (
        states.mean() + _RESOLUTION
    ).groupby(types, sort=False).sum()
    tests = compare_proportions(
        design.unit_means(np.log(values + _RESOLUTION)),
        design.unit_means(matrix),
        term=1,
        subjects=design.unit_means(design.subjects)[:, 0].astype(int),
        shared_error=np.hypot(np.append(of_types, shift_error[divided]), DRIFT),
    )
    return table.join(tests)
