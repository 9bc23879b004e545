"""Mix reference cells into pseudobulks of known proportions."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, require_column
from unbraid.pp import _keys

Kind = Literal["random", "dominant", "realistic"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_MIN_CORRELATION = 0.95
_MAX_CELLS_PER_POOL = 1000


def as_labels(column: pd.Series) -> pd.Series:
    """Return a column as text, with 1.0 written as 1 and blanks kept."""
    return column.astype(object).map(
        lambda value: str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip(),
        na_action="ignore",
    )


def cell_labels(cells: AnnData, cell_type_key: str, donor_key: str | None, condition_key: str | None) -> pd.DataFrame:
    """Return each cell's `cell_type`, `donor` and `condition` as text."""
    labels = pd.DataFrame({"cell_type": "", "donor": "reference", "condition": ""}, pd.RangeIndex(cells.n_obs))
    for name, key in zip(labels.columns, (cell_type_key, donor_key, condition_key), strict=True):
        if key is not None:
            labels[name] = as_labels(require_column(cells.obs, key, "the reference")).to_numpy()
    return labels


def _jitter(base: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add lognormal noise that leaves the proportions well correlated with `base`."""
    spread = 1.0
    while True:
        noisy = base * rng.lognormal(0, spread, len(base))
        if spread < 0.1 or (np.ptp(base) > 0 and np.corrcoef(base, noisy)[0, 1] > _MIN_CORRELATION):
            return noisy
        spread *= 0.95  # Near-equal proportions would never pass at the paper's fixed spread.


def _draw_proportions(kind: Kind, observed: np.ndarray, turn: int, rng: np.random.Generator) -> np.ndarray:
    n_types = len(observed)
    if kind == "random":
        weights = rng.lognormal(5, np.sqrt(rng.uniform(1, 3)), n_types)
    elif kind == "dominant":
        weights = _jitter(np.where(np.arange(n_types) == turn % n_types, max(1 - 0.01 * n_types, 0.5), 0.01), rng)
    else:
        weights = _jitter(observed, rng)
    return weights / weights.sum()


def mix_cells(
    cells: sparse.csr_matrix,
    labels: pd.DataFrame,
    types: Sequence[str],
    kinds: Sequence[Kind],
    n_cells: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, pd.DataFrame, np.ndarray]:
    """Mix one pseudobulk for each entry of `kinds`. Returns their reads, labels and proportions."""
    sources = labels[["donor", "condition"]].drop_duplicates().sort_values(["donor", "condition"])
    source_of = rng.permutation(np.resize(rng.permutation(len(sources)), len(kinds)))
    turns = pd.Series(kinds).groupby(list(kinds)).cumcount().to_numpy()
    reads = np.zeros((len(kinds), cells.shape[1]), np.float32)
    proportions = np.zeros((len(kinds), len(types)))
    own = labels.groupby(["donor", "condition", "cell_type"]).indices
    shared = labels.groupby(["condition", "cell_type"]).indices
    states = pd.factorize(labels.get("cell_state", labels["cell_type"]))[0]
    for source in np.unique(source_of):
        donor, condition = sources.iloc[source]
        # A donor that lacks a type borrows it from the other donors of its condition.
        pools = {k: own.get((donor, condition, name), shared.get((condition, name))) for k, name in enumerate(types)}
        pools = {k: pool for k, pool in pools.items() if pool is not None}
        observed = np.array([len(own.get((donor, condition, types[k]), ())) for k in pools], float)
        rows: list[int] = np.flatnonzero(source_of == source).tolist()
        numbers = np.array(
            [rng.multinomial(n_cells, _draw_proportions(kinds[i], observed, turns[i], rng)) for i in rows]
        )
        for (k, pool), number in zip(pools.items(), numbers.T, strict=True):
            chosen = rng.permutation(pool)[:_MAX_CELLS_PER_POOL]
            weights = np.full((len(rows), len(chosen)), 1.0)
            if len(present := np.unique(states[chosen])) > 1:
                # Any mix of a type's states is equally likely, however many cells each has.
                own_state = np.searchsorted(present, states[chosen])
                weights = (rng.dirichlet(np.ones(len(present)), len(rows)) / np.bincount(own_state))[:, own_state]
            draws = rng.multinomial(number, weights / weights.sum(axis=1, keepdims=True))
            reads[rows] += draws.astype(np.float32) @ cells[chosen]
            proportions[rows, k] = number / n_cells
    return reads, sources.iloc[source_of].assign(kind=list(kinds)).reset_index(drop=True), proportions


def pseudobulk(
    cells: AnnData,
    *,
    cell_type_key: str,
    donor_key: str | None = None,
    condition_key: str | None = None,
    kinds: Sequence[Kind] = KINDS,
    n_samples: int = 300,
    n_cells: int = 5000,
    seed: int = 0,
) -> AnnData:
    """Sum cells, drawn with replacement from one donor and condition at a time, in known proportions.

    Parameters
    ----------
    cells
        Raw counts.
    cell_type_key, donor_key, condition_key
        Columns of `cells.obs`.
    kinds
        Taken in turn. `"random"` proportions are lognormal, `"dominant"` ones are almost all of one type,
        and `"realistic"` ones scatter about the donor's own.
    n_samples
        How many pseudobulks to mix.
    n_cells
        Cells in each.
    seed
        Seeds the draws.

    Returns
    -------
    Pseudobulks by genes, with `donor`, `condition` and `kind` in `obs`, and `obsm["proportions"]` of cells.

    Examples
    --------
    >>> cells = ub.simulate.cohort(n_genes=100, n_cells=200)[1]
    >>> ub.pp.pseudobulk(cells, cell_type_key="cell_type", donor_key="donor", n_samples=6).obsm["proportions"].shape
    (6, 4)
    """
    if not kinds or not set(kinds) <= set(KINDS):
        raise InputError(f"`kinds` must be a list taken from {KINDS}, not {kinds!r}.")
    labels = cell_labels(cells, cell_type_key, donor_key, condition_key)
    types = sorted(set(labels["cell_type"]))
    turns = [kinds[i % len(kinds)] for i in range(n_samples)]
    counts = sparse.csr_matrix(cells.X, dtype=np.float32)
    reads, obs, proportions = mix_cells(counts, labels, types, turns, n_cells, np.random.default_rng(seed))
    obs.index = "pseudobulk_" + obs.index.astype(str)
    return AnnData(reads, obs, cells.var[[]], obsm={_keys.PROPORTIONS: pd.DataFrame(proportions, obs.index, types)})
