"""Running an op on the elements of offloaded tensors, whole or a piece at a time.

The size of a piece does not depend on the budget, so neither does any result.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ._card import Card, Run, Upload
from ._heap import Heap, Pin, prefetch
from ._storage import WEIGHTS
from ._tensor import OffloadedTensor, is_offloaded, make, meta_like, over, stored_copy

PIECE_BYTES = 32 << 20


def extent(tensor: Tensor) -> int:
    """In elements, from the first to the last, with the gaps."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def extent_bytes(tensor: Tensor) -> int:
    return extent(tensor) * tensor.itemsize


def is_large(value: object) -> bool:
    return is_offloaded(value) and extent_bytes(value) > PIECE_BYTES


def _is_scattered(tensor: Tensor) -> bool:
    """Such as a few columns of a large matrix."""
    return tensor.nbytes <= PIECE_BYTES < extent_bytes(tensor)


def in_memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill their extent, each in a place of its own."""
    if tensor.is_contiguous():
        return True
    length = 1
    for dim in reversed(in_memory_order(tensor)):
        if tensor.shape[dim] != 1 and tensor.stride(dim) != length:
            return False
        length *= tensor.shape[dim]
    return True


def is_whole(tensor: OffloadedTensor) -> bool:
    """Whether it is all of its storage."""
    stored = tensor._stored
    return tensor.numel() == stored.length and tensor.dtype == stored.dtype and is_dense(tensor)


def narrow(tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
    if not is_offloaded(tensor):
        return tensor.narrow(dim, start, stop - start)
    shape = list(tensor.shape)
    shape[dim] = stop - start
    offset = int(tensor.storage_offset()) + start * tensor.stride(dim)
    return make(tensor._stored, shape, tensor.stride(), offset, tensor.dtype)


def cuts(tensor: Tensor, dim: int, limit_bytes: int | None = None) -> list[tuple[int, int]]:
    """The bounds of pieces along a dimension."""
    size, step_bytes = tensor.shape[dim], max(tensor.stride(dim), 1) * tensor.itemsize
    step = max(1, min((limit_bytes or PIECE_BYTES) // step_bytes, size - 1))
    step -= step % 32 if step > 64 else 0  # kernels are fastest on such multiples
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def pieces(tensors: Sequence[Tensor], limit_bytes: int) -> Iterator[Sequence[Tensor]]:
    """Cuts tensors of one shape alike, until no offloaded one reaches over more than the limit."""
    widest = max(filter(is_offloaded, tensors), key=extent_bytes)
    if extent_bytes(widest) <= max(limit_bytes, widest.itemsize):
        yield tensors
        return
    dim = next(dim for dim in in_memory_order(widest) if widest.shape[dim] > 1)
    for start, stop in cuts(widest, dim, limit_bytes):
        yield from pieces([narrow(each, dim, start, stop) for each in tensors], limit_bytes)


def read_ahead(value: object) -> None:
    """Asks the disk for a tensor that an op will soon want."""
    if is_offloaded(value) and (array := value._stored._array):
        prefetch([array.span(0, array.length)])


def run_of(tensor: OffloadedTensor) -> tuple[Run, list[torch.dtype]]:
    """What crosses the bus for a tensor, in its narrowest type, and the casts that then make it."""
    stored, offset, length = tensor._stored, int(tensor.storage_offset()), extent(tensor)
    array, first, casts = stored.resolve(offset)
    dtype = array.dtype
    if casts:
        dtype = casts[0] if casts[0].itemsize < dtype.itemsize else dtype
    elif dtype == torch.float32:  # it may still be as a 16-bit file has it
        in_files = {each.dtype for each in stored.sources(offset, length) or ()}
        dtype = in_files.pop() if len(in_files) == 1 else dtype
    return Run(weakref.ref(array), first, length, dtype), casts or [array.dtype]


class Fetched:
    """Ordinary tensors for offloaded ones, which are good until the end of the `with` block."""

    __slots__ = ("_changed", "_pins", "_uploads", "addresses")

    def __enter__(self) -> Self:
        self._pins: list[Pin] = []
        self._uploads: list[Upload] = []
        self._changed: list[tuple[OffloadedTensor, Tensor]] = []  # on a card
        self.addresses: list[int] = []  # of the arrays that they lie in
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for tensor, value in () if failure else self._changed:
            self.in_ram(tensor, write=True).copy_(value)
        for pin in self._pins:
            pin.release()
        self._uploads.clear()

    def pin(self, heap: Heap, spans: Sequence[tuple[Any, int, int, bool]]) -> None:
        self._pins.append(Pin(heap, spans))

    def __call__(self, tensor: OffloadedTensor, write: bool = False) -> Tensor:
        if not (card := tensor._stored.card):
            return self.in_ram(tensor, write)
        value = self._on_card(card, tensor, write)
        if write:
            self._changed.append((tensor, value))
        return value

    def _on_card(self, card: Card, tensor: OffloadedTensor, write: bool) -> Tensor:
        stored = tensor._stored
        if not tensor.numel() or tensor.dtype != stored.dtype or _is_scattered(tensor):
            with Fetched() as fetch:
                return fetch.in_ram(tensor).to(card.device)
        run, casts = run_of(tensor)
        if write or stored.use != WEIGHTS:
            self._uploads.append(card.upload(run))
        else:
            chosen = bool(stored.part_length) and run.length < stored.length
            self._uploads.append(card.fetch(run, chosen))
        uploaded = self._uploads[-1].ready()
        self.addresses.append(uploaded.data_ptr())
        return functools.reduce(Tensor.to, casts, uploaded).as_strided(
            tensor.shape, tensor.stride()
        )

    def in_ram(self, tensor: OffloadedTensor, write: bool = False) -> Tensor:
        """On the CPU, whatever its device."""
        stored, offset, length = tensor._stored, int(tensor.storage_offset()), extent(tensor)
        if not length:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if tensor.dtype != stored.dtype:
            return self._reinterpreted(tensor, write)
        if not write and length * tensor.itemsize > PIECE_BYTES and _is_scattered(tensor):
            return torch.empty_like(meta_like(tensor), device="cpu").copy_(tensor)
        array, first, casts = (stored.writable(), offset, []) if write else stored.resolve(offset)
        self.pin(stored.heap, [array.span(first, first + length, write)])
        if not casts:
            self.addresses.append(array.flat.data_ptr())
            return array.flat.as_strided(tensor.shape, tensor.stride(), first)
        run = functools.reduce(Tensor.to, casts, array.flat[first : first + length])
        self._pins.pop().release()
        return run.as_strided(tensor.shape, tensor.stride())

    def _reinterpreted(self, tensor: OffloadedTensor, write: bool) -> Tensor:
        array = tensor._stored.writable() if write else tensor._stored.readable()
        first, size = int(tensor.storage_offset()) * tensor.itemsize, array.dtype.itemsize
        end = first + extent_bytes(tensor)
        self.pin(array.heap, [array.span(first // size, -(-end // size), write)])
        self.addresses.append(array.flat.data_ptr())
        return over(array.flat.untyped_storage(), tensor)


@functools.cache
def written_by(op: Any) -> frozenset[int | str]:
    """The arguments that an op changes, by place and by name."""
    arguments = enumerate(op._schema.arguments)
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    return frozenset(key for keys in written for key in keys)


class _Call(Fetched):
    """One op's operands. Closures that recurse would hold them until the next collection."""

    __slots__ = ("given",)
    given: list[tuple[Tensor, OffloadedTensor, bool]]

    def operand(self, value: Any, write: bool) -> Any:
        if type(value) is OffloadedTensor:
            self.given.append((plain := self(value, write), value, write))
            return plain
        if type(value) in (list, tuple):
            return [self.operand(each, write) for each in value]
        return value

    def result(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.result, value))
        if type(value) is not Tensor or value.layout != torch.strided or not self.given:
            return value
        for plain, offloaded, written in self.given:
            if value is plain and written:
                return offloaded
        heap = self.given[0][1]._stored.heap
        if heap.converting and value.dim() and value.numel():
            return stored_copy(value, heap)
        # A few ops return a view, and do not say so.
        return value.clone() if value.untyped_storage().data_ptr() in self.addresses else value


def _part_from_copies(written: Any) -> None:
    for each in written if type(written) in (list, tuple) else [written]:
        if is_offloaded(each) and each.numel():
            each._stored.will_change()


def run_whole(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch's own kernel, with every operand whole on its device."""
    written = written_by(op)
    if written:  # first, since another operand may be a copy that still lies in their memory
        for key, value in (*enumerate(args), *kwargs.items()):
            if key in written:
                _part_from_copies(value)
    with _Call() as call:
        call.given = []
        operands = [call.operand(value, i in written) for i, value in enumerate(args)]
        named = {name: call.operand(value, name in written) for name, value in kwargs.items()}
        return call.result(op(*operands, **named))
