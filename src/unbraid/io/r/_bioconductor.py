"""Bioconductor's containers. They are known by their slots, so that every class that extends one is read too."""

from functools import partial

import pandas as pd
from anndata import AnnData

from unbraid.io.r._frames import row_names, to_frame
from unbraid.io.r._matrices import Experiment, dimnames, is_matrix, require_names, transposed
from unbraid.io.r._values import RValue

# What edgeR and DESeq2 compute from the counts. It says nothing about the study's design.
_COMPUTED = ["lib.size", "norm.factors", "sizeFactor", "replaceable"]


def summarized_experiment(stored: RValue) -> Experiment:
    """Describe a SummarizedExperiment, such as a SingleCellExperiment or a DESeqDataSet."""
    assays = stored["assays"]
    # Until 2019 the assays were a field of a reference class, which is an environment.
    fields = assays[".xData"].items
    listed = assays["data"] or fields.get(".->data") or fields["data"]
    ranges = stored["rowRanges"]
    genes = (ranges["partitioning"] or ranges["ranges"] or stored)["NAMES"].names()
    var = to_frame((ranges or stored)["elementMetadata"], require_names(genes, "genes", "rownames"))
    described = stored["colData"]
    # DropletUtils leaves the cells without names.
    numbered = [str(number + 1) for number in range(described["nrows"].numbers()[0])]
    obs = to_frame(described, row_names(described) or numbered)
    matrices = listed["listData"].items
    return _experiment(stored, matrices, "assay(x, {}, withDimnames = FALSE)", obs, var)


def expression_set(stored: RValue) -> Experiment:
    """Describe an ExpressionSet, or another class that extends Biobase's eSet."""
    matrices = dict(sorted(stored["assayData"].items.items(), key=lambda item: item[0] != "exprs"))
    genes, samples = dimnames(next(iter(matrices.values())))
    phenotypes = stored["phenoData"]["data"]
    features = stored["featureData"]["data"]
    obs = to_frame(phenotypes, require_names(samples or row_names(phenotypes), "samples", "sampleNames"))
    var = to_frame(features, require_names(genes or row_names(features), "genes", "featureNames"))
    return _experiment(stored, matrices, "assayDataElement(x, {})", obs, var)


def list_of_counts(stored: RValue) -> Experiment:
    """Describe edgeR's DGEList, or the list that tximport or featureCounts returns."""
    items = stored.items
    genes, samples = dimnames(items["counts"])
    obs = to_frame(items.get("samples", RValue(None)), require_names(samples, "samples", "colnames"))
    var = to_frame(items.get("genes", RValue(None)), require_names(genes, "genes", "rownames"))
    matrices = {name: item for name, item in items.items() if name in ("counts", "abundance", "length")}
    return _experiment(stored, matrices, "x[[{}]]", obs, var)


def has_counts(stored: RValue) -> bool:
    """Whether the value is a list for `list_of_counts`."""
    return is_matrix(stored.items.get("counts", RValue(None)))


def _experiment(
    stored: RValue, matrices: dict[str, RValue], accessor: str, obs: pd.DataFrame, var: pd.DataFrame
) -> Experiment:
    obs = obs.drop(columns=_COMPUTED, errors="ignore")

    def read(name: str) -> AnnData:
        export = accessor.format(name if name.isdecimal() else repr(name))
        return AnnData(transposed(matrices[name], export), obs, var)

    kind = f"R's {stored.classes[0]}" if stored.classes else "a list"
    return Experiment(kind, {name: partial(read, name) for name in matrices}, obs)
