"""A count table in the forms that people and spreadsheets save."""

import gzip
import lzma
import subprocess
import sys

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unbraid import InputError
from unbraid.io import read_bulk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "gene,s1,s2\nCD14,1200,2.5\nNKG7,0,7\n"
EXPECTED = {"s1": {"CD14": 1200, "NKG7": 0}, "s2": {"CD14": 2.5, "NKG7": 7}}
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": "gene;s1;s2\nCD14;1200;2,5\nNKG7;0;7\n",
    "decimal commas in quotes": 'gene,s1,s2\nCD14,1200,"2,5"\nNKG7,0,7\n',
    "thousands commas": 'gene,s1,s2\nCD14,"1,200",2.5\nNKG7,0,7\n',
    "thousands points": "gene;s1;s2\nCD14;1.200;2,5\nNKG7;0;7\n",
    "thousands spaces": "gene;s1;s2\nCD14;1\u00a0200;2,5\nNKG7;0;7\n",
    "exponents": CLEAN.replace("1200", "1.2E+03"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "stray spaces": "Gene , s1,s2 \n CD14 , 1200, 2.5\nNKG7,0 ,7",
    "title": "Counts of March\n\n" + CLEAN,
    "padded title": "My counts,,\n,,\n" + CLEAN.replace("gene", ""),
    "comment": "# by me, today, here\n" + CLEAN.replace("gene", ""),
    "empty rows and columns": ",gene,s1,s2,\n\n,CD14,1200,2.5,\n,,,,\n,NKG7,0,7,\n",
    "separator after data rows": "gene,s1,s2\nCD14,1200,2.5,\nNKG7,0,7,\n",
    "R": "s1\ts2\nCD14\t1200\t2.5\nNKG7\t0\t7\n",
    "R with spaces": '"s1" "s2"\n"CD14" 1200 2.5\n"NKG7" 0 7\n',
    "R with row numbers": '"gene" "s1" "s2"\n"1" "CD14" 1200 2.5\n"2" "NKG7" 0 7\n',
    "pandas with row numbers": ",marker,s1,s2\n0,CD14,1200,2.5\n1,NKG7,0,7\n",
    "headed row numbers": "id,gene,s1,s2\n4,CD14,1200,2.5\n9,NKG7,0,7\n",
    "row numbers saved twice": ",Unnamed: 0,X,gene,s1,s2\n0,0,1,CD14,1200,2.5\n1,1,2,NKG7,0,7\n",
    "row numbers after the genes": "gene,No.,s1,s2\nCD14,1,1200,2.5\nNKG7,2,0,7\n",
    "numbers of a larger table": "index,gene,s1,s2\n5,CD14,1200,2.5\n9,NKG7,0,7\n",
    "genes last": "s1,s2,gene\n1200,2.5,CD14\n0,7,NKG7\n",
    "annotations": "gene,Length,s1,Description,s2\nCD14,9,1200,a b,2.5\nNKG7,8,0,,7\n",
    "total row": CLEAN + "Total,1200,9.5\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_table(write, form):
    bulk = read_bulk(write(FORMS[form]))
    assert bulk.to_df().T.to_dict() == EXPECTED
    assert "unit" not in bulk.uns


def test_gzip(write):
    assert read_bulk(write(gzip.compress(CLEAN.encode()), "T.CSV.GZ")).to_df().T.to_dict() == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("2.5", ""), "line 2, column 's2': the value is missing"),
        (CLEAN.replace(",7", ""), "line 3, column 's2': the value is missing"),
        ("gene,s1,s2\nA,1,NA\nB,2,NA\n", "column 's2': the value is missing"),
        ("gene,s1,s2\nA,1,#REF!\nB,2,#REF!\n", "'#REF!' is not a number"),
        (CLEAN.replace("2.5", "low"), "line 2, column 's2': 'low' is not a number"),
        (CLEAN.replace("2.5", "inf"), "'inf' is not a number"),
        (CLEAN.replace("2.5", "-1"), "negative.*'CD14' in the sample 's2'.*not logged"),
        (CLEAN.replace("s2", "s1"), "more than one column is headed 's1'"),
        (CLEAN.replace(",s2", ","), "column 3 has values but no heading"),
        (CLEAN.replace(",s2", ""), "column 3 has values but no heading"),
        ("s1,s2,\nA,1,2\nB,3,4\n", "move them right"),
        ("A,1,2\nB,3,4\n", "Add a header"),
        ("s1,s2\n1,2\n3,4\n", "numbers where gene names should be"),
        (",s1\n0,5\n1,6\n", "numbers where gene names should be"),
        ("gene;s1\nA;1.200\nB;7\n", "line 2.*'1.200' may have a decimal mark or a thousands separator"),
        ("gene,s1\nA,1.200\nB,7\n", "'1.200' may have a decimal mark or a thousands separator"),
        ("id,filename,md5,size\nab,ab/x.tsv,c4,4240\n", "a manifest"),
        ("id,s1\n0,5\n1,6\n", "row numbers where gene names should be"),
        ("gene\ts1\nA\t1,200\nB\t7\n", "'1,200' may have a decimal mark or a thousands separator"),
        ("gene;s1\nA;1.5\nB;2.5\nC;7,5\n", "line 4.*decimal mark"),
        ('gene,s1\nA,1.125\nB,"7,5"\n', "line 3.*decimal mark"),
        ('gene,s1\n"A,1\nB,2\n', "line 2: a quotation mark"),
        ("gene,a_count,a_FPKM\nA,1,2\n", "different units"),
        ("gene,s1\n", "no rows"),
        ("gene\nA\nB\n", "one column"),
        ("", "holds no table"),
        (bytes(range(256)) * 4, "not text"),
    ],
)
def test_a_faulty_table_gets_its_cause(write, content, message):
    with pytest.raises(InputError, match=message):
        read_bulk(write(content))


