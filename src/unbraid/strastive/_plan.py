"""The training objective: the ELBO, the heads, and the dHSIC penalties."""

import math
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from scvi.train import TrainingPlan
from torch import Tensor

from unbraid._core._ranks import gather_rows
from unbraid.strastive._independence import dependence, paper_hsic
from unbraid.strastive._module import SPACES, Batch, StrastiveModule
from unbraid.strastive._step import CompiledStep

MONITOR = "objective_validation"
WARM_UP_SHARE = 0.2
COOL_DOWN_SHARE = 0.4
_ELBO_TERMS = ("reconstruction_loss", *(f"kl_{space}" for space in SPACES))


@dataclass(frozen=True)
class Objective:
    """The weights of the loss terms, relative to the negative ELBO of one cell.

    `hsic` sets the two spaces against each other, and `label_hsic` each against the other's labels.
    `paper` selects the paper's statistic, squared errors in the covariate's own unit, and no balancing.
    """

    target: float = 1000.0
    background: float = 100.0
    hsic: float = 100.0
    label_hsic: float = 300.0
    paper: bool = False


OBJECTIVES = {"scaled": Objective(), "paper": Objective(target=1, background=1, hsic=1, label_hsic=0, paper=True)}


class StrastivePlan(TrainingPlan):
    """Trains with fused Adam, and logs each term once an epoch as `<term>_train` and `<term>_validation`.

    The KL weight rises over the first fifth of the steps, and the learning rate falls over the last
    two fifths. The logged `objective` always has a KL weight of 1, so that epochs can be compared.
    """

    def __init__(self, module: StrastiveModule, objective: Objective, *, n_steps: int, lr: float) -> None:
        super().__init__(module, lr=lr, n_epochs_kl_warmup=None, n_steps_kl_warmup=max(1, int(WARM_UP_SHARE * n_steps)))
        self.objective, self.n_steps = objective, n_steps
        self._terms: dict[str, list[Tensor]] = defaultdict(list)
        self._labelled = [i for i, c in enumerate(module.covariates) if c.kind != "graph" and not objective.paper]
        self._pairs, self._weights = [(0, 1)], {"hsic": objective.hsic}
        for k, covariate in enumerate((module.covariates[i] for i in self._labelled), start=2):
            self._pairs.append((1 if covariate.space == "target" else 0, k))
            self._weights[f"hsic_{covariate.name}"] = objective.label_hsic
        for covariate in module.covariates:
            unit = covariate.scale**2 if objective.paper else 1
            self._weights[f"head_{covariate.name}"] = getattr(objective, covariate.space) * unit
        self._compiled: CompiledStep | None = None
        if not objective.paper and all(c.kind != "graph" for c in module.covariates):
            self._compiled = CompiledStep(module, self._pairs, list(self._weights.values()))

    def configure_optimizers(self) -> dict[str, Any]:
        """Return Adam and its schedule."""
        adam = torch.optim.Adam(self.module.parameters(), lr=self.lr, fused=self.device.type in ("cpu", "cuda"))
        schedule = torch.optim.lr_scheduler.LambdaLR(
            adam, lambda step: min(1, (1 - step / self.n_steps) / COOL_DOWN_SHARE)
        )
        return {"optimizer": adam, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        """Drop the gradients, without the profiling that takes most of `zero_grad`'s time."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss of a batch."""
        step = self._compiled if self._compiled and self._compiled.applies_to(batch) else self._step
        loss, terms = step(batch, float(self.kl_weight))
        self._terms["train"].append(terms)
        if not math.isfinite(loss.item()):
            raise FloatingPointError(
                f"The loss became {loss.item()} in epoch {self.current_epoch + 1}. Build a new model and train it "
                "with a lower `lr`, and look for cells with extreme counts."
            )
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Record the terms of a batch."""
        self._terms["validation"].append(self._step(batch, 1.0)[1])

    def on_train_epoch_end(self) -> None:
        """Log the epoch's training terms."""
        self._log_terms("train")

    def on_validation_epoch_end(self) -> None:
        """Log the epoch's validation terms."""
        self._log_terms("validation")

    def _step(self, batch: Batch, kl_weight: float) -> tuple[Tensor, Tensor]:
        """Return the loss, and its unweighted terms: those of the ELBO, and then those of `_weights`."""
        latents, _, output = self.forward(batch, loss_kwargs={"kl_weight": kl_weight})
        penalties = torch.hstack([self._dependence(batch, latents), *output.extra_metrics.values()])
        elbo_terms = torch.stack([*output.reconstruction_loss.values(), *output.kl_local.values()]).mean(dim=1)
        loss = output.loss + (penalties * elbo_terms.new_tensor(list(self._weights.values()))).sum()
        return loss, torch.cat([elbo_terms, penalties]).detach()

    def _dependence(self, batch: Batch, latents: dict[str, Tensor]) -> Tensor:
        """Return the dHSIC terms, over the cells of every process."""
        # In validation, every process has the whole minibatch already.
        whole = gather_rows if self.module.training else torch.as_tensor
        if self.objective.paper:
            return paper_hsic(*(whole(latents[space]) for space in SPACES))
        target, background = (whole(latents[f"{space}_mean"]) for space in SPACES)
        return dependence(target, background, [whole(batch[f"label_{i}"]) for i in self._labelled], self._pairs)

    def _log_terms(self, mode: str) -> None:
        if steps := self._terms.pop(mode, None):
            terms = dict(zip([*_ELBO_TERMS, *self._weights], torch.stack(steps).mean(dim=0), strict=True))
            elbo = sum(terms[name] for name in _ELBO_TERMS)
            penalty = sum(weight * terms[name] for name, weight in self._weights.items())
            terms |= {"elbo": elbo, "objective": elbo + penalty}
            for name, value in terms.items():
                self.log(f"{name}_{mode}", value, prog_bar=name == "objective", sync_dist=self.use_sync_dist)


class StopAfterWarmUp(EarlyStopping):
    """Early stopping that ignores the KL warm-up. scvi-tools' own is off under DDP, and warms up anew on resuming."""

    def __init__(self, patience: int) -> None:
        super().__init__(MONITOR, patience=patience, check_on_train_epoch_end=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the objective."""
        if trainer.current_epoch >= int(WARM_UP_SHARE * (trainer.max_epochs or 0)):
            super().on_validation_end(trainer, pl_module)


class RestoreBest(Callback):
    """Ends training with the weights of the epoch that had the lowest validation objective."""

    def __init__(self) -> None:
        self.lowest = torch.inf
        self.weights: dict[str, Tensor] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the weights if they are the best so far."""
        if (value := float(trainer.callback_metrics[MONITOR])) < self.lowest:
            self.lowest, self.weights = value, deepcopy(pl_module.state_dict())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Put them back."""
        if self.weights is not None:
            pl_module.load_state_dict(self.weights)

    def state_dict(self) -> dict[str, Any]:
        """Return what goes into a checkpoint."""
        return {"lowest": self.lowest, "weights": self.weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take it back."""
        vars(self).update(state_dict)
