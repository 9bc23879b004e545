"""The generative model: denoised expression, counterfactuals, the likelihood and samples of counts."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from sparse import GCXS

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._training import seeded
from unbraid.strastive._core import Core
from unbraid.strastive._options import require_choice
from unbraid.strastive.data._cells import Data, Rows
from unbraid.strastive.evaluation._counterfactuals import COLUMNS
from unbraid.strastive.genes._responses import shifted


class Decoding(Core):
    """The methods that run the decoder."""

    @property
    def responses(self) -> pd.DataFrame:
        """Which cell types `at=` moves, and how well that predicted the change in the held-out donors.

        There is a row for each `target`, `contrast` and `cell_type`. `moved` says whether the type responds, and `seen`
        whether the training donors had it on both sides of the contrast. `r` and `rmse` compare the predicted with the
        observed change in log(1 + counts per 10,000), over genes. `mean_shift_r` and `mean_shift_rmse` are the same for
        adding the training donors' mean change. They are blank where no held-out donor has the type on both sides.
        """
        self._check_if_trained(warn=False)
        return pd.DataFrame([row for each in self._memory.responses.values() for row in each.checks], columns=COLUMNS)

    def get_normalized_expression(
        self,
        adata: Data | None = None,
        indices: Rows = None,
        *,
        at: Mapping[str, str | float] | None = None,
        cell_types: Sequence[str] | None = None,
        transform_batch: str | None = None,
        gene_list: Sequence[str] | None = None,
        library_size: float | Literal["latent"] = 1e4,
        n_samples: int = 1,
        return_mean: bool = True,
        return_numpy: bool | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Return denoised expression, as expected counts per `library_size`.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's own.
        at
            Target values to move the cells to, such as `{"age": 24}`. Each cell is decoded, and then shifted by its
            type's response from its own value to the new one. :attr:`responses` says how accurate that is.
        cell_types
            The types that `at` moves. By default those that respond, which may be none.
        transform_batch
            Decode every cell as if from this training batch. Cells of a new batch need it.
        gene_list
            The genes to return. Antibodies are named `protein:<name>`, and scaled apart from genes.
        library_size
            What each cell's genes sum to. `"latent"` is the size that the model uses: the cell's own total.
        n_samples
            With more than one, decode this many posterior samples of each cell, and not its posterior mean.
        return_mean
            Average over the samples.
        return_numpy
            Return an array, and not a data frame.
        batch_size
            Cells to compute at once.

        Returns
        -------
        Cells x genes or, with several samples and no `return_mean`, an array of samples x cells x genes. With `at`, a
        data frame's `attrs` hold the types that `moved` for each target, and their rows of :attr:`responses` as
        `accuracy`.

        Examples
        --------
        >>> young, old = (strastive.get_normalized_expression(at={"age": age}).mean() for age in (20, 80))
        >>> bool(np.log2(old / young).corr(cells.var["age_effect"]) > 0.8)
        True
        """
        features = self._blueprint.features.index
        columns = self._columns(features if gene_list is None else gene_list)
        if isinstance(library_size, str):
            require_choice("library_size, if it is not a number,", library_size, ["latent"])
        if n_samples < 1 or (cell_types is not None and not at):
            raise InputError("`n_samples` must be at least 1, and `cell_types` applies only with `at`.")
        separate = n_samples > 1 and not return_mean
        if separate and return_numpy is False:
            raise InputError("Several samples without `return_mean` have three axes, and fit no data frame.")
        cohort = self._cohort(adata, batch_size)
        inference = cohort.inference
        rows = cohort.cells.rows(indices)
        nuisances = self._nuisances(cohort, rows, transform_batch)
        latents = inference.encode(rows, variance=True)
        moves = cohort.moves(rows, latents, at or {}, cell_types, self._memory.responses, self._known_types())
        latents["target"] += moves.in_latent(latents["target"].shape[1])

        def move(chunk: slice, fractions: np.ndarray) -> np.ndarray:
            return shifted(fractions, moves.in_features(chunk, len(features)), cohort.cells.modalities)

        scale = inference.library_sizes(rows, columns) if isinstance(library_size, str) else library_size
        draws = (part * scale for part in inference.decode_samples(latents, nuisances, columns, n_samples, move))
        if separate:
            return np.stack(list(draws))
        mean = sum(draws) / n_samples
        if return_numpy:
            return mean
        table = pd.DataFrame(mean, cohort.cells.names[rows], features[columns])
        if at:
            checks = [dict(row) for name in at for row in self._memory.responses[name].checks]
            table.attrs = {"moved": moves.moved, "accuracy": checks}
        return table

    def _columns(self, genes: Sequence[str] | pd.Index) -> np.ndarray:
        if ((columns := self._blueprint.features.index.get_indexer(names := pd.Index(genes))) < 0).any():
            raise InputError(f"{examples(names[columns < 0])} in `gene_list` are not among the model's genes.")
        return columns

    def get_elbo(
        self, adata: Data | None = None, indices: Rows = None, batch_size: int | None = None, return_mean: bool = True
    ) -> Any:
        """Return the evidence lower bound, without the heads and penalties. Higher is better, as in scvi-tools.

        Parameters
        ----------
        adata, indices
            The cells, from batches that the model knows. By default all of the model's own.
        batch_size
            Cells to compute at once.
        return_mean
            Average over the cells.

        Returns
        -------
        A number, or an array with one for each cell.

        Examples
        --------
        >>> strastive.get_elbo(indices=strastive.test_indices) < 0
        True
        """
        elbo = np.subtract(*self._elbo_terms(adata, indices, batch_size))
        return float(elbo.mean()) if return_mean else elbo

    def get_reconstruction_error(
        self, adata: Data | None = None, indices: Rows = None, batch_size: int | None = None, return_mean: bool = True
    ) -> dict[str, Any]:
        """Return the negative log-likelihood of the counts under a posterior sample. Lower is better.

        Parameters
        ----------
        adata, indices, batch_size, return_mean
            As in :meth:`get_elbo`.

        Returns
        -------
        Under `reconstruction_loss`, a number or an array with one for each cell.

        Examples
        --------
        >>> strastive.get_reconstruction_error(return_mean=False)["reconstruction_loss"].shape
        (960,)
        """
        errors = -self._elbo_terms(adata, indices, batch_size)[0]
        return {"reconstruction_loss": float(errors.mean()) if return_mean else errors}

    def _elbo_terms(self, adata: Data | None, indices: Rows, batch_size: int | None) -> tuple[np.ndarray, np.ndarray]:
        cohort = self._cohort(adata, batch_size)
        rows = cohort.cells.rows(indices)
        with seeded(self.seed):
            return cohort.inference.elbo_terms(rows, self._nuisances(cohort, rows))

    def posterior_predictive_sample(
        self,
        adata: Data | None = None,
        indices: Rows = None,
        *,
        transform_batch: str | None = None,
        n_samples: int = 1,
        gene_list: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> GCXS:
        """Draw counts for each cell from the model, as :class:`scvi.criticism.PosteriorPredictiveCheck` needs them.

        Parameters
        ----------
        adata, indices, transform_batch, batch_size
            As in :meth:`get_normalized_expression`.
        n_samples
            Draws for each cell.
        gene_list
            The genes to return, by default all. Antibodies are returned only if they are named.

        Returns
        -------
        A sparse array of cells x genes or, with several samples, of cells x genes x samples.

        Examples
        --------
        >>> strastive.posterior_predictive_sample(indices=[0, 1], n_samples=3).shape
        (2, 120, 3)
        """
        if n_samples < 1:
            raise InputError("`n_samples` must be at least 1.")
        columns = self._columns(self.genes if gene_list is None else gene_list)
        cohort = self._cohort(adata, batch_size)
        rows = cohort.cells.rows(indices)
        return cohort.inference.sample_counts(rows, self._nuisances(cohort, rows, transform_batch), columns, n_samples)
