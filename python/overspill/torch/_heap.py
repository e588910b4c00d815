"""The C library's heap: arrays of bytes under one budget, in RAM or on disk."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import call, ffi, from_c, lib
from .._options import native_options
from ..errors import UsageError

TYPES = {torch.float32: lib.OSP_F32, torch.bfloat16: lib.OSP_BF16, torch.float16: lib.OSP_F16}


def _warn(_context: Any, text: Any) -> None:
    warnings.warn(from_c(text), stacklevel=2)


_notice = ffi.callback("void(void *, const char *)", _warn)


def fields_of(usage: Any) -> dict[str, Any]:
    fields = {name: getattr(usage, name) for name in dir(usage)}
    return fields | {"offload_dir": os.fsdecode(ffi.string(usage.offload_dir))}


def heap_options(
    memory: int | str | None, offload_dir: str | os.PathLike[str] | None, threads: int | None
) -> dict[str, object]:
    """A wrong one is refused now, though the heap may be opened later."""
    folder = offload_dir and os.path.abspath(os.path.expanduser(offload_dir))
    options: dict[str, object] = {"memory": memory, "offload_dir": folder, "threads": threads}
    with native_options(options):
        return options


class Heap:
    def __init__(self, options: Mapping[str, object], ranks_on_host: int) -> None:
        self._handle = None
        self._process = os.getpid()
        threads = options["threads"] or torch.get_num_threads()
        observer = ffi.new("osp_observer *", {"notice": _notice})
        with native_options({**options, "threads": threads}) as native:
            self._handle = call(lib.osp_heap_open, native, ranks_on_host, observer)
        usage = self.usage()
        self.budget_bytes: int = usage["budget_bytes"]
        self.folder: str = usage["offload_dir"]
        # Copies go by so much at a time. Unlike the pieces of an op, that changes no result.
        self.copy_bytes = min(max(self.budget_bytes // 32, 64 << 10), 8 << 20)
        # While transformers converts a checkpoint, whatever is made of weights is kept here too.
        self.converting = False
        self.is_alone = False  # its models are this rank's own, whatever other ranks there are
        self.is_provisional = False  # they leave it for the first budget that they are given
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.exposed: weakref.WeakSet[Pin] = weakref.WeakSet()  # pins of addresses given out
        self.recently_exposed: list[Pin] = []
        self.required_bytes = 0  # by one op
        self.gpu_memory_bytes: int | None = None
        self.card: Callable[[], Any] = lambda: None  # a weak reference, once it has one

    def is_ours(self, _getpid: Callable[[], int] = os.getpid) -> bool:
        """A forked child has neither the threads nor the memory."""
        return _getpid() == self._process

    @property
    def handle(self) -> Any:
        if not self.is_ours():
            raise UsageError("a forked process cannot use what its parent has offloaded")
        return self._handle

    def __del__(self, _close: Any = lib.osp_heap_close) -> None:
        handle, self._handle = self._handle, None
        if handle and self.is_ours():
            _close(handle)

    def __deepcopy__(self, _memo: object) -> "Heap":
        return self

    def usage(self) -> dict[str, Any]:
        return fields_of(lib.osp_heap_measure(self.handle))

    def require(self, pinned_bytes: int) -> None:
        call(lib.osp_heap_require, self.handle, pinned_bytes)
        self.required_bytes = max(self.required_bytes, pinned_bytes)

    def borrow(self, count: int) -> bool:
        return bool(lib.osp_heap_borrow(self.handle, count))

    def repay(self, count: int, _repay: Any = lib.osp_heap_repay) -> None:
        if self._handle and self.is_ours():
            _repay(self._handle, count)


def check_options_fit(heap: Heap, options: Mapping[str, object]) -> None:
    """For whatever joins a heap: it may repeat the budget and the folder, but not change them."""
    memory, folder = options["memory"], options["offload_dir"]
    if memory is not None and Heap(options, 1).budget_bytes != heap.budget_bytes:
        raise UsageError(
            f"the offloaded model's budget of {heap.budget_bytes} bytes is shared, so memory "
            f"cannot be {memory}; leave it out"
        )
    if folder not in (None, heap.folder):
        raise UsageError(f"the offloaded model's offload_dir is {heap.folder}, and not {folder}")


class Source(NamedTuple):
    """A run of elements in one of the user's files."""

    path: bytes
    offset: int
    length: int
    dtype: torch.dtype


