import subprocess
import sys
from functools import partialmethod
from types import SimpleNamespace

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.cli import main
from unbraid.cli._bulk_results import write_expression


def run(*arguments):
    main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    run("demo", "--out", folder)
    return folder


def inputs(folder):
    files = {"--bulk": "counts.tsv", "--samples": "samples.csv", "--reference": "reference.h5ad"}
    return [*(part for option, name in files.items() for part in (option, folder / name)), "--cell-type", "cell_type"]


def test_the_demo_finds_what_it_planted(demo):
    found, truth = (pd.read_csv(demo / name, index_col=0) for name in ("proportions.csv", "input/true_proportions.csv"))
    assert (found - truth).abs().max(axis=None) < 0.07
    assert list(pd.read_csv(demo / "cell_types.csv").query("responded == 'yes'")["cell_type"]) == ["Monocytes"]
    assert list(pd.read_csv(demo / "responses.csv")) == [
        "contrast",
        "cell_type",
        "gene",
        "log2fc",
        "lower",
        "upper",
        "q",
    ]


def test_the_demo_scores_its_patients_and_gives_their_expression(demo):
    condition = pd.read_csv(demo / "input/samples.csv", index_col=0)["condition"]
    scores = pd.read_csv(demo / "patients.csv")
    assert list(scores) == ["contrast", "cell_type", "sample", "score", "lower", "upper"]
    assert scores["score"].groupby(scores["sample"].map(condition)).mean().tolist() == pytest.approx([0, 1], abs=0.02)
    assert list(pd.read_csv(demo / "factors.csv")["sample"]) == list(condition.index)
    assert list(pd.read_csv(demo / "unknown_markers.csv")) == ["gene", "fraction", "cpm"]

    each = ad.read_h5ad(demo / "cell_type_expression.h5ad")
    planted = pd.read_csv(demo / "input/true_log2fc.csv", index_col=0)["Monocytes"]
    logs = (
        np.log2(each.to_df()).groupby([each.obs["sample"].map(condition), each.obs["cell_type"]], observed=True).mean()
    )
    rise = (logs.loc["treated"] - logs.loc["control"]).T[planted > 0].mean()
    assert rise["Monocytes"] > 1 > 0.4 > rise.drop("Monocytes").max()
    assert each.layers["specificity"].shape == (24 * 4, 1500)


def test_both_commands_write_a_report(demo, open_report):
    page = open_report(demo / "report.html")
    assert "Responded: Monocytes" in page.inner_text("#answer")
    assert "Read 24 samples and 1,500 genes from counts.tsv" in page.inner_text("#input")
    assert "reference.h5ad" in page.inner_text("#settings")
    assert str(demo) not in page.content()
    assert "There is a signal" in open_report(demo / "isolate" / "report.html").inner_text("#answer")


def test_predict_repeats_the_proportions_and_scores(demo, tmp_path):
    run(
        "predict", demo / "model", demo / "input/counts.tsv", "--samples", demo / "input/samples.csv", "--out", tmp_path
    )
    for name, tolerance in (("proportions.csv", 2e-3), ("patients.csv", 0.05)):
        pd.testing.assert_frame_equal(*(pd.read_csv(folder / name) for folder in (demo, tmp_path)), atol=tolerance)


def test_an_earlier_result_is_not_overwritten_unasked(demo):
    before = (demo / "proportions.csv").read_bytes()
    with pytest.raises(SystemExit, match="already holds files"):
        run("deconvolve", *inputs(demo / "input"), "--out", demo)
    assert (demo / "proportions.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--condition", "condition", "--control", "healthy"], "no control samples"),
        (["--donor", "person"], "no column 'person'"),
        (["--gene-sets", "sets.gmt"], "needs `--condition`"),
        (["--cell-sizes", "absent.csv"], "absent.csv"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(demo, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        run("deconvolve", *inputs(demo / "input"), *options, "--out", tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())


def test_what_would_fail_after_training_is_refused_before_it(demo, tmp_path, monkeypatch):
    monkeypatch.delattr(ub.BuDDI, "setup_anndata")
    (tmp_path / "mouse.gmt").write_text("set\tmade up\tCd14\tLyz2\tIsg15\tMx1\tIrf7")
    command = ["deconvolve", *inputs(demo / "input"), "--condition", "condition", "--out", tmp_path / "out"]
    with pytest.raises(SystemExit, match="No set has 5 of the genes"):
        run(*command, "--gene-sets", tmp_path / "mouse.gmt")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1e6))
    with pytest.raises(SystemExit, match="--skip-expression"):
        run(*command)


