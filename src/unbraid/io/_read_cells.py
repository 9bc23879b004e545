"""Single cells and references, from any of their files to counts with labels."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples, without_rounding_errors
from unbraid.io._barcode_labels import add_labels
from unbraid.io._expression_tables import Expression, Options, expression_of_grid, read_expression
from unbraid.io._grid import grid_of_rows
from unbraid.io._names import is_r_file
from unbraid.io._notes import Notes, repeats_allowed
from unbraid.io._scverse import is_scverse, library_errors, read_stored, streamable
from unbraid.io._tenx import read_h5, read_mtx
from unbraid.io._unread import refuse_unread

_ROWS_CHECKED = 200


def read_cells(
    path: str | PathLike[str],
    *,
    layer: str | None = None,
    labels: str | PathLike[str] | pd.DataFrame | None = None,
    backed: bool | Literal["auto"] = False,
) -> AnnData | MuData:
    """Read single cells, with their counts in `X`.

    Parameters
    ----------
    path
        An h5ad, h5mu or zarr; a 10x folder or h5; a loom; an `.rds` or `.RData` file of a Seurat object, a
        SingleCellExperiment or an ExpressionSet; or a table or R matrix of genes × cells, which may be headed by their
        types.
    layer
        Where the counts are: a layer, ``"raw"`` or ``"X"``. By default they are `X` if that holds counts, and
        otherwise the one layer, or `raw`, that does. For an object of R's, a layer or an assay.
    labels
        A table with a row for each barcode, whose columns go to `obs`. Cells that it lacks are left out. For 10x
        output and other files without labels, the default is a table in the same folder, or one beside it with a
        name such as ``labels.csv`` or ``metadata.tsv``, that lists the barcodes.
    backed
        Leave the matrices of an h5ad, h5mu or zarr on disk, from where both models can read them, and skip `raw`.
        One that is stored by gene (CSC) is loaded all the same. ``"auto"`` does this for data of over 500 MB.

    Returns
    -------
    Cells × genes, with what was chosen and left out in `uns["notes"]`. A file with several modalities gives a
    :class:`~mudata.MuData`, in which `layer` is that of the modality `rna`.

    Examples
    --------
    >>> stored = ad.AnnData(np.log1p([[3.0, 0.0]]), layers={"counts": np.array([[3, 0]])})
    >>> stored.write_h5ad("cells.h5ad")
    >>> ub.io.read_cells("cells.h5ad").X
    array([[3, 0]])
    """
    path = Path(path).expanduser()
    notes = Notes()
    if not path.exists():
        raise InputError(f"There is no file {str(path)!r}. Check the name and the folder.")
    refuse_unread(path)
    with repeats_allowed():
        data = _read_counts(path, layer, backed, notes)
        if labels is not None or (_may_lack_labels(data.obs) and not is_scverse(path)):
            data = add_labels(data, labels, path, notes)
    if notes:
        data.uns["notes"] = [*np.atleast_1d(data.uns.get("notes", [])).tolist(), *notes]
    return data


def read_reference(
    path: str | PathLike[str], *, layer: str | None = None, labels: str | PathLike[str] | pd.DataFrame | None = None
) -> AnnData:
    r"""Read a reference for BuDDI: cells, a signature matrix, or a CIBERSORTx reference.

    Parameters
    ----------
    path, layer, labels
        As for :func:`read_cells`.

    Returns
    -------
    Cells, or mean profiles, × genes. The headings of a table give `obs["cell_type"]`. Of several modalities, `rna`
    is taken. Large data stay on disk.

    Examples
    --------
    >>> _ = Path("signature.txt").write_text("gene,Monocytes,NK cells\nCD14,950.5,2\nNKG7,14,2800")
    >>> ub.io.read_reference("signature.txt").obs["cell_type"].tolist()
    ['Monocytes', 'NK cells']
    """
    data = read_cells(path, layer=layer, labels=labels, backed="auto")
    if isinstance(data, AnnData):
        if data.obs.columns.empty:
            raise InputError(
                f"{Path(path).name} does not say of which type its cells ({examples(data.obs_names)}) are. Put a table "
                "of barcodes and types beside it as `labels.csv`. A signature matrix needs its genes in rows."
            )
        return data
    if "rna" not in data.mod:
        raise InputError(f"{Path(path).name} has no modality 'rna'. Save its gene counts as an h5ad.")
    rna = data["rna"]
    shared = data.obs.loc[rna.obs_names, data.obs.columns.difference(rna.obs.columns, sort=False)]
    with repeats_allowed():
        return AnnData(rna.X, pd.concat([rna.obs, shared], axis=1), rna.var, {**data.uns, **rna.uns})


def _may_lack_labels(obs: pd.DataFrame) -> bool:
    """Whether there are no labels, or only numbered headings, which may name clusters or cells."""
    if list(obs.columns) != ["cell_type"]:
        return obs.columns.empty
    return obs["cell_type"].tolist() == obs.index.tolist() and obs.index.str.contains(r"\d").all()


def _read_counts(path: Path, layer: str | None, backed: bool | str, notes: Notes) -> AnnData | MuData:
    raw = None
    with library_errors(path):
        if is_scverse(path):
            data, raw = read_stored(path, backed)
        elif is_r_file(path):
            data = _read_r(path, layer, notes)
            layer = "X"
        else:
            data = _read_other(path, notes)
    if 0 in data.shape:
        raise InputError(f"{path.name} has {data.n_obs} rows and {data.n_vars} genes. Save the data again.")
    if isinstance(data, AnnData):
        data = _with_counts(data, raw, layer, path.name, notes)
        _drop_rounding_errors(data)
    elif "rna" in data.mod:
        data.mod["rna"] = _with_counts(data["rna"], None, layer, path.name, notes)
        _drop_rounding_errors(data["rna"])
    elif layer is not None:
        raise InputError(f"{path.name} has no modality 'rna' to take the layer {layer!r} from.")
    return data


def _read_other(path: Path, notes: Notes) -> AnnData:
    name = path.name.lower().removesuffix(".gz")
    if path.is_dir() or name.endswith(".mtx"):
        return read_mtx(path, notes)
    if name.endswith(".h5"):
        return read_h5(path, notes)
    if name.endswith(".loom"):
        import scanpy

        return scanpy.read_loom(path, X_name="")
    return _from_table(read_expression(path, Options(repeats=True), notes), path, notes)


def _read_r(path: Path, layer: str | None, notes: Notes) -> AnnData:
    """Read the one matrix that is wanted."""
    from unbraid.io.r._contents import read_contents, read_matrix, text_rows
    from unbraid.io.r._matrices import PLAIN_MATRIX, Experiment

    contents = read_contents(path, notes)
    if not isinstance(contents, Experiment):
        grid = grid_of_rows(path, text_rows(contents), whole=False)
        table = expression_of_grid(grid, Options(repeats=True), notes)
        return _with_counts(_from_table(table, path, notes), None, layer, path.name, notes)
    cells = read_matrix(contents, path, notes, layer=layer)
    counts = sparse.csr_matrix(cells.X, dtype=np.float32)
    if contents.kind == PLAIN_MATRIX:
        return AnnData(counts, _headings_as_obs(cells.obs_names, path, notes), cells.var)
    return AnnData(counts, cells.obs, cells.var, cells.uns)


def _from_table(table: Expression, path: Path, notes: Notes) -> AnnData:
    values = sparse.csr_matrix(table.values, dtype=np.float32)
    obs = _headings_as_obs(table.samples, path, notes)
    return AnnData(values, obs, table.var, {"unit": table.unit} if table.unit else {})


def _headings_as_obs(names: pd.Index, path: Path, notes: Notes) -> pd.DataFrame:
    """Take the headings of columns for cell types, unless they are the names of cells."""
    headings = pd.Series(names)
    # R and pandas number a repeated heading B, B.1, B.2, and CIBERSORTx allows B.1, B.2 for every type.
    stems = headings.str.replace(r"\.\d+$", "", regex=True)
    repeated = stems.duplicated(keep=False)
    numbered = repeated.any() and (repeated | (stems != headings)).all()
    types = stems if numbered else stems.where(stems.isin(headings), headings)
    if headings.str.contains("[ACGT]{8}").all() or (types.is_unique and len(types) > 100):
        return pd.DataFrame(index=names)
    if len(merged := headings[types != headings]):
        notes.append(f"Read numbered headings of {path.name}, such as {examples(merged)}, as repeats of a type.")
    return pd.DataFrame({"cell_type": pd.Categorical(types)}, anndata.utils.make_index_unique(names, " "))


def _drop_rounding_errors(cells: AnnData) -> None:
    if sparse.issparse(cells.X):
        cells.X.data = without_rounding_errors(cells.X.data)
    elif isinstance(cells.X, np.ndarray):
        cells.X = without_rounding_errors(cells.X)


def _with_counts(cells: AnnData, raw: Any, layer: str | None, name: str, notes: Notes) -> AnnData:
    """Put the counts in `X`. The other layers stay, unless the counts are in `raw` and have other genes."""
    layers = {key: cells.layers[key] for key in cells.layers if key is not None}
    matrices = {"X": cells.X} | ({} if raw is None else {"raw": raw.X}) | layers
    matrices = {key: matrix for key, matrix in matrices.items() if matrix is not None}
    if layer is None:
        layer = "X" if "unit" in cells.uns else _find_counts(matrices, name)
        if layer != "X":
            notes.append(f"`X` of {name} does not hold counts, so they were taken from {layer!r}.")
    elif layer not in matrices:
        raise InputError(f"{name} has no layer {layer!r}. Choose from {examples(matrices, 20)}.")
    if layer == "X":
        return cells
    kept = {"uns": {key: value for key, value in cells.uns.items() if key not in ("log1p", "unit")}}
    kept |= {"obsm": dict(cells.obsm), "obsp": dict(cells.obsp)}
    if layer in layers or raw.var.index.equals(cells.var_names):
        var, kept = cells.var, kept | {"layers": layers, "varm": dict(cells.varm)}
    else:
        var = raw.var.join(cells.var[cells.var.columns.difference(raw.var.columns)][~cells.var_names.duplicated()])
    counts = streamable(matrices[layer], name)
    # Normalising `X` in place must not change the layer too.
    if layer in layers and (sparse.issparse(layers[layer]) or isinstance(layers[layer], np.ndarray)):
        counts = counts.copy()
    return AnnData(counts, cells.obs, var, **kept)


def _find_counts(matrices: dict[str, Any], name: str) -> str:
    def some_values(matrix: Any) -> np.ndarray:
        n_rows = matrix.shape[0]  # A matrix on disk takes no slice from the end, or past it.
        spans = (0, min(n_rows, _ROWS_CHECKED)), (max(n_rows - _ROWS_CHECKED, 0), n_rows)
        ends = [sparse.csr_matrix(matrix[start:stop]) for start, stop in spans]
        values = without_rounding_errors(np.concatenate([end.data for end in ends]))
        return np.sort(values[values != 0])

    def are_counts(values: np.ndarray) -> bool:
        return bool(values.size and (values >= 0).all() and (values % 1 == 0).all())

    if list(matrices) in ([], ["X"]):
        return "X"
    if "X" in matrices and are_counts(some_values(matrices["X"])):
        return "X"
    found = {key: values for key, matrix in matrices.items() if are_counts(values := some_values(matrix))}
    # `raw` often holds the counts of a layer, for more genes.
    if "raw" in found and len(found) == 2:
        layer = next(key for key in found if key != "raw")
        if matrices[layer].shape[1] < matrices["raw"].shape[1] and np.isin(found[layer], found["raw"]).all():
            return "raw"
    # Correcting for ambient RNA leaves decimals, so the name alone can tell the counts.
    if "counts" in found or ("counts" in matrices and not found):
        return "counts"
    if len({values.astype(float).tobytes() for values in found.values()}) > 1:
        raise InputError(
            f"`X` of {name} does not hold counts, and {examples(found, 10)} all may. Name one with `layer` (`--layer`)."
        )
    return next(iter(found), "X")
