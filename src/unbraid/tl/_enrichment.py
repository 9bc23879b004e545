"""Gene sets: reading them, and testing them in a model's results or in a list of genes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import stats

from unbraid._runtime._checks import InputError, examples, require_column
from unbraid.io._lookups import read_homologs, read_sets
from unbraid.pp._matching import align_genes

StrPath = str | os.PathLike[str]
GeneSets: TypeAlias = StrPath | Mapping[str, Iterable[str]] | pd.DataFrame

_MIN_SIZE = 5
_GENE_FDR = 0.05
_EXPRESSION_BINS = 10
_COLUMNS = ["gene_set", "score", "q", "p_value", "size", "overlap", "expected", "genes"]


def read_gene_sets(path: StrPath) -> dict[str, list[str]]:
    r"""Read gene sets.

    Parameters
    ----------
    path
        A GMT file; a table with the columns `source` and `target`, as in decoupler, or `gene_set` and `gene`;
        or a GenAge table (`genage_human.csv` or `genage_models.csv`).

    Returns
    -------
    Each set's genes by its name. GenAge gives one set for each organism.

    Examples
    --------
    >>> _ = Path("sets.gmt").write_text("interferon\tmade up\tISG15\tMX1")
    >>> ub.tl.read_gene_sets("sets.gmt")
    {'interferon': ['ISG15', 'MX1']}
    """
    return read_sets(Path(path).expanduser())


def pathways(
    results: pd.DataFrame,
    gene_sets: GeneSets,
    *,
    var: pd.DataFrame | None = None,
    homologs: StrPath | pd.DataFrame | None = None,
    min_size: int = _MIN_SIZE,
) -> pd.DataFrame:
    """Score and test gene sets in each cell type.

    The score is the t statistic of decoupler's univariate linear model (Badia-i-Mompel et al., 2022) on the genes'
    effects. That model's own p-value takes genes for independent, which those of a pathway are not. So the test asks
    instead whether more of the set's genes changed, in the direction of its score, than among genes of like
    expression. It counts the genes at q < 0.05, less all the false calls that their q lets one expect in the type,
    since those tend to go together. Where no gene is called, no set is.

    Parameters
    ----------
    results
        A row for every gene that was tested in each type, as from :meth:`unbraid.BuDDI.differential_expression`:
        `cell_type`, `gene`, `log2fc` or `effect`, `q` and, optionally, `contrast` or `target`. A column `expression`,
        the gene's level in the type, allows for well-expressed genes being called more often.
    gene_sets
        A file for :func:`read_gene_sets`, genes by set name, or a table with the columns `source` and `target`.
    var
        The data's `var`, if the genes are named by IDs and it has their symbols.
    homologs
        As for :func:`enrichment`.
    min_size
        Sets with fewer tested genes are left out.

    Returns
    -------
    A row for each type and set, surest first within a contrast: `contrast` or `target`, `cell_type`, `gene_set`,
    `score` (positive if the set goes up), `q` (Benjamini-Hochberg, over a contrast's types and sets), `p_value`,
    the set's `size`, its `overlap` with the called genes, the overlap `expected` by chance, and those `genes`.

    Examples
    --------
    >>> genes = [f"gene{i}" for i in range(100)]
    >>> results = pd.DataFrame({"cell_type": "B", "gene": genes, "log2fc": 0.0, "q": 0.9})
    >>> results.loc[:7, ["log2fc", "q"]] = 2.0, 0.001
    >>> table = ub.tl.pathways(results, {"induced": genes[:10], "other": genes[50:60]})
    >>> table.query("q < 0.05")[["cell_type", "gene_set", "overlap"]]
      cell_type gene_set  overlap
    0         B  induced        8
    """
    effect = "effect" if "effect" in results else "log2fc"
    for key in ("cell_type", "gene", effect, "q"):
        require_column(results, key, "`results`", complete=False)
    comparisons = [key for key in ("contrast", "target") if key in results]
    keys = [*comparisons, "cell_type"]
    results = results[np.isfinite(results[effect])].astype({"gene": str})
    genes = pd.Index(results["gene"].unique())
    net = _net(gene_sets, genes if var is None else var[~var.index.duplicated()].reindex(genes), homologs, min_size)
    tables = [
        _test_sets(tested.set_index("gene").rename(columns={effect: "effect"}), net, min_size).assign(
            **dict(zip(keys, labels, strict=True))
        )
        for labels, tested in results.groupby(keys, observed=True, sort=False)
    ]
    if not (tables := [table for table in tables if len(table)]):
        return pd.DataFrame(columns=[*keys, *_COLUMNS])
    table = pd.concat(tables, ignore_index=True)
    family = table.groupby(comparisons, sort=False).ngroup() if comparisons else pd.Series(0, table.index)
    table["q"] = table["p_value"].groupby(family).transform(stats.false_discovery_control)
    order = np.lexsort((-table["score"].abs(), table["q"], family))
    return table.iloc[order].reset_index(drop=True)[[*keys, *_COLUMNS]]


def require_overlap(gene_sets: GeneSets, var: pd.DataFrame) -> None:
    """Stop, before any training, if :func:`pathways` would find no set to test among these genes."""
    _net(gene_sets, var[~var.index.duplicated()], None, _MIN_SIZE)


def _test_sets(genes: pd.DataFrame, net: pd.DataFrame, min_size: int) -> pd.DataFrame:
    import decoupler

    if genes.index.has_duplicates:
        raise InputError(f"`results` has {examples(genes.index[genes.index.duplicated()])} twice in one cell type.")
    net = net[net["target"].isin(genes.index)]
    sizes = net.groupby("source")["target"].transform("size")
    net = net[(sizes >= min_size) & (sizes < len(genes))]
    if net.empty:
        return pd.DataFrame()
    scores = pd.Series(0.0, net["source"].unique())
    if genes["effect"].nunique() > 1:
        scores = decoupler.mt.ulm(genes[["effect"]].T.astype(float), net, tmin=min_size, empty=False)[0].iloc[0]
    called = pd.DataFrame({sign: (genes["q"] < _GENE_FDR) & (sign * genes["effect"] > 0) for sign in (1, -1)})
    rank = genes["expression"].fillna(0).rank(pct=True) if "expression" in genes else pd.Series(1.0, genes.index)
    chance = called.groupby(np.ceil(rank * _EXPRESSION_BINS)).transform("mean")
    rows, side = genes.index.get_indexer(net["target"]), (net["source"].map(scores) < 0).to_numpy(int)
    # How many of the calls that are at least as sure as a gene's are expected to be false.
    false = (genes["q"] * genes["q"].rank(method="max")).to_numpy()
    members = net.assign(called=called.to_numpy()[rows, side], chance=chance.to_numpy()[rows, side], false=false[rows])
    table = members.groupby("source").agg(
        size=("called", "size"), overlap=("called", "sum"), expected=("chance", "sum")
    )
    calls = members[members["called"]]
    beyond_false = calls.groupby("source")["false"].rank(method="max") - calls["false"]
    sure = np.floor(beyond_false.groupby(calls["source"]).max()).reindex(table.index, fill_value=0)
    # The binomial tail bounds that of unequal chances (Hoeffding, 1956). The score chose one of two directions.
    p_value = 2 * stats.binom.sf(sure - 1, table["size"], table["expected"] / table["size"])
    table = table.assign(score=scores, genes=_joined(calls), p_value=p_value.clip(max=1))
    return table.fillna({"genes": ""}).rename_axis("gene_set").reset_index()


def enrichment(
    genes: Iterable[str],
    gene_sets: GeneSets,
    *,
    background: Iterable[str],
    homologs: StrPath | pd.DataFrame | None = None,
    min_size: int = _MIN_SIZE,
) -> pd.DataFrame:
    """Test which sets hold more of `genes` than chance would give, by decoupler's one-sided Fisher test.

    The test takes the list as given. For a model's tests of genes, use :func:`pathways`.

    Parameters
    ----------
    genes
        The genes of interest, such as the top 100 of a ranking.
    gene_sets
        A file for :func:`read_gene_sets`, genes by set name, or a table with the columns `source` and `target`.
    background
        Every gene that could have been chosen, such as `model.genes`. The whole genome would be wrong:
        it makes any set of well-expressed genes look enriched.
    homologs
        A table or file whose first two columns pair the symbols of two species in either order, or MGI's
        `HOM_MouseHumanSequence.rpt` or `HMD_HumanPhenotype.rpt`. A gene is in a set if it or any of its homologs is.
    min_size
        Sets with fewer genes in the background are left out.

    Returns
    -------
    A row per set, most significant first: its `size` in the background, the `overlap`, the overlap `expected`
    by chance, their ratio `fold`, `p_value`, Benjamini-Hochberg `q`, and the overlapping `genes`.

    Examples
    --------
    >>> genes = [f"gene{i}" for i in range(100)]
    >>> table = ub.tl.enrichment(genes[:5], {"first": genes[:10]}, background=genes)
    >>> table[["gene_set", "overlap", "fold"]]
      gene_set  overlap  fold
    0    first        5  10.0
    """
    import decoupler

    chosen, universe = set(genes), set(background)
    if not chosen:
        raise InputError("`genes` is empty.")
    if stray := chosen - universe:
        raise InputError(
            f"{len(stray)} of the genes are not in the background ({examples(sorted(stray))}). It must hold them all."
        )
    net = _net(gene_sets, pd.Index(sorted(universe)), homologs, min_size)
    tests = decoupler.mt.query_set(chosen, net, n_bg=len(universe), tmin=min_size).set_index("source")
    found = net["target"].isin(chosen)
    table = found.groupby(net["source"], sort=False).agg(size="size", overlap="sum")
    table["expected"] = table["size"] * len(chosen) / len(universe)
    table["fold"] = table["overlap"] / table["expected"]
    table = table.assign(p_value=tests["pval"], q=tests["padj"], genes=_joined(net[found])).fillna({"genes": ""})
    return table.rename_axis("gene_set").reset_index().sort_values("p_value", kind="stable", ignore_index=True)


def _joined(net: pd.DataFrame) -> pd.Series:
    return net.sort_values("target").groupby("source")["target"].agg(";".join).astype(object)


def _net(
    gene_sets: GeneSets, genes: pd.DataFrame | pd.Index, homologs: StrPath | pd.DataFrame | None, min_size: int
) -> pd.DataFrame:
    """Return decoupler's table of `source` and `target`, with the sets' genes under the names of `genes`."""
    if isinstance(gene_sets, pd.DataFrame):
        net = pd.DataFrame({key: require_column(gene_sets, key, "`gene_sets`") for key in ("source", "target")})
        if "weight" in gene_sets and (gene_sets["weight"] < 0).any():
            raise InputError("`gene_sets` has negative weights, which a set cannot hold. Keep the positive ones.")
    else:
        sets = gene_sets if isinstance(gene_sets, Mapping) else read_gene_sets(gene_sets)
        net = pd.DataFrame([(name, gene) for name in sets for gene in sets[name]], columns=["source", "target"])
    net = net.astype(str)
    if homologs is not None:
        pairs = homologs if isinstance(homologs, pd.DataFrame) else read_homologs(homologs)
        if pairs.shape[1] < 2:
            raise InputError("The table of homologs needs two columns of symbols, one for each species.")
        both = pairs.iloc[:, :2].dropna().to_numpy()
        partners = net.merge(pd.DataFrame(np.vstack([both, both[:, ::-1]]), columns=["target", "partner"]))
        net = pd.concat([net, partners.assign(target=partners["partner"])[net.columns]])
    listed, names = pd.Index(net["target"].unique()), genes.index if isinstance(genes, pd.DataFrame) else genes
    ours, theirs = align_genes(genes, listed).nonzero()
    net = net.merge(pd.DataFrame({"target": listed[theirs], "gene": names[ours]}))
    net = net.assign(target=net["gene"])[["source", "target"]].drop_duplicates()
    net = net[net.groupby("source")["target"].transform("size") >= min_size]
    if net.empty:
        raise InputError(
            f"No set has {min_size} of the genes ({examples(names)}); the sets have {examples(listed)}. Use sets for "
            "the same species, or pass `homologs` in Python."
        )
    return net
