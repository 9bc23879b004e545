import warnings

import matplotlib
import numpy as np
import pytest
from scipy import sparse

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
    model.train(40, enable_progress_bar=False)
    model.cross_validate(3, max_epochs=15)
    return model


@pytest.fixture
def cohort(simulate):
    return simulate(cohort=1, n_donors=16, cells_per_donor=30)


@pytest.fixture(scope="session")
def plant():
    """Multiply some genes in some cells."""

    def plant(cells, rows, genes, factor):
        counts, block = cells.X.toarray(), np.ix_(np.asarray(rows), genes)
        rng = np.random.default_rng(0)
        counts[block] = rng.poisson(factor * counts[:, genes].mean(axis=0), counts[block].shape)
        cells.X = sparse.csr_matrix(counts)

    return plant


@pytest.fixture(scope="session")
def disease(simulate, plant):
    """Every other donor is sick, and has ten genes four times as high in monocytes alone."""

    def disease(**options):
        cells = simulate(effect=0, composition_shift=0, **options)
        sick = cells.obs["donor"].cat.codes % 2 == 1
        cells.obs["condition"] = np.where(sick, "Asthma", "Healthy")
        plant(cells, sick & (cells.obs["cell_type"] == "monocyte"), range(110, 120), 4)
        return cells

    return disease


@pytest.fixture(scope="session")
def diseased(disease, build):
    """A model of that disease, with folds, that no test may change."""
    model = build(disease(), "condition")
    model.train(40, enable_progress_bar=False)
    model.cross_validate(3, max_epochs=15)
    return model


@pytest.fixture
def other_lab(disease):
    """New donors, in whom each gene is measured with another efficiency, and the disease's genes with a higher one."""
    cells, rng = disease(cohort=2, n_donors=12, cells_per_donor=80), np.random.default_rng(0)
    efficiency = np.append(rng.uniform(0.05, 0.6, 110), np.ones(10))
    cells.X = sparse.csr_matrix(rng.binomial(cells.X.toarray(), efficiency))
    cells.obs = cells.obs.rename(columns={"donor": "patient"})
    cells.obs["status"] = cells.obs.pop("condition").map({"Healthy": "HD", "Asthma": "case"})
    return cells


@pytest.fixture
def leaky(simulate):
    """Cases have 15 more points of ambient RNA, from monocytes. Their T cells also truly raise a monocytes' marker."""
    cells = simulate(effect=0, composition_shift=0, cells_per_donor=80)
    is_case = (cells.obs["donor"].cat.codes % 2 == 1).to_numpy()
    cells.obs["y"] = np.where(is_case, "case", "control")
    rng = np.random.default_rng(0)
    counts = cells.X.toarray().astype(int)
    soup = counts[cells.obs["cell_type"] == "monocyte"].sum(axis=0)
    marker = (soup * (cells.var["marker_of"] == "monocyte")).argmax()
    is_t = (cells.obs["cell_type"] == "T").to_numpy()
    counts[is_case & is_t, marker] += rng.poisson(4 * counts[is_t, marker].mean(), (is_case & is_t).sum())
    share = np.where(is_case, 0.17, 0.02)[:, None]
    leaked = rng.poisson(counts.sum(axis=1, keepdims=True) * share * soup / soup.sum())
    cells.X = sparse.csr_matrix(rng.binomial(counts, 1 - share) + leaked)
    return cells, cells.var_names[marker]
