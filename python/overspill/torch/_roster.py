"""Which parameter on one rank is which on the others.

A parameter is known by its name in its model, and a model by its place in the order of offloading.
"""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import UnsupportedError
from ._card import card_for
from ._copying import copy
from ._fetching import is_dense, is_whole
from ._heap import Array, Heap, Source
from ._shards import InMemory, Sharded
from ._storage import Storage
from ._tensor import OffloadedTensor, is_offloaded, make, meta_like, own_copy, zeros

_numbers = itertools.count()
models: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
heaps: weakref.WeakValueDictionary[int, Heap] = weakref.WeakValueDictionary()  # of those models
optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # may hold parameters outside any model
entries: Any = WeakIdKeyDictionary()


@dataclasses.dataclass
class Weights:
    """What the ranks have agreed on. Parameters over the same memory have one."""

    files: Sequence[Source] = ()
    sharded: Sharded | None = None


@dataclasses.dataclass(eq=False)
class Entry:
    """A parameter as all ranks know it. It outlives this rank's, for the sake of the others."""

    number: int
    name: str
    heap: Heap
    form: Tensor  # on the meta device; its order in memory is that of every array of this entry
    reference: "weakref.ref[Tensor] | None"
    weights: Weights = dataclasses.field(default_factory=Weights)
    is_behind: bool = False  # this rank has missed a step of an optimizer that keeps its own state
    version: int = -1  # of a parameter that is not offloaded, when it was agreed on

    @property
    def parameter(self) -> Tensor | None:
        return self.reference() if self.reference else None

    def has_changed(self) -> bool:
        if (parameter := self.parameter) is None:
            return False
        if not is_offloaded(parameter):
            return parameter._version != self.version
        return not parameter._stored.is_still(self.weights.sharded or self.weights.files)

    def over(self, sharded: Sharded, device: Any = "cpu") -> OffloadedTensor:
        own = sharded.own
        stored = Storage(self.heap, own.dtype, sharded.length, own.use, part_length=own.part_length)
        stored.become(sharded)
        stored.card = card_for(self.heap, device)
        return make(stored, self.form.shape, self.form.stride())

    def is_laid_out(self, tensor: Tensor) -> bool:
        """Whether a tensor is one array of the heap, in this entry's order."""
        if not (is_offloaded(tensor) and tensor._stored.heap is self.heap and is_whole(tensor)):
            return False
        contiguous = tensor.is_contiguous() and self.form.is_contiguous()
        return tensor.dtype == self.form.dtype and (
            contiguous or tensor.stride() == self.form.stride()
        )

    def in_heap(self, tensor: Any, use: int) -> Array:
        """This rank's own array with a tensor's elements."""
        if not self.is_laid_out(tensor) or tensor._stored.readable().is_sharded:
            dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
            tensor = copy(zeros(self.form, self.heap, use), dense.detach())
        return tensor._stored.readable()  # type: ignore[no-any-return]

    def readable(self, tensor: Tensor, use: int) -> Array | InMemory:
        plain = not is_offloaded(tensor) and tensor.layout == torch.strided
        if plain and tensor.dtype == self.form.dtype:
            return InMemory(tensor, self.form)
        return self.in_heap(tensor, use)


def enrol(model: Module, heap: Heap) -> None:
    if not any(each is model for each in models.values()):
        number = next(_numbers)
        models[number], heaps[number] = model, heap


def describe(tensor: Tensor) -> list[Any]:
    form = meta_like(tensor)
    strides = None if form.is_contiguous() else list(form.stride())
    return [str(form.dtype).removeprefix("torch."), list(form.shape), strides]


def form_of(described: Sequence[Any]) -> Tensor:
    name, shape, strides = described
    form = torch.empty(shape, dtype=getattr(torch, name), device="meta")
    return form if strides is None else form.as_strided(shape, strides)


def can_share(tensor: Tensor) -> bool:
    shaped = not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return shaped and tensor.numel() > 0 and not (tensor.is_meta or tensor.is_quantized)


def parameters_of(optimizer: Any) -> Iterator[Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def by_name() -> dict[str, Tensor]:
    """Each parameter once. A name starts with the number of a model."""
    names: dict[Tensor, str] = {
        each: f"{number}:{name}"
        for number, model in sorted(models.items())
        for name, each in model.named_parameters()
    }
    for optimizer in list(optimizers):
        stepped = list(parameters_of(optimizer))
        if first := next((names[each] for each in stepped if each in names), None):
            for place, each in enumerate(stepped):
                names.setdefault(each, f"{first}'s optimizer's parameter {place}")
    return {name: each for each, name in names.items()}


def model_of(name: str) -> int:
    return int(name.partition(":")[0])


def memory_of(tensor: Tensor) -> Any:
    return tensor._stored if is_offloaded(tensor) else tensor.untyped_storage().data_ptr()


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def separate(parameters: Iterable[Tensor]) -> None:
    """Ranks divide whole arrays, so parameters that are parts of one each get their own."""
    sharers: dict[Any, dict[Any, list[Any]]] = collections.defaultdict(dict)
    for each in parameters:
        sharers[memory_of(each)].setdefault(place_of(each), []).append(each)
    for places in sharers.values():
        firsts = sorted((tied[0] for tied in places.values()), key=Tensor.storage_offset)
        for one, other in itertools.pairwise(firsts):
            if is_dense(one) and one.storage_offset() + one.numel() > other.storage_offset():
                raise UnsupportedError("ranks cannot share parameters that overlap in part")
        for tied in places.values():
            if is_offloaded(first := tied[0]) and not is_whole(first):
                value = own_copy(first)
                for each in tied:
                    each.data = value
