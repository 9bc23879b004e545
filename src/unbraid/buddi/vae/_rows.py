"""What the VAE takes from a study's expression: its genes, their ranges, and the noise that it must bear."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unbraid.buddi.data._study import Study, tensor
from unbraid.buddi.vae._classes import condition_classes
from unbraid.pp._genes import is_technical

_BLOCK_ROWS = 256
_EXPRESSED_CPM = 1
_PLATFORM_SD = 0.7
"""In natural logs: a typical gene differs twofold between bulk and single-cell protocols."""
_RESPONSE_SDS = 3
"""Noise that is drawn gene by gene averages out, and a response does not. So the noise must be the larger."""
_PSEUDOCOUNT_CPM = 5


class Summary(NamedTuple):
    """Each gene's CPM over some rows."""

    low: Tensor
    high: Tensor
    mean: Tensor


def cpm(study: Study, rows: np.ndarray, genes: np.ndarray) -> Tensor:
    """Return `rows` by `genes`, with each row scaled to a million over those genes."""
    return 1e6 * nn.functional.normalize(tensor(study.expression[rows].take(genes, axis=1)), p=1)


def cpm_blocks(study: Study, rows: np.ndarray, genes: np.ndarray) -> Iterator[Tensor]:
    """Yield the same a few rows at a time, so that a large study is never copied whole."""
    for start in range(0, len(rows), _BLOCK_ROWS):
        yield cpm(study, rows[start : start + _BLOCK_ROWS], genes)


def summarise(study: Study, rows: np.ndarray, genes: np.ndarray) -> Summary:
    """Return each gene's lowest, highest and mean CPM in `rows`."""
    parts = [torch.stack([block.amin(0), block.amax(0), block.sum(0)]) for block in cpm_blocks(study, rows, genes)]
    lows, highs, sums = torch.stack(parts, dim=1)
    return Summary(lows.amin(0), highs.amax(0), sums.sum(0) / len(rows))


def genes_to_decode(study: Study) -> np.ndarray:
    """Return the numbers of the selected genes, and of all others that the reference measured and the bulk expresses.

    Technical genes, such as the ribosomal ones, are left out: they follow the protocol, and would move the totals.
    """
    genes = study.metadata.genes
    level = summarise(study, np.flatnonzero(study.is_bulk), np.arange(len(genes))).mean.numpy()
    expressed = genes["measured"].to_numpy() & (level > _EXPRESSED_CPM) & ~is_technical(genes)
    return np.flatnonzero(expressed | genes["selected"].to_numpy())


def predictor_noise(study: Study, genes: np.ndarray) -> Tensor:
    """Return the SD of the lognormal noise under which the predictor learns each gene.

    The predictor only ever learns from pseudobulks. The noise stands for what sets the bulk apart from them: another
    platform, and a response. A gene that differs between the bulk's conditions gets more, and so is relied on less.
    """
    classes = condition_classes(study)
    groups = [np.flatnonzero(study.is_bulk & (classes == number)) for number in range(classes.max() + 1)]
    means = [summarise(study, rows, genes).mean for rows in groups if len(rows)]
    if len(means) < 2:
        return torch.full((len(genes),), _PLATFORM_SD)
    logs = (torch.stack(means) + _PSEUDOCOUNT_CPM).log()
    changes = logs - logs.mean(0)
    changes = changes - changes.median(1, keepdim=True).values
    largest = changes.amax(0) - changes.amin(0)
    return (_PLATFORM_SD**2 + (_RESPONSE_SDS * largest) ** 2).sqrt()
