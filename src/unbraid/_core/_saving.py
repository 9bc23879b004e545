"""The saved format of both models: one safetensors file, with a JSON header. No code is stored."""

import json
import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, Self

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize
from scvi.data import AnnDataManager
from scvi.model._utils import parse_device_args
from scvi.model.base import BaseModelClass

from unbraid._core._checks import InputError
from unbraid._core._output import output_folder

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"

StrPath = str | os.PathLike[str]


def _encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Turn `value` into JSON, moving numeric arrays to `tensors`. Every JSON object has one key: its kind."""
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, pd.DataFrame):
        columns = [column.array for _, column in value.items()]
        return {"frame": _encode([value.index, value.columns, columns], tensors)}
    if isinstance(value, pd.Index):
        return {"index": _encode([value.to_numpy(), value.name], tensors)}
    if isinstance(value, pd.Categorical):
        return {"categorical": _encode([value.codes, value.categories, value.ordered], tensors)}
    if isinstance(value, np.ndarray | pd.api.extensions.ExtensionArray):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            return {"objects": _encode(array.tolist(), tensors)}
        return {"array": _encode(torch.from_numpy(array.copy()), tensors)["tensor"]}
    if isinstance(value, torch.Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, np.generic):
        return value.item()
    return None if value is pd.NA else value


def _decode(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind, _decode(content, tensors):
        case "dict", pairs:
            return dict(pairs)
        case "frame", [index, names, columns]:
            return pd.DataFrame(dict(enumerate(columns)), index=index).set_axis(names, axis=1)
        case "index", [values, name]:
            return pd.Index(values, name=name)
        case "categorical", [codes, categories, ordered]:
            return pd.Categorical.from_codes(codes, categories, ordered)
        case "objects", values:
            return np.array(values, dtype=object)
        case "array", name:
            return tensors[name].numpy()
        case "tensor", name:
            return tensors[name]
    raise InputError(f"The saved model holds an entry of unknown kind {kind!r}.")


def _read(dir_path: StrPath, prefix: str | None) -> dict[str, Any]:
    path = Path(dir_path) / f"{prefix or ''}{MODEL_FILE}"
    if not path.is_file():
        raise InputError(f"{dir_path} is not a saved unbraid model: it has no {path.name}.")
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata()
            if int(header["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {header['format_version']}, from unbraid {header['unbraid_version']}. "
                    f"This is unbraid {version('unbraid')}, which reads formats up to {FORMAT_VERSION}: upgrade it."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        return _decode(json.loads(header["content"]), tensors)
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged, or was not written by unbraid ({error}).") from error


class SafeSaving(BaseModelClass):
    """A scvi-tools model that saves atomically, and loads without training data or pickles.

    The weights, registry, history and split are saved here. A subclass returns whatever else it needs
    from `_saved_state`, and rebuilds itself and its module in `_from_saved_state`. The state may nest
    dicts, lists, scalars, arrays, tensors, indexes, categoricals and data frames; tuples return as lists.
    """

    def _saved_state(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_saved_state(cls, state: dict[str, Any], registry: dict[str, Any], adata: Any) -> Self:
        """Build a model whose module can take the saved weights. `adata` is None, or not yet checked."""
        raise NotImplementedError

    def save(
        self,
        dir_path: StrPath,
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        save_kwargs: dict[str, Any] | None = None,
        legacy_mudata_format: bool = False,
        datamodule: None = None,
        **anndata_write_kwargs: Any,
    ) -> None:
        """Save the model in a folder. If saving fails, a model that was there stays whole.

        Parameters
        ----------
        dir_path
            The folder.
        prefix
            Put before each file's name.
        overwrite
            Allow a folder that already holds files.
        save_anndata
            Also write the training data, with `anndata_write_kwargs`. Loading does not need it.
        save_kwargs, legacy_mudata_format, datamodule
            Options of scvi-tools' pickled format, which are refused.
        """
        if save_kwargs or legacy_mudata_format or datamodule is not None:
            _refuse("`save_kwargs`, `legacy_mudata_format` and `datamodule` belong")
        if save_anndata and self.adata is None:
            raise InputError("This model was loaded without its data, so `save_anndata` has nothing to write.")
        content = {
            "class": type(self).__name__,
            "state": self._saved_state(),
            "weights": self.module.state_dict(),
            "registry": self.registry_,
            "is_trained": self.is_trained_,
            "history": self.history_ and {name: table.astype(float) for name, table in self.history_.items()},
            "split": [self.train_indices_, self.validation_indices_, self.test_indices_],
        }
        tensors: dict[str, torch.Tensor] = {}
        header = {
            "format_version": str(FORMAT_VERSION),
            "unbraid_version": version("unbraid"),
            "content": json.dumps(_encode(content, tensors)),
        }
        with output_folder(dir_path, overwrite=overwrite) as folder:
            with (folder / f"{prefix or ''}{MODEL_FILE}").open("wb") as file:
                file.write(serialize(tensors, header))
                file.flush()
                os.fsync(file.fileno())
            if save_anndata:
                name = "mdata.h5mu" if isinstance(self.adata, mudata.MuData) else "adata.h5ad"
                self.adata.write(folder / f"{prefix or ''}{name}", **anndata_write_kwargs)

    @classmethod
    def load(
        cls,
        dir_path: StrPath,
        adata: Any = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
        backup_url: None = None,
        datamodule: None = None,
        allowed_classes_names_list: list[str] | None = None,
    ) -> Self:
        """Open a saved model. No code from the file is run.

        Parameters
        ----------
        dir_path
            The folder given to :meth:`save`.
        adata
            Data to attach. By default the saved data, if there is any; a model works without.
        accelerator, device
            Where to put the model, as in scvi-tools.
        prefix
            As given to :meth:`save`.
        backup_url, datamodule
            Options of scvi-tools' pickled format, which are refused.
        allowed_classes_names_list
            Names of other classes whose files this class may open.
        """
        if backup_url is not None or datamodule is not None:
            _refuse("`backup_url` and `datamodule` belong")
        content = _read(dir_path, prefix)
        if content["class"] not in (cls.__name__, *(allowed_classes_names_list or ())):
            raise InputError(f"{dir_path} holds a {content['class']} model. Open it with `{content['class']}.load`.")
        for name, read in (("adata.h5ad", ad.read_h5ad), ("mdata.h5mu", mudata.read_h5mu)):
            path = Path(dir_path) / f"{prefix or ''}{name}"
            if adata is None and path.exists():
                adata = read(path)
        model = cls._from_saved_state(content["state"], content["registry"], adata)
        model.module.load_state_dict(content["weights"])
        model.module.eval()
        model.to_device(parse_device_args(accelerator, device, "torch", validate_single_device=True)[2])
        model.is_trained_, model.history_ = content["is_trained"], content["history"]
        model.train_indices_, model.validation_indices_, model.test_indices_ = content["split"]
        return model

    @staticmethod
    def load_registry(dir_path: StrPath, prefix: str | None = None) -> dict[str, Any]:
        """Return the scvi-tools registry of a saved model. Its `model_name` tells which model it is."""
        return _read(dir_path, prefix)["registry"]

    @staticmethod
    def view_setup_args(dir_path: StrPath, prefix: str | None = None) -> None:
        """Print the arguments that a saved model's data were set up with."""
        AnnDataManager.view_setup_method_args(SafeSaving.load_registry(dir_path, prefix))

    @classmethod
    def convert_legacy_save(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: no unbraid model was saved in a legacy format."""
        _refuse("`convert_legacy_save` belongs")


def _refuse(subject: str) -> NoReturn:
    raise NotImplementedError(f"{subject} to scvi-tools' pickled `model.pt`, which unbraid neither writes nor reads.")
