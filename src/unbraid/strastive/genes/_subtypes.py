"""Whether patients fall into groups, or only differ by degrees along programmes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score, silhouette_score

from unbraid._runtime._checks import InputError, examples
from unbraid._stats._design import unit_length
from unbraid._stats._permutation import ALPHA, N_PERMUTATIONS, p_value
from unbraid.strastive.data._covariates import Covariate, as_text
from unbraid.strastive.data._study import ALL, Study, determines
from unbraid.strastive.data._units import unit_means
from unbraid.strastive.genes._comparisons import Comparison
from unbraid.strastive.genes._gene_tests import gene_effects
from unbraid.strastive.genes._programmes import Profiles
from unbraid.strastive.genes._sums import CleanCounts

MIN_DONORS = 3
"""The fewest donors in a subtype."""
MIN_STABILITY = 0.7
_LONE_GENES = 2
_N_RESAMPLES = 20
_RESAMPLED_SHARE = 0.8
_GENES_PER_PROGRAMME = 100


@dataclass(repr=False)
class Subtypes:
    """The result of :meth:`unbraid.StrastiveVI.find_subtypes`. Printing it gives the answer in words.

    Attributes
    ----------
    donors
        Each `donor`, its `subtype` (numbered from 1, largest first), its `split`, its score on each programme
        (`programme_1`, ...) and on the principal components of donors' summed counts (`pc_1`, ...). All have
        subtype 1 unless subtypes are found or their number is given.
    programmes
        The leading `cell_type` and `gene` of each `programme`, with its `log2fc` for one standard deviation of the
        score. `stability` is the mean correlation of the scores with those found again in four fifths of the donors.
    distances
        Donors x donors, as in :meth:`~unbraid.StrastiveVI.get_donor_distances`.
    genes
        For each `subtype`, `cell_type` and `gene`, the `log2fc` (also as `effect`) against the other subtypes, and its
        `rank`. There are no p-values: the same counts made the clusters.
    axis
        The programme or component on which the donors part most clearly.
    p_value
        The chance of a gap as clear on any of them, if the donors were spread evenly along each.
    stability
        The mean adjusted Rand index between that division and its closest match among four fifths of the donors.
    silhouette
        The mean silhouette width of the subtypes, or NaN if there is only one.
    follows
        Columns of `obs` that divide the donors exactly as the subtypes do.
    """

    donors: pd.DataFrame
    programmes: pd.DataFrame
    distances: pd.DataFrame
    genes: pd.DataFrame
    axis: str
    p_value: float
    stability: float
    silhouette: float
    follows: list[str]

    @classmethod
    def of(cls, study: Study, chosen: np.ndarray, split: np.ndarray, n_subtypes: int | None) -> Self:
        """Compare the donors of the `chosen` cells. `split` has each cell's part."""
        codes, names = pd.factorize(study.donor.where(chosen), sort=True)
        if len(names) < MIN_DONORS * max(n_subtypes or 2, 2) or n_subtypes == 1:
            raise InputError(
                f"Subtypes need two clusters or more, and {MIN_DONORS} donors for each. There are {len(names)} donors."
            )
        counts = CleanCounts.of(study)
        known = [c for c in study.labelled("target", "background", "nuisance") if c.name != study.cell_type_key]
        adjusters = np.hstack([study.design(c)[:, : len(c.levels) or 1] for c in known])
        measured = Profiles.of(counts, codes, unit_means(adjusters, codes))
        profiles, axes, first = _search(measured)
        stability, repeats = _resample(profiles, axes, first)
        labels = _divide(profiles, n_subtypes)

        parts = pd.Series(split[chosen]).groupby(codes[chosen]).first().to_numpy()
        donors = pd.DataFrame({"donor": names, "subtype": labels, "split": parts}).join(axes)
        by_cell = pd.Series(np.where(chosen, labels[codes], np.nan), study.donor.index)
        apart = distances(measured, names)
        return cls(
            donors=donors,
            programmes=_leading_genes(profiles, repeats),
            distances=apart,
            genes=_subtype_genes(study, counts, by_cell),
            axis=first.axis,
            p_value=first.p,
            stability=stability,
            silhouette=float(silhouette_score(apart, labels, metric="precomputed")) if labels.max() > 1 else np.nan,
            follows=_followed(study, by_cell),
        )

    @property
    def distinct(self) -> bool:
        """Whether the clearest division is significant, and is found again in resampled donors."""
        return self.p_value <= ALPHA and self.stability >= MIN_STABILITY

    def __repr__(self) -> str:
        sizes = self.donors["subtype"].value_counts()
        figures = f"({self.axis}: p = {self.p_value:.2g}, stability {self.stability:.2f})"
        if len(sizes) == 1:
            return f"The {sizes.iloc[0]} donors fall into no distinct subtypes {figures}."
        verdict = "are distinct" if self.distinct else "are no more distinct than cuts through one group"
        follows = f" They are the same groups as in {examples(self.follows)}." * bool(self.follows)
        return f"Clusters of {', '.join(map(str, sizes))} donors {verdict} {figures}.{follows}"


