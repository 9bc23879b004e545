"""Choosing where a model runs, without asking a job scheduler or starting a GPU that is not needed."""

import warnings

import torch

from unbraid._runtime._checks import InputError

Devices = int | list[int] | str

_USE_CPU = "Use `--accelerator cpu`, or `accelerator='cpu'` in Python."


def choose_accelerator(accelerator: str = "auto", module: object = None) -> str:
    """Return Lightning's name of the accelerator. "auto" is CUDA if it starts, and otherwise the CPU.

    Apple's GPU has no float64, so a `module` whose attribute `needs_float64` is true gets the CPU in its place.
    """
    name = _available(accelerator)
    if name == "mps" and getattr(module, "needs_float64", False):
        warnings.warn("This model needs double precision, which Apple's GPU lacks, so the CPU is used.", stacklevel=1)
        return "cpu"
    return name


def _available(accelerator: str) -> str:
    if accelerator == "mps" and not torch.backends.mps.is_available():
        raise InputError(f"Apple's GPU (mps) is not available here. {_USE_CPU}")
    if accelerator not in ("auto", "gpu", "cuda"):
        return accelerator
    fault = "torch finds none"
    # The count comes from the driver's list, and includes devices that CUDA cannot start.
    if torch.cuda.device_count():
        try:
            torch.cuda.init()
            return "cuda"
        except (RuntimeError, AssertionError) as error:
            fault = str(error).strip().rstrip(".")
        if accelerator == "auto":
            warnings.warn(f"The GPU cannot be started, so the CPU is used: {fault}.", stacklevel=1)
    if accelerator == "auto":
        return "cpu"
    if accelerator == "gpu" and torch.backends.mps.is_available():
        return "mps"
    raise InputError(f"No GPU can be used: {fault}. {_USE_CPU}")


def choose_device(accelerator: str = "auto", device: int | str = "auto", module: object = None) -> torch.device:
    """Return one device for `module`. `device` is its index."""
    name = choose_accelerator(accelerator, module)
    return torch.device("cpu") if name == "cpu" else torch.device(name, 0 if device == "auto" else int(device))
