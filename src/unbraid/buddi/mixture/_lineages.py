"""A tree of the cell types, from their profiles."""

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial import distance

_FLOOR_CPM = 10


class Lineages:
    """Clusters the types by the correlation of their log profiles (genes by types, in CPM), each gene centred.

    Attributes
    ----------
    nodes
        The types under each node: first the leaves, and each later node after its two children.
    """

    def __init__(self, profiles: np.ndarray) -> None:
        logs = np.log(profiles + _FLOOR_CPM)
        centred = logs - logs.mean(axis=1, keepdims=True)
        distances = np.nan_to_num(distance.pdist(centred.T, "correlation"))
        self.n_types = profiles.shape[1]
        self._children = hierarchy.linkage(distances, "average")[:, :2].astype(int)
        self.nodes = [frozenset([k]) for k in range(self.n_types)]
        for left, right in self._children:
            self.nodes.append(self.nodes[left] | self.nodes[right])

    def count_switches(self, types: frozenset[int]) -> int:
        """Return on how few branches a response must switch on or off, to reach just `types`."""
        # For each node, the fewest switches below it if it is silent, and if it responds (Sankoff's parsimony).
        costs = [(np.inf, 0.0) if k in types else (0.0, np.inf) for k in range(self.n_types)]
        for pair in self._children:
            silent = sum(min(costs[child][0], costs[child][1] + 1) for child in pair)
            responding = sum(min(costs[child][1], costs[child][0] + 1) for child in pair)
            costs.append((silent, responding))
        return int(min(costs[-1]))
