import json

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest

from unbraid import InputError
from unbraid.cli._isolate import isolate, predict_cells


def run(data, folder, **options):
    path = folder / ("cells.h5mu" if isinstance(data, mudata.MuData) else "cells.h5ad")
    data.write(path)
    isolate(cells=path, donor="donor", background=("cell_type",), out=folder / "out", **options)
    return folder / "out", json.loads((folder / "out" / "evaluation.json").read_text())


def test_isolate_writes_results_that_predict_can_use(cells, cohort, tmp_path):
    out, evaluation = run(cells, tmp_path, target=("age",), folds=2, epochs=12, genes=110, checkpoints=tmp_path / "run")
    assert len(list((tmp_path / "run").iterdir())) == 3
    assert (evaluation["age"]["signal"], evaluation["age"]["n_donors"]) == (True, 24)
    donors = pd.read_csv(out / "donors.csv")
    assert donors["age"].corr(donors["predicted_age"]) == pytest.approx(
        evaluation["age"]["scores"]["model"]["donors"]["r"], abs=1e-4
    )
    results = ad.read_h5ad(out / "cells.h5ad")
    assert set(results.obs) == {*cells.obs, "split", "predicted_age"}
    assert results.obsm["X_target"].shape == results.obsm["X_background"].shape == (1200, 10)
    listed = [
        *pd.read_csv(out / "genes.csv").query("cell_type == 'all'")["gene"],
        *pd.read_csv(out / "dropped_genes.csv")["gene"],
    ]
    assert sorted(listed) == list(cells.var_names)

    cohort.obs = cohort.obs[["donor"]]
    cohort[:, 1:].write_h5ad(tmp_path / "new.h5ad")
    predict_cells(out / "model", tmp_path / "new.h5ad", tmp_path / "new")
    assert pd.read_csv(tmp_path / "new" / "donors.csv")["donor"].tolist() == list(cohort.obs["donor"].unique())
    assert pd.read_csv(tmp_path / "new" / "missing_genes.csv")["gene"].tolist() == ["gene_0000"]


def test_a_small_study_is_tested_in_folds(simulate, tmp_path):
    cells = simulate(n_donors=10, effect=4)
    cells.obs["group"] = np.where(cells.obs["age"] > 50, "aged", "young")
    out, evaluation = run(mudata.MuData({"rna": cells}), tmp_path, target=("group",), epochs=10, genes=100)
    assert (evaluation["group"]["signal"], evaluation["group"]["held_out"]) == (True, "every donor, in folds")
    donors = pd.read_csv(out / "donors.csv")
    np.testing.assert_allclose(donors["probability_group_aged"] + donors["probability_group_young"], 1, rtol=1e-5)


def test_coordinates_become_a_graph(cells, tmp_path):
    cells.obsm["spatial"] = np.random.default_rng(0).random((cells.n_obs, 2))
    _, evaluation = run(cells, tmp_path, graph="spatial", epochs=1)
    assert evaluation["spatial"]["scores"]["model"]["cells"]["auc"] == pytest.approx(0.5, abs=0.05)


def test_bad_input_leaves_no_output(cells, tmp_path):
    cells.X = np.log1p(cells.X.toarray())
    with pytest.raises(InputError, match="raw counts"):
        run(cells, tmp_path, target=("age",))
    assert [path.name for path in tmp_path.iterdir()] == ["cells.h5ad"]
