"""The networks of StrastiveVI: two encoders, a head per covariate, and one decoder."""

from typing import Any, cast

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn
from torch.distributions import Gamma
from torch.nn.functional import cross_entropy

from unbraid.strastive._independence import squared_distances
from unbraid.strastive._inputs import Dropout, GeneLayer, Inputs, Normaliser
from unbraid.strastive.data._covariates import Covariate, Space
from unbraid.strastive.kernels._likelihoods import CountDecoder, Likelihood
from unbraid.strastive.kernels._sparse import SparseRows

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

    To change the networks or the loss, subclass it, and set `_module_cls` in a subclass of
    :class:`~unbraid.StrastiveVI`. A minibatch holds sparse `counts`, the `thinned` counts that the encoders read, the
    `nuisances` that the decoder reads, `label_i` for the i-th covariate (NaN where unknown) and, if cells come in
    bags, each cell's `bag`.

    Parameters
    ----------
    block_sizes
        The number of genes and then, if there are any, of antibodies.
    covariates
        Targets and backgrounds, which the heads predict, and then nuisances. Only the decoder sees the nuisances, so
        that cells of a new batch can be encoded.
    n_hidden, n_target_latent, n_background_latent, dropout_rate, gene_dropout_rates, gene_likelihood
        As in :class:`~unbraid.StrastiveVI`.
    cell_type_key
        The background whose predicted class chooses how the decoder reads the target space.
    n_query_batches
        Batches added by :meth:`~unbraid.StrastiveVI.load_query_data`, as further columns of the nuisances.
    """

    def __init__(
        self,
        block_sizes: list[int],
        covariates: list[Covariate],
        *,
        n_hidden: int,
        n_target_latent: int,
        n_background_latent: int,
        dropout_rate: float,
        gene_dropout_rates: tuple[float, float],
        gene_likelihood: Likelihood,
        cell_type_key: str | None = None,
        n_query_batches: int = 0,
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
        self.heads = nn.ModuleList(self._head(c, n_latent[c.space], n_hidden) for c in covariates if c.space in SPACES)
        n_nuisances = sum(covariate.width for covariate in covariates if covariate.space == "nuisance")
        self.decoder = nn.Sequential(
            nn.Linear(sum(n_latent.values()) + n_nuisances, n_hidden), nn.BatchNorm1d(n_hidden), nn.ReLU()
        )
        self._types = next(
            (i for i, c in enumerate(covariates) if c.name == cell_type_key and c.space == "background"), None
        )
        if self._types is not None:
            self.by_type = nn.Linear(covariates[self._types].width * n_target_latent, n_hidden, bias=False)
        self.query_batches = nn.Parameter(torch.zeros(n_query_batches, n_hidden)) if n_query_batches else None
        self.output = CountDecoder(n_hidden, block_sizes, gene_likelihood)

    @property
    def targets(self) -> list[Covariate]:
        """The targets that are not graphs."""
        return [c for c in self.covariates if c.space == "target" and c.kind != "graph"]

    @property
    def target_genes(self) -> GeneLayer:
        """The target encoder's first layer."""
        return cast(GeneLayer, self.get_submodule("encoders.target.0"))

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

    def head(self, covariate: Covariate) -> nn.Module:
        """Return a target's or background's head."""
        return self.heads[self.covariates.index(covariate)]

    def _get_inference_input(self, tensors: Batch, **kwargs: Any) -> Batch:
        return {key: tensors.get(key) for key in ("counts", "thinned", "present")}

    def inference(
        self, counts: SparseRows, thinned: SparseRows | None = None, present: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Encode sparse counts: a sample of each space, its mean and log variance, and the library sizes.

        The target encoder reads the `thinned` counts if there are any. Features not `present` are held at their mean.
        """
        inputs = self.normaliser(counts, present)
        views = {"target": inputs if thinned is None else self.normaliser(thinned, present), "background": inputs}
        outputs = {"library": inputs.library}
        for space in SPACES:
            mean, log_variance = self.encoders[space](views[space]).chunk(2, dim=1)
            sample = torch.addcmul(mean, torch.randn_like(mean), (log_variance / 2).exp())
            outputs |= {space: sample, f"{space}_mean": mean, f"{space}_log_variance": log_variance}
        return outputs

    def _get_generative_input(
        self, tensors: Batch, inference_outputs: dict[str, Tensor], **kwargs: Any
    ) -> dict[str, Tensor]:
        return {key: inference_outputs[key] for key in (*SPACES, "library")} | {"nuisances": tensors["nuisances"]}

    def generative(self, target: Tensor, background: Tensor, nuisances: Tensor, library: Tensor) -> dict[str, Tensor]:
        """Decode as far as the last `hidden` layer. `output` takes it from there, fused with the likelihood."""
        (first, norm, activation) = self.decoder
        inputs = torch.cat([target, background, nuisances], dim=1)
        if self.query_batches is None:
            hidden = first(inputs)
        else:
            inputs, query = inputs.tensor_split([-len(self.query_batches)], dim=1)
            hidden = first(inputs) + query @ self.query_batches
        if self._types is not None:
            # Each cell type reads the target space in its own way. One hidden layer is slow to learn that by itself.
            with torch.no_grad():
                types = self.heads[self._types](background).softmax(dim=1)
                products = (types[:, :, None] * target[:, None]).flatten(1)
            hidden = hidden + self.by_type(products)
        return {"hidden": activation(norm(hidden)), "library": library}

    def loss(
        self,
        tensors: Batch,
        inference_outputs: dict[str, Tensor],
        generative_outputs: dict[str, Tensor],
        kl_weight: float = 1.0,
    ) -> LossOutput:
        """Return the negative ELBO as `loss`, and each head's unweighted loss in `extra_metrics`.

        In training the likelihood is summed as it is computed, so each cell's `reconstruction_loss` is the mean.
        """
        kl = {}
        for space in SPACES:
            mean = inference_outputs[f"{space}_mean"]
            log_variance = inference_outputs[f"{space}_log_variance"]
            kl[f"kl_{space}"] = (torch.addcmul(log_variance.expm1(), mean, mean) - log_variance).sum(dim=1) / 2
        divergence = kl["kl_target"] + kl["kl_background"]
        likelihood = self.output.log_likelihood if self.training else self.output.log_prob
        reconstruction = -likelihood(tensors["counts"], **generative_outputs).expand_as(divergence)
        heads = {
            f"head_{c.name}": self._head_loss(i, tensors, inference_outputs[c.space])
            for i, c in enumerate(self.covariates)
            if f"label_{i}" in tensors
        }
        loss = reconstruction.add(divergence, alpha=kl_weight).mean()
        return LossOutput(loss=loss, reconstruction_loss=reconstruction, kl_local=kl, extra_metrics=heads)

    def _head_loss(self, i: int, tensors: Batch, latent: Tensor) -> Tensor:
        covariate = self.covariates[i]
        head = self.heads[i]
        label = tensors[f"label_{i}"]
        known = ~label[:, :1].isnan()
        if covariate.kind == "graph":
            neighbours = self.encode(
                self.normaliser(tensors[f"neighbour_{i}"]), "target" if covariate.space == "target" else "background"
            )
            return head(latent[known[:, 0]], neighbours[known[:, 0]], label[known[:, 0]])
        # Blanks are replaced before computing: a NaN masked afterwards still reaches the gradient.
        label = label.nan_to_num()
        n_known = known.sum().clamp(min=1)
        if covariate.levels:
            return cross_entropy(head(latent), label, reduction="sum") / n_known
        errors = (head(latent) - label) * known
        if covariate.space == "target" and not covariate.by_cell and "bag" in tensors:
            # A number belongs to the donor, and is judged on the mean of a bag of its cells.
            together = (tensors["bag"] == tensors["bag"][:, None]).to(errors.dtype)
            errors = together @ errors / together.sum(dim=1, keepdim=True)
        return errors.square().sum() / n_known

    def expected_counts(self, generative_outputs: dict[str, Tensor]) -> Tensor:
        """Return the mean of the likelihood, cells x features."""
        log_mean, dropout_logits = self.output(**generative_outputs)
        # The decoder is free to lower a gene through its dropout, so that is part of the expression.
        return log_mean.exp() if dropout_logits is None else log_mean.exp() * torch.sigmoid(-dropout_logits)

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
