"""A grid's header and body, told from the titles above them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid.io._grid import Grid, Rows, clean
from unbraid.io._names import fold
from unbraid.io._notes import Notes
from unbraid.io._numbers import DecimalMark, is_missing, is_number, parse_numbers

_MAX_TITLE_ROWS = 50


@dataclass(frozen=True)
class Table:
    """Text under headings. Lines and columns keep their numbers in the file.

    Attributes
    ----------
    grid
        The whole file.
    headings
        The heading of each column, or ``""``.
    body
        The cells below the header.
    """

    grid: Grid
    headings: dict[int, str]
    body: pd.DataFrame

    @property
    def name(self) -> str:
        """The file's name."""
        return self.grid.path.name

    def find(self, folded: Collection[str]) -> list[int]:
        """List the columns that have one of these headings."""
        return [column for column, heading in self.headings.items() if fold(heading) in folded]

    def key_column(self, folded: Collection[str]) -> int:
        """Choose the column that names the rows: the first with such a heading, or else the first."""
        first = next(iter(self.headings))
        if not self.headings[first] and not self.numbers_the_rows(first):
            return first
        return [*self.find(folded), first][0]

    def numbers_the_rows(self, column: int) -> bool:
        """Whether a column is the row numbers that R and pandas write."""
        return not self.headings[column] and all(map(str.isdecimal, self.body[column]))

    def counts_up(self, column: int) -> bool:
        """Whether a column runs 0, 1, 2 or 1, 2, 3 and so on, whatever its heading."""
        cells = self.body[column]
        start = 0 if cells.iloc[0] == "0" else 1
        return len(cells) > 1 and all(cell == str(number) for number, cell in enumerate(cells, start))

    def other_columns(self, key: int) -> list[int]:
        """List the columns beside the key column, without row numbers."""
        return [c for c in self.headings if c > key or (c < key and not self.numbers_the_rows(c))]

    def without_text(self, columns: Sequence[int], notes: Notes) -> list[int]:
        """Drop the columns of remarks. One with any number, or with nothing but gaps, may be damaged data and stays."""
        text = [
            column
            for column, cells in zip(columns, self.body[list(columns)].to_numpy().T, strict=True)
            if not any(is_number(cell.rstrip("% ")) for cell in cells)
            and not all(is_missing(cell) or cell.startswith("#") for cell in cells)
        ]
        if len(text) == len(columns):
            raise InputError(f"{self.name} has no column of numbers beside its names. Check that it is the right file.")
        if text:
            names = examples((self.headings[column] or f"column {column}" for column in text), 20)
            notes.warn(f"Left out columns of {self.name} that hold text and no numbers: {names}.")
        return [column for column in columns if column not in text]

    def place(self, line: int, column: int) -> str:
        """Say where a cell is."""
        return f"{self.name}, line {line}, column {self.headings[column] or column!r}"

    def names(self, column: int, what: str, *, unique: bool = True) -> pd.Index:
        """Read a column in which every row has a name."""
        names = self.body[column]
        if (blank := names.index[names == ""]).size:
            raise InputError(f"{self.place(blank[0], column)}: the {what} has no name. Name it, or delete the row.")
        if unique and (repeated := names[names.duplicated()]).size:
            lines = " and ".join(map(str, names.index[names == repeated.iloc[0]][:2]))
            raise InputError(
                f"{self.name}: the {what} {repeated.iloc[0]!r} is on lines {lines}. Keep one row for each. "
                f"If the names are in another column, head that column {what!r}."
            )
        return pd.Index(names.tolist())

    def column_names(self, columns: Sequence[int], what: str) -> pd.Index:
        """Read the headings of columns that must each have one of their own."""
        names = pd.Index([self.headings[column] for column in columns])
        if "" in names:
            raise InputError(
                f"{self.name}: column {columns[list(names).index('')]} has values but no heading. Name it or delete "
                "it. If the headings sit one column too far left, move them right; if a cell holds the separator, "
                "put it in quotes."
            )
        if names.has_duplicates:
            raise InputError(
                f"{self.name}: more than one column is headed {examples(names[names.duplicated()].unique())}. "
                f"Give each {what} its own name, in a single header row."
            )
        return names

    def numbers(self, columns: Sequence[int], decimal: DecimalMark | None, *, blanks: bool = False) -> np.ndarray:
        """Read columns as rows × columns of numbers, which may be NaN only if `blanks`."""
        return self.numbers_and_mark(columns, decimal, blanks=blanks)[0]

    def numbers_and_mark(
        self, columns: Sequence[int], decimal: DecimalMark | None, *, blanks: bool = False
    ) -> tuple[np.ndarray, DecimalMark | None]:
        """Do as `numbers`, and also return the decimal mark, if it is known."""
        cells = self.body[list(columns)].to_numpy().ravel()

        def place(position: int) -> str:
            row, column = divmod(position, len(columns))
            return self.place(self.body.index[row], columns[column])

        # Among fractions, a date is what a spreadsheet made of 1.5. Among counts, it is a count in the wrong format.
        if self.grid.dated and all(cell.isdecimal() or cell in self.grid.dated for cell in cells):
            cells = np.array([self.grid.dated.get(cell, cell) for cell in cells], object)
        pointed = self.grid.points_are_decimal and (blanks or not _could_be_counts(cells))
        values, decimal = parse_numbers(cells, place, decimal=decimal, points_are_decimal=pointed)
        if not blanks and (missing := np.isnan(values)).any():
            raise InputError(
                f"{place(int(missing.argmax()))}: the value is missing (blank, NA or NaN; {missing.sum():,} in all). "
                "Fill it in, with 0 only if none was found, or delete the row or column."
            )
        return values.reshape(-1, len(columns)), decimal

    def continued(self, block: Rows) -> "Table":
        """Put a later block of a large file under the same headings."""
        columns = list(self.headings)
        cells = np.full((len(block), max(*columns, *map(len, block.values()))), "", object)
        for position, row in enumerate(block.values()):
            cells[position, : len(row)] = list(map(clean, row))
        body = pd.DataFrame(cells, list(block), pd.RangeIndex(1, cells.shape[1] + 1), dtype=object)
        for column in body.columns.difference([*columns, *self.grid.cells.columns]):
            if (stray := body.index[body[column] != ""]).size:
                raise InputError(f"{self.name}, line {stray[0]}: column {column} has a value but no heading.")
        return replace(self, body=body[columns])


