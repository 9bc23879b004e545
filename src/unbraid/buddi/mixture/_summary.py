"""What a study found as a whole, as labelled tables. This is saved with the weights."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unbraid._stats._bulk_test import compare_bulk
from unbraid.buddi._results import Findings
from unbraid.buddi.data._study import MIN_READS, Metadata, tensor
from unbraid.buddi.mixture._analysis import Analysis, Answer, calibration
from unbraid.buddi.mixture._composition import compare_composition
from unbraid.buddi.mixture._describe import MixtureDescription
from unbraid.buddi.mixture._factors import principal_axes
from unbraid.buddi.mixture._posterior import q_values
from unbraid.buddi.mixture._verdicts import p_values, significant
from unbraid.pp import _keys

UNKNOWN_COLUMNS = ["gene", "fraction", "cpm"]
_RESPONSE_COLUMNS = ["contrast", "cell_type", "gene", "log2fc", "lower", "upper", "q"]


@dataclass(frozen=True)
class MixtureFindings(Findings):
    """With what composing and scoring samples need."""

    state_proportions: Tensor
    """The controls' mean proportions of cells, by state and then unknown."""
    usual_misfit: float = math.nan
    calibrations: dict[int, list[Tensor]] = field(default_factory=dict)
    """For each contrast, the offset and slope of each responding type's scores, and their SD in the controls."""


def summarise(analysis: Analysis, answers: list[Answer], description: MixtureDescription) -> MixtureFindings:
    """Tabulate the `answers`, given the `description` of all bulk samples."""
    study, metadata = analysis.study, analysis.study.metadata
    compared = np.isin(np.flatnonzero(study.is_bulk), study.compared)
    states = description.tables["cells_states"][compared]
    is_control = 1 - np.abs(study.design.effects).sum(axis=1).clip(max=1)
    controls = torch.tensor(np.average(states, axis=0, weights=is_control)).float().clamp(min=1e-9)
    tables, calibrations = {"unknown_markers": _unknown_markers(analysis)}, {}
    parts: dict[str, list[pd.DataFrame]] = {"responses": [], "responders": [], "bulk": [], "composition": []}
    for index, (name, answer) in enumerate(zip(metadata.contrast_names, answers, strict=True)):
        contrast = answer.contrast
        terms = [torch.ones_like(contrast.column), contrast.column, contrast.others, analysis.codes.covariates]
        design, bulk = torch.column_stack(terms).double().cpu().numpy(), _bulk_changes(analysis, answer, terms)
        unmeasured = bulk[~bulk["gene"].isin(metadata.genes.index[metadata.genes["measured"]])]
        responses = _responses(analysis, answer, tables["unknown_markers"]["gene"])
        found = {
            "responses": pd.concat([responses, unmeasured.assign(cell_type=_keys.UNASSIGNED)])
            if len(unmeasured)
            else responses,
            "responders": _responders(metadata, answer),
            "bulk": bulk,
            "composition": compare_composition(
                description.tables[f"{metadata.shares_of}_states"][compared], metadata, design, study.design
            ),
        }
        for key, table in found.items():
            if "lower" in table and metadata.coding.unit < 0:
                table[["lower", "upper"]] = table[["upper", "lower"]].to_numpy()
            parts[key].append(table.assign(contrast=name)[["contrast", *table.columns]])
        if description.scores and index in description.scores:
            scores = description.scores[index][0][torch.from_numpy(compared)].to(contrast.column.device)
            offset, slope, residuals = calibration(scores, contrast)
            scatter = (tensor(is_control / is_control.sum()).to(residuals.device) @ residuals.square()).sqrt()
            calibrations[index] = [offset.cpu(), slope.cpu(), scatter.cpu()]
    if answers:
        tables |= {key: pd.concat(own, ignore_index=True) for key, own in parts.items()}
        tables["responses"] = tables["responses"][_RESPONSE_COLUMNS].astype(
            dict.fromkeys(_RESPONSE_COLUMNS[:3], "category")
        )
    return MixtureFindings(tables, controls, float(description.tables["misfit"]["misfit"].median()), calibrations)


