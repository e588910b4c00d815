"""DeepSpeed's two engines, around an offloaded module."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..errors import UnsupportedError, UsageError
from . import _engine_checkpoints as checkpoints
from . import _launch
from ._checkpoints import save_pickle, together
from ._config import Config, ConfigSource, Scaler
from ._model import free_optimizer_and_scheduler
from ._saving import save_file


class InferenceEngine(Module):
    """It calls its module, and has that module's attributes."""

    module: Any

    def __init__(self, module: Module, config: Config) -> None:
        super().__init__()
        self.module, self.training, self._config = module, module.training, config
        self.global_rank, self.world_size = _launch.rank(), _launch.rank_count()
        self.local_rank, self.device = _launch.local_rank(), next(module.parameters()).device

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "module" not in vars(self).get("_modules", ()):
                raise
            return getattr(self.module, name)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._config.settings.casts_inputs:
            args, kwargs = tree_map_only(Tensor, _in_f16, (args, kwargs))
        return self.module(*args, **kwargs)


def _in_f16(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor


class DeepSpeedEngine(InferenceEngine):
    """Accumulation, the loss scale, clipping and the schedule. Get one from `initialize`."""

    def __init__(
        self,
        module: Module,
        config: Config,
        source: ConfigSource,
        optimizer: Optimizer | None,
        lr_scheduler: Any,
        collate_fn: Any,
    ) -> None:
        super().__init__(module, config)
        self.optimizer, self.lr_scheduler, self.collate_fn = optimizer, lr_scheduler, collate_fn
        self.training_dataloader: DataLoader[Any] | None = None
        self.scaler, self._source = Scaler(config), source
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0
        self._rows: int = config.settings.micro_batch_rows
        self._accumulation: int = config.settings.accumulation_steps
        self._boundary: bool | None = None
        self._norm: float | None = None
        self._step_applied = False
        self._passes = self._backward_calls = 0  # since the last update

    # ---- A step

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self._passes += torch.is_grad_enabled()
        return super().forward(*args, **kwargs)

    def _needed_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise UsageError(
                "this engine has no optimizer; give one to initialize, or in the configuration"
            )
        return self.optimizer

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Returns the loss's share of a step."""
        self._needed_optimizer()
        share = loss / self._accumulation if scale_wrt_gas else loss
        torch.autograd.backward(self.scaler.scale(share), retain_graph=retain_graph)
        self._backward_calls += 1
        return share

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """After every micro-batch. It updates the weights after the last one of a step."""
        optimizer, self._step_applied = self._needed_optimizer(), False
        if self.is_gradient_accumulation_boundary():
            self._update(optimizer, lr_kwargs or {})
        self.micro_steps += 1

    def _update(self, optimizer: Optimizer, lr_kwargs: Mapping[str, Any]) -> None:
        bypassed = self._passes and not self._backward_calls  # by the script's `loss.backward()`
        if bypassed and self.scaler.get_scale() != 1:
            raise UsageError("fp16 needs the loss scale, so call engine.backward(loss)")
        self._norm = self.scaler.clip(optimizer, self._accumulation if bypassed else 1)
        self.scaler.step(optimizer)
        self.zero_grad()
        self._step_applied = not self.scaler.overflowed
        if self._step_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.global_steps += 1
        self.skipped_steps += self.scaler.overflowed
        self.global_samples += self.train_batch_size()
        self.scaler.update()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self.optimizer is not None:  # it may have parameters that the module has not
            self.optimizer.zero_grad(set_to_none)
        self._passes = self._backward_calls = 0

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        every_call: bool = self._config.settings.steps_at_every_call
        return every_call or (self.micro_steps + 1) % self._accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._boundary = is_boundary

    def no_sync(self) -> contextlib.nullcontext[None]:
        """Every backward pass reduces its gradients, which changes no result."""
        return contextlib.nullcontext()

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last step, before clipping."""
        return self._norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum")) for group in groups]

    @property
    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    # ---- The configuration

    @property
    def config(self) -> Any:
        """DeepSpeed's, as it was given. The model's is `module.config`."""
        if isinstance(given := self._source, Mapping):
            return given
        try:
            return json.loads(Path(given).read_bytes())
        except ValueError as error:  # the library also reads comments and the like
            raise UnsupportedError(f"only strict JSON is shown as a dict, not {given}") from error

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._rows

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def train_batch_size(self) -> int:
        return self._rows * self._accumulation * self.world_size

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._rows = micro_batch_size

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation."""
        steps, rest = divmod(train_batch_size, rows := self._rows * self.world_size)
        if rest or steps < 1:
            raise UsageError(f"train_batch_size must be a multiple of {rows}")
        self._accumulation = steps

    def gradient_clipping(self) -> float:
        return float(self._config.settings.max_grad_norm)

    def zero_optimization_stage(self) -> int:
        return int(self._config.settings.zero_stage)

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """This rank's micro-batches, in DeepSpeed's order."""
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            shuffle = route == "train"
            data_sampler = DistributedSampler(dataset, self.world_size, self.global_rank, shuffle)
        loader: Any = DataLoader(
            dataset,
            batch_size or self._rows,
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
        )
        loader.data_sampler = data_sampler
        return loader  # type: ignore[no-any-return]

    # ---- Saving. All ranks call these.

    save_checkpoint = checkpoints.save
    load_checkpoint = checkpoints.load

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict()
        for name, each in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not each.requires_grad:
                state.pop(name, None)
        return state

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """The weights in the type that they have: for `torch.load`, or as `.safetensors`."""
        path, state = (
            Path(save_dir, save_filename),
            self.module_state_dict(exclude_frozen_parameters),
        )
        with together():
            if not self.global_rank:
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.suffix == ".safetensors":
                    save_file(state, path, {"format": "pt"})
                else:
                    save_pickle(state, path)
        return True

    save_fp16_model = save_16bit_model

    # ---- Memory

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """Not needed: what goes unused leaves RAM first, and comes back when it is used."""

    reload_states = empty_partition_cache = offload_states

    def free_optimizer_and_scheduler(self) -> None:
        """Drops them for good, from RAM and from disk. The trained weights stay."""
        free_optimizer_and_scheduler(self.module)
        if self.optimizer is not None:
            self.optimizer.state.clear()
        self.optimizer = self.lr_scheduler = None

    destroy = free_optimizer_and_scheduler
