"""The sheet's row for each sample."""

import re
from collections import defaultdict
from collections.abc import Collection

import pandas as pd

from unbraid._runtime._checks import InputError, examples
from unbraid.io._names import sample_of_file
from unbraid.io._notes import Notes


def refuse_transposed(listed: Collection[str], samples: Collection[str], genes: Collection[str]) -> None:
    """Stop if the sheet's names are found where the genes should be."""
    misplaced = [gene for gene in genes if gene in listed]
    if len(misplaced) > sum(sample in listed for sample in samples) and 2 * len(misplaced) >= len(genes):
        raise InputError(
            f"The expression table is transposed: the sheet's samples ({examples(misplaced)}) are where its genes "
            "should be. Transpose it: a table needs genes in rows, and an h5ad needs samples in rows."
        )


def join_sheet(sheet: pd.DataFrame, samples: pd.Index, notes: Notes) -> pd.DataFrame:
    """Put the sheet's rows in the order of `samples`, under those names."""
    if len(_match(samples, sheet.index.unique())) < len(samples):
        sheet = _indexed_by_other_column(sheet, samples, notes)
    sheet = merge_runs(sheet, notes)
    rows = _match(samples, sheet.index)
    unused = sheet.index[~sheet.index.isin(rows.values())]
    if absent := [sample for sample in samples if sample not in rows]:
        left_over = f" The sheet's unmatched rows are {examples(unused)}." if len(unused) else ""
        raise InputError(
            f"The sample sheet lacks {len(absent):,} of the {len(samples):,} samples: {examples(absent, 10)}."
            f"{left_over} Give each sample a row of the same name below the sheet's header, or remove it from the "
            "expression table."
        )
    if loose := [f"{sample} = {rows[sample]}" for sample in samples if rows[sample] != sample]:
        notes.warn(f"Matched samples to the sheet by another spelling ({len(loose):,}): {examples(loose)}.")
    if len(unused):
        notes.warn(
            f"Left out rows of the sheet that have no sample in the table ({len(unused):,}): {examples(unused, 20)}."
        )
    obs = sheet.loc[[rows[sample] for sample in samples]].set_axis(samples)
    for column in obs.select_dtypes("category"):
        obs[column] = obs[column].cat.remove_unused_categories()
    return obs


def merge_runs(sheet: pd.DataFrame, notes: Notes) -> pd.DataFrame:
    """Keep one row for each name. A value on which its rows disagree is left blank."""
    if sheet.index.is_unique:
        return sheet
    runs = sheet.groupby(level=0, sort=False)
    torn = runs.nunique() > 1
    notes.append(f"Merged the sheet's {len(sheet):,} rows into {len(torn):,} samples.")
    # A column with a value of its own in every row names the runs or their files.
    if (doubtful := torn.loc[:, [not sheet[column].is_unique for column in torn]]).any(axis=None):
        notes.warn(
            f"The sheet has several rows for {examples(doubtful.index[doubtful.any(axis=1)])} that disagree on "
            f"{examples(doubtful.columns[doubtful.any()], 10)}. Those values were left blank: to use them, make the "
            "rows agree."
        )
    return runs.first().mask(torn)


def _match(samples: pd.Index, listed: pd.Index) -> dict[str, str]:
    """Pair equal names, and then those that differ by case, a file's path or R's renaming, if only one way."""
    rows = {sample: sample for sample in samples if sample in listed}
    spellings, files = defaultdict(set), defaultdict(set)
    for name in listed.difference(samples):
        files[name.casefold()].add(name)
        in_r = re.sub(r"[^\w.]", ".", name if name[:1].isalpha() else f"X{name}")
        for spelling in (name, in_r, sample_of_file(name)):
            spellings[spelling.casefold()].add(name)
    claims = defaultdict(list)
    for sample in samples.difference(listed):
        names = spellings[sample.casefold()] or files[sample_of_file(sample).casefold()]
        if accession := re.match(r"GSM\d+(?=[_.-])", sample):  # GEO starts a file's name with its sample's.
            names = names or files[accession[0].casefold()]
        if len(names) == 1:
            claims[min(names)].append(sample)
    return rows | {claimants[0]: name for name, claimants in claims.items() if len(claimants) == 1}


def _indexed_by_other_column(sheet: pd.DataFrame, samples: pd.Index, notes: Notes) -> pd.DataFrame:
    """Index the sheet by a column that names every sample, if there is one."""
    columns = {column: pd.Index([str(cell) for cell in sheet[column]]) for column in sheet.columns}
    matched = {column: _match(samples, names.unique()) for column, names in columns.items()}
    fitting = [column for column in columns if len(matched[column]) == len(samples)]
    # Several columns may do, as GDC's File ID and File Name, if they choose the same rows.
    chosen = {tuple(columns[c].get_indexer_for([matched[c][sample] for sample in samples])) for c in fitting}
    if len(chosen) != 1:
        return sheet
    (notes.append if fitting[0] == "File ID" else notes.warn)(
        f"Took the samples' names from the sheet's column {fitting[0]!r}."
    )
    return sheet.assign(name_in_sheet=pd.Categorical(sheet.index)).set_axis(columns[fitting[0]])
