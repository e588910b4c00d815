"""Ranks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.support.figure import Figure, size
from bench.support.harness import ROW_TOKENS, Bench, Run
from bench.support.job import job
from bench.support.machine import MIB
from bench.support.shapes import Model

STATE = ("trained weights", "master weights", "moments", "gradients")


def last_step(
    bench: Bench, model: Model, ranks: int, rows: int, length: int, steps: int = 1, **flags: Any
) -> Run:
    """`rows` are those of a step, over all ranks."""
    flags |= {"per_device_train_batch_size": rows // ranks, "save_strategy": "no"}
    data = bench.rows(rows * steps, length, model.shape.vocab_size)
    run = bench.train(model.path, on_ranks=ranks, data=data, max_steps=steps, **flags)
    return run | {"seconds": run["log"][-1]["seconds"]}


def against_a_quarter(what: str, part: int, of: str, whole: int) -> Figure:
    return Figure(what, "", f"a quarter of {of}", 4 * part / whole, at_most=1.1, decimals=3)


@job(smoke={"shape": "toy"}, disk_gb=60)
def ranks_start(bench: Bench, shape: str = "3B", memory_mib: int = 512) -> Iterator[Figure]:
    """One step at stage 3, and the export."""
    model, memory = bench.model(shape), memory_mib * MIB
    run = last_step(bench, model, 4, 4, 32, memory=memory, zero_stage=3)
    what, peak = f"{shape} on 4 ranks in {size(memory)} each", run["peak"]
    yield Figure(
        what, f"largest peak {size(peak)}", "", peak / MIB, at_most=memory_mib, unit=" MiB"
    )
    data = bench.rows(4, 32, model.shape.vocab_size)
    alone = bench.overspill(
        "train", model.path, "--dry-run", data=data, memory=memory, zero_stage=3
    )
    state, whole = (sum(each["state"][name]["bytes"] for name in STATE) for each in (run, alone))
    spilled = max(rank["spill_bytes"] for rank in run["by_rank"])
    yield against_a_quarter("A rank's training state", state, "one process's", whole)
    yield against_a_quarter("All of its spill files", spilled, "one process's state", whole)


@job(
    short={"shape": "tiny", "rows": 2},
    smoke={"shape": "toy", "rows": 2, "length": 16},
    disk_gb=3,
)
def ranks_speed(
    bench: Bench, shape: str = "135M", rows: int = 8, length: int = ROW_TOKENS
) -> Iterator[Figure]:
    """The second step."""
    step = partial(last_step, bench, bench.model(shape), rows=rows, length=length, steps=2)
    stages = {f"stage {n}": partial(step, 2, threads=1, zero_stage=n) for n in (2, 3)}
    runs = bench.take_turns(stages | {"alone": partial(step, 1, threads=2)})
    for stage in stages:
        what = f"{shape}, {rows * length} tokens a step, 2 ranks of one thread, {stage}"
        ratio = runs["alone"]["seconds"] / runs[stage]["seconds"]
        yield Figure(what, "", "1 rank of two", ratio, 0.9)


@job(smoke={"shape": "toy", "rows": 4}, disk_gb=3)
def ranks_traffic(bench: Bench, shape: str = "135M", rows: int = 32) -> Iterator[Figure]:
    """With ample memory, and with the least, which cuts a rank's rows into the most chunks."""
    model, length = bench.model(shape), 64
    plan: dict[str, Any] = {"data": bench.rows(rows, length, model.shape.vocab_size), "ranks": 4}
    for stage, allowed in [(2, 4), (3, 6)]:
        flags: dict[str, Any] = {"zero_stage": stage, "threads": 1}
        flags["per_device_train_batch_size"] = rows // 4
        least = bench.overspill("train", model.path, "--dry-run", **plan | flags)
        sent = {}  # by chunks
        for memory in ("3GiB", least["minimum_memory_bytes"]):
            run = last_step(bench, model, 4, rows, length, memory=memory, **flags)
            chunks = -(-rows // 4 * length // run["chunk_tokens"])
            sent[chunks] = run["last_step_sent_bytes"] / run["parameters"]
        what = (
            f"Bytes a parameter that each of 4 ranks sends in a step of {shape}, at stage {stage}"
        )
        measured = ", ".join(f"{x:.2f} with {n} chunk{'s' * (n > 1)}" for n, x in sent.items())
        yield Figure(what, measured, "", max(sent.values()), at_most=allowed, unit=" bytes")


@job(smoke={"shape": "tiny"}, disk_gb=3)
def tensor_parallel(bench: Bench, shape: str = "1B") -> Iterator[Figure]:
    """Four new tokens for one prompt."""
    model = bench.model(shape)
    run = bench.generate(model, 1, 4, 4, on_ranks=4, tensor_parallel="true")
    read = max(rank["disk_read_bytes"] for rank in run["by_rank"])
    for verb, part in [("reads", read), ("holds", run["state"]["weights"]["bytes"])]:
        what = f"What a rank {verb} of {shape}, under `--tensor-parallel` on 4"
        yield against_a_quarter(what, part, "the weights", model.weight_bytes)
