"""What BuDDI's report says of an outcome."""

from typing import Any

import pandas as pd
from anndata import AnnData

from unbraid import pl
from unbraid.report._page import Q, as_image
from unbraid.tl._outcomes import predictors

_MOST_CURVES = 4


def describe_outcomes(bulk: AnnData, table: pd.DataFrame | None) -> dict[str, Any] | None:
    """Gather the findings of `tl.outcomes`, a forest plot, and for survival the curves of the surest findings."""
    if table is None or table.empty:
        return None
    blank: dict[str, Any] = {"event_key": None, "measure": "effect", "adjusted_for": [], "notes": []}
    facts = {"outcome_key": table["outcome"].iloc[0]} | blank | table.attrs
    found = table[table["q"] < Q].sort_values("q")
    curves = {}
    if facts["event_key"] is not None:
        contrasts = [name for name in predictors(bulk).columns.unique("contrast") if name]
        for row in found.head(_MOST_CURVES).itertuples():
            contrast = next((name for name in contrasts if row.outcome.endswith(f" [{name}]")), None)
            columns = facts["outcome_key"], facts["event_key"]
            drawn = pl.survival(bulk, *columns, row.cell_type, kind=row.kind, contrast=contrast)
            curves[f"{row.cell_type} {row.kind} {contrast or ''}".strip()] = as_image(drawn)
    return facts | {"table": table, "found": found, "forest": as_image(pl.outcomes(table, q=Q)), "curves": curves}
