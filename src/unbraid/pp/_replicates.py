"""Find bulk samples that are one library: copies, lanes, and technical replicates.

Two samples' squared difference in a gene, relative to its mean, is twice the squared biological coefficient of
variation (BCV) plus their counting noise. The BCV is about 0.01 between runs of one library, 0.1 between genetically
identical organisms and 0.4 between people (McCarthy, Chen and Smyth 2012; the edgeR user's guide).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from unbraid.pp._units import dense_blocks, per_million

_LANES_BCV, _TECHNICAL_BCV, _BIOLOGICAL_BCV = 0.02, 0.03, 0.1
_N_GENES, _BLOCK = 1000, 500
# In standard errors. A study of 20,000 samples has 2e8 pairs, so it takes six to rule out a biological difference.
_TO_RULE_OUT, _TO_DIFFER = 6, 4
_IDENTICAL = 1e-5  # The precision of a distance in float32.


@dataclass(frozen=True)
class Fingerprints:
    """Each sample's best-expressed genes, on a scale where a squared distance is twice a squared CV."""

    values: np.ndarray
    noise: np.ndarray
    """Each sample's Poisson variance, averaged over the genes. It holds only for counts."""
    noise_by_gene: np.ndarray
    """Each gene's Poisson variance, relative to that average."""

    def distances(self, rows: Any, others: Any = slice(None)) -> np.ndarray:
        """Return mean squared differences."""
        first, second = self.values[rows], self.values[others]
        squares = np.einsum("ij,ij->i", first, first)[:, None] + np.einsum("ij,ij->i", second, second)
        return (squares - 2 * first @ second.T) / first.shape[1]

    def floor(self, first: int, second: int) -> tuple[float, float]:
        """Return the squared BCV that is left at infinite expression, and its standard error. Any unit will do."""
        squares = (self.values[first] - self.values[second]).astype(float) ** 2 / 2
        weights = 1 / (self.noise_by_gene + 1)
        design = np.column_stack([weights, weights * self.noise_by_gene])
        solve = np.linalg.pinv(design)
        fitted = solve @ (weights * squares)
        return fitted[0], float(np.linalg.norm(solve[0] * (weights * squares - design @ fitted)))


def fingerprints(matrix: Any, rows: np.ndarray) -> Fingerprints:
    """Describe the samples that `rows` flags."""
    mean = sum(per_million(block[rows[part]]).sum(axis=0, dtype=float) for part, block in dense_blocks(matrix))
    genes = np.argsort(-mean, kind="stable")[: min(_N_GENES, np.count_nonzero(mean))]
    mean = np.asarray(mean)[genes]
    values = np.vstack(
        [(block[:, genes][rows[part]] / mean).astype(np.float32) for part, block in dense_blocks(matrix)]
    )
    depth = values.mean(axis=1, dtype=float).clip(min=1e-30)
    values /= depth[:, None]
    # The square root makes counting noise the same at every count. Centring keeps the distances precise.
    values = 2 * np.sqrt(values, out=values) - 2
    return Fingerprints(values, np.mean(1 / mean) / depth, 1 / mean / np.mean(1 / mean))


def find_libraries(prints: Fingerprints, unit: str) -> pd.DataFrame:
    """Return each sample's `library`, whether it is a `copy` of reads that another holds, and its `replicates` group.

    Libraries and groups are numbered by their first sample.
    """
    n, n_genes = prints.values.shape
    counts = unit == "counts"
    relative_error = np.sqrt(2 * np.mean(prints.noise_by_gene**2) / n_genes)
    same, shared, technical, near = [], [], [], {}
    lanes = {}
    for start in range(0, n, _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, n))
        half = prints.distances(rows) / 2
        half[np.arange(len(rows)), rows] = np.inf
        # A sample is linked to its nearest few, which is enough to join any number of lanes.
        nearest = np.argpartition(half, min(16, n - 1), axis=1)[:, : min(16, n - 1)]
        first, second = np.repeat(rows, nearest.shape[1]), nearest.ravel()
        distance, noise = half[first - start, second], (prints.noise[first] + prints.noise[second]) / 2
        excess, error = distance - noise, noise * relative_error
        identical = distance < _IDENTICAL
        # Two shallow libraries look alike by chance, so a biological difference must be ruled out as well.
        poisson = (excess < _LANES_BCV**2 + _TO_DIFFER * error) & counts
        poisson &= np.maximum(excess, 0) + _TO_RULE_OUT * error < _BIOLOGICAL_BCV**2
        for k in np.flatnonzero(identical | poisson | (distance < _BIOLOGICAL_BCV**2)):
            pair = first[k], second[k]
            floor, floor_error = prints.floor(*pair)
            if not identical[k] and floor - _TO_DIFFER * floor_error < _LANES_BCV**2:
                near[pair] = distance[k]
            if identical[k] or (poisson[k] and floor < _LANES_BCV**2 + _TO_DIFFER * floor_error):
                same.append(pair)
                # Less than counting noise apart: some reads are in both.
                shared += [pair] if identical[k] or excess[k] < -max(_TO_DIFFER * error[k], noise[k] / 3) else []
                continue
            if unit in ("tpm", "cpm") and _could_be_lanes(floor, floor_error):
                lanes[pair] = floor / distance[k]
            if floor + _TO_DIFFER * floor_error < _TECHNICAL_BCV**2:
                technical.append(pair)

    # Lanes differ mostly by counting. Replicates on arrays, which may be given as CPM, differ at any expression.
    if lanes and np.median(list(lanes.values())) < 1 / 4:
        same += list(lanes)
    if unit in ("tpm", "cpm") and (of_lanes := [near[pair] for pair in same if pair in near]):
        # The lanes that were found show the counting noise, and so settle the pairs that were too noisy to judge.
        same += [pair for pair, distance in near.items() if distance < 2 * np.median(of_lanes)]
    copy = np.zeros(n, bool)
    rank = np.argsort(np.argsort(prints.noise if counts else np.arange(n), kind="stable"))
    for pair in shared:
        copy[max(pair, key=rank.__getitem__)] = True
    return pd.DataFrame({"library": _groups(same, n), "copy": copy, "replicates": _groups(same + technical, n)})


def _could_be_lanes(floor: float, error: float) -> bool:
    """Judge normalised samples, whose counting noise is not known: a BCV of lanes fits, and half a biological not."""
    margin = _TO_DIFFER * error
    return floor - margin < _LANES_BCV**2 and floor + margin < (_BIOLOGICAL_BCV / 2) ** 2


def _groups(pairs: list[tuple[int, int]], n: int) -> np.ndarray:
    links = sparse.coo_matrix((np.ones(len(pairs)), np.reshape(pairs, (-1, 2)).T.astype(int)), (n, n))
    _, first, labels = np.unique(connected_components(links, directed=False)[1], True, True)
    return first[labels]
