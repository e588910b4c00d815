"""Stock transformers scripts, on a model from overspill.torch or from a peer."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bench.peers import pytorch
from bench.peers.optimizers import TYPES


def ours(folder: str, kind: str, memory: int, scratch: str, **settings: Any) -> Any:
    from overspill.torch import from_pretrained  # a peer's process does not have it

    return from_pretrained(
        folder, dtype=TYPES[kind], memory=memory, offload_dir=scratch, **settings
    )


def read_bytes(model: Any) -> int:
    from overspill.torch import usage

    return int(usage(model)["disk_read_bytes"])


# ---- Generation


def at_each_token(model: Any, tokens: int, look: Callable[[], Any]) -> list[Any]:
    """What `look` gives after each pass of `generate`. Sampling keeps a text from looping."""
    seen = []

    def processor(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen.append(look())
        return scores

    torch.manual_seed(0)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(
        torch.tensor([[5]]), do_sample=True, logits_processor=[processor], pad_token_id=0, **lengths
    )
    return seen


def token_seconds(model: Any, steps: int, unmeasured: int = 1) -> float:
    times = at_each_token(model, unmeasured + steps, time.perf_counter)
    return float(times[-1] - times[unmeasured - 1]) / steps


def our_token(folder: str, steps: int, unmeasured: int, memory: int, scratch: str) -> float:
    return token_seconds(ours(folder, "bf16", memory, scratch), steps, unmeasured)


def accelerate_token(
    folder: str, steps: int, unmeasured: int, memory: int, scratch: str, settings: dict[str, Any]
) -> float:
    offloading = {"device_map": "auto", "max_memory": {"cpu": memory}, "offload_folder": scratch}
    model = pytorch.load(folder, torch.bfloat16, **offloading, **settings)
    return token_seconds(model, steps, unmeasured)


def routed_tokens(
    folder: str, steps: int, scratch: str, settings: dict[str, Any]
) -> dict[str, Any]:
    """A mixture in half its size: the bytes that the first pass `needs`, those of the `experts`
    that any pass routes to, and what the `first` and the mean `later` pass read."""
    sized = ours(folder, "bf16", 1 << 30, scratch, **settings)
    sizes = {name: each.nbytes for name, each in sized.named_parameters()}
    stacks = sum(count for name, count in sizes.items() if ".experts." in name)
    experts = stacks * sized.config.num_experts_per_tok / sized.config.num_local_experts
    model = ours(folder, "bf16", memory := sum(sizes.values()) // 2, scratch, **settings)
    seen = at_each_token(model, 1 + steps, lambda: (time.perf_counter(), read_bytes(model)))
    seconds, later = ((last - first) / steps for first, last in zip(seen[0], seen[-1], strict=True))
    needs = sum(sizes.values()) - stacks + experts
    reads = {"needs": needs, "experts": experts, "first": seen[0][1], "later": later}
    return reads | {"memory": memory, "seconds": seconds}


# ---- Training


def stepper(model: Any, optimizer: torch.optim.Optimizer) -> Callable[[Sequence[Any]], None]:
    def step(parts: Sequence[torch.Tensor]) -> None:
        for ids in parts:
            (model(ids, labels=ids, use_cache=False).loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model.train()
    return step


def our_stepper(model: Any) -> Callable[[Sequence[Any]], None]:
    from overspill.torch import OffloadAdamW

    return stepper(model, OffloadAdamW(model.parameters(), lr=5e-5, weight_decay=0))


def our_step(folder: str, tokens: int, memory: int, scratch: str) -> float:
    """A step applies the update of the one before it, and the first update has no state to read.
    So the third step is the first usual one."""
    model = ours(folder, "f32", memory, scratch)
    step, ids = our_stepper(model), pytorch.step_ids(model, tokens)
    for _ in range(2):
        step([ids[:1, :4]])
    return pytorch.seconds_of(step, ids.split(1))


# ---- With everything resident, both sides share a process and alternate


def alternate(laps: Sequence[Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median `seconds` of our lap, and `theirs`."""
    pairs = [[lap() for lap in laps] for _ in range(rounds)]
    seconds, theirs = map(statistics.median, zip(*pairs, strict=True))
    return {"seconds": seconds, "theirs": theirs}


def resident_steps(folder: str, tokens: int, rounds: int, memory: int, scratch: str) -> Any:
    plain = pytorch.load(folder, torch.float32)
    fused = torch.optim.AdamW(plain.parameters(), lr=5e-5, weight_decay=0, fused=True)
    steps = our_stepper(ours(folder, "f32", memory, scratch)), stepper(plain, fused)
    ids = pytorch.step_ids(plain, tokens)
    for step in steps:
        step([ids[:1, :4]])
    return alternate([partial(pytorch.seconds_of, step, [ids]) for step in steps], rounds)


def resident_tokens(folder: str, steps: int, rounds: int, memory: int, scratch: str) -> Any:
    models = ours(folder, "bf16", memory, scratch), pytorch.load(folder, torch.bfloat16)
    return alternate([partial(token_seconds, model, steps) for model in models], rounds)
