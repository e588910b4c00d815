"""Ops that make or move elements without computing. A large result stays offloaded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _fetching
from ._card import card_for
from ._fetching import Fetched, extent, in_memory_order, is_dense, is_whole, narrow, pieces
from ._mapped import Evictor
from ._storage import OPTIMIZER_STATE, Storage
from ._tensor import (
    OffloadedTensor,
    expert_length,
    gather,
    is_literal,
    is_offloaded,
    make,
    meta_like,
    on_meta,
    zeros,
)

aten = torch.ops.aten
SMALL_BYTES = 64 << 10  # a copy up to this size is an ordinary tensor
_MOST_SOURCES = 4096  # of a joined tensor that is left in the files


def _copy_piece(to: Tensor, source: Tensor) -> None:
    if is_offloaded(source) and source.is_contiguous() and source.dtype == source._stored.dtype:
        run = source._stored.read(int(source.storage_offset()), source.numel())
        source = run.view(source.shape)
    elif is_offloaded(source):
        with Fetched() as fetch:
            source = fetch.in_ram(source).clone(memory_format=torch.contiguous_format)
    if not is_offloaded(to):
        to.copy_(source)
    elif to.is_contiguous() and to.dtype == to._stored.dtype:
        usable = type(source) is Tensor and source.is_cpu and source.is_contiguous()
        if not (usable and source.dtype == to.dtype and is_literal(source)):
            source = torch.empty(to.shape, dtype=to.dtype, device="cpu").copy_(source)
        to._stored.writable().write(int(to.storage_offset()), source)
    else:
        with Fetched() as fetch:
            fetch.in_ram(to, write=True).copy_(source)


def _place_of(tensor: OffloadedTensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.stride(), tensor.dtype


def copy(to: Tensor, source: Tensor, evictor: Evictor | None = None) -> Tensor:
    source = source.expand(to.shape) if source.shape != to.shape else source
    if not to.numel() or to.is_meta:
        return to
    if is_offloaded(to) and is_offloaded(source) and to._stored is source._stored:
        if _place_of(to) == _place_of(source):
            return to
        source = gather(source)
    heap = next(filter(is_offloaded, (to, source)))._stored.heap
    order = in_memory_order(to)
    both = [to, source] if to.is_contiguous() else [to.permute(order), source.permute(order)]
    for to_piece, source_piece in pieces(both, min(heap.copy_bytes, _fetching.PIECE_BYTES)):
        _copy_piece(to_piece, source_piece)
        if evictor:
            evictor.evict(source_piece, 0, source_piece.numel())
    return to


def copy_(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    to, source = args[:2]
    if not isinstance(source, Tensor) or source.layout != torch.strided:
        return NotImplemented
    # Perhaps a checkpoint from load_mapped, whose pages would pile up.
    foreign = type(source) is Tensor and source.is_cpu and not source.untyped_storage().resizable()
    return copy(to, source, Evictor() if foreign and source.nbytes > SMALL_BYTES else None)


def _plain_like(form: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(form.shape, form.stride(), dtype=form.dtype, device=device)


def _stays(tensor: Tensor, device: torch.device | None) -> bool:
    return device in (None, tensor.device)


def _converted(tensor: OffloadedTensor, device: Any, put_off: bool, **options: Any) -> Tensor:
    stored, dense, card = tensor._stored, is_dense(tensor), card_for(tensor._stored.heap, device)
    keeps_order = options.get("memory_format") in (None, torch.preserve_format)
    if keeps_order and dense and tensor.numel() and tensor.dtype == stored.dtype and put_off:
        dtype = options.get("dtype") or tensor.dtype
        made = stored.copy(int(tensor.storage_offset()), tensor.numel(), dtype)
        made.card = card
        return make(made, tensor.shape, tensor.stride())
    form = meta_like(tensor, **options)
    if put_off and dense and form.stride() == tensor.stride() and not keeps_order:
        return _converted(tensor, device, put_off, dtype=form.dtype)
    kept = form.numel() and (stored.heap.converting or form.nbytes > _fetching.PIECE_BYTES)
    to = zeros(form, stored.heap, stored.use, device) if kept else _plain_like(form, device)
    return copy(to, tensor)


def to_copy(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autograd keeps what autocast makes of a weight, so a cast must not take memory."""
    (tensor,) = args
    options = {name: kwargs.get(name) for name in ("dtype", "memory_format")}
    if kwargs.get("layout") not in (None, torch.strided) or kwargs.get("pin_memory"):
        return op(gather(tensor), **kwargs)
    if (device := kwargs.get("device") or tensor.device).type == "meta":
        return meta_like(tensor, **options)
    return _converted(tensor, device, put_off=True, **options)


