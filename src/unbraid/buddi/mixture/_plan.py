"""The steps that fit the samples' proportions."""

from collections import defaultdict
from typing import Any

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from scvi.train import TrainingPlan
from torch import Tensor, nn


class BuDDIPlan(TrainingPlan):
    """Minimises the module's loss by Adam, over its own parameters and the training samples' proportions.

    The learning rate falls to zero over the second half.

    Parameters
    ----------
    module
        The mixture model.
    codes
        What is learned about single samples. It is kept apart from the module, which gets saved.
    lr
        Adam's learning rate.

    Examples
    --------
    >>> isinstance(buddi.trainer.lightning_module, ub.buddi.BuDDIPlan)
    True
    """

    def __init__(self, module: BaseModuleClass, codes: nn.Module, *, lr: float) -> None:
        super().__init__(module, lr=lr)
        self.codes = codes
        self._terms: dict[str, list[Tensor]] = defaultdict(list)

    def configure_optimizers(self) -> dict[str, Any]:
        """Return Adam and its schedule.

        Returns
        -------
        As Lightning expects them.
        """
        fused = self.device.type in ("cpu", "cuda")
        optimiser = torch.optim.Adam(self.parameters(), lr=self.lr, betas=(0.9, 0.98), fused=fused)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 2 * (1 - step / steps)))
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        """Return the loss of a batch."""
        output = self.module(batch | {"codes": self.codes})[2]
        if not output.loss.isfinite():
            raise FloatingPointError(
                f"The loss became {output.loss.item()} in epoch {self.current_epoch + 1}. "
                "Build a new model and train it with a lower `lr`."
            )
        self._record(output, "train")
        return output.loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        """Record the terms of a held-out batch."""
        self._record(self.module(batch | {"codes": self.codes})[2], "validation")

    def on_validation_epoch_end(self) -> None:
        """Log the loss under the name that scvi-tools' callbacks watch."""
        self.log("validation_loss", torch.stack(self._terms["loss_validation"]).mean(), sync_dist=True)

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
