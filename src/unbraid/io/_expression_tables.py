"""One file of expression values, in the layout of the program that wrote it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._limits import require_bulk_size, require_memory
from unbraid.io._grid import Grid, Rows, clean, read_grid
from unbraid.io._join import refuse_transposed
from unbraid.io._names import (
    ANNOTATION_ENDING,
    ANNOTATION_HEADINGS,
    CHROMOSOME_HEADINGS,
    DOUBTFUL_HEADINGS,
    GENE_HEADINGS,
    POSITION_HEADINGS,
    ROW_HEADINGS,
    SUMMARY_ROW,
    SYMBOL_HEADINGS,
    fold,
    sample_of_file,
)
from unbraid.io._notes import Notes, repeats_allowed
from unbraid.io._numbers import DecimalMark, is_missing, is_number
from unbraid.io._table import Table, filled, split_header, without_header
from unbraid.io._text import USE_H5AD

Unit = Literal["counts", "tpm", "cpm", "fpkm", "array"]
Strand = Literal["unstranded", "forward", "reverse"]

# In the order of STAR's columns.
STRANDS = ("unstranded", "forward", "reverse")
_STRAND_HEADINGS = ("unstranded", "strandedfirst", "strandedsecond")
# For programs that write several measures of one sample, the folded heading of each. The first two tell the program.
_QUANTIFIERS = {
    "salmon": {"counts": "numreads", "tpm": "tpm"},
    "kallisto": {"counts": "estcounts", "tpm": "tpm"},
    "RSEM": {"counts": "expectedcount", "tpm": "tpm", "fpkm": "fpkm"},
    "GDC": {"counts": "unstranded", "tpm": "tpmunstranded", "fpkm": "fpkmunstranded"},
    "TCGA's RSEM": {"counts": "rawcount", "tpm": "scaledestimate"},
    "StringTie": {"tpm": "tpm", "fpkm": "fpkm"},
}
_MEASURE = re.compile(r"(?<![a-z])(count|tpm|cpm|fpkm|rpkm)s?(?![a-z])")
_ALIGNMENTS = (".bam", ".sam", ".cram")


@dataclass(frozen=True)
class Options:
    """What the caller of `read_bulk` said about the files."""

    unit: Unit | None = None
    strand: Strand | None = None
    decimal: DecimalMark | None = None
    listed: Collection[str] = ()  # The sheet's names, which are samples whatever they look like.
    limited: bool = False  # Whether the samples are one study, whose size has a limit.
    repeats: bool = False  # Whether columns may share a heading, as the cells of one type do.


@dataclass(frozen=True)
class Expression:
    """Values as samples × genes, and likewise the lengths of transcripts."""

    values: np.ndarray
    samples: pd.Index
    var: pd.DataFrame
    layout: str
    unit: str | None
    lengths: np.ndarray | None = None

    def to_anndata(self) -> AnnData:
        """Wrap the values, without a copy."""
        with repeats_allowed():
            return AnnData(
                self.values,
                pd.DataFrame(index=self.samples),
                self.var,
                uns={"unit": self.unit} if self.unit else {},
                layers={} if self.lengths is None else {"effective_length": self.lengths},
            )


def read_expression(path: Path, options: Options, notes: Notes) -> Expression:
    """Read one file of one or more samples."""
    return expression_of_grid(read_grid(path, notes, whole=False), options, notes)


def expression_of_grid(grid: Grid, options: Options, notes: Notes) -> Expression:
    """Find the genes, the samples and their values among the cells of a file."""
    path = grid.path
    opening = str(grid.cells.iloc[0, 0])
    table, n_declared = _gct(grid) if opening in ("#1.2", "#1.3") else (split_header(grid, GENE_HEADINGS, notes), None)
    if table.find({"md5", "md5sum"}):
        raise InputError(f"{path.name} is a manifest of files. Give the folder that holds those files.")
    refuse_transposed(options.listed, table.headings.values(), table.body.iloc[:, 0])
    if _lacks_header(table, options.listed):
        table = without_header(table)
    genes = _gene_column(table)
    summaries = set(filter(SUMMARY_ROW.fullmatch, table.body[genes]))
    n_rows, table = len(table.body), _gene_rows(table, genes, notes)

    program, columns, layout, unit = _program_column(table, summaries, options)
    if not program:
        columns = _sample_columns(table, genes, opening, options.listed, notes)
        if opening.startswith("# Program:featureCounts"):
            layout = "featureCounts output"
        elif "__no_feature" in summaries:
            layout = "HTSeq output"
        elif n_declared is not None:
            layout = "GCT"
    if options.limited:
        require_bulk_size(len(columns), 0)
    heading = table.headings[columns[0]]
    if len(columns) == 1 and (program or not heading or _MEASURE.fullmatch(fold(heading))):
        samples = pd.Index([clean(sample_of_file(str(path.absolute())))])
    elif options.repeats and all(table.headings[column] for column in columns):
        samples = pd.Index([table.headings[column] for column in columns])
    else:
        samples = table.column_names(columns, "sample")

    symbols = table.find(SYMBOL_HEADINGS) or (table.find({"description"}) if layout == "GCT" else [])
    symbols = [column for column in symbols if column not in (genes, *columns)][:1]
    lengths = table.find({"effectivelength", "efflength"}) if program and unit == "counts" else []
    if lengths and (".genes." in path.name or table.find({"geneid"})):
        lengths = []
    names, values, n_later = _read_rows(table, [genes, *symbols], columns + lengths, options.decimal, notes)
    if n_declared not in (None, n_rows + n_later):
        raise _wrong_gct_size(path)
    if lengths:
        notes.append(f"The rows of {program} output are transcripts, which a gene table can sum by gene.")
    if not program:
        unit = _table_unit(unit, layout, [path.name, *samples], values, table)

    var = pd.DataFrame(index=pd.Index(names[genes].tolist()))
    # A GCT's descriptions are symbols in GTEx, and prose elsewhere.
    if symbols and not (layout == "GCT" and names[symbols[0]].str.contains(" ").any()):
        var["symbol"] = pd.Categorical([None if is_missing(cell) else cell for cell in names[symbols[0]]])
    return Expression(values[: len(columns)], samples, var, layout, unit, values[-1:] if lengths else None)


def _program_column(table: Table, summaries: set[str], options: Options) -> tuple[str, list[int], str, str | None]:
    """Choose the one column to read from the output of a program that writes several for a sample."""
    program = next((p for p, units in _QUANTIFIERS.items() if len(table.find([*units.values()][:2])) == 2), "")
    offered = {unit: table.find({heading}) for unit, heading in _QUANTIFIERS.get(program, {}).items()}
    strands = table.find(_STRAND_HEADINGS)
    if "N_unmapped" in summaries and len(table.headings) == 4 and not any(table.headings.values()):
        program, strands = "STAR", [2, 3, 4]
    elif len(strands) == len(STRANDS):
        program = "GDC"
    applies = len(strands) == len(STRANDS) and (options.unit in (None, "counts") or options.strand == "unstranded")
    if options.strand and not applies:
        raise InputError(f"`strand` picks a column of STAR's or GDC's counts, not of {table.name}. Leave it out.")
    if not program:
        return "", [], "a table", options.unit
    if len(strands) == len(STRANDS):
        strand = options.strand or ("unstranded" if program == "GDC" else _strand(table.numbers(strands, None)))
        offered["counts"] = [strands[STRANDS.index(strand)]]
    units = [unit for unit, columns in offered.items() if columns]
    if (unit := options.unit or units[0]) not in units:
        raise InputError(
            f"{table.name} is {program} output, which has no {unit}. Set the unit to {' or '.join(units)}."
        )
    column = f"{strand} counts" if program == "STAR" else f"column {table.headings[offered[unit][0]]!r}"
    return program, offered[unit][:1], f"{program} output, {column}", unit


def _read_rows(
    table: Table, text: list[int], columns: list[int], decimal: DecimalMark | None, notes: Notes
) -> tuple[pd.DataFrame, np.ndarray, int]:
    """Read the genes' columns of text, their values as columns × genes, and the number of rows after `table`."""
    values, decimal = table.numbers_and_mark(columns, decimal)
    names, blocks, n_rows = [table.body[text]], [values], 0
    for block in table.grid.rest:
        require_memory(sum(part.nbytes for part in blocks), f"Reading {table.name}", USE_H5AD)
        n_rows += len(block)
        if (plain := _plain_rows(block, max(table.headings), text, columns, decimal)) is None:
            more = _gene_rows(table.continued(block), text[0], notes, may_be_empty=True)
            values, decimal = more.numbers_and_mark(columns, decimal)
            plain = more.body[text], values
        names.append(plain[0])
        blocks.append(plain[1])
    whole = np.empty((len(columns), sum(map(len, blocks))))
    return pd.concat(names), np.concatenate([part.T for part in blocks], axis=1, out=whole), n_rows


