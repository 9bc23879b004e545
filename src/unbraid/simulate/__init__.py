"""Seeded data with a known answer, for the demo and the tests."""
