"""Each donor's cells summed, for the view of one gene in StrastiveVI's report."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._backed import read_rows
from unbraid.report._gene_view import sample_values, shown_samples

_BLOCK_VALUES = 20_000_000


def summed_values(cells: AnnData, layer: str | None, donor_key: str, target: pd.Series) -> dict[str, Any]:
    """Return counts per million in each sample, which is a donor's cells with one value of the target.

    The counts may be on disk. They are read in blocks, and only for the samples that the page has room for.
    """
    keys = pd.DataFrame({"donor": cells.obs[donor_key], "group": target})
    codes = keys.apply(lambda column: column.factorize()[0])
    _, firsts, sample_of_cell = np.unique(codes.to_numpy(), axis=0, return_index=True, return_inverse=True)
    samples = keys.iloc[firsts].reset_index(drop=True)
    shown = samples.iloc[shown_samples(samples["group"], cells.n_vars)]
    places = shown.index.get_indexer(sample_of_cell.ravel())

    counts = cells.X if layer is None else cells.layers[layer]
    sums = np.zeros((len(shown), cells.n_vars))
    rows = np.flatnonzero(places >= 0)
    for block in np.array_split(rows, 1 + len(rows) * cells.n_vars // _BLOCK_VALUES):
        members = sparse.csr_matrix((np.ones(len(block)), (places[block], range(len(block)))), (len(shown), len(block)))
        sums += (members @ read_rows(counts, block)).toarray()
    per_million = 1e6 * sums / sums.sum(axis=1, keepdims=True).clip(min=1)
    values = pd.DataFrame(per_million, shown["donor"], cells.var_names)
    return sample_values(values, shown["group"].rename(target.name), "counts per million over all cells", len(samples))
