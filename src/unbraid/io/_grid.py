"""A text file or workbook as a grid of text cells."""

import csv
import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from pathlib import Path
from zipfile import ZipFile, is_zipfile

import openpyxl
import pandas as pd
from openpyxl.utils.datetime import to_excel

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._limits import require_memory
from unbraid.io._notes import Notes
from unbraid.io._text import opening, read_lines

MAX_WORKBOOK_BYTES = 1_000_000_000
WORKBOOKS = (".xlsx", ".xlsm")
BLOCK_CELLS = 1_000_000
_MIN_BLOCK_ROWS = 100
_BYTES_PER_CELL = 75  # At the peak of reading a table of counts.
USE_H5AD = "Keep fewer samples, or use h5ad."
_NOT_TABLES = (".ods", ".numbers", ".rds", ".rda", ".rdata", ".zip", ".tar", ".bam", ".h5", ".h5ad", ".h5mu")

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
    """Read delimited text or an Excel workbook. Unless `whole`, leave most of a large file for later."""
    if Path(path.name.lower().removesuffix(".gz")).suffix in _NOT_TABLES and path.is_file():
        raise InputError(f"{path.name} is not a kind of table that can be read. Unpack it, or save it as CSV or xlsx.")
    metadata: list[list[str]] = []
    dated: dict[str, str] = {}
    # Sequencing firms give the ending .xls to text and to workbooks alike.
    if path.suffix.lower() in WORKBOOKS or (path.suffix.lower() == ".xls" and is_zipfile(path)):
        with opening(path):
            separator, numbered = "", iter(_workbook_rows(path, dated, notes).items())
    else:
        lines = read_lines(path, notes)
        top = list(islice(lines, 200))
        separator = _separator(top)
        numbered = _text_rows(chain(top, lines), separator, path)
    blocks = _blocks(numbered, metadata)
    rows: Rows = {}
    shared = cache(clean)  # Counts repeat, so equal cells share one string.
    for block in blocks:
        require_memory(_BYTES_PER_CELL * sum(map(len, block.values())), f"Reading {path.name}", USE_H5AD)
        rows |= {line: row for line, raw in block.items() if any(row := list(map(shared, raw)))}
        if separator and not whole:
            break
    if not rows:
        raise InputError(f"{path.name} holds no table: it is empty, or has metadata only. Export the table again.")
    width = max(map(len, rows.values()))
    padded = [row if len(row) == width else [*row, *[None] * (width - len(row))] for row in rows.values()]
    cells = pd.DataFrame(padded, list(rows), pd.RangeIndex(1, width + 1), dtype=object)
    cells = cells.loc[:, cells.to_numpy().astype(bool).any(axis=0)]
    return Grid(path, cells, separator not in ("", "\t", ";"), metadata, dated, blocks)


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


def _workbook_rows(path: Path, dated: dict[str, str], notes: Notes) -> Rows:
    with path.open("rb") as file:
        if sum(part.file_size for part in ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"{path.name} unpacks to over {MAX_WORKBOOK_BYTES // 10**6:,} MB. Save the table as CSV.")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        # A cover page has no two cells side by side.
        tables = [sheet for sheet in visible if any(len(row) - row.count(None) > 1 for row in sheet.values)]
        chosen, *others = tables or book.worksheets[:1]
        if others:
            notes.warn(
                f"Read the worksheet {chosen.title!r} of {path.name}, and not "
                f"{examples(sheet.title for sheet in others)}. To read another, move it to the front."
            )
        rows = {}
        for line, row in enumerate(chosen.values, start=1):
            # Cells that only have a format can reach to the last row and column of a worksheet.
            if filled := [column for column, cell in enumerate(row) if cell is not None]:
                rows[line] = [_cell_text(cell, book.epoch, dated) for cell in row[: filled[-1] + 1]]
    width = max(map(len, rows.values()), default=0)
    require_memory(_BYTES_PER_CELL * width * len(rows), f"Reading {path.name}", USE_H5AD)
    return {line: row + [""] * (width - len(row)) for line, row in rows.items()}


def _cell_text(cell: object, epoch: datetime.datetime, dated: dict[str, str]) -> str:
    text = "" if cell is None else str(cell)
    # Excel has a 29 February 1900, so that the days 59 and 60 come back as one date.
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) and not text.startswith("1900-02-28"):
        dated[text] = str(to_excel(cell, epoch)).removesuffix(".0")
    # A fourth decimal shows that a stored number's point, unlike that of a text, is no thousands separator.
    return f"{text}0" if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
