"""The scvi-tools fields of a study."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager, fields

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid._runtime._limits import MAX_SAMPLES
from unbraid.pp import _keys
from unbraid.pp._pseudobulk import as_labels
from unbraid.pp._units import check_expression

SAMPLE, TECHNOLOGY, PROPORTIONS = "sample", "technology", "proportions"
OWN_PREFIXES = "unbraid_", "_unbraid_", "_scvi_"
_SINGLE = {"condition": "condition_key", "subject": "subject_key", "modifier": "interaction_key"}
# Pseudobulks have no values in the sheet's columns, and scvi-tools refuses blanks. So filled copies are registered.
_BLANK = ""


def _filled(key: str) -> str:
    """Name a column's filled copy. scvi-tools' registry takes a dot in a name for a path."""
    return f"_unbraid_{key}".replace(".", "%2E")


class _Proportions(fields.ObsmField):
    """Names its columns by the cell types, without scvi-tools' message about it."""

    def _setup_column_names(self, adata: AnnData) -> list[str]:
        return list(adata.uns[_keys.SETTINGS]["cell_types"])


def without_absent_condition(adata: AnnData, setup: dict[str, Any]) -> dict[str, Any]:
    """Drop the condition's key if only the reference's cells differ in it. `control` then names their controls."""
    key = setup["condition_key"]
    if key not in adata.obs or setup["control"] is None or setup["trend"] or setup["contrasts"]:
        return setup
    is_bulk = adata.obs[_keys.KIND] == _keys.BULK
    labels = as_labels(adata.obs[key])
    if labels[is_bulk].nunique() > 1 or labels[~is_bulk].nunique() < 2:
        return setup
    sheet = adata.obs.loc[is_bulk, ~adata.obs.columns.astype(str).str.startswith(OWN_PREFIXES)]
    if sheet.notna().any(axis=None):  # The conditions may be in a column of another name.
        warnings.warn(
            f"The sample sheet has no conditions to compare in a column {key!r}, so no groups are tested. Each sample "
            "is scored for the responses of the reference's patients.",
            stacklevel=3,
        )
    return setup | {"condition_key": None}


def check_combined(adata: AnnData, setup: dict[str, Any]) -> tuple[pd.DataFrame, pd.Series]:
    """Refuse data that do not hold what `setup` names. Returns the bulk's sheet, and each sample's subject."""
    layer, is_bulk = setup["layer"], (adata.obs[_keys.KIND] == _keys.BULK).to_numpy()
    if layer is not None and layer not in adata.layers:
        raise InputError(f"There is no layer {layer!r}. The layers are {examples(adata.layers, 20) or 'none'}.")
    if not 0 < is_bulk.sum() <= MAX_SAMPLES or is_bulk.all():
        raise InputError(
            f"BuDDI takes 1 to {MAX_SAMPLES} bulk samples beside their pseudobulks, not {is_bulk.sum()} "
            f"beside {(~is_bulk).sum()}. Choose the samples before `combine`."
        )
    check_expression(adata.X if layer is None else adata.layers[layer], adata.obs_names, "combined data")
    key, types = setup["proportions_key"], _keys.storable(adata.uns[_keys.SETTINGS]["cell_types"])
    known = adata.obsm.get(key)
    misnamed = isinstance(known, pd.DataFrame) and set(_keys.storable(known.columns)) != set(types)
    if known is None or misnamed or known.shape[1] != len(types):
        raise InputError(f"`adata.obsm[{key!r}]` must have a column for each of the cell types {examples(types, 20)}.")
    if (np.asarray(known, float) < 0).any():
        raise InputError(f"`adata.obsm[{key!r}]` has negative proportions.")
    require_column(adata.obs, setup["technology_key"], "`adata.obs`")
    sheet, subjects = adata.obs[is_bulk], require_column(adata.obs, setup["sample_key"], "`adata.obs`")[is_bulk]
    if setup["condition_key"] is not None:
        require_column(sheet, setup["condition_key"], "the sample sheet")
    if setup["subject_key"] is not None:
        subjects = require_column(sheet, setup["subject_key"], "the sample sheet")
    return sheet, as_labels(subjects)


def register(adata: AnnData, arguments: dict[str, Any], swapped: list[str]) -> AnnDataManager:
    """Register the expression, the labels, the design's columns and the proportions. The `swapped` get no condition."""
    setup = arguments["setup_args"]
    single = {field: setup[argument] for field, argument in _SINGLE.items() if setup[argument] is not None}
    categorical, continuous = setup["categorical_covariate_keys"], setup["continuous_covariate_keys"]
    for key in {*single.values(), *categorical}:
        labels = as_labels(adata.obs[key]).mask(adata.obs_names.isin(swapped) & (key == setup["condition_key"]))
        adata.obs[_filled(key)] = labels.fillna(_BLANK).astype("category")
    for key in continuous:
        adata.obs[_filled(key)] = pd.to_numeric(as_labels(adata.obs[key]), errors="coerce").fillna(0)
    manager = AnnDataManager(
        [
            fields.LayerField(REGISTRY_KEYS.X_KEY, setup["layer"], is_count_data=False),
            fields.CategoricalObsField(SAMPLE, setup["sample_key"]),
            fields.CategoricalObsField(TECHNOLOGY, setup["technology_key"]),
            *(fields.CategoricalObsField(field, _filled(key)) for field, key in single.items()),
            fields.CategoricalJointObsField(REGISTRY_KEYS.CAT_COVS_KEY, [_filled(key) for key in categorical] or None),
            fields.NumericalJointObsField(REGISTRY_KEYS.CONT_COVS_KEY, [_filled(key) for key in continuous] or None),
            _Proportions(PROPORTIONS, setup["proportions_key"]),
        ],
        arguments,
    )
    # A bulk sample is one row, so scvi-tools' warning about classes of few cells does not apply.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fewer than 3 cells")
        manager.register_fields(adata)
    return manager


def read_labels(manager: AnnDataManager, field: str) -> pd.Series:
    """Return a categorical field as text."""
    labels = np.asarray(manager.get_state_registry(field).categorical_mapping, object)
    return as_labels(pd.Series(labels[manager.get_from_registry(field).ravel()], manager.adata.obs_names))


def read_sheet(manager: AnnDataManager, setup: dict[str, Any]) -> pd.DataFrame:
    """Return the registered columns of the design, under the user's names, with blanks as NaN."""
    sheet = pd.DataFrame(index=manager.adata.obs_names)
    for key in setup["continuous_covariate_keys"]:
        sheet[key] = manager.get_from_registry(REGISTRY_KEYS.CONT_COVS_KEY)[_filled(key)]
    for key in setup["categorical_covariate_keys"]:
        labels = np.asarray(manager.get_state_registry(REGISTRY_KEYS.CAT_COVS_KEY).mappings[_filled(key)], object)
        sheet[key] = labels[manager.get_from_registry(REGISTRY_KEYS.CAT_COVS_KEY)[_filled(key)].to_numpy(int)]
    for field, argument in _SINGLE.items():
        if setup[argument] is not None:
            sheet[setup[argument]] = read_labels(manager, field)
    return sheet.mask(sheet == _BLANK)
