"""Running Lightning for both models: seeded, quiet, resumable, on one process or several."""

import hashlib
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning import LightningDataModule, LightningModule
from scvi.model._utils import parse_device_args
from scvi.model.base import BaseModelClass
from scvi.train import Trainer

from unbraid._core._checkpoints import Progress
from unbraid._core._checks import InputError
from unbraid._core._ranks import world_size

_UNHELPFUL_WARNINGS = (
    ".*does not have many workers",
    ".*smaller than the logging interval",
    ".*LeafSpec",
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
    devices: int | list[int] | str = "auto",
    **trainer_kwargs: Any,
) -> None:
    """Train `model.module` and extend `model.history`. Under DDP every process ends with the same model.

    Parameters
    ----------
    model, plan, data, max_epochs, seed
        What to train, and how. The plan logs once an epoch.
    run
        Whatever else decides the result, as JSON: the settings, and a digest of the data. It names the
        checkpoint, so that a run can resume only from its own.
    checkpoint_dir
        Where to write a checkpoint after each epoch, and to look for one first.
    accelerator, devices, **trainer_kwargs
        Passed to :class:`scvi.train.Trainer`. Several devices or nodes select DDP.
    """
    history = dict(model.history_ or {})
    done = max((int(table.index.max()) + 1 for table in history.values()), default=0)
    path = None
    if checkpoint_dir is not None:
        identity = json.dumps([run, max_epochs, seed, done], sort_keys=True)
        path = (
            Path(checkpoint_dir) / f"{type(model).__name__}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.ckpt"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
    progress = Progress(seed, path)
    with seeded(seed), quiet_lightning():
        trainer = _trainer(max_epochs, accelerator, devices, trainer_kwargs)
        trainer.callbacks.append(progress)  # Passed as an argument, it would bring scvi-tools' pickles with it.
        model.module.train()
        trainer.fit(plan, data, ckpt_path=_resumable(path))
    if world_size() > 1:
        # Each process has kept batch statistics of its own.
        model.module.load_state_dict(trainer.strategy.broadcast(model.module.cpu().state_dict()))
    model.module.eval().to(trainer.strategy.root_device)
    table = pd.DataFrame.from_dict(progress.epochs, orient="index")
    table.index = (table.index + done).rename("epoch")
    history |= {name: pd.concat([history.get(name), table[[name]].dropna()]) for name in table}
    model.history_, model.is_trained_, model.trainer = history, True, trainer


def _trainer(max_epochs: int, accelerator: str, devices: int | list[int] | str, options: dict[str, Any]) -> Trainer:
    accelerator, devices, _ = parse_device_args(accelerator, devices, return_device="torch")
    if any(word in str(options.get("strategy")) for word in ("spawn", "fork", "notebook")):
        raise InputError(
            "Several processes need a script, in which each of them runs to the end. Leave `strategy` out."
        )
    n_devices = len(devices) if isinstance(devices, list) else devices
    if n_devices not in (1, "1", "auto") or options.get("num_nodes", 1) > 1:
        options = {"strategy": "ddp_find_unused_parameters_true"} | options
    options = {"logger": False, "use_distributed_sampler": False} | options
    return Trainer(max_epochs=max_epochs, accelerator=accelerator, devices=devices, **options)


def _resumable(path: Path | None) -> Path | None:
    if path is None or not path.exists():
        return None
    try:
        # Some versions of Lightning would unpickle anything, so look first.
        epoch = torch.load(path, map_location="cpu", weights_only=True)["epoch"]
    except Exception as error:  # zipfile, pickle and torch each have their own errors for a damaged file.
        raise InputError(f"The checkpoint {path} is damaged. Delete it to start afresh.") from error
    print(f"Resuming after epoch {epoch + 1}, from {path.name}.")
    return path


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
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
