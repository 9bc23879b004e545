"""Running a trained module on cells, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from sparse import GCXS, concatenate
from torch import Tensor

from unbraid._runtime._checks import InputError, examples
from unbraid.strastive._inputs import Inputs
from unbraid.strastive._module import SPACES, Batch, StrastiveModule
from unbraid.strastive.data._cells import CHUNK_SIZE, Cells
from unbraid.strastive.data._covariates import Covariate, as_text
from unbraid.strastive.data._fields import NO_BATCH
from unbraid.strastive.data._study import filled
from unbraid.strastive.kernels._sparse import SparseRows

QUERY = "query"
"""The batch of a query that names none."""

Latents = dict[str, np.ndarray]
Scores = dict[str, np.ndarray]
"""Under each target's name, cells x the columns of its design: probabilities, or the standardised number and bend."""


@dataclass
class Inference:
    """A module and some cells."""

    module: StrastiveModule
    cells: Cells
    batch_size: int | None = None

    @property
    def chunk_size(self) -> int:
        """The number of cells computed at once."""
        return self.batch_size or CHUNK_SIZE

    def tensor(self, array: np.ndarray) -> Tensor:
        """Copy an array to the module's device."""
        return torch.tensor(array, dtype=torch.float32, device=self.module.device)

    def batches(self, rows: np.ndarray | None, nuisances: np.ndarray | None = None) -> Iterator[Batch]:
        """Yield minibatches without labels. `nuisances` has an entry for each of `rows`."""
        device = self.module.device
        present = None if self.cells.present.all() else torch.from_numpy(self.cells.present).to(device)
        for i, (_, counts) in enumerate(self.cells.chunks(rows, self.chunk_size)):
            batch = {"counts": SparseRows.of(counts).to(device), "present": present}
            if nuisances is not None:
                batch["nuisances"] = self.tensor(nuisances[i * self.chunk_size : (i + 1) * self.chunk_size])
            yield batch

    def inputs(self, rows: np.ndarray | None) -> Iterator[Inputs]:
        """Yield what the encoders read."""
        for batch in self.batches(rows):
            yield self.module.normaliser(batch["counts"], batch["present"])

    def expression(self, rows: np.ndarray) -> np.ndarray:
        """Return what the encoders read, as one dense matrix."""
        return np.vstack([chunk.dense.cpu().numpy() for chunk in self.inputs(rows)])

    @torch.inference_mode()
    def encode(
        self, rows: np.ndarray | None = None, spaces: Sequence[str] = SPACES, *, variance: bool = False
    ) -> Latents:
        """Return the posterior means of each space and, if asked, `<space>_variance`."""
        parts: dict[str, list[np.ndarray]] = {}
        for inputs in self.inputs(rows):
            for space in spaces:
                mean, log_variance = self.module.encoders[space](inputs).chunk(2, dim=1)
                parts.setdefault(space, []).append(mean.cpu().numpy())
                if variance:
                    parts.setdefault(f"{space}_variance", []).append(log_variance.exp().cpu().numpy())
        return {name: np.vstack(arrays) for name, arrays in parts.items()}

    @torch.inference_mode()
    def output(self, covariate: Covariate, latent: np.ndarray) -> np.ndarray:
        """Return a head's output: logits, or a standardised number."""
        head = self.module.head(covariate)
        return np.vstack([head(chunk).cpu().numpy() for chunk in self.tensor(latent).split(64 * CHUNK_SIZE)])

    def scores(self, latent: np.ndarray) -> Scores:
        """Predict every target from the target space."""
        outputs = {target.name: self.output(target, latent) for target in self.module.targets}
        return {
            t.name: torch.from_numpy(outputs[t.name]).softmax(dim=1).numpy() if t.levels else outputs[t.name]
            for t in self.module.targets
        }

    @torch.inference_mode()
    def decode(self, latents: Latents, nuisances: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each feature's expected fraction of its modality's counts, a chunk of cells at a time."""
        sizes = self.module.normaliser.block_sizes
        arrays = (latents["target"], latents["background"], nuisances, np.ones((len(nuisances), len(sizes))))
        for start in range(0, len(nuisances), self.chunk_size):
            chunk = (self.tensor(array[start : start + self.chunk_size]) for array in arrays)
            blocks = self.module.expected_counts(self.module.generative(*chunk)).split(sizes, dim=1)
            yield torch.cat([block / block.sum(dim=1, keepdim=True) for block in blocks], dim=1).cpu().numpy()

    def decode_samples(
        self,
        latents: Latents,
        nuisances: np.ndarray,
        columns: np.ndarray,
        n_samples: int,
        change: Callable[[slice, np.ndarray], np.ndarray],
    ) -> Iterator[np.ndarray]:
        """Yield the expected fractions of some features: at the posterior mean, or for each of several samples.

        `change` takes the positions of some cells and all their fractions, and returns these as they are to be given.
        """
        for _ in range(n_samples):
            drawn: Latents = (
                {s: draw(latents[s], latents[f"{s}_variance"]) for s in SPACES} if n_samples > 1 else latents
            )
            chunks = (slice(start, start + self.chunk_size) for start in range(0, len(nuisances), self.chunk_size))
            parts = map(change, chunks, self.decode(drawn, nuisances))
            yield np.vstack([part[:, columns] for part in parts])

    def library_sizes(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return cells x `columns`: each cell's total in that feature's modality."""
        totals = torch.cat([inputs.library for inputs in self.inputs(rows)])
        return totals[:, self.module.normaliser.modality[columns]].cpu().numpy()

    def sample_counts(self, rows: np.ndarray, nuisances: np.ndarray, columns: np.ndarray, n_samples: int) -> GCXS:
        """Draw counts from the posterior predictive distribution. Several samples add a last axis."""
        parts = []
        for batch in self.batches(rows, nuisances):
            draws = np.stack([self.module.sample(batch).cpu().numpy()[:, columns] for _ in range(n_samples)], axis=-1)
            parts.append(GCXS.from_numpy(draws if n_samples > 1 else draws[..., 0], compressed_axes=(0,)))
        return concatenate(parts)

    @torch.inference_mode()
    def elbo_terms(self, rows: np.ndarray, nuisances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's log-likelihood under one posterior sample, and its KL divergence."""
        if not self.cells.present.all():
            raise InputError("The likelihood needs every one of the model's genes. See `missing_genes`.")
        outputs = [self.module(batch)[2] for batch in self.batches(rows, nuisances)]
        reconstruction = torch.cat([output.reconstruction_loss["reconstruction_loss"] for output in outputs])
        divergence = torch.cat([torch.stack(list(output.kl_local.values())).sum(dim=0) for output in outputs])
        return -reconstruction.cpu().numpy(), divergence.cpu().numpy()


def draw(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Sample with torch's generator, which `scvi.settings.seed` sets."""
    return mean + np.sqrt(variance) * torch.randn(mean.shape).numpy()


def nuisance_design(
    covariates: list[Covariate],
    obs: pd.DataFrame,
    trained: list[str],
    query: list[str],
    transform_batch: str | None = None,
) -> np.ndarray:
    """Encode the nuisances of any cells for the decoder. Those other than the batch are average where not known.

    A batch must be among those `trained`, or those added by a `query`, which start from the average batch.
    """
    batch, *others = (covariate for covariate in covariates if covariate.space == "nuisance")
    if transform_batch is None and batch.levels != [NO_BATCH] and batch.name in obs:
        names = as_text(obs[batch.name])
    else:
        unnamed = QUERY if QUERY in query else NO_BATCH
        names = pd.Series(unnamed if transform_batch is None else str(transform_batch), index=obs.index)
    if not names.isin([*trained, *query]).all():
        raise InputError(
            "Decoding needs a batch that was seen in training. Set `transform_batch` to one of "
            f"{examples([*trained, *query], 10)}, or fit the new batches with `load_query_data`."
        )
    is_query = names.to_numpy()[:, None] == np.array(query, dtype=object)
    columns = [
        np.where(is_query.any(axis=1)[:, None], np.isin(batch.levels, trained) / len(trained), batch.design(names))
    ]
    for c in others:
        blank = np.full((len(obs), c.width), np.nan)
        columns.append(filled(c.design(c.read(obs[c.name])) if c.name in obs else blank, c))
    return np.hstack([*columns, is_query]).astype(np.float32)
