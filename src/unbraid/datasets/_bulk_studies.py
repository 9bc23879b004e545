"""Bulk cohorts from GEO, and gene sets."""

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError
from unbraid.datasets._download import Downloads, Folder, columns, prepared
from unbraid.io import read_bulk, read_samples
from unbraid.io._expression_tables import Unit
from unbraid.io._notes import repeats_allowed
from unbraid.pp._identifiers import gene_symbols
from unbraid.pp._matching import sum_duplicate_genes
from unbraid.tl._enrichment import read_gene_sets

_HALLMARK = {
    "human": "2022.1.Hs/h.all.v2022.1.Hs.symbols.gmt",
    "mouse": "2022.1.Mm/mh.all.v2022.1.Mm.symbols.gmt",
}


def arunachalam(folder: Folder = None) -> AnnData:
    """Return bulk PBMC of 16 people with COVID-19, 17 healthy people and one convalescent.

    Arunachalam et al. 2020, GEO GSE152418.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Counts, samples × genes, with `disease_state` (`COVID-19`, `Healthy` or `Convalescent`), `severity`, `gender` and
    GEO's other characteristics in `obs`.

    Examples
    --------
    >>> bulk = ub.datasets.arunachalam()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        return _series(downloads, "GSE152418_p20047_Study1_RawCounts.txt.gz", "(.*)", "counts")

    return prepared("arunachalam-covid", folder, prepare)


def fadista(folder: Folder = None) -> AnnData:
    """Return bulk pancreatic islets of the 77 donors whose HbA1c is known.

    Fadista et al. 2014, GEO GSE50244. GEO has the values normalised for depth and gene length, so they are given as
    TPM. The study counted overlapping genes together. Insulin's row, `IGF2+INS-IGF2+INS`, is named `INS` here, since
    nearly all of its reads in islets are insulin's. The other joined names stay, and match no reference.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Samples × genes, with `hba1c`, `condition` (`T2D` from an HbA1c of 6, or else `Normal`), `age`, `sex` and `bmi` in
    `obs`.

    Examples
    --------
    >>> bulk = ub.datasets.fadista()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        bulk = _series(downloads, "GSE50244_Genes_counts_TMM_NormLength_atLeastMAF5_expressed.txt.gz", r"(\d+)", "tpm")
        obs = columns(bulk.obs, hba1c="hba1c", age="age", bmi="bmi").astype(str).apply(pd.to_numeric, errors="coerce")
        obs["sex"] = columns(bulk.obs, sex="gender")["sex"].str.lower()
        obs["condition"] = np.where(obs["hba1c"] >= 6, "T2D", "Normal")
        bulk.obs = obs.rename(index="Sub{}".format)
        bulk.X = 1e6 * bulk.X / bulk.X.sum(axis=1, keepdims=True)
        return bulk[bulk.obs["hba1c"].notna()].copy()

    bulk = prepared("fadista-islets", folder, prepare)
    bulk.var = bulk.var.rename(index={"IGF2+INS-IGF2+INS": "INS"})
    return bulk


def linsley(folder: Folder = None) -> AnnData:
    """Return whole blood and six sorted cell types of 20 draws, with MS patients before and after IFN-β.

    Linsley et al. 2014, GEO GSE60424. GEO gives each draw its own donor, so the two visits of a patient are paired here
    by age.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Rounded CPM, samples × genes, with `celltype`, `diseasestatus`, `subject` and GEO's other characteristics in `obs`.

    Examples
    --------
    >>> bulk = ub.datasets.linsley()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        bulk = _series(downloads, "GSE60424_GEOSubmit_FC1to11_normalized_counts.txt.gz", r"(lib\d+)", "cpm")
        obs = columns(bulk.obs, status="diseasestatus", age="age", donor="donorid").astype(str)
        by_age = "MS_age" + obs["age"].str.removesuffix(".0")
        bulk.obs["subject"] = by_age.where(obs["status"].str.startswith("MS"), "D" + obs["donor"])
        return bulk

    return prepared("linsley-blood", folder, prepare)


def hallmark(organism: Literal["human", "mouse"] = "human", folder: Folder = None) -> dict[str, list[str]]:
    """Return the 50 Hallmark gene sets.

    Liberzon et al. 2015, from MSigDB 2022.1, whose terms of use apply.

    Parameters
    ----------
    organism
        The species of the symbols.
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Each set's gene symbols by its name, for :func:`unbraid.tl.pathways`.

    Examples
    --------
    >>> sets = ub.datasets.hallmark("mouse")  # doctest: +SKIP
    """
    if organism not in _HALLMARK:
        raise InputError(f"`organism` must be 'human' or 'mouse', not {organism!r}.")
    return read_gene_sets(Downloads(folder).get("msigdb", _HALLMARK[organism]))


def _series(downloads: Downloads, name: str, title: str, unit: Unit) -> AnnData:
    """Join a series' table to its characteristics, by the part of each title that `title` captures."""
    sheet = read_samples(downloads.geo(f"{name.split('_')[0]}_series_matrix.txt.gz"))
    sheet.index = pd.Index(columns(sheet, title="title")["title"].astype(str).str.extract(title)[0].tolist())
    sheet.columns = sheet.columns.str.replace(" ", "_")
    bulk = read_bulk(downloads.geo(name), sheet, unit=unit, decimal=".")
    with repeats_allowed():
        bulk.var_names = gene_symbols(bulk.var)
        summed = sum_duplicate_genes(bulk)
    summed.uns = {"unit": unit}
    return summed