def patients(study: Study) -> np.ndarray:
    """Whether each cell is of a class other than the first target's control. With a number, all are."""
    for target in study.labelled("target")[:1]:
        if target.levels:
            return study.column(target).isin(target.levels[1:]).to_numpy()
    return study.kept


def distances(profiles: Profiles, names: pd.Index) -> pd.DataFrame:
    """Return the root mean square difference between donors' log2 profiles within cell types."""
    within = profiles.adjusted(profiles.within) / np.log(2) / np.sqrt(max(profiles.within.shape[1], 1))
    names = pd.Index(names, name="donor")
    return pd.DataFrame(squareform(pdist(within)), names, names)


def _axes(profiles: Profiles) -> pd.DataFrame:
    tables = {"programme": profiles.programmes()[0], "pc": profiles.components()}
    return pd.DataFrame({f"{kind}_{i}": x for kind, table in tables.items() for i, x in enumerate(table.T, 1)})


class _Division(NamedTuple):
    """The clearest cut through any one axis, and which donors lie above it."""

    axis: str
    upper: np.ndarray
    p: float

    @classmethod
    def of(cls, axes: pd.DataFrame) -> Self:
        """Test the cut against uniform samples, which of all with one mode part best (Hartigan and Hartigan, 1985)."""
        explained, cuts = _best_cuts(axes.to_numpy())
        best = int(explained.argmax())
        null = _best_cuts(np.random.default_rng(0).random((len(axes), N_PERMUTATIONS)))[0]
        p = min(axes.shape[1] * p_value(np.append(explained[best], null)), 1)
        return cls(str(axes.columns[best]), axes.to_numpy()[:, best] > cuts[best], p)


