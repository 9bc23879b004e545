"""What a saved StrastiveVI model leaves out: whatever stands for one person."""

from dataclasses import asdict, replace
from typing import Any

import pandas as pd
from torch import Tensor

from unbraid.strastive._module import StrastiveModule
from unbraid.strastive.data._covariates import Covariate, Role
from unbraid.strastive.data._fields import NO_BATCH
from unbraid.strastive.data._study import Study

Personal = dict[str, list[str]]
"""For each background and nuisance, the classes that only one donor has, as where the batch is the donor."""
_NEVER = -15.0
"""The logit of a class that is not to be predicted."""


def personal_levels(labels: pd.Series, donor: pd.Series) -> list[str]:
    """Return the labels that only one donor has."""
    counts = donor.groupby(labels.to_numpy()).nunique()
    return [str(level) for level in counts.index[counts == 1]]


def personal_classes(study: Study) -> Personal:
    """Find the personal classes of each background and nuisance. In a study of one donor, cell types are not."""
    roles: list[Role] = ["nuisance", "background"] if study.donor.nunique() > 1 else ["nuisance"]
    covariates = [c for c in study.labelled(*roles) if c.levels not in ([], [NO_BATCH])]
    return {c.name: personal_levels(study.column(c), study.donor) for c in covariates}


def restore_names(module: StrastiveModule, study: Study) -> Personal:
    """Give a loaded module's classes the names that its training data have. Returns those that are personal."""
    personal = personal_classes(study)
    restored = {}
    for ours, theirs in zip(module.covariates, study.covariates, strict=True):
        if ours.space != "target" and len(ours.levels) == len(theirs.levels) and theirs.name in personal:
            ours.levels = theirs.levels
            restored[ours.name] = personal[theirs.name]
    return restored


def anonymous(names: list[str], hidden: list[str]) -> list[str]:
    """Replace the `hidden` names by their positions among them."""
    return [f"one donor's ({hidden.index(name) + 1})" if name in hidden else name for name in names]


def anonymous_covariate(covariate: Covariate, personal: Personal) -> dict[str, Any]:
    """Return a covariate's fields, without the names of personal classes."""
    hidden = personal.get(covariate.name, []) if covariate.space != "target" else []
    return asdict(replace(covariate, levels=anonymous(covariate.levels, hidden)))


def anonymous_registry(registry: dict[str, Any], personal: Personal) -> dict[str, Any]:
    """Take the names of personal classes, and the notes that may quote them, out of a registry, in place."""
    for field in registry["field_registries"].values():
        if "covariate" in (state := field["state_registry"]):
            state |= {"covariate": anonymous_covariate(Covariate(**state["covariate"]), personal), "notes": []}
    return registry


def anonymous_weights(module: StrastiveModule, personal: Personal, query: list[str]) -> dict[str, Tensor]:
    """Return the weights, in which the decoder takes each personal class for the average, and no head finds it."""
    weights = module.state_dict()
    first = weights["decoder.0.weight"] = weights["decoder.0.weight"].clone()
    nuisances = [covariate for covariate in module.covariates if covariate.space == "nuisance"]
    widths = [covariate.width for covariate in nuisances]
    for covariate, block in zip(nuisances, first[:, -sum(widths) :].split(widths, dim=1), strict=True):
        hidden = [i for i, level in enumerate(covariate.levels) if level in personal.get(covariate.name, ())]
        block[:, hidden] = block.mean(dim=1, keepdim=True)
    for i, covariate in enumerate(module.covariates):
        hidden = [k for k, level in enumerate(covariate.levels) if level in personal.get(covariate.name, ())]
        if covariate.space == "background" and hidden:
            for name, value in ((f"heads.{i}.2.weight", 0.0), (f"heads.{i}.2.bias", _NEVER)):
                weights[name] = weights[name].clone()
                weights[name][hidden] = value
    if query:
        weights["query_batches"] = weights["query_batches"].clone()
        weights["query_batches"][[i for i, name in enumerate(query) if name in personal.get(nuisances[0].name, ())]] = 0
    return weights
