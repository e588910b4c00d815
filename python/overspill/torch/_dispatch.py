"""Which code runs each op on an offloaded tensor. The first handler that takes the op has it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UnsupportedError
from . import _copying, _decoding, _elementwise, _gradients, _products, _reducing
from ._fetching import Fetched, run_whole, written_by
from ._tensor import FUNCTIONS, RULES, Handler, is_offloaded, make, on_meta, wrap

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _same_view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrap(args[0]._stored, args[0])


def _transposed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (of,) = args
    if of.dim() != 2:
        return NotImplemented
    return make(of._stored, of.shape[::-1], of.stride()[::-1], of.storage_offset(), of.dtype)


def _view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_offloaded(base := args[0]):
        return NotImplemented
    views = op(on_meta(base), *args[1:], **kwargs)
    if not isinstance(views, Tensor):
        return [wrap(base._stored, each) for each in views]
    if views.is_neg() or views.is_conj():
        return NotImplemented
    return wrap(base._stored, views)


def _view_in_place(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        raise UnsupportedError(f"{op} cannot take an offloaded tensor; assign to `.data` instead")
    view = op(on_meta(args[0]), *args[1:], **kwargs)
    with torch._C._DisableTorchDispatch():
        return args[0].as_strided_(view.shape, view.stride(), view.storage_offset())


def _decomposed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Such an op comes here only in inference mode. Otherwise autograd has taken it apart."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


_BY_NAME: dict[str, Handler] = {
    "detach": _same_view,
    "alias": _same_view,
    "t": _transposed,
    "_unsafe_view": _view,
    "unsafe_split.Tensor": _view,
    "unsafe_split_with_sizes": _view,
    "copy_": _copying.copy_,
    "_to_copy": _copying.to_copy,
    "clone": _copying.clone,
    "zero_": _copying.zero_,
    "cat": _copying.join,
    "stack": _copying.join,
    "mm": _products.matrix_product,
    "addmm": _products.matrix_product,
    "bmm": _products.batched_product,
    "embedding": _products.embedding,
    "index_select": _products.index_select,
    "index.Tensor": _products.index,
    "_grouped_mm": _products.grouped_product,
    "add_.Tensor": _reducing.put_off_addition,
    "mul_.Tensor": _elementwise.scale_,
    "linalg_vector_norm": _elementwise.vector_norm,
    "equal": _elementwise.equal,
    **dict.fromkeys(["sum", "any", "all", "max", "min"], _elementwise.reduce_all),
}
_FILLS = {"fill_", "zero_", "normal_", "uniform_", "bernoulli_", "masked_fill_"}
_LIKES = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")}


def _by_name(op: Any) -> Handler | None:
    return _BY_NAME.get(op.name().removeprefix("aten::"))


def _has_kernel(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _by_kind(op: Any) -> Handler | None:
    name, written, returns = op.overloadpacket.__name__, written_by(op), op._schema.returns
    if op.namespace != "aten":
        return None
    if _has_kernel(op, _COMPOSITE) and not _has_kernel(op, torch._C.DispatchKey.CPU):
        return _decomposed
    if torch.Tag.inplace_view in op.tags:
        return _view_in_place
    if op.is_view:
        return _view
    if name in _LIKES and not written:
        return _copying.like
    if name.startswith("new_") and not written:
        return _copying.new
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_")):
        return _elementwise.each_of_lists if len(returns) < 2 else None
    if (torch.Tag.pointwise in op.tags or name in _FILLS) and len(returns) == 1:
        if 0 in written:
            return _elementwise.in_place
        if not written and str(returns[0].type) == "Tensor":
            return _elementwise.out_of_place
    return None


def _takes_data(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`Module.to` asks this. After a no, it would make a new parameter, and so undo a tie."""
    return True if all(map(is_offloaded, args)) else NotImplemented


def _as_number(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`torch.tensor` asks this of a list's items, with the dispatcher's way to us shut."""
    if args[0].numel() != 1:
        return NotImplemented
    with Fetched() as fetch:
        return function(fetch.in_ram(args[0]))


def _assign(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a value of no dimensions, PyTorch compares the two tensors' addresses."""
    to, index, value = args
    if not isinstance(value, Tensor) or value.dim():
        return NotImplemented
    return function(to, index, value.to(to.device, to.dtype)[None])


def install() -> None:
    RULES[:] = _by_name, _by_kind, lambda op: run_whole
    FUNCTIONS[torch._has_compatible_shallow_copy_type] = _takes_data
    FUNCTIONS.update(dict.fromkeys(_decoding.READERS, _decoding.directly))
    numbers = Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__
    FUNCTIONS.update(dict.fromkeys(numbers, _as_number))
    FUNCTIONS[Tensor.__setitem__] = _assign
    FUNCTIONS[F.linear] = _decoding.linear
    FUNCTIONS[F.embedding] = _gradients.embedding
    if hasattr(torch, "_grouped_mm"):
        FUNCTIONS[torch._grouped_mm] = _gradients.grouped_product
