"""Data sets that scverse hosts. The addresses are those in the source of pertpy 1.4.0 and scvi-tools 1.5.3."""

import os
from pathlib import Path

import pooch
from anndata import AnnData

from unbraid._core._checks import InputError, require_column
from unbraid.io import read_cells

BASE_URL = "https://exampledata.scverse.org"


def kang(folder: str | os.PathLike[str] | None = None) -> AnnData:
    """Return PBMC of eight lupus patients, cultured with and without IFN-β (Kang et al. 2018, GEO GSE96583).

    Its control cells make a reference for BuDDI, and `condition` a target for StrastiveVI.

    Parameters
    ----------
    folder
        Where the file is kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts, with `cell_type`, `donor` and `condition` (`ctrl` or `stim`) in `obs`.
    """
    return _fetch("pertpy/kang_2018.h5ad", folder, cell_type="cell_type", donor="replicate", condition="label")


def heart_atlas(folder: str | os.PathLike[str] | None = None) -> AnnData:
    """Return scvi-tools' sample of the Heart Cell Atlas (heartcellatlas.org), without doublets and unassigned cells.

    It mixes cells and nuclei, which `obs["cell_source"]` tells apart. `folder` is as for :func:`kang`.

    Returns
    -------
    Raw counts, with `cell_type`, `donor` and `sex` in `obs`.
    """
    cells = _fetch("scvi-tools/hca_subsampled_20k.h5ad", folder, cell_type="cell_type", donor="donor", sex="gender")
    return cells[~cells.obs["cell_type"].isin(["doublets", "NotAssigned"])].copy()


def _fetch(address: str, folder: str | os.PathLike[str] | None, **columns: str) -> AnnData:
    """Download a file unless it is there, and copy its `columns` to the names that the tutorials use."""
    url = f"{BASE_URL}/{address}"
    path = Path(folder or os.environ.get("UNBRAID_DATA") or pooch.os_cache("unbraid")).expanduser() / Path(address).name
    try:
        # Neither source publishes a checksum for these files. pooch keeps a file only once it is whole.
        pooch.retrieve(url, known_hash=None, fname=path.name, path=path.parent, progressbar=True)
    except OSError as error:
        raise InputError(f"Could not download {url} ({error}). Try again, or save it yourself as {path}.") from error
    try:
        cells = read_cells(path)
        for name, key in columns.items():
            cells.obs[name] = require_column(cells.obs, key, path.name)
    except InputError as error:
        raise InputError(f"{error} Delete {path} to download it anew.") from error
    return cells
