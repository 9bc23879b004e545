"""Whether each cell type responded."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from unbraid.buddi.mixture._constants import LEVEL, SIZES, SPREAD, TWOFOLD
from unbraid.buddi.mixture._prior import Group, Regime
from unbraid.buddi.mixture._regimes import Regimes

_RULED_OUT = 0.02
"""A `no` rules out a twofold change in this share of the well-read genes."""


class Verdicts(NamedTuple):
    """One entry for each known type."""

    evidence: np.ndarray
    """The log likelihood ratio against the type being silent."""
    p: np.ndarray
    """Adjusted over types."""
    ruled_out: np.ndarray
    groups: list[frozenset[int]]
    """The smallest lineages that responded, though none of their types can be named."""

    @property
    def yes(self) -> np.ndarray:
        """Flags the types that responded."""
        return self.p < LEVEL

    def either(self, p: np.ndarray) -> "Verdicts":
        """Let a second test name types too. It has half of the error rate, which its `p` must allow for."""
        p = np.minimum(2 * self.p, p)
        named = set(np.flatnonzero(p < LEVEL))
        groups = [members for members in self.groups if not members & named]
        return Verdicts(self.evidence, p, self.ruled_out & (p >= LEVEL), groups)


def judge(regimes: Regimes, best: Regime, n_known: int) -> Verdicts:
    """Test each type, and then the lineages in which no type is named. `best` is the most probable regime."""
    tests = [_test(regimes, best, frozenset([k]), n_known) for k in range(n_known)]
    evidence = np.array([test.evidence for test in tests])
    p = np.array([test.p for test in tests])
    silence = np.array([_evidence_of_silence(regimes, test.null, k) for k, test in enumerate(tests)])
    ruled_out = (evidence < 0) & (silence > np.log(n_known / LEVEL))

    answered = [frozenset([k]) for k in range(n_known) if p[k] < LEVEL]
    groups = []
    for node in regimes.lineages.nodes[regimes.lineages.n_types :]:
        members = frozenset(k for k in node if k < n_known and not ruled_out[k])
        is_open = len(members) > 1 and members & best.types and not any(types <= node for types in answered)
        if is_open and _test(regimes, best, members, n_known).p < LEVEL:
            answered.append(node)
            groups.append(members)
    return Verdicts(evidence, p, ruled_out, groups)


class _Test(NamedTuple):
    evidence: float
    p: float
    null: Regime


def _test(regimes: Regimes, best: Regime, types: frozenset[int], n_tests: int) -> _Test:
    """Compare the best regime that has any of `types` with the best in which they are silent.

    The likelihood ratio is taken as an e-value, whose inverse bounds the p-value if genes are independent. They are
    not, so its root is also referred to a normal with the variance that the people in the study give it.
    """
    everything = regimes.lineages.nodes[-1]
    regimes.best([best.types | types], regimes.score, best.boost)
    alternative = max((regime for regime in regimes.fits if regime.types & types), key=regimes.score)
    regimes.best([best.types - types, everything - types], regimes.score, best.boost)
    null = max((regime for regime in regimes.fits if not regime.types & types), key=regimes.score)
    if regimes.score(alternative) - regimes.score(null) > np.log(n_tests / LEVEL):
        null = regimes.climb(null, regimes.score, silent=types)

    evidence = regimes.score(alternative) - regimes.score(null)
    deviate = np.sqrt(2 * max(evidence, 0) / regimes.dependence(alternative, null))
    p = max(np.exp(-max(evidence, 0)), stats.norm.sf(deviate))
    return _Test(evidence, min(1.0, n_tests * p), null)


def _evidence_of_silence(regimes: Regimes, null: Regime, k: int) -> float:
    """Return the log likelihood ratio of the `null` against type `k` responding, in the way that is hardest to see.

    It may change some genes of its own twofold, or hold the response that the null gives to others.
    """
    is_twofold = np.abs(np.log(np.abs(SIZES) / TWOFOLD)) < SPREAD
    twofold = regimes.evidence.terms(Group(frozenset([k]))).likelihood[:, is_twofold].mean(axis=1)
    ratio = twofold / regimes.fit(null).genes.likelihood
    against_own = -np.log1p(_RULED_OUT * (ratio - 1)).sum() / regimes.doubt
    if not null.types:
        return against_own
    instead = regimes.best([frozenset([k])], regimes.score)
    return min(against_own, (regimes.score(null) - regimes.score(instead)) / regimes.dependence(null, instead))
