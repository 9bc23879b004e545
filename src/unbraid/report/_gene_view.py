"""What the view of one gene needs beside the page's tables: the gene's value in each sample."""

from typing import Any

import numpy as np
import pandas as pd

from unbraid.report._tables import packed, to_three_figures

MAX_VALUES = 3_000_000
"""These take about 8 MB of the page, and hold 120 samples of 25,000 genes."""


def shown_samples(groups: pd.Series, n_genes: int) -> np.ndarray:
    """Return the positions of all samples in order of group or, if they would not fit, of some from each group.

    Groups that are numbers, such as ages, are taken as one, and the samples are spread evenly over their range.
    """
    room = max(1, MAX_VALUES // n_genes)
    codes = groups.factorize(sort=True, use_na_sentinel=False)[0]
    order = np.argsort(codes, kind="stable")
    if len(order) <= room:
        return order
    blocks = [order] if codes.max() >= room // 2 else np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    each = room // len(blocks)
    spread = [rows[np.linspace(0, len(rows) - 1, min(len(rows), each)).round().astype(int)] for rows in blocks]
    return np.concatenate(spread)


def sample_values(values: pd.DataFrame, groups: pd.Series, unit: str, n_samples: int) -> dict[str, Any]:
    """Pack samples by genes for `gene.js`.

    Parameters
    ----------
    values
        The `shown_samples`, with the genes named as in the page's tables: by `id` if they have one, or else `gene`.
    groups
        Each of these samples' condition, as text or as a number.
    unit
        What the values are, such as "counts per million".
    n_samples
        The size of the whole study.
    """
    codes, distinct = pd.factorize(to_three_figures(np.nan_to_num(values.to_numpy(float).T.ravel())))
    on_scale = groups.dtype.kind in "iuf" and bool(groups.notna().all())
    content = {
        "genes": values.columns.astype(str).tolist(),
        "samples": values.index.astype(str).tolist(),
        "groups": groups.tolist() if on_scale else groups.astype("string").fillna("(blank)").tolist(),
        "groupName": str(groups.name),
        "unit": unit,
        "numbers": [float(f"{value:.3g}") for value in distinct],
        "codes": codes.tolist(),
    }
    return {"packed": packed(content), "n_shown": len(values), "n_samples": n_samples}
