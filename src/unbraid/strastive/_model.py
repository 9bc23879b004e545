"""The StrastiveVI model: building, training and judging it."""

import hashlib
import math
import os
import warnings
from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import scvi

from unbraid._core._checks import InputError, examples
from unbraid._core._likelihoods import Likelihood
from unbraid._core._training import fit
from unbraid.strastive._attribution import attribute
from unbraid.strastive._calibration import calibrate_heads
from unbraid.strastive._confounding import find_confounders
from unbraid.strastive._evaluation import Evaluation, Evaluator
from unbraid.strastive._expression import latent_slopes
from unbraid.strastive._gene_tests import gene_effects
from unbraid.strastive._loader import DonorSplitter
from unbraid.strastive._plan import OBJECTIVES, RestoreBest, StopAfterWarmUp, StrastivePlan
from unbraid.strastive._prediction import Prediction
from unbraid.strastive._setup import Data, read_setup
from unbraid.strastive._split import donor_folds, split_cells
from unbraid.strastive._state import require_choice
from unbraid.strastive._study import Study

_CELLS_TO_SEE = 160_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 30
_MIN_BATCH_SIZE = 16


class StrastiveVI(Prediction):
    """Separate what changes with a target, such as age or disease, from cell type and other background.

    Whole donors are held out when the model is built, and any column of `obs` that is confounded with
    a target is reported then. The method is that of Qiu, Weinberger and Lee (2023).

    Parameters
    ----------
    adata
        Cells prepared by :meth:`setup_anndata` or :meth:`setup_mudata`.
    gene_likelihood
        Zero-inflated negative binomial, negative binomial or Poisson.
    n_hidden
        Width of the hidden layers.
    n_target_latent, n_background_latent
        Dimensions of the two spaces.
    dropout_rate
        Dropout in the encoders' hidden layer.
    gene_dropout_rates
        The share of genes hidden from the target encoder, and from the background encoder, in each training step.
    objective
        `"scaled"` weights the heads and the independence penalties so that they count beside the
        likelihood. `"paper"` is the paper's loss, with every weight 1.
    loss_weights
        Replaces any of the objective's weights: `target`, `background`, `hsic`, `label_hsic`.
    seed
        Fixes the split, the weights and training. By default `scvi.settings.seed`, or else 0.

    Attributes
    ----------
    confounders : pandas.DataFrame
        For each target and each other column, depth included: the largest correlation `r` over donors, its
        `p_value`, whether the column fixes the target (`aliased`), and whether it is `confounded`.

    Examples
    --------
    >>> StrastiveVI.setup_anndata(cells, target_keys=["age"], background_keys=["cell_type"], donor_key="donor")
    >>> model = StrastiveVI(cells)
    >>> model.train()
    >>> model.evaluate()
    >>> model.predict_donors(new_cells)
    """

    def __init__(
        self,
        adata: Data,
        *,
        gene_likelihood: Likelihood = "zinb",
        n_hidden: int = 128,
        n_target_latent: int = 10,
        n_background_latent: int = 10,
        dropout_rate: float = 0.1,
        gene_dropout_rates: tuple[float, float] = (0.5, 0.5),
        objective: Literal["scaled", "paper"] = "scaled",
        loss_weights: Mapping[str, float] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(adata)
        require_choice("gene_likelihood", gene_likelihood, get_args(Likelihood))
        require_choice("objective", objective, list(OBJECTIVES))
        for name in loss_weights or ():
            require_choice("Each key of loss_weights", name, ["target", "background", "hsic", "label_hsic"])
        if not all(0 <= rate < 1 for rate in (dropout_rate, *gene_dropout_rates)):
            raise InputError("`dropout_rate` and each of `gene_dropout_rates` must be at least 0 and below 1.")
        self.seed = (scvi.settings.seed or 0) if seed is None else seed
        weights: dict[str, Any] = dict(loss_weights or {})
        self._objective = replace(OBJECTIVES[objective], **weights)
        self._source, self._roles = read_setup(self.registry_["setup_args"])
        study = Study(adata, self._source, self._roles)
        self._architecture: dict[str, Any] = {
            "gene_likelihood": gene_likelihood,
            "n_hidden": n_hidden,
            "n_target_latent": n_target_latent,
            "n_background_latent": n_background_latent,
            "dropout_rate": dropout_rate,
            "gene_dropout_rates": gene_dropout_rates,
        }
        self._study: Study | None = study
        self._roles = replace(self._roles, cell_type_key=study.cell_type_key)
        self._features, self._digests = study.cells.features, study.cells.summary["digest"].to_numpy()
        self._batches = sorted(study.batch.unique())
        self._training_options: dict[str, Any] = {}
        self._slopes: dict[str, np.ndarray] = {}
        self._out_of_fold: pd.DataFrame | None = None
        self._start(split_cells(study, self._rng()))
        self.confounders = find_confounders(study, self._rng())
        for target, columns in self.confounders[self.confounders["confounded"]].groupby("target")["column"]:
            warnings.warn(
                f"The target {target!r} is confounded with {examples(columns, 10)}, so the model may learn those "
                "instead. See `model.confounders`; naming a column as a background or batch counters it.",
                stacklevel=2,
            )

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int = 128,
        early_stopping: bool = False,
        early_stopping_patience: int = 5,
        lr: float = 4e-3,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        **trainer_kwargs: Any,
    ) -> None:
        """Train on the training donors. Calling it again continues, on the same split.

        Parameters
        ----------
        max_epochs
            By default enough to see 160,000 cells, but from 3 to 30.
        batch_size
            Cells in a minibatch, on average, over all processes together.
        early_stopping, early_stopping_patience
            Stop when the whole objective has not fallen on the validation donors for this many epochs,
            and keep the best weights.
        lr
            Adam's highest learning rate.
        checkpoint_dir
            A folder for a checkpoint after each epoch. The same call on the same model and data resumes from it.
        accelerator, devices, **trainer_kwargs
            Passed to :class:`scvi.train.Trainer`. More than one device, or `num_nodes`, trains with DDP.
        """
        study, n_train = self._own_study(), len(self.train_indices)
        if batch_size < _MIN_BATCH_SIZE:
            raise InputError(
                f"`batch_size` must be at least {_MIN_BATCH_SIZE}: independence is measured within a batch."
            )
        if max_epochs is not None and max_epochs < 1:
            raise InputError("`max_epochs` must be at least 1.")
        self._training_options = {
            "max_epochs": max_epochs,
            "batch_size": batch_size,
            "early_stopping": early_stopping,
            "early_stopping_patience": early_stopping_patience,
            "lr": lr,
        }
        if self.is_trained_:
            self._out_of_fold = None  # The folds had less training than the model is about to have.
        epochs = max_epochs or min(max(math.ceil(_CELLS_TO_SEE / n_train), _MIN_EPOCHS), _MAX_EPOCHS)
        seed = self.seed + (len(self.history["objective_train"]) if self.history else 0)
        data = DonorSplitter(study, self._split, batch_size, balance=not self._objective.paper, seed=seed)
        callbacks = list(trainer_kwargs.pop("callbacks", ()))
        # Validation that only draws the history's curves should not cost much of an epoch.
        n_validation = len(data.validation) if early_stopping else max(4, len(data.train) // 20)
        if early_stopping:
            if not data.validation:
                raise InputError("Early stopping needs validation cells, and this split has none. Leave it off.")
            callbacks += [RestoreBest(), StopAfterWarmUp(early_stopping_patience)]
        fit(
            self,
            StrastivePlan(self.module, self._objective, n_steps=epochs * len(data.train), lr=lr),
            data,
            max_epochs=epochs,
            seed=seed,
            run=self._describe_run() if checkpoint_dir else {},
            checkpoint_dir=checkpoint_dir,
            accelerator=accelerator,
            devices=devices,
            callbacks=callbacks,
            **{"check_val_every_n_epoch": 1, "limit_val_batches": min(n_validation, len(data.validation))}
            | trainer_kwargs,
        )
        rows = self._training_sample()
        latent = self._encode(study.cells, rows)["target"]
        calibrate_heads(self.module, study, rows, latent)
        self._slopes = latent_slopes(study, rows, latent)

    def _describe_run(self) -> dict[str, Any]:
        """Return all that decides the result of training, with the cells and their labels as one digest."""
        study = self._own_study()
        cells = study.values.assign(_counts=self._digests, _batch=study.batch.to_numpy(), _split=self._split)
        digest = hashlib.sha256(pd.util.hash_pandas_object(cells, index=False).to_numpy().tobytes())
        for graph in study.graphs.values():
            digest.update(graph.indices.tobytes())
        settings = [asdict(part) for part in (self._objective, self._roles)]
        return {
            "data": [digest.hexdigest(), list(self._features.index)],
            "settings": [*settings, self._architecture, self._training_options],
        }

    def cross_validate(self, n_folds: int = 5, **train_kwargs: Any) -> pd.DataFrame:
        """Predict every donor from a new model that never saw them, and leave this model's weights alone.

        From then on :meth:`evaluate` judges the targets by these predictions.

        Parameters
        ----------
        n_folds
            Folds of donors, balanced over the targets. Each costs one training run.
        **train_kwargs
            Passed to :meth:`train`, over the options that this model was trained with.

        Returns
        -------
        As :meth:`predict_donors`, with each donor's `fold`.
        """
        study, options = self._own_study(), self._training_options | train_kwargs
        if not self._targets:
            raise InputError("Cross-validation predicts donors' labels, and this model's only target is a graph.")
        folds = donor_folds(study, n_folds, self._rng())
        parts = []
        for fold in range(n_folds):
            split = np.where(folds == fold, "test", "train").astype(object)
            if options.get("early_stopping"):
                split[(self._split == "validation") & (folds != fold)] = "validation"
            model = copy(self)
            model._start(split)
            fold_options: dict[str, Any] = options | {"early_stopping": "validation" in split}
            model.train(**fold_options)
            parts.append(model.predict(indices=model.test_indices).assign(fold=fold).set_axis(model.test_indices))
        self._out_of_fold = pd.concat(parts).sort_index()
        return self.predict_donors(out_of_fold=True)

    def evaluate(self, *, baselines: bool = True) -> Evaluation:
        """Say whether each target can be predicted in held-out donors, and what each space holds.

        The targets are judged on the test donors, or on every donor after :meth:`cross_validate`.
        `signal` is a test that permutes donors' labels, at 5%.

        Parameters
        ----------
        baselines
            Also fit ridge and a model of depth alone on the same split, and probe each space for each covariate.
        """
        study = self._own_study()
        latents = self._encode(self._cells(None))
        folds = None if self._out_of_fold is None else self._out_of_fold["fold"].to_numpy()
        predictions = self._predict(latents["target"]) if self._out_of_fold is None else self._out_of_fold
        evaluator = Evaluator(
            study, self._split, folds, latents, predictions, self._own_inputs, self.confounders, self.seed
        )
        return evaluator.run(baselines=baselines)

    def rank_genes(self, *, max_cells: int = 1000) -> pd.DataFrame:
        """Rank genes by Integrated Gradients, beside a test of each on donors' summed counts.

        Parameters
        ----------
        max_cells
            The most cells of each type to attribute.

        Returns
        -------
        A row for each `target`, `contrast`, `cell_type` (or `all`) and `gene`, largest attributions first.

        `contribution`
            The part of the predicted change (log odds, or units per unit) that passes through the gene.
        `attribution`
            Its size, with a plus sign if more expression raises the prediction.
        `effect`, `lower`, `upper`, `p_value`, `q`
            The log2 fold change (per unit, for a number) with donors as replicates, its 90% interval, and
            its significance. Blank where there are too few donors or counts.
        """
        self._check_if_trained(warn=False)
        study, tables = self._own_study(), []
        for target in (covariate for covariate in self.module.covariates if covariate.space == "target"):
            table = attribute(self.module, study, target, self._own_inputs, max_cells=max_cells, rng=self._rng())
            table = table.merge(gene_effects(study, target), how="outer", on=["contrast", "cell_type", "gene"])
            order = table.assign(per_type=table["cell_type"] != "all", size=-table["attribution"].abs())
            table.insert(0, "target", target.name)
            tables.append(table.loc[order.sort_values(["contrast", "per_type", "cell_type", "size"]).index])
        return pd.concat(tables, ignore_index=True)
