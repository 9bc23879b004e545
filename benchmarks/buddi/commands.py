"""Wall time and peak memory of `unbraid deconvolve` on real cohorts, with default settings (Linux)."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COVID = ["--condition", "disease_state", "--control", "Healthy"]
RUNS = [("finotello", "hao", []), ("finotello", "pbmc3k", []), ("arunachalam-covid", "pbmc3k", COVID)]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    data = parser.parse_args().data
    for cohort, reference, design in RUNS:
        with tempfile.TemporaryDirectory() as out:
            command = [
                Path(sys.executable).with_name("unbraid"),
                "deconvolve",
                "--out",
                out,
                "--cell-type",
                "cell_type",
            ]
            command += ["--bulk", data / cohort / "expression.tsv.gz", "--samples", data / cohort / "samples.csv"]
            start = time.perf_counter()
            process = subprocess.Popen([*command, "--reference", data / f"{reference}.h5ad", *design])
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{cohort} with {reference} failed.")
            print(f"{cohort} with {reference}: {time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB")
