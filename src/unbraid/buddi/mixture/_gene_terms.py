"""Store each gene's terms in the module, so that any sample can be fitted and composed without the others."""

import numpy as np
import torch

from unbraid.buddi.data._study import tensor
from unbraid.buddi.mixture._analysis import Answer
from unbraid.buddi.mixture._baseline import Baseline
from unbraid.buddi.mixture._changes import normalised
from unbraid.buddi.mixture._codes import Codes, measured_cells
from unbraid.buddi.mixture._constants import BROAD, DRIFT, LEVEL, MISMATCH
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._noise import find_factors

_NO_READS = -30.0
_SYSTEMATIC = 0.5
"""The share of the platform term's variance by which a protocol also biases each type's log proportion."""


def store_gene_terms(module: BuDDIModule, codes: Codes, baseline: Baseline, answers: list[Answer]) -> None:
    """Fill the module's buffers, which must be on the CPU."""
    genes = baseline.genes
    module.usual[:] = tensor(baseline.proportions.mean(axis=0))
    _store_unknown(module, baseline)
    _store_level_error(module, codes, baseline)
    _store_regression(module, baseline)
    for index, answer in enumerate(answers):
        module.response[genes, index] = tensor(answer.response)
        module.scored[index, :-1] = torch.tensor(_is_scored(answer))
        if index < module.n_effects:
            explained = np.log((answer.changes.fractions * np.exp(answer.posterior.types.mean)).sum(axis=1))
            module.unassigned[genes, index] = tensor(answer.changes.change - explained)


def _store_unknown(module: BuDDIModule, baseline: Baseline) -> None:
    """Store the unknown cells' profile. If none were found it is empty, and no sample can be given any."""
    module.profiles[:, -1] = _NO_READS
    module.unknown_size.zero_()
    if baseline.has_unknown:
        module.profiles[baseline.genes, -1] = tensor(np.log(baseline.profiles[:, -1]))
        totals = baseline.profiles[baseline.study.informative[baseline.genes]].sum(axis=0)
        module.unknown_size.fill_(totals[-1] / totals[:-1].mean())
    module.unknown_floor.fill_((baseline.amounts[:, -1] / baseline.amounts[:, :-1].sum(axis=1)).min())


def _is_scored(answer: Answer) -> np.ndarray:
    """Flag the types with a `yes` or more calls than the FDR allows to be false, or else the probable ones."""
    n_known = len(answer.verdicts.p)
    n_calls = (answer.posterior.types.q[:, :n_known] < LEVEL).sum(axis=0)
    clear = answer.verdicts.yes | (n_calls > LEVEL * n_calls.sum())
    return clear if clear.any() else np.isin(np.arange(n_known), list(answer.regime.types))


def _store_regression(module: BuDDIModule, baseline: Baseline) -> None:
    """Find each gene's platform term, its loadings on factors and covariates, and its noise."""
    design = baseline.study.design
    solver = np.linalg.pinv(design.matrix)
    df = len(design.matrix) - np.linalg.matrix_rank(design.matrix)
    n_covariates = design.covariates.shape[1]
    learning = baseline.residuals(baseline.learning)
    sample_scale = np.median(learning - learning.mean(axis=1, keepdims=True), axis=0)
    learning = learning - sample_scale
    residuals = learning - learning @ solver.T @ design.matrix.T
    variance = (residuals**2).mean(axis=1)
    standardised = residuals / np.sqrt(variance + np.median(variance) + 1e-12)[:, None]
    axes = find_factors(standardised, df, module.loadings.shape[1] - n_covariates, fewest=1)
    # A factor that is mostly one subject's would show that person's expression, so it is not kept. Nor is a
    # covariate that singles out two samples, which may be one person's.
    axes = axes[:, _largest_share(axes, design.subjects) < 1 / 2]
    covariate_scale = design.covariates.std(axis=0) * (_largest_share(design.covariates, design.subjects) < 1 / 3)

    parts = []
    for block in baseline.blocks():
        data = baseline.residuals(block) - sample_scale
        coefficients = data @ solver.T
        residuals = data - coefficients @ design.matrix.T
        loadings = residuals @ axes
        parts.append((coefficients, loadings, np.square(residuals - loadings @ axes.T).sum(axis=1)))
    coefficients, loadings, squares = map(np.concatenate, zip(*parts, strict=True))

    genes = baseline.genes
    module.n_factors.fill_(axes.shape[1])
    module.platform[:] = _NO_READS
    module.platform[genes] = tensor(coefficients[:, 0])
    module.loadings[:] = 0
    module.loadings[genes, : axes.shape[1]] = tensor(loadings / np.sqrt(max(df, 1)))
    if n_covariates:
        module.loadings[genes, -n_covariates:] = tensor(coefficients[:, -n_covariates:] * covariate_scale)
    if df > axes.shape[1]:
        variance, _ = baseline.moderated(squares, df - axes.shape[1], slice(None))
        module.noise[genes] = tensor((variance - 1 / (baseline.level + 1)).clip(min=0) + DRIFT**2)
    else:
        module.noise[genes] = MISMATCH**2


def _largest_share(columns: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Return the largest part of each column's sum of squares that one subject has."""
    by_subject = np.zeros(columns.shape)
    np.add.at(by_subject, subjects, columns**2)
    return by_subject.max(axis=0) / by_subject.sum(axis=0)


@torch.no_grad()
def _store_level_error(module: BuDDIModule, codes: Codes, baseline: Baseline) -> None:
    """Find the error of log proportions that all samples share: the markers' own, and a bias of the protocol."""
    markers = baseline.study.markers[baseline.genes]
    usual = baseline.proportions.mean(axis=0)
    fractions = normalised(baseline.profiles[markers] * usual)
    variance = float(module.log_scale["platform"].exp()) ** 2 + (fractions**2 * baseline.variance[markers]).sum(axis=1)
    identity = np.eye(len(usual))
    covariance = np.linalg.inv((fractions / variance[:, None]).T @ fractions + identity / BROAD**2)
    information = np.linalg.inv(covariance + _SYSTEMATIC * np.median(variance) * identity)

    known = tensor(np.log(normalised(baseline.amounts[:, :-1])))
    counts, cells = (values.double().numpy() for values in measured_cells(known, module.to_cells, codes.measured.cpu()))
    totals = counts.sum(axis=1)
    measured = np.diag(totals @ cells) - (cells * totals[:, None]).T @ cells
    within_types = normalised((module.to_cells.numpy() > 0).T * usual[:-1])
    information[:-1, :-1] += within_types.T @ measured @ within_types
    module.level_covariance[:] = tensor(np.linalg.inv(information))
