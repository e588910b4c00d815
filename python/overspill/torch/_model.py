"""Putting a module under a budget."""

import collections
import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..errors import UnsupportedError, UsageError
from . import _dispatch, _fetching, _sharing
from ._activations import Saver
from ._card import set_gpu_memory
from ._dividing import dividing
from ._fetching import cuts, is_large, is_whole
from ._gradients import keep_gradient, watch
from ._heap import Heap, check_options_fit, foresee, heap_options
from ._mapped import Evictor
from ._saving import save_pretrained
from ._scopes import scopes
from ._tensor import as_ordinary, become, expert_length, is_offloaded, own_copy, stored_copy, wrap

AnyModule = TypeVar("AnyModule", bound=Module)
_dispatch.install()


def heap_of(tensors: Iterable[Tensor]) -> Heap | None:
    heaps = {each._stored.heap for each in tensors if is_offloaded(each)}
    if len(heaps) > 1:
        raise UsageError(
            "these parameters are under several budgets; offload the later models with "
            "share=the_first"
        )
    return heaps.pop() if heaps else None


def budget_of(model: Module) -> Heap | None:
    """The one that it has been given for good."""
    heap = heap_of(model.parameters())
    return None if heap and heap.is_provisional else heap


def _heap_of_model(model: Module) -> Heap:
    if not (heap := heap_of(model.parameters())):
        raise UsageError(f"this {type(model).__name__} has no offloaded parameter")
    return heap


def choose_heap(
    found: Heap | None,
    share: Module | None,
    memory: int | str | None,
    offload_dir: str | os.PathLike[str] | None,
    threads: int | None,
    gpu_memory: int | str | None = None,
    shard: bool = True,
) -> Heap:
    options = heap_options(memory, offload_dir, threads)
    on_host = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if share is not None:
        if found not in (None, shared := _heap_of_model(share)):
            raise UsageError("the module is already under another budget than the one to share")
        found = shared
    if not found and (scope := scopes.current()):
        found = scope.heap
    if found:
        check_options_fit(found, options)
    set_gpu_memory(heap := found or Heap(options, on_host), gpu_memory)
    if not shard:
        _sharing.keep_alone(heap)
    return heap


def bytes_to_pin(parameter: Tensor) -> int:
    """An op takes a weight, its gradient and perhaps some state, each whole or a piece of it."""
    cuttable = parameter.dim() == 2 or expert_length(parameter)
    piece_bytes = min(parameter.nbytes, _fetching.PIECE_BYTES)
    return max(3 * piece_bytes, 0 if cuttable else parameter.nbytes)


def _can_move(parameter: Tensor) -> bool:
    """Not a subclass, which has its own ways, nor what is yet to get its shape."""
    ordinary = type(parameter) is Parameter and parameter.layout == torch.strided
    return ordinary and parameter.numel() > 0 and not (parameter.is_meta or parameter.is_quantized)


def _move_in(parameters: list[Parameter], heap: Heap) -> None:
    """Parameters that overlap in one memory still do afterwards."""
    sharers = collections.defaultdict(list)
    for each in parameters:
        sharers[each.untyped_storage().data_ptr()].append(each)
    evictor = None
    for group in sharers.values():
        if len(group) == 1:
            become(group[0], stored_copy(plain := group[0].detach(), heap))
            if plain.is_cpu and not plain.untyped_storage().resizable():
                # Perhaps transformers has mapped it from a file, whose pages would pile up.
                evictor = evictor or Evictor()
                evictor.evict(plain, 0, plain.numel())
            continue
        memory = group[0].detach().new_empty(0).set_(group[0].untyped_storage())
        stored = stored_copy(memory, heap)._stored
        for each in group:
            become(each, wrap(stored, each))


def take_in(parameter: Parameter, heap: Heap, dtype: torch.dtype | None) -> bool:
    """For one that is being built. False while another tensor could still write to its memory."""
    with as_ordinary(), torch.no_grad():
        if not _can_move(parameter):
            return True
        users = torch._C._storage_Use_Count(parameter.untyped_storage()._cdata)
        if users > 2 or parameter._use_count() > 1:  # the two are it, and the storage's object
            return False
        heap.require(bytes_to_pin(parameter))
        _move_in([parameter], heap)
    if parameter.is_floating_point() and dtype not in (None, parameter.dtype):
        parameter.data = parameter.data.to(dtype)
    return True


