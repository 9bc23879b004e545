"""Cells that annotation or demultiplexing left over: doublets, damaged cells, and those of no known donor."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError
from unbraid._stats._labels import left_out, no_cell_type, no_person
from unbraid.strastive.data._covariates import as_text

if TYPE_CHECKING:
    from unbraid.strastive.data._fields import Roles


def find_leftovers(obs: pd.DataFrame, roles: "Roles", *, allow_all: bool = False) -> tuple[np.ndarray, list[str]]:
    """Return whether each cell is kept, and a note on each kind that is not.

    A cell whose type is merely blank is kept, since a study may have labels for only some of its cells.
    """
    kept = np.ones(len(obs), bool)
    notes = []
    checks = [(roles.donor_key, no_person, "single donor")]
    checks += [(key, no_cell_type, "cell type") for key in _type_keys(obs, roles)]
    for key, is_leftover, lacking in checks:
        if key in obs:
            labels = as_text(obs[key])
            flagged = is_leftover(labels) & labels.notna().to_numpy() & kept
            if flagged.any() and not (allow_all and flagged.all()):
                notes.append(left_out(labels, flagged, lacking))
                kept &= ~flagged
    if not kept.any() and not allow_all:
        raise InputError(f"No cell remains. {' '.join(notes)} If these are real labels, rename them.")
    return kept, notes


def _type_keys(obs: pd.DataFrame, roles: "Roles") -> list[str]:
    """Return the column of cell types: the one that is named, or else the background with most classes in a donor."""
    if roles.cell_type_key or "cell_type" in roles.background_keys:
        return [roles.cell_type_key or "cell_type"]
    keys = [key for key in roles.background_keys if key in obs and not pd.api.types.is_numeric_dtype(obs[key])]
    if not keys or roles.donor_key not in obs:
        return []
    per_donor = obs[keys].groupby(obs[roles.donor_key].to_numpy()).nunique().mean()
    return [str(per_donor.idxmax())] if (per_donor > 1).any() else []
