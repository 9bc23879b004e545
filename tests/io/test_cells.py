"""Cells and references, as the field's tools write them."""

import gzip
import io
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from mudata import MuData
from scipy import sparse
from scipy.io import mmwrite

from unbraid import InputError
from unbraid.io import read_bulk, read_cells, read_reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning", "ignore:Writing zarr")

COUNTS = np.array([[1, 0, 2], [0, 3, 4], [5, 0, 0], [0, 6, 7]], np.float32)
BARCODES = [f"AAACCCGG{letter}-1" for letter in "ACGT"]
LABELS = "barcode,cell_type\n" + "".join(f"{b},{t}\n" for b, t in zip(BARCODES[::-1], "TTBB", strict=True))


def values(cells):
    return sparse.csr_matrix(cells.X[:]).toarray().tolist()


def logged(**layers):
    return AnnData(sparse.csr_matrix(np.log1p(COUNTS)), layers=layers, uns={"log1p": {"base": 2}})


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, np.array])
def test_cellxgene_keeps_its_counts_in_raw(tmp_path, backed, form):
    cells = logged()
    cells.var = pd.DataFrame({"feature_name": list("ABC")}, ["ENSG1", "ENSG2", "ENSG3"])
    cells.raw = AnnData(form(COUNTS), var=cells.var)
    cells[:, :2].copy().write_h5ad(tmp_path / "c.h5ad")
    read = read_cells(tmp_path / "c.h5ad", backed=backed)
    assert (values(read), read.var["feature_name"].tolist()) == (COUNTS.tolist(), list("ABC"))
    assert "log1p" not in read.uns


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("modal", [False, True])
def test_the_one_layer_of_counts_is_found(tmp_path, backed, modal):
    cells, path = logged(umi=COUNTS, copy=sparse.csr_matrix(COUNTS), scaled=COUNTS - 0.5), tmp_path / "c.h5mu"
    cells.obs["cell_type"] = list("BBTT")
    MuData({"rna": cells}).write(path) if modal else cells.write_h5ad(path)
    read = read_cells(path, backed=backed)
    assert values(read["rna"] if modal else read) == values(read_reference(path)) == COUNTS.tolist()


def test_counts_are_found_on_disk_among_many_cells(tmp_path):
    counts = sparse.csr_matrix(np.tile(COUNTS, (130, 1)))
    AnnData(counts.log1p(), layers={"counts": counts}).write_h5ad(tmp_path / "c.h5ad")
    assert values(read_cells(tmp_path / "c.h5ad", backed=True)) == counts.toarray().tolist()


