import json

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest

from unbraid import InputError
from unbraid.cli import main
from unbraid.cli._isolate import isolate

STATES = ["abundance_log2fc", "abundance_q", "state_1", "state_2"]


def run(data, folder, **options):
    path = folder / ("cells.h5mu" if isinstance(data, mudata.MuData) else "cells.h5ad")
    data.write(path)
    isolate(cells=path, donor="donor", background=("cell_type",), out=folder / "out", **options)
    return folder / "out", json.loads((folder / "out" / "evaluation.json").read_text())


def test_isolate_writes_results_that_predict_can_use(cells, cohort, open_report, tmp_path, capsys):
    rising, sets = cells.var_names[cells.var["age_effect"] > 0], tmp_path / "sets.gmt"
    sets.write_text("\t".join(["rising", "", *rising]) + "\n" + "\t".join(["markers", "", *cells.var_names[:20]]))
    cells.obs["rin"] = np.random.default_rng(0).uniform(6, 9, 24)[cells.obs["donor"].cat.codes]
    options = {"folds": 2, "epochs": 12, "genes": 110, "checkpoints": tmp_path / "run", "accelerator": "cpu"}
    options["interaction"] = "sex"
    out, evaluation = run(cells, tmp_path, target=("age",), adjust=("rin", "sex"), gene_sets=sets, **options)
    assert "'rin' as a number.\nAdjusting for 'sex' as classes" in capsys.readouterr().out
    assert len(list((tmp_path / "run").iterdir())) == 3
    assert (evaluation["age"]["signal"], evaluation["age"]["n_donors"]) == (True, 24)
    donors, types, pathways = (pd.read_csv(out / f"{name}.csv") for name in ("donors", "cell_types", "pathways"))
    assert donors["age"].corr(donors["predicted_age"]) == pytest.approx(
        evaluation["age"]["scores"]["model"]["donors"]["r"], abs=1e-4
    )
    assert list(types)[:5] == ["target", "cell_type", "signal", "score", "p_value"]
    assert list(types.query("signal")["cell_type"]) == ["B", "NK", "T", "monocyte"]
    assert {"target", "cell_type", "gene_set", "score", "q"} <= set(pathways)
    assert set(pathways.query("q < 0.05 and score > 0 and contrast == 'per unit of age'")["gene_set"]) == {"rising"}
    assert open_report(out / "report.html").locator("figure", has_text="Gene sets in each cell type").count() == 1
    results = ad.read_h5ad(out / "cells.h5ad")
    assert set(results.obs) == {*cells.obs, "split", "predicted_age", *STATES}
    assert results.obsm["X_target"].shape == results.obsm["X_background"].shape == (1200, 10)
    genes = pd.read_csv(out / "genes.csv")
    overall = genes.query("cell_type == 'all' and contrast == 'per unit of age'")
    assert sorted(overall["gene"]) == list(cells.var_names)
    assert set(overall["gene"][overall["attribution"].isna()]) == set(pd.read_csv(out / "dropped_genes.csv")["gene"])
    assert set(genes.query("q < 0.05")["cause"]) <= {"expression", "states"}
    for table in (genes, pd.read_csv(out / "abundance.csv")):
        assert set(table["contrast"]) == {"per unit of age", "per unit of age × sex male vs female"}
    assert pd.read_csv(out / "subtypes.csv")["subtype"].tolist() == [1] * 24

    cohort.obs = cohort.obs[["donor"]]
    cohort[:, 1:].write_h5ad(tmp_path / "new.h5ad")
    main(["predict", str(out / "model"), str(tmp_path / "new.h5ad"), "--out", str(tmp_path / "new")])
    assert capsys.readouterr().err.count("1 of the model's 110 features") == 1
    assert pd.read_csv(tmp_path / "new" / "donors.csv")["donor"].tolist() == list(cohort.obs["donor"].unique())
    assert pd.read_csv(tmp_path / "new" / "missing_genes.csv")["gene"].tolist() == ["gene_0000"]


