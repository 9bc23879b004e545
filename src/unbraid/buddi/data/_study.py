"""The training data, read from the registered fields into checked arrays."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from torch import Tensor

from unbraid._runtime._checks import InputError, examples
from unbraid._stats._design import Design
from unbraid.buddi.data._design import Coding, read_coding, read_design
from unbraid.buddi.data._fields import PROPORTIONS, SAMPLE, TECHNOLOGY, read_labels, read_sheet
from unbraid.buddi.data._patient_cells import CellResponse, cell_comparisons, read_patient_cells, reference_control
from unbraid.pp import _keys
from unbraid.pp._genes import find_markers, usable_genes
from unbraid.pp._identifiers import gene_identifiers
from unbraid.pp._profiles import Profiles, reference_profiles
from unbraid.pp._pseudobulk import as_labels

MIN_READS = 10
"""The mean count from which a gene informs the priors and the verdicts."""


def tensor(values: Any) -> Tensor:
    """Copy to a float32 tensor."""
    return torch.tensor(np.asarray(values), dtype=torch.float32)


@dataclass(frozen=True)
class Metadata:
    """What a model knows of its study. It is saved with the weights, so it says nothing of any one sample."""

    genes: pd.DataFrame
    """Identifiers, and flags: `measured` by the reference, `has_reads` in the bulk, and `selected` to fit samples."""
    cell_types: list[str]
    states: list[str]
    """The same as the types, unless the reference divides them."""
    type_of_state: np.ndarray
    cell_sizes: np.ndarray
    """Each type's RNA per cell in the bulk's genes."""
    coverage: np.ndarray
    """The part of each type's RNA that is in those genes."""
    shares_of: str
    unit: str
    depth: float
    """The total that normalised samples are scaled to."""
    coding: Coding
    contrasts: list[list[str]]
    """The named contrasts, each a level and its baseline."""
    technologies: list[str]
    """The pseudobulks' first."""

    @property
    def contrast_names(self) -> list[str]:
        """The design's effects, and then the named contrasts."""
        return [*self.coding.names, *(f"{level} vs {baseline}" for level, baseline in self.contrasts)]

    @property
    def comparisons(self) -> list[tuple[int, int | None]]:
        """For each contrast, the number of its effect, and that of its baseline if it is not the control."""
        levels = self.coding.levels
        named = [(levels.index(level), levels.index(baseline)) for level, baseline in self.contrasts]
        return [*((effect, None) for effect in range(len(self.coding.names))), *named]

    def to_state(self) -> dict[str, Any]:
        """Return plain values."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo `to_state`."""
        values: dict[str, Any] = state | {"coding": Coding(**state["coding"])}
        return cls(**values)


@dataclass(frozen=True)
class Study:
    """The training data. Arrays have a row for each row of the AnnData, or one for each gene."""

    metadata: Metadata
    names: pd.Index
    expression: np.ndarray
    scale: np.ndarray
    """Turns a row into counts: one for reads, and the factor to a million for any other unit."""
    is_bulk: np.ndarray
    is_validation: np.ndarray
    is_reference: np.ndarray
    """Flags the pseudobulks of the first reference's controls."""
    compared: np.ndarray
    """The rows of the bulk samples that `design` describes."""
    design: Design
    effects: np.ndarray
    labels: dict[str, np.ndarray]
    """The number of each row's `sample` (its subject or donor) and `technology`."""
    proportions: np.ndarray
    profiles: Profiles
    """By state."""
    donor_reads: list[sparse.csr_matrix]
    """For each type, genes by the first reference's donors and conditions."""
    markers: np.ndarray
    well_read: np.ndarray
    """Flags the genes with enough reads in the bulk that the reference could have shown, and that are not technical."""
    informative: np.ndarray
    """Flags the genes that are read well enough to inform priors and verdicts."""
    cell_responses: dict[str, CellResponse]
    """What the reference's patients show, by contrast or, if the bulk has no conditions, by their own condition."""
    people: np.ndarray
    """The subject of each compared sample, by name."""

    def counts(self, rows: np.ndarray, genes: np.ndarray | Tensor) -> Tensor:
        """Return `rows` by `genes`, both given as numbers."""
        return tensor(self.expression[np.ix_(rows, np.asarray(genes))] * self.scale[rows, None])

    def draw_genes(self, n: int) -> np.ndarray:
        """Return the markers and, up to `n` genes in all, informative ones by a lot that only their names decide."""
        lot = pd.util.hash_array(self.metadata.genes.index.to_numpy(object))
        others = np.flatnonzero(self.informative & ~self.markers)
        drawn = others[np.argsort(lot[others])][: max(n - self.markers.sum(), 0)]
        return np.union1d(np.flatnonzero(self.markers), drawn)


