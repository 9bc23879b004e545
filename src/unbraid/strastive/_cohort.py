"""Cells as a model scores them: their donors, and whether each resembles the training data."""

import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.strastive._inference import Inference, Latents, Scores
from unbraid.strastive._options import require_choice
from unbraid.strastive.data._covariates import Covariate, as_text, spelling_key
from unbraid.strastive.data._fields import Roles
from unbraid.strastive.data._leftovers import find_leftovers
from unbraid.strastive.data._study import ALL, cell_types, group_codes, type_names
from unbraid.strastive.data._units import unit_means
from unbraid.strastive.evaluation._distribution import Reference, misfit, sum_counts
from unbraid.strastive.evaluation._signal import HeldOut
from unbraid.strastive.genes._responses import Response, travel

_PRIOR_COUNT = 1.0


@dataclass(frozen=True)
class Condition:
    """The column `key` that marks a cohort's own controls, their value in it, and the `target` that it stands for."""

    key: str
    control: str
    target: str | None = None


@dataclass
class Moves:
    """What takes each cell to other values of the targets.

    Attributes
    ----------
    parts
        For each target: its response, and each cell's distance to go, which is zero if its type stays.
    moved
        For each target, the types among these cells that move.
    """

    types: np.ndarray
    parts: list[tuple[Response, np.ndarray]]
    moved: dict[str, list[str]]

    def in_latent(self, width: int) -> np.ndarray:
        """Return each cell's step in the target space."""
        steps = (travel(response.steps, distance, self.types, width) for response, distance in self.parts)
        return sum(steps, np.zeros((len(self.types), width), np.float32))

    def in_features(self, rows: slice, width: int) -> np.ndarray:
        """Return the shift of some cells' expression."""
        types = self.types[rows]
        shifts = (travel(response.shifts, distance[rows], types, width) for response, distance in self.parts)
        return sum(shifts, np.zeros((len(types), width), np.float32))


