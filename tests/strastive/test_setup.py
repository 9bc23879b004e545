import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from unbraid import InputError, StrastiveVI


def donors_of(model):
    donors = model.adata.obs["donor"].to_numpy()
    return [set(donors[rows]) for rows in (model.train_indices, model.validation_indices, model.test_indices)]


def test_whole_donors_are_held_out_evenly_over_the_target(cells, build):
    cells.obs["disease"] = np.where(cells.obs["age"] > 64, "sick", "healthy")
    tests = []
    for seed in range(3):
        train, validation, test = donors_of(build(cells, "disease", model={"seed": seed}))
        assert (len(train), len(validation), len(test), len(train | validation | test)) == (16, 2, 6, 24)
        assert cells.obs[cells.obs["donor"].isin(test)].query("disease == 'sick'")["donor"].nunique() in (1, 2)
        tests.append(frozenset(test))
    assert len(set(tests)) == 3


def test_the_split_ignores_the_order_of_cells(cells, build):
    assert donors_of(build(cells)) == donors_of(build(cells[::-1].copy()))


@pytest.mark.parametrize("spelling", ["{:.0f}m", "{:.0f} months", "{:.0f}-year-old stage", "{:.1f}"])
def test_ages_in_text_are_read_as_numbers(cells, spelling):
    ages = cells.obs["age"].to_numpy()
    cells.obs["age"] = pd.Categorical(map(spelling.format, ages))
    StrastiveVI.setup_anndata(cells, "age", donor_key="donor")
    with pytest.warns(UserWarning, match="read as numbers"):
        model = StrastiveVI(cells)
    assert model.module.covariates[0].mean == pytest.approx(ages[model.train_indices].mean())


@pytest.mark.parametrize("values", [["3m", "2y"], ["3m", "18m", "adult"], ["60", "90+"], ["P7", "E14.5"]])
def test_ambiguous_ages_are_refused_unless_declared_classes(cells, build, values):
    cells.obs["age"] = np.array(values)[cells.obs["donor"].cat.codes % len(values)]
    with pytest.raises(InputError, match="categorical_keys"):
        build(cells)
    assert build(cells, categorical_keys=["age"]).module.covariates[0].levels == sorted(values)


def test_cluster_numbers_stay_classes(cells, build):
    cells.obs["leiden"] = cells.obs["cell_type"].cat.codes.astype(str).astype("category")
    assert build(cells, "age", "leiden").module.covariates[1].levels == ["0", "1", "2", "3"]


@pytest.mark.parametrize("spoil", [np.log1p, np.negative, lambda x: x / x.max(), lambda x: np.where(x > 9, np.nan, x)])
def test_non_counts_are_refused(cells, build, spoil):
    cells.layers["counts"], cells.X = cells.X, spoil(cells.X.toarray())
    with pytest.raises(InputError, match=r"`X` must hold raw counts.*layer"):
        build(cells)
    build(cells, layer="counts")


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("age", lambda obs: 50.0, "'age' is constant"),
        ("age", lambda obs: np.where(obs["donor"] == "donor_0_00", np.inf, 1), "infinite"),
        ("donor", lambda obs: (obs["donor"].cat.codes % 3).astype(str), "Too few donors"),
        ("donor", lambda obs: obs["donor"].where(np.arange(len(obs)) > 1), "blank in 2 of 1200"),
        ("batch", lambda obs: obs["batch"].where(np.arange(len(obs)) > 2), "blank in 3 of 1200"),
        ("batch", lambda obs: obs["donor"], "cannot be told apart"),
    ],
)
def test_bad_labels_are_refused(cells, build, column, values, message):
    cells.obs[column] = values(cells.obs)
    with pytest.raises(InputError, match=message):
        build(cells, batch_key="batch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "aeg"}, "no column 'aeg'.*'age'"),
        ({"targets": "cell_type"}, "named twice"),
        ({"backgrounds": "donor"}, "donor column"),
        ({"split_key": "sex"}, "may hold only"),
        ({"targets": "sex", "controls": {"sex": "none"}}, "not among the classes"),
        ({"model": {"gene_likelihood": "normal"}}, "'zinb', 'nb', 'poisson'"),
    ],
)
def test_bad_options_are_refused(cells, build, options, message):
    with pytest.raises(InputError, match=message):
        build(cells, **options)


def test_empty_cells_are_refused(cells, build):
    cells.X = sparse.csr_array(cells.X.multiply(np.arange(cells.n_obs)[:, None] != 7))
    with pytest.raises(InputError, match=r"1 cells have no counts.*cell_0_7"):
        build(cells)


def test_confounders_are_reported_before_training(simulate):
    cells = simulate(composition_shift=0)
    old = (cells.obs["age"] > 50).to_numpy()
    cells.obs["site"], cells.obs["barcode"] = np.where(old, "north", "south"), cells.obs_names
    cells.X = sparse.csr_matrix(cells.X.multiply(1 + old[:, None]))
    StrastiveVI.setup_anndata(cells, "age", "cell_type", donor_key="donor")
    with pytest.warns(UserWarning, match="confounded with.*'site'"):
        report = StrastiveVI(cells).confounders.set_index("column")
    assert report.loc[["site", "sequencing depth"], "confounded"].all()
    assert not report.loc[["sex", "batch", "cell_type"], "confounded"].any()
    assert "barcode" not in report.index


def test_repeated_gene_names_are_summed(cells):
    cells.var_names = ["twin", "twin", *cells.var_names[2:]]
    StrastiveVI.setup_anndata(cells, "age", donor_key="donor")
    with pytest.warns(UserWarning, match="1 columns of `X` repeat"):
        model = StrastiveVI(cells)
    assert len(model.genes) == cells.n_vars - 1
    assert model._study.cells.counts(np.arange(50))[:, 0].sum() == cells.X[:50, :2].sum()


