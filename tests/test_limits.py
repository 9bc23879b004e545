"""What is too large is refused before the work, with a remedy."""

import gzip
import sys

import numpy as np
import openpyxl
import pytest
from anndata import AnnData
from scipy import sparse

import unbraid as ub
from unbraid._runtime import _limits


@pytest.fixture
def spare(monkeypatch):
    """Leave the process this many megabytes."""

    def leave(megabytes):
        monkeypatch.setenv(
            _limits.MEMORY_VARIABLE, str(_limits.psutil.Process().memory_info().rss / 1e9 + megabytes / 1e3)
        )

    return leave


def empty(n_obs, n_vars):
    return AnnData(sparse.csr_matrix((n_obs, n_vars), dtype=np.float32))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((20_001, 10), "20,001 samples, above the limit of 20,000.*unbraid predict"),
        ((2, 100_001), "above the limit of 100,000.*--gene-table"),
        ((3000, 60_000), r"BuDDI on 3,000 samples and 60,000 genes needs about .* GB.*fewer samples"),
    ],
)
def test_a_bulk_that_is_too_large_is_refused_before_the_reference_is_read(spare, shape, message):
    spare(1000)
    with pytest.raises(ub.InputError, match=message):
        ub.pp.combine(empty(*shape), None, cell_type_key="cell_type")


def test_cells_that_cannot_be_loaded_can_stay_on_disk(spare, tmp_path):
    AnnData(np.zeros((10_000, 2500), np.float32)).write_h5ad(tmp_path / "cells.h5ad", compression="lzf")
    spare(50)
    with pytest.raises(ub.InputError, match=r"cells\.h5ad needs about.*backed=True"):
        ub.io.read_cells(tmp_path / "cells.h5ad")
    assert ub.io.read_cells(tmp_path / "cells.h5ad", backed=True).shape == (10_000, 2500)


def test_a_table_that_cannot_be_read_in_memory_is_refused(spare, tmp_path):
    (tmp_path / "counts.csv").write_text(("1," * 1000 + "\n") * 2000)
    spare(40)
    with pytest.raises(ub.InputError, match=r"counts\.csv needs about.*use h5ad"):
        ub.io.read_bulk(tmp_path / "counts.csv")


def test_a_table_is_judged_by_its_number_of_values_before_they_are_read(spare, tmp_path, monkeypatch):
    (tmp_path / "counts.tsv.gz").write_bytes(gzip.compress((b"A" + b"\t0" * 999 + b"\n") * 1000) * 30)
    monkeypatch.delattr("unbraid.io._grid._text_rows")
    spare(300)
    with pytest.raises(ub.InputError, match=r"counts\.tsv\.gz needs about"):
        ub.io.read_bulk(tmp_path / "counts.tsv.gz")


def test_a_workbook_is_limited_by_its_content_and_not_by_its_formats(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in (["gene", "s1"], ["A", 3], ["B", 4]):
        book.active.append(row)
    book.active["XFD100000"].number_format = "0.0"
    book.save(tmp_path / "counts.xlsx")
    assert ub.io.read_bulk(tmp_path / "counts.xlsx").X.tolist() == [[3, 4]]
    monkeypatch.setattr("unbraid.io._workbooks.MAX_WORKBOOK_BYTES", (tmp_path / "counts.xlsx").stat().st_size)
    with pytest.raises(ub.InputError, match=r"unpacks to over.*as CSV"):
        ub.io.read_bulk(tmp_path / "counts.xlsx")


@pytest.mark.parametrize("name", ["cells.rds", "counts.tsv.gz", "matrix.mtx.gz", "cells.rds.gz"])
def test_a_small_file_that_unpacks_to_8_gib_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr("unbraid.io._compressed.FREE_BYTES", 30e6)
    content = gzip.compress(bytes(2**23)) * 2**10
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name == "cells.rds.gz" else content)
    for beside in ("genes.tsv", "barcodes.tsv"):
        (tmp_path / beside).write_text("a\n")
    with pytest.raises(ub.InputError, match=f"{name} unpacks to over 500 times its size"):
        ub.io.read_cells(tmp_path / name)


@pytest.mark.parametrize("name", ["cells.rds", "counts.tsv.gz"])
def test_a_file_whose_content_exceeds_memory_is_refused_before_it_is_parsed(spare, tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(bytes(2**23)) * 20)
    spare(60)
    with pytest.raises(ub.InputError, match=f"{name} needs about"):
        ub.io.read_bulk(tmp_path / name)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [("value", 1, "far to the right.*XFD1\\."), ("number_format", "0.0", "formatted cells far beyond")],
)
def test_a_workbook_that_reaches_its_last_column_is_refused(tmp_path, monkeypatch, setting, value, message):
    monkeypatch.setattr("unbraid.io._workbooks.MAX_CELLS_PASSED", 2e6)
    book = openpyxl.Workbook()
    for line in range(1, 201):
        book.active.append([f"gene{line}", line])
        setattr(book.active.cell(line, 16_384), setting, value)
    book.save(tmp_path / "counts.xlsx")
    with pytest.raises(ub.InputError, match=message):
        ub.io.read_bulk(tmp_path / "counts.xlsx")


@pytest.mark.skipif(sys.platform != "linux", reason="psutil reads this limit on Linux only")
def test_a_limit_on_address_space_counts(monkeypatch):
    held = _limits.psutil.Process().memory_info()
    monkeypatch.setattr(_limits.psutil.Process, "rlimit", lambda *_: (held.vms + 10**8, -1))
    assert _limits.memory_limit() == pytest.approx(held.rss + 10**8, abs=10**7)


def test_isolate_refuses_too_many_cells_and_leaves_nothing(tmp_path, monkeypatch):
    from unbraid.cli import main

    empty(30, 5).write_h5ad(path := tmp_path / "cells.h5ad")
    monkeypatch.setattr(_limits, "MAX_CELLS", 20)
    with pytest.raises(SystemExit, match=r"30 cells, above the limit of 20\. Keep every donor"):
        main(["isolate", "--cells", str(path), "--target", "age", "--donor", "donor", "--out", str(tmp_path / "out")])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "4000000", "slurm/job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "4000000\n"}),
    ],
)
def test_the_limit_of_a_job_or_container_counts(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_limits, "_GROUPS", tmp_path)
    assert _limits.memory_limit() == 4_000_000
