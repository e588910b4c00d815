"""An optimizer's step by itself: OffloadAdamW's, and the means to time a peer's in the same way."""

import statistics
import time
from collections.abc import Callable

import torch

from bench.support.machine import MIB, resident_bytes
from bench.support.shapes import SHAPES

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def parameters(shape: str, kind: str) -> list[torch.Tensor]:
    """With their gradients. They repeat one run of noise, since drawing billions takes long."""
    noise = (0.02 * torch.randn(MIB)).to(TYPES[kind])

    def like_noise(sizes: tuple[int, ...]) -> torch.Tensor:
        tensor = torch.empty(sizes, dtype=noise.dtype)
        for run in tensor.view(-1).split(len(noise)):
            run.copy_(noise[: len(run)])
        return tensor

    made = [like_noise(sizes).requires_grad_() for _, sizes in SHAPES[shape].tensors()]
    for each in made:
        each.grad = like_noise(each.shape)
    return made


def median_seconds(step: Callable[[], object], steps: int) -> float:
    laps = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps)


def our_step(shape: str, kind: str, steps: int, memory: int, folder: str) -> dict[str, float]:
    """A step's `seconds` and the bytes that it `moved`, and the memory that was `added` in all."""
    from overspill.torch import OffloadAdamW  # a peer's process does not have it

    weights = parameters(shape, kind)
    with OffloadAdamW(weights, lr=1e-5, memory=memory, offload_dir=folder) as ours:

        def moved() -> float:
            return ours.usage()["disk_read_bytes"] + ours.usage()["disk_written_bytes"]

        resident = resident_bytes("VmRSS")
        ours.step()  # makes the state
        before, seconds = moved(), median_seconds(ours.step, steps)
        added = resident_bytes("VmHWM") - resident
        return {"seconds": seconds, "moved": (moved() - before) / steps, "added": added}


def their_step(
    optimizer: Callable[..., torch.optim.Optimizer], shape: str, kind: str, steps: int
) -> float:
    """In seconds. These keep no master weights, so mixed precision copies to and from some."""
    masters = parameters(shape, "f32")
    pairs = [] if kind == "f32" else list(zip(masters, parameters(shape, kind), strict=True))
    update = optimizer(masters, lr=1e-5, weight_decay=0.01).step

    @torch.no_grad()
    def step() -> None:
        for master, half in pairs:
            master.grad.copy_(half.grad)
        update()
        for master, half in pairs:
            half.copy_(master)

    step()
    return median_seconds(step, steps)