def _responses(analysis: Analysis, answer: Answer, unknown_markers: pd.Series) -> pd.DataFrame:
    """Lay out the posterior type by type, with the unknown cells for their own genes only."""
    metadata, found = analysis.study.metadata, answer.posterior
    rows = [[*metadata.cell_types, _keys.UNKNOWN], metadata.genes.index[analysis.genes.cpu().numpy()]]
    logs = torch.stack([found.mean, found.lower, found.upper]).mT.flatten(1).T / math.log(2) / metadata.coding.unit
    table = pd.DataFrame(
        logs.numpy(), pd.MultiIndex.from_product(rows, names=["cell_type", "gene"]), ["log2fc", "lower", "upper"]
    )
    table = table.assign(q=found.false_sign.T.flatten().numpy()).reset_index()
    table = table[(table["cell_type"] != _keys.UNKNOWN) | table["gene"].isin(unknown_markers)]
    return table.assign(q=q_values(table["q"].to_numpy()))


def _responders(metadata: Metadata, answer: Answer) -> pd.DataFrame:
    """Lay out the verdicts."""
    types = metadata.cell_types
    group = {k: " | ".join(types[j] for j in members) for members in answer.groups for k in members}
    return pd.DataFrame(
        {
            "cell_type": types,
            "responded": np.select(
                [significant(answer.evidence).numpy(), answer.ruled_out.numpy()], ["yes", "no"], "undetermined"
            ).astype(object),
            "group": [group.get(k, "") for k in range(len(types))],
            "evidence": answer.evidence.double().numpy(),
            "p": p_values(answer.evidence.double(), len(types)).numpy(),
        }
    )


def _bulk_changes(analysis: Analysis, answer: Answer, terms: list[Tensor]) -> pd.DataFrame:
    """Test the bulk as a whole, adjusted for the factors that are stronger than the average one (Kaiser's rule)."""
    study, axes, contrast = analysis.study, principal_axes(analysis.factors), answer.contrast
    strength = (analysis.factors @ axes).square().sum(0)
    factors = (analysis.factors + contrast.column[:, None] * contrast.difference) @ axes
    design = (
        torch.column_stack([*terms, (factors * strength.rsqrt())[:, strength > strength.mean()]]).double().cpu().numpy()
    )
    if np.linalg.matrix_rank(pd.DataFrame(design).groupby(study.design.units).mean()) > study.design.units.max() - 2:
        design = torch.column_stack(terms).double().cpu().numpy()
    first, last = study.compared[[0, -1]]
    values = (
        study.expression[first : last + 1]
        if last - first + 1 == len(study.compared)
        else study.expression[study.compared]
    )
    table = compare_bulk(
        values, design, study.design.subjects, np.eye(design.shape[1])[1], counts=study.metadata.unit == "counts"
    )
    table[["log2fc", "lower", "upper"]] /= study.metadata.coding.unit
    return table.set_axis(study.metadata.genes.index.rename("gene")).dropna().reset_index()


def _unknown_markers(analysis: Analysis) -> pd.DataFrame:
    """List the well-read genes that get most of their reads from unknown cells."""
    module, metadata, genes = analysis.module, analysis.study.metadata, analysis.genes
    parts = (module.reference + module.correction + module.platform[:, None])[genes].exp().cpu() * module.usual.cpu()
    table = pd.DataFrame(
        {
            "gene": metadata.genes.index[genes.cpu().numpy()],
            "fraction": (parts[:, -1] / parts.sum(1)).numpy(),
            "cpm": (1e6 * parts.sum(1) / parts.sum()).numpy(),
        }
    )
    table = table[(table["fraction"] > 0.5) & (table["cpm"] * metadata.depth / 1e6 >= MIN_READS)]
    return table.sort_values("fraction", ascending=False, ignore_index=True)