@pytest.mark.parametrize(
    ("name", "message"), [("t.xlsx", "cannot be opened"), ("t.ods", "save it as"), ("t.h5ad.gz", "gunzip")]
)
def test_a_file_that_is_not_what_it_is_called(write, name, message):
    with pytest.raises(InputError, match=message):
        read_bulk(write(CLEAN, name))


@pytest.mark.parametrize(("name", "pack"), [("t.gz", bytes), ("t.csv", gzip.compress), ("t.csv.xz", lzma.compress)])
def test_compression_is_known_by_content_since_browsers_unpack_without_renaming(write, name, pack):
    assert read_bulk(write(pack(CLEAN.encode()), name)).to_df().equals(read_bulk(write(CLEAN)).to_df())


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.2), (",", 1200)])
def test_decimal_settles_an_ambiguous_number(write, decimal, value):
    assert read_bulk(write("gene;s1\nA;1.200\nB;7\n"), decimal=decimal).X.tolist() == [[value, 7]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (",control,treated\n" + CLEAN, "Skipped the lines above"),
        (CLEAN + ",5,5\n", "no gene name: 1, the first on line 4"),
        ("gene,s1,s2,remark\nCD14,1200,2.5,ok\nNKG7,0,7,\n", "text and no numbers: 'remark'"),
        ("gene,exonic_length,s1,s1.Detection Pval,s2\nCD14,9,1200,0,2.5\nNKG7,8,0,1,7\n", "Pval'. If one is a sample"),
        ("gene,s1,s2,Total\nCD14,1200,2.5,1202.5\nNKG7,0,7,7\n", "'Total'. If one is a sample"),
        ("gene,s1,s2\nCD14,1000,2\nNKG7,0,7\nCD14,200,0.5\n", r"Summed.*\(1\): 'CD14'"),
    ],
)
def test_what_is_dropped_or_summed_is_shown_and_recorded(write, content, message):
    with pytest.warns(UserWarning, match=message) as shown:
        bulk = read_bulk(write(content))
    assert bulk.to_df().T.to_dict() == EXPECTED
    assert str(shown[0].message) in bulk.uns["notes"]


def test_names_stay_text(write):
    bulk = read_bulk(write("gene,001,NA,1e5\nNA,1,2,3\n007,4,5,6\nnan,7,8,9\n"))
    assert list(bulk.obs_names) == ["001", "NA", "1e5"]
    assert list(bulk.var_names) == ["NA", "007", "nan"]


