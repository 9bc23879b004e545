"""Over-representation of gene sets in a list of genes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd
from scipy import stats

from unbraid._core._checks import InputError, examples

StrPath = str | os.PathLike[str]


def read_gene_sets(path: StrPath) -> dict[str, list[str]]:
    """Read a GMT file, or a GenAge table (`genage_human.csv` or `genage_models.csv`).

    Returns
    -------
    Each set's genes by its name. GenAge gives one set for each organism.
    """
    lines = [line for line in Path(path).read_text(encoding="utf-8-sig", errors="replace").splitlines() if line.strip()]
    if lines and "GenAge ID" in lines[0]:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding_errors="replace")
        organisms = table.get("organism", pd.Series("Homo sapiens", index=table.index))
        return {f"GenAge {organism}": list(genes) for organism, genes in table["symbol"].groupby(organisms)}
    rows = [line.split("\t") for line in lines]
    if not rows or min(map(len, rows)) < 3:
        raise InputError(
            f"{path} is neither GenAge nor GMT, whose lines hold a name, a description and genes, split by tabs."
        )
    return {name: [gene.strip() for gene in genes if gene.strip()] for name, _, *genes in rows}


def enrichment(
    genes: Iterable[str],
    gene_sets: StrPath | Mapping[str, Iterable[str]],
    *,
    background: Iterable[str],
    homologs: StrPath | pd.DataFrame | None = None,
    min_size: int = 5,
) -> pd.DataFrame:
    """Test which sets hold more of `genes` than chance would give (one-sided hypergeometric test).

    Parameters
    ----------
    genes
        The genes of interest, such as the top 100 of a ranking.
    gene_sets
        A file for :func:`read_gene_sets`, or genes by set name.
    background
        Every gene that could have been chosen, such as `model.genes`. The whole genome would be wrong:
        it makes any set of well-expressed genes look enriched.
    homologs
        A table, or a tab- or comma-separated file, whose first two columns pair the symbols of two species
        in either order. A gene is in a set if it or any of its homologs is.
    min_size
        Sets with fewer genes in the background are left out.

    Returns
    -------
    A row per set, most significant first: its `size` in the background, the `overlap`, the overlap `expected`
    by chance, their ratio `fold`, `p_value`, Benjamini-Hochberg `q`, and the overlapping `genes`.
    """
    chosen, universe = set(genes), set(background)
    if not chosen:
        raise InputError("`genes` is empty.")
    if stray := chosen - universe:
        raise InputError(
            f"{len(stray)} of the genes are not in the background ({examples(sorted(stray))}). It must hold them all."
        )
    sets = gene_sets if isinstance(gene_sets, Mapping) else read_gene_sets(gene_sets)
    partners = {} if homologs is None else _partners(homologs)
    rows = []
    for name, listed in sets.items():
        members = {match for gene in listed for match in (gene, *partners.get(gene, ()))} & universe
        if len(members) >= min_size:
            rows.append((name, len(members), len(members & chosen), ";".join(sorted(members & chosen))))
    if not rows:
        raise InputError(
            f"No set has {min_size} genes in the background ({examples(sorted(universe))}). "
            "Check that both use symbols, and pass `homologs` if their species differ."
        )
    table = pd.DataFrame(rows, columns=["gene_set", "size", "overlap", "genes"])
    table["expected"] = table["size"] * len(chosen) / len(universe)
    table["fold"] = table["overlap"] / table["expected"]
    table["p_value"] = stats.hypergeom.sf(table["overlap"] - 1, len(universe), table["size"], len(chosen))
    table["q"] = stats.false_discovery_control(table["p_value"])
    table["genes"] = table.pop("genes")
    return table.sort_values("p_value", kind="stable", ignore_index=True)


def _partners(homologs: StrPath | pd.DataFrame) -> dict[str, list[str]]:
    table = (
        homologs
        if isinstance(homologs, pd.DataFrame)
        else pd.read_csv(homologs, sep=r"[\t,]", header=None, engine="python")
    )
    if table.shape[1] < 2:
        raise InputError("The table of homologs needs two columns of symbols, one for each species.")
    partners: dict[str, list[str]] = {}
    for first, second in table.iloc[:, :2].dropna().to_numpy():
        partners.setdefault(first, []).append(second)
        partners.setdefault(second, []).append(first)
    return partners
