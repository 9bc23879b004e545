"""Bulk samples on the log scale, and the structure of their noise."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, sparse, special
from torch import Tensor

from unbraid.buddi._design import Design

PSEUDOCOUNT_READS = 5
MOST_SAMPLES_TRUSTED = 200
"""Errors of the shares and profiles do not average out. Beyond this they, not noise, would decide between types."""
_MAX_PRIOR_DF = 50.0
_MIN_STRATUM_DF = 1.2


def tensor(array: np.ndarray) -> Tensor:
    """Copy an array into a float32 tensor."""
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


def strongest(score: Tensor, limit: int) -> Tensor:
    """Flag the `limit` highest positive scores."""
    flags = torch.zeros(len(score), dtype=torch.bool)
    flags[score.argsort(descending=True, stable=True)[:limit]] = True
    return flags & (score > 0)


@dataclass(frozen=True)
class Cohort:
    """The bulk samples that enter the comparisons."""

    cpm: Tensor
    """Genes by samples."""
    pseudocount: float
    """Added to data and model alike before the log, which keeps low counts from dominating the noise."""
    design: Design

    @property
    def log(self) -> Tensor:
        """The values that the model fits."""
        return (self.cpm + self.pseudocount).log()

    @property
    def effects(self) -> Tensor:
        """Samples by effects."""
        return tensor(self.design.effects)

    def genes(self, which: Tensor | slice) -> "Cohort":
        """Keep some genes."""
        return Cohort(self.cpm[which], self.pseudocount, self.design)


class Noise:
    """Turns samples into independent rows.

    A subject's samples of one condition are averaged. The averages are weighted, and rotated into contrasts
    within subjects and sums over them. Row `i` has the variance `within + load[i] * between`, per gene.
    """

    def __init__(self, design: Design, weights: Tensor) -> None:
        units, weight = design.units, weights.double().numpy()
        average = weight / np.bincount(units, weight)[units]
        # Repeats share their biology, so a unit weighs as one sample.
        root_weight = np.sqrt(np.bincount(units, average * weight))
        rotation, load = (
            sparse.csr_array((root_weight[units] * average, (units, np.arange(len(units))))),
            0 * root_weight,
        )
        # Units are numbered subject by subject.
        n_units = np.unique(design.subjects[np.unique(units, return_index=True)[1]], return_counts=True)[1]
        if n_units.max() > 1:
            blocks = np.split(root_weight, n_units.cumsum()[:-1])
            bases = [sparse.coo_array(np.linalg.qr(block[:, None], "complete").Q.T) for block in blocks]
            rotation = sparse.block_diag(bases) @ rotation
            load[n_units.cumsum() - n_units] = [block @ block for block in blocks]
        self._sparse = rotation.tocsr().astype(np.float32)
        self.rotation, self.load = tensor(rotation.toarray()), tensor(load)
        self.matrix = self.rotate(tensor(design.matrix), 0)

    def rotate(self, values: Tensor, dim: int) -> Tensor:
        """Turn the samples along `dim` into rows, in a time that grows only in proportion to their number."""
        values = values.movedim(dim, 0)
        rows = torch.from_numpy(self._sparse @ values.reshape(len(values), -1).numpy())
        return rows.reshape(len(rows), *values.shape[1:]).movedim(0, dim)

    def coefficients(self, variance: Tensor | None = None) -> Tensor:
        """Return the map from samples to the design's coefficients, given the variance of each row."""
        precision = (1 + self.load if variance is None else variance).rsqrt()[:, None]
        return torch.linalg.pinv(self.matrix * precision) @ (self.rotation * precision)

    def contrast(self, effect: int, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Remove the rest of the design. Returns the map from samples to what is left, and the effect's column there.

        An effect that lies within subjects is judged against the noise within subjects alone.
        """

        def among(rows: Tensor) -> tuple[Tensor, Tensor]:
            scale = variance[rows].rsqrt()[:, None]
            matrix = self.matrix[rows] * scale
            left, singular, _ = torch.linalg.svd(torch.cat([matrix[:, : 1 + effect], matrix[:, 2 + effect :]], 1))
            free = left[:, int((singular > 1e-4 * matrix.norm()).sum()) :].T
            return free @ (self.rotation[rows] * scale), free @ matrix[:, 1 + effect]

        whole, inside = among(self.load >= 0), among(self.load == 0)
        return inside if len(inside[1]) > 1 and inside[1].square().sum() > 0.7 * whole[1].square().sum() else whole

    def variances(self, residuals: Tensor, leverage: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """Return moderated variances (genes by rows), and the degrees of freedom of each row."""

        def estimate(rows: Tensor) -> tuple[Tensor, float]:
            return moderate(residuals[:, rows].square().sum(1), (1 - leverage[:, rows]).sum(1), level)

        inside = self.load == 0
        if min((1 - leverage[:, rows]).sum(1).median() for rows in (inside, ~inside)) < _MIN_STRATUM_DF:
            variance, df = estimate(torch.ones_like(inside))
            return variance[:, None].expand(-1, len(inside)), torch.full((len(inside),), df)
        (within, within_df), (across, across_df) = estimate(inside), estimate(~inside)
        between = (across - within).clamp(min=0) / self.load[~inside].mean()
        return within[:, None] + between[:, None] * self.load, torch.where(inside, within_df, across_df)


def regress(data: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's slope along a direction, and its standard error."""
    length = direction.square().sum()
    slope = data @ direction / length
    return slope, ((data - slope[:, None] * direction).square().sum(1) / (len(direction) - 1) / length).sqrt()


def moderate(squares: Tensor, df: Tensor, level: Tensor) -> tuple[Tensor, float]:
    """Shrink variances towards their trend in expression, as limma does (Smyth 2004). Also returns their df."""
    half = df.clamp(min=0.5).double().numpy() / 2
    raw = (squares.double().numpy() / (2 * half)).clip(min=1e-5)
    logs = np.log(raw) - special.digamma(half) + np.log(half)
    bins = np.array_split(level.argsort(stable=True).numpy(), np.clip(len(raw) // 100, 1, 20))
    trend = np.interp(level.numpy(), [float(level[b].mean()) for b in bins], [logs[b].mean() for b in bins])
    excess = np.var(logs - trend) - special.polygamma(1, half).mean()
    prior = _MAX_PRIOR_DF / 2
    if excess > special.polygamma(1, prior):
        prior = optimize.brentq(lambda h: special.polygamma(1, h) - excess, 1e-3, prior)
    usual = np.exp(trend + special.digamma(prior) - np.log(prior))
    return tensor((prior * usual + half * raw) / (prior + half)), 2 * float(prior + half.mean())
