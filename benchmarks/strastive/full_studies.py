"""The paper's two studies in full, from their public files.

NOT RUN on those files, only on small simulated ones with the same layout. The column names come from other
people's published analyses or are assumed, so each is an option, and a wrong one is refused with the file's own.

ageing     tabula-muris-senis-droplet-official-raw-obj.h5ad (Tabula Muris Consortium 2020, GEO GSE149590).
           The paper keeps the 20 commonest cell types: 124,373 cells.
alzheimer  GSE138852_counts.csv.gz (Grubman et al. 2019, GEO GSE138852), with scRNA_metadata.tsv from
           adsn.ddnetbio.com for each nucleus's donor: 13,214 nuclei, of six patients and six controls.

Each study is run twice: with cells split at random as in the paper, and with donors held out in folds.
"""

import argparse
from pathlib import Path

import anndata as ad
import pandas as pd
from scipy import sparse

import unbraid as ub
from benchmarks.strastive.common import random_split
from unbraid._runtime._checks import require_column


def labels(table, args, names):
    return pd.DataFrame({name: require_column(table, getattr(args, name), "The table of cells") for name in names})


def ageing(args):
    cells = ub.io.read_cells(args.cells)
    cells.obs = labels(cells.obs, args, ["donor", "age", "sex", "tissue", "cell_type"])
    cells = cells[cells.obs["cell_type"].isin(cells.obs["cell_type"].value_counts().index[:20])].copy()
    cells.obs["age"] = cells.obs["age"].astype(str).str.removesuffix("m").astype(float)
    return cells, "age", ["cell_type", "tissue", "sex"], None


def alzheimer(args):
    counts = pd.read_csv(args.counts, index_col=0).T
    obs = labels(pd.read_csv(args.metadata, sep="\t", index_col=0), args, ["donor", "condition", "sex", "cell_type"])
    # A library pools two donors, and some nuclei could not be given to either.
    obs = obs[~obs["donor"].str.endswith("un") & ~obs["cell_type"].isin(["doublet", "unID"])]
    cells = ad.AnnData(sparse.csr_matrix(counts.loc[obs.index]), obs, pd.DataFrame(index=counts.columns))
    return cells, "condition", ["cell_type", "sex"], {"condition": args.control}


def run(cells, target, backgrounds, controls, args):
    print(f"{cells.n_obs:,} cells. Check these donors against the study:", cells.obs["donor"].value_counts(), sep="\n")
    cells = cells[:, ub.tl.informative_genes(cells)].copy()
    cells.obs["part"] = random_split(cells.n_obs, seed=0)
    for name, split_key in (("cells", "part"), ("donors", None)):
        ub.StrastiveVI.setup_anndata(
            cells, target, backgrounds, donor_key="donor", split_key=split_key, controls=controls
        )
        model = ub.StrastiveVI(cells)
        model.train(args.epochs)
        if not split_key:
            model.cross_validate(4).to_csv(args.out / "donors.csv", index=False)
        evaluation = model.evaluate()
        print(f"Holding out {name}", evaluation, evaluation.scores, evaluation.probes, sep="\n")
    genes = model.rank_genes()
    genes.to_csv(args.out / "genes.csv", index=False)
    model.save(args.out / "model")
    if controls:
        ub.tl.gene_modules(model.annotate(cells)).to_csv(args.out / "hotspot.csv")
    elif args.genage:
        top = genes.query("cell_type == 'all'")["gene"][:100]
        print(ub.tl.enrichment(top, args.genage, background=model.genes, homologs=args.homologs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    studies = parser.add_subparsers(required=True)
    mice = {"donor": "mouse.id", "age": "age", "tissue": "tissue", "cell_type": "cell_ontology_class"}
    people = {"donor": "patient", "condition": "batchCond", "cell_type": "cellType", "control": "ct"}
    for read, files, options in (
        (ageing, ["cells"], mice | {"genage": None, "homologs": None}),
        (alzheimer, ["counts", "metadata"], people),
    ):
        study = studies.add_parser(read.__name__)
        for name in (*files, "out"):
            study.add_argument(name, type=Path)
        for name, default in (options | {"sex": "sex"}).items():
            study.add_argument(f"--{name.replace('_', '-')}", default=default, help="default: %(default)s")
        study.add_argument("--epochs", type=int)
        study.set_defaults(read=read)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    run(*args.read(args), args)
