"""The BuDDI paper's two measures: what each latent space knows, and differences of gene ranks."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.dummy import DummyClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import ShuffleSplit
from sklearn.naive_bayes import GaussianNB

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.tl._bulk import scored_samples

SPACES = ("sample", "perturbation", "technology", "slack", "proportions")
MIN_ROWS = 20


def latent_spaces(adata: AnnData) -> dict[str, np.ndarray]:
    """Return the spaces that `BuDDI.annotate` stored, but for any that has no dimension."""
    spaces = {name: np.asarray(adata.obsm[f"X_{name}"], float) for name in SPACES if f"X_{name}" in adata.obsm}
    spaces = {name: code for name, code in spaces.items() if code.size}
    if "proportions" not in spaces:
        raise InputError("These data hold no BuDDI results. Call `model.annotate` on them first.")
    return spaces


def source_f1(adata: AnnData, sources: Mapping[str, str], *, n_repeats: int = 30, seed: int = 0) -> pd.DataFrame:
    """Score how well each latent space predicts each source of variation, as the BuDDI paper does.

    Naive Bayes learns from nine tenths of the rows, and is scored on the rest by F1, averaged over classes.
    For a fair figure, annotate rows that the model was not trained on.

    Parameters
    ----------
    adata
        After :meth:`unbraid.BuDDI.annotate`. The result is also stored in `uns["source_f1"]`.
    sources
        A column of `obs` for each name. Rows without a label are left out of that source.
    n_repeats, seed
        How many splits to pool, and their seed.

    Returns
    -------
    Spaces by sources.

    Examples
    --------
    >>> scores = ub.tl.source_f1(bulk, {"perturbation": "condition"}, n_repeats=3)
    """
    scored = scored_samples(adata)
    spaces, scores = latent_spaces(scored), {}
    for name, key in sources.items():
        labels = pd.factorize(require_column(scored.obs, key, "`adata.obs`", complete=False))[0]
        rows = np.flatnonzero(labels >= 0)
        if len(rows) < MIN_ROWS or labels.max() < 1:
            raise InputError(f"{key!r} needs two classes and {MIN_ROWS} labelled rows or more.")
        splits = [(rows[a], rows[b]) for a, b in ShuffleSplit(n_repeats, test_size=0.1, random_state=seed).split(rows)]
        scores[name] = {space: _f1(code, labels, splits) for space, code in spaces.items()}
    adata.uns["source_f1"] = pd.DataFrame(scores).rename_axis("space")
    return adata.uns["source_f1"]


def _f1(code: np.ndarray, labels: np.ndarray, splits: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """Pool the splits' predictions. Scored alone, a split that lacks a rare class would be perfect by chance."""
    predicted = []
    for train, test in splits:
        classifier = GaussianNB() if np.ptp(code[train], axis=0).any() else DummyClassifier()
        predicted.append(classifier.fit(code[train], labels[train]).predict(code[test]))
    tested = np.concatenate([test for _, test in splits])
    return f1_score(labels[tested], np.concatenate(predicted), average="macro")


def rank_differences(treated: AnnData, control: AnnData) -> pd.DataFrame:
    """Compare each gene's median rank among genes between two conditions, per cell type, as the BuDDI paper does.

    The ranks order genes; they carry no error rate. For that use :meth:`unbraid.BuDDI.differential_expression`.

    Parameters
    ----------
    treated, control
        From :meth:`unbraid.BuDDI.get_cell_type_expression`, under the two conditions.

    Returns
    -------
    Genes by cell types: positive where the gene ranks higher under treatment.

    Examples
    --------
    >>> treated, control = (buddi.get_cell_type_expression(condition=level) for level in ("treated", "control"))
    >>> rising = ub.tl.rank_differences(treated, control)["Monocytes"].nlargest(10)
    """
    if len(differing := treated.var_names.symmetric_difference(control.var_names)):
        raise InputError(f"Both conditions must have the same genes, but only one has {examples(differing)}.")
    after, before = (
        data.to_df().rank(axis=1).groupby(require_column(data.obs, "cell_type", "`obs`"), observed=True).median()
        for data in (treated, control)
    )
    return (after - before[after.columns]).T
