"""Compiled loops for the CPU, and the likelihoods that use them."""
