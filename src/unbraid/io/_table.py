"""A grid's header and body, told from the titles above them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from unbraid._core._checks import InputError, examples
from unbraid.io._grid import Grid
from unbraid.io._notes import Notes
from unbraid.io._numbers import DecimalMark, is_number, parse_numbers

_MAX_TITLE_ROWS = 50


def fold(heading: str) -> str:
    """Reduce a heading to its letters and digits, so that ``Gene ID`` meets ``gene_id``."""
    return re.sub(r"[\W_]", "", heading.casefold())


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

    def other_columns(self, key: int) -> list[int]:
        """List the columns beside the key column, without row numbers."""
        return [c for c in self.headings if c > key or (c < key and not self.numbers_the_rows(c))]

    def place(self, line: int, column: int) -> str:
        """Say where a cell is."""
        return f"{self.name}, line {line}, column {self.headings[column] or column!r}"

    def names(self, column: int, what: str) -> pd.Index:
        """Read a column in which every row has a name of its own."""
        names = self.body[column]
        if (blank := names.index[names == ""]).size:
            raise InputError(f"{self.place(blank[0], column)}: the {what} has no name. Name it, or delete the row.")
        if (repeated := names[names.duplicated()]).size:
            lines = " and ".join(map(str, names.index[names == repeated.iloc[0]][:2]))
            raise InputError(
                f"{self.name}: the {what} {repeated.iloc[0]!r} is on lines {lines}. Keep one row for each."
            )
        return pd.Index(names.tolist())

    def column_names(self, columns: Sequence[int], what: str) -> pd.Index:
        """Read the headings of columns that must each have one of their own."""
        names = pd.Index([self.headings[column] for column in columns])
        if "" in names:
            raise InputError(
                f"{self.name}: column {columns[list(names).index('')]} has values but no heading. Name it or delete "
                "it. If the headings sit one column too far left, move them right."
            )
        if names.has_duplicates:
            raise InputError(
                f"{self.name}: more than one column is headed {examples(names[names.duplicated()].unique())}. "
                f"Give each {what} its own name, in a single header row."
            )
        return names

    def numbers(self, columns: Sequence[int], decimal: DecimalMark | None, *, blanks: bool = False) -> np.ndarray:
        """Read columns as rows × columns of numbers, which may be NaN only if `blanks`."""
        cells = self.body[list(columns)].to_numpy()

        def place(position: int) -> str:
            row, column = divmod(position, len(columns))
            return self.place(self.body.index[row], columns[column])

        values = parse_numbers(cells.ravel(), place, decimal=decimal, points_are_decimal=self.grid.points_are_decimal)
        if not blanks and (missing := np.isnan(values)).any():
            raise InputError(
                f"{place(int(missing.argmax()))}: the value is missing (blank, NA or NaN; {missing.sum():,} in all). "
                "Fill it in, with 0 only if none was found, or delete the row or column."
            )
        return values.reshape(cells.shape)


def split_header(grid: Grid, keys: frozenset[str], notes: Notes) -> Table:
    """Take the first row that spans the table as its header.

    `keys` are folded headings that the column of row names often has. A row with one of them is
    the header even below rows that span the table, such as one of group names.
    """
    cells = grid.cells
    if cells.shape[1] < 2:
        raise InputError(
            f"{grid.path.name} has one column, and needs one of names and one or more of values. "
            "Separate them with tabs, commas or semicolons."
        )
    top = cells.head(_MAX_TITLE_ROWS).fillna("")
    filled = top != ""
    usual = (cells.tail(200).fillna("") != "").mean() > 0.5
    usual.iloc[0] = False  # The corner is often empty.
    spanning = top.index[filled.loc[:, usual].all(axis=1) & filled.iloc[:, 1:].any(axis=1)]
    keyed = (
        line
        for line, row in top.iterrows()
        if any(fold(cell) in keys for cell in row)
        and (line in spanning or filled.loc[line].sum() >= max(2, usual.sum()))
        and not any(map(is_number, top.loc[spanning[spanning < line]].iloc[:, 2:].to_numpy().ravel()))
        and (line <= min(spanning, default=line) or not any(map(is_number, row)))
    )
    line = next(keyed, None)
    # R leaves out the heading of its row names, so its header is one field short.
    lacks_last = cells.iloc[:, -1].isna()
    short = lacks_last.iloc[0] and not lacks_last.iloc[1:].any() and filled.iloc[0, :-1].all() and len(cells) > 1
    if short and line in (None, top.index[0]) and fold(top.iloc[0, 0]) not in keys | {""}:
        line, headings = top.index[0], ["", *top.iloc[0, :-1]]
    else:
        line = line or min(spanning, default=top.index[0])
        headings = list(top.loc[line])
    if line > top.index[0]:
        notes.append(f"Took line {line} of {grid.path.name} as the start of the table, and skipped the lines above.")
    body = cells.loc[line + 1 :].fillna("")
    used = body.to_numpy().astype(bool).any(axis=0)
    kept = {
        column: heading for column, heading, use in zip(cells.columns, headings, used, strict=True) if heading or use
    }
    if body.empty:
        raise InputError(f"{grid.path.name} has a header and no rows below it. Export the table again.")
    return Table(grid, kept, body[list(kept)])


def without_header(table: Table) -> Table:
    """Return the row that was taken for a header to the body."""
    lines = table.grid.cells.index
    start = lines[lines.get_loc(table.body.index[0]) - 1]
    return Table(
        table.grid, dict.fromkeys(table.headings, ""), table.grid.cells.loc[start:, list(table.headings)].fillna("")
    )
