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


@pytest.mark.parametrize("values", [["3m", "2y"], ["3m", "18m", "unknown"], ["60", "90+"], ["P7", "E14.5"]])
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
