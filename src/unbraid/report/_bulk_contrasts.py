"""What BuDDI's report says of each contrast."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid import pl, tl
from unbraid.pp import _keys
from unbraid.report._bulk_samples import symbols_of, with_symbols
from unbraid.report._page import Q, as_image, listed
from unbraid.tl._bulk import ANY_TYPE, largest_first

_MAX_DRAWN_CONTRASTS = 6
_MAX_DRAWN_TYPES = 4
_HEAT_MAP_GENES = 40
_NO_TYPE = [_keys.UNASSIGNED, _keys.UNKNOWN]
_GENE_TABLES = ("regulation", "responses", "bulk")


def describe_contrasts(bulk: AnnData, pathways: pd.DataFrame | None) -> dict[str, Any]:
    """Gather each contrast's findings and figures, and the tables of all contrasts with their calls first."""
    results = bulk.uns["buddi"]
    if "responders" not in results:
        return {"contrasts": [], "tables": {}}
    symbols = symbols_of(bulk.var)
    tables = {name: with_symbols(results[name], symbols) for name in _GENE_TABLES if name in results}
    tables = {name: _surest_first(table, "log2fc") for name, table in tables.items()}
    if "regulation" not in tables:
        tables["responses"] = _without_floor(tables["responses"])
    if pathways is not None:
        tables["pathways"] = _surest_first(pathways, "score")
    names = results["responders"]["contrast"].unique()
    contrasts = [_findings(bulk, name, tables) for name in names]
    for place, contrast in enumerate(contrasts):
        contrast["figures"] = _figures(bulk, contrast) if place < _MAX_DRAWN_CONTRASTS else {}
    if pathways is not None:
        sets = tables["pathways"].drop(columns=["p_value", "expected"])
        tables["pathways"] = sets.assign(genes=[listed(filter(None, names.split(";"))) for names in sets["genes"]])
    return {"contrasts": contrasts, "tables": tables}


def _surest_first(table: pd.DataFrame, size: str) -> pd.DataFrame:
    """Put the calls in the reference's types first, then the other calls, then the rest."""
    is_call = table["q"] < Q
    no_type = is_call & table["cell_type"].isin(_NO_TYPE) if "cell_type" in table else is_call
    return table.iloc[np.lexsort((-table[size].abs(), table["q"].clip(lower=1e-6), no_type, ~is_call))]


def _without_floor(responses: pd.DataFrame) -> pd.DataFrame:
    """Mark as unbounded the intervals that a model saved before 0.3 cut off at its floor.

    The floor is a log2 fold change of −6.2, divided for a trend by its range, so it is found as the commonest bound.
    """
    repeats = responses["lower"][responses["lower"] < 0].round(4).value_counts()
    if repeats.empty or repeats.iloc[0] < 0.01 * len(responses):
        return responses
    at_floor = responses["lower"].round(4) == repeats.index[0]
    return responses.assign(lower=responses["lower"].mask(at_floor, -np.inf))


