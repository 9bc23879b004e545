"""Each cell type's expression profile in a reference, with its sampling error."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid.pp import _keys

_PRIOR_COUNT = 0.5


@dataclass(frozen=True)
class Profiles:
    """Arrays of genes by cell types."""

    cpm: np.ndarray
    """Reads per million of the type's RNA. Never zero: low counts lean on the gene's mean over types."""
    variance: np.ndarray
    """The sampling variance of `log(cpm)`."""
    counts: np.ndarray
    """The reads behind each value."""


def reference_profiles(adata: AnnData, condition: str | None = None) -> Profiles:
    """Pool the donors that `combine` kept, for the reference cells of one condition or of all."""
    settings = adata.uns[_keys.SETTINGS]
    groups = settings["reference_groups"].astype({"condition": str, "cell_type": str})
    pairs = groups[["condition", "cell_type"]].drop_duplicates().sort_values(["condition", "cell_type"])

    def pool(table: pd.DataFrame) -> np.ndarray:
        member = table["cell_type"].to_numpy()[:, None] == np.asarray(settings["cell_types"])
        return member * (1.0 if condition is None else (table[["condition"]] == condition).to_numpy(float))

    counts = adata.varm["reference_counts"] @ pool(groups)
    scatter = adata.varm["reference_scatter"] @ pool(pairs)
    depth = counts.sum(axis=0)
    mean_rate = (counts / depth).mean(axis=1, keepdims=True) + _PRIOR_COUNT / depth.sum()
    return Profiles(
        cpm=1e6 * (counts + _PRIOR_COUNT) / (depth + _PRIOR_COUNT / mean_rate),
        variance=(np.maximum(scatter, counts) + _PRIOR_COUNT) / (counts + _PRIOR_COUNT) ** 2,
        counts=counts,
    )
