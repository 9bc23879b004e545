"""What the reference's patients say, before any bulk is fitted."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import unbraid as ub

TYPES = ["A", "B", "C"]
GENES = [f"gene{number}" for number in range(600)]
RNG = np.random.default_rng(0)
RATES = np.exp(RNG.normal(2, 1, 600) + RNG.normal(0, 1, (3, 600)))
CHANGE = RNG.choice([-1, 1], 600) * (RNG.random(600) < 0.2)


def cells(people=(("control", 3), ("ill", 3)), *, donor_sd=0.1, paired=False, n_cells=30):
    """Type A responds. A donor's own departure is common to their types."""
    rng = np.random.default_rng(1)
    own = rng.lognormal(0, donor_sd, (20, 600))
    rows = []
    counts = []
    for level, (condition, n) in enumerate(people):
        for person in np.arange(n) + (0 if paired else 6 * level):
            for name, rates in zip(TYPES, RATES, strict=True):
                mean = rates * own[person] * np.exp(CHANGE * (name == "A") * (condition != "control"))
                counts.append(rng.poisson(mean * rng.lognormal(0, 0.3, (n_cells, 1))))
                rows += [(name, f"donor{person}", condition)] * n_cells
    obs = pd.DataFrame(rows, columns=["cell_type", "donor", "condition"]).rename(index=str)
    return AnnData(np.vstack(counts).astype(np.float32), obs, pd.DataFrame(index=GENES))


def study(reference, conditions=("control", "ill"), *, donor_key="donor", names="sample", **options):
    rng = np.random.default_rng(2)
    counts = rng.poisson(30 * rng.dirichlet([9, 9, 9], 12) @ RATES * rng.lognormal(0, 0.1, (12, 600)))
    obs = pd.DataFrame(index=[f"{names}{number}" for number in range(12)])
    if conditions:
        obs["condition"] = np.resize(conditions, 12)
    bulk = AnnData(counts.astype(np.float32), obs, pd.DataFrame(index=GENES))
    adata = ub.pp.combine(bulk, reference, donor_key=donor_key, condition_key="condition", n_pseudobulks=10, **options)
    ub.BuDDI.setup_anndata(adata, "condition", "control")
    return ub.BuDDI(adata)._study()


def test_the_response_is_found_in_its_type_with_honest_errors():
    found = study(cells(donor_sd=0.3)).cell_responses["ill"]
    assert np.corrcoef(found.mean[:, 0], CHANGE)[0, 1] > 0.95
    assert found.mean[:, 1:].std() < 0.1  # The raw changes have 0.25.
    errors = ((found.size[:, 0] - CHANGE) / np.sqrt(found.covariance[:, 0, 0]))[CHANGE != 0]
    assert (np.abs(errors) < 1.96).mean() > 0.85


def test_more_cells_of_the_same_donors_do_not_make_their_differences_a_response():
    reference = cells([("control", 4)], donor_sd=0.3, n_cells=100)
    reference.obs["condition"] = np.where(reference.obs["donor"].isin(["donor0", "donor1"]), "control", "ill")
    found = study(reference).cell_responses["ill"]
    assert (found.changed > 0.95).mean() < 0.005
    assert found.mean.std() < 0.05  # The raw changes have 0.3.


def test_people_seen_in_both_conditions_are_compared_with_themselves():
    found = study(cells(donor_sd=0.7, paired=True)).cell_responses["ill"]
    assert np.median(np.abs(found.mean[:, 0] - CHANGE)) < 0.05


def test_a_shift_between_states_is_no_response():
    reference = cells()
    obs = reference.obs
    rare = (obs["cell_type"] == np.where(obs["condition"] == "ill", "B", "C")) & (np.arange(len(obs)) % 3 > 0)
    reference.obs = obs.assign(state=obs["cell_type"], cell_type=obs["cell_type"].replace("C", "B"))
    found = study(reference[~rare].copy(), cell_state_key="state").cell_responses["ill"]
    assert found.mean[:, 1].std() < 0.05


def test_a_type_found_only_in_patients_takes_its_profile_from_them():
    reference = cells()
    found = study(reference[(reference.obs["cell_type"] != "C") | (reference.obs["condition"] == "ill")].copy())
    assert found.cell_responses["ill"].compared.tolist() == [True, True, False]
    assert np.corrcoef(np.log(found.profiles.cpm[:, 2]), np.log(RATES[2]))[0, 1] > 0.97


def test_patients_add_to_the_profiles_without_their_response():
    error = np.log(study(cells()).profiles.cpm[:, 0] / RATES[0])
    assert abs(np.polyfit(CHANGE, error, 1)[0]) < 0.06


def test_a_condition_that_the_cells_lack_is_compared_with_their_patients():
    with pytest.warns(UserWarning, match="no cells of 'mild'.*'ill'"):
        found = study(cells(), ("control", "ill", "mild")).cell_responses
    assert found["mild"] is found["ill"]


def test_cells_without_replicates_are_not_used():
    with pytest.warns(UserWarning, match="do not inform the response to 'ill'"):
        assert study(cells([("control", 3), ("ill", 1)])).cell_responses == {}
    with pytest.raises(ub.InputError, match="column of donors"):
        study(cells(), conditions=(), donor_key=None)


def test_a_cohort_with_one_condition_gets_the_responses_of_the_cells():
    with pytest.warns(UserWarning, match="no groups are tested"):
        found = study(cells(), conditions=["ill"])
    assert (found.metadata.coding.names, list(found.cell_responses)) == ([], ["ill"])


def test_people_who_gave_both_are_named():
    with pytest.warns(UserWarning, match="6 of the reference's donors are subjects of the bulk"):
        study(cells(), names="donor")


def test_the_controls_need_one_name_in_any_letter_case():
    reference = cells()
    reference.obs["condition"] = reference.obs["condition"].str.upper()
    assert list(study(reference).cell_responses) == ["ill"]
    reference.obs["condition"] = reference.obs["condition"].replace("CONTROL", "healthy")
    with pytest.raises(ub.InputError, match="no cells in the control condition 'control'"):
        study(reference)
