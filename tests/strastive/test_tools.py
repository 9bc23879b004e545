import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import unbraid as ub
from unbraid import InputError

BACKGROUND = [f"Gene{i}" for i in range(20)]


@pytest.fixture
def annotated(trained):
    yield trained.annotate(trained.adata.copy())
    plt.close("all")


def scored(n_donors=40, seed=0):
    """Cells whose predicted age shrinks towards 50, as a model's does. Monocytes read 20 years older."""
    rng = np.random.default_rng(seed)
    obs = pd.DataFrame({"donor": np.repeat(np.arange(n_donors), 40)}, index=np.arange(40 * n_donors).astype(str))
    obs["age"] = np.linspace(20, 80, n_donors)[obs["donor"]]
    obs["drug"] = np.where(obs["age"] + rng.normal(0, 15, n_donors)[obs["donor"]] > 50, "drug", "placebo")
    obs["predicted_age"] = 25 + obs["age"] / 2 + rng.normal(0, 2, n_donors)[obs["donor"]] + rng.normal(0, 3, len(obs))
    return ad.AnnData(obs=obs)


def test_an_older_treated_group_is_no_effect():
    studies = (scored(seed=seed) for seed in range(60))
    results = pd.concat(ub.tl.treatment_effect(cells, "drug", "placebo", donor_key="donor") for cells in studies)
    assert abs(results["effect"].mean()) < 0.3
    assert 0.8 < results.eval("lower < 0 < upper").mean() < 0.98
    assert not results["paired"].any()


def test_a_change_of_composition_is_no_effect():
    cells = scored(400)
    monocyte = np.arange(cells.n_obs) % 4 < np.where(cells.obs["drug"] == "drug", 3, 1)
    cells.obs["cell_type"] = np.where(monocyte, "monocyte", "T")
    cells.obs["predicted_age"] += 20 * monocyte
    table = ub.tl.treatment_effect(cells, "drug", "placebo", donor_key="donor", cell_type_key="cell_type")
    assert table["cell_type"].tolist() == ["all", "T", "monocyte"]
    assert table["effect"].abs().max() < 1


def test_paired_donors_are_compared_with_themselves():
    cells = scored(6)
    cells.obs["drug"] = np.where(np.arange(cells.n_obs) % 2, "drug", "placebo")
    cells.obs["predicted_age"] -= 3 * (cells.obs["drug"] == "drug")
    result = ub.tl.treatment_effect(cells, "drug", "placebo", donor_key="donor").iloc[0]
    assert result["paired"]
    assert result["effect"] == pytest.approx(-3, abs=1)
    assert result["upper"] < 0


def test_untestable_treatments_are_refused(annotated):
    with pytest.raises(InputError, match="trained the model"):
        ub.tl.treatment_effect(annotated, "sex", "male", donor_key="donor")
    cells = scored()
    cells.obs["site"] = cells.obs["drug"]
    with pytest.raises(InputError, match="tied to"):
        ub.tl.treatment_effect(cells, "drug", "placebo", donor_key="donor", adjust=["site"])


def test_enrichment_counts_only_the_background(tmp_path):
    (tmp_path / "sets.gmt").write_text(
        "\t".join(["first", "", *BACKGROUND[:5], "Unmeasured"]) + "\n" + "\t".join(["last", "", *BACKGROUND[10:]])
    )
    table = ub.tl.enrichment(BACKGROUND[:2], tmp_path / "sets.gmt", background=BACKGROUND)
    assert table.loc[0, ["gene_set", "size", "overlap", "expected", "genes"]].tolist() == [
        "first",
        5,
        2,
        0.5,
        "Gene0;Gene1",
    ]
    assert table["p_value"].tolist() == pytest.approx([5 / 20 * 4 / 19, 1])
    with pytest.raises(InputError, match="not in the background"):
        ub.tl.enrichment(["Other"], tmp_path / "sets.gmt", background=BACKGROUND)


