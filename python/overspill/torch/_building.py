"""Models that are under a budget from the moment at which they are built or loaded."""

import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, TypedDict

import torch
from torch.nn import Module, Parameter
from torch.nn.modules import module as registry

from ..errors import UsageError
from ._config import Config, notify
from ._dividing import Divider, dividing
from ._heap import Heap
from ._loading import from_pretrained, load_into
from ._model import choose_heap, heap_of, place, take_in
from ._scopes import Scope, scopes
from ._tensor import is_offloaded


class Budget(TypedDict, total=False):
    """The keywords of `offload`."""

    memory: int | str | None
    gpu_memory: int | str | None
    offload_dir: str | os.PathLike[str] | None
    threads: int | None
    share: Module | None
    shard: bool


def split_budget(keywords: dict[str, Any]) -> Budget:
    """Takes them out of a call's other keywords."""
    given: Any = {name: keywords.pop(name, None) for name in Budget.__annotations__}
    return {name: value for name, value in given.items() if value is not None}  # type: ignore[return-value]


def heap_for(found: Heap | None, budget: Budget, config: Config | None = None) -> Heap:
    """The configuration's `nvme_path` serves a new budget that names no folder of its own."""
    if unknown := budget.keys() - Budget.__annotations__.keys():
        raise UsageError(f"there is no argument {min(unknown)}")
    given: Any = dict.fromkeys(["share", "memory", "offload_dir", "threads"]) | budget
    folder = None if given["offload_dir"] or not config else config.offload_dir
    if folder and not (found or given["share"] is not None or scopes.current()):
        given["offload_dir"] = folder
    heap = choose_heap(found, **given)
    if folder and os.path.abspath(os.path.expanduser(folder)) != heap.folder:
        notify(f"the model already spills to {heap.folder}, and not to the nvme_path {folder}")
    return heap


def place_as(model: Module, heap: Heap, dtype: torch.dtype | None) -> None:
    """As in DeepSpeed's engine, buffers keep their type."""
    place(model, heap)
    floats = [each for each in model.parameters() if each.is_floating_point()]
    if others := [each for each in floats if dtype not in (None, each.dtype)]:
        divider = Divider(heap)
        for each in others:
            divider.before_write(each)
            each.grad, each.data = None, each.data.to(dtype)
        place(model, heap)


@functools.cache
def intercept_loading() -> None:
    """Outside a scope, transformers loads as it always does."""
    from transformers import PreTrainedModel

    stock = vars(PreTrainedModel)["from_pretrained"].__func__

    @functools.wraps(stock)
    def load(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        loader = types.SimpleNamespace(
            from_pretrained=lambda name, **rest: stock(cls, name, *args, **rest)
        )
        if scopes.current():
            return from_pretrained(pretrained_model_name_or_path, loader, **options)
        if not options.get("quantization_config") and (heap := scopes.provisional_heap()):
            return load_into(heap, pretrained_model_name_or_path, loader, options)
        return stock(cls, pretrained_model_name_or_path, *args, **options)

    PreTrainedModel.from_pretrained = classmethod(load)  # type: ignore[method-assign, assignment]


def loading_scope(heap: Heap, dtype: torch.dtype | None) -> Scope:
    """Once it is entered, transformers' own `from_pretrained` leaves the weights in their files."""
    if "transformers" in sys.modules:
        intercept_loading()
    return Scope(heap, dtype)


class _Builder:
    """PyTorch's registration hooks, which hear of every module in the process."""

    def __init__(self, heap: Heap, dtype: torch.dtype | None, divider: Divider) -> None:
        self._heap, self._dtype, self._thread = heap, dtype, threading.get_ident()
        self._divider = divider
        self._modules: dict[int, Module] = {}
        self._children: set[int] = set()
        self._waiting: list[Parameter] = []

    def _is_listening(self) -> bool:
        scope = scopes.current()
        return threading.get_ident() == self._thread and bool(scope and scope.heap is self._heap)

    def on_parameter(self, module: Module, name: str, parameter: Parameter | None) -> None:
        if parameter is not None and self._is_listening():
            self._modules[id(module)] = module
            self._waiting.append(parameter)
            self._waiting = [p for p in self._waiting if not take_in(p, self._heap, self._dtype)]
            self._divider.note_new(module, name, parameter)

    def on_module(self, parent: Module, _name: str, child: Module | None) -> None:
        if child is not None and self._is_listening():
            self._modules |= {id(parent): parent, id(child): child}
            self._children.add(id(child))

    def finish(self) -> None:
        for key, module in self._modules.items():
            parameters = [] if key in self._children else list(module.parameters())
            foreign = any(is_offloaded(p) and heap_of([p]) is not self._heap for p in parameters)
            if parameters and not (foreign or any(each.is_meta for each in parameters)):
                place_as(module, self._heap, self._dtype)
                self._divider.finish(module)


@contextlib.contextmanager
def building(heap: Heap, dtype: torch.dtype | None) -> Iterator[None]:
    """Each parameter is offloaded as its module takes it, and each whole model at the end."""
    with dividing(heap) as divider:
        builder = _Builder(heap, dtype, divider)
        with (
            scopes.entered(loading_scope(heap, dtype)),
            registry.register_module_parameter_registration_hook(builder.on_parameter),
            registry.register_module_module_registration_hook(builder.on_module),
        ):
            yield
    builder.finish()
