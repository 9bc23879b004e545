"""The networks of StrastiveVI: two encoders, a head per covariate, and one decoder."""

from typing import Any

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn
from torch.distributions import Gamma

from unbraid._core._likelihoods import Likelihood, count_log_likelihood
from unbraid.strastive._covariates import Covariate, Space
from unbraid.strastive._independence import squared_distances

SPACES: tuple[Space, Space] = ("target", "background")
MAX_DEPTH = 1e4


class Normaliser(nn.Module):
    """Counts to the encoders' input: divided by each modality's depth, logged, and standardised."""

    depth: Tensor
    share: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, block_sizes: list[int]) -> None:
        super().__init__()
        self.block_sizes = block_sizes
        for name in ("depth", "share", "mean", "scale"):
            self.register_buffer(name, torch.ones(len(block_sizes) if name == "depth" else sum(block_sizes)))

    def fit(self, chunks: list[Tensor]) -> None:
        """Learn the scaling from sparse chunks of training cells."""
        n_cells = sum(map(len, chunks))
        libraries = torch.cat([self.libraries(chunk.to_dense()) for chunk in chunks])
        self.depth = (
            libraries.where(libraries > 0, torch.nan).nanmedian(dim=0).values.nan_to_num(1).clamp(max=MAX_DEPTH)
        )
        totals = torch.stack([chunk.to_dense().sum(dim=0) for chunk in chunks]).sum(dim=0) + 0.1
        self.share = torch.cat([block / block.sum() for block in totals.split(self.block_sizes)])
        self.mean, self.scale = torch.zeros_like(self.mean), torch.ones_like(self.scale)
        self.mean = torch.stack([self(chunk.to_dense()).sum(dim=0) for chunk in chunks]).sum(dim=0) / n_cells
        variance = torch.stack([self(chunk.to_dense()).square().sum(dim=0) for chunk in chunks]).sum(dim=0) / n_cells
        # The floor keeps a gene seen in a handful of cells from being blown up to the size of a marker.
        self.scale = (variance + 0.3 * variance.mean() + 1e-8).sqrt()

    def libraries(self, counts: Tensor) -> Tensor:
        """Total counts, cells x modalities."""
        return torch.stack([block.sum(dim=1) for block in counts.split(self.block_sizes, dim=1)], dim=1)

    def forward(self, counts: Tensor, present: Tensor | None = None) -> Tensor:
        """Normalise dense counts. Features not `present`, and a modality with no counts, sit at the mean."""
        libraries = self.libraries(counts)
        if present is not None:
            libraries = libraries / self.libraries((self.share * present)[None])
        factors = self.depth / libraries.clamp(min=1)
        blocks = zip(counts.split(self.block_sizes, dim=1), self.mean.split(self.block_sizes), strict=True)
        centred = [
            (block * factors[:, [i]]).log1p_().sub_(mean).mul_(libraries[:, [i]] > 0)
            for i, (block, mean) in enumerate(blocks)
        ]
        return torch.cat(centred, dim=1).mul_(1 / self.scale if present is None else present / self.scale)


def _hidden_layer(n_in: int, n_hidden: int, dropout_rate: float = 0.0) -> list[nn.Module]:
    return [nn.Linear(n_in, n_hidden), nn.BatchNorm1d(n_hidden), nn.ReLU(), nn.Dropout(dropout_rate)]


