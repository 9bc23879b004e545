"""Read a reference once, a block of cells at a time, so that it need not fit in memory."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._backed import read_rows
from unbraid._runtime._checks import InputError, examples, without_rounding_errors
from unbraid._runtime._progress import progress
from unbraid.pp._genes import RIBOSOMAL
from unbraid.pp._identifiers import gene_symbols
from unbraid.pp._units import declared_unit, has_one_depth, require_linear, row_totals, summarise

ReferenceKind = Literal["cells", "nuclei", "sorted"]
GROUP_KEYS = ["donor", "condition", "cell_type", "cell_state"]

_BLOCK_VALUES = 50_000_000
_CELLS_KEPT = 20_000
_KEPT_OF_RARE_STATE = 200
# Deeper rows are sorted bulk or full-length reads, whose totals tell sequencing depth and not cell size.
_MAX_UMI_DEPTH = 1e5
# Capture efficiency alone spreads the log totals of one type's cells by 0.3 or more. Half of that is not raw data.
_LEAST_SPREAD = 0.15
_HALF_THE_RIBOSOME = 40
# As scuttle, decoupler and scanpy name it, and as people do.
_N_CELLS = re.compile(
    r"(psbulk_)?(n|num|number|nr|no)[\W_]*(of[\W_]*)?(cells?|nuclei)|psbulk_cells|cells?[\W_]*(count|number)s?"
    r"|n_obs_aggregated",
    re.IGNORECASE,
)
_FEWEST_READS = 20
"""No protocol keeps cells with fewer reads, even in a small panel of genes."""


@dataclass(frozen=True)
class Digest:
    """All that BuDDI needs of one reference. Genes are the bulk's."""

    summary: pd.DataFrame
    """Of each cell as it was given (see `summarise`), with its reads in the bulk's genes as `shared`."""
    gene_totals: np.ndarray
    """For the reference's own genes."""
    groups: pd.DataFrame
    """Each combination of `GROUP_KEYS`, with its `n_cells`."""
    counts: sparse.csr_matrix
    """Genes by groups."""
    scatter: sparse.csr_matrix
    """The sampling variance of `counts`, given the group's total. Zero for a group of one row."""
    kept: np.ndarray
    """Flags the cells that pseudobulks are mixed from: all of a small reference, and a draw from a large one."""
    cells: sparse.csr_matrix
    """The kept cells."""
    n_cells: np.ndarray
    """How many cells each row stands for."""