def _leave_provisional_heap(parameters: list[Any], heap: Heap) -> None:
    moved = functools.cache(lambda stored: stored.in_heap(heap))
    for each in parameters:
        if each._stored.heap.is_provisional and each._stored.heap is not heap:
            each.grad, each.data = None, wrap(moved(each._stored), each)


def _settle(parameter: Any, sharers: int) -> None:
    """Gives a parameter that is a cast or a part of another tensor an array of its own."""
    if not is_whole(parameter) and sharers == 1:
        parameter.data = own_copy(parameter)
    parameter._stored.become_weights(expert_length(parameter) if is_whole(parameter) else 0)


def adopt(model: Module, heap: Heap) -> None:
    """Takes in the parameters that are still ordinary, and watches all for their gradients."""
    with as_ordinary(), torch.no_grad():
        parameters = list(model.parameters())
        # One that a graph holds is left for the next pass.
        if added := [each for each in parameters if _can_move(each) and each._use_count() == 1]:
            heap.require(max(map(bytes_to_pin, added)))
            _move_in(added, heap)
        for each in parameters:
            if is_offloaded(each):
                watch(each)
        for each in added:
            keep_gradient(each)


def _foresee(model: Module) -> None:
    """The order in which a model lists its matrices is roughly that of a pass."""
    spans = []
    for module in model.modules():
        for each in () if isinstance(module, torch.nn.Embedding) else module.parameters(False):
            if is_offloaded(each) and each.dim() == 2 and each.is_contiguous() and is_whole(each):
                array, first, _ = each._stored.resolve(0)
                bounds = cuts(each, 0) if is_large(each) else [(0, each.shape[0])]
                width = each.shape[1]
                spans += [array.span(first + a * width, first + b * width) for a, b in bounds]
    foresee(spans)


class _Passes(threading.local):
    running = False


_passes = _Passes()


@contextlib.contextmanager
def _outermost_pass(model: Module, heap: Heap) -> Iterator[None]:
    heap.recently_exposed.clear()
    with contextlib.ExitStack() as stack:
        if torch.is_grad_enabled():
            adopt(model, heap)
            _sharing.before_pass(model, heap)
            # The caller's own hooks, such as those of gradient checkpointing, come first.
            autograd: Any = torch._C._autograd
            enabled = autograd._saved_tensors_hooks_is_enabled()
            if enabled and autograd._top_saved_tensors_default_hooks(False) is None:
                saver = Saver(heap)
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack)
                )
        stack.callback(setattr, _passes, "running", False)
        _passes.running = True
        yield


def _wrap_forward(module: Module, heap: Heap) -> None:
    """Unlike a pair of hooks, this is also run by a call of `forward`, and ends after Ctrl-C."""
    own = module.__dict__.get("forward")
    if getattr(own, "_heap", None) is heap or type(module).forward is Module.forward:
        return
    inner = type(module).forward
    if hasattr(own, "_heap"):  # of the budget that it has left
        inner = own._inner  # type: ignore[union-attr]
    elif own is not None:
        bound = getattr(own, "__self__", None) is module
        inner = own.__func__ if bound else lambda _self, *args, **kwargs: own(*args, **kwargs)

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if _passes.running:
            return inner(self, *args, **kwargs)
        with _outermost_pass(self, heap):
            return inner(self, *args, **kwargs)

    uncompiled: Any = torch.compiler.disable(forward)  # type: ignore[no-untyped-call]
    functools.update_wrapper(uncompiled, type(module).forward)
    uncompiled._heap, uncompiled._inner = heap, inner
    module.forward = types.MethodType(uncompiled, module)


