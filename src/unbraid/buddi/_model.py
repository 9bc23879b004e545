"""The BuDDI model."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import asdict, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from scvi.model.base import BaseModelClass

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._progress import progress
from unbraid._runtime._saving import SafeSaving
from unbraid._runtime._training import fit, seeded
from unbraid.buddi._annotation import store
from unbraid.buddi._decoder import Decoder, refuse_uncertainty
from unbraid.buddi._formats import migrate
from unbraid.buddi._results import Description, Findings
from unbraid.buddi.data._design import Condition
from unbraid.buddi.data._fields import check_combined, register, without_absent_condition
from unbraid.buddi.data._programmes import read_programmes
from unbraid.buddi.data._review import review_study, stored_design
from unbraid.buddi.data._samples import Samples, align, own_samples
from unbraid.buddi.data._study import Metadata, Study, read_study, tensor
from unbraid.buddi.mixture._mixture import MixtureDecoder
from unbraid.buddi.vae._vae import DenseDecoder
from unbraid.pp import _keys
from unbraid.pp._migration import upgrade_combined
from unbraid.pp._pseudobulk import as_labels
from unbraid.pp._quality import LEFT_OUT, assess_samples

Kind = Literal["cells", "RNA"]

_DECODERS: dict[str, type[Decoder]] = {"mixture": MixtureDecoder, "dense": DenseDecoder}


class BuDDI(SafeSaving):
    """Bulk deconvolution with domain invariance: what samples are made of, and which cell types responded.

    After Davidson et al., doi:10.1371/journal.pcbi.1012742.

    Parameters
    ----------
    adata
        The output of :func:`unbraid.pp.combine`, after :meth:`setup_anndata`.
    decoder
        `"mixture"` is a statistical model of bulk as a sum over cell types. It gives intervals, FDRs and verdicts.
        `"dense"` is the paper's network.
    perturbation_space
        Without it the model is blind to the condition, as in the paper's BuDDI-noPert, and gives no responses.
    n_hidden
        The width of the dense decoder's networks, by default 64. The mixture has none.
    n_latent
        For the mixture, the most latent factors: 20 by default. For `"dense"`, the size of each space: 16.
    seed
        Fixes the dense decoder's weights and training. By default `scvi.settings.seed`, or else 0.

    Examples
    --------
    >>> bulk, reference = ub.simulate.cohort(n_subjects=10, n_genes=400, n_cells=400)
    >>> adata = ub.pp.combine(bulk, reference, cell_type_key="cell_type", donor_key="donor")
    >>> ub.BuDDI.setup_anndata(adata, condition_key="condition", control="control", subject_key="subject")
    >>> model = ub.BuDDI(adata)
    >>> model.train(max_epochs=4, enable_progress_bar=False)
    >>> model.get_responders().query("responded == 'yes'")["cell_type"].tolist()
    ['Monocytes']
    """

    # A subclass may set these. By default they are the decoder's own.
    _module_cls: ClassVar[type | None] = None
    _training_plan_cls: ClassVar[type | None] = None
    _personal_fields = ("sample", "subject", "condition", scvi.REGISTRY_KEYS.CAT_COVS_KEY)

    def __init__(
        self,
        adata: AnnData,
        *,
        decoder: Literal["mixture", "dense"] = "mixture",
        perturbation_space: bool = True,
        n_hidden: int | None = None,
        n_latent: int | None = None,
        seed: int | None = None,
    ) -> None:
        if decoder not in _DECODERS:
            raise InputError(f"`decoder` must be 'mixture' or 'dense', not {decoder!r}.")
        sizes = _DECODERS[decoder].default_sizes
        if n_hidden is not None and sizes["n_hidden"] is None:
            warnings.warn("`n_hidden` has no effect: only the dense decoder has hidden layers.", stacklevel=2)
        super().__init__(adata)
        self._options: dict[str, Any] = {
            "decoder": decoder,
            "perturbation_space": perturbation_space,
            "n_hidden": n_hidden or sizes["n_hidden"],
            "n_latent": sizes["n_latent"] if n_latent is None else n_latent,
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
        ignore_keys: Sequence[str] | None = None,
        layer: str | None = None,
        sample_key: str = _keys.SAMPLE,
        technology_key: str = _keys.TECHNOLOGY,
        proportions_key: str = _keys.PROPORTIONS,
    ) -> None:
        """Register the study's design, and refuse one that cannot be analysed.

        A column that describes the measurement and follows the condition, such as a batch, is adjusted for. Swapped
        samples are left out of the comparisons. Both give a warning: see :doc:`/sample-checks`.

        Parameters
        ----------
        adata
            The output of :func:`unbraid.pp.combine`.
        condition_key
            The column of conditions. Without it the model gives proportions alone. If only the reference's cells have
            conditions, the samples are scored for their responses: see :doc:`/patients`.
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
        ignore_keys
            Columns that the checks pass over, such as outcomes. Name the condition's to keep samples that seem swapped.
        layer
            The layer with the expression, if it is not in `X`.
        sample_key, technology_key, proportions_key
            The labels of the sample and technology spaces in `obs`, and the known proportions in `obsm`.

        Examples
        --------
        >>> adata = ub.pp.combine(bulk, reference, cell_type_key="cell_type", n_pseudobulks=30)
        >>> ub.BuDDI.setup_anndata(adata, condition_key="condition", control="control", subject_key="subject")
        """
        categorical_covariate_keys, continuous_covariate_keys, ignore_keys = (
            [keys] if isinstance(keys, str) else list(keys or ())
            for keys in (categorical_covariate_keys, continuous_covariate_keys, ignore_keys)
        )
        contrasts, trend = list(contrasts or ()), trend if isinstance(trend, bool) else list(trend)
        arguments = cls._get_setup_method_args(**locals())
        upgrade_combined(adata)
        if _keys.SETTINGS not in adata.uns or "reference_counts" not in adata.varm:
            raise InputError(
                "BuDDI needs bulk samples and a reference in one AnnData. Make it with `unbraid.pp.combine`."
            )
        setup = without_absent_condition(adata, arguments["setup_args"])
        sheet, subjects = check_combined(adata, setup)
        review = review_study(adata, setup, sheet, subjects)
        cls.register_manager(register(adata, arguments | {"setup_args": review.setup}, review.swapped))

    def _study(self) -> Study:
        if self.adata is None:
            raise InputError("This needs the training data. Give it to `load`, or save with `save_anndata=True`.")
        if self._cached_study is None:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # `setup_anndata` gave them.
                study = read_study(
                    self.adata_manager, self.registry_["setup_args"], with_condition=self._options["perturbation_space"]
                )
            study.metadata.genes["selected"] = _DECODERS[self._options["decoder"]].select_genes(study)
            self._cached_study = study
        return self._cached_study

    def _start(self, study: Study) -> None:
        """Take an untrained decoder for `study`."""
        kind = _DECODERS[self._options["decoder"]]
        self._hold(kind.start(study, self._options, self._module_cls or kind.module_cls))
        self.history_ = None

    def _hold(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.module = decoder.module
        self._described: dict[str, Description] = {}
        self._own_digest = ""
        self._model_summary_string = (
            f"BuDDI with the {self._options['decoder']} decoder: "
            f"{len(self._metadata.cell_types)} cell types, {len(self._metadata.genes)} genes"
        )

    @property
    def _metadata(self) -> Metadata:
        return self._decoder.metadata

    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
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
            By default 10, each of 30 steps on the bulk's markers. For the dense decoder, 50, each of
            25 steps on pseudobulks and 25 on the bulk.
        batch_size
            For the dense decoder: the pseudobulks in a batch, by default 32, and as many bulk samples. Each of the
            mixture's batches has all samples.
        lr
            Adam's learning rate: by default 0.05, or 0.005 with the dense decoder.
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
        study = self._study()
        given = {"max_epochs": max_epochs, "batch_size": batch_size, "lr": lr}
        given = {name: value for name, value in given.items() if value is not None}
        schedule = replace(self._decoder.default_schedule, **given)  # type: ignore[arg-type]
        if min(schedule.max_epochs, schedule.batch_size) < 1 or schedule.lr < 0:
            raise InputError("`max_epochs` and `batch_size` must be at least 1, and `lr` cannot be negative.")
        if not self._decoder.can_resume:
            self._start(study)
        plan_cls = self._training_plan_cls or self._decoder.plan_cls
        training = self._decoder.training(study, schedule, plan_cls, resumes=bool(self.history_))
        self._decoder.findings = None
        self._stored = None
        fit(
            self,
            training.plan,
            training.data,
            max_epochs=schedule.max_epochs,
            seed=self._options["seed"],
            run=self._options | asdict(schedule) | {"data": study},
            checkpoint_dir=checkpoint_dir,
            accelerator=accelerator,
            devices=devices,
            finish=self._conclude,
            **training.trainer_options | trainer_kwargs,
        )
        self.train_indices = training.train_rows
        self.validation_indices = training.validation_rows
        self.test_indices = training.validation_rows[:0]
        self._conclude()
        if self.has_intervals and len(poor := self.get_fit().query("poor_fit").index):
            warnings.warn(
                f"The reference fits {len(poor)} of {study.is_bulk.sum()} samples poorly ({examples(poor)}): "
                "they may hold cells that it lacks, or be of another tissue or quality.",
                stacklevel=2,
            )

    def _conclude(self) -> None:
        """Derive the study's results from the module as it stands."""
        self._described = {}
        self._decoder.conclude(self._study(), self._describe)

    @staticmethod
    def _own(study: Study) -> Samples:
        return own_samples(study, np.flatnonzero(study.is_bulk))

    def _trained(self) -> Findings:
        if self._decoder.findings is None:
            raise RuntimeError("The model is not trained. Call `model.train()` first.")
        return self._decoder.findings

    def _require_intervals(self) -> None:
        if not self.has_intervals:
            refuse_uncertainty()

    def _table(self, name: str) -> pd.DataFrame:
        tables = self._trained().tables
        if not self._metadata.coding.names:
            raise InputError(
                "This model compares no conditions. Give `condition_key` and `control` to `setup_anndata`, "
                "and keep the perturbation space."
            )
        if name not in tables:
            self._require_intervals()
            raise InputError(f"This model was saved by a release that had no table of {name}. Train it again.")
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
            kept = {digest: found for digest, found in self._described.items() if digest == self._own_digest}
            self._described = kept | {key: self._decoder.describe(samples)}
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
        return self._describe(self._samples(bulk))

    def _samples(self, bulk: AnnData | None) -> Samples:
        if bulk is None:
            return self._own(self._study())
        samples = align(bulk, self._metadata, self.registry_["setup_args"]["layer"])
        return samples if self.adata is None else samples.with_measured(self._own(self._study()))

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
        return self._decoder.has_intervals

    @property
    def has_states(self) -> bool:
        """Whether the reference's types are divided into states, which the mixture fits."""
        return self._decoder.fits_states and self._metadata.states != self._metadata.cell_types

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
        return self._decoder.sample_tables(self._results(bulk))["fit"]

    def get_responders(self) -> pd.DataFrame:
        """Return whether each cell type responded.

        Returns
        -------
        `contrast`, `cell_type`, `responded` (`yes`, `no` or `undetermined`), and `group`: the types of which one
        or more responded, where the data cannot tell which. `evidence` is the log likelihood ratio against the type
        being silent while the others do as they like. `p` is adjusted over types, and `yes` means p < 0.05.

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
        interval leaves out zero just if the gene is called. `q` is the FDR: the expected share of zero or
        wrong-signed effects among the contrast's calls that are at least as sure. A gene that the reference never
        measured has the type `unassigned` and its change in the bulk. The dense decoder gives only `log2fc`, and only
        for the genes that the bulk expresses.

        Examples
        --------
        >>> set(buddi.differential_expression().query("q < 0.05")["cell_type"])
        {'Monocytes'}
        """
        return self._table("responses")

    def differential_regulation(self) -> pd.DataFrame:
        """Return each gene's change in the tissue at a fixed composition, and the cell types that may hold it.

        A call here needs no verdict on any type, so it is the surest result where many types respond at once.

        Returns
        -------
        `contrast`, `gene`, `log2fc`, its 90% credible interval from `lower` to `upper`, `q`, and `cell_types`: the
        smallest set that holds a type with that change, with a probability of 95%. It is one name, several joined by
        `" | "`, or `"any"`. Only calls are placed.

        Examples
        --------
        >>> buddi.differential_regulation().query("q < 0.05")["cell_types"].mode().item()
        'Monocytes'
        """
        return self._table("regulation")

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
        """Test the change in each type's proportion, by a t-test on its log that includes the error of all samples.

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

    def get_replication(self) -> pd.DataFrame:
        """Return how much of each type's response in the reference's patients is found in the bulk.

        This needs patients' cells in the reference, and conditions in the bulk: see :doc:`/patients`.

        Returns
        -------
        `contrast`, `cell_type`, and the `agreement`, which is 1 for the same response and 0 for none of it, with its
        90% interval from `lower` to `upper`. `replicates` is `yes` if the agreement is above 0 at 5% over all types,
        `no` if it is not and the interval lies below one half, and otherwise `undetermined`.

        Examples
        --------
        >>> buddi.get_replication()  # doctest: +SKIP
        """
        self._require_intervals()
        if "replication" not in self._trained().tables:
            raise InputError(
                "A replication needs conditions in the bulk, and the cells of several patients and controls in the "
                "reference. Give `condition_key` and `donor_key` to `pp.combine`."
            )
        return self._table("replication")

    def get_patient_scores(self, bulk: AnnData | None = None, *, programme: Any = None) -> pd.DataFrame:
        """Return how strongly each sample shows the response of each type that responded.

        The training controls average 0 and the treated samples 1; with a trend, 1 is its far end. The response was
        fitted to the training samples, so their scores part the groups better than new samples' will.

        A cohort with no conditions is scored for the responses in the reference's patients. There, and with a
        `programme`, 0 is the average training sample or control, and 1 is one whole response more.

        Parameters
        ----------
        bulk
            New samples, which need no labels. By default the training samples.
        programme
            A response to score in place of the model's own: a :class:`~unbraid.StrastiveVI` model, its `genes.csv` as
            a table, or genes by cell type with their log2 fold changes or signs, as in `{"B cells": {"CD69": 1}}`.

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
        if programme is not None:
            self._trained()
            return self._decoder.score(self._samples(bulk), read_programmes(programme, self._metadata))
        description = self._results(bulk)
        if description is self._stored:  # Stored by a release that had no scores.
            description = self._describe()
        return self._decoder.sample_tables(description)["patients"]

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
            "not selected for the dense decoder": ~np.isin(np.arange(len(genes)), self._decoder.composed_genes),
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
        Genes that the reference never measured are NaN, and so are those that the dense decoder leaves out.

        Examples
        --------
        >>> round(float(buddi.compose({"Monocytes": 0.5, "T cells": 0.5}).sum(axis=1).iloc[0]), -3)
        1000000.0
        """
        self._trained()
        metadata = self._metadata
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
        effects = None if condition is None else tensor(metadata.coding.encode_one(condition))
        profiles = self._decoder.compose(tensor(values), own, effects, which)[0].numpy()
        return pd.DataFrame(profiles, table.index, metadata.genes.index[self._decoder.composed_genes]).reindex(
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
        metadata, description = self._metadata, self._results(bulk)
        samples = description.names if samples is None else samples
        types, known = (
            list(metadata.cell_types if cell_types is None else cell_types),
            metadata.genes.index[self._decoder.composed_genes],
        )
        columns = np.arange(len(known)) if genes is None else _positions(genes, known, "genes that can be composed")
        every_type = [*metadata.cell_types, _keys.UNKNOWN]
        pure = torch.eye(len(every_type))[_positions(types, every_type, "cell types")]
        effects = None if condition is None else tensor(metadata.coding.encode_one(condition))
        rows = _positions(samples, description.names, "bulk samples")
        shape = (len(rows), len(types), len(columns))
        expression = np.empty(shape, np.float32)
        layers: dict[str, np.ndarray] = defaultdict(lambda: np.empty(shape, np.float32))
        for place, row in enumerate(rows):
            profiles, extras = self._decoder.compose(pure, (description, row), effects, len(metadata.technologies) - 1)
            expression[place] = profiles[:, columns]
            for name, values in extras.items():
                layers[name][place] = values[:, columns]
        obs = pd.MultiIndex.from_product([description.names[rows], types], names=["sample", "cell_type"]).to_frame(
            index=False
        )
        obs = obs.set_axis(obs["sample"] + ":" + obs["cell_type"]).astype("category")
        return AnnData(
            expression.reshape(len(obs), -1),
            obs,
            pd.DataFrame(index=known[columns]),
            layers={name: values.reshape(len(obs), -1) for name, values in layers.items()},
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
                The `responses`, `regulation`, `responders`, `bulk`, `composition`, `replication`, `patients` and
                `unknown_markers` tables, unless they are empty, and `cell_types`, `shares_of` and the `design`.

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
        tables |= self._decoder.sample_tables(description)
        if self._stored is not None and "hidden" in self._stored.tables:
            tables["hidden"] = self._stored.tables["hidden"]
        store(bulk, rows, self._metadata, description, tables)
        bulk.uns["buddi"]["design"] = stored_design(self.registry_["setup_args"], self.adata)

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
        rows = []
        for responder in progress([types.index(name) for name in chosen], "Rehearsing"):
            rng = np.random.default_rng([seed, responder])
            effect = names.index(contrast)
            rows.append(self._decoder.rehearse(study, self._refit, responder, effect, n_genes, log2fc, rng))
        return pd.DataFrame(rows, pd.Index(chosen, name="cell_type"))

    def _refit(self, study: Study) -> Findings:
        """Train a new model like this one on another version of its study."""
        copy = shallow_copy(self)
        copy._cached_study = study
        copy._start(study)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            copy.train(accelerator="cpu" if self.module.device.type == "cpu" else "auto", enable_progress_bar=False)
        return copy._trained()

    def _saved_state(self) -> dict[str, Any]:
        return {"options": self._options, "metadata": self._metadata.to_state(), "decoder": self._decoder.saved_state()}

    @classmethod
    def _migrate(cls, content: dict[str, Any], format_version: int) -> dict[str, Any]:
        return migrate(content, format_version)

    @classmethod
    def _from_saved_state(cls, state: dict[str, Any], registry: dict[str, Any], adata: AnnData | None) -> Self:
        model, metadata = cls.__new__(cls), Metadata.from_state(state["metadata"])
        if adata is not None:
            if _keys.SETTINGS not in adata.uns or not adata.var_names.equals(metadata.genes.index):
                raise InputError(
                    "`adata` is not this model's training data, as `combine` gave them. Load the model without it, "
                    "and give samples to `get_proportions` or `annotate`."
                )
            # A model from before the sheet was reviewed keeps the design that it was trained with.
            cls.setup_anndata(adata, **{"ignore_keys": list(adata.obs)} | registry["setup_args"])
        BaseModelClass.__init__(model, adata, registry)
        model._options, model._cached_study = state["options"], None
        kind = _DECODERS[model._options["decoder"]]
        module_cls = cls._module_cls or kind.module_cls
        with seeded(0):
            model._hold(kind.from_saved_state(state["decoder"], metadata, model._options, module_cls))
        model._stored = Description(**state["stored"]) if "stored" in state else None
        return model


def _positions(names: Sequence[str], known: Sequence[str], what: str) -> np.ndarray:
    """Return the position of each name, and refuse one that is not known."""
    positions = pd.Index(known).get_indexer(as_labels(pd.Series(list(names), dtype=object)))
    if (positions < 0).any():
        stray = np.array(list(names), object)[positions < 0]
        raise InputError(f"The model does not know {examples(stray)}. Its {what} are {examples(known, 12)}.")
    return positions
