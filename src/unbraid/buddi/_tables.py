"""Answers as labelled tables."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats
from torch import Tensor

from unbraid.buddi._responses import Posterior
from unbraid.buddi._verdicts import Verdicts

RESPONSE_COLUMNS = ["contrast", "cell_type", "gene", "log2fc", "lower", "upper", "q"]
BULK_COLUMNS = ["contrast", "gene", "log2fc", "lower", "upper", "p", "q"]
RESPONDER_COLUMNS = ["contrast", "cell_type", "responded", "group", "evidence", "p"]


def q_values(false_sign: np.ndarray) -> np.ndarray:
    """Return, for each call, the mean chance of a false sign among the calls at least as sure.

    A call that is as likely wrong as right keeps its own chance, or it could ride on many sure ones.
    """
    ordered = np.sort(false_sign.astype(float))
    running = ordered.cumsum() / np.arange(1, len(ordered) + 1)
    return np.where(false_sign < 0.5, running[np.searchsorted(ordered, false_sign, side="right") - 1], false_sign)


def t_test_columns(change: Tensor, error: Tensor, df: float, unit: float) -> dict[str, np.ndarray]:
    """Turn natural-log changes and their errors into `log2fc` per `unit`, its interval, `p` and `q` (by BH)."""
    log2fc, doubt = (x.double().numpy() / math.log(2) / unit for x in (change, error))
    p, margin = 2 * stats.t.sf(np.abs(log2fc / doubt), df), stats.t.isf(0.05, df) * doubt
    bounds = {"lower": log2fc - margin, "upper": log2fc + margin}
    return {"log2fc": log2fc, **bounds, "p": p, "q": stats.false_discovery_control(p)}


def response_table(
    name: str, posterior: Posterior, genes: pd.Index, types: Sequence[str], wanted: Tensor, unit: float
) -> pd.DataFrame:
    """Lay out the `wanted` pairs of a posterior (both genes by types), type by type, in log2 per `unit`."""
    type_numbers, gene_numbers = wanted.T.nonzero().T
    logs = {"log2fc": posterior.mean, "lower": posterior.lower, "upper": posterior.upper}
    return pd.DataFrame(
        {
            "contrast": name,
            "cell_type": np.array(types, object)[type_numbers.numpy()],
            "gene": genes[gene_numbers.numpy()],
            **{key: values[gene_numbers, type_numbers].numpy() / math.log(2) / unit for key, values in logs.items()},
            "q": q_values(posterior.false_sign[gene_numbers, type_numbers].numpy()),
        }
    )


def responder_table(name: str, verdicts: Verdicts, types: Sequence[str]) -> pd.DataFrame:
    """Lay out the verdicts. `types` may end with the unknown, which can be in a group but has no row of its own."""
    group = {k: " | ".join(types[j] for j in members) for members in verdicts.groups for k in members}
    rows = [
        (
            name,
            cell_type,
            "yes" if verdicts.yes[k] else "no" if verdicts.no[k] else "undetermined",
            group.get(k, ""),
            float(verdicts.evidence[k]),
            float(verdicts.p[k]),
        )
        for k, cell_type in enumerate(types)
    ]
    return pd.DataFrame(rows, columns=RESPONDER_COLUMNS).query("cell_type != 'unknown'")


def stack(tables: Sequence[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    """Join tables, of which there may be none."""
    filled = [table for table in tables if len(table)]
    return pd.concat(filled, ignore_index=True)[list(columns)] if filled else pd.DataFrame(columns=list(columns))
