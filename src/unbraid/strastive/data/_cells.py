"""One view of an AnnData or a MuData: counts in the model's order of features, and labels."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from unbraid._runtime._backed import read_rows
from unbraid._runtime._checks import InputError, examples, require_column
from unbraid._stats._counts import require_counts, rounded
from unbraid.pp._identifiers import gene_identifiers
from unbraid.pp._matching import align_genes
from unbraid.strastive.data._covariates import as_text

Data: TypeAlias = AnnData | MuData
Rows = Sequence[int] | np.ndarray | None

CHUNK_SIZE = 1024
MAX_MISSING_FRACTION = 0.3
_FALSE_ABSENCE_RATE = 1e-3
"""The chance, in a cohort like the training data, that any gene that was measured is taken for missing."""


@dataclass
class Source:
    """Where the counts are."""

    layer: str | None = None
    protein_obsm_key: str | None = None
    rna_modality: str | None = None
    protein_modality: str | None = None
    genes: list[str] | None = None


class Detection(NamedTuple):
    """At least how often the training cells had a count of each feature, and their typical depth."""

    rate: np.ndarray
    depth: float


class Labels:
    """The columns and graphs of an AnnData, or of a MuData and its modalities."""

    def __init__(self, data: Data, source: Source) -> None:
        self.data = data
        self.source = source
        self.rna = _modality(data, source.rna_modality) if isinstance(data, MuData) else data
        if not self.rna.n_obs:
            raise InputError("The data hold no cells.")

    def __len__(self) -> int:
        return self.rna.n_obs

    @property
    def names(self) -> pd.Index:
        """The cells' names."""
        return self.rna.obs_names

    def require_counts(self) -> None:
        """Refuse data without the matrix that should hold the counts."""
        _rna_block(self.rna, self.source.layer)

    def obs(self) -> pd.DataFrame:
        """Every column of labels. A modality's column is there as "modality:column", and bare if unambiguous."""
        if not isinstance(self.data, MuData):
            return self.data.obs
        columns = {str(key): _in_order(column, self.names) for key, column in self.data.obs.items()}
        owners: dict[str, list[pd.Series]] = {}
        for name, modality in self.data.mod.items():
            for key, column in modality.obs.items():
                columns[f"{name}:{key}"] = _in_order(column, self.names)
                owners.setdefault(key, []).append(columns[f"{name}:{key}"])
        agreed = {key: first for key, (first, *rest) in owners.items() if all(map(first.equals, rest))}
        return pd.DataFrame(agreed | columns, index=self.names)

    def labels(self, key: str) -> pd.Series:
        """Return a column as text, refusing blanks."""
        text = as_text(require_column(self.obs(), key, "`obs`", complete=False))
        return require_column(text.to_frame(key), key, "`obs`")

    def graph(self, key: str) -> sparse.csr_matrix | None:
        """Return `obsp[key]` as undirected edges without weights or loops, or None if there is no such graph."""
        holders = {"": self.data} | (
            {f"{name}:": mod for name, mod in self.data.mod.items()} if isinstance(self.data, MuData) else {}
        )
        for prefix, holder in holders.items():
            if key.removeprefix(prefix) in holder.obsp and holder.obs_names.equals(self.names):
                edges = sparse.csr_matrix(holder.obsp[key.removeprefix(prefix)] != 0)
                edges = sparse.triu(edges + edges.T, k=1)
                return sparse.csr_matrix(edges + edges.T)
        return None