def _plain_rows(
    block: Rows, width: int, text: list[int], columns: list[int], decimal: DecimalMark | None
) -> tuple[pd.DataFrame, np.ndarray] | None:
    """Read full rows of genes and plain numbers, which need none of the slow care that explains other cells."""
    if any(len(row) < width or any(row[width:]) for row in block.values()):
        return None
    names = pd.DataFrame([[clean(row[c - 1]) for c in text] for row in block.values()], columns=text, dtype=object)
    if any(not name or SUMMARY_ROW.fullmatch(name) for name in names[text[0]]):
        return None
    pick, values = itemgetter(*(column - 1 for column in columns)), np.empty((len(block), len(columns)))
    for position, cells in enumerate(map(pick, block.values())):
        if decimal != "." and "." in "".join(cells):
            return None
        try:
            values[position] = cells
        except ValueError:
            return None
    return (names, values) if np.isfinite(values).all() else None


def _table_unit(unit: str | None, layout: str, names: list[str], values: np.ndarray, table: Table) -> str | None:
    """Return the declared unit, or the one that the layout, the file's name or the headings give."""
    # These layouts often outlive a normalisation, so they vouch for whole numbers only.
    if layout in ("featureCounts output", "HTSeq output") and _are_whole(values):
        if unit not in (None, "counts"):
            raise InputError(f"{table.name} is {layout}, which holds counts and not {unit}. Leave the unit out.")
        return "counts"
    return unit or unit_in_names(names, values)


