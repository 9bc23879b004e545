import matplotlib
import pytest

import unbraid as ub

matplotlib.use("Agg")

KEYS = {"cell_type_key": "cell_type", "donor_key": "donor"}
DESIGN = {"condition_key": "condition", "control": "control", "subject_key": "subject"}


@pytest.fixture(scope="session")
def combine():
    def small(bulk, reference, **options):
        return ub.pp.combine(bulk, reference, **KEYS | {"n_pseudobulks": 120, "n_genes": 300} | options)

    return small


@pytest.fixture(scope="session")
def fit(combine):
    """Train for half as long as the default."""

    def trained(bulk, reference, *, design=DESIGN, model=None, train=None, **options):
        adata = combine(bulk, reference, **options)
        ub.BuDDI.setup_anndata(adata, **design)
        buddi = ub.BuDDI(adata, **model or {})
        buddi.train(**{"max_epochs": 5, "enable_progress_bar": False} | (train or {}))
        return buddi

    return trained


@pytest.fixture(scope="session")
def _study():
    """Monocytes respond. The reference never measured the first 40 genes, and the last has no bulk reads."""
    bulk, reference = ub.simulate.cohort(n_genes=1000, n_cells=800)
    bulk.X[:, -1] = 0
    return bulk, reference[:, 40:].copy()


@pytest.fixture
def bulk(_study):
    return _study[0].copy()


@pytest.fixture
def reference(_study):
    return _study[1].copy()


@pytest.fixture(scope="session")
def model(_study, fit):
    return fit(*_study, train={"max_epochs": 10})


@pytest.fixture(scope="session")
def dense(_study, fit):
    return fit(*_study, model={"decoder": "dense", "n_hidden": 40}, train={"max_epochs": 10})
