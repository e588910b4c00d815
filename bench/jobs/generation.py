"""Generation."""

import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.peers.catalog import LLAMA, PYTORCH
from bench.support import shapes
from bench.support.figure import Figure, against_peer, budget_curve, rate, size
from bench.support.harness import Bench, Cases, Run
from bench.support.job import GPT2, download, job
from bench.support.machine import MIB, ample_memory
from bench.support.shapes import Model
from bench.support.yardsticks import disk_read_rate, matrix_rate, memory_read_rate

Passes = list[tuple[int, int, int]]  # for a peer: rows, their length, and how many passes


def cached_bytes(bench: Bench, *paths: object) -> int:
    run = bench.measure("fincore", "--bytes", "--noheadings", "-o", "RES", *paths)
    return sum(map(int, run["stdout"].split()))


def run_llama(bench: Bench, model: Model, passes: Passes, in_memory: bool) -> Run:
    path = bench.folder / "model.gguf"
    LLAMA.run(bench, "bench.peers.gguf_files:write_random", path, model.shape)
    run = LLAMA.run(bench, "generate", path, passes, in_memory)
    return run if in_memory else run | {"cached": cached_bytes(bench, path)}


def streamed_bytes(model: Model, memory_bytes: int) -> int:
    """What a pass has to read, were the whole budget to hold weights."""
    return max(2 * model.shape.multiplied - memory_bytes, 1)


@job(
    short={"length": 128, "steps": (8, 4, 2)},
    smoke={"shape": "toy", "length": 16, "steps": (2, 2, 2)},
    disk_gb=5,
    peers=[LLAMA, PYTORCH],
)
def generate_1b(
    bench: Bench, shape: str = "1B", length: int = 512, steps: tuple[int, ...] = (32, 16, 6)
) -> Iterator[Figure]:
    """Our prompt is the whole command, loading included. A peer's is the pass alone, on a loaded
    model."""
    model, memory = bench.model(shape), ample_memory()
    ours = {
        f"a prompt of {length} tokens": partial(bench.generate, model, 1, length, 1, memory=memory)
    }
    passes = [(1, length, 1)]
    for batch, count in zip((1, 8, 32), steps, strict=True):
        ours[f"decoding at batch {batch}"] = partial(
            bench.decode_step, model, batch, count, memory=memory
        )
        passes.append((batch, 1, count))
    runs = bench.take_turns(ours, {"memory": partial(memory_read_rate, bench)})
    transformers = PYTORCH.run(bench, "generate", model.path, passes)
    peers = {"llama.cpp": run_llama(bench, model, passes, True), "transformers": transformers}
    for index, (name, (rows, tokens, _)) in enumerate(zip(ours, passes, strict=True)):
        what, target = f"{shape} in memory, {name}", 1 if rows == 1 else 1.3
        for peer, run in peers.items():
            theirs = run | {"seconds": run["result"][index]}
            figure = against_peer(what, rows * tokens, runs[name]["seconds"], peer, theirs, target)
            yield figure._replace(headline=peer == "llama.cpp" and tokens == 1)
    read = 2 * model.shape.multiplied / runs["decoding at batch 1"]["seconds"]
    against = f"the memory's read rate: {runs['memory'] / 1e9:.1f} GB/s"
    what = f"{shape} in memory, decoding at batch 1"
    yield Figure(what, f"{read / 1e9:.1f} GB/s", against, read / runs["memory"], 0.9)


@job(short={}, smoke={"shape": "toy"}, disk_gb=3)
def first_token(bench: Bench, shape: str = "1B") -> Iterator[Figure]:
    """The whole command, less its time in decoding. The best of five runs in a row stands for pages
    that no hypervisor has taken back."""
    model = bench.model(shape)

    def start(tokens: int) -> Run:
        run = bench.generate(model, 1, 8, tokens, memory=ample_memory())
        return {"seconds": run["wall"] - run["decode_seconds"]}

    def best_start(tokens: int) -> Run:
        return {"seconds": min(start(tokens)["seconds"] for _ in range(5))}

    ours = {"the only token": partial(start, 1), "the first of several": partial(start, 4)}
    ours["the first of several, at best"] = partial(best_start, 4)
    runs = bench.take_turns(ours, {"disk": partial(disk_read_rate, bench, model)})
    read = model.weight_bytes / runs["disk"]
    for name in ours:
        what, seconds = f"{shape}, cold cache, start to {name}", runs[name]["seconds"]
        against = f"one direct read: {read:.2f} s"
        yield Figure(what, f"{seconds:.2f} s", against, seconds / read, at_most=1.2)


