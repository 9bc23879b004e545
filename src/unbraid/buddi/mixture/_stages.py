"""Checkpoints for the work that follows training."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unbraid._runtime._checkpoints import read_checkpoint, replace_checkpoint
from unbraid._runtime._digest import digest
from unbraid.buddi.data._study import Study


class Stages:
    """Keeps a module's state and the results so far, in a file that is named after the study and the trained state."""

    def __init__(self, module: nn.Module, study: Study, folder: str | os.PathLike[str] | None) -> None:
        self.module, self.path = module, None
        if folder is not None:
            identity = digest(module.state_dict(), str(module.device), study)
            self.path = Path(folder) / f"BuDDI-posterior-{identity[:16]}.ckpt"

    def resume(self) -> list[Any] | None:
        """Restore the module and return the results, if there is a checkpoint."""
        if self.path is None or not self.path.exists():
            return None
        state, results = read_checkpoint(self.path)
        self.module.load_state_dict(state)
        return list(results)

    def keep(self, results: list[Any]) -> None:
        """Replace the checkpoint in one atomic step."""
        if self.path is not None:
            partial = self.path.with_suffix(f".{os.getpid()}.partial")
            torch.save([self.module.state_dict(), results], partial)
            replace_checkpoint(self.path, partial)
