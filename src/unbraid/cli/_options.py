"""Kinds of option that several commands have."""

from typing import Annotated, Literal

from cyclopts import Parameter

Flag = Annotated[bool, Parameter(negative=())]
Keys = Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=True)]
Unit = Literal["counts", "tpm", "cpm"]
Strand = Literal["unstranded", "forward", "reverse"]
DecimalMark = Literal[".", ","]
