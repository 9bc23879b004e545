"""One hash of any nested values, by their content."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse


def digest(*values: Any) -> str:
    """Hash tables, arrays, tensors, classes and plain values, and any dataclasses, mappings and lists of them.

    Every field of a dataclass counts, so one that is added later cannot be forgotten. Anything else counts by its repr.
    """
    found = hashlib.sha256()
    for part in _parts(values):
        found.update(part)
    return found.hexdigest()


def _parts(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield f"<{value.dtype}{value.shape}>".encode()
        yield np.ascontiguousarray(value).data
    elif (members := _members(value)) is not None:
        yield b"["
        for member in members:
            yield from _parts(member)
        yield b"]"
    else:
        yield f"{value!r},".encode()


def _members(value: Any) -> list[Any] | None:
    """Return what a container holds, or None for a single value."""
    if is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, pd.DataFrame):
        return [value.index, *((name, column.to_numpy()) for name, column in value.items())]
    if isinstance(value, pd.Series):
        return [value.index, value.to_numpy()]
    if isinstance(value, pd.Index | pd.Categorical | np.ndarray):
        return [value.shape, np.asarray(value).tolist()]
    if sparse.issparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.indptr, rows.indices, rows.data]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return list(value) if isinstance(value, list | tuple) else None
