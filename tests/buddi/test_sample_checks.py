"""Lab accidents are found before any fitting, and give the clean study's data or a message."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.pp._design_checks import check_design
from unbraid.pp._quality import check_new_samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def checked(combine, reference):
    return lambda bulk, **options: combine(bulk, reference, n_pseudobulks=10, **options)


def fitted(adata):
    return adata[adata.obs["unbraid_kind"] == "bulk"].to_df()


def quality(adata):
    return adata.uns["unbraid"]["sample_quality"].set_index("sample")


def with_rows(bulk, rows, values, **columns):
    """Add samples with the sheet's entries of `rows`."""
    extra = ad.AnnData(np.float32(values), bulk.obs.iloc[rows].assign(**columns), bulk.var)
    extra.obs_names = [f"extra{i}" for i in range(len(rows))]
    return ad.concat([bulk, extra])


def in_lanes(bulk, seed=0):
    second = np.random.default_rng(seed).binomial(bulk.X.astype(int), 0.4)
    split = with_rows(bulk, range(bulk.n_obs), second)
    split.X[: bulk.n_obs] -= second
    return split


def as_unit(bulk, unit):
    bulk = bulk.copy()
    if unit == "tpm":
        bulk.X = bulk.X / np.random.default_rng(0).lognormal(0, 0.7, bulk.n_vars)
    if unit != "counts":
        bulk.X = (1e6 * bulk.X / bulk.X.sum(axis=1, keepdims=True).clip(min=1)).round(3)
    return bulk


def thinned(bulk, rows, share):
    bulk.X[rows] = np.random.default_rng(0).binomial(bulk.X[rows].astype(int), share)
    return bulk


def test_a_clean_study_is_kept_whole_and_can_be_stored(checked, bulk, tmp_path):
    checked(bulk).write_h5ad(tmp_path / "combined.h5ad")
    adata = ad.read_h5ad(tmp_path / "combined.h5ad")
    table = quality(adata)
    assert list(table) == ["reads", "genes_detected", "problem", "action"]
    np.testing.assert_allclose(table["reads"], bulk.X.sum(axis=1))
    assert (set(table["genes_detected"]), set(table["problem"]), set(table["action"])) == ({999}, {""}, {"kept"})
    assert not len(adata.uns["unbraid"]["findings"])
    for subject in (None, "subject"):
        check_design(adata, "condition", "control", subject)


@pytest.mark.parametrize("unit", ["counts", "cpm", "tpm"])
def test_copies_count_once(checked, bulk, unit):
    bulk = as_unit(bulk, unit)
    adata = checked(with_rows(bulk, [0, 0, 5], bulk.X[[0, 0, 5]]))
    np.testing.assert_allclose(fitted(adata), bulk.X, rtol=1e-6)
    assert quality(adata).loc["extra2", ["problem", "action"]].tolist() == [
        "same reads as sample6",
        "left out; sample6 is kept",
    ]


def test_lanes_are_summed(checked, bulk):
    with pytest.warns(UserWarning, match=r"'sample1 \+ extra0'"):
        adata = checked(in_lanes(bulk))
    pd.testing.assert_frame_equal(fitted(adata), bulk.to_df())
    assert quality(adata).loc["extra3", "action"] == "summed into sample4"
    check_design(adata, "condition", "control")


def test_lanes_beside_their_sum_are_not_added_to_it(checked, bulk):
    lanes = in_lanes(bulk[:1].copy()).X
    pd.testing.assert_frame_equal(fitted(checked(with_rows(bulk, [0, 0], lanes))), bulk.to_df())


@pytest.mark.parametrize("unit", ["cpm", "tpm"])
def test_normalised_lanes_are_averaged(checked, bulk, unit):
    adata = checked(as_unit(in_lanes(bulk), unit))
    assert quality(adata).loc["extra3", "action"] == "averaged into sample4"
    np.testing.assert_allclose(fitted(adata), as_unit(bulk, unit).X, rtol=0.05, atol=5)
    check_design(adata, "condition", "control")


def test_technical_replicates_on_arrays_need_their_subjects(checked, bulk):
    split = as_unit(in_lanes(bulk), "cpm")
    split.obs = split.obs.rename(columns={"subject": "x"})
    adata = checked(split, unit="array")
    with pytest.raises(ub.InputError, match=r"technical noise alone.*'sample1 = extra0'.*--subject"):
        check_design(adata, "condition", "control", covariate_keys=["x"])
    check_design(adata, "condition", "control", "x")


@pytest.mark.parametrize(("column", "value"), [("condition", "treated"), ("subject", "subject2")])
def test_one_library_under_two_labels_stops(checked, bulk, column, value):
    adata = checked(with_rows(bulk, [0], bulk.X[[0]], **{column: value}))
    with pytest.raises(ub.InputError, match=rf"'sample1'.*'extra0' \({value}\) are one library.*'{column}'"):
        ub.BuDDI.setup_anndata(adata, "condition", "control", "subject")


def test_shallow_samples_are_not_taken_for_lanes_or_failures(checked, bulk):
    assert set(quality(checked(thinned(bulk, slice(1, None, 2), 1 / 50)))["action"]) == {"kept"}
    assert set(quality(checked(thinned(bulk, slice(0, None, 2), 1 / 1000)[::2]))["action"]) == {"kept"}


