import numpy as np
import pytest

import unbraid as ub

SMALL = {"n_genes": 500, "n_cells": 400}


@pytest.mark.parametrize("paired", [True, False])
def test_two_subjects_a_side_name_no_silent_type(fit, paired):
    model = fit(*ub.simulate.cohort(n_subjects=2, paired=paired, **SMALL))
    assert set(model.get_responders().query("responded == 'yes'")["cell_type"]) <= {"Monocytes"}
    assert np.isfinite(model.differential_expression()[["log2fc", "lower", "upper", "q"]]).all(axis=None)


def test_three_pairs_do_not_rule_out_a_weak_response_beside_a_strong_one(fit):
    bulk, reference = ub.simulate.cohort(respond=["Monocytes", "T cells", "B cells", "NK cells"], n_subjects=3, **SMALL)
    assert "no" not in set(fit(bulk, reference).get_responders()["responded"])


def test_two_cell_types_and_partial_pairing(fit):
    bulk, reference = ub.simulate.cohort(n_types=2, **SMALL)
    model = fit(bulk[np.arange(bulk.n_obs) % 5 > 0].copy(), reference)
    assert list(model.get_responders()["responded"] == "yes") == [True, False]


def test_one_sample_gets_proportions(fit):
    bulk, reference = ub.simulate.cohort(**SMALL)
    found, truth = fit(bulk[:1].copy(), reference, design={}).get_proportions(), bulk.obsm["true_proportions"][:1]
    np.testing.assert_allclose(found[truth.columns], truth, atol=0.08)


def test_training_again_gives_the_same_verdicts(fit):
    model = fit(*ub.simulate.cohort(**SMALL))
    shares, verdicts = model.get_proportions(), list(model.get_responders()["responded"])
    model.train(2, enable_progress_bar=False)
    assert len(model.history["loss_train"]) == 7
    assert list(model.get_responders()["responded"]) == verdicts
    np.testing.assert_allclose(model.get_proportions(), shares, atol=0.02)


def test_a_second_model_leaves_none_of_the_first_ones_results(model, fit, bulk, reference):
    model.annotate(bulk)
    assert "q_treated" in bulk.varm
    fit(bulk, reference, design={}).annotate(bulk)
    assert set(bulk.varm) == {"true_log2fc", "mean_expression"}
    assert "X_perturbation" not in bulk.obsm
