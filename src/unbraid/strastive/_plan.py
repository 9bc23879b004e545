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

from unbraid._runtime._ranks import gather_rows
from unbraid.strastive._independence import dependence, paper_hsic
from unbraid.strastive._module import SPACES, Batch, StrastiveModule

MONITOR = "objective_validation"
WARM_UP_FRACTION = 0.2
COOL_DOWN_FRACTION = 0.4
_STEPS_PER_PROJECTION = 8
_ELBO_TERMS = ("reconstruction_loss", *(f"kl_{space}" for space in SPACES))


@dataclass(frozen=True)
class Objective:
    """The weights of the loss terms, relative to the negative ELBO of one cell.

    Attributes
    ----------
    target, background
        The heads of each space.
    hsic
        The dependence between the two spaces.
    label_hsic
        The dependence of each space on the other's labels, and of the target space on the nuisances.
    paper
        Use the paper's statistic, squared errors in the covariate's own unit, and cells drawn uniformly and whole.
    """

    target: float = 1000.0
    background: float = 100.0
    hsic: float = 100.0
    label_hsic: float = 300.0
    paper: bool = False


OBJECTIVES = {"scaled": Objective(), "paper": Objective(target=1, background=1, hsic=1, label_hsic=0, paper=True)}


class StrastivePlan(TrainingPlan):
    """Adds the heads and the dHSIC penalties to the module's loss, and trains with Adam.

    Each term is logged once an epoch, as `<term>_train` and `<term>_validation`. The logged `objective` always has a
    KL weight of 1, so that epochs can be compared. To change it, subclass it, and set `_training_plan_cls` in a
    subclass of :class:`~unbraid.StrastiveVI`.

    Parameters
    ----------
    module, objective
        The networks, and the weights of the terms.
    n_steps
        The length of the run. The learning rate falls to zero over its last two fifths.
    lr, weight_decay, eps
        Adam's settings.
    n_steps_kl_warmup, n_epochs_kl_warmup, min_kl_weight, max_kl_weight
        How the KL weight rises. By default it goes from 0 to 1 in the first fifth of the steps.
    """

    def __init__(
        self,
        module: StrastiveModule,
        objective: Objective,
        *,
        n_steps: int,
        lr: float = 4e-3,
        weight_decay: float = 0.0,
        eps: float = 1e-8,
        n_steps_kl_warmup: int | None = None,
        n_epochs_kl_warmup: int | None = None,
        min_kl_weight: float = 0.0,
        max_kl_weight: float = 1.0,
    ) -> None:
        super().__init__(
            module,
            lr=lr,
            weight_decay=weight_decay,
            eps=eps,
            n_steps_kl_warmup=max(1, int(WARM_UP_FRACTION * n_steps))
            if n_steps_kl_warmup is None
            else n_steps_kl_warmup,
            n_epochs_kl_warmup=n_epochs_kl_warmup,
            min_kl_weight=min_kl_weight,
            max_kl_weight=max_kl_weight,
        )
        self.objective = objective
        self.n_steps = n_steps
        self._terms: dict[str, list[Tensor]] = defaultdict(list)
        self._names: list[str] = []
        modelled = [covariate for covariate in module.covariates if covariate.space in SPACES]
        # Each label's key in a minibatch, with the name of its term and the space that must not depend on it.
        self._labels = {
            f"label_{i}": (f"hsic_{c.name}", int(c.space == "target"))
            for i, c in enumerate(modelled)
            if c.kind != "graph"
        }
        if sum(covariate.width for covariate in module.covariates[len(modelled) :]) > 1:
            self._labels["nuisances"] = ("hsic_nuisances", 0)
        self.weights = {"hsic": objective.hsic} | {name: objective.label_hsic for name, _ in self._labels.values()}
        for c in modelled:
            self.weights[f"head_{c.name}"] = getattr(objective, c.space) * (c.scale**2 if objective.paper else 1)

    def configure_optimizers(self) -> dict[str, Any]:
        """Return Adam and its schedule."""
        adam = torch.optim.Adam(
            [parameter for parameter in self.module.parameters() if parameter.requires_grad],
            lr=self.lr,
            eps=self.eps,
            weight_decay=self.weight_decay,
            fused=self.device.type in ("cpu", "cuda"),
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            adam, lambda step: min(1, (1 - step / self.n_steps) / COOL_DOWN_FRACTION)
        )
        return {"optimizer": adam, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        """Drop the gradients, without the profiling that takes most of `zero_grad`'s time."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        """Keep the target encoder blind to ambient RNA. The weights drift little in a few steps."""
        if batch_idx % _STEPS_PER_PROJECTION == 0 or batch_idx + 1 == self.trainer.num_training_batches:
            self.module.target_genes.project()

    def on_train_epoch_start(self) -> None:
        """Keep the reference's batch statistics, and no dropout, while query batches are fitted."""
        if self.module.query_batches is not None:
            self.module.eval()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss of a batch."""
        loss = self._step(batch, float(self.kl_weight), "train")
        if not math.isfinite(loss.item()):
            raise FloatingPointError(
                f"The loss became {loss.item()} in epoch {self.current_epoch + 1}. Build a new model and train it "
                "with a lower `lr`, and look for cells with extreme counts."
            )
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Record the terms of a batch."""
        self._step(batch, 1.0, "validation")

    def on_train_epoch_end(self) -> None:
        """Log the epoch's training terms."""
        self._log_terms("train")

    def on_validation_epoch_end(self) -> None:
        """Log the epoch's validation terms."""
        self._log_terms("validation")

    def penalties(self, batch: Batch, latents: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the unweighted dHSIC terms, over the cells of every process. Each needs an entry in `weights`."""
        # In validation, every process has the whole minibatch already.
        whole = gather_rows if self.module.training else torch.as_tensor
        if self.objective.paper:
            return {"hsic": paper_hsic(*(whole(latents[space]) for space in SPACES))}
        labels = {key: term for key, term in self._labels.items() if key in batch}
        target, background = (whole(latents[f"{space}_mean"]) for space in SPACES)
        bags = whole(batch["bag"]) if "bag" in batch else None
        matrix = dependence(target, background, [whole(batch[key]) for key in labels], bags)
        values = matrix.flatten().unbind()
        width = matrix.shape[1]
        return {"hsic": values[1]} | {name: values[row * width + k] for k, (name, row) in enumerate(labels.values(), 2)}

    def _step(self, batch: Batch, kl_weight: float, mode: str) -> Tensor:
        latents, _, output = self.forward(batch, loss_kwargs={"kl_weight": kl_weight})
        terms = self.penalties(batch, latents) | output.extra_metrics
        # Metrics that a subclass of the module adds are logged, and carry no weight.
        values = torch.stack(list(terms.values()))
        weights = [self.weights.get(name, 0.0) for name in terms]
        loss = output.loss + values @ values.new_tensor(weights)
        with torch.no_grad():
            elbo = torch.stack([*output.reconstruction_loss.values(), *output.kl_local.values()]).mean(dim=1)
            objective = loss + (1 - kl_weight) * elbo[1:].sum()
            self._terms[mode].append(torch.cat([objective[None], elbo, values]))
        self._names = ["objective", *output.reconstruction_loss, *output.kl_local, *terms]
        return loss

    def _log_terms(self, mode: str) -> None:
        if steps := self._terms.pop(mode, None):
            terms = dict(zip(self._names, torch.stack(steps).mean(dim=0), strict=True))
            terms["elbo"] = torch.stack([terms[name] for name in _ELBO_TERMS]).sum()
            for name, value in terms.items():
                self.log(f"{name}_{mode}", value, prog_bar=name == "objective", sync_dist=self.use_sync_dist)
            # The names that scvi-tools' callbacks watch by default.
            self.log(f"{mode}_loss", terms["objective"], sync_dist=self.use_sync_dist)


class StopAfterWarmUp(EarlyStopping):
    """Early stopping that ignores the KL warm-up. scvi-tools' own is off under DDP, and warms up anew on resuming."""

    def __init__(self, patience: int) -> None:
        super().__init__(MONITOR, patience=patience, check_on_train_epoch_end=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the objective."""
        if trainer.current_epoch >= int(WARM_UP_FRACTION * (trainer.max_epochs or 0)):
            super().on_validation_end(trainer, pl_module)


class RestoreBest(Callback):
    """Ends training with the weights of the epoch that had the lowest validation objective."""

    def __init__(self) -> None:
        self.lowest = torch.inf
        self.weights: dict[str, Tensor] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the weights if they are the best so far."""
        if (value := float(trainer.callback_metrics[MONITOR])) < self.lowest:
            self.lowest = value
            self.weights = deepcopy(pl_module.state_dict())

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