def test_expression_is_the_same_in_blocks(model, bulk, tmp_path, monkeypatch):
    model.annotate(bulk)
    monkeypatch.setattr("unbraid.cli._bulk_results._BLOCK_VALUES", 25_000)
    write_expression(model, bulk, tmp_path)
    found, whole = ad.read_h5ad(tmp_path / "cell_type_expression.h5ad"), model.get_cell_type_expression()
    pd.testing.assert_frame_equal(found.to_df(), whole.to_df(), rtol=1e-4)
    pd.testing.assert_frame_equal(found.obs.astype(str), whole.obs.astype(str))


def test_a_disk_that_fills_after_training_costs_no_finished_result(tmp_path, monkeypatch, capsys):
    def fill(blocks, path):
        path.write_text("half")
        raise OSError("No space left on device.")

    bulk, reference = ub.simulate.cohort(n_subjects=3, n_genes=300, n_cells=200)
    bulk.write_h5ad(tmp_path / "bulk.h5ad")
    reference.write_h5ad(tmp_path / "cells.h5ad")
    monkeypatch.setattr("unbraid._runtime._output.write_h5ad_blocks", fill)
    monkeypatch.setattr(ub.BuDDI, "train", partialmethod(ub.BuDDI.train, max_epochs=1))
    with pytest.raises(SystemExit) as stop:
        run(
            "deconvolve",
            "--bulk",
            tmp_path / "bulk.h5ad",
            "--reference",
            tmp_path / "cells.h5ad",
            "--out",
            tmp_path / "out",
        )
    (kept,) = tmp_path.glob("unbraid-results-*")
    assert kept.name in str(stop.value) + capsys.readouterr().err
    assert len(ub.BuDDI.load(kept / "model").get_proportions(bulk)) == 6
    assert not (kept / "cell_type_expression.h5ad").exists()


def test_options_and_odd_names_reach_the_results(tmp_path):
    bulk, reference = ub.simulate.cohort(doses=(0, 1, 0), n_subjects=8, n_genes=800, n_cells=400)
    reference.obs["cell_type"] = reference.obs["cell_type"].cat.rename_categories({"Monocytes": "Mono/Mac é"})
    bulk.obs["condition"] = bulk.obs["condition"].cat.rename_categories({"treated": "LPS/IFN", "treated 2": "=sham"})
    bulk.obs["age"] = 20 + 3.5 * bulk.obs["subject"].cat.codes
    bulk.to_df().T.to_csv(tmp_path / "counts.tsv", sep="\t", index_label="gene")
    bulk.obs.to_csv(tmp_path / "samples.csv", index_label="sample")
    is_t = reference.obs["cell_type"] == "T cells"
    reference.obs["state"] = pd.Series(["naive"] * 200 + ["memory"] * 200, reference.obs_names).where(is_t)
    reference.write_h5ad(tmp_path / "reference.h5ad")
    rising = bulk.var_names[bulk.varm["true_log2fc"]["Monocytes"] > 0]
    (tmp_path / "sets.gmt").write_text("\t".join(["rising", "planted", *rising]))
    out, design = tmp_path / "out", ["--condition", "condition", "--control", "control", "--subject", "subject"]
    design += ["--cell-state", "state", "--gene-sets", tmp_path / "sets.gmt"]
    run("deconvolve", *inputs(tmp_path), *design, "--adjust", "age", "--contrast", "LPS/IFN", "=sham", "--out", out)
    verdicts = pd.read_csv(out / "cell_types.csv")
    assert set(verdicts["contrast"]) == {"LPS/IFN", "'=sham", "LPS/IFN vs =sham"}
    assert set(verdicts.query("responded == 'yes'")["cell_type"]) == {"Mono/Mac é"}
    assert "Mono/Mac é" in ub.tl.proportions(ad.read_h5ad(out / "results.h5ad"))
    pathways = pd.read_csv(out / "pathways.csv").query("q < 0.05 and cell_type != 'any'")
    assert set(zip(pathways["contrast"], pathways["cell_type"], strict=True)) == {
        ("LPS/IFN", "Mono/Mac é"),
        ("LPS/IFN vs =sham", "Mono/Mac é"),
    }
    assert "Gene sets up: rising." in (out / "report.html").read_text(encoding="utf-8")
    assert {"naive", "memory"} <= set(pd.read_csv(out / "state_proportions.csv"))

    run("deconvolve", *inputs(tmp_path), "--out", out, "--overwrite", "--skip-expression")
    assert not any((out / name).exists() for name in ("responses.csv", "patients.csv", "cell_type_expression.h5ad"))
    assert "No conditions were compared" in (out / "report.html").read_text(encoding="utf-8")


def test_help_imports_nothing_heavy():
    code = "import sys, unbraid.cli; print(sorted({'torch', 'pandas', 'anndata'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
