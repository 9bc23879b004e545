"""Write results so that a failure leaves nothing behind, and nothing of the user's is replaced."""

import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd

from unbraid._runtime._checks import InputError, examples

StrPath = str | os.PathLike[str]

RECORD = ".unbraid.json"

_PROPORTIONS = "proportions.csv proportions_rna.csv proportion_intervals.csv state_proportions.csv"
_SAMPLES = f"{_PROPORTIONS} factors.csv fit.csv sample_quality.csv results.h5ad"
_CELLS = "cells.h5ad donors.csv donors_by_cell_type.csv"
_STUDY = "report.html model/model.safetensors dropped_genes.csv cell_types.csv pathways.csv"
_COMPARISONS = "responses.csv composition.csv bulk_changes.csv patients.csv outcomes.csv"
_DECONVOLVE = f"{_SAMPLES} {_STUDY} {_COMPARISONS} unknown_markers.csv cell_type_expression.h5ad"
_FINDINGS = "genes.csv abundance.csv states.csv subtypes.csv subtype_genes.csv programmes.csv modules.csv"
_CHECKS = "evaluation.json confounders.csv ambient.csv responses.csv donors_out_of_fold.csv"
_ISOLATE = f"{_CELLS} {_STUDY} {_FINDINGS} {_CHECKS}"
_DEMO_INPUTS = "counts.tsv samples.csv true_proportions.csv true_log2fc.csv reference.h5ad"
RESULT_FILES = {
    "deconvolve": _DECONVOLVE.split(),
    "isolate": _ISOLATE.split(),
    "predict": f"{_SAMPLES} {_CELLS} report.html patients.csv missing_genes.csv evaluation.json cell_types.csv".split(),
    "demo": [
        *_DECONVOLVE.split(),
        *(f"input/{name}" for name in _DEMO_INPUTS.split()),
        *(f"isolate/{name}" for name in ["atlas.h5ad", *_ISOLATE.split()]),
    ],
}
"""What each command may write, so that a file in the way is found before the work starts."""

_SCRATCH = re.compile(r"\.unbraid-[0-9a-f]{32}")
_FORMULA_START = r"^(?=[=+\-@\t\r])"


@contextmanager
def output_folder(
    path: StrPath,
    command: str,
    *,
    overwrite: bool = False,
    inputs: Iterable[StrPath | None] = (),
    checkpoints: StrPath | None = None,
) -> Iterator[Path]:
    """Yield a scratch folder whose files become the results in `path` if the block succeeds, and vanish if not.

    Enter it before long work. A record lists the results with their checksums. With `overwrite`, the files of the
    earlier record are replaced or removed, all of them. Any other file is left alone, and refused if it is in the way.
    """
    target = real_path(path)
    inputs = list(inputs)
    require_empty(path, overwrite, checkpoints)
    earlier_command, earlier = _read_record(target)
    if command == "predict" and earlier_command not in (None, command):
        raise InputError(
            f"{path} holds the results of `unbraid {earlier_command}`. Write predictions to another folder."
        )
    require_replaceable(target, RESULT_FILES[command], earlier, inputs)
    if (target / RECORD).is_dir():
        raise InputError(f"{target / RECORD} is a folder, where the list of results must go. Move it away.")
    with scratch_folder(target) as scratch:
        yield scratch
        (scratch / RECORD).unlink(missing_ok=True)
        written = checksums(scratch)
        _write_record(scratch / RECORD, command, written)
        with kept_on_failure(scratch):
            require_replaceable(target, [name for name, _ in written], earlier, inputs)
            # A run that is killed among the moves must leave a record of both runs' files.
            target.mkdir(parents=True, exist_ok=True)
            # Renamed into place like every result: to write there would follow a link to a file of the user's.
            interim = scratch / f"{RECORD}.interim"
            _write_record(interim, command, earlier | written)
            interim.replace(target / RECORD)
            move_in(scratch, target, earlier)


def real_path(path: StrPath) -> Path:
    """Return the absolute path, with its links followed. Refuse a loop of links."""
    real = Path(os.path.realpath(Path(path).expanduser()))
    if any(map(os.path.islink, (real, *real.parents))):
        raise InputError(f"{path} leads to a link that points back to itself. Mend the link, or name another path.")
    return real


