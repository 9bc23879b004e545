"""The `unbraid` command. Heavy libraries are imported inside the commands, so that help is instant."""

import sys
import warnings
from collections.abc import Sequence

from cyclopts import App

import unbraid as ub
from unbraid.cli._deconvolve import deconvolve
from unbraid.cli._demo import demo
from unbraid.cli._isolate import isolate
from unbraid.cli._predict import predict

app = App(name="unbraid", help=ub.__doc__, version=ub.__version__)
for command in (deconvolve, isolate, predict, demo):
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Warnings are one line each, and bad input ends in a message and not a traceback."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"Warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            app(arguments, result_action="return_value")
        except (ub.InputError, OSError, FloatingPointError) as error:
            sys.exit(f"Error: {error}")
        except MemoryError:
            sys.exit("Error: The run does not fit in memory. Keep fewer samples, cells or genes, or use more memory.")
