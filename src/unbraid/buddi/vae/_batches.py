"""Supervised and unsupervised batches, in turn."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import nn

from unbraid._runtime._ranks import own_share, shared_rng, world_size
from unbraid.buddi.data._study import Study, tensor
from unbraid.buddi.vae._classes import class_labels
from unbraid.buddi.vae._rows import cpm, predictor_noise

Batch = dict[str, Any]

TURNS_PER_EPOCH = 25
"""An epoch has this many batches of each kind, so that training is as long for a small study as for a large one."""


class DenseBatches(LightningDataModule):
    """Rows of known proportions make the supervised batches, and the other bulk samples the unsupervised ones.

    The pseudobulks of held-out cells validate. Under DDP the processes split each batch.
    """

    def __init__(self, study: Study, decoded_genes: np.ndarray, batch_size: int) -> None:
        super().__init__()
        self.study = study
        self.batch_size = batch_size
        self.read_genes = np.flatnonzero(study.metadata.genes["selected"])
        self.decoded_genes = decoded_genes
        self.train_rows = np.flatnonzero(~study.is_validation)
        self.validation_rows = np.flatnonzero(study.is_validation)
        is_known = study.proportions[self.train_rows].sum(axis=1) > 0  # False for a row with any NaN.
        self.known_rows = self.train_rows[is_known]
        self.unknown_rows = self.train_rows[~is_known]
        self.labels = class_labels(study)
        self.noise_sd = predictor_noise(study, self.read_genes)

    def unsupervised(self, rows: np.ndarray) -> Batch:
        """Return the expression and the labels of `rows`."""
        expression = {"X": cpm(self.study, rows, self.read_genes), "target": cpm(self.study, rows, self.decoded_genes)}
        return expression | {space: torch.from_numpy(classes[rows]) for space, classes in self.labels.items()}

    def supervised(self, rows: np.ndarray, *, noise: bool = True) -> Batch:
        """Return the same with the proportions, and with what the predictor reads."""
        batch = self.unsupervised(rows)
        batch["proportions"] = nn.functional.normalize(tensor(self.study.proportions[rows]), p=1)
        batch["noisy"] = batch["X"]
        if noise:  # Added in logs: a large factor could overflow, and then turn a zero into NaN.
            batch["noisy"] = (batch["X"].log() + self.noise_sd * torch.randn_like(batch["X"])).exp()
        return batch

    def train_dataloader(self) -> "_Epoch":
        """Return an epoch of training batches, drawn anew each time."""
        return _Epoch(self)

    def val_dataloader(self) -> Any:
        """Return the held-out pseudobulks, as one batch."""
        batches: Any = [self.supervised(self.validation_rows, noise=False)]
        return torch.utils.data.DataLoader(batches, batch_size=None)


class _Epoch:
    def __init__(self, batches: DenseBatches) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return TURNS_PER_EPOCH * (2 if len(self.batches.unknown_rows) else 1)

    def __iter__(self) -> Iterator[Batch]:
        rng = shared_rng()
        for _ in range(TURNS_PER_EPOCH):
            yield self.batches.supervised(self._draw(self.batches.known_rows, rng))
            if len(self.batches.unknown_rows):
                yield self.batches.unsupervised(self._draw(self.batches.unknown_rows, rng))

    def _draw(self, pool: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows = rng.choice(pool, min(self.batches.batch_size, len(pool)), replace=False)
        return own_share(rows) if len(rows) >= world_size() else rows
