"""Single-cell data in scverse's own formats."""

import math
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import anndata
import h5py
import mudata
import zarr
from anndata import AnnData
from anndata.io import read_elem, sparse_dataset
from mudata import MuData

from unbraid._core._checks import InputError
from unbraid._core._limits import require_memory

SCVERSE_SUFFIXES = (".h5ad", ".h5mu", ".zarr")
LARGE_BYTES = 500_000_000
_ANNOTATIONS = ("obs", "var", "obsm", "varm", "obsp", "uns")


def is_scverse(path: Path) -> bool:
    """Whether the path is for `read_cells`, by its extension or as a zarr store of any name."""
    return path.suffix.lower() in SCVERSE_SUFFIXES or any((path / name).is_file() for name in (".zgroup", "zarr.json"))


def read_cells(path: str | PathLike[str], *, backed: bool | Literal["auto"] = False) -> AnnData | MuData:
    """Read single-cell data as it was stored.

    Parameters
    ----------
    path
        An ``.h5ad`` or ``.h5mu`` file, or a zarr store of either kind.
    backed
        Leave `X` and the layers on disk, from where both models can read them, and skip `raw`. A matrix that is
        stored by gene (CSC) is loaded all the same. ``"auto"`` does this for data of over 500 MB.

    Returns
    -------
    Cells × genes. A file with several modalities gives a :class:`~mudata.MuData`.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"There is no file {str(path)!r}. Check the name and the folder.")
    if not is_scverse(path):
        raise InputError(
            f"{path.name} is not an h5ad, h5mu or zarr file. Convert Seurat and SingleCellExperiment objects with "
            "anndataR or zellkonverter. Open 10x, loom and text files with scanpy, and save them with `write_h5ad`."
        )
    try:
        cells = _read(path, backed)
    except InputError:
        raise
    except Exception as error:  # h5py, zarr and anndata each have their own errors for a foreign or damaged file.
        raise InputError(
            f"{path.name} cannot be opened ({error}). It may be damaged, not what its extension says, or from a "
            "newer anndata. Save or download it again."
        ) from error
    if 0 in cells.shape:
        raise InputError(f"{path.name} has {cells.n_obs} rows and {cells.n_vars} genes. Save the data again.")
    return cells


def _read(path: Path, backed: bool | str) -> AnnData | MuData:
    # An HDF5 file stays open for as long as a matrix in it is in use.
    store: Any = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path, "r")
    size, is_modal = _size(store), "mod" in store
    if size > LARGE_BYTES if backed == "auto" else backed:
        if not is_modal:
            return _on_disk(store, path.name)
        modalities = {name: _on_disk(store["mod"][name], path.name) for name in store["mod"]}
        return MuData(modalities, **{key: read_elem(store[key]) for key in ("obs", "obsm", "obsp") if key in store})
    require_memory(size, f"Reading {path.name}", "Leave the counts on disk, with `backed=True`.")
    if path.is_dir():
        return (mudata.read_zarr if is_modal else anndata.read_zarr)(path)
    return (mudata.read_h5mu if is_modal else anndata.read_h5ad)(path)


def _size(element: Any) -> int:
    """Count the bytes that an array or group takes once it is unpacked."""
    if isinstance(element, h5py.Group | zarr.Group):
        return sum(_size(element[key]) for key in element)
    return math.prod(element.shape or ()) * element.dtype.itemsize


def _on_disk(group: Any, name: str) -> AnnData:
    def matrix(element: Any) -> Any:
        if element.attrs.get("encoding-type") == "csc_matrix":
            remedy = "It is stored by gene (CSC). Save it after `adata.X = adata.X.tocsr()`, so that it can stream."
            require_memory(2 * _size(element), f"Reading {name}", remedy)
            return read_elem(element).tocsr()
        return sparse_dataset(element) if isinstance(element, h5py.Group | zarr.Group) else element

    keys = [key for key in _ANNOTATIONS if key in group]
    require_memory(
        sum(_size(group[key]) for key in keys), f"Reading the annotations of {name}", "Save it without its graphs."
    )
    return AnnData(
        matrix(group["X"]) if "X" in group else None,
        layers={key: matrix(group["layers"][key]) for key in group.get("layers", ())},
        **{key: read_elem(group[key]) for key in keys},
    )
