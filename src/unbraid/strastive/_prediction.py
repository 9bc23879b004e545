"""What a trained StrastiveVI model says about any cells, its own or a new cohort's."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._core._checks import InputError, examples
from unbraid.strastive._covariates import Space, as_text
from unbraid.strastive._donors import summarise_donors
from unbraid.strastive._expression import decode, latent_shift
from unbraid.strastive._module import SPACES
from unbraid.strastive._setup import Data
from unbraid.strastive._state import Rows, State, chosen_rows, require_choice
from unbraid.strastive._study import cell_types


class Prediction(State):
    """The part of :class:`~unbraid.StrastiveVI` that needs neither labels nor the training data."""

    def get_latent_representation(
        self, adata: Data | None = None, indices: Rows = None, *, space: Space = "target"
    ) -> np.ndarray:
        """Return the posterior means of the `"target"` or `"background"` space, cells x dimensions.

        `adata` may be a new cohort, and needs no labels. By default it is the model's own data.
        """
        require_choice("space", space, SPACES)
        return self._encode(self._cells(adata), indices)[space]

    def predict(self, adata: Data | None = None, indices: Rows = None) -> pd.DataFrame:
        """Predict each target for each cell, from expression alone.

        Returns
        -------
        A row per cell, with `predicted_<target>` and, for classes, `probability_<target>_<class>`.
        Predictions for training donors are too good: judge the model by :meth:`evaluate`.
        """
        cells = self._cells(adata)
        return self._predict(self._encode(cells, indices)["target"]).set_axis(cells.names[chosen_rows(cells, indices)])

    def predict_donors(
        self, adata: Data | None = None, *, by_cell_type: bool = False, out_of_fold: bool = False
    ) -> pd.DataFrame:
        """Average the cells' predictions for each donor.

        Parameters
        ----------
        adata
            Cells with the donor column. By default the model's own.
        by_cell_type
            Give a row for each donor and cell type.
        out_of_fold
            Use the predictions of :meth:`cross_validate`.

        Returns
        -------
        A row per donor, or per sample or target value where a donor has several: `donor`, `split` (`new` for
        cells outside the model's data), `n_cells`, the true target if known, and the columns of :meth:`predict`.
        Each number has a 90% interval, `_lower` to `_upper`, for the sampling of cells. It says how precisely
        the model's reading of the donor is known, not how far that may lie from the truth.
        """
        if out_of_fold and (adata is not None or self._out_of_fold is None):
            raise InputError("Out-of-fold predictions exist for the model's own data, after `cross_validate`.")
        cells = self._own_study().cells if out_of_fold else self._cells(adata)
        obs, roles = cells.obs(), self._roles
        groups = {"donor": cells.labels(roles.donor_key).to_numpy()}
        if roles.sample_key in obs:
            groups["sample"] = as_text(obs[roles.sample_key]).to_numpy()
        if by_cell_type:
            groups["cell_type"] = cell_types(obs, roles.cell_type_key or "cell_type").to_numpy()
        groups["split"] = self._split_of(cells)
        if out_of_fold and self._out_of_fold is not None:
            predictions, groups["fold"] = self._out_of_fold, self._out_of_fold["fold"].to_numpy()
        else:
            predictions = self._predict(self._encode(cells)["target"])
        return summarise_donors(pd.DataFrame(groups), self._truth(obs), predictions, self._targets)

    def get_normalized_expression(
        self,
        adata: Data | None = None,
        indices: Rows = None,
        *,
        at: Mapping[str, str | float] | None = None,
        transform_batch: str | None = None,
        gene_list: Sequence[str] | None = None,
        library_size: float = 1e4,
    ) -> pd.DataFrame:
        """Return denoised expression, cells x genes, as expected counts per `library_size`.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's own.
        at
            Target values to move the cells to, such as `{"age": 24}`. Each cell keeps its background, and
            moves in the target space by the mean difference between its own value and the new one.
        transform_batch
            Decode every cell as if from this training batch. Cells of a new batch need it.
        gene_list
            The genes to return. Antibodies are named `protein:<name>`, and scaled apart from genes.
        library_size
            What each cell's genes sum to.
        """
        cells = self._cells(adata)
        rows, latents = chosen_rows(cells, indices), self._encode(cells, indices)
        genes = self._features.index if gene_list is None else pd.Index(gene_list)
        if len(unknown := genes.difference(self._features.index)):
            raise InputError(f"{examples(unknown)} in `gene_list` are not among the model's genes.")
        targets = {target.name: target for target in self._targets}
        truth, predictions = self._truth(cells.obs()).iloc[rows], self._predict(latents["target"])
        for name, value in (at or {}).items():
            require_choice("Each key of at", name, list(targets))
            latents["target"] += latent_shift(targets[name], value, truth, predictions, self._slopes[name])
        batches = self._batch_codes(cells, rows, transform_batch)
        shares = decode(
            self.module, latents, np.eye(len(self._batches))[batches], self._features.index.get_indexer(genes)
        )
        return pd.DataFrame(shares * library_size, index=cells.names[rows], columns=genes)

    def annotate(self, adata: Data | None = None) -> AnnData:
        """Store the results in the cells, for scanpy, `unbraid.tl` and `unbraid.pl`.

        Writes `obs["split"]`, the columns of :meth:`predict`, `obsm["X_target"]` and `obsm["X_background"]`.
        A different `split` column that was there moves to `split_input`.

        Returns
        -------
        The AnnData that was written to: `adata` itself, or a MuData's RNA modality.
        """
        cells = self._cells(adata)
        latents, split, annotated = self._encode(cells), self._split_of(cells), cells.rna
        if (
            "split" in annotated.obs
            and "split_input" not in annotated.obs
            and (annotated.obs["split"].to_numpy() != split).any()
        ):
            annotated.obs["split_input"] = annotated.obs["split"]
        annotated.obs["split"] = pd.Categorical(split)
        for name, column in self._predict(latents["target"]).items():
            annotated.obs[name] = column.array
        for space, latent in latents.items():
            annotated.obsm[f"X_{space}"] = latent
            annotated.obsm.pop(f"X_{space}_umap", None)
        return annotated

    def missing_genes(self, adata: Data) -> pd.Index:
        """Return the model's genes and antibodies that `adata` lacks, and that prediction holds at their mean."""
        return self._features.index[~self._cells(adata).present]
