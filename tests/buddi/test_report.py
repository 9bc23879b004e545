"""BuDDI's report, as a browser shows it."""

import base64
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.report._deconvolution import write_deconvolution
from unbraid.report._tables import as_table

MARKUP, FORMULA = "</script><i>Mono</i>", r"$\nope{$ & 对照"


def rows(page, table):
    return [row.split("\t") for row in page.locator(f"#{table} tbody tr").all_inner_texts()]


def line(page, start):
    return page.locator("#answer li", has_text=start).inner_text()


@pytest.fixture(scope="module")
def report(model, _study, tmp_path_factory):
    return ub.report.deconvolution(model, _study[0], tmp_path_factory.mktemp("report") / "report.html")


def test_the_answer_is_the_models(open_report, report, model):
    page = open_report(report)
    n_called = len(model.differential_expression().query("cell_type == 'Monocytes' and q < 0.05"))
    assert line(page, "Responded").startswith(f"Responded: Monocytes, with {n_called} genes at FDR < 0.05.")
    assert not page.locator(".cautions").is_visible()
    assert [row[:2] for row in rows(page, "verdicts-1")] == model.get_responders().iloc[:, 1:3].to_numpy().tolist()
    assert "12 subjects, of whom 12 gave samples in several conditions" in page.inner_text("#design")
    assert "40 genes: not in the reference" in page.inner_text("#input")
    assert f"unbraid {ub.__version__}" in page.inner_text(".methods")
    assert "seed 0" in page.inner_text(".methods")


def test_tables_can_be_searched_and_sorted(open_report, report, model):
    page, responses = open_report(report), model.differential_expression()
    calls = responses.query("q < 0.05")
    page.click("#responses th >> text=log2fc")
    assert page.inner_text("#responses [role=status]") == f"15 of {len(calls)} calls"
    assert max(float(row[5].lstrip("<")) for row in rows(page, "responses")) <= 0.05

    page.fill("#responses [type=search]", "GENE77 monocytes")
    expected = responses.query("gene == 'gene77' and cell_type == 'Monocytes'").iloc[0]
    (found,) = rows(page, "responses")
    assert (found[1], float(found[2])) == ("gene77", pytest.approx(expected["log2fc"], rel=0.01, abs=0.006))

    page.fill("#responses [type=search]", "")
    page.uncheck("#responses [type=checkbox]")
    page.click("#responses .more")
    shown = [float(row[2]) for row in rows(page, "responses")]
    assert shown == pytest.approx(sorted(responses["log2fc"])[:115], rel=0.01, abs=0.006)


@pytest.fixture
def edited(open_report, model, bulk, tmp_path):
    """Return the annotated samples, and a function that opens the report on them as they then are."""
    model.annotate(bulk)
    return bulk, lambda: open_report(write_deconvolution(model, bulk, tmp_path / "report.html", None, {}))


def test_uncertainty_is_put_in_words(edited):
    bulk, report = edited
    results = bulk.uns["buddi"]
    results["responders"] = results["responders"].assign(
        responded=["undetermined", "undetermined", "undetermined", "no"], group=["B cells | Monocytes"] * 2 + [""] * 2
    )
    results["responses"]["q"] = 0.5
    results.pop("patients", None)
    results["unknown_markers"] = pd.DataFrame({"gene": ["gene50", "gene60"], "fraction": 0.9, "cpm": 100.0})
    bulk.obsm["X_proportions"].loc["sample2"] = np.float32([0.1, 0.1, 0.1, 0.1, 0.6])
    bulk.obs["poor_fit"] = bulk.obs_names == "sample2"

    page = report()
    assert "Responded" not in page.inner_text("#answer")
    assert line(page, "At least one").startswith("At least one of B cells and Monocytes responded")
    assert line(page, "Undetermined").startswith("Undetermined: NK cells.")
    assert line(page, "No broad response").startswith("No broad response: T cells.")
    assert "1 of 24 samples poorly: sample2." in line(page, "The model fits")
    for words in ("60% in the sample", "lower bound", "gene50, gene60"):
        assert words in page.inner_text("#unknown")
    assert (rows(page, "responses"), page.inner_text("#responses [role=status]")) == ([], "Nothing is called.")


