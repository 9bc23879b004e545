"""Small tables that go with the data: measured fractions, cell sizes and gene identifiers."""

import csv
import re
from collections import defaultdict
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples, without_rounding_errors
from unbraid.io._grid import clean, read_grid
from unbraid.io._names import (
    GENE_HEADINGS,
    SAMPLE_HEADINGS,
    SUMMARY_ROW,
    SYMBOL_HEADINGS,
    TRANSCRIPT_HEADINGS,
    TYPE_HEADINGS,
    fold,
)
from unbraid.io._notes import Notes
from unbraid.io._numbers import DecimalMark, is_missing, is_number
from unbraid.io._table import Table, filled, split_header, without_header
from unbraid.io._text import read_lines

_SET_HEADINGS = frozenset({"source", "geneset", "gsname", "pathway", "term", "genageid"})
_MEMBER_HEADINGS = frozenset({"target", "gene", "genesymbol", "symbol"})
_IDENTIFIER_HEADINGS = GENE_HEADINGS | TRANSCRIPT_HEADINGS
_ALIAS = re.compile(r"(alias(es)?|synonyms?|prev(ious)?|old)(symbols?|names?)?")
_FIT = re.compile(r"pvalue|correlation|rmse|total|sum|absolutescore.*")


def read_fractions(path: str | PathLike[str], *, decimal: DecimalMark | None = None) -> pd.DataFrame:
    r"""Read measured cell-type fractions, such as those from flow cytometry.

    Parameters
    ----------
    path
        A table of samples by cell types, in fractions or per cent. They need not sum to a whole. Types may be the
        rows if that column is headed ``cell_type``, or if only the columns sum to a whole.
    decimal
        The decimal mark, for a table whose numbers leave it open.

    Returns
    -------
    Samples × cell types, from 0 to 1, with NaN for blanks.

    Examples
    --------
    >>> _ = Path("flow.csv").write_text("sample,T cells,B cells\na,62.5,12\nb,55,")
    >>> ub.io.read_fractions("flow.csv")
       T cells  B cells
    a    0.625     0.12
    b    0.550      NaN
    """
    table = _read(path, SAMPLE_HEADINGS | TYPE_HEADINGS)
    table = replace(table, grid=replace(table.grid, points_are_decimal=True))  # No proportion is in the thousands.
    key = table.key_column(SAMPLE_HEADINGS)
    samples_in_rows = fold(table.headings[key]) in SAMPLE_HEADINGS
    columns = [column for column in table.other_columns(key) if not _FIT.fullmatch(fold(table.headings[column]))]
    columns = table.without_text(columns, Notes())
    rows, headings = table.names(key, "sample"), table.column_names(columns, "cell type")
    if any(is_number(name.rstrip("% ")) and not name.isdecimal() for name in headings):
        raise InputError(f"{table.name} starts with numbers. Add a header row that names the cell types.")
    cells = table.body[columns]
    if signed := all(cell.endswith("%") or cell == "0" or is_missing(cell) for cell in cells.to_numpy().flat):
        table = replace(table, body=cells.map(lambda cell: cell.rstrip("% ")))
    values = table.numbers(columns, decimal, blanks=True)
    values = without_rounding_errors(values)
    _refuse(table, columns, values < 0, "is negative. Fractions run from 0 to 1; leave unknown ones blank.")
    # In per cent, most samples have a value above 1, whether they are the rows or the columns.
    by_row, by_column = (values > 1).any(axis=1), (values > 1).any(axis=0)
    # Excel shows 0.6 as 60%, and keeps 0.6.
    headed = any(names.str.contains("%").all() for names in (rows, headings)) and not any(_whole(values))
    rows, headings = (
        names.str.replace(r"^% *| *[(\[]?%[)\]]?$", "", regex=True) if names.str.contains("%").all() else names
        for names in (rows, headings)
    )
    in_columns = by_column.all() and ((by_row.sum() > 1 and not samples_in_rows) or _whole(values / 100)[0])
    if signed or headed or by_row.mean() > 0.5 or in_columns:
        _refuse(table, columns, values > 100, "is above 100. Give fractions or per cent, not numbers of cells.")
        values = values / 100
    _refuse(table, columns, values > 1, "is above 1, unlike most values. Give all as fractions, or all with '%'.")
    fractions = pd.DataFrame(values, rows, headings)
    if samples_in_rows:
        return fractions
    columns_whole, rows_whole = _whole(values)
    return (
        fractions.T if fold(table.headings[key]) in TYPE_HEADINGS or (columns_whole and not rows_whole) else fractions
    )


def _whole(fractions: np.ndarray) -> list[bool]:
    """Whether the columns, and whether the rows, sum to 1."""
    return [np.allclose(np.nansum(fractions, axis=axis), 1, atol=0.02) for axis in (0, 1)]


