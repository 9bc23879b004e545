"""Telling StrastiveVI what the columns of the data mean."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeAlias

from anndata import AnnData
from mudata import MuData
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.data._manager import AnnDataManagerValidationCheck
from scvi.data.fields import LayerField, MuDataLayerField

from unbraid._core._checks import InputError
from unbraid._core._saving import SafeSaving
from unbraid.strastive._cells import Source
from unbraid.strastive._study import Roles, Study

Data: TypeAlias = AnnData | MuData


class Setup(SafeSaving):
    """The part of :class:`~unbraid.StrastiveVI` that checks and registers data."""

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        target_keys: str | Sequence[str],
        background_keys: str | Sequence[str] = (),
        *,
        donor_key: str,
        layer: str | None = None,
        genes: Sequence[str] | None = None,
        batch_key: str | None = None,
        sample_key: str | None = None,
        cell_type_key: str | None = None,
        split_key: str | None = None,
        categorical_keys: str | Sequence[str] = (),
        controls: Mapping[str, str] | None = None,
        protein_obsm_key: str | None = None,
    ) -> None:
        """Check cells, and say what their columns mean.

        Parameters
        ----------
        adata
            Raw counts, cells x genes.
        target_keys, background_keys
            Columns of `obs`, or graphs in `obsp`. Numbers, and durations such as `18m`, are continuous;
            other text is categorical. Labels may be blank for some cells.
        donor_key
            The individual that each cell came from.
        layer
            The layer with the counts, if they are not in `X`.
        genes
            The genes to model, by default all. Unlike subsetting, this works on counts that stay on disk.
        batch_key
            Technical batches, which the decoder accounts for.
        sample_key
            Samples, where a donor gave several. Each gets its own row of predictions.
        cell_type_key
            The types for which results are given. By default the background `cell_type`, or else the
            categorical background with the most classes in a donor.
        split_key
            A column of `train`, `validation` and `test`, to replace the split by donor.
        categorical_keys
            Covariates to treat as classes although they look like numbers.
        controls
            The class that the others are compared with, by covariate. By default one with a name such as
            `control` or `healthy`, or else the first in alphabetical order.
        protein_obsm_key
            A data frame of antibody counts in `obsm`, to model beside the RNA.
        """
        if isinstance(adata, MuData):
            raise InputError("This is a MuData. Use `StrastiveVI.setup_mudata`.")
        cls._register(adata, cls._get_setup_method_args(**locals()))

    @classmethod
    def setup_mudata(
        cls,
        mdata: MuData,
        target_keys: str | Sequence[str],
        background_keys: str | Sequence[str] = (),
        *,
        donor_key: str,
        rna_modality: str = "rna",
        protein_modality: str | None = None,
        layer: str | None = None,
        genes: Sequence[str] | None = None,
        batch_key: str | None = None,
        sample_key: str | None = None,
        cell_type_key: str | None = None,
        split_key: str | None = None,
        categorical_keys: str | Sequence[str] = (),
        controls: Mapping[str, str] | None = None,
    ) -> None:
        """As :meth:`setup_anndata`, for a MuData. The model's cells are those of the RNA modality.

        A key may name a column or graph of `mdata` or of any modality; write `"modality:key"` where
        modalities disagree. `rna_modality` holds the gene counts, and `protein_modality`, if given,
        the antibody counts of the same cells.
        """
        if not isinstance(mdata, MuData):
            raise InputError("This is not a MuData. Use `StrastiveVI.setup_anndata`.")
        cls._register(mdata, cls._get_setup_method_args(**locals()))

    @classmethod
    def _register(cls, data: Data, setup: dict[str, Any]) -> None:
        source, roles = read_setup(setup["setup_args"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Building the model reads the study again, and warns then.
            Study(data, source, roles)
        options = {"is_count_data": False, "correct_data_format": False}
        if isinstance(data, MuData):
            counts = MuDataLayerField(REGISTRY_KEYS.X_KEY, source.layer, mod_key=source.rna_modality, **options)
        else:
            counts = LayerField(REGISTRY_KEYS.X_KEY, source.layer, **options)
        if data.is_view:
            raise InputError("The cells are a view of another object. Call `.copy()` on them first.")
        read = asdict(source) | asdict(roles)
        setup["setup_args"] |= {key: value for key, value in read.items() if key in setup["setup_args"]}
        checks = AnnDataManagerValidationCheck(check_fully_paired_mudata=False)
        manager = AnnDataManager(fields=[counts], setup_method_args=setup, validation_checks=checks)
        manager.register_fields(data)
        cls.register_manager(manager)


def read_setup(arguments: Mapping[str, Any]) -> tuple[Source, Roles]:
    lists = {
        name: [arguments[name]] if isinstance(arguments[name], str) else list(arguments[name] or ())
        for name in ("target_keys", "background_keys", "categorical_keys")
    }
    values = {
        **arguments,
        **lists,
        "genes": None if arguments["genes"] is None else list(map(str, arguments["genes"])),
        "controls": {key: str(level) for key, level in (arguments["controls"] or {}).items()},
    }
    source = Source(**{name: values.pop(name, None) for name in asdict(Source())})
    return source, Roles(**values)
