"""Ambient RNA, states, subtypes and other designs. These tests use donors' counts, and need no training."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from unbraid import InputError

PLANTED = [f"gene_{i:04d}" for i in range(110, 120)]


@pytest.fixture
def plain(simulate):
    """Nothing changes, and every other donor is a case."""
    cells = simulate(effect=0, composition_shift=0, cells_per_donor=80)
    cells.obs["y"] = np.where(cells.obs["donor"].cat.codes % 2, "case", "control")
    return cells


def calls(table, cause="expression"):
    called = table[(table["cause"] == cause) & (table["cell_type"] != "all")]
    return set(zip(called["cell_type"], called["gene"], strict=True))


def test_ambient_rna_is_measured_and_is_no_response(leaky, build):
    cells, marker = leaky
    model = build(cells, "y")
    samples, tests = model.estimate_ambient()
    shares = samples.groupby("y")["ambient"].mean()
    assert shares["case"] - shares["control"] == pytest.approx(0.15, abs=0.05)
    assert tests["p"].item() < 1e-4
    table = model.differential_expression()
    assert ("T", marker) in calls(table), "A true rise was lost because monocytes make more of the gene."
    assert len(calls(table)) <= 3
    assert len(calls(table, "ambient")) > 15
    assert (table.query("cause == 'ambient'")["q"] >= 0.05).all()


def test_ambient_rna_stays_out_of_verdicts_and_predictions(leaky, build):
    cells, marker = leaky
    model = build(cells[:, cells.var_names != marker].copy(), "y")
    model.train(10, enable_progress_bar=False)
    result = model.evaluate(baselines=False, n_folds=0).targets["y"]
    assert not result["signal"]
    held_out = model.predict_donors().query("split != 'train'").groupby("y")["probability_y_case"].mean()
    assert abs(held_out["case"] - held_out["control"]) < 0.1


def test_ambient_rna_at_one_time_is_no_interaction(leaky, build):
    cells, marker = leaky
    donors = cells.obs["donor"].cat.codes // 2
    cells = cells[:, cells.var_names != marker].copy()
    # Each case and a control become one donor's two visits. Half of these donors get clean cells at both.
    cells.obs = cells.obs.assign(time=cells.obs["y"].map({"control": "t0", "case": "t1"}), donor=donors.astype(str))
    cells = cells[(donors % 2 == 1) | (cells.obs["time"] == "t0")].copy()
    is_control = donors[cells.obs_names] % 2 == 0
    cells.obs["time"] = cells.obs["time"].mask(is_control & (np.arange(cells.n_obs) % 2 == 0), "t1")
    cells.obs = cells.obs[["donor", "cell_type", "time"]].assign(y=np.where(is_control, "control", "case"))
    table = build(cells, "y").differential_expression(interaction="time")
    assert len(calls(table, "ambient")) >= 3
    assert not calls(table)


def test_shallower_sequencing_shifts_no_state(simulate, build):
    cells = simulate(effect=0, composition_shift=0, cells_per_donor=200)
    is_case = (cells.obs["donor"].cat.codes % 2 == 1).to_numpy()
    cells.obs["y"] = np.where(is_case, "case", "control")
    kept = np.random.default_rng(0).binomial(cells.X.toarray().astype(int), np.where(is_case, 0.25, 1)[:, None])
    cells.X = sparse.csr_matrix(kept)
    q = build(cells, "y").find_states().cells["abundance_q"]
    assert (q >= 0.05).all()


def test_states_are_tested_in_patients_who_were_sampled_twice(plain, plant, build):
    is_case = (plain.obs["y"] == "case").to_numpy()
    is_t = (plain.obs["cell_type"] == "T").to_numpy()
    active = is_t & (np.random.default_rng(0).random(plain.n_obs) < np.where(is_case, 0.75, 0.25))
    plant(plain, active, range(110, 120), 6)
    plain.obs["y"] = np.where(is_case, np.where(np.arange(plain.n_obs) % 2, "before", "after"), "healthy")
    states = build(plain, "y").find_states()
    assert states.contrast == "the other classes vs healthy"
    assert roc_auc_score(active[is_t], states.cells["abundance_log2fc"][is_t]) > 0.95


def test_more_of_a_state_is_told_from_changed_expression(plain, plant, build):
    is_case = (plain.obs["y"] == "case").to_numpy()
    is_t = (plain.obs["cell_type"] == "T").to_numpy()
    active = is_t & (np.random.default_rng(0).random(plain.n_obs) < np.where(is_case, 0.75, 0.25))
    plant(plain, active, range(110, 120), 6)
    plant(plain, is_case & (plain.obs["cell_type"] == "B"), range(100, 110), 3)
    model = build(plain, "y")
    states = model.find_states()
    assert roc_auc_score(active[is_t], states.cells["abundance_log2fc"][is_t]) > 0.95
    assert (states.cells["abundance_q"][is_t] < 0.05).mean() > 0.7
    assert not (states.cells["abundance_q"][plain.obs["cell_type"].isin(["NK", "monocyte"])] < 0.05).any()
    assert states.genes.query("cell_type == 'T' and direction == 'rises'")["gene"][:8].isin(PLANTED).all()
    table = model.differential_expression()
    assert len(calls(table, "states") & {("T", gene) for gene in PLANTED}) >= 8
    assert len(calls(table) & {("B", f"gene_{i:04d}") for i in range(100, 110)}) >= 8


def test_a_single_type_has_no_proportion_to_test(plain, build):
    model = build(plain[plain.obs["cell_type"] == "T"].copy(), "y", (), cell_type_key="cell_type")
    assert model.differential_abundance()[["log2fc", "lower", "upper", "q"]].isna().all(axis=None)


def test_genes_outside_the_model_are_tested(disease, build):
    cells = disease()
    table = build(cells, "condition", genes=cells.var_names[:100]).differential_expression()
    assert {("monocyte", gene) for gene in PLANTED} <= calls(table)
    pd.testing.assert_series_equal(table["effect"], table["log2fc"], check_names=False)


def test_one_sample_makes_no_call(plain, build):
    counts = plain.X.toarray()
    counts[plain.obs["donor"] == "donor_0_01", 119] += 300
    plain.X = sparse.csr_matrix(counts)
    table = build(plain, "y").differential_expression()
    assert table.query("gene == 'gene_0119'")["log2fc"].abs().max() < 0.7


def test_interactions_pairs_of_types_and_subsets(plain, plant, build):
    plain.obs["sex"] = np.where(plain.obs["donor"].cat.codes // 2 % 2, "male", "female")
    is_case = plain.obs["y"] == "case"
    plant(plain, is_case & (plain.obs["sex"] == "male") & (plain.obs["cell_type"] == "T"), range(110, 120), 4)
    plant(plain, is_case, range(100, 105), 4)
    model = build(plain, "y")
    in_t = {("T", gene) for gene in PLANTED}

    table = model.differential_expression(interaction="sex")
    assert set(table["contrast"]) == {"case vs control × sex male vs female"}
    assert len(calls(table) ^ in_t) <= 2
    assert table.query("cell_type == 'T' and gene in @PLANTED")["log2fc"].median() == pytest.approx(2, abs=0.5)

    men = np.flatnonzero(plain.obs["sex"] == "male")
    between = model.differential_expression(between=("T", "B"), indices=men).query("q < 0.05 and log2fc > 0")
    assert len(set(between["gene"]) ^ set(PLANTED)) <= 2
    assert not calls(model.differential_expression(indices=plain.obs["sex"] == "female")) & in_t
    with pytest.raises(InputError, match="another column"):
        model.differential_expression(interaction="y")


def test_treatment_by_time_is_compared_within_donors(plain, plant, build):
    plain.obs["time"] = np.where(np.arange(plain.n_obs) % 2, "post", "pre")
    later = plain.obs["time"] == "post"
    plant(plain, later, range(100, 110), 3)
    plant(plain, later & (plain.obs["y"] == "case"), range(110, 120), 3)
    table = build(plain, "y").differential_expression(interaction="time").query("cell_type == 'all'")
    assert len(set(table.query("q < 0.05 and log2fc > 0.5")["gene"]) ^ set(PLANTED)) <= 1


@pytest.mark.parametrize("kind", ["category", str])
def test_clusters_named_by_digits_are_classes(plain, build, kind):
    model = build(plain, "y")
    plain.obs["leiden"] = pd.Series(np.arange(plain.n_obs) % 3, plain.obs_names).astype(str).astype(kind)
    assert set(model.differential_expression(groupby="leiden")["contrast"]) == {"1 vs 0", "2 vs 0"}


def test_subtypes_of_patients_come_with_their_genes_and_programme(plain, plant, build):
    kind = pd.Series(np.where(plain.obs["donor"].cat.codes < 12, "a", "b"), plain.obs_names)
    kind = kind.where(plain.obs["y"] == "case", "control")
    plant(plain, kind == "a", range(100, 110), 4)
    plant(plain, kind == "b", range(110, 120), 4)
    plain.obs["strain"] = kind
    subtypes = build(plain, "y", batch_key="batch").find_subtypes()
    truth = kind.groupby(plain.obs["donor"], observed=True).first()[subtypes.donors["donor"]].to_numpy()
    assert adjusted_rand_score(truth, subtypes.donors["subtype"]) == 1
    assert "are distinct" in str(subtypes)
    assert "strain" in subtypes.follows
    number = subtypes.donors["subtype"][truth == "b"].iloc[0]
    rising = subtypes.genes.query(f"subtype == {number} and cell_type == 'all' and log2fc > 0")
    assert set(rising["gene"][:10]) == set(PLANTED)
    first = subtypes.programmes.query("programme == 1")[:30]
    assert first["gene"].isin(plain.var_names[100:]).all()
    assert first["cell_type"].nunique() > 1
    assert subtypes.distances.loc["donor_0_01", "donor_0_05"] < subtypes.distances.loc["donor_0_01", "donor_0_13"]


def test_a_genotype_of_one_gene_makes_no_subtypes_and_hides_none(simulate, plant, build):
    cells = simulate(effect=0, composition_shift=0, n_donors=40)
    donor = cells.obs["donor"].cat.codes
    plant(cells, donor % 2 == 0, [119], 12)
    assert set(build(cells, batch_key="batch").find_subtypes().donors["subtype"]) == {1}
    plant(cells, donor < 20, range(100, 110), 3)
    subtypes = build(cells, batch_key="batch").find_subtypes().donors["subtype"]
    assert adjusted_rand_score(np.arange(40) < 20, subtypes) == 1


def test_patients_along_an_axis_get_scores_and_no_subtypes(plain, build):
    dose = plain.obs["donor"].cat.codes.to_numpy() / 6
    counts = plain.X.toarray()
    counts[:, 105:] = np.random.default_rng(0).poisson(np.outer(2**dose, counts[:, 105:].mean(axis=0)))
    plain.X = sparse.csr_matrix(counts)
    donors = build(plain, "y", batch_key="batch").find_subtypes().donors
    assert set(donors["subtype"]) == {1}
    assert abs(np.corrcoef(donors["programme_1"], np.arange(12))[0, 1]) > 0.9