def test_predict_takes_a_cohorts_own_names_and_controls(diseased, other_lab, open_report, tmp_path):
    diseased.save(tmp_path / "model")
    other_lab.obs = other_lab.obs.rename(columns={"cell_type": "label"})
    other_lab.layers["umi"], other_lab.layers["spliced"], other_lab.X = (
        other_lab.X,
        other_lab.X.sign(),
        other_lab.X.log1p(),
    )
    other_lab.write_h5ad(tmp_path / "new.h5ad")
    command = (
        f"predict {tmp_path}/model {tmp_path}/new.h5ad --layer umi --donor patient --cell-type label --out".split()
    )

    main([*command, str(out := tmp_path / "plain")])
    donors, cells = pd.read_csv(out / "donors.csv"), ad.read_h5ad(out / "cells.h5ad").obs
    assert donors["in_distribution"].tolist() == [False] * 12
    assert donors["predicted_condition"].isna().all() and cells["predicted_condition"].isna().all()
    assert "lie outside the training data" in open_report(out / "report.html").inner_text("#answer")

    main([*command, str(out := tmp_path / "calibrated"), "--condition", "status", "--control", "HD", "--new-donors"])
    assert pd.read_csv(out / "donors.csv")["in_distribution"].all()
    assert pd.read_csv(out / "cell_types.csv").set_index("cell_type").loc["monocyte", "signal"]
    assert "signal on 12 held-out donors" in open_report(out / "report.html").inner_text("#answer")
    with pytest.raises(SystemExit, match="both the column and its control"):
        main([*command, str(tmp_path / "half"), "--condition", "status"])


def test_a_small_study_with_a_numbered_control_is_tested_in_folds(simulate, tmp_path):
    cells = simulate(n_donors=10, effect=4)
    cells.obs["aged"] = (cells.obs["age"] > 50).astype(int)
    out, evaluation = run(mudata.MuData({"rna": cells}), tmp_path, target=("aged",), control="0", epochs=10, genes=100)
    assert (evaluation["aged"]["signal"], evaluation["aged"]["held_out"]) == (True, "every donor, in folds")
    donors = pd.read_csv(out / "donors_out_of_fold.csv")
    np.testing.assert_allclose(donors["probability_aged_0"] + donors["probability_aged_1"], 1, rtol=1e-5)


def test_coordinates_become_a_graph(cells, tmp_path):
    cells.obsm["spatial"] = np.random.default_rng(0).random((cells.n_obs, 2))
    _, evaluation = run(cells, tmp_path, graph="spatial", epochs=1)
    assert evaluation["spatial"]["scores"]["model"]["cells"]["auc"] == pytest.approx(0.5, abs=0.05)


def test_bad_input_leaves_no_output(cells, tmp_path):
    cells.X = np.log1p(cells.X.toarray())
    with pytest.raises(InputError, match="raw counts"):
        run(cells, tmp_path, target=("age",))
    assert [path.name for path in tmp_path.iterdir()] == ["cells.h5ad"]


@pytest.mark.parametrize("layer", ["raw", "X"])
def test_predict_reads_the_named_counts_and_not_the_models_layer(cells, cohort, build, tmp_path, layer):
    cells.layers["counts"] = cells.X
    model = build(cells, layer="counts")
    model.train(1, enable_progress_bar=False)
    model.save(tmp_path / "model")
    expected = model.predict(cohort)["predicted_age"]
    cohort.raw, cohort.layers["counts"] = cohort, cohort.X.sign()
    cohort.write_h5ad(tmp_path / "new.h5ad")
    main(f"predict {tmp_path}/model {tmp_path}/new.h5ad --layer {layer} --out {tmp_path}/out".split())
    np.testing.assert_allclose(ad.read_h5ad(tmp_path / "out" / "cells.h5ad").obs["predicted_age"], expected, rtol=1e-5)
