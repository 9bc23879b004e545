"""BuDDI's networks."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from scvi.module.base import BaseModuleClass, LossOutput, auto_move_data
from torch import Tensor, nn

from unbraid.buddi._decoders import MixtureDecoder, perceptron

Decoder = Literal["mixture", "dense"]
SLACK = "slack"

_KL_WEIGHT = 100.0
_SLACK_KL_WEIGHT = 0.1
# The authors' code averages squared errors over genes, which makes their 0.1 this much against a sum.
_DENSE_SLACK_KL_WEIGHT = 2.8
_LABEL_WEIGHT = 1000.0
_PLATFORM_SD = 0.7
_TAIL_DF = 4


class BuDDIModule(BaseModuleClass):
    """An encoder and a classifier per source of variation, a slack encoder, a proportion predictor and a decoder.

    A batch holds `X` (CPM of the selected genes), `effects`, a class per source, and, if it is supervised,
    `proportions`.

    Parameters
    ----------
    selected
        Flags the genes that the networks read.
    cell_sizes
        RNA per cell, for each type.
    n_classes
        For each source of variation.
    class_effects
        The perturbation's classes by effects.
    """

    selected: Tensor
    sizes: Tensor
    class_effects: Tensor
    low: Tensor
    span: Tensor

    def __init__(
        self,
        selected: Tensor,
        cell_sizes: Tensor,
        n_classes: Mapping[str, int],
        class_effects: Tensor,
        *,
        decoder: Decoder,
        n_hidden: int,
        n_latent: int,
    ) -> None:
        super().__init__()
        n_input, n_types = int(selected.sum()), len(cell_sizes)
        self.is_mixture = decoder == "mixture"
        self.register_buffer("selected", selected.nonzero()[:, 0])
        self.register_buffer("sizes", cell_sizes / cell_sizes.mean())
        self.register_buffer("class_effects", class_effects)
        self.register_buffer("low", torch.zeros(n_input))
        self.register_buffer("span", torch.ones(n_input))
        trunk = (n_input, n_hidden, n_hidden // 2)
        self.encoders = nn.ModuleDict({space: perceptron(*trunk, 2 * n_latent) for space in (*n_classes, SLACK)})
        self.classifiers = nn.ModuleDict({space: perceptron(n_latent, n_hidden, n) for space, n in n_classes.items()})
        self.predictor = perceptron(*trunk, n_types)
        self.decoder: Any = (
            MixtureDecoder(len(selected), n_types, class_effects.shape[1], 2 * n_latent)
            if self.is_mixture
            else perceptron(n_types + n_latent * len(self.encoders), n_hidden, n_input)
        )

    def scale(self, cpm: Tensor) -> Tensor:
        """Return the networks' input: standardised logs for the mixture decoder, the paper's scaling for the dense."""
        scaled = ((cpm.log1p() if self.is_mixture else cpm) - self.low) / self.span
        return scaled if self.is_mixture else scaled.clamp(0, 1)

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
        for space, classifier in self.classifiers.items():
            outputs[f"logits_{space}"] = classifier(outputs[space])
        if self.training and supervised:
            # Real bulk comes from another platform, so the predictor learns to bear one.
            scaled = self.scale(cpm * (_PLATFORM_SD * torch.randn_like(cpm)).exp())
        with torch.set_grad_enabled(supervised and torch.is_grad_enabled()):
            outputs["log_proportions"] = self.predictor(scaled).log_softmax(1)
        return outputs

    def _get_generative_input(self, tensors: dict[str, Tensor], inference_outputs: dict[str, Tensor]) -> dict[str, Any]:
        proportions = tensors.get("proportions", inference_outputs["log_proportions"].exp())
        return {"proportions": proportions, "codes": inference_outputs, "design": tensors["effects"]}

    @auto_move_data
    def generative(self, proportions: Tensor, codes: dict[str, Tensor], design: Tensor) -> dict[str, Tensor]:
        """Decode the selected genes: as CPM with the mixture decoder, on the paper's scale with the dense one."""
        if not self.is_mixture:
            return {"mean": self.decode_dense(proportions, codes)}
        shares, effects = self.rna_shares(proportions)[:, None], self.class_effects[:1]
        if "perturbation" in self.classifiers:
            shares, effects = shares * codes["logits_perturbation"].softmax(1)[..., None], self.class_effects
        bulk = 1 - codes["logits_technology"].softmax(1)[:, 0]
        # Samples nest within conditions, so offsets that followed the design would absorb the response.
        basis = torch.column_stack([torch.ones_like(bulk), design.nan_to_num()])
        offsets = torch.cat([codes["sample"], codes[SLACK]], 1)
        offsets = offsets - basis @ (torch.linalg.pinv(basis) @ offsets)
        mean = self.decoder(shares, effects, bulk, offsets, self.selected)
        return {"mean": 1e6 * nn.functional.normalize(mean, p=1)}

    def decode_dense(self, proportions: Tensor, codes: Mapping[str, Tensor]) -> Tensor:
        """Run the paper's decoder."""
        return self.decoder(torch.cat([proportions, *(codes[space] for space in self.encoders)], 1)).sigmoid()

    def rna_shares(self, proportions: Tensor) -> Tensor:
        """Turn shares of cells of the reference's types into shares of RNA, with none for the unknown."""
        return nn.functional.pad(nn.functional.normalize(proportions * self.sizes, p=1), (0, 1))

    def loss(
        self, tensors: dict[str, Tensor], inference_outputs: dict[str, Tensor], generative_outputs: dict[str, Tensor]
    ) -> LossOutput:
        """Return the reconstruction, the weighted KL terms, and a cross-entropy for each known label."""
        reconstruction = self._reconstruction(tensors["X"], generative_outputs["mean"])
        kl = {space: inference_outputs[f"kl_{space}"] for space in self.encoders}
        labels = {
            space: nn.functional.cross_entropy(
                inference_outputs[f"logits_{space}"], tensors[space], ignore_index=-1, reduction="none"
            ).mean()
            for space in self.classifiers
        }
        if "proportions" in tensors:
            labels["proportions"] = nn.functional.kl_div(
                inference_outputs["log_proportions"], tensors["proportions"], reduction="batchmean"
            )
        slack_weight = _SLACK_KL_WEIGHT if self.is_mixture else _DENSE_SLACK_KL_WEIGHT
        penalty = sum(term * (slack_weight if space == SLACK else _KL_WEIGHT) for space, term in kl.items())
        loss = (reconstruction + penalty).mean() + _LABEL_WEIGHT * sum(labels.values())
        return LossOutput(loss=loss, reconstruction_loss=reconstruction, kl_local=kl, extra_metrics=labels)

    def _reconstruction(self, cpm: Tensor, mean: Tensor) -> Tensor:
        if not self.is_mixture:
            return (mean - self.scale(cpm)).square().sum(1)
        log_noise = self.decoder.log_noise[self.selected]
        squares = ((cpm.log1p() - mean.log1p()) * (-log_noise).exp()).square()
        return ((_TAIL_DF + 1) / 2 * torch.log1p(squares / _TAIL_DF) + log_noise).sum(1)