def test_genage_meets_mouse_genes_through_homologs(tmp_path):
    (tmp_path / "genage.csv").write_text("GenAge ID,symbol\n" + "".join(f"{i},GENE{i}\n" for i in range(6)))
    (tmp_path / "homologs.txt").write_text(
        "MOUSE\tHUMAN\n" + "".join(f"{gene}\t{gene.upper()}\n" for gene in BACKGROUND)
    )
    with pytest.raises(InputError, match="homologs"):
        ub.tl.enrichment(BACKGROUND[:3], tmp_path / "genage.csv", background=BACKGROUND)
    table = ub.tl.enrichment(
        BACKGROUND[:3], tmp_path / "genage.csv", background=BACKGROUND, homologs=tmp_path / "homologs.txt"
    )
    assert table.loc[0, ["gene_set", "size", "overlap"]].tolist() == ["GenAge Homo sapiens", 6, 3]


def test_informative_genes_are_those_that_vary():
    counts = np.random.default_rng(0).poisson(20, (200, 30))
    counts[:100, [3, 7]] *= 2
    counts[:, 9] = 0
    assert ub.tl.informative_genes(ad.AnnData(counts), 2).tolist() == ["3", "7"]
    assert "9" not in ub.tl.informative_genes(ad.AnnData(counts), 30)


def test_spatial_edges_and_blocks_stay_within_sections():
    position = np.arange(160) // 2
    cells = ad.AnnData(obs=pd.DataFrame({"section": np.arange(160) % 2}, index=np.arange(160).astype(str)))
    cells.obsm["spatial"] = np.column_stack([position, 0 * position])
    ub.tl.spatial_graph(cells, "section", n_neighbors=2)
    assert cells.obsp["neighbours"][40].indices.tolist() == [38, 42]
    ub.tl.spatial_blocks(cells, "section")
    assert cells.obs["split"].value_counts().to_dict() == {"train": 100, "test": 40, "validation": 20}
    assert cells.obs.groupby(["section", position // 5])["split"].nunique().eq(1).all()


def test_hotspot_finds_the_programme(annotated, monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", True)  # Compiling takes longer than this little data.
    table = ub.tl.gene_modules(annotated, n_genes=16, min_module_size=3, max_cells=400, n_neighbors=10).join(
        annotated.var
    )
    assert (table["age_effect"][:12] != 0).mean() >= 0.75
    grouped = table.query("module > 0 and age_effect != 0")
    assert len(grouped) >= 6
    assert np.sign(grouped["age_effect"]).groupby(grouped["module"]).nunique().eq(1).all()


def test_cell_plots_show_the_stored_values(annotated, tmp_path):
    ax = plt.subplots()[1]
    assert ub.pl.embedding(annotated, "age", method="pca", ax=ax) is ax
    x, ages = ax.collections[0].get_offsets()[:, 0], ax.collections[0].get_array()
    assert abs(np.corrcoef(x, ages)[0, 1]) > 0.7
    annotated.obsm["X_background_umap"] = annotated.obsm["X_background"][:, :2]
    legend = ub.pl.embedding(annotated, "cell_type", space="background").get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["B", "NK", "T", "monocyte"]
    gene = annotated.var["age_effect"].idxmax()
    assert np.corrcoef(ub.pl.gene_embedding(annotated, gene, method="pca").collections[0].get_array(), ages)[0, 1] > 0.2
    assert len(ub.pl.prediction_histograms(annotated, "age").get_legend().get_texts()) == 4
    ax.figure.savefig(tmp_path / "figure.svg")


def test_table_plots_show_the_tables(trained, annotated):
    donors = trained.predict_donors()
    points = ub.pl.predictions(donors, "age").containers[-1].lines[0].get_xydata()
    np.testing.assert_allclose(points, donors.query("split == 'test'")[["age", "predicted_age"]])
    genes = trained.rank_genes(max_cells=20)
    assert [bar.get_width() for bar in ub.pl.attributions(genes, n_genes=3).patches] == list(
        genes["attribution"][2::-1]
    )
    probes = trained.evaluate().probes
    assert [text.get_text() for text in ub.pl.probe_matrix(probes).texts] == [
        f"{value:.2f}" for value in probes["value"]
    ]
