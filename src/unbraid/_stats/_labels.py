"""Tell the labels that name a cell type or a person from those that annotation and demultiplexing leave behind."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from unbraid._runtime._checks import examples

# The patterns are matched against a label's words: see `words`.
_BLANK = re.compile(r"|n ?a|nan|none|null|missing|not (applicable|available)")
_NOT_KNOWN = (
    r"unknowns?|unk|un ?(assigned|labell?ed|annotated|classified|determined|defined|identified|resolved)"
    r"|not (assigned|annotated|classified|determined|identified|reported)|no (label|call|match)|ambiguous"
)
_SEVERAL_CELLS = r"doublets?|multiplets?|dbl"
_DAMAGED = (
    r"(low|poor|bad) ?(quality|qual|qc?|counts?|umis?|genes?|depth|complexity|n (counts?|features?|umis?))"
    r"|lq|qc fail(ed)?|fail(ed)? qc|debris|junk|garbage|trash|artefacts?|artifacts?|empty drop(let)?s?"
)
# Beside a type's name these describe real cells, as in "Mixed glia", "Damaged tubule" or "Double negative T".
_ONLY_ALONE = (
    r"mix(ed)?|negative|empty|ambient( rna)?|soup|noise|dead|dying|damaged|contamina(tion|nts?|ted)|outliers?"
    r"|(high|hi) (mt|mito(chondrial)?)|(mt|mito(chondrial)?) ?(high|hi|rich)"
    r"|(to )?(remove|exclude|discard|drop|filter)(d|ed|ped)?( out)?"
)
_FILLER = r"(\d+|cells?|nuclei|clusters?|c)"
_NO_CELL_TYPE = re.compile(
    rf"({_FILLER} )*(({_NOT_KNOWN})( .*)?|({_ONLY_ALONE})( {_FILLER})*)|(.* )?({_SEVERAL_CELLS}|{_DAMAGED})( .*)?"
)
# "Negative" is Seurat's, "Blank" Cell Ranger's and "AMB" demuxlet's. "Unknown 2" is a person with no name.
_NO_PERSON = re.compile(rf"{_NOT_KNOWN}|negatives?|neg|blank|amb|mixed|(.* )?({_SEVERAL_CELLS})( .*)?")


def words(label: object) -> str:
    """Write `Mono/T_Doublets2` as `mono t doublets 2`, and `LowQuality` as `low quality`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", str(label))
    return " ".join(re.findall(r"[^\W\d_]+|\d+", spaced)).casefold()


def is_blank(label: object) -> bool:
    """Whether a label is one of the ways to write nothing, such as `NA`, `nan` or `-`."""
    return str(label).strip() != "+" and bool(_BLANK.fullmatch(words(label)))


def is_unknown(label: object) -> bool:
    """Whether a label is blank, or says only that the value is not known."""
    return is_blank(label) or bool(re.fullmatch(_NOT_KNOWN, words(label)))


def no_cell_type(column: pd.Series) -> np.ndarray:
    """Flag the cells whose label is blank or no cell type, such as `Unknown 1`, `Low quality` or `Mono/T doublets`."""
    labels = column.dropna().unique()
    return _flag(column, (label for label in labels if is_blank(label) or _NO_CELL_TYPE.fullmatch(words(label))))


def no_person(column: pd.Series) -> np.ndarray:
    """Flag the cells whose donor is blank or no one person, such as `unassigned`, `doublet` or `donor1+donor2`."""
    labels = column.dropna().unique()
    names = {str(label).strip() for label in labels}
    return _flag(
        column,
        (label for label in labels if is_blank(label) or _NO_PERSON.fullmatch(words(label)) or _joins(label, names)),
    )


def _joins(label: object, names: set[str]) -> bool:
    """Whether a label joins two others, as souporcell (`0/1`) and Seurat (`HTO1_HTO2`) name a droplet of two people."""
    text = str(label).strip()
    for separator in re.finditer(r"[/+,;|&_]", text):
        first = text[: separator.start()].strip()
        second = text[separator.end() :].strip()
        numbered = separator[0] == "_" and second.isdigit()  # "12_1" may be a person, beside "12" and "1".
        if first != second and {first, second} <= names and not numbered:
            return True
    return False


def _flag(column: pd.Series, labels: Iterable[object]) -> np.ndarray:
    return (column.isna() | column.isin(list(labels))).to_numpy()


def left_out(column: pd.Series, flagged: np.ndarray, lacking: str, whose: str = "the") -> str:
    """Say how many cells are left out for having no `lacking`, and under which labels."""
    labels = sorted({str(label) for label in column[flagged].unique()})
    return (
        f"Left out {flagged.sum():,} of {whose} {len(column):,} cells, which have no {lacking} ({examples(labels, 6)})."
    )
