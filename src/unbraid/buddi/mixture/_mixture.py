"""The mixture model, as the public class sees it."""

import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unbraid.buddi._decoder import Decoder, Schedule, Training
from unbraid.buddi._results import Description, Findings
from unbraid.buddi.data._samples import Samples, own_samples
from unbraid.buddi.data._study import Metadata, Study
from unbraid.buddi.mixture import _rehearsal
from unbraid.buddi.mixture._analysis import analyse
from unbraid.buddi.mixture._baseline import Baseline
from unbraid.buddi.mixture._codes import Codes
from unbraid.buddi.mixture._constants import MAX_FACTORS
from unbraid.buddi.mixture._describe import MixtureDescription, describe_mixture, patient_table
from unbraid.buddi.mixture._expression import MixtureComposer
from unbraid.buddi.mixture._gene_terms import store_gene_terms
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._plan import BuDDIPlan
from unbraid.buddi.mixture._scores import Programme, cell_programmes, score_programmes
from unbraid.buddi.mixture._splitter import STEPS_PER_EPOCH, MixtureSplitter
from unbraid.buddi.mixture._start import load_reference, new_codes
from unbraid.buddi.mixture._summary import MixtureFindings, summarise
from unbraid.pp import _keys

# Adam moves a parameter by about `lr` a step, and log proportions and variances start several units from their values.
_SHORTEST_PATH = 5
_POOR_MISFIT, _POOR_MISFIT_RATIO, _POOR_UNKNOWN = 0.25, 2.5, 0.3


class MixtureDecoder(Decoder):
    """Bulk as a sum over cell types."""

    module_cls = BuDDIModule
    plan_cls = BuDDIPlan
    default_sizes: ClassVar = {"n_hidden": None, "n_latent": MAX_FACTORS}
    default_schedule = Schedule(max_epochs=10, batch_size=64, lr=0.05)
    has_intervals = True
    fits_states = True

    module: BuDDIModule
    findings: MixtureFindings | None

    def __init__(self, metadata: Metadata, n_loadings: int, module_cls: type) -> None:
        self.metadata = metadata
        self.n_loadings = n_loadings
        self.codes: Codes | None = None
        self.programmes: dict[str, Programme] = {}
        sizes = len(metadata.genes), len(metadata.coding.names), len(metadata.contrast_names), n_loadings
        self.module = module_cls(torch.tensor(metadata.type_of_state), *sizes)

    @classmethod
    def select_genes(cls, study: Study) -> np.ndarray:
        """Draw genes at random, whatever their order: the most dispersed ones would bias the priors."""
        return np.isin(
            np.arange(len(study.markers)),
            study.draw_genes(max(study.metadata.genes["selected"].sum(), 2 * study.markers.sum())),
        )

    @classmethod
    def start(cls, study: Study, options: dict[str, Any], module_cls: type) -> Self:
        n_factors = min(options["n_latent"], len(study.compared) // 2)
        decoder = cls(study.metadata, n_factors + study.design.covariates.shape[1], module_cls)
        load_reference(decoder.module, study)
        decoder.codes = new_codes(study)
        return decoder

    @property
    def can_resume(self) -> bool:
        """A saved file holds no sample's codes."""
        return self.codes is not None

    def training(self, study: Study, schedule: Schedule, plan_cls: type, *, resumes: bool) -> Training:
        if not resumes and schedule.max_epochs * STEPS_PER_EPOCH * schedule.lr < _SHORTEST_PATH:
            warnings.warn(
                f"With max_epochs={schedule.max_epochs} and lr={schedule.lr:g} the fit cannot converge, and its "
                f"results will be wrong. The defaults are {self.default_schedule.max_epochs} and "
                f"{self.default_schedule.lr}.",
                stacklevel=3,
            )
        data = MixtureSplitter(study)
        options = {"check_val_every_n_epoch": 1, "limit_val_batches": float(data.validates)}
        return Training(
            plan_cls(self.module, self.codes, lr=schedule.lr), data, study.compared, study.compared[:0], options
        )

    def conclude(self, study: Study, describe_bulk: Callable[[], Description]) -> None:
        assert self.codes is not None
        device = self.module.device
        baseline = Baseline(self.module.cpu(), self.codes.cpu(), study)
        answers = analyse(baseline, max_factors=self.n_loadings - study.design.covariates.shape[1])
        store_gene_terms(self.module, self.codes, baseline, answers)
        self.module.to(device)
        self.codes.to(device)
        self.programmes = {} if answers else cell_programmes(study)
        description = describe_bulk()
        assert isinstance(description, MixtureDescription)
        self.findings = summarise(self.module, baseline, answers, description)

    def describe(self, samples: Samples) -> MixtureDescription:
        description = describe_mixture(self.module, self.metadata, samples)
        if self.programmes:
            description.tables["patients"] = self.score(samples, self.programmes)
        return description

    def score(self, samples: Samples, programmes: dict[str, Programme]) -> pd.DataFrame:
        return score_programmes(self.module, self.metadata.cell_types, samples, programmes)

    def sample_tables(self, description: Description) -> dict[str, pd.DataFrame]:
        assert self.findings is not None
        limit = max(_POOR_MISFIT, _POOR_MISFIT_RATIO * self.findings.usual_misfit)
        fit = description.tables["misfit"].assign(unknown=description.tables[self.metadata.shares_of][_keys.UNKNOWN])
        fit["poor_fit"] = (fit["misfit"] > limit) | (fit["unknown"] > _POOR_UNKNOWN)
        tables = {"fit": fit.rename_axis("sample")}
        if "patients" in description.tables:
            tables["patients"] = description.tables["patients"].copy()
        elif isinstance(description, MixtureDescription):  # A file of format 1 stored no scores.
            tables["patients"] = patient_table(description, self.module, self.metadata, self.findings.calibrations)
        return tables

    @property
    def composed_genes(self) -> np.ndarray:
        return np.flatnonzero(self.metadata.genes["measured"])

    def compose(
        self, proportions: Tensor, sample: tuple[Description, int] | None, effects: Tensor | None, technology: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        assert self.findings is not None
        composer = MixtureComposer(self.module, self.metadata, self.findings)
        profiles, specificity = composer.compose(proportions, sample, effects, technology)
        return profiles, {"specificity": specificity}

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
        fit = self.describe(own_samples(study, study.compared)).fit
        response = _rehearsal.draw_response(study, responder, n_genes, log2fc, rng)
        found = refit(_rehearsal.plant(self.module, study, fit, effect, response, rng)).tables
        planted = pd.Series(response[:, responder].numpy(), self.metadata.genes.index)
        contrast, name = self.metadata.coding.names[effect], self.metadata.cell_types[responder]
        return _rehearsal.judge(found["responders"], found["responses"], contrast, name, planted)

    def saved_state(self) -> dict[str, Any]:
        return {
            "n_loadings": self.n_loadings,
            "programmes": self.programmes,
            "findings": self.findings and asdict(self.findings),
        }

    @classmethod
    def from_saved_state(
        cls, state: dict[str, Any], metadata: Metadata, options: dict[str, Any], module_cls: type
    ) -> Self:
        decoder = cls(metadata, state["n_loadings"], module_cls)
        decoder.programmes = state.get("programmes", {})
        decoder.findings = state["findings"] and MixtureFindings(**state["findings"])
        return decoder
