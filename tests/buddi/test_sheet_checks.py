"""Columns that follow the condition, swapped samples and a diseased reference are found before any fitting."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import unbraid as ub
from unbraid.pp._columns import role_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INPUTS = Path(__file__).parent / "inputs"
KIT = "library-kit-follows-condition"
PAIRED = {"subject_key": "subject"}


@pytest.fixture(scope="module")
def studies():
    """Combine each folder's study. Its own files replace those of `small`, in which only Monocytes respond."""

    def read(folder):
        def own(name):
            return INPUTS / (folder if (INPUTS / folder / name).exists() else "small") / name

        bulk = ub.io.read_bulk(own("counts.tsv.gz"), own("samples.csv"))
        return ub.pp.combine(bulk, ub.io.read_reference(own("reference.tsv.gz")), n_pseudobulks=30)

    return {folder.name: read(folder.name) for folder in INPUTS.iterdir()}


def set_up(adata, columns=None, **design):
    """Register a copy, with `columns` of the sheet added or replaced. Returns it, with the findings as one text."""
    adata = adata.copy()
    for key, values in (columns or {}).items():
        adata.obs[key] = pd.Series(values, adata.obs_names[:16])
    ub.BuDDI.setup_anndata(adata, "condition", **{"control": "control"} | design)
    return adata, " ".join(adata.uns["unbraid"]["design_findings"])


def covariates(adata):
    setup = ub.BuDDI._get_most_recent_anndata_manager(adata).registry["setup_args"]
    return setup["categorical_covariate_keys"], setup["continuous_covariate_keys"]


def trained(adata):
    model = ub.BuDDI(adata)
    model.train(enable_progress_bar=False)
    return model


def responders(model):
    return model.get_responders().query("responded == 'yes'")["cell_type"].tolist()


@pytest.fixture
def kit(studies):
    """The study of kits without its column, and whether each library is polyA."""
    adata = studies[KIT].copy()
    return adata, (adata.obs.pop("library") == "polyA").to_numpy()[:16]


def test_a_clean_study_has_no_findings(studies):
    adata, findings = set_up(studies["small"], {"batch": ["a", "a", "b", "b"] * 4, "dose": [0, 10] * 8}, **PAIRED)
    assert (findings, covariates(adata)) == ("", ([], []))


def test_junk_labels_give_the_clean_study(studies):
    junk = studies["junk-labels"]
    assert "Left out 50 of the reference's 290 cells" in junk.uns["unbraid"]["findings"][0]
    np.testing.assert_array_equal(junk.X, studies["small"].X)


def test_a_kit_that_follows_the_condition_makes_no_finding(studies):
    with pytest.warns(UserWarning, match="Adjusted for 'library'"):
        model = trained(set_up(studies[KIT])[0])
    assert not responders(model)
    assert not model.get_responders()["group"].any()
    assert not (model.differential_bulk_expression()["q"] < 0.05).any()
    assert not (model.differential_expression()["q"] < 0.05).any()


def test_an_ignored_column_is_left_alone_and_makes_no_swap(studies):
    adata, findings = set_up(studies[KIT], ignore_keys=["library"])
    assert (findings, covariates(adata)) == ("", ([], []))
    with pytest.raises(ub.InputError, match=r"no column 'libary' to ignore.*'library'"):
        set_up(studies[KIT], ignore_keys=["libary"])


def test_measurements_are_adjusted_for_as_people_record_them(kit):
    adata, poly_a = kit
    spelt = np.where(poly_a, "PolyA", "Ribo-Zero").astype(object)
    spelt[np.flatnonzero(poly_a)[0]] = "polyA"
    rin = np.where(poly_a, 9.0, 6.0) + np.arange(16) % 3
    rin[5] = np.nan
    for key, values, kind in (("seq.batch", poly_a + 1, 0), ("V3", spelt, 0), ("RIN", rin, 1)):
        registered, findings = set_up(adata, {key: values})
        assert covariates(registered)[kind] == [key]
        assert ub.BuDDI(registered)._study().design.covariates.shape == (16, 1)
    twice, findings = set_up(adata, {"kit": poly_a, "batch": poly_a})
    assert covariates(twice) == (["kit"], [])
    assert "batch" not in findings


