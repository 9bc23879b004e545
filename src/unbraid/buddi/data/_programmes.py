"""A response to score samples for, from StrastiveVI or from the user's own list of genes."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from torch import Tensor

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid._stats._moderation import shrink
from unbraid.buddi.data._study import Metadata, tensor
from unbraid.pp._matching import align_genes

_ALL_TYPES = "all"
_FORMS = (
    "`programme` must be a StrastiveVI model, its `genes.csv` as a table (`pandas.read_csv`), or signed genes by "
    "cell type, such as {'Monocytes': {'ISG15': 1, 'HLA-DRA': -1}}."
)
_SIGNS = {"up": 1, "+": 1, "down": -1, "-": -1}


def read_programmes(given: Any, metadata: Metadata) -> dict[str, dict[str, Tensor]]:
    """Return the natural log fold changes of the model's genes, by contrast and by cell type."""
    table = _as_table(given)
    own_types = {name.casefold(): name for name in metadata.cell_types}
    types = table["cell_type"].astype(str)
    matched = types.where(types.isin(metadata.cell_types), types.str.casefold().map(own_types))
    strays = sorted(set(types[matched.isna()]) - {_ALL_TYPES})
    known = f"The model's cell types are {examples(metadata.cell_types, 20)}."
    if matched.isna().all():
        raise InputError(f"The programme is of {examples(types.unique(), 20)}. {known} Give them the same names.")

    programmes: dict[str, dict[str, Tensor]] = {}
    empty = []
    for (contrast, name), own in table.groupby([_contrast_names(table), matched], sort=False):
        change = _on_model_genes(own, metadata)
        if change.any():
            programmes.setdefault(contrast, {})[name] = tensor(change)
        else:
            empty.append(name)
    if not programmes:
        raise InputError(
            f"None of the programme's genes, such as {examples(table['gene'].unique())}, both changes and is in the "
            f"bulk and the reference. The model's genes are named like {examples(metadata.genes.index)}."
        )
    if strays:
        warnings.warn(f"The programme's {examples(strays, 20)} get no scores. {known}", stacklevel=3)
    if empty:
        warnings.warn(
            f"{examples(dict.fromkeys(empty), 20)} get no scores: none of the model's genes changes there.",
            stacklevel=3,
        )
    return programmes


def _as_table(given: Any) -> pd.DataFrame:
    """Return the columns `cell_type`, `gene` and `log2fc`, and any others that were given."""
    if isinstance(given, Mapping) and given and all(isinstance(own, Mapping | pd.Series) for own in given.values()):
        rows = [(name, gene, value) for name, own in given.items() for gene, value in own.items()]
        given = pd.DataFrame(rows, columns=["cell_type", "gene", "log2fc"])
    elif hasattr(given, "differential_expression"):
        given = given.differential_expression()
    if not isinstance(given, pd.DataFrame) or given.empty:
        raise InputError(_FORMS)
    for key in ("cell_type", "gene", "log2fc"):
        require_column(given, key, "the programme", complete=False)
    table = given.dropna(subset=["gene", "log2fc"]).reset_index(drop=True)
    values = table["log2fc"].astype(object).map(lambda value: _SIGNS.get(str(value).casefold(), value))
    values = pd.to_numeric(values, errors="coerce")
    if len(bad := table["log2fc"][~np.isfinite(values)]):
        raise InputError(f"A gene's change must be a log2 fold change, 'up' or 'down', not {examples(bad.unique())}.")
    return table.assign(log2fc=values)


def _contrast_names(table: pd.DataFrame) -> pd.Series:
    """Name each row's contrast, with its target where StrastiveVI had several."""
    names = table["contrast"].astype(str) if "contrast" in table else pd.Series("programme", table.index)
    if "target" in table and table["target"].nunique() > 1:
        return table["target"].astype(str) + ": " + names
    return names


def _on_model_genes(table: pd.DataFrame, metadata: Metadata) -> np.ndarray:
    """Match one type's genes. Estimates that have intervals are shrunk, so that noisy ones count for little."""
    change = table["log2fc"].to_numpy(float)
    if "lower" in table and "upper" in table:
        error = (table["upper"] - table["lower"]).abs().to_numpy(float) / (2 * stats.norm.isf(0.05))
        known = np.isfinite(error) & (error > 0)
        if known.any():
            change = change.copy()
            change[known] = shrink(change[known], error[known])
    genes = table.filter(["symbol"]).set_axis(table["gene"].astype(str).to_numpy())
    onto = align_genes(genes, metadata.genes[["ensembl_id", "symbol"]])
    usable = (metadata.genes["measured"] & metadata.genes["has_reads"]).to_numpy()
    return np.log(2) * usable * (change @ onto) / onto.getnnz(axis=0).clip(min=1)
