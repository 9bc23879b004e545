"""One reference or several, read onto the bulk's genes under one set of cell types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError, examples
from unbraid.pp._genes import is_technical
from unbraid.pp._labels import harmonise, other_labels, read_labels
from unbraid.pp._matching import align_reference
from unbraid.pp._reference import Digest, Nature, digest, recognise
from unbraid.pp._units import require_values

MAX_CELL_TYPES = 60
_PROFILE_READS = 1e6


@dataclass(frozen=True)
class Reference:
    """A reference that has been read. `measured` and `technical` flag the bulk's genes."""

    name: str
    title: str
    """What messages call it."""
    var: pd.DataFrame
    labels: pd.DataFrame
    other_labels: list[tuple[str, str, int]]
    read: Digest
    nature: Nature
    measured: np.ndarray
    technical: np.ndarray
    notes: list[str]
    read_notes: list[str]
    """What its reader chose and left out."""

    def depth(self, column: str) -> pd.Series:
        """Return each type's mean `total` reads, or those `shared` with the bulk."""
        return self.read.summary[column].groupby(self.labels["cell_type"].to_numpy()).mean()


def read_references(
    bulk: AnnData, given: Any, keys: dict[str, str | None], layer: str | None, kind: Any, unit: Any, seed: int
) -> tuple[list[Reference], list[str], list[str]]:
    """Return the references, the cell types, and what was left out. Labels are checked before any values are read."""
    if not isinstance(given, Mapping):
        given = list(given) if isinstance(given, list | tuple) else [given]
        given = {"reference" + f" {i + 1}" * (len(given) > 1): each for i, each in enumerate(given)}
    if not given or not all(isinstance(each, AnnData) for each in given.values()):
        raise InputError("The reference must be an AnnData, or a list or dict of them.")
    names, data = list(map(str, given)), list(given.values())
    titles = (
        ["reference"] if len(data) == 1 else [n if n.startswith("reference") else f"reference {n!r}" for n in names]
    )
    kinds, units = (for_each(value, len(data), what) for value, what in ((kind, "kind"), (unit, "unit")))
    if layer is not None and not any(layer in each.layers for each in data):
        raise InputError(f"The reference has no layer {layer!r}. Its layers are {examples(data[0].layers) or 'none'}.")

    own_keys = [_own_keys(each.obs, keys, data) for each in data]
    labelled = [read_labels(each.obs, own, title) for each, own, title in zip(data, own_keys, titles, strict=True)]
    tables, findings = harmonise([table for table, _ in labelled])
    findings = [finding for _, found in labelled for finding in found] + findings
    types = _cell_types(tables, titles, keys["cell_type"])

    references = []
    for i, (each, labels, title) in enumerate(zip(data, tables, titles, strict=True)):
        matrix = each.layers[layer] if layer is not None and layer in each.layers else each.X
        require_values(matrix, title)
        onto_bulk = align_reference(bulk, each.var)
        read = digest(matrix, labels, onto_bulk, seed)
        nature = recognise(each, labels, read, title, kinds[i], units[i])
        if nature.profiles:  # A mean of many cells is far more precise than its values would be as reads.
            read = replace(read, counts=read.counts * max(1, _PROFILE_READS / float(read.summary["total"].median())))
        if nature.profiles and nature.no_sizes and each.n_vars < bulk.n_vars / 2:
            # A signature that was cut to markers has its columns on one scale, whatever is left of their totals.
            read = replace(read, summary=read.summary.assign(total=read.summary["total"].max()))
        notes = []
        if each.var_names.has_duplicates:
            notes.append(f"Summed {each.var_names.duplicated().sum()} repeats of gene names in the {title}.")
        if nature.profiles and not nature.no_sizes:
            notes.append(
                f"The {title}'s profiles have unequal totals, which are taken as each type's RNA per cell. "
                "If they are not mean counts per cell, declare their unit (`--reference-unit`)."
            )
        flags = onto_bulk.getnnz(axis=0) > 0, is_technical(each.var) @ onto_bulk > 0
        told = [note for note in np.atleast_1d(each.uns.get("notes", [])) if isinstance(note, str)]
        others = other_labels(each.obs, labels, own_keys[i])
        references.append(Reference(names[i], title, each.var, labels, others, read, nature, *flags, notes, told))
        if ((shared := references[-1].depth("shared")) == 0).any():
            raise InputError(f"The {title}'s {examples(shared.index[shared == 0])} has no reads in bulk genes.")
    return references, types, findings


def for_each(value: Any, n: int, what: str) -> list[Any]:
    """Return an option for each of `n` references, from one value or a list."""
    values = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if len(values) not in (1, n):
        raise InputError(f"Give one {what} for all references, or one for each of the {n}, not {len(values)}.")
    return values * n if len(values) == 1 else values


def _own_keys(obs: pd.DataFrame, keys: dict[str, str | None], data: list[AnnData]) -> dict[str, str | None]:
    """Excuse a reference from a column that another has. A table of profiles names its types in `cell_type`."""
    own = dict(keys)
    for role, key in keys.items():
        if key not in obs and any(key in each.obs for each in data):
            own[role] = None if role != "cell_type" else "cell_type" if "cell_type" in obs else key
    return own


def _cell_types(tables: list[pd.DataFrame], titles: list[str], key: str | None) -> list[str]:
    own = [set(table["cell_type"]) for table in tables]
    types = sorted(set().union(*own))
    if not 2 <= len(types) <= MAX_CELL_TYPES:
        raise InputError(
            f"Column {key!r} of the reference names {len(types)} cell types ({examples(types)}). "
            f"BuDDI takes 2 to {MAX_CELL_TYPES}: choose another column, or merge similar types."
        )
    for i, names in enumerate(own):
        others = set().union(*own[:i], *own[i + 1 :])
        # One or two types may be an addition. More, with none in common, are the same cells under other names.
        if min(len(names), len(others)) > 2 and not names & others:
            raise InputError(
                f"The {titles[i]} shares no cell type with the others: it has {examples(sorted(names), 6)}, and they "
                f"{examples(sorted(others), 6)}. Give each type one name in all references."
            )
    return types


def cell_sizes_of(
    references: list[Reference], types: list[str], given: Mapping[str, float] | pd.Series | None
) -> pd.Series | None:
    """Return each type's RNA per cell, if that is known."""
    if given is not None:
        sizes = pd.Series(given, dtype=float).rename(index=str).reindex(types)
        if len(bad := sizes.index[~(np.isfinite(sizes) & (sizes > 0))]):
            raise InputError(f"The cell sizes lack a positive number for {examples(bad)}.")
        return sizes
    sized = [each.depth("total") for each in references if not each.nature.no_sizes]
    return _on_one_scale(sized)[types] if set().union(*(depth.index for depth in sized)) == set(types) else None


def coverage_of(references: list[Reference], types: list[str]) -> pd.Series:
    """Return the part of each type's RNA that is in the bulk's genes."""
    return _on_one_scale([each.depth("shared") / each.depth("total") for each in references])[types]


def _on_one_scale(values: list[pd.Series]) -> pd.Series:
    """Average each type's value over references, allowing each reference a factor of its own."""
    logs = np.log(pd.concat(dict(enumerate(values))))
    types, references = (pd.get_dummies(logs.index.get_level_values(level), dtype=float) for level in (1, 0))
    fitted = np.linalg.lstsq(np.hstack([types, references.iloc[:, 1:]]), logs - logs.mean())[0]
    return pd.Series(np.exp(fitted[: types.shape[1]] + logs.mean()), types.columns)
