"""What StrastiveVI's report says of each type's genes, of states, of ambient RNA and of patients."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pandas as pd

from unbraid import pl
from unbraid._runtime._checks import InputError
from unbraid.report._page import Q, as_image

if TYPE_CHECKING:
    from unbraid.strastive import States, StrastiveVI, Subtypes

_MAX_MAPS = 6
_N_NAMED = 6


def count_calls(genes: pd.DataFrame) -> pd.DataFrame:
    """Give each contrast and cell type a row, most calls first: its calls by direction and cause, and their leaders."""
    rows = []
    tested = genes.dropna(subset="q").sort_values("p", kind="stable")
    for (contrast, cell_type), part in tested.groupby(["contrast", "cell_type"]):
        own = part[part["cause"] == "expression"]
        rows.append(
            {
                "contrast": contrast,
                "cell_type": cell_type,
                "up": (own["log2fc"] > 0).sum(),
                "down": (own["log2fc"] <= 0).sum(),
                "by_states": (part["cause"] == "states").sum(),
                "by_ambient_RNA": (part["cause"] == "ambient").sum(),
                "leading": list(own.get("symbol", own["gene"])[:_N_NAMED]),
                "called": (part["q"] < Q).sum(),
            }
        )
    names = ["contrast", "cell_type", "up", "down", "by_states", "by_ambient_RNA", "leading", "called"]
    table = pd.DataFrame(rows, columns=names)
    return table.sort_values(["contrast", "called"], ascending=[True, False], kind="stable", ignore_index=True)


def below_labels(
    model: StrastiveVI, genes: pd.DataFrame, states: States | None, subtypes: Subtypes | None
) -> dict[str, Any] | None:
    """Gather the facts, computing what is not given. None if the model's only target is a graph."""
    if not model.module.targets:
        return None
    if subtypes is None:
        with suppress(InputError):  # There are too few patients.
            subtypes = model.find_subtypes()
    samples, tests = model.estimate_ambient()
    measured = samples["ambient"].notna().any()
    has_types = model.settings["cell_type_key"] is not None
    return {
        "abundance": model.differential_abundance().drop(columns=["effect", "p_value"]) if has_types else None,
        "states": _states(states or model.find_states(), genes[genes["target"] == model.module.targets[0].name]),
        "ambient": {
            "samples": samples if measured else None,
            "follows": tests[tests["p"] < Q].to_dict("records"),
            "figures": [as_image(pl.ambient_shares(samples, t.name)) for t in model.module.targets if measured],
        },
        "subtypes": subtypes and _subtypes(subtypes),
        "responses": model.responses,
    }


def _states(states: States, genes: pd.DataFrame) -> dict[str, Any]:
    """Tell the types whose states shift from those whose cells have moved, where states explain few of the calls."""
    types = states.cell_types.assign(called=lambda table: table["rising"] + table["falling"])
    types = types[types["called"] > 0].sort_values("called", ascending=False)
    called = genes[genes["q"] < Q]
    explained = (called["cause"] == "states").groupby(called["cell_type"]).mean()
    moved = types["cell_type"].map(explained) < 0.5
    markers = states.genes.assign(name=states.genes.get("symbol", states.genes["gene"]))
    leading = markers.groupby(["cell_type", "direction"])["name"].agg(list).to_dict()
    return {
        "contrast": states.contrast,
        "tested": len(states.cell_types) > 0,
        "shifting": [
            row | {word: leading.get((row["cell_type"], word), []) for word in ("rises", "falls")}
            for row in types[~moved].to_dict("records")
        ],
        "moved": list(types["cell_type"][moved]),
        "markers": states.genes,
        "maps": {name: as_image(pl.state_map(states, name)) for name in types["cell_type"][:_MAX_MAPS]},
    }


def _subtypes(subtypes: Subtypes) -> dict[str, Any]:
    genes = subtypes.programmes.assign(name=subtypes.programmes.get("symbol", subtypes.programmes["gene"]))
    programmes = genes.groupby("programme").agg(
        stability=("stability", "first"),
        cell_types=("cell_type", lambda names: ", ".join(names.value_counts().index[:3])),
        genes=("name", lambda names: ", ".join(names.unique()[:10])),
    )
    return {
        "summary": str(subtypes),
        "found": subtypes.donors["subtype"].nunique() > 1,
        "donors": subtypes.donors.drop(columns="split"),
        "programmes": programmes.rename(columns={"cell_types": "mostly_in", "genes": "leading_genes"}).reset_index(),
        "maps": {axes: as_image(pl.donor_map(subtypes, axes=axes)) for axes in ("programme", "pc")},
    }
