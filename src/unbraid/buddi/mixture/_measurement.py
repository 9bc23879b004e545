"""From the samples' residuals to each gene's change, adjusted for latent factors and for composition."""

from typing import NamedTuple

import numpy as np

from unbraid.buddi.mixture._baseline import Baseline
from unbraid.buddi.mixture._chance import due_to_chance
from unbraid.buddi.mixture._changes import Changes, normalised
from unbraid.buddi.mixture._constants import DRIFT, TWOFOLD
from unbraid.buddi.mixture._noise import Regression, find_factors, student_weights

_LEVEL_CLASSES = 6
_CLEAR = 4
"""A change of this many standard errors is taken to be half real."""
_STEPS = 12


class Comparison(NamedTuple):
    """One contrast of the design."""

    contrast: np.ndarray
    """A weight for each column of the design."""
    treated: np.ndarray
    """Each sample's value of the effect."""
    untreated: np.ndarray
    """Flags the samples that it is compared with."""
    start: tuple[np.ndarray, np.ndarray] | None
    """If those have a response themselves: that response, and the weight with which each sample has it."""


class Measurement:
    """Regresses every gene's residuals on the design and on latent factors.

    The trained proportions come from markers, which a response can move. So their shift between the groups is
    corrected from all genes: `shift` is that correction, in logs and by state.
    """

    def __init__(self, baseline: Baseline, comparison: Comparison, max_factors: int) -> None:
        self.baseline = baseline
        self.comparison = comparison
        learning = baseline.residuals(baseline.learning, comparison.start)
        self._sample_scale = np.median(learning - learning.mean(axis=1, keepdims=True), axis=0)
        learning = learning - self._sample_scale
        self.regression = Regression.fitted(baseline.study.design, comparison.contrast, learning)
        known_axes, known_differences = self._unknown_cells_as_factor()
        self.axes = self._find_axes(learning, known_axes, max_factors)
        self._describe_composition()
        self._regress_genes()
        self.shift, observed, error = self._fit_shift_and_factors()
        self.chance, self._chance_variance = due_to_chance(observed, error, self.regression.df)
        self.chance[: len(known_differences)] = known_differences / self._factor_scale[: len(known_differences)]
        self._chance_variance[: len(known_differences)] = 0
        self.common_noise = self._common_noise(learning)

    def residuals(self, places: np.ndarray) -> np.ndarray:
        """Return some genes' residuals in each sample, with the median gene's taken off."""
        return self.baseline.residuals(places, self.comparison.start) - self._sample_scale

    def _unknown_cells_as_factor(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the axis of the unknown cells' log odds, if there are any, and its difference between the groups.

        Training takes part of such cells for the types that they resemble, whose other genes then seem to fall as they
        grow. A profile cannot be negative, but a loading can. The difference is measured, so all of it is adjusted for.
        """
        if self.baseline.hidden is None or self.regression.df < 2:
            return np.zeros((len(self.regression.precision), 0)), np.zeros(0)
        log_odds = self.baseline.hidden[None]
        within_groups = self.regression.residuals(log_odds)
        length = np.linalg.norm(within_groups, axis=1)
        return within_groups.T / length, self.regression.change(log_odds) / length

    def _find_axes(self, learning: np.ndarray, known: np.ndarray, most: int) -> np.ndarray:
        """Return units by latent factors: the principal axes of the standardised residuals.

        Genes that clearly change weigh less, or the patients' differences in response would become a factor.
        """
        df = self.regression.df
        residuals = self.regression.residuals(learning)
        variance, _ = self.baseline.moderated((residuals**2).sum(axis=1), df, self.baseline.learning)
        change = self.regression.change(learning)
        clear_change = change**3 / (change**2 + _CLEAR**2 * variance * self.regression.unit_variance)
        standardised = (residuals - residuals @ known @ known.T) / np.sqrt(variance + clear_change**2)[:, None]
        return np.column_stack([known, find_factors(standardised, df - known.shape[1], most)])

    def _describe_composition(self) -> None:
        """Find each group's mean proportions, and each state's expression before the response."""
        proportions = self.baseline.proportions
        self.treated = self.regression.mean(proportions, np.abs(self.comparison.treated))
        self.untreated = self.regression.mean(proportions, self.comparison.untreated)
        self._profiles = self.baseline.profiles
        if self.comparison.start is not None:
            self._profiles = self._profiles * np.exp(self.comparison.start[0][:, self.baseline.type_of_state])

    def _apart_from_factors(self, residuals: np.ndarray) -> np.ndarray:
        return residuals - residuals @ self.axes @ self.axes.T

    def _regress_genes(self) -> None:
        """Find every gene's raw change, its loadings, its variance, and how its change follows the proportions."""
        regression = self.regression
        logs = np.log(self.baseline.by_type(self.baseline.proportions))
        logs = logs - regression.mean(logs, np.abs(self.comparison.treated))
        columns = self._apart_from_factors(regression.residuals(logs.T * self.comparison.treated))
        parts = []
        for block in self.baseline.blocks():
            data = self.residuals(block)
            residuals = regression.residuals(data)
            left = self._apart_from_factors(residuals)
            parts.append((regression.change(data), residuals @ self.axes, (left**2).sum(axis=1), left @ columns.T))
        self.raw_change, loadings, squares, self._slopes = map(np.concatenate, zip(*parts, strict=True))
        self._slope_information = columns @ columns.T
        # On this scale, randomisation alone moves each factor by about one.
        self._factor_scale = regression.chance_of(self.axes)
        self._loadings = loadings * self._factor_scale
        self._spare_df = regression.df - self.axes.shape[1]
        self._noise, self._df = self.baseline.moderated(squares, self._spare_df, slice(None))

    def _unit_variance(self, differences: np.ndarray) -> float:
        return self.regression.unit_variance + np.square(differences * self._factor_scale).sum()

    def _sampling_variance(self, differences: np.ndarray) -> np.ndarray:
        """Return the variance of a change that is adjusted for `differences` in the factors, by noisy loadings."""
        return self._noise * self._unit_variance(differences) + DRIFT**2

    def shift_prior(self, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the precision of the prior, under which no type's proportion is likely to change."""
        n_states = len(shift)
        precision = (np.eye(n_states) - 1 / n_states) / TWOFOLD**2
        return -precision @ (np.log(self.treated / self.untreated) + shift), precision

    def _fit_shift_and_factors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Regress the well-read genes' changes on their fractions and loadings, with Student's t errors.

        Returns the shift, each factor's difference between the groups, and the variance of that difference.
        """
        genes = self.baseline.study.informative[self.baseline.genes]
        parts = normalised(self._profiles[genes] * self.treated)
        loadings = self._loadings[genes]
        n_factors = loadings.shape[1]
        shift = np.log(self.untreated / self.treated)
        differences = np.zeros(n_factors)
        excess = np.median(self.raw_change[genes] ** 2)
        for _ in range(_STEPS):
            total = parts @ np.exp(shift)
            left = self.raw_change[genes] - np.log(total) - loadings @ differences
            weights, excess = student_weights(left, self._sampling_variance(differences)[genes], excess)

            columns = np.column_stack([loadings, parts * np.exp(shift) / total[:, None]])
            gradient = columns.T @ (weights * left)
            information = columns.T @ (columns * weights[:, None])
            prior_gradient, prior_precision = self.shift_prior(shift)
            gradient[n_factors:] += prior_gradient
            information[n_factors:, n_factors:] += prior_precision
            covariance = np.linalg.pinv(information, hermitian=True)
            step = covariance @ gradient
            differences = differences + step[:n_factors]
            shift = shift + step[n_factors:].clip(-TWOFOLD, TWOFOLD)
        return shift, differences, covariance.diagonal()[:n_factors]

    def _common_noise(self, learning: np.ndarray) -> np.ndarray:
        """Return a root of the covariance of the learning genes' errors, as the people in the study show it."""
        scale = np.sqrt(self._unit_variance(self.chance) / self._spare_df)
        left = self._apart_from_factors(self.regression.residuals(learning)) * scale
        along_factors = self._loadings[self.baseline.learning] * np.sqrt(self._chance_variance)
        return np.column_stack([left, along_factors]).astype(np.float32)

    def variance_of_chance(self) -> np.ndarray:
        """Return the variance that each gene's change keeps because the factors' chance differences are not known."""
        return self._loadings**2 @ self._chance_variance

    def factors(self) -> np.ndarray:
        """Return samples by latent factors, with the differences between the groups that chance made."""
        regression = self.regression
        within_groups = (self.axes / np.sqrt(regression.precision)[:, None])[regression.design.units]
        differences = self.chance * self._factor_scale
        return within_groups + np.outer(self.comparison.treated, differences)

    def _shift_beyond_chance(self) -> np.ndarray:
        """Return each state's log shift in proportion, less what the samples' scatter shows and so allows for."""
        shift = np.log(normalised(self.treated * np.exp(self.shift)) / self.untreated)
        chance = self.regression.variance(np.log(self.baseline.proportions.T)) * self.regression.unit_variance
        return np.sign(shift) * np.sqrt((shift**2 - chance).clip(min=0))

    def changes(self) -> Changes:
        """Return every gene's change at the present `shift`."""
        baseline = self.baseline
        parts = normalised(self._profiles * self.treated) * np.exp(self.shift)
        states = normalised(parts)
        # A profile that is off makes a change of composition look like a response.
        moved = states - normalised(parts / np.exp(self._shift_beyond_chance()))
        variance = self._sampling_variance(self.chance) + self.variance_of_chance()
        variance = variance + (moved**2 * baseline.variance.clip(max=1)).sum(axis=1)
        fractions = baseline.by_type(states)
        level = np.log1p(baseline.level)
        arrays = {
            "change": self.raw_change - self._loadings @ self.chance - np.log(parts.sum(axis=1)),
            "variance": variance,
            "fractions": normalised(fractions),
            "fraction_variance": baseline.by_type(states * baseline.variance) / fractions,
            "state_fractions": states,
            "level": level,
            "slopes": self._slopes / self._noise[:, None],
            "slope_precision": 1 / self._noise,
            "slope_information": self._slope_information,
            "proportions": normalised(baseline.by_type(self.treated * np.exp(self.shift))),
            "level_bounds": np.quantile(level[baseline.learning], np.arange(1, _LEVEL_CLASSES) / _LEVEL_CLASSES),
        }
        return Changes(df=self._df, **{name: values.astype(np.float32) for name, values in arrays.items()})
