"""Pull apart the sources of variation in gene expression."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unbraid import datasets, io, pl, pp, report, simulate, tl
    from unbraid._runtime._checks import InputError
    from unbraid.buddi import BuDDI
    from unbraid.strastive import StrastiveVI

__version__ = version("unbraid")
__all__ = ["BuDDI", "InputError", "StrastiveVI", "datasets", "io", "pl", "pp", "report", "simulate", "tl"]

_HOMES = {"BuDDI": "buddi", "InputError": "_runtime._checks", "StrastiveVI": "strastive"}


def __getattr__(name: str) -> Any:
    """Import on first use: scvi-tools takes seconds to load, and `unbraid --help` needs none of it."""
    if name in _HOMES:
        return getattr(import_module(f"unbraid.{_HOMES[name]}"), name)
    if name in (*__all__, *_HOMES.values()):
        return import_module(f"unbraid.{name}")
    raise AttributeError(f"module 'unbraid' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