def require_empty(path: StrPath, overwrite: bool, checkpoints: StrPath | None = None) -> None:
    """Refuse a folder that holds files, unless `overwrite`. Checkpoints and the scratch of killed runs do not count."""
    target = real_path(path)
    if target.exists() and not target.is_dir():
        raise InputError(f"{path} is a file. Name a folder to write to.")
    resumed = None if checkpoints is None else real_path(checkpoints)
    for folder, folders, files in () if overwrite else os.walk(target):
        folders[:] = [name for name in folders if not _SCRATCH.fullmatch(name)]
        resumable = resumed is not None and Path(folder).is_relative_to(resumed)
        if any(name != RECORD and not (resumable and name.endswith((".ckpt", ".partial"))) for name in files):
            raise InputError(
                f"{path} already holds files. Name another folder, or ask to overwrite "
                "(`--overwrite`, or `overwrite=True` in Python)."
            )


def require_replaceable(
    target: Path, names: Iterable[str], earlier: Collection[tuple[str, str]], inputs: Iterable[StrPath | None] = ()
) -> None:
    """Refuse unless `names` can be written, and the `earlier` (name, checksum) removed, with no loss to the user."""
    names = {*names, *(name for name, _ in earlier)}
    taken = sorted(name for name in names if os.path.lexists(target / name))
    for source in (real_path(source) for source in inputs if source is not None):
        # The results may lie in a subfolder of an input folder, but an input among the results must stay.
        holds_results = source in target.parents
        for name in taken:
            file = real_path(target / name)
            if (
                source.exists()
                and file.exists()
                and not holds_results
                and (source in file.parents or file.samefile(source))
            ):
                raise InputError(f"{target / name} is an input, and would be replaced. Write to another folder.")
    foreign = [
        name for name in taken if not (target / name).is_file() or (name, checksum(target / name)) not in earlier
    ]
    folders = {target / folder for name in names for folder in Path(name).parents} | set(target.parents)
    foreign += [folder.name for folder in folders if os.path.lexists(folder) and not folder.is_dir()]
    if foreign:
        raise InputError(
            f"{target} holds {examples(foreign, 20)}, which unbraid has no record of writing as they are now. They may "
            "be your own, edited since, or from unbraid 0.1.0, so they are not replaced. Move them, or write to "
            "another folder."
        )


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary folder on the file system of `target`, from where a rename is atomic."""
    home = next(folder for folder in (target, *target.parents) if folder.is_dir())
    (scratch := home / f".unbraid-{uuid4().hex}").mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def kept_on_failure(scratch: Path) -> Iterator[None]:
    """Keep finished results under a visible name if they cannot take their place."""
    try:
        yield
    except BaseException as error:
        kept = scratch.rename(scratch.with_name(f"unbraid-results-{scratch.name[-8:]}"))
        if not isinstance(error, InputError | OSError):
            raise
        raise InputError(f"{error} The finished results are kept in {kept}.") from error


def move_in(scratch: Path, target: Path, earlier: Collection[tuple[str, str]] = ()) -> None:
    """Move the files of `scratch` to `target`, each in one atomic step, and remove the `earlier` ones that are left."""
    names = _files(scratch)
    for name in {name for name, _ in earlier}.difference(names):
        (target / name).unlink(missing_ok=True)
        with suppress(OSError):  # Its folder goes too, if that is now empty.
            if (target / name).parent != target:
                (target / name).parent.rmdir()
    for name in sorted(names, key=lambda name: name == RECORD):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(target / name)


def checksum(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path) -> set[tuple[str, str]]:
    """Return the name and checksum of each file in a folder."""
    return {(name, checksum(folder / name)) for name in _files(folder)}


def _files(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _read_record(folder: Path) -> tuple[str | None, set[tuple[str, str]]]:
    """Return the command and its files. A record that is damaged, or points outside the folder, vouches for none."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        inside = [entry for entry in record["files"] if folder in real_path(folder / entry[0]).parents]
        return record["command"], {(name, digest) for name, digest in inside}
    except (OSError, ValueError, KeyError, TypeError):
        return None, set()


def _write_record(path: Path, command: str, files: Collection[tuple[str, str]]) -> None:
    path.write_text(json.dumps({"command": command, "files": sorted(files)}, indent=1), encoding="utf-8")


