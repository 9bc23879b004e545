"""Which other properties of the donors move with the target."""

import numpy as np
import pandas as pd

from unbraid.strastive._permutation import ALPHA, Relabellings, find_units, p_value, unit_labels, unit_means
from unbraid.strastive._study import Study, determines

_MAX_CLASSES = 200
_COLUMNS = ["target", "column", "r", "p_value", "aliased", "confounded"]


def find_confounders(study: Study, rng: np.random.Generator) -> pd.DataFrame:
    """Test every column of `obs`, and depth, against each target, with donors as the replicates."""
    candidates = _candidates(study)
    rows = []
    for target in study.labelled("target"):
        values = study.values[target.name]
        units = find_units(study.donor, values)
        design = unit_means(study.design(target), units)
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
            rows.append((target.name, name, np.abs(r[0]).max(), p, aliased, aliased or p <= ALPHA))
    return (
        pd.DataFrame(rows, columns=_COLUMNS)
        .astype({"confounded": bool})
        .sort_values(["target", "p_value"], ignore_index=True)
    )


def _candidates(study: Study) -> dict[str, pd.Series]:
    skipped = {study.roles.donor_key, study.roles.split_key, "split"}
    columns = {str(name): column for name, column in study.cells.obs().items() if name not in skipped}
    columns |= {str(name): column for name, column in study.values.items()}
    summary = study.cells.summary
    columns |= {"sequencing depth": np.log(summary["depth"]), "detected genes": np.log(summary["detected"])}
    return {name: column for name, column in columns.items() if not name.rpartition(":")[2].startswith("_scvi")}
