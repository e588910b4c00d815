"""Loading a folder that Trainer has saved into the offloaded model that is already there."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as registry
from transformers import PreTrainedModel, modeling_utils, utils

from ..errors import InputError
from ._loading import read_weights
from ._model import choose_heap, rewriting
from ._saving import converting


def _shards_of(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        shards = [index.parent / each for each in sorted(set(names))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of weights: {error!r}") from error
    if missing := [each for each in shards if not each.is_file()]:
        raise InputError(f"{index} names {missing[0]}, which is missing")
    return shards


def weight_files(folder: Path) -> list[Path]:
    """Empty, for an adapter's folder."""
    for name, index in (
        (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME),
        (utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME),
    ):
        if (folder / name).is_file():
            return [folder / name]
        if (folder / index).is_file():
            return _shards_of(folder / index)
    return []


def _converted(model: Any, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """`save_pretrained` undoes transformers' renaming and fusing, and Trainer does not redo them.

    transformers' loader would replace each parameter, so its assignments are caught instead.
    """
    stock: Any = modeling_utils
    prefixes = {id(each): name and name + "." for name, each in model.named_modules()}
    converted = {}

    def keep_aside(module: Module, name: str, value: Tensor) -> Any:
        if id(module) not in prefixes:
            return None
        converted[prefixes[id(module)] + name] = value
        return getattr(module, name)

    mapping = stock.get_model_conversion_mapping(model)
    config = stock.LoadStateDictConfig(dtype=model.dtype, weight_mapping=mapping)
    earlier = getattr(model, "_weight_conversions", None)
    with (
        converting(choose_heap(None, model, None, None, None)),
        registry.register_module_parameter_registration_hook(keep_aside),
        registry.register_module_buffer_registration_hook(keep_aside),
    ):
        report, _ = stock.convert_and_load_state_dict_in_model(model, saved, config)
    model._weight_conversions = earlier
    if report.mismatched_keys:
        name, found, wanted = min(report.mismatched_keys)
        raise InputError(f"{name} is {list(found)} in the checkpoint, and {list(wanted)} here")
    return converted


def load_weights(model: Module, files: list[Path]) -> None:
    saved = read_weights(model, files)
    if isinstance(model, PreTrainedModel):
        saved = _converted(model, saved)
    named = dict(model.named_parameters(remove_duplicate=False))
    found = {id(each) for name, each in named.items() if name in saved}
    spared = getattr(model, "_keys_to_ignore_on_save", None) or ()
    for name, each in named.items():
        if each.requires_grad and id(each) not in found and name not in spared:
            raise InputError(f"{files[0].parent} has no {name}, so it is not of this model")
    with rewriting(model):
        model.load_state_dict(saved, strict=False)
