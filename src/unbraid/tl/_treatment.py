"""Whether a treatment changes predicted age, with donors as the replicates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import linalg, stats

from unbraid._runtime._checks import InputError, examples, require_column


def treatment_effect(
    adata: AnnData,
    treatment_key: str,
    control: str,
    *,
    donor_key: str,
    target: str = "age",
    cell_type_key: str | None = None,
    adjust: Sequence[str] = (),
) -> pd.DataFrame:
    """Test each treatment's effect on a predicted number, adjusted for its true value.

    Predictions shrink towards the mean, so comparing "predicted minus true age" would make any older group look
    rejuvenated. This regresses donors' mean predictions on treatment and true age instead. If half the donors or
    more gave both treated and control cells, those donors are compared with themselves.

    Parameters
    ----------
    adata
        Cells annotated by :meth:`unbraid.StrastiveVI.annotate`, none of which trained the model.
    treatment_key, control
        The column of treatments, and the one that the others are compared with.
    donor_key
        The column of donors.
    target
        The model's target. Its column must hold numbers.
    cell_type_key
        Also test each cell type. The row for `all` then removes the types' mean differences first, so that
        a change of composition is no effect.
    adjust
        Further columns to adjust for, such as sex or batch.

    Returns
    -------
    A row for each `treatment` and `cell_type`: the `effect` in the target's unit, its 90% interval `lower` to `upper`,
    `p_value`, `q`, `n_donors` and whether the test was `paired`. A type with too few donors has blanks.

    Examples
    --------
    >>> obs = pd.DataFrame({"mouse": list("abcdef"), "diet": ["normal", "fasting"] * 3, "age": [3, 3, 12, 12, 24, 24]})
    >>> obs["predicted_age"] = [5.0, 3.1, 12.2, 9.9, 21.0, 19.2]
    >>> table = ub.tl.treatment_effect(ad.AnnData(obs=obs.rename(index=str)), "diet", "normal", donor_key="mouse")
    >>> table[["treatment", "effect"]].round(1)
      treatment  effect
    0   fasting    -2.0
    """
    obs = adata.obs
    if f"predicted_{target}" not in obs:
        raise InputError(f"The cells have no `predicted_{target}`. Call `model.annotate(adata)` first.")
    if "split" in obs and (obs["split"] == "train").any():
        raise InputError("Some of these cells trained the model. Leave out those with `split == 'train'`.")
    for key in (target, f"predicted_{target}"):
        if not pd.api.types.is_numeric_dtype(require_column(obs, key, "`obs`")):
            raise InputError(f"Column {key!r} must hold numbers. Convert it, for example '18m' to 18.")
    treatment, donor = (require_column(obs, key, "`obs`").astype(str) for key in (treatment_key, donor_key))
    levels = sorted(set(treatment) - {str(control)})
    if len(levels) != treatment.nunique() - 1 or not levels:
        raise InputError(
            f"{treatment_key!r} needs the control {control!r} and another level. "
            f"It has {examples(treatment.unique(), 10)}."
        )
    covariates = pd.get_dummies(
        pd.DataFrame({key: require_column(obs, key, "`obs`") for key in (target, *adjust)}), dtype=float
    )
    predicted = obs[f"predicted_{target}"].to_numpy(float)
    subsets = {"all": np.ones(len(obs), bool)}
    if cell_type_key:
        types = require_column(obs, cell_type_key, "`obs`").astype(str).to_numpy()
        if "all" in types:
            raise InputError(f"{cell_type_key!r} has a type 'all', which is the name of the overall row. Rename it.")
        subsets |= {name: types == name for name in np.unique(types)}
        predicted = predicted - _type_offsets(predicted, types, [donor.to_numpy(), treatment.to_numpy()])
    rows = []
    for level in levels:
        cells = pd.DataFrame(np.column_stack([predicted, treatment == level, covariates]))
        for name, subset in subsets.items():
            kept = subset & treatment.isin([level, str(control)]).to_numpy()
            means = cells[kept].groupby([donor.to_numpy()[kept], treatment.to_numpy()[kept]]).mean()
            rows.append({"treatment": level, "cell_type": name} | _regress(means))
    table = pd.DataFrame(
        rows, columns=["treatment", "cell_type", "effect", "lower", "upper", "p_value", "q", "n_donors", "paired"]
    )
    tested = table["p_value"].notna()
    if not tested.any():
        raise InputError(
            f"There are too few donors for a test, or {treatment_key!r} is tied to {examples([target, *adjust])}."
        )
    table.loc[tested, "q"] = stats.false_discovery_control(table.loc[tested, "p_value"])
    return table


def _type_offsets(predicted: np.ndarray, types: np.ndarray, samples: list[np.ndarray]) -> np.ndarray:
    """Each cell's type's mean difference from the other types of the same sample."""
    indicators = pd.get_dummies(types, dtype=float)
    within = (indicators - indicators.groupby(samples).transform("mean")).to_numpy()
    return indicators.to_numpy() @ np.linalg.lstsq(within, predicted, rcond=1e-8)[0]


def _regress(means: pd.DataFrame) -> dict[str, float]:
    """Regress column 0 on column 1, adjusted for the rest. The index is donor and treatment."""
    from statsmodels.regression.linear_model import OLS

    sizes = means.groupby(level=0).size()
    paired = bool((sizes > 1).mean() >= 0.5)
    # An unpaired test takes one row of each donor: the treated one, of the few that have both.
    means = (
        means.loc[sizes.index[sizes > 1]]
        if paired
        else means.sort_values(by=[means.columns[1]]).groupby(level=0).tail(1)
    )
    donors = means.index.get_level_values(0)
    result: dict[str, float] = {"n_donors": donors.nunique(), "paired": paired}
    if len(means) < 3:
        return result
    nuisance = np.column_stack([pd.get_dummies(donors) if paired else np.ones(len(means)), means.iloc[:, 2:]]).astype(
        float
    )
    design = np.column_stack([means.iloc[:, 1], nuisance])
    rank = np.linalg.matrix_rank(design)
    # The treatment must add a direction to the other columns, which may depend on each other.
    if len(means) - rank < 2 or rank == np.linalg.matrix_rank(nuisance):
        return result
    fit = OLS(means.iloc[:, 0].to_numpy(), np.column_stack([design[:, 0], linalg.orth(nuisance)])).fit()
    lower, upper = fit.conf_int(alpha=0.1)[0]
    return result | {"effect": fit.params[0], "lower": lower, "upper": upper, "p_value": fit.pvalues[0]}
