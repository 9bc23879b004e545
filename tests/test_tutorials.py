"""Run each tutorial's code on small simulated files that are laid out like its real data."""

import json
import re
import warnings
from functools import partialmethod
from pathlib import Path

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


def write_hallmark(effects, folder):
    """One set holds the genes that were made to rise."""
    sets = {"HALLMARK_RISING": effects.index[effects > 0], "HALLMARK_STILL": effects.index[effects == 0][:40]}
    lines = ["\t".join([name, "simulated", *genes]) for name, genes in sets.items()]
    for place in (folder, folder / "gene-sets"):
        (place / "h.all.v2022.1.Hs.symbols.gmt").write_text("\n".join(lines))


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


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(ub.BuDDI, "train", partialmethod(ub.BuDDI.train, max_epochs=4))


def test_deconvolution(run, tmp_path, briefly):
    bulk, reference = ub.simulate.cohort(paired=False, n_genes=600, n_cells=600)
    bulk.var_names = reference.var_names = [*bulk.var_names[: -len(PLASMABLAST)], *PLASMABLAST]
    state = bulk.obs["condition"].map({"control": "Healthy", "treated": "COVID-19"})
    bulk.obs = pd.DataFrame({"disease_state": state, "gender": "F"})
    bulk.obs["severity"] = np.where(state == "Healthy", "Healthy", "ICU")
    bulk.write_h5ad(tmp_path / "arunachalam-covid.h5ad")
    reference[:, 20:].copy().write_h5ad(tmp_path / "pbmc3k.h5ad")
    write_hallmark(bulk.varm["true_log2fc"]["Monocytes"], tmp_path)

    called = run("deconvolution")["pathways"].query("q < 0.05")
    assert set(called["gene_set"]) == {"HALLMARK_RISING"}
    assert set(called["cell_type"]) == {"any", "Monocytes"}
    assert (tmp_path / "covid_results" / "report.html").is_file()


def write_kang(folder):
    """Half of the cells are stimulated, and only the monocytes respond. Returns the true changes."""
    (bulk, cells), rng = ub.simulate.cohort(n_genes=500, n_cells=4800), np.random.default_rng(0)
    effects, is_stimulated = bulk.varm["true_log2fc"], rng.random(cells.n_obs) < 0.5
    change = 2 ** (effects.T.loc[cells.obs["cell_type"]].to_numpy() * is_stimulated[:, None])
    cells.X = rng.poisson(cells.X.toarray() * change)
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"Monocytes": "CD14+ Monocytes"})
    cells.obs = cells.obs.assign(condition=np.where(is_stimulated, "stim", "ctrl"))
    cells.obs["donor"] = rng.choice(list("abcdefgh"), cells.n_obs)
    cells.write_h5ad(folder / "kang-ifnb.h5ad")
    return effects["Monocytes"]


@pytest.mark.slow
def test_vae(run, tmp_path, briefly):
    write_kang(tmp_path)
    found = run("vae")
    for model in ("vae", "model"):
        assert found["plot_responses"](found[model]).loc["CD14+ Monocytes", "r"] > 0.5
    plt.close("all")


@pytest.mark.slow
def test_drug_response(run, tmp_path, briefly):
    write_hallmark(write_kang(tmp_path), tmp_path)

    found = run("drug_response")
    assert found["right"].sum() > 20 and found["right"].mean() > 0.9
    assert found["trial_model"].get_responders().query("responded == 'yes'")["cell_type"].tolist() == [
        "Monocytes",
        "T cells",
    ]


def test_patients(run, tmp_path, briefly):
    bulk, cells = ub.simulate.cohort(paired=False, n_genes=400, n_cells=800)
    rng = np.random.default_rng(0)
    is_stimulated = rng.random(cells.n_obs) < 0.5
    change = 2 ** (bulk.varm["true_log2fc"].T.loc[cells.obs["cell_type"]].to_numpy() * is_stimulated[:, None])
    cells.X = rng.poisson(cells.X.toarray() * change)
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"Monocytes": "CD14+ Monocytes"})
    cells.obs["condition"] = np.where(is_stimulated, "stim", "ctrl")
    bulk.var_names = cells.var_names = ["CD74", *bulk.var_names[1:]]
    state = bulk.obs["condition"].map({"control": "Healthy", "treated": "COVID-19"})
    severity = np.where(state == "Healthy", "Healthy", rng.choice(["Moderate", "Severe", "ICU"], len(state)))
    bulk.obs = pd.DataFrame({"disease_state": state, "severity": severity})
    bulk.write_h5ad(tmp_path / "arunachalam-covid.h5ad")
    cells.write_h5ad(tmp_path / "kang-ifnb.h5ad")

    found = run("patients")
    assert found["model"].get_replication().query("replicates == 'yes'")["cell_type"].tolist() == ["CD14+ Monocytes"]
    assert set(found["outcomes"]["kind"]) == {"proportion", "response"}


