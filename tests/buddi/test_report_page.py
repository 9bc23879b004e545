"""What a reader does with a report, in Chromium and in Firefox, on made-up results of 12 types and 25,755 genes."""

import base64

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from unbraid.report._deconvolution import write_deconvolution

pytestmark = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)

TYPES = ["Astrocytes", "B", "Microglia", "Bergmann glia", "CD4 T cells", *(f"Neuron {k}" for k in range(7))]
LONG_NAME = "Gm49359+ENSMUSG00000095041+Zfp935"
NAMED = ["Apoe", "ISG15", "IFI6", "IFI6L", "=SUM(A1)", LONG_NAME]
N_GENES = 25_755


def changes(rng, is_call, **labels):
    log2fc = np.where(is_call, rng.choice([-1, 1], len(is_call)) * rng.uniform(1, 3, len(is_call)), 0)
    log2fc = log2fc + rng.normal(0, 0.1, len(is_call))
    width = rng.uniform(0.2, 0.9, len(is_call))
    q = np.where(is_call, 10 ** rng.uniform(-8, -1.5, len(is_call)), rng.uniform(0.06, 1, len(is_call)))
    numbers = {"log2fc": log2fc, "lower": log2fc - width, "upper": log2fc + width, "q": q}
    return pd.DataFrame({"contrast": "treated", **labels, **numbers})


def large_study():
    """Astrocytes have 23 calls, among them the named genes, and Microglia 200."""
    rng = np.random.default_rng(0)
    genes = pd.Index([*NAMED, *(f"gene{k}" for k in range(N_GENES - len(NAMED)))])
    obs = pd.DataFrame({"condition": ["control", "treated"] * 6}, [f"mouse{k}" for k in range(12)])
    obs = obs.assign(subject=obs.index, misfit=np.linspace(0.2, 0.1, 12), poor_fit=False)
    bulk = AnnData(
        rng.poisson(rng.lognormal(4, 2, N_GENES), (12, N_GENES)).astype("f4"), obs, pd.DataFrame(index=genes)
    )
    bulk.obsm["X_proportions"] = pd.DataFrame(rng.dirichlet([20] * 12 + [1], 12), obs.index, [*TYPES, "unknown"])
    for space in ("sample", "perturbation", "technology", "slack"):
        bulk.obsm[f"X_{space}"] = rng.normal(size=(12, 2))
    is_call = np.zeros((12, N_GENES), bool)
    is_call[0, :23] = is_call[2, 100:300] = True
    responses = changes(rng, is_call.ravel(), cell_type=np.repeat(TYPES, N_GENES), gene=np.tile(genes, 12))
    responses.loc[NAMED.index(LONG_NAME), ["log2fc", "lower", "upper", "q"]] = -4, -5, -3, 1e-9
    places = np.where(is_call[0], "Astrocytes", np.where(is_call[2], "Microglia | B", "any"))
    verdicts = {"responded": np.where(is_call.any(axis=1), "yes", "undetermined"), "group": "", "evidence": 1.0, "p": 1}
    bulk.uns["unit"] = "counts"
    bulk.uns["buddi"] = {
        "cell_types": [*TYPES, "unknown"],
        "shares_of": "cells",
        "design": {"swapped": []},
        "responses": responses,
        "regulation": changes(rng, is_call.any(axis=0), gene=genes).assign(cell_types=places),
        "bulk": changes(rng, is_call.any(axis=0), gene=genes),
        "composition": changes(rng, np.arange(12) == 1, cell_type=TYPES),
        "responders": pd.DataFrame({"contrast": "treated", "cell_type": TYPES, **verdicts}),
    }
    return bulk


@pytest.fixture(scope="session")
def large(model, tmp_path_factory):
    bulk = large_study()
    path = tmp_path_factory.mktemp("large") / "report.html"
    return bulk, write_deconvolution(model, bulk, path, None, {}, "Hippocampus in Alzheimer's disease")


@pytest.fixture(scope="module")
def _page(open_report, large):
    return open_report(large[1])


