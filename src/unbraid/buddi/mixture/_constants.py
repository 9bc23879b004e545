"""Every set constant of the mixture model. The method page gives the reason for each; all else is estimated."""

import torch

SIZES = torch.tensor([-2.7, -1.7, -1.05, -0.65, -0.4, -0.25, 0.25, 0.4, 0.65, 1.05, 1.7, 2.7, 4.3])
"""Sizes of a response in natural logs: a geometric grid that runs through twofold."""
SPREAD = 0.25
"""The relative SD about each size: half a step of the grid, so that neighbours overlap."""
OWN = 0.75
"""The relative SD by which a type departs from a response that several share."""
DRIFT = 0.03
"""The SD by which any gene may differ between groups in any type, without that being a response."""
BROAD = 1.5
"""The SD of a vague prior on a log fold change."""
TAIL_DF = 4
"""Degrees of freedom of heavy-tailed errors."""
MAX_FACTORS = 20
N_WITHIN = 2
"""Directions of variation within each type."""
RULED_OUT = 0.02
"""A `no` rules out a twofold change in this share of the genes."""
MEASURED_CELLS = 2500
"""Measured proportions count as this many cells: an error of one percentage point at most."""
EVENNESS = 25
"""The concentration of the Dirichlet prior on the mean proportions. It divides types that markers cannot tell apart."""
OWN_GENES = (1 / 2, 1 / 8, 1 / 32)
"""Nested shares of the genes, by a type's fraction of their reads. Mixed, they give a rate that rises with it."""
SYSTEMATIC = 0.5
"""The share of the platform term's variance by which a protocol also biases each type's log proportion."""

NEGLIGIBLE = SIZES.abs() == SIZES.abs().min()
TWOFOLD = SIZES.abs().log().sub(torch.tensor(2.0).log().log()) > -SPREAD
