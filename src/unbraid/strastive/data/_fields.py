"""Registering the counts and the covariates with scvi-tools."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from mudata import MuData
from rich.table import Table
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.data._manager import AnnDataManagerValidationCheck
from scvi.data.fields import BaseAnnDataField, LayerField, MuDataLayerField

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.strastive.data._cells import Data, Labels, Source
from unbraid.strastive.data._covariates import Covariate, Role, describe, is_quantity
from unbraid.strastive.data._leftovers import find_leftovers

NO_BATCH = "all"


@dataclass
class Roles:
    """The columns named at setup."""

    target_keys: list[str]
    background_keys: list[str]
    donor_key: str
    batch_key: str | None = None
    sample_key: str | None = None
    cell_type_key: str | None = None
    split_key: str | None = None
    categorical_keys: list[str] = field(default_factory=list)
    controls: dict[str, str] = field(default_factory=dict)
    categorical_covariate_keys: list[str] = field(default_factory=list)
    continuous_covariate_keys: list[str] = field(default_factory=list)

    @property
    def nuisance_keys(self) -> list[str]:
        """The batch and the other covariates that are adjusted for."""
        batch = [self.batch_key] if self.batch_key else []
        return [*batch, *self.categorical_covariate_keys, *self.continuous_covariate_keys]


class CovariateField(BaseAnnDataField):
    """A column of numbers or classes, which may be blank in some cells, and may belong to any modality.

    Numbers, or the codes of classes, go to `obs["_scvi_<registry_key>"]` with NaN for blanks. The state registry holds
    the :class:`Covariate`, and notes on how the column was read. scvi-tools' own fields take neither blanks nor
    durations such as `18m`.
    """

    def __init__(self, registry_key: str, key: str | None, role: Role, source: Source, roles: Roles) -> None:
        super().__init__()
        self._registry_key = registry_key
        self.key = key
        self.role = role
        self.source = source
        self.roles = roles

    registry_key = property(lambda self: self._registry_key)
    attr_name = property(lambda self: "obs")
    attr_key = property(lambda self: f"_scvi_{self._registry_key}")
    mod_key = property(lambda self: self.source.rna_modality)
    is_empty = property(lambda self: False)

    def validate_field(self, adata: Data) -> None:
        """Refuse data without the column."""
        self._column(Labels(adata, self.source))

    def register_field(self, adata: Data) -> dict[str, Any]:
        """Decide what the column holds, and store it as numbers."""
        labels = Labels(adata, self.source)
        roles = self.roles
        name = self.key or REGISTRY_KEYS.BATCH_KEY
        column = self._column(labels)
        kept = find_leftovers(labels.obs(), roles)[0]
        column = column if kept.all() or self.registry_key == REGISTRY_KEYS.BATCH_KEY else column[kept]
        literal = name in roles.categorical_keys or self.registry_key == REGISTRY_KEYS.BATCH_KEY
        classes = (*roles.controls, *roles.categorical_covariate_keys, roles.cell_type_key or "cell_type")
        continuous = name in roles.continuous_covariate_keys or (
            not literal and name not in classes and is_quantity(column, name, self.role)
        )
        covariate, notes = describe(
            column, name, self.role, continuous=continuous, literal=literal, control=roles.controls.get(name)
        )
        if self.role != "nuisance" and len(seen := covariate.read(column).dropna().unique()) < 2:
            raise InputError(
                f"The {self.role} {name!r} is constant ({examples(seen) or 'all blank'}), so there is nothing to "
                "learn from it. Leave it out, or add cells with another value."
            )
        if covariate.kind == "categorical" and not covariate.levels:
            raise InputError(f"Column {name!r} is blank in every cell. Leave it out.")
        return self.transfer_field({"covariate": asdict(covariate), "notes": notes}, adata)

    def transfer_field(self, state_registry: dict[str, Any], adata_target: Data, **kwargs: Any) -> dict[str, Any]:
        """Store the column of other data as it was read in the first. Classes that are new become blank."""
        labels = Labels(adata_target, self.source)
        covariate = Covariate(**state_registry["covariate"])
        column = self._column(labels)
        if covariate.kind == "continuous":
            column = column.where(find_leftovers(labels.obs(), self.roles, allow_all=True)[0])
        values = covariate.read(column).to_numpy()
        if covariate.levels:
            codes = pd.Index(covariate.levels).get_indexer(values)
            values = np.where(codes < 0, np.nan, codes)
        labels.rna.obs[self.attr_key] = values
        return state_registry

    def get_summary_stats(self, state_registry: dict[str, Any]) -> dict[str, int]:
        """Count the classes."""
        return {f"n_{self.registry_key}": len(state_registry["covariate"]["levels"]) or 1}

    def view_state_registry(self, state_registry: dict[str, Any]) -> Table:
        """Show the column and its classes."""
        covariate = state_registry["covariate"]
        table = Table("Column", "Kind", "Classes", title=self.registry_key)
        table.add_row(covariate["name"], covariate["kind"], examples(covariate["levels"], 20))
        return table

    def _column(self, labels: Labels) -> pd.Series:
        if self.registry_key != REGISTRY_KEYS.BATCH_KEY:
            return require_column(labels.obs(), str(self.key), "`obs`", complete=False)
        return labels.labels(self.key) if self.key else pd.Series(NO_BATCH, index=labels.names)


def read_setup(arguments: Mapping[str, Any]) -> tuple[Source, Roles]:
    """Sort the arguments of `setup_anndata` or `setup_mudata`."""
    values: dict[str, Any] = {
        name: ([value] if isinstance(value, str) else list(() if value is None else value))
        if name.endswith("_keys")
        else value
        for name, value in arguments.items()
    }
    values["genes"] = None if values["genes"] is None else list(map(str, values["genes"]))
    values["controls"] = {key: str(level) for key, level in (values["controls"] or {}).items()}
    if labels_key := values.pop("labels_key", None):
        if values["cell_type_key"] not in (None, labels_key):
            raise InputError("`labels_key` is another name for the cell types. Give it or `cell_type_key`, not both.")
        values["cell_type_key"] = labels_key
        values["background_keys"] = list(dict.fromkeys([labels_key, *values["background_keys"]]))
    source = Source(**{name: values.pop(name, None) for name in asdict(Source())})
    return source, Roles(**values)


def register(data: Data, setup: dict[str, Any]) -> AnnDataManager:
    """Register the counts, and each covariate that is not a graph. `setup` is as `_get_setup_method_args` gives it."""
    source, roles = read_setup(setup["setup_args"])
    labels = Labels(data, source)
    if data.is_view:
        raise InputError("The cells are a view of another object. Call `.copy()` on them first.")
    _check_roles(roles)
    labels.require_counts()
    options = {"is_count_data": False, "correct_data_format": False}
    fields = [
        MuDataLayerField(REGISTRY_KEYS.X_KEY, source.layer, mod_key=source.rna_modality, **options)
        if isinstance(data, MuData)
        else LayerField(REGISTRY_KEYS.X_KEY, source.layer, **options)
    ]
    for registry_key, key, role in covariate_keys(roles):
        if role == "nuisance" or key in labels.obs() or labels.graph(str(key)) is None:
            fields.append(CovariateField(registry_key, key, role, source, roles))
    read = asdict(source) | asdict(roles)
    setup = setup | {"setup_args": {key: read[key] for key in setup["setup_args"] if key in read}}
    checks = AnnDataManagerValidationCheck(check_fully_paired_mudata=False)
    manager = AnnDataManager(fields=fields, setup_method_args=setup, validation_checks=checks)
    manager.register_fields(data)
    return manager


def covariate_keys(roles: Roles) -> list[tuple[str, str | None, Role]]:
    """Return each covariate's key in the registry, its column and its role, in the module's order."""
    others = [*roles.categorical_covariate_keys, *roles.continuous_covariate_keys]
    keys: list[tuple[str, str | None, Role]] = []
    keys += [(f"target_{i}", key, "target") for i, key in enumerate(roles.target_keys)]
    keys += [(f"background_{i}", key, "background") for i, key in enumerate(roles.background_keys)]
    keys += [(REGISTRY_KEYS.BATCH_KEY, roles.batch_key, "nuisance")]
    keys += [(f"covariate_{i}", key, "nuisance") for i, key in enumerate(others)]
    return keys


def _check_roles(roles: Roles) -> None:
    modelled = [*roles.target_keys, *roles.background_keys]
    keys = pd.Index([*modelled, *roles.categorical_covariate_keys, *roles.continuous_covariate_keys])
    if not roles.target_keys:
        raise InputError("Name at least one target: a column of `obs` or a graph in `obsp`.")
    if twice := [*keys[keys.duplicated()], *(key for key in keys[len(modelled) :] if key == roles.batch_key)]:
        raise InputError(f"{examples(twice)} is named twice. Each key is a target, a background or a covariate.")
    if roles.donor_key in keys:
        raise InputError(
            f"The donor column {roles.donor_key!r} cannot be a covariate: held-out donors would be new classes."
        )
    if stray := [key for key in (*roles.categorical_keys, *roles.controls) if key not in keys]:
        raise InputError(
            f"`categorical_keys` and `controls` name {examples(stray)}, which is not a target or background."
        )
