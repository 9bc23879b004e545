"""The one place where files are unpacked, once it is known that what comes out can be held."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from unbraid._runtime._checks import InputError
from unbraid._runtime._limits import require_memory

MAX_RATIO = 500
"""gzip shrinks one repeated byte 1,000-fold, and counts of which 99% are zero about 200-fold."""
FREE_BYTES = 250_000_000
"""What a file of any size may unpack to."""

_CHUNK_BYTES = 2**24
_UNPACKERS: dict[bytes, Callable[..., Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_MAX_LAYERS = 2  # GEO gzips R's files, which R has compressed already.


@contextmanager
def open_unpacked(path: Path, remedy: str, copies: int = 1) -> Iterator[tuple[IO[bytes], int]]:
    """Open a file that may be compressed by gzip, bzip2 or xz, whatever its name. Give its unpacked size too.

    It is refused, with the `remedy`, unless that many `copies` of its content fit in memory. No format states its
    unpacked size reliably, so the file is first unpacked without keeping anything.
    """
    work = f"Reading {path.name}"
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        content: Any = file
        for _ in range(_MAX_LAYERS):
            if unpack := _unpacker(content):
                content = stack.enter_context(unpack(content))
        if content is file:
            size = path.stat().st_size
            require_memory(copies * size, work, remedy)
            yield file, size
            return
        while content.read(_CHUNK_BYTES):
            require_plausible_size(path, content.tell(), file.tell())
            require_memory(copies * content.tell(), work, remedy)
        size = content.tell()
        content.seek(0)
        yield io.BufferedReader(content), size


def require_plausible_size(path: Path, unpacked: int, packed: int) -> None:
    """Refuse content that was compressed further than measurements can be."""
    if unpacked > max(FREE_BYTES, MAX_RATIO * packed):
        raise InputError(
            f"{path.name} unpacks to over {MAX_RATIO} times its size, as only one value repeated without end does. "
            "Check that it is the right file. If it is, save it without compression."
        )


def _unpacker(content: IO[bytes]) -> Callable[..., Any] | None:
    start = content.read(8)
    content.seek(0)
    return next((unpack for mark, unpack in _UNPACKERS.items() if re.match(mark, start)), None)
