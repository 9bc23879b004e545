"""The StrastiveVI model. Its methods check their arguments, and leave the work to the module and to `analysis`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import asdict, replace
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from mudata import MuData
from sparse import GCXS

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid._runtime._devices import choose_device
from unbraid._runtime._saving import SafeSaving
from unbraid._runtime._training import seeded
from unbraid.strastive import _saved
from unbraid.strastive._inference import QUERY, Inference, Scores, draw, nuisance_design
from unbraid.strastive._module import SPACES, StrastiveModule
from unbraid.strastive._options import refuse, require_choice
from unbraid.strastive._plan import OBJECTIVES, Objective, StrastivePlan
from unbraid.strastive._training import MIN_BATCH_SIZE, Run
from unbraid.strastive.analysis._abundance import abundance_effects
from unbraid.strastive.analysis._calibration import calibrate_heads
from unbraid.strastive.analysis._cohort import Cohort
from unbraid.strastive.analysis._comparisons import compare, ranked_genes, with_symbols
from unbraid.strastive.analysis._confounding import advice, find_confounders
from unbraid.strastive.analysis._donors import predictions, summarise_donors, without_classes
from unbraid.strastive.analysis._evaluation import Evaluation, Evaluator, evaluate_cohort
from unbraid.strastive.analysis._expression import Response
from unbraid.strastive.analysis._gene_tests import gene_effects
from unbraid.strastive.analysis._reliability import gene_reliability
from unbraid.strastive.analysis._shift import Reference
from unbraid.strastive.analysis._subtypes import Subtypes, distances, donor_positions, patients
from unbraid.strastive.analysis._summaries import find_reference, find_responses, judge_by_folds
from unbraid.strastive.data._cells import Cells, Data, Labels, Rows, Source
from unbraid.strastive.data._covariates import Covariate, Space, as_text
from unbraid.strastive.data._fields import NO_BATCH, Roles, read_setup, register
from unbraid.strastive.data._identity import Identity
from unbraid.strastive.data._loader import Examples
from unbraid.strastive.data._split import PARTS, donor_folds, split_cells
from unbraid.strastive.data._study import ALL, Study, cell_types
from unbraid.strastive.kernels._likelihoods import Likelihood
from unbraid.strastive.kernels._sparse import SparseRows

_SAMPLE_SIZE = 10_000
_DEFAULT_FOLDS = 4
_ENOUGH_TEST_DONORS = 50
"""From here on, chance moves a held-out correlation by 0.14 or less, and one test set decides."""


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
        The fraction of genes hidden from the target encoder, and from the background encoder, in each training step.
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
        `p_value`, whether the column fixes the target (`aliased`), whether it is `confounded`, and whether it was
        `declared` to the model.

    Examples
    --------
    >>> cells = ub.simulate.atlas(n_donors=16, cells_per_donor=40, n_genes=120, n_programme=16, effect=3)
    >>> ub.StrastiveVI.setup_anndata(cells, "age", "cell_type", donor_key="donor")
    >>> model = ub.StrastiveVI(cells, n_hidden=32)
    >>> model.train(enable_progress_bar=False)
    >>> model.evaluate(baselines=False).targets["age"]["verdict"]
    'signal'
    """

    _module_cls: ClassVar[type[StrastiveModule]] = StrastiveModule
    _training_plan_cls: ClassVar[type[StrastivePlan]] = StrastivePlan
    _out_of_fold: tuple[np.ndarray, Scores] | None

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
        self._architecture: dict[str, Any] = {
            "gene_likelihood": gene_likelihood,
            "n_hidden": n_hidden,
            "n_target_latent": n_target_latent,
            "n_background_latent": n_background_latent,
            "dropout_rate": dropout_rate,
            "gene_dropout_rates": gene_dropout_rates,
        }
        study = Study(self.adata_manager)
        if objective != "paper":
            self._architecture["cell_type_key"] = study.cell_type_key
        self._study: Study | None = study
        self._query: Cohort | None = None
        self._source, self._roles = study.cells.source, replace(study.roles, cell_type_key=study.cell_type_key)
        self._features, self._identity = study.cells.features, Identity.of(study.cells)
        self._personal = _saved.personal_classes(study)
        self._query_batches: list[str] = []
        self._condition: tuple[str, str] | None = None
        self._training_options: dict[str, Any] = {}
        self._hardware: dict[str, Any] = {}
        split = split_cells(study, self._rng())
        study.refuse_merged_donors()
        self._start(split)
        self.confounders = find_confounders(study, self._rng())
        for note in (*study.cells.notes, *study.notes, *advice(self.confounders)):
            warnings.warn(note, stacklevel=2)

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        target_keys: str | Sequence[str],
        background_keys: str | Sequence[str] = (),
        *,
        donor_key: str,
        layer: str | None = None,
        genes: Sequence[str] | None = None,
        batch_key: str | None = None,
        categorical_covariate_keys: str | Sequence[str] | None = None,
        continuous_covariate_keys: str | Sequence[str] | None = None,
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
            Raw counts, cells x genes. Its `obs` gains columns whose names start with `_scvi`.
        target_keys, background_keys
            Columns of `obs`, or graphs in `obsp`. Numbers, and durations such as `18m`, are continuous;
            other text is categorical. Labels may be blank for some cells.
        donor_key
            The individual that each cell came from.
        layer
            The layer with the counts, if they are not in `X`.
        genes
            The genes to model, by default all. Unlike subsetting, this works on counts that stay on disk.
        batch_key, categorical_covariate_keys, continuous_covariate_keys
            Technical batches, and other classes and numbers to adjust for. The decoder accounts for them, the target
            space is trained to be independent of them, and every test is adjusted for them.
        sample_key
            Samples, where a donor gave several. Each gets its own row of predictions.
        cell_type_key
            The types for which results are given. By default the background `cell_type`, or else the
            categorical background with the most classes in a donor.
        split_key
            A column of `train`, `validation` and `test`, to replace the split by donor.
        categorical_keys
            Covariates whose values are classes exactly as they are written, even numbers and `NA`.
        controls
            The class that the others are compared with, by covariate. By default one with a word such as `control` or
            `healthy` in its name, or else the first of an ordered column.
        protein_obsm_key
            A data frame of antibody counts in `obsm`, to model beside the RNA.

        Examples
        --------
        >>> ub.StrastiveVI.setup_anndata(cells, "age", "cell_type", donor_key="donor", batch_key="batch")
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
        genes: Sequence[str] | None = None,
        batch_key: str | None = None,
        categorical_covariate_keys: str | Sequence[str] | None = None,
        continuous_covariate_keys: str | Sequence[str] | None = None,
        sample_key: str | None = None,
        cell_type_key: str | None = None,
        split_key: str | None = None,
        categorical_keys: str | Sequence[str] = (),
        controls: Mapping[str, str] | None = None,
    ) -> None:
        """As :meth:`setup_anndata`, for a MuData. The model's cells are those of the RNA modality.

        Parameters
        ----------
        mdata
            A key may name one of its columns or graphs, or one of any modality. Write `"modality:key"` where
            modalities disagree.
        rna_modality, protein_modality
            The modality with the gene counts and, if given, that with the antibody counts of the same cells.

        Examples
        --------
        >>> from mudata import MuData
        >>> ub.StrastiveVI.setup_mudata(MuData({"rna": cells}), "age", "cell_type", donor_key="donor")
        """
        if not isinstance(mdata, MuData):
            raise InputError("This is not a MuData. Use `StrastiveVI.setup_anndata`.")
        cls._register(mdata, cls._get_setup_method_args(**locals()))

    @classmethod
    def _register(cls, data: Data, setup: dict[str, Any]) -> None:
        Study(manager := register(data, setup))  # It refuses bad counts and labels.
        cls.register_manager(manager)

    @property
    def genes(self) -> pd.Index:
        """The model's genes: the background for an enrichment test."""
        return self._features.index[self._features["modality"] == "rna"]

    @property
    def settings(self) -> dict[str, Any]:
        """The columns, layer, architecture, objective, training options and seed, by their names in the arguments."""
        source = {key: value for key, value in asdict(self._source).items() if key != "genes"}
        fitting = {"objective": "paper" if self._objective.paper else "scaled", "seed": self.seed}
        fitting |= dict(zip(("condition_key", "control"), self._condition or (None, None), strict=True))
        return asdict(self._roles) | source | self._architecture | self._training_options | fitting

    # Training

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int = 128,
        early_stopping: bool = False,
        early_stopping_patience: int = 5,
        lr: float = 4e-3,
        plan_kwargs: Mapping[str, Any] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        **trainer_kwargs: Any,
    ) -> None:
        """Train on the training donors. Calling it again continues, on the same split.

        After :meth:`load_query_data`, only the decoder's terms for the query's batches are trained.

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
        plan_kwargs
            Passed to :class:`~unbraid.strastive.StrastivePlan`.
        checkpoint_dir
            A folder for a checkpoint after each epoch. The same call on the same model and data resumes from it.
        accelerator, devices, **trainer_kwargs
            Passed to :class:`scvi.train.Trainer`. More than one device, or `num_nodes`, trains with DDP.

        Examples
        --------
        >>> ub.StrastiveVI.setup_anndata(cells, "age", "cell_type", donor_key="donor")
        >>> model = ub.StrastiveVI(cells, n_hidden=32)
        >>> model.train(2, plan_kwargs={"weight_decay": 1e-6}, enable_progress_bar=False)
        >>> len(model.history["objective_train"])
        2
        """
        options: dict[str, Any] = {
            "max_epochs": max_epochs,
            "batch_size": batch_size,
            "early_stopping": early_stopping,
            "early_stopping_patience": early_stopping_patience,
            "lr": lr,
            "plan_kwargs": dict(plan_kwargs or {}),
        }
        hardware: dict[str, Any] = {"checkpoint_dir": checkpoint_dir, "accelerator": accelerator, "devices": devices}
        hardware |= {key: trainer_kwargs[key] for key in ("num_nodes", "enable_progress_bar") if key in trainer_kwargs}
        if self._query is not None:
            return self._fit(**options, **hardware | trainer_kwargs)
        if self.is_trained_:
            self._out_of_fold = None  # The folds had less training than the model is about to have.
        self._training_options, self._hardware = options, hardware
        self._fit(**options, **hardware | trainer_kwargs, finish=self._finish)
        self._finish()

    def _fit(self, **options: Any) -> None:
        seed = self.seed + (len(self.history["objective_train"]) if self.history else 0)
        kinds = [kind.__qualname__ for kind in (self._module_cls, self._training_plan_cls)]
        settings = [*(asdict(part) for part in (self._objective, *self.module.covariates)), *kinds, self._architecture]
        run = Run(self._training_plan_cls, self._objective, *self._examples(), self.validation_indices_, settings, seed)
        run.fit(self, **options)

    def _examples(self) -> tuple[Examples, Examples | None]:
        if self._query is not None:
            if not self._query_batches:
                raise InputError("Every batch of the query trained the reference, so there is nothing to fit.")
            rows = np.arange(len(cells := self._query.cells))
            return Examples(cells, rows, {"nuisances": self._nuisances(self._query, rows)}, np.ones(len(rows))), None
        study, plain, rows = self._own_study(), self._objective.paper, self.validation_indices_
        validation = Examples.of(study, rows, plain=plain) if len(rows) >= MIN_BATCH_SIZE else None
        return Examples.of(study, self.train_indices_, plain=plain), validation

    def _start(self, split: np.ndarray) -> None:
        """Take a split, and a new module that knows only its training cells."""
        study = self._own_study()
        self.train_indices_, self.validation_indices_, self.test_indices_ = (np.flatnonzero(split == p) for p in PARTS)
        self.is_trained_, self.history_ = False, None
        self._responses: dict[str, Response] = {}
        self._reference: Reference | None = None
        self._out_of_fold = None
        self._trained_batches = study.batches(self.train_indices_)
        self._build(study.standardised_on(self.train_indices_))
        self.module.start_from([SparseRows.of(counts) for _, counts in study.cells.chunks(self._training_sample())])
        if not self._objective.paper:
            reliability = gene_reliability(
                Inference(self.module, study.cells), self._own_study(), self._training_sample()
            )
            self.module.encoders.get_buffer("target.0.reliability").copy_(torch.from_numpy(reliability))

    def _build(self, covariates: list[Covariate]) -> None:
        sizes = self._features.groupby("modality", sort=False).size().tolist()
        query: dict[str, Any] = {"n_query_batches": len(self._query_batches)} if self._query_batches else {}
        with seeded(self.seed):
            self.module = self._module_cls(sizes, covariates, **self._architecture, **query).eval()
        if query:
            for name, parameter in self.module.named_parameters():
                parameter.requires_grad_(name == "query_batches")
        roles = "; ".join(f"{c.space} {c.name} ({c.kind})" for c in covariates if c.levels != [NO_BATCH])
        self._model_summary_string = f"StrastiveVI model of {len(self.genes)} genes: {roles}"

    def _training_sample(self) -> np.ndarray:
        return np.sort(self._rng().permutation(self.train_indices_)[:_SAMPLE_SIZE])

    def _calibrate_heads(self) -> Inference:
        study, rows = self._own_study(), self._training_sample()
        inference = Inference(self.module, study.cells)
        if any(not target.levels for target in self.module.targets):
            calibrate_heads(self.module, study, rows, inference.encode(rows, ["target"])["target"])
        return inference

    def _finish(self) -> None:
        arguments = self._calibrate_heads(), self._own_study(), self._split == "train", self.seed
        self._responses, self._reference = find_responses(*arguments), find_reference(*arguments)
        self._judge_responses()

    def _judge_responses(self) -> None:
        """Let the folds, if there are any, say which types respond."""
        if self._out_of_fold is not None and self._responses:
            self._responses = judge_by_folds(self._responses, self._own_study(), self._out_of_fold[1], self.seed)

    # Is there a signal?

    def cross_validate(self, n_folds: int = 5, **train_kwargs: Any) -> pd.DataFrame:
        """Predict every donor from a new model that never saw them, and leave this model's weights alone.

        From then on these predictions decide the verdicts of :meth:`evaluate`, and which cell types respond.

        Parameters
        ----------
        n_folds
            Folds of donors, balanced over the targets. Each costs one training run.
        **train_kwargs
            As for :meth:`train`, over the options that this model was trained with.

        Returns
        -------
        As :meth:`predict_donors`, with each donor's `fold`.

        Examples
        --------
        >>> ub.StrastiveVI.setup_anndata(cells, "age", "cell_type", donor_key="donor")
        >>> donors = ub.StrastiveVI(cells, n_hidden=32).cross_validate(2, max_epochs=5, enable_progress_bar=False)
        >>> donors["fold"].value_counts().tolist()
        [12, 12]
        """
        study, options = self._own_study(), self._training_options | self._hardware | train_kwargs
        if not self.module.targets:
            raise InputError("Cross-validation predicts donors' labels, and this model's only target is a graph.")
        folds = donor_folds(study, n_folds, self._rng())
        scores = {target.name: np.zeros((len(folds), target.width), np.float32) for target in self.module.targets}
        for fold in range(n_folds):
            split = np.where(folds == fold, "test", "train").astype(object)
            if options.get("early_stopping"):
                split[(self._split == "validation") & (folds != fold)] = "validation"
            model = copy(self)
            model._start(split)
            own_options: dict[str, Any] = {"early_stopping": len(model.validation_indices_) >= MIN_BATCH_SIZE}
            model._fit(**options | own_options)
            inference, rows = model._calibrate_heads(), model.test_indices_
            own = inference.scores(inference.encode(rows, ["target"])["target"])
            for target, in_fold in zip(self.module.targets, model.module.targets, strict=True):
                scores[target.name][rows] = target.restate(own[target.name], in_fold)
        self._out_of_fold = folds, scores
        self._judge_responses()
        return self.predict_donors(out_of_fold=True)

    def evaluate(self, adata: Data | None = None, *, baselines: bool = True, n_folds: int | None = None) -> Evaluation:
        """Say whether each target can be predicted in held-out donors, in which cell types, and what each space holds.

        `signal` is a test at 5% over all cell types together, which permutes donors' labels.

        Parameters
        ----------
        adata
            A new cohort with labels, to judge the model on. By default the model's own data.
        baselines
            On the model's own data: also fit two ridges and a model of depth alone on the same split, and probe each
            space for each covariate.
        n_folds
            On the model's own data: judge every donor out of fold, by :meth:`cross_validate`. By default earlier folds
            are used or, with under 50 test donors and no `split_key`, four are run. 0 judges the test donors alone.

        Returns
        -------
        The verdicts and figures.

        Examples
        --------
        >>> strastive.evaluate(baselines=False, n_folds=0).cell_types["cell_type"].tolist()
        ['B', 'NK', 'T', 'monocyte']
        """
        if adata is not None or self._query is not None:
            if n_folds:
                raise InputError("`n_folds` cross-validates on the training data, and cannot apply to a new cohort.")
            cohort = self._cohort(adata)
            return evaluate_cohort(cohort.held_out(self._split_of(cohort) != "train"), self._rng())
        study, cohort = self._own_study(), self._cohort(None)
        done = 0 if self._out_of_fold is None else self._out_of_fold[0].max() + 1
        if n_folds and n_folds != done:
            self.cross_validate(n_folds)
        elif n_folds is None and not done and self._needs_folds():
            self.cross_validate(_DEFAULT_FOLDS)
        folds, scores = (None, cohort.scores) if n_folds == 0 or self._out_of_fold is None else self._out_of_fold
        inputs = cohort.inference.expression
        evaluator = Evaluator(study, self._split, folds, cohort.latents, scores, inputs, self.confounders, self.seed)
        return evaluator.run(baselines=baselines)

    def _needs_folds(self) -> bool:
        study = self._own_study()
        if self._roles.split_key or not self.module.targets:
            return False
        try:
            donor_folds(study, _DEFAULT_FOLDS, self._rng())
        except InputError as error:
            warnings.warn(f"The verdict rests on the test donors alone, as folds are impossible. {error}", stacklevel=3)
            return False
        return study.donor.iloc[self.test_indices_].nunique() < _ENOUGH_TEST_DONORS

    # Predictions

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
        return (mean, variance) if return_dist else mean if give_mean else draw(mean, variance)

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
        if self._is_own(cohort) or self._reference is None:
            return table
        return without_classes(table, self.module.targets, ~cohort.in_distribution.to_numpy(bool)[rows])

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
        A row per donor, or per sample or target value where a donor has several: `donor`, `split` (`new` for cells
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
        if out_of_fold and (adata is not None or self._out_of_fold is None):
            raise InputError("Out-of-fold predictions exist for the model's own data, after `cross_validate`.")
        cohort, targets = self._cohort(adata, trained=not out_of_fold), self.module.targets
        groups = pd.DataFrame({"donor": cohort.cells.labels(self._roles.donor_key).to_numpy()} | cohort.samples())
        if by_cell_type:
            key = self._roles.cell_type_key or "cell_type"
            groups["cell_type"] = cell_types(cohort.obs, key, self.module.covariates).to_numpy()
        groups["split"] = self._split_of(cohort)
        if not (self._is_own(cohort) or out_of_fold):
            groups["in_distribution"] = cohort.in_distribution
        if out_of_fold and self._out_of_fold is not None:
            groups["fold"], scores = self._out_of_fold
        else:
            scores = cohort.scores
        table = summarise_donors(groups, cohort.truth, predictions(targets, scores, len(groups)), targets)
        if "in_distribution" in table and self._reference is not None:
            table["in_distribution"] = table["in_distribution"].astype(bool)
            return without_classes(table, targets, ~table["in_distribution"].to_numpy())
        return table

    def annotate(self, adata: Data | None = None, *, copy: bool = False) -> AnnData:
        """Store the results in the cells, for scanpy, `unbraid.tl` and `unbraid.pl`.

        Writes `obs["split"]`, the columns of :meth:`predict`, `obs["in_distribution"]` for other cells than the model's
        own, `obsm["X_target"]`, `obsm["X_background"]`, and the cell types that respond to `uns["strastive"]`.
        A different `split` column that was there moves to `split_input`.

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
        split, annotated = self._split_of(cohort), cohort.cells.light_copy() if copy else cohort.cells.rna
        columns = dict(self._predictions(cohort, cohort.scores, np.arange(len(split))).items())
        if not self._is_own(cohort) and self._reference is not None:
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
        responding = sorted({name for response in self._responses.values() for name in response.cell_types})
        annotated.uns["strastive"] = {"cell_type_key": self._roles.cell_type_key or "", "responding": responding}
        return annotated

    # New cohorts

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
        return self._features.index[~self._cohort(adata).cells.present]

    @classmethod
    def load_query_data(
        cls,
        adata: Data,
        reference_model: "str | os.PathLike[str] | StrastiveVI",
        *,
        layer: str | None = None,
        donor_key: str | None = None,
        cell_type_key: str | None = None,
        condition_key: str | None = None,
        control: str | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        **unsupported: Any,
    ) -> Self:
        """Return a copy of a trained model whose default data are a new cohort.

        It predicts at once, because the encoders do not depend on the batch. Training it fits the decoder's terms for
        the new batches and nothing else, as in scArches, which improves decoding and leaves predictions alone.

        Parameters
        ----------
        adata
            The new cells, which are not changed.
        reference_model
            A trained model, or its folder.
        layer, donor_key, cell_type_key
            Where the cohort has its counts, donors and cell types, if not where the training data had them.
        condition_key, control
            A column of the cohort, and its controls. Scores are shifted so that these read as held-out controls did in
            training, or as their true number. Donors are then compared with these controls for `in_distribution`.
        accelerator, device
            Where to put the model.
        **unsupported
            scvi-tools' options for unfreezing layers are refused.

        Returns
        -------
        The copy.

        Examples
        --------
        >>> new = ub.simulate.atlas(n_donors=8, cells_per_donor=40, n_genes=120, n_programme=16, effect=2, cohort=1)
        >>> query = ub.StrastiveVI.load_query_data(new, strastive)
        >>> query.evaluate().targets["age"]["verdict"]
        'signal'
        """
        refuse(unsupported, "the reference's layers stay as they are, so that its predictions do")
        if (condition_key is None) != (control is None):
            raise InputError("Calibrating needs both the column and its control (`--condition`, `--control`).")
        is_model = isinstance(reference_model, StrastiveVI)
        reference: Any = reference_model if is_model else cls.load(reference_model, None, accelerator, device)  # type: ignore[arg-type]
        reference._check_if_trained(warn=False)
        model, keys = copy(reference), {"donor_key": donor_key, "cell_type_key": cell_type_key}
        model._roles = replace(model._roles, **{name: key for name, key in keys.items() if key})
        model._source = replace(model._source, layer=layer or model._source.layer)
        labels = Labels(adata, model._source)
        if layer:
            labels.require_counts()
        for key in filter(None, keys.values()):
            require_column(labels.obs(), key, "`obs`", complete=False)
        model._condition = None if condition_key is None else (condition_key, str(control))
        model._extend_batches(labels)
        model.to_device(choose_device(accelerator, device))
        model._adata, model._adata_manager, model._study, model._query = adata, None, None, None
        model._out_of_fold, model.history_, model._known = None, None, reference._study
        model._query = model._cohort(adata)
        if model._condition:
            model._reference = model._query.reference = model._query.calibrate()
        return model

    def _extend_batches(self, labels: Labels) -> None:
        """Give the module, which becomes this model's own, a term for each batch that is new."""
        obs, key, weights = labels.obs(), self._roles.batch_key, deepcopy(self.module.state_dict())
        names = as_text(obs[key]) if key in obs else pd.Series(QUERY, index=obs.index)
        added = sorted(set(names.dropna()) - {*self._trained_batches, *self._query_batches})
        if key in obs and self._roles.donor_key in obs:
            personal = _saved.personal_levels(names, as_text(obs[self._roles.donor_key]))
            self._personal = self._personal | {str(key): sorted({*self._personal.get(str(key), ()), *personal})}
        self._query_batches = [*self._query_batches, *added]
        self._build(self.module.covariates)
        if self.module.query_batches is not None:
            earlier = weights.get("query_batches", self.module.query_batches[:0]).cpu()
            weights["query_batches"] = torch.cat([earlier, self.module.query_batches[len(earlier) :]]).detach()
        self.module.load_state_dict(weights)

    # Genes, cell types and donors

    def rank_genes(self, *, max_cells: int = 1000) -> pd.DataFrame:
        """Rank genes by Integrated Gradients, beside a test of each on donors' summed counts.

        Parameters
        ----------
        max_cells
            The most cells of each type to attribute.

        Returns
        -------
        A row for each `target`, `contrast`, `cell_type` (or `all`) and `gene`, largest attributions first, with the
        columns of :meth:`differential_expression` and these two.

        `contribution`
            The part of the predicted change (log odds, or units per unit) that passes through the gene.
        `attribution`
            Its size, with a plus sign if more expression raises the prediction. Where held-out donors show that a
            number's effect is not linear, it includes the gene's part in the bend.

        Examples
        --------
        >>> top = strastive.rank_genes(max_cells=20)["gene"][0]
        >>> bool(cells.var.loc[top, "age_effect"] != 0)
        True
        """
        study, inference = self._own_study(), self._cohort(None).inference
        bending = [name for name, response in self._responses.items() if response.bends]
        return ranked_genes(inference, study, bending, max_cells=max_cells, seed=self.seed)

    def differential_expression(
        self,
        adata: Data | None = None,
        groupby: str | None = None,
        group1: str | Sequence[str] | None = None,
        group2: str | None = None,
        **unsupported: Any,
    ) -> pd.DataFrame:
        """Test each gene in each cell type on donors' summed counts, adjusted for the other covariates.

        Donors are the replicates, and are compared with themselves if half of them have several values.

        Parameters
        ----------
        adata
            The model's own cells, which is the default.
        groupby
            A column of `obs` to test. By default every target.
        group1, group2
            The classes to compare, and the one that they are compared with. By default all, against the control.
        **unsupported
            scvi-tools' options for its test between cells, such as `mode` and `delta`, are refused.

        Returns
        -------
        A row for each `target`, `contrast`, `cell_type` (or `all`) and `gene` that has enough donors and counts. Genes
        that are named by ID also have their `symbol`.

        `effect`, `lower`, `upper`
            The log2 fold change (per unit, for a number), and its 90% interval.
        `bend`
            For a number: the log2 fold change in the middle of its range, against the line between the ends.
        `p_value`, `q`
            The significance of the effect or the bend, and the FDR over all genes and types of the contrast.
        `expression`
            The gene's counts per million in the type.

        Examples
        --------
        >>> strastive.differential_expression(groupby="sex", group2="female")["contrast"].unique().tolist()
        ['male vs female']
        """
        refuse(unsupported, "this test compares donors' summed counts, and not posterior samples of cells")
        table = compare(gene_effects, self._tested_study(adata), groupby, group1, group2)
        return with_symbols(table, self._features)

    def differential_abundance(
        self,
        adata: Data | None = None,
        groupby: str | None = None,
        group1: str | Sequence[str] | None = None,
        group2: str | None = None,
        **unsupported: Any,
    ) -> pd.DataFrame:
        """Test whether each cell type's proportion changes, with donors as the replicates.

        Proportions add up to one, so a rise in one type is a fall in the others. Sorted cells have none to test.

        Parameters
        ----------
        adata, groupby, group1, group2, **unsupported
            As in :meth:`differential_expression`.

        Returns
        -------
        A row for each `target`, `contrast` and `cell_type`: its mean `proportion`, the change in its log2 odds
        (`effect`) with a 90% interval (`lower`, `upper`), `p_value`, and the FDR `q`. Too few donors give blanks.

        Examples
        --------
        >>> strastive.differential_abundance().nlargest(1, "effect")["cell_type"].item()
        'monocyte'
        """
        refuse(unsupported, "this test compares donors' proportions of cell types, and not densities of cells")
        if self._roles.cell_type_key is None:
            raise InputError("The model has no cell types. Name them at setup, with `cell_type_key`.")
        return compare(abundance_effects, self._tested_study(adata), groupby, group1, group2)

    def _tested_study(self, adata: Data | None) -> Study:
        study = self._own_study()
        if adata is not None and adata is not self.adata and not self._identity.matches(self._cohort(adata).cells):
            raise InputError(
                "This test is of the model's own cells. Set up and build a model on the others to test them."
            )
        return study

    def get_donor_distances(self, adata: Data | None = None, *, cell_type: str | None = None) -> pd.DataFrame:
        """Return the Euclidean distances between donors' means in the target space, within cell types.

        Parameters
        ----------
        adata
            Cells with the donor column. By default the model's own.
        cell_type
            The type to compare donors in. By default those that respond, or all if none was singled out.

        Returns
        -------
        Donors x donors, for those who have such cells.

        Examples
        --------
        >>> strastive.get_donor_distances().shape
        (24, 24)
        """
        cohort = self._cohort(adata)
        return distances(self._positions(cohort, np.ones(len(cohort.cells), bool), cell_type))

    def find_subtypes(self, n_subtypes: int | None = None, *, cell_type: str | None = None) -> Subtypes:
        """Cluster the patients by their distances in the target space, and give each cluster's genes.

        If the first target has classes, its controls are left out.

        Parameters
        ----------
        n_subtypes
            The number of clusters. By default that with the widest silhouette, from two to six.
        cell_type
            As in :meth:`get_donor_distances`.

        Returns
        -------
        The clusters, their genes, and a test of whether they are more than cuts through one group.

        Examples
        --------
        >>> sorted(set(strastive.find_subtypes(2).donors["subtype"]))
        [1, 2]
        """
        cases = patients(study := self._own_study())
        positions = self._positions(self._cohort(None), cases, cell_type)
        return Subtypes.of(study, positions, cases, self._split, n_subtypes, self._rng())

    def _positions(self, cohort: Cohort, chosen: np.ndarray, cell_type: str | None) -> pd.DataFrame:
        types = cohort.cell_types(np.arange(len(chosen)), cohort.latents["background"], self._known_types())
        responding = [name for response in self._responses.values() for name in response.cell_types]
        if cell_type is not None:
            require_choice("cell_type", cell_type, sorted(set(types)))
        chosen = chosen & np.isin(types, [cell_type] if cell_type else responding or np.unique(types))
        donor = cohort.cells.labels(self._roles.donor_key).to_numpy()
        return donor_positions(cohort.latents["target"][chosen], donor[chosen], types[chosen])

    # The generative model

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
            Target values to move the cells to, such as `{"age": 24}`. Each cell keeps its background, and moves in the
            target space by its own type's mean difference between its value and the new one.
        cell_types
            The types that `at` moves. By default those with a signal in held-out donors, or all if none has one.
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
        Cells x genes or, with several samples and no `return_mean`, an array of samples x cells x genes.

        Examples
        --------
        >>> young, old = (strastive.get_normalized_expression(at={"age": age}).mean() for age in (20, 80))
        >>> bool(np.log2(old / young).corr(cells.var["age_effect"]) > 0.8)
        True
        """
        columns = self._columns(self._features.index if gene_list is None else gene_list)
        if isinstance(library_size, str):
            require_choice("library_size, if it is not a number,", library_size, ["latent"])
        if n_samples < 1 or (cell_types is not None and not at):
            raise InputError("`n_samples` must be at least 1, and `cell_types` applies only with `at`.")
        if (separate := n_samples > 1 and not return_mean) and return_numpy is False:
            raise InputError("Several samples without `return_mean` have three axes, and fit no data frame.")
        cohort = self._cohort(adata, batch_size)
        inference, rows = cohort.inference, cohort.cells.rows(indices)
        latents, nuisances = inference.encode(rows, variance=True), self._nuisances(cohort, rows, transform_batch)
        latents["target"] += cohort.shift(rows, latents, at or {}, cell_types, self._responses, self._known_types())
        scale = inference.library_sizes(rows, columns) if isinstance(library_size, str) else library_size
        draws = (part * scale for part in inference.decode_samples(latents, nuisances, columns, n_samples))
        if separate:
            return np.stack(list(draws))
        mean = sum(draws) / n_samples
        return mean if return_numpy else pd.DataFrame(mean, cohort.cells.names[rows], self._features.index[columns])

    def _columns(self, genes: Sequence[str] | pd.Index) -> np.ndarray:
        if ((columns := self._features.index.get_indexer(names := pd.Index(genes))) < 0).any():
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
        columns, cohort = self._columns(self.genes if gene_list is None else gene_list), self._cohort(adata, batch_size)
        rows = cohort.cells.rows(indices)
        return cohort.inference.sample_counts(rows, self._nuisances(cohort, rows, transform_batch), columns, n_samples)

    # The data behind the results

    _known: Study | None = None
    """For a query: the reference's training data if they are at hand, by which single cells are recognised."""

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @property
    def _split(self) -> np.ndarray:
        parts = (self.train_indices_, self.validation_indices_, self.test_indices_)
        split = np.empty(sum(map(len, parts)), dtype=object)
        for name, rows in zip(PARTS, parts, strict=True):
            split[rows] = name
        return split

    def _own_study(self) -> Study:
        """Return the training data, read through this model's covariates."""
        if self._study is None:
            raise InputError(
                "This needs the cells that the model was trained on: `StrastiveVI.load(folder, adata=cells)`."
            )
        self._study.cells.require_unchanged()
        return self._study.with_covariates(self.module.covariates) if hasattr(self, "module") else self._study

    def _cohort(self, data: Data | None, batch_size: int | None = None, *, trained: bool = True) -> Cohort:
        if trained:
            self._check_if_trained(warn=False)
        if data is None and self.adata is None:
            raise InputError("This model was loaded without its data. Pass the cells as `adata`.")
        if data is None and self._query is not None:
            self._query.cells.require_unchanged()
            self._query.inference.batch_size = batch_size
            return self._query
        if data is None and self._study is not None:
            cells = self._own_study().cells
        else:
            data = self.adata if data is None else data
            in_layer = self._source.layer in Labels(data, self._source).rna.layers
            source = self._source if in_layer else replace(self._source, layer=None)
            cells = Cells(data, source, self._features, self.module.normaliser.detection())
            cells.warn()
        inference = Inference(self.module, cells, batch_size)
        return Cohort(inference, self._roles, self._reference, self._condition, self.seed)

    def _is_own(self, cohort: Cohort) -> bool:
        return (
            self._study is not None
            and cohort.cells.data is self._study.cells.data
            and self._identity.matches(cohort.cells)
        )

    def _split_of(self, cohort: Cohort) -> np.ndarray:
        study = self._study or self._known
        return self._identity.split_of(cohort.cells, self._split, study.cells if study else None, cohort.donor)

    def _known_types(self) -> list[str]:
        levels = [c.levels for c in self.module.covariates if c.name == self._roles.cell_type_key]
        return sorted(
            {name for names in (*levels, *(r.steps for r in self._responses.values())) for name in names} - {ALL}
        )

    def _nuisances(self, cohort: Cohort, rows: np.ndarray, transform_batch: str | None = None) -> np.ndarray:
        batches = self._trained_batches, self._query_batches
        return nuisance_design(self.module.covariates, cohort.obs.iloc[rows], *batches, transform_batch)

    # Saving

    def _saved_state(self) -> dict[str, Any]:
        hidden = self._personal.get(self._roles.batch_key or "", [])
        return {
            "seed": self.seed,
            "confounders": self.confounders,
            "covariates": [_saved.anonymous_covariate(c, self._personal) for c in self.module.covariates],
            "_architecture": self._architecture,
            "_training_options": self._training_options,
            "_features": self._features,
            "_condition": self._condition,
            "_trained_batches": _saved.anonymous(self._trained_batches, hidden),
            "_query_batches": _saved.anonymous(self._query_batches, hidden),
            "_source": asdict(self._source),
            "_roles": asdict(self._roles),
            "_objective": asdict(self._objective),
            "_identity": asdict(replace(self._identity, cells=None)),
            "_responses": {name: asdict(response) for name, response in self._responses.items()},
            "_reference": self._reference and asdict(self._reference),
        }

    def _saved_weights(self) -> dict[str, torch.Tensor]:
        return _saved.anonymous_weights(self.module, self._personal, self._query_batches)

    def _shareable_registry(self) -> dict[str, Any]:
        return _saved.anonymous_registry(super()._shareable_registry(), self._personal)

    @classmethod
    def _migrate(cls, content: dict[str, Any], format_version: int) -> dict[str, Any]:
        return _saved.from_format_1(content) if format_version == 1 else content

    @classmethod
    def _from_saved_state(cls, state: dict[str, Any], registry: dict[str, Any], adata: Data | None) -> Self:
        model: Any = cls.__new__(cls)
        super(StrastiveVI, model).__init__(registry=registry)
        plain = "seed confounders _architecture _training_options _features _condition _trained_batches _query_batches"
        kinds = {"_source": Source, "_roles": Roles, "_objective": Objective, "_identity": Identity}
        vars(model).update({name: state[name] for name in plain.split()})
        vars(model).update({name: kind(**state[name]) for name, kind in kinds.items()})
        model._responses = {name: Response(**fields) for name, fields in state["_responses"].items()}
        model._reference = state["_reference"] and Reference(**state["_reference"])
        model._out_of_fold, model._personal = state.get("_out_of_fold"), state.get("_personal", {})
        model._adata, model._study, model._query, model._hardware = adata, None, None, {}
        model._build([Covariate(**fields) for fields in state["covariates"]])
        return model

    def _after_load(self) -> None:
        """Take up the attached cells if they are the training data, with the names that the file leaves out."""
        self._hardware = {"accelerator": self.module.device.type}
        if self.adata is None or self._query_batches or self._condition:
            return
        source = read_setup(self.registry_["setup_args"])[0]
        if source.layer not in (None, *Labels(self.adata, source).rna.layers):
            return
        if not self._identity.matches(Cells(self.adata, source, self._features)):
            return
        setup = {key: self.registry_[key] for key in ("model_name", "setup_args", "setup_method_name")}
        self._adata_manager = register(self.adata, setup)
        self.register_manager(self._adata_manager)
        self._register_manager_for_instance(self._adata_manager)
        self._study = study = Study(self._adata_manager, self._features)
        self._personal |= _saved.restore_names(self.module, study)
        self._trained_batches = study.batches(self.train_indices_)
        self._identity.checksums = study.cells.checksums
        if self._reference is None and self.is_trained_:
            inference = Inference(self.module, study.cells)
            self._reference = find_reference(inference, self._own_study(), self._split == "train", self.seed)
