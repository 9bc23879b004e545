"""A file of R's to a tree of values, by the library rdata.

The format is described in "R Internals", section 1.8, and defined by R's `src/main/serialize.c`.
"""

import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rdata.parser import RData, RObject, RObjectInfo, RObjectType, parse_data
from rdata.parser._xdr import ParserXDR

from unbraid._runtime._checks import InputError
from unbraid.io._compressed import open_unpacked
from unbraid.io._unread import export_in_r
from unbraid.io.r._values import RValue

_TOO_LARGE = "In R, keep fewer cells or only the counts, as Seurat's `DietSeurat` does, and save the object again."
_ZSTD = b"\x28\xb5\x2f\xfd"
_MAX_DEPTH = 50_000  # R's lists of pairs nest one level for each item.

_HAS_ATTRIBUTES = 1 << 9
_INTEGER = struct.Struct(">i")
# Kinds of environment that rdata lacks, and one that it has with the same layout.
_SAME_LAYOUT = {
    247: RObjectType.NAMESPACE.value,  # A persistent name
    248: RObjectType.NAMESPACE.value,  # A package
    250: RObjectType.GLOBALENV.value,  # The base namespace
    252: RObjectType.GLOBALENV.value,  # An unbound value
}
_CALLS = {RObjectType.LANG.value, RObjectType.LIST.value}
_CALLS_WITH_ATTRIBUTES = {RObjectType.ATTRLANG.value, RObjectType.ATTRLIST.value}


def read_objects(path: Path) -> dict[str, RValue]:
    """Return the objects of an `.RData` file by name, or the one of an `.rds` file under the name ``""``."""
    # At the peak, a matrix is held as it was stored and as it is returned.
    with open_unpacked(path, _TOO_LARGE, copies=2) as (content, _), _deep_recursion():
        start = content.read(7)
        header = re.match(rb"(RD[ABX][23]\r?\n)?([ABX])[\r\n]", start)
        if start.startswith(_ZSTD):
            raise export_in_r(path, "zstd", "readRDS({})" if ".rds" in path.name.lower() else "get(load({}))")
        if header is None:
            raise InputError(
                f"{path.name} was not written by R's `saveRDS` or `save`. Check that it is the right file."
            )
        if header[2] == b"X":
            content.seek(header.end())
            parsed = _Parser(content).parse_all()
        else:
            parsed = _parse_text(start + content.read(), is_workspace=bool(header[1]))
    root = RValue(parsed.object)
    return root.items if header[1] else {"": root}


def _parse_text(content: bytes, *, is_workspace: bool) -> RData:
    return parse_data(content, expand_altrep=False, extension=".rda" if is_workspace else ".rds")


@contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _MAX_DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class _Parser(ParserXDR):
    """rdata's parser, reading from a stream, and passing over what it would stop at.

    Real objects carry compiled functions, their environments and raw bytes beside the data. None of that is needed.
    """

    def __init__(self, content: IO[bytes]) -> None:
        super().__init__(memoryview(b""), expand_altrep=False, altrep_constructor_dict={})
        self.file: Any = content
        self._put_back: list[int] = []
        self._texts: dict[tuple[int, bytes | None], RObject] = {}

    def parse_int(self) -> int:
        return self._put_back.pop() if self._put_back else _INTEGER.unpack(self.file.read(4))[0]

    def parse_R_object(self, reference_list: list[RObject] | None = None, *_: Any, **__: Any) -> RObject:
        references = [] if reference_list is None else reference_list
        flags = self.parse_int()
        kind = flags & 0xFF
        if kind == RObjectType.CHAR.value:
            return self._text(flags)
        if kind in (RObjectType.RAW.value, RObjectType.WEAKREF.value):
            skipped = _bare(RObjectType(kind))
            if kind == RObjectType.RAW.value:
                self.file.read(self._length())
            else:
                references.append(skipped)
            if flags & _HAS_ATTRIBUTES:
                self.parse_R_object(references)
            return skipped
        self._put_back.append(_SAME_LAYOUT.get(flags, flags))
        return super().parse_R_object(references)

    def _text(self, flags: int) -> RObject:
        """Keep each distinct string once: a Seurat object lists its barcodes a dozen times."""
        length = self.parse_int()
        key = (flags, None if length < 0 else self.file.read(length))
        if key not in self._texts:
            self._texts[key] = _bare(RObjectType.CHAR, key[1], flags >> 12)
        return self._texts[key]

    def _length(self) -> int:
        length = self.parse_int()
        return struct.unpack(">Q", self.file.read(8))[0] if length == -1 else length

    def _parse_array(self, dtype: Any) -> Any:
        return self._parse_array_values(dtype, self._length())

    def _parse_bytecode(self, reference_list: Any, *_: Any, **__: Any) -> Any:
        self.parse_int()  # The number of parts that recur.
        self._skip_code(reference_list)

    def _skip_code(self, references: list[RObject]) -> None:
        self.parse_R_object(references)
        for _ in range(self.parse_int()):
            self._skip_constant(references)

    def _skip_constant(self, references: list[RObject]) -> None:
        kind = self.parse_int()
        if kind == RObjectType.BCREPDEF.value:
            self.parse_int()
            kind = self.parse_int()
        if kind == RObjectType.BCREPREF.value:
            self.parse_int()
        elif kind == RObjectType.BCODE.value:
            self._skip_code(references)
        elif kind in _CALLS | _CALLS_WITH_ATTRIBUTES:
            if kind in _CALLS_WITH_ATTRIBUTES:
                self.parse_R_object(references)
            self.parse_R_object(references)  # The tag, which the head and the tail follow.
            self._skip_constant(references)
            self._skip_constant(references)
        else:
            self.parse_R_object(references)


def _bare(kind: RObjectType, value: Any = None, levels: int = 0) -> RObject:
    return RObject(RObjectInfo(kind, object=False, attributes=False, tag=False, gp=levels, reference=0), value, None)
