"""The one place where bytes become text."""

import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import chardet

from unbraid._runtime._checks import InputError
from unbraid._runtime._limits import require_memory
from unbraid.io._compressed import open_unpacked
from unbraid.io._notes import Notes

MAX_LINE_LENGTH = 50_000_000
USE_H5AD = "Keep fewer samples, or use h5ad."

# What spreadsheets write. Among all code pages, a few accents are too little to go by.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
_SAMPLE_BYTES = 30_000_000


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turn the errors of a missing or damaged file into one that names it."""
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}. Check the name and the folder.")
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path.name} is not text in one known encoding. Save it as 'CSV UTF-8'.") from error
    except (OSError, EOFError, KeyError, BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path.name} cannot be opened ({error}). It may be damaged, or not what its extension says. "
            "Save or download it again."
        ) from error


def read_lines(path: Path, notes: Notes, *, bytes_per_field: int = 0) -> Iterator[str]:
    """Stream the lines of a text file, compressed or not. A caller that will keep its fields says what each takes."""
    with opening(path), open_unpacked(path, USE_H5AD) as (content, size):
        sample = content.read(_SAMPLE_BYTES)
        n_fields = max(map(sample.count, b"\t,;")) * size / max(len(sample), 1)
        require_memory(bytes_per_field * n_fields, f"Reading {path.name}", USE_H5AD)
        encoding = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise InputError(f"{path.name} is not text. Unpack it, or save it as 'CSV UTF-8' or as xlsx.")
        if encoding == "Windows-1252":
            notes.warn(f"Read {path.name} as Western Windows text. If its accents look wrong, save it as 'CSV UTF-8'.")
        content.seek(0)
        # Only the start was seen, and UTF-8 includes ASCII.
        with io.TextIOWrapper(content, encoding.replace("ascii", "utf-8")) as text:
            while line := text.readline(MAX_LINE_LENGTH):
                if len(line) == MAX_LINE_LENGTH:
                    raise InputError(f"{path.name} has a line of over {MAX_LINE_LENGTH:,} characters. {USE_H5AD}")
                yield line