def read_comparison(
    sheet: pd.DataFrame, setup: dict[str, Any], subjects: pd.Series, *, with_condition: bool = True
) -> tuple[Coding, np.ndarray, Design]:
    """Return how the sheet's conditions are coded, which samples are compared, and their design."""
    control = None if setup["condition_key"] is None else setup["control"]  # Alone, it names the reference's controls.
    coding = read_coding(sheet, setup["condition_key"], control, subjects, setup["trend"], setup["interaction_key"])
    _contrasts(setup["contrasts"] or [], coding)
    modelled = coding if with_condition else Coding()
    compared = ~np.isnan(modelled.encode(sheet)).any(axis=1)
    covariates = setup["categorical_covariate_keys"] or [], setup["continuous_covariate_keys"] or []
    return coding, compared, read_design(sheet[compared], modelled, subjects[compared], *covariates)


def read_study(manager: AnnDataManager, setup: dict[str, Any], *, with_condition: bool) -> Study:
    """Read the study that was registered with the arguments `setup`. Without the condition, it is only a label."""
    adata, expression = manager.adata, manager.get_from_registry(REGISTRY_KEYS.X_KEY)
    settings, is_bulk = adata.uns[_keys.SETTINGS], (adata.obs[_keys.KIND] == _keys.BULK).to_numpy(copy=True)
    expression = expression.toarray() if sparse.issparse(expression) else np.asarray(expression)
    sheet, technology, samples = (
        read_sheet(manager, setup),
        read_labels(manager, TECHNOLOGY),
        read_labels(manager, SAMPLE),
    )
    if setup["subject_key"] is not None:
        samples[is_bulk] = sheet[setup["subject_key"]][is_bulk]
    coding, compared, design = read_comparison(sheet[is_bulk], setup, samples[is_bulk], with_condition=with_condition)
    compared, modelled = np.flatnonzero(is_bulk)[compared], coding if with_condition else Coding()
    effects = coding.encode(sheet)
    if coding.condition_key is not None:
        effects[~is_bulk & sheet[coding.condition_key].isna().to_numpy()] = 0
    technologies = list(dict.fromkeys([*technology[~is_bulk], *sorted(set(technology[is_bulk]))]))
    labels = {
        "sample": pd.Categorical(samples),
        "technology": pd.Categorical(technology, technologies),
    }

    types, totals = [str(name) for name in settings["cell_types"]], expression.sum(axis=1, dtype=float)
    control = reference_control(adata, setup["control"] if coding.control is None else coding.control)
    profiles = reference_profiles(adata, control, by="cell_state")
    scale = np.where(is_bulk & (settings["unit"] != "counts"), 1e6 / totals, 1).astype(np.float32)
    weights = np.isin(np.arange(len(totals)), compared) / len(compared)
    mean, cpm = np.stack([weights * scale, weights * 1e6 / totals]).astype(expression.dtype) @ expression
    usable = usable_genes(adata.var, profiles)
    markers, informative = find_markers(profiles, usable & (cpm > 1)), usable & (mean >= MIN_READS)
    if markers.sum() < 2 * len(profiles.names) or informative.sum() < 2 * len(profiles.names):
        raise InputError(
            f"The bulk and the reference share only {markers.sum()} usable markers and {informative.sum()} genes with "
            f"{MIN_READS} reads a sample, which is too few for {len(profiles.names)} cell types or states. Check that "
            "both have all genes, or merge similar types."
        )
    contrasts = [list(pair) for pair in _contrasts(setup["contrasts"] or [], coding)] if with_condition else []
    comparisons = cell_comparisons(adata, control, coding, contrasts) if with_condition else {}
    cells = read_patient_cells(adata, control, comparisons, pd.Series(profiles.types, profiles.names), informative)
    if cells.by_state:
        profiles = reference_profiles(adata, control, by="cell_state", responses=cells.by_state)
        markers = find_markers(profiles, usable & (cpm > 1))
    selected = adata.var["selected"].to_numpy(copy=True)
    first = (adata.obs[_keys.REFERENCE] == settings["references"]["name"].iloc[0]).to_numpy()
    metadata = Metadata(
        genes=gene_identifiers(adata.var).assign(measured=adata.var["measured"], has_reads=mean > 0, selected=selected),
        cell_types=types,
        states=profiles.names,
        type_of_state=pd.Index(types).get_indexer(profiles.types),
        cell_sizes=np.asarray(settings["cell_sizes"], float),
        coverage=np.asarray(settings["coverage"], float),
        shares_of=settings["shares_of"],
        unit=settings["unit"],
        depth=float(f"{np.median((totals * scale)[is_bulk]):.2g}"),
        coding=modelled,
        contrasts=contrasts,
        technologies=technologies,
    )
    return Study(
        metadata,
        adata.obs_names,
        expression,
        scale,
        is_bulk,
        (adata.obs[_keys.SPLIT] == "validation").to_numpy() & ~is_bulk,
        first & ~is_bulk & (effects == 0).all(axis=1),
        compared,
        design,
        effects[:, : len(modelled.names)],
        {name: source.codes.astype(np.int64) for name, source in labels.items()},
        _proportions(manager.get_from_registry(PROPORTIONS), types),
        profiles,
        _donor_reads(adata, types),
        markers,
        (adata.var["measured"] & ~adata.var["technical"]).to_numpy() & (mean >= MIN_READS),
        informative,
        cells.responses,
        samples.to_numpy(object)[compared],
    )


