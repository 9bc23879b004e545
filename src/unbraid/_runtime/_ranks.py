"""Sharing a run's rows among the processes of DDP. With one process, each function changes nothing."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

Rows = TypeVar("Rows", np.ndarray, Tensor)


def world_size() -> int:
    """Return the number of processes that train together."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def shared_rng() -> np.random.Generator:
    """Return a generator that is the same in every process, seeded from torch. Every process must call it."""
    seed = [int(torch.randint(2**62, ()))]
    if world_size() > 1:
        distributed.broadcast_object_list(seed)
    return np.random.default_rng(seed)


def own_share(rows: Rows) -> Rows:
    """Return this process's stretch of `rows`. All are equally long, so a few rows at the end may go unused."""
    if world_size() == 1:
        return rows
    size, rank = len(rows) // world_size(), distributed.get_rank()
    return rows[rank * size : (rank + 1) * size]


def gather_rows(rows: Tensor) -> Tensor:
    """Stack the equally shaped `rows` of every process, for a loss on the whole minibatch.

    Every process computes that loss, but can pass its gradient only to its own rows. DDP then averages
    where a sum is due, so that gradient is multiplied by the number of processes.
    """
    if (n := world_size()) == 1:
        return rows
    parts = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(n)]
    distributed.all_gather(parts, rows.detach().contiguous())
    parts[distributed.get_rank()] = rows.detach() + n * (rows - rows.detach())
    return torch.cat(parts)
