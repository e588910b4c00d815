"""transformers' `from_pretrained`, with every weight left in its file.

transformers is given the checkpoint as offloaded tensors. It renames, casts, splits and fuses them
as always, and most of that only rearranges where in the files the elements are said to be.
"""

import contextlib
import json
import os
import pickle
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..errors import InputError, UnsupportedError
from ._heap import Heap, Source
from ._mapped import load_checked
from ._model import choose_heap, place
from ._saving import TYPE_NAMES, converting
from ._scopes import scopes
from ._storage import Storage
from ._tensor import gather, is_offloaded, wrap

_one_at_a_time = threading.RLock()
_DEQUANTIZE = (
    ", or open this folder with overspill.initialize, whose save_pretrained writes it dequantized"
)


def _in_file(heap: Heap, path: str, offset: int, length: int, dtype: torch.dtype) -> Storage:
    source = Source(os.fsencode(os.path.abspath(path)), offset, length, dtype)
    return Storage(heap, dtype, length, sources=[source])


def _read_safetensors(heap: Heap, path: str) -> dict[str, Tensor]:
    import safetensors

    try:
        with safetensors.safe_open(path, "pt"), open(path, "rb") as file:  # the first checks it
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from error
    header.pop("__metadata__", None)
    types, tensors = {name: dtype for dtype, name in TYPE_NAMES.items()}, {}
    for name, entry in header.items():
        if entry["dtype"] not in types:
            raise UnsupportedError(f"{name} in {path} is of type {entry['dtype']}")
        form = torch.empty(entry["shape"], dtype=types[entry["dtype"]], device="meta")
        offset = 8 + header_bytes + entry["data_offsets"][0]
        stored = _in_file(heap, path, offset, form.numel(), form.dtype)
        tensors[name] = wrap(stored, form) if form.numel() else torch.empty_like(form, device="cpu")
    return tensors


def _read_torch_file(heap: Heap, path: str) -> dict[str, Tensor]:
    with open(path, "rb") as file:
        if file.read(1) == pickle.PROTO:
            raise UnsupportedError(
                f"{path} is in the format of PyTorch before 1.6, which can only be read whole; "
                "load such a model with transformers, and pass it to overspill.torch.offload"
            )
    if not isinstance(forms := load_checked(path, map_location="meta", weights_only=True), dict):
        raise InputError(f"{path} holds a {type(forms).__name__}, and not a state dict")
    tensors, storages = {}, {}
    for name, form in forms.items():
        if not isinstance(form, Tensor) or not form.numel():
            tensors[name] = torch.empty_like(form, device="cpu") if torch.is_tensor(form) else form
            continue
        memory: Any = form.untyped_storage()
        if (offset := memory._checkpoint_offset) not in storages:
            length = memory.nbytes() // form.itemsize
            storages[offset] = _in_file(heap, path, offset, length, form.dtype)
        tensors[name] = wrap(storages[offset], form)
    return tensors


def _read_files(heap: Heap, paths: Iterable[str | os.PathLike[str]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in map(os.fsdecode, paths):
        read = _read_safetensors if path.endswith(".safetensors") else _read_torch_file
        tensors |= read(heap, path)
    return tensors


def read_weights(model: Module, paths: Iterable[str | os.PathLike[str]]) -> dict[str, Tensor]:
    """A state dict for an offloaded model, whose tensors are left in their files."""
    return _read_files(choose_heap(None, model, None, None, None), paths)


@contextlib.contextmanager
def _without_deepspeed() -> Iterator[None]:
    """After its TrainingArguments for stage 3, transformers would hand the model to DeepSpeed."""
    from transformers.integrations import deepspeed

    before, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = before


def _refusal_of(quantization: Any) -> str:
    method = getattr(quantization.quant_method, "value", quantization.quant_method)
    ways = {
        "gguf": ", or run this file with overspill.initialize",
        "fp8": _DEQUANTIZE,
        "mxfp4": _DEQUANTIZE,
    }
    return (
        f"a quantized model ({method}) cannot be offloaded; load its original{ways.get(method, '')}"
    )


@contextlib.contextmanager
def _weights_left_in_files(heap: Heap) -> Iterator[None]:
    """transformers has no hook between finding a checkpoint's files and reading them."""
    from transformers import PreTrainedModel

    thread = threading.get_ident()

    def load(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if threading.get_ident() != thread:
            return stock(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        if load_config.hf_quantizer is not None:
            raise UnsupportedError(_refusal_of(load_config.hf_quantizer.quantization_config))
        if state_dict is None:
            state_dict = _read_files(heap, checkpoint_files)
        with converting(heap):
            loaded = stock(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if is_offloaded(buffer):
                    module._buffers[name] = gather(buffer)
                    module._buffers[name]._is_hf_initialized = True
        return loaded

    with _one_at_a_time, _without_deepspeed(), scopes.entered(None):
        stock = PreTrainedModel._load_pretrained_model
        PreTrainedModel._load_pretrained_model = staticmethod(load)  # type: ignore[method-assign]
        try:
            yield
        finally:
            PreTrainedModel._load_pretrained_model = staticmethod(stock)  # type: ignore[method-assign]


def _device_of(device_map: Any) -> torch.device:
    """The one device that computes. Where the weights lie is up to the budgets."""
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    whole = device_map.get("") if isinstance(device_map, dict) else device_map
    if whole in ("disk", "meta") or (isinstance(device_map, dict) and list(device_map) != [""]):
        raise UnsupportedError(f"the budget places an offloaded model, not device_map={device_map}")
    return torch.device("cpu" if whole is None else whole)


def load_into(heap: Heap, name: Any, model_class: Any, options: dict[str, Any]) -> Any:
    device = _device_of(options.pop("device_map", None))
    with _weights_left_in_files(heap):
        loaded = model_class.from_pretrained(name, **options)
    place(model := loaded[0] if isinstance(loaded, tuple) else loaded, heap)
    model.to(device)
    return loaded


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    memory: int | str | None = None,
    gpu_memory: int | str | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    share: Module | None = None,
    shard: bool = True,
    **options: Any,
) -> Any:
    """`offload(model_class.from_pretrained(name, **options))`, but never whole in RAM.

    Args:
        name: a folder, or a name on the hub. Its files must not change while the model is in use.
        model_class: an auto class or a model's own. By default, `AutoModelForCausalLM`.
        memory, gpu_memory, offload_dir, threads, share, shard: as for `offload`.
    """
    import transformers

    if (scope := scopes.current()) and scope.dtype:
        options["dtype"] = scope.dtype
    heap = choose_heap(None, share, memory, offload_dir, threads, gpu_memory, shard)
    return load_into(heap, name, model_class or transformers.AutoModelForCausalLM, options)
