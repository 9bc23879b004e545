"""Read and check what `combine` and `setup_anndata` were given."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from unbraid._core._checks import InputError, examples, require_column
from unbraid._core._limits import MAX_SAMPLES
from unbraid.buddi._cohort import PSEUDOCOUNT_READS
from unbraid.buddi._design import Coding, Design, read_coding, read_design
from unbraid.pp import _keys
from unbraid.pp._profiles import Profiles, reference_profiles
from unbraid.pp._pseudobulk import as_labels
from unbraid.pp._units import check_expression

_MAX_TREND_CLASSES = 10


@dataclass(frozen=True)
class Vocabulary:
    """What a model knows of its study. It is saved with the weights."""

    genes: pd.DataFrame
    """`measured` by the reference, `selected` for the networks, and `has_reads` in the compared samples."""
    cell_types: list[str]
    cell_sizes: np.ndarray
    shares_of: str
    unit: str
    pseudocount: float
    """In CPM."""
    coding: Coding
    classes: dict[str, list[str]]
    """The labels of each source of variation. The first technology is the pseudobulks'."""
    class_effects: np.ndarray
    """The perturbation's classes by effects."""
    samples: pd.Index
    """The bulk samples."""
    effects: np.ndarray
    """Bulk samples by effects; NaN for a sample that is left out of the comparisons."""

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
    """The training data. Arrays have a row for each row of the AnnData, unless they say otherwise."""

    vocabulary: Vocabulary
    expression: np.ndarray
    is_bulk: np.ndarray
    is_validation: np.ndarray
    labels: dict[str, np.ndarray]
    """Class numbers; -1 where unknown."""
    effects: np.ndarray
    proportions: np.ndarray
    profiles: Profiles
    var: pd.DataFrame
    compared: np.ndarray
    """Flags, among the bulk samples, those that `design` describes."""
    design: Design
    contrasts: list[tuple[str, str]]


