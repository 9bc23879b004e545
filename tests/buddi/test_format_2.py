"""Models that release 0.2.0 saved, beside the results that it gave. Never regenerate these files."""

from pathlib import Path

import pandas as pd
import pytest

import unbraid as ub

SAVED = Path(__file__).parent / "saved_format_2"


@pytest.fixture(scope="module")
def new():
    return ub.io.read_bulk(SAVED / "new_counts.csv")


def assert_as_released(found, path, *, indexed=True):
    expected = pd.read_csv(SAVED / path, index_col=0 if indexed else None, keep_default_na=False, na_values=[""])
    if "group" in expected:
        expected["group"] = ""
    found = found[expected.columns] if not indexed else found.set_axis(found.columns.astype(str), axis=1)
    pd.testing.assert_frame_equal(
        found.astype(expected.dtypes),
        expected,
        check_names=False,
        check_index_type=False,
        check_column_type=False,
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", ["mixture", "dense"])
def test_a_model_keeps_its_responses_and_predicts_as_it_did(name, saved_again, new, tmp_path):
    model = ub.BuDDI.load(SAVED / name)
    if saved_again:
        model.save(tmp_path)
        model = ub.BuDDI.load(tmp_path)
    assert_as_released(model.differential_expression(), f"{name}/responses.csv", indexed=False)
    assert_as_released(model.get_proportions(new), f"{name}/new_proportions.csv")
    assert_as_released(model.get_proportions(ub.io.read_bulk(SAVED / "counts.csv")), f"{name}/proportions.csv")
    mixed = {"Monocytes": 2, "T cells": 1}
    composed = {level: model.compose(mixed, condition=level).iloc[0] for level in ("control", "treated")}
    assert_as_released(pd.DataFrame(composed), f"{name}/composed.csv")
    expression = model.get_cell_type_expression(new, cell_types=["Monocytes"])
    assert_as_released(expression.to_df().T, f"{name}/new_expression.csv")


def test_a_mixture_keeps_its_verdicts_and_scores_new_samples(new):
    model = ub.BuDDI.load(SAVED / "mixture")
    assert_as_released(model.get_responders(), "mixture/responders.csv", indexed=False)
    assert_as_released(model.differential_composition(), "mixture/composition.csv", indexed=False)
    assert_as_released(model.get_patient_scores(new), "mixture/new_scores.csv", indexed=False)
    assert_as_released(model.get_proportion_intervals(new), "mixture/new_intervals.csv", indexed=False)


def test_a_mixture_saved_with_its_data_describes_its_own_samples():
    model = ub.BuDDI.load(SAVED / "mixture_with_data")
    assert_as_released(model.get_proportions(), "mixture/proportions.csv")
    assert_as_released(model.get_patient_scores(), "mixture/scores.csv", indexed=False)
    assert_as_released(model.compose("Monocytes", sample="sample2").T, "mixture/composed_sample.csv")


def test_a_dense_model_encodes_as_it_did(new):
    codes = ub.BuDDI.load(SAVED / "dense").get_latent_representation(new, space="slack")
    assert_as_released(pd.DataFrame(codes), "dense/new_slack.csv")
