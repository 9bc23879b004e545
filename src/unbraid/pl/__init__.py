"""Plots of stored results."""

from unbraid.pl._bulk import composition, proportions, response_heatmap, volcano
from unbraid.pl._cells import embedding, gene_embedding, prediction_histograms
from unbraid.pl._isolation import attributions, predictions, probe_matrix
from unbraid.pl._spaces import latent_spaces, source_f1
from unbraid.pl._training import training

__all__ = [
    "attributions",
    "composition",
    "embedding",
    "gene_embedding",
    "latent_spaces",
    "prediction_histograms",
    "predictions",
    "probe_matrix",
    "proportions",
    "response_heatmap",
    "source_f1",
    "training",
    "volcano",
]
