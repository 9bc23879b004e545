"""The VAE, as the public class sees it."""

import os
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
from unbraid.buddi.data._samples import Samples, own_samples
from unbraid.buddi.data._study import Metadata, Study, tensor
from unbraid.buddi.vae._alternating import DensePlan
from unbraid.buddi.vae._batches import DenseSplitter
from unbraid.buddi.vae._classes import class_labels, condition_effects
from unbraid.buddi.vae._networks import DenseModule, perceptron
from unbraid.pp import _keys
from unbraid.pp._scaling import scaling_range
from unbraid.pp._units import per_million


@dataclass(frozen=True)
class DenseFindings(Findings):
    """With the codes that profiles are composed from."""

    mean_codes: dict[str, Tensor]
    """A row for each technology and condition, and one for each of the other spaces."""


class DenseDecoder(Decoder):
    """The paper's networks."""

    module_cls = DenseModule
    plan_cls = DensePlan
    default_sizes: ClassVar = {"n_hidden": 512, "n_latent": 64}
    default_schedule = Schedule(max_epochs=50, batch_size=64, lr=5e-4)

    module: DenseModule
    findings: DenseFindings | None

    def __init__(self, metadata: Metadata, conditions: np.ndarray, options: dict[str, Any], module_cls: type) -> None:
        self.metadata = metadata
        self.conditions = conditions
        self.options = options
        self.sample_classifier: nn.Module | None = None
        n_classes = {"technology": len(metadata.technologies)}
        if metadata.coding.names:
            n_classes["perturbation"] = len(conditions)
        sizes = {name: options[name] for name in self.default_sizes}
        self.module = module_cls(len(self.composed_genes), len(metadata.cell_types), n_classes, **sizes)

    @classmethod
    def start(cls, study: Study, options: dict[str, Any], module_cls: type) -> Self:
        with seeded(options["seed"]):
            decoder = cls(study.metadata, condition_effects(study), options, module_cls)
        training = per_million(study.expression[:, decoder.composed_genes])[~study.is_validation]
        decoder.module.low[:], decoder.module.span[:] = map(tensor, scaling_range(training))
        return decoder

    def training(self, study: Study, schedule: Schedule, plan_cls: type, *, resumes: bool) -> Training:
        if self.sample_classifier is None:
            n_samples = study.labels["sample"].max() + 1
            with seeded(self.options["seed"] + 1):
                self.sample_classifier = perceptron(self.options["n_latent"], self.options["n_hidden"], n_samples)
        plan = plan_cls(self.module, self.sample_classifier, lr=schedule.lr)
        data = DenseSplitter(study, schedule.batch_size)
        options = {"check_val_every_n_epoch": 1, "limit_val_batches": float(data.validates)}
        return Training(plan, data, data.train_idx, data.val_idx, options)

    def conclude(
        self, study: Study, describe_bulk: Callable[[], Description], checkpoint_dir: str | os.PathLike[str] | None
    ) -> None:
        codes = self.describe(own_samples(study, np.arange(len(study.names)))).codes
        classes = class_labels(study) | dict.fromkeys(("sample", "slack"), np.where(study.is_bulk, 0, -1))
        means = {
            space: torch.stack([own[classes[space] == k].mean(0) for k in range(classes[space].max() + 1)])
            for space, own in codes.items()
        }
        self.findings = DenseFindings({}, means)
        self.findings.tables["responses"] = self._responses(describe_bulk())

    @torch.no_grad()
    def describe(self, samples: Samples) -> Description:
        """Run the encoders and the predictor. A missing gene is set to a middling level."""
        module, metadata, genes = self.module, self.metadata, self.composed_genes
        counts, present = samples.counts(genes), torch.from_numpy(samples.present[genes])
        middle = (module.low + module.span / 2).cpu()
        cpm = nn.functional.normalize(counts, p=1) * 1e6 * middle[present].sum() / middle.sum()
        was_training, outputs = module.training, module.eval().inference(torch.where(present, cpm, middle))
        module.train(was_training)
        cells = outputs["log_proportions"].cpu().double().softmax(1)
        rna = nn.functional.normalize(cells * tensor(metadata.cell_sizes / metadata.coverage), p=1)
        tables = {
            kind: pd.DataFrame(values.numpy(), samples.names, metadata.cell_types).assign(**{_keys.UNKNOWN: 0.0})
            for kind, values in (("cells", cells), ("RNA", rna))
        }
        codes = {space: outputs[space].cpu() for space in module.encoders}
        return Description(samples.names, samples.effects, tables, codes)

    @property
    def composed_genes(self) -> np.ndarray:
        return np.flatnonzero(self.metadata.genes["selected"])

    @torch.no_grad()
    def compose(
        self, proportions: Tensor, sample: tuple[Description, int] | None, effects: Tensor | None, technology: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Decode the sample's codes and the classes' mean codes."""
        assert self.findings is not None
        if proportions[:, -1].any():
            raise InputError("The dense decoder has no profile for unknown cells.")
        means = self.findings.mean_codes
        codes = {
            space: means[space][0] if sample is None else sample[0].codes[space][sample[1]]
            for space in ("sample", "slack")
        }
        codes["technology"] = means["technology"][technology]
        if "perturbation" in means:
            if effects is None:
                effects = torch.zeros(1) if sample is None else tensor(np.nan_to_num(sample[0].effects[sample[1]]))
            codes["perturbation"] = means["perturbation"][(tensor(self.conditions) - effects).norm(dim=1).argmin()]
        repeated = {space: code.expand(len(proportions), -1) for space, code in codes.items()}
        scaled = self.module.generative(nn.functional.normalize(proportions[:, :-1], p=1), repeated)["mean"]
        return (scaled * self.module.span + self.module.low).cpu(), {}

    def _responses(self, description: Description) -> pd.DataFrame:
        """Compare the pure profiles under each effect and under the control, averaged over samples."""
        metadata = self.metadata
        names, pure = metadata.coding.names, torch.eye(len(metadata.cell_types) + 1)[:-1]

        def logs(effects: Tensor) -> Tensor:
            samples = ((description, row) for row in range(len(description.names)))
            total = sum((self.compose(pure, sample, effects, -1)[0] + 1).log2() for sample in samples)
            return torch.as_tensor(total).flatten() / len(description.names) / metadata.coding.unit

        control = logs(torch.zeros(len(names)))
        rows = [names, metadata.cell_types, metadata.genes.index[self.composed_genes]]
        changes = torch.cat([torch.empty(0), *(logs(effects) - control for effects in torch.eye(len(names)))])
        table = pd.DataFrame(
            {"log2fc": changes.numpy()}, pd.MultiIndex.from_product(rows, names=["contrast", "cell_type", "gene"])
        )
        return table.assign(lower=np.nan, upper=np.nan, q=np.nan).reset_index()

    def saved_state(self) -> dict[str, Any]:
        return {"conditions": self.conditions, "findings": self.findings and asdict(self.findings)}

    @classmethod
    def from_saved_state(
        cls, state: dict[str, Any], metadata: Metadata, options: dict[str, Any], module_cls: type
    ) -> Self:
        decoder = cls(metadata, state["conditions"], options, module_cls)
        decoder.findings = state["findings"] and DenseFindings(**state["findings"])
        return decoder
