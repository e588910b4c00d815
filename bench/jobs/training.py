"""Training."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

from bench.peers.catalog import DEEPSPEED, DEEPSPEED_OPS, PYTORCH
from bench.support import shapes
from bench.support.figure import Figure, against_peer, budget_curve, either, rate, size
from bench.support.harness import ROW_TOKENS, Bench, Cases, Run
from bench.support.job import GPT2, download, job
from bench.support.machine import GIB, MIB, ample_memory
from bench.support.shapes import Model
from bench.support.texts import english, write_texts
from bench.support.yardsticks import (
    against_matrix_rate,
    disk_copy_rate,
    disk_read_rate,
    matrix_rate,
)

STATE_BYTES_MOVED = 30  # for each parameter in a step, with all of its state on disk


def run_deepspeed(bench: Bench, model: Model, tokens: int, on_nvme: bool) -> Run:
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        peer = DEEPSPEED_OPS if on_nvme else DEEPSPEED
        run = peer.run(bench, "train", model.path, tokens, scratch, on_nvme)
    return run | {"seconds": run["result"]}


def flops(model: Model, tokens: int, seconds: float) -> float:
    return 6 * model.shape.parameters * tokens / seconds


def balanced_step_tokens(bench: Bench, model: Model) -> int:
    """As many as take three times as long to compute as their state takes to move."""
    moving_seconds = STATE_BYTES_MOVED / (2 * disk_copy_rate(bench, model))  # for a parameter
    sparsity = model.shape.parameters / model.shape.multiplied if model.shape.experts else 1
    tokens = 3 * moving_seconds * 0.8 * matrix_rate(bench) / 6 * sparsity
    return max(round(tokens / ROW_TOKENS), 1) * ROW_TOKENS


def fourth_step(bench: Bench, model: Model, tokens: int, **flags: object) -> Run:
    """With ample memory."""
    run = bench.train_step(model, tokens, 4, memory=ample_memory(), **flags)
    return {"seconds": run["log"][3]["seconds"]}


def tight_and_ample(step: Callable[..., Run], memory: int) -> Cases:
    return {"tight": partial(step, memory=memory), "ample": lambda: step(memory=ample_memory())}


def against_ample_memory(what: str, tokens: int, runs: Run, at_least: float) -> Figure:
    """`runs` are those of `tight_and_ample`."""
    tight, ample = runs["tight"], runs["ample"]
    against = f"ourselves in {size(ample['peak'])}: {rate(tokens, ample['seconds'])}"
    ratio = ample["seconds"] / tight["seconds"]
    return Figure(what, rate(tokens, tight["seconds"]), against, ratio, at_least)


def state_moved(what: str, model: Model, run: Run) -> Figure:
    moved = run["last_step_state_bytes"] / model.shape.parameters
    measured = f"{moved:.1f} bytes of state a parameter"
    return Figure(what, measured, str(STATE_BYTES_MOVED), moved / STATE_BYTES_MOVED, at_most=1)


@job(short={"tokens": 256}, smoke={"shape": "toy", "tokens": 16}, peers=[PYTORCH, DEEPSPEED])
def train_135m(bench: Bench, shape: str = "135M", tokens: int = 2048) -> Iterator[Figure]:
    """One run each. With ample memory ours is the fourth step, since the third also waits for the
    kernel to clear its pages. The target is set by the faster peer."""
    model = bench.model(shape)
    ours = {"in memory": partial(fourth_step, bench, model, tokens)}
    runs = bench.take_turns(ours, {"cores": partial(matrix_rate, bench)}, repeats=1)
    what = f"Fine-tune {shape} in memory, {tokens} tokens a step"
    seconds = runs["in memory"]["seconds"]
    pytorch = PYTORCH.run(bench, "train", model.path, tokens)
    pytorch |= pytorch["result"]
    peers = {"PyTorch": pytorch, "DeepSpeed stage 1": run_deepspeed(bench, model, tokens, False)}
    faster, slower = sorted(
        (against_peer(what, tokens, seconds, name, run, 1.3) for name, run in peers.items()),
        key=lambda figure: figure.value,
    )
    cores = against_matrix_rate(what, flops(model, tokens, seconds), runs["cores"], 0.8)
    yield from either(faster._replace(headline=True), cores)
    yield slower._replace(at_least=None)

    half = pytorch["least_peak"] // 2
    what = f"Fine-tune {shape} in {size(half)}, half of PyTorch's least"
    seconds = bench.train_step(model, tokens, memory=half)["seconds"]
    yield against_peer(what, tokens, seconds, "PyTorch", pytorch, 1)._replace(headline=True)


@job(
    short={"budgets_mib": (128, 1024), "steps": 3},
    smoke={"shape": "toy", "tokens": 16, "budgets_mib": (48, 64), "steps": 3},
    disk_gb=3,
)
def train_budgets(
    bench: Bench,
    shape: str = "135M",
    tokens: int = 128,
    budgets_mib: tuple[int, ...] = (128, 512, 1024, 1536, 2560),
    steps: int = 5,
) -> Iterator[Figure]:
    """The median of the third to the fifth step, at each budget of the chart's curve."""
    step = partial(bench.train_step, bench.model(shape), tokens, steps)
    ours = {f"in {n} MiB": partial(step, memory=n * MIB) for n in budgets_mib}
    by_budget = dict(zip(budgets_mib, bench.take_turns(ours, repeats=2).values(), strict=True))
    yield budget_curve(f"Fine-tune {shape}, {tokens} tokens a step, by budget", tokens, by_budget)


