"""BuDDI's part of `unbraid predict`: any number of bulk samples, a block at a time."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import unbraid as ub
from unbraid.cli._bulk_results import write_samples

if TYPE_CHECKING:
    from anndata import AnnData
    from pandas import Series

_BLOCK_VALUES = 10_000_000


def predict_bulk(
    model: ub.BuDDI, data: AnnData, gene_table: Series | None, folder: Path, settings: dict[str, Any]
) -> AnnData:
    """Score the samples whose libraries worked, write their results, and return them annotated."""
    import anndata as ad
    import numpy as np
    import pandas as pd

    from unbraid._runtime._backed import read_rows
    from unbraid._runtime._checks import examples
    from unbraid._runtime._output import write_h5ad, write_table
    from unbraid._runtime._progress import progress
    from unbraid.pp._libraries import failure_findings
    from unbraid.pp._quality import KEPT, assess_samples
    from unbraid.report._prediction import bulk_prediction

    in_memory = isinstance(data.X, np.ndarray)
    if gene_table is not None and in_memory:  # The correction for transcript lengths needs all samples.
        data, gene_table = ub.pp.rename_genes(data, gene_table), None
    matrix = data.X.to_memory().tocsr() if getattr(data.X, "format", None) == "csc" else data.X
    quality, unit = assess_samples(matrix, data.obs_names, data.uns.get("unit"))
    findings, (kept,) = failure_findings(quality), np.nonzero(quality["action"] == KEPT)
    checks = {"unit": unit, "sample_quality": quality, "findings": findings}
    write_table(quality, folder / "sample_quality.csv")

    parts, scores = [], []
    blocks = np.array_split(kept, -(-len(kept) * data.n_vars // _BLOCK_VALUES))
    for rows in progress(blocks, "Scoring the samples"):
        values = matrix[rows] if in_memory else read_rows(matrix, rows).toarray()
        block = ad.AnnData(values, data.obs.iloc[rows].copy(), data.var.copy(), {**data.uns, **checks})
        block = block if gene_table is None else ub.pp.rename_genes(block, gene_table)
        write_samples(model, block, folder, new=True)
        parts.append(ad.AnnData(obs=block.obs, obsm=dict(block.obsm)))
        scores.append(block.uns["buddi"].get("patients"))
    scored = ad.concat(parts)
    if scores[-1] is not None:
        block.uns["buddi"]["patients"] = pd.concat(scores, ignore_index=True)
    # Values that take several blocks stay in the input file alone.
    values = block.X if len(parts) == 1 else None
    scored = ad.AnnData(values, scored.obs, block.var, dict(block.uns), obsm=dict(scored.obsm), varm=dict(block.varm))

    if "poor_fit" in scored.obs and len(poor := scored.obs_names[scored.obs["poor_fit"]]):
        findings.append(
            f"The model fits {len(poor):,} of the {scored.n_obs:,} samples poorly ({examples(poor)}). They may be of "
            "another tissue, protocol or unit, or hold cells that the reference lacks. Do not rely on their results."
        )
    for finding in findings:
        warnings.warn(finding, stacklevel=1)
    scored.uns["findings"] = findings
    write_h5ad(scored, folder / "results.h5ad", compression="gzip")
    bulk_prediction(scored, folder / "report.html", settings, model.registry_["setup_args"])
    return scored
