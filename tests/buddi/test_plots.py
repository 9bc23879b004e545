import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import stats

import unbraid as ub


@pytest.fixture
def results(model, bulk, tmp_path):
    model.annotate(bulk)
    bulk.write_h5ad(tmp_path / "results.h5ad")
    yield ad.read_h5ad(tmp_path / "results.h5ad")
    plt.close("all")


def test_stored_results_survive_a_round_trip(results, model):
    np.testing.assert_array_equal(ub.tl.proportions(results), model.get_proportions())
    own = ub.tl.responses(results, cell_type="Monocytes").set_index("gene")
    assert own["q"].round(4).is_monotonic_increasing
    np.testing.assert_array_equal(results.varm["log2fc_treated"].loc[own.index, "Monocytes"], own["log2fc"])


def test_bars_show_the_named_samples_by_group(results):
    ax = ub.pl.proportions(results, groupby="condition")
    names = [label.get_text() for label in ax.get_xticklabels()]
    assert list(results.obs.loc[names, "condition"]) == ["control"] * 12 + ["treated"] * 12
    assert [text.get_text() for text in ax.texts] == ["control", "treated"]
    top, _, bottom = ax.patches[1].get_data()
    np.testing.assert_allclose((top - bottom)[::2], results.obsm["X_proportions"].loc[names, "Monocytes"], atol=1e-6)


def test_lines_join_each_subjects_proportions(results):
    results.obs.loc["sample1", "subject"] = np.nan
    (ax,) = ub.pl.proportions_by_condition(results, "condition", subject_key="subject", cell_types=["B cells"])
    lines, points, medians = ax.collections
    values = ub.tl.proportions(results)["B cells"].to_numpy()
    np.testing.assert_allclose(points.get_offsets()[:, 1], values)
    np.testing.assert_array_equal(points.get_offsets()[:, 0].round(), results.obs["condition"] == "treated")
    np.testing.assert_allclose([line[:, 1] for line in lines.get_segments()], values[2:].reshape(11, 2))
    np.testing.assert_allclose([bar[0, 1] for bar in medians.get_segments()], np.median(values.reshape(12, 2), axis=0))


def test_a_quantity_is_drawn_on_its_scale(results):
    results.obs["age"] = np.linspace(80, 20, 24)
    np.testing.assert_allclose(
        ub.pl.proportions_by_condition(results, "age")[0].collections[1].get_offsets()[:, 0], results.obs["age"]
    )
    assert ub.pl.proportions(results, groupby="age").get_xticklabels()[0].get_text() == "sample24"


def test_scores_stand_above_their_samples(results):
    scores = pd.Series(np.random.default_rng(0).normal(size=24), results.obs_names.rename("sample"), name="score")
    table = scores.reset_index().assign(contrast="treated", cell_type="Monocytes", lower=-5, upper=5)
    results.uns["buddi"]["patients"] = table
    (ax,) = ub.pl.patient_scores(results, groupby="condition")
    names = dict(zip(ax.get_xticks(), (label.get_text() for label in ax.get_xticklabels()), strict=True))
    assert {names[x]: y for x, y in ax.collections[1].get_offsets()} == scores.to_dict()
    assert list(results.obs.loc[list(names.values()), "condition"]) == ["control"] * 12 + ["treated"] * 12
    del results.uns["buddi"]["patients"]
    with pytest.raises(ub.InputError, match="no scores"):
        ub.pl.patient_scores(results)


def test_a_planted_pathway_is_called_in_its_type_alone(results):
    truth = results.varm["true_log2fc"]["Monocytes"]
    table = ub.tl.response_pathways(results, {"rising": truth.index[truth > 0], "still": truth.index[truth == 0][:99]})
    assert set(table["cell_type"]) == {"any", "B cells", "Monocytes", "NK cells", "T cells"}
    ax = ub.pl.pathways(table)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["rising"]
    assert (ax.collections[0].get_array() > 0).filled(False).tolist() == [[True, False, True, False, False]]


def test_factors_are_traced_to_their_columns(results):
    rng = np.random.default_rng(0)
    results.obs = pd.DataFrame(
        {"batch": list("abc") * 8, "rin": [np.nan, *rng.random(23)], "barcode": results.obs_names, "site": "here"},
        results.obs_names,
    )
    planted = [np.tile([0, 5, 2], 8), -np.exp(4 * results.obs["rin"].fillna(0)), np.zeros(24)]
    results.obsm["X_slack"] = np.column_stack(planted) + rng.normal(0, 0.3, (24, 3))
    table = ub.tl.factor_associations(results)
    assert set(table["column"]) == {"batch", "rin"}
    assert dict(table.query("q < 0.05")[["factor", "column"]].to_numpy()) == {"factor_1": "batch", "factor_2": "rin"}
    expected = stats.spearmanr(results.obsm["X_slack"][1:, 2], results.obs["rin"][1:]).pvalue
    assert table.query("factor == 'factor_3' and column == 'rin'")["p_value"].item() == pytest.approx(expected)
    assert len(ub.pl.factor_associations(table).collections[1].get_offsets()) == 2
    ax = ub.pl.factors(results, groupby="batch")
    assert [label.get_text() for label in ax.get_xticklabels()][:2] == ["sample1", "sample4"]
    np.testing.assert_array_equal(ax.collections[0].get_array()[0, ::2] > 1, [False] * 8 + [True] * 8 + [False] * 8)


def test_spaces_may_have_one_dimension_or_none(results):
    results.obsm["X_slack"], results.obsm["X_technology"] = np.zeros((24, 0)), np.ones((24, 1))
    assert "slack" not in [ax.get_title() for ax in ub.pl.latent_spaces(results, "condition")[0]]
    assert ub.tl.source_f1(results, {"condition": "condition"}, n_repeats=3).loc["technology"].item() < 0.6
    assert ub.tl.factor_associations(results).empty


