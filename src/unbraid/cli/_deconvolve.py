"""`unbraid deconvolve`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import unbraid as ub
from unbraid.cli._bulk_results import print_proportions, print_responders, require_room, write_expression, write_study
from unbraid.cli._options import (
    Accelerator,
    DecimalMark,
    Flag,
    Keys,
    ReferenceKind,
    Repeated,
    Strand,
    Unit,
    paths,
    recorded,
)

if TYPE_CHECKING:
    from anndata import AnnData


def deconvolve(
    *,
    bulk: Path,
    reference: Repeated[Path],
    out: Path,
    cell_type: str = "cell_type",
    cell_state: str | None = None,
    donor: str | None = None,
    samples: Path | None = None,
    condition: str | None = None,
    control: str | None = None,
    subject: str | None = None,
    adjust: Keys = (),
    categorical: Keys = (),
    ignore: Keys = (),
    contrast: Annotated[tuple[tuple[str, str], ...], Parameter(negative=())] = (),
    trend: Flag = False,
    order: Keys = (),
    interaction: str | None = None,
    outcome: str | None = None,
    event: str | None = None,
    gene_sets: Path | None = None,
    reference_condition: Flag = False,
    unit: Unit | None = None,
    reference_unit: Repeated[Unit] = (),
    reference_kind: Repeated[ReferenceKind] = (),
    layer: Repeated[str] = (),
    cell_sizes: Path | None = None,
    fractions: Path | None = None,
    gene_table: Path | None = None,
    strand: Strand | None = None,
    decimal: DecimalMark | None = None,
    decoder: Literal["mixture", "dense"] = "mixture",
    skip_expression: Flag = False,
    seed: int = 0,
    checkpoints: Path | None = None,
    accelerator: Accelerator = "auto",
    overwrite: Flag = False,
) -> None:
    """Find what bulk samples are made of, which cell types responded, and with which genes (BuDDI).

    Parameters
    ----------
    bulk
        Counts, TPM, CPM, FPKM or array values: a table of genes by samples, a folder of files, an rds or an h5ad.
    reference
        Cells, nuclei, sorted bulk or a signature matrix, of controls. Repeat for several.
    out
        The folder for the results.
    cell_type
        The reference's column of cell types.
    cell_state
        Its column of finer states, such as naive and memory. A shift between them is then not a response.
    donor
        The reference's column of donors.
    samples
        The sample sheet.
    condition
        Its column of conditions. Without it, only proportions are given.
    control
        The level that the others are compared with.
    subject
        Its column of subjects, if some gave several samples.
    adjust
        A column to adjust for, such as batch or age. Repeat for several.
    categorical
        An adjusted column whose numbers are labels, such as batches 1 to 12.
    ignore
        A column that the checks must neither adjust for nor warn of. Name the condition's to keep samples that seem
        swapped.
    contrast
        Also compare level A with level B. Repeat for several.
    trend
        The condition is a number, such as dose, time or age. Responses are per unit.
    order
        The condition's levels, in order. Responses are per step.
    interaction
        A column across whose levels the response may differ.
    outcome
        A column with a number, a class or a time to an event, to relate to the proportions and the patients' scores.
    event
        For a time, the column that says whether the event was seen (1) or the subject was censored (0).
    gene_sets
        A GMT file or a table of gene sets, to test in each cell type's response.
    reference_condition
        The reference has patients' cells too, in a column named as the condition. They inform the responses or, if the
        bulk has no conditions, score its samples.
    unit
        The bulk's unit, if the file does not tell.
    reference_unit
        The reference's unit. Give it once, or once for each reference.
    reference_kind
        What the reference is of, if it is not recognised. Give it once, or once for each reference.
    layer
        Where the reference keeps its counts: a layer, raw or X. Give it once, or once for each reference.
    cell_sizes
        A table of RNA per cell for each type. Without it, nuclei or sorted cells give proportions of RNA.
    fractions
        A table of measured proportions of cells, for some or all samples.
    gene_table
        A table that translates the bulk's gene or transcript identifiers.
    strand
        Which of STAR's columns to read.
    decimal
        The decimal mark, for files whose numbers leave it open.
    decoder
        The mixture gives intervals and tests. Dense is the paper's autoencoder, which gives neither.
    skip_expression
        Do not write each sample's expression in each type, which takes 8 bytes for each sample, type and gene.
    seed
        Fixes the pseudobulks and the training.
    checkpoints
        A folder for checkpoints. After an interruption, the same command resumes from them.
    accelerator
        Where to train. By default a GPU if one works.
    overwrite
        Replace the results of an earlier run. Other files are never replaced.
    """
    settings = recorded(locals())
    from unbraid._runtime._checks import require_column
    from unbraid._runtime._output import kept_on_failure, output_folder, write_table
    from unbraid._runtime._progress import announce
    from unbraid.pp._columns import is_quantity
    from unbraid.report._deconvolution import fitted_samples, write_deconvolution
    from unbraid.tl._endpoints import read_endpoints
    from unbraid.tl._enrichment import require_overlap

    if (reference_condition or gene_sets) and condition is None:
        raise ub.InputError(f"`--{'gene-sets' if gene_sets else 'reference-condition'}` needs `--condition`.")
    if decoder == "dense":
        _refuse_for_vae(settings)
    outcome_keys = _outcome_keys(outcome, event, [*adjust, *categorical])
    with output_folder(
        out, "deconvolve", overwrite=overwrite, inputs=paths(settings), checkpoints=checkpoints
    ) as folder:
        sets = None if gene_sets is None else ub.tl.read_gene_sets(gene_sets)
        data = ub.io.read_bulk(bulk, samples, unit=unit, strand=strand, decimal=decimal)
        if gene_table is not None:
            data = ub.pp.rename_genes(data, ub.io.read_gene_table(gene_table))
        if decoder == "dense" and reference_condition and condition not in data.obs:
            raise ub.InputError(
                f"The samples have no column {condition!r}, and `--decoder dense` cannot score them for the response "
                "of the reference's patients. Leave `--decoder` out."
            )
        named = condition and not reference_condition
        if samples is None and data.obs.columns.empty and (named or subject or adjust or outcome):
            raise ub.InputError(
                "`--condition`, `--subject`, `--adjust` and `--outcome` name columns of a sheet. Give `--samples`."
            )
        for key in outcome_keys:
            require_column(data.obs, key, "the sample sheet", complete=False)
        adata = ub.pp.combine(
            data,
            _read_references(reference, layer),
            cell_type_key=cell_type,
            cell_state_key=cell_state,
            donor_key=donor,
            condition_key=condition if reference_condition else None,
            reference_unit=reference_unit or None,
            reference_kind=reference_kind or None,
            cell_sizes=None if cell_sizes is None else ub.io.read_cell_sizes(cell_sizes, decimal=decimal),
            fractions=None if fractions is None else ub.io.read_fractions(fractions, decimal=decimal),
            seed=seed,
        )
        numbers = [key for key in adjust if key in data.obs and is_quantity(data.obs[key])]
        continuous = [key for key in numbers if key not in categorical]
        if continuous:
            print(f"Adjusting for {', '.join(continuous)} as quantities. If they are labels, add `--categorical`.")
        ub.BuDDI.setup_anndata(
            adata,
            condition,
            control,
            subject,
            categorical_covariate_keys=[key for key in dict.fromkeys([*adjust, *categorical]) if key not in continuous],
            continuous_covariate_keys=continuous,
            contrasts=contrast,
            trend=order or trend,
            interaction_key=interaction,
            ignore_keys=[*ignore, *(key for key in outcome_keys if key != condition)],
        )
        data = fitted_samples(data, adata)
        if sets is not None:
            require_overlap(sets, data.var[adata.var["measured"]])
        if not skip_expression:
            require_room(adata, data.n_obs, folder)
        model = ub.BuDDI(adata, decoder=decoder, seed=seed)
        if outcome is not None:  # An outcome that cannot be tested is refused before training.
            from unbraid.buddi.data._review import stored_design

            read_endpoints(data.obs, stored_design(model.registry_["setup_args"], adata), outcome, event)
        model.train(checkpoint_dir=checkpoints, accelerator=accelerator)
        pathways = write_study(model, data, folder, sets)
        with kept_on_failure(folder):
            outcomes = None if outcome is None else ub.tl.outcomes(data, outcome, event_key=event)
            if outcomes is not None:
                write_table(outcomes, folder / "outcomes.csv")
            if not skip_expression:
                write_expression(model, data, folder)
            announce("Writing the report")
            write_deconvolution(model, data, folder / "report.html", pathways, settings, outcomes=outcomes)
    print_proportions(data)
    if "responders" in data.uns["buddi"]:
        print_responders(data)
    if outcomes is not None:
        found = outcomes.query("q < 0.05")
        print(f"Outcomes at FDR < 0.05: {len(found)} of {len(outcomes)} tests.")
        print(found.to_string(index=False, float_format="{:.3g}".format) if len(found) else "")


def _outcome_keys(outcome: str | None, event: str | None, adjusted: list[str]) -> list[str]:
    """Return the columns of the outcome, and refuse to adjust for them."""
    if event is not None and outcome is None:
        raise ub.InputError("`--event` needs `--outcome`, the column of times to the event.")
    keys = [key for key in (outcome, event) if key is not None]
    if both := [key for key in keys if key in adjusted]:
        raise ub.InputError(f"{both[0]!r} is the outcome, so adjusting for it would remove what is tested. Choose one.")
    return keys


def _refuse_for_vae(settings: dict[str, Any]) -> None:
    """Refuse an option that the VAE would have to ignore."""
    for name in ("adjust", "categorical", "gene_sets", "outcome"):
        if settings.get(name):
            raise ub.InputError(
                "`--decoder dense` takes no covariates and makes no tests, so it cannot use "
                f"`--{name.replace('_', '-')}`. Leave out one of the two."
            )


def _read_references(files: tuple[Path, ...], layer: tuple[str, ...]) -> dict[str, AnnData]:
    """Name each reference by its file, and by its place too if names repeat."""
    from unbraid.pp._references import for_each

    if len({file.resolve() for file in files}) < len(files):
        raise ub.InputError("`--reference` names one file twice.")
    names = [file.absolute().name for file in files]
    names = [name if names.count(name) == 1 else f"{name} ({place + 1})" for place, name in enumerate(names)]
    layers = for_each(layer or None, len(files), "layer")
    return {name: ub.io.read_reference(file, layer=own) for name, file, own in zip(names, files, layers, strict=True)}