@pytest.fixture
def page(_page):
    """The one open page, with its filters cleared."""
    _page.evaluate("""() => document.querySelectorAll(".table form").forEach((form) => {
        form.reset();
        form.dispatchEvent(new Event("input"));
    })""")
    return _page


def rows(page, table):
    return page.eval_on_selector_all(f"{table} tbody tr", "rows => rows.map(r => [...r.cells].map(c => c.textContent))")


def search(page, text, table="#responses"):
    page.fill(f"{table} [type=search]", text)
    return page.inner_text(f"{table} [role=status]")


@pytest.fixture
def download(page, browser, downloads):
    """Return a function that clicks, and gives the file that must then be saved under a name."""

    def saved(selector, name):
        if browser.browser_type.name == "chromium":
            with page.expect_download(lambda started: started.suggested_filename == name) as event:
                page.click(selector)
            return event.value.path()
        # Playwright does not hear of a file that a page makes in Firefox, which fills it in one step.
        page.click(selector)
        for _ in range(600):
            if (downloads / name).exists() and (downloads / name).stat().st_size:
                break
            page.wait_for_timeout(100)
        return downloads / name

    return saved


def test_a_gene_is_found_in_every_type_of_a_page_that_stays_small(page, large):
    bulk, path = large
    assert len(bulk.uns["buddi"]["responses"]) > 300_000
    assert path.stat().st_size < 25e6
    for gene in ("Apoe", bulk.var_names[-1]):
        assert search(page, gene.upper()) == "12 of 12 rows"
        assert sorted(row[:2] for row in rows(page, "#responses")) == [[name, gene] for name in sorted(TYPES)]


def test_a_search_reads_types_and_lists_of_genes(page):
    assert search(page, "Astrocytes") == "15 of 23 calls"
    assert search(page, "astro") == "15 of 23 calls"
    assert search(page, "B") == "No call matches."
    page.uncheck("#responses [name=calls]")
    assert search(page, "B") == search(page, "CD4 T") == "15 of 25,755 rows"
    assert search(page, "ISG15, IFI6") == search(page, "isg15 ifi6") == "15 of 24 rows"
    assert page.locator("#responses tr.call").count() == 2
    assert search(page, "ISG15, nope; IFI6, Neuron 3") == "2 of 2 rows. Not in this table: nope."
    assert search(page, "nope") == "No row matches. Not in this table: nope."


def test_menus_filter_by_type_and_direction(page, large):
    page.select_option("#responses [name=cell_type]", "Microglia")
    page.select_option("#responses [name=direction]", "Down")
    falls = large[0].uns["buddi"]["responses"].query("cell_type == 'Microglia' and q < 0.05 and log2fc < 0")
    assert page.inner_text("#responses [role=status]") == f"15 of {len(falls)} calls"
    page.select_option("#regulation [name=cell_types]", "B")
    assert page.inner_text("#regulation [role=status]") == "15 of 200 calls"
    page.click("#regulation th >> text=log2fc")
    lowest = large[0].uns["buddi"]["regulation"].query("cell_types == 'Microglia | B'")["log2fc"].nsmallest(15)
    assert [float(row[1]) for row in rows(page, "#regulation")] == pytest.approx(list(lowest), abs=0.001)


def test_a_table_downloads_filtered_or_whole(page, large, download):
    expected = large[0].uns["buddi"]["responses"]
    assert "responses.csv" in page.inner_text("#responses .file")
    search(page, "Astrocytes")
    file = download("#responses .download", "responses-filtered.csv")
    table = pd.read_csv(file).set_index("gene").rename({"'=SUM(A1)": "=SUM(A1)"}, errors="raise")
    calls = expected.head(23).set_index("gene").loc[table.index]
    assert len(table) == 23
    assert table["log2fc"].to_numpy() == pytest.approx(calls["log2fc"], abs=0.001)
    assert table["q"].to_numpy() == pytest.approx(calls["q"], rel=0.01, abs=0)
    assert len(pd.read_csv(download("#responses .download-all", "responses.csv"))) == len(expected)


