"""For transformers' Trainer, which passes none of its arguments to an optimizer class that it is
given, and whose own resume reads the optimizer's state whole."""

from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..errors import UsageError
from ._adamw import OffloadAdamW
from ._mapped import load_mapped


def _with_arguments(kind: Any, options: dict[str, Any], args: Any) -> tuple[Any, dict[str, Any]]:
    """Adds what Trainer would give its own AdamW to the options of an OffloadAdamW."""
    if not (isinstance(kind, type) and issubclass(kind, OffloadAdamW)):
        return kind, options
    if options.get("weight_decay", args.weight_decay) != args.weight_decay:
        raise UsageError(
            f"the optimizer's weight_decay is {options['weight_decay']}, but Trainer's parameter "
            f"groups would replace it with {args.weight_decay}; set it in TrainingArguments"
        )
    betas = args.adam_beta1, args.adam_beta2
    return kind, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon} | options


class MappedResume:
    """Goes before any Trainer among a class's bases: `class Mine(MappedResume, SFTTrainer)`."""

    args: Any
    optimizer: Any
    optimizer_cls_and_kwargs: Any
    lr_scheduler: Any

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        given = self.optimizer_cls_and_kwargs
        if given:
            kind, options = given
            self.optimizer_cls_and_kwargs = _with_arguments(kind, options, self.args)
        try:
            return super().create_optimizer(*arguments, **keywords)  # type: ignore[misc]
        finally:  # a search over hyperparameters changes the arguments, and comes here again
            self.optimizer_cls_and_kwargs = given

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(file.is_file() for file in files):
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
            return
        self.optimizer.load_state_dict(load_mapped(files[0]))
        self.lr_scheduler.load_state_dict(load_mapped(files[1]))


class Trainer(MappedResume, transformers.Trainer):
    """transformers' Trainer, which gives an OffloadAdamW its learning rate, betas and epsilon, and
    leaves the optimizer's state in its file while it is loaded."""