@job(
    short={"budgets_mib": (128, 1536)},
    smoke={"shape": "toy", "budgets_mib": (48, 64)},
    disk_gb=3,
)
def generate_budgets(
    bench: Bench,
    shape: str = "1B",
    budgets_mib: tuple[int, ...] = (128, 512, 1024, 1536, 2048, 3072),
) -> Iterator[Figure]:
    """Three steps at each budget of the chart's curve."""
    step = partial(bench.decode_step, bench.model(shape), 1, 3)
    runs = bench.take_turns({f"in {n} MiB": partial(step, memory=n * MIB) for n in budgets_mib})
    by_budget = dict(zip(budgets_mib, runs.values(), strict=True))
    yield budget_curve(f"{shape}, decoding at batch 1, by budget", 1, by_budget)


@job(smoke={"shape": "toy"}, disk_gb=5, peers=[PYTORCH])
def bin_format(bench: Bench, shape: str = "1B", memory_mib: int = 256) -> Iterator[Figure]:
    """Four steps of decoding from a `pytorch_model.bin`, and from the same weights in
    safetensors."""
    model = bench.model(shape)
    pickled = Model(bench.folder / "pickled", model.shape)
    pickled.path.mkdir()
    shutil.copy(model.path / "config.json", pickled.path)
    PYTORCH.run(bench, "save_as_bin", model.weights, pickled.path / "pytorch_model.bin")
    shapes.drop_from_page_cache(pickled.path / "pytorch_model.bin", *model.weights)
    step = partial(bench.decode_step, prompts=1, steps=4, memory=memory_mib * MIB)
    runs = bench.take_turns({"bin": partial(step, pickled), "plain": partial(step, model)})
    seconds, plain = runs["bin"]["seconds"], runs["plain"]["seconds"]
    what = f"{shape} from `.bin` in {memory_mib} MiB"
    yield Figure(what, f"{seconds:.2f} s a step", "safetensors", plain / seconds, 0.95)


@job(short={"tokens": 8}, smoke={"tokens": 3}, downloads=[GPT2])
def drafts(bench: Bench, tokens: int = 40) -> Iterator[Figure]:
    """The real model, streamed, on a text that a penalty keeps from repeating itself. The default,
    prompt lookup, finds nothing to draft in it, so its row shows what looking costs."""
    flags: dict[str, Any] = {
        "prompt": "The history of the printing press begins in the fifteenth century, when",
        "max_new_tokens": tokens,
        "repetition_penalty": 1.3,
        "memory": "166MB",
    }
    folder = download(GPT2)

    def token(*words: str) -> Run:
        run = bench.overspill("generate", folder, *words, **flags)
        return {"seconds": run["decode_seconds"] / run["decode_tokens"]}

    own, default = "`--draft self`", "prompt lookup"
    runs = bench.take_turns(
        {
            "plain": partial(token, "--draft=none"),
            own: partial(token, "--draft=self"),
            default: token,
        }
    )
    for name, target, decimals in [(own, 2, 1), (default, 0.95, 2)]:
        what, seconds = f"GPT-2 in a third of its size, {name}", runs[name]["seconds"]
        ratio = runs["plain"]["seconds"] / seconds
        yield Figure(what, rate(1, seconds), "plain decoding", ratio, target, decimals=decimals)


@job(
    short={"shape": "135M", "memory_mib": 48, "steps": 12},
    smoke={"shape": "toy", "steps": 2},
    disk_gb=25,
)
def quantize(
    bench: Bench, shape: str = "7B", memory_mib: int = 1024, steps: int = 4
) -> Iterator[Figure]:
    """Decoding one prompt, after the conversion. [Quantization](quantization.md#what-it-costs) has
    the cost in perplexity."""
    step = partial(bench.decode_step, bench.model(shape), 1, steps, memory=memory_mib * MIB)
    kinds = {"bf16": "none", "int8": "int8", "int4": "int4"}
    runs = bench.take_turns({name: partial(step, quantize=kind) for name, kind in kinds.items()})
    for kind, target in [("int8", 1.8), ("int4", 3.2)]:
        what, seconds = f"{shape} in {size(memory_mib * MIB)}, {kind}", runs[kind]["seconds"]
        ratio = runs["bf16"]["seconds"] / seconds
        yield Figure(what, f"{seconds:.2g} s a step", "bf16", ratio, target, decimals=1)


