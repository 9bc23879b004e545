"""The paper's networks, with its dense decoder."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from scvi.module.base import BaseModuleClass, LossOutput, auto_move_data
from torch import Tensor, nn

SLACK = "slack"

_KL_WEIGHT = 100.0
# The authors' code averages squared errors over genes, which makes their 0.1 this much against a sum.
_SLACK_KL_WEIGHT = 2.8
_LABEL_WEIGHT = 1000.0
_PLATFORM_SD = 0.7


def perceptron(*widths: int) -> nn.Sequential:
    """Stack linear layers with a ReLU between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class DenseModule(BaseModuleClass):
    """An encoder and a classifier per source of variation, a slack encoder, a proportion predictor and a decoder.

    A batch holds `X` (CPM of the selected genes), a class per source and, if it is supervised, `proportions`. It also
    holds the sample space's classifier as `codes`: that one knows the subjects, so it is not saved with the module.

    Parameters
    ----------
    n_genes, n_types
        The selected genes, and the cell types.
    n_classes
        For the technology and, if there is one, the perturbation.
    n_hidden, n_latent
        The width of the networks and of each space.

    Examples
    --------
    >>> list(ub.buddi.DenseModule(100, 4, {"technology": 2}, n_hidden=32, n_latent=8).encoders)
    ['sample', 'technology', 'slack']
    """

    low: Tensor
    span: Tensor

    def __init__(
        self, n_genes: int, n_types: int, n_classes: Mapping[str, int], *, n_hidden: int, n_latent: int
    ) -> None:
        super().__init__()
        self.register_buffer("low", torch.zeros(n_genes))
        self.register_buffer("span", torch.ones(n_genes))
        trunk, spaces = (n_genes, n_hidden, n_hidden // 2), ("sample", *n_classes, SLACK)
        self.encoders = nn.ModuleDict({space: perceptron(*trunk, 2 * n_latent) for space in spaces})
        self.classifiers = nn.ModuleDict({space: perceptron(n_latent, n_hidden, n) for space, n in n_classes.items()})
        self.predictor = perceptron(*trunk, n_types)
        self.decoder = perceptron(n_types + n_latent * len(spaces), n_hidden, n_genes)

    def scale(self, cpm: Tensor) -> Tensor:
        """Return the networks' input, on the paper's scale."""
        return ((cpm - self.low) / self.span).clamp(0, 1)

    def _get_inference_input(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {"cpm": tensors["X"], "supervised": "proportions" in tensors}

    @auto_move_data
    def inference(self, cpm: Tensor, supervised: bool = False) -> dict[str, Tensor]:
        """Return each space's code (a draw in training, else the mean) and KL term, and the predicted proportions."""
        scaled, outputs = self.scale(cpm), {}
        for space, encoder in self.encoders.items():
            mean, log_variance = encoder(scaled).chunk(2, dim=1)
            log_variance = log_variance.clamp(-12, 6)
            outputs[space] = mean + torch.randn_like(mean) * (log_variance / 2).exp() if self.training else mean
            outputs[f"kl_{space}"] = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        if self.training and supervised:
            # Real bulk comes from another platform, so the predictor learns to bear one.
            scaled = self.scale(cpm * (_PLATFORM_SD * torch.randn_like(cpm)).exp())
        with torch.set_grad_enabled(supervised and torch.is_grad_enabled()):
            outputs["log_proportions"] = self.predictor(scaled).log_softmax(1)
        return outputs

    def _get_generative_input(self, tensors: dict[str, Tensor], inference_outputs: dict[str, Tensor]) -> dict[str, Any]:
        proportions = tensors.get("proportions", inference_outputs["log_proportions"].exp())
        return {"proportions": proportions, "codes": inference_outputs}

    @auto_move_data
    def generative(self, proportions: Tensor, codes: dict[str, Tensor]) -> dict[str, Tensor]:
        """Decode the selected genes, on the paper's scale."""
        return {"mean": self.decoder(torch.cat([proportions, *(codes[space] for space in self.encoders)], 1)).sigmoid()}

    def loss(
        self, tensors: dict[str, Any], inference_outputs: dict[str, Tensor], generative_outputs: dict[str, Tensor]
    ) -> LossOutput:
        """Return the reconstruction, the weighted KL terms, and a cross-entropy for each known label."""
        reconstruction = (generative_outputs["mean"] - self.scale(tensors["X"])).square().sum(1)
        kl = {space: inference_outputs[f"kl_{space}"] for space in self.encoders}
        labels = {
            space: nn.functional.cross_entropy(
                classifier(inference_outputs[space]), tensors[space], ignore_index=-1, reduction="none"
            ).mean()
            for space, classifier in {"sample": tensors["codes"], **self.classifiers}.items()
        }
        if "proportions" in tensors:
            labels["proportions"] = nn.functional.kl_div(
                inference_outputs["log_proportions"], tensors["proportions"], reduction="batchmean"
            )
        penalty = sum(term * (_SLACK_KL_WEIGHT if space == SLACK else _KL_WEIGHT) for space, term in kl.items())
        loss = (reconstruction + penalty).mean() + _LABEL_WEIGHT * sum(labels.values())
        return LossOutput(loss=loss, reconstruction_loss=reconstruction, kl_local=kl, extra_metrics=labels)
