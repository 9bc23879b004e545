"""Public data, downloaded once."""

from unbraid.datasets._public import heart_atlas, kang

__all__ = ["heart_atlas", "kang"]