def batch_and_forecast(
    bench: Bench, shape: str, memory_mib: int, prompts: int, tokens: int, target: float
) -> tuple[Figure, float]:
    """Also by what percentage a dry run's forecast is off."""
    bench.delete_models()
    model, memory = bench.model(shape), memory_mib * MIB
    generate = partial(bench.generate, model, prompts, 1, tokens, memory=memory)
    beside: Cases = {
        "forecast": lambda: generate(dry_run="true")["predicted_tokens_per_second"],
        "disk": partial(disk_read_rate, bench, model),
        "cores": partial(matrix_rate, bench),
    }
    runs = bench.take_turns({f"{prompts} prompts": generate}, beside, repeats=1)
    run, disk = runs[f"{prompts} prompts"], runs["disk"]
    ours = run["decode_tokens"] / run["decode_seconds"]
    bound, against = min(
        (
            prompts * disk / streamed_bytes(model, memory),
            f"the disk's bound at {disk / 1e9:.2g} GB/s",
        ),
        (runs["cores"] / (2 * model.shape.multiplied), "the cores' bound"),
    )
    what = f"{shape} in {size(memory)}, {prompts} prompts"
    error = 100 * abs(runs["forecast"] / ours - 1)
    return Figure(what, rate(ours, 1), against, ours / bound, target), error


@job(smoke={"cases": [("toy", 64, 8, 2, 0.9)]}, disk_gb=27, peers=[PYTORCH])
def batches(
    bench: Bench,
    cases: tuple[tuple[str, int, int, int, float], ...] = (
        ("7B", 6144, 8, 200, 0.92),  # shape, budget in MiB, prompts, new tokens, target
        ("13B", 2048, 256, 2, 0.8),
    ),
) -> Iterator[Figure]:
    """Against the lower of two bounds: the disk's, and two operations a parameter a token at the
    matrix rate. Each of the 8 prompts gets 200 new tokens, and each of the 256 gets two. One run
    each."""
    errors = []
    for case in cases:
        figure, error = batch_and_forecast(bench, *case)
        errors.append(error)
        yield figure
    what, worst = "`--dry-run`'s forecast of a batch's speed", max(errors)
    yield Figure(what, f"off by up to {worst:.0f}%", "", worst, at_most=25, unit="%")


@job(smoke={"shape": "toy"}, disk_gb=27, peers=[LLAMA, PYTORCH])
def generate_13b(bench: Bench, shape: str = "13B", memory_mib: int = 512) -> Iterator[Figure]:
    """Two steps under the small budget. Then one run each with all memory, in which accelerate
    keeps three quarters of it in bf16, and maps the rest from files of 10 GB."""
    model, memory = bench.model(shape), memory_mib * MIB
    prompts = {"1 prompt": 1, "8 prompts": 8}
    step = partial(bench.decode_step, model)
    runs = bench.take_turns(
        {name: partial(step, count, 2, memory=memory) for name, count in prompts.items()},
        {"disk": partial(disk_read_rate, bench, model)},
        repeats=2,
    )
    bound = streamed_bytes(model, memory) / runs["disk"]
    against = f"the disk's bound at {runs['disk'] / 1e9:.2f} GB/s: {bound:.2f} s"
    for name in prompts:
        what, seconds = f"{shape} in {size(memory)}, {name}", runs[name]["seconds"]
        yield Figure(what, f"{seconds:.2f} s a step", against, bound / seconds, 0.95, headline=True)

    memory = ample_memory()
    ours = [step(count, 4, memory=memory)["seconds"] for count in prompts.values()]
    passes = [(count, 1, 2) for count in prompts.values()]
    accelerate = PYTORCH.run(bench, "generate_offloaded", model.path, passes, bench.folder)
    accelerate["cached"] = cached_bytes(bench, *model.weights)
    bench.delete_models()  # to make room for the GGUF file
    peers = {"accelerate": accelerate, "llama.cpp": run_llama(bench, model, passes, False)}
    for index, (name, count) in enumerate(prompts.items()):
        for peer, run in peers.items():
            theirs = run | {"seconds": run["result"][index]}
            what = f"{shape} in {size(memory)}, {name}"
            yield against_peer(what, count, ours[index], peer, theirs, 3)._replace(
                headline=count == 1
            )
