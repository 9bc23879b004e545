"""Write results so that a failure leaves nothing behind and destroys nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pandas as pd

from unbraid._core._checks import InputError

_FORMULA_START = r"^(?=[=+\-@\t\r])"


@contextmanager
def output_folder(path: str | os.PathLike[str], *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch folder whose entries move to `path` if the block succeeds, and vanish if not.

    Enter it before long work, so that a folder in use is refused at once. With `overwrite`, entries
    of the same name are replaced, a file in one atomic step; other entries of `path` are left alone.
    """
    target = Path(path).resolve()

    def refuse_if_taken() -> None:
        if target.exists() and not target.is_dir():
            raise InputError(f"{path} is a file. Name a folder to write to.")
        if not overwrite and target.exists() and any(entry != scratch for entry in target.iterdir()):
            raise InputError(
                f"{path} already holds files. Name another folder, or ask to overwrite "
                "(`--overwrite`, or `overwrite=True` in Python)."
            )

    # The nearest folder that exists is on the target's file system, where a rename is atomic.
    home = next(folder for folder in (target, *target.parents) if folder.is_dir())
    scratch = home / f".unbraid-{uuid4().hex}"
    refuse_if_taken()
    scratch.mkdir()
    try:
        yield scratch
        refuse_if_taken()
        target.mkdir(parents=True, exist_ok=True)
        for entry in list(scratch.iterdir()):
            _move(entry, target / entry.name)
    finally:
        shutil.rmtree(scratch)


def _move(source: Path, destination: Path) -> None:
    if source.is_dir() and destination.is_dir():
        for entry in list(source.iterdir()):
            _move(entry, destination / entry.name)
    else:
        source.replace(destination)


def write_table(table: pd.DataFrame, path: str | os.PathLike[str], *, index: bool = False) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    table = table.reset_index() if index else table.copy()
    for name, column in table.items():
        if not pd.api.types.is_numeric_dtype(column):
            text = column.astype("string")
            is_number = pd.to_numeric(text, errors="coerce").notna()
            table[name] = text.where(is_number, text.str.replace(_FORMULA_START, "'", regex=True))
    table.columns = table.columns.astype(str).str.replace(_FORMULA_START, "'", regex=True)
    table.to_csv(path, index=False, float_format="%.7g")
