"""A text file or workbook as a grid of text cells."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from zipfile import is_zipfile

import pandas as pd

from unbraid._runtime._checks import InputError
from unbraid._runtime._limits import require_memory
from unbraid.io._names import is_r_file
from unbraid.io._notes import Notes
from unbraid.io._text import USE_H5AD, opening, read_lines
from unbraid.io._unread import refuse_unread
from unbraid.io._workbooks import WORKBOOKS, workbook_rows

BLOCK_CELLS = 1_000_000
_MIN_BLOCK_ROWS = 100
_BYTES_PER_CELL = 75  # At the peak of reading a table of counts.
_BYTES_PER_NUMBER = 16  # In its block, and in the whole matrix.
_NOT_TABLES = (".ods", ".numbers", ".zip", ".tar", ".bam", ".h5", ".h5ad", ".h5mu")

Rows = dict[int, list[str]]


@dataclass(frozen=True)
class Grid:
    """The cells of a file, without its empty rows and columns.

    Attributes
    ----------
    path
        The file.
    cells
        Text, labelled by the file's own line and column numbers. A field that a short line
        lacks is null, whereas an empty one is ``""``.
    points_are_decimal
        Whether the kind of file makes it unlikely that ``1.234`` means 1234.
    metadata
        GEO's lines that start with ``!Sample_``.
    dated
        For a workbook, the stored number of each cell that has the format of a date, by its text.
    rest
        The lines that follow `cells` in a large file, in blocks.
    """

    path: Path
    cells: pd.DataFrame
    points_are_decimal: bool
    metadata: list[list[str]] = field(default_factory=list)
    dated: dict[str, str] = field(default_factory=dict)
    rest: Iterable[Rows] = ()


def clean(text: str) -> str:
    """Remove what cannot be seen: outer, doubled and unusual spaces, zero-width marks, and how accents are stored."""
    return unicodedata.normalize("NFC", " ".join(text.split()).strip(" \0\ufeff\u200b"))


def read_grid(path: Path, notes: Notes, *, whole: bool = True) -> Grid:
    """Read delimited text, a workbook or a table of R's. Unless `whole`, leave most of a large file for later."""
    refuse_unread(path)
    if Path(path.name.lower().removesuffix(".gz")).suffix in _NOT_TABLES and path.is_file():
        raise InputError(f"{path.name} is not a kind of table that can be read. Unpack it, or save it as CSV or xlsx.")
    if is_r_file(path):
        from unbraid.io.r._contents import as_columns, read_contents, text_rows

        return grid_of_rows(path, text_rows(as_columns(read_contents(path, notes), path)), whole=whole)
    # Sequencing firms give the ending .xls to text and to workbooks alike.
    if path.suffix.lower() in WORKBOOKS or (path.suffix.lower() == ".xls" and is_zipfile(path)):
        dated: dict[str, str] = {}
        grid = grid_of_rows(path, _workbook(path, dated, notes), points_are_decimal=False)
        return replace(grid, dated=dated)
    lines = read_lines(path, notes, bytes_per_field=_BYTES_PER_NUMBER)
    top = list(islice(lines, 200))
    separator = _separator(top)
    numbered = _text_rows(chain(top, lines), separator, path)
    return grid_of_rows(path, numbered, whole=whole, points_are_decimal=separator not in ("\t", ";"))


def grid_of_rows(
    path: Path, numbered: Iterable[tuple[int, list[str]]], *, whole: bool = True, points_are_decimal: bool = True
) -> Grid:
    """Clean the numbered rows of a file. Unless `whole`, leave all but the first block of them for later."""
    metadata: list[list[str]] = []
    blocks = _blocks(numbered, metadata)
    rows: Rows = {}
    shared = cache(clean)  # Counts repeat, so equal cells share one string.
    for block in blocks:
        require_memory(_BYTES_PER_CELL * sum(map(len, block.values())), f"Reading {path.name}", USE_H5AD)
        rows |= {line: row for line, raw in block.items() if any(row := list(map(shared, raw)))}
        if not whole:
            break
    if not rows:
        raise InputError(f"{path.name} holds no table: it is empty, or has metadata only. Export the table again.")
    width = max(map(len, rows.values()))
    padded = [row if len(row) == width else [*row, *[None] * (width - len(row))] for row in rows.values()]
    cells = pd.DataFrame(padded, list(rows), pd.RangeIndex(1, width + 1), dtype=object)
    cells = cells.loc[:, cells.to_numpy().astype(bool).any(axis=0)]
    return Grid(path, cells, points_are_decimal, metadata, rest=blocks)


def _blocks(rows: Iterable[tuple[int, list[str]]], metadata: list[list[str]]) -> Iterator[Rows]:
    block: Rows = {}
    n_cells = 0
    for line, row in rows:
        # GEO marks its metadata with "!", and those lines are as wide as the table.
        if row and row[0].startswith("!Sample_"):
            metadata.append(list(map(clean, row)))
        elif any(map(str.strip, row)) and not row[0].startswith(("!", "```")):
            block[line], n_cells = row, n_cells + len(row)
            if n_cells >= BLOCK_CELLS and len(block) >= _MIN_BLOCK_ROWS:
                yield block
                block, n_cells = {}, 0
    if block:
        yield block


def _separator(top: list[str]) -> str:
    """Choose the separator that cuts the most lines into one number of fields."""
    lines = [line for line in top if line.strip() and not line.startswith("!Series_")]

    def regular_lines(separator: str) -> int:
        widths = Counter(len(next(csv.reader([line[:100_000]], delimiter=separator))) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    # Ties go to the first: commas also occur in numbers, and semicolons in annotations.
    best = max("\t;,|", key=regular_lines)
    # Titles and labels have spaces too, so a space must win clearly.
    return " " if regular_lines(" ") > 2 * regular_lines(best) + 2 or not regular_lines(best) else best


def _has_bare_quotes(line: str) -> bool:
    """GEO and GTEx do not escape the quotation marks within their fields, and a comment may have a lone one."""
    return line.startswith(("!", "# ")) or ('\t"' in line and bool(re.search(r'\t"[^"\t]+" *[^\s"]', line)))


def _text_rows(lines: Iterable[str], separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    # featureCounts lists every exon of a gene in one field.
    csv.field_size_limit(max(csv.field_size_limit(), 10**8))
    unquoted = (line.replace('"', "") if separator == "\t" and _has_bare_quotes(line) else line for line in lines)
    trimmed = (line.rstrip(" \n") + "\n" if line.endswith(" \n") else line for line in unquoted)
    reader = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path.name}, line {line}: a quotation mark is unmatched or misplaced. Remove it, or use xlsx."
        ) from error


def _workbook(path: Path, dated: dict[str, str], notes: Notes) -> Iterator[tuple[int, list[str]]]:
    """Give a workbook's rows one width, since a short row of text has a meaning that they lack."""
    with opening(path):
        rows = dict(workbook_rows(path, dated, notes))
    width = max(map(len, rows.values()), default=0)
    require_memory(_BYTES_PER_CELL * width * len(rows), f"Reading {path.name}", USE_H5AD)
    return ((line, row + [""] * (width - len(row))) for line, row in rows.items())