@pytest.mark.parametrize("others", [{}, {"spliced": COUNTS // 2, "unspliced": COUNTS // 3}])
def test_the_layer_named_counts_is_taken_and_copied(tmp_path, others):
    counts = COUNTS if others else COUNTS * 0.75  # Corrected for ambient RNA.
    logged(counts=counts, **others).write_h5ad(tmp_path / "c.h5ad")
    cells = read_cells(tmp_path / "c.h5ad")
    assert values(cells) == counts.tolist()
    assert not np.shares_memory(cells.X, cells.layers["counts"])


def test_a_rounding_error_below_zero_is_zero(tmp_path, write):
    logged(umi=np.where(COUNTS, COUNTS, -1e-7)).write_h5ad(tmp_path / "c.h5ad")
    assert values(read_cells(tmp_path / "c.h5ad")) == COUNTS.tolist()
    assert read_bulk(write("gene,a,b\nA,-2.2e-16,900\nB,-0.00001,4\n")).X.tolist() == [[0, 0], [900, 4]]
    with pytest.raises(InputError, match="negative"):
        read_bulk(write("gene,a,b\nA,-0.01,900000\nB,3,4\n"))


def test_two_layers_of_counts_need_a_choice(tmp_path):
    logged(spliced=COUNTS, unspliced=2 * COUNTS).write_h5ad(path := tmp_path / "c.h5ad")
    with pytest.raises(InputError, match=r"'spliced', 'unspliced' all may.*--layer"):
        read_cells(path)
    with pytest.raises(InputError, match="no layer 'counts'"):
        read_cells(path, layer="counts")
    assert values(read_cells(path, layer="spliced")) == COUNTS.tolist()
    assert values(read_cells(path, layer="X")) == np.log1p(COUNTS).tolist()


@pytest.fixture
def tenx(write):
    def save(folder="tenx", prefix="", genes="features", ending=".gz"):
        mmwrite(matrix := io.BytesIO(), sparse.coo_matrix(np.vstack([COUNTS.T, [9] * 4])))
        features = "E1\tA\tGene Expression\nE2\tNA\tGene Expression\nE3\tA\tGene Expression\nP\tP\tAntibody Capture\n"
        files = {"matrix.mtx": matrix.getvalue(), f"{genes}.tsv": features.encode()}
        for name, data in (files | {"barcodes.tsv": "\n".join(BARCODES).encode()}).items():
            path = write(gzip.compress(data) if ending else data, f"{folder}/{prefix}{name}{ending}")
        return path.parent

    return save


@pytest.mark.parametrize("layout", [{}, {"ending": ""}, {"prefix": "GSM1_a_", "genes": "genes"}])
@pytest.mark.parametrize("table", ["tenx/types.csv", "labels.csv"])
def test_a_10x_folder_finds_its_labels(tenx, write, layout, table):
    write(LABELS, table)
    write("sample,group\na,x\n", "metadata.csv")
    cells = read_cells(tenx(**layout))
    assert (values(cells), cells.obs["cell_type"].tolist()) == (COUNTS.tolist(), list("BBTT"))
    assert (cells.var_names.tolist(), cells.var["gene_ids"].tolist()) == (["A", "NA", "A"], ["E1", "E2", "E3"])


def test_labels_may_lack_the_ending_and_some_cells(tenx, write):
    with pytest.warns(UserWarning, match="Left out 3 of 4 cells"):
        cells = read_cells(tenx(), labels=write(",type,cell\n1,B,AAACCCGGC\n"))
    assert (values(cells), cells.obs["type"].tolist()) == ([[0, 3, 4]], ["B"])


def test_labels_and_matrices_that_could_be_the_wrong_ones_are_refused(tenx, write):
    with pytest.raises(InputError, match="of which type its cells"):
        read_reference(tenx())
    with pytest.raises(InputError, match="name none of the cells"):
        read_cells(tenx(), labels=write("barcode,type\nTTTT-1,B\n"))
    with pytest.raises(InputError, match="Add a header"):
        read_cells(tenx(), labels=write(LABELS.split("\n", 1)[1]))
    with pytest.raises(InputError, match="several rows"):
        read_cells(tenx(), labels=write(LABELS + f"{BARCODES[0]},T\n"))
    write(LABELS, "labels.csv"), write(LABELS, "old_labels.csv")
    with pytest.raises(InputError, match="all label the cells"):
        read_cells(tenx())
    with pytest.raises(InputError, match="several matrices"):
        read_cells(tenx(prefix="b_"))


def test_10x_h5(tmp_path, write):
    matrix = sparse.csr_matrix(COUNTS.astype(np.int32))
    features = {
        "id": ["E1", "E2", "E3"],
        "name": list("ABC"),
        "feature_type": ["Gene Expression"] * 3,
        "genome": ["h"] * 3,
    }
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.update({f"matrix/{key}": getattr(matrix, key) for key in ("data", "indices", "indptr")})
        file.update({f"matrix/features/{key}": np.array(text, "S") for key, text in features.items()})
        file.update({"matrix/shape": [3, 4], "matrix/barcodes": np.array(BARCODES, "S")})
    write(LABELS, "cell_types.csv")
    cells = read_cells(tmp_path / "c.h5")
    assert (values(cells), cells.obs["cell_type"].tolist()) == (COUNTS.tolist(), list("BBTT"))


GENOMES = {"hg19": ["CD14", "C3"], "mm10": ["C3"]}


@pytest.mark.parametrize("layout", ["h5", "h5 of Cell Ranger 2", "folder"])
def test_the_genes_of_several_genomes_lose_their_prefixes(tmp_path, write, layout):
    genomes = np.array([genome for genome, genes in GENOMES.items() for _ in genes])
    names = np.array([f"{genome}_{gene}" for genome, genes in GENOMES.items() for gene in genes])
    ids = np.array(["hg19_ENSG01", "hg19_ENSG02", "mm10_ENSMUSG03"])
    path = tmp_path / "c.h5"

    def store(file, group, counts, barcodes, **texts):
        matrix = sparse.csr_matrix(counts.astype(np.int32))
        file.update({f"{group}/{key}": getattr(matrix, key) for key in ("data", "indices", "indptr")})
        file.update({f"{group}/{key}": np.array(text, "S") for key, text in (texts | {"barcodes": barcodes}).items()})
        file[f"{group}/shape"] = counts.shape[::-1]

    with h5py.File(path, "w") as file:
        if layout == "h5":
            features = {"id": ids, "name": names, "genome": genomes, "feature_type": ["Gene Expression"] * 3}
            store(file, "matrix", COUNTS, BARCODES, **{f"features/{key}": text for key, text in features.items()})
        else:
            store(file, "hg19", COUNTS[:, :2], BARCODES, genes=ids[:2], gene_names=names[:2])
            store(
                file, "mm10", COUNTS[[0, 1, 3], 2:], np.array(BARCODES)[[0, 1, 3]], genes=ids[2:], gene_names=names[2:]
            )
    if layout == "folder":
        write("\n".join(BARCODES), "tenx/barcodes.tsv")
        path = write("\n".join(map("\t".join, zip(ids, names, strict=True))), "tenx/genes.tsv").parent
        mmwrite(path / "matrix.mtx", sparse.coo_matrix(COUNTS.T))
    with pytest.warns(UserWarning, match=r"hg19 \(54% of the counts\), mm10 \(46%"):
        cells = read_cells(path)
    assert (values(cells), cells.var_names.tolist()) == (COUNTS.tolist(), ["CD14", "C3", "mm10_C3"])
    assert cells.var["gene_ids"].tolist() == ["ENSG01", "ENSG02", "ENSMUSG03"]


@pytest.mark.parametrize(("key", "message"), [("active.ident", "LoadH5Seurat"), ("X", "not a 10x file")])
def test_an_h5_of_another_kind_is_named(tmp_path, key, message):
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file[key] = [1]
    with pytest.raises(InputError, match=message):
        read_cells(tmp_path / "c.h5")


def test_loom(tmp_path):
    import loompy

    columns = {"CellID": np.array(BARCODES), "cell_type": np.array(list("BBTT"))}
    loompy.create(
        str(tmp_path / "c.loom"), {"": COUNTS.T, "spliced": COUNTS.T // 2}, {"Gene": np.array(list("ABC"))}, columns
    )
    cells = read_cells(tmp_path / "c.loom")
    assert (values(cells), list(cells.var_names), list(cells.obs["cell_type"])) == (
        COUNTS.tolist(),
        [*"ABC"],
        [*"BBTT"],
    )


@pytest.mark.parametrize("name", ["seurat3", "seurat5", "seurat5_split", "sce", "dense", "matrix"])
def test_objects_saved_by_r(name, tmp_path):
    cells = read_cells(Path(__file__).with_name("rds") / f"{name}.rds")
    assert cells.to_df().loc[["c1", "c2", "c3", "c4"], list("ABC")].to_numpy().tolist() == COUNTS.tolist()
    cells.write_h5ad(tmp_path / "c.h5ad")
    if name != "matrix":
        obs = cells.obs.sort_index()[["cell_type", "donor", "age"]].astype(object)
        assert obs.where(obs.notna(), None).to_dict("list") == {
            "cell_type": ["T", "B", None, "T"],
            "donor": ["x", "x", "y", None],
            "age": [1, 1, None, 2],
        }


@pytest.mark.parametrize(
    ("headings", "types"),
    [
        ("B,T,NK,CD4.1", ["B", "T", "NK", "CD4.1"]),
        ("B,B,T,T", list("BBTT")),
        ("B.1,B.2,T.1,T.2", list("BBTT")),
        ("B,B.1,T,T.1", list("BBTT")),
        ("B.1,B.2,B.3,T.1", list("BBBT")),
        (",".join(BARCODES), list("BBTT")),
    ],
)
def test_a_table_of_profiles_or_cells_is_a_reference(write, headings, types):
    write(LABELS, "labels.csv")
    reference = read_reference(write(f"Gene symbol,{headings}\nA,1,0,5,0\nB,0,3,0,6\nC,2,4,0,7\n"))
    assert (values(reference), reference.obs["cell_type"].tolist()) == (COUNTS.tolist(), types)
    assert reference.obs_names.is_unique


@pytest.mark.parametrize("given", ["outs", "outs/filtered_feature_bc_matrix/matrix.mtx.gz"])
@pytest.mark.parametrize("table", ["types.csv", "annotated_barcodes.tsv"])
def test_labels_beside_the_matrix_are_found(tenx, write, tmp_path, given, table):
    write(LABELS, tenx("outs/filtered_feature_bc_matrix") / table)
    assert read_cells(tmp_path / given).obs["cell_type"].tolist() == list("BBTT")


def test_a_matrix_named_counts_with_biotypes_for_its_genes(tenx, write):
    folder = tenx(prefix="GSE1_", ending="")
    (folder / "GSE1_matrix.mtx").rename(folder / "GSE1_counts.mtx")
    write("".join(f"E{i}\tG{i}\tlncRNA\n" for i in range(4)), folder / "GSE1_features.tsv")
    assert read_cells(folder).shape == (4, 4)
