"""Formats that are not read, each with the way to one that is."""

from pathlib import Path

from unbraid._runtime._checks import InputError

# By ending: what the format is, and the R that loads a file of it.
_LOADED_IN_R = {
    ".h5seurat": ("SeuratDisk's h5Seurat", "SeuratDisk::LoadH5Seurat({})"),
    ".qs": ("the R package qs", "qs::qread({})"),
    ".qs2": ("the R package qs2", "qs2::qs_read({})"),
    ".qdata": ("the R package qs2", "qs2::qd_read({})"),
    ".fst": ("the R package fst", "fst::read_fst({})"),
    ".feather": ("Arrow", "arrow::read_feather({})"),
    ".parquet": ("Parquet", "arrow::read_parquet({})"),
}


def refuse_unread(path: Path) -> None:
    """Stop at a format that is known and not read."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if ending in _LOADED_IN_R and path.exists():
        raise export_in_r(path, *_LOADED_IN_R[ending])
    if (path / "se.rds").is_file():
        load = "local({{x <- HDF5Array::loadHDF5SummarizedExperiment({}); assay(x) <- as(assay(x), 'dgCMatrix'); x}})"
        raise export_in_r(path, "HDF5Array", load)
    if ending == ".cloupe":
        raise InputError(f"{path.name} is for 10x's Loupe Browser alone. Give Cell Ranger's matrix folder or h5 file.")
    if ending in (".h5ad", ".h5mu", ".h5", ".loom") and path.suffix.lower() == ".gz":
        raise InputError(f"{path.name} is not read while it is gzipped. Unpack it, with `gunzip {path.name}`.")


def export_in_r(path: Path, name: str, load: str) -> InputError:
    """Make the error for the format `name`, which the R code `load` opens when given the path."""
    line = f"saveRDS({load.format(repr(path.as_posix()))}, 'exported.rds')"
    return InputError(f"{path.name} is in the format of {name}, which is not read. Export it in R, with `{line}`.")
