"""Many cores."""

import shutil
from collections.abc import Iterator
from functools import partial

from bench.support import cores, shapes
from bench.support.figure import Figure
from bench.support.harness import Bench, Run, Skipped
from bench.support.job import job
from bench.support.machine import THREADS, ample_memory

TARGETS = {16: 0.8, 64: 0.6}
SMOKE = {"sizes": ("toy",), "tokens": 16}


def each_case(
    bench: Bench, sizes: tuple[str, ...], tokens: int
) -> Iterator[tuple[str, partial[Run]]]:
    """Its name, and what times it, given `replayed` and `threads`."""
    if THREADS < 2:
        raise Skipped("it takes two cores to measure a barrier")
    for size in sizes:
        model = shapes.write_model(bench.folder / "layers", cores.LAYERS[size])
        for name, case in cores.CASES.items():
            timed = partial(cores.time_pass, bench, model, case, tokens, memory=ample_memory())
            yield f"{size}, {name}", timed
        shutil.rmtree(model.path)


def duration(run: Run) -> str:
    return f"{run['seconds']:.3g} s" if run["seconds"] >= 1 else f"{run['seconds'] * 1e3:.3g} ms"


def efficiencies(bench: Bench, sizes: tuple[str, ...], tokens: int) -> Iterator[Figure]:
    for what, timed in each_case(bench, sizes, tokens):
        one = timed(replayed=False, threads=1)
        for count, target in TARGETS.items():
            many = timed(replayed=True, threads=count)
            measured = f"{duration(many)}, {many['serial'] / many['seconds']:.0%} serial"
            efficiency = one["seconds"] / many["seconds"] / count
            against = f"one core: {duration(one)}"
            yield Figure(f"{what}, {count} cores", measured, against, efficiency, target)


@job(smoke=SMOKE, disk_gb=4)
def cores_dense(
    bench: Bench, sizes: tuple[str, ...] = ("7B", "70B"), tokens: int = 512
) -> Iterator[Figure]:
    """The ratio is the efficiency: one real core's time, over that of so many simulated ones and
    their number. The models are resident, with two layers of 7B or one of 70B, and a vocabulary cut
    to match. A prompt has 512 tokens, which also precede decoding at batch 1; at batch 32, each row
    has 32. A step has 1024. "Serial" is the share of the time in which the pool has no job."""
    return efficiencies(bench, sizes, tokens)


@job(smoke=SMOKE, disk_gb=4)
def cores_mixture(
    bench: Bench, sizes: tuple[str, ...] = ("30B mixture",), tokens: int = 512
) -> Iterator[Figure]:
    """The same, on two layers of Qwen3-30B-A3B's shape. Waits for an expert's first read are left
    out."""
    return efficiencies(bench, sizes, tokens)


@job(smoke=SMOKE, disk_gb=4)
def replay_check(
    bench: Bench, sizes: tuple[str, ...] = ("7B", "30B mixture"), tokens: int = 128
) -> Iterator[Figure]:
    """The same cases with a quarter of the tokens, on two simulated cores and two real ones. On
    one core, the replay is the real run."""
    for what, timed in each_case(bench, sizes, tokens):
        replay, real = (timed(replayed=replayed, threads=2) for replayed in (True, False))
        ratio = real["seconds"] / replay["seconds"]
        yield Figure(f"{what}, replayed on 2", duration(replay), f"real: {duration(real)}", ratio)
