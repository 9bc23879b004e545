"""StrastiveVI's report, as a browser shows it."""

import numpy as np
import pytest

import unbraid as ub


def test_a_signal_comes_with_its_figures(open_report, trained, tmp_path):
    evaluation = trained.evaluate()
    page = open_report(ub.report.isolation(trained, tmp_path / "report.html", evaluation=evaluation))
    age, answer = evaluation.targets["age"], page.inner_text("#answer")
    assert "There is a signal, in B, NK, T and monocyte. It was tested in 24 held-out donors" in answer
    assert f"donors' predictions reach r = {age['scores']['model']['donors']['r']:.2f}" in answer
    assert page.locator("#answer figure").first.inner_text().startswith("Which cell types carry the signal")
    assert page.locator("figure", has_text="change with donors as replicates").count() == 4
    assert "Gene modules" in page.inner_text("#results")
    assert "Unlike in the paper" in page.inner_text("#methods")
    assert f"off by {age['scores']['model']['donors']['mean_absolute_error']:.3g} on average" in answer
    leading = answer.partition("led by ")[2].partition(",")[0]
    assert trained.adata.var.at[leading, "age_effect"] != 0
    assert page.locator("figure", has_text="genes that the model uses").count() == 1

    page.fill("#genes [type=search]", f"{leading} monocyte")
    assert page.inner_text("#genes [role=status]") == "1 of 1 row"

    page.click(f"#answer a >> text={leading}")
    page.wait_for_function("name => document.querySelector('#gene-view th em').textContent === name", arg=leading)
    assert page.locator("#gene-view .changes tbody tr").count() == 5
    donor, _, value = page.locator("#gene-view .values tbody tr").first.locator("td").all_text_contents()
    counts = trained.adata[trained.adata.obs["donor"] == donor].to_df().sum()
    assert float(value) == pytest.approx(1e6 * counts[leading] / counts.sum(), rel=0.01)
    assert page.inner_text(".verdict").startswith("age can be predicted in held-out donors")


def test_no_signal_is_said_first_and_names_stay_text(open_report, simulate, build, tmp_path):
    cells, target = simulate(effect=0, composition_shift=0, n_donors=32, cells_per_donor=20, seed=1), "<i>$_$</i>"
    cells.obs[target] = np.where(cells.obs["donor"].cat.codes % 2, r"$\nope$", "</script>")
    cells.obs["<i>lane</i>"] = cells.obs["donor"].cat.codes % 2 * 1.5
    cells.var_names = "$^$" + cells.var_names
    cells.obs["part"] = np.where(cells.obs["donor"].cat.codes < 12, "test", "train")
    cells.obs["sex"] = cells.obs["sex"].mask(cells.obs["part"] == "test", "male")
    model = build(cells, target, ["cell_type", "sex"], split_key="part", genes=cells.var_names[5:])
    model.train(2, enable_progress_bar=False)

    page = open_report(ub.report.isolation(model, tmp_path / "report.html"))
    answer = page.inner_text("#answer")
    assert "No signal." in answer
    assert "There is a signal" not in answer
    assert f"{target} is confounded with <i>lane</i>" in answer
    assert page.locator("figure", has_text="genes that the model uses").count() == page.locator("i").count() == 0
    assert (
        page.inner_text(".unscored") == "The probes of sex cannot be scored. All test cells with a label have 'male'."
    )
    assert "5 genes: not among the genes given" in page.inner_text("#input")
