"""Saving, output, training, devices and limits, for both models."""