def digest(matrix: Any, labels: pd.DataFrame, onto_bulk: sparse.csr_matrix, seed: int) -> Digest:
    """Sum the rows of `matrix` that `labels` is indexed by. `onto_bulk` maps its genes to the bulk's."""
    by_group, by_state = labels.groupby(GROUP_KEYS), labels.groupby(GROUP_KEYS[1:]).ngroup().to_numpy()
    group = sparse.csc_matrix((np.ones(len(labels)), (by_group.ngroup(), np.arange(len(labels)))))
    rank = pd.Series(np.random.default_rng(seed).random(len(labels))).groupby(by_state).rank().to_numpy()
    kept = rank <= np.maximum(np.bincount(by_state) * _CELLS_KEPT / len(labels), _KEPT_OF_RARE_STATE)[by_state]

    matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
    counts = squares = by_depth = sparse.csr_matrix((by_group.ngroups, onto_bulk.shape[1]))
    summaries, cells, gene_totals = [], [], np.zeros(matrix.shape[1])
    step = max(1, _BLOCK_VALUES // matrix.shape[1])
    for start in progress(range(0, len(labels), step), "Reading the reference"):
        rows = slice(start, min(start + step, len(labels)))
        block = read_rows(matrix, labels.index[rows].to_numpy())
        block.data = without_rounding_errors(block.data)
        summary = summarise(block)
        gene_totals += row_totals(block.T)
        block = block @ onto_bulk
        summaries.append(summary.assign(shared=(depth := row_totals(block))))
        cells.append(block[kept[rows]])
        member = group[:, rows].tocsr()
        counts = counts + member @ block
        squares = squares + member @ block.power(2, dtype=np.float64)
        by_depth = by_depth + member @ sparse.diags(depth) @ block

    summary, size = pd.concat(summaries, ignore_index=True), row_totals(group)
    depth = summary["shared"].to_numpy()
    rate = sparse.diags(1 / np.maximum(group @ depth, 1e-30)) @ counts
    scatter = squares - 2 * rate.multiply(by_depth) + sparse.diags(group @ depth**2) @ rate.power(2)
    scatter = sparse.diags((size > 1) * size / np.maximum(size - 1, 1)) @ scatter.maximum(0)
    return Digest(
        summary,
        gene_totals,
        by_group.size().rename("n_cells").reset_index(),
        counts.T.tocsr().astype(np.float32),
        scatter.T.tocsr().astype(np.float32),
        kept,
        sparse.vstack(cells, "csr"),
        np.ones(len(labels), int),
    )


def summed_cells(obs: pd.DataFrame, labels: pd.DataFrame, read: Digest) -> pd.Series | None:
    """Return the column that counts each row's cells, if there is one and the rows are their sums.

    Means, and single cells with the size of their cluster, may have such a column too. Their totals do not follow it.
    """
    totals = read.summary["total"].to_numpy()
    for key in filter(_N_CELLS.fullmatch, obs.columns.astype(str)):
        numbers = pd.to_numeric(obs[key].iloc[labels.index].astype(object), errors="coerce")
        if not (numbers >= 1).all() or (numbers == 1).all() or not totals.all() or has_one_depth(totals):
            continue
        per_cell = totals / numbers.to_numpy()
        follow = np.log(per_cell).std() <= np.log(totals).std() + 1e-9
        # With few rows, the types' sizes can hide that. But means are not whole, and a cluster's cells share a number.
        whole = read.summary["whole"].equals(read.summary["detected"])
        distinct = labels.assign(n=numbers.to_numpy()).duplicated(["cell_type", "n"]).mean() < 0.5
        if np.median(per_cell) >= _FEWEST_READS and (follow or (whole and distinct)):
            return numbers.round().astype(int)
    return None


def as_sums(read: Digest, labels: pd.DataFrame, n_cells: np.ndarray) -> Digest:
    """Count the cells of rows that are sums, and let each row's mean cell stand for it in pseudobulks."""
    in_groups = labels.assign(n_cells=n_cells).groupby(GROUP_KEYS)["n_cells"].sum()
    return replace(
        read,
        groups=in_groups.reset_index(),
        cells=sparse.diags(1 / n_cells[read.kept], dtype=np.float32) @ read.cells,
        n_cells=n_cells,
    )


@dataclass(frozen=True)
class Nature:
    """What kind of reference this is."""

    kind: str
    unit: str
    profiles: bool
    """It has one row for each type or state."""
    no_sizes: str
    """Why its totals are not the cells' RNA content; empty if they are."""


def recognise(
    reference: AnnData, labels: pd.DataFrame, read: Digest, name: str, kind: str | None, unit: str | None
) -> Nature:
    """Check a reference's values, and find what was not declared."""
    if kind is not None and kind not in get_args(ReferenceKind):
        raise InputError(f"The kind of the {name} must be one of {examples(get_args(ReferenceKind))}, not {kind!r}.")
    summary = read.summary.set_axis(reference.obs_names[labels.index])
    require_linear(summary, name)
    totals, types = summary["total"].to_numpy(), labels["cell_type"].to_numpy()
    if len(empty := summary.index[totals == 0]):
        raise InputError(f"The {name} has rows with no reads: {examples(empty)}. Leave them out.")
    whole = summary["whole"].equals(summary["detected"])
    sums = bool((read.n_cells > 1).any())
    profiles = not sums and not labels["cell_state"].duplicated().any()
    scaled = has_one_depth(totals) or np.abs(totals / 1e6 - 1).max() < 0.15
    scaled |= not whole and not sums and 2e5 < totals.min() <= totals.max() < 1e6
    unit = declared_unit(unit or reference.uns.get("unit"), name) or ("cpm" if scaled else "counts")
    deep = np.median(totals / read.n_cells) >= _MAX_UMI_DEPTH
    if kind is None:
        # Cells miss many of the genes that their type expresses, however deeply they are read.
        seen = summary["detected"].median() / np.count_nonzero(read.gene_totals)
        kind = "nuclei" if _is_nuclei(reference, labels, read) else "sorted" if deep and seen > 0.5 else "cells"

    by_type = pd.Series(totals).groupby(types)
    spread = (by_type.var() - by_type.mean()) / by_type.mean() ** 2
    spread = spread[(by_type.size() >= 10) & (not sums)]
    reasons = {
        "is of nuclei, whose counts are not their cells' sizes": kind == "nuclei",
        "is normalised": unit != "counts",
        "holds profiles that are not mean counts per cell": profiles and deep,
        "is of sorted samples": kind == "sorted",
        "has too many reads in a cell to be UMI counts": deep,
        "has counts that were brought to one depth, as by SCTransform": len(spread)
        and spread.median() < _LEAST_SPREAD**2,
    }
    return Nature(kind, unit, profiles, next((reason for reason, holds in reasons.items() if holds), ""))


def _is_nuclei(reference: AnnData, labels: pd.DataFrame, read: Digest) -> bool:
    """Take CELLxGENE's word. Otherwise, only in nuclei do two nuclear RNAs outnumber all ribosomal proteins' mRNA."""
    if "suspension_type" in reference.obs:
        said = reference.obs["suspension_type"].iloc[labels.index].astype(str).str.casefold()
        nuclei, cells = said.str.startswith("nucle").sum(), said.str.startswith("cell").sum()
        if nuclei or cells:
            return bool(nuclei > cells)
    symbols = gene_symbols(reference.var).str.upper()
    ribosomal = symbols.str.fullmatch(RIBOSOMAL)
    nuclear = read.gene_totals[symbols.isin(["MALAT1", "NEAT1"])].sum()
    return bool(ribosomal.sum() >= _HALF_THE_RIBOSOME and nuclear > read.gene_totals[ribosomal].sum())
