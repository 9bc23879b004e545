"""Files to AnnData."""

from unbraid.io._lookups import read_cell_sizes, read_fractions, read_gene_table
from unbraid.io._read_bulk import read_bulk
from unbraid.io._read_cells import read_cells, read_reference
from unbraid.io._sheets import read_samples

__all__ = [
    "read_bulk",
    "read_cell_sizes",
    "read_cells",
    "read_fractions",
    "read_gene_table",
    "read_reference",
    "read_samples",
]
