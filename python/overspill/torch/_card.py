"""A GPU under `gpu_memory`: which weights stay on it, and which are sent ahead of their use.

Every value has its home in the heap. The card only holds copies, which belong to their array and
go when it changes. Room for one op and for the uploads ahead of it is set aside. Saved activations
come next, since they would cross the bus twice, and weights get the rest.
"""

import collections
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import native_options
from ..errors import BudgetError, UnsupportedError, UsageError
from . import _bus
from ._heap import Array, Heap, Pin, heap_options, prefetch
from ._ring import Filler, Ring

_MIB = 1 << 20
_RUNS_AHEAD = 16
_RUNS_REMEMBERED = 1 << 16
# A step uses a weight up to three times. One that was missed more often, while another lay unused
# on the card, takes that one's place.
_MISSES_TO_REPLACE = 4


class Run(NamedTuple):
    """Elements of an array, and the type in which they cross the bus."""

    array: "weakref.ref[Array]"
    first: int
    length: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def span(self) -> tuple[Any, int, int, bool]:
        array = self.array()
        assert array
        return array.span(self.first, self.first + self.length)


class Upload:
    """Elements on the card, or on their way. They count against the budget while this lives."""

    _tensor: Tensor | None = None

    def __init__(self, card: "Card", run: Run, fill: Filler) -> None:
        self._card, self._was_used, self.used_at = card, False, 0
        self._tensor = card.bus.allocate(run.length, run.dtype)
        card.count(self._tensor.nbytes)
        self._arrival = card.ring.send(self._tensor, fill)

    def ready(self) -> Tensor:
        assert self._tensor is not None
        self._card.bus.hand_to_ops(self._tensor, self._arrival)
        self._was_used = True
        return self._tensor

    def __del__(self) -> None:
        if self._tensor is not None:
            self._card.count(-self._tensor.nbytes)
            if not self._was_used:  # it would land in memory that an op has been given since
                self._card.bus.finish_uploads()


class _Order:
    """Which run followed which in earlier passes. Training uses a weight in both directions, so
    the run before it tells the two apart."""

    def __init__(self) -> None:
        self._next: dict[Any, Run] = {}
        self._latest: tuple[Run | None, Run | None] = None, None

    def note(self, run: Run) -> None:
        if len(self._next) > _RUNS_REMEMBERED:
            self._next.clear()
        self._next[self._latest] = self._next[self._latest[1]] = run
        self._latest = self._latest[1], run

    def coming(self) -> Iterator[Run]:
        pair = self._latest
        for _ in range(_RUNS_AHEAD):
            if not (run := self._next.get(pair) or self._next.get(pair[1])):
                return
            yield run
            pair = pair[1], run


