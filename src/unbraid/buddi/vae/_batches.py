"""Batches of pseudobulks and of bulk samples, in turn."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule

from unbraid._runtime._ranks import own_share, shared_rng, world_size
from unbraid.buddi.data._study import Study, tensor
from unbraid.buddi.vae._classes import class_labels
from unbraid.pp._units import per_million

Batch = dict[str, Any]


@dataclass
class _Batches:
    draw: Callable[[], Iterator[Batch]]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return self.draw()


def _share(rows: np.ndarray) -> np.ndarray:
    return own_share(rows) if len(rows) >= world_size() else rows


class DenseSplitter(LightningDataModule):
    """An epoch covers the rows of known proportions once, each batch followed by a draw of the other bulk samples.

    The pseudobulks of held-out cells validate. Under DDP the processes split each batch of pseudobulks.
    """

    def __init__(self, study: Study, batch_size: int) -> None:
        super().__init__()
        self.train_idx, self.val_idx = np.flatnonzero(~study.is_validation), np.flatnonzero(study.is_validation)
        self.batch_size, self.validates = batch_size, len(self.val_idx) > 0
        known = study.proportions[self.train_idx].sum(axis=1) > 0  # False for a row with any NaN.
        self.known, self.unknown = self.train_idx[known], self.train_idx[~known]
        self.rows = {
            "X": tensor(per_million(study.expression[:, study.metadata.genes["selected"]])),
            "proportions": torch.nn.functional.normalize(tensor(study.proportions), p=1),
            **{space: torch.from_numpy(labels) for space, labels in class_labels(study).items()},
        }

    def _batches(self, known: np.ndarray, unknown: np.ndarray) -> _Batches:
        n_batches = -(-len(known) // self.batch_size)

        def draw() -> Iterator[Batch]:
            for rows in np.array_split(shared_rng().permutation(known), n_batches):
                yield {key: values[_share(rows)] for key, values in self.rows.items()}
                if len(unknown):
                    drawn = unknown[torch.randperm(len(unknown))[: self.batch_size].numpy()]
                    yield {key: values[drawn] for key, values in self.rows.items() if key != "proportions"}

        return _Batches(draw, n_batches * (2 if len(unknown) else 1))

    def train_dataloader(self) -> _Batches:
        """Return the training batches."""
        return self._batches(self.known, self.unknown)

    def val_dataloader(self) -> _Batches:
        """Return the validation batches."""
        return self._batches(self.val_idx, self.unknown[:0])