def _donor_reads(adata: AnnData, types: list[str]) -> list[sparse.csr_matrix]:
    groups = adata.uns[_keys.SETTINGS]["reference_groups"].astype(str)
    is_first = groups["reference"] == groups["reference"].iloc[0]
    donors = pd.get_dummies(groups["donor"] + "\t" + groups["condition"]).to_numpy(float)
    members = [donors * (is_first & (groups["cell_type"] == name)).to_numpy()[:, None] for name in types]
    return [sparse.csr_matrix(adata.varm["reference_counts"] @ sparse.csr_matrix(member)) for member in members]


def _proportions(known: pd.DataFrame | np.ndarray, types: list[str]) -> np.ndarray:
    if isinstance(known, pd.DataFrame):
        known = known.set_axis(_keys.storable(known.columns), axis=1)[_keys.storable(types)]
    return np.asarray(known, np.float32)


def _contrasts(pairs: list[Any], coding: Coding) -> list[tuple[str, str]]:
    """Check the named contrasts, and drop those that are made anyway."""
    if pairs and (coding.span is not None or coding.interaction_key is not None or coding.condition_key is None):
        raise InputError("Named contrasts compare levels of a condition, with no trend or interaction.")
    levels, checked = [str(coding.control), *coding.levels], []
    for pair in pairs:
        names = [] if isinstance(pair, str) else list(as_labels(pd.Series(list(pair), dtype=object)))
        if len(names) != 2 or len(set(names) & set(levels)) != 2:
            raise InputError(f"A contrast is two different levels out of {examples(levels, 20)}, not {pair!r}.")
        if names[0] == coding.control:
            raise InputError(f"The control is always a baseline: {names[1]!r} is compared with it anyway.")
        if names[1] != coding.control:
            checked.append((names[0], names[1]))
    return list(dict.fromkeys(checked))
