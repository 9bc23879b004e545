import pandas as pd
import pytest

from unbraid import InputError
from unbraid._core._output import output_folder, write_table


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    table = pd.DataFrame({"=a": ["=1+1", "@x", "-LPS", "-1", "HLA-A"], "value": [-1.5, 0, 1, 2, 3]})
    write_table(table, tmp_path / "table.csv")
    lines = (tmp_path / "table.csv").read_text().splitlines()
    assert lines == ["'=a,value", "'=1+1,-1.5", "'@x,0", "'-LPS,1", "-1,2", "HLA-A,3"]


def test_overwriting_replaces_results_and_keeps_other_files(tmp_path):
    for name in ("result", "notes"):
        (tmp_path / name).write_text("old")
    with output_folder(tmp_path, overwrite=True) as folder:
        (folder / "result").write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"result": "new", "notes": "old"}


def test_a_result_that_appears_during_a_run_is_kept(tmp_path):
    with pytest.raises(InputError, match="already holds files"), output_folder(tmp_path) as folder:
        (folder / "result").write_text("ours")
        (tmp_path / "result").write_text("theirs")
    assert (tmp_path / "result").read_text() == "theirs"
