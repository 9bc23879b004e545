"""The networks of StrastiveVI: two encoders, a head per covariate, and one decoder."""

from typing import Any

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn
from torch.distributions import Gamma

from unbraid._core._likelihoods import CountDecoder, Likelihood
from unbraid._core._sparse import SparseRows
from unbraid.strastive._covariates import Covariate, Space
from unbraid.strastive._independence import squared_distances
from unbraid.strastive._inputs import Dropout, GeneLayer, Inputs, Normaliser

Batch = dict[str, Any]
SPACES: tuple[Space, Space] = ("target", "background")
LEAK_FOR_NUMBERS = 0.7


class GraphHead(nn.Module):
    """Picks a cell's neighbour out of the batch by distance in the latent space (InfoNCE)."""

    def __init__(self) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.tensor(-1.0))

    def forward(self, cells: Tensor, neighbours: Tensor, groups: Tensor) -> Tensor:
        """Mean cross-entropy. Only neighbours of one group compete, so the group itself gives no clue."""
        logits = -self.log_sharpness.exp() * squared_distances(cells, neighbours)
        logits = logits.masked_fill(groups != groups.T, -torch.inf)
        return -logits.log_softmax(dim=1).diagonal().sum() / max(len(cells), 1)


class StrastiveModule(BaseModuleClass):
    """A variational autoencoder with a target space (u in the paper) and a background space (z).

    Parameters
    ----------
    block_sizes
        The number of genes and then, if there are any, of antibodies.
    n_batches
        Technical batches. Only the decoder sees them, so that cells of a new batch can be encoded.
    covariates
        What the heads predict.
    n_hidden, n_target_latent, n_background_latent, dropout_rate, gene_dropout_rates, gene_likelihood
        As in :class:`~unbraid.StrastiveVI`.
    """

    def __init__(
        self,
        block_sizes: list[int],
        n_batches: int,
        covariates: list[Covariate],
        *,
        n_hidden: int,
        n_target_latent: int,
        n_background_latent: int,
        dropout_rate: float,
        gene_dropout_rates: tuple[float, float],
        gene_likelihood: Likelihood,
    ) -> None:
        super().__init__()
        n_features = sum(block_sizes)
        n_latent = {"target": n_target_latent, "background": n_background_latent}
        self.covariates = covariates
        # A cell says little about a number such as age, and a strongly nonlinear encoder memorises cells instead.
        has_number = any(c.space == "target" and c.kind == "continuous" for c in covariates)
        leak = {"target": LEAK_FOR_NUMBERS * has_number, "background": 0.0}
        self.normaliser = Normaliser(block_sizes)
        self.encoders = nn.ModuleDict(
            {
                space: nn.Sequential(
                    GeneLayer(n_features, n_hidden, rate),
                    nn.BatchNorm1d(n_hidden),
                    nn.LeakyReLU(leak[space]),
                    Dropout(dropout_rate),
                    nn.Linear(n_hidden, 2 * n),
                )
                for (space, n), rate in zip(n_latent.items(), gene_dropout_rates, strict=True)
            }
        )
        self.heads = nn.ModuleList(
            self._head(covariate, n_latent[covariate.space], n_hidden) for covariate in covariates
        )
        self.decoder = nn.Sequential(
            nn.Linear(sum(n_latent.values()) + n_batches, n_hidden), nn.BatchNorm1d(n_hidden), nn.ReLU()
        )
        self.output = CountDecoder(n_hidden, block_sizes, gene_likelihood)

    @staticmethod
    def _head(covariate: Covariate, n_latent: int, n_hidden: int) -> nn.Module:
        if covariate.kind == "graph":
            return GraphHead()
        if covariate.space == "target":
            return nn.Linear(n_latent, covariate.width)
        return nn.Sequential(nn.Linear(n_latent, n_hidden), nn.ReLU(), nn.Linear(n_hidden, covariate.width))

    @torch.no_grad()
    def start_from(self, chunks: list[SparseRows]) -> None:
        """Fit the input's scaling to training cells, and start the decoder at their mean profile."""
        self.normaliser.fit(chunks)
        self.output.share_logits.bias.copy_(self.normaliser.share.log())
        if self.output.dropout_logits is not None:
            self.output.dropout_logits.bias.fill_(-3.0)

    def encode(self, inputs: Inputs | Tensor, space: Space) -> Tensor:
        """Posterior means of normalised inputs."""
        return self.encoders[space](inputs).chunk(2, dim=1)[0]

    def _get_inference_input(self, tensors: Batch, **kwargs: Any) -> Batch:
        return {"counts": tensors["counts"]}

    def inference(self, counts: SparseRows) -> dict[str, Tensor]:
        """Encode sparse counts: a sample of each space, its mean and log variance, and the library sizes."""
        inputs = self.normaliser(counts)
        outputs = {"library": inputs.library}
        for space in SPACES:
            mean, log_variance = self.encoders[space](inputs).chunk(2, dim=1)
            sample = mean + torch.randn_like(mean) * (log_variance / 2).exp()
            outputs |= {space: sample, f"{space}_mean": mean, f"{space}_log_variance": log_variance}
        return outputs

    def _get_generative_input(
        self, tensors: Batch, inference_outputs: dict[str, Tensor], **kwargs: Any
    ) -> dict[str, Tensor]:
        return {key: inference_outputs[key] for key in (*SPACES, "library")} | {"batch": tensors["batch"]}

    def generative(self, target: Tensor, background: Tensor, batch: Tensor, library: Tensor) -> dict[str, Tensor]:
        """Decode as far as the last `hidden` layer. `output` takes it from there, fused with the likelihood."""
        return {"hidden": self.decoder(torch.cat([target, background, batch], dim=1)), "library": library}

    def loss(
        self,
        tensors: Batch,
        inference_outputs: dict[str, Tensor],
        generative_outputs: dict[str, Tensor],
        kl_weight: float = 1.0,
    ) -> LossOutput:
        """Return the negative ELBO as `loss`, and each head's unweighted loss in `extra_metrics`.

        The likelihood is summed over cells as it is computed, so each cell's `reconstruction_loss` is the batch's mean.
        """
        reconstruction = -self.output.log_likelihood(tensors["counts"], **generative_outputs)
        kl = {}
        for space in SPACES:
            mean, log_variance = inference_outputs[f"{space}_mean"], inference_outputs[f"{space}_log_variance"]
            kl[f"kl_{space}"] = (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2
        heads = {
            f"head_{c.name}": self._head_loss(i, tensors, inference_outputs[c.space])
            for i, c in enumerate(self.covariates)
        }
        divergence = kl["kl_target"] + kl["kl_background"]
        loss = reconstruction + kl_weight * divergence.mean()
        return LossOutput(
            loss=loss, reconstruction_loss=reconstruction.expand_as(divergence), kl_local=kl, extra_metrics=heads
        )

    def _head_loss(self, i: int, tensors: Batch, latent: Tensor) -> Tensor:
        covariate, head = self.covariates[i], self.heads[i]
        # Select before computing: a NaN masked afterwards still reaches the gradient.
        (known,) = (~tensors[f"label_{i}"][:, 0].isnan()).nonzero(as_tuple=True)
        label, latent = tensors[f"label_{i}"].index_select(0, known), latent.index_select(0, known)
        if covariate.kind == "graph":
            neighbours = self.encode(self.normaliser(tensors[f"neighbour_{i}"]), covariate.space)
            return head(latent, neighbours[known], label)
        output = head(latent)
        errors = -label * output.log_softmax(dim=1) if covariate.levels else (output - label).square()
        return errors.sum() / max(len(label), 1)

    @torch.no_grad()
    def sample(self, tensors: Batch) -> Tensor:
        """Draw counts from the posterior predictive distribution, cells x features."""
        log_mean, dropout_logits = self.output(**self.forward(tensors, compute_loss=False)[1])
        rate = log_mean.exp()
        if (log_theta := self.output.log_theta) is not None:
            rate = rate * Gamma(log_theta.exp(), log_theta.exp()).sample((len(rate),))
        if dropout_logits is not None:
            rate = rate * torch.bernoulli(torch.sigmoid(-dropout_logits))
        return torch.poisson(rate)
