"""A text file or workbook as a grid of text cells."""

import csv
import gzip
import io
import unicodedata
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import chardet
import openpyxl
import pandas as pd

from unbraid._core._checks import InputError, examples
from unbraid._core._limits import require_memory
from unbraid.io._notes import Notes

MAX_BYTES = 250_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000
WORKBOOKS = (".xlsx", ".xlsm")
# What spreadsheets write. Among all code pages, a few accents are too little to go by.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
_BYTES_PER_CELL = 75  # At the peak of reading a table of counts.
_USE_H5AD = "Keep fewer samples, or use h5ad."
_NOT_TABLES = (".xls", ".ods", ".numbers", ".rds", ".rda", ".rdata", ".zip", ".tar", ".bam", ".h5", ".h5ad", ".h5mu")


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
        Whether the kind of file rules out that ``1.234`` means 1234.
    """

    path: Path
    cells: pd.DataFrame
    points_are_decimal: bool


def clean(text: str) -> str:
    """Remove what cannot be seen: outer, doubled and unusual spaces, zero-width marks, and how accents are stored."""
    return unicodedata.normalize("NFC", " ".join(text.split()).strip(" \0\ufeff\u200b"))


def read_grid(path: Path, notes: Notes) -> Grid:
    """Read delimited text, gzipped or not, or an Excel workbook."""
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}. Check the name and the folder.")
    if Path(path.name.lower().removesuffix(".gz")).suffix in _NOT_TABLES:
        raise InputError(f"{path.name} is not a kind of table that can be read. Unpack it, or save it as CSV or xlsx.")
    try:
        if path.suffix.lower() in WORKBOOKS:
            rows, separator = _workbook_rows(path, notes), ""
        else:
            text = _text(path, notes)
            separator = _separator(text)
            rows = _text_rows(text, separator, path)
    except (OSError, EOFError, UnicodeError, KeyError, BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path.name} cannot be opened ({error}). It may be damaged, or not what its extension says. "
            "Save or download it again."
        ) from error
    # GEO marks its metadata with "!", and those lines are as wide as the table.
    rows = {line: row for line, row in rows.items() if any(row) and not row[0].startswith(("!", "```"))}
    if not rows:
        raise InputError(f"{path.name} holds no table: it is empty, or has metadata only. Export the table again.")
    width = max(map(len, rows.values()))
    padded = [row if len(row) == width else [*row, *[None] * (width - len(row))] for row in rows.values()]
    cells = pd.DataFrame(padded, list(rows), pd.RangeIndex(1, width + 1), dtype=object)
    return Grid(path, cells.loc[:, cells.to_numpy().astype(bool).any(axis=0)], separator not in ("\t", ";"))


def _text(path: Path, notes: Notes) -> str:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path.name} holds over {MAX_BYTES // 10**6} MB of text. {_USE_H5AD}")
    encoding = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None)[
        "encoding"
    ]
    if encoding is None:
        raise InputError(f"{path.name} is not text in a known encoding. Save it as 'CSV UTF-8' or as xlsx.")
    if encoding == "Windows-1252":
        notes.warn(f"Read {path.name} as Western Windows text. If its accents look wrong, save it as 'CSV UTF-8'.")
    return data.decode(encoding)


def _separator(text: str) -> str:
    """Choose the separator that cuts the most lines into one number of fields."""
    lines = [line for line in text[:2_000_000].splitlines() if line.strip()][:200]

    def regular_lines(separator: str) -> int:
        widths = Counter(len(next(csv.reader([line[:100_000]], delimiter=separator))) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    # Ties go to the first: commas also occur in numbers, and semicolons in annotations.
    best = max("\t;,|", key=regular_lines)
    # Titles and labels have spaces too, so a space must win clearly.
    return " " if regular_lines(" ") > 2 * regular_lines(best) + 2 or not regular_lines(best) else best


def _text_rows(text: str, separator: str, path: Path) -> dict[int, list[str]]:
    require_memory(_BYTES_PER_CELL * text.count(separator), f"Reading {path.name}", _USE_H5AD)
    # featureCounts lists every exon of a gene in one field.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True)
    shared = cache(clean)  # Counts repeat, so equal cells share one string.
    rows: dict[int, list[str]] = {}
    line = 1
    try:
        for row in reader:
            rows[line] = list(map(shared, row))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path.name}, line {line}: a quotation mark is unmatched or misplaced. Remove it, or use xlsx."
        ) from error
    return rows


def _workbook_rows(path: Path, notes: Notes) -> dict[int, list[str]]:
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
        shared, rows = cache(clean), {}
        for line, row in enumerate(chosen.values, start=1):
            # Cells that only have a format can reach to the last row and column of a worksheet.
            if filled := [column for column, cell in enumerate(row) if cell is not None]:
                rows[line] = ["" if cell is None else shared(str(cell)) for cell in row[: filled[-1] + 1]]
    width = max(map(len, rows.values()), default=0)
    require_memory(_BYTES_PER_CELL * width * len(rows), f"Reading {path.name}", _USE_H5AD)
    return {line: row + [""] * (width - len(row)) for line, row in rows.items()}
