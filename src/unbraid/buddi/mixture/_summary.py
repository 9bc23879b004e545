"""What a study found as a whole, as labelled tables. This is saved with the weights."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from torch import Tensor

from unbraid._stats._bulk_test import compare_bulk
from unbraid.buddi._results import Findings
from unbraid.buddi.data._study import Metadata, tensor
from unbraid.buddi.mixture._analysis import Answer
from unbraid.buddi.mixture._baseline import Baseline
from unbraid.buddi.mixture._composition import compare_composition
from unbraid.buddi.mixture._constants import LEVEL
from unbraid.buddi.mixture._describe import MixtureDescription
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._posterior import Estimates
from unbraid.buddi.mixture._verdicts import Verdicts
from unbraid.pp import _keys

ANY_TYPE = "any"
_RESPONSE_COLUMNS = ["contrast", "cell_type", "gene", "log2fc", "lower", "upper", "q"]


@dataclass(frozen=True)
class MixtureFindings(Findings):
    """With what composing and scoring samples need."""

    state_proportions: Tensor
    """The controls' mean proportions of cells, by state and then unknown."""
    usual_misfit: float = math.nan
    calibrations: dict[int, list[Tensor]] = field(default_factory=dict)
    """For each contrast, the offset and slope of each scored type's strengths, and their SD in the controls."""


def summarise(
    module: BuDDIModule, baseline: Baseline, answers: list[Answer], description: MixtureDescription
) -> MixtureFindings:
    """Tabulate the `answers`, given the `description` of all bulk samples."""
    study = baseline.study
    metadata = study.metadata
    compared = np.isin(np.flatnonzero(study.is_bulk), study.compared)
    states = description.tables[f"{metadata.shares_of}_states"][compared]
    parts = [_tabulate(baseline, answer, states) for answer in answers]
    tables = {"unknown_markers": _unknown_markers(module, baseline)}
    for key in parts[0] if parts else ():
        named = {name: own[key] for name, own in zip(metadata.contrast_names, parts, strict=True)}
        table = pd.concat(named, names=["contrast", None]).reset_index("contrast").reset_index(drop=True)
        tables[key] = _per_unit(table, metadata.coding.unit)
    replications = {
        name: answer.replication.table(metadata.cell_types)
        for name, answer in zip(metadata.contrast_names, answers, strict=True)
        if answer.replication is not None
    }
    if replications:
        tables["replication"] = (
            pd.concat(replications, names=["contrast", None]).reset_index("contrast").reset_index(drop=True)
        )
    if parts:
        labels = dict.fromkeys(_RESPONSE_COLUMNS[:3], "category")
        tables["responses"] = tables["responses"][_RESPONSE_COLUMNS].astype(labels)

    calibrations = {
        index: _calibrate(
            strengths.numpy()[compared], _design_for(answers[index])[:, : 1 + module.n_effects], study.design.controls
        )
        for index, (strengths, _) in description.scores.items()
    }
    controls = description.tables["cells_states"][compared][study.design.controls].mean()
    misfit = float(description.tables["misfit"]["misfit"].median())
    return MixtureFindings(tables, tensor(controls).clamp(min=1e-9), misfit, calibrations)


