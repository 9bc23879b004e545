"""Empirical Bayes for genes that each have several correlated effects, such as one in each cell type."""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

_SCALES = np.append(1e-12, 4.0 ** np.arange(-2, 4))
"""Multiples of the prior's covariance: none, and then SDs a factor of two apart, so that neighbours overlap."""
_COVARIANCE_STEPS = 15
_WEIGHT_STEPS = 5
_BLOCK_VALUES = 2_000_000


class Measured(NamedTuple):
    """Genes by columns. A gene's errors have the covariance `diag(own_variance) + common_sd common_sd'`."""

    estimate: np.ndarray
    own_variance: np.ndarray
    """Infinite where there is no estimate."""
    common_sd: np.ndarray

    def of(self, genes: np.ndarray) -> Self:
        """Return some of the genes."""
        return type(self)(*(values[genes] for values in self))

    def precision(self) -> np.ndarray:
        """Invert each gene's covariance, by the formula of Sherman and Morrison."""
        own = 1 / self.own_variance
        common = own * self.common_sd
        common /= np.sqrt(1 + (common * self.common_sd).sum(axis=1, keepdims=True))
        return own[..., None] * np.eye(own.shape[1]) - common[..., None] * common[:, None]


class Shrunk(NamedTuple):
    """Each gene's posterior."""

    changed: np.ndarray
    """The probability of any effect."""
    mean: np.ndarray
    """Genes by columns, given that there is one."""
    covariance: np.ndarray
    """Genes by columns by columns, likewise."""


class _Posterior:
    """Each gene's posterior under each scale, on axes along which its prior and its errors are both independent."""

    def __init__(self, measured: Measured, covariance: np.ndarray) -> None:
        root = np.linalg.cholesky(covariance)
        precision = measured.precision()
        information, rotation = np.linalg.eigh(root.T @ precision @ root)
        self.axes = root @ rotation
        score = (measured.estimate[:, None] @ precision) @ self.axes
        self.variances = 1 / (1 / _SCALES[:, None] + information[:, None].clip(min=0))
        self.means = (score * self.variances) @ self.axes.transpose(0, 2, 1)
        self.log_likelihood = (score**2 * self.variances + np.log(self.variances / _SCALES[:, None])).sum(axis=2) / 2

    def probabilities(self, weights: np.ndarray) -> np.ndarray:
        """Return genes by scales."""
        return special.softmax(self.log_likelihood + np.log(weights), axis=1)

    def if_changed(self, weights: np.ndarray) -> np.ndarray:
        """Return the same, given that the gene has an effect."""
        return np.pad(special.softmax((self.log_likelihood + np.log(weights))[:, 1:], axis=1), [(0, 0), (1, 0)])

    def second_moments(self, weights: np.ndarray) -> np.ndarray:
        """Return `E[b b']` for each gene, summed over the scales with `weights` (genes by scales)."""
        of_means = (self.means * weights[..., None]).transpose(0, 2, 1) @ self.means
        return of_means + (self.axes * (weights[:, None] @ self.variances)) @ self.axes.transpose(0, 2, 1)


def shrink_jointly(measured: Measured, learning: np.ndarray) -> Shrunk:
    """Return each gene's posterior.

    A gene's effects are `b ~ N(0, s Σ)`, with its scale `s` from a grid. Σ and the grid's weights are fitted to the
    `learning` genes by EM (Bovy et al., 2011, Ann. Appl. Stat. 5:1657; Urbut et al., 2019, Nat. Genet. 51:187). So
    the data decide which columns change, and which change together. A column with no estimates follows the others.
    """
    covariance, weights = _fit_prior(measured.of(learning))
    n_genes, n_columns = measured.estimate.shape
    changed = np.zeros(n_genes, np.float32)
    means = np.zeros((n_genes, n_columns), np.float32)
    covariances = np.zeros((n_genes, n_columns, n_columns), np.float32)
    for block in np.array_split(np.arange(n_genes), covariances.size // _BLOCK_VALUES + 1):
        posterior = _Posterior(measured.of(block), covariance)
        changed[block] = posterior.probabilities(weights)[:, 1:].sum(axis=1)
        probabilities = posterior.if_changed(weights)
        mean = (probabilities[:, None] @ posterior.means)[:, 0]
        means[block] = mean
        covariances[block] = posterior.second_moments(probabilities) - mean[..., None] * mean[:, None]
    return Shrunk(changed, means, covariances)


def _fit_prior(measured: Measured) -> tuple[np.ndarray, np.ndarray]:
    """Start from log fold changes with an SD of about 0.3, half of whose variance the columns share."""
    covariance = (1 + np.eye(measured.estimate.shape[1])) / 20
    weights = np.full(len(_SCALES), 1 / len(_SCALES))
    for _ in range(_COVARIANCE_STEPS):
        posterior = _Posterior(measured, covariance)
        for _ in range(_WEIGHT_STEPS):
            probabilities = posterior.probabilities(weights)
            # One gene more, spread over the scales, keeps a large effect possible in the genes that were not seen.
            weights = (probabilities.sum(axis=0) + 1 / len(_SCALES)) / (len(probabilities) + 1)
        probabilities[:, 0] = 0
        covariance = posterior.second_moments(probabilities / _SCALES).sum(axis=0) / probabilities.sum()
    return covariance, weights
