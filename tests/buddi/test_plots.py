import anndata as ad
import numpy as np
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
