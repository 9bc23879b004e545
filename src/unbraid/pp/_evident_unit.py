"""Tell the unit of bulk samples from their values."""

import numpy as np
import pandas as pd

from unbraid.pp._units import has_one_depth

SAMPLES_READ = 16
"""How many samples' values `evident_unit` needs."""
# FPKM sums to 1e9 over the mean length of a transcript, which is never under 300 bases.
_LARGEST_FPKM_TOTAL = 3.3e6
_MOST_READS = 1e9
# FPKM-UQ gives the gene at the upper quartile 1e9 over its length, which is never above 30,000 bases.
_LEAST_UPPER_QUARTILE = 3e4
_LOW_GENES = 100
# Counts have at least 1. With `_LOW_GENES` genes its standard error is 0.14, so this is three below.
_LESS_THAN_POISSON = 0.6


def evident_unit(summary: pd.DataFrame, values: np.ndarray) -> str:
    """Tell the unit of bulk samples from the `summarise` of all, and from the `values` of a few."""
    totals = summary["total"].to_numpy()
    # Whatever the program, genes whose reads are not in doubt get whole counts.
    whole = summary["whole"].sum() > 0.2 * summary["detected"].sum()
    if whole:
        # Rounded TPM looks like counts, but for its totals. One or two totals can come near a million by chance.
        if np.abs(totals / 1e6 - 1).max() < (0.15 if len(totals) > 2 else 0.01):
            return "tpm"
        if has_one_depth(totals):
            return "cpm"
    elif np.mean([_is_scaled_counts(row) for row in values]) > 0.5:
        return "cpm"
    elif totals.max() < _LARGEST_FPKM_TOTAL:
        return "tpm"
    if np.median(totals) > _MOST_READS or _has_one_upper_quartile(values):
        return "tpm"
    if not whole and (summary["low"] > 0).all():
        return "array"
    noise = _counting_noise(values)
    # TMM's factors multiply to one, so the totals of its CPM differ, but their geometric mean is a million.
    if noise < 1 and abs(np.log(totals / 1e6).mean()) < 0.02:
        return "cpm"
    if noise < _LESS_THAN_POISSON:
        # CPM keeps most of its million if it is cut to fewer genes. FPKM sums to about a third of that.
        return "cpm" if whole and np.median(totals) > 0.7e6 else "tpm"
    return "counts"


def _is_scaled_counts(row: np.ndarray) -> bool:
    """Whether the lowest values rise in even steps, of one read. A correction for length leaves no such steps."""
    steps = np.diff(np.unique(row)[:100].astype(float))
    if len(steps) < 20:
        return False
    from_rounding = abs(np.log10(steps.min()) - np.log10(steps.min()).round()) < 0.005
    return bool(steps.min() > 0.5 * np.quantile(steps, 0.25) and not from_rounding)


def _has_one_upper_quartile(values: np.ndarray) -> bool:
    """Whether the samples' upper quartiles are as large and as alike as FPKM-UQ makes them."""
    quartiles = np.array([np.quantile(row[row > 0], 0.75) for row in values])
    return bool(quartiles.min() > _LEAST_UPPER_QUARTILE and np.log(quartiles).std() < 0.15)


def _counting_noise(values: np.ndarray) -> float:
    """Return the variance between similar samples in their lowest genes, relative to that of counting.

    No two libraries can differ by less than counting noise. CPM from 20 million reads have a twentieth of it.
    Each sample is compared with its second nearest, because the nearest may hold the same reads.
    """
    if len(values) < 3:
        return np.inf
    noise = np.full((len(values), len(values)), np.inf)
    for first, second in zip(*np.triu_indices(len(values), 1), strict=True):
        noise[first, second] = noise[second, first] = _binomial_dispersion(values[first], values[second])
    return float(np.median(np.sort(noise, axis=1)[:, 1]))


def _binomial_dispersion(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's statistic per gene for the split of low genes' reads between two samples."""
    both = first.astype(float) + second
    usable = both >= 3  # Below that, rounding makes as much noise as counting.
    if usable.sum() < _LOW_GENES or np.array_equal(first, second):
        return np.inf
    low = usable & (both <= np.partition(both[usable], _LOW_GENES - 1)[_LOW_GENES - 1])
    share = first[low].sum() / both[low].sum()
    if not 0 < share < 1:
        return np.inf
    return float(np.mean((first[low] - share * both[low]) ** 2 / (both[low] * share * (1 - share))))
