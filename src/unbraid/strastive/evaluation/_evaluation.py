"""Did it work? Held-out figures for each target and cell type, beside baselines, and probes of both spaces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from unbraid._runtime._checks import examples
from unbraid._stats._permutation import ALPHA
from unbraid.strastive._inference import Latents, Scores
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL, Study, filled
from unbraid.strastive.data._units import find_units, unit_labels, unit_means
from unbraid.strastive.evaluation._probes import MAX_FITTING_CELLS, boosted_trees, edge_test, fit_ridge, score
from unbraid.strastive.evaluation._signal import HeldOut, with_verdicts

_PROBE_COLUMNS = ["covariate", "space", "metric", "value", "chance", "note"]
Parts = list[tuple[np.ndarray, np.ndarray]]


@dataclass(repr=False)
class Evaluation:
    """The result of :meth:`unbraid.StrastiveVI.evaluate`. Printing it gives the answer in words.

    Attributes
    ----------
    targets
        Under each target's name: `signal`, `verdict` (`signal`, `none` or `undetermined`), `summary`, `p_value` (the
        smallest adjusted one), `cell_types` (those with a signal), `linear` (false if a number's effect is found to
        bend), `held_out`, `n_donors`, `confounded_with`, and `scores` for the model and each baseline.
    cell_types
        A row for each `target` and `cell_type`: `signal`, `score` (donors' held-out AUC or r), `p_value` (adjusted over
        types), `verdict`, `bend_p_value` (for an effect that is not linear in a number), `n_donors`, `n_cells`,
        and the score's `metric`. Without cell types there is one row, `all`.
    probes
        A row for each `covariate` and `space`, with the `metric`, its `value` on test cells, `chance`, and a `note`
        that says why a value is missing.
    n_folds
        The number of folds in which every donor was judged, or 0.
    """

    targets: dict[str, dict[str, Any]]
    cell_types: pd.DataFrame
    probes: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=_PROBE_COLUMNS))
    n_folds: int = 0

    @classmethod
    def of(cls, results: dict[str, tuple[dict[str, Any], pd.DataFrame]]) -> "Evaluation":
        """Join each target's summary and table of types."""
        tables = {
            name: table.iloc[min(1, len(table) - 1) :].assign(metric=result["metric"])
            for name, (result, table) in results.items()
        }
        cell_types = pd.concat(tables, names=["target"]).reset_index(level=0).reset_index(drop=True)
        return cls({name: result for name, (result, _) in results.items()}, cell_types)

    @property
    def scores(self) -> pd.DataFrame:
        """The model's and the baselines' figures, by target, method and unit (cells or donors)."""
        rows = {
            (target, method, unit): figures
            for target, result in self.targets.items()
            for method, units in result["scores"].items()
            for unit, figures in units.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["target", "method", "unit"])

    def to_dict(self) -> dict[str, Any]:
        """Return `targets`, with the probes under each, ready for JSON: undefined figures are None."""
        probes = self.probes.to_dict("records")
        return _without_nan({name: result | {"probes": probes} for name, result in self.targets.items()})

    def __repr__(self) -> str:
        return "\n".join(result["summary"] for result in self.targets.values())


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and np.isnan(value) else value


def conclude(
    target: Covariate, table: pd.DataFrame, scores: dict[str, Any], held_out: str, obstacle: str
) -> dict[str, Any]:
    """Put a target's table of types into a verdict and words. `obstacle` is the reason if there can be no verdict."""
    p = float(table["p_value"].min())
    n_donors = int(table["n_donors"].iloc[0])
    types = list(table["cell_type"].iloc[1:][table["signal"].iloc[1:]])
    verdict = "undetermined" if np.isnan(p) else "signal" if p <= ALPHA else "none"
    bends = bool((table["bend_p_value"] <= ALPHA).any())
    unit = "cells" if target.kind == "graph" else "donors"
    metric = "r" if target.kind == "continuous" else "auc"
    figures = "; ".join(f"{name} {units[unit][metric]:.2f}" for name, units in scores.items())
    if target.kind == "graph":
        words = f"among held-out cells (p = {p:.2g}, shuffling cells, not donors). AUC of edges: {figures}."
    else:
        words = f"on {n_donors} held-out donors (p = {p:.2g}). Donors' {metric.upper() if target.levels else 'r'}"
        words += f"{' over all types' * (len(table) > 1)}: {figures}."
    summary = {
        "signal": f"signal {words}" + f" Cell types with a signal: {examples(types, 20)}." * bool(types),
        "none": f"no signal {words} Do not interpret its target space or attributions.",
        "undetermined": f"undetermined, because {obstacle}.",
    }[verdict]
    return {
        "signal": verdict == "signal",
        "verdict": verdict,
        "summary": f"{target.name}: {summary}" + " Its effect is not linear." * bends,
        "confounded_with": [],
        "p_value": p,
        "cell_types": types,
        "linear": not bends,
        "metric": metric,
        "held_out": held_out,
        "n_donors": n_donors,
        "scores": scores,
    }


