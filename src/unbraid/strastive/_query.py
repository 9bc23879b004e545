"""A trained StrastiveVI model, applied to a new cohort."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import torch

from unbraid._runtime._checks import InputError, require_column
from unbraid.strastive import _privacy
from unbraid.strastive._cohort import Cohort, Condition
from unbraid.strastive._core import Core
from unbraid.strastive._decoding import Decoding
from unbraid.strastive._inference import QUERY
from unbraid.strastive._predictions import Predictions
from unbraid.strastive.data._cells import Data, Labels
from unbraid.strastive.data._covariates import as_text
from unbraid.strastive.data._loader import Examples
from unbraid.strastive.evaluation._evaluation import Evaluation


class StrastiveQuery(Predictions, Decoding):
    """A copy of a trained model whose default data are a new cohort.

    :meth:`unbraid.StrastiveVI.load_query_data` makes one, and :meth:`unbraid.StrastiveVI.load` opens one that was
    saved. It predicts and decodes as the model does.
    """

    @classmethod
    def setup_anndata(cls, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse: a query's cells need no setting up."""
        raise InputError("A query needs no setup. Pass its cells to `StrastiveVI.load_query_data`.")

    @classmethod
    def _of(cls, reference: Core, adata: Data, layer: str | None, keys: dict[str, str], *, new_donors: bool) -> Self:
        """Attach a copy of the `reference` to cells that may have their counts and their columns under other names."""
        source = replace(reference._blueprint.source, layer=layer or reference._blueprint.source.layer)
        labels = Labels(adata, source)
        if layer:
            labels.require_counts()
        for key in keys.values():
            require_column(labels.obs(), key, "`obs`", complete=False)
        query = cls._blank(reference.registry_, adata)
        for name in ("seed", "confounders", "is_trained_", "train_indices_", "validation_indices_", "test_indices_"):
            setattr(query, name, getattr(reference, name))
        roles = replace(reference._blueprint.roles, **keys)  # type: ignore[arg-type]
        query._blueprint = replace(reference._blueprint, source=source, roles=roles)
        query._memory = reference._memory
        query._study = reference._study
        query._new_donors = new_donors
        query._add_batches(reference, labels.obs())
        return query

    def _add_batches(self, reference: Core, obs: pd.DataFrame) -> None:
        """Copy the reference's module, with a term for each batch that is new."""
        roles = self._blueprint.roles
        memory = self._memory
        key = roles.batch_key or ""
        names = as_text(obs[key]) if key in obs else pd.Series(QUERY, index=obs.index)
        added = sorted(set(names.dropna()) - {*memory.batches, *memory.query_batches})
        self._remember(query_batches=[*memory.query_batches, *added])
        if key in obs and roles.donor_key in obs:
            personal = {*memory.personal.get(key, ()), *_privacy.personal_levels(names, as_text(obs[roles.donor_key]))}
            self._remember(personal=memory.personal | {key: sorted(personal)})
        self._build(reference.module.covariates)
        weights = deepcopy(reference.module.state_dict())
        if self.module.query_batches is not None:
            earlier = weights.get("query_batches", self.module.query_batches[:0]).cpu()
            weights["query_batches"] = torch.cat([earlier, self.module.query_batches[len(earlier) :]]).detach()
        self.module.load_state_dict(weights)

    def _calibrate(self, condition: Condition | None) -> None:
        """Read the cohort and, if it has controls of its own, shift the scores to them."""
        self._condition = condition
        cohort = self._attached
        if condition is not None:
            cohort.reference = cohort.calibrate()
            self._remember(reference=cohort.reference)

    @cached_property
    def _attached(self) -> Cohort:
        return super()._cohort(None)

    def _cohort(self, data: Data | None, batch_size: int | None = None) -> Cohort:
        if data is not None:
            return super()._cohort(data, batch_size)
        self._attached.cells.require_unchanged()
        self._attached.inference.batch_size = batch_size
        return self._attached

    def train(self, max_epochs: int | None = None, **options: Any) -> None:
        """Fit the decoder's terms for the cohort's new batches, and nothing else. Predictions stay as they are.

        Parameters
        ----------
        max_epochs, **options
            As in :meth:`unbraid.StrastiveVI.train`.

        Examples
        --------
        >>> new = ub.simulate.atlas(n_donors=4, cells_per_donor=40, n_genes=120, n_programme=16, effect=2, cohort=1)
        >>> ub.StrastiveVI.load_query_data(new, strastive).train(1, enable_progress_bar=False)
        """
        if not self._memory.query_batches:
            raise InputError("Every batch of the query trained the reference, so there is nothing to fit.")
        cohort = self._cohort(None)
        rows = np.flatnonzero(cohort.kept)
        examples = Examples(cohort.cells, rows, {"nuisances": self._nuisances(cohort, rows)}, np.ones(len(rows)))
        self._run(examples, None, max_epochs=max_epochs, **options)

    def evaluate(
        self, adata: Data | None = None, *, baselines: bool = True, n_folds: int | None = None, new_donors: bool = False
    ) -> Evaluation:
        """Say whether the predictions follow the cohort's labels, and in which cell types.

        Parameters
        ----------
        adata
            Cells with labels. By default the query's own.
        baselines, n_folds
            A new cohort has neither.
        new_donors
            As in :meth:`unbraid.StrastiveVI.evaluate`.

        Returns
        -------
        The verdicts and figures.

        Examples
        --------
        >>> new = ub.simulate.atlas(n_donors=8, cells_per_donor=40, n_genes=120, n_programme=16, effect=2, cohort=1)
        >>> ub.StrastiveVI.load_query_data(new, strastive).evaluate().targets["age"]["n_donors"]
        8
        """
        if n_folds:
            raise InputError("`n_folds` cross-validates on the training data, and cannot apply to a new cohort.")
        return self._evaluate_cohort(self._cohort(adata), new_donors)
