"""Single-cell data in scverse's own formats."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import anndata
import anndata.abc
import h5py
import mudata
import zarr
from anndata import AnnData
from anndata.io import read_elem, sparse_dataset
from mudata import MuData

from unbraid._runtime._checks import InputError
from unbraid._runtime._limits import require_memory
from unbraid.io._notes import repeats_allowed

SCVERSE_SUFFIXES = (".h5ad", ".h5mu", ".zarr")
LARGE_BYTES = 500_000_000
_ANNOTATIONS = ("obs", "var", "obsm", "varm", "obsp", "uns")


def is_scverse(path: Path) -> bool:
    """Whether the path is for `read_stored`, by its extension or as a zarr store of any name."""
    return path.suffix.lower() in SCVERSE_SUFFIXES or any((path / name).is_file() for name in (".zgroup", "zarr.json"))


@contextmanager
def library_errors(path: Path) -> Iterator[None]:
    """Name the file in the errors of h5py, zarr, anndata and rdata, which each have their own for a damaged one."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path.name} cannot be opened ({error}). It may be damaged, not what its extension says, or from a "
            "newer program. Save or download it again."
        ) from error


def read_stored(path: Path, backed: bool | str) -> tuple[AnnData | MuData, Any]:
    """Return the data as they were stored, and their `raw`, if any, as something with `X` and `var`."""
    if not path.exists():
        raise InputError(f"There is no file {str(path)!r}. Check the name and the folder.")
    with library_errors(path), repeats_allowed():
        # An HDF5 file stays open for as long as a matrix in it is in use.
        store: Any = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path, "r")
        size, is_modal = unpacked_size(store), "mod" in store
        # Before anndata 0.7, `obs` was one array, which only the whole reader knows.
        is_old = not is_modal and not isinstance(store["obs"], h5py.Group | zarr.Group)
        if not is_old and (size > LARGE_BYTES if backed == "auto" else backed):
            if not is_modal:
                return _on_disk(store, path.name), _raw_on_disk(store)
            modalities = {name: _on_disk(store["mod"][name], path.name) for name in store["mod"]}
            shared = {key: read_elem(store[key]) for key in ("obs", "obsm", "obsp") if key in store}
            return MuData(modalities, **shared), None
        require_memory(size, f"Reading {path.name}", "Leave the counts on disk, with `backed=True`.")
        if is_modal:
            return (mudata.read_zarr if path.is_dir() else mudata.read_h5mu)(path), None
        cells = (anndata.read_zarr if path.is_dir() else anndata.read_h5ad)(path)
        return cells, cells.raw


def streamable(matrix: Any, name: str) -> Any:
    """Load a matrix that is on disk by gene, since reading any cell of it means reading them all."""
    if not isinstance(matrix, anndata.abc.CSCDataset):
        return matrix
    remedy = "It is stored by gene (CSC). Save it after `adata.X = adata.X.tocsr()`, so that it can stream."
    require_memory(2 * unpacked_size(matrix.group), f"Reading {name}", remedy)
    return matrix.to_memory().tocsr()


def _lazy(element: Any) -> Any:
    return sparse_dataset(element) if isinstance(element, h5py.Group | zarr.Group) else element


def _raw_on_disk(store: Any) -> Any:
    if not isinstance(raw := store.get("raw"), h5py.Group | zarr.Group) or "X" not in raw:
        return None
    return SimpleNamespace(X=_lazy(raw["X"]), var=read_elem(raw["var"]))


def unpacked_size(element: Any) -> int:
    """Count the bytes that an array or group takes once it is unpacked."""
    if isinstance(element, h5py.Group | zarr.Group):
        return sum(unpacked_size(element[key]) for key in element)
    return math.prod(element.shape or ()) * element.dtype.itemsize


def _on_disk(group: Any, name: str) -> AnnData:
    keys = [key for key in _ANNOTATIONS if key in group]
    require_memory(
        sum(unpacked_size(group[key]) for key in keys),
        f"Reading the annotations of {name}",
        "Save it without its graphs.",
    )
    return AnnData(
        streamable(_lazy(group["X"]), name) if "X" in group else None,
        layers={key: streamable(_lazy(group["layers"][key]), name) for key in group.get("layers", ())},
        **{key: read_elem(group[key]) for key in keys},
    )
