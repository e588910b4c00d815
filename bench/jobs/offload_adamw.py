"""OffloadAdamW."""

import os
from collections.abc import Iterator
from functools import partial

from bench.peers.catalog import DEEPSPEED_OPS, PYTORCH, Peer
from bench.support import shapes
from bench.support.figure import Figure, size
from bench.support.harness import Bench, Run
from bench.support.job import job
from bench.support.machine import GIB, MIB

STATE_BYTES = 16  # more than enough for a parameter


def our_step(bench: Bench, shape: str, kind: str, steps: int, memory: int) -> Run:
    function = "bench.peers.optimizers:our_step"
    return dict(bench.python(function, shape, kind, steps, memory, bench.folder)["result"])


@job(
    short={"kinds": ("bf16",)},
    smoke={"shape": "toy", "steps": 1},
    peers=[PYTORCH, DEEPSPEED_OPS],
)
def adamw_in_ram(
    bench: Bench, shape: str = "135M", kinds: tuple[str, ...] = ("f32", "bf16"), steps: int = 7
) -> Iterator[Figure]:
    """The median of seven steps, after the one that makes the state. In bf16 the peers step f32
    master weights, and their time includes copying gradients to those and weights back."""
    memory = STATE_BYTES * shapes.SHAPES[shape].parameters + 64 * MIB
    peers = {"PyTorch's fused AdamW": PYTORCH, "DeepSpeed's CPU Adam": DEEPSPEED_OPS}

    def their_seconds(peer: Peer, kind: str) -> float:
        return float(peer.run(bench, "adamw_step", shape, kind, steps)["result"])

    for kind in kinds:
        runs = bench.take_turns(
            {kind: partial(our_step, bench, shape, kind, steps, memory)},
            {name: partial(their_seconds, peer, kind) for name, peer in peers.items()},
        )
        what, seconds = f"OffloadAdamW on {shape} in {kind}, state in RAM", runs[kind]["seconds"]
        for name in peers:
            yield Figure(what, f"{1e3 * seconds:.0f} ms a step", name, runs[name] / seconds, 1)


@job(smoke={"shape": "tiny", "memory_mib": 32}, disk_gb=20)
def adamw_on_disk(bench: Bench, shape: str = "1B", memory_mib: int = 256) -> Iterator[Figure]:
    """A step after the one that makes the state, against reading and writing a file of 4 GiB in
    place."""
    plain, block = bench.folder / "plain", os.urandom(4 * MIB)  # a disk may take zeros faster
    with plain.open("wb") as file:
        for _ in range(0, min(4 * GIB, STATE_BYTES * shapes.SHAPES[shape].parameters), len(block)):
            file.write(block)
    shapes.drop_from_page_cache(plain)

    def rewrite_rate() -> float:
        run = bench.measure(bench.program("bench/bench_disk"), plain, plain)
        return 2 * plain.stat().st_size / float(run["stdout"])

    ours = {"on disk": partial(our_step, bench, shape, "bf16", 1, memory_mib * MIB)}
    runs = bench.take_turns(ours, {"disk": rewrite_rate})
    moved, seconds, added = (runs["on disk"][key] for key in ("moved", "seconds", "added"))
    what = f"OffloadAdamW on {shape} in bf16, in {memory_mib} MiB"
    against = f"a plain direct rewrite: {runs['disk'] / 1e9:.1f} GB/s"
    measured = f"{moved / 1e9:.1f} GB moved in {seconds:.1f} s"
    yield Figure(what, measured, against, moved / seconds / runs["disk"], 0.85)
    yield Figure(what, f"{size(added)} added", "", added / MIB, at_most=memory_mib, unit=" MiB")
