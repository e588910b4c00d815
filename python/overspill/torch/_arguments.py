"""A DeepSpeed file among TrainingArguments, without DeepSpeed."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ..errors import UsageError
from ._building import heap_for, intercept_loading
from ._config import Config
from ._heap import Heap
from ._scopes import scopes

# Beside a value in the file, these count only if the script has changed them.
_DEFAULTED = (
    *("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
    *("max_grad_norm", "warmup_steps"),
)


@contextlib.contextmanager
def _file_hidden(args: Any) -> Iterator[None]:
    file, args.deepspeed = args.deepspeed, None
    args.use_cpu = args.use_cpu or not torch.accelerator.is_available()
    try:
        yield
    finally:
        args.deepspeed = file


def _provisional_heap(arguments: "weakref.ref[Any]") -> Heap | None:
    """As under DeepSpeed's stage 3, a model that is loaded after them is never whole in RAM."""
    source = getattr(arguments(), "deepspeed", None)
    if not source or (config := Config(source, to_train=False)).settings.zero_stage != 3:
        return None
    heap = heap_for(None, {"shard": False}, config)
    heap.is_provisional = True  # the budget is the trainer's to set
    return heap


class OffloadArguments:
    """Goes before any TrainingArguments: `class Mine(OffloadArguments, DPOConfig)`.

    Theirs would import DeepSpeed, and read the file `deepspeed` for it.
    """

    def __post_init__(self) -> None:
        with _file_hidden(self):
            super().__post_init__()  # type: ignore[misc]
        if self.deepspeed:  # type: ignore[attr-defined]
            intercept_loading()
            scopes.fallback = functools.partial(_provisional_heap, weakref.ref(self))


def dismiss_deepspeed(args: Any) -> None:
    """Undoes what transformers' own arguments have prepared for DeepSpeed."""
    if args.fsdp or args.parallelism_config or (args.deepspeed_plugin and not args.deepspeed):
        raise UsageError(
            "an offloaded model divides itself among ranks, so it takes no fsdp, no "
            "parallelism_config, and no DeepSpeed settings of accelerate's; start it with torchrun"
        )
    if args.deepspeed_plugin:
        args.deepspeed_plugin = args.hf_deepspeed_config = None
        unset_hf_deepspeed_config()  # type: ignore[no-untyped-call]
        vars(args).pop("_setup_devices", None)
        with _file_hidden(args):
            args._setup_devices  # noqa: B018


def read_config(args: Any, to_train: bool) -> Config | None:
    if not args.deepspeed:
        return None
    defaults = {
        each.name: each.default for each in dataclasses.fields(transformers.TrainingArguments)
    }
    flags = {name: value for name in _DEFAULTED if (value := getattr(args, name)) != defaults[name]}
    return Config(
        args.deepspeed,
        to_train=to_train,
        ranks=args.world_size,
        per_device_train_batch_size=args.per_device_train_batch_size,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        bf16=args.bf16 or args.bf16_full_eval or None,
        fp16=args.fp16 or args.fp16_full_eval or None,
        **flags,
    )
