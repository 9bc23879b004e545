"""The StrastiveVI model: setting it up, training it, and judging it. Its other methods come from its bases."""

import os
import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from mudata import MuData

from unbraid._runtime._checks import InputError
from unbraid._runtime._devices import choose_device
from unbraid.strastive import _privacy
from unbraid.strastive._cohort import Cohort, Condition
from unbraid.strastive._core import Blueprint, Core, Kinds, Memory
from unbraid.strastive._decoding import Decoding
from unbraid.strastive._donor_tests import DonorTests
from unbraid.strastive._formats import migrate
from unbraid.strastive._inference import Inference, Scores
from unbraid.strastive._module import StrastiveModule
from unbraid.strastive._options import refuse, require_choice
from unbraid.strastive._plan import OBJECTIVES, StrastivePlan
from unbraid.strastive._predictions import Predictions
from unbraid.strastive._query import StrastiveQuery
from unbraid.strastive._training import MIN_BATCH_SIZE
from unbraid.strastive.data._cells import Cells, Data, Labels
from unbraid.strastive.data._fields import read_setup, register
from unbraid.strastive.data._identity import Identity
from unbraid.strastive.data._loader import Examples
from unbraid.strastive.data._split import LEFT_OUT, PARTS, donor_folds, split_cells
from unbraid.strastive.data._study import Study
from unbraid.strastive.evaluation._calibration import calibrate_heads
from unbraid.strastive.evaluation._confounding import advice, find_confounders
from unbraid.strastive.evaluation._counterfactuals import check_response
from unbraid.strastive.evaluation._distribution import find_reference
from unbraid.strastive.evaluation._evaluation import Evaluation, Evaluator
from unbraid.strastive.genes._reliability import ambient_direction, gene_reliability
from unbraid.strastive.genes._response_fit import fit_response
from unbraid.strastive.genes._sums import CleanCounts
from unbraid.strastive.kernels._likelihoods import Likelihood
from unbraid.strastive.kernels._sparse import SparseRows

_SAMPLE_SIZE = 10_000
_DEFAULT_FOLDS = 4
_ENOUGH_TEST_DONORS = 50
"""From here on, chance moves a held-out correlation by 0.14 or less, and one test set decides."""
Folds = tuple[np.ndarray, Scores]
"""Each cell's fold, and its predictions by the model that left that fold out."""


