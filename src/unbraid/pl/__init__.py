"""Plots of stored results."""

from unbraid.pl._cells import embedding, gene_embedding, prediction_histograms
from unbraid.pl._isolation import attributions, predictions, probe_matrix

__all__ = [
    "attributions",
    "embedding",
    "gene_embedding",
    "prediction_histograms",
    "predictions",
    "probe_matrix",
]