def warnings_of(cells, *keys, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        StrastiveVI.setup_anndata(cells, *keys, donor_key="donor", **options)
        model = StrastiveVI(cells, n_hidden=8)
    return model, [str(warning.message) for warning in caught if warning.category is UserWarning]


def by_donor(cells, values):
    return pd.Series(values).to_numpy()[cells.obs["donor"].cat.codes % len(values)]


def test_a_declared_column_is_not_warned_of(cells):
    model, messages = warnings_of(cells, "age", "cell_type")
    assert model.confounders.set_index("column").loc["cell_type", ["confounded", "declared"]].all()
    assert not any("cell_type" in message for message in messages)


def test_spellings_are_one_class_and_na_is_none(cells):
    cells.obs["y"] = by_donor(cells, ["control", "case", "control", "Control ", "case", "NA", "case", "unknown"])
    model, messages = warnings_of(cells, "y")
    assert model.module.covariates[0].levels == ["control", "case"]
    assert sum("'Control' is read as 'control'" in message for message in messages) == 1
    assert sum("blank in 300 of 1200" in message for message in messages) == 1


def test_short_codes_that_differ_in_case_must_be_declared(cells, build):
    cells.obs["genotype"] = by_donor(cells, ["AA", "Aa", "aa"])
    with pytest.raises(InputError, match="differ only in case"):
        build(cells, "genotype")
    assert build(cells, "genotype", categorical_keys="genotype").module.covariates[0].levels == ["AA", "Aa", "aa"]


def test_na_among_ages_is_blank(cells, build):
    cells.obs["age"] = by_donor(cells, ["3m", "18m", "NA", "24m"])
    assert build(cells).module.covariates[0].kind == "continuous"


@pytest.mark.parametrize(
    ("values", "control"),
    [
        (["Asthma", "Healthy"], "Healthy"),
        (["Asthma", "Healthy donor"], "Healthy donor"),
        (["AD", "HC"], "HC"),
        (["asthmatic", "non-asthmatic"], "non-asthmatic"),
        (["KO_ctrl", "KO_drug"], "KO_ctrl"),
        ([True, False], "False"),
    ],
)
def test_the_control_is_found_by_its_name(cells, values, control):
    cells.obs["y"] = by_donor(cells, values)
    model, messages = warnings_of(cells, "y")
    assert model.module.covariates[0].levels[0] == control
    assert not any("plainly the control" in message for message in messages)


def test_a_control_that_no_name_marks_comes_from_the_order_or_is_said(cells):
    cells.obs["y"] = by_donor(cells, ["mild", "fatal"])
    assert any("compared with 'fatal'" in message for message in warnings_of(cells, "y")[1])
    cells.obs["y"] = pd.Categorical(cells.obs["y"], ["mild", "fatal"], ordered=True)
    assert warnings_of(cells, "y")[0].module.covariates[0].levels == ["mild", "fatal"]


@pytest.mark.parametrize("values", [[1, 0], [1.0, 0.0, np.nan], ["1", "0"]])
def test_a_control_makes_numbers_classes(cells, build, values):
    cells.obs["y"] = by_donor(cells, values)
    target = build(cells, "y", controls={"y": 0}).module.covariates[0]
    assert [float(level) for level in target.levels] == [0, 1]


def test_a_type_named_all_stays_apart_from_all_types(cells, build):
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"B": "all"})
    model = build(cells)
    model.train(1, enable_progress_bar=False)
    assert set(model.rank_genes(max_cells=10)["cell_type"].value_counts()[["all", "all (cell type)"]]) == {120}
    assert "all (cell type)" in set(model.evaluate(baselines=False, n_folds=0).cell_types["cell_type"])


def test_donor_ids_that_two_studies_reuse_are_refused(build):
    cells = ad.read_h5ad(Path(__file__).parent / "inputs" / "donor-ids-reused.h5ad")
    with pytest.raises(InputError, match="2 donors of 'donor' have two sexes"):
        build(cells, batch_key="study")
    cells.obs["donor"] = cells.obs["study"].astype(str) + "-" + cells.obs["donor"].astype(str)
    assert sum(map(len, donors_of(build(cells, batch_key="study")))) == 16


def test_a_rare_background_is_in_both_parts_of_the_split(cells, build):
    cells.obs["sex"] = np.where(cells.obs["donor"].cat.codes < 3, "female", "male")
    for seed in range(5):
        model = build(cells, "age", ["cell_type", "sex"], model={"seed": seed})
        assert all(cells.obs["sex"].iloc[rows].nunique() == 2 for rows in (model.train_indices, model.test_indices))


def test_covariates_are_registered_fields(cells, build):
    model = build(cells, batch_key="batch", categorical_covariate_keys="sex")
    np.testing.assert_array_equal(model.adata_manager.get_from_registry("target_0").ravel(), cells.obs["age"])
    assert (model.summary_stats["n_batch"], model.summary_stats["n_covariate_0"]) == (2, 2)
    model.view_anndata_setup()


@pytest.mark.parametrize("codes", [(1, 2), (0.0, 1.0), ("XX", "XY")])
def test_merged_donors_are_found_by_coded_sexes(cells, build, codes):
    cells.obs["sex"] = np.where(cells.obs["donor"].cat.codes < 12, *codes)
    build(cells)
    cells.obs["donor"] = cells.obs["donor"].cat.codes % 12
    with pytest.raises(InputError, match=r"12 donors .* two sexes"):
        build(cells)
