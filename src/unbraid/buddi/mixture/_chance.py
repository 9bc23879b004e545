"""How much of a latent factor's difference between the groups is chance, and how much is response."""

import numpy as np
from scipy import stats

from unbraid.buddi.mixture._changes import normalised

_SHIFT_VARIANCES = np.array([0, 4, 16, 64, 256])
"""Of a true shift: none, and SDs from 2 to 16 times chance's."""
_PRIOR_FACTORS = np.array([1, 0.05, 0.05, 0.05, 0.05])
_CHANCE_VARIANCES = np.geomspace(1 / 8, 128, 41)
_EM_STEPS = 30


def due_to_chance(observed: np.ndarray, error: np.ndarray, df: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean and variance of the part of each factor's difference that chance made.

    The `observed` difference is a Student's t with `df` degrees of freedom from randomisation, plus a true shift, plus
    an error of variance `error`. The shifts' prior is a mixture of normals, the first of no width, whose weights are
    fitted over the factors. So a chance imbalance is adjusted for, and a response that lies along a factor stays.
    """
    # Student's t is a normal whose variance is inverse-gamma. The axes are factors, shifts and that variance.
    of_chance = normalised(stats.invgamma.pdf(_CHANCE_VARIANCES, df / 2, scale=df / 2) * _CHANCE_VARIANCES)
    observed = observed[:, None, None]
    total = error[:, None, None] + _SHIFT_VARIANCES[:, None] + _CHANCE_VARIANCES
    likelihood = of_chance * stats.norm.pdf(observed, scale=np.sqrt(total)) + 1e-300
    weights = _PRIOR_FACTORS
    for _ in range(_EM_STEPS):
        posterior = likelihood * weights[:, None]
        posterior /= posterior.sum(axis=(1, 2), keepdims=True)
        weights = posterior.sum(axis=(0, 2)) + _PRIOR_FACTORS
    share = _CHANCE_VARIANCES / total
    mean = (posterior * share * observed).sum(axis=(1, 2))
    second = (posterior * (_CHANCE_VARIANCES * (1 - share) + (share * observed) ** 2)).sum(axis=(1, 2))
    return mean, second - mean**2
