"""The checkpoints of `initialize`'s engine: a folder for each tag, and a file `latest`."""

import argparse
import os
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, UsageError
from ._checkpoints import save_pickle, together, whole_folder
from ._config import notify
from ._loading import read_weights
from ._mapped import load_mapped
from ._model import rewriting
from ._saving import TYPE_NAMES, save_file, staging, sync

VERSION = 1
_WEIGHTS, _STATE, _CLIENT, _LATEST = "module.safetensors", "engine.pt", "client_{}.pt", "latest"
_COUNTERS = "global_steps", "global_samples", "skipped_steps"


def _folder(parent: str | os.PathLike[str], tag: object) -> Path:
    if Path(str(tag)).name in ("", "..") or str(tag) == _LATEST:
        raise UsageError(f"{tag!r} cannot be a checkpoint's tag")
    return Path(parent, str(tag))


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in TYPE_NAMES and value.layout == torch.strided


def _write(engine: Any, folder: Path, exclude_frozen: bool) -> None:
    module = engine.module_state_dict(exclude_frozen)
    arrays = {name: each for name, each in module.items() if _is_array(each)}
    save_file(arrays, folder / _WEIGHTS, {"format": "pt"})
    state = {name: getattr(engine, name) for name in _COUNTERS} | {
        "version": VERSION,
        "module": {name: each for name, each in module.items() if name not in arrays},
        "excluded": sorted(engine.module.state_dict().keys() - module.keys()),
    }
    for name in "optimizer", "lr_scheduler", "scaler":
        if hasattr(part := getattr(engine, name), "state_dict"):
            state[name] = part.state_dict()
    save_pickle(state, folder / _STATE)


def _name_as_latest(parent: Path, tag: str) -> None:
    with staging(parent) as staged:
        (staged / _LATEST).write_text(tag)
        sync(staged / _LATEST)
        (staged / _LATEST).replace(parent / _LATEST)
    sync(parent)


def save(
    engine: Any,
    save_dir: str | os.PathLike[str],
    tag: object = None,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Writes `save_dir/tag`, whole or not at all. The tag is `global_stepN` by default."""
    tag, rank = f"global_step{engine.global_steps}" if tag is None else tag, engine.global_rank
    with whole_folder(_folder(save_dir, tag), not rank, _CLIENT.format(r"\d+")) as staged:
        if not rank:
            _write(engine, staged, exclude_frozen_parameters)
        if client_state:
            save_pickle(dict(client_state), staged / _CLIENT.format(rank))
    with together():
        if save_latest and not rank:
            _name_as_latest(Path(save_dir), str(tag))
    return True


def _load_pickle(path: Path) -> Any:
    """It runs no code. Scripts keep their arguments and NumPy's random state in `client_state`."""
    arrays = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
    arrays += {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    with torch.serialization.safe_globals([argparse.Namespace, PosixPath, *arrays]):  # type: ignore[list-item]
        return load_mapped(path)


def _load_state(path: Path) -> dict[str, Any]:
    state = loaded if isinstance(loaded := _load_pickle(path), dict) else {}
    if (version := state.get("version", VERSION)) != VERSION:
        raise InputError(f"{path.parent} has version {version}; this Overspill reads only 1")
    if missing := {"version", "module", "excluded", *_COUNTERS} - state.keys():
        raise InputError(f"{path} is not an engine's state: it has no {min(missing)}")
    return state


def _read_latest(path: Path) -> str:
    try:
        _folder(path.parent, tag := path.read_text(encoding="utf-8-sig").strip())
    except ValueError as error:
        raise InputError(f"{path} names no checkpoint: {error}") from error
    return tag


def _find(parent: Path, tag: object) -> Path | None:
    if tag is None and not (parent / _LATEST).is_file():
        notify(f"there is no checkpoint to load: {parent / _LATEST} is missing")
        return None
    folder = _folder(parent, _read_latest(parent / _LATEST) if tag is None else tag)
    if not folder.exists():  # a script would take None for a first run, and train from the start
        named_by = f", which {parent / _LATEST} names," if tag is None else ""
        raise InputError(f"the checkpoint {folder}{named_by} is missing")
    if any(folder.glob("*_model_states.pt")):
        raise InputError(
            f"{folder} is DeepSpeed's own checkpoint; export its weights with zero_to_fp32.py"
        )
    if missing := [name for name in (_STATE, _WEIGHTS) if not (folder / name).is_file()]:
        raise InputError(f"{folder} is not a checkpoint: it has no {missing[0]}")
    return folder


def _check_fits(module: Any, saved: Mapping[str, Any], excluded: list[str], strict: bool) -> None:
    """`load_state_dict` would find out only after it had changed the other weights."""
    own = module.state_dict()
    if strict and (odd := (own.keys() - set(excluded)) ^ saved.keys()):
        raise InputError(f"only one of the module and the checkpoint has {min(odd)}")
    for name, each in module.named_parameters():
        if name in saved and saved[name].shape != each.shape:
            shapes = list(saved[name].shape), list(each.shape)
            raise InputError("{} is {} in the checkpoint, and {} here".format(name, *shapes))


def load(
    engine: Any,
    load_dir: str | os.PathLike[str],
    tag: object = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Callable[..., object] | None = None,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """Returns the checkpoint's path and its `client_state`, or two Nones if there is none."""
    with together():
        if folder := _find(Path(load_dir), tag):
            state = _load_state(folder / _STATE)
            clients = (folder / _CLIENT.format(rank) for rank in (engine.global_rank, 0))
            client_state: Any = next((_load_pickle(each) for each in clients if each.exists()), {})
            weights = read_weights(engine.module, [folder / _WEIGHTS]) | state["module"]
            if not custom_load_fn:
                _check_fits(engine.module, weights, state["excluded"], load_module_strict)
    if not folder:
        return None, None
    wanted = {
        "optimizer": load_optimizer_states,
        "lr_scheduler": load_lr_scheduler_states,
        "scaler": load_optimizer_states,
    }
    for name, is_wanted in () if load_module_only else wanted.items():
        if is_wanted and name in state and (part := getattr(engine, name)) is not None:
            part.load_state_dict(state[name])
    with rewriting(engine.module):
        if custom_load_fn:
            custom_load_fn(src=weights, dst=engine.module)
        else:
            engine.module.load_state_dict(weights, strict=False)
    engine.zero_grad()
    if not load_module_only:
        vars(engine).update({name: state[name] for name in _COUNTERS})
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
    return str(folder), client_state
