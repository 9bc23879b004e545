"""What every decoder gives: a description of some samples, and the findings of a study as a whole."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor


@dataclass(frozen=True)
class Description:
    """Results for some samples. It is never saved. A decoder may extend it with what it needs to compose them."""

    names: pd.Index
    effects: np.ndarray
    """Samples by the design's effects; NaN where the condition is not known."""
    tables: dict[str, pd.DataFrame]
    """Proportions of `cells` and of `RNA` and, if there are any, their bounds and states (as `cells_lower`)."""
    codes: dict[str, Tensor]
    """For each space."""


@dataclass(frozen=True)
class Findings:
    """Results that describe no one sample, and so are saved. A decoder may extend them with its own estimates."""

    tables: dict[str, pd.DataFrame]
    """By the names under which `annotate` stores them, such as `responses`."""