@pytest.mark.parametrize("unit", ["counts", "cpm", "tpm"])
@pytest.mark.parametrize("share", [0, 5e-5])
def test_a_failed_library_is_left_out_and_the_rest_is_as_without_it(checked, bulk, unit, share):
    bulk = as_unit(thinned(bulk, 3, share), unit)
    adata, without = checked(bulk), checked(bulk[bulk.obs_names != "sample4"])
    assert quality(adata).loc["sample4", "problem"].startswith("failed library")
    assert adata.uns["unbraid"]["unit"] == unit
    pd.testing.assert_frame_equal(adata.to_df(), without.to_df())
    pd.testing.assert_frame_equal(adata.var, without.var)


@pytest.mark.parametrize("log", [np.log1p, lambda x: np.log2(x + 1).round(), lambda x: np.log10(x + 1).round()])
def test_logged_columns_are_named(checked, bulk, log):
    bulk.X[[2, 7]] = log(bulk.X[[2, 7]])
    with pytest.raises(ub.InputError, match=r"2 of the 24 samples look logged.*'sample3', 'sample8'"):
        checked(bulk)
    with pytest.raises(ub.InputError, match="looks logged"):
        checked(bulk[[2, 7]])


def test_columns_in_another_unit_are_named(checked, bulk):
    bulk.X[[2]] = as_unit(bulk, "tpm").X[[2]]
    with pytest.raises(ub.InputError, match=r"different units.*'sample3' TPM"):
        checked(bulk)


@pytest.mark.parametrize(
    ("source", "change", "unit"),
    [
        ("counts", lambda x: x, "counts"),
        ("counts", lambda x: x + 0.3 * (np.arange(x.shape[1]) % 2), "counts"),
        ("cpm", lambda x: x, "cpm"),
        ("tpm", lambda x: x, "tpm"),
        ("tpm", np.round, "tpm"),
        ("tpm", lambda x: x * np.linspace(0.3, 0.7, len(x))[:, None], "tpm"),
        ("tpm", lambda x: 9 * x + 20, "array"),
        ("cpm", lambda x: np.round(x * np.geomspace(0.7, 1 / 0.7, len(x))[:, None]), "cpm"),
        ("tpm", lambda x: 3e5 * x / np.quantile(x, 0.75, axis=1, keepdims=True), "tpm"),
        ("tpm", lambda x: np.round(3e5 * x / np.quantile(x, 0.75, axis=1, keepdims=True)), "tpm"),
        ("counts", lambda x: x - 0.03 * x.mean(axis=0) - 1e-9, "counts"),
    ],
)
def test_the_unit_is_told_from_the_values(checked, bulk, source, change, unit):
    bulk = as_unit(bulk, source)
    bulk.X = change(bulk.X)
    assert checked(bulk).uns["unbraid"]["unit"] == unit


def test_rounded_cpm_is_told_by_having_less_noise_than_counts(checked, bulk):
    rng = np.random.default_rng(0)
    means = rng.lognormal(4.5, 2.2, bulk.n_vars) * rng.lognormal(0, 0.2, bulk.shape)
    means *= np.linspace(0.8e6, 2e6, bulk.n_obs)[:, None] / means.sum(axis=1, keepdims=True)
    for values, unit in (((rng.poisson(20 * means) / 20).round(), "cpm"), (rng.poisson(means), "counts")):
        bulk.X = np.float32(values)
        assert checked(bulk).uns["unbraid"]["unit"] == unit


def test_rounding_errors_below_zero_are_zeros_in_files(bulk, tmp_path):
    table = bulk.to_df().T.copy()
    table.iloc[-1] = -1e-9
    table.to_csv(tmp_path / "counts.csv")
    np.testing.assert_array_equal(ub.io.read_bulk(tmp_path / "counts.csv").X, bulk.X)


def test_fpkm_is_taken_as_corrected_for_length(checked, bulk):
    assert checked(as_unit(bulk, "tpm"), unit="fpkm").uns["unbraid"]["unit"] == "tpm"


def test_new_samples_must_suit_the_model(checked, bulk):
    with pytest.raises(ub.InputError, match="trained on TPM or FPKM, and these samples seem to be in counts"):
        check_new_samples(bulk, checked(as_unit(bulk, "tpm")).uns["unbraid"]["unit"])
    assert check_new_samples(bulk, checked(as_unit(bulk, "cpm")).uns["unbraid"]["unit"]) == "counts"
    with pytest.raises(ub.InputError, match="'sample4' failed"):
        check_new_samples(thinned(bulk, 3, 5e-5), "counts")


@pytest.mark.parametrize("name", ["Patient ID", "who"])
def test_repeats_of_a_person_need_their_column_named(combine, name):
    bulk, reference = ub.simulate.cohort(respond=(), doses=(0, 0, 0), n_subjects=6, n_genes=500, n_cells=80)
    groups = np.repeat(["control", "treated"], 9)
    bulk.obs = pd.DataFrame({name: bulk.obs["subject"], "condition": groups, "sex": ["f", "m"] * 9})
    adata = combine(bulk, reference, n_pseudobulks=10)
    with pytest.raises(ub.InputError, match=rf"18 samples share their '{name}'.*'sample1'.*--subject"):
        ub.BuDDI.setup_anndata(adata, "condition", "control")
    check_design(adata, "condition", "control", name)


def test_small_groups_that_are_not_people_pass(checked, bulk):
    bulk.obs["age"] = 30 + np.arange(24) // 4
    check_design(checked(bulk), "condition", "control")


@pytest.mark.parametrize("unit", [None, "array"])
def test_linear_values_may_be_shares_of_one(checked, bulk, unit):
    bulk.X = bulk.X / bulk.X.sum(axis=1, keepdims=True)
    bulk.uns.pop("unit", None)
    adata = checked(bulk, unit=unit)
    assert set(quality(adata)["action"]) == {"kept"}
    ub.BuDDI.setup_anndata(adata, "condition", "control", "subject")
