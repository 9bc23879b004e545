"""Running Lightning for both models: seeded, quiet, resumable, on one process or several."""

import logging
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from scvi.model.base import BaseModelClass
from scvi.train import SaveCheckpoint, Trainer

from unbraid._runtime._checkpoints import Progress, Snapshots, checkpoint_path, deciding, read_checkpoint
from unbraid._runtime._checks import InputError
from unbraid._runtime._devices import Devices, choose_accelerator
from unbraid._runtime._progress import progress
from unbraid._runtime._ranks import world_size
from unbraid._runtime._saving import read_weights

_UNHELPFUL_WARNINGS = (
    ".*does not have many workers",
    ".*smaller than the logging interval",
    ".*LeafSpec",
    ".*GPU available but not used",
    ".*`srun` command is available",
    ".*early_stopping was automatically disabled",  # scvi-tools says so under DDP even if it was never on.
)


def fit(
    model: BaseModelClass,
    plan: LightningModule,
    data: LightningDataModule,
    *,
    max_epochs: int,
    seed: int,
    run: Mapping[str, Any],
    checkpoint_dir: str | os.PathLike[str] | None = None,
    accelerator: str = "auto",
    devices: Devices = "auto",
    monitor: str = "validation_loss",
    finish: Callable[[], None] | None = None,
    **trainer_kwargs: Any,
) -> None:
    """Train `model.module` and extend `model.history`. Under DDP every process ends with the same model.

    Parameters
    ----------
    model, plan, data, max_epochs, seed
        What to train, and how. The plan logs once an epoch.
    run
        The data as they are trained on, and the model's options. With the other arguments and those of
        `setup_anndata` they name the checkpoint, so that a run can resume only from its own.
    checkpoint_dir
        Where to write a checkpoint after each epoch, and to look for one first.
    monitor
        The metric that `early_stopping` and `enable_checkpointing` watch by default.
    finish
        What the model does after training, before it can give results. It is run for each model that scvi-tools'
        `SaveCheckpoint` writes, and not at the end. Without it those models are saved as not yet trained.
    accelerator, devices, **trainer_kwargs
        Passed to :class:`scvi.train.Trainer`. Several devices or nodes select DDP.
    """
    history = dict(model.history_ or {})
    done = max((int(table.index.max()) + 1 for table in history.values()), default=0)
    path = None
    if checkpoint_dir is not None:
        path = checkpoint_path(checkpoint_dir, model, type(plan), run, max_epochs, seed, done, deciding(trainer_kwargs))
    position = Progress(seed, path)
    with seeded(seed), quiet_lightning():
        options = {"early_stopping_monitor": monitor, "checkpointing_monitor": monitor} | trainer_kwargs
        trainer = _trainer(plan, max_epochs, accelerator, devices, options)
        trainer.callbacks.append(position)  # Passed as an argument, it would bring scvi-tools' pickles with it.
        trainer._model = Snapshots(model, finish)
        # scvi-tools would look for a pickle, so the best weights are loaded here.
        best = [c for c in trainer.callbacks if isinstance(c, SaveCheckpoint) and c.load_best_on_end]
        model.module.train()
        try:
            for callback in best:
                callback.load_best_on_end = False
            with suppress(SIGTERMException):  # Lightning's exit status for it is 0.
                trainer.fit(plan, data, ckpt_path=_resumable(path))
        finally:
            for callback in best:
                callback.load_best_on_end = True
    if trainer.received_sigterm:
        raise SystemExit(128 + signal.SIGTERM)
    for callback in best:
        model.module.load_state_dict(read_weights(callback.best_model_path))
    if world_size() > 1:
        # Each process has kept batch statistics of its own.
        model.module.load_state_dict(trainer.strategy.broadcast(model.module.cpu().state_dict()))
    model.module.eval().to(trainer.strategy.root_device)
    table = pd.DataFrame.from_dict(position.epochs, orient="index")
    table.index = (table.index + done).rename("epoch")
    history |= {name: pd.concat([history.get(name), table[[name]].dropna()]) for name in table}
    model.history_, model.is_trained_, model.trainer = history, True, trainer


class _EpochBar(ProgressBar):
    """One bar for a whole training run. scvi-tools' own is redrawn in a log too, twice an epoch."""

    is_enabled = True

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        """Lightning calls this in every process but the first."""
        self.is_enabled = False

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        epochs = {"total": trainer.max_epochs, "initial": trainer.current_epoch, "unit": "epoch"}
        self.bar = progress(None, "Training", disable=None if self.is_enabled else True, **epochs)

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self.bar.set_postfix(self.get_metrics(trainer, pl_module), refresh=False)
        self.bar.update()

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        self.bar.close()


def _trainer(
    plan: LightningModule, max_epochs: int, accelerator: str, devices: Devices, options: dict[str, Any]
) -> Trainer:
    accelerator = choose_accelerator(accelerator, plan.module)
    devices = 1 if devices == "auto" else devices
    if any(word in str(options.get("strategy")) for word in ("spawn", "fork", "notebook")):
        raise InputError(
            "Several processes need a script, in which each of them runs to the end. Leave `strategy` out."
        )
    n_devices = len(devices) if isinstance(devices, list) else devices
    if n_devices not in (1, "1") or options.get("num_nodes", 1) > 1:
        options = {"strategy": "ddp_find_unused_parameters_true"} | options
    elif "strategy" not in options:
        # One process has nothing to learn from a job scheduler, and Lightning refuses some of their settings.
        options = {"plugins": [LightningEnvironment()]} | options
    given = options.pop("callbacks", None) or []
    callbacks = [given] if isinstance(given, Callback) else list(given)
    shows_progress = options.get("enable_progress_bar", True) and options.get("progress_bar_refresh_rate", 1)
    if shows_progress and "simple_progress_bar" not in options:
        options = options | {"simple_progress_bar": False}
        if not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks.append(_EpochBar())
    # scvi-tools refuses Lightning's own checkpoints, or adds its own beside them.
    late = [c for c in callbacks if isinstance(c, ModelCheckpoint) and not isinstance(c, SaveCheckpoint)]
    options = {"logger": False, "use_distributed_sampler": False} | options
    options |= {"callbacks": [callback for callback in callbacks if callback not in late]}
    options |= {"enable_checkpointing": False} if late else {}
    trainer = Trainer(max_epochs=max_epochs, accelerator=accelerator, devices=devices, **options)
    trainer.callbacks += late
    return trainer


def _resumable(path: Path | None) -> Path | None:
    if path is None or not path.exists():
        return None
    epoch = read_checkpoint(path, "cpu")["epoch"]  # Some versions of Lightning would unpickle anything, so look first.
    print(f"Resuming after epoch {epoch + 1}, from {path.name}.")
    return path


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        torch.manual_seed(seed)
        yield


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's notes on hardware and loader workers, which users cannot act on."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            for message in _UNHELPFUL_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
