"""A training step on the CPU without autograd, which spends longer on starting its small operations than on them.

It gives the values and gradients of `StrastivePlan`'s own step from the same random draws, as a test checks.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unbraid._core._compiled import Backward, WrittenOut, can_use_kernels
from unbraid._core._ranks import gather_rows, own_share, world_size
from unbraid.strastive._independence_kernels import penalty
from unbraid.strastive._inputs import Inputs
from unbraid.strastive._module import SPACES, Batch, StrastiveModule
from unbraid.strastive._small_layers import Gradients, run

# The compiled dHSIC runs on one thread and grows with the square of the batch, so large batches are left to torch.
MAX_CELLS = 512


class CompiledStep:
    """The step of a module without graphs, under the scaled objective.

    Parameters
    ----------
    module
        The networks.
    pairs
        The dHSIC terms, as in `dependence`.
    weights
        Those of the dHSIC terms, and then of the heads.
    """

    def __init__(self, module: StrastiveModule, pairs: list[tuple[int, int]], weights: list[float]) -> None:
        self.module, self.parameters = module, list(module.parameters())
        self.pairs, self.weights = np.array(pairs), np.array(weights, float)
        self.hsic_weights, self.head_weights = np.split(self.weights, [len(pairs)])
        self.layers = list(module.modules())

    def applies_to(self, batch: Batch) -> bool:
        """Whether the batch suits this step, and no callback has frozen, hooked or reconfigured a layer."""
        if not (can_use_kernels(self.parameters[0]) and 1 < len(batch["batch"]) <= MAX_CELLS / world_size()):
            return False
        return not any(
            not layer.training
            or layer._forward_pre_hooks
            or layer._forward_hooks
            or vars(layer).get("momentum", 0) is None
            for layer in self.layers
        )

    def __call__(self, batch: Batch, kl_weight: float) -> tuple[Tensor, Tensor]:
        """Return the loss, and its terms: reconstruction, each space's KL divergence, the dHSIC terms, the heads."""
        with torch.no_grad():
            terms, back = self._forward(batch, kl_weight)
        loss = terms[0] + kl_weight * (terms[1] + terms[2]) + self.weights @ terms[3:]
        attached = WrittenOut.apply(lambda: (torch.tensor(loss, dtype=torch.float32), back), *self.parameters)
        return attached, torch.from_numpy(terms)

    def _forward(self, batch: Batch, kl_weight: float) -> tuple[np.ndarray, Backward]:
        module, gradients = self.module, Gradients()
        inputs = module.normaliser(batch["counts"])
        encoded = [self._encode(inputs, space, gradients) for space in SPACES]
        means, samples, kls, encoder_backs = zip(*encoded, strict=True)
        hidden, decoder_back = run(module.decoder, np.vstack([*samples, batch["batch"].numpy().T.copy()]), gradients)
        log_likelihood, output_back = module.output.fused(batch["counts"], torch.from_numpy(hidden.T), inputs.library)
        labels = [batch[f"label_{i}"] for i in range(len(module.covariates))]
        dependence, d_means = self._dependence(means, labels)
        heads, head_backs = [], []
        for covariate, head, label in zip(module.covariates, module.heads, labels, strict=True):
            space = SPACES.index(covariate.space)
            output, head_back = run(head, samples[space], gradients)
            value, d_output = _head_loss(output, label.numpy().T, categorical=bool(covariate.levels))
            heads.append(value)
            head_backs.append((space, head_back, d_output))

        def back(upstream: Tensor) -> Iterator[Tensor]:
            factor, (d_hidden, *d_output_layers) = upstream.item(), output_back(-upstream)
            gradients.update(zip(module.output.parameters(), d_output_layers, strict=True))
            d_input, split = decoder_back(d_hidden.numpy().T.copy()), len(samples[0])
            d_samples = [d_input[:split], d_input[split : split + len(samples[1])]]
            for (space, head_back, d_output), weight in zip(head_backs, self.head_weights, strict=True):
                d_samples[space] += head_back(d_output * float(factor * weight))
            for encoder_back, d_mean, d_sample in zip(encoder_backs, d_means, d_samples, strict=True):
                encoder_back(d_mean * factor, d_sample, factor * kl_weight)
            # Autograd copies a gradient that anything else still holds.
            return map(gradients.pop, self.parameters)

        return np.array([-log_likelihood.item(), *kls, *dependence, *heads], np.float32), back

    def _encode(
        self, inputs: Inputs, space: str, gradients: Gradients
    ) -> tuple[np.ndarray, np.ndarray, float, Callable[[np.ndarray, np.ndarray, float], None]]:
        """Return the posterior means, a sample, the mean KL divergence, and the way back from those three."""
        encoder: Any = self.module.encoders[space]
        genes, *layers = encoder
        hidden, genes_back = genes.with_gradient(inputs)
        moments, layers_back = run(layers, hidden.numpy().T.copy(), gradients)
        n_latent, n = len(moments) // 2, moments.shape[1]
        mean, log_variance = moments[:n_latent], moments[n_latent:]
        deviation = np.exp(log_variance / 2)
        noise, excess = deviation * torch.randn(n, n_latent).numpy().T, deviation * deviation - 1

        def back(d_mean: np.ndarray, d_sample: np.ndarray, d_kl: float) -> None:
            d_moments = np.vstack([d_mean + d_sample + d_kl / n * mean, (d_sample * noise + d_kl / n * excess) / 2])
            (gradients[genes.weight],) = genes_back(torch.from_numpy(layers_back(d_moments).T))

        return mean, mean + noise, (mean * mean + excess - log_variance).sum() / (2 * n), back

    def _dependence(self, means: tuple[np.ndarray, ...], labels: list[Tensor]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the dHSIC terms over the cells of every process, and their weighted sum's gradients for our own."""
        parts = [*means, *(label.numpy().T for label in labels)]
        points = gather_rows(torch.from_numpy(np.vstack(parts).T)).numpy().T
        bounds = np.cumsum([0, *map(len, parts)])
        values, *d_means = penalty(np.ascontiguousarray(points), bounds, self.pairs, self.hsic_weights)
        # DDP averages the processes' gradients where a sum is due.
        return values, [own_share(d_mean.T).T * world_size() for d_mean in d_means]


def _head_loss(output: np.ndarray, label: np.ndarray, *, categorical: bool) -> tuple[float, np.ndarray]:
    """Return the mean cross-entropy or squared error of the cells with a label, and its gradient."""
    known = ~np.isnan(label[0])
    label, weight = np.where(known, label, 0), known.astype(np.float32) / max(int(known.sum()), 1)
    if not categorical:
        return (np.square(output - label) * weight).sum(), 2 * weight * (output - label)
    shifted = output - output.max(axis=0)
    log_probability = shifted - np.log(np.exp(shifted).sum(axis=0))
    return -(label * log_probability * weight).sum(), weight * (np.exp(log_probability) - label)
