"""What BuDDI's report says of the sample sheet and of the reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted, ns

from unbraid._runtime._checks import require_column
from unbraid.pp import _keys
from unbraid.pp._cautions import FEW_CELLS
from unbraid.pp._pseudobulk import as_labels


def describe_reference(combined: AnnData | None) -> dict[str, Any]:
    """Count the cells, donors and states of each type in each reference. A model loaded without its data has none."""
    if combined is None:
        return {"reference": None, "thin": {}}
    settings = combined.uns[_keys.SETTINGS]
    groups = settings["reference_groups"].groupby(["reference", "cell_type"], observed=True)
    table = groups.agg(cells=("n_cells", "sum"), donors=("donor", "nunique"), states=("cell_state", "nunique"))
    table = table.reset_index()
    references = settings["references"].set_index("name")
    table.insert(1, "kind", table["reference"].map(references["kind"].mask(references["profiles"], "profiles")))
    donors = settings["reference_groups"].groupby("reference", observed=True)["donor"].nunique()
    return {"reference": table, "reference_donors": donors, "thin": _thin_types(settings)}


def _thin_types(settings: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of cells of each type that has few. A mean profile or a sorted sample is of many."""
    references = settings["references"]
    groups = settings["reference_groups"]
    deep = references["name"][references["profiles"] | (references["kind"] == "sorted")]
    n_cells = groups.groupby("cell_type", observed=True)["n_cells"].sum()
    n_cells = n_cells.drop(groups["cell_type"][groups["reference"].isin(deep)])
    return n_cells[n_cells < FEW_CELLS].astype(int).to_dict()


def describe_design(bulk: AnnData, setup: Mapping[str, Any]) -> dict[str, Any]:
    """Say how the sheet was read, and count the samples and subjects of each level."""
    key, subject_key, interaction_key = (setup[f"{role}_key"] for role in ("condition", "subject", "interaction"))
    trend = setup["trend"]
    contrasts = list(bulk.uns["buddi"]["responders"]["contrast"].unique())
    labels = as_labels(require_column(bulk.obs, key, "`bulk.obs`"))
    steps = [] if isinstance(trend, bool | np.bool_) else list(as_labels(pd.Series(list(trend))))
    trend = bool(steps) or bool(trend)
    control = None if setup["control"] is None else as_labels(pd.Series([setup["control"]])).iloc[0]
    compared = labels.isin(steps or [control, *contrasts]) | (trend and not steps)
    subjects = bulk.obs_names if subject_key is None else require_column(bulk.obs, subject_key, "`bulk.obs`")
    rows = pd.DataFrame({"level": labels, "subject": subjects, "compared": compared})
    rows = rows.drop(index=list(bulk.uns["buddi"]["design"]["swapped"]), errors="ignore")
    compared = rows["compared"]
    levels = rows.groupby("level").agg(
        samples=("subject", "size"), subjects=("subject", "nunique"), compared=("compared", "any")
    )
    if trend and not steps:
        levels = levels.sort_index(key=pd.to_numeric)
    else:
        order = dict.fromkeys([*steps, control, *natsorted(levels.index, alg=ns.FLOAT)])
        levels = levels.loc[[name for name in order if name in levels.index]]
    used = rows[compared].groupby("subject", observed=True)["level"]
    modifiers = sorted(as_labels(bulk.obs[interaction_key])[rows.index[compared]].unique()) if interaction_key else []
    return {
        "key": key,
        "control": levels.index[0] if control is None else control,
        "trend": trend,
        "per": "step" if steps else "unit",
        "order": [] if trend and not steps else list(levels.index),
        "subject_key": subject_key,
        "adjusted": [*(setup["categorical_covariate_keys"] or ()), *(setup["continuous_covariate_keys"] or ())],
        "interaction_key": interaction_key,
        "modifiers": modifiers,
        "differences": [f"{name} x {modifier}" for name in contrasts for modifier in modifiers[1:]],
        "levels": levels.reset_index(),
        "left_out": list(levels.index[~levels["compared"]]),
        "n_subjects": used.ngroups,
        "n_paired": int((used.nunique() > 1).sum()),
        "n_repeats": int(rows[compared].duplicated().sum()),
        "fewest": int(levels.loc[levels["compared"], "subjects"].min()),
    }
