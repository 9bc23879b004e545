"""Say what a long run is doing: one bar for each step on a terminal, and one line for each step in a log."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 1


def progress(items: Iterable[Any] | None, step: str, **options: Any) -> tqdm:
    """Start a step, and return its bar: loop over it or, with no `items` and a `total`, call its `update`.

    A step that ends within a second draws no bar. `options` go to tqdm.
    """
    # With `disable=None`, tqdm draws only on a terminal or in a notebook's widget.
    bar = tqdm(items, desc=step, **{"disable": None, "delay": _DELAY_SECONDS} | options)
    if bar.disable and not options.get("disable"):
        announce(step)
    return bar


def announce(step: str) -> None:
    """Name a step whose length cannot be counted."""
    print(f"{step}...", file=sys.stderr, flush=True)
