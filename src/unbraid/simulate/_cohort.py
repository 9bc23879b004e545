"""A bulk study and its single-cell reference, with a planted response."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError

_NAMES = ("Monocytes", "T cells", "B cells", "NK cells")
_PLATFORM_SD, _SUBJECT_SD, _SAMPLE_SD = 0.5, 0.12, 0.08
_READS = 5e6


def cohort(
    *,
    respond: Sequence[str] = ("Monocytes",),
    doses: Sequence[float] = (0, 1),
    n_subjects: int = 12,
    paired: bool = True,
    n_types: int = 4,
    n_genes: int = 1500,
    n_cells: int = 1600,
    seed: int = 0,
) -> tuple[AnnData, AnnData]:
    """Simulate bulk samples of control and treated subjects, and a reference of control cells.

    A tenth of the genes change in each responding type. Treatment also shifts the composition, and the bulk
    has a platform effect, subject and sample noise, and counting noise.

    Parameters
    ----------
    respond
        The types that respond. The first four are Monocytes, T cells, B cells and NK cells; then "Type 5" and so on.
    doses
        The conditions, as multiples of the response. They are named `control`, `treated`, `treated 2` and so on.
    n_subjects
        Samples per condition.
    paired
        Whether each subject is seen in every condition.
    n_types, n_genes, n_cells
        The size of the reference.
    seed
        Seeds everything.

    Returns
    -------
    bulk
        Counts, with `subject`, `condition` and `dose` in `obs`. The truth is in `obsm["true_proportions"]`
        and `varm["true_log2fc"]`.
    reference
        Counts, with `cell_type` and `donor` in `obs`.

    Examples
    --------
    >>> bulk, reference = ub.simulate.cohort(n_subjects=3, n_genes=200, n_cells=100)
    >>> bulk.shape, reference.shape
    ((6, 200), (100, 200))
    """
    rng = np.random.default_rng(seed)
    types = [*_NAMES, *(f"Type {k + 1}" for k in range(len(_NAMES), n_types))][:n_types]
    if not set(respond) <= set(types):
        raise InputError(f"`respond` must be a list taken from {types}, not {respond!r}.")
    var = pd.DataFrame(index=[f"gene{g + 1}" for g in range(n_genes)])
    marked = rng.integers(0, 3 * n_types, n_genes) == np.arange(n_types)[:, None]
    rates = np.exp(
        rng.normal(0, 1.2, n_genes) + rng.normal(0, 0.35, marked.shape) + marked * rng.uniform(1, 4, n_genes)
    )
    rates *= (np.geomspace(3000, 1500, n_types) / rates.sum(axis=1))[:, None]

    cell_type, donor = np.arange(n_cells) % n_types, rng.integers(0, 4, n_cells)
    means = rates[cell_type] * rng.lognormal(0, _SUBJECT_SD, (4, n_genes))[donor] * rng.lognormal(0, 0.3, (n_cells, 1))
    labels = {"cell_type": np.array(types)[cell_type], "donor": [f"donor{d + 1}" for d in donor]}
    obs = pd.DataFrame(labels, [f"cell{i + 1}" for i in range(n_cells)], dtype="category")
    reference = AnnData(sparse.csr_matrix(rng.poisson(means).astype(np.float32)), obs, var.copy())

    changes = rng.choice([-1, 1, 1], rates.shape) * rng.uniform(0.7, 2, rates.shape) * (rng.random(rates.shape) < 0.1)
    changes *= np.isin(types, respond)[:, None]
    platform, shift = rng.lognormal(0, _PLATFORM_SD, n_genes), np.geomspace(1.2, 0.8, n_types)
    sheet: list[tuple[str, str, float]] = []
    counts, shares = [], []
    for person in range(n_subjects):
        for level, dose in enumerate(doses):
            if not (paired and level):
                subject = f"subject{(person if paired else len(sheet)) + 1}"
                own, usual = rng.lognormal(0, _SUBJECT_SD, n_genes), rng.dirichlet(np.full(n_types, 6))
            share = rng.dirichlet(200 * usual * shift**dose)
            mixture = share @ (rates * np.exp(changes * dose)) * platform * own * rng.lognormal(0, _SAMPLE_SD, n_genes)
            counts.append(rng.poisson(mixture / mixture.sum() * _READS * rng.uniform(0.6, 1.4)))
            shares.append(share)
            sheet.append((subject, ("control", "treated")[level] if level < 2 else f"treated {level}", dose))
    obs = pd.DataFrame(sheet, [f"sample{i + 1}" for i in range(len(sheet))], ["subject", "condition", "dose"])
    bulk = AnnData(np.array(counts, np.float32), obs.astype({"subject": "category", "condition": "category"}), var)
    bulk.obsm["true_proportions"] = pd.DataFrame(shares, obs.index, types)
    bulk.varm["true_log2fc"] = pd.DataFrame(changes.T / np.log(2), var.index, types)
    return bulk, reference
