"""One value of R's. Only the parts that are asked for are converted, so the others can be of any kind."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from rdata.parser import CharFlags, RObject, RObjectType

from unbraid._runtime._limits import require_memory

_NUMBERS = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL)


class RValue:
    """A vector, list, environment or object, with R's indirections resolved. `RValue(None)` is R's `NULL`."""

    def __init__(self, stored: RObject | None) -> None:
        while stored is not None and stored.info.type is RObjectType.REF:
            stored = stored.referenced_object
        self.kind = RObjectType.NILVALUE if stored is None else stored.info.type
        self._stored = stored
        self._content: Any = None if stored is None else stored.value
        self._attributes = None if stored is None else stored.attributes
        if self.kind is RObjectType.ALTREP:
            self._expand()

    def __bool__(self) -> bool:
        # An empty slot of an S4 object holds a symbol.
        return self.kind not in (RObjectType.NILVALUE, RObjectType.SYM)

    def __getitem__(self, name: str) -> "RValue":
        """Return a slot or attribute, as R's `@` does, or `NULL`."""
        return self.attributes.get(name, RValue(None))

    @cached_property
    def attributes(self) -> dict[str, "RValue"]:
        """The attributes, which for an S4 object are its slots."""
        return dict(RValue(self._attributes).pairs())

    @property
    def classes(self) -> list[str]:
        """The names of the value's classes."""
        return self["class"].names()

    @property
    def is_numeric(self) -> bool:
        """Whether this is a vector of numbers or truth values, or the codes of a factor."""
        return self.kind in _NUMBERS

    @property
    def is_vector(self) -> bool:
        """Whether this is a vector of numbers, truth values or text."""
        return self.is_numeric or self.kind is RObjectType.STR

    @property
    def items(self) -> dict[str, "RValue"]:
        """What R's `$` reaches in a list or an environment."""
        return dict(self.pairs())

    def pairs(self) -> Iterator[tuple[str, "RValue"]]:
        """Yield the names and items of a list or an environment. An item with no name has its number."""
        if self.kind is RObjectType.VEC:
            names = self["names"].names() or [""] * len(self._content)
            for number, (name, item) in enumerate(zip(names, self._content, strict=True), start=1):
                yield name or str(number), RValue(item)
        elif self.kind is RObjectType.ENV:
            yield from RValue(self._content.frame).pairs()
            for _, bucket in RValue(self._content.hash_table).pairs():
                yield from bucket.pairs()
        elif self.kind is RObjectType.LIST:
            link = self._stored
            while link is not None and link.info.type is RObjectType.LIST:
                yield RValue(link.tag)._symbol(), RValue(link.value[0])
                link = link.value[1]

    def numbers(self) -> np.ndarray:
        """Return a numeric vector. One with gaps is of floats, with NaN."""
        if np.ma.isMaskedArray(self._content):
            return np.ma.filled(self._content.astype(float), np.nan)
        return self._content

    def texts(self) -> list[str | None]:
        """Return a vector as text, with None for gaps. Any other value gives no text."""
        if self.is_numeric:
            return [None if np.isnan(number) else f"{number:.15g}" for number in self.numbers().tolist()]
        return list(map(_decode, self._content)) if self.kind is RObjectType.STR else []

    def names(self) -> list[str]:
        """Return a vector as names, in which a gap is empty."""
        return [text or "" for text in self.texts()]

    def _symbol(self) -> str:
        return (_decode(self._content) or "") if self.kind is RObjectType.SYM else ""

    def _expand(self) -> None:
        """Write out a vector that R keeps in a short form: `1:n`, numbers as text, or a wrapper of another."""
        description, state, self._attributes = self._content
        form = RValue(description.value[0])._symbol()
        if form.startswith("compact_"):
            length, start, step = state.value
            require_memory(16 * length, "Reading a sequence of numbers", "Check that it is the right file.")
            self.kind = RObjectType.INT
            self._content = int(start) + int(step) * np.arange(int(length))
        elif form == "deferred_string":
            self.kind = RObjectType.STR
            self._content = RValue(state.value[0]).texts()
        elif form.startswith("wrap_"):
            wrapped = RValue(state.value[0])
            self.kind = wrapped.kind
            self._content = wrapped._content


def _decode(text: RObject | str | None) -> str | None:
    if not isinstance(text, RObject):
        return text
    if text.value is None:
        return None
    # Text with no mark is in the encoding of the machine that saved it, which on older Windows was not UTF-8.
    try:
        return text.value.decode("latin-1" if text.info.gp & CharFlags.LATIN1 else "utf-8")
    except UnicodeDecodeError:
        return text.value.decode("cp1252", errors="replace")
