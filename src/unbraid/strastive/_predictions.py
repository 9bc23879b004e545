"""Positions and predictions for any cells, and for their donors."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import InputError
from unbraid.strastive._cohort import Cohort
from unbraid.strastive._core import Core
from unbraid.strastive._inference import Scores, draw
from unbraid.strastive._module import SPACES
from unbraid.strastive._options import require_choice
from unbraid.strastive.data._cells import Data, Rows
from unbraid.strastive.data._covariates import Space
from unbraid.strastive.data._study import ALL, cell_types, group_codes
from unbraid.strastive.evaluation._donors import predictions, summarise_donors, without_classes
from unbraid.strastive.genes._programmes import Profiles
from unbraid.strastive.genes._subtypes import distances
from unbraid.strastive.genes._sums import CleanCounts


class Predictions(Core):
    """The methods that run the encoders."""

    def get_latent_representation(
        self,
        adata: Data | None = None,
        indices: Rows = None,
        *,
        space: Space = "target",
        give_mean: bool = True,
        return_dist: bool = False,
        batch_size: int | None = None,
    ) -> Any:
        """Return the cells' positions in one of the two spaces.

        Parameters
        ----------
        adata, indices
            The cells, which may be a new cohort without labels. By default all of the model's own.
        space
            `"target"` or `"background"`.
        give_mean
            Return the posterior means, and not a sample.
        return_dist
            Return the posterior means and variances.
        batch_size
            Cells to compute at once.

        Returns
        -------
        An array of cells x dimensions, or two with `return_dist`.

        Examples
        --------
        >>> strastive.get_latent_representation(space="background").shape
        (960, 10)
        """
        require_choice("space", space, SPACES)
        cohort = self._cohort(adata, batch_size)
        mean, variance = cohort.inference.encode(cohort.cells.rows(indices), [space], variance=True).values()
        if return_dist:
            return mean, variance
        return mean if give_mean else draw(mean, variance)

    def predict(self, adata: Data | None = None, indices: Rows = None) -> pd.DataFrame:
        """Predict each target for each cell, from expression alone.

        Predictions for training donors are too good: judge the model by :meth:`evaluate`.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's own.

        Returns
        -------
        A row per cell, with `predicted_<target>` and, for classes, `probability_<target>_<class>`. The class is blank
        if the cell's donor lies outside the training data; cells that name no donor are judged together.

        Examples
        --------
        >>> strastive.predict(indices=[0, 1]).columns.tolist()
        ['predicted_age']
        """
        cohort = self._cohort(adata)
        rows = cohort.cells.rows(indices)
        scores = cohort.inference.scores(cohort.inference.encode(rows, ["target"])["target"])
        return self._predictions(cohort, scores, rows)

    def _predictions(self, cohort: Cohort, scores: Scores, rows: np.ndarray) -> pd.DataFrame:
        table = predictions(self.module.targets, scores, len(rows)).set_axis(cohort.cells.names[rows])
        if self._is_own(cohort) or self._memory.reference is None:
            return table
        return without_classes(table, self.module.targets, ~cohort.in_distribution.to_numpy(bool)[rows])

    def predict_donors(
        self, adata: Data | None = None, *, by_cell_type: bool = False, out_of_fold: bool | int = False
    ) -> pd.DataFrame:
        """Average the cells' predictions for each donor.

        Parameters
        ----------
        adata
            Cells with the donor column. By default the model's own.
        by_cell_type
            Give a row for each donor and cell type.
        out_of_fold
            Predict each of the model's own donors from a model that never saw them. `True` takes the folds of
            :meth:`cross_validate`, or else the four of :meth:`evaluate`. A number asks for that many.

        Returns
        -------
        A row per donor, or per sample or target value where a donor has several: `donor`, `split` (`new` for donors
        that the model does not recognise), `n_cells`, the true target if known, and the columns of :meth:`predict`.
        Each number has a 90% interval, `_lower` to `_upper`, for the sampling of cells. It says how precisely
        the model's reading of the donor is known, not how far that may lie from the truth. For other cells than the
        model's own, `in_distribution` says whether the donor resembles the training data. If not, the class is blank.

        Examples
        --------
        >>> donors = strastive.predict_donors().query("split == 'test'")
        >>> bool(donors["age"].corr(donors["predicted_age"]) > 0.9)
        True
        """
        if out_of_fold:
            cohort, folds, scores = self._predicted_in_folds(adata, out_of_fold)
        else:
            cohort = self._cohort(adata)
            scores = cohort.scores
        roles = self._blueprint.roles
        groups = pd.DataFrame({"donor": cohort.cells.labels(roles.donor_key).to_numpy()} | cohort.samples())
        if by_cell_type:
            key = roles.cell_type_key or "cell_type"
            groups["cell_type"] = cell_types(cohort.obs, key, self.module.covariates).to_numpy()
        groups["split"] = self._split_of(cohort)
        if out_of_fold:
            groups["fold"] = folds
        elif not self._is_own(cohort):
            groups["in_distribution"] = cohort.in_distribution
        targets = self.module.targets
        predicted = predictions(targets, scores, len(groups))
        table = summarise_donors(groups[cohort.kept], cohort.truth[cohort.kept], predicted[cohort.kept], targets)
        if "in_distribution" in table and self._memory.reference is not None:
            table["in_distribution"] = table["in_distribution"].astype(bool)
            return without_classes(table, targets, ~table["in_distribution"].to_numpy())
        return table

    def _predicted_in_folds(self, adata: Data | None, n_folds: bool | int) -> tuple[Cohort, np.ndarray, Scores]:
        raise InputError("Out-of-fold predictions exist only for the cells that a model was built on.")

    def annotate(self, adata: Data | None = None, *, copy: bool = False) -> AnnData:
        """Store the results in the cells, for scanpy, `unbraid.tl` and `unbraid.pl`.

        Writes `obs["split"]`, the columns of :meth:`predict`, `obs["in_distribution"]` for other cells than the model's
        own, `obsm["X_target"]`, `obsm["X_background"]`, and the cell types that respond to `uns["strastive"]`.
        A different `split` column that was there moves to `split_input`. The split is `left out` for cells with no
        cell type or no single donor.

        Parameters
        ----------
        adata
            The cells. By default the model's own.
        copy
            Leave them as they are, and write to a new AnnData that has their labels and shares their counts, in `X`.

        Returns
        -------
        The AnnData that was written to: `adata` itself, a MuData's RNA modality, or the copy.

        Examples
        --------
        >>> sorted(strastive.annotate(cells).obsm)
        ['X_background', 'X_target']
        """
        cohort = self._cohort(adata)
        split = self._split_of(cohort)
        annotated = cohort.cells.light_copy() if copy else cohort.cells.rna
        columns = dict(self._predictions(cohort, cohort.scores, np.arange(len(split))).items())
        if not self._is_own(cohort) and self._memory.reference is not None:
            columns["in_distribution"] = pd.Series(cohort.in_distribution.to_numpy(bool))
        obs = annotated.obs
        if "split" in obs and "split_input" not in obs and (obs["split"].to_numpy() != split).any():
            annotated.obs["split_input"] = obs["split"]
        annotated.obs["split"] = pd.Categorical(split)
        for name, column in columns.items():
            annotated.obs[name] = column.array
        for space, latent in cohort.latents.items():
            annotated.obsm[f"X_{space}"] = latent
            annotated.obsm.pop(f"X_{space}_umap", None)
        responding = {name for response in self._memory.responses.values() for name in response.cell_types}
        key = self._blueprint.roles.cell_type_key or ""
        annotated.uns["strastive"] = {"cell_type_key": key, "responding": sorted(responding - {ALL}) if key else []}
        if copy:
            annotated.uns["notes"] += cohort.notes
        return annotated

    def missing_genes(self, adata: Data | None = None) -> pd.Index:
        """Return the model's genes and antibodies that prediction holds at their mean.

        Parameters
        ----------
        adata
            The cells. By default those that the model is attached to.

        Returns
        -------
        The features that the cells lack, or that are zero in all of them although they should have been seen.

        Examples
        --------
        >>> strastive.missing_genes(cells[:, 1:]).tolist()
        ['gene_0000']
        """
        return self._blueprint.features.index[~self._cohort(adata).cells.present]

    def get_donor_distances(self, adata: Data | None = None, *, cell_type: str | None = None) -> pd.DataFrame:
        """Return how far apart donors' summed counts lie within cell types, without ambient RNA.

        The target space is not used, because it places the donors that trained it unlike all others.

        Parameters
        ----------
        adata
            Cells with the donor column. By default the model's own.
        cell_type
            The type to compare donors in. By default all.

        Returns
        -------
        Donors x donors, for those who have such cells: the root mean square difference in log2 expression.

        Examples
        --------
        >>> strastive.get_donor_distances().shape
        (24, 24)
        """
        cohort = self._cohort(adata)
        rows = np.arange(len(cohort.cells))
        types = cohort.cell_types(rows, cohort.latents["background"], self._known_types())
        chosen = cohort.kept
        if cell_type is not None:
            require_choice("cell_type", cell_type, sorted(set(types[chosen])))
            chosen = chosen & (types == cell_type)
        donor = cohort.cells.labels(self._blueprint.roles.donor_key)
        counts = CleanCounts(cohort.cells, types, group_codes(donor, *cohort.samples().values()), rows[cohort.kept])
        codes, names = pd.factorize(donor.where(chosen), sort=True)
        return distances(Profiles.of(counts, codes, np.ones((len(names), 1))), names)