@job(smoke={"shape": "toy", "tokens": 16}, disk_gb=35, peers=[PYTORCH, DEEPSPEED_OPS])
def train_1b(
    bench: Bench, shape: str = "1B", memory_mib: int = 1024, tokens: int = 0
) -> Iterator[Figure]:
    """A step has as many tokens as take three times as long, at 80% of the matrix rate, as a plain
    copy of its state."""
    model, memory = bench.model(shape), memory_mib * MIB
    tokens = tokens or balanced_step_tokens(bench, model)
    step = partial(bench.train_step, model, tokens)
    runs = bench.take_turns(tight_and_ample(step, memory), {"cores": partial(matrix_rate, bench)})
    what = f"Fine-tune {shape} in {size(memory)}, {tokens} tokens a step"
    yield against_ample_memory(what, tokens, runs, 0.9)
    yield state_moved(what, model, runs["tight"])
    seconds, theirs = runs["tight"]["seconds"], run_deepspeed(bench, model, tokens, True)
    peer = against_peer(what, tokens, seconds, "DeepSpeed stage 3 on NVMe", theirs, 2)
    cores = against_matrix_rate(what, flops(model, tokens, seconds), runs["cores"], 0.8)
    yield from either(peer._replace(headline=True), cores)


@job(smoke={"shape": "toy"}, disk_gb=16)
def moments_8bit(bench: Bench, shape: str = "1B", memory_mib: int = 1024) -> Iterator[Figure]:
    """What the third step reads and writes."""
    model, memory = bench.model(shape), memory_mib * MIB
    run = bench.train_step(model, 8, memory=memory, optim="adamw_8bit")
    moved = run["last_step_state_bytes"] / model.shape.parameters
    what = f"{shape} in {size(memory)} with `--optim adamw_8bit`, 8 tokens a step"
    measured = f"{moved:.1f} bytes of state a parameter"
    yield Figure(what, measured, "", moved, at_most=18, unit=" bytes")


@job(
    short={"shape": "135M", "memory_mib": 256},
    smoke={"shape": "toy"},
    disk_gb=40,
)
def checkpoint(bench: Bench, shape: str = "1B", memory_mib: int = 1024) -> Iterator[Figure]:
    """After one step, with most of the state on disk."""
    model, memory = bench.model(shape), memory_mib * MIB

    def save() -> Run:
        data = bench.rows(2, 8, model.shape.vocab_size)
        flags = {"max_steps": 1, "save_steps": 1, "per_device_train_batch_size": 1}
        run = bench.train(model.path, data=data, memory=memory, **flags)
        saved = sum(file.stat().st_size for file in bench.tuned.glob("checkpoint-*/*"))
        return {"seconds": run["last_checkpoint_seconds"], "bytes": saved}

    runs = bench.take_turns({"saving": save}, {"copy": partial(disk_copy_rate, bench, model)})
    saved, seconds = runs["saving"]["bytes"], runs["saving"]["seconds"]
    what = f"Saving a {shape} checkpoint in {size(memory)}"
    measured = f"{saved / 1e9:.1f} GB in {seconds:.0f} s"
    yield Figure(what, measured, "a plain direct copy", saved / seconds / runs["copy"], 0.7)


