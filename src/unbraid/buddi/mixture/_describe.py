"""What a trained model says of each sample: proportions, scores and codes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor, nn

from unbraid.buddi._results import Description
from unbraid.buddi.data._samples import Samples
from unbraid.buddi.data._study import Metadata, tensor
from unbraid.buddi.mixture._constants import LEVEL
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._sample_fit import SampleFit, fit_samples, genes_to_fit, response_terms
from unbraid.pp import _keys

PATIENT_COLUMNS = ["contrast", "cell_type", "sample", "score", "lower", "upper"]
_DRAWS = 500
_BLOCK = 256


@dataclass(frozen=True)
class MixtureDescription(Description):
    """With the fit that it came from. Its tables include the `misfit`."""

    samples: Samples
    fit: SampleFit
    scores: dict[int, tuple[Tensor, Tensor]]
    """For each contrast, samples by the types that are scored: the raw strengths, and their SDs."""


def cell_sizes(metadata: Metadata, kind: str = "cells") -> Tensor:
    """Return each state's reads per cell or per unit of `"RNA"`, and for unknown cells those of the median type."""
    sizes = metadata.cell_sizes if kind == "cells" else metadata.coverage
    return tensor(np.append(sizes[metadata.type_of_state], np.median(sizes)))


def describe_mixture(module: BuDDIModule, metadata: Metadata, samples: Samples) -> MixtureDescription:
    """Fit each sample under the genes' posteriors."""

    def fitted(contrasts: list[int]) -> SampleFit:
        genes = genes_to_fit(module, contrasts)
        genes = genes[samples.present[genes]]
        terms = response_terms(module, contrasts)
        return fit_samples(module, samples.counts(genes), genes, terms, tensor(samples.measured))

    effects = list(range(module.n_effects))
    fit, scores = fitted(effects), {}
    for index, scored in enumerate(module.scored):
        if n := int(scored.sum()):
            # Responses to several doses are alike, so each is scored without the others.
            own = fit if effects == [index] else fitted([index])
            scores[index] = own.strength[:, :n], own.strength_sd[:, :n]
    tables = {"misfit": pd.DataFrame({"misfit": fit.misfit.double().numpy()}, samples.names)}
    member = nn.functional.one_hot(module.type_of_state.cpu()).double()
    to_rna = nn.functional.pad(torch.ones(len(member) - 1), (0, 1), value=float(module.unknown_size)).double()
    amounts, types = fit.log_proportions.double().softmax(1), [*metadata.cell_types, _keys.UNKNOWN]
    # Unknown cells that every sample has cannot be told from the platform. Only their upper bound counts them.
    beyond = amounts.clone()
    beyond[:, -1] = (amounts[:, -1] - float(module.unknown_floor) * amounts[:, :-1].sum(1)).clamp(min=0)
    for kind in ("RNA", "cells"):
        factor = to_rna / cell_sizes(metadata, kind)
        states = nn.functional.normalize(beyond * factor, p=1)
        lower, upper = _bounds(beyond, fit.covariance, module.level_covariance.cpu(), factor[:, None] * member)
        upper[:, -1] = _bounds(amounts, fit.covariance, module.level_covariance.cpu(), factor[:, None] * member)[1][
            :, -1
        ]
        estimate = states @ member
        for suffix, values in (
            ("", estimate),
            ("_lower", lower.minimum(estimate)),
            ("_upper", upper.maximum(estimate)),
        ):
            tables[kind + suffix] = pd.DataFrame(values.numpy(), samples.names, types)
        tables[f"{kind}_states"] = pd.DataFrame(states.numpy(), samples.names, [*metadata.states, _keys.UNKNOWN])
    codes = {"sample": fit.within, "technology": fit.technology, "slack": fit.slack[:, : int(module.n_factors)]}
    codes |= {"perturbation": fit.strength} if effects else {}
    return MixtureDescription(samples.names, samples.effects, tables, codes, samples, fit, scores)


def _bounds(amounts: Tensor, covariance: Tensor, level_covariance: Tensor, to_types: Tensor) -> tuple[Tensor, Tensor]:
    """Draw each sample's own error on the linear scale, where it holds near zero, and the shared one in logs."""
    own, common = torch.randn(2, _DRAWS, amounts.shape[1], generator=torch.Generator().manual_seed(0)).double()
    level, bounds = (common @ torch.linalg.cholesky(level_covariance.double()).T).exp(), []
    for part, errors in zip(amounts.split(_BLOCK), covariance.double().split(_BLOCK), strict=True):
        draws = (part[:, None] * (1 + own @ torch.linalg.cholesky_ex(errors).L.mT)).clamp(min=0) * level
        proportions = nn.functional.normalize(draws @ to_types, p=1, dim=2).numpy()
        bounds.append(torch.from_numpy(np.quantile(proportions, [LEVEL, 1 - LEVEL], axis=1)))
    lower, upper = torch.cat(bounds, 1)
    return lower, upper


def patient_table(
    description: MixtureDescription, module: BuDDIModule, metadata: Metadata, calibrations: dict[int, list[Tensor]]
) -> pd.DataFrame:
    """Lay out the scores, on the scale on which the training controls average 0 and the treated 1."""
    tables = []
    for index, (strength, sd) in description.scores.items():
        offset, slope, scatter = calibrations[index]
        sd = sd.maximum(scatter)  # Controls show how far scores stray without any response.
        types = np.array(metadata.cell_types)[module.scored[index, :-1].cpu().numpy()]
        score, margin = (
            ((strength - offset) / slope).T.flatten(),
            (stats.norm.isf(LEVEL) * sd / slope.abs()).T.flatten(),
        )
        rows = pd.MultiIndex.from_product(
            [[metadata.contrast_names[index]], types, description.names], names=PATIENT_COLUMNS[:3]
        )
        values = torch.stack([score, score - margin, score + margin], 1).double().numpy()
        tables.append(pd.DataFrame(values, rows, PATIENT_COLUMNS[3:]).reset_index())
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=PATIENT_COLUMNS)
