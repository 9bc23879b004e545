"""Tests over the donors of a model's own study. Only `rank_genes` needs the model to be trained."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from unbraid._runtime._checks import InputError
from unbraid.strastive._core import Core
from unbraid.strastive._inference import Inference
from unbraid.strastive._options import refuse, require_choice
from unbraid.strastive.data._cells import Cells, Data, Rows
from unbraid.strastive.data._study import Study
from unbraid.strastive.genes import _tables
from unbraid.strastive.genes._comparisons import comparisons
from unbraid.strastive.genes._states import States
from unbraid.strastive.genes._subtypes import Subtypes, patients


class DonorTests(Core):
    """The methods that compare donors."""

    def _own_study(self) -> Study:
        """Return the training data, read through this model's covariates."""
        if self._study is None:
            raise InputError(
                "This needs the cells that the model was trained on: `StrastiveVI.load(folder, adata=cells)`."
            )
        self._study.cells.require_unchanged()
        return self._study.with_covariates(self.module.covariates)

    def _tested_study(self, adata: Data | None) -> Study:
        study = self._own_study()
        if adata is not None and adata is not self.adata:
            cells = Cells(adata, self._blueprint.source, self._blueprint.features)
            if not self._memory.identity.matches(cells):
                raise InputError(
                    "This test is of the model's own cells. For some of them, give `indices`. For others, set up and "
                    "build a model on those."
                )
        return study

    def rank_genes(self, *, max_cells: int = 1000) -> pd.DataFrame:
        """Rank genes by Integrated Gradients, beside a test of each on donors' summed counts.

        Parameters
        ----------
        max_cells
            The most cells of each type to attribute.

        Returns
        -------
        A row for each `target`, `contrast`, `cell_type` (or `all`) and `gene`, largest attributions first, with the
        columns of :meth:`differential_expression` and these two, which are blank for genes outside the model.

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
        study = self._own_study()
        self._check_if_trained(warn=False)
        bending = [name for name, response in self._memory.responses.items() if response.bends]
        inference = Inference(self.module, study.cells)
        return _tables.ranked_genes(inference, study, bending, max_cells=max_cells, seed=self.seed)

    def differential_expression(
        self,
        adata: Data | None = None,
        groupby: str | None = None,
        group1: str | Sequence[str] | None = None,
        group2: str | None = None,
        *,
        interaction: str | None = None,
        between: Sequence[str] | None = None,
        indices: Rows = None,
        **unsupported: Any,
    ) -> pd.DataFrame:
        """Test every gene of the data in each cell type, on donors' summed counts without ambient RNA.

        Donors are the replicates, and are compared with themselves if half of them have several values. The test is
        adjusted for the other covariates, and needs no training.

        Parameters
        ----------
        adata
            The model's own cells, which is the default.
        groupby
            A column of `obs` to test. By default every target.
        group1, group2
            The classes to compare, and the one that they are compared with. By default all, against the control.
        interaction
            Another column of `obs`, such as sex or time. The test is then of whether the effect differs with it.
        indices
            The cells to test, as positions or as a mask. By default all.
        between
            Two cell types. The test is then of whether the first changes more than the second.
        **unsupported
            scvi-tools' options for its test between cells, such as `mode` and `delta`, are refused.

        Returns
        -------
        A row for each `target`, `contrast`, `cell_type` (or `all`) and `gene` that has enough donors and counts. Genes
        that are named by ID also have their `symbol`.

        `log2fc`, `lower`, `upper`
            The log2 fold change (per unit, for a number), and its 90% interval.
        `bend`
            For a number: the log2 fold change in the middle of its range, against the line between the ends.
        `p`, `q`
            The significance of the effect or the bend, and the FDR over all genes and types of the contrast.
        `expression`
            The gene's counts per million in the type.
        `log2fc_ambient`, `log2fc_states`
            What ambient RNA added to the measured change, which `log2fc` leaves out. For a called gene, the part of
            `log2fc` that a shift between the type's states gives.
        `cause`
            For a gene with q < 0.05, `expression` or `states`. `ambient` if only ambient RNA would have got it there.
        `effect`, `p_value`
            Other names for `log2fc` and `p`.

        Examples
        --------
        >>> strastive.differential_expression(groupby="sex", group2="female")["contrast"].unique().tolist()
        ['male vs female']
        """
        refuse(unsupported, "this test compares donors' summed counts, and not posterior samples of cells")
        study = self._tested_study(adata)
        asked = comparisons(study, groupby, group1, group2, interaction=interaction, rows=study.cells.rows(indices))
        return _tables.expression_table(study, asked, between)

    def differential_abundance(
        self,
        adata: Data | None = None,
        groupby: str | None = None,
        group1: str | Sequence[str] | None = None,
        group2: str | None = None,
        *,
        interaction: str | None = None,
        indices: Rows = None,
        **unsupported: Any,
    ) -> pd.DataFrame:
        """Test whether each cell type's proportion changes, with donors as the replicates.

        Proportions add up to one, so a rise in one type is a fall in the others. Sorted cells have none to test.

        Parameters
        ----------
        adata, groupby, group1, group2, interaction, indices, **unsupported
            As in :meth:`differential_expression`.

        Returns
        -------
        A row for each `target`, `contrast` and `cell_type`: its mean `proportion`, the change in its log2 odds
        (`log2fc`) with a 90% interval (`lower`, `upper`), `p`, and the FDR `q`. Too few donors give blanks. `effect`
        and `p_value` are other names for `log2fc` and `p`.

        Examples
        --------
        >>> strastive.differential_abundance().nlargest(1, "log2fc")["cell_type"].item()
        'monocyte'
        """
        refuse(unsupported, "this test compares donors' proportions of cell types, and not densities of cells")
        if self._blueprint.roles.cell_type_key is None:
            raise InputError("The model has no cell types. Name them at setup, with `cell_type_key`.")
        study = self._tested_study(adata)
        asked = comparisons(study, groupby, group1, group2, interaction=interaction, rows=study.cells.rows(indices))
        return _tables.abundance_table(study, asked)

    def find_states(
        self, groupby: str | None = None, group1: str | None = None, group2: str | None = None, *, indices: Rows = None
    ) -> States:
        """Test whether some states within each cell type become more common, without clustering, as Milo does.

        Parameters
        ----------
        groupby, group1, group2, indices
            As in :meth:`differential_expression`. By default the first target, with all other classes against the
            control.

        Returns
        -------
        Each cell's change in abundance, a map of each type, and the markers of the states that rise and fall.

        Examples
        --------
        >>> strastive.find_states().cells.columns.tolist()
        ['cell_type', 'abundance_log2fc', 'abundance_q', 'state_1', 'state_2']
        """
        study = self._own_study()
        groupby = groupby or next((target.name for target in study.labelled("target")), None)
        (comparison,) = comparisons(study, groupby, group1, group2, rows=study.cells.rows(indices))
        return _tables.states_result(study, comparison)

    def estimate_ambient(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Estimate each sample's ambient RNA from the markers that turn up in the wrong cell types.

        Training, `at=` and the tests of genes and states already leave it out.

        Returns
        -------
        Two tables. The first has a row for each sample, with the share of its reads that is `ambient`: blank if the
        cell types have too few markers to tell. The second says whether that share follows each `target` and
        `contrast`, with `log2fc`, its 90% interval from `lower` to `upper`, and `p`.

        Examples
        --------
        >>> samples, tests = strastive.estimate_ambient()
        >>> len(samples), tests["contrast"].tolist()
        (24, ['per unit of age'])
        """
        study = self._own_study()
        return _tables.ambient_tables(study, comparisons(study) if study.labelled("target") else [])

    def find_subtypes(self, n_subtypes: int | None = None, *, cell_type: str | None = None) -> Subtypes:
        """Find the programmes along which patients differ, and say whether they fall into distinct groups.

        It works on donors' summed counts, adjusted for the covariates, so it depends on neither the split nor the
        training. If the first target has classes, its controls are left out.

        Parameters
        ----------
        n_subtypes
            Make this many clusters, whether or not they are distinct.
        cell_type
            The type to compare the patients in. By default all.

        Returns
        -------
        The programmes, each donor's scores and subtype, and the test.

        Examples
        --------
        >>> sorted(set(strastive.find_subtypes(2).donors["subtype"]))
        [1, 2]
        """
        study = self._own_study()
        chosen = patients(study)
        if cell_type is not None:
            require_choice("cell_type", cell_type, sorted(set(study.cell_type[chosen])))
            chosen = chosen & (study.cell_type == cell_type).to_numpy()
        subtypes = Subtypes.of(study, chosen, self._split, n_subtypes)
        subtypes.genes = _tables.with_symbols(subtypes.genes, study.cells.features)
        subtypes.programmes = _tables.with_symbols(subtypes.programmes, study.cells.features)
        return subtypes
