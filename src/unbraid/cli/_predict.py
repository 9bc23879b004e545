"""`unbraid predict`."""

from pathlib import Path
from typing import Any

import unbraid as ub
from unbraid.cli._bulk_results import print_proportions
from unbraid.cli._isolate import predict_cells
from unbraid.cli._options import Accelerator, DecimalMark, Flag, Strand, Unit, paths, recorded
from unbraid.cli._predict_bulk import predict_bulk


def predict(
    model: Path,
    input: Path,
    /,
    *,
    out: Path,
    samples: Path | None = None,
    unit: Unit | None = None,
    gene_table: Path | None = None,
    strand: Strand | None = None,
    decimal: DecimalMark | None = None,
    layer: str | None = None,
    donor: str | None = None,
    cell_type: str | None = None,
    condition: str | None = None,
    control: str | None = None,
    target: str | None = None,
    new_donors: Flag = False,
    accelerator: Accelerator = "auto",
    overwrite: Flag = False,
) -> None:
    """Apply a saved model: BuDDI to new bulk samples, or StrastiveVI to new cells.

    Parameters
    ----------
    model
        The model folder of an earlier run.
    input
        Bulk samples, or cells.
    out
        The folder for the results.
    samples
        For bulk: a sample sheet with the samples' conditions, if they are known.
    unit
        For bulk: its unit, if the file does not tell.
    gene_table
        For bulk: a table that translates its gene or transcript identifiers.
    strand
        For bulk: which of STAR's columns to read.
    decimal
        For bulk: the decimal mark, for files whose numbers leave it open.
    layer
        For cells: the layer with the counts, if they are not in X.
    donor
        For cells: the column of donors, if it has another name than in training.
    cell_type
        For cells: the column of cell types, if it has another name than in training.
    condition
        For cells: a column that marks the cohort's own controls. The scores are calibrated to them.
    control
        For cells: the controls' value in that column.
    target
        For cells: the target that this column stands for, if the model has several.
    new_donors
        For cells: say that none of these donors trained the model. Without it, their labels get no verdict.
    accelerator
        Where to run. By default a GPU if one works.
    overwrite
        Replace the results of an earlier run. Other files are never replaced.
    """
    settings = recorded(locals())
    scored = None
    summary = None
    for_cells: dict[str, Any] = {"layer": layer, "donor": donor, "cell_type": cell_type, "condition": condition}
    for_cells |= {"control": control, "target": target, "new_donors": new_donors}
    from unbraid._runtime._output import output_folder

    with output_folder(out, "predict", overwrite=overwrite, inputs=paths(settings)) as folder:
        if ub.BuDDI.load_registry(model)["model_name"] == "BuDDI":
            if any(value not in (None, False) for value in for_cells.values()):
                raise ub.InputError(f"{model} is a BuDDI model, and the options for cells do not apply to it.")
            data = ub.io.read_bulk(input, samples, unit=unit, strand=strand, decimal=decimal, backed=True)
            table = None if gene_table is None else ub.io.read_gene_table(gene_table)
            scored = predict_bulk(ub.BuDDI.load(model, accelerator=accelerator), data, table, folder, settings)
        elif samples or unit or gene_table or strand or decimal:
            raise ub.InputError(f"{model} is a StrastiveVI model, and the options for bulk do not apply to it.")
        else:
            summary = predict_cells(model, input, folder, **for_cells, accelerator=accelerator, settings=settings)
    if scored is not None:
        print_proportions(scored)
    if summary is not None:
        print(summary)
