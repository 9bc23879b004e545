"""From proportions and latent codes back to expression."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def perceptron(*widths: int) -> nn.Sequential:
    """Stack linear layers with a ReLU between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class MixtureDecoder(nn.Module):
    """Builds in that bulk is a sum over cell types.

    `mean = exp(bulk · platform + codes · loadings) × Σ share × profile × exp(effects · response)`, for every
    gene. The last type is the unknown, which only the refinement uses.
    """

    markers: Tensor
    marker_profile: Tensor
    marker_variance: Tensor

    def __init__(self, n_genes: int, n_types: int, n_effects: int, n_codes: int) -> None:
        super().__init__()
        self.log_profile = nn.Parameter(torch.zeros(n_genes, n_types + 1))
        self.platform = nn.Parameter(torch.zeros(n_genes))
        self.response = nn.Parameter(torch.zeros(n_genes, n_effects, n_types + 1))
        self.loadings = nn.Parameter(torch.zeros(n_genes, n_codes))
        self.log_noise = nn.Parameter(torch.zeros(n_genes))
        # What a sample's shares are fitted to: the markers' reference profiles on the bulk's platform.
        self.register_buffer("markers", torch.zeros(n_genes, dtype=torch.bool))
        self.register_buffer("marker_profile", torch.zeros(n_genes, n_types + 1))
        self.register_buffer("marker_variance", torch.zeros(n_genes))

    def forward(self, shares: Tensor, effects: Tensor, bulk: Tensor, codes: Tensor, genes: Tensor) -> Tensor:
        """Return rows by `genes`.

        `effects` is conditions by effects, and `shares` rows by conditions by types: a row's shares of RNA,
        times the chance of each condition. Each row also has its degree of being bulk, and its offset codes.
        """
        profiles = (self.log_profile[genes, None] + effects @ self.response[genes]).exp()
        mixture = shares.flatten(1) @ profiles.flatten(1).T
        return mixture * (bulk[:, None] * self.platform[genes] + codes @ self.loadings[genes].T).exp()
