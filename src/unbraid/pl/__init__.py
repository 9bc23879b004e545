"""Plots of stored results."""

from unbraid.pl._cells import embedding, gene_embedding, prediction_histograms
from unbraid.pl._isolation import attributions, cell_type_signal, donor_scores, gene_volcano, predictions, probe_matrix
from unbraid.pl._outcome_plots import outcomes, survival
from unbraid.pl._responses import composition, pathways, regulation, replication, response_heatmap, volcano
from unbraid.pl._samples import factors, patient_scores, proportions, proportions_by_condition
from unbraid.pl._spaces import factor_associations, latent_spaces, source_f1
from unbraid.pl._states import ambient_shares, donor_map, state_map
from unbraid.pl._training import training

__all__ = [
    "ambient_shares",
    "attributions",
    "cell_type_signal",
    "composition",
    "donor_map",
    "donor_scores",
    "embedding",
    "factor_associations",
    "factors",
    "gene_embedding",
    "gene_volcano",
    "latent_spaces",
    "outcomes",
    "pathways",
    "patient_scores",
    "prediction_histograms",
    "predictions",
    "probe_matrix",
    "proportions",
    "proportions_by_condition",
    "regulation",
    "replication",
    "response_heatmap",
    "source_f1",
    "state_map",
    "survival",
    "training",
    "volcano",
]
