"""OffloadAdamW: the face that PyTorch knows."""

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from ..errors import InputError, OverspillError, UnsupportedError, UsageError
from . import _ranks, _roster, _sharing
from ._heap import TYPES, check_options_fit, heap_options
from ._interrupts import uninterrupted
from ._model import heap_of
from ._optimizer import PARTS
from ._state import Place, Saved, State
from ._stepping import ShardedState
from ._team import Business
from ._tensor import as_ordinary, is_offloaded

STATE_DICT_VERSION = 1


def _settings_of(group: Mapping[str, Any]) -> tuple[float, ...]:
    """A parameter group's values, checked, in the order of `osp_update`."""
    if group.get("amsgrad"):
        raise UnsupportedError("OffloadAdamW has no amsgrad")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise UnsupportedError("OffloadAdamW's weight decay is decoupled, unlike Adam's")
    for name in "lr", "eps", "weight_decay":
        if not math.isfinite(group[name]):
            raise UsageError(f"{name} must be finite, not {group[name]}")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise UsageError(f"betas must be two numbers from 0 to below 1, not {group['betas']}")
    scale = -1 if group.get("maximize") else 1
    values = group["lr"], *group["betas"], group["eps"], group["weight_decay"], scale
    return tuple(map(float, values))


def _flaw(tensor: Tensor) -> str | None:
    """Why the kernel cannot take it."""
    if tensor.dtype not in TYPES:
        return f"of type {tensor.dtype}; it takes float32, bfloat16 and float16"
    if tensor.layout != torch.strided:
        return "that is sparse"
    if tensor.is_meta:
        return "on the meta device"
    if not is_offloaded(tensor) and type(tensor.data) is not Tensor:
        return f"that is a {type(tensor.data).__name__}"
    return None


class OffloadAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its state under a memory budget and the rest of it on disk.

    The moments are fp32, and 16-bit parameters get fp32 master weights. `self.state` holds only
    step counts: `state_dict()` shows the rest. For an offloaded model, it takes that model's
    budget, folder and threads.

    Args:
        memory: the RAM that this rank's optimizer may take, such as "256MiB". By default, half of
            a safe share of what is free at the first step, divided among this host's ranks.
        offload_dir: where state spills. By default, under the user's cache folder.
        threads: for the step. By default, `torch.get_num_threads()`.
        shard: whether the ranks of `torch.distributed`, which must then hold the same parameters
            and gradients, each keep a share of the state.
        process_group: those ranks, if not all.
        foreach, fused: ignored, since they only choose among PyTorch's kernels.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        memory: int | str | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        shard: bool = True,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        if negative := [name for name in ("lr", "eps", "weight_decay") if defaults[name] < 0]:  # type: ignore[operator]
            raise UsageError(f"{negative[0]} must not be negative")
        self._options = heap_options(memory, offload_dir, threads)
        self._shard, self._process_group = shard, process_group
        super().__init__(params, defaults | {"amsgrad": amsgrad, "maximize": maximize})
        self._start_empty()

    def _start_empty(self) -> None:
        self._kept: State | None = None
        self._places: dict[Tensor, Place] = {}
        self._sharded: ShardedState | None = None  # in the place of those two
        self._closed = False
        if self._shard:
            _roster.optimizers.add(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _settings_of(self.defaults | param_group)
        super().add_param_group(param_group)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _steps_of(self, parameter: Tensor) -> int:
        return int(self.state.get(parameter, {}).get("step", 0))

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the optimizer is closed")

    def _among_ranks(self) -> ShardedState | None:
        """For a model that ranks share."""
        self._check_open()
        if self._shard and not (self._kept or self._sharded):
            heap = heap_of(self._parameters())
            if heap and (team := _sharing.team_of(heap)):
                check_options_fit(heap, self._options)
                if _ranks.count(self._process_group) not in (1, team.size):
                    raise UnsupportedError(
                        "all ranks share an offloaded model, not a process_group"
                    )
                self._sharded = ShardedState(team)
                heap.optimizers.add(self)
        return self._sharded

    def _open(self) -> State:
        """Late, since ranks, devices and types are often settled after the optimizer is made."""
        self._check_open()
        if not self._kept:
            if shared := heap_of(self._parameters()):
                check_options_fit(shared, self._options)
            together = self._shard and not shared
            ranks = _ranks.meet(self._process_group) if together else _ranks.Alone()
            self._kept = State(self._options, shared, ranks)
            if shared:
                shared.optimizers.add(self)
            ranks.serve(self._kept.save_share, self._kept.native.close)
            self._leave = weakref.finalize(self, ranks.leave)
        return self._kept

    def _is_placed(self, parameter: Tensor) -> bool:
        place = self._places.get(parameter)
        return bool(place and place.shape == parameter.shape and place.dtype == parameter.dtype)

    def _place(self, needed: Sequence[Tensor]) -> None:
        """Adding moves all of the state, so it also takes in what may get a gradient later."""
        if not (missing := {each for each in needed if not self._is_placed(each)}):
            return
        for parameter in missing:
            if flaw := _flaw(parameter):
                raise UnsupportedError(f"OffloadAdamW cannot step a parameter {flaw}")
        added = [
            each
            for each in dict.fromkeys(self._parameters())
            if each in missing
            or (each.requires_grad and each not in self._places and not _flaw(each))
        ]
        self._places.update(zip(added, self._open().make_places(added), strict=True))

    def _check_stepped(self, parameter: Tensor, gradient: Tensor) -> None:
        if flaw := _flaw(gradient):
            raise UnsupportedError(f"OffloadAdamW cannot use a gradient {flaw}")
        if gradient.shape != parameter.shape or gradient.device != parameter.device:
            raise UsageError("a gradient differs from its parameter in shape or device")
        if self._sharded and (flaw := _flaw(parameter)):
            raise UnsupportedError(f"OffloadAdamW cannot step a parameter {flaw}")
        if not (self._sharded or self._is_placed(parameter)) and self._steps_of(parameter):
            raise UsageError(
                f"a parameter has changed to {parameter.dtype} of shape {list(parameter.shape)} "
                "since it got its state; `del optimizer.state[parameter]` starts it afresh"
            )

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Steps each parameter that has a gradient. All ranks call it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with as_ordinary():
            self._step()
        return loss

    def _work(self) -> dict[Tensor, tuple[float, ...]]:
        """The settings of each parameter that has a gradient, even if it is listed twice."""
        work = {}
        for group in self.param_groups:
            settings = _settings_of(group)
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self._check_stepped(parameter, gradient)
                    work[parameter] = settings
        return work

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        if sharded := self._among_ranks():
            _sharing.agree_on_weights(self._parameters(), Business.BEFORE_STEP)
            sharded.step(self._parameters(), self.state, self._work)
            return
        work = self._work()
        kept = self._open()
        kept.ranks.agree(
            "which parameters have gradients",
            lambda: [each in work for each in self._parameters()],
        )
        with uninterrupted():
            self._place(list(work))
            steps = {each: self._steps_of(each) + 1 for each in work}
            kept.step([(self._places[p], p, p.grad, steps[p], work[p]) for p in work])  # type: ignore[misc]
            for parameter, step in steps.items():
                self.state[parameter]["step"] = step
                torch.autograd.graph.increment_version(parameter)

    def state_dict(self) -> StateDict:
        """A snapshot in `torch.optim.AdamW`'s form, whose tensors are mapped from a private file.

        Among ranks, rank 0 gets the whole state, and needs no call on the others. Those get only
        their own share.
        """
        self._check_open()
        if _sharing.is_open() and (sharded := self._among_ranks()):
            sharded.show_steps(self._parameters(), self.state)
        with self.register_state_dict_post_hook(OffloadAdamW._add_state, prepend=True):
            return super().state_dict()

    def _add_state(self: Any, packed: StateDict) -> None:
        keys = [key for group in packed["param_groups"] for key in group["params"]]
        named = dict(zip(keys, self._parameters(), strict=True))
        stepped = {key: each for key, each in named.items() if self._steps_of(each)}
        packed["overspill"] = {"version": STATE_DICT_VERSION}
        if not stepped:
            return
        if self._sharded:
            rank = self._sharded.team.rank
            saved = self._sharded.save(list(stepped.values()))
        else:
            rank = self._kept.ranks.rank
            saved = self._kept.save([self._places[each] for each in stepped.values()])
        for (key, parameter), (parts, elements) in zip(stepped.items(), saved, strict=True):
            step = torch.tensor(self._steps_of(parameter), dtype=torch.float32, device="cpu")
            share = {"share": (elements.start, elements.stop)} if rank else {}
            packed["state"][key] = self.state[parameter] | {"step": step} | parts | share

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes its own, from any number of ranks, or `torch.optim.AdamW`'s. All ranks call it."""
        self._check_open()
        # Ranks that share a model may wait long for each other, and then hold Ctrl-C back.
        guard = contextlib.nullcontext() if self._among_ranks() else uninterrupted()
        with guard, self.register_load_state_dict_pre_hook(OffloadAdamW._take_state):
            super().load_state_dict(state_dict)

    def _take_state(self: Any, packed: StateDict) -> StateDict:
        """Leaves only step counts for the base class, which would copy every tensor."""
        try:
            named, saved, light = _read_state(packed, self.param_groups)
        except OverspillError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise InputError(f"the state dict is not AdamW's: {error!r}") from error
        if self._sharded:
            if saved or self._sharded.share:
                steps = {each: light[key]["step"] for key, each in named.items() if each in saved}
                _sharing.agree_on_weights(self._parameters())
                self._sharded.load(self._parameters(), saved, steps)
        elif saved or self._kept:
            kept = self._open()
            kept.ranks.agree("their state dicts", lambda: [key for key in named if light.get(key)])
            self._place(list(saved))
            kept.load([self._places[each] for each in saved], list(saved.values()))
        return packed | {"state": light}

    def usage(self) -> dict[str, Any]:
        """The budget, and the bytes that this rank may hold and has moved. Empty before a step."""
        self._check_open()
        if self._sharded:
            return self._sharded.usage()
        return self._kept.native.usage() if self._kept else {}

    def close(self) -> None:
        """Gives back memory, threads and disk, as dropping it also does. All ranks call it."""
        if self._sharded:
            self._sharded.close()
        if self._kept:
            if self._kept.is_shared:  # a step that is put off would keep its state
                self._kept.native.settle()
            self._leave()
            self._kept.ranks.linger()
        self._start_empty()
        _roster.optimizers.discard(self)
        self.state.clear()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_options", "_shard", "_process_group")}
        return super().__getstate__() | own | {"_saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("_saved", None)  # absent when the base class loads a state dict
        super().__setstate__(state)
        if saved:
            self._start_empty()
            self.load_state_dict(saved)


def _read_state(
    packed: StateDict, own_groups: Sequence[Mapping[str, Any]]
) -> tuple[dict[Any, Tensor], dict[Tensor, Saved], dict[Any, Any]]:
    """The parameters by their keys, their saved tensors, and the state without those."""
    if (version := packed.get("overspill", {}).get("version", 1)) != STATE_DICT_VERSION:
        raise InputError(f"the state dict has version {version}; this Overspill reads only 1")
    both = packed["param_groups"], own_groups
    sizes = [[len(group["params"]) for group in groups] for groups in both]
    if sizes[0] != sizes[1]:
        raise InputError(f"the state dict's groups have {sizes[0]} parameters, not {sizes[1]}")
    for group in packed["param_groups"]:
        if missing := {"lr", "betas", "eps", "weight_decay"} - group.keys():
            raise InputError(f"the state dict is not AdamW's: it has no {min(missing)}")
        _settings_of(group)

    keys, parameters = ([each for group in groups for each in group["params"]] for groups in both)
    named = dict(zip(keys, parameters, strict=True))
    light, saved = dict(packed["state"].items()), {}
    for key, parameter in named.items():
        if (entry := light.get(key, {})) != {}:
            saved[parameter] = _read_entry(key, entry, parameter)
            light[key] = {name: entry[name] for name in entry.keys() - {*PARTS, "share"}}
            light[key]["step"] = int(entry["step"])
    return named, saved, light


def _read_entry(key: object, entry: Mapping[str, Any], parameter: Tensor) -> Saved:
    if missing := {"step", *PARTS[:2]} - entry.keys():
        raise InputError(f"the state dict is not AdamW's: parameter {key} has no {min(missing)}")
    elements = range(*entry.get("share", [parameter.numel()]))
    shape = [len(elements)] if "share" in entry else list(parameter.shape)
    parts = {name: entry[name] for name in PARTS if name in entry}
    for name, tensor in parts.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or list(tensor.shape) != shape:
            found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise InputError(
                f"{name} of parameter {key} must be data of shape {shape}, not {found}"
            )
        if tensor.layout != torch.strided or not tensor.is_floating_point():
            raise InputError(f"{name} of parameter {key} is a {tensor.layout} {tensor.dtype}")
    if not 0 <= float(entry["step"]) < 2**63:
        raise InputError(f"parameter {key} has had {entry['step']} steps")
    return Saved(parts, elements)