def _findings(bulk: AnnData, name: str, tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    called = {key: table[(table["contrast"] == name) & (table["q"] < Q)] for key, table in tables.items()}
    in_types = called["responses"][~called["responses"]["cell_type"].isin(_NO_TYPE)]
    in_tissue = called.get("regulation")
    verdicts = _verdicts(bulk, name, in_types)
    n_calls = (verdicts["genes up"] + verdicts["genes down"]).set_axis(verdicts["cell_type"])
    n_calls = n_calls.sort_values(ascending=False, kind="stable")
    responded = set(verdicts.query("responded == 'yes'")["cell_type"])
    composition = tl.composition(bulk, contrast=name).drop(columns="contrast")
    shifts = composition[composition["q"] < Q]
    in_state = shifts["cell_state"] != "" if "cell_state" in shifts else np.zeros(len(shifts), bool)
    elsewhere = in_types if in_tissue is None else in_tissue
    has_replication = name in set(bulk.uns["buddi"].get("replication", {"contrast": []})["contrast"])
    return {
        "name": name,
        "tissue": None if in_tissue is None else _by_direction(in_tissue),
        "places": None if in_tissue is None else _places(in_tissue),
        "in_types": _by_direction(in_types),
        "verdicts": verdicts if verdicts["group"].any() else verdicts.drop(columns="group"),
        "yes": {kind: _of_type(in_types, kind) for kind in n_calls.index if kind in responded},
        "calls_without_yes": {kind: n for kind, n in n_calls.items() if n and kind not in responded},
        "no": list(verdicts.query("responded == 'no'")["cell_type"]),
        "open": list(verdicts.query("responded == 'undetermined' and group == ''")["cell_type"]),
        "groups": [
            group.split(" | ") for group in verdicts.query("group != '' and responded != 'yes'")["group"].unique()
        ],
        "n_changed": len(called["bulk"]),
        "unplaced": _by_direction(called["bulk"][~called["bulk"]["gene"].isin(elsewhere["gene"])]),
        "unassigned": _of_type(called["responses"], _keys.UNASSIGNED),
        "in_unknown": _of_type(called["responses"], _keys.UNKNOWN),
        "composition": composition,
        "shifts": shifts[~in_state].to_dict("records"),
        "state_shifts": {kind: rows.to_dict("records") for kind, rows in shifts[in_state].groupby("cell_type")},
        "replication": tl.replication(bulk, contrast=name).drop(columns="contrast") if has_replication else None,
        "pathways": tables["pathways"].query("contrast == @name") if "pathways" in tables else None,
        "sets": dict(list(called["pathways"].groupby("cell_type", observed=True))) if "pathways" in tables else {},
    }


def _verdicts(bulk: AnnData, name: str, calls: pd.DataFrame) -> pd.DataFrame:
    """Return each type's verdict, with its numbers of calls."""
    verdicts = bulk.uns["buddi"]["responders"].query("contrast == @name").drop(columns="contrast")
    verdicts = verdicts.astype(dict.fromkeys(["cell_type", "responded", "group"], str))
    for column, rows in (("genes up", calls["log2fc"] > 0), ("genes down", calls["log2fc"] < 0)):
        verdicts[column] = calls["cell_type"][rows].value_counts().reindex(verdicts["cell_type"], fill_value=0).array
    return verdicts


def _by_direction(calls: pd.DataFrame) -> dict[str, Any]:
    """Return the number of calls, and the genes that rose and that fell, largest first."""
    calls = largest_first(calls)
    rose = calls["log2fc"] > 0
    return {"n": len(calls), "up": list(calls["gene"][rose]), "down": list(calls["gene"][~rose])}


def _of_type(calls: pd.DataFrame, cell_type: str) -> dict[str, Any]:
    return _by_direction(calls[calls["cell_type"] == cell_type])


def _places(calls: pd.DataFrame) -> dict[str, int]:
    """Count the tissue's calls that are placed in one type, in a set of types, and nowhere."""
    places = calls["cell_types"].astype(str)
    n_any = int((places == ANY_TYPE).sum())
    n_sets = int(places.str.contains(" | ", regex=False).sum())
    return {"one": len(calls) - n_sets - n_any, "several": n_sets, "any": n_any}


def _figures(bulk: AnnData, contrast: dict[str, Any]) -> dict[str, Any]:
    name = contrast["name"]
    called = [kind for kind, genes in contrast["yes"].items() if genes["n"]] + list(contrast["calls_without_yes"])
    in_tissue = contrast["tissue"] is not None and contrast["tissue"]["n"] > 0
    drawn = [ANY_TYPE, *called] if in_tissue else called
    figures: dict[str, Any] = {
        "composition": as_image(pl.composition(bulk, contrast=name, q=Q)),
        "volcanoes": {kind: as_image(pl.volcano(bulk, kind, contrast=name, q=Q)) for kind in drawn[:_MAX_DRAWN_TYPES]},
    }
    if in_tissue:
        figures["regulation"] = as_image(pl.regulation(bulk, contrast=name, q=Q))
    if contrast["replication"] is not None:
        figures["replication"] = as_image(pl.replication(bulk, contrast=name))
    if called:
        n_genes = max(1, _HEAT_MAP_GENES // len(called))
        figures["heat_map"] = as_image(pl.response_heatmap(bulk, contrast=name, n_genes=n_genes, q=Q))
    if contrast["pathways"] is not None and len(contrast["pathways"]):
        figures["pathways"] = as_image(pl.pathways(contrast["pathways"], q=Q))
    return figures
