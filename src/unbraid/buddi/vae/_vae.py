"""The VAE, as the public class sees it."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from unbraid._runtime._checks import InputError
from unbraid._runtime._training import seeded
from unbraid.buddi._decoder import Decoder, Schedule, Training
from unbraid.buddi._results import Description, Findings
from unbraid.buddi.data._samples import Samples
from unbraid.buddi.data._study import Metadata, Study, tensor
from unbraid.buddi.vae._alternating import DensePlan
from unbraid.buddi.vae._batches import DenseBatches
from unbraid.buddi.vae._classes import class_labels, condition_effects
from unbraid.buddi.vae._networks import UNKNOWN_CLASS, DenseModule, perceptron
from unbraid.buddi.vae._rows import cpm_blocks, genes_to_decode, summarise
from unbraid.buddi.vae._simulation import Posteriors, Simulation
from unbraid.pp import _keys

_LOGIT_MARGIN = 0.01


@dataclass(frozen=True)
class DenseFindings(Findings):
    """With the codes that profiles are composed from. A saved model may hold no one sample's."""

    mean_codes: dict[str, Tensor]
    """A row for each technology and condition, and the bulk's mean in each of the other spaces."""


class DenseDecoder(Decoder):
    """The paper's networks.

    `decoded_genes` are numbers of genes, and `conditions` the perturbation space's classes by the design's effects.
    """

    module_cls = DenseModule
    plan_cls = DensePlan
    default_sizes: ClassVar = {"n_hidden": 64, "n_latent": 16}
    default_schedule = Schedule(max_epochs=50, batch_size=32, lr=0.005)

    module: DenseModule
    findings: DenseFindings | None

    def __init__(
        self,
        metadata: Metadata,
        decoded_genes: np.ndarray,
        conditions: np.ndarray,
        options: dict[str, Any],
        module_cls: type,
    ) -> None:
        self.metadata = metadata
        self.read_genes = np.flatnonzero(metadata.genes["selected"])
        self.decoded_genes = decoded_genes
        self.conditions = conditions
        self.options = options
        self.sample_classifier: nn.Module | None = None
        n_classes = {"technology": len(metadata.technologies)}
        if metadata.coding.names:
            n_classes["perturbation"] = len(conditions)
        self.module = module_cls(
            len(self.read_genes),
            len(metadata.cell_types),
            n_classes,
            n_hidden=options["n_hidden"],
            n_latent=options["n_latent"],
            n_decoded=len(decoded_genes),
        )

    @classmethod
    def start(cls, study: Study, options: dict[str, Any], module_cls: type) -> Self:
        if study.design.covariates.size and study.metadata.coding.names:
            warnings.warn(
                "The dense decoder does not adjust for covariates: its responses include whatever differs with the "
                "condition. The mixture does adjust.",
                stacklevel=4,
            )
        with seeded(options["seed"]):
            decoder = cls(study.metadata, genes_to_decode(study), condition_effects(study), options, module_cls)
        decoder._set_scales(study)
        return decoder

    @torch.no_grad()
    def _set_scales(self, study: Study) -> None:
        """Scale each gene by its range in the training rows, and start the decoder at their mean."""
        module = self.module
        training = np.flatnonzero(~study.is_validation)
        read = summarise(study, training, self.read_genes)
        module.input_scale.set_range(read.low, read.high)
        module.centre[:] = module.input_scale(read.mean)
        module.typical[:] = summarise(study, np.flatnonzero(study.is_bulk), self.read_genes).mean
        decoded = summarise(study, training, self.decoded_genes)
        module.output_scale.set_range(decoded.low, decoded.high)
        last_layer = module.decoder[-1]
        assert isinstance(last_layer, torch.nn.Linear)
        last_layer.bias[:] = module.output_scale(decoded.mean).logit(_LOGIT_MARGIN)

    def training(self, study: Study, schedule: Schedule, plan_cls: type, *, resumes: bool) -> Training:
        if self.sample_classifier is None:
            n_samples = study.labels["sample"].max() + 1
            with seeded(self.options["seed"] + 1):
                self.sample_classifier = perceptron(self.options["n_latent"], self.options["n_hidden"], n_samples)
        plan = plan_cls(self.module, self.sample_classifier, lr=schedule.lr)
        data = DenseBatches(study, self.decoded_genes, schedule.batch_size)
        options = {"check_val_every_n_epoch": 1, "limit_val_batches": float(len(data.validation_rows) > 0)}
        return Training(plan, data, data.train_rows, data.validation_rows, options)

    def conclude(self, study: Study, describe_bulk: Callable[[], Description]) -> None:
        posteriors = self._posteriors(study)
        tables = {}
        if self.metadata.coding.names:
            simulation = Simulation(self.module, study, posteriors, self.options["seed"])
            tables["responses"] = simulation.responses(self.metadata.genes.index[self.decoded_genes])
        self.findings = DenseFindings(tables, _mean_codes(posteriors, study))

    @torch.no_grad()
    def _infer(self, cpm: Tensor) -> dict[str, Any]:
        was_training = self.module.training
        outputs = self.module.eval().inference(cpm)
        self.module.train(was_training)
        return outputs

    def _posteriors(self, study: Study) -> Posteriors:
        """Encode every row of the study."""
        rows = np.arange(len(study.names))
        blocks = [self._infer(cpm)["posteriors"] for cpm in cpm_blocks(study, rows, self.read_genes)]
        posteriors = {}
        for space in self.module.encoders:
            means, log_variances = zip(*(block[space] for block in blocks), strict=True)
            posteriors[space] = (torch.cat(means).cpu(), torch.cat(log_variances).cpu())
        return posteriors

    def describe(self, samples: Samples) -> Description:
        """Run the encoders and the predictor. A gene that the samples lack is set to its typical level."""
        present = torch.from_numpy(samples.present[self.read_genes])
        typical = self.module.typical.cpu()
        total = 1e6 * typical[present].sum() / typical.sum()
        cpm = total * nn.functional.normalize(samples.counts(self.read_genes), p=1)
        outputs = self._infer(torch.where(present, cpm, typical))
        cells = outputs["log_proportions"].cpu().double().softmax(1)
        rna = nn.functional.normalize(cells * tensor(self.metadata.cell_sizes / self.metadata.coverage), p=1)
        tables = {
            kind: pd.DataFrame(values.numpy(), samples.names, self.metadata.cell_types).assign(**{_keys.UNKNOWN: 0.0})
            for kind, values in (("cells", cells), ("RNA", rna))
        }
        codes = {space: code.cpu() for space, code in outputs["codes"].items()}
        return Description(samples.names, samples.effects, tables, codes)

    @property
    def composed_genes(self) -> np.ndarray:
        return self.decoded_genes

    @torch.no_grad()
    def compose(
        self, proportions: Tensor, sample: tuple[Description, int] | None, effects: Tensor | None, technology: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Decode a sample's own sample and slack codes, with the mean codes of a technology and a condition."""
        assert self.findings is not None
        if proportions[:, -1].any():
            raise InputError("The dense decoder has no profile for unknown cells.")
        means = self.findings.mean_codes
        codes = {
            "sample": means["sample"][0],
            "slack": means["slack"][0],
            "technology": means["technology"][technology],
        }
        own_effects = torch.zeros(self.conditions.shape[1])
        if sample is not None:
            description, row = sample
            codes |= {space: description.codes[space][row] for space in ("sample", "slack")}
            own_effects = tensor(np.nan_to_num(description.effects[row]))
        if "perturbation" in means:
            distances = (tensor(self.conditions) - (own_effects if effects is None else effects)).norm(dim=1)
            codes["perturbation"] = means["perturbation"][distances.argmin()]
        repeated = {space: code.expand(len(proportions), -1) for space, code in codes.items()}
        scaled = self.module.generative(nn.functional.normalize(proportions[:, :-1], p=1), repeated)["mean"]
        return self.module.output_scale.inverse(scaled).cpu(), {}

    def saved_state(self) -> dict[str, Any]:
        findings = self.findings and asdict(self.findings)
        return {"decoded_genes": self.decoded_genes, "conditions": self.conditions, "findings": findings}

    @classmethod
    def from_saved_state(
        cls, state: dict[str, Any], metadata: Metadata, options: dict[str, Any], module_cls: type
    ) -> Self:
        decoder = cls(metadata, state["decoded_genes"], state["conditions"], options, module_cls)
        decoder.findings = state["findings"] and DenseFindings(**state["findings"])
        return decoder


def _mean_codes(posteriors: Posteriors, study: Study) -> dict[str, Tensor]:
    """Average the codes by technology and by condition, and in the other spaces over the bulk."""
    bulk = np.where(study.is_bulk, 0, UNKNOWN_CLASS)
    classes = class_labels(study) | {"sample": bulk, "slack": bulk}
    means = {}
    for space, (codes, _) in posteriors.items():
        numbers = range(classes[space].max() + 1)
        means[space] = torch.stack([codes[classes[space] == number].mean(0) for number in numbers])
    return means