@job(smoke={"shape": "toy", "tokens": 16}, disk_gb=15, peers=[PYTORCH])
def train_3b(
    bench: Bench, shape: str = "3B", memory_mib: int = 2048, tokens: int = 0
) -> Iterator[Figure]:
    """One run, with the tokens a step chosen as in `train-1b`. With less than 60 GB of free disk,
    the model gets fewer layers."""
    bench.delete_models()
    room = (bench.free_disk_bytes() - 2 * GIB) / 18  # the model, 14 bytes of state, and the export
    layers = shapes.SHAPES[shape].num_hidden_layers
    while layers > 1 and shapes.changed(shape, num_hidden_layers=layers).parameters > room:
        layers -= 1
    model, memory = bench.model(shape, num_hidden_layers=layers), memory_mib * MIB
    tokens = tokens or balanced_step_tokens(bench, model)
    ours = {"tight": partial(bench.train_step, model, tokens, memory=memory)}
    runs = bench.take_turns(ours, {"cores": partial(matrix_rate, bench)}, repeats=1)
    name = f"{model.shape.parameters / 1e9:.1f}B"
    what = f"Fine-tune {name} in {size(memory)}, {tokens} tokens a step"
    achieved = flops(model, tokens, runs["tight"]["seconds"])
    yield against_matrix_rate(what, achieved, runs["cores"], 0.7)


@job(
    short={"shape": "135M", "memory_mib": 128, "tokens": 96},
    smoke={"shape": "toy", "tokens": 0},
    disk_gb=16,
)
def lora(
    bench: Bench, shape: str = "7B", memory_mib: int = 1024, tokens: int = 96
) -> Iterator[Figure]:
    """Rank 16. The target is for a step that reads for half as long as it computes; on another
    machine, `--set tokens=0` finds that step."""
    model, memory = bench.model(shape), memory_mib * MIB
    step = partial(bench.train_step, model, lora_rank=16)
    if not tokens:
        token_seconds = step(64, memory=ample_memory())["seconds"] / 64
        reading_seconds = 2 * model.weight_bytes / disk_read_rate(bench, model)  # there and back
        tokens = max(8, round(2 * reading_seconds / token_seconds))
    runs = bench.take_turns(tight_and_ample(partial(step, tokens), memory))
    what = f"LoRA on {shape} in {size(memory)}, {tokens} tokens a step"
    yield against_ample_memory(what, tokens, runs, 0.9)


@job(smoke={"rows": 1}, disk_gb=3, downloads=[GPT2])
def moments_loss(bench: Bench, rows: int = 200) -> Iterator[Figure]:
    """An epoch of the real GPT-2 on paragraphs of Python's reference, with 8-bit moments and with
    AdamW's, and then the loss on other paragraphs."""
    folder, texts = download(GPT2), english()
    seen = write_texts(bench.folder / "seen.jsonl", texts[::2][:rows])
    unseen = write_texts(bench.folder / "unseen.jsonl", texts[1::2][: max(rows // 4, 1)])

    def loss_after(optim: str) -> float:
        bench.train(folder, data=seen, optim=optim, num_train_epochs=1)
        run = bench.overspill("eval", bench.tuned, data=unseen)
        return float(json.loads(run["stdout"])["loss"])

    ours, exact = loss_after("adamw_8bit"), loss_after("adamw_torch")
    gap = 100 * abs(ours / exact - 1)
    what, measured = "GPT-2's loss after `--optim adamw_8bit`", f"{ours:.4f}, {gap:.2f}% apart"
    yield Figure(what, measured, f"AdamW: {exact:.4f}", gap, at_most=1, unit="%")
