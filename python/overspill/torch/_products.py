"""The ops that read nearly all of a model's bytes: products, look-ups of rows, and experts."""

import itertools
from typing import Any

import torch
from torch import Tensor

from . import _fetching
from ._fetching import Fetched, cuts, extent, is_large, narrow, run_of, run_whole
from ._heap import prefetch
from ._tensor import OffloadedTensor, is_offloaded

aten = torch.ops.aten


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """By pieces of `right` that are each one run of its storage."""
    result = torch.empty(left.shape[0], right.shape[1], dtype=right.dtype, device=right.device)
    if right.stride(1) >= right.stride(0):
        biases = bias if bias is None else bias.expand(result.shape)
        for start, stop in cuts(right, 1):
            op, operands = aten.mm.out, (left, narrow(right, 1, start, stop))
            if biases is not None:
                op, operands = aten.addmm.out, (narrow(biases, 1, start, stop), *operands)  # type: ignore[assignment]
            run_whole(op, operands, {"out": result[:, start:stop]})
        return result
    total = result.to(torch.promote_types(result.dtype, torch.float32)).zero_()
    for start, stop in cuts(right, 0):
        operands = narrow(left, 1, start, stop), narrow(right, 0, start, stop)
        total += run_whole(aten.mm.default, operands, {})
    return (total if bias is None else total.add_(bias)).to(result.dtype)


def matrix_product(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`mm` and `addmm`."""
    bias, (left, right) = args[0] if len(args) == 3 else None, args[-2:]
    if kwargs or not (is_large(left) or is_large(right)):
        return NotImplemented
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[0]:
        raise RuntimeError(
            f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied"
        )
    if is_large(right):
        return _product(left, right, bias)
    bias = bias if bias is None else bias.expand(left.shape[0], right.shape[1]).t()
    return _product(right.t(), left.t(), bias).t().contiguous()


def batched_product(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    large = next(filter(is_large, args), None)
    if large is None or args[0].shape[0] != args[1].shape[0]:
        return NotImplemented
    if large.stride(0) * large.itemsize > _fetching.PIECE_BYTES or not large.stride(0):
        return torch.stack([torch.mm(args[0][i], args[1][i]) for i in range(large.shape[0])])
    parts = (tuple(narrow(each, 0, *bounds) for each in args) for bounds in cuts(large, 0))
    return torch.cat([run_whole(op, part, {}) for part in parts])


# ---- Rows


def _rows(table: Tensor, ids: Tensor, wraps: bool) -> Any:
    """Reads only the rows that are asked for, each once."""
    if not (is_offloaded(table) and type(ids) is Tensor and ids.numel()):
        return NotImplemented
    if ids.device != table.device and not (wraps and ids.is_cpu):
        return NotImplemented  # PyTorch refuses it
    whole_rows = table.dim() > 1 and table.is_contiguous() and table.dtype == table._stored.dtype
    if not whole_rows or not table.numel() or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    count, length = table.shape[0], table.numel() // table.shape[0]
    wanted, places = (ids[0], None) if ids.shape == (1, 1) else ids.unique(return_inverse=True)  # type: ignore[no-untyped-call]
    rows = wanted.tolist()
    if rows[0] < (-count if wraps else 0) or rows[-1] >= count:
        raise IndexError(f"an index is out of range for {count} rows: {rows[0]} to {rows[-1]}")
    offset = int(table.storage_offset())
    found = table._stored.gather([offset + row % count * length for row in rows], length)
    found = found.to(table.device)
    if places is not None:
        found = found.view(-1, length).index_select(0, places.flatten().to(table.device))
    return found.view(*ids.shape, *table.shape[1:])


def embedding(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _rows(args[0], args[1], wraps=False) if args[0].dim() == 2 else NotImplemented


def index_select(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    table, dim, ids = args
    return _rows(table, ids, wraps=False) if dim == 0 and ids.dim() == 1 else NotImplemented


def index(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    table, indices = args
    return _rows(table, indices[0], wraps=True) if len(indices) == 1 else NotImplemented


# ---- Experts


def routed(offsets: Tensor) -> list[tuple[int, int, int]]:
    """Each expert that has tokens, with their bounds."""
    bounds = itertools.pairwise([0, *offsets.tolist()])
    return [(expert, start, stop) for expert, (start, stop) in enumerate(bounds) if stop > start]


def is_routed_product(inputs: Tensor, experts: Tensor, offsets: Tensor | None) -> bool:
    if type(inputs) is not Tensor or type(offsets) is not Tensor or not is_offloaded(experts):
        return False
    shaped = inputs.dim() == 2 and experts.dim() == 3 and offsets.shape == experts.shape[:1]
    return shaped and inputs.dtype == experts.dtype == experts._stored.dtype


def _one_by_one(inputs: Tensor, experts: Tensor, work: Any, result: Tensor) -> None:
    for expert, start, stop in work:
        result[start:stop] = torch.mm(inputs[start:stop], experts[expert])


def _on_card(inputs: Tensor, experts: OffloadedTensor, work: Any, result: Tensor) -> None:
    """Each expert crosses the bus while the one before it is multiplied."""
    card, matrices = experts._stored.card, [experts[expert] for expert, *_ in work]
    runs = [run_of(each)[0] for each in matrices]  # type: ignore[arg-type]
    assert card
    for at, (_, start, stop) in enumerate(work):
        with Fetched() as fetch:
            matrix = fetch(matrices[at])  # type: ignore[arg-type]
            card.prepare(runs[at + 1 :])
            torch.mm(inputs[start:stop], matrix, out=result[start:stop])


def _in_batches(inputs: Tensor, experts: OffloadedTensor, work: Any, result: Tensor) -> None:
    """All the experts are asked of the disk together, and those of one piece are pinned so."""
    array, first, _ = experts._stored.resolve(int(experts.storage_offset()))
    stack = array.flat.as_strided(experts.shape, experts.stride(), first)
    step, length = experts.stride(0), extent(stack[0])
    spans = [array.span(first + each * step, first + each * step + length) for each, *_ in work]
    together = _fetching.PIECE_BYTES // (length * experts.itemsize)
    for at in range(0, len(work), together):
        with Fetched() as fetch:
            fetch.pin(array.heap, spans[at : at + together])
            if later := spans[at + together :]:
                prefetch(later)
            for expert, start, stop in work[at : at + together]:
                torch.mm(inputs[start:stop], stack[expert], out=result[start:stop])


def grouped_product(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Reads only the experts that have tokens."""
    inputs, experts, offsets, *others = (*args, None)
    if not is_routed_product(inputs, experts, offsets) or any(each is not None for each in others):
        return NotImplemented
    result = inputs.new_zeros(inputs.shape[0], experts.shape[2])
    if is_large(narrow(experts, 0, 0, 1)):
        multiply: Any = _one_by_one
    elif experts._stored.card:
        multiply = _on_card
    else:
        multiply = _one_by_one if experts._stored.resolve(0)[2] else _in_batches
    multiply(inputs, experts, routed(offsets), result)
    return result