def read_cell_sizes(path: str | PathLike[str], *, decimal: DecimalMark | None = None) -> pd.Series:
    r"""Read how much RNA a cell of each type holds.

    Parameters
    ----------
    path
        A table of two columns, with or without a header: the cell type, and its size in any one unit.
    decimal
        The decimal mark, for a table whose numbers leave it open.

    Returns
    -------
    Positive sizes, indexed by cell type.

    Examples
    --------
    >>> _ = Path("sizes.csv").write_text("Monocytes,1.4\nT cells,0.4")
    >>> ub.io.read_cell_sizes("sizes.csv").to_dict()
    {'Monocytes': 1.4, 'T cells': 0.4}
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
    r"""Read a table from one kind of identifier to another, such as Ensembl ID to symbol or transcript to gene.

    Parameters
    ----------
    path
        A table of two or more columns, with or without a header.
    source
        The heading of the identifiers to translate. By default, the first column, unless that
        holds symbols and a later one holds identifiers; without identifiers, a column of aliases.
    target
        The heading of their translations. By default, a column of gene symbols, or else the next column.

    Returns
    -------
    Translations, indexed by unique identifiers. An identifier with no translation is left out,
    and so, with a warning, is one with several.

    Examples
    --------
    >>> _ = Path("genes.csv").write_text("gene_id,symbol\nENSG00000170458,CD14")
    >>> ub.io.read_gene_table("genes.csv").to_dict()
    {'ENSG00000170458': 'CD14'}
    """
    table = _read(path, _IDENTIFIER_HEADINGS)
    # Identifiers have digits, and headings seldom do.
    first = "".join(table.headings.values())
    if not (source or target or table.find(_IDENTIFIER_HEADINGS)) and any(map(str.isdigit, first)):
        table = without_header(table)
    columns = list(table.headings)
    if len(columns) > 2 and table.numbers_the_rows(columns[0]) and any(table.headings.values()):
        del columns[0]
    symbols, identifiers = table.find(SYMBOL_HEADINGS), table.find(_IDENTIFIER_HEADINGS - SYMBOL_HEADINGS)
    if columns[0] in symbols and not target:
        columns = identifiers + columns
    aliases = [column for column in columns if _ALIAS.fullmatch(fold(table.headings[column]))]
    old = _headed(table, source) if source else aliases[0] if aliases and not identifiers else columns[0]
    new = _headed(table, target) if target else next(c for c in symbols + columns if c != old)
    # Transcripts are translated to genes, whichever column is first.
    to_transcripts = new in table.find(TRANSCRIPT_HEADINGS) or re.match(r"ENS[A-Z]*T\d", table.body[new].iloc[0])
    if to_transcripts and not (source or target):
        old, new = new, old
    pairs = table.body[[old, new]]
    if old in aliases:
        pairs = pd.DataFrame([(one, to) for all_, to in pairs.to_numpy() for one in re.split(" *[,;|] *", all_)])
    pairs = pairs[~pairs.map(lambda name: is_missing(name) or not name.strip("-")).any(axis=1)].drop_duplicates()
    mapping = pd.Series(pairs.iloc[:, 1].tolist(), pairs.iloc[:, 0].tolist(), name=table.headings[new] or None)
    if (ambiguous := mapping.index[mapping.index.duplicated()].unique()).size:
        Notes().warn(f"Left out identifiers that {table.name} translates in more than one way: {examples(ambiguous)}.")
    if len(mapping := mapping.drop(ambiguous)) == 0:
        raise InputError(
            f"{table.name} translates no identifier. Put the old ones first, and the new ones beside them."
        )
    return mapping


def read_sets(path: Path) -> dict[str, list[str]]:
    """Read gene sets from GMT, GenAge, or a table with a row for each gene of each set."""
    sets: dict[str, list[str]] = defaultdict(list)
    lines = [line for line in read_lines(path, Notes()) if line.strip()]
    words = {fold(word) for line in lines[:50] for word in re.split("[\t,;]", line)}
    if words & _MEMBER_HEADINGS and words & _SET_HEADINGS:
        table = _read(path, _MEMBER_HEADINGS | _SET_HEADINGS)
        names, genes = table.find(_SET_HEADINGS), table.find(_MEMBER_HEADINGS)
        if "genageid" in words:
            organisms = table.find({"organism"})
            table.body[names[0]] = "GenAge " + (table.body[organisms[0]] if organisms else "Homo sapiens")
        for name, gene in table.body[names[:1] + genes[:1]].to_numpy() if names and genes else ():
            sets[name].append(gene)
    if not sets and lines and ("\t" in lines[0] or ".gmt" in path.name.lower()):
        separator = "\t" if "\t" in lines[0] else max(",;", key=lines[0].count)
        for name, *rest in csv.reader(lines, delimiter=separator):
            sets[clean(name)] += map(clean, rest[1:])
    if not (found := {name: list(filter(None, genes)) for name, genes in sets.items() if name and any(genes)}):
        raise InputError(
            f"{path.name} is not GMT, whose lines hold a name, a description and genes, split by tabs. Nor is it "
            "GenAge, or a table with the columns 'gene_set' and 'gene'."
        )
    return found


def read_homologs(path: str | PathLike[str]) -> pd.DataFrame:
    """Read pairs of symbols of two species: two columns, or either of MGI's reports. A header is one more pair."""
    cells = filled(read_grid(Path(path).expanduser(), Notes()).cells)
    headings = {fold(heading): column for column, heading in cells.iloc[0].items()}
    if {"symbol", "commonorganismname"} <= set(headings):  # A row for each gene, and a key for each family.
        family, symbol = cells.columns[0], headings["symbol"]
        genes = pd.DataFrame({"family": cells[family], "symbol": cells[symbol]}).iloc[1:]
        return genes.merge(genes, on="family").drop(columns="family")
    body = cells.tail(max(len(cells) - 1, 1))
    text = [column for column in cells if body[column].str.contains(r"^(?!ENS[A-Z]*G\d|\w+:\d).*[A-Za-z]").any()]
    if len(text) < 2:
        raise InputError(f"{Path(path).name} needs two columns of symbols, one for each species.")
    return cells[text[:2]]


def _read(path: str | PathLike[str], keys: frozenset[str]) -> Table:
    notes = Notes()
    table = split_header(read_grid(Path(path).expanduser(), notes), keys, notes)
    totals = table.body.iloc[:, 0].map(SUMMARY_ROW.fullmatch).notna()
    return table if totals.all() else replace(table, body=table.body[~totals])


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
