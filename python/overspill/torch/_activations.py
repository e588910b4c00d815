"""What autograd saves for the backward pass, in the budget.

While everything fits, a tensor stays where it is, and is only counted. Otherwise its bytes go into
the heap. It comes back with the same strides and alignment, so kernels give the same bits.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ._card import Card
from ._fetching import extent_bytes
from ._heap import Array, Heap
from ._storage import ACTIVATIONS, empty
from ._tensor import is_literal, is_offloaded

_LEAST_BYTES = 4096  # a node of the graph takes about as much
_ALIGNMENT = 512  # of PyTorch's allocations on a GPU, and a multiple of that on the CPU


def _over(memory: torch.UntypedStorage, dtype: torch.dtype, *place: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=memory.device).set_(memory, *place)


class _Bytes:
    """Some of a storage's bytes at one version, for all the saved tensors that lie in them."""

    def __init__(self, heap: Heap, tensor: Tensor, first: int, end: int) -> None:
        self._borrowed_bytes = 0
        memory = tensor.untyped_storage()
        self.card: Card | None = None if tensor.is_cpu else heap.card()
        self._lender, self.version, self.array = self.card or heap, tensor._version, None
        if self._lender.borrow(memory.nbytes()):
            self.first, self.end = 0, memory.nbytes()
            self._borrowed_bytes = self.end
            return
        if 2 * (end - first) >= memory.nbytes():  # the rest is likely to be saved too
            first, end = 0, memory.nbytes()
        self.first, self.end = first - first % _ALIGNMENT, end
        self.array = Array(heap, torch.uint8, self.end - self.first, ACTIVATIONS)
        run = _over(memory, torch.uint8)[self.first : self.end]
        step = heap.copy_bytes if self.card else len(run)
        for start in range(0, len(run), step):
            self.array.write(start, run[start : start + step].cpu())

    def read(self, first: int, end: int) -> Tensor:
        def fill(start: int, run: Tensor) -> None:
            assert self.array
            self.array.read([first - self.first + start], len(run), run)

        if self.card:
            return self.card.temporary(end - first, torch.uint8, fill)
        fill(0, run := empty(end - first, torch.uint8))
        return run

    def __del__(self) -> None:
        if self._borrowed_bytes:
            self._lender.repay(self._borrowed_bytes)


class Saver:
    """The two hooks, for one forward pass."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._seen: weakref.WeakKeyDictionary[Any, weakref.ref[_Bytes]] = (
            weakref.WeakKeyDictionary()
        )

    def pack(self, tensor: Tensor) -> Any:
        if is_offloaded(tensor):
            # An op's own result would hold the graph that holds it.
            return _unchanged, tensor.detach() if tensor.grad_fn else tensor, tensor._version
        ours = tensor.is_cpu or tensor.device == getattr(self._heap.card(), "device", None)
        movable = type(tensor) is Tensor and ours and tensor.layout == torch.strided
        movable = movable and not (tensor.is_nested or tensor.is_quantized) and is_literal(tensor)
        if not movable or not tensor.numel() or tensor.untyped_storage().nbytes() < _LEAST_BYTES:
            return _unchanged, tensor.detach(), tensor._version
        memory, first = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
        end = first + extent_bytes(tensor)
        held = reference() if (reference := self._seen.get(memory)) else None
        if not (
            held and held.version == tensor._version and held.first <= first <= end <= held.end
        ):
            held = _Bytes(self._heap, tensor, first, end)
            self._seen[memory] = weakref.ref(held)
        if held.array is None:
            return _unchanged, tensor.detach(), tensor._version, held
        return _restored, held, first, end, tensor.dtype, tensor.shape, tensor.stride()

    @staticmethod
    def unpack(packed: Any) -> Any:
        return packed[0](*packed[1:])


def _unchanged(tensor: Tensor, version: int, _counted: object = None) -> Tensor:
    """Autograd leaves this check to the hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)} is at version {tensor._version}, "
            f"and was saved at version {version}"
        )
    return tensor


def _restored(held: Any, first: int, end: int, dtype: torch.dtype, shape: Any, strides: Any) -> Any:
    start = first - first % _ALIGNMENT
    memory = held.read(start, end).untyped_storage()
    return _over(memory, dtype, (first - start) // dtype.itemsize, shape, strides)
