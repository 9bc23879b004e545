"""The files and summaries of BuDDI's commands."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import unbraid as ub

if TYPE_CHECKING:
    from anndata import AnnData
    from pandas import DataFrame

_BLOCK_VALUES = 20_000_000
_BYTES_PER_VALUE = 8  # The expression and its specificity, in single precision.


def write_samples(model: ub.BuDDI, data: AnnData, folder: Path, *, new: bool) -> None:
    """Add each sample's rows to the tables, and annotate `data`."""
    from unbraid._runtime._output import write_table

    bulk = data if new else None
    model.annotate(data)
    wide = {"proportions": model.get_proportions(bulk), "proportions_rna": model.get_proportions(bulk, of="RNA")}
    if model.has_intervals:
        wide |= {"fit": model.get_fit(bulk), "factors": model.get_factors(bulk)}
        if model.has_states:
            wide["state_proportions"] = model.get_state_proportions(bulk)
        if data.uns["buddi"].keys() & {"responders", "patients"}:
            write_table(model.get_patient_scores(bulk), folder / "patients.csv", append=True)
        intervals = model.get_proportion_intervals(bulk).assign(share_of=model.shares_of)
        write_table(intervals, folder / "proportion_intervals.csv", append=True)
    for name, table in wide.items():
        write_table(table.rename_axis("sample"), folder / f"{name}.csv", index=True, append=True)


def write_study(model: ub.BuDDI, data: AnnData, folder: Path, sets: dict[str, list[str]] | None) -> DataFrame | None:
    """Annotate the fitted samples, and write the model and its tables. Returns the table of pathways, if any."""
    from unbraid._runtime._output import write_h5ad, write_table

    write_samples(model, data, folder, new=False)
    model.save(folder / "model")
    tables = {"sample_quality": data.uns["sample_quality"], "dropped_genes": model.get_dropped_genes()}
    if model.has_intervals:
        tables["unknown_markers"] = model.get_unknown_markers()
    if "responses" in data.uns["buddi"]:
        tables["responses"] = model.differential_expression()
    if "responders" in data.uns["buddi"]:
        tables["cell_types"] = model.get_responders()
        tables["composition"] = model.differential_composition()
        tables["bulk_changes"] = model.differential_bulk_expression()
    if "regulation" in data.uns["buddi"]:
        tables["regulation"] = model.differential_regulation()
    if "replication" in data.uns["buddi"]:
        tables["replication"] = model.get_replication()
    if sets is not None:
        tables["pathways"] = ub.tl.response_pathways(data, sets)
    for name, table in tables.items():
        write_table(table, folder / f"{name}.csv")
    write_h5ad(data, folder / "results.h5ad", compression="gzip", compression_opts=1)
    return tables.get("pathways")


def require_room(combined: AnnData, n_samples: int, folder: Path) -> None:
    """Stop before training if `write_expression` would fill the disk."""
    from unbraid.pp import _keys

    n_types = len(combined.uns[_keys.SETTINGS]["cell_types"])
    needed = _BYTES_PER_VALUE * n_samples * n_types * int(combined.var["measured"].sum())
    if needed > (free := shutil.disk_usage(folder).free):
        raise ub.InputError(
            f"Each sample's expression in each type would take {needed / 1e9:.1f} GB, and the disk has "
            f"{free / 1e9:.1f} GB free. Write elsewhere, or add `--skip-expression`."
        )


def write_expression(model: ub.BuDDI, data: AnnData, folder: Path) -> None:
    """Write each sample's expression in each type, a block of samples at a time."""
    from unbraid._runtime._output import write_h5ad_blocks
    from unbraid._runtime._progress import progress

    step = max(1, _BLOCK_VALUES // (data.n_vars * len(data.uns["buddi"]["cell_types"])))
    starts = progress(range(0, data.n_obs, step), "Writing each type's expression")
    blocks = (model.get_cell_type_expression(samples=list(data.obs_names[start : start + step])) for start in starts)
    try:
        write_h5ad_blocks(blocks, path := folder / "cell_type_expression.h5ad")
    except BaseException:
        path.unlink(missing_ok=True)  # The other results are kept, and half a file must not pass for one.
        raise


def print_proportions(data: AnnData) -> None:
    """Print the mean proportions of annotated samples."""
    means = ub.tl.proportions(data).mean().round(3).rename_axis(None)
    print(f"Mean proportions of {data.uns['buddi']['shares_of']}:\n{means.to_string()}")


def print_responders(data: AnnData) -> None:
    """Print each type's verdict and its number of calls."""
    keys, results = ["contrast", "cell_type"], data.uns["buddi"]
    called = results["responses"].query("q < 0.05").groupby(keys, observed=True).size()
    summary = results["responders"].drop(columns=["evidence", "p"]).join(called.rename("genes at FDR < 0.05"), on=keys)
    if (summary["group"] == "").all():
        summary = summary.drop(columns="group")
    print(summary.to_string(index=False, na_rep="0", float_format="{:.0f}".format))
