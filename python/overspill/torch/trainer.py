"""For transformers' Trainer, whose own resume reads the optimizer's state whole."""

from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ._mapped import load_mapped


class MappedResume:
    """Goes before any Trainer among a class's bases: `class Mine(MappedResume, SFTTrainer)`."""

    optimizer: Any
    lr_scheduler: Any

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(file.is_file() for file in files):
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
            return
        self.optimizer.load_state_dict(load_mapped(files[0]))
        self.lr_scheduler.load_state_dict(load_mapped(files[1]))


class Trainer(MappedResume, transformers.Trainer):
    """transformers' Trainer, with the optimizer's state left in its file while it is loaded."""
