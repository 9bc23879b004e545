"""The output of 10x's Cell Ranger, and of the programs that imitate it."""

import re
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.io import mmread

from unbraid._runtime._checks import InputError, examples
from unbraid._runtime._limits import require_memory
from unbraid.io._compressed import open_unpacked
from unbraid.io._notes import Notes
from unbraid.io._scverse import unpacked_size
from unbraid.io._text import read_lines
from unbraid.io._unread import export_in_r

FEWER_CELLS = "Keep fewer cells, or save them as an h5ad, which can stay on disk."

# With several genomes, each gene's ID and name start with its genome's, which underscores pad to one length.
_GENOME_PREFIX = r"^(.+?)_+ENS[A-Z]*G\d"


def read_h5(path: Path, notes: Notes) -> AnnData:
    """Read the genes of a 10x h5 file."""
    import scanpy

    with h5py.File(path, "r") as file:
        if "active.ident" in file:
            raise export_in_r(path, "SeuratDisk's h5Seurat", "SeuratDisk::LoadH5Seurat({})")
        groups = [name for name, group in file.items() if isinstance(group, h5py.Group) and "barcodes" in group]
        require_memory(2 * unpacked_size(file), f"Reading {path.name}", FEWER_CELLS)
    if not groups:
        raise InputError(f"{path.name} is not a 10x file of counts. If it is an h5ad or a loom, give it that ending.")
    if "matrix" in groups:
        cells = scanpy.read_10x_h5(path)
    else:
        # Until Cell Ranger 3, each genome had its own matrix, with its own cells.
        parts = {genome: scanpy.read_10x_h5(path, genome=genome) for genome in groups}
        cells = anndata.concat(parts, axis="var", join="outer", label="genome")
    return _without_genome_prefixes(cells, notes)


def read_mtx(path: Path, notes: Notes) -> AnnData:
    """Read a 10x folder. scanpy's reader takes Cell Ranger's names only, and STARsolo and GEO have others."""
    matrix = _find_matrix(path)
    prefix = re.sub(r"(counts?_?)?(matrix)?\.mtx(\.gz)?$", "", matrix.name)
    genes = _read_beside(matrix, prefix, "features|genes", notes)
    barcodes = _read_beside(matrix, prefix, "barcodes", notes)
    with open_unpacked(matrix, FEWER_CELLS, copies=2) as (content, _):
        stored = mmread(content)
    if stored.shape != (len(genes), len(barcodes)):
        raise InputError(
            f"{matrix.name} is {stored.shape[0]:,} by {stored.shape[1]:,}, but the files beside it list "
            f"{len(genes):,} genes and {len(barcodes):,} cells. They must be of one run, and have no header."
        )
    counts = sparse.csr_matrix(stored.T, dtype=np.float32)
    if 2 in genes and (other := genes[2] != "Gene Expression").nunique() > 1:
        notes.append(f"Left out {other.sum():,} features that are not genes: {examples(genes[2][other].unique())}.")
        genes = genes[~other]
        counts = counts[:, ~other.to_numpy()]
    var = pd.DataFrame({"gene_ids": genes[0].tolist()}, genes[1 if 1 in genes else 0].tolist())
    genomes = var["gene_ids"].str.extract(_GENOME_PREFIX)[0]
    if genomes.value_counts().max() > len(genomes) / 4:  # Not an ID joined to its own symbol.
        var["genome"] = genomes.fillna("other").to_numpy()
    return _without_genome_prefixes(AnnData(counts, pd.DataFrame(index=barcodes[0].tolist()), var), notes)


def _find_matrix(path: Path) -> Path:
    found = [path] if path.is_file() else sorted(path.glob("[!.]*.mtx*")) or sorted(path.glob("**/[!.]*.mtx*"))
    found = [file for file in found if file.parent.name.startswith("filtered")] or found
    if not found:
        raise InputError(f"The folder {path.name} holds no `matrix.mtx`. Give a 10x folder, or a file of cells.")
    if len(found) > 1:
        names = examples(file.relative_to(path) for file in found)
        raise InputError(f"{path.name} holds several matrices ({names}). Give one of them, or join them in an h5ad.")
    return found[0]


def _read_beside(matrix: Path, prefix: str, kind: str, notes: Notes) -> pd.DataFrame:
    pattern = re.compile(rf"{re.escape(prefix)}(counts?)?[._-]?({kind})\.(tsv|txt)(\.gz)?")
    file = next((file for file in sorted(matrix.parent.iterdir()) if pattern.fullmatch(file.name)), None)
    if file is None:
        raise InputError(f"There is no {prefix}{kind.split('|')[0]}.tsv beside {matrix.name}. Put it there.")
    return pd.DataFrame([line.rstrip("\n").split("\t") for line in read_lines(file, notes) if line.strip()])


def _without_genome_prefixes(cells: AnnData, notes: Notes) -> AnnData:
    """Give the genes of several genomes their usual names, so that those of the bulk's species match."""
    if "genome" not in cells.var:
        return cells
    genomes = cells.var["genome"].astype(str).to_numpy()
    prefix = "^(?:" + "|".join(map(re.escape, sorted(set(genomes), key=len, reverse=True))) + ")_+"
    given = cells.var_names
    names = given.str.replace(prefix, "", regex=True)
    if names.equals(given):
        return cells
    reads = pd.Series(np.asarray(cells.X.sum(axis=0)).ravel()).groupby(genomes).sum().sort_values(ascending=False)
    # Humans and mice both have a C3. The genome with the most reads keeps such a name, lest the two be summed.
    is_main = genomes == reads.index[0]
    taken = ~is_main & names.isin(names[is_main])
    cells.var["prefixed_name"] = given
    cells.var["gene_ids"] = cells.var["gene_ids"].astype(str).str.replace(prefix, "", regex=True)
    cells.var_names = names.where(~taken, pd.Index(genomes) + "_" + names)
    if len(reads) == 1:
        return cells
    shares = ", ".join(f"{genome} ({share:.0%} of the counts)" for genome, share in (reads / reads.sum()).items())
    notes.warn(
        f"The cells were counted against several genomes: {shares}. All genes are kept, without the genome's prefix. "
        "If there are cells of another species than you study, leave them out of the labels."
    )
    return cells
