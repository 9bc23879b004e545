"""The report on new bulk samples."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

from unbraid.pp._pseudobulk import as_labels
from unbraid.report._bulk_samples import describe_samples
from unbraid.report._page import write_page


def bulk_prediction(scored: AnnData, path: Path, settings: Mapping[str, Any], setup: Mapping[str, Any]) -> Path:
    """Write the report of samples that BuDDI annotated, and that hold the outcome of their checks in `uns`."""
    groupby = setup["condition_key"] if setup["condition_key"] in scored.obs else None
    if groupby is not None and scored.obs[groupby].dtype.kind not in "iuf":
        labels = as_labels(scored.obs[groupby])
        order = sorted(labels.dropna().unique(), key=lambda level: (level != setup["control"], level))
        scored = AnnData(None, scored.obs.copy(), scored.var, scored.uns, obsm=dict(scored.obsm))
        scored.obs[groupby] = pd.Categorical(labels, order)
    study = scored.uns.get("title")
    return write_page(
        "bulk_prediction.html",
        path,
        settings,
        **describe_samples(scored, groupby),
        study=study,
        has_conditions=setup["condition_key"] is not None,
    )
