"""Time and peak memory of `unbraid deconvolve` on real cohorts, and the time of a usage error (Linux)."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = Path(sys.executable).with_name("unbraid")
COVID = ["--condition", "disease_state", "--control", "Healthy"]
RUNS = [
    ("finotello-tpm", "hao", []),
    ("finotello", "hao", []),
    ("finotello", "pbmc3k", []),
    ("arunachalam-covid", "pbmc3k", COVID),
]


def deconvolve(data, cohort, reference, design=()):
    """Run the command, print its cost, and return its seconds."""
    with tempfile.TemporaryDirectory() as out:
        command = [PROGRAM, "deconvolve", "--out", out, "--cell-type", "cell_type"]
        command += ["--bulk", data / cohort / "expression.tsv.gz", "--samples", data / cohort / "samples.csv"]
        start = time.perf_counter()
        process = subprocess.Popen([*command, "--reference", data / f"{reference}.h5ad", *design])
        _, status, usage = os.wait4(process.pid, 0)
        wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    if status:
        sys.exit(f"{cohort} with {reference} failed.")
    print(f"{cohort} with {reference}: {wall:.0f} s, {cpu:.0f} s of CPU, {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)
    return wall


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    data = parser.parse_args().data
    for run in RUNS:
        deconvolve(data, *run)
    for arguments in (["--help"], ["deconvolve"]):
        start = time.perf_counter()
        subprocess.run([PROGRAM, *arguments], capture_output=True)
        print(f"unbraid {arguments[0]}: {time.perf_counter() - start:.2f} s")
