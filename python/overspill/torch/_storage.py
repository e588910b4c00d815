"""What an offloaded tensor and its views share: a flat run of elements, and what is known of it.

Three things are put off, since most never have to happen. A copy or a cast only names its origin,
until one of the two is written to. A gradient's scaling is noted, for the optimizer to apply. And
elements that are still as the user's files have them are not copied out of those.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import lib
from ..errors import BudgetError
from ._card import Card, card_for
from ._heap import TYPES, Array, Heap, Pin, Source
from ._mapped import Snapshot

WEIGHTS, GRADIENTS = lib.OSP_WEIGHTS, lib.OSP_GRADIENTS
OPTIMIZER_STATE, ACTIVATIONS = lib.OSP_OPTIMIZER_STATE, lib.OSP_ACTIVATIONS


def _nothing() -> Any:
    """In the place of a weak reference."""


def sources_within(sources: Sequence[Source], first: int, length: int) -> list[Source]:
    found = []
    for path, offset, count, dtype in sources:
        if first < count and length:
            taken = min(count - first, length)
            found.append(Source(path, offset + first * dtype.itemsize, taken, dtype))
            length -= taken
        first = max(first - count, 0)
    return found


class Storage:
    card: Card | None = None  # where ops get its elements, if not on the CPU

    def __init__(
        self,
        heap: Heap,
        dtype: torch.dtype,
        length: int,
        use: int = WEIGHTS,
        *,
        part_length: int = 0,
        sources: Sequence[Source] = (),
        origin: "tuple[Storage, int] | None" = None,
    ) -> None:
        self.heap, self.dtype, self.length, self.use = heap, dtype, length, use
        self.part_length = part_length  # of an expert
        self.scale: Tensor | float | None = None
        self.norm: Tensor | None = None
        self.addends: tuple[Tensor, ...] = ()  # to a sharded gradient, for the ranks to reduce
        self._sources, self._origin = sources, origin
        self._array: Array | None = None
        self._copies: weakref.WeakSet[Storage] | None = None
        self._exposure = self._snapshot = _nothing

    # ---- Putting work off

    def copy(self, first: int, length: int, dtype: torch.dtype) -> "Storage":
        """Of some elements, as they are now."""
        self._apply_scale()
        parts = self.part_length if length == self.length else 0
        made = Storage(self.heap, dtype, length, self.use, part_length=parts, origin=(self, first))
        made.card = self.card
        if self._exposure():  # it may change unseen
            made.own_array()
        else:
            if self._copies is None:
                self._copies = weakref.WeakSet()
            self._copies.add(made)
        return made

    def in_heap(self, heap: Heap) -> "Storage":
        """A copy in another budget. What the files have is left there."""
        found, parts = self.sources(0, self.length) or (), self.part_length
        made = Storage(heap, self.dtype, self.length, self.use, part_length=parts, sources=found)
        made.card = self.card and card_for(heap, self.card.device)
        for first, length in () if found else self._runs():
            made.own_array().write(first, self.read(first, length))
        return made

    def sources(self, first: int, length: int) -> list[Source] | None:
        """Where the user's files have some elements, but for one conversion by the library."""
        if self.scale is not None:
            return None
        if self._origin:
            origin, start = self._origin
            found = origin.sources(start + first, length)
            if found and origin.dtype != self.dtype:
                unconverted = all(each.dtype == origin.dtype for each in found)
                return found if unconverted and {origin.dtype, self.dtype} <= TYPES.keys() else None
            return found
        return sources_within(self._sources, first, length) or None

    def become_weights(self, part_length: int) -> None:
        """Makes a cast now, which would otherwise be made again for every op."""
        if self._array is None:
            self.use, self.part_length = WEIGHTS, part_length
        elif part_length != self.part_length and self._sources and not self._exposure():
            self._array, self.part_length = None, part_length  # the files still have it
        self.readable()

    def own_array(self) -> Array:
        """Its array, to which `scale` is yet to be applied."""
        if self._array is None:
            scale, self.scale = self.scale, None
            sources = self.sources(0, self.length) or ()
            self.scale = scale
            array = Array(self.heap, self.dtype, self.length, self.use, self.part_length, sources)
            if self._origin and not sources:
                origin, start = self._origin
                for first, length in self._runs():
                    array.write(first, origin.read(start + first, length).to(self.dtype))
            if self._origin and self._origin[0]._copies:
                self._origin[0]._copies.discard(self)
            self._array, self._sources, self._origin = array, sources, None
        return self._array

    def _runs(self) -> list[tuple[int, int]]:
        step = self.heap.copy_bytes // self.dtype.itemsize
        return [(first, min(step, self.length - first)) for first in range(0, self.length, step)]

    def _apply_scale(self) -> None:
        """Into a new array, so that a failure midway changes nothing."""
        if self.scale is not None:
            self._move_to_new_array()

    def _move_to_new_array(self) -> None:
        old, new = self.own_array(), Array(self.heap, self.dtype, self.length, self.use)
        for first, length in self._runs():
            old.read([first], length, run := empty(length, self.dtype))
            new.write(first, run if self.scale is None else run.mul_(self.scale))
        self._array, self.scale, self._sources = new, None, ()

    def will_change(self) -> None:
        for each in list(self._copies or ()):
            each.own_array()
        self.norm, self._snapshot = None, _nothing
        if self._array:
            self._array.uploads.clear()

    def remember_norm(self, norm: Tensor) -> None:
        self.norm = None if self._exposure() else norm

    def note_scale(self, scale: Tensor | float) -> bool:
        if self._exposure():
            return False
        self._apply_scale()
        self.will_change()
        self.scale = scale
        return True

    def clear(self) -> bool:
        """Makes all of it zeros with no I/O, unless its address is known."""
        if self._exposure():
            return False
        self.become(None)
        return True

    def become(self, array: Array | None) -> None:
        """Takes an array's value for its own. An address that was given out keeps the old one."""
        self.will_change()
        if self._origin and self._origin[0]._copies:
            self._origin[0]._copies.discard(self)
        self._array, self._origin, self.scale = array, None, None
        self._sources, self.addends, self._exposure = (), (), _nothing

    # ---- Among ranks

    @property
    def is_sharded(self) -> bool:
        return self._array is not None and self._array.is_sharded

    def is_still(self, home: Array | Sequence[Source]) -> bool:
        """Whether its value is that of an array, or of some runs of files."""
        return self._array is home or (bool(self._sources) and self._sources == home)

    def settled_sources(self) -> Sequence[Source]:
        self.own_array()
        return self._sources

    # ---- Access

    def readable(self) -> Array:
        self._apply_scale()
        return self._array or self.own_array()

    def writable(self) -> Array:
        if self.readable().is_sharded:  # the change is this rank's, until the ranks next meet
            self._move_to_new_array()
        self.will_change()
        self._sources = ()
        return self.readable()

    def resolve(self, first: int) -> tuple[Array, int, list[torch.dtype]]:
        """The array that has an element, its place there, and the casts that then make it."""
        if self._origin is None or self.scale is not None:
            return self.readable(), first, []
        origin, start = self._origin
        array, first, casts = origin.resolve(start + first)
        return array, first, casts if origin.dtype == self.dtype else [*casts, self.dtype]

    def gather(self, firsts: Sequence[int], length: int) -> Tensor:
        """A copy of some runs, end to end. It takes nothing from the budget."""
        array, start, casts = self.resolve(0)
        runs = empty(len(firsts) * length, array.dtype)
        array.read([start + first for first in firsts], length, runs)
        for dtype in casts:
            runs = runs.to(dtype)
        return runs

    def read(self, first: int, length: int) -> Tensor:
        return self.gather([first], length)

    def expose(self) -> tuple[Tensor, Pin]:
        """All of it, at an address that is good while the pin lasts, and until the next pass."""
        array = self.writable()
        if not (pin := self._exposure()):
            wanted = sum(each.nbytes for each in self.heap.exposed) + array.flat.nbytes
            if 2 * wanted > self.heap.budget_bytes:
                self.heap.recently_exposed.clear()
                raise BudgetError(
                    "an offloaded tensor whose address is asked for stays in RAM, and these would "
                    f"take {wanted} bytes, over half of the budget; overspill.torch.gather(tensor) "
                    "gives an ordinary copy, and overspill.torch.save_file writes safetensors"
                )
            pin = Pin(self.heap, [array.span(0, self.length, write=True)])
            self._exposure = weakref.ref(pin)
            self.heap.exposed.add(pin)
            self.heap.recently_exposed.append(pin)
        return array.flat_while(pin), pin

    def snapshot(self) -> torch.UntypedStorage:
        """Its value now, mapped from a private file. Tied tensors get the same one."""
        if (taken := self._snapshot()) is None or self._exposure():
            with Snapshot(self.heap.folder, [self.length], self.dtype) as snapshot:
                for first, length in self._runs():
                    snapshot.write(0, first, self.read(first, length))
                taken = snapshot.tensors()[0].untyped_storage()
            self._snapshot = weakref.ref(taken)
        return taken  # type: ignore[no-any-return]


def empty(length: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(length, dtype=dtype, device="cpu")
