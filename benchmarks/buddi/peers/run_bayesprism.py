"""The Python port of BayesPrism, with very short chains. It loops over genes: give it markers."""

import os
import sys

import pandas as pd
from bayesprism.models import GibbsControl
from bayesprism.pipeline import get_fraction, new_prism, run_prism
from returns.maybe import Nothing, Some

os.chdir(sys.argv[1])
counts, bulk = pd.read_table("reference_counts.txt", index_col=0), pd.read_table("bulk.tsv", index_col=0).T
genes = counts.columns.intersection(bulk.columns)
prism = new_prism(
    counts[genes].to_numpy(float),
    list(pd.read_table("reference_celltypes.txt")["Celltype"]),
    Nothing,
    bulk[genes].round().to_numpy(float),
    gene_names=Some(tuple(genes)),
    bulk_names=Some(tuple(bulk.index)),
    outlier_cut=1.0,  # Its cut is a share of all reads, which markers alone would exceed.
).unwrap()
fit = run_prism(prism, gibbs_control=Some(GibbsControl(chain_length=50, burn_in=40))).unwrap()
get_fraction(fit).unwrap().write_csv("shares.tsv", separator="\t")
