"""Seurat objects of versions 3 to 5."""

import re
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._runtime._checks import InputError, examples
from unbraid.io._notes import Notes
from unbraid.io.r._frames import to_frame, to_vector
from unbraid.io.r._matrices import Experiment, dimnames, transposed
from unbraid.io.r._values import RValue

# `Read10X` returns a matrix for each kind of feature, and Seurat 5 makes a layer of each.
_NOT_GENES = re.compile(r"Antibody|CRISPR|Multiplexing|Antigen|Peaks|Custom|Protein")


def seurat(stored: RValue, notes: Notes) -> Experiment:
    """Describe the layers of the assay that has the genes' raw counts, and the counts of each assay by its name."""
    obs = to_frame(stored["meta.data"])
    if "ident" not in obs:
        identities = pd.Series(to_vector(stored["active.ident"]), stored["active.ident"]["names"].names() or obs.index)
        obs["ident"] = pd.Categorical(identities.reindex(obs.index))
    assays = stored["assays"].items
    active = stored["active.assay"].names()
    main = max(assays, key=lambda name: _rank(name, assays[name], name in active))

    def read(name: str, layer: str) -> AnnData:
        if len(assays) > 1:
            notes.append(f"Read the assay {name!r}, and not {examples(other for other in assays if other != name)}.")
        if _is_corrected(name, assays[name]):
            notes.warn(
                f"The assay {name!r} holds counts that SCTransform brought to one depth. "
                "If you have the object with its raw counts, use that."
            )
        read_layer = _read_layers if assays[name]["layers"] else _read_slot
        values, cells, var = read_layer(assays[name], name, layer, notes)
        return AnnData(values, obs.loc[cells], var)

    matrices = {layer: partial(read, main, layer) for layer in _layer_names(assays[main])}
    for name, assay in assays.items() if matrices else ():
        if layers := _layer_names(assay):
            matrices.setdefault(name, partial(read, name, layers[0]))
    return Experiment("a Seurat object", matrices, obs)


def _rank(name: str, assay: RValue, is_active: bool) -> tuple[int, ...]:
    """Order the assays. The active one is often corrected or integrated, or is of antibodies or peaks.

    What is derived from the raw counts has no more genes or cells than they, and a panel of antibodies has fewer.
    """
    if assay["layers"]:
        n_genes, n_cells = (len(dimnames(assay[axis])[0]) for axis in ("features", "cells"))
    else:
        n_genes, n_cells = map(len, dimnames(assay["data"]))
    has_counts = "counts" in _layer_names(assay)
    is_rna = name.upper() == "RNA" and has_counts
    is_peaks = "ChromatinAssay" in assay.classes or name.lower() in ("atac", "peaks")
    is_raw = has_counts and not _is_corrected(name, assay)
    return is_rna, not is_peaks, n_genes, is_raw, has_counts, name == "originalexp", n_cells, is_active


def _is_corrected(name: str, assay: RValue) -> bool:
    return "SCTAssay" in assay.classes or name.startswith("SCT")


def _layer_names(assay: RValue) -> list[str]:
    """List the layers, counts first, without the endings that splitting gives them and without scaled values."""
    if assay["layers"]:
        names = {name.split(".")[0] for name in assay["layers"].items}
    else:
        names = {slot for slot in ("counts", "data") if all(dimnames(assay[slot]))}
    return sorted(names - {"scale"}, key=lambda name: (name != "counts", name))


def _read_slot(assay: RValue, name: str, slot: str, notes: Notes) -> tuple[sparse.csr_matrix, list[str], pd.DataFrame]:
    """Read a matrix of an assay from before Seurat 5."""
    genes, cells = dimnames(assay[slot])
    var = to_frame(assay["meta.features"])
    var = var[~var.index.duplicated()].reindex(genes)
    return transposed(assay[slot], f"x[[{name!r}]]@{slot}"), cells, var


def _read_layers(
    assay: RValue, name: str, layer: str, notes: Notes
) -> tuple[sparse.csr_matrix, list[str], pd.DataFrame]:
    """Join the parts of a layer of Seurat 5, such as `counts.1` and `counts.2`. Each has some cells and some genes."""
    has_gene = _membership(assay["features"])
    has_cell = _membership(assay["cells"])
    stored = assay["layers"].items
    parts = _parts_with_genes([part for part in stored if part.split(".")[0] == layer], has_gene, has_cell, notes)
    has_cell = has_cell.loc[has_cell[parts].any(axis=1), parts]
    is_kept = has_gene[parts].any(axis=1).to_numpy()
    blocks = []
    for part in parts:
        block = sparse.csr_matrix(transposed(stored[part], f"x[[{name!r}]][{part!r}]"), dtype=np.float32)
        columns = np.flatnonzero(has_gene[part].to_numpy()[is_kept]).astype(block.indices.dtype)
        blocks.append(
            sparse.csr_matrix((block.data, columns[block.indices], block.indptr), (block.shape[0], is_kept.sum()))
        )
    rows = np.concatenate([np.flatnonzero(has_cell[part]) for part in parts])
    values = blocks[0] if len(blocks) == 1 else sparse.vstack(blocks, format="csr")[rows.argsort()]
    return values, has_cell.index.tolist(), to_frame(assay["meta.data"], has_gene.index.tolist())[is_kept]


def _membership(stored: RValue) -> pd.DataFrame:
    """Read the table of which cells, or which genes, each layer has."""
    names, layers = dimnames(stored)
    return pd.DataFrame(stored.numbers().reshape(len(layers), len(names)).T == 1, names, layers)


def _parts_with_genes(parts: list[str], has_gene: pd.DataFrame, has_cell: pd.DataFrame, notes: Notes) -> list[str]:
    """Choose one part for each cell. A second part for the same cells is of other features, or a changed copy."""
    genes = [part for part in parts if not _NOT_GENES.search(part) or has_cell[parts].sum(axis=1).max() == 1] or parts
    chosen: list[str] = []
    for part in sorted(genes, key=lambda part: ("." in part, -has_gene[part].sum())):
        rivals = [other for other in chosen if (has_cell[other] & has_cell[part]).any()]
        if not rivals:
            chosen.append(part)
            continue
        is_covered = has_cell[rivals].any(axis=1)[has_cell[part]].all()
        shares_genes = has_gene[rivals].any(axis=1)[has_gene[part]].any()
        if not is_covered or (shares_genes and "." in rivals[0]):
            raise InputError(
                f"The layers {examples([*rivals, part], 10)} share cells. In R, remove all but one with "
                f"`x[['RNA']][{part!r}] <- NULL`, and save the object again."
            )
    if left_out := [part for part in parts if part not in chosen]:
        notes.append(f"Read the layers {examples(chosen)}, and not {examples(left_out)}.")
    return chosen
