"""What the options of several commands have in common."""

from typing import Annotated, Any, Literal

from cyclopts import Parameter

Flag = Annotated[bool, Parameter(negative=())]
Keys = Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=True)]
Unit = Literal["counts", "tpm", "cpm"]
Strand = Literal["unstranded", "forward", "reverse"]
DecimalMark = Literal[".", ","]


def recorded(options: dict[str, Any]) -> dict[str, Any]:
    """Choose the options that a report records: those that bear on the result."""
    return {name: value for name, value in options.items() if name not in ("out", "overwrite", "checkpoints")}
