"""The networks of Davidson et al. (doi:10.1371/journal.pcbi.1012742), and their loss."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar

import torch
from scvi.module.base import BaseModuleClass, LossOutput, auto_move_data
from torch import Tensor, nn

UNKNOWN_CLASS = -1
_LOG_VARIANCE_RANGE = (-12, 6)  # Keeps the exponential finite while the first steps are large.


def perceptron(*widths: int) -> nn.Sequential:
    """Stack linear layers with a ReLU between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def draw(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Draw codes from their normal posterior."""
    return mean + torch.randn_like(mean) * (log_variance / 2).exp()


class MinMax(nn.Module):
    """Maps each gene's CPM to the interval from 0 to 1."""

    low: Tensor
    span: Tensor

    def __init__(self, n_genes: int) -> None:
        super().__init__()
        self.register_buffer("low", torch.zeros(n_genes))
        self.register_buffer("span", torch.ones(n_genes))

    def set_range(self, low: Tensor, high: Tensor) -> None:
        """Map `low` to 0 and `high` to 1."""
        self.low[:] = low
        self.span[:] = torch.where(high > low, high - low, 1)

    def forward(self, cpm: Tensor) -> Tensor:
        """Scale, and clip what lies outside the range."""
        return ((cpm - self.low) / self.span).clamp(0, 1)

    def inverse(self, scaled: Tensor) -> Tensor:
        """Return CPM."""
        return scaled * self.span + self.low


class DenseModule(BaseModuleClass):
    """The paper's VAE: an encoder for each latent space, a predictor of proportions, and one decoder.

    The sample, technology and perturbation spaces each have a classifier for their label; the slack has none. With
    `G` decoded genes, a row's loss is::

        Σ (x - decoder(y, z))²  +  G Σ_space β KL(q(z | x) ‖ N(0, I))  +  G Σ_label α cross-entropy

    where `y` is the known proportions of a pseudobulk, or the predicted ones of a bulk sample.

    A batch holds `X` (CPM of the genes that are read), `target` (CPM of those that are decoded), a class for each
    labelled space, and the `sample_classifier`, which knows the subjects and so is not saved with the module. A
    supervised batch also holds `proportions`, and `noisy`: what the predictor reads in place of `X`.

    To change the networks, the weights or a term, subclass it, and set `_module_cls` in a subclass of
    :class:`~unbraid.BuDDI`.

    Parameters
    ----------
    n_genes, n_types
        The genes that are read, and the cell types.
    n_classes
        For the technology and, if there is one, the perturbation.
    n_hidden, n_latent
        The width of the networks and of each space.
    n_decoded
        The genes that are decoded. By default as many as are read.

    Examples
    --------
    >>> list(ub.buddi.DenseModule(100, 4, {"technology": 2}, n_hidden=32, n_latent=8).encoders)
    ['sample', 'technology', 'slack']
    """

    # The authors' code takes 500 times the mean squared error over genes, and twice the KL divergence. Against the
    # mean squared error, their β of 100 and 0.1 are therefore 0.4 and 0.0004.
    kl_weights: ClassVar[dict[str, float]] = {"sample": 0.4, "technology": 0.4, "perturbation": 0.4, "slack": 0.0004}
    """β, for each space."""
    # Their code multiplies each α but the sample's by 500 too. That one is the largest of their grid, 10,000.
    label_weights: ClassVar[dict[str, float]] = {
        "sample": 20,
        "technology": 100,
        "perturbation": 100,
        "proportions": 100,
    }
    """α, for each label."""

    centre: Tensor
    typical: Tensor

    def __init__(
        self,
        n_genes: int,
        n_types: int,
        n_classes: Mapping[str, int],
        *,
        n_hidden: int,
        n_latent: int,
        n_decoded: int | None = None,
    ) -> None:
        super().__init__()
        n_decoded = n_decoded or n_genes
        self.input_scale = MinMax(n_genes)
        self.output_scale = MinMax(n_decoded)
        self.register_buffer("centre", torch.zeros(n_genes))  # The mean of the scaled training rows.
        self.register_buffer("typical", torch.ones(n_genes))  # The bulk's mean CPM, for a gene that a sample lacks.
        trunk = (n_genes, n_hidden, n_hidden // 2)
        spaces = ("sample", *n_classes, "slack")
        self.encoders = nn.ModuleDict({space: perceptron(*trunk, 2 * n_latent) for space in spaces})
        self.classifiers = nn.ModuleDict({space: perceptron(n_latent, n_hidden, n) for space, n in n_classes.items()})
        self.predictor = perceptron(*trunk, n_types)
        self.decoder = perceptron(n_types + n_latent * len(spaces), n_hidden, n_decoded)

    def _get_inference_input(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {"cpm": tensors["X"], "noisy": tensors.get("noisy")}

    @auto_move_data
    def inference(self, cpm: Tensor, noisy: Tensor | None = None) -> dict[str, Any]:
        """Encode samples, and predict their proportions.

        Parameters
        ----------
        cpm
            Samples by the genes that are read.
        noisy
            Given in a supervised step. Only then does the predictor take a gradient.

        Returns
        -------
        `log_proportions`; and for each space its `posteriors` (mean and log variance) and its `codes`: a draw in
        training, and otherwise the mean.
        """
        scaled = self.input_scale(cpm) - self.centre
        posteriors = {}
        for space, encoder in self.encoders.items():
            mean, log_variance = encoder(scaled).chunk(2, dim=1)
            posteriors[space] = (mean, log_variance.clamp(*_LOG_VARIANCE_RANGE))
        codes = {space: draw(*posterior) if self.training else posterior[0] for space, posterior in posteriors.items()}
        if noisy is None:
            logits = self.predictor(scaled).detach()
        else:
            logits = self.predictor(self.input_scale(noisy) - self.centre)
        return {"posteriors": posteriors, "codes": codes, "log_proportions": logits.log_softmax(1)}

    def _get_generative_input(self, tensors: dict[str, Any], inference_outputs: dict[str, Any]) -> dict[str, Any]:
        proportions = tensors.get("proportions", inference_outputs["log_proportions"].exp())
        return {"proportions": proportions, "codes": inference_outputs["codes"]}

    @auto_move_data
    def generative(self, proportions: Tensor, codes: dict[str, Tensor]) -> dict[str, Tensor]:
        """Decode proportions and a code for each space.

        Returns
        -------
        The `mean` of each decoded gene, from 0 to 1.
        """
        latent = torch.cat([proportions, *(codes[space] for space in self.encoders)], dim=1)
        return {"mean": self.decoder(latent).sigmoid()}

    def loss(
        self, tensors: dict[str, Any], inference_outputs: dict[str, Any], generative_outputs: dict[str, Tensor]
    ) -> LossOutput:
        """Return the weighted sum of the terms, and each of them."""
        reconstruction = self.reconstruction_loss(tensors["target"], generative_outputs["mean"])
        kl = {space: self.kl_loss(*posterior) for space, posterior in inference_outputs["posteriors"].items()}
        classifiers = {"sample": tensors["sample_classifier"], **self.classifiers}
        labels = {
            space: self.label_loss(classifier(inference_outputs["codes"][space]), tensors[space])
            for space, classifier in classifiers.items()
        }
        if "proportions" in tensors:
            labels["proportions"] = self.proportion_loss(inference_outputs["log_proportions"], tensors["proportions"])
        penalty = sum(self.kl_weights[space] * term.mean() for space, term in kl.items())
        supervision = sum(self.label_weights[name] * term for name, term in labels.items())
        n_decoded = tensors["target"].shape[1]
        loss = reconstruction.mean() + n_decoded * (penalty + supervision)
        return LossOutput(loss=loss, reconstruction_loss=reconstruction, kl_local=kl, extra_metrics=labels)

    def reconstruction_loss(self, cpm: Tensor, decoded: Tensor) -> Tensor:
        """Return each row's squared error on the scale from 0 to 1, summed over the genes."""
        return (decoded - self.output_scale(cpm)).square().sum(1)

    def kl_loss(self, mean: Tensor, log_variance: Tensor) -> Tensor:
        """Return each row's KL divergence from a standard normal: `Σ (μ² + σ² - 1 - log σ²) / 2`."""
        return (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2

    def label_loss(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Return a classifier's mean cross-entropy. A row of unknown class adds nothing."""
        return nn.functional.cross_entropy(logits, classes, ignore_index=UNKNOWN_CLASS, reduction="sum") / len(classes)

    def proportion_loss(self, log_predicted: Tensor, known: Tensor) -> Tensor:
        """Return the mean cross-entropy of the predicted proportions, less the entropy of the known ones."""
        return nn.functional.kl_div(log_predicted, known, reduction="batchmean")
