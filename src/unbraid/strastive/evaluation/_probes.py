"""How well a covariate can be read from a representation, on cells that the reader never saw."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from unbraid._stats._permutation import adjusted_p_values
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._units import unit_means

MAX_FITTING_CELLS = 8000
_PENALTIES = 10.0 ** np.arange(0, 6)
_N_SHUFFLES = 199
_MAX_EDGES = 20_000


def score(covariate: Covariate, design: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Compare scores with the truth, both encoded as the covariate's design. Undefined figures are NaN."""
    known = ~np.isnan(design[:, 0])
    design = design[known]
    scores = scores[known]
    if covariate.levels:
        seen = [i for i in range(covariate.width) if 0 < design[:, i].sum() < len(design)]
        return {
            "auc": float(np.mean([roc_auc_score(design[:, i], scores[:, i]) for i in seen])) if seen else np.nan,
            "accuracy": float(np.mean(design.argmax(axis=1) == scores.argmax(axis=1))) if known.any() else np.nan,
        }
    truth = design[:, 0].astype(float)
    predicted = scores[:, 0].astype(float)
    fit = stats.linregress(truth, predicted) if len(np.unique(truth)) > 1 else None
    return {
        "r": float(fit.rvalue) if fit else np.nan,
        "slope": float(fit.slope) if fit else np.nan,
        "mean_absolute_error": float(np.abs(predicted - truth).mean() * covariate.scale) if known.any() else np.nan,
    }


def boosted_trees(covariate: Covariate, features: np.ndarray, design: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Learn a covariate's design from a few features, and predict it for `queries`."""
    options = {"max_iter": 40, "l2_regularization": 1, "early_stopping": False, "random_state": 0}
    if not covariate.levels:
        return HistGradientBoostingRegressor(**options).fit(features, design[:, 0]).predict(queries)[:, None]
    trees = HistGradientBoostingClassifier(**options).fit(features, design.argmax(axis=1))
    probabilities = np.zeros((len(queries), covariate.width))
    probabilities[:, trees.classes_] = trees.predict_proba(queries)[:, : len(trees.classes_)]
    return probabilities


def fit_ridge(
    features: np.ndarray, design: np.ndarray, donors: np.ndarray, units: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Ridge on cells or samples, with the penalty that best predicts the means of donors left out in turn."""
    errors = np.zeros(len(_PENALTIES))
    n_folds = min(3, len(np.unique(donors)))
    for fit, held in GroupKFold(n_folds).split(features, groups=donors) if n_folds > 1 else ():
        # One fit tries every penalty, each on its own copy of the design.
        copies = np.tile(design, len(_PENALTIES))
        ridge = Ridge(np.repeat(_PENALTIES, design.shape[1])).fit(features[fit], copies[fit])
        residuals = unit_means(ridge.predict(features[held]) - copies[held], units[held])
        errors += np.square(residuals).sum(axis=0).reshape(len(_PENALTIES), -1).sum(axis=1)
    best = Ridge(_PENALTIES[errors.argmin()]).fit(features, design)
    return lambda queries: best.predict(queries).reshape(len(queries), -1)


def edge_test(
    points: np.ndarray,
    graph: sparse.csr_matrix,
    groups: np.ndarray,
    rng: np.random.Generator,
    subsets: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Whether neighbours lie closer than other pairs drawn from the same two groups.

    For the edges that touch each of the `subsets` (masks of cells; by default one of all), returns their AUC against
    such non-edges, and a p-value from shuffling cells within groups, adjusted over the subsets. NaN if no edges.
    """
    subsets = np.ones((1, len(points)), bool) if subsets is None else subsets
    first, second = sparse.triu(graph).nonzero()
    auc = np.full(len(subsets), np.nan)
    if not len(first):
        return auc, auc
    kept = rng.permutation(len(first))[:_MAX_EDGES]
    first = first[kept]
    second = second[kept]
    touched = subsets[:, first] | subsets[:, second]
    codes = pd.factorize(groups)[0]
    by_group = np.argsort(codes, kind="stable")
    distances = [np.linalg.norm(points[first] - points[second], axis=1)]
    unjoined = []
    for i in range(_N_SHUFFLES):
        swap = np.empty(len(codes), int)
        swap[by_group] = np.lexsort((rng.random(len(codes)), codes))
        distances.append(np.linalg.norm(points[swap[first]] - points[swap[second]], axis=1))
        if i < 10:
            unjoined.append(~np.asarray(graph[swap[first], swap[second]]).ravel())
    for i, own in enumerate(touched):
        edges = distances[0][own]
        others = np.array(distances[1:11])[np.array(unjoined) & own]
        if len(edges) and len(others):
            auc[i] = stats.mannwhitneyu(others, edges).statistic / len(edges) / len(others)
    closeness = -np.array(distances, float) @ touched.T
    z = (closeness - closeness.mean(axis=0)) / closeness.std(axis=0).clip(min=1e-9)
    return auc, np.where(np.isnan(auc), np.nan, adjusted_p_values(z[0], z[1:].max(axis=1)))
