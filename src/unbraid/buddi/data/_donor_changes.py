"""Each gene's change in each cell state, from the sums of patients' and controls' cells. Donors are the replicates.

A sum's reads have the mean `μ = depth × level(stratum) × exp(change)` and the variance `φ μ + σ² μ²`. A stratum is a
reference or, if people were seen in both conditions, a person. φ is the scatter of the cells. σ² is that of the
donors, of which a share is common to all of a donor's states.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from unbraid._stats._multivariate import Measured

_ROUNDS = 4
_STEPS = 2
_LEVEL_CLASSES = 20
_PRIOR_DF = 4
"""How many residuals the trend of σ² in expression counts for, as is usual for moderated variances."""
_PRIOR_READS = 0.5
_READS_TO_SCALE = 5
_TINY = 1e-12


@dataclass(frozen=True)
class Sums:
    """One state's reads in the samples that can be compared. A sample is a donor in a condition."""

    counts: sparse.csc_matrix
    """Genes by samples."""
    measured: np.ndarray
    """Genes by samples: flags the genes of each sample's reference."""
    scatter: np.ndarray
    """φ, for each gene."""
    samples: np.ndarray
    """The samples' numbers, which all states share."""
    treated: np.ndarray
    strata: np.ndarray
    """Samples by strata, as zeros and ones. Each stratum has both conditions."""


class _Fit(NamedTuple):
    """One state's fit, with a row for each gene."""

    change: np.ndarray
    counting_variance: np.ndarray
    unit_variance: np.ndarray
    """The variance of the change, for each unit of σ²."""
    residuals: np.ndarray
    """By sample, with a variance of `spare` if σ² is right."""
    spare: np.ndarray
    """One less the leverage."""
    of_donors: np.ndarray
    """The share of each sample's variance that σ² makes."""


def measure_changes(states: list[Sums | None]) -> Measured:
    """Return genes by states, in natural logs, with the median gene unchanged. None is a state with no comparison."""
    compared = {column: sums for column, sums in enumerate(states) if sums is not None}
    reads = np.sum([np.asarray(sums.counts.sum(axis=1)).ravel() for sums in compared.values()], axis=0)
    level = (stats.rankdata(reads, "min").astype(int) - 1) * _LEVEL_CLASSES // len(reads)
    depths = {column: np.asarray(sums.counts.sum(axis=0), float).ravel() for column, sums in compared.items()}
    n_samples = 1 + max(sums.samples.max() for sums in compared.values())
    change, counting, unit = np.zeros((3, len(reads), len(states)))
    counting[:] = np.inf
    trend = np.full(len(reads), 0.2**2)  # Only where the search starts.
    for remaining in reversed(range(_ROUNDS)):
        moments = _Moments(len(reads), n_samples)
        for column, sums in compared.items():
            fit, depths[column] = _fit(sums, depths[column], change[:, column], trend)
            change[:, column] = fit.change
            counting[:, column] = fit.counting_variance
            unit[:, column] = fit.unit_variance
            moments.add(fit, sums.samples)
        if remaining:
            trend = trend * moments.ratio_by(level)
    variance = (trend * moments.ratio_by_gene())[:, None] * unit
    common = moments.common_share()
    return Measured(change, counting + (1 - common) * variance, np.sqrt(common * variance))


