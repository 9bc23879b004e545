"""The training data with its roles: who gave each cell, and what is known about it."""

import re
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scvi.data import AnnDataManager

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.strastive.data._cells import Cells
from unbraid.strastive.data._covariates import Covariate, Role, as_text, spelling_key, varies_by_cell
from unbraid.strastive.data._fields import covariate_keys, read_setup
from unbraid.strastive.data._leftovers import find_leftovers

ALL = "all"
"""The name, in results, of all cell types together."""
_SEX = re.compile(r"(?:(?:donor|patient|subject)[\W_]?)?(?:sex|gender)", re.I)
_SEXES = {
    **dict.fromkeys(("f", "female", "woman", "xx"), "female"),
    **dict.fromkeys(("m", "male", "man", "xy"), "male"),
    **{code: code for code in "012"},
}


class Study:
    """Cells and their labels, read once from the registered fields, so that later edits to `obs` cannot half apply.

    Attributes
    ----------
    covariates
        Targets, then backgrounds, then the batch and the other nuisances.
    values
        For each covariate that is not a graph, by its role and name: floats or text, NaN where unknown.
    graphs
        The edges of each covariate that is one.
    kept
        False for cells that have no cell type or come from no one person. They are in no part of the split, and all
        their targets are blank, which keeps them out of every test.
    notes
        What had to be interpreted in the labels.
    """

    def __init__(self, manager: AnnDataManager, features: pd.DataFrame | None = None) -> None:
        source, self.roles = read_setup(manager.registry["setup_args"])
        self.cells = Cells(manager.adata, source, features)
        self.donor = self.cells.labels(self.roles.donor_key)
        if self.roles.sample_key:
            self.cells.labels(self.roles.sample_key)
        self.covariates: list[Covariate] = []
        self.values: dict[tuple[Role, str], pd.Series] = {}
        self.graphs: dict[str, sparse.csr_matrix] = {}
        self.kept, self.notes = find_leftovers(self.cells.obs(), self.roles)
        for registry_key, key, role in covariate_keys(self.roles):
            if registry_key in manager.data_registry:
                self._add_column(manager, registry_key)
            else:
                self._add_graph(str(key), role)
        self.cell_type_key = self.roles.cell_type_key or self._guess_cell_type_key()
        self.cell_type = cell_types(self.cells.obs(), self.cell_type_key, self.covariates)
        self._refuse_aliases()

    def _add_column(self, manager: AnnDataManager, registry_key: str) -> None:
        state = manager.registry["field_registries"][registry_key]["state_registry"]
        covariate = Covariate(**state["covariate"])
        numbers = manager.get_from_registry(registry_key).ravel()
        if covariate.space == "target":
            numbers = np.where(self.kept, numbers, np.nan)
        if covariate.levels:
            numbers = np.array([*covariate.levels, None], dtype=object)[np.nan_to_num(numbers, nan=-1).astype(int)]
        self.covariates.append(covariate)
        self.values[covariate.space, covariate.name] = pd.Series(numbers, self.cells.names, numbers.dtype, copy=True)
        self.notes += state["notes"]

    def _add_graph(self, key: str, role: Role) -> None:
        if (graph := self.cells.graph(key)) is None or not graph.nnz:
            raise InputError(f"The graph {key!r} has no edges.")
        self.graphs[key] = graph
        self.covariates.append(Covariate(key, role, "graph"))

    def labelled(self, *roles: Role) -> list[Covariate]:
        """Return the covariates of some roles, without graphs."""
        return [covariate for covariate in self.covariates if covariate.space in roles and covariate.kind != "graph"]

    def column(self, covariate: Covariate) -> pd.Series:
        """Return a covariate's value in each cell."""
        return self.values[covariate.space, covariate.name]

    def design(self, covariate: Covariate) -> np.ndarray:
        """Encode a covariate for every cell."""
        return covariate.design(self.column(covariate))

    def nuisances(self) -> np.ndarray:
        """Cells x columns: the batch and the covariates that are adjusted for. A blank sits at the average."""
        return np.hstack([filled(self.design(covariate), covariate) for covariate in self.labelled("nuisance")])

    def samples(self, compared: Sequence[Covariate] = ()) -> np.ndarray:
        """Give each sample a number: a donor's cells of one named sample, batch, and value of each tested column."""
        columns = [self.donor, self.column(self.labelled("nuisance")[0])]
        columns += [self.cells.labels(self.roles.sample_key)] if self.roles.sample_key else []
        for values in map(self.column, [*self.labelled("target"), *compared]):
            if values.dtype.kind == "O" or not varies_by_cell(self.donor, values):
                columns.append(values)
        return group_codes(*columns)

    def batches(self, rows: np.ndarray) -> list[str]:
        """Return the batches that `rows` come from."""
        return sorted(self.column(self.labelled("nuisance")[0]).iloc[rows].unique())

    def adjusters(self, target: Covariate) -> np.ndarray:
        """Cells x columns: every covariate but this target and the cell type. A number enters without its bend."""
        others = [c for c in self.labelled("target", "background") if c.name not in (target.name, self.cell_type_key)]
        others += [c for c in self.labelled("nuisance") if c.name != target.name]
        columns = [self.design(covariate)[:, : len(covariate.levels) or 1] for covariate in others]
        return np.hstack([np.ones((len(self.donor), 1), np.float32), *columns])

    def exposure(self, target: Covariate, contrast: np.ndarray) -> np.ndarray:
        """Each cell's side of a contrast, as 0 or 1, or its value in the target's own unit. NaN if neither."""
        if not target.levels:
            return self.column(target).to_numpy(float)
        side = self.design(target) @ contrast
        return np.where(side == 0, np.nan, (side + 1) / 2)

    def graph_groups(self, covariate: Covariate) -> np.ndarray:
        """Label the groups that a graph must be told apart from: donors and, for a target, cell types."""
        return group_codes(self.donor, *([self.cell_type] if covariate.space == "target" else []))

    def standardised_on(self, rows: np.ndarray) -> list[Covariate]:
        """Return the covariates, with each number's mean and scale taken from `rows` alone."""
        return [
            c if c.kind == "graph" else c.fitted_to(self.column(c).iloc[rows], self.donor.iloc[rows])
            for c in self.covariates
        ]

    def with_covariates(self, covariates: list[Covariate]) -> Self:
        """Return the same study, encoded as a particular model expects."""
        study = copy(self)
        study.covariates = covariates
        return study

    def with_values(self, covariate: Covariate, values: pd.Series) -> Self:
        """Return the same study, in which a covariate that need not be the model's has these values."""
        study = copy(self)
        study.values = self.values | {(covariate.space, covariate.name): values}
        return study

    def _guess_cell_type_key(self) -> str | None:
        """Of the categorical backgrounds, the one with the most classes in a donor."""
        classes = pd.DataFrame({c.name: self.column(c).to_numpy() for c in self.labelled("background") if c.levels})
        if "cell_type" in classes or classes.empty:
            return None if classes.empty else "cell_type"
        per_donor = classes.groupby(self.donor.to_numpy()).nunique().mean()
        return str(per_donor.idxmax()) if (per_donor > 1).any() else None

    def refuse_merged_donors(self) -> None:
        """Stop if a column of sexes shows that one donor's ID stands for several people."""
        for key, column in self.cells.obs().items():
            if _SEX.fullmatch(str(key).rpartition(":")[2]):
                text = as_text(column)
                sex = text.map({name: _SEXES.get(spelling_key(name)) for name in text.dropna().unique()})
                counts = sex.where(self.kept).groupby(self.donor.to_numpy()).nunique()
                if len(both := counts.index[counts > 1]):
                    raise InputError(
                        f"{len(both)} donors of {self.roles.donor_key!r} have two sexes in {key!r} ({examples(both)}), "
                        "so one ID seems to stand for several people. If studies or batches reuse IDs, join their "
                        f"name to the ID, as in `obs['study'].astype(str) + '-' + obs[{self.roles.donor_key!r}]"
                        f".astype(str)`. If {key!r} is wrong, correct or remove it."
                    )

    def _refuse_aliases(self) -> None:
        for target in self.labelled("target"):
            for other in self.labelled("background", "nuisance"):
                if other.levels and determines(self.column(other), self.column(target)):
                    raise InputError(
                        f"Each level of {other.name!r} holds one value of the target {target.name!r}, so their effects "
                        f"cannot be told apart. Add samples that break the tie, or leave {other.name!r} out and read "
                        "the result as the effect of both."
                    )


