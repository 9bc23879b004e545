"""What a StrastiveVI model holds, how it is saved, and how its networks are run on cells."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from unbraid._core._checks import InputError, examples
from unbraid._core._sparse import SparseRows
from unbraid._core._training import seeded
from unbraid.strastive._cells import Cells, Source
from unbraid.strastive._covariates import Covariate, as_text
from unbraid.strastive._donors import prediction_table
from unbraid.strastive._inputs import Inputs
from unbraid.strastive._module import SPACES, StrastiveModule
from unbraid.strastive._plan import Objective
from unbraid.strastive._setup import Data, Setup
from unbraid.strastive._split import PARTS
from unbraid.strastive._study import Roles, Study

Rows = Sequence[int] | np.ndarray | None

_SAMPLE_SIZE = 10_000
_PLAIN_STATE = (
    "seed",
    "confounders",
    "_architecture",
    "_training_options",
    "_features",
    "_digests",
    "_batches",
    "_trained_batches",
    "_slopes",
    "_out_of_fold",
)
_DATACLASS_STATE = {"_source": Source, "_roles": Roles, "_objective": Objective}


class State(Setup):
    """The part of :class:`~unbraid.StrastiveVI` that its public methods are built on."""

    seed: int
    confounders: pd.DataFrame
    _source: Source
    _roles: Roles
    _objective: Objective
    _study: Study | None
    _architecture: dict[str, Any]
    _training_options: dict[str, Any]
    _features: pd.DataFrame
    _digests: np.ndarray
    _batches: list[str]
    _slopes: dict[str, np.ndarray]
    _out_of_fold: pd.DataFrame | None

    @property
    def genes(self) -> pd.Index:
        """The model's genes: the background for an enrichment test."""
        return self._features.index[self._features["modality"] == "rna"]

    @property
    def _targets(self) -> list[Covariate]:
        return [c for c in self.module.covariates if c.space == "target" and c.kind != "graph"]

    @property
    def _split(self) -> np.ndarray:
        split = np.empty(len(self._digests), dtype=object)
        for part, rows in zip(PARTS, (self.train_indices_, self.validation_indices_, self.test_indices_), strict=True):
            split[rows] = part
        return split

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _start(self, split: np.ndarray) -> None:
        """Take a split, and a new module that knows only its training cells."""
        study = self._own_study()
        self.train_indices_, self.validation_indices_, self.test_indices_ = (
            np.flatnonzero(split == part) for part in PARTS
        )
        self.is_trained_, self.history_ = False, None
        self._trained_batches = sorted(study.batch.iloc[self.train_indices_].unique())
        self._build(study.standardised_on(self.train_indices_))
        self.module.start_from([SparseRows.of(counts) for _, counts in study.cells.chunks(self._training_sample())])

    def _training_sample(self) -> np.ndarray:
        return np.sort(self._rng().permutation(self.train_indices_)[:_SAMPLE_SIZE])

    def _build(self, covariates: list[Covariate]) -> None:
        sizes = self._features.groupby("modality", sort=False).size().tolist()
        with seeded(self.seed):
            self.module = StrastiveModule(sizes, len(self._batches), covariates, **self._architecture).eval()
        roles = "; ".join(f"{c.space} {c.name} ({c.kind})" for c in covariates)
        self._model_summary_string = f"StrastiveVI model of {len(self.genes)} genes: {roles}"

    def _own_study(self) -> Study:
        """Return the training data, read through this model's covariates."""
        if self._study is None:
            raise InputError(
                "This needs the cells that the model was trained on: `StrastiveVI.load(folder, adata=cells)`."
            )
        self._study.cells.require_unchanged()
        return self._study.with_covariates(self.module.covariates) if hasattr(self, "module") else self._study

    def _cells(self, data: Data | None) -> Cells:
        self._check_if_trained(warn=False)
        if data is None and self.adata is None:
            raise InputError("This model was loaded without its data. Pass the cells as `adata`.")
        if data is None and self._study is not None:
            return self._own_study().cells
        return Cells(self.adata if data is None else data, self._source, self._features)

    def _inputs(self, cells: Cells, indices: Rows = None) -> Iterator[Inputs]:
        device = self.module.device
        present = None if cells.present.all() else torch.from_numpy(cells.present).to(device)
        for _, counts in cells.chunks(chosen_rows(cells, indices)):
            yield self.module.normaliser(SparseRows.of(counts).to(device), present)

    def _own_inputs(self, rows: np.ndarray) -> np.ndarray:
        return np.vstack([chunk.dense.cpu().numpy() for chunk in self._inputs(self._own_study().cells, rows)])

    @torch.inference_mode()
    def _encode(self, cells: Cells, indices: Rows = None) -> dict[str, np.ndarray]:
        chunks = [
            [self.module.encode(inputs, space).cpu().numpy() for space in SPACES]
            for inputs in self._inputs(cells, indices)
        ]
        return {space: np.vstack(parts) for space, parts in zip(SPACES, zip(*chunks, strict=True), strict=True)}

    @torch.inference_mode()
    def _predict(self, latent: np.ndarray) -> pd.DataFrame:
        tables = [pd.DataFrame(index=range(len(latent)))]
        for target in self._targets:
            output = self.module.heads[self.module.covariates.index(target)](
                torch.from_numpy(latent).to(self.module.device)
            )
            scores = output.softmax(dim=1) if target.levels else output * target.scale + target.mean
            tables.append(prediction_table(target, scores.cpu().numpy()))
        return pd.concat(tables, axis=1)

    def _truth(self, obs: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(
            {t.name: t.read(obs[t.name]).to_numpy() for t in self._targets if t.name in obs}, index=obs.index
        )

    def _split_of(self, cells: Cells) -> np.ndarray:
        """Each cell's part of the split, or "new" if the model's data did not hold it."""
        digests = cells.summary["digest"]
        if np.array_equal(digests, self._digests):
            return self._split
        known = pd.Series(self._split, index=self._digests)
        return digests.map(known[~known.index.duplicated()]).fillna("new").to_numpy()

    def _batch_codes(self, cells: Cells, rows: np.ndarray, transform_batch: str | None) -> np.ndarray:
        key, obs = self._roles.batch_key, cells.obs()
        if transform_batch is not None or key is None:
            names = pd.Index([self._batches[0] if transform_batch is None else str(transform_batch)] * len(rows))
        else:
            names = pd.Index(as_text(obs[key]).iloc[rows] if key in obs else [None] * len(rows))
        if not names.isin(self._trained_batches).all():
            raise InputError(
                "Decoding needs a batch that was seen in training. "
                f"Set `transform_batch` to one of {examples(self._trained_batches, 10)}."
            )
        return pd.Index(self._batches).get_indexer(names)

    def _saved_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _PLAIN_STATE}
        state |= {name: asdict(getattr(self, name)) for name in _DATACLASS_STATE}
        return state | {"covariates": [asdict(covariate) for covariate in self.module.covariates]}

    @classmethod
    def _from_saved_state(cls, state: dict[str, Any], registry: dict[str, Any], adata: Data | None) -> Self:
        model: Any = cls.__new__(cls)
        super(State, model).__init__(registry=registry)
        vars(model).update({name: state[name] for name in _PLAIN_STATE})
        vars(model).update({name: kind(**state[name]) for name, kind in _DATACLASS_STATE.items()})
        model._build([Covariate(**fields) for fields in state["covariates"]])
        model._adata, model._study = adata, None
        if adata is not None and np.array_equal(
            Cells(adata, model._source, model._features).summary["digest"], model._digests
        ):
            model._study = Study(adata, model._source, model._roles, model._features)
        return model


def chosen_rows(cells: Cells, indices: Rows) -> np.ndarray:
    rows = np.arange(len(cells))
    if indices is not None and not (len(indices) and len(rows := rows[np.asarray(indices)])):
        raise InputError("`indices` selects no cells.")
    return rows


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {examples(choices, 10)}, not {value!r}.")
