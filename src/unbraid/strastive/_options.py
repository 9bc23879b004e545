"""Refusing options that are unknown, or that cannot apply."""

from collections.abc import Collection, Sequence

from unbraid._runtime._checks import InputError, examples


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that is not among the `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {examples(choices, 10)}, not {value!r}.")


def refuse(options: Collection[str], reason: str) -> None:
    """Refuse the `options`, if there are any."""
    if options:
        raise InputError(f"{examples(options, 10)} cannot apply: {reason}.")