def write_table(table: pd.DataFrame, path: StrPath, *, index: bool = False, append: bool = False) -> None:
    """Write a CSV file, or `append` rows. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    table = table.reset_index() if index else table.copy()
    for name, column in table.items():
        if not pd.api.types.is_numeric_dtype(column):
            table[name] = _as_safe_text(column)
        elif column.dtype.kind == "f" and ((column % 1 == 0) & (column.abs() < 2**53) | column.isna()).all():
            table[name] = column.astype("Int64")  # Numbers of reads have more than seven digits.
        elif column.dtype.kind == "f":
            # Three times as fast as the `float_format` of `to_csv`.
            text = [f"{value:.7g}" for value in column.to_numpy(float, na_value=float("nan")).tolist()]
            table[name] = pd.Series(text, column.index, dtype=object).where(column.notna())
    table.columns = table.columns.astype(str).str.replace(_FORMULA_START, "'", regex=True)
    header = not (append and Path(path).exists())
    table.to_csv(path, mode="w" if header else "a", header=header, index=False)


def _as_safe_text(column: pd.Series) -> pd.Categorical:
    """Put an apostrophe before each formula. A long table repeats its names, so each is looked at once."""
    codes, distinct = column.factorize()
    text = pd.Series(distinct).astype("string")
    is_number = pd.to_numeric(text, errors="coerce").notna()
    safe = text.where(is_number, text.str.replace(_FORMULA_START, "'", regex=True))
    return pd.Categorical(safe).take(codes, allow_fill=True)


class _ForgivingFile(io.BufferedRandom):
    """Keeps the first failed write from HDF5, which cannot close a file after one and crashes the process."""

    error: OSError | None = None

    def __fspath__(self) -> str:
        """Let mudata, which gives this object to h5py, also open the file by name to write its header."""
        return os.fspath(self.name)

    def _attempt(self, method: str, *args: Any) -> Any:
        try:
            return 0 if self.error else getattr(super(), method)(*args)
        except OSError as error:
            self.error = error
            return 0

    def write(self, data: Any) -> int:
        return self._attempt("write", data)

    def seek(self, *args: Any) -> int:
        return self._attempt("seek", *args)

    def truncate(self, *args: Any) -> int:
        return self._attempt("truncate", *args)

    def flush(self) -> None:
        self._attempt("flush")


@contextmanager
def _file_for_hdf5(path: StrPath) -> Iterator[_ForgivingFile]:
    """Open a new file, and raise its first failed write once HDF5 has closed it."""
    with _ForgivingFile(io.FileIO(path, "w+")) as file:
        try:
            yield file
        finally:
            if file.error:
                raise file.error


def write_h5ad(
    adata: Any,
    path: StrPath,
    *,
    as_dense: str | Iterable[str] = (),
    convert_strings_to_categoricals: bool = True,
    **dataset_kwargs: Any,
) -> None:
    """Write an AnnData, with the options of its own `write`. A full disk or a limit on file size raises `OSError`."""
    import h5py
    from anndata.io import read_elem, write_elem

    if convert_strings_to_categoricals:
        adata.strings_to_categoricals()
    with _file_for_hdf5(path) as file, h5py.File(file, "w") as store:
        write_elem(store, "/", adata, dataset_kwargs=dataset_kwargs)
        for name in [as_dense] if isinstance(as_dense, str) else as_dense:
            key = name.replace(".", "/")
            if isinstance(store[key], h5py.Group):
                write_elem(store, key, read_elem(store[key]).toarray(), dataset_kwargs=dataset_kwargs)


def write_h5mu(mdata: Any, path: StrPath, **dataset_kwargs: Any) -> None:
    """Write a MuData. A full disk or a limit on file size raises `OSError`."""
    import mudata

    with _file_for_hdf5(path) as file:
        mudata.write_h5mu(file, mdata, **dataset_kwargs)


def write_h5ad_blocks(blocks: Iterable[Any], path: StrPath) -> None:
    """Write AnnDatas with the same genes and dense `X` and layers as one, with a single block in memory at a time."""
    import h5py
    from anndata.io import write_elem

    with _file_for_hdf5(path) as file, h5py.File(file, "w") as store:
        rows: list[pd.DataFrame] = []
        for block in blocks:
            if not rows:
                layout = {"maxshape": (None, block.n_vars), "chunks": (1, block.n_vars)}
                write_elem(store, "/", block[:0].copy())
            # From anndata 0.13, `X` is also the layer None.
            layers = [(store["layers"], key, block.layers[key]) for key in block.layers if key is not None]
            for group, name, values in [(store, "X", block.X), *layers]:
                if rows:
                    group[name].resize(len(group[name]) + block.n_obs, axis=0)
                    group[name][-block.n_obs :] = values
                else:
                    write_elem(group, name, values, dataset_kwargs=layout)
            rows.append(block.obs)
            if file.error:
                return
        obs = pd.concat(rows)
        write_elem(store, "obs", obs.astype(dict.fromkeys(block.obs.select_dtypes(exclude="number"), "category")))
