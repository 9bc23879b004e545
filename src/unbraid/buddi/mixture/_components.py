"""The likelihood of each gene's change, if a group of cell types responded by each of the sizes."""

from functools import cached_property

import numpy as np

from unbraid.buddi.mixture._changes import Changes
from unbraid.buddi.mixture._constants import SIZES, SPREAD, TAIL_DF

_OWN_SD = 0.45 * np.sqrt(np.abs(SIZES))
"""How far a type departs from a shared response, as measured in single cells of three studies."""
_SLOPE_ERROR = 0.5
"""The relative SD of a predicted slope, which holds only to first order and for proportions without error."""


class Components:
    """One component of the prior for each size. Arrays are genes by sizes.

    The types of the `group` change by `β = m + common + own`, about the size `m`. If they hold the fraction `F` of a
    gene's reads, the bulk changes by `log R`, with `R = 1 + F (exp(m) - 1)`, and they then hold `F exp(m) / R` of
    the reads. That is also the derivative of `log R` in `m`, by which the normal terms pass to the bulk.
    """

    def __init__(self, changes: Changes, group: list[int]) -> None:
        self.changes = changes
        self.group = group
        self.fraction = changes.fractions[:, group].sum(axis=1, keepdims=True).clip(1e-30, 1)
        self.within_group = changes.fractions[:, group] / self.fraction
        self.ratio = 1 + self.fraction * np.expm1(SIZES)
        self.new_fraction = self.fraction * np.exp(SIZES) / self.ratio
        self.common_variance = (SPREAD * SIZES) ** 2
        self.own_variance = _OWN_SD**2 * (len(group) > 1)

        concentration = (self.within_group**2).sum(axis=1, keepdims=True)
        self.prior_variance = self.new_fraction**2 * (self.common_variance + self.own_variance * concentration)
        self.prior_variance += (self.new_fraction - self.fraction) ** 2 * self._odds_variance()
        noise = changes.variance[:, None]
        self.variance = noise + self.prior_variance
        self.residual = changes.change[:, None] - np.log(self.ratio)
        # Satterthwaite's rule joins the noise's tails with the heavy ones of a response.
        df = self.variance**2 / (noise**2 / changes.df + self.prior_variance**2 / TAIL_DF)
        self.log_likelihood, self.information = student(self.residual, self.variance, df)

    def _odds_variance(self) -> np.ndarray:
        """Return the variance of the log odds of `F`, up to where first order holds."""
        others = np.delete(self.changes.fractions, self.group, axis=1)
        others = others / (others.sum(axis=1, keepdims=True) + 1e-30)
        inside = (self.within_group**2 * self.changes.fraction_variance[:, self.group]).sum(axis=1)
        outside = (others**2 * np.delete(self.changes.fraction_variance, self.group, axis=1)).sum(axis=1)
        return (inside + outside).clip(max=1)[:, None]

    @property
    def effect(self) -> np.ndarray:
        """The posterior mean of the change in the tissue."""
        return np.log(self.ratio) + self.prior_variance * self.residual / self.variance

    @property
    def effect_variance(self) -> np.ndarray:
        """Its posterior variance."""
        return self.prior_variance * self.changes.variance[:, None] / self.variance

    def responses(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and variance of `β`, as genes by the group's types by sizes."""
        prior_part = self.common_variance + self.own_variance * self.within_group[..., None]
        covariance = self.new_fraction[:, None] * prior_part
        mean = SIZES + covariance * (self.residual / self.variance)[:, None]
        return mean, self.common_variance + self.own_variance - covariance**2 / self.variance[:, None]

    @cached_property
    def slope_direction(self) -> np.ndarray:
        """Genes by types. Times `slope_size`, this is how the change follows each type's log proportion.

        That slope is the type's fraction of the reads after the response, less its fraction before.
        """
        direction = -self.changes.fractions * self.fraction
        direction[:, self.group] += self.changes.fractions[:, self.group]
        return direction

    @property
    def slope_size(self) -> np.ndarray:
        """See `slope_direction`."""
        return np.expm1(SIZES) / self.ratio

    def slope_log_likelihood(self, trend: np.ndarray) -> np.ndarray:
        """Return the log likelihood ratio of the slopes, against their being zero.

        Patients respond with different strengths, which may follow their proportions by chance. That `trend` (one
        slope for each type) adds `effect × trend` to every gene's slopes, so it is no evidence for any type.
        """
        changes = self.changes
        precision = changes.slope_precision[:, None]
        effect = self.effect
        trend_moments = changes.slope_information @ trend
        of_trend = effect * (changes.slopes @ trend)[:, None] - effect**2 * precision * (trend @ trend_moments) / 2

        direction = self.slope_direction
        score = (direction * changes.slopes).sum(axis=1, keepdims=True)
        score = score - effect * precision * (direction @ trend_moments)[:, None]
        information = precision * (direction @ changes.slope_information * direction).sum(axis=1, keepdims=True)
        size = self.slope_size
        doubt = (_SLOPE_ERROR * size) ** 2
        at_size = size * score - size**2 * information / 2
        gain = (score - size * information) ** 2 * doubt / (1 + doubt * information) - np.log1p(doubt * information)
        return of_trend + at_size + gain / 2


def student(residual: np.ndarray, variance: np.ndarray, df: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Return the log density of Student's t, up to a constant, and the weight of the residual in least squares."""
    squares = residual**2 / variance
    log_density = -(np.log(variance) + (df + 1) * np.log1p(squares / df)) / 2 - 1 / (4 * df)
    return log_density, (df + 1) / ((df + squares) * variance)
