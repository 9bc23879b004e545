"""The narrow layers in training on the CPU, each with its gradient written out.

Arrays are float32, features x cells, so that inner loops run along the cells. Each function returns its
result, and a function that takes the result's gradient back to the input's.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor, nn

from unbraid._core._arithmetic import product, row_products
from unbraid._core._compiled import kernel
from unbraid.strastive._inputs import dropout_mask

Back = Callable[[np.ndarray], np.ndarray]
Gradients = dict[Tensor, Tensor]


def run(layer: Any, x: np.ndarray, gradients: Gradients) -> tuple[np.ndarray, Back]:
    """Run a layer, or a list of them, as torch does. Going back puts their parameters' gradients in `gradients`."""
    if isinstance(layer, list | nn.Sequential):
        backs = []
        for each in layer:
            x, back = run(each, x, gradients)
            backs.append(back)
        return x, lambda d: reduce(lambda d, back: back(d), reversed(backs), d)
    if isinstance(layer, nn.Linear | nn.BatchNorm1d):
        return _run_weighted(layer, x, gradients)
    if isinstance(layer, nn.Dropout):
        slope = dropout_mask(torch.from_numpy(x), x.shape, layer.p).numpy()
    elif isinstance(layer, nn.ReLU | nn.LeakyReLU):
        slope = _slopes(x, float(vars(layer).get("negative_slope", 0)))
    else:
        raise TypeError(f"The compiled step has no {type(layer).__name__}.")
    return x * slope, lambda d: d * slope


def _run_weighted(layer: Any, x: np.ndarray, gradients: Gradients) -> tuple[np.ndarray, Back]:
    parameters = layer.weight, layer.bias
    weight, bias = (parameter.numpy() for parameter in parameters)
    if isinstance(layer, nn.Linear):
        y, saved, go_back = _linear(x, weight, bias), (x, weight), _linear_back
    else:
        layer.num_batches_tracked.numpy()[...] += 1
        statistics = layer.running_mean.numpy(), layer.running_var.numpy(), layer.momentum, layer.eps
        (y, saved), go_back = _norm(x, weight, bias, *statistics), _norm_back

    def back(d_y: np.ndarray) -> np.ndarray:
        d_x, *own = go_back(d_y, *saved)
        gradients.update(zip(parameters, map(torch.from_numpy, own), strict=True))
        return d_x

    return y, back


def _linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    y = product(weight.T.copy(), x)
    y += bias[:, None]
    return y


def _linear_back(d_y: np.ndarray, x: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, ...]:
    return product(weight, d_y), row_products(d_y, x), d_y.sum(axis=1)


@kernel
def _slopes(x: Any, leak: float) -> Any:
    slope = np.empty(x.shape, f32)
    for h in range(len(x)):
        for i in range(x.shape[1]):
            slope[h, i] = f32(1) if x[h, i] > 0 else f32(leak)
    return slope


@kernel
def _norm(x: Any, gain: Any, shift: Any, running_mean: Any, running_var: Any, momentum: float, epsilon: float) -> Any:
    n, y, standard, scale = x.shape[1], np.empty(x.shape, f32), np.empty(x.shape, f32), np.empty(len(x), f32)
    for h in range(len(x)):
        mean, squares = f32(0), f32(0)
        for i in range(n):
            mean += x[h, i] / f32(n)
        for i in range(n):
            squares += (x[h, i] - mean) * (x[h, i] - mean)
        running_mean[h] += momentum * (mean - running_mean[h])
        running_var[h] += momentum * (squares / (n - 1) - running_var[h])
        inverse = f32(1 / np.sqrt(squares / n + epsilon))
        for i in range(n):
            standard[h, i] = (x[h, i] - mean) * inverse
            y[h, i] = standard[h, i] * gain[h] + shift[h]
        scale[h] = inverse * gain[h]
    return y, (standard, scale)


@kernel
def _norm_back(d_y: Any, standard: Any, scale: Any) -> Any:
    n, d_x, d_gain, d_shift = d_y.shape[1], np.empty(d_y.shape, f32), np.empty(len(d_y), f32), np.empty(len(d_y), f32)
    for h in range(len(d_y)):
        along, total = f32(0), f32(0)
        for i in range(n):
            along, total = along + d_y[h, i] * standard[h, i], total + d_y[h, i]
        for i in range(n):
            d_x[h, i] = (d_y[h, i] - (total + along * standard[h, i]) / f32(n)) * scale[h]
        d_gain[h], d_shift[h] = along, total
    return d_x, d_gain, d_shift
