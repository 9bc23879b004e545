"""The references that labs have."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import unbraid as ub
from unbraid.pp._design_checks import check_design
from unbraid.pp._migration import upgrade_combined
from unbraid.pp._profiles import reference_profiles

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def read(combine, bulk):
    return lambda reference, **options: combine(bulk, reference, **{"n_pseudobulks": 30} | options)


def settings(adata):
    return adata.uns["unbraid"]


def rename_genes(bulk, reference, names):
    for data in (bulk, reference):
        data.var_names = [names.get(gene, gene) for gene in data.var_names]


def mean_profiles(reference):
    means = reference.to_df().groupby(reference.obs["cell_type"], observed=True).mean().rename(index=str)
    return ad.AnnData(means.to_numpy(), pd.DataFrame({"cell_type": means.index}, list(means.index)), reference.var)


def test_cells_without_a_type_are_left_out_and_counted(read, reference):
    labels = reference.obs["cell_type"].astype(object)
    labels.iloc[:60] = ["nan", "Unknown 1", "Mono/T doublets", None, "Low quality", " "] * 10
    labels.iloc[60] = labels.iloc[60].lower()
    expected = read(reference[60:])
    reference.obs["cell_type"] = labels
    with pytest.warns(UserWarning, match="Left out 60 of the reference's 800 cells"):
        adata = read(reference)
    assert settings(adata)["cell_types"] == ["B cells", "Monocytes", "NK cells", "T cells"]
    np.testing.assert_array_equal(adata.X, expected.X)


def test_cells_of_no_one_donor_are_left_out_and_counted(read, reference):
    expected = read(reference[60:])
    reference.obs["donor"] = [*["doublet", "unassigned", None] * 20, *reference.obs["donor"][60:]]
    with pytest.warns(UserWarning, match="Left out 60 of the reference's 800 cells, which have no one donor"):
        np.testing.assert_array_equal(read(reference).X, expected.X)


@pytest.mark.parametrize("keys", [["donor", "cell_type"], ["cell_type"]])
def test_sums_of_cells_stand_in_for_their_cells(read, reference, keys):
    cells = reference[(reference.obs["cell_type"] != "B cells") | (np.arange(800) < 160)]
    groups = cells.to_df().groupby([cells.obs[key] for key in keys], observed=True)
    obs = groups.size().rename("n_cells").reset_index().rename(index=str)
    options = {"donor_key": "donor" if "donor" in keys else None}
    found = settings(read(ad.AnnData(groups.sum().to_numpy(), obs, cells.var), **options))
    expected = settings(read(cells, **options))
    assert found["shares_of"] == "cells"
    np.testing.assert_allclose(found["cell_sizes"], expected["cell_sizes"], rtol=1e-4)
    assert found["reference_groups"]["n_cells"].tolist() == expected["reference_groups"]["n_cells"].tolist()


def test_means_with_their_numbers_of_cells_are_no_sums(read, reference):
    means = mean_profiles(reference)
    means.obs["n_cells"] = [20, 50, 30, 100]
    found = settings(read(means, donor_key=None))
    np.testing.assert_allclose(found["cell_sizes"], settings(read(reference))["cell_sizes"], rtol=1e-4)


def test_cells_with_the_size_of_their_cluster_are_no_sums(read, reference):
    expected = read(reference)
    reference.obs["n_cells"] = 20 + 10 * reference.obs["cell_type"].cat.codes
    np.testing.assert_array_equal(read(reference).X, expected.X)


def test_counts_corrected_for_ambient_rna_keep_their_cell_sizes(read, reference):
    expected = settings(read(reference))["cell_sizes"]
    reference.X = 0.97 * reference.X.toarray() - 1e-9
    np.testing.assert_allclose(settings(read(reference))["cell_sizes"], 0.97 * expected, rtol=1e-4)


@pytest.fixture
def with_treated(reference):
    def stack(column, control, level):
        treated = reference.copy()
        treated.X = treated.X[:, ::-1]
        return ad.concat({control: reference, level: treated}, label=column, index_unique="-")

    return stack


@pytest.mark.parametrize(
    "labels",
    [
        ("condition", "control", "treated"),
        ("orig.ident", "CTRL", "STIM"),
        ("disease", "normal", "flu"),
        ("treatment", "None", "LPS"),
        ("group", "HC", "SLE"),
    ],
)
def test_cells_that_are_marked_as_treated_are_left_out(read, reference, with_treated, labels):
    with pytest.warns(UserWarning, match="Left out 800 cells of the reference that are not controls"):
        adata = read(with_treated(*labels))
    np.testing.assert_array_equal(adata.X, read(reference).X)
    check_design(adata, "condition", "control")


def test_a_type_with_no_control_cells_is_kept(read, reference):
    reference.obs["disease"] = np.where(reference.obs["cell_type"] == "B cells", "lymphoma", "normal")
    assert settings(read(reference))["reference_groups"]["n_cells"].sum() == 800


def test_reference_cells_with_the_studys_treatment_stop(read, with_treated):
    with pytest.raises(ub.InputError, match=r"800 of its cells have 'Treated' in 'arm'.*--reference-condition"):
        ub.BuDDI.setup_anndata(read(with_treated("arm", "before", "Treated")), "condition", "control")


def test_counts_brought_to_one_depth_give_proportions_of_rna(read, reference):
    assert settings(read(reference))["shares_of"] == "cells"
    counts = reference.X.toarray()
    reference.X = np.random.default_rng(0).poisson(1500 * counts / counts.sum(axis=1, keepdims=True))
    with pytest.warns(UserWarning, match="of RNA and not of cells.*SCTransform"):
        assert settings(read(reference))["shares_of"] == "RNA"


@pytest.mark.parametrize("how", ["declared", "suspension_type", "expression"])
def test_nuclei_give_no_cell_sizes(read, bulk, reference, how):
    rename_genes(bulk, reference, {f"gene{100 + i}": f"RPL{i}" for i in range(45)} | {"gene99": "MALAT1"})
    assert settings(read(reference))["references"]["kind"].tolist() == ["cells"]
    if how == "suspension_type":
        reference.obs[how] = "nucleus"
    elif how == "expression":
        reference.X = reference.X @ sparse.diags(np.where(reference.var_names == "MALAT1", 2000.0, 1))
    options = {"reference_kind": "nuclei" if how == "declared" else None}
    found = settings(read(reference, **options))
    assert (found["references"]["kind"].tolist(), found["shares_of"]) == (["nuclei"], "RNA")
    assert (
        settings(read(reference, cell_sizes=dict.fromkeys(found["cell_types"], 2), **options))["shares_of"] == "cells"
    )


def test_technical_genes_are_found_by_the_symbols_in_var(read, bulk, reference):
    rename_genes(bulk, reference, {gene: f"ENSMUSG{i:011d}" for i, gene in enumerate(bulk.var_names)})
    with pytest.warns(UserWarning, match="IDs and no symbols.*ribosomal"):
        read(reference)
    reference.var["feature_name"] = ["Rpl3", "mt-Co1", "Hbb-bs", *(f"G{i}" for i in range(reference.n_vars - 3))]
    adata = read(reference)
    assert np.flatnonzero(adata.var["technical"]).tolist() == [40, 41, 42]
    assert not settings(adata)["findings"]


def test_mean_profiles_stand_in_for_their_cells(bulk, read, reference):
    adata, expected = ub.pp.combine(bulk, mean_profiles(reference), n_pseudobulks=30), read(reference)
    np.testing.assert_allclose(*(np.log(reference_profiles(a).cpm[40:] + 50) for a in (adata, expected)), atol=0.05)
    np.testing.assert_allclose(settings(adata)["cell_sizes"], settings(expected)["cell_sizes"], rtol=1e-4)
    assert adata.varm["reference_scatter"].sum() == 0
    assert not any("cells of" in note for note in adata.uns["notes"])


def test_the_counts_may_be_in_a_layer(read, reference):
    expected = read(reference)
    reference.layers["counts"], reference.X = reference.X, reference.X.log1p()
    np.testing.assert_array_equal(read(reference, layer="counts").X, expected.X)
    with pytest.raises(ub.InputError, match=r"no layer 'raw'.*'counts'"):
        read(reference, layer="raw")


def test_the_scatter_is_the_variance_of_a_groups_reads(read, reference):
    adata = read(reference)
    group = settings(adata)["reference_groups"].iloc[0]
    cells = reference[(reference.obs["donor"] == group["donor"]) & (reference.obs["cell_type"] == group["cell_type"])]
    counts = cells.X.toarray().astype(float)
    residuals = counts - np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    found = adata.varm["reference_scatter"][40:, 0].toarray().ravel()
    np.testing.assert_allclose(found, len(counts) * residuals.var(axis=0, ddof=1), rtol=1e-3, atol=1e-3)


def test_states_divide_the_groups_and_vary_among_pseudobulks(read, reference):
    is_t = (reference.obs["cell_type"] == "T cells").to_numpy()
    memory = is_t & (np.arange(800) < 400)
    reference.obs["state"] = np.where(memory, "memory", np.where(is_t, "naive", None))
    counts = reference.X.toarray()
    counts[:, 0], counts[:, 1] = memory, is_t
    reference.X = counts
    adata = read(reference, cell_state_key="state")
    states = settings(adata)["reference_groups"].groupby(["cell_type", "cell_state"])["n_cells"].sum()
    assert (states["T cells"].to_dict(), states["B cells"].to_dict()) == (
        {"memory": 100, "naive": 100},
        {"B cells": 200},
    )
    mixed = adata.X[24:][adata.X[24:, 41] > 500]
    assert np.std(mixed[:, 40] / mixed[:, 41]) > 0.15


def test_several_references_keep_their_genes_types_and_donors(read, reference, tmp_path):
    second = reference[reference.obs["cell_type"] != "B cells", 100:].copy()
    second.X *= 3
    read({"a": reference, "b": second, "c": mean_profiles(reference)}).write_h5ad(tmp_path / "combined.h5ad")
    adata = ad.read_h5ad(tmp_path / "combined.h5ad")
    groups = settings(adata)["reference_groups"]
    assert groups.groupby("reference").size().to_dict() == {"a": 16, "b": 12, "c": 4}
    assert adata.varm["reference_counts"].shape == adata.varm["reference_scatter"].shape == (1000, 32)
    assert adata.varm["reference_measured"].sum(axis=0).tolist() == [960, 860, 960]
    from_second = adata[adata.obs["unbraid_reference"] == "b"]
    assert (from_second.n_obs, from_second.X[:, :140].sum(), from_second.obsm["proportions"]["B cells"].sum()) == (
        10,
        0,
        0,
    )
    sizes = settings(adata)["cell_sizes"] / settings(read(reference))["cell_sizes"]
    np.testing.assert_allclose(sizes, sizes.mean(), rtol=0.03)


def test_references_must_name_their_types_alike(read, reference):
    second = reference.copy()
    second.obs["cell_type"] = second.obs["cell_type"].str[0]
    with pytest.raises(ub.InputError, match="reference 1 shares no cell type"):
        read([reference, second])
    with pytest.raises(ub.InputError, match="one for each of the 2, not 3"):
        read([reference, reference], reference_kind=["cells"] * 3)


def test_a_reference_of_few_genes_is_a_finding(read, reference):
    (finding,) = settings(read(reference[:, :300]))["findings"]
    assert finding.startswith("The reference covers only 300 of the 999 genes")


def test_data_that_the_first_release_combined_get_todays_layout():
    old = ad.read_h5ad(Path(__file__).parent / "combined-0.1.0.h5ad")
    upgrade_combined(old)
    ub.BuDDI.setup_anndata(old, "condition", "control", "subject")
    profiles = reference_profiles(old)
    np.testing.assert_allclose(profiles.cpm, old.varm["expected_cpm"], rtol=1e-4)
    assert np.median(profiles.variance / old.varm["expected_variance"]) == pytest.approx(1, abs=0.1)


def test_a_signature_that_was_cut_to_markers_keeps_its_scale(fit, model, bulk, reference):
    profiles = mean_profiles(reference)
    profiles.X = 1e6 * profiles.X / profiles.X.sum(axis=1, keepdims=True)
    ranks = (profiles.to_df() / profiles.to_df().mean()).rank(axis=1, ascending=False)
    signature = profiles[:, ranks.le([120, 15, 15, 15], axis=0).any()].copy()
    assert np.ptp(np.log(signature.X.sum(axis=1))) > 0.6
    found = fit(bulk, signature, design={}, donor_key=None, reference_unit="cpm").get_proportions()
    np.testing.assert_allclose(found.mean(), model.get_proportions(of="RNA").mean(), atol=0.06)


def test_a_few_normalised_cells_do_not_spoil_a_larger_reference(read, reference):
    few = reference[:40, 200:].copy()
    values = few.X.toarray() * (np.random.default_rng(0).random(few.shape) < 0.3)
    few.X = sparse.csr_matrix(1e6 * values / values.sum(axis=1, keepdims=True))
    first = reference[40:, :-200].copy()
    whole, both = (reference_profiles(read(given)) for given in (reference, [first, few]))
    for genes in (slice(40, 240), slice(240, -200), slice(-200, None)):
        np.testing.assert_allclose(np.log(both.cpm[genes].sum(0) / whole.cpm[genes].sum(0)), 0, atol=0.5)
    assert np.median(both.variance[240:-200]) < 0.5
