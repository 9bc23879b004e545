"""Compiling loops for the CPU with numba, which needs no compiler on the machine, and joining them to autograd."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import numba
import torch
from numba.extending import register_jitable
from torch import Tensor

# From the gradient of a result to the gradients of what it was computed from.
Backward = Callable[[Tensor], Iterable[Tensor]]

# Sums may be reordered, so that loops vectorise, but NaN must still spread.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}


def can_use_kernels(tensor: Tensor) -> bool:
    """Whether the compiled loops apply: on the CPU, in single precision."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def inline(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel. Unless it is inlined, fresh and cached code can round differently."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function of contiguous arrays on its first call, and keep the result on disk."""
    try:
        return numba.njit(function, cache=True, **_OPTIONS, **options)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(function, **_OPTIONS, **options)


def parallel_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a `prange` loop that takes tensors for its arrays, and runs on as many threads as torch has."""
    compiled = kernel(function, parallel=True)

    @wraps(function)
    def run(*arguments: Any) -> None:
        n_threads, own = torch.get_num_threads(), numba.get_num_threads()
        if torch.get_num_threads() != n_threads:  # On first use, numba resets the OpenMP count that they share.
            torch.set_num_threads(n_threads)
        numba.set_num_threads(min(n_threads, own))
        try:
            compiled(*[item.numpy() if isinstance(item, Tensor) else item for item in arguments])
        finally:
            numba.set_num_threads(own)

    return run


class WrittenOut(torch.autograd.Function):
    """`apply(compute, *sources)`, where `compute()` returns a result and the `Backward` to its `sources`."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], tuple[Tensor, Backward]], *sources: Tensor) -> Tensor:
        """Compute the result."""
        result, ctx.go_back = compute()
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients."""
        return None, *ctx.go_back(gradients[0])