@pytest.mark.parametrize("name", ["1-Mar", "Sep-02", "02-sept", "01. Mär", "2021-03-01", "3/1/21", "44256", "2.31E+19"])
def test_dates_are_reported(write, name):
    with pytest.warns(UserWarning, match="into dates") as shown:
        read_bulk(write(f"gene,s1\nCD14,1\nNKG7,1\n{name},2\n"))
    assert repr(name) in str(shown[0].message)


@pytest.mark.parametrize("genes", [["MARCH1", "SEPT2", "DEC1", "Oct4", "sep-1", "7SK"], ["929", "44256", "4818"]])
def test_real_names_are_not_taken_for_dates(write, genes):
    bulk = read_bulk(write(",s1\n" + "".join(f"{gene},1\n" for gene in genes)))
    assert list(bulk.var_names) == genes
    assert len(bulk.uns["notes"]) == 1


def test_workbook_with_a_cover_a_title_and_a_second_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    counts, other = book.create_sheet("Counts"), book.create_sheet("TPM")
    for row in (["My study"], [], ["gene", 1, "002"], ["A", 1.234, 2], [pd.Timestamp("2021-03-01"), 0, "4"]):
        counts.append(row)
    other.append(["gene", "s1"])
    book.save(tmp_path / "t.xlsx")
    with pytest.warns(UserWarning) as shown:
        bulk = read_bulk(tmp_path / "t.xlsx")
    assert bulk.X.tolist() == [[1.234, 0], [2, 4]]
    assert list(bulk.obs_names) == ["1", "002"]
    assert "not 'TPM'" in str(shown[0].message)
    assert "into dates" in str(shown[1].message)


def test_result_survives_h5ad(write, tmp_path):
    table = write("gene_id,gene_name,s1,s2\nE1,CD14,1,2\nE2,,3,4\n")
    with pytest.warns(UserWarning, match="Renamed"):
        bulk = read_bulk(table, write("sample,group,mg/kg,empty\ns1,a,1,\ns2,,2.5,\n", "s.csv"), unit="tpm")
    bulk.write_h5ad(tmp_path / "b.h5ad")
    back = anndata.read_h5ad(tmp_path / "b.h5ad")
    assert (list(back.uns["notes"]), back.uns["unit"]) == (bulk.uns["notes"], "tpm")
    assert back.var["symbol"].dropna().to_dict() == {"E1": "CD14"}
    pd.testing.assert_frame_equal(back.obs, bulk.obs)


SAMPLES = ["001", "1", "NA", "1e5", "a b", "é-1", "x,y", "TRUE"]
GENES = ["CD14", "NA", "HLA-A", "7SK", "C1orf1.2", "a;b"]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.permutations(SAMPLES), st.permutations(SAMPLES), st.permutations(GENES), st.sampled_from("\t;,"), st.data())
def test_order_form_and_spelling_do_not_change_what_is_read(tmp_path_factory, columns, rows, genes, sep, data):
    folder = tmp_path_factory.mktemp("order")
    truth = pd.DataFrame(np.arange(48).reshape(6, 8) * 100.25, GENES, SAMPLES)
    groups = pd.Series(["contrôle", "treated"] * 4, SAMPLES, name="group")
    form = {
        "sep": sep,
        "decimal": data.draw(st.sampled_from(".,")),
        "lineterminator": data.draw(st.sampled_from(["\n", "\r\n", "\r"])),
        "encoding": data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])),
    }
    truth.loc[genes, columns].to_csv(folder / "b.txt", index_label=data.draw(st.sampled_from(["", "GENE ID"])), **form)
    padding = data.draw(st.sampled_from(["", " ", "\u00a0"]))
    (groups[rows] + padding).to_csv(folder / "s.txt", index_label="Sample", **form)

    bulk = read_bulk(folder / "b.txt", folder / "s.txt")
    pd.testing.assert_frame_equal(bulk.to_df().T, truth.loc[genes, columns])
    assert bulk.obs["group"].to_dict() == groups.to_dict()


