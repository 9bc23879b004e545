"""Downloads, and the data sets that are made from them once."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import pandas as pd
import pooch
from anndata import AnnData

from unbraid._runtime._checks import InputError, require_column
from unbraid._runtime._output import scratch_folder, write_h5ad
from unbraid.io import read_cells

Folder: TypeAlias = str | os.PathLike[str] | None

HOSTS = {
    "scverse": "https://exampledata.scverse.org",
    "geo": "https://ftp.ncbi.nlm.nih.gov/geo",
    "ebi": "https://www.ebi.ac.uk/biostudies/files",
    "msigdb": "https://data.broadinstitute.org/gsea-msigdb/msigdb/release",
    "github": "https://raw.githubusercontent.com",
}
_RETRIES = 3


class Downloads:
    """The files of one data set, in the user's folder of data."""

    def __init__(self, folder: Folder) -> None:
        self.folder = Path(folder or os.environ.get("UNBRAID_DATA") or pooch.os_cache("unbraid")).expanduser()
        self.used: list[Path] = []

    def get(self, host: str, address: str, name: str | None = None) -> Path:
        """Download a file unless it is there."""
        url = f"{HOSTS[host]}/{address}"
        path = self.folder / (name or Path(address).name)
        # The hosts publish no checksums for these files. pooch keeps a file only once it is whole.
        files = pooch.Pooch(self.folder, "", {path.name: None}, {path.name: url}, retry_if_failed=_RETRIES)
        try:
            files.fetch(path.name, progressbar=sys.stderr.isatty())  # In a log, pooch writes a line.
        except OSError as error:
            self.used.clear()
            raise InputError(
                f"Could not download {url} ({error}). Try again, or save it yourself as {path}."
            ) from error
        self.used.append(path)
        return path

    def geo(self, name: str) -> Path:
        """Download a file of a GEO series or sample, whose name starts with the accession."""
        accession = name.split("_")[0]
        kind = "series" if accession.startswith("GSE") else "samples"
        part = "matrix" if "series_matrix" in name else "suppl"
        return self.get("geo", f"{kind}/{accession[:-3]}nnn/{accession}/{part}/{name}")


def prepared(name: str, folder: Folder, prepare: Callable[[Downloads], AnnData]) -> AnnData:
    """Read `<name>.h5ad` from the folder of data, after making it if it is not there."""
    downloads = Downloads(folder)
    path = downloads.folder / f"{name}.h5ad"
    if not path.exists():
        try:
            data = prepare(downloads)
        except (ValueError, KeyError, OSError, EOFError) as error:
            if not downloads.used:
                raise
            files = ", ".join(map(str, downloads.used))
            raise InputError(f"A download is not as expected: {error} Delete {files} to download anew.") from error
        with scratch_folder(downloads.folder) as scratch:
            write_h5ad(data, scratch / path.name, compression="gzip")
            (scratch / path.name).replace(path)
    return read_cells(path)


def columns(table: pd.DataFrame, **sources: str) -> pd.DataFrame:
    """Pick columns of a study's table, under the names that all the data sets use."""
    return pd.DataFrame({name: require_column(table, key, "It", complete=False) for name, key in sources.items()})
