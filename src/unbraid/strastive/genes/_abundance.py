"""Whether the proportions of cell types change with a target, with donors as the replicates."""

import numpy as np
import pandas as pd

from unbraid._stats import _effects
from unbraid._stats._composition import compare_proportions
from unbraid.strastive.genes._comparisons import Comparison

COLUMNS = ["contrast", "cell_type", "proportion", *_effects.COLUMNS]


def abundance_effects(cell_type: np.ndarray, comparison: Comparison) -> pd.DataFrame:
    """Regress each type's log odds on the target, given the other covariates.

    Each count gets half a cell at the mean number of cells, in proportion to the donor's own number, so that an absent
    type has the same proportion in every donor.
    """
    used = comparison.units >= 0
    counts = pd.crosstab(comparison.units[used], cell_type[used])
    n_cells = counts.sum(axis=1).to_numpy()
    proportions = counts.to_numpy() / n_cells[:, None]
    prior = 0.5 / n_cells.mean()
    log_odds = np.log((proportions + prior) / (1 - proportions + prior))
    tables = []
    for contrast in comparison.contrasts:
        table = pd.DataFrame({"contrast": contrast.name, "cell_type": counts.columns})
        table["proportion"] = proportions.mean(axis=0)
        if len(counts.columns) > 1 and (chosen := contrast.replicates(n_cells)):
            table = table.join(compare_proportions(log_odds[chosen.rows], chosen.with_intercepts, term=0))
        tables.append(table.reindex(columns=COLUMNS))
    return pd.concat(tables, ignore_index=True)
