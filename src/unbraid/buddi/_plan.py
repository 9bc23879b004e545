"""Alternating supervised and unsupervised steps."""

from collections import defaultdict

import torch
from scvi.module.base import LossOutput
from scvi.train import TrainingPlan
from torch import Tensor

from unbraid.buddi._module import BuDDIModule
from unbraid.buddi._splitter import Batch


class BuDDIPlan(TrainingPlan):
    """Takes a step on pseudobulks and then one on bulk samples, and logs each term once an epoch.

    On a bulk step the predictor's gradients are None rather than zero, so that Adam's momentum does not move it.
    """

    def __init__(self, module: BuDDIModule, *, lr: float) -> None:
        super().__init__(module, lr=lr)
        self.automatic_optimization = False
        self._terms: dict[str, list[Tensor]] = defaultdict(list)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return fused Adam."""
        return torch.optim.Adam(self.module.parameters(), lr=self.lr, fused=self.device.type in ("cpu", "cuda"))

    def training_step(self, batch: list[Batch], batch_idx: int) -> None:
        """Step on each batch of a pair."""
        optimiser = self.optimizers()
        for tensors in batch:
            output = self.module(tensors)[2]
            if not output.loss.isfinite():
                raise FloatingPointError(
                    f"The loss became {output.loss.item()} in epoch {self.current_epoch + 1}. "
                    "Build a new model and train it with a lower `lr`."
                )
            optimiser.zero_grad(set_to_none=True)
            self.manual_backward(output.loss)
            optimiser.step()
            self._record(output, "train" if "proportions" in tensors else "bulk")

    def validation_step(self, batch: list[Batch], batch_idx: int) -> None:
        """Record the terms of a batch."""
        self._record(self.module(batch[0])[2], "validation")

    def on_train_epoch_end(self) -> None:
        """Log the epoch's mean of each term."""
        for name, values in self._terms.items():
            self.log(name, torch.stack(values).mean(), prog_bar=name == "loss_train", sync_dist=True)
        self._terms.clear()

    def _record(self, output: LossOutput, rows: str) -> None:
        terms = {
            "loss": output.loss,
            "reconstruction": output.reconstruction_loss_sum / output.n_obs_minibatch,
            "kl": output.kl_local_sum / output.n_obs_minibatch,
            **output.extra_metrics,
        }
        for name, value in terms.items():
            self._terms[f"{name}_{rows}"].append(value.detach())
