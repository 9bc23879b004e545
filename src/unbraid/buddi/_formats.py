"""Older saved models, turned into today's as they load. Each step goes from one format to the next."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from unbraid.buddi.data._design import Coding
from unbraid.buddi.data._samples import CPM_OR_TPM
from unbraid.buddi.data._study import Metadata
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._start import to_cells
from unbraid.pp._identifiers import gene_identifiers

_PSEUDOCOUNT_READS = 5


def migrate(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Bring the `state` and the `weights` of a saved model up to date."""
    for step in (_from_format_1, _from_format_2)[format_version - 1 :]:
        content = step(content)
    return content


def _from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Give each decoder its own part of the state."""
    state = content["state"]
    findings = state.pop("findings")
    conditions = state["metadata"].pop("condition_effects")
    n_loadings = state.pop("n_loadings")
    if state["options"]["decoder"] == "dense":
        findings = findings and {key: findings[key] for key in ("tables", "mean_codes")}
        selected = np.flatnonzero(state["metadata"]["genes"]["selected"])
        state["decoder"] = {"decoded_genes": selected, "conditions": conditions, "findings": findings}
        content["weights"] = _dense_scales(content["weights"])
    else:
        findings = findings and {key: value for key, value in findings.items() if key != "mean_codes"}
        state["decoder"] = {"n_loadings": n_loadings, "findings": findings}
        if "correction" in content["weights"]:  # Those of format 1 are already today's.
            content["weights"] = _mixture_terms(content["weights"])
    return content


def _mixture_terms(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Keep what fits and composes a sample. Format 2 also saved the priors that only its training used."""
    kept = (
        "type_of_state to_cells fitted platform loadings n_factors noise response unassigned usual level_covariance "
        "unknown_size unknown_floor"
    )
    terms = {name: weights[name] for name in kept.split()}
    terms["profiles"] = weights["reference"] + weights["correction"]
    terms["profile_variance"] = weights["reference_variance"]
    terms["within"] = weights["within"] * (weights["log_scale.within"] / 2).exp()
    terms["counting"] = weights["log_scale.counting"].exp()
    terms["scored"] = weights["responded"]
    terms["log_scale.design"] = weights["log_scale.patients"]
    return terms | {name: weights[name] for name in ("log_scale.platform", "log_scale.noise")}


def _dense_scales(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Format 2 decoded the genes that it read, on one scale. It did not centre them, and filled gaps mid-range."""
    low = weights.pop("low")
    span = weights.pop("span")
    for scale in ("input_scale", "output_scale"):
        weights |= {f"{scale}.low": low, f"{scale}.span": span}
    return weights | {"centre": torch.zeros_like(low), "typical": low + span / 2}


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Convert the state and the weights. Results for the training samples go to the state's `stored`."""
    options, old, results = (content["state"][key] for key in ("options", "vocabulary", "results"))
    weights, types, dense = content["weights"], old["cell_types"], options["decoder"] == "dense"
    genes = gene_identifiers(old["genes"].index).join(old["genes"])
    if not dense and results:
        genes["selected"] = weights["decoder.markers"].numpy()
    coding, named = Coding(**old["coding"]), content["registry"]["setup_args"]["contrasts"] or []
    metadata = Metadata(
        genes=genes,
        cell_types=types,
        states=types,
        type_of_state=np.arange(len(types)),
        cell_sizes=old["cell_sizes"],
        coverage=np.ones(len(types)),
        shares_of=old["shares_of"],
        unit=CPM_OR_TPM if old["unit"] == "cpm" else old["unit"],
        depth=_PSEUDOCOUNT_READS * 1e6 / old["pseudocount"] if old["unit"] == "counts" else 1e6,
        coding=coding,
        contrasts=[
            [str(level) for level in pair] for pair in named if {str(level) for level in pair} <= set(coding.levels)
        ],
        technologies=old["classes"]["technology"],
    )
    state: dict[str, Any] = {"options": options, "metadata": metadata.to_state(), "n_loadings": 0, "findings": None}
    state["metadata"]["condition_effects"] = old["class_effects"]
    if results:
        tables, codes = dict(results["tables"]), dict(results["codes"])
        shares = results["shares"] | ({} if dense else {"hidden": tables.pop("hidden")})
        if not dense:
            codes["departure"] = codes.pop("offset") @ weights["decoder.loadings"].T
            tables["unknown_markers"] = pd.DataFrame(columns=["gene", "fraction", "cpm"])
        state["stored"] = {"names": old["samples"], "effects": old["effects"], "tables": shares, "codes": codes}
        mean_codes = results["class_codes"] | {
            space: codes[space].mean(0, keepdim=True) for space in ("sample", "slack")
        }
        calibrations = {index: list(torch.tensor([0.0, 1.0, 0.0])) for index in range(len(metadata.contrast_names))}
        misfit = np.nan if dense else float(shares["misfit"]["misfit"].median())
        state["findings"] = {
            "tables": tables,
            "state_proportions": torch.ones(len(types) + 1),
            "usual_misfit": misfit,
            "calibrations": calibrations,
            "mean_codes": mean_codes,
        }
    if dense:
        gone = ("selected", "sizes", "class_effects", "classifiers.sample.")
        weights = {name: value for name, value in weights.items() if not name.startswith(gone)}
    else:
        weights = _mixture_weights(weights, metadata, results)
    return content | {"state": state, "weights": weights}


@torch.no_grad()
def _mixture_weights(
    old: dict[str, torch.Tensor], metadata: Metadata, results: dict[str, Any] | None
) -> dict[str, torch.Tensor]:
    """Keep the decoder. Its networks only gave a first guess at proportions, which the likelihood does without."""
    n_effects, n_types = len(metadata.coding.names), len(metadata.cell_types)
    module = BuDDIModule(torch.arange(n_types), len(metadata.genes), n_effects, len(metadata.contrast_names), 0)
    module.profiles[:], module.platform[:] = old["decoder.log_profile"], old["decoder.platform"]
    module.fitted[:] = old["decoder.markers"]
    module.response[:, :n_effects], module.to_cells[:] = old["decoder.response"], to_cells(metadata)
    module.noise[module.fitted] = old["decoder.marker_variance"][module.fitted]
    if results:
        n = len(results["level_covariance"])
        module.level_covariance[:n, :n] = results["level_covariance"]
        if n == n_types:  # No unknown cells were found.
            module.profiles[:, -1], module.unknown_size = -30, torch.zeros(())
        for index, name in enumerate(metadata.coding.names):
            verdicts = results["tables"]["responders"].set_index("contrast").loc[name, "responded"]
            module.scored[index, :n_types] = torch.tensor((verdicts == "yes").to_numpy())
    return module.state_dict()
