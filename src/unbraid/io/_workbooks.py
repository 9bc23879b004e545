"""An Excel workbook as rows of text."""

import datetime
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import openpyxl
from openpyxl.utils import get_column_letter
from openpyxl.utils.datetime import to_excel

from unbraid._runtime._checks import InputError, examples
from unbraid.io._compressed import require_plausible_size
from unbraid.io._notes import Notes
from unbraid.io._numbers import number_text

MAX_WORKBOOK_BYTES = 1_000_000_000
WORKBOOKS = (".xlsx", ".xlsm")

# A row costs time up to its last cell, even if that has only a format. Excel's million rows fit if they are narrow.
MAX_CELLS_PASSED = 300_000_000
_LEAST_ROW_COST = 250
# A table of values has few gaps, and a small one with many does no harm.
_MAX_GAPS_PER_VALUE = 20
_FREE_GAPS = 1_000_000


def workbook_rows(path: Path, dated: dict[str, str], notes: Notes) -> Iterator[tuple[int, list[str]]]:
    """Yield the numbered rows of the first visible worksheet that has a table, each up to its last value.

    `dated` receives the stored number of each cell that has the format of a date, by its text.
    """
    with path.open("rb") as file:
        unpacked = sum(part.file_size for part in ZipFile(file).infolist())
        if unpacked > MAX_WORKBOOK_BYTES:
            raise InputError(f"{path.name} unpacks to over {MAX_WORKBOOK_BYTES // 10**6:,} MB. Save the table as CSV.")
        require_plausible_size(path, unpacked, path.stat().st_size)
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
        tables = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and _has_table(sheet, path)]
        chosen, *others = tables or book.worksheets[:1]
        if others:
            notes.warn(
                f"Read the worksheet {chosen.title!r} of {path.name}, and not "
                f"{examples(sheet.title for sheet in others)}. To read another, move it to the front."
            )
        for line, row in _filled_rows(chosen, path):
            yield line, [_cell_text(cell, book.epoch, dated) for cell in row]


def _has_table(sheet: Any, path: Path) -> bool:
    """Tell a table from a cover page, which has no two cells side by side."""
    return any(len(row) - row.count(None) > 1 for _, row in _filled_rows(sheet, path))


def _filled_rows(sheet: Any, path: Path) -> Iterator[tuple[int, tuple[object, ...]]]:
    """Yield the rows that have values. A few bytes can place a cell 16,384 columns out, so watch what they span."""
    n_passed = n_values = n_rows = width = widest_line = 0
    for line, row in enumerate(sheet.values, start=1):
        n_passed += max(len(row), _LEAST_ROW_COST)
        if n_passed > MAX_CELLS_PASSED:
            raise InputError(
                f"The worksheet {sheet.title!r} of {path.name} has formatted cells far beyond its table. "
                "Copy the table to a new workbook, or save it as CSV."
            )
        n_filled = len(row) - row.count(None)
        if not n_filled:
            continue
        columns = (column for column, cell in enumerate(row, start=1) if cell is not None)
        last = max(islice(columns, n_filled))
        if last > width:
            width = last
            widest_line = line
        n_values += n_filled
        n_rows += 1
        if width * n_rows > _FREE_GAPS + _MAX_GAPS_PER_VALUE * n_values:
            raise InputError(
                f"The worksheet {sheet.title!r} of {path.name} has values far to the right of its table, as in the "
                f"cell {get_column_letter(width)}{widest_line}. Delete those columns."
            )
        yield line, row[:last]


def _cell_text(cell: object, epoch: datetime.datetime, dated: dict[str, str]) -> str:
    text = "" if cell is None else str(cell)
    # Excel has a 29 February 1900, so that the days 59 and 60 come back as one date.
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) and not text.startswith("1900-02-28"):
        dated[text] = str(to_excel(cell, epoch)).removesuffix(".0")
    return number_text(cell) if isinstance(cell, float) else text
