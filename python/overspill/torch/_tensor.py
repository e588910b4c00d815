"""A tensor that has no memory, and fetches its elements whenever an op touches them.

Its views are such tensors too, so that is what autograd saves, and the backward pass fetches
again. A weight may thus be used anywhere, and not only in the module that holds it.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ._card import card_for
from ._heap import Heap
from ._storage import WEIGHTS, Storage

# Is given the op and its arguments, and returns NotImplemented to leave them to the next handler.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
# Above autograd, for the few functions whose gradient has to be cut up. By function.
FUNCTIONS: dict[Any, Handler] = {}
# Below it, for every op. Each rule gives its handler for an op, or None. _dispatch.py lists them.
RULES: list[Callable[[Any], Handler | None]] = []
# Each is told of a script's own calls before they run, while no op is under way.
WATCHERS: list[Callable[[Any, tuple[Any, ...], dict[str, Any]], None]] = []

as_ordinary = torch._C.DisableTorchFunctionSubclass
_CPU = torch.device("cpu")
# For whatever goes around the dispatcher, and would read from address 0.
_NO_MEMORY = (
    "an offloaded tensor has no memory, so it cannot be given to a kernel directly, or be assigned "
    "to the `.data` of an ordinary tensor; use overspill.torch.gather(tensor)"
)
_DATA: Any = torch._C.TensorBase.__dict__["data"]


@functools.cache
def _handlers_of(op: Any) -> list[Handler]:
    return [handler for rule in RULES if (handler := rule(op))]


class OffloadedTensor(Tensor):
    _stored: Storage

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with as_ordinary():
            if handler := FUNCTIONS.get(function):
                result = handler(function, args, kwargs or {})
                if result is not NotImplemented:
                    return result
            for watcher in WATCHERS:
                watcher(function, args, kwargs or {})
            return function(*args, **kwargs) if kwargs else function(*args)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with as_ordinary():
            for handler in _handlers_of(op):
                result = handler(op, args, kwargs or {})
                if result is not NotImplemented:
                    break
            return result

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        with as_ordinary():
            if value.is_meta or not value.numel():
                become(self, value)
                return
            held = value if is_offloaded(value) else stored_copy(value, self._stored.heap)
            if isinstance(self, torch.nn.Parameter):
                held._stored.become_weights(held._stored.part_length)
            if held.device != self.device:
                _change_device(self, held)
                return
            _DATA.__set__(self, held)
            self._stored = held._stored

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """With one tensor, as a parametrization calls it, this is an assignment to `data`."""
        source = args[0] if args else kwargs.get("source")
        tracked = self.requires_grad and torch.is_grad_enabled()
        if len(args) + len(kwargs) != 1 or not isinstance(source, Tensor) or tracked:
            return super().set_(*args, **kwargs)
        self.data = source.detach()
        torch.autograd.graph.increment_version(self)
        return self

    # ---- What would otherwise look at the memory that it does not have

    def _exposed(self) -> Tensor:
        flat, self._pin = self._stored.expose()
        with as_ordinary():
            return over(flat.untyped_storage(), self)

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._exposed().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self._stored.card:
            raise UnsupportedError(_NO_MEMORY)
        return self._exposed().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        """A copy, which is therefore read-only."""
        array = gather(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return gather(self).tolist()

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> NoReturn:
        raise UnsupportedError(
            "an offloaded tensor cannot be shared between processes; offload a model in each"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        learning = ", requires_grad=True" if self.requires_grad else ""
        return f"OffloadedTensor(shape={tuple(self.shape)}, dtype={self.dtype}{learning})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if not self.dim() else repr(self)

    def _attributes(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("_stored", "_pin")}

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        """In the same budget. It takes no room until one of the two is written to."""
        stored = self._stored
        with as_ordinary():
            if isinstance(self, torch.nn.Parameter):  # as in PyTorch, its copy overlaps no other
                twin = own_copy(self)
            else:
                if id(stored) not in memo:
                    memo[id(stored)] = stored.copy(0, stored.length, stored.dtype)
                twin = wrap(memo[id(stored)], self)
            memo[id(self)] = twin.requires_grad_(self.requires_grad)
        twin.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As an ordinary tensor, which loads without Overspill."""
        with as_ordinary():
            plain: Any = over(self._stored.snapshot(), self)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, requires_grad=False)
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def is_offloaded(value: object) -> TypeGuard[OffloadedTensor]:
    return type(value) is OffloadedTensor