def filled(design: np.ndarray, covariate: Covariate) -> np.ndarray:
    """Put blanks at a number's mean, or evenly over the classes."""
    return np.nan_to_num(design, nan=1 / covariate.width if covariate.levels else 0)


def group_codes(*columns: pd.Series | np.ndarray) -> np.ndarray:
    """Give each combination of the columns' values a number. A blank is a value like any other."""
    table = pd.DataFrame(dict(enumerate(map(np.asarray, columns))))
    return table.groupby(list(table), dropna=False).ngroup().to_numpy()


def capped(rows: np.ndarray, groups: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
    """Draw at most `limit` of the `rows` of each group, and sort them. `groups` has an entry for every cell."""
    rows = rng.permutation(rows)
    return np.sort(rows[pd.Series(rows).groupby(groups[rows]).cumcount().to_numpy() < limit])


def determines(labels: pd.Series, values: pd.Series) -> bool:
    """Whether `values` vary, but never within a level of `labels`."""
    known = labels.notna().to_numpy() & values.notna().to_numpy()
    return values[known].nunique() > 1 and values[known].groupby(labels.to_numpy()[known]).nunique().max() == 1


def cell_types(obs: pd.DataFrame, key: str | None, covariates: list[Covariate]) -> pd.Series:
    """Each cell's type as text: "unlabelled" where blank, or for every cell if there is no such column."""
    if key is None:
        return pd.Series("unlabelled", index=obs.index, dtype=object)
    known = (c for c in covariates if c.name == key and c.levels)
    names = next(known, Covariate(key, "background", "categorical")).read(
        require_column(obs, key, "`obs`", complete=False)
    )
    return type_names(names)


def type_names(names: pd.Series) -> pd.Series:
    """Name blanks, and keep a type called "all" apart from the rows for all types."""
    return names.where(names.notna(), "unlabelled").where(names != ALL, f"{ALL} (cell type)")