def test_the_findings_that_depend_on_another_column_are_counted(kit):
    adata, findings = set_up(kit[0], {"sex": np.where(kit[1], "f", "m")})
    assert covariates(adata) == ([], [])
    assert re.search(r"Of the (\d{3}) genes that change in the bulk with 'treated', \1 do not survive", findings)


def test_what_the_condition_causes_is_never_adjusted_for(kit):
    adata, findings = set_up(kit[0], {"severity": np.where(kit[1], "none", "severe")})
    assert (findings, covariates(adata)) == ("", ([], []))


def test_a_batch_that_is_the_condition_is_named(studies):
    adata, findings = set_up(studies["small"], {"batch": [1, 2, 3, 4] * 4}, **PAIRED)
    assert covariates(adata) == ([], [])
    assert "cannot be told from that of 'batch'" in findings


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("measurement", "LibraryPrep|seq.run|RNA_extraction_date|Site|flowcell_id|RIN|PMI (h)"),
        ("other", "library_size|tumor_site|platelets|bmi|hospital_days|time_to_run"),
        ("consequence", "WHO severity|treatment_response|days_post_symptom_onset"),
    ],
)
def test_columns_are_known_by_their_names(role, names):
    assert {role_of(pd.Series([1, 2], name=name)) for name in names.split("|")} == {role}


def test_a_swapped_pair_is_named_and_the_response_kept(studies, tmp_path):
    batch = {"seq.batch": ["a", "a", "b", "b"] * 4}
    adata, findings = set_up(studies["swapped-pair"], batch, categorical_covariate_keys="seq.batch", **PAIRED)
    assert "'sample3' (treated) and 'sample4' (control) seem to be swapped" in findings
    model = trained(adata)
    assert responders(model) == ["Monocytes"]
    assert len(model.get_proportions()) == 16
    model.save(tmp_path / "model", save_anndata=True)
    assert ub.BuDDI.load(tmp_path / "model")._study().compared.tolist() == [0, 1, *range(4, 16)]
    bulk = ub.io.read_bulk(INPUTS / "small/counts.tsv.gz", INPUTS / "swapped-pair/samples.csv")
    page = ub.report.deconvolution(model, bulk, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "seem to be swapped" in page
    assert "control (7)" in page


def test_a_swap_is_found_without_pairs_and_can_be_overruled(studies):
    assert list(set_up(studies["swapped-pair"])[0].uns["unbraid"]["swapped"]) == ["sample3", "sample4"]
    assert set_up(studies["swapped-pair"], ignore_keys="condition", **PAIRED)[1] == ""


@pytest.mark.parametrize("design", [PAIRED, {}])
def test_subjects_who_do_not_respond_are_no_swap(studies, design):
    adata = studies["small"].copy()
    rng = np.random.default_rng(0)
    adata.X[[3, 9]] = rng.poisson(adata.X[[2, 8]] * rng.lognormal(0, 0.1, (2, adata.n_vars)))
    assert set_up(adata, **design)[1] == ""


def test_a_reference_of_only_diseased_cells_does_not_pass_for_controls(combine, bulk, reference):
    reference.obs["disease"] = "COVID-19"
    adata = combine(bulk, reference, n_pseudobulks=10)
    with pytest.warns(UserWarning, match="none of its cells is marked as one: their 'disease' is 'COVID-19'"):
        ub.BuDDI.setup_anndata(adata, "condition", "control", "subject")
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories({"control": "Healthy"})
    with pytest.raises(ub.InputError, match=r"800 of its cells have 'COVID-19' in 'disease'.*--ignore disease"):
        ub.BuDDI.setup_anndata(adata, "condition", "Healthy", "subject")
    ub.BuDDI.setup_anndata(adata, "condition", "Healthy", "subject", ignore_keys=["disease"])
    assert not adata.uns["unbraid"]["design_findings"]
