"""How well a covariate can be read from a representation, on cells that the reader never saw."""

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from unbraid.strastive._covariates import Covariate
from unbraid.strastive._permutation import N_PERMUTATIONS, p_value, unit_means

MAX_FITTING_CELLS = 8000
_PENALTIES = 10.0 ** np.arange(1, 6)


def score(covariate: Covariate, design: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Compare scores with the truth, both encoded as the covariate's design. Undefined figures are NaN."""
    known = ~np.isnan(design[:, 0])
    design, scores = design[known], scores[known]
    if covariate.levels:
        seen = [i for i in range(covariate.width) if 0 < design[:, i].sum() < len(design)]
        return {
            "auc": float(np.mean([roc_auc_score(design[:, i], scores[:, i]) for i in seen])) if seen else np.nan,
            "accuracy": float(np.mean(design.argmax(axis=1) == scores.argmax(axis=1))) if known.any() else np.nan,
        }
    truth, predicted = design[:, 0].astype(float), scores[:, 0].astype(float)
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


def fit_ridge(features: np.ndarray, design: np.ndarray, donors: np.ndarray, units: np.ndarray) -> Ridge:
    """Ridge on cells, with the penalty that best predicts the means of donors left out in turn."""
    errors = np.zeros(len(_PENALTIES))
    n_folds = min(3, len(np.unique(donors)))
    for fit, held in GroupKFold(n_folds).split(features, groups=donors) if n_folds > 1 else ():
        # One fit tries every penalty, each on its own copy of the design.
        copies = np.tile(design, len(_PENALTIES))
        ridge = Ridge(np.repeat(_PENALTIES, design.shape[1])).fit(features[fit], copies[fit])
        residuals = unit_means(ridge.predict(features[held]) - copies[held], units[held])
        errors += np.square(residuals).sum(axis=0).reshape(len(_PENALTIES), -1).sum(axis=1)
    return Ridge(_PENALTIES[errors.argmin()]).fit(features, design)


def edge_test(
    points: np.ndarray, graph: sparse.csr_matrix, groups: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """Whether neighbours lie closer than other pairs drawn from the same two groups.

    Returns the AUC of edges against such non-edges, and a p-value from shuffling cells within groups.
    """
    first, second = sparse.triu(graph).nonzero()
    if not len(first):
        return np.nan, np.nan
    kept = rng.permutation(len(first))[:20_000]
    first, second = first[kept], second[kept]
    codes = pd.factorize(groups)[0]
    by_group = np.argsort(codes, kind="stable")
    edges = np.linalg.norm(points[first] - points[second], axis=1)
    means, others = [-edges.mean()], []
    for i in range(N_PERMUTATIONS // 20 - 1):
        swap = np.empty(len(codes), int)
        swap[by_group] = np.lexsort((rng.random(len(codes)), codes))
        distances = np.linalg.norm(points[swap[first]] - points[swap[second]], axis=1)
        means.append(-distances.mean())
        if i < 10:
            others.append(distances[~np.asarray(graph[swap[first], swap[second]]).ravel()])
    non_edges = np.concatenate(others)
    auc = stats.mannwhitneyu(non_edges, edges).statistic / len(edges) / len(non_edges) if len(non_edges) else np.nan
    return float(auc), p_value(np.array(means))
