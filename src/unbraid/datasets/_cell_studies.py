"""Single cells. Each data set has raw counts in `X` and gene symbols as names."""

import warnings

import anndata
import numpy as np
import pandas as pd
import pooch
from anndata import AnnData
from scipy import sparse

from unbraid.datasets._download import Downloads, Folder, columns, prepared
from unbraid.io import read_cells
from unbraid.io._notes import Notes, repeats_allowed
from unbraid.io._text import read_lines
from unbraid.pp._matching import sum_duplicate_genes


def kang(folder: Folder = None) -> AnnData:
    """Return PBMC of eight lupus patients, cultured with and without IFN-β.

    Kang et al. 2018, GEO GSE96583, as scverse hosts it for pertpy. Its control cells make a reference for BuDDI, and
    `condition` a target for StrastiveVI.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts, with `cell_type`, `donor` and `condition` (`ctrl` or `stim`) in `obs`.

    Examples
    --------
    >>> cells = ub.datasets.kang()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        cells = read_cells(downloads.get("scverse", "pertpy/kang_2018.h5ad"))
        cells.obs = cells.obs.assign(**columns(cells.obs, cell_type="cell_type", donor="replicate", condition="label"))
        return cells

    cells = prepared("kang-ifnb", folder, prepare)
    # A second name for the condition would look like a confounder of it.
    cells.obs = cells.obs.drop(columns=["label", "replicate"], errors="ignore")
    return cells


def heart_atlas(folder: Folder = None) -> AnnData:
    """Return scvi-tools' sample of the Heart Cell Atlas, without doublets and unassigned cells.

    Litviňuková et al. 2020. It mixes cells and nuclei, which `obs["cell_source"]` tells apart.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts, with `cell_type`, `donor` and `sex` in `obs`.

    Examples
    --------
    >>> cells = ub.datasets.heart_atlas()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        cells = read_cells(downloads.get("scverse", "scvi-tools/hca_subsampled_20k.h5ad"))
        cells.obs = cells.obs.assign(**columns(cells.obs, cell_type="cell_type", donor="donor", sex="gender"))
        del cells.obs["gender"]
        return cells[~cells.obs["cell_type"].isin(["doublets", "NotAssigned"])].copy()

    return prepared("heart-atlas", folder, prepare)


def pbmc3k(folder: Folder = None) -> AnnData:
    """Return 2,638 PBMC of one healthy donor.

    From 10x Genomics, as scverse hosts them for scanpy, with the labels of scanpy's tutorial.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts, with `cell_type` and `donor` in `obs`.

    Examples
    --------
    >>> cells = ub.datasets.pbmc3k()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About the format, which is that of an early anndata.
            cells = read_cells(downloads.get("scverse", "scanpy/pbmc3k_raw.h5ad"))
            labelled = read_cells(downloads.get("scverse", "scanpy/pbmc3k.h5ad", "pbmc3k_processed.h5ad"), layer="X")
        obs = columns(labelled.obs, cell_type="louvain").assign(donor="pbmc3k")
        return AnnData(cells[obs.index].X.copy(), obs, cells.var)

    return prepared("pbmc3k", folder, prepare)


def baron(folder: Folder = None) -> AnnData:
    """Return islet cells of four human donors, by inDrop.

    Baron et al. 2016, GEO GSE84133. A reference for :func:`fadista`.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts, with `cell_type` and `donor` in `obs`.

    Examples
    --------
    >>> cells = ub.datasets.baron()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        parts = []
        for number in range(1, 5):
            table = pd.read_csv(downloads.geo(f"GSM{2230756 + number}_human{number}_umifm_counts.csv.gz"), index_col=0)
            obs = columns(table, cell_type="assigned_cluster").assign(donor=f"human{number}")
            counts = table.drop(columns=["barcode", "assigned_cluster"])
            parts.append(
                AnnData(sparse.csr_matrix(counts.to_numpy(np.float32)), obs, pd.DataFrame(index=counts.columns))
            )
        return anndata.concat(parts)

    return prepared("baron-islets", folder, prepare)


