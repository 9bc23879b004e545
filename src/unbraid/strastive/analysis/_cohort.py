"""Cells as a model scores them: their donors, and whether each resembles the training data."""

import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.strastive._inference import Inference, Latents, Scores
from unbraid.strastive._options import require_choice
from unbraid.strastive.analysis._expression import Response
from unbraid.strastive.analysis._permutation import unit_means
from unbraid.strastive.analysis._shift import Reference, misfit, sum_counts
from unbraid.strastive.analysis._signal import HeldOut
from unbraid.strastive.data._covariates import Covariate, as_text, spelling_key
from unbraid.strastive.data._fields import Roles
from unbraid.strastive.data._study import cell_types, group_codes, type_names

_PRIOR_COUNT = 1.0


@dataclass
class Cohort:
    """Any cells with any of the model's columns. Nothing is computed until it is asked for.

    Attributes
    ----------
    reference
        None if the model cannot tell what is in distribution.
    condition
        The column that names the cohort's own controls, and their value in it.
    """

    inference: Inference
    roles: Roles
    reference: Reference | None
    condition: tuple[str, str] | None
    seed: int

    def __post_init__(self) -> None:
        self.cells, self.module = self.inference.cells, self.inference.module
        self.obs = self.cells.obs()

    @cached_property
    def latents(self) -> Latents:
        """Both spaces' posterior means."""
        return self.inference.encode()

    @cached_property
    def scores(self) -> Scores:
        """Each target's predictions."""
        return self.inference.scores(self.latents["target"])

    @property
    def donor(self) -> np.ndarray:
        """Each cell's donor. Without such a column, the cells count as one donor."""
        return as_text(self.obs.get(self.roles.donor_key, pd.Series(index=self.obs.index))).fillna("").to_numpy()

    def samples(self) -> dict[str, np.ndarray]:
        """Return the columns, other than the targets, that tell a donor's samples apart."""
        keys = {"sample": self.roles.sample_key}
        if self.condition and self.condition[0] not in (*self.roles.target_keys, "donor", "sample"):
            keys[self.condition[0]] = self.condition[0]
        return {name: as_text(self.obs[key]).to_numpy() for name, key in keys.items() if key in self.obs}

    @property
    def truth(self) -> pd.DataFrame:
        """Those of the targets that the cells have. One that cannot be read is left out, with a warning."""
        columns = {}
        for target in (t for t in self.module.targets if t.name in self.obs):
            try:
                columns[target.name] = target.read(self.obs[target.name]).to_numpy()
            except InputError:
                warnings.warn(
                    f"Column {target.name!r} is not all finite numbers in one unit, so predictions are not compared "
                    "with it. Convert it to numbers, leaving unknown values blank.",
                    stacklevel=1,
                )
        return pd.DataFrame(columns, index=self.obs.index)

    def cell_types(self, rows: np.ndarray, background: np.ndarray, known: list[str]) -> np.ndarray:
        """Return the types of `rows` in the model's words: by their label if that is `known`, or else by the head."""
        key, covariates = self.roles.cell_type_key, self.module.covariates
        types = cell_types(self.obs.iloc[rows], key if key in self.obs else None, covariates).to_numpy()
        names = [c for c in covariates if c.space == "background" and c.levels and set(c.levels) & set(known)]
        if not names or np.isin(types, known).all():
            return types
        predicted = pd.Series(names[0].levels).iloc[self.inference.output(names[0], background).argmax(axis=1)]
        return np.where(np.isin(types, known), types, type_names(predicted))

    def shift(
        self,
        rows: np.ndarray,
        latents: Latents,
        at: Mapping[str, str | float],
        moved: Sequence[str] | None,
        responses: dict[str, Response],
        known: list[str],
    ) -> np.ndarray:
        """Return the step that takes each cell to `at`, from its own labels or, lacking them, from its predictions."""
        targets, shift = {target.name: target for target in self.module.targets}, np.zeros_like(latents["target"])
        for name, value in at.items():
            require_choice("Each key of at", name, list(targets))
            types, truth = self.cell_types(rows, latents["background"], known), self.truth
            for cell_type in moved or ():
                require_choice("Each of cell_types", cell_type, sorted({*types, *known}))
            start, response = self.inference.scores(latents["target"])[name], responses[name]
            if name in truth:
                start = np.where(np.isnan(own := targets[name].design(truth[name].iloc[rows])), start, own)
            shift += response.shift(targets[name], value, start, types, list(moved or response.cell_types))
        return shift

    @cached_property
    def in_distribution(self) -> pd.arrays.BooleanArray:
        """For each cell, whether its donor's sample is like the training data. Warns if any is not."""
        if self.reference is None:
            warnings.warn(
                "This model was saved by unbraid 0.1, and cannot tell whether new donors resemble its training data. "
                "Load it with that data as `adata`, or train it again.",
                stacklevel=1,
            )
            return pd.array([None] * len(self.cells), dtype="boolean")
        classes = [self.obs[t.name] for t in self.module.targets if t.levels and t.name in self.obs]
        groups, rng = group_codes(self.donor, *self.samples().values(), *classes), np.random.default_rng(self.seed)
        sums = sum_counts(self.inference, np.arange(len(groups)), groups, self.reference.factors, rng)
        # One cell cannot tell misfit from sampling, and would always pass.
        inside = ((misfit(sums) <= self.reference.limit) & (np.bincount(groups) > 1))[groups]
        if not inside.all():
            remedy = " If the cohort has controls, calibrate to them (`--control`, or `load_query_data`)."
            warnings.warn(
                f"{self._name(~inside)} lie outside the training data, so they get no class, and their scores only "
                f"rank them within this cohort.{remedy * (self.condition is None)}",
                stacklevel=1,
            )
        if (undecided := inside & self._rest_on_missing_genes(groups)[groups]).any():
            warnings.warn(
                f"{self._name(undecided)} are not taken as in distribution, and get no class: it depends on whether "
                "the missing genes are switched off or were not measured. Score them together with donors who have "
                "these genes, or calibrate to the cohort's controls (`--control`, or `load_query_data`).",
                stacklevel=1,
            )
        return pd.array(inside & ~undecided, dtype="boolean")

    def _name(self, chosen: np.ndarray) -> str:
        donors = pd.unique(self.donor[chosen])
        return f"{len(donors)} of {len(set(self.donor))} donors ({examples(donors)})" if donors.any() else "The cells"

    def _rest_on_missing_genes(self, groups: np.ndarray) -> np.ndarray:
        """Whether each group's class changes if the missing genes that can be off are read as zero.

        A gene that only patients express is zero throughout a healthy cohort, and its training mean reads as sick.
        Calibration takes that offset out.
        """
        changes, cells = np.zeros(groups.max() + 1, bool), copy(self.cells)
        classes = [target.name for target in self.module.targets if target.levels]
        if self.condition or not classes or self.reference is None or self.reference.can_be_off is None:
            return changes
        cells.present = cells.present.copy()
        cells.present[: cells.n_genes] |= self.reference.can_be_off
        if (cells.present != self.cells.present).any():
            as_zero = self.inference.scores(replace(self.inference, cells=cells).encode(None, ["target"])["target"])
            for name in classes:
                first, second = (unit_means(scores[name], groups).argmax(axis=1) for scores in (self.scores, as_zero))
                changes |= first != second
        return changes

    def controls(self) -> np.ndarray:
        """Whether each cell is one of the cohort's own controls."""
        key, control = self.condition or ("", "")
        labels = as_text(require_column(self.obs, key, "`obs`", complete=False))
        levels = labels.dropna().unique()
        chosen = labels.isin([level for level in levels if spelling_key(level) == spelling_key(control)]).to_numpy()
        if not chosen.any():
            raise InputError(f"No cell has the control {control!r} in {key!r}, which holds {examples(levels, 10)}.")
        return chosen

    def _described(self) -> Covariate | None:
        """Return the target with classes that the condition stands for: that of its name, or else the first.

        It cannot be one in which the cohort's labels give some of the controls another class than the model's control.
        """
        if self.condition is None:
            return None
        key, labels = self.condition[0], self.truth[self.controls()]
        classes = [target for target in self.module.targets if target.levels]
        for target in [target for target in classes if target.name == key] or classes:
            if target.name not in labels or not labels[target.name].isin(target.levels[1:]).any():
                return target
        return None

    @torch.no_grad()
    def calibrate(self) -> Reference:
        """Shift the heads, in place, so that the controls score as held-out controls did, or as their true number."""
        if self.reference is None:
            raise InputError("A model saved by unbraid 0.1 can be calibrated only if it is loaded with its data.")
        rows, truth, offsets = np.flatnonzero(self.controls()), self.truth, {}
        for target in self.module.targets:
            output = self.inference.output(target, self.latents["target"][rows])
            if target == self._described():
                errors = self.reference.controls[target.name] - output
            elif not target.levels and target.name in truth:
                errors = target.design(truth[target.name].iloc[rows]) - output
            else:
                continue
            if np.isfinite(offset := pd.DataFrame(errors).groupby(self.donor[rows]).mean().mean().to_numpy()).all():
                offsets[target.name] = offset
                self.module.head(target).get_parameter("bias").add_(self.inference.tensor(offset))
        if not offsets:
            needs = [
                f"be {t.levels[0]!r} in {t.name!r}, as the model's were" if t.levels else f"have their true {t.name!r}"
                for t in self.module.targets
            ]
            raise InputError(f"To calibrate to them, the controls must {', or '.join(needs) or 'have a label'}.")
        sums = sum_counts(self.inference, rows, group_codes(self.donor), None, np.random.default_rng(self.seed))
        factors = np.ones(self.cells.n_genes, np.float32)
        observed, expected = (table.sum(axis=0) + _PRIOR_COUNT for table in sums[:2])
        factors[self.cells.present[: len(factors)]] = observed / expected
        return replace(self.reference, factors=factors)

    def held_out(self, usable: np.ndarray) -> list[HeldOut]:
        """Pair the predictions of the `usable` cells with their labels, for each target that has some."""
        truth, roles = self.truth.copy(), self.roles
        if (target := self._described()) is not None and self.condition is not None:
            # The cohort's own words: its controls are the model's, and with two classes all others are the second.
            labels = target.read(self.obs[self.condition[0]])
            labels = labels.mask(labels.notna(), target.levels[1]) if target.width == 2 else labels
            truth[target.name] = labels.mask(self.controls(), target.levels[0]).to_numpy()
        key = roles.cell_type_key
        types = cell_types(self.obs, key, self.module.covariates) if key in self.obs else None
        columns = [
            pd.to_numeric(self.obs[name], errors="coerce")
            if name in roles.continuous_covariate_keys
            else pd.get_dummies(as_text(self.obs[name]))
            for name in roles.nuisance_keys
            if name in self.obs
        ]
        nuisances = np.column_stack([np.ones(len(truth)), *columns]).astype(np.float32)
        held = [
            HeldOut(
                t,
                truth[t.name].where(usable),
                self.scores[t.name],
                self.cells.labels(roles.donor_key),
                types,
                nuisances,
            )
            for t in self.module.targets
            if t.name in truth
        ]
        if not (held := [each for each in held if len(np.unique(each.design[each.units >= 0], axis=0)) > 1]):
            raise InputError(
                f"Evaluating needs two of the model's values of {examples(roles.target_keys)}, in cells that did not "
                "train it. If the cohort has its own names, give its column and control (`--condition`, `--control`, "
                "or `load_query_data`)."
            )
        return held
