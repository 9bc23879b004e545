"""The StrastiveVI model: setup, training, and everything asked of a trained model."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, replace
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from mudata import MuData
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.data._manager import AnnDataManagerValidationCheck
from scvi.data.fields import LayerField, MuDataLayerField
from scvi.train import TrainRunner
from torch import Tensor

from unbraid._core._checks import InputError, examples
from unbraid._core._likelihoods import Likelihood
from unbraid._core._saving import SafeSaving
from unbraid._core._training import quiet_lightning, seeded
from unbraid.strastive._attribution import attribute
from unbraid.strastive._cells import Cells, Source
from unbraid.strastive._confounding import find_confounders
from unbraid.strastive._covariates import Covariate, Space, as_text
from unbraid.strastive._donors import prediction_table, summarise_donors
from unbraid.strastive._evaluation import Evaluation, Evaluator
from unbraid.strastive._expression import decode, latent_shift, latent_slopes
from unbraid.strastive._gene_tests import gene_effects
from unbraid.strastive._loader import DonorSplitter, to_tensor
from unbraid.strastive._module import SPACES, StrastiveModule
from unbraid.strastive._plan import MONITOR, OBJECTIVES, WARM_UP_SHARE, Objective, RestoreBest, StrastivePlan
from unbraid.strastive._split import PARTS, donor_folds, split_cells
from unbraid.strastive._study import Roles, Study, cell_types

Data: TypeAlias = AnnData | MuData
Rows = Sequence[int] | np.ndarray | None

_CELLS_TO_SEE = 160_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 30
_MIN_BATCH_SIZE = 16
_MAX_SCALING_CELLS = 10_000


class StrastiveVI(SafeSaving):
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
        By default half, but a quarter for the target encoder unless all targets are classes.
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
        gene_dropout_rates: tuple[float, float] | None = None,
        objective: Literal["scaled", "paper"] = "scaled",
        loss_weights: Mapping[str, float] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(adata)
        _require_choice("gene_likelihood", gene_likelihood, get_args(Likelihood))
        _require_choice("objective", objective, list(OBJECTIVES))
        for name in loss_weights or ():
            _require_choice("Each key of loss_weights", name, ["target", "background", "hsic", "label_hsic"])
        self.seed = (scvi.settings.seed or 0) if seed is None else seed
        weights: dict[str, Any] = dict(loss_weights or {})
        self._objective = replace(OBJECTIVES[objective], **weights)
        self._source, self._roles = _read_setup(self.registry_["setup_args"])
        study = Study(adata, self._source, self._roles)
        # Dropout shrinks predictions, which biases a number but leaves classes in their order.
        only_classes = all(covariate.levels for covariate in study.covariates if covariate.space == "target")
        self._architecture: dict[str, Any] = {
            "gene_likelihood": gene_likelihood,
            "n_hidden": n_hidden,
            "n_target_latent": n_target_latent,
            "n_background_latent": n_background_latent,
            "dropout_rate": dropout_rate,
            "gene_dropout_rates": gene_dropout_rates or (0.5 if only_classes else 0.25, 0.5),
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

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        target_keys: str | Sequence[str],
        background_keys: str | Sequence[str] = (),
        *,
        donor_key: str,
        layer: str | None = None,
        batch_key: str | None = None,
        sample_key: str | None = None,
        cell_type_key: str | None = None,
        split_key: str | None = None,
        categorical_keys: str | Sequence[str] = (),
        controls: Mapping[str, str] | None = None,
        protein_obsm_key: str | None = None,
    ) -> None:
        """Check cells, and say what their columns mean.

        Parameters
        ----------
        adata
            Raw counts, cells x genes.
        target_keys, background_keys
            Columns of `obs`, or graphs in `obsp`. Numbers, and durations such as `18m`, are continuous;
            other text is categorical. Labels may be blank for some cells.
        donor_key
            The individual that each cell came from.
        layer
            The layer with the counts, if they are not in `X`.
        batch_key
            Technical batches, which the decoder accounts for.
        sample_key
            Samples, where a donor gave several. Each gets its own row of predictions.
        cell_type_key
            The types for which results are given. By default the background `cell_type`, or else the
            categorical background with the most classes in a donor.
        split_key
            A column of `train`, `validation` and `test`, to replace the split by donor.
        categorical_keys
            Covariates to treat as classes although they look like numbers.
        controls
            The class that the others are compared with, by covariate. By default one with a name such as
            `control` or `healthy`, or else the first in alphabetical order.
        protein_obsm_key
            A data frame of antibody counts in `obsm`, to model beside the RNA.
        """
        if isinstance(adata, MuData):
            raise InputError("This is a MuData. Use `StrastiveVI.setup_mudata`.")
        cls._register(adata, cls._get_setup_method_args(**locals()))

    @classmethod
    def setup_mudata(
        cls,
        mdata: MuData,
        target_keys: str | Sequence[str],
        background_keys: str | Sequence[str] = (),
        *,
        donor_key: str,
        rna_modality: str = "rna",
        protein_modality: str | None = None,
        layer: str | None = None,
        batch_key: str | None = None,
        sample_key: str | None = None,
        cell_type_key: str | None = None,
        split_key: str | None = None,
        categorical_keys: str | Sequence[str] = (),
        controls: Mapping[str, str] | None = None,
    ) -> None:
        """As :meth:`setup_anndata`, for a MuData. The model's cells are those of the RNA modality.

        A key may name a column or graph of `mdata` or of any modality; write `"modality:key"` where
        modalities disagree. `rna_modality` holds the gene counts, and `protein_modality`, if given,
        the antibody counts of the same cells.
        """
        if not isinstance(mdata, MuData):
            raise InputError("This is not a MuData. Use `StrastiveVI.setup_anndata`.")
        cls._register(mdata, cls._get_setup_method_args(**locals()))

    @classmethod
    def _register(cls, data: Data, setup: dict[str, Any]) -> None:
        source, roles = _read_setup(setup["setup_args"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Building the model reads the study again, and warns then.
            Study(data, source, roles)
        options = {"is_count_data": False, "correct_data_format": False}
        if isinstance(data, MuData):
            counts = MuDataLayerField(REGISTRY_KEYS.X_KEY, source.layer, mod_key=source.rna_modality, **options)
        else:
            counts = LayerField(REGISTRY_KEYS.X_KEY, source.layer, **options)
        if data.is_view:
            raise InputError("The cells are a view of another object. Call `.copy()` on them first.")
        setup["setup_args"] |= {key: value for key, value in asdict(roles).items() if key in setup["setup_args"]}
        checks = AnnDataManagerValidationCheck(check_fully_paired_mudata=False)
        manager = AnnDataManager(fields=[counts], setup_method_args=setup, validation_checks=checks)
        manager.register_fields(data)
        cls.register_manager(manager)

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int = 128,
        early_stopping: bool = False,
        lr: float = 4e-3,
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
            Cells in a minibatch, on average.
        early_stopping
            Stop when the whole objective no longer falls on the validation donors, and keep the best weights.
        lr
            Adam's highest learning rate.
        accelerator, devices, **trainer_kwargs
            Passed to :class:`scvi.train.Trainer`.
        """
        study, n_train = self._own_study(), len(self.train_indices)
        if batch_size < _MIN_BATCH_SIZE:
            raise InputError(
                f"`batch_size` must be at least {_MIN_BATCH_SIZE}: independence is measured within a batch."
            )
        if max_epochs is not None and max_epochs < 1:
            raise InputError("`max_epochs` must be at least 1.")
        options = {"max_epochs": max_epochs, "batch_size": batch_size, "early_stopping": early_stopping, "lr": lr}
        self._training_options = options
        if self.is_trained_:
            self._out_of_fold = None  # The folds had less training than the model is about to have.
        epochs = max_epochs or min(max(math.ceil(_CELLS_TO_SEE / n_train), _MIN_EPOCHS), _MAX_EPOCHS)
        seed = self.seed + (len(self.history["objective_train"]) if self.history else 0)
        data = DonorSplitter(study, self._split, batch_size, balance=not self._objective.paper, seed=seed)
        settings: dict[str, Any] = {"check_val_every_n_epoch": 1, "limit_val_batches": 50 if data.validation else 0}
        callbacks = list(trainer_kwargs.pop("callbacks", ()))
        if early_stopping:
            if not data.validation:
                raise InputError("Early stopping needs validation cells, and this split has none. Leave it off.")
            callbacks.append(RestoreBest())
            settings |= {
                "early_stopping": True,
                "early_stopping_monitor": MONITOR,
                "early_stopping_patience": 5,
                "early_stopping_warmup_epochs": int(WARM_UP_SHARE * epochs),
            }
        plan = StrastivePlan(self.module.train(), self._objective, n_steps=epochs * len(data.train), lr=lr)
        with seeded(seed), quiet_lightning():
            TrainRunner(
                self, plan, data, epochs, accelerator, devices, callbacks=callbacks, **settings | trainer_kwargs
            )()
        self._slopes = latent_slopes(study, self.train_indices, self._encode(study.cells, self.train_indices)["target"])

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

    def get_latent_representation(
        self, adata: Data | None = None, indices: Rows = None, *, space: Space = "target"
    ) -> np.ndarray:
        """Return the posterior means of the `"target"` or `"background"` space, cells x dimensions.

        `adata` may be a new cohort, and needs no labels. By default it is the model's own data.
        """
        _require_choice("space", space, SPACES)
        return self._encode(self._cells(adata), indices)[space]

    def predict(self, adata: Data | None = None, indices: Rows = None) -> pd.DataFrame:
        """Predict each target for each cell, from expression alone.

        Returns
        -------
        A row per cell, with `predicted_<target>` and, for classes, `probability_<target>_<class>`.
        Predictions for training donors are too good: judge the model by :meth:`evaluate`.
        """
        cells = self._cells(adata)
        return self._predict(self._encode(cells, indices)["target"]).set_axis(cells.names[_rows(cells, indices)])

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
        rows, latents = _rows(cells, indices), self._encode(cells, indices)
        genes = self._features.index if gene_list is None else pd.Index(gene_list)
        if len(unknown := genes.difference(self._features.index)):
            raise InputError(f"{examples(unknown)} in `gene_list` are not among the model's genes.")
        targets = {target.name: target for target in self._targets}
        truth, predictions = self._truth(cells.obs()).iloc[rows], self._predict(latents["target"])
        for name, value in (at or {}).items():
            _require_choice("Each key of at", name, list(targets))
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

    @property
    def genes(self) -> pd.Index:
        """The model's genes: the background for an enrichment test."""
        return self._features.index[self._features["modality"] == "rna"]

    @property
    def _targets(self) -> list[Covariate]:
        return [c for c in self.module.covariates if c.space == "target" and c.kind != "graph"]

    @property
    def _split(self) -> np.ndarray:
        split = np.empty(len(self._digests), dtype=object)
        for part, rows in zip(PARTS, (self.train_indices_, self.validation_indices_, self.test_indices_), strict=True):
            split[rows] = part
        return split

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _start(self, split: np.ndarray) -> None:
        """Take a split, and a new module that knows only its training cells."""
        study = self._own_study()
        self.train_indices_, self.validation_indices_, self.test_indices_ = (
            np.flatnonzero(split == part) for part in PARTS
        )
        self.is_trained_, self.history_ = False, None
        self._trained_batches = sorted(study.batch.iloc[self.train_indices_].unique())
        self._build(study.standardised_on(self.train_indices_))
        rows = np.sort(self._rng().permutation(self.train_indices_)[:_MAX_SCALING_CELLS])
        self.module.start_from([to_tensor(counts) for _, counts in study.cells.chunks(rows)])

    def _build(self, covariates: list[Covariate]) -> None:
        sizes = self._features.groupby("modality", sort=False).size().tolist()
        with seeded(self.seed):
            self.module = StrastiveModule(sizes, len(self._batches), covariates, **self._architecture).eval()
        roles = "; ".join(f"{c.space} {c.name} ({c.kind})" for c in covariates)
        self._model_summary_string = f"StrastiveVI model of {len(self.genes)} genes: {roles}"

    def _own_study(self) -> Study:
        """Return the training data, read through this model's covariates."""
        if self._study is None:
            raise InputError(
                "This needs the cells that the model was trained on: `StrastiveVI.load(folder, adata=cells)`."
            )
        self._study.cells.require_unchanged()
        return self._study.with_covariates(self.module.covariates) if hasattr(self, "module") else self._study

    def _cells(self, data: Data | None) -> Cells:
        self._check_if_trained(warn=False)
        if data is None and self.adata is None:
            raise InputError("This model was loaded without its data. Pass the cells as `adata`.")
        if data is None and self._study is not None:
            return self._own_study().cells
        return Cells(self.adata if data is None else data, self._source, self._features)

    def _inputs(self, cells: Cells, indices: Rows = None) -> Iterator[Tensor]:
        device = self.module.device
        present = None if cells.present.all() else torch.from_numpy(cells.present).to(device)
        for _, counts in cells.chunks(_rows(cells, indices)):
            yield self.module.normaliser(torch.from_numpy(counts.toarray()).to(device), present)

    def _own_inputs(self, rows: np.ndarray) -> np.ndarray:
        return np.vstack([chunk.cpu().numpy() for chunk in self._inputs(self._own_study().cells, rows)])

    @torch.inference_mode()
    def _encode(self, cells: Cells, indices: Rows = None) -> dict[str, np.ndarray]:
        chunks = [
            [self.module.encode(inputs, space).cpu().numpy() for space in SPACES]
            for inputs in self._inputs(cells, indices)
        ]
        return {space: np.vstack(parts) for space, parts in zip(SPACES, zip(*chunks, strict=True), strict=True)}

    @torch.inference_mode()
    def _predict(self, latent: np.ndarray) -> pd.DataFrame:
        tables = [pd.DataFrame(index=range(len(latent)))]
        for target in self._targets:
            output = self.module.heads[self.module.covariates.index(target)](
                torch.from_numpy(latent).to(self.module.device)
            )
            scores = output.softmax(dim=1) if target.levels else output * target.scale + target.mean
            tables.append(prediction_table(target, scores.cpu().numpy()))
        return pd.concat(tables, axis=1)

    def _truth(self, obs: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(
            {t.name: t.read(obs[t.name]).to_numpy() for t in self._targets if t.name in obs}, index=obs.index
        )

    def _split_of(self, cells: Cells) -> np.ndarray:
        """Each cell's part of the split, or "new" if the model's data did not hold it."""
        digests = cells.summary["digest"]
        if np.array_equal(digests, self._digests):
            return self._split
        known = pd.Series(self._split, index=self._digests)
        return digests.map(known[~known.index.duplicated()]).fillna("new").to_numpy()

    def _batch_codes(self, cells: Cells, rows: np.ndarray, transform_batch: str | None) -> np.ndarray:
        key, obs = self._roles.batch_key, cells.obs()
        if transform_batch is not None or key is None:
            names = pd.Index([self._batches[0] if transform_batch is None else str(transform_batch)] * len(rows))
        else:
            names = pd.Index(as_text(obs[key]).iloc[rows] if key in obs else [None] * len(rows))
        if not names.isin(self._trained_batches).all():
            raise InputError(
                "Decoding needs a batch that was seen in training. "
                f"Set `transform_batch` to one of {examples(self._trained_batches, 10)}."
            )
        return pd.Index(self._batches).get_indexer(names)

    def _saved_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _PLAIN_STATE}
        state |= {name: asdict(getattr(self, name)) for name in _DATACLASS_STATE}
        return state | {"covariates": [asdict(covariate) for covariate in self.module.covariates]}

    @classmethod
    def _from_saved_state(cls, state: dict[str, Any], registry: dict[str, Any], adata: Data | None) -> Self:
        model: Any = cls.__new__(cls)
        super(StrastiveVI, model).__init__(registry=registry)
        vars(model).update({name: state[name] for name in _PLAIN_STATE})
        vars(model).update({name: kind(**state[name]) for name, kind in _DATACLASS_STATE.items()})
        model._build([Covariate(**fields) for fields in state["covariates"]])
        model._adata, model._study = adata, None
        if adata is not None and np.array_equal(
            Cells(adata, model._source, model._features).summary["digest"], model._digests
        ):
            model._study = Study(adata, model._source, model._roles, model._features)
        return model


_PLAIN_STATE = (
    "seed",
    "confounders",
    "_architecture",
    "_training_options",
    "_features",
    "_digests",
    "_batches",
    "_trained_batches",
    "_slopes",
    "_out_of_fold",
)
_DATACLASS_STATE = {"_source": Source, "_roles": Roles, "_objective": Objective}


def _read_setup(arguments: Mapping[str, Any]) -> tuple[Source, Roles]:
    lists = {
        name: [arguments[name]] if isinstance(arguments[name], str) else list(arguments[name] or ())
        for name in ("target_keys", "background_keys", "categorical_keys")
    }
    values = {
        **arguments,
        **lists,
        "controls": {key: str(level) for key, level in (arguments["controls"] or {}).items()},
    }
    source = Source(**{name: values.pop(name, None) for name in asdict(Source())})
    return source, Roles(**values)


def _rows(cells: Cells, indices: Rows) -> np.ndarray:
    rows = np.arange(len(cells))
    if indices is not None and not (len(indices) and len(rows := rows[np.asarray(indices)])):
        raise InputError("`indices` selects no cells.")
    return rows


def _require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {examples(choices, 10)}, not {value!r}.")
