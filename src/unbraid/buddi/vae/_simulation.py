"""Each cell type's response, simulated as in the paper: decode the pure type under the codes of each condition."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unbraid._runtime._training import seeded
from unbraid.buddi.data._study import Study
from unbraid.buddi.vae._classes import condition_classes, condition_effects
from unbraid.buddi.vae._networks import DenseModule, draw

Posteriors = dict[str, tuple[Tensor, Tensor]]
"""For each space, the mean and the log variance of each row's code."""

_DRAWS = 256
_PSEUDOCOUNT_CPM = 1


@dataclass(frozen=True)
class Simulation:
    """A trained module, with the `posteriors` of every row of its study."""

    module: DenseModule
    study: Study
    posteriors: Posteriors
    seed: int

    def responses(self, genes: pd.Index) -> pd.DataFrame:
        """Return the table of every contrast, type and decoded gene. It has no intervals and no q-values."""
        metadata = self.study.metadata
        effects = self.effects()
        changes = np.stack(
            [
                effects[effect] - (0 if baseline is None else effects[baseline])
                for effect, baseline in metadata.comparisons
            ]
        )
        # CPM are relative, so a strong induction lowers every other gene. The median gene is taken as unchanged.
        changes -= np.median(changes, axis=2, keepdims=True)
        rows = pd.MultiIndex.from_product(
            [metadata.contrast_names, metadata.cell_types, genes], names=["contrast", "cell_type", "gene"]
        )
        table = pd.DataFrame({"log2fc": changes.ravel() / metadata.coding.unit}, rows)
        return table.assign(lower=np.nan, upper=np.nan, q=np.nan).reset_index()

    def effects(self) -> np.ndarray:
        """Return effects by types by genes, in log2: a regression of the conditions' profiles on the design.

        With plain levels, that is each level's profile less the control's.
        """
        design = condition_effects(self.study)
        profiles = torch.stack([self.pure_profiles(condition) for condition in range(len(design))])
        logs = (profiles + _PSEUDOCOUNT_CPM).log2().numpy()
        solver = np.linalg.pinv(np.column_stack([np.ones(len(design)), design]))
        return np.tensordot(solver[1:], logs, axes=1)

    @torch.no_grad()
    def pure_profiles(self, condition: int) -> Tensor:
        """Return types by genes: the mean CPM of each pure type in one class of the perturbation space.

        The sample, technology and slack codes are drawn together, each set from one bulk sample of a subject who
        was seen in the condition. In a paired study all conditions thus get the same draws. In an unpaired one each
        gets its own, as in the paper: there the subject tells the condition, and its code holds part of the response.
        """
        is_bulk = self.study.is_bulk
        in_condition = condition_classes(self.study) == condition
        subjects = self.study.labels["sample"]
        of_its_subjects = is_bulk
        if (in_condition & is_bulk).any():
            in_condition &= is_bulk
            of_its_subjects = is_bulk & np.isin(subjects, subjects[in_condition])
        with seeded(self.seed):
            rows = _choose(of_its_subjects)
            codes = {space: self._draw(space, rows) for space in self.posteriors if space != "perturbation"}
            codes["perturbation"] = self._draw("perturbation", _choose(in_condition))
        profiles = []
        for pure in torch.eye(len(self.study.metadata.cell_types)):
            scaled = self.module.generative(pure.expand(_DRAWS, -1), codes)["mean"]
            profiles.append(self.module.output_scale.inverse(scaled.mean(0)).cpu())
        return torch.stack(profiles)

    def _draw(self, space: str, rows: Tensor) -> Tensor:
        mean, log_variance = self.posteriors[space]
        return draw(mean[rows], log_variance[rows])


def _choose(allowed: np.ndarray) -> Tensor:
    """Return a row for each draw, spread evenly over the allowed ones."""
    rows = torch.from_numpy(np.flatnonzero(allowed))
    return rows[torch.linspace(0, len(rows) - 1, _DRAWS).round().long()][torch.randperm(_DRAWS)]