@dataclass
class Cohort:
    """Any cells with any of the model's columns. Nothing is computed until it is asked for.

    Attributes
    ----------
    reference
        None if the model cannot tell what is in distribution.
    condition
        What marks the cohort's own controls, if it is calibrated to them.
    """

    inference: Inference
    roles: Roles
    reference: Reference | None
    condition: Condition | None
    seed: int

    def __post_init__(self) -> None:
        self.cells = self.inference.cells
        self.module = self.inference.module
        self.obs = self.cells.obs()
        self.kept, self.notes = find_leftovers(self.obs, self.roles, allow_all=True)

    def warn(self) -> None:
        """Say which features were missing, repeated or rounded, and which cells are left out of donors' results."""
        for note in (*self.cells.notes, *self.notes):
            warnings.warn(note, stacklevel=1)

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
        if self.condition and self.condition.key not in (*self.roles.target_keys, "donor", "sample"):
            keys[self.condition.key] = self.condition.key
        return {name: as_text(self.obs[key]).to_numpy() for name, key in keys.items() if key in self.obs}

    @property
    def truth(self) -> pd.DataFrame:
        """Those of the targets that the cells have. One that cannot be read is left out, with a warning."""
        columns = {}
        for target in (t for t in self.module.targets if t.name in self.obs):
            try:
                columns[target.name] = target.read(self.obs[target.name].where(self.kept)).to_numpy()
            except InputError:
                warnings.warn(
                    f"Column {target.name!r} is not all finite numbers in one unit, so predictions are not compared "
                    "with it. Convert it to numbers, leaving unknown values blank.",
                    stacklevel=1,
                )
        return pd.DataFrame(columns, index=self.obs.index)

    def cell_types(self, rows: np.ndarray, background: np.ndarray, known: list[str]) -> np.ndarray:
        """Return the types of `rows` in the model's words: by their label if that is `known`, or else by the head."""
        key = self.roles.cell_type_key
        covariates = self.module.covariates
        types = cell_types(self.obs.iloc[rows], key if key in self.obs else None, covariates).to_numpy()
        names = [c for c in covariates if c.space == "background" and c.levels and set(c.levels) & set(known)]
        if not names or np.isin(types, known).all():
            return types
        predicted = pd.Series(names[0].levels).iloc[self.inference.output(names[0], background).argmax(axis=1)]
        return np.where(np.isin(types, known), types, type_names(predicted))

    def moves(
        self,
        rows: np.ndarray,
        latents: Latents,
        at: Mapping[str, str | float],
        chosen: Sequence[str] | None,
        responses: dict[str, Response],
        known: list[str],
    ) -> Moves:
        """Find each cell's way to `at`, from its own labels or, lacking them, from its predictions."""
        targets = {target.name: target for target in self.module.targets}
        moves = Moves(self.cell_types(rows, latents["background"], known) if at else np.full(len(rows), ALL), [], {})
        present = sorted(set(moves.types))
        for cell_type in chosen or ():
            require_choice("Each of cell_types", cell_type, sorted({*present, *known}))
        for name, value in at.items():
            require_choice("Each key of at", name, list(targets))
            response = responses[name]
            start = self.inference.scores(latents["target"])[name]
            if name in (truth := self.truth):
                own = targets[name].design(truth[name].iloc[rows])
                start = np.where(np.isnan(own), start, own)
            distance = response.distance(targets[name], value, start)
            if not (response.shifts or response.steps):
                raise InputError(f"Too few donors trained the model to tell what {name!r} changes, so `at` cannot.")
            moving = response.cell_types if chosen is None else chosen
            moves.moved[name] = [cell_type for cell_type in present if cell_type in moving or ALL in moving]
            moves.parts.append((response, distance * np.isin(moves.types, moves.moved[name])[:, None]))
            if not moves.moved[name] and chosen is None:
                warnings.warn(
                    f"No type among these cells was found to respond to {name!r}, so `at` moves none. "
                    "`cell_types` moves types regardless.",
                    stacklevel=1,
                )
        return moves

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
        groups = group_codes(self.donor, *self.samples().values(), *classes)
        rng = np.random.default_rng(self.seed)
        sums = sum_counts(self.inference, np.arange(len(groups)), groups, self.reference.factors, rng)
        # One cell cannot tell misfit from sampling, and would always pass.
        inside = ((misfit(sums) <= self.reference.limit) & (np.bincount(groups) > 1))[groups]
        if (~inside & self.kept).any():
            remedy = " If the cohort has controls, calibrate to them (`--control`, or `load_query_data`)."
            warnings.warn(
                f"{self._name(~inside & self.kept)} lie outside the training data, so they get no class, and their "
                f"scores only rank them within this cohort.{remedy * (self.condition is None)}",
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
        return (
            f"{len(donors)} of {len(set(self.donor[self.kept]))} donors ({examples(donors)})"
            if donors.any()
            else "The cells"
        )

    def _rest_on_missing_genes(self, groups: np.ndarray) -> np.ndarray:
        """Whether each group's class changes if the missing genes that can be off are read as zero.

        A gene that only patients express is zero throughout a healthy cohort, and its training mean reads as sick.
        Calibration takes that offset out.
        """
        changes = np.zeros(groups.max() + 1, bool)
        cells = copy(self.cells)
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
        key, control, _ = astuple(self.condition or Condition("", ""))
        labels = as_text(require_column(self.obs, key, "`obs`", complete=False))
        levels = labels.dropna().unique()
        chosen = labels.isin([level for level in levels if spelling_key(level) == spelling_key(control)]).to_numpy()
        chosen = chosen & self.kept
        if not chosen.any():
            raise InputError(f"No cell has the control {control!r} in {key!r}, which holds {examples(levels, 10)}.")
        return chosen

    def _described(self) -> Covariate | None:
        """Return the target with classes that the condition stands for, or None if it stands for none.

        That cannot be one in which the cohort's labels give some of the controls another class than the model's
        control. Of several targets, it must be named, or be told by the column's name, the control's, or the labels.
        """
        if self.condition is None:
            return None
        targets = self.module.targets
        truth = self.truth
        controls = self.controls()
        named = [target for target in targets if target.name == (self.condition.target or self.condition.key)]
        possible = [
            target
            for target in named or targets
            if target.levels
            and not (target.name in truth and truth[target.name][controls].isin(target.levels[1:]).any())
        ]
        if named or len(targets) == 1 or not possible:
            return next(iter(possible), None)
        certain = [
            target
            for target in possible
            if spelling_key(target.levels[0]) == spelling_key(self.condition.control)
            or (target.name in truth and np.array_equal(truth[target.name] == target.levels[0], controls))
        ]
        if len(certain) != 1:
            raise InputError(
                f"The model has several targets ({examples([target.name for target in targets], 10)}), and it is not "
                f"certain which of them {self.condition.key!r} stands for. Name it with `--target`, or `target_key`."
            )
        return certain[0]

    @torch.no_grad()
    def calibrate(self) -> Reference:
        """Shift the heads, in place, so that the controls score as held-out controls did, or as their true number."""
        if self.reference is None:
            raise InputError("A model saved by unbraid 0.1 can be calibrated only if it is loaded with its data.")
        rows = np.flatnonzero(self.controls())
        truth = self.truth
        offsets = {}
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
        truth = self.truth.copy()
        roles = self.roles
        if (target := self._described()) is not None and self.condition is not None:
            # The cohort's own words: its controls are the model's, and with two classes all others are the second.
            labels = target.read(self.obs[self.condition.key])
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
                truth[t.name].where(usable & self.kept),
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
                f"Evaluating needs two of the model's values of {examples(roles.target_keys)}, in donors who did not "
                "train it. If the cohort has its own names, give its column and control (`--condition`, `--control`, "
                "or `load_query_data`). If its donors only share their IDs with the training donors, say that they "
                "are new (`--new-donors`, or `new_donors=True`)."
            )
        return held
