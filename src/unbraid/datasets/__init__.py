"""Public data, downloaded once."""

from unbraid.datasets._bulk_studies import arunachalam, fadista, hallmark, linsley
from unbraid.datasets._cell_studies import (
    baron,
    heart_atlas,
    kang,
    pbmc3k,
    segerstolpe,
    sun_merfish,
    tabula_muris_senis,
)

__all__ = [
    "arunachalam",
    "baron",
    "fadista",
    "hallmark",
    "heart_atlas",
    "kang",
    "linsley",
    "pbmc3k",
    "segerstolpe",
    "sun_merfish",
    "tabula_muris_senis",
]
