"""The saved format of both models: one safetensors file, with a JSON header. No code is stored."""

import hashlib
import json
import os
from collections.abc import Mapping
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import rich.pretty  # noqa: F401 (scvi-tools prints the registry with it, and does not import it)
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass

from unbraid._runtime._checks import InputError
from unbraid._runtime._devices import choose_device
from unbraid._runtime._output import (
    StrPath,
    checksum,
    move_in,
    real_path,
    require_empty,
    require_replaceable,
    scratch_folder,
    write_h5ad,
    write_h5mu,
)

FORMAT_VERSION = 4
MODEL_FILE = "model.safetensors"
_DATA_FILES = {"adata.h5ad": ad.read_h5ad, "mdata.h5mu": mudata.read_h5mu}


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


def _checksum(content: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(content.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _earlier_files(folder: Path, prefix: str) -> set[tuple[str, str]]:
    """Return the names and checksums of what an earlier save wrote. Its header is the record."""
    path = folder / f"{prefix}{MODEL_FILE}"
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata()
        data = json.loads(header["data_files"]) if int(header["format_version"]) > 1 else {}
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return set()
    return {(path.name, checksum(path))} | {(prefix + name, data[name]) for name in _DATA_FILES if name in data}


def _read(dir_path: StrPath, prefix: str | None) -> dict[str, Any]:
    path = Path(dir_path).expanduser() / f"{prefix or ''}{MODEL_FILE}"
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
        number = int(header["format_version"])
        if number > 1 and header["checksum"] != _checksum(header["content"], tensors):
            raise SafetensorError("its checksum does not match")
        data_files = list(json.loads(header["data_files"]) if number > 1 else _DATA_FILES)
        return _decode(json.loads(header["content"]), tensors) | {"format_version": number, "data_files": data_files}
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged, or was not written by unbraid ({error}).") from error


def read_weights(dir_path: StrPath) -> dict[str, torch.Tensor]:
    """Return the weights of a model that this release saved."""
    return _read(dir_path, None)["weights"]


class SafeSaving(BaseModelClass):
    """A scvi-tools model that saves atomically, and loads without training data or pickles.

    The weights, registry, history and split are saved here. A subclass returns whatever else it needs
    from `_saved_state`, and rebuilds itself and its module in `_from_saved_state`. The state may nest
    dicts, lists, scalars, arrays, tensors, indexes, categoricals and data frames; tuples return as lists.
    Neither the state nor the weights may hold anything about one person.
    """

    _personal_fields: ClassVar[tuple[str, ...]] = ()
    """Keys of the registry's fields whose categories name people or their samples. Only their number is saved."""
    _data_file: Path | None = None
    """The file beside the model from which `load` read the data."""
    _data_checksum = ""

    @classmethod
    def _migrate(cls, content: dict[str, Any], format_version: int) -> dict[str, Any]:
        """Bring the `state`, `weights`, `registry`, `history` and `split` of an earlier format up to date."""
        return content

    def _saved_class(self) -> str:
        """Return the name of the class whose `load` opens this model."""
        return type(self).__name__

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
        """Save the model in a folder, with nothing about any one person. A failed save leaves an earlier one whole.

        Parameters
        ----------
        dir_path
            The folder.
        prefix
            Put before each file's name.
        overwrite
            Allow a folder that holds files, and replace an earlier save. Other files are never replaced.
        save_anndata
            Also write the training data, with `anndata_write_kwargs`. Only results for those data need it.
        save_kwargs, legacy_mudata_format, datamodule
            Options of scvi-tools' pickled format, which are refused.

        Examples
        --------
        >>> buddi.save("model")
        """
        if save_kwargs or legacy_mudata_format or datamodule is not None:
            _refuse("`save_kwargs`, `legacy_mudata_format` and `datamodule` belong")
        if save_anndata and self.adata is None:
            raise InputError("This model was loaded without its data, so `save_anndata` has nothing to write.")
        content = {
            "class": self._saved_class(),
            "state": self._saved_state(),
            "weights": self._saved_weights(),
            "registry": self._shareable_registry(),
            "is_trained": self.is_trained_,
            "history": self.history_ and {name: table.astype(float) for name, table in self.history_.items()},
            "split": [self.train_indices_, self.validation_indices_, self.test_indices_],
        }
        tensors: dict[str, torch.Tensor] = {}
        text = json.dumps(_encode(content, tensors))

        require_empty(dir_path, overwrite)
        target = real_path(dir_path)
        prefix = prefix or ""
        data_name = "mdata.h5mu" if isinstance(self.adata, mudata.MuData) else "adata.h5ad"
        data_path, earlier, data_files = target / f"{prefix}{data_name}", _earlier_files(target, prefix), {}
        if self._data_file == data_path and data_path.exists() and not save_anndata:
            # The data that this model was loaded with are an input, and still its data.
            earlier = {entry for entry in earlier if entry[0] != data_path.name}
            data_files = {data_name: self._data_checksum}
        elif self._data_file == data_path:
            earlier.add((data_path.name, self._data_checksum))
        names = [f"{prefix}{MODEL_FILE}", *[data_path.name] * save_anndata]
        require_replaceable(target, names, earlier, [getattr(self.adata, "filename", None)])
        with scratch_folder(target) as scratch:
            if save_anndata:
                write = write_h5mu if isinstance(self.adata, mudata.MuData) else write_h5ad
                write(self.adata, scratch / data_path.name, **anndata_write_kwargs)
                data_files = {data_name: checksum(scratch / data_path.name)}
            header = {
                "format_version": str(FORMAT_VERSION),
                "unbraid_version": version("unbraid"),
                "content": text,
                "checksum": _checksum(text, tensors),
                "data_files": json.dumps(data_files),
            }
            with (scratch / names[0]).open("wb") as file:
                file.write(serialize(tensors, header))
                file.flush()
                os.fsync(file.fileno())
            move_in(scratch, target, earlier)
        if self._data_file == data_path:
            self._data_checksum = data_files.get(data_name, "")

    def _saved_weights(self) -> dict[str, torch.Tensor]:
        return self.module.state_dict()

    def _shareable_registry(self) -> dict[str, Any]:
        registry = deepcopy(self.registry_)
        for key in self._personal_fields:
            state = registry.get("field_registries", {}).get(key, {}).get("state_registry", {})
            if "categorical_mapping" in state:
                state["categorical_mapping"] = np.arange(len(state["categorical_mapping"]))
            for column, labels in state.get("mappings", {}).items():
                state["mappings"][column] = np.arange(len(labels))
        return registry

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

        Returns
        -------
        The model.

        Examples
        --------
        >>> buddi.save("model")
        >>> proportions = ub.BuDDI.load("model").get_proportions(bulk)
        """
        if backup_url is not None or datamodule is not None:
            _refuse("`backup_url` and `datamodule` belong")
        content = _read(dir_path, prefix)
        if content["class"] not in (cls.__name__, *(allowed_classes_names_list or ())):
            raise InputError(f"{dir_path} holds a {content['class']} model. Open it with `{content['class']}.load`.")
        data_file = None
        for name, read in _DATA_FILES.items():
            path = real_path(dir_path) / f"{prefix or ''}{name}"
            if adata is None and name in content["data_files"] and path.exists():
                adata, data_file = read(path), path
        if content["format_version"] < FORMAT_VERSION:
            content = cls._migrate(content, content["format_version"])
        model = cls._from_saved_state(content["state"], content["registry"], adata)
        if data_file is not None:
            model._data_file, model._data_checksum = data_file, checksum(data_file)
        model.module.load_state_dict(content["weights"])
        model.module.eval()
        model.to_device(choose_device(accelerator, device, model.module))
        model.is_trained_, model.history_ = content["is_trained"], content["history"]
        model.train_indices_, model.validation_indices_, model.test_indices_ = content["split"]
        model._after_load()
        return model

    def _after_load(self) -> None:
        """Compute what the file leaves out, such as results for the attached data. The weights are in place."""

    def view_anndata_setup(self, adata: Any = None, hide_state_registries: bool = False) -> None:
        """Print how the data were set up, also for a model that was loaded without them.

        Parameters
        ----------
        adata
            By default the model's own data.
        hide_state_registries
            Leave out the details of each field.
        """
        if adata is not None or self._adata_manager is not None:
            super().view_anndata_setup(adata, hide_state_registries)
        else:
            manager = AnnDataManager()
            manager._registry = self.registry_
            manager.view_registry()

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
