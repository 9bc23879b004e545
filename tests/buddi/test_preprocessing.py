import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import unbraid as ub
from unbraid.pp._profiles import reference_profiles


@pytest.fixture
def tagged():
    """Each cell has one read, in a gene of its own, so a pseudobulk shows which cells it holds."""
    obs = pd.DataFrame({"cell_type": np.tile(list("abc"), 40), "donor": np.repeat(["x", "y"], 60)})
    obs.index = obs.index.astype(str)
    return ad.AnnData(sparse.identity(120, np.float32, "csr"), obs, pd.DataFrame(index=[f"g{i}" for i in range(120)]))


def test_pseudobulks_hold_the_stated_cells_of_one_donor(tagged):
    mixed = ub.pp.pseudobulk(tagged, cell_type_key="cell_type", donor_key="donor", n_samples=30, n_cells=500)
    by_type, by_donor = (mixed.X @ pd.get_dummies(tagged.obs[key]).to_numpy() for key in ("cell_type", "donor"))
    np.testing.assert_allclose(by_type, 500 * mixed.obsm["proportions"], atol=1e-3)
    np.testing.assert_array_equal(by_donor, 500 * pd.get_dummies(mixed.obs["donor"]))


def test_the_three_kinds_differ_as_named(tagged):
    cells = tagged[(tagged.obs["cell_type"] != "c") | (np.arange(120) < 15)]
    mixed = ub.pp.pseudobulk(cells, cell_type_key="cell_type", n_samples=90)
    shares = dict(list(mixed.obsm["proportions"].groupby(mixed.obs["kind"])))
    assert shares["dominant"].max(axis=1).min() > 0.7
    assert set(shares["dominant"].idxmax(axis=1)) == set("abc")
    assert (shares["realistic"].idxmin(axis=1) == "c").all()
    assert shares["random"].std().min() > 0.2


def test_validation_pseudobulks_share_no_cell_with_training(combine, tagged):
    bulk = ad.AnnData(np.arange(100, 340.0).reshape(2, 120), var=tagged.var)
    adata = combine(bulk, tagged)[2:]
    train, validation = (adata.X[adata.obs["unbraid_split"] == split].any(axis=0) for split in ("train", "validation"))
    assert (train.sum(), validation.sum(), (train & validation).sum()) == (96, 24, 0)


def test_combine_keeps_every_bulk_gene_and_each_donors_profiles(combine, bulk, reference, tmp_path):
    combine(bulk, reference).write_h5ad(tmp_path / "combined.h5ad")
    adata = ad.read_h5ad(tmp_path / "combined.h5ad")
    np.testing.assert_array_equal(adata[bulk.obs_names, bulk.var_names].X, bulk.X)
    assert list(adata.var["measured"]) == [False] * 40 + [True] * 960
    assert not (adata.var["selected"] & ~adata.var["measured"]).any()
    groups = adata.uns["unbraid"]["reference_groups"]
    (column,) = groups.query("donor == 'donor2' and cell_type == 'B cells'").index
    cells = reference[(reference.obs["donor"] == "donor2") & (reference.obs["cell_type"] == "B cells")]
    np.testing.assert_array_equal(adata.varm["reference_counts"][40:, column].toarray().ravel(), cells.to_df().sum())


def test_the_order_of_the_references_cells_and_genes_does_not_change_its_profiles(combine, bulk, reference):
    rng = np.random.default_rng(0)
    shuffled = reference[rng.permutation(reference.n_obs)][:, rng.permutation(reference.n_vars)].copy()
    first, second = (reference_profiles(combine(bulk, cells, n_pseudobulks=10)) for cells in (reference, shuffled))
    np.testing.assert_allclose(first.cpm, second.cpm, rtol=1e-5)
    np.testing.assert_allclose(first.variance, second.variance, rtol=1e-3)


def test_treated_reference_cells_stay_out_of_the_control_profiles(combine, bulk, reference):
    treated = reference.copy()
    treated.X = treated.X[:, ::-1]
    both = ad.concat({"control": reference, "treated": treated}, label="condition", index_unique="-")
    found = reference_profiles(combine(bulk, both, condition_key="condition", n_pseudobulks=10), "control")
    np.testing.assert_allclose(found.cpm, reference_profiles(combine(bulk, reference, n_pseudobulks=10)).cpm)


def test_versioned_ensembl_ids_meet_symbols_through_var(combine, bulk, reference):
    ids = pd.Series([f"ENSG{i:011d}" for i in range(bulk.n_vars)], bulk.var_names)
    reference.var["gene_ids"] = ids
    expected = combine(bulk, reference, n_pseudobulks=10)
    bulk.var_names = list(ids + ".7")
    adata = combine(bulk, reference, n_pseudobulks=10)
    assert list(adata.var_names) == list(bulk.var_names)
    np.testing.assert_array_equal(adata.X, expected.X)


def test_a_gene_table_sums_transcripts_in_either_direction():
    bulk = ad.AnnData(np.array([[1.0, 2, 4]]), var=pd.DataFrame(index=["ENST01.2", "ENST02.1", "other"]))
    for table in (pd.Series(["A", "A"], ["ENST01", "ENST02"]), pd.Series(["ENST01", "ENST02"], ["A", "A"])):
        assert ub.pp.rename_genes(bulk, table).to_df().iloc[0].to_dict() == {"A": 3, "other": 4}


def test_duplicate_reference_genes_are_summed_and_reported(combine, bulk, reference):
    with pytest.warns(UserWarning, match="Summed 1 repeats of gene names in the reference"):
        adata = combine(bulk, ad.concat([reference, reference[:, :1]], axis=1, merge="same"), n_pseudobulks=10)
    assert adata.varm["reference_counts"][40].sum() == 2 * reference.X[:, 0].sum()


def test_scaling_clips_at_the_quantile():
    first = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 90.0])
    adata = ad.AnnData(np.column_stack([first, 100 - first]))
    ub.pp.scale(adata)
    np.testing.assert_allclose(adata.layers["scaled"][:, 0], np.minimum(first, 9) / 9, atol=1e-6)
