"""Turning a script's own AdamW into an OffloadAdamW, which it and its scheduler still hold."""

from typing import Any

import torch
from torch.optim import Optimizer

from ._adamw import OffloadAdamW
from ._heap import TYPES
from ._tensor import is_offloaded


def _is_plain_adamw(group: dict[str, Any]) -> bool:
    decoupled = group.get("decoupled_weight_decay") or not group["weight_decay"]
    usual = decoupled and not group["amsgrad"] and not group["differentiable"]
    return usual and all(each.dtype in TYPES for each in group["params"] if each.requires_grad)


def take_over(optimizer: Optimizer) -> None:
    """Leaves any other optimizer as it is, and one whose model is not offloaded."""
    groups = optimizer.param_groups
    if type(optimizer) not in (torch.optim.AdamW, torch.optim.Adam):
        return
    offloaded = any(is_offloaded(each) for group in groups for each in group["params"])
    if not (offloaded and all(map(_is_plain_adamw, groups))):
        return
    saved, before = optimizer.state_dict(), dict(vars(optimizer))
    vars(optimizer).clear()
    optimizer.__class__ = OffloadAdamW
    names = "lr", "betas", "eps", "weight_decay", "maximize"
    OffloadAdamW.__init__(optimizer, groups, **{each: before["defaults"][each] for each in names})  # type: ignore[arg-type]
    vars(optimizer).update({name: before[name] for name in before if name.endswith("_hooks")})
    if saved["state"]:
        optimizer.load_state_dict(saved)
    if hasattr(before.get("step"), "_wrapped_by_lr_sched"):
        _watch_steps(optimizer)


def _watch_steps(optimizer: Optimizer) -> None:
    """A scheduler warns unless `step` is wrapped, which only the making of a scheduler does."""
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
