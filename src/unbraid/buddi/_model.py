"""The BuDDI model."""

import os
import warnings
from collections.abc import Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import asdict, replace
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from scvi.model.base import BaseModelClass
from torch import nn
from tqdm.auto import tqdm

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._saving import SafeSaving
from unbraid._runtime._training import fit, seeded
from unbraid.buddi._annotation import store
from unbraid.buddi._codes import Codes
from unbraid.buddi._constants import MAX_FACTORS
from unbraid.buddi._dense import DenseModule, perceptron
from unbraid.buddi._migration import from_format_1
from unbraid.buddi._module import BuDDIModule
from unbraid.buddi._plan import BuDDIPlan
from unbraid.buddi._start import count_factors, load_reference, load_scaling, new_codes
from unbraid.buddi.data._fields import check_combined, register
from unbraid.buddi.data._samples import Samples, align, own_samples
from unbraid.buddi.data._splitter import STEPS_PER_EPOCH, DenseSplitter, MixtureSplitter
from unbraid.buddi.data._study import Metadata, Study, read_comparison, read_study, tensor
from unbraid.buddi.inference import _rehearsal
from unbraid.buddi.inference._analysis import Analysis
from unbraid.buddi.inference._description import Description, describe_dense, describe_mixture, patient_table
from unbraid.buddi.inference._expression import Condition, DenseComposer, MixtureComposer, encode_condition
from unbraid.buddi.inference._findings import Findings, class_means, summarise
from unbraid.pp import _keys
from unbraid.pp._design_checks import check_design
from unbraid.pp._migration import upgrade_combined
from unbraid.pp._pseudobulk import as_labels
from unbraid.pp._quality import LEFT_OUT, assess_samples

Decoder = Literal["mixture", "dense"]
Kind = Literal["cells", "RNA"]

_DEFAULTS: dict[str, dict[str, Any]] = {
    "mixture": {"n_hidden": None, "n_latent": MAX_FACTORS, "max_epochs": 10, "lr": 0.05},
    "dense": {"n_hidden": 512, "n_latent": 64, "max_epochs": 50, "lr": 5e-4},
}
# Adam moves a parameter by about `lr` a step, and log proportions and variances start several units from their values.
_SHORTEST_PATH = 5
_POOR_MISFIT, _POOR_MISFIT_RATIO, _POOR_UNKNOWN = 0.25, 2.5, 0.3


