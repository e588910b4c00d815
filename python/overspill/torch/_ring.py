"""A few slots of pinned RAM, through which the host feeds the bus while earlier slots cross it."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import lib
from . import _bus
from ._heap import Array, Heap, Pin

_SLOTS = 8
_MOST_SLOT_BYTES = 8 << 20

# Fills a slot with the elements that start at the given one.
Filler = Callable[[int, Tensor], object]


class Ring:
    def __init__(self, heap: Heap, bus: _bus.Bus) -> None:
        self._bus = bus
        # PyTorch would round another size up to a power of two.
        slot_bytes = min(
            1 << (heap.budget_bytes // (8 * _SLOTS)).bit_length() - 1, _MOST_SLOT_BYTES
        )
        # These pages are never touched. They hold the ring's place in the budget.
        place = Array(heap, torch.uint8, _SLOTS * slot_bytes, lib.OSP_WEIGHTS)
        self._place = Pin(heap, [place.span(0, place.length)])
        with torch.inference_mode(False):
            slots = _bus.pinned(place.length).split(slot_bytes)  # type: ignore[no-untyped-call]
        self._slots: collections.deque[tuple[Tensor, Any]] = collections.deque(
            (slot, None) for slot in slots
        )

    def send(self, to: Tensor, fill: Filler) -> Any:
        """Returns the event after which all of `to` has arrived."""
        step = len(self._slots[0][0]) // to.itemsize
        for start in range(0, len(to), step):
            slot, crossed = self._slots[0]
            if crossed is not None:
                self._bus.wait_on_host(crossed)
            part = to[start : start + step]
            fill(start, staged := slot.view(to.dtype)[: len(part)])
            self._slots[0] = slot, (crossed := self._bus.send(part, staged))
            self._slots.rotate(-1)
        return crossed
