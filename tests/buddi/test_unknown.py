"""The search for missing cells, on residuals that are made by hand."""

import numpy as np
import pandas as pd
import pytest

from unbraid.buddi.mixture._unknown import find_unknown
from unbraid.pp._genes import is_technical

N_SAMPLES = 20
DESIGN = np.ones((N_SAMPLES, 1))
CONTROLS = np.ones(N_SAMPLES, bool)


def study(own_share):
    """100 markers, 20 genes of missing cells that make `own_share` of all reads, and 880 genes that both have."""
    rng = np.random.default_rng(0)
    odds = rng.uniform(0.1, 0.5, N_SAMPLES)
    residuals = rng.normal(0, 0.05, (1000, N_SAMPLES)) + rng.normal(0, 0.3, (1000, 1))
    residuals[100:120] += np.log(200 * odds)
    residuals[120:] += np.log1p(odds)
    genes = pd.DataFrame({"share": 1e-3, "marker": np.arange(1000) < 100, "faint": np.arange(1000) >= 100})
    genes.loc[100:119, "share"] = own_share / 20
    return residuals, genes, odds


def test_missing_cells_are_found_behind_a_gene_that_varies_more():
    residuals, genes, odds = study(own_share=0.02)
    residuals[500] += 8 * (np.arange(N_SAMPLES) % 2)  # As XIST does beside a male reference.
    found = next(find_unknown(residuals, genes, DESIGN, CONTROLS))
    assert found.are_cells
    assert found.odds == pytest.approx(odds, rel=0.15)


def test_genes_too_faint_for_so_many_cells_are_no_cell_type():
    residuals, genes, odds = study(own_share=0.0005)
    found = next(find_unknown(residuals, genes, DESIGN, CONTROLS))
    assert not found.are_cells
    assert found.follow(odds[:, None])
    assert not found.follow(odds[::-1, None])


def test_variable_segments_are_technical_and_other_receptor_genes_are_not():
    variable = ["TRBV4-1", "TRAJ8", "IGKV3D-20", "Ighv1-2"]
    others = ["TRAC", "IGKC", "IGHG1", "TRDV2", "TRAF4", "TRAP1"]
    flags = is_technical(pd.DataFrame(index=variable + others))
    assert list(flags) == [True] * len(variable) + [False] * len(others)
