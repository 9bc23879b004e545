"""Bulk expression, from any of its files to one AnnData."""

import re
from os import PathLike
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._core._checks import InputError, examples
from unbraid._core._limits import require_memory
from unbraid.io._cells import is_scverse, read_cells
from unbraid.io._folder import read_folder
from unbraid.io._formats import STRANDS, Expression, Options, Strand, Unit, read_expression
from unbraid.io._join import join_sheet, refuse_transposed
from unbraid.io._names import SUMMARY_ROW
from unbraid.io._notes import Notes
from unbraid.io._numbers import DecimalMark
from unbraid.io._samples import load_sheet

MAX_VALUES = 200_000_000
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
) -> AnnData:
    """Read bulk expression and join a sample sheet to it.

    Parameters
    ----------
    path
        A table of genes × samples (delimited text, gzipped or not, or xlsx); the output of
        featureCounts, STAR, HTSeq, salmon, kallisto or RSEM; a GCT or GEO table; a folder with
        one such file for each sample; or an h5ad or zarr of samples × genes.
    samples
        A sample sheet, as for :func:`read_samples`. It must list every sample.
    unit
        What the values are. For salmon, kallisto and RSEM, ``"tpm"`` picks that column in
        place of the counts.
    strand
        Which of STAR's columns to read. By default it is inferred from the counts.
    decimal
        The decimal mark, for files whose numbers leave it open.

    Returns
    -------
    Samples × genes, with the file's names and order. Rows of one gene are summed.

    ``X``
        The values, dense.
    ``obs``
        The sheet's columns.
    ``var["symbol"]``
        Gene symbols, if the table has them beside its identifiers.
    ``uns["unit"]``
        The unit, if the caller or the format declares one.
    ``uns["notes"]``
        Sentences on what was read, summed and left out.
    """
    for option, value, allowed in (("unit", unit, get_args(Unit)), ("strand", strand, STRANDS)):
        if value is not None and value not in allowed:
            raise InputError(f"`{option}` must be one of {examples(allowed)}, not {value!r}.")
    path, notes = Path(path).expanduser(), Notes()
    sheet = None if samples is None else load_sheet(samples, decimal, notes)
    options = Options(unit, strand, decimal, listed=set() if sheet is None else set(sheet.index))

    if is_scverse(path):
        expression, obs = _read_stored(path, unit, notes)
        refuse_transposed(options.listed, obs.index, expression.values.index)
    else:
        if path.is_dir():
            sheet_file = Path(samples).expanduser() if isinstance(samples, str | PathLike) else None
            expression = read_folder(path, sheet_file, options, notes)
        else:
            expression = read_expression(path, options, notes)
        obs = pd.DataFrame(index=expression.values.columns)
    values = expression.values
    if sheet is not None:
        joined = join_sheet(sheet, values.columns, notes)
        if (replaced := obs.columns.intersection(joined.columns)).size:
            notes.append(f"The sheet replaces the columns {examples(replaced)} of {path.name}.")
        obs = pd.concat([obs.drop(columns=replaced), joined], axis=1)

    _check_values(values, path)
    _report_dates(values.index, notes)
    if (repeated := values.index[values.index.duplicated()].unique()).size:
        notes.warn(
            f"Summed the rows of gene names that occur more than once ({len(repeated):,}): {examples(repeated, 10)}."
        )
        values = values.groupby(level=0, sort=False).sum()
    size = f"{values.shape[1]:,} sample{'s' * (values.shape[1] > 1)} and {len(values):,} genes"
    read = f"Read {size} from {path.absolute().name}, as {expression.layout}."
    return AnnData(
        np.array(values.to_numpy().T, dtype=np.float64, order="C"),
        obs=obs,
        var=expression.var[~expression.var.index.duplicated()].copy(),
        uns={"notes": [read, *dict.fromkeys(notes)]} | ({"unit": expression.unit} if expression.unit else {}),
    )


def _read_stored(path: Path, unit: str | None, notes: Notes) -> tuple[Expression, pd.DataFrame]:
    stored = read_cells(path, backed="auto")
    if not isinstance(stored, AnnData) or stored.X is None:
        raise InputError(f"{path.name} has no single matrix `X`. Save an h5ad with the bulk samples' values in `X`.")
    if stored.n_obs * stored.n_vars > MAX_VALUES:
        raise InputError(
            f"{path.name} has {stored.n_obs:,} rows and {stored.n_vars:,} genes, above the limit of {MAX_VALUES:,} "
            "values for bulk. Check that it is not the single-cell reference, or keep fewer samples."
        )
    if (repeated := stored.obs_names[stored.obs_names.duplicated()].unique()).size:
        raise InputError(f"{path.name} has several samples named {examples(repeated)}. Give each its own name.")
    declared = str(stored.uns.get("unit", "")).lower()
    if declared in get_args(Unit):
        if unit not in (None, declared):
            raise InputError(
                f"{path.name} says that it holds {declared}, not {unit}. Leave the unit out, or correct `uns['unit']`."
            )
        unit = declared
    if summaries := list(filter(SUMMARY_ROW.fullmatch, stored.var_names)):
        notes.append(f"Left out summaries that are not genes: {examples(summaries, 10)}.")
    require_memory(24 * stored.n_obs * stored.n_vars, f"Reading {path.name}", "Keep fewer samples.")
    matrix, kept = stored.X[:], ~stored.var_names.isin(summaries)
    matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
    values = pd.DataFrame(np.asarray(matrix[:, kept], dtype=np.float64).T, stored.var_names[kept], stored.obs_names)
    return Expression(values, stored.var[kept], "AnnData", unit), stored.obs


def _check_values(values: pd.DataFrame, path: Path) -> None:
    matrix = values.to_numpy()
    for wrong, what, remedy in (
        (~np.isfinite(matrix), "missing (NaN) or infinite", "Fill them in, or remove those genes or samples."),
        (matrix < 0, "negative", "Give counts, TPM or CPM that are not logged, scaled or batch-corrected."),
    ):
        if wrong.any():
            gene, sample = np.unravel_index(wrong.argmax(), wrong.shape)
            raise InputError(
                f"{path.name} has {what} values ({wrong.sum():,} in all), such as {matrix[gene, sample]:g} for the "
                f"gene {values.index[gene]!r} in the sample {values.columns[sample]!r}. {remedy}"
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
