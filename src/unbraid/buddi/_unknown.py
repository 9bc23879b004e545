"""Cells that the reference lacks."""

from typing import NamedTuple

import torch
from torch import Tensor

from unbraid.buddi._cohort import Cohort, Noise, strongest, tensor

_MIN_FOLD = 5.0
_MIN_SHARE = 0.01
_MARKERS = 50
PROFILE_VARIANCE = 1.0


class Unknown(NamedTuple):
    """One more type, with a profile taken from the bulk."""

    cpm: Tensor
    markers: Tensor
    shares: Tensor


def find_unknown(
    cohort: Cohort, noise: Noise, reference: Tensor, variance: Tensor, shares: Tensor, allowed: Tensor
) -> Unknown | None:
    """Look for genes that the controls express far beyond the reference's types, more than platforms explain."""
    pseudocount, solve = cohort.pseudocount, noise.coefficients()
    expected = reference @ shares.T
    residuals = cohort.log - (expected + pseudocount).log()
    level = residuals @ solve[0]
    usual = shares.mean(0)
    mean = reference @ usual
    error = ((reference * usual / mean[:, None]).square() * variance).sum(1)
    clear = level[strongest(mean * allowed, 500)]
    centre = clear.median()
    # Missing cells only add reads, so the lower half shows the platform alone.
    platform = (centre - clear[clear <= centre]).median() / 0.6745
    bar = centre + max(2 * float(platform), float(torch.tensor(_MIN_FOLD).log())) + error.sqrt()
    excess = (level.exp() - centre.exp()) * (mean + pseudocount) * (allowed & (level > bar))

    spread = (platform**2 + error.clamp(max=1)).sqrt()
    beyond = (bar - centre) / spread
    by_chance = (spread**2 / 2).exp() * torch.special.ndtr(spread - beyond) - torch.special.ndtr(-beyond)
    mass = excess.sum() - (by_chance * centre.exp() * mean)[allowed].sum()
    if mass < _MIN_SHARE * mean[allowed].sum():
        return None
    markers = strongest((level - bar) * (excess > 20 * pseudocount) * excess.log1p(), 4 * _MARKERS)
    if markers.sum() < 5:
        return None
    # At least half of any cell's RNA is in genes that all cells share.
    cpm = excess / excess.sum() + mean / mean[allowed].sum()
    cpm = cpm / cpm[allowed].sum() * reference[allowed].sum(0).mean()
    swing = (cohort.log[markers] - (cohort.log[markers] @ solve[0])[:, None]).median(0).values
    return Unknown(cpm, markers, 2 * mass / cpm[allowed].sum() * swing.exp())