def _best_cuts(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column: the largest share of its variance that two groups explain, and the lower group's top value."""
    ordered = np.sort(columns, axis=0)
    n = len(ordered)
    sizes = np.arange(MIN_DONORS, n - MIN_DONORS + 1)
    below = unit_length(ordered - ordered.mean(axis=0)).cumsum(axis=0)[sizes - 1]
    explained = np.square(below) * (n / sizes / (n - sizes))[:, None]
    return explained.max(axis=0), ordered[sizes[explained.argmax(axis=0)] - 1, np.arange(ordered.shape[1])]


def _agreement(upper: np.ndarray, axes: pd.DataFrame) -> float:
    """Return the adjusted Rand index between a division and the best cut of the axis that is most like it."""
    sides = axes.to_numpy() > _best_cuts(axes.to_numpy())[1]
    return max(adjusted_rand_score(upper, side) for side in sides.T)


def _search(profiles: Profiles) -> tuple[Profiles, pd.DataFrame, _Division]:
    """Find the clearest division. Returns the profiles that were searched, their axes, and that division.

    Genes that divide the donors by themselves, as a common genotype does with RPS26 or GSTM1, are left out.
    A division rests on them if no axis shows it once its two leading genes are gone.
    """
    axes = _axes(profiles)
    while (division := _Division.of(axes)).p <= ALPHA and profiles.columns["gene"].nunique() > _LONE_GENES:
        rest = profiles.without_leading_genes(division.upper, _LONE_GENES)
        axes_of_rest = _axes(rest)
        if _agreement(division.upper, axes_of_rest) >= MIN_STABILITY:
            break
        profiles = rest
        axes = axes_of_rest
    return profiles, axes, division


def _resample(profiles: Profiles, axes: pd.DataFrame, division: _Division) -> tuple[float, np.ndarray]:
    """Find the axes again in subsets of the donors. Returns how well the division repeats, and each axis.

    The division of donors who are too few to leave any out counts as not repeated.
    """
    rng = np.random.default_rng(0)
    size = max(round(_RESAMPLED_SHARE * len(axes)), 2 * MIN_DONORS)
    agreements = []
    correlations = []
    for _ in range(_N_RESAMPLES):
        rows = rng.permutation(len(axes))[:size]
        again = _axes(profiles.take(rows))
        agreements.append(_agreement(division.upper[rows], again))
        before = unit_length((axes.iloc[rows] - axes.iloc[rows].mean()).to_numpy())
        correlations.append(np.abs(before.T @ unit_length(again.filter(like="programme").to_numpy())).max(axis=1))
    return float(np.mean(agreements)) * (size < len(axes)), np.mean(correlations, axis=0)


def _divide(profiles: Profiles, n_subtypes: int | None) -> np.ndarray:
    """Cut the clearest group in two, again and again: until there are `n_subtypes`, or while the cuts are real."""
    labels = np.zeros(len(profiles.within), int)
    while labels.max() + 1 != n_subtypes:
        candidates = []
        for label in np.flatnonzero(np.bincount(labels) >= 2 * MIN_DONORS):
            (rows,) = np.nonzero(labels == label)
            own, axes, division = _search(profiles.take(rows))
            significant = division.p <= ALPHA / (labels.max() + 1)
            if n_subtypes or (significant and _resample(own, axes, division)[0] >= MIN_STABILITY):
                candidates.append((division.p, rows[division.upper]))
        candidates = [candidate for candidate in candidates if len(candidate[1])]
        if not candidates:
            break
        labels[min(candidates, key=lambda candidate: candidate[0])[1]] = labels.max() + 1
    return pd.Series(labels).value_counts().index.get_indexer(pd.Index(labels)) + 1


def _leading_genes(profiles: Profiles, stability: np.ndarray) -> pd.DataFrame:
    tables = []
    for i, weights in enumerate(profiles.programmes()[1].T):
        best = np.argsort(-np.abs(weights), kind="stable")[:_GENES_PER_PROGRAMME]
        tables.append(profiles.columns.iloc[best].assign(programme=i + 1, log2fc=weights[best], stability=stability[i]))
    return pd.concat(tables, ignore_index=True)[["programme", "cell_type", "gene", "log2fc", "stability"]]


def _subtype_genes(study: Study, counts: CleanCounts, subtype: pd.Series) -> pd.DataFrame:
    """Rank the genes that set each subtype apart from the others. `subtype` has each cell's, or NaN."""
    columns = ["subtype", "cell_type", "gene", "log2fc", "effect", "rank"]
    if subtype.nunique() < 2:
        return pd.DataFrame(columns=columns)
    contrast = Covariate("_subtype", "target", "categorical", ["others", "own"])
    tables = []
    for number in np.unique(subtype.dropna()):
        side = (subtype == number).map({False: "others", True: "own"}).where(subtype.notna())
        comparison = Comparison.of(study.with_values(contrast, side), contrast)
        table = gene_effects(counts, comparison, by_type=study.cell_type_key is not None)
        table = table.assign(subtype=int(number), per_type=table["cell_type"] != ALL)
        tables.append(table.sort_values(["per_type", "cell_type", "p"]))
    genes = pd.concat(tables, ignore_index=True)
    return genes.assign(effect=genes["log2fc"], rank=genes.groupby(["subtype", "cell_type"]).cumcount() + 1)[columns]


def _followed(study: Study, subtype: pd.Series) -> list[str]:
    """Return the columns with few classes, of which each lies within one subtype."""
    chosen = subtype.notna().to_numpy()
    most = study.donor[chosen].nunique() / MIN_DONORS
    obs = study.cells.obs()[chosen]
    return [
        str(name)
        for name, column in obs.items()
        if "_scvi" not in str(name) and column.nunique() <= most and determines(as_text(column), subtype[chosen])
    ]
