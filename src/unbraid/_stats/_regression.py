"""Negative binomial regression of counts, for all genes at once."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

_MAX_STEPS = 12
_LARGEST_STEP = 2.0
_TOLERANCE = 1e-3


class CountFit(NamedTuple):
    """A fitted regression. Each array has a row for each gene.

    Attributes
    ----------
    coefficients
        In natural logs, for each term.
    mean, weights
        Each sample's fitted mean μ, and its weight 1 / (1/μ + φ): the precision of its log.
    covariance
        That of the coefficients, if the variance is as modelled.
    """

    coefficients: np.ndarray
    mean: np.ndarray
    weights: np.ndarray
    covariance: np.ndarray


def fit_counts(
    counts: np.ndarray,
    expected: np.ndarray,
    design: np.ndarray,
    dispersion: np.ndarray | float,
    groups: np.ndarray | None = None,
) -> CountFit:
    """Fit log μ = log expected + design · β + an intercept for each group, with the variance μ + φ μ².

    The method is Fisher scoring, with no log mean moving by more than 2 in a step.

    Parameters
    ----------
    counts
        Genes by samples. They must be positive: add a prior count in proportion to `expected`.
    expected
        Positive, for each sample or for each gene and sample.
    design
        Samples by terms, of full rank. It has an intercept if there are no `groups`, and otherwise none.
    dispersion
        φ, for all samples or for each.
    groups
        Each sample's group, numbered from 0. Their intercepts are profiled out, so there may be any number.
    """
    expected = np.broadcast_to(expected, counts.shape)
    overall = np.log(counts.sum(axis=1) / expected.sum(axis=1))[:, None]
    log_ratio = overall * np.ones(len(design))
    coefficients = log_ratio @ np.linalg.pinv(design).T * (groups is None)
    for _ in range(_MAX_STEPS):
        mean = expected * np.exp(log_ratio)
        weights = 1 / (1 / mean + dispersion)
        step, moves, _ = weighted_least_squares(counts / mean - 1, weights, design, groups)
        largest = np.abs(moves).max(axis=1, keepdims=True)
        damping = np.maximum(largest / _LARGEST_STEP, 1)
        coefficients += step / damping
        log_ratio += moves / damping
        if largest.max() < _TOLERANCE:
            break
    mean = expected * np.exp(log_ratio)
    weights = 1 / (1 / mean + dispersion)
    return CountFit(coefficients, mean, weights, weighted_least_squares(mean, weights, design, groups).covariance)


class LinearFit(NamedTuple):
    """Each row's coefficients, fitted values, and the inverse of its information."""

    coefficients: np.ndarray
    fitted: np.ndarray
    covariance: np.ndarray


def weighted_least_squares(
    values: np.ndarray, weights: np.ndarray, design: np.ndarray, groups: np.ndarray | None = None
) -> LinearFit:
    """Regress each row of `values` on the `design` and an intercept for each group, with its own row of `weights`."""
    matrix = information(weights, design)
    score = (weights * values) @ design
    if groups is not None:
        member = sparse.csr_matrix((np.ones(len(groups)), (np.arange(len(groups)), groups)))
        totals = weights @ member
        value_means = (weights * values) @ member / totals
        term_sums = np.stack([(weights * term) @ member for term in design.T], axis=1)
        term_means = term_sums / totals[:, None]
        matrix = matrix - term_sums @ term_means.transpose(0, 2, 1)
        score = score - np.einsum("gpj,gj->gp", term_sums, value_means)
    covariance = np.linalg.inv(matrix)
    coefficients = np.einsum("gpq,gq->gp", covariance, score)
    fitted = coefficients @ design.T
    if groups is not None:
        intercepts = value_means - np.einsum("gpj,gp->gj", term_means, coefficients)
        fitted += intercepts[:, groups]
    return LinearFit(coefficients, fitted, covariance)


def information(weights: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return XᵀWX for each row of `weights`."""
    return (weights[:, None, :] * design.T) @ design
