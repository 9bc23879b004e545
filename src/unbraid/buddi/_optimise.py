"""The one optimiser of the refinement."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor], steps: int) -> None:
    """Minimise `loss` over `parameters`, in place, by L-BFGS."""
    optimiser = torch.optim.LBFGS(
        [p.requires_grad_() for p in parameters], max_iter=steps, history_size=15, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimiser.zero_grad()
        value = loss()
        value.backward()
        return value

    optimiser.step(closure)
    for parameter in parameters:
        parameter.requires_grad_(False)
