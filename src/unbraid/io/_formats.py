"""One file of expression values, in the layout of the program that wrote it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from unbraid._core._checks import InputError, examples
from unbraid.io._grid import Grid, clean, read_grid
from unbraid.io._join import refuse_transposed
from unbraid.io._names import (
    ANNOTATION_HEADINGS,
    CHROMOSOME_HEADINGS,
    DOUBTFUL_HEADINGS,
    GENE_HEADINGS,
    POSITION_HEADINGS,
    SUMMARY_ROW,
    SYMBOL_HEADINGS,
    sample_of_file,
)
from unbraid.io._notes import Notes
from unbraid.io._numbers import DecimalMark, is_missing, is_number
from unbraid.io._table import Table, fold, split_header, without_header

Unit = Literal["counts", "tpm", "cpm"]
Strand = Literal["unstranded", "forward", "reverse"]

# In the order of STAR's columns.
STRANDS = ("unstranded", "forward", "reverse")
# The folded heading of each unit's column, for programs that write several measures of one sample.
_QUANTIFIERS = {
    "salmon": {"counts": "numreads", "tpm": "tpm"},
    "kallisto": {"counts": "estcounts", "tpm": "tpm"},
    "RSEM": {"counts": "expectedcount", "tpm": "tpm"},
    "GDC": {"counts": "unstranded", "tpm": "tpmunstranded"},
}
_MEASURE = re.compile(r"(?<![a-z])(count|tpm|cpm|fpkm|rpkm)s?(?![a-z])")


@dataclass(frozen=True)
class Options:
    """What the caller of `read_bulk` said about the files."""

    unit: Unit | None
    strand: Strand | None
    decimal: DecimalMark | None
    listed: Collection[str]  # The sheet's names, which are samples whatever they look like.


@dataclass(frozen=True)
class Expression:
    """Values as genes × samples, with a row of `var` for each row of `values`."""

    values: pd.DataFrame
    var: pd.DataFrame
    layout: str
    unit: str | None


def read_expression(path: Path, options: Options, notes: Notes) -> Expression:
    """Read one file of one or more samples."""
    grid = read_grid(path, notes)
    opening = str(grid.cells.iloc[0, 0])
    is_gct = opening in ("#1.2", "#1.3")
    table = _gct(grid) if is_gct else split_header(grid, GENE_HEADINGS, notes)
    refuse_transposed(options.listed, table.headings.values(), table.body.iloc[:, 0])
    if _lacks_header(table, options.listed):
        table = without_header(table)
    genes = _gene_column(table)
    summaries = set(filter(SUMMARY_ROW.fullmatch, table.body[genes]))
    table = _gene_rows(table, genes, summaries, notes)

    unit: str | None = options.unit
    program = next((p for p, units in _QUANTIFIERS.items() if len(table.find(units.values())) == 2), None)
    if program:
        unit = _offered_unit(unit, _QUANTIFIERS[program], program, table)
        columns = table.find({_QUANTIFIERS[program][unit]})
        layout = f"{program} output, column {table.headings[columns[0]]!r}"
        if program in ("salmon", "kallisto") and ".genes." not in path.name:
            notes.append(f"The rows of {program} output are transcripts, which a gene table can sum by gene.")
    elif "N_unmapped" in summaries and len(table.headings) == 4 and not any(table.headings.values()):
        unit = _offered_unit(unit, ["counts"], "STAR", table)
        strand = options.strand or _strand(table.numbers([2, 3, 4], options.decimal))
        columns, layout = [2 + STRANDS.index(strand)], f"STAR output, {strand} counts"
    else:
        columns, layout = _sample_columns(table, genes, options.listed, notes), "GCT" if is_gct else "a table"
        if opening.startswith("# Program:featureCounts"):
            layout = "featureCounts output"
        elif "__no_feature" in summaries:
            layout = "HTSeq output"

    heading = table.headings[columns[0]]
    if len(columns) == 1 and (program or not heading or _MEASURE.fullmatch(fold(heading))):
        samples = pd.Index([clean(sample_of_file(str(path.absolute())))])
    else:
        samples = table.column_names(columns, "sample")
    values = table.numbers(columns, options.decimal)
    # These layouts often outlive a normalisation, so they vouch for whole numbers only.
    if layout in ("featureCounts output", "HTSeq output") and not (values % 1).any():
        unit = unit or "counts"

    var = pd.DataFrame(index=pd.Index(table.body[genes].tolist()))
    if symbols := [column for column in table.find(SYMBOL_HEADINGS) if column not in (genes, *columns)]:
        var["symbol"] = pd.Categorical([None if is_missing(cell) else cell for cell in table.body[symbols[0]]])
    return Expression(pd.DataFrame(values, var.index, samples), var, layout, unit)


def _gct(grid: Grid) -> Table:
    """Cut the table out by the sizes on line 2: genes, samples and, in 1.3, annotation columns and rows."""
    cells = grid.cells.fillna("")
    sizes = [int(size) for size in cells.iloc[1:2].to_numpy().ravel() if size.isdecimal()]
    n_genes, n_samples, n_columns, n_rows = [*sizes, 1, 0][:4] if len(sizes) >= 2 else (-1, -1, 0, 0)
    cells = cells.loc[:, (cells.iloc[2:] != "").any()]  # Line 2 may be wider than the table.
    body = cells.iloc[3 + n_rows :]
    if body.shape != (n_genes, 1 + n_columns + n_samples):
        raise InputError(
            f"{grid.path.name}: the numbers of genes and samples on line 2 do not fit the table below. If the file "
            "was cut short, fetch it again. If you edited it, correct that line."
        )
    headings = cells.iloc[2].to_dict()
    for column in cells.columns[1 : 1 + n_columns]:
        if fold(headings[column]) not in ANNOTATION_HEADINGS:
            del headings[column]
    return Table(grid, headings, body[list(headings)])


def _lacks_header(table: Table, listed: Collection[str]) -> bool:
    """Whether the first row is a gene's values, and not samples that are named by numbers."""
    corner, *rest = table.headings.values()
    over_numbers = [heading for heading, cell in zip(rest, table.body.iloc[0, 1:], strict=True) if is_number(cell)]
    given = [heading for heading in over_numbers if not is_missing(heading)]
    if not corner or table.find(GENE_HEADINGS) or not given or not all(map(is_number, given)):
        return False
    if len(set(given)) == len(given) and all(heading in listed for heading in given):
        return False
    if len(over_numbers) == 1 or SUMMARY_ROW.fullmatch(corner):
        return True
    raise InputError(
        f"{table.name} starts with {examples([corner, *rest])}, which looks like a gene and its values. Add a header "
        "row with the samples' names. If those numbers are the names, head the first column 'gene'."
    )


