"""Plant a response in a copy of the user's study, and see what is found."""

import math
from dataclasses import replace

import numpy as np
import torch

from unbraid.buddi._cohort import strongest, tensor
from unbraid.buddi._estimation import Estimate
from unbraid.buddi._tables import q_values

_EXPRESSED_GENES = 5000
_SHARE_UP = 0.7


def rehearse(
    estimate: Estimate, responder: int, effect: int, n_genes: int, log2fc: float, rng: np.random.Generator
) -> dict[str, object]:
    """Mix the study's samples anew, with one type responding, and analyse them from the reference on.

    The mixtures keep the design, the fitted shares and the fitted control profiles. The noise is the study's own
    residuals, with each subject's sign drawn at random, so it keeps its size and its correlation between genes.
    """
    problem, shares = estimate.problem, estimate.solution.shares
    cohort, design, n_types = problem.cohort, problem.everything.design, len(problem.reference.sizes)
    expressed = strongest(estimate.fit.profile[:, responder], _EXPRESSED_GENES).nonzero()[:, 0].numpy()
    planted = rng.choice(expressed, min(n_genes, len(expressed) // 4), replace=False)
    response = torch.zeros_like(estimate.fit.response)
    signs = np.where(rng.random(len(planted)) < _SHARE_UP, 1, -1)
    response[planted, effect, responder] = tensor(signs * log2fc * math.log(2))

    flips = rng.choice([-1, 1], design.subjects.max() + 1)[design.subjects]
    inflation = math.sqrt(len(flips) / (len(flips) - design.matrix.shape[1]))
    mixture = replace(estimate.fit, response=response).expected(shares, cohort.effects) + cohort.pseudocount
    cpm = (mixture * (estimate.residuals() * tensor(flips * inflation)).exp() - cohort.pseudocount).clamp(min=0)
    all_genes = problem.everything.cpm.clone()
    all_genes[problem.modelled] = cpm + 1e-3 * cohort.pseudocount
    copy = replace(problem, everything=replace(problem.everything, cpm=all_genes))
    answer = Estimate.solve(copy, torch.nn.functional.normalize(shares[:, :n_types], p=1), None).answers[effect]

    found, verdicts = answer.posterior, answer.verdicts
    called = q_values(found.false_sign[:, :n_types].numpy().ravel()).reshape(-1, n_types) < 0.05
    right = called & (found.mean[:, :n_types].sign() == response[:, effect, :n_types].sign()).numpy()
    return {
        "responded": "yes" if verdicts.yes[responder] else "no" if verdicts.no[responder] else "undetermined",
        "n_planted": len(planted),
        "power": right.sum() / len(planted),
        "false_calls": (called & ~right).sum() / max(called.sum(), 1),
        "other_types_named": int(verdicts.yes[:n_types].sum() - verdicts.yes[responder].int()),
    }
