"""The test of each gene in the bulk as a whole."""

import numpy as np
import pytest

from unbraid._stats._bulk_test import compare_bulk

N_GENES = 2000


def study(subjects, treated, *, depth=1.0, change=0.0, subject_sd=0.2, seed=0):
    """Return the test of counts in which the first 100 genes change."""
    rng = np.random.default_rng(seed)
    level = np.exp(rng.normal(5, 1.5, N_GENES) + rng.normal(0, subject_sd, (subjects.max() + 1, N_GENES))[subjects])
    level[:, :100] *= 2 ** (change * treated[:, None])
    counts = rng.poisson(level * rng.lognormal(0, 0.1, level.shape) * np.where(treated, depth, 1)[:, None])
    return counts, np.column_stack([np.ones(len(treated)), treated]), subjects, [0, 1]


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("depth", [1, 1 / 50])
def test_depth_that_differs_between_groups_gives_no_false_gene(depth, counts):
    values, *design = study(np.arange(24), np.arange(24) % 2, depth=depth)
    table = compare_bulk(values if counts else values / values.sum(axis=1, keepdims=True), *design, counts=counts)
    assert (table["q"] < 0.05).sum() == 0
    assert 0.02 < (table["p"] < 0.05).mean() < 0.07


def test_repeats_of_a_subject_are_not_replicates():
    values, design, subjects, contrast = study(np.arange(32) // 4, np.arange(32) // 16)
    assert (compare_bulk(values, design, subjects, contrast)["q"] < 0.05).sum() <= 1
    assert (compare_bulk(values, design, np.arange(32), contrast)["q"] < 0.05).sum() > 100


def test_pairs_find_a_change_that_subjects_hide_and_intervals_cover_it():
    values, design, subjects, contrast = study(np.arange(16) // 2, np.arange(16) % 2, change=0.5, subject_sd=0.6)
    values[:, -1] = 0
    paired, unpaired = (compare_bulk(values, design, codes, contrast) for codes in (subjects, np.arange(16)))
    assert (paired["q"][:100] < 0.05).sum() > 60 > 10 > (unpaired["q"][:100] < 0.05).sum()
    assert 0.8 < ((paired["lower"] < 0.5) & (paired["upper"] > 0.5))[:100].mean() < 0.98
    assert paired.iloc[-1].isna().all()
