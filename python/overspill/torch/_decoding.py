"""A short way for the functions that make up decoding, where a kernel takes less time than Python.

With no autograd and no autocast, a function that only reads its weights is given ordinary tensors
at once, and is spared the dispatcher.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _fetching
from ._gradients import linear as _any_linear
from ._heap import Array, Pin
from ._tensor import OffloadedTensor

# Norms are written in these.
READERS = Tensor.mul, torch.mul, Tensor.add, torch.add, F.layer_norm, F.rms_norm


def _lay_out(array: Array, tensor: Tensor, place: tuple[Any, ...]) -> Any:
    if not tensor.numel() or tensor.dtype != array.dtype or _fetching.is_large(tensor):
        return None
    first = place[2]
    span = array.span(first, first + _fetching.extent(tensor))
    if type(span) is not tuple:  # it is more than an address
        return None
    with torch.inference_mode(False):
        array.latest_view = place, span, array.flat.as_strided(*place[:3])
    return array.latest_view


def directly(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or "out" in kwargs:
        return NotImplemented
    operands, spans, heap = [*args, *kwargs.values()], [], None
    for at, each in enumerate(operands):
        if type(each) is not OffloadedTensor:
            continue
        stored = each._stored
        array = stored._array
        if not array or stored.scale is not None or stored.card or heap not in (None, array.heap):
            return NotImplemented
        place = each.shape, each.stride(), each.storage_offset(), each.dtype
        view = array.latest_view
        if not (view and view[0] == place) and not (view := _lay_out(array, each, place)):
            return NotImplemented
        heap, operands[at] = array.heap, view[2]
        spans.append(view[1])
    if not heap or heap.converting or not heap.is_ours():
        return NotImplemented
    pin = Pin(heap, spans)
    try:
        if not kwargs:
            return function(*operands)
        return function(
            *operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True))
        )
    finally:
        pin.release()


def linear(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For other inputs, PyTorch chooses a kernel by whether the weight learns."""
    if args and args[0].is_contiguous():
        result = directly(function, args, kwargs)
        if result is not NotImplemented:
            return result
    return _any_linear(function, args, kwargs)
