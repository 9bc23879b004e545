"""The training objective: the ELBO, the heads, and the dHSIC penalties."""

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
from unbraid.strastive._independence import gaussian_kernel, label_kernel, normalised_hsic, paper_hsic, whiten
from unbraid.strastive._module import SPACES, StrastiveModule

MONITOR = "objective_validation"
WARM_UP_SHARE = 0.2
COOL_DOWN_SHARE = 0.4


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
        self._term_names: list[str] = []

    def configure_optimizers(self) -> dict[str, Any]:
        """Return Adam and its schedule."""
        adam = torch.optim.Adam(self.module.parameters(), lr=self.lr, fused=self.device.type in ("cpu", "cuda"))
        schedule = torch.optim.lr_scheduler.LambdaLR(
            adam, lambda step: min(1, (1 - step / self.n_steps) / COOL_DOWN_SHARE)
        )
        return {"optimizer": adam, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """Return the loss of a batch."""
        loss = self._step(batch, self.kl_weight, "train")
        if not loss.isfinite():
            raise FloatingPointError(
                f"The loss became {loss.item()} in epoch {self.current_epoch + 1}. Build a new model and train it "
                "with a lower `lr`, and look for cells with extreme counts."
            )
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        """Record the terms of a batch."""
        self._step(batch, 1.0, "validation")

    def on_train_epoch_end(self) -> None:
        """Log the epoch's training terms."""
        self._log_terms("train")

    def on_validation_epoch_end(self) -> None:
        """Log the epoch's validation terms."""
        self._log_terms("validation")

    def _step(self, batch: dict[str, Tensor], kl_weight: Tensor | float, mode: str) -> Tensor:
        latents, _, output = self.forward(batch, loss_kwargs={"kl_weight": kl_weight})
        penalties = self._dependence(batch, latents)
        for covariate in self.module.covariates:
            unit = covariate.scale**2 if self.objective.paper else 1
            weight = getattr(self.objective, covariate.space) * unit
            penalties[f"head_{covariate.name}"] = weight, output.extra_metrics[f"head_{covariate.name}"]
        penalty = sum(weight * value for weight, value in penalties.values())
        with torch.no_grad():
            terms = {name: value.mean() for name, value in (output.reconstruction_loss | output.kl_local).items()}
            terms["elbo"] = torch.stack(list(terms.values())).sum()
            terms |= {"objective": terms["elbo"] + penalty} | {name: value for name, (_, value) in penalties.items()}
            self._term_names = list(terms)
            self._terms[mode].append(torch.stack(list(terms.values())))
        return output.loss + penalty

    def _dependence(self, batch: dict[str, Tensor], latents: dict[str, Tensor]) -> dict[str, tuple[float, Tensor]]:
        """Return the weight and value of each dHSIC term, over the cells of every process."""
        # In validation, every process has the whole minibatch already.
        whole = gather_rows if self.module.training else torch.as_tensor
        if self.objective.paper:
            return {"hsic": (self.objective.hsic, paper_hsic(*(whole(latents[space]) for space in SPACES)))}
        labelled = {i: c for i, c in enumerate(self.module.covariates) if c.kind != "graph"}
        with_target, with_background = normalised_hsic(
            gaussian_kernel(whiten(whole(latents["target_mean"]))),
            gaussian_kernel(whole(latents["background_mean"])),
            *(label_kernel(whole(batch[f"label_{i}"])) for i in labelled),
        )[:2]
        terms = {"hsic": (self.objective.hsic, with_target[1])}
        for k, covariate in enumerate(labelled.values(), start=2):
            with_other_space = with_background if covariate.space == "target" else with_target
            terms[f"hsic_{covariate.name}"] = self.objective.label_hsic, with_other_space[k]
        return terms

    def _log_terms(self, mode: str) -> None:
        if steps := self._terms.pop(mode, None):
            for name, value in zip(self._term_names, torch.stack(steps).mean(dim=0), strict=True):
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
