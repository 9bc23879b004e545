"""Nothing of the user's is replaced, and no finished work is thrown away."""

import json
import subprocess
import sys

import mudata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from unbraid import InputError
from unbraid._runtime._output import RECORD, output_folder, write_h5mu, write_table
from unbraid.cli import main


def write(out, files, command="deconvolve", **options):
    with output_folder(out, command, **options) as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


def content(out):
    files = (file for file in out.rglob("*") if file.is_file() and file.name != RECORD)
    return {file.relative_to(out).as_posix(): file.read_text() for file in files}


def refused_at_once(out, message, command="deconvolve", **options):
    before = content(out)
    with pytest.raises(InputError, match=message), output_folder(out, command, **{"overwrite": True} | options):
        pytest.fail("The work started.")
    assert content(out) == before


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    table = pd.DataFrame({"=a": ["=1+1", "@x", "-LPS", "-1", "HLA-A"], "value": [-1.5, 0, 1, 2, 3]})
    write_table(table, tmp_path / "table.csv")
    lines = (tmp_path / "table.csv").read_text().splitlines()
    assert lines == ["'=a,value", "'=1+1,-1.5", "'@x,0", "'-LPS,1", "-1,2", "HLA-A,3"]


def test_overwriting_replaces_all_earlier_results_and_nothing_else(tmp_path):
    write(tmp_path, {"fit.csv": "old", "responses.csv": "old", "model/model.safetensors": "old"})
    (tmp_path / "notes.txt").write_text("mine")
    refused_at_once(tmp_path, "already holds files", overwrite=False)
    write(tmp_path, {"fit.csv": "new"}, overwrite=True)
    assert content(tmp_path) == {"fit.csv": "new", "notes.txt": "mine"}
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("name", ["composition.csv", "fit.csv", "model"])
def test_a_file_that_the_user_wrote_or_edited_is_not_replaced(tmp_path, name):
    write(tmp_path, {"fit.csv": "old"})
    (tmp_path / name).write_text("mine")
    refused_at_once(tmp_path, f"'{name}'.*no record")


def test_results_without_a_record_are_not_replaced(tmp_path):
    write(tmp_path, {"proportions.csv": "old"})
    (tmp_path / RECORD).unlink()
    refused_at_once(tmp_path, r"from unbraid 0\.1\.0.*Move them")


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    write(tmp_path / "a", {"fit.csv": "a"})
    write(tmp_path / "b", {"fit.csv": "b"})
    record = json.loads((tmp_path / "a" / RECORD).read_text())
    record["files"][0][0] = "../a/fit.csv"
    (tmp_path / "b" / RECORD).write_text(json.dumps(record))
    (tmp_path / "b" / "fit.csv").unlink()
    write(tmp_path / "b", {}, overwrite=True)
    assert content(tmp_path) == {"a/fit.csv": "a"}


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_link_with_the_name_of_the_record_leaves_its_target_whole(tmp_path, link):
    (tmp_path / "thesis.txt").write_text("mine")
    (tmp_path / "out").mkdir()
    getattr(tmp_path / "out" / RECORD, link)(tmp_path / "thesis.txt")
    write(tmp_path / "out", {"fit.csv": "new"})
    assert content(tmp_path) == {"thesis.txt": "mine", "out/fit.csv": "new"}


@pytest.mark.parametrize(
    ("out", "options"),
    [("loop", {}), ("loop/results", {}), ("out", {"inputs": ["loop"]}), ("out", {"checkpoints": "loop"})],
)
def test_a_loop_of_links_is_named(tmp_path, monkeypatch, out, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "loop").symlink_to("back")
    (tmp_path / "back").symlink_to("loop")
    with pytest.raises(InputError, match=r"loop.*points back to itself"):
        write(out, {"fit.csv": "new"}, **options)


def test_an_earlier_result_that_is_now_an_input_is_not_replaced(tmp_path):
    write(out := tmp_path / "out", {"results.h5ad": "old", "model/model.safetensors": "old"})
    (tmp_path / "link.h5ad").symlink_to(out / "results.h5ad")
    for source in (out / "results.h5ad", tmp_path / "link.h5ad", out / "model"):
        refused_at_once(out, "is an input", inputs=[source])
    write(out, {"fit.csv": "new"}, overwrite=True, inputs=[tmp_path])
    assert content(out) == {"fit.csv": "new"}


