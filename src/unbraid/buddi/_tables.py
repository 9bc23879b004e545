"""Answers as labelled tables."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from unbraid.buddi._responses import Posterior
from unbraid.buddi._verdicts import Verdicts

RESPONSE_COLUMNS = ["contrast", "cell_type", "gene", "log2fc", "lower", "upper", "q"]
BULK_COLUMNS = ["contrast", "gene", "log2fc", "lower", "upper", "q"]
RESPONDER_COLUMNS = ["contrast", "cell_type", "responded", "group", "evidence", "p"]


def q_values(false_sign: np.ndarray) -> np.ndarray:
    """Return, for each call, the mean chance of a false sign among the calls at least as sure.

    A call that is as likely wrong as right keeps its own chance, or it could ride on many sure ones.
    """
    ordered = np.sort(false_sign.astype(float))
    running = ordered.cumsum() / np.arange(1, len(ordered) + 1)
    return np.where(false_sign < 0.5, running[np.searchsorted(ordered, false_sign, side="right") - 1], false_sign)


def posterior_rows(posterior: Posterior, genes: pd.Index, types: Sequence[str], wanted: Tensor) -> pd.DataFrame:
    """Lay out the `wanted` pairs of a posterior (both genes by types), type by type, in log2 units."""
    type_numbers, gene_numbers = wanted.T.nonzero().T
    logs = {"log2fc": posterior.mean, "lower": posterior.lower, "upper": posterior.upper}
    return pd.DataFrame(
        {
            "cell_type": np.array(types, object)[type_numbers.numpy()],
            "gene": genes[gene_numbers.numpy()],
            **{name: values[gene_numbers, type_numbers].numpy() / math.log(2) for name, values in logs.items()},
            "false_sign": posterior.false_sign[gene_numbers, type_numbers].numpy(),
        }
    )


def contrast_table(name: str, rows: pd.DataFrame, unit: float) -> pd.DataFrame:
    """Give some rows of one contrast their q-values, and put a trend's effects per unit."""
    table = rows.copy()
    table[["log2fc", "lower", "upper"]] /= unit
    return table.assign(contrast=name, q=q_values(table["false_sign"].to_numpy()))[RESPONSE_COLUMNS]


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
