"""Files that R wrote, by the scripts in `rds`. Those in `rds/given` are made up too, and have no script."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from unbraid import InputError
from unbraid.io import read_bulk, read_cell_sizes, read_cells, read_reference, read_samples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FOLDER = Path(__file__).with_name("rds")
CELL, GENE = np.ogrid[1:25, 1:41]
COUNTS = pd.DataFrame(
    (GENE * CELL) % 7 * ((GENE + CELL) % 3) * (1 + GENE % 5) + (GENE == CELL),
    [f"s{number}" for number in range(1, 25)],
    [f"G{number}" for number in range(1, 41)],
    dtype=float,
)
BIOCONDUCTOR = ["sce_workflow", "ranged", "deseq", "dgelist", "eset", "eset_from_geo"]
WITH_SYMBOLS = ["seurat4_workflow", "seurat5_workflow", *BIOCONDUCTOR]
ANNOTATED = [*WITH_SYMBOLS, "seurat4_sct", "seurat5_sct", "seurat5_cite_seq", "seurat5_merged", "eset.RData"]
MATRICES = [f"matrix_{form}" for form in ("ascii", "bzip2", "version2", "triplets", "by_row", "dge")]
BARE = [*MATRICES, "frame", "tibble", "data_table", "tximport", "workspace.rda"]


def file(name):
    return FOLDER / (name if "." in name else f"{name}.rds")


def listed(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.mark.parametrize("name", ANNOTATED + BARE)
@pytest.mark.parametrize("read", [read_cells, read_bulk])
def test_every_object_gives_the_raw_counts_and_their_annotations(read, name):
    data = read(file(name))
    pd.testing.assert_frame_equal(
        data.to_df().astype(float), COUNTS, check_like=True, check_index_type=False, check_column_type=False
    )
    assert sparse.issparse(data.X) == (read is read_cells)
    if name in ANNOTATED:
        assert data.obs["cell_type"].tolist() == ["T", "B", "NK"] * 8
        assert data.obs["donor"].tolist() == ["Zoë"] * 12 + ["Al"] * 12
        assert listed(data.obs["age"]) == [31] * 12 + [None] * 12
        assert not {"lib.size", "sizeFactor"} & set(data.obs)
    if name in WITH_SYMBOLS:
        assert data.var["symbol"].tolist() == [f"symbol{number}" for number in range(1, 41)]


@pytest.mark.parametrize("name", ["seurat4_workflow", "seurat5_workflow"])
def test_metadata_of_any_kind_is_read_and_can_be_saved(name, tmp_path):
    cells = read_cells(file(name))
    assert cells.obs["scaled"].to_numpy() == pytest.approx((np.arange(24) - 11.5) / 50**0.5)
    assert cells.obs["scores.second"].tolist() == list(range(24, 0, -1))
    assert cells.obs["day"].tolist()[:3] == ["2020-02-28", "2020-02-29", "2020-03-01"]
    assert listed(cells.obs["cluster"])[:3] == [None, "1", "0"]
    assert cells.obs["ident"].tolist() == cells.obs["seurat_clusters"].tolist()
    assert "0" in cells.obs["ident"].tolist()
    cells.write_h5ad(tmp_path / "cells.h5ad")


def test_an_experiment_from_before_2019_is_read():
    assert read_bulk(file("ranged_2018")).to_df().equals(COUNTS)


def test_a_layer_or_an_assay_can_be_named():
    assert read_cells(file("seurat5_sct"), layer="ADT").to_df().sum().to_dict() == {"anti-CD3": 216, "anti-CD19": 216}
    logged = np.log1p(1e4 * COUNTS.div(COUNTS.sum(axis=1), axis=0))
    np.testing.assert_allclose(read_cells(file("seurat5_merged"), layer="data").to_df(), logged, rtol=1e-6)
    with pytest.raises(InputError, match=r"no layer 'raw'.*'counts', 'logcounts'"):
        read_cells(file("sce_workflow"), layer="raw")


@pytest.mark.parametrize("name", ["seurat4_sct_only", "seurat5_sct_only"])
def test_corrected_counts_are_taken_before_antibodies_with_a_warning(name):
    with pytest.warns(UserWarning, match="SCTransform brought to one depth"):
        assert read_cells(file(name)).var_names.isin(COUNTS.columns).all()


@pytest.mark.parametrize(("name", "default"), [("ranged", None), ("tximport", "counts")])
def test_the_unit_picks_the_assay(name, default):
    assert read_bulk(file(name)).uns.get("unit") == default
    np.testing.assert_allclose(read_bulk(file(name), unit="tpm").X.sum(axis=1), 1e6)


@pytest.mark.parametrize("name", ["signature", "signature_frame"])
def test_a_signature_matrix_gives_profiles(name):
    reference = read_reference(file(name))
    assert reference.obs["cell_type"].tolist() == ["T", "B", "NK"]
    np.testing.assert_array_equal(reference.to_df(), COUNTS[:3] / 8)


@pytest.mark.parametrize("name", ["sheet", "eset", "dgelist"])
def test_a_sheet_or_labels_can_come_from_r(name):
    sheet = read_samples(file(name))
    assert (sheet.loc["s2", "cell_type"], listed(sheet["age"])[11:13]) == ("B", [31, None])
    assert read_bulk(file("frame"), file(name)).obs.equals(sheet)
    assert read_reference(file("matrix_dge"), labels=file(name)).obs["cell_type"].tolist() == ["T", "B", "NK"] * 8


def test_genes_renamed_to_one_symbol_or_to_none_are_summed_or_left_out():
    with pytest.warns(UserWarning, match="no gene name: 1|Summed the rows"):
        bulk = read_bulk(file("matrix_renamed"))
    assert bulk.to_df().equals(COUNTS.assign(G1=COUNTS["G1"] + COUNTS["G2"]).drop(columns=["G2", "G3"]))


def test_an_objects_labels_get_one_spelling_and_its_factors_stay_labels():
    with pytest.warns(UserWarning, match="Read 'Control' as 'control'"):
        obs = read_bulk(file("typed_labels")).obs
    assert (set(obs["group"]), set(obs["batch"])) == ({"control"}, {"1", "2"})


def test_a_named_vector_is_a_table_of_two_columns():
    assert read_cell_sizes(file("sizes")).to_dict() == {"T": 0.4, "B": 1.125}


def test_the_labels_of_a_few_numbered_cells_are_found(tmp_path):
    path = shutil.copy(file("matrix_triplets"), tmp_path)
    pd.DataFrame({"cell_type": ["x", "y"] * 12}, COUNTS.index).to_csv(tmp_path / "labels.csv")
    assert read_reference(path).obs["cell_type"].tolist() == ["x", "y"] * 12


def test_a_file_that_geo_gzipped_again_is_read(write):
    path = write(gzip.compress(file("eset").read_bytes()), "GSE1_eset.RDS.gz")
    assert read_bulk(path).to_df().equals(COUNTS)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sce_on_disk", r"HDF5Matrix.*<- as\(assay\(x, 'counts'"),
        ("seurat5_list", r"several objects \('Zoë', 'Al'\).*merge\("),
        ("two_tables.RData", r"'counts', 'meta'.*saveRDS\(counts, "),
        ("deseq_transformed", "logged values.*DESeqDataSet"),
        ("deseq_results", "results of tests"),
        ("voom", "logged values.*DGEList"),
        ("regression", "class 'lm'"),
        ("matrix_unnamed", "genes have no names.*rownames"),
        ("matrix_gap", "missing.*'G2' in the sample 's3'"),
    ],
)
def test_what_is_not_read_is_named_with_its_remedy(name, message):
    with pytest.raises(InputError, match=f"{file(name).name}.*{message}"):
        read_bulk(file(name))


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.h5Seurat", b"", "SeuratDisk::LoadH5Seurat"),
        ("a.qs", b"", "qs::qread"),
        ("a.qs2", b"", "qs2::qs_read"),
        ("a.rds", b"\x28\xb5\x2f\xfd", "readRDS"),
    ],
)
@pytest.mark.parametrize("read", [read_cells, read_bulk, read_samples])
def test_another_format_gets_the_line_of_r_that_exports_it(write, read, name, content, line):
    with pytest.raises(InputError, match=rf"saveRDS\({line}\('.*{name}'\), 'exported.rds'\)"):
        read(write(content, name))


@pytest.mark.parametrize("name", ["matrix_version2", "seurat5_workflow"])
def test_a_file_that_was_cut_short_is_refused(write, name):
    with pytest.raises(InputError, match="may be damaged"):
        read_cells(write(file(name).read_bytes()[:-100], "cut.rds"))


@pytest.mark.parametrize("name", ["variable-features", "scaled-column", "nested-column", "sct-active", "cite-seq"])
def test_seurat_objects_from_another_workflow(name):
    cells = read_cells(FOLDER / "given" / f"{name}.rds")
    assert (cells.shape, cells.X.sum()) == ((12, 30), 712)


def test_the_inputs_of_music():
    bulk = read_bulk(FOLDER / "given" / "bulk.rds")
    reference = read_reference(FOLDER / "given" / "reference.rds")
    assert (bulk.n_obs, list(bulk.obs)) == (16, ["subject", "condition"])
    assert (reference.n_obs, list(reference.obs)) == (80, ["cell_type", "donor"])
    assert read_reference(FOLDER / "given" / "signature.rds").obs["cell_type"].nunique() == 4
    assert "feature_name" in read_cells(FOLDER / "given" / "feature-names.rds").var
