"""Steps that alternate between pseudobulks and bulk samples."""

from collections import defaultdict
from typing import Any

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from scvi.train import TrainingPlan
from torch import Tensor, nn


class DensePlan(TrainingPlan):
    """Trains the VAE by Adam, on batches of pseudobulks and of bulk samples in turn.

    On a batch of bulk the predictor has no gradient, rather than a gradient of zero, so that Adam's momentum does
    not move it. The learning rate falls to zero over the second half. To change the training, subclass this, and set
    `_training_plan_cls` in a subclass of :class:`~unbraid.BuDDI`.

    Parameters
    ----------
    module
        The networks.
    sample_classifier
        The sample space's classifier. It knows the subjects, so it is kept apart from the module, which gets saved.
    lr
        Adam's learning rate.

    Examples
    --------
    >>> module = ub.buddi.DenseModule(100, 4, {"technology": 2}, n_hidden=32, n_latent=8)
    >>> import torch
    >>> plan = ub.buddi.DensePlan(module, torch.nn.Linear(8, 12), lr=0.003)
    """

    def __init__(self, module: BaseModuleClass, sample_classifier: nn.Module, *, lr: float) -> None:
        super().__init__(module, lr=lr)
        self.sample_classifier = sample_classifier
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
        output = self._loss(batch)
        if not output.loss.isfinite():
            raise FloatingPointError(
                f"The loss became {output.loss.item()} in epoch {self.current_epoch + 1}. "
                "Build a new model and train it with a lower `lr`."
            )
        self._record(output, "train" if "proportions" in batch else "bulk")
        return output.loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        """Record the terms of a held-out batch."""
        self._record(self._loss(batch), "validation")

    def on_validation_epoch_end(self) -> None:
        """Log the loss under the name that scvi-tools' callbacks watch."""
        self.log("validation_loss", torch.stack(self._terms["loss_validation"]).mean(), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        """Log the epoch's mean of each term."""
        for name, values in self._terms.items():
            self.log(name, torch.stack(values).mean(), prog_bar=name == "loss_bulk", sync_dist=True)
        self._terms.clear()

    def _loss(self, batch: dict[str, Any]) -> LossOutput:
        _, _, output = self.module(batch | {"sample_classifier": self.sample_classifier})
        return output

    def _record(self, output: LossOutput, rows: str) -> None:
        terms = {
            "loss": output.loss,
            "reconstruction": output.reconstruction_loss_sum / output.n_obs_minibatch,
            "kl": output.kl_local_sum / output.n_obs_minibatch,
            **output.extra_metrics,
        }
        for name, value in terms.items():
            self._terms[f"{name}_{rows}"].append(value.detach())
