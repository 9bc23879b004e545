"""The batches that train the mixture."""

from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule

from unbraid.buddi.data._study import Study

STEPS_PER_EPOCH = 30


class MixtureSplitter(LightningDataModule):
    """Every batch has all samples and all markers, so nothing is drawn at random. As many other genes validate."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        markers = np.flatnonzero(study.markers)
        others = study.draw_genes(2 * len(markers))
        self.training = self._batch(study, markers)
        self.validation = self._batch(study, np.setdiff1d(others, markers))
        self.validates = len(self.validation["genes"]) > 0

    @staticmethod
    def _batch(study: Study, genes: np.ndarray) -> dict[str, Any]:
        return {"X": study.counts(study.compared, genes).T.contiguous(), "genes": torch.from_numpy(genes)}

    def _loader(self, batch: dict[str, Any], steps: int) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader([batch] * steps, batch_size=None)  # type: ignore[arg-type]

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        """Return the markers, once for each step."""
        return self._loader(self.training, STEPS_PER_EPOCH)

    def val_dataloader(self) -> torch.utils.data.DataLoader:
        """Return the other genes."""
        return self._loader(self.validation, 1)
