"""transformers' Trainer, and those built on it, for a model under a budget."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from torch.nn import Module
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints
from transformers.utils import SAFE_WEIGHTS_NAME

from ..errors import InputError, UsageError
from ._adamw import OffloadAdamW
from ._arguments import OffloadArguments, dismiss_deepspeed, read_config
from ._building import building, heap_for, loading_scope, place_as, split_budget
from ._checkpoints import save_pickle, together, whole_folder
from ._config import Config, Scaler, Schedule
from ._heap import Heap
from ._launch import rank_count
from ._mapped import load_mapped
from ._model import budget_of
from ._resuming import load_weights, weight_files
from ._saving import publish, save_file, staging
from ._scopes import scopes
from ._takeover import take_over
from ._tensor import is_offloaded

__all__ = [
    "MappedResume",
    "OffloadArguments",
    "OffloadMixin",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
]

# What an earlier checkpoint of the same step must not pass on to the new one.
_STALE = r"(adapter_|pytorch_)?model\b.*|(optimizer|scheduler|scaler)\.pt|rng_state.*"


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


def _models_among(values: Iterable[Any]) -> list[Module]:
    """The policy, and perhaps its reference and its reward models."""
    listed = (each for value in values for each in (value if type(value) is list else [value]))
    return [
        each for each in listed if isinstance(each, Module) and any(True for _ in each.parameters())
    ]


def _prepare_model(
    accelerator: Any,
    model: Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    """An offloaded model reduces its own gradients, and only evaluation is spared DDP."""
    unwrapped = evaluation_mode or any(map(is_offloaded, model.parameters()))
    return type(accelerator).prepare_model(accelerator, model, device_placement, unwrapped)


class OffloadMixin:
    """Goes before any Trainer among a class's bases: `class Mine(OffloadMixin, DPOTrainer)`.

    It puts all of the trainer's models under one budget if one of them is offloaded, if it gets a
    keyword of `offload` such as `memory`, or if the arguments name a DeepSpeed file. Otherwise it
    only serves an OffloadAdamW, and keeps checkpoints whole.
    """

    accelerator: Any
    args: Any
    lr_scheduler: Any
    model: Any
    optimizer: Any
    optimizer_cls_and_kwargs: Any
    state: Any
    _heap: Heap | None = None
    _config: Config | None = None
    _staged: Path | None = None  # the checkpoint that is being written

    def __init__(self, *given: Any, **keywords: Any) -> None:
        budget, values = split_budget(keywords), [*given, *keywords.values()]
        args = next((v for v in values if isinstance(v, transformers.TrainingArguments)), None)
        heaps = {each: budget_of(each) for each in _models_among(values)}
        found = next(filter(None, heaps.values()), None)
        if not (found or budget or (args and args.deepspeed)):
            super().__init__(*given, **keywords)
            return
        scopes.fallback = None
        if args:
            dismiss_deepspeed(args)
            # `train_dataset` has the fourth place or a later one.
            trains = keywords.get("train_dataset") is not None or len(given) > 3
            self._config = read_config(args, trains)
        self._heap = heap_for(found, budget, self._config)
        for model, own in heaps.items():
            place_as(model, own or self._heap, self._dtype)
        with scopes.entered(loading_scope(self._heap, self._dtype)):  # TRL loads models by name
            super().__init__(*given, **keywords)
        if self.args.world_size != rank_count():
            raise UsageError("Trainer does not know of the other ranks; on CPUs, set use_cpu=True")
        place_as(self.model, self._heap, self._dtype)

    @property
    def _dtype(self) -> Any:
        return self._config.dtype if self._config else None

    @property
    def _has_adapters(self) -> bool:
        return bool(transformers.trainer_utils._is_peft_model(self.model))  # type: ignore[no-untyped-call]

    @property
    def _stock(self) -> Any:
        return super()

    # ---- The model

    def _build_accelerator_args(self, **keywords: Any) -> Any:
        """As in DeepSpeed, a file's 16-bit type is that of the weights, with no autocast."""
        built = self._stock._build_accelerator_args(**keywords)
        return built | {"mixed_precision": "no"} if self._config else built

    def create_accelerator_and_postprocess(self) -> None:
        self._stock.create_accelerator_and_postprocess()
        if self._heap:
            self.args._n_gpu = min(self.args.n_gpu, 1)  # or it would wrap the model in DataParallel
            self.accelerator.prepare_model = functools.partial(_prepare_model, self.accelerator)

    def call_model_init(self, trial: Any = None) -> Any:
        with building(self._heap, self._dtype) if self._heap else contextlib.nullcontext():
            return self._stock.call_model_init(trial)

    # ---- A step

    def _prepare_for_training(self, *given: Any, **keywords: Any) -> Any:
        if self._heap:
            self._config = read_config(self.args, to_train=True)  # a search changes the arguments
            place_as(self.model, self._heap, self._dtype)
        if self._config and not self.accelerator.scaler:
            self.accelerator.scaler = Scaler(self._config)
        return self._stock._prepare_for_training(*given, **keywords)

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        given, config = self.optimizer_cls_and_kwargs, self._config
        if given:
            kind, options = given
            self.optimizer_cls_and_kwargs = _with_arguments(kind, options, self.args)
        elif self.optimizer is None and config and config.settings.has_optimizer:
            trained = [each for each in self.model.parameters() if each.requires_grad]
            self.optimizer = config.make_optimizer(trained)
        try:
            optimizer = self._stock.create_optimizer(*arguments, **keywords)
        finally:  # a search over hyperparameters changes the arguments, and comes here again
            self.optimizer_cls_and_kwargs = given
        take_over(optimizer)
        if config:
            config.check_optimizer(getattr(optimizer, "optimizer", optimizer))
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._config and self._config.settings.has_scheduler:
            self.lr_scheduler = Schedule(
                optimizer or self.optimizer, self._config, num_training_steps
            )
            self._created_lr_scheduler = True
        return self._stock.create_scheduler(num_training_steps, optimizer)

    def _clip_grad_norm(self, model: Module) -> Any:
        return None if self._config else self._stock._clip_grad_norm(model)

    def _get_grad_norm(self, model: Module, grad_norm: Any = None) -> Any:
        """Trainer asks for this before every step, and for clipping only by its own argument."""
        if self._config:
            return self.accelerator.scaler.clip(self.optimizer)
        return self._stock._get_grad_norm(model, grad_norm=grad_norm)

    # ---- Saving

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._heap and self.args.should_save:
            state_dict = dict(self.model.state_dict() if state_dict is None else state_dict)
            if self._has_adapters:
                state_dict |= self._adapters_in_files(state_dict)
            elif not isinstance(self.model, transformers.PreTrainedModel):
                self._save_plain_module(Path(output_dir or self.args.output_dir), state_dict)
                return
        self._stock._save(output_dir, state_dict)

    def _adapters_in_files(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """PEFT wants their addresses. A shallow copy has one, in a file and not in the budget."""
        adapters = set(self.model.peft_config)
        return {k: copy.copy(v) for k, v in state_dict.items() if adapters & set(k.split("."))}

    def _save_plain_module(self, folder: Path, state_dict: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with staging(folder) as staged:
            self._stock._save(os.fspath(staged), {})
            save_file(state_dict, staged / SAFE_WEIGHTS_NAME, {"format": "pt"})
            publish(staged, folder, "model", SAFE_WEIGHTS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._heap:
            self._stock._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            save_pickle(self.optimizer.state_dict(), Path(output_dir, OPTIMIZER_NAME))
            save_pickle(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _get_output_dir(self, trial: Any) -> Any:
        return (
            os.fspath(self._staged.parent) if self._staged else self._stock._get_output_dir(trial)
        )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._staged:
            self._stock._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: Module, trial: Any) -> None:
        """Trainer writes it in a hidden folder. What needs its real place is done here."""
        args, state, run = self.args, self.state, self._get_output_dir(trial)
        if not self._heap and (args.deepspeed_plugin or args.fsdp):  # they write by themselves
            self._stock._save_checkpoint(model, trial)
            return
        best_step = state.best_global_step
        folder, best = (
            os.path.join(run, f"{PREFIX_CHECKPOINT_DIR}-{step}")
            for step in (state.global_step, best_step)
        )
        try:
            with whole_folder(Path(folder), args.should_save, _STALE) as self._staged:
                state.best_global_step = None
                self._stock._save_checkpoint(model, trial)
                state.best_global_step = best_step
                if best == folder or os.path.exists(best):
                    state.best_model_checkpoint = best
                if args.should_save:
                    state.save_to_json(self._staged / TRAINER_STATE_NAME)
        finally:
            self._staged, state.best_global_step = None, best_step
        if args.push_to_hub:
            self._push_from_checkpoint(folder)
        if args.should_save:
            limit, spared = args.save_total_limit, state.best_model_checkpoint
            rotate_checkpoints(run, limit, spared, use_mtime=True)

    # ---- Resuming

    def _load_weights(self, checkpoint: str) -> bool:
        """False for what Trainer loads itself: an adapter, or a model that is not offloaded."""
        files = weight_files(Path(checkpoint))
        if not (self._heap and files) or self._has_adapters:
            return False
        load_weights(self.model, files)
        return True

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._load_weights(resume_from_checkpoint):
            self._stock._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with together():  # or the first rank could delete a checkpoint that another still reads
            if not self._load_weights(self.state.best_model_checkpoint):
                self._stock._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is not None and all(file.is_file() for file in files):
            self.optimizer.load_state_dict(load_mapped(files[0]))
            self.lr_scheduler.load_state_dict(load_mapped(files[1]))
        elif checkpoint and self._heap and any(Path(checkpoint).glob("global_step*")):
            raise InputError(
                f"{checkpoint} has DeepSpeed's own optimizer state, which is not read; load its "
                "weights with from_pretrained, and start a new run"
            )
        else:
            self._stock._load_optimizer_and_scheduler(checkpoint)


MappedResume = OffloadMixin


class Trainer(OffloadMixin, transformers.Trainer):
    """transformers' Trainer, with `OffloadMixin`."""


class Seq2SeqTrainer(OffloadMixin, transformers.Seq2SeqTrainer):
    """transformers' Seq2SeqTrainer, with `OffloadMixin`."""


class TrainingArguments(OffloadArguments, transformers.TrainingArguments):
    """transformers' TrainingArguments, whose `deepspeed` needs no DeepSpeed."""


class Seq2SeqTrainingArguments(OffloadArguments, transformers.Seq2SeqTrainingArguments):
    """transformers' Seq2SeqTrainingArguments, whose `deepspeed` needs no DeepSpeed."""
