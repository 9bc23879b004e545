"""Tables of tests: which groups of donors are compared, and how genes are ranked and named."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pandas as pd

from unbraid._runtime._checks import InputError, require_column
from unbraid.pp._identifiers import gene_symbols
from unbraid.strastive._inference import Inference
from unbraid.strastive._options import require_choice
from unbraid.strastive.analysis._attribution import attribute
from unbraid.strastive.analysis._gene_tests import gene_effects
from unbraid.strastive.data._covariates import Covariate, describe, is_quantity
from unbraid.strastive.data._study import ALL, Study


def compare(
    test: Callable[[Study, Covariate], pd.DataFrame],
    study: Study,
    groupby: str | None,
    group1: str | Sequence[str] | None,
    group2: str | None,
) -> pd.DataFrame:
    """Run a test on the column `groupby`, or on every target, and join the tables under `target`."""
    targets, named, tables = study.labelled("target"), group1 is not None or group2 is not None, {}
    if groupby is None and (not targets or (named and len(targets) > 1)):
        raise InputError("Name the column to test, with `groupby`.")
    if groupby == study.cell_type_key is not None:
        raise InputError("The test is made within each cell type. For markers, use `scanpy.tl.rank_genes_groups`.")
    for name in [groupby] if groupby else [target.name for target in targets]:
        column = require_column(study.cells.obs(), name, "`obs`", complete=False)
        target = next((t for t in targets if t.name == name), None)
        if target is None or group2 is not None:
            continuous = not named and is_quantity(column, name, "target")
            control = None if group2 is None else str(group2)
            target = describe(column, name, "target", continuous=continuous, control=control)[0]
        if group1 is not None:
            several = isinstance(group1, Iterable) and not isinstance(group1, str)
            groups = list(map(str, group1 if several else [group1]))
            for group in groups:
                require_choice("group1", group, target.levels[1:])
            target = replace(target, levels=[target.levels[0], *groups])
        tables[name] = test(study.with_values(target, target.read(column)), target)
    return pd.concat(tables, names=["target"]).reset_index(level=0).reset_index(drop=True)


def ranked_genes(inference: Inference, study: Study, bending: list[str], *, max_cells: int, seed: int) -> pd.DataFrame:
    """Join each target's attributions and tests, largest attributions first. `bending` names the non-linear targets."""
    module, tables = inference.module, []
    for target in (covariate for covariate in module.covariates if covariate.space == "target"):
        bends = target.name in bending
        table = attribute(module, study, target, inference.expression, bends=bends, max_cells=max_cells, seed=seed)
        table = table.merge(gene_effects(study, target), how="outer", on=["contrast", "cell_type", "gene"])
        order = table.assign(per_type=table["cell_type"] != ALL, size=-table["attribution"].abs())
        table.insert(0, "target", target.name)
        tables.append(table.loc[order.sort_values(["contrast", "per_type", "cell_type", "size"]).index])
    return with_symbols(pd.concat(tables, ignore_index=True), study.cells.features)


def with_symbols(table: pd.DataFrame, features: pd.DataFrame) -> pd.DataFrame:
    """Put `symbol` after `gene`, if genes are named by something else."""
    genes = features[features["modality"] == "rna"].drop(columns="modality")
    symbols = pd.Series(gene_symbols(genes), genes.index)
    if (symbols != genes.index).any():
        table.insert(list(table).index("gene") + 1, "symbol", table["gene"].map(symbols).fillna(table["gene"]))
    return table