def test_one_gene_is_shown_in_the_tissue_in_each_type_and_in_each_sample(page, large):
    bulk = large[0]
    search(page, "ISG15")
    page.click("#responses a >> nth=0")
    page.wait_for_function("document.querySelector('#gene-view th em').textContent === 'ISG15'")
    found = rows(page, "#gene-view .changes")
    assert [row[0] for row in found] == ["The tissue (in Astrocytes)", *sorted(TYPES), "The bulk as measured"]
    tissue = bulk.uns["buddi"]["regulation"].iloc[1]
    assert found[0][2:4] == [f"{tissue.log2fc:.3f}", f"{tissue.lower:.3f} to {tissue.upper:.3f}"]
    values = {sample: (group, float(value)) for sample, group, value in rows(page, "#gene-view .values")}
    per_million = 1e6 * bulk.X[:, 1] / bulk.X.sum(axis=1)
    for sample, group, value in zip(bulk.obs_names, bulk.obs["condition"], per_million, strict=True):
        assert values[sample] == (group, pytest.approx(value, rel=0.01))
    assert page.locator("#gene-view .plot circle").count() == 12

    page.fill("#gene-view input", "nope")
    page.press("#gene-view input", "Enter")
    page.wait_for_selector("#gene-view >> text=nope is not among the tested genes.")
    page.evaluate("history.back()")
    page.wait_for_function("document.querySelector('#gene-view input').value === 'ISG15'")


def test_a_saved_volcano_has_a_telling_name_and_whole_labels(page, download):
    names = page.eval_on_selector_all("a.save", "links => links.map(link => link.download)")
    assert len(set(names)) == len(names)
    file = download("figure:has-text('Every gene in Astrocytes') a.save", "volcano-astrocytes-treated.svg")
    label, axis = page.evaluate(
        """([svg, name]) => {
            const box = document.body.appendChild(document.createElement("div"));
            box.innerHTML = atob(svg);
            const label = [...box.querySelectorAll("text")].find((text) => text.textContent === name);
            const axes = box.querySelector("#axes_1 > #patch_2");
            const lefts = [label, axes].map((part) => part.getBoundingClientRect().left);
            box.remove();
            return lefts;
        }""",
        [base64.b64encode(file.read_bytes()).decode(), LONG_NAME],
    )
    assert label > axis


def test_print_gives_every_chosen_row_under_its_headings(page):
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert len(rows(page, "#responses")) == 223
    assert page.locator("#responses thead th:not(:has(button))").all_inner_texts()[:2] == ["cell type", "gene"]
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert len(rows(page, "#responses")) == 15


def test_a_phone_shows_the_verdict_first_and_breaks_no_word(page):
    page.set_viewport_size({"width": 390, "height": 664})
    page.evaluate("scrollTo(0, 0)")
    verdict = page.locator(".verdict")
    assert "223 genes changed within the cells" in verdict.inner_text()
    assert verdict.evaluate("box => box.getBoundingClientRect().bottom") < 664
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    broken = page.evaluate("""() => [...document.querySelectorAll("th, td")].filter((cell) => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        const lines = new Set([...range.getClientRects()].map((line) => Math.round(line.top)));
        return /^\\w+$/.test(cell.textContent) && lines.size > 1;
    }).map((cell) => cell.textContent)""")
    page.set_viewport_size({"width": 1280, "height": 720})
    assert broken == []


def test_back_returns_to_the_same_search_and_rows(page):
    search(page, "Astrocytes")
    page.select_option("#responses [name=direction]", "Up")
    before = page.inner_text("#responses [role=status]"), rows(page, "#responses")
    page.evaluate("addEventListener('unload', () => {})")  # So that Firefox does not keep the page alive meanwhile.
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-ready]")
    assert page.input_value("#responses [type=search]") == "Astrocytes"
    assert (page.inner_text("#responses [role=status]"), rows(page, "#responses")) == before
