"""Scaden's four commands, on their defaults."""

import subprocess
import sys
from pathlib import Path

for arguments in (
    "simulate",
    "process data.h5ad bulk.tsv",
    "train processed.h5ad --model_dir model",
    "predict bulk.tsv --model_dir model --outname shares.tsv",
):
    subprocess.run([Path(sys.executable).with_name("scaden"), *arguments.split()], cwd=sys.argv[1], check=True)
