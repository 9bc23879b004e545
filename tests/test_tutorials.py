"""Run each tutorial's code on small simulated files that are laid out like its real data."""

import json
import re
import warnings
from pathlib import Path

import anndata as ad
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import unbraid as ub

TUTORIALS = Path(__file__).parents[1] / "tutorials"
PLASMABLAST = ["MZB1", "TNFRSF17", "GPRC5D", "ELL2", "DERL3", "MKI67", "TPX2", "STMN1"]
ATLAS = {"n_donors": 12, "cells_per_donor": 40, "n_genes": 150, "n_programme": 20, "effect": 3.0, "depth": 600}


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a tutorial with `tmp_path` as its data folder, and return its variables."""
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNBRAID_DATA", str(tmp_path))
    (tmp_path / "gene-sets").mkdir()

    def variables(name):
        found = {"display": repr}
        with warnings.catch_warnings(), plt.rc_context(), pd.option_context("display.precision", 6):
            for number, cell in enumerate(code_cells(TUTORIALS / f"{name}.ipynb"), start=1):
                exec(compile("".join(cell["source"]), f"{name}.ipynb, cell {number}", "exec"), found)
                plt.close("all")
        return found

    return variables


def write_cohort(bulk, folder):
    folder.mkdir()
    bulk.to_df().T.to_csv(folder / "expression.tsv.gz", sep="\t", index_label="gene")
    bulk.obs.to_csv(folder / "samples.csv", index_label="sample")


def write_hallmark(effects, folder):
    """One set holds the genes that were made to rise."""
    sets = {"HALLMARK_RISING": effects.index[effects > 0], "HALLMARK_STILL": effects.index[effects == 0][:40]}
    lines = ["\t".join([name, "simulated", *genes]) for name, genes in sets.items()]
    (folder / "gene-sets" / "h.all.v2022.1.Hs.symbols.gmt").write_text("\n".join(lines))


@pytest.mark.parametrize("path", sorted(TUTORIALS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_is_tested_and_carries_the_outputs_of_one_clean_run(path):
    assert f"test_{path.stem}" in globals()
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert "error" not in {output["output_type"] for output in outputs}
    text = str([output.get("text") or output["data"].get("text/plain") for output in outputs])
    assert not re.search(r"site-packages|(?<![\w.])/\w+/\w+/", text)
    assert path.stat().st_size < 1e6


def test_deconvolution(run, tmp_path):
    bulk, reference = ub.simulate.cohort(paired=False, n_genes=500, n_cells=600)
    bulk.var_names = reference.var_names = [*bulk.var_names[:-8], *PLASMABLAST]
    bulk.obs["disease_state"] = bulk.obs["condition"].map({"control": "Healthy", "treated": "COVID-19"})
    bulk.X[:8:2] *= np.random.default_rng(0).lognormal(0, 0.5, bulk.n_vars)
    bulk.X = bulk.X.round()
    reference.obs["cell_type"] = reference.obs["cell_type"].cat.rename_categories({"Monocytes": "CD14+ Mono"})
    reference[:, 20:].copy().write_h5ad(tmp_path / "pbmc3k.h5ad")
    write_cohort(bulk, tmp_path / "arunachalam-covid")
    write_hallmark(bulk.varm["true_log2fc"]["Monocytes"], tmp_path)

    found = run("deconvolution")
    assert list(found["model"].get_hidden_groups()["sample"]) == list(bulk.obs_names[:8:2])
    assert list(found["pathways"]["CD14+ Mono"]["gene_set"]) == ["HALLMARK_RISING"]
    assert (tmp_path / "covid_results" / "report.html").is_file()


def test_drug_response(run, tmp_path):
    blood, cells = ub.simulate.cohort(n_subjects=5, n_genes=500, n_cells=1600)
    visits = {"control": "MS pretreatment", "treated": "MS posttreatment"}
    blood.obs = blood.obs.assign(diseasestatus=blood.obs["condition"].map(visits), celltype="Whole Blood")
    sums = cells.to_df().groupby([cells.obs["cell_type"], cells.obs["donor"]], observed=True).sum()
    obs = sums.index.to_frame(index=False, name=["celltype", "subject"]).rename(index=str)
    change = 2 ** blood.varm["true_log2fc"].T.loc[obs["celltype"]].to_numpy()
    parts = [
        ad.AnnData(sums.to_numpy() * factor, obs.assign(diseasestatus=status), cells.var)
        for status, factor in (("Healthy Control", 1), ("MS pretreatment", 1), ("MS posttreatment", change))
    ]
    study = ad.concat([blood, *parts], index_unique="-")
    study.X = study.X * np.random.default_rng(0).lognormal(0, 0.05, study.shape)
    study.X = (study.X * 1e6 / study.X.sum(axis=1, keepdims=True)).round()
    write_cohort(study, tmp_path / "linsley-blood")
    write_hallmark(blood.varm["true_log2fc"]["Monocytes"], tmp_path)

    found = run("drug_response")
    assert found["scores"].loc["RISING"].idxmax() == "Monocytes"
    assert found["right"].sum() > 50 and found["right"].mean() > 0.9


def test_age(run, tmp_path):
    cells = ub.simulate.atlas(**ATLAS)
    cells.write_h5ad(tmp_path / "tms-age.h5ad")
    symbols, sets = cells.var_names.str.upper(), tmp_path / "gene-sets"
    pd.DataFrame({"GenAge ID": 1, "symbol": symbols[cells.var["age_effect"] != 0]}).to_csv(sets / "genage_human.csv")
    pd.DataFrame({"mouse": cells.var_names, "human": symbols}).to_csv(sets / "mouse_human_homologs.txt", index=False)
    assert run("age")["evaluation"].targets["age"]["signal"]


def test_spatial(run, tmp_path):
    cells = ub.simulate.atlas(**ATLAS | {"n_donors": 24})
    rng = np.random.default_rng(0)
    cells.obsm["spatial"] = np.column_stack(
        [cells.obs["age"] + rng.random(cells.n_obs), rng.uniform(0, 60, cells.n_obs)]
    )
    cells.obs = cells.obs.assign(donor=cells.obs["sex"], region=pd.cut(cells.obs["age"], 3, labels=list("abc")))
    cells.write_h5ad(tmp_path / "sun-spatial.h5ad")
    assert run("spatial")["evaluation"].targets["neighbours"]["signal"]


def test_disease(run, tmp_path):
    cells = ub.simulate.atlas(**ATLAS | {"n_donors": 28, "cells_per_donor": 20})
    cells.obs["condition"] = np.where(cells.obs["age"] > 50, "COVID-19", "healthy")
    cells.write_h5ad(tmp_path / "liu-covid.h5ad")
    write_hallmark(cells.var["age_effect"], tmp_path)
    found = run("disease")
    assert found["evaluation"].targets["condition"]["signal"]
    assert (cells.var["age_effect"][found["rising"]] > 0).mean() > 0.8
