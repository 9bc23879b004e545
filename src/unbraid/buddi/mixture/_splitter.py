"""Batches of pseudobulks and of bulk samples, in turn."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule

from unbraid._runtime._ranks import own_share, shared_rng, world_size
from unbraid.buddi.data._study import Study, tensor

Batch = dict[str, Any]

STEPS_PER_EPOCH = 30
_GENES_PER_BATCH = 192
_HELD_OUT = 10  # One gene in this many.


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


class MixtureSplitter(LightningDataModule):
    """Each bulk batch has every sample and a draw of genes, half of them markers. Held-out genes validate.

    Under DDP the processes split the genes of each batch.
    """

    def __init__(self, study: Study, batch_size: int) -> None:
        super().__init__()
        self.genes, self.batch_size = np.flatnonzero(study.metadata.genes["selected"]), batch_size
        pseudobulks = np.flatnonzero(study.is_reference)
        self.bulk, self.mixed = (
            study.counts(rows, self.genes).T.contiguous() for rows in (study.compared, pseudobulks)
        )
        cells = study.proportions[pseudobulks] * study.metadata.cell_sizes / np.bincount(study.metadata.type_of_state)
        self.proportions = torch.nn.functional.normalize(tensor(cells[:, study.metadata.type_of_state]), p=1) + 1e-6
        self.markers, others = np.flatnonzero(study.markers[self.genes]), np.flatnonzero(~study.markers[self.genes])
        self.held_out, self.others = others[::_HELD_OUT], np.delete(others, slice(None, None, _HELD_OUT))
        self.train_idx, self.val_idx = np.concatenate([study.compared, pseudobulks]), np.array([], int)
        self.validates = len(self.held_out) > 0

    def _bulk(self, positions: np.ndarray, turn: int) -> Batch:
        return {"X": self.bulk[positions], "genes": torch.from_numpy(self.genes[positions]), "effect": turn}

    def _training(self) -> Iterator[Batch]:
        rng, half = shared_rng(), _GENES_PER_BATCH // 2
        for step in range(STEPS_PER_EPOCH):
            drawn = np.concatenate([rng.permutation(pool)[:half] for pool in (self.markers, self.others)])
            drawn, rows = _share(rng.permutation(drawn)), rng.permutation(len(self.proportions))[: self.batch_size]
            seen = drawn[self.mixed[drawn].any(1).numpy()]
            yield {
                "X": self.mixed[seen][:, rows],
                "genes": torch.from_numpy(self.genes[seen]),
                "rows": torch.from_numpy(rows),
                "proportions": self.proportions[rows],
                "share": len(rows) / len(self.proportions),
            }
            yield self._bulk(drawn, step)

    def train_dataloader(self) -> _Batches:
        """Return the training batches."""
        return _Batches(self._training, 2 * STEPS_PER_EPOCH)

    def val_dataloader(self) -> _Batches:
        """Return the held-out genes of the bulk."""
        return _Batches(lambda: iter([self._bulk(self.held_out[:_GENES_PER_BATCH], 0)]), 1)
