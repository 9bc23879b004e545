"""Models of earlier formats, turned into today's as they load."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from unbraid.strastive._module import SPACES
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._fields import NO_BATCH
from unbraid.strastive.data._identity import digest_of
from unbraid.strastive.data._study import ALL


def migrate(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Bring the content of a file up to date, one format at a time."""
    for step in (_from_format_1, _from_format_2, _from_format_3)[format_version - 1 :]:
        content = step(content)
    return content


def _from_format_3(content: dict[str, Any]) -> dict[str, Any]:
    """Bring a file to format 4. The weights of its output layers were features x units."""
    weights = content["weights"]
    turned = {name: value.T for name, value in weights.items() if name.startswith("output.") and value.ndim == 2}
    return content | {"weights": weights | turned}


def _from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Bring a file to format 3. It moved every type unless it named some, and named no target for a calibration."""
    state = {"_out_of_fold": None, "_personal": {}} | content["state"]
    responses = state["_responses"].items()
    condition = state["_condition"]
    changes = {
        "_responses": {name: old | {"cell_types": old["cell_types"] or [ALL]} for name, old in responses},
        "_condition": condition and {"key": condition[0], "control": condition[1], "target": None},
        "_identity": state["_identity"] | {"n_cells": sum(map(len, content["split"]))},
        "_is_query": bool(state["_query_batches"] or condition),
    }
    return content | {"state": state | changes}


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Bring a file to format 2. Its encoders counted every gene in full."""
    ones = torch.ones(len(content["state"]["_features"]))
    weights = content["weights"] | {f"encoders.{space}.0.reliability": ones for space in SPACES}
    return content | {"state": _state_from_format_1(content["state"]), "weights": weights}


def _state_from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Rearrange the state of format 1, which had no nuisance but the batch, and one step for all cell types."""
    roles = state["_roles"]
    batches = state["_batches"]
    covariates = [Covariate(**fields) for fields in state["covariates"]]
    batch = Covariate(roles["batch_key"] or "batch", "nuisance", "categorical", batches)
    by_person = batches != [NO_BATCH] and roles["batch_key"] in (roles["donor_key"], roles["sample_key"])
    out_of_fold = None
    if (table := state["_out_of_fold"]) is not None:
        targets = [c for c in covariates if c.space == "target" and c.kind != "graph"]
        scores = {t.name: (table[t.score_columns].to_numpy(np.float32) - t.mean) / t.scale for t in targets}
        out_of_fold = table["fold"].to_numpy(), scores
    declared = [*roles["target_keys"], *roles["background_keys"], roles["batch_key"]]
    return state | {
        "covariates": [*state["covariates"], asdict(batch)],
        "confounders": state["confounders"].assign(declared=lambda table: table["column"].isin(declared)),
        "_identity": {"digest": digest_of(state["_digests"]), "checksums": None, "cells": state["_digests"]},
        "_responses": {name: {"steps": {ALL: steps}, "cell_types": []} for name, steps in state["_slopes"].items()},
        "_reference": None,
        "_out_of_fold": out_of_fold,
        "_personal": {batch.name: batches} if by_person else {},
        "_query_batches": [],
        "_condition": None,
    }