class Array:
    """Elements of one type. `flat` is over their fixed address, and valid only where pinned."""

    latest_view: Any = None  # kept by _decoding.py
    is_sharded = False

    def __init__(
        self,
        heap: Heap,
        dtype: torch.dtype,
        length: int,
        use: int,
        part_length: int = 0,
        sources: Sequence[Source] = (),
    ) -> None:
        self._handle = None
        self.heap, self.dtype, self.length = heap, dtype, length
        self.uploads: dict[Any, Any] = {}  # its copies on a GPU
        self.use, self.part_length = use, part_length
        size = self._size = dtype.itemsize
        paths = {each.path: ffi.new("char[]", each.path) for each in sources}
        listed = ffi.new(
            "osp_source[]",
            [(paths[s.path], s.offset, s.length * size, TYPES.get(s.dtype, 0)) for s in sources],
        )
        form = length * size, use, part_length * size, listed, len(sources), TYPES.get(dtype, 0)
        self._handle = call(lib.osp_array_new, heap.handle, ffi.new("osp_array_form *", form))
        self.flat = self._tensor_at(lib.osp_array_address(self._handle))

    def _tensor_at(self, address: Any) -> Tensor:
        if not self.length:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        with torch.inference_mode(False):
            return torch.frombuffer(ffi.buffer(address, self.length * self._size), dtype=self.dtype)

    def __del__(self, _free: Any = lib.osp_array_free) -> None:
        handle, self._handle = self._handle, None
        if handle and self.heap.is_ours():
            _free(handle)

    @property
    def handle(self) -> Any:
        return self.heap.handle and self._handle

    def span(self, first: int, end: int, write: bool = False) -> tuple[Any, int, int, bool]:
        """An `osp_span` of some elements."""
        return self.handle, first * self._size, (end - first) * self._size, write

    def flat_while(self, pin: "Pin") -> Tensor:
        """As `flat`, but it keeps the pin."""
        return self._tensor_at(ffi.gc(lib.osp_array_address(self.handle), lambda _: pin))

    def read(self, firsts: Sequence[int], length: int, into: Tensor) -> None:
        """Runs of elements, end to end, into contiguous RAM."""
        offsets = [first * self._size for first in firsts]
        to = ffi.cast("void *", into.data_ptr())
        call(lib.osp_array_read, self.handle, offsets, len(offsets), length * self._size, to)

    def write(self, first: int, run: Tensor) -> None:
        source = ffi.cast("void *", run.data_ptr())
        call(lib.osp_array_write, self.handle, first * self._size, run.nbytes, source)

    def unfilled(self, first: int, end: int) -> tuple[int, int]:
        """For an array that is a cache: the bounds of what some pinned elements' pages lack."""
        span = lib.osp_unfilled(self.span(first, end))
        return span.first // self._size, (span.first + span.bytes) // self._size

    def set_filled(self, first: int, end: int, filled: bool) -> None:
        lib.osp_set_filled(self.span(first, end), filled)


class CachedSpan(tuple[Any, int, int, bool]):
    """An `osp_span` that has to be filled once it is pinned."""

    fill: Callable[[], None]


class Pin:
    """Keeps spans in RAM until it is released or dropped, so that Ctrl-C cannot leak one."""

    __slots__ = ("__weakref__", "_heap", "_spans")

    def __init__(self, heap: Heap, spans: Sequence[tuple[Any, int, int, bool]]) -> None:
        self._heap = heap
        self._spans = ffi.new("osp_span[]", spans)
        call(lib.osp_pin, self._spans, len(spans))
        for each in spans:
            if type(each) is CachedSpan:
                each.fill()

    @property
    def nbytes(self) -> int:
        return sum(span.bytes for span in self._spans)

    def release(self, _unpin: Any = lib.osp_unpin) -> None:
        _unpin(self._spans, len(self._spans))

    def __del__(self) -> None:
        if hasattr(self, "_spans") and self._spans[0].held and self._heap.is_ours():
            self.release()


def prefetch(spans: Sequence[tuple[Any, int, int, bool]]) -> None:
    lib.osp_prefetch(spans, len(spans))


def foresee(spans: Sequence[tuple[Any, int, int, bool]]) -> None:
    lib.osp_foresee(spans, len(spans))