def unit_in_names(names: list[str], values: np.ndarray) -> str | None:
    """Return "tpm" or "fpkm" if the names of the file and its samples say so, and the values have decimals."""
    named = {word.replace("rpkm", "fpkm") for name in names for word in _MEASURE.findall(name.lower())}
    return named.pop() if named in ({"fpkm"}, {"tpm"}) and not _are_whole(values) else None


def _are_whole(values: np.ndarray) -> bool:
    return not any((row % 1).any() for row in values)


def _gct(grid: Grid) -> tuple[Table, int]:
    """Cut the table out by the sizes on line 2: genes, samples and, in 1.3, annotation columns and rows."""
    cells = filled(grid.cells)
    sizes = [int(size) for size in cells.iloc[1:2].to_numpy().ravel() if size.isdecimal()]
    n_genes, n_samples, n_columns, n_rows = [*sizes, 1, 0][:4] if len(sizes) >= 2 else (-1, -1, 0, 0)
    cells = cells.loc[:, (cells.iloc[2:] != "").any()]  # Line 2 may be wider than the table.
    body = cells.iloc[3 + n_rows :]
    if not body.empty and sizes[2:] == [] and fold(cells.iloc[2, 1]) == "name":  # Row numbers before the names.
        n_columns = 2
    if body.empty or body.shape[1] != 1 + n_columns + n_samples:
        raise _wrong_gct_size(grid.path)
    headings = cells.iloc[2].to_dict()
    for column in cells.columns[1 : 1 + n_columns]:
        if fold(headings[column]) not in ANNOTATION_HEADINGS:
            del headings[column]
    return Table(grid, headings, body[list(headings)]), n_genes


