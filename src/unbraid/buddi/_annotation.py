"""Store results in an AnnData, for the tools and plots."""

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid.buddi._results import Description
from unbraid.buddi.data._study import Metadata
from unbraid.pp import _keys

_PROPORTIONS = {
    "": "X_proportions",
    "_lower": "proportions_lower",
    "_upper": "proportions_upper",
    "_states": "state_proportions",
}


def store(
    bulk: AnnData, rows: np.ndarray, metadata: Metadata, description: Description, tables: dict[str, pd.DataFrame]
) -> None:
    """Write the `description` of some `rows` of `bulk`, with NaN in the others, and the study's `tables`."""

    def spread(table: pd.DataFrame) -> pd.DataFrame:
        return table.set_axis(rows).reindex(range(bulk.n_obs)).set_axis(bulk.obs_names)

    def storable(table: pd.DataFrame) -> pd.DataFrame:
        return table.set_axis(_keys.storable(table.columns), axis=1)

    _forget(bulk)
    for suffix, key in _PROPORTIONS.items():
        table = description.tables.get(metadata.shares_of + suffix)
        if table is not None and (suffix != "_states" or metadata.states != metadata.cell_types):
            bulk.obsm[key] = storable(spread(table))
    for space, codes in description.codes.items():
        if space != "departure":
            bulk.obsm[f"X_{space}"] = spread(pd.DataFrame(codes.numpy())).to_numpy(np.float32)
    if (fit := tables.pop("fit", None)) is not None:
        fit = spread(fit[["misfit", "poor_fit"]].astype(float))
        bulk.obs["misfit"], bulk.obs["poor_fit"] = fit["misfit"].to_numpy(), (fit["poor_fit"] != 0).to_numpy()
    bulk.varm["mean_expression"] = storable(tables.pop("mean_expression").reindex(bulk.var_names))
    for contrast, table in tables["responses"].groupby("contrast", observed=True) if "responses" in tables else ():
        for value in ("log2fc", "q"):
            wide = table.astype({"gene": str, "cell_type": str}).pivot(index="gene", columns="cell_type", values=value)
            bulk.varm[_keys.storable([f"{value}_{contrast}"])[0]] = storable(wide.reindex(bulk.var_names))
    bulk.uns["buddi"] = {name: table.copy() for name, table in tables.items() if len(table)} | {
        "cell_types": [*metadata.cell_types, _keys.UNKNOWN],
        "shares_of": metadata.shares_of,
    }


def _forget(bulk: AnnData) -> None:
    """Remove what an earlier model stored, so that none of it passes for this one's."""
    if (earlier := bulk.uns.get("buddi")) is None:
        return
    bulk.obs = bulk.obs.drop(columns=["misfit", "poor_fit"], errors="ignore")
    for key in (*_PROPORTIONS.values(), "X_perturbation"):
        bulk.obsm.pop(key, None)
    for contrast in earlier["responses"]["contrast"].unique() if "responses" in earlier else []:
        for key in _keys.storable([f"log2fc_{contrast}", f"q_{contrast}"]):
            bulk.varm.pop(key, None)