@pytest.mark.slow
def test_islets(run, tmp_path, briefly):
    size = {"n_subjects": 10, "n_types": 9, "n_genes": 600, "n_cells": 900}
    bulk, cells = ub.simulate.cohort(doses=(0, 0.5, 1), paired=False, **size)
    names = ["beta", "alpha", "delta", "gamma", "acinar", "ductal", "endothelial"]
    names = dict(zip(bulk.obsm["true_proportions"], [*names, "activated_stellate", "quiescent_stellate"], strict=True))
    cells.obs["cell_type"] = cells.obs["cell_type"].map(names).astype(str)
    rng = np.random.default_rng(0)
    sheet = {"hba1c": 5 + 3 * bulk.obs["dose"], "age": rng.integers(30, 70, 30), "sex": ["female", "male"] * 15}
    bulk.obs, bulk.uns["unit"] = pd.DataFrame(sheet | {"bmi": 25}), "counts"
    bulk.write_h5ad(tmp_path / "fadista-islets.h5ad")
    cells[:450].copy().write_h5ad(tmp_path / "baron-islets.h5ad")
    cells.obs = cells.obs.assign(condition="healthy").replace({"cell_type": {".*stellate": "PSC"}}, regex=True)
    cells[450:].copy().write_h5ad(tmp_path / "segerstolpe-t2d.h5ad")
    write_hallmark(bulk.varm["true_log2fc"]["Monocytes"], tmp_path)

    found = run("islets")
    in_types = found["pathways"].query("cell_type != 'any'")
    assert in_types.iloc[0][["cell_type", "gene_set"]].tolist() == ["beta", "HALLMARK_RISING"]
    assert found["proportions"]["Baron"]["beta"].corr(found["proportions"]["Segerstolpe"]["beta"]) > 0.9


def write_sets(effects, path):
    sets = {"RISING": effects.index[effects > 0], "STILL": effects.index[effects == 0][-40:]}
    path.write_text("\n".join("\t".join([name, "simulated", *genes]) for name, genes in sets.items()))


@pytest.mark.slow
def test_age(run, tmp_path):
    cells = ub.simulate.atlas(**ATLAS | {"cells_per_donor": 25})
    cells.write_h5ad(tmp_path / "tms-age.h5ad")
    write_sets(cells.var["age_effect"], tmp_path / "mh.all.v2022.1.Mm.symbols.gmt")
    found = run("age")
    assert found["evaluation"].targets["age"]["signal"]
    assert -13 < found["effects"]["effect"][0] < -6


@pytest.mark.slow
def test_spatial(run, tmp_path):
    cells = ub.simulate.atlas(**ATLAS | {"n_donors": 24})
    rng = np.random.default_rng(0)
    cells.obsm["spatial"] = np.column_stack(
        [cells.obs["age"] + rng.random(cells.n_obs), rng.uniform(0, 60, cells.n_obs)]
    )
    cells.obs = cells.obs.assign(donor=cells.obs["sex"], region=pd.cut(cells.obs["age"], 3, labels=list("abc")))
    cells.write_h5ad(tmp_path / "sun-spatial.h5ad")
    assert run("spatial")["evaluation"].targets["neighbours"]["signal"]


@pytest.mark.slow
def test_disease(run, tmp_path):
    cells = ub.simulate.atlas(**ATLAS | {"n_donors": 16, "cells_per_donor": 25})
    cells.obs["condition"] = np.where(cells.obs["age"] > 50, "stim", "ctrl")
    names = {"monocyte": "CD14+ Monocytes", "T": "CD4 T cells"}
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories(names)
    cells.write_h5ad(tmp_path / "kang-ifnb.h5ad")
    write_sets(cells.var["age_effect"], tmp_path / "h.all.v2022.1.Hs.symbols.gmt")
    found = run("disease")
    assert found["evaluation"].targets["condition"]["signal"]
    assert (cells.var["age_effect"][found["leading"]] != 0).all()
    assert set(found["pathways"].query("q < 0.05")["gene_set"]) == {"RISING"}
