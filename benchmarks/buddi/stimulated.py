"""Samples mixed from Kang's real cells, in which only one type comes from the stimulated culture.

Unlike a planted response, a real one switches on genes that other types have at rest. The reference is Kang's own
controls for even seeds, and pbmc3k for odd ones. A call in any other type is false.
"""

import numpy as np
import pandas as pd

from benchmarks.buddi.common import DESIGN, as_bulk, fit
from benchmarks.buddi.planted_cohort import TYPES
from benchmarks.buddi.study_cohorts import PLATFORM_SD, STUDIES
from benchmarks.harness import cached, parser, report

CELLS_PER_SAMPLE = 5000
CONCENTRATION = 80


def simulate(data, responder, seed):
    rng = np.random.default_rng(seed)
    cells, other_laboratory = STUDIES["kang"](data)
    cells = cells[cells.obs["cell_type"].isin(TYPES)].copy()
    usual = cells.obs["cell_type"].value_counts(normalize=True)[TYPES]
    pools = cells.obs.groupby(["donor", "cell_type", "condition"], observed=True).indices
    samples = {}
    for donor in cells.obs["donor"].unique():
        for condition in ("control", "treated"):
            drawn = []
            for name, share in zip(TYPES, rng.dirichlet(CONCENTRATION * usual), strict=True):
                pool = pools.get((donor, name, condition if name == responder else "control"), [])
                drawn.extend(rng.choice(pool, int(share * CELLS_PER_SAMPLE)) if len(pool) else [])
            samples[condition, donor] = np.ravel(cells.X[drawn].sum(axis=0))
    counts = pd.DataFrame(samples, cells.var_names)
    sheet = counts.columns.to_frame(index=False, name=["condition", "subject"]).rename(index=str)
    counts = counts.set_axis(sheet.index, axis=1).mul(rng.lognormal(0, PLATFORM_SD, len(counts)), axis=0).round()
    reference = other_laboratory if seed % 2 else cells[cells.obs["condition"] == "control"].copy()
    del reference.obs["condition"]
    return as_bulk(counts, sheet), reference


def run(data, responder, seed):
    model = fit(*simulate(data, responder, seed), subject_key="subject", **DESIGN)
    named = model.get_responders().query("responded == 'yes'")["cell_type"]
    called = model.differential_expression().query("q < 0.05")["cell_type"]
    return {
        "named": (named == responder).sum(),
        "others_named": (named != responder).sum(),
        "calls": (called == responder).sum(),
        "others_calls": (called != responder).sum(),
    }


if __name__ == "__main__":
    args = parser(__doc__, seeds=[2, 3, 4, 5]).parse_args()
    report(
        (
            {"type": name, "seed": seed} | cached(args, f"stimulated-{name}-{seed}", run, args.data, name, seed)
            for name in ["CD14", "CD16", "CD4T", "NK", "B"]
            for seed in args.seeds
        ),
        by="type",
    )
