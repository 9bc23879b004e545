"""What the public class asks of a decoder. `mixture/` and `vae/` each hold one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
import pandas as pd
from lightning import LightningDataModule, LightningModule
from scvi.module.base import BaseModuleClass
from torch import Tensor

from unbraid._runtime._checks import InputError
from unbraid.buddi._results import Description, Findings
from unbraid.buddi.data._samples import Samples
from unbraid.buddi.data._study import Metadata, Study


@dataclass(frozen=True)
class Schedule:
    """How long and how fast to train."""

    max_epochs: int
    batch_size: int
    lr: float


class Training(NamedTuple):
    """What Lightning needs for one run."""

    plan: LightningModule
    data: LightningDataModule
    train_rows: np.ndarray
    validation_rows: np.ndarray
    trainer_options: dict[str, Any]


class Decoder(ABC):
    """One way to model a study: a module, its training, and the results that come from it.

    A new model calls `select_genes`, `start`, `training` and, after the run, `conclude`. A saved one calls
    `from_saved_state`, and then its weights are put in `module`. `options` are the arguments of `BuDDI`.
    """

    module_cls: ClassVar[type[BaseModuleClass]]
    plan_cls: ClassVar[type[LightningModule]]
    default_sizes: ClassVar[dict[str, int | None]]
    """`n_hidden` and `n_latent`; None for one that has no effect."""
    default_schedule: ClassVar[Schedule]
    has_intervals: ClassVar[bool] = False
    fits_states: ClassVar[bool] = False

    module: Any
    metadata: Metadata
    findings: Findings | None = None
    """None until `conclude` has run."""

    @classmethod
    def select_genes(cls, study: Study) -> np.ndarray:
        """Flag the genes that samples are fitted to. By default they are those of `unbraid.pp.select_genes`."""
        return study.metadata.genes["selected"].to_numpy()

    @classmethod
    @abstractmethod
    def start(cls, study: Study, options: dict[str, Any], module_cls: type) -> Self:
        """Return an untrained decoder."""

    @property
    def can_resume(self) -> bool:
        """Whether training can go on from here. If not, it starts afresh."""
        return True

    @abstractmethod
    def training(self, study: Study, schedule: Schedule, plan_cls: type, *, resumes: bool) -> Training:
        """Prepare a run, which either is the first or `resumes` from an earlier one."""

    @abstractmethod
    def conclude(self, study: Study, describe_bulk: Callable[[], Description]) -> None:
        """Set `findings` from the module as it stands. `describe_bulk` describes the training bulk, only once."""

    @abstractmethod
    def describe(self, samples: Samples) -> Description:
        """Return the samples' proportions and codes. No sample's result depends on another's."""

    def sample_tables(self, description: Description) -> dict[str, pd.DataFrame]:
        """Return the tables of described samples that also need the findings: `fit` and `patients`."""
        return {}

    @property
    @abstractmethod
    def composed_genes(self) -> np.ndarray:
        """The numbers of the genes that `compose` gives."""

    @abstractmethod
    def compose(
        self, proportions: Tensor, sample: tuple[Description, int] | None, effects: Tensor | None, technology: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a profile in CPM for each row of `proportions` (types, then unknown), and any layers of that shape.

        `sample` is a description and a row of it, or None for the average control. Without `effects`, a sample
        stays in its own condition.
        """

    def score(self, samples: Samples, programmes: dict[str, dict[str, Tensor]]) -> pd.DataFrame:
        """Return the table of patients' scores for given responses: genes' log fold changes, by name and cell type."""
        refuse_uncertainty()

    def rehearse(
        self,
        study: Study,
        refit: Callable[[Study], Findings],
        responder: int,
        effect: int,
        n_genes: int,
        log2fc: float,
        rng: np.random.Generator,
    ) -> dict[str, object]:
        """Plant a response in one type of a copy of `study`, `refit` that, and return a row of what was found."""
        refuse_uncertainty()

    @abstractmethod
    def saved_state(self) -> dict[str, Any]:
        """Return all that is saved beside the weights, the options and the metadata. It describes no one person."""

    @classmethod
    @abstractmethod
    def from_saved_state(
        cls, state: dict[str, Any], metadata: Metadata, options: dict[str, Any], module_cls: type
    ) -> Self:
        """Undo `saved_state`, with a module that can take the saved weights."""


def refuse_uncertainty() -> NoReturn:
    """Refuse a result that needs intervals, for a decoder that has none."""
    raise InputError("The dense decoder has no measure of uncertainty, which this needs. Use the mixture.")