class BuDDI(SafeSaving):
    """Bulk deconvolution with domain invariance: what samples are made of, and which cell types responded.

    After Davidson et al., doi:10.1371/journal.pcbi.1012742.

    Parameters
    ----------
    adata
        The output of :func:`unbraid.pp.combine`, after :meth:`setup_anndata`.
    decoder
        `"mixture"` builds in that bulk is a sum over cell types, and gives intervals, q-values and verdicts.
        `"dense"` is the paper's network.
    perturbation_space
        Without it the model is blind to the condition, as in the paper's BuDDI-noPert, and gives no responses.
    n_hidden
        The width of the dense decoder's networks, by default 512. The mixture has none.
    n_latent
        For the mixture, the most latent factors: 20 by default. For `"dense"`, the size of each space: 64.
    seed
        Fixes the weights and training. By default `scvi.settings.seed`, or else 0.

    Examples
    --------
    >>> bulk, reference = ub.simulate.cohort(n_subjects=6, n_genes=400, n_cells=400)
    >>> adata = ub.pp.combine(bulk, reference, cell_type_key="cell_type", donor_key="donor")
    >>> ub.BuDDI.setup_anndata(adata, condition_key="condition", control="control", subject_key="subject")
    >>> model = ub.BuDDI(adata)
    >>> model.train(max_epochs=4, enable_progress_bar=False)
    >>> model.get_responders().query("responded == 'yes'")["cell_type"].tolist()
    ['Monocytes']
    """

    _module_cls, _training_plan_cls = BuDDIModule, BuDDIPlan
    _personal_fields = ("sample", "subject", "condition", scvi.REGISTRY_KEYS.CAT_COVS_KEY)

    def __init__(
        self,
        adata: AnnData,
        *,
        decoder: Decoder = "mixture",
        perturbation_space: bool = True,
        n_hidden: int | None = None,
        n_latent: int | None = None,
        seed: int | None = None,
    ) -> None:
        if decoder not in get_args(Decoder):
            raise InputError(f"`decoder` must be 'mixture' or 'dense', not {decoder!r}.")
        if n_hidden is not None and decoder == "mixture":
            warnings.warn("`n_hidden` has no effect: only the dense decoder has hidden layers.", stacklevel=2)
        super().__init__(adata)
        self._options: dict[str, Any] = {
            "decoder": decoder,
            "perturbation_space": perturbation_space,
            "n_hidden": n_hidden or _DEFAULTS[decoder]["n_hidden"],
            "n_latent": _DEFAULTS[decoder]["n_latent"] if n_latent is None else n_latent,
            "seed": (scvi.settings.seed or 0) if seed is None else seed,
        }
        self._stored: Description | None = None
        self._cached_study: Study | None = None
        self._start(self._study())

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        condition_key: str | None = None,
        control: str | float | None = None,
        subject_key: str | None = None,
        *,
        categorical_covariate_keys: Sequence[str] | None = None,
        continuous_covariate_keys: Sequence[str] | None = None,
        contrasts: Sequence[tuple[str, str]] | None = None,
        trend: bool | Sequence[str] = False,
        interaction_key: str | None = None,
        layer: str | None = None,
        sample_key: str = _keys.SAMPLE,
        technology_key: str = _keys.TECHNOLOGY,
        proportions_key: str = _keys.PROPORTIONS,
    ) -> None:
        """Register the study's design, and refuse one that cannot be analysed.

        Parameters
        ----------
        adata
            The output of :func:`unbraid.pp.combine`.
        condition_key
            The column of conditions. Without it the model gives proportions alone.
        control
            The level that the reference stands for. Every other level is compared with it.
        subject_key
            The column of subjects, where some gave several samples, in one condition or in several.
        categorical_covariate_keys, continuous_covariate_keys
            Columns to adjust for, such as batch, sex or age.
        contrasts
            Further pairs `(level, baseline)` to compare.
        trend
            True if the condition is a dose, time or age; or its levels, in order. Responses are then per unit or step,
            from `control` or else the lowest value.
        interaction_key
            A column across whose levels the response may differ, such as responders and non-responders.
        layer
            The layer with the expression, if it is not in `X`.
        sample_key, technology_key, proportions_key
            The labels of the sample and technology spaces in `obs`, and the known proportions in `obsm`.

        Examples
        --------
        >>> adata = ub.pp.combine(bulk, reference, cell_type_key="cell_type", n_pseudobulks=30)
        >>> ub.BuDDI.setup_anndata(adata, condition_key="condition", control="control", subject_key="subject")
        """
        categorical_covariate_keys, continuous_covariate_keys = (
            [keys] if isinstance(keys, str) else list(keys or ())
            for keys in (categorical_covariate_keys, continuous_covariate_keys)
        )
        contrasts, trend = list(contrasts or ()), trend if isinstance(trend, bool) else list(trend)
        arguments = cls._get_setup_method_args(**locals())
        upgrade_combined(adata)
        if _keys.SETTINGS not in adata.uns or "reference_counts" not in adata.varm:
            raise InputError(
                "BuDDI needs bulk samples and a reference in one AnnData. Make it with `unbraid.pp.combine`."
            )
        upgrade_combined(adata)
        sheet, subjects = check_combined(adata, arguments["setup_args"])
        read_comparison(sheet, arguments["setup_args"], subjects)
        covariates = [*categorical_covariate_keys, *continuous_covariate_keys, interaction_key]
        check_design(adata, condition_key, control, subject_key, covariate_keys=covariates, trend=bool(trend))
        cls.register_manager(register(adata, arguments))

    def _study(self) -> Study:
        if self.adata is None:
            raise InputError("This needs the training data. Give it to `load`, or save with `save_anndata=True`.")
        if self._cached_study is None:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # `setup_anndata` gave them.
                self._cached_study = read_study(
                    self.adata_manager,
                    self.registry_["setup_args"],
                    dense=not self.has_intervals,
                    with_condition=self._options["perturbation_space"],
                )
        return self._cached_study

    def _build(self, metadata: Metadata, n_loadings: int) -> None:
        """Make a module of the right shape."""
        self._metadata, self._n_loadings, options = metadata, n_loadings, self._options
        self._findings: Findings | None = None
        self._codes: nn.Module | None = None
        self._described: dict[str, Description] = {}
        self._own_digest = ""
        n_genes, n_types, n_effects = len(metadata.genes), len(metadata.cell_types), len(metadata.coding.names)
        if self.has_intervals:
            states = torch.tensor(metadata.type_of_state)
            self.module = self._module_cls(states, n_genes, n_effects, len(metadata.contrast_names), n_loadings)
        else:
            n_classes = {"technology": len(metadata.technologies)}
            n_classes |= {"perturbation": len(metadata.condition_effects)} if n_effects else {}
            sizes = {name: options[name] for name in ("n_hidden", "n_latent")}
            self.module = DenseModule(int(metadata.genes["selected"].sum()), n_types, n_classes, **sizes)
        self._model_summary_string = (
            f"BuDDI with the {options['decoder']} decoder: {n_types} cell types, {n_genes} genes"
        )

    def _start(self, study: Study) -> None:
        """Make an untrained module and codes for `study`."""
        n_factors, options = count_factors(study, self._options["n_latent"]), self._options
        with seeded(options["seed"]):
            self._build(study.metadata, n_factors + study.design.covariates.shape[1])
            if self.has_intervals:
                load_reference(self.module, study)
                self._codes = new_codes(self.module, study, n_factors)
            else:
                load_scaling(self.module, study)
                self._codes = self._subject_classifier(study)

    def _subject_classifier(self, study: Study) -> nn.Module:
        with seeded(self._options["seed"] + 1):
            return perceptron(self._options["n_latent"], self._options["n_hidden"], study.labels["sample"].max() + 1)

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int = 64,
        lr: float | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        **trainer_kwargs: Any,
    ) -> None:
        """Fit the model and then, for the mixture, find each gene's posterior and each type's verdict.

        A second call goes on from the first. A loaded mixture starts afresh, as its file holds no sample's codes.

        Parameters
        ----------
        max_epochs
            By default 10, each of 30 steps on pseudobulks and 30 on the bulk. For the dense decoder, 50 passes
            over the pseudobulks.
        batch_size
            Pseudobulks in a batch. For the dense decoder, also bulk samples.
        lr
            Adam's learning rate: by default 0.05, or 0.0005 with the dense decoder.
        checkpoint_dir
            A folder for checkpoints, from which the same call resumes.
        accelerator, devices
            Where to train, as in scvi-tools; several devices select DDP.
        **trainer_kwargs
            Passed to :class:`scvi.train.Trainer`.

        Examples
        --------
        See :class:`BuDDI`.
        """
        if "adjust_hidden" in trainer_kwargs:
            raise InputError("Leave out `adjust_hidden`: latent factors are always adjusted for. See `get_factors`.")
        study, defaults = self._study(), _DEFAULTS[self._options["decoder"]]
        max_epochs, lr = (
            defaults["max_epochs"] if max_epochs is None else max_epochs,
            defaults["lr"] if lr is None else lr,
        )
        if min(max_epochs, batch_size) < 1 or lr < 0:
            raise InputError("`max_epochs` and `batch_size` must be at least 1, and `lr` cannot be negative.")
        if self._codes is None and self.has_intervals:
            self._start(study)
            self.history_ = None
        elif self._codes is None:
            self._codes = self._subject_classifier(study)
        assert self._codes is not None
        if self.has_intervals and not self.history_ and max_epochs * STEPS_PER_EPOCH * lr < _SHORTEST_PATH:
            warnings.warn(
                f"With max_epochs={max_epochs} and lr={lr:g} the fit cannot converge, and its results will be wrong. "
                f"The defaults are {defaults['max_epochs']} and {defaults['lr']}.",
                stacklevel=2,
            )
        self._findings, self._stored, self._described = None, None, {}
        run = self._options | {"lr": lr, "batch_size": batch_size, "data": study.digest()}
        data = (MixtureSplitter if self.has_intervals else DenseSplitter)(study, batch_size)
        settings: dict[str, Any] = {
            "check_val_every_n_epoch": 1,
            "limit_val_batches": float(data.validates),
        } | trainer_kwargs
        fit(
            self,
            self._training_plan_cls(self.module, self._codes, lr=lr),
            data,
            max_epochs=max_epochs,
            seed=self._options["seed"],
            run=run,
            checkpoint_dir=checkpoint_dir,
            accelerator=accelerator,
            devices=devices,
            finish=self._conclude,
            **settings,
        )
        self.train_indices, self.validation_indices, self.test_indices = data.train_idx, data.val_idx, data.val_idx[:0]
        self._conclude(checkpoint_dir)
        if self.has_intervals and len(poor := self.get_fit().query("poor_fit").index):
            warnings.warn(
                f"The reference fits {len(poor)} of {study.is_bulk.sum()} samples poorly ({examples(poor)}): "
                "they may hold cells that it lacks, or be of another tissue or quality.",
                stacklevel=2,
            )

    def _conclude(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> None:
        """Derive the study's results from the module as it stands."""
        study, self._described = self._study(), {}
        if isinstance(self._codes, Codes):
            analysis = Analysis(self.module, self._codes.to(self.module.device), study)
            self._findings = summarise(analysis, analysis.run(checkpoint_dir), self._describe())
        else:
            everything = describe_dense(self.module, study.metadata, own_samples(study, np.arange(len(study.names))))
            findings = Findings({}, torch.ones(0), mean_codes=class_means(everything.codes, study))
            responses = DenseComposer(self.module, study.metadata, findings).responses(self._describe())
            self._findings = replace(findings, tables={"responses": responses})

    @staticmethod
    def _own(study: Study) -> Samples:
        return own_samples(study, np.flatnonzero(study.is_bulk))

    def _trained(self) -> Findings:
        if self._findings is None:
            raise RuntimeError("The model is not trained. Call `model.train()` first.")
        return self._findings

    def _require_intervals(self) -> None:
        if not self.has_intervals:
            raise InputError("The dense decoder has no measure of uncertainty, which this needs. Use the mixture.")

    def _table(self, name: str) -> pd.DataFrame:
        tables = self._trained().tables
        if not self._metadata.coding.names:
            raise InputError(
                "This model compares no conditions. Give `condition_key` and `control` to `setup_anndata`, "
                "and keep the perturbation space."
            )
        if name not in tables:
            self._require_intervals()
        return tables[name].copy()

    def _describe(self, samples: Samples | None = None) -> Description:
        """Fit `samples`, or else the training samples. The results of those are kept, and so are the last others'."""
        genes = np.flatnonzero(self._metadata.genes["measured"])
        if samples is None:
            samples = self._own(self._study())
            key = self._own_digest = self._own_digest or samples.digest(genes)
        else:
            key = samples.digest(genes)
        if key not in self._described:
            describe = describe_mixture if self.has_intervals else describe_dense
            kept = {digest: found for digest, found in self._described.items() if digest == self._own_digest}
            self._described = kept | {key: describe(self.module, self._metadata, samples)}
        return self._described[key]

    def _results(self, bulk: AnnData | None) -> Description:
        """Describe `bulk`, or else the training samples."""
        self._trained()
        if bulk is None and self._stored is not None:
            return self._stored
        if bulk is None:
            if self.adata is None:
                raise InputError(
                    "A saved model holds no results for its training samples. Give samples to this method, "
                    "give the training data to `load`, or save with `save_anndata=True`."
                )
            return self._describe()
        samples = align(bulk, self._metadata, self.registry_["setup_args"]["layer"])
        return self._describe(samples if self.adata is None else samples.with_measured(self._own(self._study())))

    def _kind(self, of: str | None) -> str:
        if of not in (None, "RNA", self.shares_of):
            raise InputError(
                "Proportions of cells need cell sizes, and this reference has none. Give `cell_sizes` to `combine`."
                if of == "cells"
                else f"`of` must be 'cells' or 'RNA', not {of!r}."
            )
        return of or self.shares_of

    @property
    def shares_of(self) -> str:
        """What proportions are of by default: `"cells"` or, without cell sizes, `"RNA"`."""
        return self._metadata.shares_of

    @property
    def has_intervals(self) -> bool:
        """Whether the model measures its uncertainty, as the mixture does and the dense decoder does not."""
        return bool(self._options["decoder"] == "mixture")

    @property
    def has_states(self) -> bool:
        """Whether the reference's types are divided into states, which the mixture fits."""
        return self.has_intervals and self._metadata.states != self._metadata.cell_types

    def get_proportions(self, bulk: AnnData | None = None, *, of: Kind | None = None) -> pd.DataFrame:
        """Return each sample's proportions of cell types.

        Parameters
        ----------
        bulk
            New samples, from the training bulk's protocol. By default the training samples.
        of
            Proportions of cells or of RNA; by default :attr:`shares_of`. The columns' name says which.

        Returns
        -------
        Samples by types, and then `unknown`, a lower bound on the cells that the reference lacks. Rows sum to one.

        Examples
        --------
        >>> buddi.get_proportions().columns.tolist()
        ['B cells', 'Monocytes', 'NK cells', 'T cells', 'unknown']
        """
        kind = self._kind(of)
        return self._results(bulk).tables[kind].rename_axis(index="sample", columns=f"share of {kind}")

    def get_state_proportions(self, bulk: AnnData | None = None, *, of: Kind | None = None) -> pd.DataFrame:
        """Return each sample's proportions of the states that `cell_state_key` named. Without it, those are the types.

        Parameters
        ----------
        bulk, of
            As for :meth:`get_proportions`.

        Returns
        -------
        Samples by states, and then `unknown`. Rows sum to one.

        Examples
        --------
        >>> buddi.get_state_proportions().shape == buddi.get_proportions().shape
        True
        """
        kind = self._kind(of)
        table = self._results(bulk).tables[f"{kind}_states" if self.has_states else kind]
        return table.rename_axis(index="sample", columns=f"share of {kind}")

    def get_proportion_intervals(self, bulk: AnnData | None = None, *, of: Kind | None = None) -> pd.DataFrame:
        """Return the proportions with their 90% credible intervals.

        Parameters
        ----------
        bulk, of
            As for :meth:`get_proportions`.

        Returns
        -------
        `sample`, `cell_type`, the proportion as `share`, `lower` and `upper`.

        Examples
        --------
        >>> intervals = buddi.get_proportion_intervals()
        >>> bool(intervals["share"].between(intervals["lower"], intervals["upper"]).all())
        True
        """
        self._require_intervals()
        kind, tables = self._kind(of), self._results(bulk).tables
        columns = {"share": kind, "lower": f"{kind}_lower", "upper": f"{kind}_upper"}
        long = pd.DataFrame({name: tables[key].stack(future_stack=True) for name, key in columns.items()})
        return long.rename_axis(["sample", "cell_type"]).reset_index()

    def get_fit(self, bulk: AnnData | None = None) -> pd.DataFrame:
        """Return how well the model fits each sample.

        Parameters
        ----------
        bulk
            As for :meth:`get_proportions`.

        Returns
        -------
        `misfit` (the median absolute log residual), the `unknown` proportion, and `poor_fit`: the misfit is above 0.25
        and 2.5 times the training median, or over 30% of the sample is unknown.

        Examples
        --------
        >>> bool(buddi.get_fit()["poor_fit"].any())
        False
        """
        self._require_intervals()
        return self._fit_table(self._results(bulk))

    def _fit_table(self, description: Description) -> pd.DataFrame:
        limit = max(_POOR_MISFIT, _POOR_MISFIT_RATIO * self._trained().usual_misfit)
        table = description.tables["misfit"].assign(unknown=description.tables[self.shares_of][_keys.UNKNOWN])
        return table.assign(poor_fit=(table["misfit"] > limit) | (table["unknown"] > _POOR_UNKNOWN)).rename_axis(
            "sample"
        )

    def get_responders(self) -> pd.DataFrame:
        """Return whether each cell type responded.

        Returns
        -------
        `contrast`, `cell_type`, `responded` (`yes`, `no` or `undetermined`), and `group`: the types of which one
        or more responded, where the data cannot tell which. `evidence` is the log e-value against the type being
        silent while the others do as they like. `p` is its p-value, adjusted over types, and `yes` means p < 0.05.

        Examples
        --------
        >>> buddi.get_responders().set_index("cell_type").loc["Monocytes", "responded"]
        'yes'
        """
        return self._table("responders")

    def differential_expression(self) -> pd.DataFrame:
        """Return each gene's response in each cell type, for every gene with bulk reads.

        Returns
        -------
        `contrast`, `cell_type`, `gene`, `log2fc` (per unit, for a trend), `lower`, `upper` and `q`. The 90% credible
        interval is widened to hold also if the gene did change. `q` is the FDR: the expected share of zero or
        wrong-signed effects among the contrast's calls that are at least as sure. A gene that the reference never
        measured has the type `unassigned` and its change in the bulk. The dense decoder gives only `log2fc`, and only
        for the selected genes.

        Examples
        --------
        >>> set(buddi.differential_expression().query("q < 0.05")["cell_type"])
        {'Monocytes'}
        """
        return self._table("responses")

    def differential_bulk_expression(self) -> pd.DataFrame:
        """Test each gene in the bulk as a whole, which mixes responses with changes of composition.

        Look here for a gene that moved for sure, but that :meth:`differential_expression` cannot put in any one type.

        Returns
        -------
        `contrast`, `gene`, `log2fc`, its 90% interval from `lower` to `upper`, `p` and `q`.

        Examples
        --------
        >>> changed = buddi.differential_bulk_expression().query("q < 0.05")
        """
        return self._table("bulk")

    def differential_composition(self) -> pd.DataFrame:
        """Test the change in each type's proportion, by a t-test on its log.

        Returns
        -------
        `contrast`, `cell_type`, `log2fc`, `lower`, `upper`, `p` and `q`. With states, the rows that have a
        `cell_state` test that state's proportion within its type.

        Examples
        --------
        >>> bool(buddi.differential_composition().set_index("cell_type").loc["Monocytes", "log2fc"] > 0)
        True
        """
        return self._table("composition")

    def get_patient_scores(self, bulk: AnnData | None = None) -> pd.DataFrame:
        """Return how strongly each sample shows the response of each type that responded.

        The training controls average 0 and the treated samples 1; with a trend, 1 is its far end. The response was
        fitted to the training samples, so their scores part the groups better than new samples' will.

        Parameters
        ----------
        bulk
            New samples, which need no labels. By default the training samples.

        Returns
        -------
        `contrast`, `cell_type`, `sample`, `score`, and its 90% interval from `lower` to `upper`.

        Examples
        --------
        >>> scores = buddi.get_patient_scores().set_index("sample")["score"]
        >>> round(float(scores[bulk.obs["condition"] == "treated"].mean()), 2)
        1.0
        """
        self._require_intervals()
        description = self._results(bulk)
        if description.scores is None:  # Stored by a release that had no scores.
            description = self._describe()
        return patient_table(description, self.module, self._metadata, self._trained().calibrations)

    def get_factors(self, bulk: AnnData | None = None) -> pd.DataFrame:
        """Return the latent factors that the results are adjusted for, such as batch, quality or contamination.

        Parameters
        ----------
        bulk
            As for :meth:`get_proportions`.

        Returns
        -------
        Samples by factors, the strongest first. A factor that is mostly one subject's is adjusted for, but not kept.

        Examples
        --------
        >>> buddi.get_factors().columns[0]
        'factor_1'
        """
        description = self._results(bulk)
        # The slack codes that a file of format 1 stored were not adjusted for.
        codes = description.codes["slack"].numpy()[:, : 0 if description is self._stored else None]
        names = [f"factor_{number + 1}" for number in range(codes.shape[1])]
        return pd.DataFrame(codes, description.names.rename("sample"), names, copy=True)

    def get_unknown_markers(self) -> pd.DataFrame:
        """Return the genes that mark the cells which the reference lacks.

        Returns
        -------
        Each `gene` that gets most of its reads from unknown cells, with that `fraction` and its `cpm` in the bulk.

        Examples
        --------
        >>> buddi.get_unknown_markers().columns.tolist()
        ['gene', 'fraction', 'cpm']
        """
        self._require_intervals()
        return self._trained().tables["unknown_markers"].copy()

    def get_dropped_genes(self) -> pd.DataFrame:
        """Return the genes that have no response in any cell type.

        Returns
        -------
        Each `gene`, with the `reason`.

        Examples
        --------
        >>> buddi.get_dropped_genes().columns.tolist()
        ['gene', 'reason']
        """
        genes = self._metadata.genes
        reasons = {
            "no reads in the bulk": ~genes["has_reads"],
            "not in the reference, so it has only a bulk effect": ~genes["measured"],
            "not selected for the dense decoder": ~genes["selected"] & (not self.has_intervals),
        }
        reason = np.select(list(reasons.values()), list(reasons), "")
        return pd.DataFrame({"gene": genes.index, "reason": reason})[reason != ""].reset_index(drop=True)

    def get_latent_representation(self, adata: AnnData | None = None, *, space: str) -> np.ndarray:
        """Return each row's code in one space.

        Parameters
        ----------
        adata
            Bulk samples or pseudobulks. By default every row of the training data.
        space
            `"sample"`, `"perturbation"`, `"technology"` or `"slack"`. In the mixture these hold variation within
            types, strengths of response, the degree of the platform term, and the latent factors.

        Returns
        -------
        Rows by the space's dimensions.

        Examples
        --------
        >>> buddi.get_latent_representation(bulk, space="technology").shape == (bulk.n_obs, 1)
        True
        """
        spaces = ["sample", "technology", *(["perturbation"] if self._metadata.coding.names else []), "slack"]
        if space not in spaces:
            raise InputError(f"This model's spaces are {examples(spaces, 4)}, not {space!r}.")
        return self._results(self.adata if adata is None else adata).codes[space].numpy().copy()

    def _composer(self) -> MixtureComposer | DenseComposer:
        return (MixtureComposer if self.has_intervals else DenseComposer)(self.module, self._metadata, self._trained())

    def compose(
        self,
        proportions: pd.DataFrame | Mapping[str, float] | str,
        *,
        sample: str | None = None,
        condition: Condition | None = None,
        technology: str = _keys.BULK,
    ) -> pd.DataFrame:
        """Compose expression profiles from any proportions, sample, condition and technology.

        Parameters
        ----------
        proportions
            A cell type; or proportions, as :meth:`get_proportions` gives them, in a mapping or in a table's rows.
        sample
            A training sample, whose own departures are added. By default the average control.
        condition
            A level, or a value of a trend; with an interaction, a mapping from both columns to their levels.
            By default the sample's own response, or the control.
        technology
            `"bulk"`, or `"pseudobulk"` for the reference's platform.

        Returns
        -------
        Profiles by genes, in linear units: CPM of the control, with the median gene unchanged by the condition.
        Genes that the reference never measured are NaN, and so are those that the dense decoder does not read.

        Examples
        --------
        >>> round(float(buddi.compose({"Monocytes": 0.5, "T cells": 0.5}).sum(axis=1).iloc[0]), -3)
        1000000.0
        """
        metadata, composer = self._metadata, self._composer()
        types = [*metadata.cell_types, _keys.UNKNOWN]
        if isinstance(proportions, str):
            proportions = pd.DataFrame({proportions: 1.0}, [proportions])
        table = proportions if isinstance(proportions, pd.DataFrame) else pd.DataFrame([proportions])
        _positions(table.columns, types, "cell types")
        values = table.reindex(columns=types, fill_value=0.0).to_numpy(float)
        if not (values >= 0).all() or not (values.sum(axis=1) > 0).all():
            raise InputError("Proportions must be numbers of zero or more, and not all zero.")
        (which,), own = _positions([technology], metadata.technologies, "technologies"), None
        if sample is not None:
            own = (description := self._results(None)), _positions([sample], description.names, "bulk samples")[0]
        effects = None if condition is None else encode_condition(metadata.coding, condition)
        profiles = composer.compose(tensor(values), own, effects, which)[0].numpy()
        return pd.DataFrame(profiles, table.index, metadata.genes.index[composer.genes]).reindex(
            columns=metadata.genes.index
        )

    def get_mean_expression(self) -> pd.DataFrame:
        """Return each type's expression in the average control.

        Returns
        -------
        Genes by types, in CPM on the bulk's platform.

        Examples
        --------
        >>> buddi.get_mean_expression().shape == (bulk.n_vars, 4)
        True
        """
        types = self._metadata.cell_types
        return self.compose(pd.DataFrame(np.eye(len(types)), types, types)).T

    def get_cell_type_expression(
        self,
        bulk: AnnData | None = None,
        *,
        samples: Sequence[str] | None = None,
        cell_types: Sequence[str] | None = None,
        genes: Sequence[str] | None = None,
        condition: Condition | None = None,
    ) -> AnnData:
        """Return each cell type's expression in each sample, as :meth:`compose` gives it.

        Bulk says little of which type a sample's departure comes from, so all types share most of it. A type has its
        own where the sample's response, its states or its variation within the type say so. These are fitted values,
        and not replicates: do not test them for differences.

        Parameters
        ----------
        bulk
            New samples. By default the training samples.
        samples, cell_types, genes
            By default all samples, all of the reference's types, and the genes that can be composed.
        condition
            Put every sample in this condition, in place of its own response.

        Returns
        -------
        A row for each `obs["sample"]` and `obs["cell_type"]`, in CPM. For the mixture, `layers["specificity"]` tells
        how much of each value's departure from the average control is the type's own, from 0 to 1.

        Examples
        --------
        >>> buddi.get_cell_type_expression(samples=["sample1"], genes=["gene1", "gene2"]).shape
        (4, 2)
        """
        metadata, composer, description = self._metadata, self._composer(), self._results(bulk)
        samples = description.names if samples is None else samples
        types, known = (
            list(metadata.cell_types if cell_types is None else cell_types),
            metadata.genes.index[composer.genes],
        )
        columns = np.arange(len(known)) if genes is None else _positions(genes, known, "genes that can be composed")
        every_type = [*metadata.cell_types, _keys.UNKNOWN]
        pure = torch.eye(len(every_type))[_positions(types, every_type, "cell types")]
        effects = None if condition is None else encode_condition(metadata.coding, condition)
        rows = _positions(samples, description.names, "bulk samples")
        values = np.empty((1 + self.has_intervals, len(rows), len(types), len(columns)), np.float32)
        for place, row in enumerate(rows):
            for layer, part in zip(
                values,
                composer.compose(pure, (description, row), effects, len(metadata.technologies) - 1),
                strict=False,
            ):
                layer[place] = np.asarray(part)[:, columns]
        obs = pd.MultiIndex.from_product([description.names[rows], types], names=["sample", "cell_type"]).to_frame(
            index=False
        )
        obs = obs.set_axis(obs["sample"] + ":" + obs["cell_type"]).astype("category")
        expression, *specificity = values.reshape(len(values), len(obs), -1)
        return AnnData(
            expression,
            obs,
            pd.DataFrame(index=known[columns]),
            layers=dict(zip(["specificity"], specificity, strict=False)),
        )

    def annotate(self, bulk: AnnData) -> None:
        """Store the results in `bulk`, for :mod:`unbraid.tl` and :mod:`unbraid.pl`.

        Parameters
        ----------
        bulk
            The training bulk, new samples, or the output of `combine`. A failed library gets NaN. It gains:

            `obsm["X_proportions"]`
                And `proportions_lower`, `proportions_upper` and `state_proportions`: tables with a row per sample.
            `obsm["X_sample"]`, `["X_perturbation"]`, `["X_technology"]`, `["X_slack"]`
                The latent spaces.
            `obs["misfit"]`, `obs["poor_fit"]`
                See :meth:`get_fit`.
            `varm["log2fc_<contrast>"]`, `varm["q_<contrast>"]`, `varm["mean_expression"]`
                Genes by types.
            `uns["buddi"]`
                The `responses`, `responders`, `bulk`, `composition`, `patients` and `unknown_markers` tables, unless
                they are empty, and `cell_types` and `shares_of`.

        Examples
        --------
        >>> buddi.annotate(bulk)
        >>> bulk.varm["log2fc_treated"].shape[0] == bulk.n_vars
        True
        """
        findings, rows = self._trained(), np.arange(bulk.n_obs)
        if "sample_quality" not in bulk.uns and _keys.SETTINGS not in bulk.uns:
            rows = np.flatnonzero(assess_samples(bulk.X, bulk.obs_names, bulk.uns.get("unit"))[0]["action"] != LEFT_OUT)
        description = self._results(bulk if len(rows) == bulk.n_obs else bulk[rows].copy())
        tables = findings.tables | {"mean_expression": self.get_mean_expression()}
        if self.has_intervals:
            patients = patient_table(description, self.module, self._metadata, findings.calibrations)
            tables |= {"fit": self._fit_table(description), "patients": patients}
        if self._stored is not None and "hidden" in self._stored.tables:
            tables["hidden"] = self._stored.tables["hidden"]
        store(bulk, rows, self._metadata, description, tables)

    def rehearse(
        self,
        cell_types: Sequence[str] | None = None,
        *,
        n_genes: int = 300,
        log2fc: float = 2.0,
        contrast: str | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Plant a response in each type in turn, in mixtures like this study's, and report what is found.

        The mixtures have the study's design, proportions, profiles and noise. Each type costs one fit.

        Parameters
        ----------
        cell_types
            By default all.
        n_genes, log2fc
            How many of the type's expressed genes change, seven in ten of them upwards, and by how much.
        contrast
            By default the first.
        seed
            Seeds the choice of genes and the noise.

        Returns
        -------
        For each type: the verdict `responded`, `n_planted`, `power` (the share of planted genes called at
        q < 0.05), `false_calls` (the share of calls that are wrong) and `other_types_named` with a wrong "yes".

        Examples
        --------
        >>> buddi.rehearse(["B cells"]).loc["B cells", "responded"]
        'yes'
        """
        self._table("responders")
        types, names, study = self._metadata.cell_types, self._metadata.coding.names, self._study()
        chosen, contrast = list(cell_types or types), contrast or names[0]
        if not set(chosen) <= set(types) or contrast not in names or n_genes < 1 or log2fc <= 0:
            raise InputError(
                f"Choose cell types out of {examples(types, 20)}, a contrast out of {examples(names, 20)}, "
                "and a positive `n_genes` and `log2fc`."
            )
        rows, effect, fitted = [], names.index(contrast), self._describe(own_samples(study, study.compared)).fit
        assert fitted is not None
        for responder in tqdm([types.index(name) for name in chosen], desc="Rehearsing", delay=5):
            rng = np.random.default_rng([seed, responder])
            response = _rehearsal.draw_response(study, responder, n_genes, log2fc, rng)
            copy = shallow_copy(self)
            copy._codes, copy._cached_study = None, _rehearsal.plant(self.module, study, fitted, effect, response, rng)
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                copy.train(accelerator="cpu" if self.module.device.type == "cpu" else "auto", enable_progress_bar=False)
            planted = pd.Series(response[:, responder].numpy(), self._metadata.genes.index)
            rows.append(
                _rehearsal.judge(
                    copy.get_responders(), copy.differential_expression(), contrast, types[responder], planted
                )
            )
        return pd.DataFrame(rows, pd.Index(chosen, name="cell_type"))

    def _saved_state(self) -> dict[str, Any]:
        findings = None if self._findings is None else asdict(self._findings)
        return {
            "options": self._options,
            "metadata": self._metadata.to_state(),
            "n_loadings": self._n_loadings,
            "findings": findings,
        }

    @classmethod
    def _migrate(cls, content: dict[str, Any], format_version: int) -> dict[str, Any]:
        return from_format_1(content)

    @classmethod
    def _from_saved_state(cls, state: dict[str, Any], registry: dict[str, Any], adata: AnnData | None) -> Self:
        model, metadata = cls.__new__(cls), Metadata.from_state(state["metadata"])
        if adata is not None:
            if _keys.SETTINGS not in adata.uns or not adata.var_names.equals(metadata.genes.index):
                raise InputError(
                    "`adata` is not this model's training data, as `combine` gave them. Load the model without it, "
                    "and give samples to `get_proportions` or `annotate`."
                )
            cls.setup_anndata(adata, **registry["setup_args"])
        BaseModelClass.__init__(model, adata, registry)
        model._options, model._cached_study = state["options"], None
        with seeded(0):
            model._build(metadata, state["n_loadings"])
        model._findings = state["findings"] and Findings(**state["findings"])
        model._stored = Description(**state["stored"]) if "stored" in state else None
        return model


def _positions(names: Sequence[str], known: Sequence[str], what: str) -> np.ndarray:
    """Return the position of each name, and refuse one that is not known."""
    positions = pd.Index(known).get_indexer(as_labels(pd.Series(list(names), dtype=object)))
    if (positions < 0).any():
        stray = np.array(list(names), object)[positions < 0]
        raise InputError(f"The model does not know {examples(stray)}. Its {what} are {examples(known, 12)}.")
    return positions
