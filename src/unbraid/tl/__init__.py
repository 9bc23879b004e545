"""Analyses of stored results."""

from unbraid.tl._bulk import (
    composition,
    patient_scores,
    proportions,
    regulation,
    replication,
    response_pathways,
    responses,
)
from unbraid.tl._enrichment import enrichment, pathways, read_gene_sets
from unbraid.tl._factors import factor_associations
from unbraid.tl._informative import informative_genes
from unbraid.tl._modules import gene_modules
from unbraid.tl._outcomes import outcomes
from unbraid.tl._sources import rank_differences, source_f1
from unbraid.tl._spatial import spatial_blocks, spatial_graph
from unbraid.tl._treatment import treatment_effect

__all__ = [
    "composition",
    "enrichment",
    "factor_associations",
    "gene_modules",
    "informative_genes",
    "outcomes",
    "pathways",
    "patient_scores",
    "proportions",
    "rank_differences",
    "read_gene_sets",
    "regulation",
    "replication",
    "response_pathways",
    "responses",
    "source_f1",
    "spatial_blocks",
    "spatial_graph",
    "treatment_effect",
]