def test_shifts_of_states_and_the_columns_that_factors_follow_are_named(edited):
    bulk, report = edited
    change = {"contrast": "treated", "cell_type": "T cells", "log2fc": -2.0, "lower": -3.0, "upper": -1.0, "p": 0.001}
    bulk.uns["buddi"]["composition"] = pd.DataFrame(change | {"cell_state": ["", "naive"], "q": [0.9, 0.01]})
    bulk.obs["batch"] = list("aabbcc") * 4
    bulk.obsm["X_slack"] = np.tile([0, 0, 5, 5, 2, 2], 4)[:, None] + np.random.default_rng(0).normal(0, 0.1, (24, 1))
    page = report()
    assert "T cells shifted: within the type, naive fell 4-fold (2 to 8)." in line(page, "The states")
    assert "no type's proportion differs" in line(page, "Composition:")
    assert "batch goes with factor 1" in page.inner_text("#factors")


def test_no_column_is_cut_off(edited):
    bulk, report = edited
    bulk.obs_names = bulk.obs_names + " long" * 40
    bulk.uns["buddi"].pop("patients", None)
    page = report()
    page.set_viewport_size({"width": 900, "height": 800})
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)")


@pytest.mark.filterwarnings("ignore:Left out")
def test_names_stay_text_and_a_loaded_model_reports(open_report, fit, tmp_path):
    bulk, reference = ub.simulate.cohort(n_subjects=7, n_genes=400, n_cells=400)
    reference.obs["cell_type"] = reference.obs["cell_type"].cat.rename_categories({"Monocytes": MARKUP})
    bulk.obs["condition"] = ["control", FORMULA] * 6 + ["control", "<i>rare</i>"]
    bulk.obs_names = "<i>" + bulk.obs_names
    bulk.var_names = reference.var_names = "<i>$_$" + bulk.var_names
    fit(bulk, reference).save(tmp_path / "model")

    model, settings = ub.BuDDI.load(tmp_path / "model"), {"bulk": tmp_path / "<i>.tsv"}
    page = open_report(ub.report.deconvolution(model, bulk, tmp_path / "report.html", settings=settings))
    page.fill("#responses [type=search]", "</script>")
    assert page.locator("i").count() == 0
    assert rows(page, "responses")[0][0] == MARKUP
    assert page.inner_text("#answer h3") == f"{FORMULA} against control"
    assert line(page, "Left out").endswith("<i>rare</i>.")
    assert page.inner_text("#settings dd") == "<i>.tsv"
    volcano = page.get_attribute("figure:has-text('Every gene in') a", "href").partition(",")[2]
    assert f"{MARKUP}: {FORMULA}" in ElementTree.fromstring(base64.b64decode(volcano)).itertext()


def test_a_trend_and_an_interaction_are_named_for_what_they_are(open_report, fit, tmp_path):
    size = {"n_subjects": 12, "n_genes": 800, "n_cells": 400}
    (bulk, reference), still = ub.simulate.cohort(**size), ub.simulate.cohort(respond=(), **size)[0]
    bulk.X[:12], bulk.obs["outcome"] = still.X[:12], ["bad"] * 12 + ["good"] * 12
    design = {"condition_key": "dose", "trend": True, "subject_key": "subject", "interaction_key": "outcome"}
    page = open_report(ub.report.deconvolution(fit(bulk, reference, design=design), bulk, tmp_path / "report.html"))
    assert page.locator("#answer h3").all_inner_texts() == [
        "Per unit of dose, where outcome is bad",
        "dose x good: how the response differs from that where outcome is bad",
    ]
    assert line(page, "Responded differently").startswith("Responded differently: Monocytes")
    assert "as a log-linear trend, in interaction with outcome, with samples" in page.inner_text(".methods")


def test_one_wide_interval_does_not_round_the_others_away():
    frame = pd.DataFrame({"lower": [0.512, -0.25, -900, np.nan], "age": 3.0, "none": 0.0, "q": [0, 0.0499, 1, np.nan]})
    cells = [[column.labels[code] for code in column.codes] for column in as_table(frame).columns]
    assert cells == [["0.512", "-0.250", "-900.000", ""], ["3"] * 4, ["0"] * 4, ["<1e-6", "0.0499", "1", ""]]


def test_a_cut_table_says_so(model, bulk, tmp_path, monkeypatch):
    monkeypatch.setattr("unbraid.report._tables.MAX_ROWS", 1000)
    text = ub.report.deconvolution(model, bulk, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "rows did not fit in this page" in text


def test_other_samples_and_a_taken_path_are_refused(model, bulk, report, tmp_path):
    with pytest.raises(ub.InputError, match="samples that the model was trained on"):
        ub.report.deconvolution(model, bulk[:5], tmp_path / "report.html")
    with pytest.raises(ub.InputError, match="overwrite=True"):
        ub.report.deconvolution(model, bulk, report)
