"""BuDDI: each cell type's response, from bulk samples and a reference of controls."""

from unbraid.buddi._model import BuDDI

__all__ = ["BuDDI"]
