"""Writing offloaded tensors to safetensors files, a piece at a time."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ..errors import OverspillError, ResourceError, UnsupportedError, UsageError
from ._fetching import narrow
from ._heap import Heap
from ._mapped import UncachedWriter, require_disk
from ._tensor import as_ordinary, gather, is_offloaded

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}
_RUN_BYTES = 4 << 20


@contextlib.contextmanager
def converting(heap: Heap) -> Iterator[None]:
    before, heap.converting = heap.converting, True
    try:
        yield
    finally:
        heap.converting = before


def runs_of(tensor: Tensor) -> Iterator[Tensor]:
    """Small views of its elements, in row-major order."""
    if tensor.nbytes <= _RUN_BYTES:
        yield tensor
    elif tensor.shape[0] == 1:
        yield from runs_of(tensor[0])
    else:
        count = tensor.shape[0]
        step = max(1, _RUN_BYTES * count // tensor.nbytes)
        for start in range(0, count, step):
            yield from runs_of(narrow(tensor, 0, start, min(start + step, count)))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Python's own error would not say which file it could not write."""
    try:
        with path.open("wb") as file:
            yield file
    except OSError as error:
        if isinstance(error, OverspillError):
            raise
        raise ResourceError(f"cannot write {path}: {error.strerror or error}") from error


def _write(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None) -> None:
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        each = tensors[name]
        if each.dtype not in TYPE_NAMES or each.layout != torch.strided:
            raise UnsupportedError(f"safetensors cannot hold {name}, a {each.layout} {each.dtype}")
        place = [end, end := end + each.nbytes]
        header[name] = {"dtype": TYPE_NAMES[each.dtype], "shape": each.shape, "data_offsets": place}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    require_disk(path.parent, len(text) + end, "the weights' file")
    with writing(path) as file, torch.no_grad(), as_ordinary():
        file.write(len(text).to_bytes(8, "little") + text)
        writer = UncachedWriter(file)
        for name in names:
            for run in runs_of(tensors[name]):
                writer.write(gather(run.cpu()))
        writer.sync()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A new folder within `folder`, which is gone afterwards."""
    staged = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def save_file(
    tensors: Mapping[str, Tensor],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`safetensors.torch.save_file` within the budget. The file is whole, or as it was."""
    path = Path(filename)
    with staging(path.parent) as staged:
        _write(tensors, staged / path.name, metadata)
        (staged / path.name).replace(path)
    sync(path.parent)


def _tensors_to_save(model: Any, given: Mapping[str, Tensor] | None, original: bool) -> Any:
    """As transformers chooses and converts them."""
    from transformers import modeling_utils as stock

    tensors = dict(model.state_dict() if given is None else given)
    for name in model._keys_to_ignore_on_save or ():
        tensors.pop(name, None)
    # It tells tied tensors by their addresses, so it is shown tensors that have only those.
    memories: dict[Any, Tensor] = {}
    shown = dict(tensors)
    for name, each in tensors.items():
        if is_offloaded(each):
            place = each._stored, each.storage_offset(), each.shape, each.stride()
            shown[name] = memories.setdefault(place, torch.empty(1, device="cpu"))
    tensors = {
        name: tensors[name] for name in stock.remove_tied_weights_from_state_dict(shown, model)
    }
    with contextlib.ExitStack() as stack, torch.no_grad():
        for heap in {place[0].heap for place in memories}:
            stack.enter_context(converting(heap))
        return stock.revert_weight_conversion(model, tensors) if original else tensors  # type: ignore[attr-defined]


def _write_shards(
    tensors: dict[str, Tensor], folder: Path, stem: str, shard_size: int | str, count: int
) -> str:
    """Returns the name of the file by which transformers finds the weights."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda each: each.nbytes,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        _write({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
    if not split.is_sharded:
        return stem + ".safetensors"
    metadata = {"total_parameters": count, **split.metadata}
    index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
    (folder / _index_name(stem)).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return _index_name(stem)


def _index_name(stem: str) -> str:
    return f"model.safetensors.index{stem.removeprefix('model')}.json"


def publish(staged: Path, folder: Path, stem: str, entry: str) -> None:
    """The entry goes last. Old and new shards share names, so an old index goes first."""
    names = sorted(os.listdir(staged), key=entry.__eq__)
    for name in names:
        sync(staged / name)
    if entry == _index_name(stem):
        (folder / entry).unlink(missing_ok=True)
    for name in names:
        (staged / name).replace(folder / name)
    weights = re.escape(stem) + r"(-\d{5}-of-\d{5})?\.safetensors|" + re.escape(_index_name(stem))
    for name in os.listdir(folder):
        if name not in names and re.fullmatch(weights, name):
            (folder / name).unlink()
    sync(folder)


def save_pretrained(
    self: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    *,
    save_original_format: bool = True,
    **options: Any,
) -> None:
    """transformers' `save_pretrained` within the budget. A failure leaves an earlier save whole."""
    stock = type(self).save_pretrained
    if getattr(self, "_hf_peft_config_loaded", False):  # only the adapter is saved
        given = is_main_process, state_dict, push_to_hub, max_shard_size, variant
        stock(self, save_directory, *given, **options)
        return
    if push_to_hub or options.get("distributed_checkpoint"):
        raise UnsupportedError("an offloaded model is saved to a plain folder; upload that folder")
    if (folder := Path(save_directory)).is_file():
        raise UsageError(f"{folder} is a file, and not a folder")
    if not self.should_save_on_this_rank(is_main_process):
        return
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"model.{variant}" if variant else "model"
    with staging(folder) as staged:
        stock(self, staged, state_dict={}, **options)  # the configurations
        for empty_weights in staged.glob("*.safetensors*"):
            empty_weights.unlink()
        tensors = _tensors_to_save(self, state_dict, save_original_format)
        entry = _write_shards(tensors, staged, stem, max_shard_size, self.num_parameters())
        publish(staged, folder, stem, entry)
