"""Seeded data with a known answer, for the demo and the tests."""

from unbraid.simulate._atlas import atlas

__all__ = ["atlas"]
