"""What a column of the sample sheet holds, as far as its name and its values tell."""

import re
from typing import Literal

import pandas as pd

from unbraid._stats._labels import is_blank, words
from unbraid.pp._pseudobulk import as_labels

Role = Literal["measurement", "trait", "consequence", "other"]


def _any_of(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b({pattern})s?\b")


_QUALITY = _any_of(r"rin|ri ne|rqn|rqi|dv 200|rna (quality|integrity)|pmi|post ?mortem|ischa?emi[ac] time")
_MEASUREMENT = _any_of(
    r"\w*batch(es)?|lib(rary)?|libprep|kit|protocol|prep(aration)?|chemistry|platform|sequencer|sequencing|seq"
    r"|instrument|flow ?cell|lane|plate|chip|extraction|operator|technician|strand(edness)?|read (length|type)"
    r"|preservation|storage|(study|collection|recruitment|clinical) (site|cent(er|re))|processing (date|day)"
    r"|^(run|pool|site|cent(er|re)|lab|laboratory|hospital|machine|layout)( (id|name|no|number|date))?$"
)
_PROTOCOLS = _any_of(
    r"poly ?a|ribo ?(zero|depleted|depletion|minus|erase)|r ?rna depleted|total rna|tru ?seq|neb ?next|quant ?seq"
    r"|smart(er| ?seq)|(hi|nova|next|mi) ?seq|(paired|single) end|ffpe|pax ?gene|batch"
)
# Measured on the libraries themselves, so they may follow the condition because the expression does.
_READ_OFF = _any_of(r"size|depth|reads|count|complexity|yield|concentration|mapped|saturation")
_MEASURED = _any_of(r"age|bmi|weight|height")
_TRAIT = _any_of(r"sex|gender|age|race|ethnicity|ancestry|strain|litter|cage")
_CONSEQUENCE = _any_of(
    r"severity|stage|grade|score|outcome|response|responder|symptom|onset|survival|death|icu|dose|dosage|diagnosis"
)


def role_of(column: pd.Series) -> Role:
    """Say whether a column describes the measurement, a fixed trait of the subjects, or what a condition causes."""
    name = words(column.name)
    if _CONSEQUENCE.search(name):
        return "consequence"
    if _QUALITY.search(name) or (_MEASUREMENT.search(name) and not _READ_OFF.search(name)):
        return "measurement"
    if _TRAIT.search(name):
        return "trait"
    levels = pd.Series([words(level) for level in column.dropna().unique()], dtype=object)
    return "measurement" if levels.map(_PROTOCOLS.search).notna().mean() >= 0.5 else "other"


def is_quantity(column: pd.Series) -> bool:
    """Take numbers for a quantity, unless they are a few shared whole numbers, as batches are, and no age or size."""
    if column.dtype.kind not in "iuf":
        return False
    column = column.dropna()
    if _MEASURED.search(words(column.name)):
        return True
    return bool((column % 1 != 0).any() or column.nunique() > max(2, min(8, len(column) // 3)))


def completed(column: pd.Series) -> pd.Series:
    """Return a column that nobody declared as numbers or as text, with no blanks and one spelling of each level.

    A blank number is the mean, and a blank label is a level of its own.
    """
    labels = as_labels(column)
    labels = labels.mask(labels.isin([level for level in labels.dropna().unique() if is_blank(level)]))
    numbers = pd.to_numeric(labels, errors="coerce").astype(float)
    if numbers.count() == labels.count() > 0 and (numbers.abs() < float("inf")).sum() == numbers.count():
        numbered = role_of(column) == "measurement" and not (numbers.dropna() % 1).any()
        if _QUALITY.search(words(column.name)) or (is_quantity(numbers) and not numbered):
            return numbers.fillna(numbers.mean())
    labels = labels.astype(object).where(labels.notna(), "not given")
    return labels.groupby(labels.str.casefold()).transform("first")