def evaluate_cohort(predictions: list[HeldOut], rng: np.random.Generator, *, known_new: bool) -> Evaluation:
    """Judge predictions for another cohort. There is no verdict unless its donors are known to be new."""
    results = {}
    for held in predictions:
        table = held.test(rng)
        obstacle = f"its {table['n_donors'].iloc[0]} labelled donors are too few or too alike for a significant result"
        if not known_new:
            table = with_verdicts(table.assign(p_value=np.nan, bend_p_value=np.nan))
            obstacle = (
                "a saved model holds no donors' names, and cannot tell whether these donors trained it. If none did, "
                "say so with `--new-donors` (`new_donors=True`)"
            )
        result = conclude(held.target, table, {"model": held.figures(held.scores)}, "a new cohort", obstacle)
        if result["signal"]:
            result["summary"] += " This holds only if none of these donors trained the model under another name."
        results[held.target.name] = result, table
    return Evaluation.of(results)


def held_out(study: Study, target: Covariate, scores: np.ndarray, rows: np.ndarray, *, folds: bool) -> HeldOut:
    """Gather the predictions for some `rows` of the study. `scores` has an entry for each of them."""
    types = study.cell_type.iloc[rows] if study.cell_type_key else None
    values = study.column(target).iloc[rows]
    donor = study.donor.iloc[rows]
    # A signal must not come from a background, such as sex. Cell types get their own tests, and donors are the units.
    backgrounds = [
        c for c in study.labelled("background") if c.name not in (study.cell_type_key, study.roles.donor_key)
    ]
    adjusted = np.hstack([study.nuisances(), *(filled(study.design(c), c) for c in backgrounds)])
    return HeldOut(target, values, scores, donor, types, adjusted[rows], folds)