class StrastiveVI(Predictions, Decoding, DonorTests):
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
    n_latent
        Sets both at once.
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
    **unsupported
        scvi-tools' other options, such as `n_layers`, are refused.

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
    _folds: Folds | None
    """Those of `cross_validate`."""
    _default_folds: dict[int, Folds]
    """Those that were run with the model's own options, by their number. They only save running them again."""

    def __init__(
        self,
        adata: Data,
        *,
        gene_likelihood: Likelihood = "zinb",
        n_hidden: int = 128,
        n_target_latent: int = 10,
        n_background_latent: int = 10,
        n_latent: int | None = None,
        dropout_rate: float = 0.1,
        gene_dropout_rates: tuple[float, float] = (0.5, 0.5),
        objective: Literal["scaled", "paper"] = "scaled",
        loss_weights: Mapping[str, float] | None = None,
        seed: int | None = None,
        **unsupported: Any,
    ) -> None:
        super().__init__(adata)
        refuse(
            unsupported, "the networks have one hidden layer of `n_hidden` units. To change them, subclass the module"
        )
        require_choice("gene_likelihood", gene_likelihood, get_args(Likelihood))
        require_choice("objective", objective, list(OBJECTIVES))
        for name in loss_weights or ():
            require_choice("Each key of loss_weights", name, ["target", "background", "hsic", "label_hsic"])
        if not all(0 <= rate < 1 for rate in (dropout_rate, *gene_dropout_rates)):
            raise InputError("`dropout_rate` and each of `gene_dropout_rates` must be at least 0 and below 1.")
        self.seed = (scvi.settings.seed or 0) if seed is None else seed
        weights: dict[str, Any] = dict(loss_weights or {})
        architecture: dict[str, Any] = {
            "gene_likelihood": gene_likelihood,
            "n_hidden": n_hidden,
            "n_target_latent": n_latent or n_target_latent,
            "n_background_latent": n_latent or n_background_latent,
            "dropout_rate": dropout_rate,
            "gene_dropout_rates": gene_dropout_rates,
        }
        study = Study(self.adata_manager)
        if objective != "paper":
            architecture["cell_type_key"] = study.cell_type_key
        self._study = study
        self._blueprint = Blueprint(
            source=study.cells.source,
            roles=replace(study.roles, cell_type_key=study.cell_type_key),
            features=study.cells.features,
            architecture=architecture,
            objective=replace(OBJECTIVES[objective], **weights),
            kinds=self._kinds(),
        )
        self._memory = Memory(Identity.of(study.cells), _privacy.personal_classes(study))
        self._hardware: dict[str, Any] = {}
        split = split_cells(study, self._rng())
        study.refuse_merged_donors()
        self._start(study, split)
        self.confounders = find_confounders(study, self._rng())
        for note in (*study.cells.notes, *study.notes, *advice(self.confounders)):
            warnings.warn(note, stacklevel=2)

    @classmethod
    def _kinds(cls) -> Kinds:
        return Kinds(cls, cls._module_cls, cls._training_plan_cls)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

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
        labels_key: str | None = None,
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
            The individual that each cell came from. Cells labelled as doublets or unassigned, here or in the column of
            cell types, are left out of training and of every test.
        layer
            The layer with the counts, if they are not in `X`.
        genes
            The genes that the networks read, by default all. The others are still tested.
        batch_key, categorical_covariate_keys, continuous_covariate_keys
            Technical batches, and other classes and numbers to adjust for. The decoder accounts for them, the target
            space is trained to be independent of them, and every test is adjusted for them.
        sample_key
            Samples, where a donor gave several. Each gets its own row of predictions.
        cell_type_key
            The types for which results are given. By default the background `cell_type`, or else the
            categorical background with the most classes in a donor.
        labels_key
            scvi-tools' name for the cell types. It makes the column a background, and the `cell_type_key`.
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
        labels_key: str | None = None,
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
        if self.is_trained_:
            self._folds = None  # They had less training than the model is about to have.
        self._default_folds = {}
        self._hardware = hardware
        self._remember(options=options)
        self._fit(**options, **hardware | trainer_kwargs, finish=self._finish)
        self._finish()

    def _start(self, study: Study, split: np.ndarray) -> None:
        """Take a split, and a new module that knows only its training cells."""
        self.train_indices_, self.validation_indices_, self.test_indices_ = (np.flatnonzero(split == p) for p in PARTS)
        self.is_trained_ = False
        self.history_ = None
        self._folds = None
        self._default_folds = {}
        self._remember(batches=study.batches(self.train_indices_), responses={}, reference=None)
        self._build(study.standardised_on(self.train_indices_))
        rows = self._training_sample()
        self.module.start_from([SparseRows.of(counts) for _, counts in study.cells.chunks(rows)])
        if not self._blueprint.objective.paper:
            reliability = gene_reliability(Inference(self.module, study.cells), self._own_study(), rows)
            self.module.target_genes.reliability.copy_(torch.from_numpy(reliability))

    def _training_sample(self) -> np.ndarray:
        return np.sort(self._rng().permutation(self.train_indices_)[:_SAMPLE_SIZE])

    def _fit(self, **options: Any) -> None:
        """Train on counts without ambient RNA, and make the target encoder blind to what new cells will have."""
        study = self._own_study()
        plain = self._blueprint.objective.paper
        train = Examples.of(study, self.train_indices_, plain=plain)
        if study.labelled("target") and not plain:
            counts = CleanCounts.of(study, self.train_indices_)
            if counts.ambient.soup.any():
                direction = ambient_direction(Inference(self.module, study.cells), counts, self.train_indices_)
                self.module.target_genes.ignore(torch.from_numpy(direction))
                train.own_share = counts.own_share
        rows = self.validation_indices_
        self._run(train, Examples.of(study, rows, plain=plain) if len(rows) >= MIN_BATCH_SIZE else None, **options)

    def _calibrate_heads(self) -> Inference:
        study = self._own_study()
        rows = self._training_sample()
        inference = Inference(self.module, study.cells)
        if any(not target.levels for target in self.module.targets):
            calibrate_heads(self.module, study, rows, inference.encode(rows, ["target"])["target"])
        return inference

    def _finish(self) -> None:
        """Learn what the model must know when it is saved without its data."""
        inference = self._calibrate_heads()
        study = self._own_study()
        train = self._split == "train"
        responses = {}
        for target in study.labelled("target"):
            counts = CleanCounts.of(study)
            response = responses[target.name] = fit_response(study, counts, target, train)
            response.checks = check_response(inference, study, counts, target, response, train)
        self._remember(responses=responses, reference=find_reference(inference, study, train, self.seed))

    def cross_validate(self, n_folds: int = 5, **train_kwargs: Any) -> pd.DataFrame:
        """Predict every donor from a new model that never saw them, and leave this model's weights alone.

        Like training, this changes the model: these folds replace the four that :meth:`evaluate` would run.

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
        self._folds = self._run_folds(n_folds, train_kwargs)
        return self.predict_donors(out_of_fold=True)

    def _run_folds(self, n_folds: int, train_kwargs: dict[str, Any]) -> Folds:
        study = self._own_study()
        options = self._memory.options | self._hardware | train_kwargs
        if not self.module.targets:
            raise InputError("Cross-validation predicts donors' labels, and this model's only target is a graph.")
        folds = donor_folds(study, n_folds, self._rng())
        scores = {target.name: np.zeros((len(folds), target.width), np.float32) for target in self.module.targets}
        for fold in range(n_folds):
            split = np.select([folds == fold, folds >= 0], ["test", "train"], LEFT_OUT).astype(object)
            if options.get("early_stopping"):
                split[(self._split == "validation") & (folds != fold)] = "validation"
            model = copy(self)
            model._start(self._study or study, split)
            model._fit(**options | {"early_stopping": len(model.validation_indices_) >= MIN_BATCH_SIZE})
            inference = model._calibrate_heads()
            own = inference.scores(inference.encode(model.test_indices_, ["target"])["target"])
            for target, in_fold in zip(self.module.targets, model.module.targets, strict=True):
                scores[target.name][model.test_indices_] = target.restate(own[target.name], in_fold)
        return folds, scores

    def _folds_of(self, n_folds: int | None) -> Folds:
        """Return the folds of `cross_validate` if they are as many as asked, or else run some with the defaults."""
        if self._folds is not None and n_folds in (None, self._folds[0].max() + 1):
            return self._folds
        n_folds = n_folds or _DEFAULT_FOLDS
        if n_folds not in self._default_folds:
            self._default_folds[n_folds] = self._run_folds(n_folds, {})
        return self._default_folds[n_folds]

    def _predicted_in_folds(self, adata: Data | None, n_folds: bool | int) -> tuple[Cohort, np.ndarray, Scores]:
        if adata is not None:
            return super()._predicted_in_folds(adata, n_folds)
        return self._view(self._own_study().cells), *self._folds_of(None if n_folds is True else n_folds)

    def evaluate(
        self, adata: Data | None = None, *, baselines: bool = True, n_folds: int | None = None, new_donors: bool = False
    ) -> Evaluation:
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
            On the model's own data: judge every donor out of fold. By default the folds of :meth:`cross_validate` are
            used or, with under 50 test donors and no `split_key`, four are run. 0 judges the test donors alone.
        new_donors
            For a new cohort: say that none of its donors trained the model. Without that, donors who have the name
            of a training donor are left out, and a model that was loaded without its data gives no verdict.

        Returns
        -------
        The verdicts and figures.

        Examples
        --------
        >>> strastive.evaluate(baselines=False, n_folds=0).cell_types["cell_type"].tolist()
        ['B', 'NK', 'T', 'monocyte']
        """
        if adata is not None:
            if n_folds:
                raise InputError("`n_folds` cross-validates on the training data, and cannot apply to a new cohort.")
            return self._evaluate_cohort(self._cohort(adata), new_donors)
        study = self._own_study()
        cohort = self._cohort(None)
        in_folds = (self._folds is not None or self._needs_folds()) if n_folds is None else n_folds != 0
        folds, scores = self._folds_of(n_folds) if in_folds else (None, cohort.scores)
        inputs = cohort.inference.expression
        evaluator = Evaluator(study, self._split, folds, cohort.latents, scores, inputs, self.confounders, self.seed)
        return evaluator.run(baselines=baselines)

    def _needs_folds(self) -> bool:
        study = self._own_study()
        if study.roles.split_key or not self.module.targets:
            return False
        try:
            donor_folds(study, _DEFAULT_FOLDS, self._rng())
        except InputError as error:
            warnings.warn(f"The verdict rests on the test donors alone, as folds are impossible. {error}", stacklevel=3)
            return False
        return study.donor.iloc[self.test_indices_].nunique() < _ENOUGH_TEST_DONORS

    @classmethod
    def load_query_data(
        cls,
        adata: Data,
        reference_model: "str | os.PathLike[str] | StrastiveVI | StrastiveQuery",
        *,
        layer: str | None = None,
        donor_key: str | None = None,
        cell_type_key: str | None = None,
        condition_key: str | None = None,
        control: str | None = None,
        target_key: str | None = None,
        new_donors: bool = False,
        accelerator: str = "auto",
        device: int | str = "auto",
        **unsupported: Any,
    ) -> StrastiveQuery:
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
        target_key
            The target that `condition_key` stands for, if the model has several and that is not certain.
        new_donors
            As in :meth:`evaluate`.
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
        if (condition_key is None) != (control is None) or (target_key and not condition_key):
            raise InputError("Calibrating needs both the column and its control (`--condition`, `--control`).")
        if isinstance(reference_model, Core):
            reference = reference_model
        else:
            reference = cls.load(reference_model, None, accelerator, device)
        reference._check_if_trained(warn=False)
        if target_key is not None:
            require_choice("The target to calibrate", target_key, [target.name for target in reference.module.targets])
        keys = {name: key for name, key in (("donor_key", donor_key), ("cell_type_key", cell_type_key)) if key}
        query = StrastiveQuery._of(reference, adata, layer, keys, new_donors=new_donors)
        query.to_device(choose_device(accelerator, device))
        query._calibrate(None if condition_key is None else Condition(condition_key, str(control), target_key))
        return query

    def _cohort(self, data: Data | None, batch_size: int | None = None) -> Cohort:
        if data is not None or self._study is None:
            return super()._cohort(data, batch_size)
        self._check_if_trained(warn=False)
        return self._view(self._own_study().cells, batch_size)

    def _is_own(self, cohort: Cohort) -> bool:
        same_object = self._study is not None and cohort.cells.data is self._study.cells.data
        return same_object and self._memory.identity.matches(cohort.cells)

    @classmethod
    def _migrate(cls, content: dict[str, Any], format_version: int) -> dict[str, Any]:
        return migrate(content, format_version)

    @classmethod
    def _from_saved_state(cls, state: dict[str, Any], registry: dict[str, Any], adata: Data | None) -> Any:
        if state["_is_query"]:
            query = StrastiveQuery._blank(registry, adata)
            query._restore(state, cls._kinds())
            return query
        model = cls._blank(registry, adata)
        model._restore(state, cls._kinds())
        model._folds = state["_out_of_fold"]
        model._default_folds = {}
        return model

    def _after_load(self) -> None:
        """Take up the attached cells if they are the training data, with the names that the file leaves out."""
        self._hardware = {"accelerator": self.module.device.type}
        if self.adata is None:
            return
        source = read_setup(self.registry_["setup_args"])[0]
        if source.layer not in (None, *Labels(self.adata, source).rna.layers):
            return
        if not self._memory.identity.matches(Cells(self.adata, source, self._blueprint.features)):
            return
        setup = {key: self.registry_[key] for key in ("model_name", "setup_args", "setup_method_name")}
        self._adata_manager = register(self.adata, setup)
        self.register_manager(self._adata_manager)
        self._register_manager_for_instance(self._adata_manager)
        study = self._study = Study(self._adata_manager, self._blueprint.features)
        self._remember(
            personal=self._memory.personal | _privacy.restore_names(self.module, study),
            batches=study.batches(self.train_indices_),
            identity=replace(self._memory.identity, checksums=study.cells.checksums),
        )
        if self._memory.reference is None and self.is_trained_:
            inference = Inference(self.module, study.cells)
            self._remember(reference=find_reference(inference, self._own_study(), self._split == "train", self.seed))
