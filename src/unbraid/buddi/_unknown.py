"""Cells that the reference lacks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unbraid.buddi._cohort import Cohort, Noise, regress, strongest, tensor

PROFILE_VARIANCE = 1.0
_FOLD = 5.0
_PLATFORM_EXCESS = 0.07
"""The share of reads that a change of platform alone puts beyond that fold."""
_STANDING_OUT = 0.4
"""The share of a missing type's RNA in genes that stand out. In sorted blood cells it is a third or less."""
_MOST_IN_ONE_GENE = 0.02
"""Of all reads. A platform can multiply one abundant gene, which is no sign of missing cells."""
_TYPICAL_GENES = 3000
_MARKERS = 200
_MOVERS = 30
# Genes that fall with the condition must stand out more, because errors of the reference also select them.
_MOVER_EXCESS = {1: 0.7, -1: 1.2}
_MOVER_SPREAD = 0.35
_CANDIDATES = 200
# Batches, and genes that the reference missed by chance, also vary together. So only a clear case counts.
_CLEAR_EXCESS, _CLEAR_GROWTH = 1.4, 0.3
_MIN_SPARE_SAMPLES = 8


class Unknown(NamedTuple):
    """One more type, with a profile taken from the bulk."""

    cpm: Tensor
    markers: Tensor
    shares: Tensor
    moves: bool
    """Whether its numbers change with the condition."""


def find_unknown(
    cohort: Cohort, noise: Noise, reference: Tensor, variance: Tensor, shares: Tensor, allowed: Tensor
) -> Unknown | None:
    """Look for RNA in the controls that the reference's types do not explain, among the `allowed` genes."""
    pseudocount, usual = cohort.pseudocount, shares.mean(0)
    mean = reference @ usual + pseudocount
    typical = strongest(mean * (cohort.cpm.mean(1) + pseudocount) * allowed, _TYPICAL_GENES)
    residuals = cohort.log - (reference @ shares.T + pseudocount).log()
    level = residuals @ noise.coefficients()[0]
    centre = level[typical].median()
    residuals, level = residuals - residuals[typical].median(0).values, level - centre

    # An abundant type shows as many reads in genes far above the reference.
    beyond = level - math.log(_FOLD) - ((reference * usual / mean[:, None]).square() * variance).sum(1).sqrt()
    excess = (level.expm1() * mean * (allowed & (beyond > 0))).clamp(max=_MOST_IN_ONE_GENE * float(mean[allowed].sum()))
    excess *= (1 - _PLATFORM_EXCESS * mean[allowed].sum() / excess.sum().clamp(min=1e-6)).clamp(min=0) * centre.exp()
    markers = strongest(beyond * (excess > 20 * pseudocount) * excess.log1p(), _MARKERS)
    # A type of any size shows if its numbers move with the condition.
    moves, residuals = False, residuals * allowed[:, None]
    for effect in range(cohort.effects.shape[1]):
        for sign in (1, -1):
            if found := _moving_type(cohort, noise, residuals, level, effect, sign):
                (markers, odds), moves = found, True
                excess = excess.maximum(odds * mean)
    if not moves and (found := _varying_type(cohort, noise, residuals, level, beyond)):
        (markers, odds), moves = found, True
        excess = excess.maximum(odds * mean)
    if markers.sum() < 5:
        return None

    # The rest of its RNA is taken to be in the genes that all cells express.
    common = reference.amin(1)
    cpm = torch.lerp(common / common[allowed].sum(), excess / excess.sum(), _STANDING_OUT)
    cpm = cpm * reference[allowed].sum(0).mean()
    swing = (cohort.log[markers] - (cohort.log[markers] @ noise.coefficients()[0])[:, None]).median(0).values
    return Unknown(cpm, markers, excess.sum() / _STANDING_OUT / cpm[allowed].sum() * swing.exp(), moves)


def _moving_type(
    cohort: Cohort, noise: Noise, residuals: Tensor, level: Tensor, effect: int, sign: int
) -> tuple[Tensor, Tensor] | None:
    """Tell a missing type that grows or shrinks from a response. Returns its markers, and its odds in each gene.

    The genes that move most are such a type's if the controls already have them in excess of the reference,
    in amounts that differ from one control to the next about as much as between the conditions.
    """
    column = cohort.effects[:, effect].abs()
    controls = column <= column.quantile(0.25)
    free, direction = noise.contrast(effect, 1 + noise.load)
    change, error = regress(residuals @ free.T, direction)
    seen = cohort.cpm[:, controls].mean(1) > 10 * cohort.pseudocount
    movers = strongest((sign * change - 3 * error) * seen, _MOVERS)
    if movers.sum() < _MOVERS / 3 or controls.sum() < 3:
        return None
    coefficients = residuals[movers] @ noise.coefficients().T
    amount = (residuals[movers] - coefficients @ tensor(cohort.design.matrix).T).median(0).values
    size, surplus = (sign * change[movers]).median(), level[movers].median()
    if surplus < _MOVER_EXCESS[sign] or amount[controls].std() < _MOVER_SPREAD * size:
        return None
    return movers, _odds(sign * change - error, size, surplus)


def _varying_type(
    cohort: Cohort, noise: Noise, residuals: Tensor, level: Tensor, beyond: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Find a missing type that grows with the condition, behind a response that moves other genes further.

    Within conditions, genes that are far `beyond` the reference vary together with its numbers. The genes that follow
    that variation best, out of all, must then be in excess too, or it is some other factor.
    """
    basis = torch.linalg.svd(noise.matrix).U[:, noise.matrix.shape[1] :]
    seen = (cohort.log @ noise.coefficients()[0]).exp() * residuals.any(1) > 10 * cohort.pseudocount
    candidates = strongest(beyond.exp() * seen, min(_CANDIDATES, int(seen.sum()) // 10))
    if basis.shape[1] < _MIN_SPARE_SAMPLES or candidates.sum() < _MOVERS / 3:
        return None
    within = noise.rotate(residuals, 1) @ basis
    loadings, _, factors = torch.linalg.svd(torch.nn.functional.normalize(within[candidates]), full_matrices=False)
    slope, error = regress(within, factors[0] * loadings[:, 0].sum().sign())
    markers = strongest((slope - 3 * error) * seen, _MOVERS)
    if markers.sum() < _MOVERS / 3:
        return None
    amount, surplus = (residuals[markers] - level[markers, None]).median(0).values, level[markers].median()
    for effect in range(cohort.effects.shape[1]):
        free, direction = noise.contrast(effect, 1 + noise.load)
        change, doubt = regress(amount[None] @ free.T, direction)
        if change > max(3 * float(doubt), _CLEAR_GROWTH) and surplus > _CLEAR_EXCESS:
            return markers, _odds(slope - error, slope[markers].median(), surplus)
    return None


def _odds(slope: Tensor, size: Tensor, surplus: Tensor) -> Tensor:
    """Return the unknown's odds in each gene, from its slope beside that of markers that are `surplus` in excess."""
    part = (slope / size * -(-surplus).expm1()).clamp(0, 0.95)
    return part / (1 - part)
