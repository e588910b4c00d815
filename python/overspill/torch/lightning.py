"""For Lightning, which holds a checkpoint whole in RAM both to save it and to resume."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ..errors import UsageError
from ._mapped import load_mapped


def _local(path: str | Path) -> Path:
    if "://" in str(path):
        raise UsageError(f"MappedCheckpointIO needs a local file, not {path}")
    return Path(path)


class MappedCheckpointIO(TorchCheckpointIO):
    """`Trainer(plugins=MappedCheckpointIO())`. The files are Lightning's usual ones."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise UsageError("MappedCheckpointIO takes no storage_options")
        whole = _local(path)
        partial = whole.with_name(whole.name + ".partial")
        whole.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            partial.replace(whole)
        finally:
            partial.unlink(missing_ok=True)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors stay on the CPU, in the file, until Lightning copies them where they belong."""
        loaded: dict[str, Any] = load_mapped(_local(path), weights_only=weights_only is not False)
        return loaded
