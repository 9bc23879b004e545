"""sun-spatial: the AUC of edges against non-edges of the same mouse and cell-type pair, in held-out blocks."""

import anndata as ad
import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import unbraid as ub
from benchmarks.harness import cached, parser, report
from benchmarks.strastive.common import QUIET, log_normalised, peer, strastive
from unbraid.strastive.evaluation._probes import edge_test

PEER_EPOCHS = 30


def run(path, method, seed):
    cells = ad.read_h5ad(path)
    ub.tl.spatial_graph(cells, "donor")
    ub.tl.spatial_blocks(cells, "donor", seed=seed)
    train, test = ((cells.obs["split"] == part).to_numpy() for part in ("train", "test"))
    graph, expression = cells.obsp["neighbours"].astype(bool), log_normalised(cells)
    if method in ("unbraid", "paper"):
        model = strastive(cells, "neighbours", seed, method, split_key="split", batch_key="donor")
        model.train(**QUIET)
        points = model.get_latent_representation()
    elif method == "SCVI":
        points = peer(method, cells, train, seed, PEER_EPOCHS, batch_key="donor").get_latent_representation(cells)
    elif method == "ridge":
        # Predict the main components of each cell's neighbours' mean expression.
        edges = graph[train][:, train]
        around = PCA(10, random_state=0).fit_transform(
            edges @ expression[train] / edges.getnnz(axis=1).clip(1)[:, None]
        )
        points = Ridge(1e3).fit(expression[train], around).predict(expression)
    else:
        points = PCA(int(method.removeprefix("PCA-")), random_state=0).fit(expression[train]).transform(expression)
    groups = cells.obs.groupby(["donor", "cell_type"]).ngroup().to_numpy()
    return {"auc": edge_test(points[test], graph[test][:, test], groups[test], np.random.default_rng(0))[0][0]}


if __name__ == "__main__":
    args = parser(
        __doc__, seeds=range(3), methods=["unbraid", "paper", "SCVI", "PCA-10", "PCA-50", "ridge"]
    ).parse_args()
    report(
        {"method": method, "seed": seed}
        | cached(args, f"spatial-{method}-{seed}", run, args.data / "sun-spatial.h5ad", method, seed)
        for method in args.methods
        for seed in args.seeds
    )
