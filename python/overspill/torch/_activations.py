"""What autograd saves for the backward pass, in the budget.

While everything fits, a tensor stays where it is, and is only counted. Otherwise its bytes go into
the heap. It comes back with the same strides and alignment, so kernels give the same bits.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ._fetching import extent_bytes
from ._heap import Array, Heap
from ._storage import ACTIVATIONS, empty
from ._tensor import is_literal, is_offloaded

_LEAST_BYTES = 4096  # a node of the graph takes about as much
_ALIGNMENT = 64  # of PyTorch's allocations


class _Bytes:
    """Some of a storage's bytes at one version, for all the saved tensors that lie in them."""

    def __init__(self, heap: Heap, tensor: Tensor, first: int, end: int) -> None:
        self._borrowed_bytes = 0
        memory = tensor.untyped_storage()
        self._heap, self.version, self.array = heap, tensor._version, None
        if heap.borrow(memory.nbytes()):
            self.first, self.end = 0, memory.nbytes()
            self._borrowed_bytes = self.end
            return
        if 2 * (end - first) >= memory.nbytes():  # the rest is likely to be saved too
            first, end = 0, memory.nbytes()
        self.first, self.end = first - first % _ALIGNMENT, end
        self.array = Array(heap, torch.uint8, self.end - self.first, ACTIVATIONS)
        self.array.write(0, empty(0, torch.uint8).set_(memory)[self.first : self.end])

    def __del__(self) -> None:
        if self._borrowed_bytes:
            self._heap.repay(self._borrowed_bytes)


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
        movable = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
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
    held.array.read([start - held.first], end - start, run := empty(end - start, torch.uint8))
    offset = (first - start) // dtype.itemsize
    return empty(0, dtype).set_(run.untyped_storage(), offset, shape, strides)
