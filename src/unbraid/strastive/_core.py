"""What a StrastiveVI model and its queries share: their state, their view of cells, and their saved form."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from unbraid._runtime._checks import InputError
from unbraid._runtime._saving import SafeSaving
from unbraid._runtime._training import seeded
from unbraid.strastive import _privacy
from unbraid.strastive._cohort import Cohort, Condition
from unbraid.strastive._inference import Inference, nuisance_design
from unbraid.strastive._module import StrastiveModule
from unbraid.strastive._plan import Objective, StrastivePlan
from unbraid.strastive._training import Run
from unbraid.strastive.data._cells import Cells, Data, Labels, Source
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._fields import NO_BATCH, Roles
from unbraid.strastive.data._identity import Identity
from unbraid.strastive.data._loader import Examples
from unbraid.strastive.data._split import LEFT_OUT, PARTS
from unbraid.strastive.data._study import ALL, Study
from unbraid.strastive.evaluation._distribution import Reference
from unbraid.strastive.evaluation._evaluation import Evaluation, evaluate_cohort
from unbraid.strastive.genes._responses import Response


class Kinds(NamedTuple):
    """The classes that a model is made of, which a subclass may replace."""

    model: type
    module: type[StrastiveModule]
    plan: type[StrastivePlan]


@dataclass(frozen=True)
class Blueprint:
    """What is fixed when a model is built.

    Attributes
    ----------
    features
        The genes and antibodies, as in :class:`Cells`.
    architecture
        The module's options.
    """

    source: Source
    roles: Roles
    features: pd.DataFrame
    architecture: dict[str, Any]
    objective: Objective
    kinds: Kinds


@dataclass(frozen=True)
class Memory:
    """What a model keeps of its data, beside the weights.

    Attributes
    ----------
    batches, query_batches
        Those that trained it, and those that queries added.
    personal
        The classes whose names are not saved.
    options
        Those of its last training.
    responses, reference
        What it learnt about each target, and about held-out donors, once it was trained.
    """

    identity: Identity
    personal: _privacy.Personal
    batches: list[str] = field(default_factory=list)
    query_batches: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    responses: dict[str, Response] = field(default_factory=dict)
    reference: Reference | None = None


class Core(SafeSaving):
    """The base of :class:`~unbraid.StrastiveVI` and :class:`~unbraid.strastive.StrastiveQuery`."""

    module: StrastiveModule
    seed: int
    confounders: pd.DataFrame
    _blueprint: Blueprint
    _memory: Memory
    _study: Study | None = None
    """The training data, unless the model was loaded without them."""
    _condition: Condition | None = None
    _new_donors = False
    """Whether the user has said that the attached cells' donors did not train the model."""

    @property
    def genes(self) -> pd.Index:
        """The genes that the networks read."""
        features = self._blueprint.features
        return features.index[features["modality"] == "rna"]

    @property
    def settings(self) -> dict[str, Any]:
        """The columns, layer, architecture, objective, training options and seed, by their names in the arguments."""
        blueprint = self._blueprint
        source = {key: value for key, value in asdict(blueprint.source).items() if key != "genes"}
        fitting = {
            "objective": "paper" if blueprint.objective.paper else "scaled",
            "seed": self.seed,
            "condition_key": self._condition and self._condition.key,
            "control": self._condition and self._condition.control,
        }
        return asdict(blueprint.roles) | source | blueprint.architecture | self._memory.options | fitting

    def _build(self, covariates: list[Covariate]) -> None:
        """Make a new module. If there are query batches, only their terms can be trained."""
        sizes = self._blueprint.features.groupby("modality", sort=False).size().tolist()
        n_added = len(self._memory.query_batches)
        options: dict[str, Any] = self._blueprint.architecture | ({"n_query_batches": n_added} if n_added else {})
        with seeded(self.seed):
            self.module = self._blueprint.kinds.module(sizes, covariates, **options).eval()
        if n_added:
            for name, parameter in self.module.named_parameters():
                parameter.requires_grad_(name == "query_batches")
        roles = "; ".join(f"{c.space} {c.name} ({c.kind})" for c in covariates if c.levels != [NO_BATCH])
        self._model_summary_string = f"StrastiveVI model of {len(self.genes)} genes: {roles}"

    def _run(self, train: Examples, validation: Examples | None, **options: Any) -> None:
        blueprint = self._blueprint
        seed = self.seed + (len(self.history["objective_train"]) if self.history else 0)
        settings = [asdict(blueprint.objective), asdict(blueprint.roles), *map(asdict, self.module.covariates)]
        settings += [blueprint.architecture, {"kinds": [kind.__qualname__ for kind in blueprint.kinds[1:]]}]
        run = Run(
            blueprint.kinds.plan, blueprint.objective, train, validation, self.validation_indices_, settings, seed
        )
        run.fit(self, **options)

    def _cohort(self, data: Data | None, batch_size: int | None = None) -> Cohort:
        """Return a view of some cells, by default of those that the model is attached to."""
        self._check_if_trained(warn=False)
        if data is None and self.adata is None:
            raise InputError("This model was loaded without its data. Pass the cells as `adata`.")
        data = self.adata if data is None else data
        source = self._blueprint.source
        if source.layer not in Labels(data, source).rna.layers:
            source = replace(source, layer=None)
        cells = Cells(data, source, self._blueprint.features, self.module.normaliser.detection())
        cohort = self._view(cells, batch_size)
        cohort.warn()
        return cohort

    def _view(self, cells: Cells, batch_size: int | None = None) -> Cohort:
        inference = Inference(self.module, cells, batch_size)
        return Cohort(inference, self._blueprint.roles, self._memory.reference, self._condition, self.seed)

    def _is_own(self, cohort: Cohort) -> bool:
        """Whether these are the very cells that the model was built on."""
        return False

    @property
    def _split(self) -> np.ndarray:
        """Each training cell's part."""
        split = np.full(self._memory.identity.n_cells, LEFT_OUT, dtype=object)
        for name, rows in zip(PARTS, (self.train_indices_, self.validation_indices_, self.test_indices_), strict=True):
            split[rows] = name
        return split

    def _split_of(self, cohort: Cohort, *, new_donors: bool = False) -> np.ndarray:
        by_name = not self._said_new(cohort, new_donors)
        split = self._memory.identity.split_of(cohort.cells, self._split, self._study, cohort.donor, by_name=by_name)
        return np.where(cohort.kept, split, LEFT_OUT)

    def _said_new(self, cohort: Cohort, new_donors: bool) -> bool:
        return new_donors or (self._new_donors and cohort.cells.data is self.adata)

    def _evaluate_cohort(self, cohort: Cohort, new_donors: bool) -> Evaluation:
        """Judge the model on the donors of a cohort who gave no training cell."""
        trained = cohort.donor[self._split_of(cohort, new_donors=new_donors) == "train"]
        can_tell = self._study is not None or self._memory.identity.is_whole(cohort.cells)
        known_new = can_tell or self._said_new(cohort, new_donors)
        held_out = cohort.held_out(~pd.Series(cohort.donor).isin(set(trained)).to_numpy())
        return evaluate_cohort(held_out, np.random.default_rng(self.seed), known_new=known_new)

    def _known_types(self) -> list[str]:
        names = {
            name for c in self.module.covariates if c.name == self._blueprint.roles.cell_type_key for name in c.levels
        }
        for response in self._memory.responses.values():
            names |= {*response.shifts, *response.steps}
        return sorted(names - {ALL})

    def _nuisances(self, cohort: Cohort, rows: np.ndarray, transform_batch: str | None = None) -> np.ndarray:
        batches = self._memory.batches, self._memory.query_batches
        return nuisance_design(self.module.covariates, cohort.obs.iloc[rows], *batches, transform_batch)

    def _remember(self, **changes: Any) -> None:
        self._memory = replace(self._memory, **changes)

    def _saved_class(self) -> str:
        return self._blueprint.kinds.model.__name__

    def _saved_state(self) -> dict[str, Any]:
        blueprint = self._blueprint
        memory = self._memory
        hidden = memory.personal.get(blueprint.roles.batch_key or "", [])
        return {
            "seed": self.seed,
            "confounders": self.confounders,
            "covariates": [_privacy.anonymous_covariate(c, memory.personal) for c in self.module.covariates],
            "_source": asdict(blueprint.source),
            "_roles": asdict(blueprint.roles),
            "_features": blueprint.features,
            "_architecture": blueprint.architecture,
            "_objective": asdict(blueprint.objective),
            "_identity": asdict(replace(memory.identity, cells=None)),
            "_trained_batches": _privacy.anonymous(memory.batches, hidden),
            "_query_batches": _privacy.anonymous(memory.query_batches, hidden),
            "_training_options": memory.options,
            "_responses": {name: asdict(response) for name, response in memory.responses.items()},
            "_reference": memory.reference and asdict(memory.reference),
            "_condition": self._condition and asdict(self._condition),
            "_is_query": not isinstance(self, blueprint.kinds.model),
            "_personal": {},
            "_out_of_fold": None,
        }

    def _saved_weights(self) -> dict[str, torch.Tensor]:
        return _privacy.anonymous_weights(self.module, self._memory.personal, self._memory.query_batches)

    def _shareable_registry(self) -> dict[str, Any]:
        return _privacy.anonymous_registry(super()._shareable_registry(), self._memory.personal)

    @classmethod
    def _blank(cls, registry: dict[str, Any], adata: Data | None) -> Self:
        """Return a model that has scvi-tools' state and none of its own, attached to cells that were not set up."""
        model = cls.__new__(cls)
        super(Core, model).__init__(registry=registry)
        model._adata = adata
        return model

    def _restore(self, state: dict[str, Any], kinds: Kinds) -> None:
        """Take back what `_saved_state` gave."""
        self.seed = state["seed"]
        self.confounders = state["confounders"]
        self._condition = state["_condition"] and Condition(**state["_condition"])
        self._blueprint = Blueprint(
            source=Source(**state["_source"]),
            roles=Roles(**state["_roles"]),
            features=state["_features"],
            architecture=state["_architecture"],
            objective=Objective(**state["_objective"]),
            kinds=kinds,
        )
        self._memory = Memory(
            identity=Identity(**state["_identity"]),
            personal=state["_personal"],
            batches=state["_trained_batches"],
            query_batches=state["_query_batches"],
            options=state["_training_options"],
            responses={name: Response(**fields) for name, fields in state["_responses"].items()},
            reference=state["_reference"] and Reference(**state["_reference"]),
        )
        self._build([Covariate(**fields) for fields in state["covariates"]])
