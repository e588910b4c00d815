"""Gradients in the budget.

A finished gradient is moved into the heap. That of a large weight is made there, a piece at a
time. The op that would make it whole never sees the weight, so it is replaced above autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._copying import copy
from ._fetching import Fetched, cuts, is_large, is_whole, narrow, read_ahead, run_whole
from ._products import is_routed_product, routed
from ._storage import GRADIENTS
from ._tensor import OffloadedTensor, as_ordinary, is_offloaded, meta_like, stored_copy, zeros

# Each is told of a parameter whose gradient has grown, and says whether it takes care of that.
OBSERVERS: list[Callable[[Tensor], bool]] = []


def is_kept_for(parameter: OffloadedTensor, gradient: Tensor) -> bool:
    """Whether a gradient is one array, beside its parameter's and laid out like it."""
    if not is_offloaded(gradient) or gradient._stored.heap is not parameter._stored.heap:
        return False
    return is_whole(gradient) and gradient._stored.use == GRADIENTS


def _move_gradient(parameter: Tensor) -> OffloadedTensor | None:
    gradient = parameter.grad
    if not is_offloaded(parameter) or gradient is None:
        return None
    if gradient.requires_grad or gradient.layout != torch.strided:
        return None  # it is part of a graph, or small
    if not is_kept_for(parameter, gradient):
        gradient = parameter.grad = stored_copy(gradient, parameter._stored.heap, GRADIENTS)
    gradient._stored.own_array()  # type: ignore[attr-defined]
    return gradient  # type: ignore[return-value]


def keep_gradient(parameter: Tensor) -> None:
    with as_ordinary():
        gradient = _move_gradient(parameter)
        if not any(each(parameter) for each in OBSERVERS) and gradient is not None:
            torch.linalg.vector_norm(gradient)  # which it remembers


def watch(parameter: Tensor) -> None:
    """Also a frozen one, which may be thawed at any time."""
    learns = parameter.requires_grad
    if keep_gradient in (parameter._post_accumulate_grad_hooks or {}).values():
        return
    if parameter.is_floating_point() or parameter.is_complex():
        parameter.requires_grad_().register_post_accumulate_grad_hook(keep_gradient)  # type: ignore[no-untyped-call]
        parameter.requires_grad_(learns)


def _blank_gradient(weight: OffloadedTensor) -> OffloadedTensor:
    gradient = zeros(meta_like(weight), weight._stored.heap, GRADIENTS, weight.device)
    gradient._stored.part_length = 0  # it is always swept whole
    return gradient


def _multiply_into(to: Any, left: Tensor, right: Tensor) -> None:
    """In place if it can be, since a piece is too large for the allocator to keep for the next."""
    if to._stored.card or not to.is_contiguous():
        copy(to, left @ right)
    else:
        run_whole(torch.ops.aten.mm.out, (left, right), {"out": to})


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.leaf = weight if weight.is_leaf else None
        return F.linear(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        with as_ordinary(), torch.autocast(slopes.device.type, enabled=False):
            of_inputs = slopes @ weight if needed[0] else None
            of_weight = _blank_gradient(weight) if needed[1] else None
            if ctx.leaf is not None:
                read_ahead(ctx.leaf.grad)  # to which autograd will add
            for start, stop in cuts(weight, 0) if of_weight is not None else ():
                _multiply_into(narrow(of_weight, 0, start, stop), slopes[:, start:stop].t(), inputs)  # type: ignore[arg-type]
        return of_inputs, of_weight, slopes.sum(0) if needed[2] else None


def _autocast(tensor: Tensor | None) -> Any:
    eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if eligible else tensor  # type: ignore[union-attr]


def _linear_arguments(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Any, ...]:
    return input, weight, bias


def linear(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs, weight, bias = operands = _linear_arguments(*args, **kwargs)
    if type(inputs) is not Tensor or not is_offloaded(weight):
        return NotImplemented
    if is_large(weight) and weight.dim() == 2 and inputs.dim():
        if torch.is_autocast_enabled(weight.device.type):
            inputs, weight, bias = map(_autocast, operands)
        result = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias)
        return result.view(*inputs.shape[:-1], weight.shape[0])
    if (
        torch.is_grad_enabled()
        or torch.is_autocast_enabled(weight.device.type)
        or not inputs.is_contiguous()
    ):
        return NotImplemented
    with Fetched() as fetch:  # decoding is mostly this, so it is spared the dispatcher
        return F.linear(inputs, fetch(weight), fetch(bias) if is_offloaded(bias) else bias)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int, by_frequency: bool) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table, ctx.padding, ctx.by_frequency = table.detach(), padding, by_frequency
        return F.embedding(ids, table).clone()  # the caller may change it, so it must be no view

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        rows, places = ctx.saved_tensors[0].unique(return_inverse=True)
        sums = torch.ops.aten.embedding_dense_backward(
            slopes, places, len(rows), -1, ctx.by_frequency
        )
        with as_ordinary():
            gradient = _blank_gradient(ctx.table)
        array = gradient._stored.writable()
        for row, total in zip(rows.tolist(), sums.cpu(), strict=True):
            if row != ctx.padding:
                array.write(row * len(total), total)
        return None, gradient, None, None


def embedding(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`F.embedding` hands on its first two arguments by place, and the others by name."""
    ids, table = args
    if not (torch.is_grad_enabled() and table.requires_grad and is_large(table)):
        return NotImplemented
    padding, count = kwargs["padding_idx"], table.shape[0]
    unusual = kwargs["max_norm"] is not None or kwargs["sparse"] or not table.is_contiguous()
    if unusual or (padding is not None and not -count <= padding < count):
        return NotImplemented
    padding = -1 if padding is None else padding % count
    return _Embedding.apply(ids, table, padding, kwargs["scale_grad_by_freq"])


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, experts, offsets)
        return torch._grouped_mm(inputs, experts, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, experts, offsets), of_inputs = ctx.saved_tensors, None
        with as_ordinary(), torch.autocast(slopes.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                of_inputs = torch._grouped_mm(slopes, experts.transpose(1, 2), offsets)
            of_experts = _blank_gradient(experts)
            for expert, start, stop in routed(offsets):
                ins, outs = inputs[start:stop], slopes[start:stop]
                transposed = experts.stride(1) < experts.stride(2)
                copy(of_experts[expert], (outs.t() @ ins).t() if transposed else ins.t() @ outs)
        return of_inputs, of_experts, None


def grouped_product(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("input", "mat2", "offs", "bias", "out_dtype"), args, strict=False)) | kwargs
    inputs, experts, offsets = (given.pop(name, None) for name in ("input", "mat2", "offs"))
    if not (torch.is_grad_enabled() and is_large(experts) and experts.requires_grad):
        return NotImplemented
    if not is_routed_product(inputs, experts, offsets) or any(
        v is not None for v in given.values()
    ):
        return NotImplemented
    return _Experts.apply(inputs, experts, offsets)
