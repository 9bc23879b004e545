"""BuDDI's report, as a browser shows it."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.report._deconvolution import write_deconvolution
from unbraid.report._gene_view import shown_samples
from unbraid.report._tables import as_table

MARKUP, FORMULA = "</script><i>Mono</i>", r"$\nope{$ & 对照"


def rows(page, table):
    return [row.split("\t") for row in page.locator(f"#{table} tbody tr").all_inner_texts()]


def line(page, start):
    return page.locator("#answer li", has_text=re.compile(re.escape(start))).inner_text()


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
    assert "by condition: control (12), treated (12)" in page.inner_text("header")
    for words in (
        f"unbraid {ub.__version__} (seed 0)",
        "held 800 cells of B cells",
        "control (12 samples) and treated",
    ):
        assert words in page.inner_text(".methods")


@pytest.fixture
def blank_figures(monkeypatch):
    """Skip the rendering, which takes most of a report's time."""
    empty = b'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **_: file.write(empty))


@pytest.fixture
def edited(open_report, model, bulk, tmp_path, blank_figures):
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
    assert rows(page, "misfit")[0][:2] == ["sample2", "yes"]
    assert float(rows(page, "misfit")[0][3]) == 0.6
    assert "flagged if over 30% of it is unknown" in page.inner_text("#fit")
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


def test_the_first_screen_has_the_cautions_that_apply(edited, model, monkeypatch):
    bulk, report = edited
    results = bulk.uns["buddi"]
    results["responses"]["log2fc"] = -results["responses"]["log2fc"].abs()
    results["composition"] = results["composition"].assign(log2fc=1.0, lower=0.5, upper=1.5, q=0.5)
    results["composition"].loc[results["composition"]["cell_type"] == "NK cells", "q"] = 0.01
    groups = model.adata.uns["unbraid"]["reference_groups"]
    thin = groups.assign(n_cells=groups["n_cells"].mask(groups["cell_type"] == "NK cells", 1))
    monkeypatch.setitem(model.adata.uns["unbraid"], "reference_groups", thin)
    n_calls = len(results["responses"].query("q < 0.05 and cell_type not in ('unassigned', 'unknown')"))
    few = f"the reference has only {(groups['cell_type'] == 'NK cells').sum()} cells of this type"

    page = report()
    falls, rough = page.locator(".cautions li").all_inner_texts()
    assert falls.startswith(f"{n_calls} of the {n_calls} calls in cell types are falls.")
    assert rough == f"The finding on NK cells is rough, because {few}."
    assert page.locator(".cautions").evaluate("box => box.getBoundingClientRect().bottom") < 720
    assert f"NK cells rose 2-fold (1.41 to 2.83) (rough: {few})" in line(page, "Composition:")


def test_an_older_models_floor_is_not_shown_as_a_bound(edited):
    bulk, report = edited
    results = bulk.uns["buddi"]
    results.pop("regulation", None)
    results["responses"]["lower"] = np.where(
        results["responses"]["cell_type"] == "Monocytes", -np.arange(1, len(results["responses"]) + 1) / 1e3, -6.2036
    )
    page = report()
    page.fill("#responses [type=search]", "gene77")
    assert {row[0] for row in rows(page, "responses") if row[3] != "no bound"} == {"Monocytes"}


def test_a_response_that_does_not_replicate_is_said_first(edited):
    bulk, report = edited
    bulk.uns["buddi"]["replication"] = pd.DataFrame(
        {"contrast": "treated", "cell_type": ["B cells", "T cells"], "replicates": ["no", "undetermined"]}
        | {"agreement": [0.0, 0.4], "lower": [-0.1, -0.3], "upper": [0.1, 1.1]}
    )
    page = report()
    assert "patients does not replicate in this cohort" in page.inner_text(".verdict")
    assert "does not replicate in B cells." in line(page, "does not replicate")
    assert [row[:2] for row in rows(page, "replication-1")] == [["B cells", "no"], ["T cells", "undetermined"]]
    assert page.locator("[download='replication-treated.svg']").count() == 1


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
    page.fill("#responses [type=search]", MARKUP)
    assert page.locator("i").count() == 0
    assert rows(page, "responses")[0][0] == MARKUP
    assert page.inner_text(".verdict strong") == f"{FORMULA} against control:"
    assert line(page, "Left out").endswith("<i>rare</i>.")
    assert page.inner_text("#settings dd") == "<i>.tsv"
    volcano = page.get_attribute("figure:has-text('Mono</i>') a", "href").partition(",")[2]
    assert f"{MARKUP}: {FORMULA}" in ElementTree.fromstring(base64.b64decode(volcano)).itertext()


def test_a_trend_and_an_interaction_are_named_for_what_they_are(open_report, fit, tmp_path, blank_figures):
    size = {"n_subjects": 12, "n_genes": 800, "n_cells": 400}
    (bulk, reference), still = ub.simulate.cohort(**size), ub.simulate.cohort(respond=(), **size)[0]
    bulk.X[:12], bulk.obs["outcome"] = still.X[:12], ["bad"] * 12 + ["good"] * 12
    design = {"condition_key": "dose", "trend": True, "subject_key": "subject", "interaction_key": "outcome"}
    page = open_report(ub.report.deconvolution(fit(bulk, reference, design=design), bulk, tmp_path / "report.html"))
    assert page.locator("#answer h3").all_inner_texts()[:2] == [
        "Per unit of dose, where outcome is bad",
        "dose x good: how the response differs from that where outcome is bad",
    ]
    assert line(page, "Responded differently").startswith("Responded differently: Monocytes")
    assert "as a log-linear trend, in interaction with outcome, with samples" in page.inner_text(".methods")


def test_one_wide_interval_does_not_round_the_others_away():
    frame = pd.DataFrame({"lower": [0.512, -0.25, -900, np.nan], "age": 3.0, "none": 0.0, "q": [0, 0.0499, 1, np.nan]})
    cells = [[column.labels[code] for code in column.codes] for column in as_table(frame).columns]
    assert cells == [["0.512", "-0.250", "-900.000", ""], ["3"] * 4, ["0"] * 4, ["<1e-6", "0.0499", "1", ""]]


def test_a_cut_table_keeps_whole_genes():
    table = as_table(pd.DataFrame({"gene": list("abcabcab"), "q": 0.5}), limit=7)
    assert (table.columns[0].labels, table.n_rows, table.n_left_out) == (["a", "b", ""], 6, 2)


def test_a_large_cohort_shows_samples_of_every_group():
    groups = pd.Series(["common"] * 990 + ["rare"] * 10)
    assert groups[shown_samples(groups, n_genes=30_000)].value_counts().to_dict() == {"common": 50, "rare": 10}


def test_other_samples_and_a_taken_path_are_refused(model, bulk, report, tmp_path):
    with pytest.raises(ub.InputError, match="samples that the model was trained on"):
        ub.report.deconvolution(model, bulk[:5], tmp_path / "report.html")
    with pytest.raises(ub.InputError, match="overwrite=True"):
        ub.report.deconvolution(model, bulk, report)