def make(
    stored: Storage,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
    dtype: torch.dtype | None = None,
) -> OffloadedTensor:
    if torch.is_inference_mode_enabled():  # autograd could not make it a view of a parameter
        with torch.inference_mode(False):
            return make(stored, shape, strides, offset, dtype)
    made: OffloadedTensor = Tensor._make_wrapper_subclass(
        OffloadedTensor,
        shape,
        strides,
        offset,
        dtype=dtype or stored.dtype,
        device=stored.card.device if stored.card else _CPU,
        storage_size=stored.length * stored.dtype.itemsize,
    )
    with as_ordinary():
        memory = torch._C.TensorBase.untyped_storage(made)
    torch._C._set_storage_data_ptr_access_error_msg(memory._cdata, _NO_MEMORY)
    made._stored = stored
    return made


def wrap(stored: Storage, like: Tensor) -> OffloadedTensor:
    return make(stored, like.shape, like.stride(), int(like.storage_offset()), like.dtype)


def over(memory: torch.UntypedStorage, like: Tensor) -> Tensor:
    plain = torch.empty(0, dtype=like.dtype, device=memory.device)
    return plain.set_(memory, like.storage_offset(), like.shape, like.stride())


def on_meta(tensor: OffloadedTensor) -> Tensor:
    stored = tensor._stored
    return over(
        torch.empty(stored.length, dtype=stored.dtype, device="meta").untyped_storage(), tensor
    )


def zeros(like: Tensor, heap: Heap, use: int = WEIGHTS, device: Any = _CPU) -> OffloadedTensor:
    """With the shape, type and strides of a tensor that has no gaps, perhaps on the meta device."""
    stored = Storage(heap, like.dtype, like.numel(), use, part_length=expert_length(like))
    stored.card = card_for(heap, device)
    return make(stored, like.shape, like.stride())


def meta_like(tensor: Tensor, **options: Any) -> Tensor:
    """What `empty_like` would give."""
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_like(twin, **options)


def expert_length(like: Tensor) -> int:
    """Three dimensions are a stack of experts, unless one is as short as a convolution's kernel."""
    stacked = like.dim() == 3 and like.shape[0] > 1 and min(like.shape[1:]) >= 32
    return like.stride(0) if stacked and like.stride(0) == max(like.stride()) else 0


def stored_copy(tensor: Tensor, heap: Heap, use: int = WEIGHTS) -> OffloadedTensor:
    held = zeros(meta_like(tensor), heap, use, tensor.device)
    if type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous() and is_literal(tensor):
        held._stored.writable().write(0, tensor)
    else:
        with torch.no_grad():
            held.copy_(tensor)
    return held


def own_copy(tensor: OffloadedTensor) -> OffloadedTensor:
    """All of a new storage. Unless the tensor has gaps, the copying is put off."""
    twin = tensor.detach().to(tensor.dtype, copy=True)
    return twin if is_offloaded(twin) else stored_copy(twin, tensor._stored.heap)


def is_literal(tensor: Tensor) -> bool:
    """Whether its memory holds its values as they are."""
    return not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def gather(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the value of an offloaded one: a copy, outside the budget."""
    if not is_offloaded(tensor):
        return tensor.detach().clone()
    with torch.no_grad(), as_ordinary():
        return torch.empty_like(meta_like(tensor), device=tensor.device).copy_(tensor)


def _change_device(leaf: Tensor, value: OffloadedTensor) -> None:
    """As in `Module.to`, whoever holds the leaf or its gradient still has the same objects."""
    gradient = leaf.grad
    become(leaf, value)
    if gradient is not None and gradient.shape == value.shape:
        gradient.data = gradient.detach().to(value.device, value.dtype)
        leaf.grad = gradient


def become(parameter: Any, value: Tensor) -> None:
    """Gives a leaf another tensor's class and value. Whoever holds it still has the same object."""
    with torch.no_grad(), as_ordinary():
        other = value.detach().requires_grad_(parameter.requires_grad)
        hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
        gradient, is_parameter = parameter.grad, isinstance(parameter, torch.nn.Parameter)
        parameter._backward_hooks = parameter._post_accumulate_grad_hooks = None
        torch._C._swap_tensor_impl(parameter, other)
        if is_offloaded(other):
            parameter.__class__ = OffloadedTensor
            parameter.__dict__.update(_stored=other._stored, _is_param=is_parameter)
        else:
            parameter.__class__ = torch.nn.Parameter if is_parameter else Tensor
            for name in "_stored", "_pin", "_is_param":
                parameter.__dict__.pop(name, None)
        if gradient is not None and (gradient.shape, gradient.device) == (
            value.shape,
            value.device,
        ):
            parameter.grad = gradient
        if hooks[0]:
            parameter._backward_hooks = hooks[0]
        if hooks[1]:
            parameter._post_accumulate_grad_hooks = hooks[1]
