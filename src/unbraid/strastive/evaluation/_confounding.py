"""Which other properties of the donors move with the target."""

import numpy as np
import pandas as pd

from unbraid._runtime._checks import examples
from unbraid._stats._permutation import ALPHA, Relabellings, p_value
from unbraid.strastive.data._study import Study, determines
from unbraid.strastive.data._units import find_units, unit_labels, unit_means

_MAX_CLASSES = 200
_DEPTHS = {"sequencing depth": "depth", "detected genes": "detected"}
_COLUMNS = ["target", "column", "r", "p_value", "aliased", "confounded", "declared"]


def find_confounders(study: Study, rng: np.random.Generator) -> pd.DataFrame:
    """Test every column of `obs`, and depth, against each target, with donors as the replicates."""
    candidates = _candidates(study)
    rows = []
    declared = {covariate.name for covariate in study.covariates}
    for target in study.labelled("target"):
        values = study.column(target)
        units = find_units(study.donor, values)
        design = unit_means(study.design(target)[:, : len(target.levels) or 1], units)
        relabellings = Relabellings.draw(unit_labels(study.donor, units), design, rng)
        own = {target.name, target.predicted, *target.score_columns}
        for name, column in candidates.items():
            if name in own or name.partition(":")[2] in own or column[units >= 0].nunique() < 2:
                continue
            aliased = False
            if pd.api.types.is_numeric_dtype(column):
                means = unit_means(column.to_numpy(float, na_value=np.nan)[:, None], units)
            elif column.nunique() > _MAX_CLASSES or determines(column, study.donor):
                continue  # Names of cells or of samples.
            else:
                means = pd.crosstab(units, column.astype(str).to_numpy(), normalize="index").loc[0:].to_numpy()
                aliased = determines(column, values)
            r = relabellings.correlations(design, means)
            p = p_value(np.square(r).sum(axis=(1, 2)))
            rows.append((target.name, name, np.abs(r[0]).max(), p, aliased, aliased or p <= ALPHA, name in declared))
    return (
        pd.DataFrame(rows, columns=_COLUMNS)
        .astype({"confounded": bool, "declared": bool})
        .sort_values(["target", "p_value"], ignore_index=True)
    )


def advice(confounders: pd.DataFrame) -> list[str]:
    """Word a warning for each target that is confounded with something that the model was not told of."""
    notes = []
    for target, rows in confounders[confounders["confounded"] & ~confounders["declared"]].groupby("target"):
        note = f"The target {target!r} is confounded with {examples(rows['column'], 10)}, which the model may learn."
        # Nothing can be adjusted for a column that fixes the target, and depth is not a column.
        if len(columns := rows["column"][~rows["aliased"] & ~rows["column"].isin(list(_DEPTHS))]):
            note += f" Adjust for {examples(columns, 10)} (`--adjust`, or covariate keys) unless the target causes it."
        notes.append(f"{note} One column in twenty is flagged by chance; see the table of confounders.")
    return notes


def _candidates(study: Study) -> dict[str, pd.Series]:
    skipped = {study.roles.donor_key, study.roles.split_key, "split", "in_distribution"}
    columns = {str(name): column for name, column in study.cells.obs().items() if name not in skipped}
    columns = columns if study.kept.all() else {name: column.where(study.kept) for name, column in columns.items()}
    columns |= {name: column for (_, name), column in study.values.items() if column.nunique() > 1}
    summary = study.cells.summary
    columns |= {name: np.log(summary[key]) for name, key in _DEPTHS.items()}
    return {name: column for name, column in columns.items() if not name.rpartition(":")[2].startswith("_scvi")}
