"""Did it work? Held-out figures for each target, beside baselines, and probes of both spaces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from unbraid._core._checks import examples
from unbraid.strastive._covariates import Covariate
from unbraid.strastive._permutation import ALPHA, Relabellings, find_units, signal_p_value, unit_labels, unit_means
from unbraid.strastive._probes import MAX_FITTING_CELLS, boosted_trees, edge_test, fit_ridge, score
from unbraid.strastive._study import Study


@dataclass(repr=False)
class Evaluation:
    """The result of :meth:`unbraid.StrastiveVI.evaluate`. Printing it gives the answer in words.

    Attributes
    ----------
    targets
        Under each target's name: `signal`, `verdict` (`signal`, `none` or `undetermined`), `summary`,
        `p_value`, `held_out`, `n_donors`, `confounded_with`, and `scores` for the model and each baseline.
    probes
        A row for each `covariate` and `space`, with the `metric`, its `value` on test cells, and `chance`.
    """

    targets: dict[str, dict[str, Any]]
    probes: pd.DataFrame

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


@dataclass
class Evaluator:
    """Scores a fitted model. Every array has a row for each cell of the study.

    Attributes
    ----------
    latents
        Each space's posterior means.
    predictions
        Out-of-fold if there are `folds`, and otherwise from the model fitted on `split`.
    inputs
        Gives the normalised expression of some rows, which the baselines learn from.
    """

    study: Study
    split: np.ndarray
    folds: np.ndarray | None
    latents: dict[str, np.ndarray]
    predictions: pd.DataFrame
    inputs: Callable[[np.ndarray], np.ndarray]
    confounders: pd.DataFrame
    seed: int

    def run(self, *, baselines: bool) -> Evaluation:
        """Evaluate every target and, with `baselines`, fit the baselines and probes too."""
        targets = {
            target.name: (self._graph if target.kind == "graph" else self._labelled)(target, baselines)
            for target in self.study.covariates
            if target.space == "target"
        }
        probes = [
            self._probe(covariate, space) for covariate in self.study.covariates for space in self.latents if baselines
        ]
        return Evaluation(targets, pd.DataFrame(probes, columns=["covariate", "space", "metric", "value", "chance"]))

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _fitting_rows(self, allowed: np.ndarray) -> np.ndarray:
        return np.sort(self._rng().permutation(np.flatnonzero(allowed))[:MAX_FITTING_CELLS])

    def _labelled(self, target: Covariate, baselines: bool) -> dict[str, Any]:
        design, donor = self.study.design(target), self.study.donor.to_numpy()
        known = ~np.isnan(design[:, 0])
        if self.folds is None:
            parts = [(self.split == "train", self.split == "test")]
        else:
            parts = [(self.folds != fold, self.folds == fold) for fold in np.unique(self.folds)]
        parts = [(train & known, test & known) for train, test in parts if (test & known).any()]
        held = np.any([np.zeros_like(known), *(test for _, test in parts)], axis=0)
        all_units = find_units(self.study.donor, self.study.values[target.name])
        units = np.where(held, all_units, -1)
        methods = {"model": (self.predictions[target.score_columns].to_numpy() - target.mean) / target.scale}
        if baselines:
            methods |= self._baselines(target, parts, all_units)
        truth = unit_means(design, units)
        scores = {
            name: {
                "cells": score(target, design[held], values[held]),
                "donors": score(target, truth, unit_means(values, units)),
            }
            for name, values in methods.items()
        }
        n_donors, p = len(set(donor[held])), np.nan
        shared = self.folds is None and bool(set(donor[held]) & set(donor[self.split != "test"]))
        relabellings = Relabellings.draw(unit_labels(donor, units), truth, self._rng()) if held.any() else None
        if shared:
            verdict, words = (
                "undetermined",
                "test cells share donors with training cells, so the model may only recognise donors",
            )
        elif relabellings is None or not relabellings.can_reject:
            remedy = (
                "Cross-validation (`cross_validate`, `--folds`) holds out every donor"
                if self.folds is None
                else "More donors are needed"
            )
            verdict, words = (
                "undetermined",
                f"{n_donors} held-out donors are too few for any result to be significant. {remedy}",
            )
        else:
            p = signal_p_value(
                truth, unit_means(methods["model"], units), relabellings, cross_validated=self.folds is not None
            )
            verdict = "signal" if p <= ALPHA else "none"
            metric = "auc" if target.levels else "r"
            figures = "; ".join(f"{name} {values['donors'][metric]:.2f}" for name, values in scores.items())
            words = f"on {n_donors} held-out donors (p = {p:.2g}). Donors' {'AUC' if target.levels else 'r'}: {figures}"
        held_out = "cells" if shared else "test donors" if self.folds is None else "every donor, in folds"
        return self._result(target, verdict, words, p_value=p, held_out=held_out, n_donors=n_donors, scores=scores)

    def _baselines(
        self, target: Covariate, parts: list[tuple[np.ndarray, np.ndarray]], units: np.ndarray
    ) -> dict[str, np.ndarray]:
        design, donor = self.study.design(target), self.study.donor.to_numpy()
        depth = np.log(self.study.cells.summary[["depth", "detected"]].to_numpy())
        scores = {"ridge": np.full(design.shape, np.nan), "depth": np.full(design.shape, np.nan)}
        for train, test in parts:
            rows = self._fitting_rows(train)
            ridge = fit_ridge(self.inputs(rows), design[rows], donor[rows], units[rows])
            for chunk in np.array_split(np.flatnonzero(test), 1 + test.sum() // MAX_FITTING_CELLS):
                scores["ridge"][chunk] = ridge.predict(self.inputs(chunk)).reshape(len(chunk), -1)
            scores["depth"][test] = boosted_trees(target, depth[rows], design[rows], depth[test])
        return scores

    def _graph(self, target: Covariate, baselines: bool) -> dict[str, Any]:
        test = np.flatnonzero(self.split == "test")
        methods = {"model": self.latents["target"][test]}
        if baselines and len(test):
            inputs = self.inputs(self._fitting_rows(self.split == "train"))
            pca = PCA(min(methods["model"].shape[1], *inputs.shape), random_state=0).fit(inputs)
            chunks = np.array_split(test, 1 + len(test) // MAX_FITTING_CELLS)
            methods["pca"] = np.vstack([pca.transform(self.inputs(chunk)) for chunk in chunks])
            methods["depth"] = np.log(self.study.cells.summary[["depth", "detected"]].to_numpy()[test])
        results = {name: self._edge_test(target, points) for name, points in methods.items()}
        p = results["model"][1]
        if np.isnan(p):
            verdict, words = "undetermined", "no edge joins two test cells"
        else:
            verdict = "signal" if p <= ALPHA else "none"
            figures = "; ".join(f"{name} {auc:.2f}" for name, (auc, _) in results.items())
            words = f"among held-out cells (p = {p:.2g}, shuffling cells, not donors). AUC of edges: {figures}"
        scores = {name: {"cells": {"auc": auc}} for name, (auc, _) in results.items()}
        n_donors = self.study.donor.iloc[test].nunique()
        return self._result(target, verdict, words, p_value=p, held_out="test cells", n_donors=n_donors, scores=scores)

    def _edge_test(self, covariate: Covariate, points: np.ndarray) -> tuple[float, float]:
        test = self.split == "test"
        return edge_test(
            points,
            self.study.graphs[covariate.name][test][:, test],
            self.study.graph_groups(covariate)[test],
            self._rng(),
        )

    def _result(self, target: Covariate, verdict: str, words: str, **figures: Any) -> dict[str, Any]:
        flagged = self.confounders[(self.confounders["target"] == target.name) & self.confounders["confounded"]]
        summary = {
            "signal": f"{target.name}: signal {words}.",
            "none": f"{target.name}: no signal {words}. Do not interpret its target space or attributions.",
            "undetermined": f"{target.name}: undetermined, because {words}.",
        }[verdict]
        if len(flagged):
            summary += f" It is confounded with {examples(flagged['column'], 10)}."
        return {
            "signal": verdict == "signal",
            "verdict": verdict,
            "summary": summary,
            "confounded_with": list(flagged["column"]),
        } | figures

    def _probe(self, covariate: Covariate, space: str) -> tuple[str, str, str, float, float]:
        points, test = self.latents[space], self.split == "test"
        if covariate.kind == "graph":
            return covariate.name, space, "auc", self._edge_test(covariate, points[test])[0], 0.5
        design = self.study.design(covariate)
        known = ~np.isnan(design[:, 0])
        rows, test = self._fitting_rows(known & (self.split == "train")), known & test
        metric = {1: "r", 2: "auc"}.get(covariate.width, "accuracy")
        if not (len(rows) and test.any()):
            return covariate.name, space, metric, np.nan, np.nan
        value = score(covariate, design[test], boosted_trees(covariate, points[rows], design[rows], points[test]))[
            metric
        ]
        chance = {"r": 0.0, "auc": 0.5, "accuracy": float(design[test].mean(axis=0).max())}[metric]
        return covariate.name, space, metric, value, chance
