"""Bulk expression, from any of its files to one AnnData."""

import re
from os import PathLike
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples, without_rounding_errors
from unbraid._runtime._limits import require_bulk_size, require_memory
from unbraid.io._expression_tables import (
    STRANDS,
    Options,
    Strand,
    Unit,
    expression_of_grid,
    read_expression,
    unit_in_names,
)
from unbraid.io._folder import read_folder
from unbraid.io._grid import grid_of_rows
from unbraid.io._join import join_sheet, refuse_transposed
from unbraid.io._names import SUMMARY_ROW, is_r_file
from unbraid.io._notes import Notes, repeats_allowed
from unbraid.io._numbers import DecimalMark
from unbraid.io._scverse import is_scverse, read_stored
from unbraid.io._sheets import load_sheet
from unbraid.io._unread import refuse_unread

_MONTH = "(jan|feb|mar|mär|mrz|apr|may|mai|jun|jul|aug|sep|set|oct|okt|out|nov|dec|dez|dic|déc)(ch|s|z|t)?"
_DATE = re.compile(
    rf"\d\d?[-./ ]+{_MONTH}\.?([-/ ]\d+)?|{_MONTH}\.?[-/ ]\d\d|\d{{1,4}}[-./]\d\d?[-./]\d{{1,4}}([ T][\d:]+)?"
    r"|\d[.,]\d+E\+\d+",  # RIKEN names such as 2310009E13 become numbers.
    re.IGNORECASE,
)
_DAY_NUMBER = re.compile(r"[34]\d{4}")


def read_bulk(
    path: str | PathLike[str],
    samples: str | PathLike[str] | pd.DataFrame | None = None,
    *,
    unit: Unit | None = None,
    strand: Strand | None = None,
    decimal: DecimalMark | None = None,
    backed: bool = False,
) -> AnnData:
    r"""Read bulk expression and join a sample sheet to it.

    Parameters
    ----------
    path
        A table of genes × samples (delimited text, gzipped or not, or xlsx); the output of
        featureCounts, STAR, HTSeq, salmon, kallisto, RSEM or StringTie; a GCT or GEO table; a folder with
        one such file for each sample, or a GDC download; an h5ad or zarr of samples × genes; or an `.rds` or `.RData`
        file of a matrix, a data frame, a SummarizedExperiment, an ExpressionSet, a DGEList or tximport's list.
    samples
        A sample sheet, as for :func:`read_samples`. It must list every sample.
    unit
        What the values are: ``"counts"``, ``"tpm"``, ``"cpm"``, ``"fpkm"``, or ``"array"`` for any other linear
        scale. Where a program writes several, this picks the column or the assay.
    strand
        Which of STAR's or GDC's columns to read. By default STAR's is inferred, and GDC's is the unstranded one.
    decimal
        The decimal mark, for files whose numbers leave it open.
    backed
        For prediction: take any number of samples, and leave the values of an h5ad or zarr on disk, unchecked.

    Returns
    -------
    Samples × genes, with the file's names and order. Rows of one gene are summed.

    ``X``
        The values, dense.
    ``obs``
        The sheet's columns, and those that the file has of its own.
    ``var["symbol"]``
        Gene symbols, if the table has them beside its identifiers.
    ``layers["effective_length"]``
        For counts of transcripts, their lengths, which :func:`unbraid.pp.rename_genes` corrects for.
    ``uns["unit"]``
        The unit, if the caller or the format declares one.
    ``uns["notes"]``
        Sentences on what was read, summed and left out.

    Examples
    --------
    >>> _ = Path("counts.csv").write_text("gene,a,b\nCD14,1200,860\nNKG7,15,42")
    >>> ub.io.read_bulk("counts.csv").to_df()
         CD14  NKG7
    a  1200.0  15.0
    b   860.0  42.0
    """
    for option, value, allowed in (("unit", unit, get_args(Unit)), ("strand", strand, STRANDS)):
        if value is not None and value not in allowed:
            raise InputError(f"`{option}` must be one of {examples(allowed, 5)}, not {value!r}.")
    path, notes = Path(path).expanduser(), Notes()
    sheet = None if samples is None else load_sheet(samples, decimal, notes)
    options = Options(unit, strand, decimal, set() if sheet is None else set(sheet.index), limited=not backed)

    refuse_unread(path)
    if is_scverse(path):
        bulk = _as_bulk(read_stored(path, backed=True)[0], path, options, notes)
        layout = "AnnData"
    elif is_r_file(path):
        with repeats_allowed():
            bulk, layout = _read_r(path, options, notes)
    else:
        if path.is_dir():
            sheet_file = Path(samples).expanduser() if isinstance(samples, str | PathLike) else None
            mentioned = set() if sheet is None else {*sheet.index, *sheet.to_numpy().flat}
            read = read_folder(path, sheet_file, mentioned, options, notes)
        else:
            read = read_expression(path, options, notes)
        bulk = read.to_anndata()
        layout = read.layout
    if sheet is not None:
        joined = join_sheet(sheet, bulk.obs_names, notes)
        if (replaced := bulk.obs.columns.intersection(joined.columns)).size:
            notes.append(f"The sheet replaces the columns {examples(replaced)} of {path.name}.")
        bulk.obs = pd.concat([bulk.obs.drop(columns=replaced), joined], axis=1)

    _report_dates(bulk.var_names, notes)
    if isinstance(bulk.X, np.ndarray):
        bulk.X = without_rounding_errors(bulk.X)
        _check_values(bulk, path)
        bulk = _sum_repeats(bulk, notes)
    size = f"{bulk.n_obs:,} sample{'s' * (bulk.n_obs > 1)} and {bulk.n_vars:,} genes"
    bulk.uns["notes"] = [f"Read {size} from {path.absolute().name}, as {layout}.", *dict.fromkeys(notes)]
    return bulk


