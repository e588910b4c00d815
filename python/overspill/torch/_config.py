"""A DeepSpeed configuration as the C library reads it, with its schedule and its loss scale."""

import functools
import logging
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._native import call, ffi, from_c, lib
from .._options import native_options
from ..errors import UnsupportedError, UsageError
from ._adamw import OffloadAdamW
from ._heap import TYPES

ConfigSource: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]


@functools.cache
def notify(text: str) -> None:
    """Once, though a script may hand one file to several calls."""
    logging.getLogger("overspill").warning("%s", text)


_notice = ffi.callback("void(void *, const char *)", lambda _, text: notify(from_c(text)))


class Config:
    """`flags` are the command's. They fill in "auto", and may not contradict the file."""

    def __init__(
        self, source: ConfigSource, *, to_train: bool, ranks: int = 1, **flags: object
    ) -> None:
        if not isinstance(source, Mapping | str | os.PathLike):
            raise UsageError(f"a configuration is a dict or a path, not a {type(source).__name__}")
        observer = ffi.new("osp_observer *", {"notice": _notice})
        with native_options({"deepspeed": source, **flags}) as options:
            handle = call(lib.osp_deepspeed_open, options, to_train, ranks, observer)
        self.handle = ffi.gc(handle, lib.osp_deepspeed_close)
        self.settings = settings = lib.osp_deepspeed_describe(handle)
        self.offload_dir = os.fsdecode(ffi.string(settings.offload_dir)) or None
        types = {number: dtype for dtype, number in TYPES.items()}
        self.dtype = types[settings.type] if settings.has_type else None

    def make_optimizer(self, parameters: Iterable[Any]) -> OffloadAdamW:
        given = self.settings
        betas = given.beta1, given.beta2
        return OffloadAdamW(
            parameters, given.learning_rate, betas, given.epsilon, given.weight_decay
        )

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if self.dtype in (torch.bfloat16, torch.float16) and not isinstance(
            optimizer, OffloadAdamW
        ):
            raise UnsupportedError(
                f"{type(optimizer).__name__} would get no fp32 master weights, as it does in "
                "DeepSpeed; use AdamW, or turn off the configuration's bf16 and fp16"
            )


class Schedule(torch.optim.lr_scheduler.LRScheduler):
    """The `scheduler` block. `run_steps` stands for "auto", and is 0 if unknown."""

    def __init__(self, optimizer: Optimizer, config: Config, run_steps: int = 0) -> None:
        self._config, self._run_steps = config, run_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return list(map(self._rate_for, self.base_lrs))

    def _rate_for(self, own: float | Tensor) -> float:
        rate, update = ffi.new("double *", float(own)), self.last_epoch + 1
        call(lib.osp_deepspeed_schedule, self._config.handle, update, self._run_steps, rate)
        return float(rate[0])

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch, self._last_lr = state_dict["last_epoch"], []
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
            self._last_lr.append(rate)


def _norm_of(gradient: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(gradient))  # known with no I/O
    if math.isinf(norm) and gradient.dtype == torch.float16:  # its elements may yet be finite
        return float(torch.linalg.vector_norm(gradient, dtype=torch.float32))
    return norm


class Scaler:
    """DeepSpeed's loss scale and clipping, with the methods of a GradScaler for accelerate."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._state = ffi.new("osp_loss_scale *", config.settings.loss_scale)
        self.overflowed = False

    def get_scale(self) -> float:
        return float(self._state.scale)

    def scale(self, loss: Tensor) -> Tensor:
        return loss if self.get_scale() == 1 else loss.float() * self.get_scale()

    def clip(self, optimizer: Optimizer, divisor: float = 1) -> float:
        """Unscales too, in one product that the optimizer applies in fp32. Returns the norm."""
        parameters = dict.fromkeys(p for group in optimizer.param_groups for p in group["params"])
        gradients = [each.grad for each in parameters if each.grad is not None]
        factor, limit = 1 / (divisor * self.get_scale()), self._config.settings.max_grad_norm
        norm = factor * math.hypot(*map(_norm_of, gradients))
        self.overflowed = not math.isfinite(norm)
        if limit:
            factor *= min(1, limit / (norm + 1e-6))
        for each in () if self.overflowed or factor == 1 else gradients:
            each.mul_(factor)
        return norm

    def step(self, optimizer: Optimizer, closure: Any = None) -> None:
        if not self.overflowed:
            optimizer.step(closure)

    def update(self) -> None:
        call(lib.osp_deepspeed_rescale, self._config.handle, self._state, self.overflowed)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._state, name) for name in dir(self._state)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._config.dtype == torch.float16:  # another type has no use for an earlier scale
            self._state = ffi.new("osp_loss_scale *", dict(state_dict))