def _fit(sums: Sums, depth: np.ndarray, change: np.ndarray, variance: np.ndarray) -> tuple[_Fit, np.ndarray]:
    """Improve a state's `change`, given σ², by a weighted ratio of Mantel and Haenszel. Returns better depths too."""
    counts = sums.counts.toarray()
    treated = sums.treated
    scatter = sums.scatter[:, None]
    exposure = sums.measured * depth + _TINY
    in_stratum = sums.strata @ sums.strata.T

    def expected(change: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean counts, and the precision of their logs."""
        scale = exposure * np.exp(change[:, None] * treated)
        mean = scale * ((weights * (counts + _PRIOR_READS * scale / (scale @ in_stratum))) @ in_stratum)
        mean /= (weights * scale) @ in_stratum
        return mean, (sums.measured * mean + _TINY) / (scatter + variance[:, None] * mean)

    mean, precision = expected(change, np.ones_like(counts))
    for _ in range(_STEPS):
        other_condition = in_stratum * (treated[:, None] != treated)
        weights = precision * (precision @ other_condition) / (precision @ in_stratum)
        information = weights @ treated
        weights /= information[:, None]
        unchanged = mean / np.exp(change[:, None] * treated)
        sides = np.column_stack([~treated, treated])
        per_read = (weights**2 * scatter / unchanged) @ sides
        levels = (weights * counts / unchanged) @ sides + _PRIOR_READS * per_read.mean(axis=1, keepdims=True)
        change = np.log(levels[:, 1] / levels[:, 0])
        mean, precision = expected(change, precision / mean)

    leverage = precision / (precision @ in_stratum) + weights**2 * information[:, None] / precision
    well_read = mean.mean(axis=1) > _READS_TO_SCALE
    if well_read.sum() > _LEVEL_CLASSES:  # A few abundant genes, such as a plasma cell's antibodies, sway the totals.
        usual = np.median(change[well_read])
        scale = np.median(np.log((counts + _PRIOR_READS) / (mean + _PRIOR_READS))[well_read], axis=0)
        depth = depth * np.exp(scale + usual * treated)
        change = change - usual
    fit = _Fit(
        change=change,
        counting_variance=np.where(sums.measured.any(axis=1), (per_read / levels).sum(axis=1), np.inf),
        unit_variance=(weights**2).sum(axis=1),
        residuals=(counts / mean - 1) * np.sqrt(precision),
        spare=(1 - leverage).clip(min=0),
        of_donors=variance[:, None] * precision,
    )
    return fit, depth


class _Moments:
    """Sums over states that compare the residuals with σ². Each counts by the share of its variance that σ² makes."""

    def __init__(self, n_genes: int, n_samples: int) -> None:
        self.excess, self.information, self.most_information = np.zeros((3, n_genes))
        self.totals, self.expected_totals = np.zeros((2, n_genes, n_samples))
        self.squares = 0.0

    def add(self, fit: _Fit, samples: np.ndarray) -> None:
        information = (fit.spare * fit.of_donors**2).sum(axis=1)
        self.excess += ((fit.residuals**2 - fit.spare) * fit.of_donors).sum(axis=1)
        self.information += information
        self.most_information = np.maximum(self.most_information, information)
        self.totals[:, samples] += fit.residuals * np.sqrt(fit.of_donors)
        self.expected_totals[:, samples] += fit.of_donors * np.sqrt(fit.spare)
        self.squares += (fit.residuals**2 * fit.of_donors).sum()

    def ratio_by(self, classes: np.ndarray) -> np.ndarray:
        """Return the factor by which σ² is off in each gene's class, for one step of at most fivefold."""
        ratio = 1 + np.bincount(classes, self.excess) / (np.bincount(classes, self.information) + _PRIOR_DF)
        return ratio.clip(1 / 5, 5)[classes]

    def common_share(self) -> float:
        """Return the correlation of a donor's departures in two states, from the products of their residuals."""
        products = (self.totals**2).sum() - self.squares
        if_common = (self.expected_totals**2).sum() - self.information.sum()
        return float(np.clip(products / (if_common + _PRIOR_DF), 0, 1))

    def ratio_by_gene(self) -> np.ndarray:
        """Return each gene's own factor, shrunk to one. Correlated states count for fewer."""
        n_states = self.information / (self.most_information + _TINY)
        df = self.information / (1 + self.common_share() ** 2 * (n_states - 1).clip(min=0))
        own = (1 + self.excess / (self.information + _TINY)).clip(min=0)
        return (_PRIOR_DF + df * own) / (_PRIOR_DF + df)


def sum_by_donor(
    groups: pd.DataFrame, counts: sparse.csc_matrix, scatter: sparse.csc_matrix, measured: np.ndarray, states: list[str]
) -> list[Sums | None]:
    """Arrange the columns of `counts`, which `groups` describes, for each of the `states`.

    `groups` has the number of each one's `reference` (a column of `measured`), its `donor`, its `cell_state`, and
    whether it is `treated`. Its index holds the columns' numbers.
    """
    groups = groups.assign(sample=groups.groupby(["reference", "donor", "treated"]).ngroup())
    samples = groups.drop_duplicates("sample").set_index("sample").sort_index()
    in_pair = samples.duplicated(["reference", "donor"], keep=False)
    is_paired = in_pair.groupby(samples["reference"]).transform("mean") > 1 / 2
    samples["stratum"] = samples.groupby(["reference", samples["donor"].where(is_paired, "")]).ngroup()
    has_reads = np.asarray(counts.sum(axis=0)).ravel()[groups.index] > 0
    groups = groups[has_reads].join(samples["stratum"], on="sample")
    groups = groups[groups.groupby(["cell_state", "stratum"])["treated"].transform("nunique") == 2]

    # φ is pooled over the states, of which some have too few cells to show it.
    variance = 1 + np.asarray(scatter[:, groups.index].sum(axis=1)).ravel()
    reads = 1 + np.asarray(counts[:, groups.index].sum(axis=1)).ravel()
    found: dict[str, Sums] = {}
    for state, own in groups.groupby("cell_state"):
        member = pd.get_dummies(own["sample"], dtype=float)
        rows = samples.loc[member.columns]
        found[str(state)] = Sums(
            counts=counts[:, own.index] @ sparse.csc_matrix(member.to_numpy()),
            measured=measured[:, rows["reference"]],
            scatter=(variance / reads).clip(min=1),
            samples=member.columns.to_numpy(),
            treated=rows["treated"].to_numpy(),
            strata=pd.get_dummies(rows["stratum"]).to_numpy(float),
        )
    return [found.get(state) for state in states]
