"""Seeded data with a known answer, for the demo and the tests."""

from unbraid.simulate._atlas import atlas
from unbraid.simulate._cohort import cohort

__all__ = ["atlas", "cohort"]
