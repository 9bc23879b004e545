"""A simulated atlas: the planted age programme, and markers of the shifting types, among the top genes."""

import numpy as np
from common import QUIET, arguments, cached, log_normalised, peer, report, ridge, strastive

import unbraid as ub

PEER_EPOCHS = 30


def run(method, seed):
    cells = ub.simulate.atlas(seed=seed)
    planted, age = cells.var["age_effect"] != 0, cells.obs["age"].to_numpy()
    model = strastive(cells, "age", seed, "paper" if method == "paper" else "unbraid", batch_key="batch")
    if method in ("unbraid", "paper"):
        model.train(**QUIET)
        ranked = model.rank_genes().query("cell_type == 'all'")["gene"].to_numpy()
    else:
        if method == "ridge":
            expression, weights = log_normalised(cells), ridge(cells, age, model.train_indices).coef_
        else:
            other = peer(method, cells, model.train_indices, seed, PEER_EPOCHS, batch_key="batch")
            expression, weights = np.log(other.get_normalized_expression(cells).to_numpy()), 1
        ranked = cells.var_names[np.argsort(-np.abs(weights * ((age - age.mean()) @ expression)))]
    top = ranked[: planted.sum()]
    return {"programme": planted[top].mean(), "markers": cells.var["shifting_marker"][top].mean()}


if __name__ == "__main__":
    args = arguments(__doc__, ["unbraid", "paper", "ridge", "SCVI"])
    report(
        {"method": method, "seed": seed} | cached(args, f"programme-{method}-{seed}", run, method, seed)
        for method in args.methods
        for seed in args.seeds
    )