def segerstolpe(folder: Folder = None) -> AnnData:
    """Return islet cells of six healthy donors and four with type 2 diabetes, by Smart-seq2.

    Segerstolpe et al. 2016, ArrayExpress E-MTAB-5061. A reference for :func:`fadista`. Cells that the authors did not
    classify, or that express the hormones of two types, are left out.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts of reads, with `cell_type`, `donor`, `condition` (`healthy` or `T2D`) and `sex` in `obs`.

    Examples
    --------
    >>> cells = ub.datasets.segerstolpe()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        sheet = pd.read_csv(downloads.get("ebi", "E-MTAB-5061/E-MTAB-5061.sdrf.txt"), sep="\t", index_col="Source Name")
        names = {"cell_type": "inferred cell type", "donor": "individual", "condition": "disease", "sex": "sex"}
        obs = columns(sheet, **{key: f"Characteristics [{name}]" for key, name in names.items()}).dropna()
        obs["cell_type"] = obs["cell_type"].str.removesuffix(" cell")
        obs["condition"] = np.where(obs["condition"].str.contains("diabetes"), "T2D", "healthy")
        obs = obs[~obs.index.duplicated() & (obs["cell_type"] != "not applicable")]
        path = downloads.get("ebi", "E-MTAB-5061/pancreas_refseq_rpkms_counts_3514sc.txt")
        # The header names each cell once. A row has a symbol, an accession, every RPKM, and then every count.
        lines = (line.rstrip("\n").split("\t") for line in read_lines(path, Notes()))
        order = pd.Index(next(lines)[1:])
        wanted = 2 + len(order) + pd.Series(range(len(order)), order)[obs.index].to_numpy()
        genes = []
        counts = []
        for row in lines:
            if not row[0].startswith(("ERCC_", "ERCC-", "eGFP")):
                genes.append(row[0])
                counts.append(np.array([row[column] for column in wanted], np.float32))
        with repeats_allowed():
            cells = AnnData(sparse.csr_matrix(np.stack(counts, axis=1)), obs, pd.DataFrame(index=genes))
        return sum_duplicate_genes(cells)

    cells = prepared("segerstolpe-t2d", folder, prepare)
    return cells[~cells.obs["cell_type"].str.startswith(("unclassified", "co-expression"))].copy()


def tabula_muris_senis(folder: Folder = None) -> AnnData:
    """Return liver cells of mice aged 3 to 24 months, by Smart-seq2.

    Tabula Muris Senis (2020), GEO GSE149590. The download holds every tissue, and takes some gigabytes of disk and
    memory.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts of reads, with `cell_type`, `donor`, `age` (in months) and `sex` in `obs`.

    Examples
    --------
    >>> cells = ub.datasets.tabula_muris_senis()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        packed = downloads.geo("GSM4505405_tabula-muris-senis-facs-official-raw-obj.h5ad.gz")
        path = packed.with_suffix("")
        pooch.Decompress(name=path.name)(str(packed), "download", None)
        cells = read_cells(path)
        obs = columns(
            cells.obs, cell_type="cell_ontology_class", donor="mouse.id", age="age", sex="sex", tissue="tissue"
        )
        obs["age"] = obs["age"].astype(str).str.removesuffix("m").astype(float)
        liver = AnnData(cells.X, obs, cells.var[[]])[obs["tissue"] == "Liver"].copy()
        path.unlink()
        return liver

    return prepared("tms-age", folder, prepare)


def sun_merfish(folder: Folder = None) -> AnnData:
    """Return MERFISH sections of two mouse brains: 4,788 cells and 200 genes.

    Sun et al. 2025, Nature 638:160, from the example in the authors' repository SpatialAgingClock. They divided each
    cell's counts by its volume, which is undone here.

    Parameters
    ----------
    folder
        Where the files are kept. By default the folder in `UNBRAID_DATA`, or else the user's cache.

    Returns
    -------
    Raw counts, with `cell_type`, `donor`, `age` and `region` in `obs`, and `obsm["spatial"]`.

    Examples
    --------
    >>> cells = ub.datasets.sun_merfish()  # doctest: +SKIP
    """

    def prepare(downloads: Downloads) -> AnnData:
        cells = read_cells(downloads.get("github", "sunericd/SpatialAgingClock/HEAD/data/small_data.h5ad"))
        obs = columns(cells.obs, cell_type="celltype", donor="mouse_id", age="age", region="region")
        scaled = cells.to_df().to_numpy(float)
        # In each of these cells, some gene has one molecule.
        steps = scaled / np.where(scaled > 0, scaled, np.inf).min(axis=1, keepdims=True)
        if not np.allclose(steps, steps.round(), atol=0.01):
            raise ValueError("Its values are not counts divided by a volume.")
        counts = sparse.csr_matrix(steps.round(), dtype=np.float32)
        return AnnData(counts, obs, cells.var[[]], obsm={"spatial": np.asarray(cells.obsm["spatial"])})

    return prepared("sun-spatial", folder, prepare)