def _is_pretrained(module: Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _entrances(module: Module, depth: int = 0) -> Iterator[Module]:
    """The modules that a script is likely to call itself."""
    if depth <= 1 or _is_pretrained(module) or hasattr(vars(module).get("forward"), "_heap"):
        yield module
    container = type(module).forward is Module.forward and not depth
    for child in module.children():
        yield from _entrances(child, depth + (not container))


def _detach_derived_weights(model: Module) -> None:
    """The graph of `weight_norm`'s or `prune`'s holds a parameter. Hooks renew them each pass."""
    for module in filter(lambda each: each._forward_pre_hooks, model.modules()):
        derived = [k for k, v in vars(module).items() if isinstance(v, Tensor) and v.grad_fn]
        for name in derived:
            if any(each.startswith(name + "_") for each in module._parameters):
                vars(module)[name] = vars(module)[name].detach()


def place(model: Module, heap: Heap) -> None:
    with as_ordinary(), torch.no_grad():
        _detach_derived_weights(model)
        named = dict(model.named_parameters())
        for name, each in named.items():
            if each.is_meta:
                raise UnsupportedError(
                    f"{name} is on the meta device, so it has no value to offload; "
                    "overspill.torch.from_pretrained loads a model that is too large"
                )
            if hasattr(each, "ds_id"):
                raise UsageError(
                    f"DeepSpeed itself has partitioned {name}; import zero, HfDeepSpeedConfig and "
                    "TrainingArguments from overspill.torch and overspill.torch.trainer"
                )
            if _can_move(each) and each._use_count() > 1:
                raise UsageError(
                    f"a graph or a view still holds {name}; drop earlier outputs before offloading"
                )
        held: list[Any] = list(filter(is_offloaded, named.values()))
        sized = held + list(filter(_can_move, named.values()))
        heap.require(max(map(bytes_to_pin, sized), default=0))
        _leave_provisional_heap(held, heap)
        sharers = collections.Counter(each._stored for each in held)
        for each in held:
            _settle(each, sharers[each._stored])
        _sharing.share_model(model, heap)
        adopt(model, heap)
        _foresee(model)
    for module in _entrances(model):
        _wrap_forward(module, heap)
        if _is_pretrained(module):
            module.__dict__["save_pretrained"] = types.MethodType(save_pretrained, module)
    if not hasattr(model, name := free_optimizer_and_scheduler.__name__):
        model.__dict__[name] = functools.partial(free_optimizer_and_scheduler, model)


def offload(
    module: AnyModule,
    memory: int | str | None = None,
    *,
    gpu_memory: int | str | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    share: Module | None = None,
    shard: bool = True,
) -> AnyModule:
    """Puts a module's parameters, their gradients and its saved activations under one budget.

    It changes the module in place, and returns it. Parameters that are added later join the others
    at the next forward pass that computes gradients.

    Args:
        memory: the RAM that they may take, such as "2GiB", with the state of their optimizer. By
            default, half of a safe share of what is free.
        gpu_memory: what they may take of a GPU, if the module is on one or moves to one. By
            default, half of what is free there.
        offload_dir: where the rest goes. By default, under the user's cache folder.
        threads: for the optimizer's step. By default, `torch.get_num_threads()`.
        share: an offloaded model, whose budget this one joins.
        shard: whether the ranks of `torch.distributed`, which must then all make this call, train
            one model and each keep a share of it.
    """
    found = budget_of(module)
    place(module, choose_heap(found, share, memory, offload_dir, threads, gpu_memory, shard))
    return module


@contextlib.contextmanager
def rewriting(model: Module) -> Iterator[None]:
    """Around the loading of its weights, which ranks divide as they come. All ranks enter it."""
    with dividing(heap := _heap_of_model(model)):
        yield
    place(model, heap)


def usage(model: Module) -> dict[str, Any]:
    """The budget of an offloaded model, and the bytes that it holds and has moved."""
    heap = _heap_of_model(model)
    return heap.usage() | (card.usage() if (card := heap.card()) else {})


def free_optimizer_and_scheduler(model: Module) -> None:
    """Closes each OffloadAdamW of the model and drops the gradients, which frees their disk.

    The trained weights stay. A scheduler holds nothing but its optimizer.
    """
    parameters = set(model.parameters())
    for optimizer in list(_heap_of_model(model).optimizers):
        if any(each in parameters for group in optimizer.param_groups for each in group["params"]):
            optimizer.close()
    model.zero_grad()
