"""Distances between donors in the target space, and clusters of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import silhouette_score

from unbraid._runtime._checks import InputError
from unbraid.strastive.analysis._gene_tests import gene_effects
from unbraid.strastive.analysis._permutation import ALPHA, p_value
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.data._study import ALL, Study

MIN_DONORS = 3
"""The fewest donors in a subtype."""
MAX_SUBTYPES = 6
_N_SIMULATIONS = 500


@dataclass(repr=False)
class Subtypes:
    """The result of :meth:`unbraid.StrastiveVI.find_subtypes`. Printing it gives the answer in words.

    Attributes
    ----------
    donors
        Each `donor`, its `subtype` (numbered from 1, largest first) and its `split`.
    distances
        Donors x donors, in the target space.
    genes
        For each `subtype`, `cell_type` and `gene`, the log2 fold change (`effect`) against the other clustered donors,
        and its `rank`. There are no p-values: the same counts made the clusters.
    silhouette
        The mean silhouette width of the clusters.
    p_value
        The chance of clusters as distinct as these, if the donors came from one normal distribution.
    """

    donors: pd.DataFrame
    distances: pd.DataFrame
    genes: pd.DataFrame
    silhouette: float
    p_value: float

    @classmethod
    def of(
        cls,
        study: Study,
        positions: pd.DataFrame,
        cases: np.ndarray,
        split: np.ndarray,
        n_subtypes: int | None,
        rng: np.random.Generator,
    ) -> "Subtypes":
        """Cluster the donors at `positions`. `cases` and `split` have an entry for each cell of the study."""
        labels, silhouette, p = cluster(positions.to_numpy(), n_subtypes, rng)
        parts = pd.Series(split).groupby(study.donor.to_numpy()).first()[positions.index].to_numpy()
        donors = pd.DataFrame({"donor": positions.index, "subtype": labels, "split": parts})
        genes = subtype_genes(study, study.donor.map(donors.set_index("donor")["subtype"]).where(cases))
        return cls(donors, distances(positions), genes, silhouette, p)

    def __repr__(self) -> str:
        sizes = ", ".join(map(str, self.donors["subtype"].value_counts()))
        verdict = "are distinct" if self.p_value <= ALPHA else "are no more distinct than cuts through one group"
        return f"Clusters of {sizes} donors {verdict} (silhouette {self.silhouette:.2f}, p = {self.p_value:.2g})."


def patients(study: Study) -> np.ndarray:
    """Whether each cell is of a class other than the first target's control. With a number, all are."""
    for target in study.labelled("target")[:1]:
        if target.levels:
            return study.column(target).isin(target.levels[1:]).to_numpy()
    return np.ones(len(study.donor), bool)


def distances(positions: pd.DataFrame) -> pd.DataFrame:
    """Return the Euclidean distances between rows."""
    return pd.DataFrame(squareform(pdist(positions)), positions.index, positions.index)


def donor_positions(latent: np.ndarray, donor: np.ndarray, cell_type: np.ndarray) -> pd.DataFrame:
    """Return each donor's mean in the target space, less each type's mean, so that composition is not in it."""
    cells = pd.DataFrame(latent.astype(float))
    return (cells - cells.groupby(cell_type).transform("mean")).groupby(donor).mean().rename_axis("donor")


def subtype_genes(study: Study, subtype: pd.Series) -> pd.DataFrame:
    """Rank the genes that set each subtype apart from the others. `subtype` has each cell's, or NaN."""
    contrast, tables = Covariate("_subtype", "target", "categorical", ["others", "own"]), []
    for number in np.unique(subtype.dropna()):
        side = (subtype == number).map({False: "others", True: "own"}).where(subtype.notna())
        table = gene_effects(study.with_values(contrast, side), contrast)
        table = table.assign(subtype=int(number), per_type=table["cell_type"] != ALL)
        tables.append(table.sort_values(["per_type", "cell_type", "p_value"]))
    genes = pd.concat(tables, ignore_index=True)[["subtype", "cell_type", "gene", "effect"]]
    return genes.assign(rank=genes.groupby(["subtype", "cell_type"]).cumcount() + 1)


def cluster(points: np.ndarray, n_clusters: int | None, rng: np.random.Generator) -> tuple[np.ndarray, float, float]:
    """Cut Ward's tree where the silhouette is widest, or into `n_clusters`. Returns labels, silhouette and p-value.

    The same search is run on normal samples with the points' covariance, as in SigClust (Liu et al., 2008).
    """
    most = min(len(points) // MIN_DONORS, n_clusters or MAX_SUBTYPES)
    if most < max(n_clusters or 2, 2) or n_clusters == 1:
        raise InputError(
            f"Subtypes need two clusters or more, and {MIN_DONORS} donors for each. There are {len(points)} donors."
        )

    def search(x: np.ndarray) -> tuple[float, np.ndarray]:
        tree = hierarchy.ward(x)
        cuts = [hierarchy.fcluster(tree, k, "maxclust") for k in range(n_clusters or 2, most + 1)]
        # A cut that only peels off an outlier or two finds no subtype.
        sized = [cut for cut in cuts if (np.bincount(cut) >= MIN_DONORS).sum() > 1]
        return max(((silhouette_score(x, cut), cut) for cut in sized), key=lambda pair: pair[0], default=(0.0, cuts[0]))

    width, labels = search(points)
    spread = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
    null = [search(rng.normal(size=(len(points), len(spread))) * spread)[0] for _ in range(_N_SIMULATIONS - 1)]
    by_size = pd.Series(labels).value_counts().index.get_indexer(pd.Index(labels)) + 1
    return by_size, float(silhouette_score(points, labels)), p_value(np.array([width, *null]))
