"""Small tables that go with the data: measured fractions, cell sizes and gene identifiers."""

from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from unbraid._core._checks import InputError, examples
from unbraid.io._grid import read_grid
from unbraid.io._names import GENE_HEADINGS, SAMPLE_HEADINGS, SYMBOL_HEADINGS, TRANSCRIPT_HEADINGS, TYPE_HEADINGS
from unbraid.io._notes import Notes
from unbraid.io._numbers import DecimalMark, is_missing, is_number
from unbraid.io._table import Table, fold, split_header, without_header

_IDENTIFIER_HEADINGS = GENE_HEADINGS | TRANSCRIPT_HEADINGS


def read_fractions(path: str | PathLike[str], *, decimal: DecimalMark | None = None) -> pd.DataFrame:
    """Read measured cell-type fractions, such as those from flow cytometry.

    Parameters
    ----------
    path
        A table with a row for each sample and a column for each cell type, of values from 0 to 1.
        Rows need not sum to one.
    decimal
        The decimal mark, for a table whose numbers leave it open.

    Returns
    -------
    Samples × cell types, with NaN for blanks.
    """
    table = _read(path, SAMPLE_HEADINGS)
    key = table.key_column(SAMPLE_HEADINGS)
    columns = table.without_text(table.other_columns(key), Notes())
    samples, types = table.names(key, "sample"), table.column_names(columns, "cell type")
    if any(is_number(name) and not name.isdecimal() for name in types):
        raise InputError(f"{table.name} starts with numbers. Add a header row that names the cell types.")
    values = table.numbers(columns, decimal, blanks=True)
    _refuse(table, columns, values < 0, "is negative. Fractions run from 0 to 1; leave unknown ones blank.")
    _refuse(table, columns, values > 1, "is above 1. Fractions run from 0 to 1; divide percentages by 100.")
    return pd.DataFrame(values, samples, types)


def read_cell_sizes(path: str | PathLike[str], *, decimal: DecimalMark | None = None) -> pd.Series:
    """Read how much RNA a cell of each type holds.

    Parameters
    ----------
    path
        A table of two columns, with or without a header: the cell type, and its size in any one unit.
    decimal
        The decimal mark, for a table whose numbers leave it open.

    Returns
    -------
    Positive sizes, indexed by cell type.
    """
    table = _read(path, TYPE_HEADINGS)
    if any(map(is_number, table.headings.values())) and not table.find(TYPE_HEADINGS) and all(table.headings.values()):
        table = without_header(table)
    key = table.key_column(TYPE_HEADINGS)
    columns = table.without_text(table.other_columns(key), Notes())
    if len(columns) != 1:
        raise InputError(
            f"{table.name} has {len(columns)} columns of numbers. Keep two columns: the cell type and its size."
        )
    types, values = table.names(key, "cell type"), table.numbers(columns, decimal)
    _refuse(table, columns, values <= 0, "is not positive. Give each type's RNA per cell, in any one unit.")
    return pd.Series(values[:, 0], types, name="size")


def read_gene_table(path: str | PathLike[str], *, source: str | None = None, target: str | None = None) -> pd.Series:
    """Read a table from one kind of identifier to another, such as Ensembl ID to symbol or transcript to gene.

    Parameters
    ----------
    path
        A table of two or more columns, with or without a header.
    source
        The heading of the identifiers to translate. By default, the first column, unless that
        holds symbols and a later one holds identifiers.
    target
        The heading of their translations. By default, a column of gene symbols, or else the next column.

    Returns
    -------
    Translations, indexed by unique identifiers. An identifier with no translation is left out,
    and so, with a warning, is one with several.
    """
    table = _read(path, _IDENTIFIER_HEADINGS)
    # Identifiers have digits, and headings seldom do.
    first = next(iter(table.headings.values()))
    if not (source or target or table.find(_IDENTIFIER_HEADINGS)) and any(map(str.isdigit, first)):
        table = without_header(table)
    columns = list(table.headings)
    if len(columns) > 2 and table.numbers_the_rows(columns[0]) and any(table.headings.values()):
        del columns[0]
    symbols, identifiers = table.find(SYMBOL_HEADINGS), table.find(_IDENTIFIER_HEADINGS - SYMBOL_HEADINGS)
    if columns[0] in symbols and not target:
        columns = identifiers + columns
    old = _headed(table, source) if source else columns[0]
    new = _headed(table, target) if target else next(c for c in symbols + columns if c != old)
    pairs = table.body.loc[~(table.body[old].map(is_missing) | table.body[new].map(is_missing))].drop_duplicates(
        [old, new]
    )
    mapping = pd.Series(pairs[new].tolist(), pairs[old].tolist(), name=table.headings[new] or None)
    if (ambiguous := mapping.index[mapping.index.duplicated()].unique()).size:
        Notes().warn(f"Left out identifiers that {table.name} translates in more than one way: {examples(ambiguous)}.")
    if len(mapping := mapping.drop(ambiguous)) == 0:
        raise InputError(
            f"{table.name} translates no identifier. Put the old ones first, and the new ones beside them."
        )
    return mapping


def _read(path: str | PathLike[str], keys: frozenset[str]) -> Table:
    notes = Notes()
    return split_header(read_grid(Path(path).expanduser(), notes), keys, notes)


def _headed(table: Table, heading: str) -> int:
    if not (columns := table.find({fold(heading)})):
        raise InputError(
            f"{table.name} has no column {heading!r}. Choose from {examples(table.headings.values(), 20)}."
        )
    return columns[0]


def _refuse(table: Table, columns: list[int], wrong: np.ndarray, why: str) -> None:
    if wrong.any():
        row, position = np.argwhere(wrong)[0]
        line, column = table.body.index[row], columns[position]
        raise InputError(f"{table.place(line, column)}: {table.body.at[line, column]} {why}")
