import warnings

import matplotlib
import pytest

import unbraid as ub
from unbraid import StrastiveVI

matplotlib.use("Agg")
SMALL = {"n_donors": 24, "cells_per_donor": 50, "n_genes": 120, "n_programme": 16, "effect": 2.0, "depth": 600}


@pytest.fixture(scope="session")
def simulate():
    return lambda **options: ub.simulate.atlas(**SMALL | options)


@pytest.fixture(scope="session")
def build():
    """Set cells up and build a small model, hiding the notes that other tests check."""

    def build(cells, targets="age", backgrounds="cell_type", model=None, **setup):
        StrastiveVI.setup_anndata(cells, targets, backgrounds, donor_key="donor", **setup)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return StrastiveVI(cells, **{"n_hidden": 32} | (model or {}))

    return build


@pytest.fixture
def cells(simulate):
    return simulate()


@pytest.fixture(scope="session")
def trained(simulate, build):
    """A model of age that no test may change."""
    model = build(simulate(), batch_key="batch")
    model.train(50, enable_progress_bar=False)
    return model


@pytest.fixture
def cohort(simulate):
    return simulate(cohort=1, n_donors=16, cells_per_donor=30)
