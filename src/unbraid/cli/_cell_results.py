"""The files that `unbraid isolate` and `unbraid predict` write for cells."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

import unbraid as ub
from unbraid._runtime._output import write_h5ad, write_table
from unbraid._runtime._progress import announce
from unbraid.strastive import Evaluation, StrastiveQuery, StrastiveVI, Subtypes

Tables = dict[str, pd.DataFrame]


def write_study(
    model: StrastiveVI,
    evaluation: Evaluation,
    folder: Path,
    settings: dict[str, Any],
    dropped: pd.DataFrame,
    sets: dict[str, list[str]] | None,
    interactions: pd.DataFrame | None,
) -> list[str]:
    """Test the genes, states and patients, and write everything. Returns what is to be said of them."""
    announce("Testing genes, states and subtypes")
    cells = model.annotate(copy=True)
    genes = pd.concat([model.rank_genes(), interactions], ignore_index=True)
    tables = {"genes": genes, "dropped_genes": dropped, "confounders": model.confounders}
    states = None
    subtypes = None
    if model.module.targets:
        states = model.find_states()
        for name in ("abundance_log2fc", "abundance_q", "state_1", "state_2"):
            cells.obs[name] = states.cells[name].to_numpy()
        tables |= {"states": states.genes, "ambient": model.estimate_ambient()[0], "responses": model.responses}
        tables |= _abundance(model, settings["interaction"])
        subtypes, of_patients = _subtypes(model)
        tables |= of_patients
    tested = genes.dropna(subset="q")
    if sets is not None and len(tested):
        tables["pathways"] = ub.tl.pathways(tested, sets, var=cells.var)
    elif sets is not None:
        print("pathways.csv is left out: no gene could be tested, for lack of donors or of a target that is a column.")
    modules = None
    if any(result["signal"] for result in evaluation.targets.values()):
        modules = ub.tl.gene_modules(cells, genes=model.genes, seed=model.seed)
        tables["modules"] = modules.reset_index()
    if evaluation.n_folds:
        tables["donors_out_of_fold"] = model.predict_donors(out_of_fold=evaluation.n_folds)

    announce("Writing the results")
    for name, table in tables.items():
        write_table(table, folder / f"{name}.csv")
    write_evaluation(evaluation, folder)
    lines = write_predictions(model, cells, folder, out_of_fold=bool(settings["folds"]))
    model.save(folder / "model")
    ub.report.isolation(
        model,
        folder / "report.html",
        evaluation=evaluation,
        genes=genes,
        states=states,
        subtypes=subtypes,
        modules=modules,
        pathways=tables.get("pathways"),
        dropped=dropped,
        settings=settings,
    )
    return [*lines, *([] if subtypes is None else [str(subtypes)])]


def _abundance(model: StrastiveVI, interaction: str | None) -> Tables:
    if model.settings["cell_type_key"] is None:
        return {}
    tables = [model.differential_abundance(interaction=key) for key in dict.fromkeys([None, interaction])]
    return {"abundance": pd.concat(tables, ignore_index=True)}


def _subtypes(model: StrastiveVI) -> tuple[Subtypes | None, Tables]:
    """Find the subtypes. Patients who are too few to test are all of one."""
    try:
        subtypes = model.find_subtypes()
    except ub.InputError:
        donors = model.predict_donors()
        target = model.module.targets[0]
        patients = donors[donors[target.name].isin(target.levels[1:])] if target.levels else donors
        return None, {"subtypes": pd.DataFrame({"donor": patients["donor"].unique(), "subtype": 1})}
    tables = {"subtypes": subtypes.donors, "programmes": subtypes.programmes}
    return subtypes, tables | ({"subtype_genes": subtypes.genes} if len(subtypes.genes) else {})


def write_evaluation(evaluation: Evaluation, folder: Path) -> None:
    """Write the verdicts."""
    (folder / "evaluation.json").write_text(json.dumps(evaluation.to_dict(), indent=2), encoding="utf-8")
    write_table(evaluation.cell_types, folder / "cell_types.csv")


def write_predictions(
    model: StrastiveVI | StrastiveQuery, cells: AnnData, folder: Path, *, out_of_fold: bool
) -> list[str]:
    """Write the cells' and the donors' tables. Returns a line for each that the labels do not allow."""
    folder.mkdir(parents=True, exist_ok=True)
    results = AnnData(obs=cells.obs, obsm=dict(cells.obsm), uns={"strastive": cells.uns["strastive"]})
    write_h5ad(results, folder / "cells.h5ad")
    for name, by_cell_type in (("donors.csv", False), ("donors_by_cell_type.csv", True)):
        try:
            write_table(model.predict_donors(by_cell_type=by_cell_type, out_of_fold=out_of_fold), folder / name)
        except ub.InputError as error:
            return [f"{name} is left out. {error} Name the column with `--{'cell-type' if by_cell_type else 'donor'}`."]
    return []
