"""The constants that several parts of the mixture model share. The method page gives the reason for each."""

import numpy as np

_GRID = np.geomspace(0.15, 6.5, 9, dtype=np.float32)
SIZES = np.concatenate([-_GRID[_GRID < 3][::-1], _GRID])
"""Sizes of a response in natural logs, up to a 600-fold rise. A sum cannot tell a 12-fold fall from a deeper one."""
SPREAD = float(np.log(_GRID[1] / _GRID[0]) / 2)
"""The relative SD about each size: half a step of the grid, so that neighbours overlap."""
NEGLIGIBLE = float(0.1 * np.log(2))
"""A smaller change counts as none."""
DRIFT = 0.03
"""The SD by which any gene may differ between groups, without that being a response."""
MISMATCH = 0.5
"""The SD by which a type's log expression in the bulk departs from the reference's, beyond sampling."""
TWOFOLD = float(np.log(2))
"""The prior SD of a change or an error in a type's log proportion."""
TRUST_IN_RISES = 0.25
"""The weight of rises as evidence for a second type. A type can switch on the genes that another has at rest, as CD14
monocytes do with those of CD16 monocytes under interferon. It cannot lower them."""
BROAD = 1.5
"""The SD of a vague prior on a log fold change."""
TAIL_DF = 4
"""Degrees of freedom of heavy-tailed errors."""
LEVEL = 0.05
"""The error rate of verdicts and calls, and the probability in each tail of an interval."""
MAX_FACTORS = 20
N_WITHIN = 2
"""Directions of variation within each type."""
MEASURED_CELLS = 2500
"""Measured proportions count as this many cells: an error of one percentage point at most."""
