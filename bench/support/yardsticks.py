"""The machine's own limits: those of its disk, its memory and its cores."""

from functools import partial

from bench.peers.catalog import PYTORCH
from bench.support.figure import Figure
from bench.support.harness import Bench, Cases
from bench.support.machine import THREADS
from bench.support.shapes import Model


def disk_read_rate(bench: Bench, model: Model) -> float:
    """Bytes a second in plain direct reads of the weights."""
    runs = [bench.measure(bench.program("bench/bench_disk"), path) for path in model.weights]
    return model.weight_bytes / sum(float(run["stdout"]) for run in runs)


def disk_copy_rate(bench: Bench, model: Model) -> float:
    """Bytes a second in a plain direct copy of the weights. Each is read and written."""
    copy, seconds = bench.folder / "copy", 0.0
    for path in model.weights:
        seconds += float(bench.measure(bench.program("bench/bench_disk"), path, copy)["stdout"])
        copy.unlink()
    return model.weight_bytes / seconds


def memory_read_rate(bench: Bench) -> float:
    return float(bench.measure(bench.program("bench/bench_memory"), THREADS)["stdout"])


def read_rates(bench: Bench, model: Model) -> Cases:
    return {
        "disk": partial(disk_read_rate, bench, model),
        "memory": partial(memory_read_rate, bench),
    }


def matrix_rate(bench: Bench) -> float:
    """Operations a second on a large product: the better of ours and PyTorch's."""
    ours = bench.measure(bench.program("bench/bench_ops"), THREADS, "bf16", "sustained")
    theirs: float = PYTORCH.run(bench, "matrix_rate")["result"]
    return max(1e9 * float(ours["stdout"].split()[-2]), theirs)


def against_matrix_rate(what: str, ours: float, best: float, at_least: float) -> Figure:
    """Both in operations a second."""
    against = f"the matrix rate: {best / 1e9:.0f} GFLOP/s"
    return Figure(what, f"{ours / 1e9:.0f} GFLOP/s", against, ours / best, at_least)