class GeneDropout(nn.Module):
    """Holds a random share of the inputs at their mean in training, so that the encoder cannot memorise cells."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, inputs: Tensor) -> Tensor:
        """Drop inputs at `rate`, rounded to 1/256, and scale up the rest."""
        if not self.training:
            return inputs
        # Eight decisions from each random number: `nn.Dropout` would cost more than the layer after it.
        words = torch.empty(-(-inputs.numel() // 8), dtype=torch.int64, device=inputs.device).random_(-(2**63), None)
        cut = int(256 * self.rate)
        kept = words.view(torch.uint8)[: inputs.numel()].view(inputs.shape).to(inputs.dtype).ge_(cut)
        return kept.mul_(256 / (256 - cut)).mul_(inputs)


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
        self.normaliser = Normaliser(block_sizes)
        self.encoders = nn.ModuleDict(
            {
                space: nn.Sequential(
                    GeneDropout(rate), *_hidden_layer(n_features, n_hidden, dropout_rate), nn.Linear(n_hidden, 2 * n)
                )
                for (space, n), rate in zip(n_latent.items(), gene_dropout_rates, strict=True)
            }
        )
        self.heads = nn.ModuleList(
            self._head(covariate, n_latent[covariate.space], n_hidden) for covariate in covariates
        )
        self.decoder = nn.Sequential(*_hidden_layer(sum(n_latent.values()) + n_batches, n_hidden))
        self.share_logits = nn.Linear(n_hidden, n_features)
        self.dropout_logits = nn.Linear(n_hidden, n_features) if gene_likelihood == "zinb" else None
        self.log_theta = None if gene_likelihood == "poisson" else nn.Parameter(torch.zeros(n_features))

    @staticmethod
    def _head(covariate: Covariate, n_latent: int, n_hidden: int) -> nn.Module:
        if covariate.kind == "graph":
            return GraphHead()
        if covariate.space == "target":
            return nn.Linear(n_latent, covariate.width)
        return nn.Sequential(nn.Linear(n_latent, n_hidden), nn.ReLU(), nn.Linear(n_hidden, covariate.width))

    @torch.no_grad()
    def start_from(self, chunks: list[Tensor]) -> None:
        """Fit the input's scaling to training cells, and start the decoder at their mean profile."""
        self.normaliser.fit(chunks)
        self.share_logits.bias.copy_(self.normaliser.share.log())
        if self.dropout_logits is not None:
            self.dropout_logits.bias.fill_(-3.0)

    def encode(self, inputs: Tensor, space: Space) -> Tensor:
        """Posterior means of normalised inputs."""
        return self.encoders[space](inputs).chunk(2, dim=1)[0]

    def _get_inference_input(self, tensors: dict[str, Tensor], **kwargs: Any) -> dict[str, Tensor]:
        return {"counts": tensors["counts"]}

    def inference(self, counts: Tensor) -> dict[str, Tensor]:
        """Encode sparse counts: a sample of each space, its mean and log variance, and the library sizes."""
        dense = counts.to_dense()
        inputs = self.normaliser(dense)
        outputs = {"library": self.normaliser.libraries(dense)}
        for space in SPACES:
            mean, log_variance = self.encoders[space](inputs).chunk(2, dim=1)
            sample = mean + torch.randn_like(mean) * (log_variance / 2).exp()
            outputs |= {space: sample, f"{space}_mean": mean, f"{space}_log_variance": log_variance}
        return outputs

    def _get_generative_input(
        self, tensors: dict[str, Tensor], inference_outputs: dict[str, Tensor], **kwargs: Any
    ) -> dict[str, Tensor]:
        return {key: inference_outputs[key] for key in (*SPACES, "library")} | {"batch": tensors["batch"]}

    def generative(self, target: Tensor, background: Tensor, batch: Tensor, library: Tensor) -> dict[str, Tensor]:
        """Decode to `log_mean` counts, whose exponentials sum to `library` in each modality, and `dropout_logits`."""
        hidden = self.decoder(torch.cat([target, background, batch], dim=1))
        logits, sizes = self.share_logits(hidden), self.normaliser.block_sizes
        log_library = library.clamp(min=1e-6).log()
        blocks = [block.log_softmax(dim=1) + log_library[:, [i]] for i, block in enumerate(logits.split(sizes, dim=1))]
        outputs = {"log_mean": torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]}
        if self.dropout_logits is not None:
            outputs["dropout_logits"] = self.dropout_logits(hidden)
        return outputs

    def loss(
        self,
        tensors: dict[str, Tensor],
        inference_outputs: dict[str, Tensor],
        generative_outputs: dict[str, Tensor],
        kl_weight: float = 1.0,
    ) -> LossOutput:
        """Return the negative ELBO as `loss`, and each head's unweighted loss in `extra_metrics`."""
        reconstruction = -count_log_likelihood(tensors["counts"], log_theta=self.log_theta, **generative_outputs)
        kl = {}
        for space in SPACES:
            mean, log_variance = inference_outputs[f"{space}_mean"], inference_outputs[f"{space}_log_variance"]
            kl[f"kl_{space}"] = (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2
        heads = {
            f"head_{c.name}": self._head_loss(i, tensors, inference_outputs[c.space])
            for i, c in enumerate(self.covariates)
        }
        loss = (reconstruction + kl_weight * sum(kl.values())).mean()
        return LossOutput(loss=loss, reconstruction_loss=reconstruction, kl_local=kl, extra_metrics=heads)

    def _head_loss(self, i: int, tensors: dict[str, Tensor], latent: Tensor) -> Tensor:
        covariate, head = self.covariates[i], self.heads[i]
        # Select before computing: a NaN masked afterwards still reaches the gradient.
        known = ~tensors[f"label_{i}"][:, 0].isnan()
        label, latent = tensors[f"label_{i}"][known], latent[known]
        if covariate.kind == "graph":
            neighbours = self.encode(self.normaliser(tensors[f"neighbour_{i}"].to_dense()), covariate.space)
            return head(latent, neighbours[known], label)
        output = head(latent)
        errors = -label * output.log_softmax(dim=1) if covariate.levels else (output - label).square()
        return errors.sum() / max(len(label), 1)

    @torch.no_grad()
    def sample(self, tensors: dict[str, Tensor]) -> Tensor:
        """Draw counts from the posterior predictive distribution, cells x features."""
        _, decoded = self.forward(tensors, compute_loss=False)
        rate = decoded["log_mean"].exp()
        if self.log_theta is not None:
            rate = rate * Gamma(self.log_theta.exp(), self.log_theta.exp()).sample((len(rate),))
        if self.dropout_logits is not None:
            rate = rate * torch.bernoulli(torch.sigmoid(-decoded["dropout_logits"]))
        return torch.poisson(rate)
