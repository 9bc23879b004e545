"""tms-age and onek1k-age: donors' ages out of fold, on identical folds, and the paper's two figures for tms-age."""

import anndata as ad
import numpy as np
import pandas as pd
from common import QUIET, arguments, cached, log_normalised, peer, random_split, report, ridge, strastive
from sklearn.linear_model import Ridge, RidgeCV

import unbraid as ub
from unbraid.strastive._split import donor_folds

N_FOLDS = 3
PEER_EPOCHS = 30
PENALTIES = {"ridge-1": 1, "ridge-1e3": 1e3, "ridge-1e4": 1e4}


def out_of_fold(path, method, seed):
    """Return each donor's predicted age."""
    cells = ad.read_h5ad(path)
    model = strastive(cells, "age", seed, "paper" if method == "paper" else "unbraid")
    if method in ("unbraid", "paper"):
        return model.cross_validate(N_FOLDS, **QUIET).groupby("donor")["predicted_age"].mean().to_dict()
    folds = donor_folds(model._study, N_FOLDS, np.random.default_rng(seed))
    age, features, predicted = cells.obs["age"].to_numpy(), log_normalised(cells), np.zeros(cells.n_obs)
    donors = cells.obs["donor"].astype(str).to_numpy()
    if method == "ridge-donors":  # Averaged before the fit, not after.
        means = pd.DataFrame(np.column_stack([folds, age, features])).groupby(donors).mean()
        donors, folds, age, features = means.index, means[0].to_numpy(), means[1].to_numpy(), means.to_numpy()[:, 2:]
        predicted = np.zeros(len(means))
    for fold in range(N_FOLDS):
        train = folds != fold
        if method == "SCVI":
            features = peer(method, cells, train, seed, PEER_EPOCHS).get_latent_representation(cells)
        regression = Ridge(PENALTIES[method]) if method in PENALTIES else RidgeCV(np.logspace(0, 5, 11))
        predicted[~train] = regression.fit(features[train], age[train]).predict(features[~train])
    return pd.Series(predicted).groupby(donors).mean().to_dict()


def bootstrap(age, predictions):
    """Return the mean over seeds of r, in each of 2,000 resamples of the donors."""
    draws = np.random.default_rng(0).integers(len(age), size=(2000, len(age)))
    draws = draws[np.ptp(age[draws], axis=1) > 0]
    return np.array([np.mean([np.corrcoef(age[draw], p[draw])[0, 1] for p in predictions]) for draw in draws])


def random_cells(data, method, seed):
    cells = ad.read_h5ad(data / "tms-age.h5ad")
    cells.obs["part"] = part = random_split(cells.n_obs, seed)
    age, test = cells.obs["age"].to_numpy(), part == "test"
    if method in PENALTIES:
        predicted = ridge(cells, age, part == "train", PENALTIES[method]).predict(log_normalised(cells))
        return {"r": np.corrcoef(age[test], predicted[test])[0, 1]}
    model = strastive(cells, "age", seed, method, split_key="part")
    model.train(**QUIET)
    top = model.rank_genes().query("cell_type == 'all'")["gene"][:100]
    sets = data / "gene-sets"
    genage = ub.tl.read_gene_sets(sets / "genage_human.csv")["GenAge Homo sapiens"]
    genage += ub.tl.read_gene_sets(sets / "genage_models.csv")["GenAge Mus musculus"]
    overlap = ub.tl.enrichment(
        top, {"GenAge": genage}, background=model.genes, homologs=sets / "mouse_human_homologs.txt"
    )
    r = np.corrcoef(age[test], model.predict()["predicted_age"][test])[0, 1]
    return {"r": r} | overlap[["overlap", "expected", "p_value"]].iloc[0].to_dict()


if __name__ == "__main__":
    args = arguments(__doc__, ["ridge-cv", *PENALTIES, "ridge-donors", "unbraid", "paper", "SCVI"])
    for name in ("tms-age", "onek1k-age"):
        path = args.data / f"{name}.h5ad"
        age = ad.read_h5ad(path).obs.groupby("donor", observed=True)["age"].mean()
        for method in args.methods:
            runs = [cached(args, f"{name}-{method}-{seed}", out_of_fold, path, method, seed) for seed in args.seeds]
            predictions = [pd.Series(run)[age.index].to_numpy() for run in runs]
            r = [np.corrcoef(age, predicted)[0, 1] for predicted in predictions]
            interval = np.quantile(bootstrap(age.to_numpy(), predictions), [0.05, 0.95])
            print(f"{name} {method}: r {np.mean(r):.3f}, 90% interval {interval.round(2)}, by seed {np.round(r, 3)}")
    rows = [
        {"method": method, "seed": seed}
        | cached(args, f"tms-cells-{method}-{seed}", random_cells, args.data, method, seed)
        for method in args.methods
        if method in ("unbraid", "paper", "ridge-1e3")
        for seed in args.seeds
    ]
    if rows:
        print("tms-age, cells split at random: r per cell, and GenAge among the top 100 genes")
        report(rows)
