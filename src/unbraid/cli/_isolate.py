"""`unbraid isolate`, and StrastiveVI's part of `unbraid predict` and `unbraid demo`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import unbraid as ub
from unbraid.cli._options import Accelerator, Flag, Keys, paths, recorded

if TYPE_CHECKING:
    from anndata import AnnData
    from mudata import MuData


def isolate(
    *,
    cells: Path,
    donor: str,
    out: Path,
    target: Keys = (),
    background: Keys = (),
    batch: str | None = None,
    adjust: Keys = (),
    interaction: str | None = None,
    sample: str | None = None,
    graph: str | None = None,
    split: str | None = None,
    folds: int | None = None,
    seed: int = 0,
    layer: str | None = None,
    cell_type: str | None = None,
    categorical: Keys = (),
    control: str | None = None,
    rna: str = "rna",
    protein: str | None = None,
    genes: int = 2000,
    likelihood: Literal["zinb", "nb", "poisson"] = "zinb",
    epochs: int | None = None,
    gene_sets: Path | None = None,
    checkpoints: Path | None = None,
    accelerator: Accelerator = "auto",
    overwrite: Flag = False,
) -> None:
    """Find what changes with a target in single cells, and test it on held-out donors (StrastiveVI).

    Parameters
    ----------
    cells
        Raw counts: h5ad, h5mu, zarr, loom, rds, or 10x output.
    donor
        The column of donors.
    out
        The folder for the results.
    target
        A column of interest, such as age or disease. Repeat for several.
    background
        A column to keep apart from the target, such as cell type or sex. Repeat for several.
    batch
        The column of technical batches.
    adjust
        Another column to keep out of the target and adjust every test for, such as site or RIN. Repeat for several.
    interaction
        A column, such as sex or time. Also test whether the target's effect on genes and proportions differs with it.
    sample
        The column of samples, if a donor gave several.
    graph
        A graph in obsp, or coordinates in obsm to build one from. It is a target unless also given as a background.
    split
        A column of train, validation and test, to replace the split by donor.
    folds
        Folds of donors, in which donors.csv is then predicted. Without it, four folds decide the verdicts if there
        are under 50 test donors; 0 prevents that.
    seed
        Fixes the split and the training.
    layer
        The layer with the counts, if they are not in X.
    cell_type
        The column of cell types, if it is not the background with the most classes.
    categorical
        A column whose values are classes exactly as they are written, even if they look like numbers.
    control
        The class of the first target that the others are compared with.
    rna
        In a MuData, the modality with the genes.
    protein
        Antibody counts to model too: a modality of a MuData, or a table in obsm.
    genes
        The model reads this many of the most informative genes; 0 means all. Every gene is tested either way.
    likelihood
        The distribution of the counts.
    epochs
        Passes over the training cells. By default it depends on their number.
    gene_sets
        A GMT file, whose sets are tested in each cell type.
    checkpoints
        A folder for checkpoints. After an interruption, the same command resumes from them.
    accelerator
        Where to train. By default a GPU if one works.
    overwrite
        Replace the results of an earlier run. Other files are never replaced.
    """
    settings = recorded(locals())
    from anndata import AnnData

    from unbraid._runtime._output import output_folder
    from unbraid.cli._cell_results import write_study
    from unbraid.tl._enrichment import require_overlap

    targets = [*target, graph] if graph and graph not in (*target, *background) else list(target)
    if not targets:
        raise ub.InputError("Name what to isolate with `--target` or `--graph`.")
    if genes < 0:
        raise ub.InputError("`--genes` must be a number of genes, or 0 to keep all.")
    with output_folder(out, "isolate", overwrite=overwrite, inputs=paths(settings), checkpoints=checkpoints) as folder:
        sets = None if gene_sets is None else ub.tl.read_gene_sets(gene_sets)
        data, counts, layer = _read(cells, layer, rna)
        kept, dropped = _prepare(counts, layer, genes, graph, sample or donor)
        if sets is not None:
            require_overlap(sets, counts.var[counts.var_names.isin(kept)])
        numbers = _numbers(data, rna, [key for key in adjust if key not in categorical], donor)
        options: dict[str, Any] = {
            "donor_key": donor,
            "layer": layer,
            "genes": kept,
            "batch_key": batch,
            "categorical_covariate_keys": [key for key in adjust if key not in numbers],
            "continuous_covariate_keys": numbers,
            "sample_key": sample,
            "cell_type_key": cell_type,
            "split_key": split,
            "categorical_keys": categorical,
            "controls": None if control is None else {targets[0]: control},
        }
        if isinstance(data, AnnData):
            ub.StrastiveVI.setup_anndata(data, targets, background, protein_obsm_key=protein, **options)
        else:
            ub.StrastiveVI.setup_mudata(
                data, targets, background, rna_modality=rna, protein_modality=protein, **options
            )
        model = ub.StrastiveVI(data, gene_likelihood=likelihood, seed=seed)
        # This needs no training, so a column that cannot be used is refused at once.
        interactions = None if interaction is None else model.differential_expression(interaction=interaction)
        training: dict[str, Any] = {"max_epochs": epochs, "checkpoint_dir": checkpoints, "accelerator": accelerator}
        if folds:  # They come first, so that an impossible number is refused before any training.
            model.cross_validate(folds, **training)
        model.train(**training)
        print(
            "Evaluating on held-out donors." + " If they are few, more models are trained in folds." * (folds is None)
        )
        evaluation = model.evaluate(n_folds=folds)
        findings = write_study(model, evaluation, folder, settings, dropped, sets, interactions)
    print(evaluation, *findings, sep="\n")


def predict_cells(
    model_dir: Path,
    input_path: Path,
    folder: Path,
    *,
    layer: str | None = None,
    donor: str | None = None,
    cell_type: str | None = None,
    condition: str | None = None,
    control: str | None = None,
    target: str | None = None,
    new_donors: bool = False,
    accelerator: str = "auto",
    settings: dict[str, Any] | None = None,
) -> str:
    """Score new cells with a saved StrastiveVI model, and judge it on them if they have labels. Returns a summary."""
    from unbraid._runtime._limits import require_cells_fit
    from unbraid._runtime._output import write_table
    from unbraid.cli._cell_results import write_evaluation, write_predictions

    reference = ub.StrastiveVI.load(model_dir, accelerator=accelerator)
    data, counts, named = _read(input_path, layer, reference.settings["rna_modality"] or "rna")
    if layer and not named:  # The counts of `raw` or `X` are now in `X`, and the model would prefer its own layer.
        counts.layers = {
            key: counts.layers[key] for key in counts.layers if key not in (None, reference.settings["layer"])
        }
    require_cells_fit(data.n_obs, len(reference.genes))
    model = ub.StrastiveVI.load_query_data(
        data,
        reference,
        layer=named,
        donor_key=donor,
        cell_type_key=cell_type,
        condition_key=condition,
        control=control,
        target_key=target,
        new_donors=new_donors,
        accelerator=accelerator,
    )
    cells = model.annotate(copy=True)
    evaluation = None
    lines = [f"Scored {cells.n_obs:,} cells.", *write_predictions(model, cells, folder, out_of_fold=False)]
    if len(missing := model.missing_genes()):
        write_table(missing.to_frame(name="gene"), folder / "missing_genes.csv")
    if condition or any(each.name in cells.obs for each in model.module.targets):
        try:
            write_evaluation(evaluation := model.evaluate(), folder)
            lines.append(str(evaluation))
        except ub.InputError as error:
            lines.append(f"The model is not evaluated on these cells. {error}")
    ub.report.cohort(model, folder / "report.html", evaluation=evaluation, settings=settings)
    return "\n".join(lines)


def demo_cells(out_dir: Path, seed: int, accelerator: Accelerator = "auto") -> None:
    """Isolate a planted age programme from a simulated atlas, and write the atlas and the results."""
    from unbraid._runtime._output import write_h5ad

    out_dir.mkdir(parents=True, exist_ok=True)
    cells = ub.simulate.atlas(n_donors=24, cells_per_donor=80, n_genes=400, n_programme=30, seed=seed)
    write_h5ad(cells, out_dir / "atlas.h5ad", compression="gzip")
    isolate(
        cells=out_dir / "atlas.h5ad",
        target=("age",),
        background=("cell_type",),
        donor="donor",
        batch="batch",
        epochs=15,
        seed=seed,
        out=out_dir,
        accelerator=accelerator,
        overwrite=True,
    )


def _read(path: Path, layer: str | None, rna: str) -> tuple[AnnData | MuData, AnnData, str | None]:
    """Return the data, the part with the genes, and the layer of its counts if a model should remember one."""
    from anndata import AnnData

    data = ub.io.read_cells(path, layer=layer, backed="auto")
    if not isinstance(data, AnnData) and rna not in data.mod:
        raise ub.InputError(f"The file has no modality {rna!r}. Its modalities are {list(data.mod)}; see `--rna`.")
    counts = data if isinstance(data, AnnData) else data.mod[rna]
    return data, counts, layer if layer in counts.layers else None


def _prepare(counts: AnnData, layer: str | None, n_genes: int, graph: str | None, section: str) -> tuple[Any, Any]:
    """Build the graph if coordinates were named, and choose genes. Returns those kept and those dropped."""
    import pandas as pd

    from unbraid._runtime._limits import require_cells_fit

    require_cells_fit(counts.n_obs, min(n_genes or counts.n_vars, counts.n_vars))
    if graph and graph not in counts.obsp and graph in counts.obsm:
        ub.tl.spatial_graph(counts, section, basis=graph, key_added=graph)
    kept = counts.var_names.isin(ub.tl.informative_genes(counts, n_genes or counts.n_vars, layer=layer))
    reason = f"not among the {n_genes} most informative (--genes)" if 0 < n_genes <= kept.sum() else "no counts"
    dropped = pd.DataFrame({"gene": counts.var_names[~kept], "reason": reason})
    if not kept.all():
        print(f"The model reads {kept.sum()} of {len(kept)} genes. The rest, in dropped_genes.csv, are still tested.")
    return counts.var_names[kept], dropped


def _numbers(data: AnnData | MuData, rna: str, keys: list[str], donor: str) -> list[str]:
    """Return those of the columns to adjust for that are quantities, and say how each is read."""
    from unbraid.strastive.data._cells import Labels, Source
    from unbraid.strastive.data._covariates import is_measurement

    labels = Labels(data, Source(rna_modality=rna))
    numbers = [
        key for key in keys if key in (obs := labels.obs()) and is_measurement(obs[key], key, labels.labels(donor))
    ]
    for key in keys:
        print(f"Adjusting for {key!r} as {'a number' if key in numbers else 'classes'}.")
    return numbers
