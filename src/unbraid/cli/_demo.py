"""`unbraid demo`."""

from pathlib import Path

import unbraid as ub
from unbraid.cli._deconvolve import deconvolve
from unbraid.cli._isolate import demo_cells
from unbraid.cli._options import Accelerator, Flag


def demo(*, out: Path, seed: int = 0, accelerator: Accelerator = "auto", overwrite: Flag = False) -> None:
    """Run both models on simulated data with a known answer. Nothing is downloaded.

    Parameters
    ----------
    out
        The folder for BuDDI's results. Its inputs go to input/, and StrastiveVI's example to isolate/.
    seed
        Fixes the data and the training.
    accelerator
        Where to train. By default a GPU if one works.
    overwrite
        Replace results that are already in the folder.
    """
    from unbraid._runtime._output import output_folder, write_h5ad

    with output_folder(out, "demo", overwrite=overwrite) as folder:
        print("BuDDI: 12 subjects before and after a treatment to which only monocytes respond.")
        bulk, reference = ub.simulate.cohort(seed=seed)
        (inputs := folder / "input").mkdir()
        bulk.to_df().T.astype(int).to_csv(inputs / "counts.tsv", sep="\t", index_label="gene")
        bulk.obs[["subject", "condition"]].to_csv(inputs / "samples.csv", index_label="sample")
        bulk.obsm["true_proportions"].to_csv(inputs / "true_proportions.csv", index_label="sample")
        bulk.varm["true_log2fc"].to_csv(inputs / "true_log2fc.csv", index_label="gene")
        write_h5ad(reference, inputs / "reference.h5ad", compression="gzip")
        deconvolve(
            bulk=inputs / "counts.tsv",
            reference=(inputs / "reference.h5ad",),
            cell_type="cell_type",
            donor="donor",
            samples=inputs / "samples.csv",
            condition="condition",
            control="control",
            subject="subject",
            seed=seed,
            accelerator=accelerator,
            out=folder,
            overwrite=True,
        )
        print("\nStrastiveVI: cells of 24 donors, with a programme of genes that follows age.")
        demo_cells(folder / "isolate", seed, accelerator)
    print(f"\nOpen {out / 'report.html'} and {out / 'isolate' / 'report.html'} in a browser.")