class Card:
    def __init__(self, heap: Heap, device: torch.device) -> None:
        self.heap, self.device, self.bus = heap, device, _bus.Bus(device)
        # By default, half is left for what the model computes with.
        self.budget_bytes: int = heap.gpu_memory_bytes or self.bus.free_bytes() // 2
        self._require(self._reserved_bytes)
        self.ring = Ring(heap, self.bus)
        self._lock = threading.RLock()  # between the threads that run ops, over all that follows
        self._held_bytes = self._peak_bytes = self._sent_bytes = self._sent_ahead_bytes = 0
        self._kept: weakref.WeakValueDictionary[Run, Upload] = weakref.WeakValueDictionary()
        self._ahead: weakref.WeakValueDictionary[Run, Upload] = weakref.WeakValueDictionary()
        self._order, self._clock = _Order(), 0
        self._misses: dict[Run, collections.deque[int]] = {}

    # ---- The budget

    @property
    def _ahead_bytes(self) -> int:
        """Two pieces, where an op needs room for three."""
        return self.heap.required_bytes * 2 // 3

    @property
    def _reserved_bytes(self) -> int:
        return self.heap.required_bytes + self._ahead_bytes

    def _spare_bytes(self) -> int:
        lasting_bytes = self._held_bytes - sum(run.nbytes for run in list(self._ahead))
        return self.budget_bytes - self._reserved_bytes - lasting_bytes

    def _require(self, count: int) -> None:
        if count > self.budget_bytes:
            raise BudgetError(
                f"{count} bytes have to be on the GPU at once, and gpu_memory is "
                f"{self.budget_bytes} bytes; {-(-count // _MIB)}MiB would do"
            )

    def count(self, change_bytes: int) -> None:
        self._held_bytes += change_bytes
        self._peak_bytes = max(self._peak_bytes, self._held_bytes)

    def _drop(self, run: Run) -> None:
        self._kept.pop(run, None)
        self._ahead.pop(run, None)
        if array := run.array():
            array.uploads.pop(run, None)

    def _drop_idlest(self, unused_since: int) -> bool:
        run = next(iter(self._kept), None)  # they are in the order of their use
        if not (run and (upload := self._kept.get(run)) and upload.used_at <= unused_since):
            return False
        self._drop(run)
        return True

    def borrow(self, count: int) -> bool:
        """Counts a saved activation against the budget, if weights can make room for it."""
        with self._lock:
            lacking_bytes = count - self._spare_bytes()
            if lacking_bytes > 0 and lacking_bytes > sum(run.nbytes for run in list(self._kept)):
                return False
            while count > self._spare_bytes() and self._drop_idlest(self._clock):
                pass
            self.count(count)
            return True

    def repay(self, count: int) -> None:
        self.count(-count)

    def usage(self) -> dict[str, int]:
        return {
            "gpu_memory_budget_bytes": self.budget_bytes,
            "gpu_memory_bytes": self._held_bytes,
            "peak_gpu_memory_bytes": self._peak_bytes,
            "gpu_uploaded_bytes": self._sent_bytes,
            "gpu_uploaded_ahead_bytes": self._sent_ahead_bytes,
        }

    # ---- Uploading

    def temporary(self, length: int, dtype: torch.dtype, fill: Filler) -> Tensor:
        """For what the model computes with, which is outside the budget."""
        with self._lock:
            tensor = self.bus.allocate(length, dtype)
            try:
                self.ring.send(tensor, fill)
            finally:
                self.bus.finish_uploads()
            self._sent_bytes += tensor.nbytes
            return tensor

    def _make_room(self, count: int) -> None:
        while self._held_bytes + count > self.budget_bytes:
            if not self._drop_idlest(self._clock):
                for run in list(self._ahead):
                    self._drop(run)
                break
        self._require(max(self._held_bytes + count, self._reserved_bytes))

    def upload(self, run: Run) -> Upload:
        """A copy of the caller's own, which it may change."""
        array = run.array()
        assert array
        pin = Pin(self.heap, [run.span()])
        try:
            source = array.flat[run.first : run.first + run.length]
            with self._lock:
                self._make_room(run.nbytes)
                self._sent_bytes += run.nbytes
                return Upload(self, run, lambda at, slot: slot.copy_(source[at : at + len(slot)]))
        finally:
            pin.release()

    def _send_ahead(self, run: Run) -> None:
        with self._lock:
            array = run.array()
            fits = self._held_bytes + run.nbytes <= self.budget_bytes
            # Whoever has an array's address may change it unseen.
            if array and run not in array.uploads and fits and not self.heap.exposed:
                array.uploads[run] = self._ahead[run] = self.upload(run)
                self._sent_ahead_bytes += run.nbytes

    def prepare(self, chosen: Sequence[Run]) -> None:
        """For runs that data has chosen: the next is sent, and all are asked of the disk."""
        if missing := [run for run in chosen if run not in self._kept]:
            prefetch([run.span() for run in missing])
            self._send_ahead(missing[0])

    def _send_coming_ahead(self) -> None:
        coming, left_bytes = [], self._ahead_bytes
        for run in self._order.coming():
            if run not in self._kept:
                if (left_bytes := left_bytes - run.nbytes) < 0:
                    break
                coming.append(run)
        for run in set(self._ahead).difference(coming):
            self._drop(run)
        for run in coming:
            self._send_ahead(run)

    def _has_room_to_keep(self, missed: Run) -> bool:
        """A pass goes round all weights, so keeping the latest would never give a hit. The first
        to come stay, for as long as they are in use."""
        if len(self._misses) > _RUNS_REMEMBERED:
            self._misses.clear()
        misses = self._misses.setdefault(missed, collections.deque(maxlen=_MISSES_TO_REPLACE))
        misses.append(self._clock)
        while self._spare_bytes() < 0:
            if len(misses) < _MISSES_TO_REPLACE or not self._drop_idlest(misses[0]):
                return False
        return not self.heap.exposed

    def fetch(self, run: Run, chosen: bool) -> Upload:
        """A weight, only to be read. One that data has `chosen` says nothing of the next pass."""
        with self._lock:
            self._clock += 1
            if upload := self._kept.pop(run, None):
                self._kept[run], upload.used_at = upload, self._clock
                return upload
            upload = self._ahead.get(run) or self.upload(run)
            self._drop(run)
            if self._has_room_to_keep(run) and (array := run.array()):
                array.uploads[run] = self._kept[run] = upload
                upload.used_at = self._clock
            if not chosen:
                self._order.note(run)
                self._send_coming_ahead()
            return upload


def card_for(heap: Heap, device: Any) -> Card | None:
    """None for the CPU. A heap's card lasts as long as a tensor is on it."""
    if (device := torch.device(device)).type == "cpu":
        return None
    if device.type not in _bus.DEVICE_TYPES:
        raise UnsupportedError(
            f"an offloaded tensor can be on the CPU or a CUDA GPU, and not on {device}; "
            "overspill.torch.gather(tensor) gives an ordinary copy that can"
        )
    card: Card | None = heap.card()
    if card and card.device == device:
        return card
    device = torch.empty(0, device=device).device  # with the current index, if it had none
    if not card:
        heap.card = weakref.ref(card := Card(heap, device))
    if card.device != device:
        raise UnsupportedError(
            f"this budget is on {card.device}, and cannot also use {device}; start a rank for each"
        )
    return card


def set_gpu_memory(heap: Heap, gpu_memory: int | str | None) -> None:
    """Whatever joins a heap may repeat its `gpu_memory`, but not change it."""
    if gpu_memory is None:
        return
    with native_options({"gpu_memory": gpu_memory}):  # refuses a wrong one by its name
        count = Heap(heap_options(gpu_memory, None, 1), 1).budget_bytes
    card = heap.card()
    if (settled := card.budget_bytes if card else heap.gpu_memory_bytes) not in (None, count):
        raise UsageError(
            f"the offloaded model's gpu_memory of {settled} bytes is shared, so it cannot be "
            f"{gpu_memory}; leave it out"
        )
    heap.gpu_memory_bytes = count