def filled(cells: pd.DataFrame) -> pd.DataFrame:
    """Make the fields that short lines lack empty. On thousands of columns, `fillna` takes seconds."""
    return pd.DataFrame(np.where(cells.isna(), "", cells), cells.index, cells.columns, dtype=object)


def _could_be_counts(cells: np.ndarray) -> bool:
    """Whether these are whole numbers, and others such as ``1.200`` that may be."""
    texts = set(cells)
    return any(map(str.isdecimal, texts)) and all(re.fullmatch(r"\d+|[1-9]\d{0,2}(\.\d{3})+", text) for text in texts)


def split_header(grid: Grid, keys: frozenset[str], notes: Notes) -> Table:
    """Find the header. `keys` are the folded headings that the column of row names often has."""
    cells, name = grid.cells, grid.path.name
    if cells.shape[1] < 2:
        raise InputError(
            f"{name} has one column, and needs one of names and one or more of values. "
            "Separate them with tabs, commas or semicolons."
        )
    top = filled(cells.head(_MAX_TITLE_ROWS))
    line = _header_line(top, filled(cells.tail(200)), keys)
    headings = list(top.loc[line])
    below_title = line > top.index[0] and any(fold(heading) in keys for heading in headings)
    if not below_title and _written_by_r(cells, keys):
        line, headings = top.index[0], ["", *top.iloc[0, :-1]]
        notes.append(f"The header of {name} is one field short, so the first column was read as row names, as in R.")
    if (above := top.loc[: line - 1]).size:
        # A title is one cell or a comment. Anything wider might have been meant as data.
        wide = any(any(row[1:]) and not row[0].startswith("#") for row in above.to_numpy())
        (notes.warn if wide else notes.append)(
            f"Skipped the lines above the table in {name}, which starts on line {line}."
        )
    body = filled(cells.loc[line + 1 :])
    if body.empty and grid.metadata:
        raise InputError(f"{name} has no values. It can be the sample sheet; the counts are among GEO's other files.")
    if body.empty:
        raise InputError(f"{name} has a header and no rows below it. Export the table again.")
    kept = {column: heading for column, heading in zip(body, headings, strict=True) if heading or any(body[column])}
    return Table(grid, kept, body[list(kept)])


def _header_line(top: pd.DataFrame, bottom: pd.DataFrame, keys: frozenset[str]) -> int:
    """Take the first row that spans the table, or a later one that starts with a key and has only text above it."""
    usual = (bottom != "").mean().to_numpy() > 0.5
    usual[0] = False  # The corner is often empty.
    # cBioPortal describes its columns on several lines as wide as the table.
    described = top.iloc[:, 0].str.startswith("#") & (top.iloc[:, 1] != "")
    if described.sum() > 1 and (below := described.cummax() & ~described).any():
        row = top.loc[line := below.idxmax()]
        if "#STRING" in top.iloc[:, 0].tolist() or any(fold(cell) in keys for cell in row):
            return line
    first = gapped = None
    for line, row in zip(top.index, top.to_numpy(), strict=True):
        filled = row != ""
        wide = filled.sum() >= max(2, usual.sum())
        if wide and fold(row[0]) in keys and not (first and any(map(is_number, row))):
            return line
        if row[0].startswith("# "):
            continue
        if filled[usual].all() and filled[1:].any():
            # Numbers right below a nearly full row: that row is the header, and lacks a heading.
            first = first or (gapped if gapped == line - 1 and any(map(is_number, row[1:])) else line)
            if any(map(is_number, row[2:])) or any(fold(cell) in keys for cell in row):
                break
        elif wide:
            gapped = line
    return first or top.index[0]


def _written_by_r(cells: pd.DataFrame, keys: frozenset[str]) -> bool:
    """Whether the first row is a header without a field for the row names."""
    short = cells.iloc[:, -1].isna()
    if len(cells) < 2 or not short.iloc[0] or short.iloc[1:].any() or not all(cells.iloc[0, :-1]):
        return False
    # Under a heading such as "gene", the first column is what it says, unless it only numbers or repeats the second.
    first, second = cells.iloc[1:, 0], cells.iloc[1:, 1]
    numbered = all(map(str.isdecimal, first)) and not all(map(is_number, second))
    return fold(cells.iloc[0, 0]) not in keys or numbered or first.equals(second)


def without_header(table: Table) -> Table:
    """Return the row that was taken for a header to the body."""
    lines = table.grid.cells.index
    start = lines[lines.get_loc(table.body.index[0]) - 1]
    return Table(
        table.grid, dict.fromkeys(table.headings, ""), filled(table.grid.cells.loc[start:, list(table.headings)])
    )
