"""DeepSpeed's `zero`: building a model that is never whole in RAM, and using its weights."""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Any, Self, Unpack

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from ..errors import UnsupportedError
from ._building import Budget, building, heap_for, loading_scope, place_as
from ._config import Config, ConfigSource
from ._heap import Heap
from ._launch import init_distributed, rank_count
from ._model import budget_of, heap_of
from ._saving import runs_of
from ._scopes import scopes
from ._sharing import agree_on_weights
from ._tensor import gather

# Models that are built with no budget of their own share one, as a script's parts must.
_default_heaps: weakref.WeakValueDictionary[tuple[int, str | None], Heap] = (
    weakref.WeakValueDictionary()
)


def _heap_to_build_in(budget: Budget, config: Config | None) -> Heap:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        init_distributed()
    if scopes.current() or any(each is not None for each in budget.values()):
        return heap_for(None, budget, config)
    key = os.getpid(), config.offload_dir if config else None
    heap = _default_heaps[key] = heap_for(_default_heaps.get(key), budget, config)
    return heap


class Init(contextlib.ContextDecorator):
    """A module that is built or loaded within it is offloaded, a parameter at a time.

    Of DeepSpeed's arguments, those that only place or pin memory are not needed. The keywords of
    `offload` give the budget.
    """

    def __init__(
        self,
        module: Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **budget: Unpack[Budget],
    ) -> None:
        if enabled and (mpu or data_parallel_group not in (None, dist.group.WORLD)):
            raise UnsupportedError("a model is divided among all ranks, with no mpu or other group")
        source = config if config_dict_or_path is None else config_dict_or_path
        self._config = Config(source, to_train=False) if enabled and source is not None else None
        self._dtype = dtype or (self._config.dtype if self._config else None)
        self._enabled, self._budget = enabled, budget
        self._entered: list[contextlib.ExitStack] = []
        if enabled and module is not None:
            heap = heap_for(budget_of(module), budget, self._config)
            place_as(module, heap, self._dtype)

    def __enter__(self) -> Self:
        stack = contextlib.ExitStack()
        if self._enabled:
            heap = _heap_to_build_in(self._budget, self._config)
            stack.enter_context(building(heap, self._dtype))
        self._entered.append(stack)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._entered.pop().__exit__(*failure)


class HfDeepSpeedConfig:
    """While one for stage 3 lives, transformers' `from_pretrained` gives offloaded models."""

    def __init__(self, config_file_or_dict: ConfigSource, **budget: Unpack[Budget]) -> None:
        config = Config(config_file_or_dict, to_train=False)
        self._stage, scopes.standing = config.settings.zero_stage, None
        if self.is_zero3():
            self._scope = loading_scope(_heap_to_build_in(budget, config), config.dtype)
            scopes.standing = weakref.ref(self._scope)

    def is_zero3(self) -> bool:
        return bool(self._stage == 3)


class GatheredParameters:
    """Offloaded weights can be read and written anywhere, so this gathers nothing.

    With a `modifier_rank`, all ranks have that one's values at the end.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [params] if params is None or isinstance(params, Tensor) else params
        self._parameters = [each for each in listed if each is not None]
        self._source = modifier_rank if enabled else None

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure or self._source is None or rank_count() == 1:
            return
        for each in self._parameters:
            # Among ranks that have changed an offloaded weight, the lowest wins anyway.
            if self._source or not heap_of([each]):
                for run in runs_of(each.detach()):
                    dist.broadcast(values := gather(run).contiguous(), self._source)
                    run.copy_(values)
        agree_on_weights()


def register_external_parameter(module: Module, parameter: Tensor) -> None:
    """Not needed: any module may use any weight."""


unregister_external_parameter = register_external_parameter
