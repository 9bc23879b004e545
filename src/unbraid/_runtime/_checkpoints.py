"""What a run keeps from epoch to epoch: its history, its random numbers, and a checkpoint to resume from."""

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from unbraid._runtime._checks import InputError
from unbraid._runtime._digest import digest

# An option that is not listed here is taken to decide the result.
_ONLY_WATCHING = {
    "callbacks",
    "default_root_dir",
    "enable_checkpointing",
    "enable_model_summary",
    "enable_progress_bar",
    "log_every_n_steps",
    "log_save_dir",
    "logger",
    "max_time",
    "plugins",
    "profiler",
    "progress_bar_refresh_rate",
    "simple_progress_bar",
    "strategy",
}


def checkpoint_path(folder: str | os.PathLike[str], model: Any, *run: Any) -> Path:
    """Name a checkpoint after all that decides its result, so that a run can resume only from its own.

    That is the release, the model's classes and shapes, the arguments of `setup_anndata`, the weights that earlier
    training left, and the `run`: the data as they are trained on, and the options.
    """
    weights = model.module.state_dict()
    # New weights follow from the seed, and their last bits may differ on the machine that resumes.
    start = weights if model.history_ else {name: tuple(value.shape) for name, value in weights.items()}
    identity = digest(version("unbraid"), type(model), type(model.module), model.registry_["setup_args"], start, *run)
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder) / f"{type(model).__name__}-{identity[:16]}.ckpt"


def deciding(trainer_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the trainer's options, but for those that only say how a run is watched, or when it is interrupted."""
    return {name: value for name, value in trainer_options.items() if name not in _ONLY_WATCHING}


def read_checkpoint(path: Path, map_location: str | None = None) -> Any:
    """Return a checkpoint's tensors and plain values, and unpickle nothing else."""
    try:
        return torch.load(path, map_location=map_location, weights_only=True)
    except Exception as error:  # zipfile, pickle and torch each have their own errors for a damaged file.
        raise InputError(f"The checkpoint {path} is damaged. Delete it to start afresh.") from error


def replace_checkpoint(path: Path, partial: Path) -> None:
    """Put a newly written file in a checkpoint's place, in one atomic step, once it is on the disk."""
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


class Progress(Checkpoint):
    """Seeds each epoch, records what it logged and, given a `path`, writes a checkpoint there.

    An epoch's random numbers depend only on the seed, the epoch and the process. So a resumed run
    draws what an unbroken one would, and processes draw different noise.

    As a `Checkpoint`, it is called after the training plan has logged its epoch.
    """

    def __init__(self, seed: int, path: Path | None) -> None:
        self.seed, self.path = seed, path
        self.epochs: dict[int, dict[str, float]] = {}
        self.stopped = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Do not take up a run that early stopping ended."""
        trainer.should_stop = self.stopped

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Seed torch."""
        entropy = np.random.SeedSequence([self.seed, trainer.current_epoch, trainer.global_rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the epoch, and replace the checkpoint in one atomic step."""
        self.epochs[trainer.current_epoch] = {name: float(value) for name, value in trainer.callback_metrics.items()}
        trainer.callback_metrics.clear()  # An epoch without validation must not repeat the last one's figures.
        self.stopped = trainer.should_stop
        if self.path is not None:
            partial = self.path.with_suffix(".partial")
            trainer.save_checkpoint(partial)
            if trainer.is_global_zero:
                replace_checkpoint(self.path, partial)

    def state_dict(self) -> dict[str, Any]:
        """Return what goes into a checkpoint."""
        return {"epochs": self.epochs, "stopped": self.stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take it back."""
        vars(self).update(state_dict)


class Snapshots:
    """Stands in for the model when scvi-tools' `SaveCheckpoint` saves it in the middle of training."""

    def __init__(self, model: Any, finish: Callable[[], None] | None) -> None:
        self.model, self.module, self.finish = model, model.module, finish

    def save(self, path: str, **options: Any) -> None:
        """Save the model as it would be if training ended now, and leave the run as it was."""
        weights, was_trained = deepcopy(self.module.state_dict()), self.model.is_trained_
        try:
            self.model.is_trained_ = self.finish is not None
            if self.finish is not None:
                self.finish()
            self.model.save(path, **options)
        finally:
            self.module.load_state_dict(weights)
            self.model.is_trained_ = was_trained