def dense(adata: AnnData, layer: str | None = None) -> np.ndarray:
    """Return `X` or a layer as an array."""
    if layer is not None and layer not in adata.layers:
        raise InputError(f"There is no layer {layer!r}. The layers are {examples(adata.layers, 20) or 'none'}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def read_study(adata: AnnData, setup: dict[str, Any], *, with_condition: bool = True) -> Study:
    """Read the study that the arguments of `setup_anndata` describe. Without the condition, it is only a label."""
    if _keys.SETTINGS not in adata.uns or "reference_counts" not in adata.varm:
        raise InputError("BuDDI needs bulk samples and a reference in one AnnData. Make it with `unbraid.pp.combine`.")
    settings, expression = adata.uns[_keys.SETTINGS], dense(adata, setup["layer"])
    check_expression(expression, adata.obs_names, "combined data")
    technology = as_labels(require_column(adata.obs, setup["technology_key"], "`adata.obs`"))
    is_bulk = (adata.obs[_keys.KIND] == _keys.BULK).to_numpy(copy=True)
    if not 0 < is_bulk.sum() <= MAX_SAMPLES or is_bulk.all():
        raise InputError(
            f"BuDDI takes 1 to {MAX_SAMPLES} bulk samples beside their pseudobulks, not {is_bulk.sum()} "
            f"beside {(~is_bulk).sum()}. Choose the samples before `combine`."
        )
    sheet, key = adata.obs[is_bulk], setup["condition_key"]
    samples = as_labels(require_column(adata.obs, setup["sample_key"], "`adata.obs`"))
    if setup["subject_key"] is not None:
        samples[is_bulk] = as_labels(require_column(sheet, setup["subject_key"], "the sample sheet"))
    subjects = samples[is_bulk]

    coding = read_coding(sheet, key, setup["control"], subjects, setup["trend"], setup["interaction_key"])
    effects = coding.encode(adata.obs)
    treated_reference = key is not None and bool(adata.obs[key][~is_bulk].notna().any())
    if not treated_reference:
        effects[~is_bulk] = 0
    modelled = coding if with_condition else Coding()
    compared = ~np.isnan(modelled.encode(sheet)).any(axis=1)
    covariates = setup["categorical_covariate_keys"] or [], setup["continuous_covariate_keys"] or []
    design = read_design(sheet[compared], modelled, subjects[compared], *covariates)

    perturbation, class_effects = _perturbation_classes(effects, coding)
    technologies = list(dict.fromkeys([*technology[~is_bulk], *sorted(set(technology[is_bulk]))]))
    sources = {
        "sample": pd.Categorical(samples),
        "technology": pd.Categorical(technology, technologies),
        "perturbation": perturbation,
    }
    types = list(settings["cell_types"])
    depth = float(np.median(expression[is_bulk].sum(axis=1)))
    vocabulary = Vocabulary(
        genes=adata.var[["measured", "selected"]].assign(has_reads=expression[is_bulk][compared].any(axis=0)),
        cell_types=types,
        cell_sizes=np.asarray(settings["cell_sizes"], float),
        shares_of=settings["shares_of"],
        unit=settings["unit"],
        pseudocount=PSEUDOCOUNT_READS * 1e6 / depth if settings["unit"] == "counts" else 1.0,
        coding=modelled,
        classes={name: list(source.categories) for name, source in sources.items()},
        class_effects=class_effects[:, : len(modelled.names)],
        samples=sheet.index,
        effects=modelled.encode(sheet),
    )
    return Study(
        vocabulary,
        expression,
        is_bulk,
        (adata.obs[_keys.SPLIT] == "validation").to_numpy() & ~is_bulk,
        {name: source.codes.astype(np.int64) for name, source in sources.items()},
        effects[:, : len(modelled.names)],
        _known_proportions(adata, setup["proportions_key"], types),
        reference_profiles(adata, _reference_condition(settings["reference_groups"], coding, types)),
        adata.var,
        compared,
        design,
        _contrasts(setup["contrasts"] or [], coding) if with_condition else [],
    )


def _perturbation_classes(effects: np.ndarray, coding: Coding) -> tuple[pd.Categorical, np.ndarray]:
    """Group rows by their effects, with a long trend cut into bins. Returns the groups and their mean effects."""
    known = ~np.isnan(effects).any(axis=1)
    rounded = effects[known]
    if len(np.unique(rounded, axis=0)) > _MAX_TREND_CLASSES and coding.span is not None:
        rounded = (rounded * (_MAX_TREND_CLASSES // 2 - 1)).round()
    codes = np.full(len(effects), -1)
    codes[known] = np.unique(rounded[:, ::-1], axis=0, return_inverse=True)[1].ravel()
    means = np.stack([effects[codes == code].mean(axis=0) for code in range(codes.max() + 1)])
    names = [
        ", ".join(
            name if coding.span is None else f"{name} {coding.span[0] + value * coding.unit:.4g}"
            for name, value in zip(coding.names, row, strict=True)
            if value
        )
        or str(coding.control or "control")
        for row in means
    ]
    return pd.Categorical.from_codes(codes, names), means


def _reference_condition(groups: pd.DataFrame, coding: Coding, types: list[str]) -> str | None:
    """Choose the reference cells that stand for the controls."""
    conditions = groups["condition"].astype(str)
    if coding.control is None or (conditions == "").all():
        return None
    lacking = sorted(set(types) - set(groups["cell_type"][conditions == coding.control]))
    if lacking:
        raise InputError(
            f"The reference has no cells of {examples(lacking)} in the control condition {coding.control!r}. "
            f"Its conditions are {examples(sorted(set(conditions)), 20)}."
        )
    return coding.control


def _known_proportions(adata: AnnData, key: str, types: list[str]) -> np.ndarray:
    known = adata.obsm.get(key)
    if isinstance(known, pd.DataFrame):
        known = known.set_axis(_keys.storable(known.columns), axis=1)
        known = known[_keys.storable(types)] if set(known.columns) == set(_keys.storable(types)) else None
    if known is None or known.shape[1] != len(types):
        raise InputError(f"`adata.obsm[{key!r}]` must have a column for each of the cell types {examples(types, 20)}.")
    values = np.asarray(known, np.float32)
    if (values < 0).any():
        raise InputError(f"`adata.obsm[{key!r}]` has negative proportions.")
    return values


def _contrasts(pairs: list[Any], coding: Coding) -> list[tuple[str, str]]:
    """Check the named contrasts, and drop those that are made anyway."""
    if pairs and (coding.span is not None or coding.interaction_key is not None or coding.condition_key is None):
        raise InputError("Named contrasts compare levels of a condition, with no trend or interaction.")
    levels, checked = [str(coding.control), *coding.levels], []
    for pair in pairs:
        names = [] if isinstance(pair, str) else list(as_labels(pd.Series(list(pair), dtype=object)))
        if len(names) != 2 or len(set(names) & set(levels)) != 2:
            raise InputError(f"A contrast is two different levels out of {examples(levels, 20)}, not {pair!r}.")
        if names[1] != coding.control:
            checked.append((names[0], names[1]))
    return list(dict.fromkeys(checked))
