"""Pairs of supervised and unsupervised batches."""

from collections.abc import Iterator

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from unbraid._core._ranks import own_share, shared_rng, world_size
from unbraid.buddi._cohort import tensor
from unbraid.buddi._study import Study
from unbraid.pp._units import per_million

Batch = dict[str, Tensor]


class _Batches:
    """Each pass covers the supervised rows once, in even batches, each with a fresh draw of unsupervised rows.

    Under DDP the processes split each supervised batch. Each draws a whole unsupervised batch of its own, because
    offsets are made orthogonal to the design within it, which a few rows would not allow.
    """

    def __init__(self, rows: Batch, supervised: np.ndarray, unsupervised: np.ndarray, size: int) -> None:
        self.rows, self.size = rows, size
        self.supervised, self.unsupervised = torch.from_numpy(supervised), torch.from_numpy(unsupervised)

    def __len__(self) -> int:
        return -(-len(self.supervised) // self.size)

    def __iter__(self) -> Iterator[list[Batch]]:
        order = self.supervised[shared_rng().permutation(len(self.supervised))]
        for batch in order.tensor_split(len(self)):
            chosen = own_share(batch) if len(batch) >= world_size() else batch
            pair = [{key: values[chosen] for key, values in self.rows.items()}]
            if len(self.unsupervised):
                drawn = self.unsupervised[torch.randperm(len(self.unsupervised))[: self.size]]
                pair.append({key: values[drawn] for key, values in self.rows.items() if key != "proportions"})
            yield pair


class BuDDISplitter(LightningDataModule):
    """Trains on every bulk sample, and validates on the pseudobulks of held-out cells."""

    def __init__(self, study: Study, batch_size: int) -> None:
        super().__init__()
        self.train_idx, self.val_idx = np.flatnonzero(~study.is_validation), np.flatnonzero(study.is_validation)
        self.test_idx = np.array([], int)
        self.batch_size = batch_size
        self.known = study.proportions.sum(axis=1) > 0  # False for a row with any NaN.
        self.rows = {
            "X": tensor(per_million(study.expression[:, study.vocabulary.genes["selected"]])),
            "effects": tensor(study.effects),
            "proportions": torch.nn.functional.normalize(tensor(study.proportions), p=1),
            **{space: torch.from_numpy(labels) for space, labels in study.labels.items()},
        }

    def train_dataloader(self) -> _Batches:
        """Return the training pairs."""
        known = self.known[self.train_idx]
        return _Batches(self.rows, self.train_idx[known], self.train_idx[~known], self.batch_size)

    def val_dataloader(self) -> _Batches:
        """Return the validation batches, which are all supervised."""
        return _Batches(self.rows, self.val_idx, self.test_idx, self.batch_size)
