"""Single-cell data in scverse's own formats."""

from os import PathLike
from pathlib import Path

import anndata
import mudata
from anndata import AnnData
from mudata import MuData

from unbraid._core._checks import InputError

SCVERSE_SUFFIXES = (".h5ad", ".h5mu", ".zarr")


def is_scverse(path: Path) -> bool:
    """Whether the path is for `read_cells`, by its extension or as a zarr store of any name."""
    return path.suffix.lower() in SCVERSE_SUFFIXES or any((path / name).is_file() for name in (".zgroup", "zarr.json"))


def read_cells(path: str | PathLike[str]) -> AnnData | MuData:
    """Read single-cell data into memory, as it was stored.

    Parameters
    ----------
    path
        An ``.h5ad`` or ``.h5mu`` file, or a zarr store of either kind.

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
    if path.is_dir():
        read = mudata.read_zarr if (path / "mod").is_dir() else anndata.read_zarr
    else:
        read = mudata.read_h5mu if path.suffix.lower() == ".h5mu" else anndata.read_h5ad
    try:
        cells = read(path)
    except MemoryError as error:
        raise InputError(
            f"{path.name} does not fit in memory. Save a subset of its cells, as a sparse matrix."
        ) from error
    except Exception as error:  # h5py, zarr and anndata each have their own errors for a foreign or damaged file.
        raise InputError(
            f"{path.name} cannot be opened ({error}). It may be damaged, not what its extension says, or from a "
            "newer anndata. Save or download it again."
        ) from error
    if 0 in cells.shape:
        raise InputError(f"{path.name} has {cells.n_obs} rows and {cells.n_vars} genes. Save the data again.")
    return cells
