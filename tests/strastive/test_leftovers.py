"""Cells as people really have them: with doublets, decimals and unknown ages."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import unbraid as ub
from unbraid import InputError, StrastiveVI
from unbraid.cli._isolate import isolate

INPUTS = Path(__file__).parent / "inputs"


def test_doublets_are_no_donor(tmp_path):
    options = {"target": ("condition",), "background": ("cell_type",), "donor": "donor", "epochs": 1, "folds": 2}
    with pytest.warns(UserWarning, match="Left out 48 of the 240 cells, which have no single donor"):
        isolate(cells=INPUTS / "doublet-as-donor.h5ad", out=tmp_path, **options)
    obs = ad.read_h5ad(tmp_path / "cells.h5ad").obs
    assert set(obs["donor"][obs["split"] == "left out"]) == {"doublet", "unassigned"}
    for name in ("donors", "ambient"):
        assert pd.read_csv(tmp_path / f"{name}.csv")["donor"].nunique() == 12
    assert pd.read_csv(tmp_path / "cell_types.csv")["n_cells"].sum() == 192
    assert "Left out 48 of" in (tmp_path / "report.html").read_text()


def test_labels_that_are_no_cell_type_change_no_result(disease, build):
    cells = disease()
    junk = cells[::5].copy()
    junk.obs["cell_type"] = np.resize(["Low quality", "Mono/T doublets", "Unknown 1"], junk.n_obs)
    clean, dirty = (build(each, "condition") for each in (cells, ad.concat([cells, junk], index_unique="-")))
    assert dirty.module.covariates[1].levels == clean.module.covariates[1].levels
    np.testing.assert_array_equal(dirty.train_indices, clean.train_indices)
    pd.testing.assert_frame_equal(dirty.differential_abundance(), clean.differential_abundance())
    pd.testing.assert_frame_equal(dirty.differential_expression(), clean.differential_expression(), atol=1e-3)


def test_a_cohorts_doublets_get_no_row(trained, cohort):
    cohort.obs["donor"] = cohort.obs["donor"].astype(str).mask(np.arange(cohort.n_obs) % 9 == 0, "Doublet")
    with pytest.warns(UserWarning, match="no single donor"):
        assert len(trained.predict_donors(cohort)) == trained.evaluate(cohort).targets["age"]["n_donors"] == 16


def test_counts_corrected_for_ambient_rna_are_rounded(build):
    cells = ub.io.read_cells(INPUTS / "ambient-corrected-counts.h5ad")
    cells.X[cells.X == 0] = -1e-7
    whole = ad.AnnData(np.rint(cells.X).astype(int), cells.obs.copy(), cells.var)
    genes = ub.tl.informative_genes(cells, 50)
    assert genes.equals(ub.tl.informative_genes(whole, 50))
    pd.testing.assert_frame_equal(*(build(each, genes=genes).differential_expression() for each in (cells, whole)))


@pytest.mark.parametrize("depth", [1e4, 600])
def test_some_genes_of_normalised_cells_are_not_taken_for_counts(cells, build, depth):
    scaled = sparse.csr_matrix(cells.X.multiply(depth / cells.X.sum(axis=1)))
    with pytest.raises(InputError, match="looks normalised"):
        build(ad.AnnData(scaled[:, :80], cells.obs))


@pytest.mark.parametrize("blank", ["unknown", "Not reported"])
def test_one_donor_of_unknown_age_is_blank(cells, build, blank):
    stages = cells.obs["age"].map("{:.0f}-year-old human stage".format)
    cells.obs["development_stage"] = stages.mask(cells.obs["donor"] == "donor_0_03", blank)
    model = build(cells, "development_stage")
    assert model.module.covariates[0].kind == "continuous"
    assert model.differential_abundance()["q"].min() < 0.05


def test_names_with_dots_and_the_names_of_scvi_tools(cells):
    cells.obs = cells.obs.rename(columns={"age": "age.years", "batch": "seq.batch", "cell_type": "cell.type"})
    cells.obs["percent.mt"] = np.random.default_rng(0).random(cells.n_obs)
    options = {"batch_key": "seq.batch", "continuous_covariate_keys": "percent.mt", "labels_key": "cell.type"}
    StrastiveVI.setup_anndata(cells, "age.years", donor_key="donor", **options)
    model = StrastiveVI(cells, n_hidden=8, n_latent=3)
    model.train(1, enable_progress_bar=False)
    assert model.get_latent_representation(space="background").shape == (1200, 3)
    assert {"head_age.years_train", "head_cell.type_train"} <= set(model.history)
    with pytest.raises(InputError, match="'n_layers' cannot apply"):
        StrastiveVI(cells, n_layers=2)
