"""Time and peak memory of a whole analysis of large cohorts, from AnnData to responses, each in a new process."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd

import unbraid as ub
from benchmarks.buddi.common import fit
from benchmarks.buddi.planted_cohort import score, simulate
from benchmarks.harness import parser

RESPONDERS = ["Monocytes", "Type 12"]


def run(data, case):
    if case == "25-types":
        bulk, reference = ub.simulate.cohort(
            respond=RESPONDERS, n_subjects=250, n_types=25, n_genes=14000, n_cells=5000
        )
        change = bulk.varm["true_log2fc"].T.rename_axis(index="cell_type", columns="gene").stack()
        truth = pd.DataFrame({"log2fc": change, "expressed": True})
        proportions = bulk.obsm["true_proportions"]
    else:
        bulk, reference, truth, proportions = simulate(data, ["CD14"], 0, subjects=int(case) // 2)
    ub.BuDDI  # noqa: B018 - Imports are not timed.
    start, cpu = time.perf_counter(), time.process_time()
    model = fit(bulk, reference, condition_key="condition", control="control", subject_key="subject")
    responses = model.differential_expression()
    return {
        "samples": bulk.n_obs,
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu,
        "GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "proportions_rmse": ((model.get_proportions()[proportions.columns] - proportions) ** 2).stack().mean() ** 0.5,
        "named": " ".join(model.get_responders().query("responded == 'yes'")["cell_type"]),
    } | score(truth, responses)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument(
        "--cases", nargs="+", default=["200", "2000", "10000", "25-types"], help="numbers of planted samples"
    )
    args = options.parse_args()
    for case in args.cases:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pd.DataFrame([pool.submit(run, args.data, case).result()], [case]), flush=True)
