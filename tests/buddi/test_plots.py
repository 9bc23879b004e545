import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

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


def test_bars_show_the_proportions_by_group(results):
    ax = ub.pl.proportions(results, groupby="condition")
    controls = results.obsm["X_proportions"]["B cells"][results.obs["condition"] == "control"]
    np.testing.assert_allclose([bar.get_height() for bar in ax.containers[0]][:12], controls)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["control", "treated"]


def test_the_volcano_names_planted_genes(results):
    ax = plt.subplots()[1]
    assert ub.pl.volcano(results, "Monocytes", ax=ax) is ax
    named = [text.get_text() for text in ax.texts]
    assert (results.varm["true_log2fc"].loc[named, "Monocytes"] != 0).sum() == 10
    assert not ub.pl.volcano(results, "B cells").texts


def test_the_heat_map_shows_the_fold_changes(results):
    ax = ub.pl.response_heatmap(results)
    genes, types = ([label.get_text() for label in labels] for labels in (ax.get_xticklabels(), ax.get_yticklabels()))
    np.testing.assert_allclose(ax.collections[0].get_array(), results.varm["log2fc_treated"].loc[genes, types].T)


def test_spaces_scores_and_training_are_drawn(results, model):
    axes = ub.pl.latent_spaces(results, ["condition", "subject"])
    assert [ax.get_title() for ax in axes[0]] == ["sample", "perturbation", "technology", "slack", "proportions"]
    scores = ub.tl.source_f1(results, {"perturbation": "condition"}, n_repeats=2)
    np.testing.assert_array_equal(ub.pl.source_f1(results).collections[0].get_array(), scores)
    assert {line.get_label() for line in ub.pl.training(model.history).lines} == {"train", "bulk", "validation"}


def test_plots_name_the_skipped_step(bulk):
    with pytest.raises(ub.InputError, match=r"model\.annotate"):
        ub.pl.proportions(bulk)


def test_the_test_of_composition_is_drawn_with_its_intervals(results, model):
    bounds = [line[:, 0] for line in ub.pl.composition(results).collections[0].get_segments()]
    np.testing.assert_allclose(bounds, model.differential_composition()[["lower", "upper"]])


def test_many_samples_are_drawn_as_outlines(results):
    many = ad.concat([results] * 3, index_unique="-", uns_merge="first")
    top, _, bottom = ub.pl.proportions(many).patches[1].get_data()
    np.testing.assert_allclose((top - bottom)[::2], many.obsm["X_proportions"]["Monocytes"], atol=1e-6)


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
