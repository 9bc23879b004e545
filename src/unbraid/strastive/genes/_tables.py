"""The tables that users get: tests joined over targets, with each call's cause and each gene's symbol."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from unbraid._runtime._checks import InputError
from unbraid._stats._effects import effect_table
from unbraid._stats._permutation import ALPHA
from unbraid._stats._regression import weighted_least_squares
from unbraid.pp._identifiers import gene_symbols
from unbraid.strastive._inference import Inference
from unbraid.strastive._options import require_choice
from unbraid.strastive.data._study import ALL, Study
from unbraid.strastive.data._units import unit_labels, unit_means
from unbraid.strastive.genes._abundance import abundance_effects
from unbraid.strastive.genes._attribution import attribute
from unbraid.strastive.genes._comparisons import Comparison, Contrast
from unbraid.strastive.genes._gene_tests import KEYS, beside_states, gene_effects, no_effects
from unbraid.strastive.genes._states import Landscape, States
from unbraid.strastive.genes._sums import CleanCounts


def expression_table(study: Study, asked: list[Comparison], between: Sequence[str] | None = None) -> pd.DataFrame:
    """Test every gene of the data."""
    counts = CleanCounts.of(study, every_gene=True, samples=asked[0].samples)  # Several are all of the targets.
    if between is not None:
        if isinstance(between, str) or len(set(between)) != 2 or len(between) != 2:
            raise InputError(f"`between` takes two different cell types, not {between!r}.")
        for name in between:
            require_choice("Each of between", name, sorted(set(study.cell_type[study.kept])))
    tables = {each.target: _with_causes(study, counts, each, between) for each in asked}
    return with_symbols(_joined(tables), counts.cells.features)


def _with_causes(
    study: Study, counts: CleanCounts, comparison: Comparison, between: Sequence[str] | None = None
) -> pd.DataFrame:
    """Test the genes, and work out how much of each call the shift between states gives."""
    table = gene_effects(counts, comparison, by_type=study.cell_type_key is not None, between=between)
    table.insert(len(table.columns) - 1, "log2fc_states", np.nan)
    called = table["q"] < ALPHA
    if between is None and called.any():
        modelled = counts if counts.cells is study.cells else CleanCounts.of(study, samples=counts.samples)
        landscape = Landscape.of(modelled, comparison)
        for contrast in comparison.contrasts:
            own = table["contrast"] == contrast.name
            if (rows := own & called).any():
                table.loc[rows, "log2fc_states"] = landscape.expected_changes(contrast, table[rows], counts)
                table.loc[own] = beside_states(table[own])
    return table.drop(columns="weight")


def abundance_table(study: Study, asked: list[Comparison]) -> pd.DataFrame:
    """Test every cell type's proportion."""
    return _joined({each.target: abundance_effects(study.cell_type.to_numpy(), each) for each in asked})


def states_result(study: Study, comparison: Comparison) -> States:
    """Test the states within each type. Several classes are taken together, against the control."""
    comparison = comparison.pooled(study)
    landscape = Landscape.of(CleanCounts.of(study, samples=comparison.samples), comparison)
    states = landscape.states(comparison.contrasts[0])
    return replace(states, genes=with_symbols(states.genes, study.cells.features))


def ambient_tables(study: Study, asked: list[Comparison]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each sample's ambient share, and a test of whether its log follows each contrast."""
    counts = CleanCounts.of(study)
    samples = pd.factorize(np.where(study.kept, counts.samples, np.nan), sort=True)[0]
    shares = counts.ambient.shares[counts.samples]
    columns = {"donor": study.donor} | {target.name: study.column(target) for target in study.labelled("target")}
    if study.roles.sample_key:
        columns["sample"] = study.cells.labels(study.roles.sample_key)
    if study.roles.batch_key:
        columns[study.roles.batch_key] = study.cells.labels(study.roles.batch_key)
    table = pd.DataFrame({name: unit_labels(column, samples) for name, column in columns.items()})
    table["n_cells"] = np.bincount(samples[samples >= 0])
    table["ambient"] = unit_labels(shares, samples) if shares.any() else np.nan
    rows = [
        {"target": each.target, "contrast": contrast.name} | _test_shares(shares, each.units, contrast)
        for each in asked
        for contrast in each.contrasts
    ]
    return table, pd.DataFrame(rows, columns=["target", "contrast", "log2fc", "lower", "upper", "p"])


def _test_shares(shares: np.ndarray, units: np.ndarray, contrast: Contrast) -> dict[str, float]:
    chosen = contrast.replicates(np.bincount(units[units >= 0]))
    if chosen is None or not shares.any():
        return {}
    # A tenth of the mean is added, so that noise in a share near zero is no large fold change.
    means = unit_means(shares[:, None], units)[chosen.rows].T
    logs = np.log(means + means.mean() / 10)
    fit = weighted_least_squares(logs, np.ones_like(logs), chosen.design, chosen.groups)
    error = np.sqrt(np.square(logs - fit.fitted).sum() / chosen.df * fit.covariance[:, 0, 0])
    return {str(key): value for key, value in effect_table(fit.coefficients[:, 0], error, chosen.df).iloc[0].items()}


def ranked_genes(inference: Inference, study: Study, bending: list[str], *, max_cells: int, seed: int) -> pd.DataFrame:
    """Join each target's attributions and tests, largest attributions first. `bending` names the non-linear targets."""
    counts = CleanCounts.of(study, every_gene=True) if study.labelled("target") else None
    features = study.cells.with_every_gene.features
    tables = {}
    for target in (covariate for covariate in study.covariates if covariate.space == "target"):
        bends = target.name in bending
        table = attribute(inference, study, target, bends=bends, max_cells=max_cells, seed=seed)
        if counts is None or target.kind == "graph":
            table = table.merge(no_effects().drop(columns="weight"), how="outer", on=KEYS)
        else:
            every_gene = pd.MultiIndex.from_product([list(target.contrasts()), [ALL], features.index], names=KEYS)
            table = table.merge(every_gene.to_frame(index=False), how="outer", on=KEYS)
            table = table.merge(_with_causes(study, counts, Comparison.of(study, target)), how="outer", on=KEYS)
        order = table.assign(per_type=table["cell_type"] != ALL, size=-table["attribution"].abs())
        tables[target.name] = table.loc[order.sort_values(["contrast", "per_type", "cell_type", "size", "p"]).index]
    return with_symbols(_joined(tables), features)


def _joined(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Stack the tables under `target`, and repeat `log2fc` and `p` as `effect` and `p_value`."""
    table = pd.concat(tables, names=["target"]).reset_index(level=0).reset_index(drop=True)
    return table.assign(effect=table["log2fc"], p_value=table["p"])


def with_symbols(table: pd.DataFrame, features: pd.DataFrame) -> pd.DataFrame:
    """Put `symbol` after `gene`, if genes are named by something else."""
    genes = features[features["modality"] == "rna"].drop(columns="modality")
    symbols = pd.Series(gene_symbols(genes), genes.index)
    if (symbols != genes.index).any():
        table.insert(list(table).index("gene") + 1, "symbol", table["gene"].map(symbols).fillna(table["gene"]))
    return table
