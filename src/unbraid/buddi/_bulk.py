"""Each gene's change in the bulk as a whole, whichever cells it comes from."""

import numpy as np
import pandas as pd
from torch import Tensor

from unbraid.buddi._cohort import Cohort, Noise, moderate, regress, strongest
from unbraid.buddi._tables import t_test_columns

_GENES_FOR_SCALE = 2000


def compare_bulk(cohort: Cohort, genes: pd.Index, weights: Tensor, effect: int, unit: float) -> pd.DataFrame:
    """Test every gene with reads by a moderated t-test on its log, with the median well-read gene unchanged."""
    has_reads = cohort.cpm.any(1)
    cohort, noise = cohort.genes(has_reads), Noise(cohort.design, weights)
    log = cohort.log
    level = log.mean(1)
    typical = strongest(level.exp(), _GENES_FOR_SCALE)
    log = log - (log[typical] - level[typical, None]).median(0).values
    free, column = noise.contrast(effect, 1 + noise.load)
    change, error = regress(log @ free.T, column)
    spare = len(column) - 1
    # `moderate` has a floor that is meant for the variance of a sample, not of a coefficient.
    length = column.square().sum()
    variance, df = moderate(error.square() * length * spare, level * 0 + spare, level)
    columns = t_test_columns(change - change[typical].median(), (variance / length).sqrt(), df, unit)
    return pd.DataFrame({"gene": genes[np.asarray(has_reads)], **columns})