def _wrong_gct_size(path: Path) -> InputError:
    return InputError(
        f"{path.name}: the numbers of genes and samples on line 2 do not fit the table below. If the file "
        "was cut short, fetch it again. If you edited it, correct that line."
    )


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
    top = table.body.iloc[0].to_dict()
    beside = [other for other in table.other_columns(column) if not is_number(top[other])]
    named = [other for other in table.find(GENE_HEADINGS) if other in beside]
    if column + 1 in beside and fold(table.headings[column + 1]) not in ANNOTATION_HEADINGS:
        named += [] if any(map(is_number, table.body[column + 1])) else [column + 1]
    # R keeps the row numbers of a table that was filtered or sorted.
    if named and fold(table.headings[column]) in ("id", "") and all(map(str.isdecimal, table.body[column])):
        column = named[0]
    elif table.counts_up(column) and (beside or not table.headings[column]):
        column = (beside or table.other_columns(column))[0]
    elif table.counts_up(column) and fold(table.headings[column]) in ROW_HEADINGS:
        raise InputError(f"{table.name} has row numbers where gene names should be. Put the genes in the first column.")
    heading = table.headings[column]
    if heading and fold(heading) not in GENE_HEADINGS and all(map(is_number, table.body[column])):
        raise InputError(
            f"{table.name}: the column {heading!r} holds numbers where gene names should be. Put the genes in the "
            "first column. If those numbers are gene identifiers, head the column 'gene'."
        )
    return column


def _gene_rows(table: Table, genes: int, notes: Notes, *, may_be_empty: bool = False) -> Table:
    names = table.body[genes]
    if summaries := sorted(set(filter(SUMMARY_ROW.fullmatch, names))):
        notes.append(f"Left out rows that are summaries and not genes: {examples(summaries, 10)}.")
    if (nameless := names.index[names == ""]).size:
        notes.warn(
            f"Left out rows of {table.name} that have no gene name: {len(nameless):,}, the first on line {nameless[0]}."
        )
    body = table.body[~names.isin([*summaries, ""])]
    if body.empty and not may_be_empty:
        raise InputError(f"{table.name} names no genes. Put their names in the first column.")
    return replace(table, body=body)


def _sample_columns(table: Table, genes: int, opening: str, listed: Collection[str], notes: Notes) -> list[int]:
    """Tell the samples from the columns that describe genes."""
    columns = table.other_columns(genes)
    described = table.find(ANNOTATION_HEADINGS) + _attributes(table, opening)
    described += [column for column in columns if ANNOTATION_ENDING.search(fold(table.headings[column]))]
    numbering = table.find(ROW_HEADINGS)
    if len(table.body) >= 50 and len(columns) > 1:  # A few counts may rise by one by chance, and fifty do not.
        numbering = table.body.columns[table.body.iloc[49].isin(["49", "50"])].tolist()
    described += filter(table.counts_up, numbering)
    described += [column for column in table.find(ROW_HEADINGS) if column < genes]
    known = {column for column in described if table.headings[column] not in listed}
    doubtful = DOUBTFUL_HEADINGS if table.find(CHROMOSOME_HEADINGS) else DOUBTFUL_HEADINGS | POSITION_HEADINGS
    if left_out := [table.headings[column] for column in columns if column in known]:
        sentence = f"Left out columns that describe genes and are not samples: {examples(left_out, 20)}."
        guessed = filter(ANNOTATION_ENDING.search, set(map(fold, left_out)) - ANNOTATION_HEADINGS)
        if any(guessed) or any(fold(heading) in doubtful for heading in left_out):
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


def _attributes(table: Table, opening: str) -> list[int]:
    """Find featureCounts' extra attributes: those that its command names, and all before its alignment files."""
    named = re.search(r'--extraAttributes"? "?([\w,]+)', opening)
    files = [column for column, heading in table.headings.items() if heading.lower().endswith(_ALIGNMENTS)]
    before = [column for column in table.headings if column < files[0]] if files and table.find({"strand"}) else []
    return before + (table.find(set(map(fold, named[1].split(",")))) if named else [])


def _strand(counts: np.ndarray) -> str:
    """Infer the library's kind from STAR's three columns: a stranded one has most reads on one strand."""
    _, forward, reverse = counts.sum(axis=0)
    return "forward" if forward > 4 * reverse else "reverse" if reverse > 4 * forward else "unstranded"
