"""BuDDI's report, as a browser shows it."""

import base64
from copy import copy
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.report._page import as_table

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
    assert line(page, "Responded") == f"Responded: Monocytes ({n_called} genes at q < 0.05)."
    assert not page.locator(".cautions").is_visible()
    assert [row[:2] for row in rows(page, "verdicts-1")] == model.get_responders().iloc[:, 1:3].to_numpy().tolist()
    assert "12 subjects, of whom 12 gave samples in several conditions" in page.inner_text("#design")
    assert "40 genes: not in the reference" in page.inner_text("#input")
    assert f"unbraid {ub.__version__}" in page.inner_text(".methods")
    assert "seed 0" in page.inner_text(".methods")


def test_tables_can_be_searched_and_sorted(open_report, report, model):
    page, responses = open_report(report), model.differential_expression()
    page.fill("#responses input", "GENE77 monocytes")
    expected = responses.query("gene == 'gene77' and cell_type == 'Monocytes'").iloc[0]
    found = rows(page, "responses")
    assert {row[0] for row in found} == {"Monocytes"}
    assert sorted(row[1] for row in found) == ["gene77", *(f"gene77{k}" for k in range(10))]
    assert (found[0][1], float(found[0][2])) == ("gene77", pytest.approx(expected["log2fc"], rel=0.01, abs=0.006))

    page.fill("#responses input", "no such gene")
    assert page.inner_text("#responses [role=status]") == "No row matches."
    page.fill("#responses input", "")
    page.click("#responses th >> text=log2fc")
    page.click("#responses .more")
    shown = [float(row[2]) for row in rows(page, "responses")]
    assert shown == pytest.approx(sorted(responses["log2fc"])[:115], rel=0.01, abs=0.006)


def test_doubts_are_put_in_words(open_report, model, bulk, tmp_path):
    doubtful, results = copy(model), model._results
    verdicts = results.tables["responders"].assign(
        responded=["undetermined", "undetermined", "undetermined", "no"],
        group=["B cells | Monocytes"] * 2 + [""] * 2,
    )
    hidden = pd.DataFrame(
        {
            "group": "hidden_1",
            "sample": ["sample1", "sample3"],
            "n_genes": 500,
            "variance_share": 0.4,
            "adjusted": False,
        }
    )
    shares = {name: table.copy() for name, table in results.shares.items()}
    shares["cells"].loc["sample2"] = [0.1, 0.1, 0.1, 0.1, 0.6]
    tables = results.tables | {"responders": verdicts, "hidden": hidden}
    doubtful._results = replace(results, tables=tables, shares=shares)
    model.annotate(bulk)  # Another model's results must not reach the page.

    page = open_report(ub.report.deconvolution(doubtful, bulk, tmp_path / "report.html"))
    assert "Responded" not in page.inner_text("#answer")
    assert line(page, "At least one").startswith("At least one of B cells and Monocytes responded")
    assert line(page, "Undetermined").startswith("Undetermined: NK cells.")
    assert line(page, "No broad response").startswith("No broad response: T cells.")
    assert "1 of 24 samples poorly: sample2." in line(page, "The reference fits")
    assert "up to 60%" in line(page, "matches no type")
    assert "sample1 and sample3" in line(page, "stand apart")
    assert "not adjusted" in line(page, "stand apart")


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
    page.fill("#responses input", "</script>")
    assert page.locator("i").count() == 0
    assert rows(page, "responses")[0][0] == MARKUP
    assert page.inner_text("#answer h3") == f"{FORMULA} against control"
    assert line(page, "Left out").endswith("<i>rare</i>.")
    assert page.inner_text("#settings dd") == "<i>.tsv"
    volcano = page.get_attribute("figure:has-text('Every gene in') a", "href").partition(",")[2]
    assert f"{MARKUP}: {FORMULA}" in ElementTree.fromstring(base64.b64decode(volcano)).itertext()


def test_a_trend_and_an_interaction_are_named_for_what_they_are(open_report, fit, tmp_path):
    size = {"n_subjects": 12, "n_genes": 400, "n_cells": 400}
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
    assert as_table(frame).rows == ["0.512\t3\t0\t<1e-6", "-0.250\t3\t0\t0.0499", "-900.000\t3\t0\t1", "\t3\t0\t"]


def test_a_cut_table_says_so(model, bulk, tmp_path, monkeypatch):
    monkeypatch.setattr("unbraid.report._page.MAX_ROWS", 1000)
    text = ub.report.deconvolution(model, bulk, tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"Only the first 1,000 of {len(model.differential_expression()):,} rows" in text


def test_other_samples_and_a_taken_path_are_refused(model, bulk, report, tmp_path):
    with pytest.raises(ub.InputError, match="samples that the model was trained on"):
        ub.report.deconvolution(model, bulk[:5], tmp_path / "report.html")
    with pytest.raises(ub.InputError, match="overwrite=True"):
        ub.report.deconvolution(model, bulk, report)
