"""One reference or several, read onto the bulk's genes under one set of cell types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError, examples
from unbraid.pp._genes import is_technical
from unbraid.pp._matching import align_reference
from unbraid.pp._reference import Digest, Nature, as_sums, digest, recognise, summed_cells
from unbraid.pp._reference_labels import harmonise, other_labels, read_labels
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
        """Return each type's `total` reads per cell, or those `shared` with the bulk."""
        types = self.labels["cell_type"].to_numpy()
        return self.read.summary[column].groupby(types).sum() / pd.Series(self.read.n_cells).groupby(types).sum()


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

    references = [
        _read_reference(bulk, each, names[i], titles[i], tables[i], own_keys[i], layer, kinds[i], units[i], seed)
        for i, each in enumerate(data)
    ]
    return references, types, findings


def _read_reference(
    bulk: AnnData,
    data: AnnData,
    name: str,
    title: str,
    labels: pd.DataFrame,
    keys: dict[str, str | None],
    layer: str | None,
    kind: str | None,
    unit: str | None,
    seed: int,
) -> Reference:
    """Read the values of the cells that `labels` lists."""
    matrix = data.layers[layer] if layer is not None and layer in data.layers else data.X
    require_values(matrix, title)
    onto_bulk = align_reference(bulk, data.var)
    read = digest(matrix, labels, onto_bulk, seed)
    read_notes = [note for note in np.atleast_1d(data.uns.get("notes", [])) if isinstance(note, str)]
    if (n_cells := summed_cells(data.obs, labels, read)) is not None:
        read = as_sums(read, labels, n_cells.to_numpy())
        read_notes.append(f"The {title}'s rows are sums of {n_cells.sum():,} cells, as its {n_cells.name!r} says.")
    nature = recognise(data, labels, read, title, kind, unit)
    if nature.profiles:  # A mean of many cells is far more precise than its values would be as reads.
        read = replace(read, counts=read.counts * max(1, _PROFILE_READS / float(read.summary["total"].median())))
    if nature.profiles and nature.no_sizes and data.n_vars < bulk.n_vars / 2:
        # A signature that was cut to markers has its columns on one scale, whatever is left of their totals.
        read = replace(read, summary=read.summary.assign(total=read.summary["total"].max()))
    notes = []
    if data.var_names.has_duplicates:
        notes.append(f"Summed {data.var_names.duplicated().sum()} repeats of gene names in the {title}.")
    if nature.profiles and not nature.no_sizes:
        notes.append(
            f"The {title}'s profiles have unequal totals, which are taken as each type's RNA per cell. "
            "If they are not mean counts per cell, declare their unit (`--reference-unit`)."
        )
    reference = Reference(
        name=name,
        title=title,
        var=data.var,
        labels=labels,
        other_labels=other_labels(data.obs, labels, keys),
        read=read,
        nature=nature,
        measured=onto_bulk.getnnz(axis=0) > 0,
        technical=is_technical(data.var) @ onto_bulk > 0,
        notes=notes,
        read_notes=read_notes,
    )
    if ((shared := reference.depth("shared")) == 0).any():
        raise InputError(f"The {title}'s {examples(shared.index[shared == 0])} has no reads in bulk genes.")
    return reference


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
