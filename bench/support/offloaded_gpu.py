"""gpu_check.py's runs of overspill.torch. They need no more than PyTorch."""

import contextlib
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from overspill.torch import OffloadAdamW, gather, offload, usage


class Residual(nn.Module):
    """With a tied head, which is the largest weight."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.table = nn.Embedding(5 * width, width)
        nn.init.normal_(self.table.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
            for _ in range(layers)
        )

    def forward(self, ids: Tensor) -> Tensor:
        stream = self.table(ids)
        for block in self.blocks:
            stream = stream + block(stream)
        logits = functional.linear(stream, self.table.weight)
        return functional.cross_entropy(logits.float(), ids.flip(0))


def train(
    device: str, width: int, layers: int, half: str, budgets: dict[str, Any] | None
) -> dict[str, Any]:
    """The `figures` of three steps: losses, norms and a sum of the last weights. `held` is what
    PyTorch's allocator had given out after a forward pass, at most."""
    runtime = torch.get_device_module(device)
    torch.manual_seed(0)
    model = Residual(width, layers)
    ids = torch.randperm(5 * width)[: width // 8].to(device)
    model = (offload(model, **budgets) if budgets else model).to(device)
    optimizer = (OffloadAdamW if budgets else torch.optim.AdamW)(model.parameters(), lr=1e-4)
    figures, held, before = [], 0, runtime.memory_allocated()
    for _ in range(3):
        with torch.autocast(device, getattr(torch, half)) if half else contextlib.nullcontext():
            loss = model(ids)
        held = max(held, runtime.memory_allocated() - before)
        loss.backward()
        figures += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    figures.append(gather(model.table.weight.cpu()).double().abs().sum().item())
    return {"figures": figures, "held": held} | (usage(model) if budgets else {})


def train_all(
    device: str, width: int, layers: int, half: str, budgets: dict[str, Any]
) -> list[dict[str, Any]]:
    """In plain PyTorch, with ample budgets, and with the given ones."""
    train(device, 64, 1, half, None)  # cuBLAS takes its workspaces
    ample = budgets | {"memory": None, "gpu_memory": None}
    return [train(device, width, layers, half, each) for each in (None, ample, budgets)]


@torch.no_grad()
def stream(device: str, width: int, layers: int, budgets: dict[str, Any]) -> dict[str, float]:
    """The bytes that a pass over one token `sent`, those sent `ahead`, and its `seconds`."""
    model = nn.Sequential(
        *(nn.Linear(width, width, bias=False, dtype=torch.float16) for _ in range(layers))
    )
    offload(model, **budgets).to(device)
    token = torch.ones(1, width, dtype=torch.float16).to(device)
    for _ in range(3):
        before, start = usage(model), time.perf_counter()
        model(token).sum().item()
    seconds, after = time.perf_counter() - start, usage(model)
    sent, ahead = (after[x] - before[x] for x in ("gpu_uploaded_bytes", "gpu_uploaded_ahead_bytes"))
    return {"seconds": seconds, "sent": sent, "ahead": ahead}
