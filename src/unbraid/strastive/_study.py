"""The training data with its roles: who gave each cell, and what is known about it."""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from unbraid._core._checks import InputError, examples, require_column
from unbraid.strastive._cells import Cells, Source
from unbraid.strastive._covariates import Covariate, Space, describe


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


class Study:
    """Cells and their labels, checked and read once, so that later edits to `obs` cannot half apply.

    Attributes
    ----------
    covariates
        Targets first, then backgrounds.
    values
        A column for each covariate that is not a graph: floats or text, NaN where unknown.
    graphs
        The edges of each covariate that is one.
    """

    def __init__(
        self, data: AnnData | MuData, source: Source, roles: Roles, features: pd.DataFrame | None = None
    ) -> None:
        _check_roles(roles)
        self.roles = roles
        self.cells = Cells(data, source, features)
        obs = self.cells.obs()
        self.donor = self.cells.labels(roles.donor_key)
        self.batch = self.cells.labels(roles.batch_key) if roles.batch_key else pd.Series("all", index=obs.index)
        if roles.sample_key:
            self.cells.labels(roles.sample_key)
        self.covariates, self.graphs, self.values = [], {}, pd.DataFrame(index=obs.index)
        keys: dict[Space, list[str]] = {"target": roles.target_keys, "background": roles.background_keys}
        for space, names in keys.items():
            for name in names:
                if name not in obs and (graph := self.cells.graph(name)) is not None:
                    if not graph.nnz:
                        raise InputError(f"The graph {name!r} has no edges.")
                    self.graphs[name] = graph
                    self.covariates.append(Covariate(name, space, "graph"))
                    continue
                column = require_column(obs, name, "`obs`", complete=False)
                categorical = name in roles.categorical_keys or name == (roles.cell_type_key or "cell_type")
                covariate = describe(column, name, space, categorical=categorical, control=roles.controls.get(name))
                self.covariates.append(covariate)
                self.values[name] = covariate.read(column).to_numpy()
        self.cell_type_key = roles.cell_type_key or self._guess_cell_type_key()
        self.cell_type = cell_types(obs, self.cell_type_key)
        self._refuse_aliases()

    def labelled(self, space: Space) -> list[Covariate]:
        """Return the covariates of a space, without graphs."""
        return [covariate for covariate in self.covariates if covariate.space == space and covariate.kind != "graph"]

    def design(self, covariate: Covariate) -> np.ndarray:
        """Encode a covariate for every cell."""
        return covariate.design(self.values[covariate.name])

    def exposure(self, target: Covariate, contrast: np.ndarray) -> np.ndarray:
        """Each cell's side of a contrast, as 0 or 1, or its value in the target's own unit. NaN if neither."""
        if not target.levels:
            return self.values[target.name].to_numpy(float)
        side = self.design(target) @ contrast
        return np.where(side == 0, np.nan, (side + 1) / 2)

    def graph_groups(self, covariate: Covariate) -> np.ndarray:
        """Label the groups that a graph must be told apart from: donors and, for a target, cell types."""
        keys = [self.donor, self.cell_type] if covariate.space == "target" else [self.donor]
        return self.donor.groupby([key.to_numpy() for key in keys]).ngroup().to_numpy()

    def standardised_on(self, rows: np.ndarray) -> list[Covariate]:
        """Return the covariates, with each number's mean and scale taken from `rows` alone."""
        numbers = self.values.iloc[rows].select_dtypes("number")
        means, scales = numbers.mean(), numbers.std()
        return [
            replace(c, mean=float(means[c.name]), scale=float(scales[c.name]))
            if c.kind == "continuous" and scales[c.name] > 0
            else c
            for c in self.covariates
        ]

    def with_covariates(self, covariates: list[Covariate]) -> Self:
        """Return the same study, encoded as a particular model expects."""
        study = copy(self)
        study.covariates = covariates
        return study

    def _guess_cell_type_key(self) -> str | None:
        """Of the categorical backgrounds, the one with the most classes in a donor."""
        classes = self.values[[covariate.name for covariate in self.labelled("background") if covariate.levels]]
        if "cell_type" in classes:
            return "cell_type"
        per_donor = classes.groupby(self.donor.to_numpy()).nunique().mean()
        return str(per_donor.idxmax()) if (per_donor > 1).any() else None

    def _refuse_aliases(self) -> None:
        others = {
            covariate.name: self.values[covariate.name] for covariate in self.labelled("background") if covariate.levels
        }
        if self.roles.batch_key:
            others[self.roles.batch_key] = self.batch
        for target in self.labelled("target"):
            for name, other in others.items():
                if determines(other, self.values[target.name]):
                    raise InputError(
                        f"Each level of {name!r} holds one value of the target {target.name!r}, so their effects "
                        f"cannot be told apart. Add samples that break the tie, or leave {name!r} out and read the "
                        "result as the effect of both."
                    )


def determines(labels: pd.Series, values: pd.Series) -> bool:
    """Whether `values` vary, but never within a level of `labels`."""
    known = (labels.notna() & values.notna()).to_numpy()
    return values[known].nunique() > 1 and values[known].groupby(labels.to_numpy()[known]).nunique().max() == 1


def cell_types(obs: pd.DataFrame, key: str | None) -> pd.Series:
    """Each cell's type as text: "unlabelled" where blank, or for every cell if there is no such column."""
    if key is None:
        return pd.Series("unlabelled", index=obs.index)
    column = require_column(obs, key, "`obs`", complete=False)
    return column.astype(object).astype(str).where(column.notna(), "unlabelled")


def _check_roles(roles: Roles) -> None:
    keys = pd.Index([*roles.target_keys, *roles.background_keys])
    if not roles.target_keys:
        raise InputError("Name at least one target: a column of `obs` or a graph in `obsp`.")
    if keys.has_duplicates:
        raise InputError(f"{examples(keys[keys.duplicated()])} is named twice. Each key is a target or a background.")
    if roles.donor_key in keys:
        raise InputError(
            f"The donor column {roles.donor_key!r} cannot be a covariate: held-out donors would be new classes."
        )
    if len(stray := pd.Index(np.array([*roles.categorical_keys, *roles.controls], dtype=str)).difference(keys)):
        raise InputError(
            f"`categorical_keys` and `controls` name {examples(stray)}, which is not a target or background."
        )
