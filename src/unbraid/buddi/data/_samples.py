"""Samples, the model's own or new ones, aligned to the model's genes."""

import hashlib
import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from torch import Tensor

from unbraid._runtime._checks import InputError, examples
from unbraid.buddi.data._study import Metadata, Study, tensor
from unbraid.pp import _keys
from unbraid.pp._matching import align_genes
from unbraid.pp._quality import assess_samples, check_new_samples

MAX_MISSING = 0.2
"""The largest share of the genes that samples are fitted to which new samples may lack."""
CPM_OR_TPM = "cpm or tpm"
"""The unit of a model of format 1 that recorded CPM, as it did for undeclared TPM too."""


@dataclass(frozen=True)
class Samples:
    """Some `rows` of an expression matrix. The other arrays have only those rows."""

    names: pd.Index
    expression: np.ndarray
    rows: np.ndarray
    scale: np.ndarray
    """Turns a row into counts."""
    present: np.ndarray
    """Flags the model's genes that the samples have."""
    effects: np.ndarray
    """NaN where the condition is not known."""
    measured: np.ndarray
    """Measured proportions of cells, or NaN."""

    def counts(self, genes: np.ndarray, which: np.ndarray | slice = slice(None)) -> Tensor:
        """Return samples by `genes`."""
        return tensor(self.expression[np.ix_(self.rows[which], genes)] * self.scale[which, None])

    def digest(self, genes: np.ndarray) -> str:
        """Return a hash of all that a fit to `genes` reads."""
        digest = hashlib.sha256(repr(list(self.names)).encode())
        for part in (self.effects, self.measured.astype(np.float32), self.present):
            digest.update(np.nan_to_num(part, nan=-1).tobytes())
        for rows in np.array_split(self.rows, len(self.rows) // 500 + 1):
            digest.update(self.expression[np.ix_(rows, genes)].astype(np.float32).tobytes())
        return digest.hexdigest()

    def with_measured(self, training: "Samples") -> Self:
        """Give those that are `training` samples, by name and by values, their measured proportions."""
        measured = self.measured.copy()
        for own, theirs in enumerate(training.names.get_indexer(self.names)):
            known = theirs >= 0 and not np.isnan(training.measured[theirs]).all()
            if known and np.allclose(self.expression[self.rows[own]], training.expression[training.rows[theirs]]):
                measured[own] = training.measured[theirs]
        return replace(self, measured=measured)


def own_samples(study: Study, rows: np.ndarray) -> Samples:
    """Return rows of the training data."""
    measured = np.where(study.is_bulk[rows, None], study.proportions[rows], np.nan)
    present = np.ones(study.expression.shape[1], bool)
    return Samples(study.names[rows], study.expression, rows, study.scale[rows], present, study.effects[rows], measured)


def align(adata: AnnData, metadata: Metadata, layer: str | None) -> Samples:
    """Check samples that the model may never have seen, and match their genes to the model's."""
    genes, values = metadata.genes, adata.X
    if _keys.KIND in adata.obs and _keys.SETTINGS in adata.uns:  # From `combine`, which has checked them.
        values = adata.layers[layer] if layer is not None and layer in adata.layers else values
        is_counts = (adata.obs[_keys.KIND] != _keys.BULK).to_numpy() | (adata.uns[_keys.SETTINGS]["unit"] == "counts")
    else:
        unit = metadata.unit
        if unit == CPM_OR_TPM:
            unit = "cpm" if assess_samples(adata.X, adata.obs_names, adata.uns.get("unit"))[1] == "cpm" else "tpm"
        is_counts = np.full(adata.n_obs, check_new_samples(adata, unit) == unit == "counts")
    present = np.ones(len(genes), bool)
    if not adata.var_names.equals(genes.index):
        onto = align_genes(adata.var, genes[["ensembl_id", "symbol"]])
        values, present = values @ onto, onto.getnnz(axis=0) > 0
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    missing = genes.index[~present & genes["selected"]]
    lacking = f"{len(missing)} of the {genes['selected'].sum()} genes that the model reads, such as {examples(missing)}"
    if len(missing) > MAX_MISSING * genes["selected"].sum():
        raise InputError(
            f"The samples lack {lacking}; the limit is {MAX_MISSING:.0%}. They have {examples(adata.var_names)}. "
            "Check that they use the identifiers of the training bulk, with genes as the table's rows."
        )
    if len(missing):
        warnings.warn(f"The samples lack {lacking}. Those are left out of the fit.", stacklevel=4)
    if len(empty := adata.obs_names[~values[:, genes["selected"]].any(axis=1)]):
        raise InputError(f"{examples(empty)} have no reads in the genes that the model reads. Leave them out.")
    scale = np.where(is_counts, 1, metadata.depth / values.sum(axis=1, dtype=float)).astype(np.float32)
    measured = np.full((adata.n_obs, len(metadata.cell_types)), np.nan)
    return Samples(
        adata.obs_names, values, np.arange(adata.n_obs), scale, present, metadata.coding.encode(adata.obs), measured
    )
