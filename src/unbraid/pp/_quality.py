"""Checks of each bulk sample on its own: its scale, its unit, and whether its library worked."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError, examples
from unbraid.pp._evident_unit import SAMPLES_READ, evident_unit
from unbraid.pp._units import (
    LARGEST_LOG,
    LINEAR,
    declared_unit,
    dense_blocks,
    require_linear,
    require_values,
    summarise,
)

KEPT, LEFT_OUT = "kept", "left out"
# With 1,000 reads, a strong marker (1,000 CPM) expects one. With 10,000, so does a well-expressed gene (100 CPM).
_NO_READS, _FEW_READS = 1000, 10_000
_LINEAR_PEAK = 30
_NAMES = {"counts": "counts", "cpm": "CPM", "tpm": "TPM or FPKM", "array": "array intensities"}


def assess_samples(matrix: Any, samples: pd.Index, unit: str | None) -> tuple[pd.DataFrame, str]:
    """Return the table of sample quality, in which failed libraries are left out, and the unit.

    Logged samples are refused. `matrix` may be on disk.
    """
    require_values(matrix, "bulk")
    unit = declared_unit(unit, "bulk")
    summary = pd.concat([_summarise(block) for _, block in dense_blocks(matrix)]).set_axis(samples)
    # Linear values may be on any scale, such as shares of 1. Unlike logs, they peak far above their mean.
    peak = (summary["high"] * summary["detected"] / summary["total"]).median()
    if unit != "counts" and summary["high"].max() < LARGEST_LOG and peak > _LINEAR_PEAK:
        summary[["low", "high", "total", "small"]] *= 1e6 / summary["total"].median()
    require_linear(summary, "bulk")
    total, detected = summary["total"], summary["detected"]
    if summary["high"].max() < LARGEST_LOG:
        raise InputError(
            f"The bulk looks logged and rounded, or has hardly any reads: no value is above "
            f"{summary['high'].max():.3g}. {LINEAR}"
        )

    # In a library that misses many genes the small values are single reads, whatever they were scaled by.
    is_sparse = detected < 0.7 * detected.quantile(0.75)
    reads = total.where(~is_sparse | (summary["small"] < 1), total / summary["small"]).fillna(0)
    usual = reads.quantile(0.75)
    failed = reads < max(_NO_READS, min(_FEW_READS, usual / 10), usual / 500)
    if unit not in (None, "counts"):  # Totals are not reads.
        failed &= is_sparse
    fractional = summary["whole"] < 0.2 * detected
    logged = (summary["high"] < LARGEST_LOG) & (~failed | (total > 3 * detected) | (fractional & (total > _NO_READS)))
    if logged.any():
        raise InputError(
            f"{logged.sum()} of the {len(samples)} samples look logged, with no value above {LARGEST_LOG}, and the "
            f"others do not: {examples(samples[logged], 30)}. Undo the log in those columns, or export all samples "
            "again in one linear unit."
        )
    if failed.all():
        raise InputError(f"No sample has {_NO_READS:,} reads. Check that the table holds all genes. {LINEAR}")
    per_million = (np.abs(total / 1e6 - 1) < 0.01) & ~failed
    counted = (summary["whole"] == detected) & (np.abs(total / 1e6 - 1) > 0.15) & ~failed
    if counted.any() and (scaled := per_million & fractional).any():
        raise InputError(
            f"The samples are in different units: {examples(samples[counted], 10)} hold counts, and "
            f"{examples(samples[scaled], 10)} TPM or CPM. Export all samples in one unit."
        )

    if unit is None:
        some = np.flatnonzero(~failed)[:SAMPLES_READ].tolist()
        values = np.vstack([next(dense_blocks(matrix[row : row + 1]))[1] for row in some])
        unit = evident_unit(summary[~failed], values)
    problems = [
        f"failed library: about {n:,.0f} distinct reads, against {usual:,.0f}"
        if unit == "counts"
        else f"failed library: {genes:,.0f} genes detected, against {detected.quantile(0.75):,.0f}"
        for n, genes in zip(reads, detected, strict=True)
    ]
    quality = {
        "sample": samples.astype(str),
        "reads": total.round().to_numpy() if unit == "counts" else np.nan,
        "genes_detected": detected.to_numpy(int),
        "problem": np.where(failed, problems, ""),
        "action": np.where(failed, LEFT_OUT, KEPT),
    }
    return pd.DataFrame(quality).astype({"problem": object, "action": object}), unit


def _summarise(block: np.ndarray) -> pd.DataFrame:
    """Add the value that a tenth of each row's detected genes lie below."""
    return summarise(block).assign(small=[np.quantile(row[row > 0], 0.1) if (row > 0).any() else 1 for row in block])


def check_new_samples(bulk: AnnData, trained_unit: str) -> str:
    """Refuse new samples that a model trained on `trained_unit` cannot score, and return their unit."""
    quality, unit = assess_samples(bulk.X, bulk.obs_names, bulk.uns.get("unit"))
    if unit != trained_unit and {unit, trained_unit} != {"counts", "cpm"}:
        raise InputError(
            f"The model was trained on {_NAMES[trained_unit]}, and these samples "
            f"{'are' if 'unit' in bulk.uns else 'seem to be'} in {_NAMES[unit]}, which differ by a factor for each "
            "gene, such as its length. Give them in the model's unit, or train a model on them. If either unit is "
            "wrong, declare it (--unit, or uns['unit'] in Python)."
        )
    # Samples that passed as part of a larger set are not judged again among these few.
    if len(failed := quality.loc[quality["action"] == LEFT_OUT, "sample"]) and "sample_quality" not in bulk.uns:
        raise InputError(f"The libraries of {examples(failed, 10)} failed, with hardly any reads. Leave them out.")
    return unit
