"""Offloaded models among the ranks of `torch.distributed`: where a script's calls meet them."""

import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..errors import UsageError
from . import _agreeing, _gradients, _ranks, _roster, _stepping
from ._heap import Heap
from ._reducing import Reducer
from ._roster import entries, parameters_of
from ._shards import serve_reads
from ._team import Business, Meeting, Team
from ._tensor import as_ordinary, is_offloaded


class _Sharing:
    def __init__(self) -> None:
        self.team = team = Team(self._carry_out)
        self.reducer = Reducer(team)
        serve_reads(team)
        _stepping.serve_state(team)
        team.start()
        _gradients.OBSERVERS.append(self._on_gradient)
        register_optimizer_step_post_hook(self._after_step)

    def _carry_out(self, meeting: Meeting) -> Any:
        with as_ordinary(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if meeting.business == Business.REDUCE:
                return self.reducer.carry_out(meeting)
            if meeting.business == Business.STEP:
                return _stepping.carry_out_step(self.team, meeting)
            if meeting.business == Business.LOAD:
                return _stepping.carry_out_load(self.team, meeting)
            for entry in _agreeing.carry_out(self.team, meeting):
                if (parameter := entry.parameter) is not None:
                    _gradients.watch(parameter)
            return None

    def agree(
        self,
        business: Business,
        models: Iterable[Module],
        more: Iterable[Tensor],
        buffers: Sequence[Tensor] = (),
    ) -> None:
        """Takes in what is new of some models, and some more parameters and buffers."""
        modules = [module for model in models for module in model.modules()]
        own = (each for module in modules for each in module.parameters(recurse=False))
        parameters = list(itertools.chain(own, more))
        with as_ordinary():
            self.team.attend(business, lambda: _agreeing.wish(parameters, modules, buffers))

    def _on_gradient(self, parameter: Tensor) -> bool:
        if (entry := entries.get(parameter)) is None or not _in_backward_pass():
            return False
        self.reducer.note(entry)
        return True

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """Any optimizer but ours has written to a private copy of each weight."""
        if optimizer not in _roster.optimizers and any(map(entries.get, parameters_of(optimizer))):
            self.agree(Business.AFTER_STEP, (), ())


_sharing: _Sharing | None = None


def _in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def _open(heap: Heap) -> _Sharing | None:
    """Late, since Lightning starts `torch.distributed` after the model is made."""
    global _sharing  # noqa: PLW0603
    if _sharing and _sharing.team.process != os.getpid():
        raise UsageError("a forked process cannot use what its parent's ranks share")
    if heap.is_alone:
        return None
    if not _sharing and _ranks.count(None) > 1:
        _sharing = _Sharing()
    return _sharing


def _refuse_wrapper(wrapper: Module, _name: str, module: Module | None) -> None:
    wraps = isinstance(wrapper, torch.nn.parallel.DistributedDataParallel)
    if wraps and module is not None and any(map(is_offloaded, module.parameters())):
        raise UsageError(
            "an offloaded model reduces its own gradients, so use it without "
            "DistributedDataParallel; overspill.torch.trainer.Trainer and "
            "overspill.torch.lightning.OffloadStrategy do"
        )


@functools.cache
def _watch_for_wrappers() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_refuse_wrapper)


def keep_alone(heap: Heap) -> None:
    if _sharing and any(each.heap is heap for each in entries.values()):
        raise UsageError("the ranks already share this budget's models, so shard cannot be False")
    heap.is_alone = True


def share_model(model: Module, heap: Heap) -> None:
    """Before its parameters move into the heap, so that each rank moves only its share."""
    _watch_for_wrappers()
    if not heap.is_alone:
        _roster.enrol(model, heap)
    if sharing := _open(heap):
        sharing.agree(Business.OFFLOAD, [model], ())


def _stepped_beside(heap: Heap) -> list[Tensor]:
    """The parameters of the optimizers of a heap's models."""
    listed = [list(parameters_of(each)) for each in list(_roster.optimizers)]
    ours = (
        some for some in listed if any(is_offloaded(p) and p._stored.heap is heap for p in some)
    )
    return [each for some in ours for each in some]


def before_pass(module: Module, heap: Heap) -> None:
    """For a forward pass that computes gradients, unless checkpointing is repeating it."""
    if _in_backward_pass() or not (sharing := _open(heap)):
        return
    sharing.reducer.forget_unfinished()
    if not any(each.requires_grad for each in module.parameters()):
        return
    models = [each for each in _roster.models.values() if module in each.modules()]
    if not models:  # a deep copy
        _roster.enrol(module, heap)
    sharing.agree(Business.FORWARD, models or [module], _stepped_beside(heap))
    sharing.team.last_backward_pass = sharing.team.backward_passes


def is_open() -> bool:
    return _sharing is not None


def team_of(heap: Heap | None) -> Team | None:
    sharing = heap and _open(heap)
    return sharing.team if sharing else None


def agree_on_weights(
    parameters: Iterable[Tensor] = (), business: Business = Business.AGREE
) -> None:
    """All ranks take what the lowest one has written to each weight. All call it."""
    if _sharing:
        _sharing.agree(business, (), parameters)


def agree_on_buffers(model: Module) -> None:
    """All ranks take the first one's. All call it."""
    if _sharing:
        _sharing.agree(Business.AGREE, (), (), list(model.buffers()))
