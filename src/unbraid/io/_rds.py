"""Seurat and SingleCellExperiment objects, as the library rdata unpacks them."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rdata
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples
from unbraid.io._notes import Notes


def read_rds(path: Path, notes: Notes) -> AnnData:
    """Read the matrices of an object as layers, with its counts, or else the first of them, as `X`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor|Unknown encoding|Unknown file type|Wrong extension")
        stored = rdata.read_rds(path)
    if hasattr(stored, "meta.data") and hasattr(stored, "assays"):
        matrices, obs, var = _seurat(vars(stored), notes)
    elif hasattr(stored, "colData"):
        matrices, obs, var = _experiment(stored)
    elif hasattr(stored, "Dimnames") or hasattr(stored, "coords"):
        genes, cells = _dimnames(stored)
        matrices, obs, var = {"counts": _matrix(stored)}, pd.DataFrame(index=cells), pd.DataFrame(index=genes)
    else:
        raise InputError(
            f"{path.name} holds no Seurat object, SingleCellExperiment or matrix. Save one with `saveRDS`."
        )
    if not matrices:
        raise InputError(f"{path.name} holds no counts. If they are kept on disk, load them and save it again.")
    return AnnData(matrices.get("counts", next(iter(matrices.values()))), _plain(obs), _plain(var), layers=matrices)


def _seurat(slots: dict[str, Any], notes: Notes) -> tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]:
    # The active assay is often SCT or integrated, whose values are corrected.
    name = next(name for name in ("RNA", "Spatial", slots["active.assay"][0]) if name in slots["assays"])
    if others := [other for other in slots["assays"] if other != name]:
        notes.append(f"Read the assay {str(name)!r}, and not {examples(others)}.")
    assay, obs = slots["assays"][name], _plain(slots["meta.data"])
    if "ident" not in obs:
        obs["ident"] = slots["active.ident"]
    if not hasattr(assay, "layers"):  # Before Seurat 5.
        filled = {key: getattr(assay, key) for key in ("counts", "data") if 0 not in _matrix(getattr(assay, key)).shape}
        genes, cells = _dimnames(next(iter(filled.values())))
        return {key: _matrix(value) for key, value in filled.items()}, obs.loc[cells], pd.DataFrame(index=genes)
    # A layer has some of the cells and genes, and one that was split by sample is `counts.1`, `counts.2` and so on.
    (genes, parts), (cells, _) = _dimnames(assay.features), _dimnames(assay.cells)
    matrices: dict[str, Any] = {}
    for column, part in enumerate(parts):
        if (key := part.split(".")[0]) in ("counts", "data"):
            block = sparse.coo_matrix(_matrix(assay.layers[part]))
            rows, columns = (np.flatnonzero(has.to_numpy()[:, column]) for has in (assay.cells, assay.features))
            whole = sparse.csr_matrix((block.data, (rows[block.row], columns[block.col])), (len(cells), len(genes)))
            if key in matrices and matrices[key][rows].nnz:
                raise InputError(f"The layers {examples(parts, 10)} share cells. Keep one layer of counts.")
            matrices[key] = matrices[key] + whole if key in matrices else whole
    return matrices, obs.loc[cells], pd.DataFrame(index=genes)


def _experiment(stored: Any) -> tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]:
    assays = stored.assays.data.listData
    assays = assays if isinstance(assays, dict) else {"counts": assays[0]}
    if (ranges := getattr(stored, "rowRanges", None)) is None:
        genes, described = stored.NAMES, stored.elementMetadata
    else:
        genes, described = getattr(ranges, "partitioning", None) or ranges.ranges, ranges.elementMetadata
        genes = genes.NAMES
    if isinstance(genes, str):  # R's NULL.
        raise InputError("The object's genes have no names. Set its `rownames`, and save it again.")
    in_memory = {key: value for key, value in assays.items() if hasattr(value, "p") or hasattr(value, "shape")}
    obs = _columns(stored.colData, stored.colData.rownames)
    return {str(key): _matrix(value) for key, value in in_memory.items()}, obs, _columns(described, genes)


def _columns(frame: Any, names: Any) -> pd.DataFrame:
    columns = {key: value for key, value in dict(frame.listData).items() if getattr(value, "ndim", 0) == 1}
    index = pd.RangeIndex(frame.nrows[0]) if isinstance(names, str) else names
    return pd.DataFrame({key: pd.Series(value).array for key, value in columns.items()}, index)


def _matrix(stored: Any) -> sparse.csr_matrix:
    """Turn R's genes × cells into cells × genes."""
    if not hasattr(stored, "Dim"):
        return sparse.csr_matrix(np.asarray(stored, np.float32).T)
    if (kind := getattr(stored, "class")[0]) != "dgCMatrix":
        raise InputError(f"A matrix of the class {str(kind)!r} is not read. Convert it with `as(x, 'CsparseMatrix')`.")
    return sparse.csr_matrix((stored.x.astype(np.float32), stored.i, stored.p), tuple(stored.Dim[::-1]))


def _dimnames(stored: Any) -> list[list[str]]:
    names = stored.Dimnames if hasattr(stored, "Dimnames") else [stored.coords[axis].values for axis in stored.dims]
    return [list(map(str, axis)) for axis in (names.values() if isinstance(names, dict) else names)]


def _plain(frame: pd.DataFrame) -> pd.DataFrame:
    """Use the types that an h5ad can hold: numbers with NaN, and categories of text."""
    plain = pd.DataFrame(index=pd.Index(list(map(str, frame.index))))
    for key, column in frame.items():
        if column.dtype.kind in "iuf":
            plain[str(key)] = column.to_numpy(float, na_value=np.nan) if column.hasnans else np.array(column.tolist())
        else:
            plain[str(key)] = pd.Categorical([None if pd.isna(label) else str(label) for label in column])
    return plain
