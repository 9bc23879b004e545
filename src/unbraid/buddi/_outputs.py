"""What a trained BuDDI model tells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from torch import Tensor

from unbraid._core._checks import InputError, examples
from unbraid.buddi._cohort import tensor
from unbraid.buddi._composition import with_unknown
from unbraid.buddi._module import SLACK, BuDDIModule
from unbraid.buddi._samples import align, describe, encode
from unbraid.buddi._study import Vocabulary
from unbraid.pp import _keys
from unbraid.pp._pseudobulk import as_labels

_POOR_MISFIT_RATIO = 2.5
_POOR_MISFIT = 0.25
_POOR_UNKNOWN = 0.3


@dataclass(frozen=True)
class Results:
    """What training found for the bulk samples. It is saved with the weights."""

    shares: dict[str, pd.DataFrame]
    """As `describe` returns them."""
    level_covariance: Tensor | None
    codes: dict[str, Tensor]
    """Each space's code for each bulk sample, and for the mixture decoder the `offset` codes."""
    class_codes: dict[str, Tensor]
    """The mean code of each class of perturbation and technology."""
    tables: dict[str, pd.DataFrame]


class Outputs:
    """The results methods of :class:`~unbraid.BuDDI`."""

    module: BuDDIModule
    adata: AnnData | None
    _vocabulary: Vocabulary
    _results: Results | None

    def _trained(self) -> Results:
        if self._results is None:
            raise RuntimeError("The model is not trained. Call `model.train()` first.")
        return self._results

    def _table(self, name: str, *, compares: bool = True) -> pd.DataFrame:
        tables = self._trained().tables
        if compares and not self._vocabulary.coding.names:
            raise InputError(
                "This model compares no conditions. Give `condition_key` and `control` to `setup_anndata`, "
                "and keep the perturbation space."
            )
        if name not in tables:
            self._require_intervals()
        return tables[name].copy()

    def _shares(self, bulk: AnnData | None) -> dict[str, pd.DataFrame]:
        results = self._trained()
        if bulk is None:
            return results.shares
        return describe(self.module, self._vocabulary, align(bulk, self._vocabulary), results.level_covariance)

    @property
    def shares_of(self) -> str:
        """What proportions are by default: shares of `"cells"` or, without cell sizes, of `"RNA"`."""
        return self._vocabulary.shares_of

    @property
    def has_intervals(self) -> bool:
        """Whether the model measures its doubt, as the mixture decoder does and the dense one does not."""
        return self.module.is_mixture

    def _require_intervals(self) -> None:
        if not self.has_intervals:
            raise InputError("The dense decoder has no measure of doubt, which this needs. Use the mixture decoder.")

    def _kind(self, of: str | None) -> str:
        if of not in (None, "RNA", self.shares_of):
            raise InputError(
                "Shares of cells need cell sizes, and this reference has none. Give `cell_sizes` to `combine`."
                if of == "cells"
                else f"`of` must be 'cells' or 'RNA', not {of!r}."
            )
        return of or self.shares_of

    def get_proportions(
        self, bulk: AnnData | None = None, *, of: Literal["cells", "RNA"] | None = None
    ) -> pd.DataFrame:
        """Return samples by cell types, and then `unknown` for cells that the reference lacks. Rows sum to one.

        Parameters
        ----------
        bulk
            New samples, from the training bulk's protocol. Their condition is used if they have the column.
            By default the training samples.
        of
            Shares of cells or of RNA; by default :attr:`shares_of`. The columns' name says which.
        """
        kind = self._kind(of)
        return self._shares(bulk)[kind].rename_axis(index="sample", columns=f"share of {kind}")

    def get_proportion_intervals(
        self, bulk: AnnData | None = None, *, of: Literal["cells", "RNA"] | None = None
    ) -> pd.DataFrame:
        """Return `sample`, `cell_type`, `share`, and the 90% interval `lower` to `upper`.

        The arguments are those of :meth:`get_proportions`. If no unknown cells were found, their bounds are NaN:
        a small share may have gone unseen.
        """
        self._require_intervals()
        kind, shares = self._kind(of), self._shares(bulk)
        columns = {"share": kind, "lower": f"{kind}_lower", "upper": f"{kind}_upper"}
        long = pd.DataFrame({name: shares[key].stack(future_stack=True) for name, key in columns.items()})
        return long.rename_axis(["sample", "cell_type"]).reset_index()

    def get_fit(self, bulk: AnnData | None = None) -> pd.DataFrame:
        """Return each sample's `misfit` (the markers' median absolute log residual), `unknown` share, and `poor_fit`.

        A fit is poor if its misfit is above 0.25 and 2.5 times the training median, or over 30% of it is unknown.
        """
        self._require_intervals()
        return self._fit_table(self._shares(bulk))

    def _fit_table(self, shares: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        limit = max(_POOR_MISFIT, _POOR_MISFIT_RATIO * self._trained().shares["misfit"]["misfit"].median())
        fit = shares["misfit"].assign(unknown=shares[self.shares_of][_keys.UNKNOWN])
        return fit.assign(poor_fit=(fit["misfit"] > limit) | (fit["unknown"] > _POOR_UNKNOWN)).rename_axis("sample")

    def differential_expression(self) -> pd.DataFrame:
        """Return each gene's response in each cell type, for every gene with bulk reads.

        Returns
        -------
        `contrast`, `cell_type`, `gene`, `log2fc` (per unit, for a trend), its 90% interval `lower` to `upper`, and
        `q`, the expected share of zero or wrong-signed effects among the contrast's calls that are at least as
        sure. A gene that the reference never measured has the type `unassigned` and its bulk effect.
        The dense decoder gives only `log2fc`, and only for the selected genes.
        """
        return self._table("responses")

    def differential_bulk_expression(self) -> pd.DataFrame:
        """Return each gene's change in the bulk as a whole: `contrast`, `gene`, `log2fc`, `lower`, `upper`, `p`, `q`.

        This is a moderated t-test, which mixes responses with changes of composition. Look here for a gene that
        moved for sure, but that :meth:`differential_expression` cannot put in any one type.
        """
        return self._table("bulk")

    def get_responders(self) -> pd.DataFrame:
        """Return whether each cell type responded.

        Returns
        -------
        `contrast`, `cell_type`, `responded` (`yes`, `no` or `undetermined`), and `group`: the types of which one
        or more responded, where the data cannot tell which. `evidence` is the log likelihood lost by holding the
        type still. `p` tests whether the genes that the type expresses most moved in the bulk, adjusted over
        types; it cannot tell who moved them, so it is needed for a "yes" but not enough.
        """
        return self._table("responders")

    def differential_composition(self) -> pd.DataFrame:
        """Return the change in each type's share: `contrast`, `cell_type`, `log2fc`, `lower`, `upper`, `p` and `q`."""
        return self._table("composition")

    def get_hidden_groups(self) -> pd.DataFrame:
        """Return groups of samples that stand apart within their condition, for a reason that no column names.

        Returns
        -------
        A row per `sample` in each `group`, with the `n_genes` that differ among the 6,000 best expressed, the
        `variance_share` of the condition's slack, and whether the results are `adjusted` for the group.
        """
        return self._table("hidden", compares=False)

    def get_dropped_genes(self) -> pd.DataFrame:
        """Return each `gene` that has no response in any cell type, with the `reason`."""
        genes = self._vocabulary.genes
        reasons = {
            "no reads in the bulk": ~genes["has_reads"],
            "not in the reference, so it has only a bulk effect": ~genes["measured"],
            "not selected for the dense decoder": ~genes["selected"] & (not self.module.is_mixture),
        }
        reason = np.select(list(reasons.values()), list(reasons), "")
        return pd.DataFrame({"gene": genes.index, "reason": reason})[reason != ""].reset_index(drop=True)

    def get_latent_representation(self, adata: AnnData | None = None, *, space: str) -> np.ndarray:
        """Return the mean code of each row in one space.

        Parameters
        ----------
        adata
            Bulk samples or pseudobulks. By default the training data or, for a model without it, its bulk samples.
        space
            `"sample"`, `"perturbation"`, `"technology"` or `"slack"`.
        """
        results, adata = self._trained(), self.adata if adata is None else adata
        if space not in self.module.encoders:
            raise InputError(f"This model's spaces are {examples(self.module.encoders, 4)}, not {space!r}.")
        codes = results.codes if adata is None else encode(self.module, align(adata, self._vocabulary).cpm)
        return codes[space].numpy().copy()

    def compose(
        self,
        proportions: pd.DataFrame | Mapping[str, float] | str,
        *,
        sample: str | None = None,
        condition: str | float | Mapping[str, str | float] | None = None,
        technology: str = _keys.BULK,
    ) -> pd.DataFrame:
        """Compose expression profiles from any proportions, sample, condition and technology.

        Parameters
        ----------
        proportions
            A cell type; or shares, as :meth:`get_proportions` gives them, in a mapping or in a table's rows.
        sample
            A bulk sample, whose own offsets are added. By default the average sample.
        condition
            A level, or a value of a trend; with an interaction, a mapping from both columns to their levels.
            By default the sample's own, or the control.
        technology
            `"bulk"`, or `"pseudobulk"` for the reference's platform.

        Returns
        -------
        Profiles by genes, in linear units: CPM of the control, with the median gene unchanged by the condition.
        Genes that the reference never measured are NaN, and so are those that the dense decoder does not read.
        """
        vocabulary, types = self._vocabulary, [*self._vocabulary.cell_types, _keys.UNKNOWN]
        if isinstance(proportions, str):
            proportions = pd.DataFrame({proportions: 1.0}, [proportions])
        table = proportions if isinstance(proportions, pd.DataFrame) else pd.DataFrame([proportions])
        _require_known(table.columns, types, "cell types")
        shares = table.reindex(columns=types, fill_value=0.0).to_numpy(float)
        if not (shares >= 0).all() or not (shares.sum(axis=1) > 0).all():
            raise InputError("Proportions must be numbers of zero or more, and not all zero.")
        _require_known([technology], vocabulary.classes["technology"], "technologies")
        row = None if sample is None else int(_require_known([sample], vocabulary.samples, "bulk samples")[0])
        profiles = self._decode(tensor(shares), row, self._effects(condition, row), technology)
        return pd.DataFrame(profiles, table.index, vocabulary.genes.index)

    def _effects(self, condition: str | float | Mapping[str, str | float] | None, row: int | None) -> Tensor:
        coding = self._vocabulary.coding
        if condition is None:
            effects = np.zeros(len(coding.names)) if row is None else self._vocabulary.effects[row]
        elif coding.condition_key is None:
            raise InputError("This model compares no conditions, so it cannot compose one.")
        else:
            given = dict(condition) if isinstance(condition, Mapping) else {coding.condition_key: condition}
            first_modifier = {coding.interaction_key: coding.modifiers[0]} if coding.interaction_key else {}
            effects = coding.encode(pd.DataFrame([first_modifier | given]))[0]
        if np.isnan(effects).any():
            levels = examples(dict.fromkeys([coding.control, *coding.levels, *coding.modifiers]), 20)
            raise InputError(f"The model has no response for that condition. It knows {levels}.")
        return tensor(effects)

    @torch.no_grad()
    def _decode(self, proportions: Tensor, row: int | None, effects: Tensor, technology: str) -> np.ndarray:
        module, results, vocabulary = self.module, self._trained(), self._vocabulary
        n_rows, device = len(proportions), module.device
        which = vocabulary.classes["technology"].index(technology)

        def repeated(values: Tensor) -> Tensor:
            return values.expand(n_rows, -1).to(device)

        own = {space: code.mean(0) if row is None else code[row] for space, code in results.codes.items()}
        profiles = np.full((n_rows, len(vocabulary.genes)), np.nan, np.float32)
        if proportions[:, -1].any() and not results.shares["RNA"][_keys.UNKNOWN].any():
            raise InputError("The model found no unknown cells, so it has no profile for them.")
        if module.is_mixture:
            genes = tensor(vocabulary.genes["measured"].to_numpy()).nonzero()[:, 0].to(device)
            shares = (proportions * with_unknown(tensor(vocabulary.cell_sizes)))[:, None].to(device)
            bulk, offset = torch.full((n_rows,), float(which > 0), device=device), repeated(own["offset"])
            control = module.decoder(shares, 0 * effects[None].to(device), bulk, 0 * offset, genes).sum(1, keepdim=True)
            values = module.decoder(shares, effects[None].to(device), bulk, offset, genes) * 1e6 / control
        else:
            genes, own["technology"] = module.selected, results.class_codes["technology"][which]
            if "perturbation" in own:
                nearest = (tensor(vocabulary.class_effects) - effects).norm(dim=1).argmin()
                own["perturbation"] = results.class_codes["perturbation"][nearest]
            shares = torch.nn.functional.normalize(proportions[:, :-1], p=1).to(device)
            values = module.decode_dense(shares, {space: repeated(code) for space, code in own.items()})
            values = values * module.span + module.low
        profiles[:, genes.cpu().numpy()] = values.cpu().numpy()
        return profiles

    def get_cell_type_expression(
        self,
        *,
        samples: Sequence[str] | None = None,
        cell_types: Sequence[str] | None = None,
        genes: Sequence[str] | None = None,
        condition: str | float | Mapping[str, str | float] | None = None,
    ) -> AnnData:
        """Return each cell type's expression in each bulk sample, as :meth:`compose` gives it.

        These are the model's fitted values, and not replicates: do not test them for differences.

        Parameters
        ----------
        samples, cell_types, genes
            By default the compared samples, all of the reference's types, and the genes that can be composed.
        condition
            Put every sample in this condition, in place of its own.

        Returns
        -------
        A row for each `obs["sample"]` and `obs["cell_type"]`.
        """
        vocabulary = self._vocabulary
        samples = vocabulary.samples[~np.isnan(vocabulary.effects).any(axis=1)] if samples is None else samples
        types = list(vocabulary.cell_types if cell_types is None else cell_types)
        known = vocabulary.genes.index[vocabulary.genes["measured" if self.module.is_mixture else "selected"]]
        columns = known if genes is None else known[_require_known(genes, known, "genes that can be composed")]
        pure = pd.DataFrame(np.eye(len(types)), types, types)
        values = [self.compose(pure, sample=sample, condition=condition)[columns].to_numpy() for sample in samples]
        obs = pd.MultiIndex.from_product([samples, types], names=["sample", "cell_type"]).to_frame(index=False)
        obs = obs.set_axis(obs["sample"] + ":" + obs["cell_type"]).astype("category")
        return AnnData(np.vstack(values), obs, pd.DataFrame(index=columns))

    def annotate(self, bulk: AnnData) -> None:
        """Store the results in `bulk`, for :mod:`unbraid.tl` and :mod:`unbraid.pl`.

        Parameters
        ----------
        bulk
            The training bulk, new samples, or the output of `combine`. It gains:

            `obsm["X_proportions"]`
                And `proportions_lower` and `proportions_upper`: tables of samples by types.
            `obsm["X_sample"]`, `["X_perturbation"]`, `["X_technology"]`, `["X_slack"]`
                The latent spaces.
            `obs["misfit"]`, `obs["poor_fit"]`, `obs["hidden_1"]`, ...
                See :meth:`get_fit` and :meth:`get_hidden_groups`.
            `varm["log2fc_<contrast>"]`, `varm["q_<contrast>"]`
                Genes by types.
            `uns["buddi"]`
                The `responses`, `responders`, `bulk`, `composition` and `hidden` tables, `cell_types` and `shares_of`.
        """
        results, vocabulary = self._trained(), self._vocabulary
        samples = align(bulk, vocabulary)
        shares = describe(self.module, vocabulary, samples, results.level_covariance)
        codes = encode(self.module, samples.cpm)
        # The training samples keep their own results, which measured fractions may have informed.
        rows = vocabulary.samples.get_indexer(bulk.obs_names)
        same = (rows >= 0) & torch.isclose(codes[SLACK], results.codes[SLACK][rows], rtol=1e-3, atol=1e-3).all(
            1
        ).numpy()
        for name, table in shares.items():
            table.iloc[same] = results.shares[name].iloc[rows[same]].to_numpy()

        _forget_results(bulk)
        for suffix, key in (("", "X_proportions"), ("_lower", "proportions_lower"), ("_upper", "proportions_upper")):
            if (table := shares.get(self.shares_of + suffix)) is not None:
                bulk.obsm[key] = table.set_axis(_keys.storable(table.columns), axis=1)
        for space in self.module.encoders:
            bulk.obsm[f"X_{space}"] = codes[space].numpy()
        if self.module.is_mixture:
            fit = self._fit_table(shares)
            bulk.obs["misfit"], bulk.obs["poor_fit"] = fit["misfit"].to_numpy(), fit["poor_fit"].to_numpy()
            for group, members in results.tables["hidden"].groupby("group"):
                bulk.obs[group] = bulk.obs_names.isin(members["sample"]) & same
        for contrast, table in results.tables["responses"].groupby("contrast", observed=True):
            for value in ("log2fc", "q"):
                wide = table.astype({"gene": str, "cell_type": str}).pivot(
                    index="gene", columns="cell_type", values=value
                )
                (key,) = _keys.storable([f"{value}_{contrast}"])
                bulk.varm[key] = wide.reindex(bulk.var_names).set_axis(_keys.storable(wide.columns), axis=1)
        bulk.uns["buddi"] = {name: table.copy() for name, table in results.tables.items() if len(table)} | {
            "cell_types": [*vocabulary.cell_types, _keys.UNKNOWN],
            "shares_of": self.shares_of,
        }


def _forget_results(bulk: AnnData) -> None:
    """Remove what an earlier model stored, so that none of it passes for this one's."""
    if (earlier := bulk.uns.get("buddi")) is None:
        return
    groups = earlier["hidden"]["group"] if "hidden" in earlier else []
    bulk.obs = bulk.obs.drop(columns=["misfit", "poor_fit", *set(groups)], errors="ignore")
    for key in ("proportions_lower", "proportions_upper", "X_perturbation"):
        bulk.obsm.pop(key, None)
    for contrast in earlier["responses"]["contrast"].unique() if "responses" in earlier else []:
        for key in _keys.storable([f"log2fc_{contrast}", f"q_{contrast}"]):
            bulk.varm.pop(key, None)


def _require_known(names: Sequence[str], known: Sequence[str], what: str) -> np.ndarray:
    """Return the position of each name."""
    positions = pd.Index(known).get_indexer(as_labels(pd.Series(list(names), dtype=object)))
    if (positions < 0).any():
        stray = np.array(list(names), object)[positions < 0]
        raise InputError(f"The model does not know {examples(stray)}. Its {what} are {examples(known, 12)}.")
    return positions