def _gene_column(table: Table) -> int:
    column = table.key_column(GENE_HEADINGS)
    if table.numbers_the_rows(column) and (table.body[column].map(int).diff().dropna() == 1).all():
        column = table.other_columns(column)[0]
    heading = table.headings[column]
    if heading and fold(heading) not in GENE_HEADINGS and all(map(is_number, table.body[column])):
        raise InputError(
            f"{table.name}: the column {heading!r} holds numbers where gene names should be. Put the genes in the "
            "first column. If those numbers are gene identifiers, head the column 'gene'."
        )
    return column


def _gene_rows(table: Table, genes: int, summaries: set[str], notes: Notes) -> Table:
    names = table.body[genes]
    if summaries:
        notes.append(f"Left out rows that are summaries and not genes: {examples(sorted(summaries), 10)}.")
    if (nameless := names.index[names == ""]).size:
        notes.warn(
            f"Left out rows of {table.name} that have no gene name: {len(nameless):,}, the first on line {nameless[0]}."
        )
    body = table.body[~names.isin([*summaries, ""])]
    if body.empty:
        raise InputError(f"{table.name} names no genes. Put their names in the first column.")
    return replace(table, body=body)


def _sample_columns(table: Table, genes: int, listed: Collection[str], notes: Notes) -> list[int]:
    """Tell the samples from the columns that describe genes."""
    columns = table.other_columns(genes)
    known = [column for column in table.find(ANNOTATION_HEADINGS) if table.headings[column] not in listed]
    doubtful = DOUBTFUL_HEADINGS if table.find(CHROMOSOME_HEADINGS) else DOUBTFUL_HEADINGS | POSITION_HEADINGS
    if left_out := [table.headings[column] for column in columns if column in known]:
        sentence = f"Left out columns that describe genes and are not samples: {examples(left_out, 20)}."
        if any(fold(heading) in doubtful for heading in left_out):
            notes.warn(f"{sentence} If one is a sample, list it in the sample sheet or rename it.")
        else:
            notes.append(sentence)
    samples = table.without_text([column for column in columns if column not in known], notes)
    measures = {m[1]: table.headings[c] for c in samples if (m := _MEASURE.search(table.headings[c].lower()))}
    if len(measures) > 1:
        raise InputError(
            f"{table.name} has columns in different units, such as {examples(measures.values())}. "
            "Keep one column for each sample: the counts, if there are any."
        )
    return samples


def _offered_unit(unit: str | None, offered: Collection[str], program: str, table: Table) -> str:
    if unit is not None and unit not in offered:
        raise InputError(
            f"{table.name} is {program} output, which has no {unit}. Set the unit to {' or '.join(offered)}."
        )
    return unit or "counts"


def _strand(counts: np.ndarray) -> str:
    """Infer the library's kind from STAR's three columns: a stranded one has most reads on one strand."""
    _, forward, reverse = counts.sum(axis=0)
    return "forward" if forward > 4 * reverse else "reverse" if reverse > 4 * forward else "unstranded"