@pytest.mark.parametrize("command", ["isolate --target age --donor donor --cells", "predict model"])
def test_the_commands_refuse_to_replace_their_cells(tmp_path, command):
    (tmp_path / "cells.h5ad").write_text("counts")
    with pytest.raises(SystemExit, match="is an input"):
        main([*command.split(), str(tmp_path / "cells.h5ad"), "--out", str(tmp_path), "--overwrite"])
    assert content(tmp_path) == {"cells.h5ad": "counts"}


def test_predictions_do_not_replace_a_study(tmp_path):
    write(tmp_path, {"proportions.csv": "study", "responses.csv": "study"})
    refused_at_once(tmp_path, "results of `unbraid deconvolve`", "predict")


@pytest.mark.parametrize("where", ["checkpoints", "."])
def test_checkpoints_in_the_folder_and_a_killed_run_do_not_block_it(tmp_path, where):
    for name in (f"{where}/BuDDI-1.ckpt", f".unbraid-{'0' * 32}/fit.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("left")
    write(tmp_path, {"fit.csv": "new"}, checkpoints=tmp_path / where)
    assert content(tmp_path)["fit.csv"] == "new"
    assert (tmp_path / where / "BuDDI-1.ckpt").exists()


def test_if_a_file_gets_in_the_way_during_a_run_both_are_kept(tmp_path):
    with pytest.raises(InputError, match="finished results are kept"), output_folder(tmp_path, "deconvolve") as folder:
        (folder / "fit.csv").write_text("ours")
        (tmp_path / "fit.csv").write_text("theirs")
    assert (tmp_path / "fit.csv").read_text() == "theirs"
    assert [file.read_text() for file in tmp_path.glob("unbraid-results-*/fit.csv")] == ["ours"]


def run_command(body, out, before=""):
    """Run a command that writes results in a process of its own."""
    code = f"""
import os, signal
from unbraid._runtime._output import output_folder, write_h5ad
from unbraid.cli import app, main
{before}
@app.command
def job():
    with output_folder({str(out)!r}, "deconvolve") as folder:
        (folder / "fit.csv").write_text("done")
        {body}
main(["job"])
"""
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_label_that_the_code_page_lacks_is_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert run_command("print('IFN-\\u03b2')", tmp_path).stdout == "IFN-\\u03b2\n"
    assert content(tmp_path) == {"fit.csv": "done"}


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sigterm_is_a_failure_and_leaves_nothing(tmp_path):
    assert run_command("os.kill(os.getpid(), signal.SIGTERM)", tmp_path).returncode == 143
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX limits")
@pytest.mark.parametrize(
    "write",
    [
        "write_h5ad(data, path, compression='gzip')",
        "write_h5ad_blocks([data] * 3, path)",
        "write_h5mu(MuData({'rna': data}), path)",
    ],
)
def test_a_limit_on_file_size_ends_in_a_message(tmp_path, write):
    before = "import anndata, numpy, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    before += "; from unbraid._runtime._output import write_h5ad_blocks, write_h5mu; from mudata import MuData"
    before += "; import warnings; warnings.simplefilter('ignore', FutureWarning)"
    body = f"data, path = anndata.AnnData(numpy.random.rand(3000, 500)), folder / 'results.h5ad'; {write}"
    result = run_command(body, tmp_path, before)
    assert (result.returncode, result.stderr) == (1, "Error: [Errno 27] File too large\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::FutureWarning:mudata")
def test_mudata_is_written_as_mudata_reads_it(tmp_path):
    write_h5mu(mudata.MuData({"rna": AnnData(np.eye(2))}), tmp_path / "cells.h5mu", compression="gzip")
    assert (tmp_path / "cells.h5mu").read_bytes().startswith(b"MuData")
    assert mudata.read_h5mu(tmp_path / "cells.h5mu")["rna"].X.tolist() == [[1, 0], [0, 1]]


def test_a_number_of_reads_keeps_every_digit(tmp_path):
    write_table(pd.DataFrame({"sample": ["a", "b"], "reads": [123456789.0, None]}), tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text().splitlines() == ["sample,reads", "a,123456789", "b,"]
