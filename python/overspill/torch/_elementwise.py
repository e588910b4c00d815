"""Elementwise ops and reductions, for tensors that are too large to fetch whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _fetching
from ._copying import copy
from ._fetching import extent_bytes, in_memory_order, is_large, is_whole, pieces, run_whole
from ._storage import GRADIENTS
from ._tensor import is_offloaded, zeros

aten = torch.ops.aten


def _piece_bytes() -> int:
    return _fetching.PIECE_BYTES // 4  # an op has up to so many operands


def _operand_places(values: Sequence[Any]) -> list[int]:
    """Tensors of no dimensions are left as they are, since they count less towards the type."""
    return [i for i, each in enumerate(values) if isinstance(each, Tensor) and each.dim()]


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> tuple[Any, ...]:
    replaced = dict(zip(places, others, strict=True))
    return tuple(replaced.get(i, each) for i, each in enumerate(values))


def in_place(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any(map(is_large, args)):
        return NotImplemented
    places = _operand_places(args)
    for part in pieces([args[i].expand(args[0].shape) for i in places], _piece_bytes()):
        run_whole(op, _with(args, places, part), kwargs)
    return args[0]


def _miniature(tensor: Tensor) -> Tensor:
    """Ones with its order in memory, from which an op tells its result's order and type."""
    sizes = [min(size, 2) for size in tensor.shape]
    steps = sorted({0, *tensor.stride()})
    strides = [(1 << steps.index(each)) // 2 for each in tensor.stride()]
    ones = torch.ones(1 + sum(strides), dtype=tensor.dtype, device=tensor.device)
    return ones.as_strided(sizes, strides)


def out_of_place(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result is offloaded too: the sum of a tied weight's two gradients, for one."""
    if (large := next(filter(is_large, args), None)) is None:
        return NotImplemented
    places = _operand_places(args)
    shape = torch.broadcast_shapes(*(args[i].shape for i in places))  # type: ignore[no-untyped-call]
    operands = [args[i].expand(shape) for i in places]
    small = run_whole(op, _with(args, places, [_miniature(args[i]) for i in places]), kwargs)
    form = torch.empty_permuted(shape, in_memory_order(small), dtype=small.dtype, device="meta")
    result = zeros(form, large._stored.heap, large._stored.use, large.device)
    for to, *part in pieces([result, *operands], _piece_bytes()):
        copy(to, run_whole(op, _with(args, places, part), kwargs))
    return result


def each_of_lists(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Ops such as `_foreach_add_` and `_fused_adamw_`, which take all parameters at once."""
    count = len(args[0])
    listed = [i for i, each in enumerate(args) if isinstance(each, list) and len(each) == count]
    if any(isinstance(each, Tensor) and each.dim() == 1 and len(each) > 1 for each in args):
        return NotImplemented  # it has a scalar for each
    results: list[Any] = []
    for item in range(count):
        one = _with(args, listed, [[args[i][item]] for i in listed])
        first = args[0][item]
        places = [listed[at] for at in _operand_places([one[i][0] for i in listed])]
        if op._schema.returns or not any(is_large(one[i][0]) for i in places):
            results += run_whole(op, one, kwargs) or []
            continue
        for part in pieces([one[i][0].expand(first.shape) for i in places], _piece_bytes()):
            run_whole(op, _with(one, places, [[each] for each in part]), kwargs)
    return results if op._schema.returns else None


def scale_(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Clipping's product is only noted, for the optimizer to apply."""
    tensor, factor = args
    if not (is_offloaded(tensor) and tensor._stored.use == GRADIENTS and is_whole(tensor)):
        return NotImplemented
    if type(factor) is Tensor and not factor.dim() and factor.is_floating_point():
        factor = factor.to("cpu", copy=True)
    elif not isinstance(factor, float):
        return NotImplemented
    return tensor if tensor._stored.note_scale(factor) else NotImplemented


def _by_pieces(tensor: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.stack([reduce(part) for (part,) in pieces([tensor], _piece_bytes())])


def vector_norm(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A gradient's norm is taken as it is stored, so that clipping reads nothing."""
    defaults: tuple[Any, ...] = None, 2, None, False
    tensor, order, dims, keep = args + defaults[len(args) :]
    if dims is not None or keep or order <= 0:
        return NotImplemented
    stored, dtype = tensor._stored, kwargs.get("dtype")
    usual = order == 2 and dtype in (None, tensor.dtype) and is_whole(tensor)
    if usual and stored.norm is not None:
        return stored.norm.clone()
    if is_large(tensor) and tensor.is_floating_point():
        wide = {"dtype": torch.promote_types(dtype or tensor.dtype, torch.float32)}
        norms = _by_pieces(tensor, lambda part: run_whole(op, (part, order), wide))
        norm = op(norms, order).to(dtype or tensor.dtype)
    else:
        norm = run_whole(op, args, kwargs)
    if usual and stored.use == GRADIENTS:
        stored.remember_norm(norm.clone())
    return norm


def reduce_all(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For reductions that give the same when they are applied to their own results."""
    if not is_large(args[0]):
        return NotImplemented
    return op(_by_pieces(args[0], lambda part: run_whole(op, (part,), kwargs)), **kwargs)


def equal(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args[0].shape != args[1].shape:
        return False
    if max(map(extent_bytes, args)) <= _piece_bytes():
        return NotImplemented
    return all(run_whole(op, tuple(part), {}) for part in pieces(args, _piece_bytes()))
