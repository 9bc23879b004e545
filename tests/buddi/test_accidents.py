"""The commands on a study with accidents in it, from files to results."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.cli import main

pytestmark = pytest.mark.filterwarnings("default")


def run(*arguments):
    main([str(argument) for argument in arguments])


def table(path):
    return pd.read_csv(path, index_col=0, keep_default_na=False)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Six untreated people in two lanes each, a copy and a failed library, against cells and a signature matrix."""
    folder, rng = tmp_path_factory.mktemp("accidents"), np.random.default_rng(0)
    bulk, reference = ub.simulate.cohort(respond=(), doses=(0,), n_subjects=7, n_genes=500, n_cells=400)
    counts = bulk.to_df().T.astype(int)
    counts["sample7"] = rng.binomial(counts["sample7"], 5e-5)
    for name in counts.columns[:6]:
        counts[f"{name}_L2"] = rng.binomial(counts[name], 0.5)
        counts[name] -= counts[f"{name}_L2"]
    counts["sample1_again"] = counts["sample1"]
    counts.to_csv(folder / "counts.csv", index_label="gene")
    conditions = ["control" if name[6] in "123" else "treated" for name in counts]
    pd.DataFrame({"condition": conditions}, counts.columns).to_csv(folder / "samples.csv", index_label="sample")
    reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().T.to_csv(folder / "signature.csv")
    reference.obs["cell_type"] = reference.obs["cell_type"].astype(str).mask(np.arange(400) < 40, "nan")
    reference.write_h5ad(folder / "reference.h5ad")
    run(
        *("deconvolve", "--bulk", folder / "counts.csv", "--samples", folder / "samples.csv"),
        *("--reference", folder / "reference.h5ad", "--reference", folder / "signature.csv", "--donor", "donor"),
        *("--condition", "condition", "--control", "control", "--accelerator", "cpu"),
        *("--out", folder / "out", "--checkpoints", folder / "out" / "checkpoints"),
    )
    return folder


def test_accidents_are_named_and_make_no_finding(study):
    quality = table(study / "out/sample_quality.csv")
    assert len(quality) == 14
    assert quality.loc[["sample2_L2", "sample7", "sample1_again"], "action"].tolist() == [
        "summed into sample2",
        "left out",
        "left out; sample1 is kept",
    ]
    proportions = table(study / "out/proportions.csv")
    assert list(proportions.index) == [f"sample{i}" for i in range(1, 7)]
    assert set(proportions) == {"B cells", "Monocytes", "NK cells", "T cells", "unknown"}
    assert "yes" not in set(pd.read_csv(study / "out/cell_types.csv")["responded"])
    assert not (pd.read_csv(study / "out/responses.csv")["q"] < 0.05).any()


def test_the_report_opens_with_what_was_found_and_done(study, open_report):
    text = open_report(study / "out/report.html").inner_text("#checks")
    for words in ("failed libraries", "'sample7'", "sample1_again = sample1", "sample2 + sample2_L2", "Left out 40 of"):
        assert words in text


def test_predictions_do_not_go_into_the_study(study):
    before = (study / "out/proportions.csv").read_bytes()
    with pytest.raises(SystemExit, match="another folder"):
        run("predict", study / "out/model", study / "counts.csv", "--out", study / "out", "--overwrite")
    assert (study / "out/proportions.csv").read_bytes() == before


def test_predict_streams_past_the_limit_of_a_study(study, tmp_path, monkeypatch, open_report):
    run("predict", study / "out/model", study / "counts.csv", "--out", tmp_path / "whole")
    ub.io.read_bulk(study / "counts.csv").write_h5ad(tmp_path / "bulk.h5ad")
    monkeypatch.setattr("unbraid._runtime._limits.MAX_SAMPLES", 5)
    monkeypatch.setattr("unbraid.cli._predict_bulk._BLOCK_VALUES", 2500)
    run("predict", study / "out/model", tmp_path / "bulk.h5ad", "--out", tmp_path / "blocks")
    whole, blocks = (table(tmp_path / name / "proportions.csv") for name in ("whole", "blocks"))
    assert (len(whole), "sample7" in whole.index) == (13, False)
    pd.testing.assert_frame_equal(blocks, whole, atol=2e-3)
    np.testing.assert_allclose(ub.tl.proportions(ad.read_h5ad(tmp_path / "blocks/results.h5ad")), blocks, atol=1e-6)
    assert table(tmp_path / "blocks/sample_quality.csv").loc["sample7", "action"] == "left out"
    assert "'sample7'" in open_report(tmp_path / "blocks/report.html").inner_text("#checks")


def test_predict_says_when_every_sample_fits_poorly(study, tmp_path, capsys):
    counts = table(study / "counts.csv").iloc[:, :3]
    counts.set_axis(counts.index[::-1]).to_csv(tmp_path / "other.csv")
    run("predict", study / "out/model", tmp_path / "other.csv", "--out", tmp_path / "out")
    assert capsys.readouterr().err.count("3 of the 3 samples poorly") == 1
    assert "3 of the 3 samples poorly" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_predict_refuses_another_unit(study, tmp_path):
    with pytest.raises(SystemExit, match="trained on counts, and these samples are in TPM"):
        run("predict", study / "out/model", study / "counts.csv", "--unit", "tpm", "--out", tmp_path)
    assert not list(tmp_path.iterdir())
