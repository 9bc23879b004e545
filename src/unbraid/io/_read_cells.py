"""Single cells and references, from any of their files to counts with labels."""

import re
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples
from unbraid.io._barcode_labels import add_labels
from unbraid.io._expression_tables import Options, read_expression
from unbraid.io._notes import Notes, repeats_allowed
from unbraid.io._scverse import is_scverse, library_errors, read_stored, streamable
from unbraid.io._text import read_lines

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
        An h5ad, h5mu or zarr; a 10x folder or h5; a loom; an rds of a Seurat object, a SingleCellExperiment or a
        matrix; or a table of genes × cells, which may be headed by their types.
    layer
        Where the counts are: a layer, ``"raw"`` or ``"X"``. By default they are `X` if that holds counts, and
        otherwise the one layer, or `raw`, that does.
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
    path, notes = Path(path).expanduser(), Notes()
    if not path.exists():
        raise InputError(f"There is no file {str(path)!r}. Check the name and the folder.")
    with repeats_allowed():
        with library_errors(path):
            data, raw = read_stored(path, backed) if is_scverse(path) else (_read_other(path, notes), None)
        if 0 in data.shape:
            raise InputError(f"{path.name} has {data.n_obs} rows and {data.n_vars} genes. Save the data again.")
        if isinstance(data, AnnData):
            data = _with_counts(data, raw, layer, path.name, notes)
        elif "rna" in data.mod:
            data.mod["rna"] = _with_counts(data["rna"], None, layer, path.name, notes)
        elif layer is not None:
            raise InputError(f"{path.name} has no modality 'rna' to take the layer {layer!r} from.")
        if labels is not None or (data.obs.columns.empty and not is_scverse(path)):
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


def _read_other(path: Path, notes: Notes) -> AnnData:
    name = path.name.lower().removesuffix(".gz")
    if path.is_dir() or name.endswith(".mtx"):
        return _read_mtx(path, notes)
    if name.endswith(".rds"):
        from unbraid.io._rds import read_rds

        return read_rds(path, notes)
    if name.endswith((".h5", ".loom")):
        import scanpy

        return scanpy.read_10x_h5(path) if name.endswith(".h5") else scanpy.read_loom(path, X_name="")
    table = read_expression(path, Options(repeats=True), notes)
    headings = pd.Series(table.samples)
    # R and pandas number a repeated heading B, B.1, B.2, and CIBERSORTx allows B.1, B.2 for every type.
    stems = headings.str.replace(r"\.\d+$", "", regex=True)
    repeated = stems.duplicated(keep=False)
    numbered = repeated.any() and (repeated | (stems != headings)).all()
    types = stems if numbered else stems.where(stems.isin(headings), headings)
    are_barcodes = headings.str.contains("[ACGT]{8}").all() or (types.is_unique and len(types) > 100)
    if are_barcodes:
        obs = pd.DataFrame(index=table.samples)
    else:
        if len(merged := headings[types != headings]):
            notes.append(f"Read numbered headings of {path.name}, such as {examples(merged)}, as repeats of a type.")
        obs = pd.DataFrame({"cell_type": pd.Categorical(types)}, anndata.utils.make_index_unique(table.samples, " "))
    values = table.values.astype(np.float32)
    return AnnData(sparse.csr_matrix(values), obs, table.var, {"unit": table.unit} if table.unit else {})


def _read_mtx(path: Path, notes: Notes) -> AnnData:
    """Read a 10x folder. scanpy's reader takes Cell Ranger's names only, and STARsolo and GEO have others."""
    found = [path] if path.is_file() else sorted(path.glob("[!.]*.mtx*")) or sorted(path.glob("**/[!.]*.mtx*"))
    found = [file for file in found if file.parent.name.startswith("filtered")] or found
    if len(found) != 1:
        names = examples(file.relative_to(path) for file in found)
        raise InputError(
            f"{path.name} holds several matrices ({names}). Give one of them, or join them in an h5ad."
            if found
            else f"The folder {path.name} holds no `matrix.mtx`. Give a 10x folder, or a file of cells."
        )
    (matrix,) = found
    prefix = re.sub(r"(counts?_?)?(matrix)?\.mtx(\.gz)?$", "", matrix.name)

    def lines(kind: str) -> pd.DataFrame:
        pattern = re.compile(rf"{re.escape(prefix)}(counts?)?[._-]?({kind})\.(tsv|txt)(\.gz)?")
        if (file := next((f for f in sorted(matrix.parent.iterdir()) if pattern.fullmatch(f.name)), None)) is None:
            raise InputError(f"There is no {prefix}{kind.split('|')[0]}.tsv beside {matrix.name}. Put it there.")
        return pd.DataFrame([line.rstrip("\n").split("\t") for line in read_lines(file, notes) if line.strip()])

    genes, barcodes, counts = lines("features|genes"), lines("barcodes"), anndata.io.read_mtx(matrix).X
    if counts.shape != (len(genes), len(barcodes)):
        raise InputError(
            f"{matrix.name} is {counts.shape[0]:,} by {counts.shape[1]:,}, but the files beside it list "
            f"{len(genes):,} genes and {len(barcodes):,} cells. They must be of one run, and have no header."
        )
    if 2 in genes and (other := genes[2] != "Gene Expression").nunique() > 1:
        notes.append(f"Left out {other.sum():,} features that are not genes: {examples(genes[2][other].unique())}.")
        genes, counts = genes[~other], counts[~other.to_numpy()]
    var = pd.DataFrame({"gene_ids": genes[0].tolist()}, genes[1 if 1 in genes else 0].tolist())
    return AnnData(counts.T.tocsr(), pd.DataFrame(index=barcodes[0].tolist()), var)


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
    return AnnData(streamable(matrices[layer], name), cells.obs, var, **kept)


def _find_counts(matrices: dict[str, Any], name: str) -> str:
    def some_values(matrix: Any) -> np.ndarray:
        n_rows = matrix.shape[0]  # A matrix on disk takes no slice from the end, or past it.
        spans = (0, min(n_rows, _ROWS_CHECKED)), (max(n_rows - _ROWS_CHECKED, 0), n_rows)
        ends = [sparse.csr_matrix(matrix[start:stop]) for start, stop in spans]
        return np.sort(np.concatenate([end.data[end.data != 0] for end in ends]))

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
    if len({values.astype(float).tobytes() for values in found.values()}) > 1:
        raise InputError(
            f"`X` of {name} does not hold counts, and {examples(found, 10)} all may. Name one with `layer` (`--layer`)."
        )
    return next(iter(found), "X")