def test_a_failed_library_is_left_out_of_the_plots(model, bulk):
    bulk.X[0] = bulk.X[0] > 30_000
    model.annotate(bulk)
    assert len(ub.pl.proportions(bulk, groupby="condition").get_xticklabels()) == 23
    assert len(ub.pl.proportions_by_condition(bulk, "condition")[0].collections[1].get_offsets()) == 23
    assert len(ub.pl.latent_spaces(bulk, "condition")[0, 0].collections[1].get_offsets()) == 23


def test_genes_are_labelled_by_their_symbols(results):
    results.var["symbol"] = results.var_names.str.upper()
    assert ub.pl.volcano(results, "Monocytes").texts[0].get_text().startswith("GENE")
    assert ub.pl.response_heatmap(results, genes=["gene77"]).get_xticklabels()[0].get_text() == "GENE77"


def test_regulation_is_drawn_with_its_intervals_and_types(results):
    table = ub.tl.regulation(results).query("cell_types == 'Monocytes'").head(3)
    ax = ub.pl.regulation(results, genes=list(table["gene"]))
    np.testing.assert_allclose([line[:, 0] for line in ax.collections[0].get_segments()], table[["lower", "upper"]])
    assert [text.get_text() for text in ax.texts] == ["Monocytes"] * 3


def test_the_volcano_names_planted_genes(results):
    ax = plt.subplots()[1]
    assert ub.pl.volcano(results, "Monocytes", ax=ax) is ax
    named = [text.get_text() for text in ax.texts]
    assert (results.varm["true_log2fc"].loc[named, "Monocytes"] != 0).sum() == 10
    assert not ub.pl.volcano(results, "B cells").texts


def test_the_heat_map_fills_calls_and_dots_guesses(results):
    ax = ub.pl.response_heatmap(results)
    genes, types = ([label.get_text() for label in labels] for labels in (ax.get_xticklabels(), ax.get_yticklabels()))
    change, q = (results.varm[f"{key}_treated"].loc[genes, types].T.to_numpy() for key in ("log2fc", "q"))
    cells, dots = (drawn.get_array() for drawn in ax.collections)
    np.testing.assert_allclose(cells.filled(np.nan), np.where(q < 0.05, change, np.nan))
    np.testing.assert_allclose(dots, change[q >= 0.05])


def test_spaces_scores_and_training_are_drawn(results, model):
    axes = ub.pl.latent_spaces(results, ["condition", "subject"])
    assert {"sample", "perturbation", "technology", "proportions"} <= {ax.get_title() for ax in axes[0]}
    scores = ub.tl.source_f1(results, {"perturbation": "condition"}, n_repeats=2)
    np.testing.assert_array_equal(ub.pl.source_f1(results).collections[0].get_array(), scores)
    assert {line.get_label() for line in ub.pl.training(model.history).lines} == {"train", "validation"}


def test_plots_name_the_skipped_step(bulk):
    with pytest.raises(ub.InputError, match=r"model\.annotate"):
        ub.pl.proportions(bulk)


def test_the_test_of_composition_is_drawn_with_its_intervals(results, model):
    bounds = [line[:, 0] for line in ub.pl.composition(results).collections[0].get_segments()]
    np.testing.assert_allclose(bounds, model.differential_composition()[["lower", "upper"]])


def test_a_biobank_is_drawn_by_evenly_spaced_samples(results):
    many = ad.concat([results] * 50, index_unique="-", uns_merge="first")
    top, _, bottom = ub.pl.proportions(many).patches[1].get_data()
    assert len(top[::2]) == 600
    assert (top - bottom)[::2].mean() == pytest.approx(many.obsm["X_proportions"]["Monocytes"].mean(), abs=0.002)


@pytest.mark.parametrize(
    "plot",
    [
        lambda data, ax: ub.pl.proportions(data, groupby="condition", ax=ax),
        lambda data, ax: ub.pl.composition(data, ax=ax),
        lambda data, ax: ub.pl.volcano(data, "Monocytes", ax=ax),
        lambda data, ax: ub.pl.response_heatmap(data, ax=ax),
    ],
)
def test_plots_draw_where_told_and_save_as_vectors_with_names_as_written(results, plot, tmp_path):
    name = r"$\nope{$"
    results.obs["condition"] = results.obs["condition"].cat.rename_categories({"treated": name})
    for table in ("responses", "composition"):
        results.uns["buddi"][table]["contrast"] = name
    ax = plt.subplots()[1]
    assert plot(results, ax) is ax
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(tmp_path / "plot.svg")
    drawing = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert f">{name}<" in drawing.replace("Monocytes: ", "")
    assert "<image" not in drawing


def test_stored_results_feed_scanpy(results):
    import scanpy as sc

    colours = sc.pl.embedding(results, "perturbation", color="misfit", show=False).collections[0].get_array()
    np.testing.assert_allclose(np.sort(colours), np.sort(results.obs["misfit"]))
    found = sc.get.obs_df(results, ["condition"], obsm_keys=[("X_proportions", "Monocytes")])
    np.testing.assert_array_equal(found.iloc[:, 1], ub.tl.proportions(results)["Monocytes"])


def test_stored_results_feed_decoupler(results):
    import decoupler as dc

    truth = results.varm["true_log2fc"]["Monocytes"]
    sets = pd.DataFrame({"source": np.where(truth > 0, "rising", "falling"), "target": truth.index})[truth.values != 0]
    scores, _ = dc.mt.ulm(results.varm["log2fc_treated"].drop(columns="unassigned").dropna().T, sets)
    assert scores["rising"].idxmax() == scores["falling"].idxmin() == "Monocytes"
