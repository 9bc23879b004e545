"""BuDDI: what bulk samples are made of, and which cell types responded."""

from unbraid.buddi._model import BuDDI
from unbraid.buddi.mixture._module import BuDDIModule
from unbraid.buddi.mixture._plan import BuDDIPlan
from unbraid.buddi.vae._alternating import DensePlan
from unbraid.buddi.vae._networks import DenseModule

__all__ = ["BuDDI", "BuDDIModule", "BuDDIPlan", "DenseModule", "DensePlan"]
