"""The C library's optimizer: the state of this process's pieces of the parameters."""

import contextlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import call, ffi, lib
from ..errors import StoppedError, UsageError
from . import _flat
from ._fetching import is_whole
from ._heap import TYPES, Array, Heap, fields_of
from ._storage import GRADIENTS
from ._tensor import is_offloaded, stored_copy

PARTS = ("exp_avg", "exp_avg_sq", "master")  # as a state dict names them

# Is given a piece's place in the call's list, an index into PARTS, the parameter's element at
# which a run starts, and the run, which is valid until it returns.
Visitor = Callable[[int, int, int, Tensor], None]


def parts_of(dtype: torch.dtype) -> Sequence[str]:
    """An f32 parameter is its own master."""
    return PARTS[:2] if dtype == torch.float32 else PARTS


class Piece(NamedTuple):
    """The elements of one parameter whose state is here."""

    number: int  # in the library
    start: int


class Update(NamedTuple):
    piece: Piece
    weights: Tensor  # the whole parameter
    gradient: Tensor
    step: int
    settings: tuple[float, ...]  # osp_update's, from the learning rate to the gradient's scale


class ArrayUpdate(NamedTuple):
    """Of a piece whose weights and gradient are each a whole array."""

    piece: Piece
    weights: Array
    gradient: Array
    step: int
    settings: tuple[float, ...]


def _view(pointer: Any, elements: int, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(ffi.buffer(pointer, elements * dtype.itemsize), dtype=dtype)


def _describe(update: Update) -> tuple[Any, ...]:
    """An `osp_update`. What is not a plain run of RAM goes through the library's windows."""
    piece, weights, gradient = update.piece, update.weights, update.gradient
    pointers = [ffi.NULL, ffi.NULL]
    ordinary = not (is_offloaded(weights) or is_offloaded(gradient))
    if ordinary and weights.is_cpu and weights.is_contiguous() and gradient.is_contiguous():
        pointers = [
            ffi.cast("void *", each.data_ptr() + piece.start * each.itemsize)
            for each in (weights, gradient)
        ]
    return piece.number, update.step, *update.settings, *pointers, TYPES[gradient.dtype]


def _is_array_of(tensor: Tensor, heap: Heap) -> bool:
    held = is_offloaded(tensor) and tensor._stored.heap is heap
    return held and tensor.is_contiguous() and is_whole(tensor)  # type: ignore[arg-type]


def _close(handle: Any, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has neither the threads nor the memory
        lib.osp_optimizer_close(handle)


class Optimizer:
    """Calls may come from two threads: the user's, and the one that answers rank 0."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._handle = call(lib.osp_optimizer_open_in, heap.handle)
        self._lock = threading.Lock()
        self._count = 0
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _close, self._handle, self._owner)
        self._finalizer.atexit = False  # rank 0 may still ask for the state

    def close(self) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                self._finalizer()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        if os.getpid() != self._owner:
            raise UsageError("a forked process cannot use its parent's optimizer")
        with self._lock:
            if not self._finalizer.alive:
                raise UsageError("the optimizer is closed")
            yield self._handle

    def usage(self) -> dict[str, Any]:
        with self._opened() as handle:
            return fields_of(lib.osp_optimizer_measure(handle))

    def add(self, tensors: Sequence[tuple[int, torch.dtype]]) -> Iterator[int]:
        """Takes counts of elements with their types, and gives the library's numbers for them."""
        described = [(elements, TYPES[dtype]) for elements, dtype in tensors]
        with self._opened() as handle:
            call(lib.osp_optimizer_add, handle, described, len(described))
        self._count += len(tensors)
        return iter(range(self._count - len(tensors), self._count))

    def _sweep(self, function: Any, items: list[Any], **callbacks: Callable[[Any], None]) -> None:
        failures: list[BaseException] = []

        def wrap(callback: Callable[[Any], None]) -> Any:
            def go_on(_context: Any, window: Any) -> bool:
                callback(window)
                return True

            return ffi.callback(
                "bool(void *, const osp_window *)",
                go_on,
                error=False,
                onerror=lambda _kind, failure, _trace: failures.append(failure),
            )

        wrapped = {name: wrap(callback) for name, callback in callbacks.items()}
        try:
            with self._opened() as handle:
                call(function, handle, items, len(items), ffi.new("osp_mover *", wrapped))
        except StoppedError:
            raise failures[0] from None

    def step(self, updates: Sequence[Update]) -> None:
        weights = [each.weights for each in updates]
        # Parameters that overlap are stepped in their order, and so all in the same way.
        in_part = {
            w._stored for w in weights if is_offloaded(w) and not _is_array_of(w, self._heap)
        }
        held = [is_offloaded(each) and each._stored not in in_part for each in weights]
        self.step_arrays(list(map(self._in_arrays, itertools.compress(updates, held))))
        self._step_elsewhere([each for each, here in zip(updates, held, strict=True) if not here])

    def _in_arrays(self, update: Any) -> ArrayUpdate:
        piece, parameter, given, step, (*settings, sign) = update
        kept = _is_array_of(given, self._heap) and not given._stored.is_sharded
        stored = (given if kept else stored_copy(given.contiguous(), self._heap, GRADIENTS))._stored
        if stored.scale is not None and not math.isfinite(stored.scale):  # the library refuses it
            stored.readable()
        scale = sign if stored.scale is None else sign * float(stored.scale)
        gradient = stored.own_array()
        return ArrayUpdate(piece, parameter._stored.writable(), gradient, step, (*settings, scale))

    def step_arrays(self, updates: Sequence[ArrayUpdate]) -> None:
        """The library may put these off until the weights are next used."""
        described = [
            (piece.number, step, *settings, ffi.NULL, ffi.NULL, TYPES[gradient.dtype])
            for piece, _, gradient, step, settings in updates
        ]
        weights = [each.weights.handle for each in updates]
        gradients = [each.gradient.handle for each in updates]
        with self._opened() as handle:
            call(lib.osp_optimizer_step_arrays, handle, described, weights, gradients, len(updates))

    def settle(self) -> None:
        with self._opened() as handle:
            call(lib.osp_optimizer_settle, handle)

    def _step_elsewhere(self, updates: Sequence[Update]) -> None:
        def fill(window: Any) -> None:
            piece, weights, gradient, *_ = updates[window.item]
            for whole, pointer in (weights, window.weights), (gradient, window.gradient):
                run = _view(pointer, window.elements, whole.dtype)
                _flat.read(whole, piece.start + window.first, run)

        def drain(window: Any) -> None:
            piece, weights, *_ = updates[window.item]
            run = _view(window.weights, window.elements, weights.dtype)
            _flat.write(weights, piece.start + window.first, run)

        self._sweep(lib.osp_optimizer_step, list(map(_describe, updates)), fill=fill, drain=drain)

    def _visit(self, function: Any, pieces: Sequence[Piece], visit: Visitor) -> None:
        def each_part(window: Any) -> None:
            start = pieces[window.item].start + window.first
            for part, data in enumerate([window.first_moment, window.second_moment, window.master]):
                if data:
                    visit(window.item, part, start, _view(data, window.elements, torch.float32))

        self._sweep(function, [piece.number for piece in pieces], fill=each_part, drain=each_part)

    def save(self, pieces: Sequence[Piece], take: Visitor) -> None:
        self._visit(lib.osp_optimizer_save, pieces, take)

    def load(self, pieces: Sequence[Piece], fill: Visitor) -> None:
        self._visit(lib.osp_optimizer_load, pieces, fill)
