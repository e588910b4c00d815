"""The side of PyTorch, transformers and accelerate."""

import itertools
import math
import resource
import statistics
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import safetensors.torch
import torch

from bench.peers import optimizers
from bench.support.harness import ROW_TOKENS
from bench.support.machine import HAS_BF16, THREADS, ample_memory

Passes = list[tuple[int, int, int]]  # rows, their length, and how many passes
FASTER_TYPE = "bf16" if HAS_BF16 else "f32"
EXPERT_WAYS = ["eager", "grouped_mm"]

torch.set_num_threads(THREADS)


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def noise(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns).to(optimizers.TYPES[FASTER_TYPE])


def matrix_rate() -> float:
    x, weight = noise(1024, 4096), noise(4096, 4096)
    laps = [seconds_of(torch.nn.functional.linear, x, weight) for _ in range(9)]
    return 2 * 1024 * 4096**2 / statistics.median(laps)


def product_rates(sizes: list[str]) -> dict[str, Any]:
    """The best lap of each product, named and timed as in support/ops.c."""
    gflops = {}
    for size in sizes:
        tokens, outputs, inputs = map(int, size.split("x"))
        w, x, dy = noise(outputs, inputs), noise(tokens, inputs), noise(tokens, outputs)
        products = {"forward": (x, w.T), "input-gradient": (dy, w), "weight-gradient": (dy.T, x)}
        for name, (a, b) in products.items():
            multiply = partial(torch.mm, a, b, out=a @ b)
            laps: list[float] = []
            while len(laps) < 3 or sum(laps) < 0.3:
                laps.append(seconds_of(multiply))
            gflops[f"{name} {size}"] = 2e-9 * tokens * outputs * inputs / min(laps)
    return {"type": FASTER_TYPE, "gflops": gflops}


def load(folder: str, dtype: torch.dtype, **settings: Any) -> Any:
    import transformers  # matrix_rate is spared its seconds

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **settings)


@torch.inference_mode()
def pass_times(model: Any, ids: torch.Tensor, passes: int) -> list[float]:
    """The seconds of each pass of continuing these rows greedily."""
    cache, times = None, []
    for _ in range(passes):
        start = time.perf_counter()
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        times.append(time.perf_counter() - start)
    return times


def pass_seconds(model: Any, rows: int, length: int, passes: int) -> float:
    ids = torch.randint(3, model.config.vocab_size, (rows, length))
    return statistics.median(pass_times(model, ids, passes))


def continue_rows(folder: str, batches: list[list[list[int]]]) -> list[float]:
    """For each batch of prompts, the seconds of their pass and then of a step of decoding, each in
    the fastest type and way of running experts. Without instructions for it, bf16 only decodes,
    after the prompts' first tokens."""
    by_way = []
    for dtype, experts in itertools.product([torch.bfloat16, torch.float32], EXPERT_WAYS):
        model = load(folder, dtype, experts_implementation=experts)
        pass_seconds(model, 1, 32, 1)
        whole, seconds = dtype == torch.float32 or HAS_BF16, []
        for ids in map(torch.tensor, batches):
            first, *steps = pass_times(model, ids if whole else ids[:, :16], 6)
            seconds += [first if whole else math.inf, statistics.median(steps)]
        by_way.append(seconds)
        del model
    return list(map(min, *by_way))


def generate(folder: str, cases: Passes) -> list[float]:
    """The seconds of a pass, for each case of rows, their length and passes, in the faster type.
    Without instructions for it, bf16 is tried only on a few tokens."""
    best = [float("inf")] * len(cases)
    for dtype in [torch.bfloat16, torch.float32]:
        model = load(folder, dtype)
        pass_seconds(model, 1, 1, 1)
        for index, (rows, length, passes) in enumerate(cases):
            if dtype == torch.float32 or HAS_BF16 or rows * length <= 32:
                best[index] = min(best[index], pass_seconds(model, rows, length, min(passes, 3)))
        del model
    return best


def generate_offloaded(folder: str, cases: Passes, scratch: str) -> list[float]:
    """accelerate keeps what fits in RAM, and maps the rest from the model's file."""
    limit = {"cpu": ample_memory() * 4 // 5}
    model = load(
        folder, torch.bfloat16, device_map="auto", max_memory=limit, offload_folder=scratch
    )
    pass_seconds(model, 1, 1, 1)
    return [pass_seconds(model, *case) for case in cases]


def step_ids(model: Any, tokens: int) -> torch.Tensor:
    rows = -(-tokens // ROW_TOKENS)
    return torch.randint(model.config.vocab_size, (rows, tokens // rows))


def train(
    folder: str, tokens: int, lora_rank: int = 0, experts: str | None = None
) -> dict[str, float]:
    """The seconds of a step with fused AdamW: the faster of a row at a time and all at once. Also
    the peak memory of the former, which is the lower."""
    model = load(folder, torch.float32, experts_implementation=experts).train()
    if lora_rank:
        import peft

        targets = [f"{x}_proj" for x in "qkvo"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules=targets))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)

    def step(parts: Sequence[torch.Tensor]) -> None:
        for ids in parts:
            with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
                loss = model(ids, labels=ids, use_cache=False).loss
            (loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    ids = step_ids(model, tokens)
    step([ids[:1]])
    by_rows = seconds_of(step, ids.split(1))
    least_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": min(by_rows, seconds_of(step, [ids])), "least_peak": least_peak}


def train_mixture(folder: str, tokens: int, lora_rank: int) -> float:
    return min(train(folder, tokens, lora_rank, experts)["seconds"] for experts in EXPERT_WAYS)


def adamw_step(shape: str, kind: str, steps: int) -> float:
    return optimizers.their_step(partial(torch.optim.AdamW, fused=True), shape, kind, steps)


def save_as_bin(sources: list[str], target: str) -> None:
    torch.save(dict(ChainMap(*map(safetensors.torch.load_file, sources))), target)