def clone(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (tensor,) = args
    put_off = tensor.nbytes > SMALL_BYTES or tensor._stored.heap.converting
    return _converted(tensor, tensor.device, put_off, memory_format=kwargs.get("memory_format"))


def like(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`zeros_like` and its kin. It is how PyTorch's optimizers make their state."""
    tensor, device = args[0], kwargs.get("device")
    form = meta_like(tensor, dtype=kwargs.get("dtype"), memory_format=kwargs.get("memory_format"))
    ordinary = kwargs.get("layout") in (None, torch.strided) and not kwargs.get("pin_memory")
    blank = op in (aten.zeros_like.default, aten.empty_like.default)
    if blank and ordinary and _stays(tensor, device) and form.nbytes > SMALL_BYTES:
        return zeros(form, tensor._stored.heap, OPTIMIZER_STATE, tensor.device)
    pattern = _plain_like(form, torch.device("cpu"))  # its memory is never touched
    return op(pattern, *args[1:], **kwargs | {"device": device or tensor.device})


def new(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`new_zeros` and its kin, which want only the type."""
    tensor, rest = args[0], args[1:]
    if op is aten.new_empty_strided.default and _stays(tensor, kwargs.get("device")):
        form = op(on_meta(tensor), *rest, **kwargs | {"device": "meta"})
        if form.nbytes > _fetching.PIECE_BYTES and is_dense(form):  # autograd lays a gradient out
            return zeros(form, tensor._stored.heap, tensor._stored.use, tensor.device)
    return op(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *rest, **kwargs)


def zero_(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (tensor,) = args
    return tensor if is_whole(tensor) and tensor._stored.clear() else NotImplemented


def _joined_in_files(tensors: Sequence[Tensor], form: Tensor, dim: int) -> Storage | None:
    outer, sources = math.prod(form.shape[:dim]), []
    if outer * len(tensors) > _MOST_SOURCES:
        return None
    for i in range(outer):
        for each in tensors:
            if not (is_offloaded(each) and each.is_contiguous() and each.numel()):
                return None
            length = each.numel() // outer
            found = each._stored.sources(int(each.storage_offset()) + i * length, length)
            if not found or not each.dtype == each._stored.dtype == form.dtype:
                return None
            sources += found
            heap = each._stored.heap
    return Storage(heap, form.dtype, form.numel(), part_length=expert_length(form), sources=sources)


def join(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`cat` and `stack`, by which transformers fuses a checkpoint's tensors."""
    tensors, dim = args[0], args[1] if len(args) > 1 else 0
    first = next(filter(is_offloaded, tensors))
    heap, device = first._stored.heap, first.device
    total_bytes = sum(extent(each) * each.itemsize for each in tensors if is_offloaded(each))
    if not heap.converting and total_bytes <= _fetching.PIECE_BYTES:
        return NotImplemented
    form = op([meta_like(each, memory_format=torch.contiguous_format) for each in tensors], dim)
    dim %= form.dim()
    if heap.converting and (stored := _joined_in_files(tensors, form, dim)):
        stored.card = first._stored.card
        return make(stored, form.shape, form.stride())
    joined, at = zeros(form, heap, device=device) if form.numel() else _plain_like(form, device), 0
    for each in tensors:
        part = each.unsqueeze(dim) if op is aten.stack.default else each
        if part.numel():
            copy(narrow(joined, dim, at, at + part.shape[dim]), part)
            at += part.shape[dim]
    return joined
