"""One run of training: its options, its length, and what a checkpoint must match."""

import hashlib
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scvi.model.base import BaseModelClass

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._training import fit
from unbraid.strastive._options import refuse
from unbraid.strastive._plan import Objective, RestoreBest, StopAfterWarmUp, StrastivePlan
from unbraid.strastive.data._loader import DonorSplitter, Examples

MIN_BATCH_SIZE = 16
_CELLS_TO_SEE = 160_000
_MIN_EPOCHS = 3
_MAX_EPOCHS = 30
_NOT_FOR_TRAINING = {
    "whole donors are held out when the model is built; `split_key` sets another split": (
        "train_size validation_size shuffle_set_split datasplitter_kwargs datamodule"
    ),
    "counts are always read sparse": "load_sparse_tensor",
    "early stopping watches the whole objective; pass a Lightning callback for another rule": (
        "early_stopping_monitor early_stopping_min_delta early_stopping_mode early_stopping_warmup_epochs"
    ),
}


@dataclass
class Run:
    """What a model is to be trained on, and how.

    Attributes
    ----------
    validation, validation_rows
        The validation cells, None if they are too few to use, and their rows in either case.
    settings
        Whatever else of the model decides the result.
    """

    plan_cls: type[StrastivePlan]
    objective: Objective
    train: Examples
    validation: Examples | None
    validation_rows: np.ndarray
    settings: list[Any]
    seed: int

    def fit(
        self,
        model: BaseModelClass,
        *,
        max_epochs: int | None = None,
        batch_size: int = 128,
        early_stopping: bool = False,
        early_stopping_patience: int = 5,
        lr: float = 4e-3,
        plan_kwargs: Mapping[str, Any] | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        """Train the model's module. The options are those of :meth:`unbraid.StrastiveVI.train`."""
        plan_kwargs = {"lr": lr, **(plan_kwargs or {})}
        self._check(max_epochs, batch_size, plan_kwargs, trainer_kwargs)
        epochs = max_epochs or min(max(math.ceil(_CELLS_TO_SEE / len(self.train.rows)), _MIN_EPOCHS), _MAX_EPOCHS)
        data = DonorSplitter(self.train, self.validation, batch_size, self.seed)
        given = trainer_kwargs.pop("callbacks", None) or []
        callbacks = list(given) if isinstance(given, Sequence) else [given]
        if early_stopping:
            if not data.validation:
                raise InputError("Early stopping needs validation cells, and there are none. Leave it off.")
            callbacks += [RestoreBest(), StopAfterWarmUp(early_stopping_patience)]
        # Validation that only draws the history's curves should not cost much of an epoch.
        n_validation = len(data.validation) if early_stopping else max(4, len(data.train) // 20)
        defaults: dict[str, Any] = {
            "check_val_every_n_epoch": 1,
            "limit_val_batches": min(n_validation, len(data.validation)),
        }
        options = [batch_size, early_stopping, early_stopping_patience, repr(plan_kwargs)]
        fit(
            model,
            self.plan_cls(model.module, self.objective, n_steps=epochs * len(data.train), **plan_kwargs),
            data,
            max_epochs=epochs,
            seed=self.seed,
            run=self._describe(options) if trainer_kwargs.get("checkpoint_dir") else {},
            callbacks=callbacks,
            **defaults | trainer_kwargs,
        )

    def _check(
        self, max_epochs: int | None, batch_size: int, plan_kwargs: Mapping[str, Any], trainer_kwargs: dict[str, Any]
    ) -> None:
        if batch_size < MIN_BATCH_SIZE:
            raise InputError(
                f"`batch_size` must be at least {MIN_BATCH_SIZE}: independence is measured within a batch."
            )
        if max_epochs is not None and max_epochs < 1:
            raise InputError("`max_epochs` must be at least 1.")
        for reason, names in _NOT_FOR_TRAINING.items():
            refuse([name for name in names.split() if name in trainer_kwargs], reason)
        parameters = inspect.signature(self.plan_cls).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            known = [name for name in parameters if name not in ("module", "objective", "n_steps")]
            refuse(
                [name for name in plan_kwargs if name not in known], f"the training plan takes {examples(known, 20)}"
            )

    def _describe(self, options: list[Any]) -> dict[str, Any]:
        """Return all that decides the result, with the cells and their labels as one digest."""
        train = self.train
        digest = hashlib.sha256(train.cells.summary["digest"].to_numpy().tobytes())
        edges = [graph.indices for graph in train.graphs.values()]
        for array in (train.rows, self.validation_rows, train.weights, *train.arrays.values(), *edges):
            digest.update(np.ascontiguousarray(array).tobytes())
        return {"data": [digest.hexdigest(), list(train.cells.features.index)], "settings": [*self.settings, *options]}
