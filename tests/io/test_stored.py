"""h5ad, h5mu and zarr."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from unbraid import InputError
from unbraid.io import read_bulk, read_cells

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning:mudata", "ignore:Writing zarr", "ignore:Observation names"
)

VALUES = [[1, 0, 2], [0, 3, 4]]


@pytest.fixture
def data():
    obs = pd.DataFrame({"batch": ["a", "b"], "group": ["old", "old"]}, ["s1", "s2"])
    return AnnData(sparse.csr_matrix(VALUES, dtype=np.float32), obs, pd.DataFrame(index=["A", "B", "C"]))


@pytest.mark.parametrize(
    ("name", "writer", "modal"),
    [
        ("c.H5AD", "write_h5ad", False),
        ("c", "write_zarr", False),
        ("c.h5mu", "write", True),
        ("c.zarr", "write_zarr", True),
    ],
)
@pytest.mark.parametrize("backed", [False, True])
def test_cells_come_back_as_stored(tmp_path, data, name, writer, modal, backed):
    data.layers["dense"] = data.X.toarray()
    stored = MuData({"rna": data}) if modal else data
    stored.obs["donor"] = ["x", "y"]
    getattr(stored, writer)(tmp_path / name)
    cells = read_cells(tmp_path / name, backed=backed)
    assert isinstance(cells, MuData) == modal
    assert list(cells.obs["donor"]) == ["x", "y"]
    rna = cells["rna"] if modal else cells
    assert rna.X[:].toarray().tolist() == rna.layers["dense"][:].tolist() == VALUES
    assert sparse.issparse(rna.X) == isinstance(rna.layers["dense"], np.ndarray) == (not backed)


def test_only_large_data_stored_by_cell_stay_on_disk(tmp_path, data, monkeypatch):
    data.layers["by_gene"] = data.X.tocsc()
    data.write_h5ad(tmp_path / "c.h5ad")
    assert sparse.issparse(read_cells(tmp_path / "c.h5ad", backed="auto").X)
    monkeypatch.setattr("unbraid.io._scverse.LARGE_BYTES", 10)
    cells = read_cells(tmp_path / "c.h5ad", backed="auto")
    assert not sparse.issparse(cells.X)
    assert cells.layers["by_gene"].toarray().tolist() == read_bulk(tmp_path / "c.h5ad").X.tolist() == VALUES


@pytest.mark.parametrize(("name", "message"), [("c.rds", "not written by R"), ("c.h5ad", "cannot be opened")])
def test_other_files_are_refused(write, name, message):
    with pytest.raises(InputError, match=message):
        read_cells(write("text", name))


@pytest.mark.parametrize("name", ["absent.h5ad", "absent.csv"])
def test_a_missing_file_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"no file.*{name}"):
        read_bulk(tmp_path / name)


def test_bulk_h5ad_keeps_its_unit_and_columns_under_the_sheets(tmp_path, data):
    data.uns["unit"] = "cpm"
    data.write_h5ad(tmp_path / "b.h5ad")
    bulk = read_bulk(tmp_path / "b.h5ad", pd.DataFrame({"group": ["y", "x"]}, ["s2", "s1"]))
    assert (bulk.X.tolist(), bulk.uns["unit"]) == (VALUES, "cpm")
    assert bulk.obs.to_dict("list") == {"batch": ["a", "b"], "group": ["x", "y"]}
    with pytest.raises(InputError, match="holds cpm, not counts"):
        read_bulk(tmp_path / "b.h5ad", unit="counts")


def test_faults_in_a_bulk_h5ad_are_named(tmp_path, data):
    path = tmp_path / "b.h5ad"
    data.T.write_h5ad(path)
    with pytest.raises(InputError, match="transposed"):
        read_bulk(path, data.obs)
    data.X[1, 2] = np.nan
    data.write_h5ad(path)
    with pytest.raises(InputError, match=r"NaN.*'C' in the sample 's2'"):
        read_bulk(path)
    data.obs_names = ["s1", "s1"]
    data.write_h5ad(path)
    with pytest.raises(InputError, match="several samples named 's1'"):
        read_bulk(path)