def _read_r(path: Path, options: Options, notes: Notes) -> tuple[AnnData, str]:
    """Read a data frame as its CSV file would be, and any other object with its annotations."""
    from unbraid.io.r._contents import read_contents, read_matrix, text_rows
    from unbraid.io.r._matrices import Experiment

    contents = read_contents(path, notes)
    if not isinstance(contents, Experiment):
        grid = grid_of_rows(path, text_rows(contents), whole=False)
        table = expression_of_grid(grid, options, notes)
        return table.to_anndata(), table.layout
    stored = read_matrix(contents, path, notes, unit=options.unit)
    # The annotations are the sample sheet, so their labels get the same care as a sheet's text.
    as_text = dict.fromkeys(stored.obs.select_dtypes("category"), object)
    stored.obs = load_sheet(stored.obs.astype(as_text), None, notes)
    if (nameless := stored.var_names == "").any():
        notes.warn(f"Left out rows of {path.name} that have no gene name: {nameless.sum():,}.")
        stored = stored[:, ~nameless].copy()
    bulk = _as_bulk(stored, path, options, notes)
    bulk.X = bulk.X.astype(float, copy=False)
    if "unit" not in bulk.uns and (named := unit_in_names([path.name, *bulk.obs_names], bulk.X)):
        bulk.uns["unit"] = named
    return bulk, contents.kind


def _as_bulk(stored: AnnData | MuData, path: Path, options: Options, notes: Notes) -> AnnData:
    """Check data that come with their annotations. Only values that may stay on disk are left as they are."""
    if options.strand:
        raise InputError(f"`strand` picks a column of STAR's or GDC's counts, not of {path.name}. Leave it out.")
    if not isinstance(stored, AnnData) or stored.X is None:
        raise InputError(f"{path.name} has no single matrix `X`. Save an h5ad with the bulk samples' values in `X`.")
    refuse_transposed(options.listed, stored.obs_names, stored.var_names)
    if (repeated := stored.obs_names[stored.obs_names.duplicated()].unique()).size:
        raise InputError(f"{path.name} has several samples named {examples(repeated)}. Give each its own name.")
    unit: str | None = options.unit
    if (declared := str(stored.uns.get("unit", "")).lower()) in get_args(Unit):
        if unit not in (None, declared):
            raise InputError(
                f"{path.name} says that it holds {declared}, not {unit}. Leave the unit out, or correct the file."
            )
        unit = declared
    matrix = stored.X
    var = stored.var
    if options.limited:
        require_bulk_size(stored.n_obs, 0)
    if options.limited or not is_scverse(path):
        require_memory(12 * stored.n_obs * stored.n_vars, f"Reading {path.name}", "Keep fewer samples.")
        matrix = matrix[:]
        matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
        matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)
        if summaries := list(filter(SUMMARY_ROW.fullmatch, var.index)):
            notes.append(f"Left out summaries that are not genes: {examples(summaries, 10)}.")
            matrix, var = matrix[:, ~var.index.isin(summaries)], var.drop(summaries)
    with repeats_allowed():
        return AnnData(matrix, stored.obs, var, uns={"unit": unit} if unit else {})


def _sum_repeats(bulk: AnnData, notes: Notes) -> AnnData:
    genes = bulk.var_names
    if genes.is_unique:
        return bulk
    later, repeated = genes.duplicated(), genes[genes.duplicated()].unique()
    notes.warn(
        f"Summed the rows of gene names that occur more than once ({len(repeated):,}): {examples(repeated, 10)}."
    )
    values = bulk.X[:, ~later]
    np.add.at(values.T, genes[~later].get_indexer(genes[later]), bulk.X[:, later].T)
    return AnnData(values, bulk.obs, bulk.var[~later].copy(), dict(bulk.uns))


def _check_values(bulk: AnnData, path: Path) -> None:
    for is_wrong, what, remedy in (
        (lambda x: ~np.isfinite(x), "missing (NaN) or infinite", "Fill them in, or remove those genes or samples."),
        (lambda x: x < 0, "negative", "Give counts, TPM or CPM that are not logged, scaled or batch-corrected."),
    ):
        if (wrong := is_wrong(bulk.X)).any():
            sample, gene = np.unravel_index(wrong.argmax(), wrong.shape)
            raise InputError(
                f"{path.name} has {what} values ({wrong.sum():,} in all), such as {bulk.X[sample, gene]:g} for the "
                f"gene {bulk.var_names[gene]!r} in the sample {bulk.obs_names[sample]!r}. {remedy}"
            )


def _report_dates(genes: pd.Index, notes: Notes) -> None:
    dates = list(filter(_DATE.fullmatch, genes))
    # A date shown as a number counts days from 1900, but Entrez identifiers look the same.
    if sum(map(str.isdecimal, genes)) < len(genes) / 2:
        dates += filter(_DAY_NUMBER.fullmatch, genes)
    if dates:
        notes.warn(
            f"A spreadsheet seems to have turned gene names into dates or numbers: {examples(dates, 30)}. They "
            "will match no gene of the reference. To keep them, use the file as it was before a spreadsheet saved it."
        )
