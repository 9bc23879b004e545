"""What the VAE's benchmarks share: its default fit, and the paper's two baselines on the same genes and scale.

Each method gives `Prediction`: the table of responses, and each pure type's CPM under treatment.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA
from torch import nn

import unbraid as ub

METHODS = ["VAE", "CVAE", "PCA"]
N_HIDDEN, N_LATENT, N_STEPS, BATCH_SIZE, LR = 64, 16, 2500, 32, 0.005  # As the VAE's defaults.


class Prediction(NamedTuple):
    responses: pd.DataFrame
    treated: pd.DataFrame


def combine(bulk, reference, seed, **options):
    """Combine a study whose `obs` has a `condition` of "control" or "treated", and a `subject`."""
    adata = ub.pp.combine(bulk, reference, donor_key="donor", unit="counts", seed=seed, **options)
    ub.BuDDI.setup_anndata(adata, "condition", "control", "subject")
    return adata


def fit(adata, seed, **options):
    model = ub.BuDDI(adata, decoder="dense", seed=seed, **options)
    model.train(enable_progress_bar=False)
    return model


def predict(method, adata, seed):
    return from_model(fit(adata, seed)) if method == "VAE" else from_baseline(method, adata, seed)


def from_model(model):
    types = model.get_mean_expression().columns
    treated = model.compose(pd.DataFrame(np.eye(len(types)), types, types), condition="treated")
    return Prediction(model.differential_expression(), treated.dropna(axis=1))


def from_baseline(method, adata, seed):
    """As in the paper, move the pseudobulks that one type dominates to the bulk, in each condition."""
    dropped = ub.BuDDI(adata, decoder="dense").get_dropped_genes()["gene"]
    data = adata[(adata.obs["unbraid_split"] == "train").to_numpy(), ~adata.var_names.isin(dropped)].copy()
    cpm = 1e6 * data.X / data.X.sum(axis=1, keepdims=True)
    low = cpm.min(axis=0)
    span = np.ptp(cpm, axis=0).clip(min=1e-6)
    dominant = (data.obs["unbraid_kind"] == "dominant").to_numpy()
    main_type = data.obsm["proportions"][dominant].idxmax(axis=1).to_numpy()
    states = {"PCA": pca, "CVAE": cvae}[method]((cpm - low) / span, data, dominant, seed)
    control, treated = (
        pd.DataFrame(state.clip(0) * span + low, columns=data.var_names).groupby(main_type).mean() for state in states
    )
    change = np.log2((treated + 1) / (control + 1))
    change = change.sub(change.median(axis=1), axis=0).rename_axis(index="cell_type", columns="gene")
    return Prediction(change.stack().rename("log2fc").reset_index().assign(q=np.nan), treated)


def pca(scaled, data, chosen, seed):
    """Add the shifts from pseudobulks to control bulk, and from there to treated bulk, in 20 components."""
    model = PCA(20, random_state=seed)
    codes = model.fit_transform(scaled)
    centred = codes[chosen] - codes[data.obs["unbraid_kind"] == "realistic"].mean(axis=0)
    levels = ("control", "treated")
    return [model.inverse_transform(centred + codes[data.obs["condition"] == level].mean(axis=0)) for level in levels]


def cvae(scaled, data, chosen, seed):
    """A VAE with β = 1 that is conditioned on the treatment, the technology and the sample."""
    torch.manual_seed(seed)
    obs = data.obs
    is_bulk = (obs["unbraid_kind"] == "bulk").to_numpy()
    samples = pd.get_dummies(np.where(is_bulk, obs["subject"].astype(str), obs["unbraid_sample"].astype(str)))
    labels = torch.tensor(np.column_stack([obs["condition"] == "treated", is_bulk, samples]), dtype=torch.float32)
    target = torch.tensor(scaled)
    read = target[:, data.var["selected"].to_numpy()]
    read = torch.cat([read - read.mean(0), labels], dim=1)
    encoder = nn.Sequential(
        nn.Linear(read.shape[1], N_HIDDEN),
        nn.ReLU(),
        nn.Linear(N_HIDDEN, N_HIDDEN // 2),
        nn.ReLU(),
        nn.Linear(N_HIDDEN // 2, 2 * N_LATENT),
    )
    decoder = nn.Sequential(
        nn.Linear(N_LATENT + labels.shape[1], N_HIDDEN), nn.ReLU(), nn.Linear(N_HIDDEN, target.shape[1]), nn.Sigmoid()
    )
    decoder[-2].bias.data = target.mean(0).logit(0.01)
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=LR, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 2 * (1 - step / N_STEPS)))
    pools = [torch.from_numpy(np.flatnonzero(rows)) for rows in (~is_bulk, is_bulk)]
    for step in range(N_STEPS):
        pool = pools[step % 2]
        rows = pool[torch.randperm(len(pool))[:BATCH_SIZE]]
        mean, log_variance = encoder(read[rows]).chunk(2, dim=1)
        log_variance = log_variance.clamp(-12, 6)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = (decoder(torch.cat([code, labels[rows]], dim=1)) - target[rows]).square().sum()
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        optimiser.zero_grad()
        (error + kl).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        code = encoder(read[chosen])[:, :N_LATENT]
        of_bulk = labels[pools[1][torch.randint(len(pools[1]), (len(code),))]]
        states = []
        for treated in (0, 1):
            of_bulk[:, 0] = treated
            states.append(decoder(torch.cat([code, of_bulk], dim=1)).numpy())
        return states