class Cells(Labels):
    """Reads counts by row, never all at once, and checks them on construction.

    Parameters
    ----------
    data
        The user's object, which is not changed.
    source
        Where its counts are.
    features
        A trained model's features, to which the counts are aligned. By default, the data's own.
    detection
        With it, a feature that is zero in every cell, where it should have been seen, counts as missing.

    Attributes
    ----------
    features
        Indexed by name, genes first and then antibodies, with the columns `modality`, `ensembl_id` and `symbol`.
    present
        Whether the data hold each feature.
    summary
        For each cell: `depth`, `detected` genes, and a `digest` that recognises it in any order or subset.
    checksums
        For each feature, a digest of its counts in all the cells, in their order.
    """

    def __init__(
        self, data: Data, source: Source, features: pd.DataFrame | None = None, detection: Detection | None = None
    ) -> None:
        super().__init__(data, source)
        self._blocks = {"rna": _rna_block(self.rna, source.layer)}
        if source.protein_modality or source.protein_obsm_key:
            self._blocks["protein"] = _protein_block(data, source)
        own = features is None
        if features is None:
            features = pd.concat([_own_features(block.var, kind) for kind, block in self._blocks.items()])
            features = features if source.genes is None else _choose(features, source.genes)
        self.features = features
        self._maps = {
            kind: _align(block.var, features[features["modality"] == kind], by_name=own or kind != "rna")
            for kind, block in self._blocks.items()
        }
        self.present = listed = np.concatenate([mapping.getnnz(axis=0) > 0 for mapping in self._maps.values()])
        self.n_genes = self._maps["rna"].shape[1]
        self._require_enough(listed)
        self.summary, self.checksums = self._summarise()
        if detection is not None:
            n_cells = np.minimum(self.summary["depth"] / detection.depth, 1).sum()
            unlikely = n_cells * np.log1p(-detection.rate) < np.log(_FALSE_ABSENCE_RATE / len(features))
            self.present = listed & ~(unlikely & (self.checksums == 0))
            self._require_enough(listed)
        self.notes = self._notes(listed)

    @property
    def modalities(self) -> list[slice]:
        """The columns of the genes and, if there are any, of the antibodies."""
        blocks = [slice(0, self.n_genes), slice(self.n_genes, len(self.features))]
        return blocks[: len(self._blocks)]

    @cached_property
    def with_every_gene(self) -> "Cells":
        """The same cells, with the genes that the model leaves out too."""
        return self if self.source.genes is None else Cells(self.data, replace(self.source, genes=None))

    def rows(self, indices: Rows) -> np.ndarray:
        """Return the positions that `indices` select: by default, all."""
        rows = np.arange(len(self))
        if indices is not None and not (len(indices) and len(rows := rows[np.asarray(indices)])):
            raise InputError("`indices` selects no cells.")
        return rows

    def light_copy(self) -> AnnData:
        """Return an AnnData with every label but the registered fields, and the genes' counts, uncopied, in `X`."""
        obs = self.obs()
        notes = np.atleast_1d(self.data.uns.get("notes", [])).tolist()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*names are not unique")
            obs = obs[[key for key in obs if "_scvi_" not in str(key)]].copy()
            return AnnData(self._blocks["rna"].matrix, obs, self.rna.var.copy(), uns={"notes": notes})

    def digests(self, present: np.ndarray) -> np.ndarray:
        """Return each cell's digest as it would be with only the `present` features."""
        if (present >= self.present).all():
            return self.summary["digest"].to_numpy()
        salt = self._salt() * present
        return np.concatenate([(counts.astype(np.uint64) @ salt).view(np.int64) for _, counts in self.chunks()])

    def counts(self, rows: np.ndarray) -> sparse.csr_matrix:
        """Read the counts of `rows`, which may repeat and be in any order, as float32 with sorted indices."""
        return self._aligned([read_rows(block.matrix, rows) for block in self._blocks.values()])

    def chunks(
        self, rows: np.ndarray | None = None, size: int = CHUNK_SIZE
    ) -> Iterator[tuple[np.ndarray, sparse.csr_matrix]]:
        """Yield rows and their counts, a few at a time."""
        rows = np.arange(len(self)) if rows is None else rows
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            yield chunk, self.counts(chunk)

    def require_unchanged(self) -> None:
        """Refuse to go on if the data were normalised or subset in place since they were checked."""
        rows = np.linspace(0, len(self.summary) - 1, 32).astype(int)
        same_cells = len(self) == len(self.summary)
        if not (same_cells and np.allclose(self._depth(self.counts(rows)), self.summary["depth"].iloc[rows], 1e-9)):
            raise InputError(
                "The model's cells were changed in place after it was built. Keep the raw counts in a layer and set "
                "up with `layer`, or work on a copy. To score other cells, pass them as `adata`."
            )

    def _aligned(self, blocks: list[sparse.csr_matrix]) -> sparse.csr_matrix:
        parts = list(map(_align_columns, blocks, self._maps.values()))
        counts = parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
        counts.sum_duplicates()
        return rounded(counts)

    def _depth(self, counts: sparse.csr_matrix) -> np.ndarray:
        return counts @ (np.arange(counts.shape[1]) < self.n_genes).astype(float)

    def _salt(self) -> np.ndarray:
        return pd.util.hash_array(self.features.index.to_numpy(object))

    def _summarise(self) -> tuple[pd.DataFrame, np.ndarray]:
        parts = []
        salt = self._salt()
        checksums = np.zeros(len(self.features), np.uint64)
        for rows in np.array_split(np.arange(len(self)), -(-len(self) // CHUNK_SIZE)):
            counts = self._aligned([block.read_checked(rows) for block in self._blocks.values()])
            # The sum wraps round at 2^64. With fewer bits, cells of two large cohorts would match by chance.
            whole = counts.astype(np.uint64)
            digest = (whole @ salt).view(np.int64)
            checksums += whole.T @ pd.util.hash_array(rows + 1)
            parts.append((self._depth(counts), self._depth(counts.sign()), digest))
        columns = map(np.concatenate, zip(*parts, strict=True))
        summary = pd.DataFrame(dict(zip(["depth", "detected", "digest"], columns, strict=True)), index=self.names)
        if len(empty := self.names[summary["depth"] == 0]):
            raise InputError(
                f"{len(empty)} cells have no counts in the model's genes ({examples(empty)}). "
                "Remove them, for example with `scanpy.pp.filter_cells(adata, min_counts=1)` after choosing genes."
            )
        return summary, checksums.view(np.int64)

    def _absence(self, kind: str, listed: np.ndarray) -> tuple[pd.Index, int, str]:
        """Return a modality's missing features, the number of its features, and a phrase for where they are missing."""
        own = (self.features["modality"] == kind).to_numpy()
        zero = (own & listed & ~self.present).sum()
        where = self._blocks[kind].where + (f" ({zero} are zero in every cell, as after an outer join)" if zero else "")
        return self.features.index[own & ~self.present], own.sum(), where

    def _require_enough(self, listed: np.ndarray) -> None:
        for kind, block in self._blocks.items():
            missing, n, where = self._absence(kind, listed)
            if len(missing) > MAX_MISSING_FRACTION * n:
                raise InputError(
                    f"{where} has only {n - len(missing)} of the model's {n} features, and at least "
                    f"{1 - MAX_MISSING_FRACTION:.0%} are needed. It lacks {examples(missing)}, and its names begin "
                    f"with {examples(block.var.index)}. Use the same identifiers and species, or train on the genes "
                    "that both share."
                )

    def _notes(self, listed: np.ndarray) -> list[str]:
        notes = []
        for kind, mapping in self._maps.items():
            missing, n, where = self._absence(kind, listed)
            if len(missing):
                notes.append(
                    f"{len(missing)} of the model's {n} features are missing from {where}: {examples(missing)}. "
                    "They are held at their training mean, which pulls predictions towards the average."
                )
            if self._blocks[kind].has_decimals:
                notes.append(f"{self._blocks[kind].where} has decimals, as after SoupX. They are rounded.")
            if repeats := mapping.nnz - np.count_nonzero(mapping.getnnz(axis=0)):
                notes.append(f"{repeats} columns of {self._blocks[kind].where} repeat a gene, and are summed with it.")
        return notes


@dataclass
class _Block:
    """One modality's matrix, in memory or on disk, and what messages call it."""

    matrix: Any
    var: pd.DataFrame
    where: str
    has_decimals: bool = False

    def __post_init__(self) -> None:
        if self.matrix is None:
            raise InputError(f"{self.where} is empty. Name the layer of raw counts with `layer` (`--layer`).")
        if sparse.issparse(self.matrix):
            self.matrix = self.matrix.tocsr()

    def read_checked(self, rows: np.ndarray) -> sparse.csr_matrix:
        counts = read_rows(self.matrix, rows)
        self.has_decimals |= require_counts(counts, self.where)
        return counts


def _modality(data: MuData, name: str | None) -> AnnData:
    name = name or "rna"
    if name not in data.mod:
        raise InputError(f"The MuData has no modality {name!r}. Its modalities are {examples(data.mod, 10)}.")
    return data.mod[name]


def _rna_block(rna: AnnData, layer: str | None) -> _Block:
    if layer is None or layer in rna.layers:
        return _Block(rna.layers[layer], rna.var, f"`layers[{layer!r}]`") if layer else _Block(rna.X, rna.var, "`X`")
    raise InputError(f"The data have no layer {layer!r}. Put the raw counts there: `adata.layers[{layer!r}] = ...`.")


def _protein_block(data: AnnData | MuData, source: Source) -> _Block:
    if isinstance(data, MuData) and source.protein_modality:
        protein = _modality(data, source.protein_modality)
        if not protein.obs_names.equals(_modality(data, source.rna_modality).obs_names):
            raise InputError("The RNA and antibody modalities must hold the same cells in the same order. Subset both.")
        matrix = protein.X
        names = protein.var_names
        where = f"`X` of {source.protein_modality!r}"
    else:
        key = source.protein_obsm_key or source.protein_modality
        holder = _modality(data, source.rna_modality) if isinstance(data, MuData) else data
        table = holder.obsm.get(key)
        where = f"`obsm[{key!r}]`"
        if not isinstance(table, pd.DataFrame):
            raise InputError(
                f"The model needs antibody counts: {where} must be a DataFrame with a column per antibody."
            )
        matrix = table.to_numpy()
        names = table.columns
    return _Block(matrix, pd.DataFrame(index="protein:" + names.astype(str)), where)


def _in_order(column: pd.Series, names: pd.Index) -> pd.Series:
    return column if column.index.equals(names) else column.reindex(names)


def _own_features(var: pd.DataFrame, modality: str) -> pd.DataFrame:
    features = gene_identifiers(var).assign(modality=modality)
    return features[~features.index.duplicated()]


def _choose(features: pd.DataFrame, genes: list[str]) -> pd.DataFrame:
    if len(unknown := pd.Index(genes).difference(features.index)) or not genes:
        raise InputError(f"`genes` must name genes of the data, and has {examples(unknown) or 'none'}.")
    return features[features.index.isin(genes) | (features["modality"] != "rna")]


def _align(var: pd.DataFrame, features: pd.DataFrame, *, by_name: bool) -> sparse.csr_matrix:
    """Build the 0/1 matrix that takes the data's columns to the model's, summing those of one name."""
    if not by_name:
        return align_genes(var, features.drop(columns="modality"))
    (used,) = np.nonzero((position := features.index.get_indexer(var.index)) >= 0)
    return sparse.csr_matrix((np.ones(len(used), np.float32), (used, position[used])), (len(var), len(features)))


def _align_columns(counts: sparse.csr_matrix, mapping: sparse.csr_matrix) -> sparse.csr_matrix:
    if mapping.nnz != mapping.shape[1] or not mapping.getnnz(axis=0).all():
        return counts @ mapping
    # Each feature has one column, and picking is faster than multiplying.
    columns = mapping.tocsc().indices
    return counts if np.array_equal(columns, np.arange(counts.shape[1])) else counts[:, columns]