@dataclass
class Evaluator:
    """Scores a fitted model. Every array has a row for each cell of the study.

    Attributes
    ----------
    latents
        Each space's posterior means.
    scores
        Out-of-fold if there are `folds`, and otherwise from the model fitted on `split`.
    inputs
        Gives the normalised expression of some rows, which the baselines learn from.
    """

    study: Study
    split: np.ndarray
    folds: np.ndarray | None
    latents: Latents
    scores: Scores
    inputs: Callable[[np.ndarray], np.ndarray]
    confounders: pd.DataFrame
    seed: int

    def run(self, *, baselines: bool) -> Evaluation:
        """Evaluate every target and, with `baselines`, fit the baselines and probes too."""
        evaluation = Evaluation.of(
            {
                target.name: (self._graph if target.kind == "graph" else self._labelled)(target, baselines)
                for target in self.study.covariates
                if target.space == "target"
            }
        )
        evaluation.n_folds = 0 if self.folds is None else int(self.folds.max()) + 1
        for name, result in evaluation.targets.items():
            flagged = self.confounders[(self.confounders["target"] == name) & self.confounders["confounded"]]
            result["confounded_with"] = list(flagged["column"])
            if len(undeclared := flagged["column"][~flagged["declared"]]):
                result["summary"] += f" It is confounded with {examples(undeclared, 10)}."
        if baselines:
            probed = [c for c in self.study.covariates if c.space != "nuisance"]
            rows = [(c.name, space, *self._probe(c, self.latents[space])) for c in probed for space in self.latents]
            evaluation.probes = pd.DataFrame(rows, columns=_PROBE_COLUMNS)
        return evaluation

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _fitting_rows(self, allowed: np.ndarray) -> np.ndarray:
        return np.sort(self._rng().permutation(np.flatnonzero(allowed))[:MAX_FITTING_CELLS])

    def _labelled(self, target: Covariate, baselines: bool) -> tuple[dict[str, Any], pd.DataFrame]:
        known = self.study.column(target).notna().to_numpy()
        donor = self.study.donor
        if self.folds is None:
            parts = [(self.split == "train", self.split == "test")]
        else:
            parts = [(self.folds != fold, self.folds == fold) for fold in range(self.folds.max() + 1)]
        rows = np.flatnonzero(np.any([test for _, test in parts], axis=0))
        held = held_out(self.study, target, self.scores[target.name][rows], rows, folds=self.folds is not None)
        methods = {"model": held.scores}
        if baselines:
            parts = [(train & known, test & known) for train, test in parts if (test & known).any()]
            methods |= {name: values[rows] for name, values in self._baselines(target, parts).items()}
        table = held.test(self._rng())
        scores = {name: held.figures(values) for name, values in methods.items()}
        remedy = "Cross-validation (`--folds`) holds out every donor" if self.folds is None else "More are needed"
        obstacle = f"{table['n_donors'].iloc[0]} held-out donors are too few for any result to be significant. {remedy}"
        where = "test donors" if self.folds is None else "every donor, in folds"
        if (
            self.folds is None
            and donor.iloc[rows].isin(donor[np.isin(self.split, ["train", "validation"])].unique()).any()
        ):
            table = with_verdicts(table.assign(p_value=np.nan, bend_p_value=np.nan))
            where = "cells"
            obstacle = "test cells share donors with training cells, so the model may only recognise donors"
        return conclude(target, table, scores, where, obstacle), table

    def _baselines(self, target: Covariate, parts: Parts) -> dict[str, np.ndarray]:
        design = self.study.design(target)[:, : len(target.levels) or 1]
        donor = self.study.donor.to_numpy()
        units = find_units(self.study.donor, self.study.column(target))
        depth = np.log(self.study.cells.summary[["depth", "detected"]].to_numpy())
        scores = {name: np.full(design.shape, np.nan) for name in ("ridge", "ridge on donors", "depth")}
        for train, test in parts:
            rows = self._fitting_rows(train)
            cells = self.inputs(rows)
            own = units[rows]
            means = unit_means(cells, own), unit_means(design[rows], own), unit_labels(donor[rows], own)
            ridges = {
                "ridge": fit_ridge(cells, design[rows], donor[rows], own),
                "ridge on donors": fit_ridge(*means, np.arange(len(means[0]))),
            }
            for chunk in np.array_split(np.flatnonzero(test), 1 + test.sum() // MAX_FITTING_CELLS):
                cells = self.inputs(chunk)
                for name, ridge in ridges.items():
                    scores[name][chunk] = ridge(cells)
            scores["depth"][test] = boosted_trees(target, depth[rows], design[rows], depth[test])
        return scores

    def _graph(self, target: Covariate, baselines: bool) -> tuple[dict[str, Any], pd.DataFrame]:
        test = np.flatnonzero(self.split == "test")
        methods = {"model": self.latents["target"][test]}
        if baselines and len(test):
            inputs = self.inputs(self._fitting_rows(self.split == "train"))
            pca = PCA(min(methods["model"].shape[1], *inputs.shape), random_state=0).fit(inputs)
            chunks = np.array_split(test, 1 + len(test) // MAX_FITTING_CELLS)
            methods["pca"] = np.vstack([pca.transform(self.inputs(chunk)) for chunk in chunks])
            methods["depth"] = np.log(self.study.cells.summary[["depth", "detected"]].to_numpy()[test])
        scores = {name: {"cells": {"auc": self._edge_test(target, points)[0][0]}} for name, points in methods.items()}
        types = self.study.cell_type.iloc[test]
        donor = self.study.donor.iloc[test]
        subsets = {ALL: np.ones(len(test), bool)}
        subsets |= {name: (types == name).to_numpy() for name in sorted(set(types)) if self.study.cell_type_key}
        auc, p = self._edge_test(target, methods["model"], np.array(list(subsets.values())))
        table = pd.DataFrame({"cell_type": list(subsets), "score": auc, "p_value": p})
        table["n_donors"] = [donor[subset].nunique() for subset in subsets.values()]
        table = with_verdicts(table.assign(n_cells=[subset.sum() for subset in subsets.values()]))
        return conclude(target, table, scores, "test cells", "no edge joins two test cells"), table

    def _edge_test(
        self, covariate: Covariate, points: np.ndarray, subsets: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        test = self.split == "test"
        graph = self.study.graphs[covariate.name][test][:, test]
        groups = self.study.graph_groups(covariate)[test]
        return edge_test(points, graph, groups, self._rng(), subsets)

    def _probe(self, covariate: Covariate, points: np.ndarray) -> tuple[str, float, float, str]:
        test = self.split == "test"
        if covariate.kind == "graph":
            auc = self._edge_test(covariate, points[test])[0][0]
            return "auc", auc, 0.5, "No edge joins two test cells." * bool(np.isnan(auc))
        values = self.study.column(covariate)
        design = self.study.design(covariate)
        known = values.notna().to_numpy()
        rows = self._fitting_rows(known & (self.split == "train"))
        test = known & test
        metric = {0: "r", 2: "auc"}.get(len(covariate.levels), "accuracy")
        chance = {"r": 0.0, "auc": 0.5}.get(metric, float(design[test].sum(axis=0).max() / max(test.sum(), 1)))
        for part, seen in (("test", values[test].unique()), ("training", values.iloc[rows].unique())):
            if len(seen) < 2:
                note = (
                    f"All {part} cells with a label have {examples(seen)}."
                    if len(seen)
                    else f"No {part} cell has a label."
                )
                return metric, np.nan, chance, note
        predicted = boosted_trees(covariate, points[rows], design[rows], points[test])
        return metric, score(covariate, design[test], predicted)[metric], chance, ""
