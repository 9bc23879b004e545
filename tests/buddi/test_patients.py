"""Patients' cells beside the bulk. In the cells two types share a response, and in the cohort only A has it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import unbraid as ub
from unbraid.buddi.mixture._analysis import analyse
from unbraid.buddi.mixture._baseline import Baseline
from unbraid.cli import main

TYPES = ["A", "B", "C"]
GENES = pd.DataFrame(index=[f"gene{number}" for number in range(500)])
RNG = np.random.default_rng(0)
RATES = np.exp(RNG.normal(1, 1, 500) + RNG.normal(0, 1, (3, 500)))
PLATFORM = RNG.lognormal(0, 0.4, 500)
CHANGE = RNG.choice([-1, 1], 500) * (RNG.random(500) < 0.25)
ILL = np.arange(20) % 2


def cells():
    rng = np.random.default_rng(1)
    rows = []
    counts = []
    for person in range(6):
        own = rng.lognormal(0, 0.15, 500)
        for name, rates in zip(TYPES, RATES, strict=True):
            mean = rates * own * np.exp(CHANGE * (name != "C") * (person % 2))
            counts.append(rng.poisson(mean * rng.lognormal(0, 0.3, (20, 1))))
            rows += [(name, f"donor{person}", ["control", "ill"][person % 2])] * 20
    obs = pd.DataFrame(rows, columns=["cell_type", "donor", "condition"]).rename(index=str)
    return AnnData(np.vstack(counts).astype(np.float32), obs, GENES)


def cohort(strength=ILL, growth=1):
    rng = np.random.default_rng(2)
    shares = rng.dirichlet([12, 12, 12], 20) * [growth, 1, 1]
    mean = shares[:, :1] * RATES[0] * np.exp(np.outer(strength, CHANGE)) + shares[:, 1:] @ RATES[1:]
    counts = rng.poisson(100 * mean * PLATFORM * rng.lognormal(0, 0.1, (20, 500)))
    obs = pd.DataFrame({"condition": np.array(["control", "ill"])[ILL]}, [f"sample{number}" for number in range(20)])
    return AnnData(counts.astype(np.float32), obs, GENES)


@pytest.fixture(scope="module")
def labelled(fit):
    return fit(
        cohort(), cells(), design={"condition_key": "condition", "control": "control"}, condition_key="condition"
    )


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled")
    cohort().to_df().T.astype(int).to_csv(folder / "counts.csv")
    cells().write_h5ad(folder / "cells.h5ad")
    files = ["--bulk", folder / "counts.csv", "--reference", folder / "cells.h5ad", "--out", folder / "results"]
    options = "--donor donor --reference-condition --condition condition --control control --skip-expression"
    main(["deconvolve", *map(str, files), *options.split()])
    return folder / "results"


def answer(model, **changed):
    """Analyse the trained proportions again, in a study that is changed."""
    return analyse(Baseline(model.module, model._decoder.codes, replace(model._study(), **changed)), 5)[0]


def mean_scores(table, groups):
    wide = table.pivot(index="sample", columns="cell_type", values="score").loc[cohort().obs_names]
    return wide.groupby(groups).mean()


def test_the_response_replicates_only_in_the_type_that_has_it(labelled):
    table = labelled.get_replication().set_index("cell_type")
    assert table.loc[["A", "B"], "replicates"].tolist() == ["yes", "no"]
    assert table.loc["A", "agreement"] == pytest.approx(1, abs=0.15)
    assert labelled.get_responders().query("responded == 'yes'")["cell_type"].tolist() == ["A"]
    bulk = cohort()
    labelled.annotate(bulk)
    assert ub.tl.replication(bulk)["replicates"].tolist() == table["replicates"].tolist()


def test_the_bulk_wins_where_it_disagrees(labelled):
    responses = labelled.differential_expression()
    calls = responses.query("q < 0.05")
    right = (calls["cell_type"] == "A") & (calls["log2fc"] * CHANGE[GENES.index.get_indexer(calls["gene"])] > 0)
    assert right.mean() > 0.9
    assert right.sum() > 0.8 * np.count_nonzero(CHANGE)
    assert responses.query("cell_type == 'B'")["log2fc"].abs().max() < 0.3


def test_the_cells_make_the_responses_more_accurate(labelled):
    errors = [answer(labelled, **changed).response[:, 0] - CHANGE for changed in ({}, {"cell_responses": {}})]
    assert errors[0].std() < 0.8 * errors[1].std()


def test_cells_of_another_disease_leave_the_answer_to_the_bulk(labelled):
    own = labelled._study().cell_responses["ill"]
    other = answer(labelled, cell_responses={"ill": replace(own, changed=own.changed[::-1], size=own.size[::-1])})
    assert other.replication.table(TYPES)["replicates"].tolist()[:2] == ["no", "no"]
    np.testing.assert_array_equal(other.response, answer(labelled, cell_responses={}).response)


def test_people_who_gave_cells_are_no_replication_of_them(labelled):
    people = labelled._study().people.copy()
    people[:6] = [f"donor{person}" for person in range(6)]
    some = answer(labelled, people=people).replication
    assert (some.types.df, some.holds) == (12, True)
    assert some.inflation == pytest.approx(20 / 14, rel=0.15)
    people[:] = "donor0"
    assert set(answer(labelled, people=people).replication.table(TYPES)["replicates"]) == {"undetermined"}


def test_a_cohort_with_no_labels_is_scored_by_the_cells(unlabelled):
    scores = pd.read_csv(unlabelled / "patients.csv")
    difference = mean_scores(scores, ILL).diff().iloc[1]
    assert difference["A"] == pytest.approx(1, abs=0.2)
    assert abs(difference["B"]) < 0.15
    assert set(scores["contrast"]) == {"ill"}
    assert "response in the reference's patients" in (unlabelled / "report.html").read_text().replace("&#39;", "'")


def test_a_saved_model_scores_new_samples_apart_from_their_composition(unlabelled):
    model = ub.BuDDI.load(unlabelled / "model")
    usual, grown = (model.get_patient_scores(cohort(growth=growth)) for growth in (1, 2))
    np.testing.assert_allclose(usual["score"], pd.read_csv(unlabelled / "patients.csv")["score"], atol=0.01)
    assert (mean_scores(grown, 0 * ILL) - mean_scores(usual, 0 * ILL)).abs().max(axis=None) < 0.2


def test_a_signed_list_scores_the_type_that_it_names(labelled):
    signs = pd.Series(np.where(CHANGE > 0, "up", "down"), GENES.index)[CHANGE != 0]
    own, other = (mean_scores(labelled.get_patient_scores(programme={name: signs}), ILL) for name in "aB")
    assert own["A"].diff().iloc[1] == pytest.approx(1 / np.log(2), abs=0.3)
    assert abs(other["B"].diff().iloc[1]) < 0.4


def test_a_model_of_cells_and_its_table_give_the_same_scores(labelled, tmp_path):
    adata = cells()
    ub.StrastiveVI.setup_anndata(adata, "condition", cell_type_key="cell_type", donor_key="donor")
    isolated = ub.StrastiveVI(adata)
    isolated.differential_expression().to_csv(tmp_path / "genes.csv", index=False)
    scores = labelled.get_patient_scores(programme=isolated)
    assert mean_scores(scores, ILL).diff().iloc[1][["A", "B"]].tolist() == pytest.approx([1, 0], abs=0.25)
    from_file = labelled.get_patient_scores(programme=pd.read_csv(tmp_path / "genes.csv"))
    np.testing.assert_allclose(from_file["score"], scores["score"], atol=1e-3)


@pytest.mark.parametrize(
    ("programme", "message"),
    [
        (["gene1"], "signed genes by cell type"),
        ({"Neurons": {"gene1": 1}}, "cell types are 'A'"),
        ({"A": {"ISG15": 1}}, "named like 'gene0'"),
        ({"A": {"gene1": "high"}}, "'up' or 'down', not 'high'"),
        (pd.DataFrame({"gene": ["gene1"], "log2fc": [1]}), "cell_type"),
    ],
)
def test_a_programme_that_cannot_be_used_is_refused(labelled, programme, message):
    with pytest.raises(ub.InputError, match=message):
        labelled.get_patient_scores(programme=programme)
