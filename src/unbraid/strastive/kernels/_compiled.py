"""Compiling loops for the CPU with numba, which needs no compiler on the machine, and joining them to autograd."""

import threading
import zlib
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba.extending import register_jitable
from torch import Tensor

# From the gradient of a result to the gradients of what it was computed from.
Backward = Callable[[Tensor], Iterable[Tensor]]

# Sums may be reordered, so that loops vectorise, but NaN must still spread.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}
_SHARED_CODE = zlib.crc32(Path(__file__).read_bytes() + Path(__file__).with_name("_arithmetic.py").read_bytes())
# numba's own thread pool, which it falls back on, aborts if two Python threads use it.
_ONE_AT_A_TIME = threading.Lock()
# torch's `@` goes to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN takes half the time there.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _HAS_ONEDNN else None


def can_use_kernels(tensor: Tensor) -> bool:
    """Whether the compiled loops apply: on the CPU, in single precision."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply two matrices for which `can_use_kernels` holds, outside autograd."""
    return _ONEDNN_LINEAR(a.contiguous(), b.T, None, "none", [], "") if _ONEDNN_LINEAR else a @ b


def inline(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel. Unless it is inlined, fresh and cached code can round differently."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any], *, parallel: bool = False) -> Any:
    """Compile a function of contiguous arrays on its first call, and keep the result on disk."""
    # numba's cache looks only at the function's name and its own file, so the name must carry the rest.
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{_SHARED_CODE}{'_parallel' * parallel}"
    try:
        return numba.njit(named, cache=True, parallel=parallel, **_OPTIONS)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(named, parallel=parallel, **_OPTIONS)


def parallel_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a `prange` loop that takes tensors for its arrays, and runs on as many threads as torch has."""
    serial, parallel = kernel(function), kernel(function, parallel=True)

    @wraps(function)
    def run(*arguments: Any) -> None:
        arrays = [item.numpy() if isinstance(item, Tensor) else item for item in arguments]
        if (n_threads := torch.get_num_threads()) == 1:
            return serial(*arrays)  # Without OpenMP, the process can be forked.
        with _ONE_AT_A_TIME:
            own = numba.get_num_threads()
            if torch.get_num_threads() != n_threads:  # On first use, numba resets the OpenMP count that they share.
                torch.set_num_threads(n_threads)
            if own <= n_threads:
                return parallel(*arrays)
            numba.set_num_threads(n_threads)
            try:
                return parallel(*arrays)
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