def _tabulate(baseline: Baseline, answer: Answer, states: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return one contrast's tables."""
    study = baseline.study
    regulation = _regulation(baseline, answer)
    responses = _responses(baseline, answer)
    unmeasured = regulation[~study.metadata.genes["measured"].to_numpy()[baseline.genes]].drop(columns="cell_types")
    if len(unmeasured):
        responses = pd.concat([responses, unmeasured.assign(cell_type=_keys.UNASSIGNED)])
    composition = compare_composition(states, study.metadata, _design_for(answer), study.design, answer.shift_error)
    return {
        "responses": responses,
        "regulation": regulation,
        "responders": _responders(study.metadata, answer.verdicts),
        "bulk": _bulk_changes(baseline, answer),
        "composition": composition,
    }


def _per_unit(table: pd.DataFrame, unit: float) -> pd.DataFrame:
    """Give fold changes per unit of a trend, which may run downwards."""
    if "log2fc" in table:
        source = ["log2fc", "lower", "upper"] if unit > 0 else ["log2fc", "upper", "lower"]
        table[["log2fc", "lower", "upper"]] = table[source].to_numpy() / unit
    return table


def _design_for(answer: Answer) -> np.ndarray:
    """Return the design with the contrast as its second column's coefficient. The covariates stay last."""
    matrix = answer.measurement.regression.design.matrix.copy()
    contrast = answer.measurement.comparison.contrast
    effect = int(contrast.argmax())
    matrix[:, contrast < 0] += matrix[:, [effect]]
    return matrix[:, [0, effect, *(column for column in range(1, len(contrast)) if column != effect)]]


def _columns(estimates: Estimates) -> dict[str, np.ndarray]:
    """Lay out estimates in log2, type by type."""
    logs = {"log2fc": estimates.mean, "lower": estimates.lower, "upper": estimates.upper}
    return {name: values.T.ravel() / math.log(2) for name, values in logs.items()} | {"q": estimates.q.T.ravel()}


def _type_names(baseline: Baseline) -> list[str]:
    return baseline.study.metadata.cell_types + [_keys.UNKNOWN] * baseline.has_unknown


def _responses(baseline: Baseline, answer: Answer) -> pd.DataFrame:
    genes = baseline.study.metadata.genes.index[baseline.genes]
    rows = pd.MultiIndex.from_product([_type_names(baseline), genes], names=["cell_type", "gene"])
    return pd.DataFrame(_columns(answer.posterior.types), rows)[baseline.reported.T.ravel()].reset_index()


def _regulation(baseline: Baseline, answer: Answer) -> pd.DataFrame:
    """Lay out the tissue's changes. Only a call is placed, and only in a gene that the reference measured."""
    genes = baseline.study.metadata.genes.iloc[baseline.genes]
    table = pd.DataFrame({"gene": genes.index, **_columns(answer.posterior.tissue), "cell_types": ANY_TYPE})
    sets = answer.posterior.sets
    leaves_some_out = ~sets[:, : len(answer.verdicts.p)].all(axis=1)
    placed = (table["q"].to_numpy() < LEVEL) & leaves_some_out & genes["measured"].to_numpy()
    names = np.array(_type_names(baseline))
    table.loc[placed, "cell_types"] = [" | ".join(names[members]) for members in sets[placed]]
    return table


def _responders(metadata: Metadata, verdicts: Verdicts) -> pd.DataFrame:
    types = metadata.cell_types
    group = {k: " | ".join(types[j] for j in sorted(members)) for members in verdicts.groups for k in members}
    return pd.DataFrame(
        {
            "cell_type": types,
            "responded": np.select([verdicts.yes, verdicts.ruled_out], ["yes", "no"], "undetermined").astype(object),
            "group": [group.get(k, "") for k in range(len(types))],
            "evidence": verdicts.evidence,
            "p": verdicts.p,
        }
    )


def _bulk_changes(baseline: Baseline, answer: Answer) -> pd.DataFrame:
    """Test the bulk as a whole, adjusted for the latent factors as far as chance set them apart."""
    study = baseline.study
    design = np.column_stack([_design_for(answer), answer.measurement.factors()])
    first, last = study.compared[[0, -1]]
    is_one_run = last - first + 1 == len(study.compared)  # A slice takes no memory.
    values = study.expression[first : last + 1] if is_one_run else study.expression[study.compared]
    contrast = np.eye(design.shape[1])[1]
    of_chance = np.zeros(values.shape[1])
    of_chance[baseline.genes] = answer.measurement.variance_of_chance()
    is_counts = study.metadata.unit == "counts"
    table = compare_bulk(values, design, study.design.subjects, contrast, counts=is_counts, extra_variance=of_chance)
    return table.set_axis(study.metadata.genes.index.rename("gene")).dropna().reset_index()


def _unknown_markers(module: BuDDIModule, baseline: Baseline) -> pd.DataFrame:
    """List the well-read genes that get most of their reads from unknown cells, those with the largest excess first."""
    parts = (
        baseline.profiles
        * baseline.proportions.mean(axis=0)
        * module.platform[baseline.genes, None].exp().cpu().numpy()
    )
    table = pd.DataFrame(
        {
            "gene": baseline.study.metadata.genes.index[baseline.genes],
            "fraction": parts[:, -1] / parts.sum(axis=1),
            "cpm": 1e6 * parts.sum(axis=1) / parts.sum(),
        }
    )
    table = table[baseline.marks_unknown]
    excess = table["cpm"] * (2 * table["fraction"] - 1)
    return table.loc[excess.sort_values(ascending=False).index].reset_index(drop=True)


def _calibrate(strengths: np.ndarray, matrix: np.ndarray, controls: np.ndarray) -> list[Tensor]:
    """Return an offset, a slope, and the controls' scatter, for `strengths` (samples by types).

    Less the offset and over the slope, they average 0 in the contrast's baseline and 1 in its own samples.
    """
    coefficients = np.linalg.pinv(matrix) @ strengths
    fitted = matrix @ coefficients
    column = matrix[:, 1]
    offset = (fitted - column[:, None] * coefficients[1])[column != 0].mean(axis=0)
    scatter = np.sqrt(np.square(strengths - fitted)[controls].mean(axis=0))
    return [tensor(offset), tensor(coefficients[1]), tensor(scatter)]
