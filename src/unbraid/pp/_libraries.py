"""Decide which bulk samples are fitted, and say why."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from unbraid._runtime._checks import examples
from unbraid.pp._pseudobulk import as_labels
from unbraid.pp._quality import KEPT, LEFT_OUT, assess_samples
from unbraid.pp._replicates import find_libraries, fingerprints
from unbraid.pp._units import dense_blocks


@dataclass(frozen=True)
class Libraries:
    """The outcome of the sample checks."""

    quality: pd.DataFrame
    unit: str
    fitted: np.ndarray
    """The input rows that name the fitted samples."""
    destination: np.ndarray
    """For each input row, the fitted sample that its values are added to, or -1."""
    replicates: pd.DataFrame
    """Each fitted `sample` that has technical replicates, with their `group`."""
    conflicts: pd.DataFrame
    """Where the sheet gives one library several values: `column`, `sample` (the fitted one), `member` and `value`."""
    findings: list[str]

    def merge(self, matrix: Any, out: np.ndarray) -> None:
        """Add the fitted samples' values to the zeros of `out`. Lanes in counts are summed, and others averaged."""
        for rows, block in dense_blocks(matrix):
            for destination, row in zip(self.destination[rows], block, strict=True):
                if destination >= 0:
                    out[destination] += row
        if self.unit != "counts":
            out /= np.bincount(self.destination[self.destination >= 0])[:, None]


def check_libraries(bulk: AnnData, unit: str | None) -> Libraries:
    """Leave out failed libraries and copies, and merge lanes."""
    quality, unit = assess_samples(bulk.X, bulk.obs_names, unit)
    findings = failure_findings(quality)
    (rows,) = np.nonzero(works := (quality["action"] == KEPT).to_numpy())
    found = find_libraries(fingerprints(bulk.X, works), unit).set_axis(rows)
    found = found.assign(sample=bulk.obs_names[rows])
    owner = pd.Series(rows, rows, copy=True)
    conflicts, copies, lanes = [], [], []
    merged = "summed" if unit == "counts" else "averaged"
    for _, members in found[found["library"].duplicated(keep=False)].groupby("library"):
        used = members.index[~members["copy"]]
        owner[members.index], name = used[0], members.at[used[0], "sample"]
        for row, sample, copy in members[["sample", "copy"]].itertuples():
            others = ", ".join(members["sample"].drop(row))
            kind = "lane of one library with" if len(used) > 1 and not copy else "same reads as"
            action = f"{LEFT_OUT}; {name} is kept" if copy else f"{merged} into {name}" if len(used) > 1 else KEPT
            quality.loc[row, ["problem", "action"]] = f"{kind} {others}", action
            copies += [f"{sample} = {name}"] * copy
        lanes += [" + ".join(members.loc[used, "sample"])] * (len(used) > 1)
        sheet = bulk.obs.iloc[members.index]
        for column in sheet.columns[sheet.nunique() > 1]:
            conflicts += [(str(column), name, *item) for item in as_labels(sheet[column]).dropna().items()]
    if copies:
        findings.append(f"Left out copies of other samples ({len(copies)}): {examples(copies, 6)}.")
    if lanes:
        findings.append(
            f"{merged.capitalize()} samples that differ by counting noise alone, as lanes of one library do, "
            f"into {len(lanes)}: {examples(lanes, 6)}."
        )
    fitted = np.unique(owner)
    destination = np.full(bulk.n_obs, -1)
    destination[rows] = np.where(found["copy"], -1, np.searchsorted(fitted, owner))
    replicates = found.loc[fitted, ["sample", "replicates"]].rename(columns={"replicates": "group"})
    return Libraries(
        quality,
        unit,
        fitted,
        destination,
        replicates[replicates["group"].duplicated(keep=False)].reset_index(drop=True),
        pd.DataFrame(conflicts, columns=["column", "sample", "member", "value"]).astype("category"),
        findings,
    )


def failure_findings(quality: pd.DataFrame) -> list[str]:
    """Say which libraries failed, in one sentence or none."""
    failed = quality.loc[quality["action"] == LEFT_OUT, "sample"]
    return [f"Left out failed libraries, with hardly any reads ({len(failed)}): {examples(failed, 10)}."][: len(failed)]