def test_reading_needs_no_slow_import():
    code = "import sys, unbraid.io; print(*{'torch', 'scvi', 'scanpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def workbook(path, rows, **formats):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in formats.items():
        book.active[cell].number_format = number_format
    book.save(path)
    return path


def test_xls_may_be_text_or_a_workbook(write, tmp_path):
    assert read_bulk(write(FORMS["tabs"], "a.xls")).to_df().T.to_dict() == EXPECTED
    assert read_bulk(workbook(tmp_path / "b.xls", [["gene", "s1"], ["A", 3]])).X.tolist() == [[3]]


@pytest.mark.parametrize("count", [0, 7, 61, 45_000])
def test_a_count_with_the_format_of_a_date_is_the_stored_number(tmp_path, count):
    path = workbook(tmp_path / "t.xlsx", [["gene", "s1"], ["A", count], ["B", 2]], B2="yyyy-mm-dd")
    assert read_bulk(path).X.tolist() == [[count, 2]]


def test_a_date_among_fractions_was_one_of_them(tmp_path):
    path = workbook(tmp_path / "t.xlsx", [["gene", "s1"], ["A", 45_413], ["B", 20.75]], B2="d-mmm")
    with pytest.raises(InputError, match="not a number"):
        read_bulk(path)


def test_text_in_a_workbook_is_as_ambiguous_as_in_a_csv(tmp_path):
    path = workbook(tmp_path / "t.xlsx", [["gene", "s1"], ["A", "1.200"], ["B", 7]])
    with pytest.raises(InputError, match="thousands separator"):
        read_bulk(path)
    assert read_bulk(path, decimal=",").X.tolist() == [[1200, 7]]


@pytest.fixture
def long_table(write, monkeypatch):
    """A table of three blocks that ends in the given line."""
    monkeypatch.setattr("unbraid.io._grid.BLOCK_CELLS", 1)
    return lambda last, first="7": write(
        f"gene;s1;s2\nA;{first};0\n" + "".join(f"g{i};5;6\n" for i in range(250)) + last
    )


@pytest.mark.parametrize(
    ("first", "last", "value"), [("7", " Z ;1;2", 2), ("7", "Z;1;2,5\nTotal;9;9", 2.5), ("0,5", "Z;1;1.200;", 1200)]
)
def test_a_long_table_is_read_in_blocks(long_table, first, last, value):
    bulk = read_bulk(long_table(last, first))
    assert (bulk.n_vars, bulk.var_names[-1], bulk.X[:, -2:].tolist()) == (252, "Z", [[5, 1], [6, value]])


@pytest.mark.parametrize("last", ["Z;1", "Z;1;nan", "Z;1;low", "Z;1;1.200", "Z;1;2;3"])
def test_a_fault_in_the_last_block_gets_its_line(long_table, last):
    with pytest.raises(InputError, match="line 253"):
        read_bulk(long_table(last))


def test_too_many_samples_are_refused_before_their_values_unless_for_prediction(write, monkeypatch):
    monkeypatch.setattr("unbraid._runtime._limits.MAX_SAMPLES", 1)
    with pytest.raises(InputError, match="2 samples, above the limit"):
        read_bulk(write(CLEAN.replace("2.5", "low")))
    assert read_bulk(write(CLEAN), backed=True).n_obs == 2


@pytest.mark.parametrize(
    ("name", "content", "unit"),
    [
        ("GSE1_RPKM.txt", CLEAN, "fpkm"),
        ("t.txt", CLEAN.replace("s1,s2", "a_FPKM,b_FPKM"), "fpkm"),
        ("tpm.csv", CLEAN, "tpm"),
        ("counts_from_tpm.csv", CLEAN, None),
    ],
)
def test_names_may_declare_a_unit(write, name, content, unit):
    assert read_bulk(write(content, name)).uns.get("unit") == unit


@pytest.mark.parametrize("heading", ["X", "Ensembl_Gene"])
def test_the_row_numbers_of_a_filtered_table_are_not_genes(write, heading):
    bulk = read_bulk(write(f'"","{heading}","len","log2FC","a"\n"7","A",900,1.5,1\n"3","B",800,0.5,3\n'))
    assert bulk.to_df().to_dict("index") == {"a": {"A": 1, "B": 3}}
