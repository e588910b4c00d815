"""Products, text and the Python package."""

import itertools
import json
import random
import sys
import sysconfig
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from bench.peers.catalog import PYTORCH
from bench.support.figure import Figure, size
from bench.support.harness import Bench, Failed, Run
from bench.support.job import GPT2, download, job
from bench.support.machine import THREADS
from bench.support.texts import english, write_texts

ROW_CHARACTERS = 1000  # so that no row is cut at GPT-2's context
BATCH_ROWS = 1000
# Tokens, outputs and inputs, as support/ops.c names its cases.
PRODUCTS = ("512x1536x576", "512x576x1536", "512x8192x2048", "512x4096x4096", "512x2048x11008")


@job(short={"sizes": PRODUCTS[:1]}, smoke={"sizes": PRODUCTS[:1]}, peers=[PYTORCH])
def products(bench: Bench, sizes: tuple[str, ...] = PRODUCTS) -> Iterator[Figure]:
    """The forward product and both backward ones, on five shapes of weight. We get a bf16 weight
    tile by tile, as a pass does, and PyTorch gets it whole, in its faster type. The ratio is the
    worst of the fifteen. The smallest budgets use the small tiles."""

    def our_rates(product: str) -> Run:
        run = bench.measure(bench.program("bench/bench_ops"), THREADS, "bf16", product)
        lines = [line.rsplit(maxsplit=2) for line in run["stdout"].splitlines()]
        rates = {name: float(gflops) for name, gflops, _ in lines}
        tokens, outputs, inputs = map(int, product.split("x"))
        return rates | {
            "seconds": sum(2e-9 * tokens * outputs * inputs / x for x in rates.values())
        }

    runs = bench.take_turns(
        {product: partial(our_rates, product) for product in sizes},
        {"PyTorch": lambda: PYTORCH.run(bench, "product_rates", sizes)["result"]},
    )
    kind, theirs = runs["PyTorch"]["type"], runs["PyTorch"]["gflops"]
    for label, tile, target in [("2M", "2048K", 0.9), ("128K", "128K", None)]:
        ours = {case: runs[case.split()[1]][f"{case} tile {tile}"] for case in theirs}
        ratios = [ours[case] / theirs[case] for case in theirs]
        what = f"Products at 512 tokens, tiles of {label} elements"
        measured = f"{min(ours.values()):.0f} to {max(ours.values()):.0f} GFLOP/s"
        against = f"PyTorch in {kind}: {min(ratios):.0%} to {max(ratios):.0%} of it"
        yield Figure(what, measured, against, min(ratios), target)


def mixed_rows() -> list[str]:
    """Prose and Python's own library: more distinct words than either side's cache holds."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "\n\n".join(english() * 10 + [path.read_text() for path in sources])
    rows = [text[at : at + ROW_CHARACTERS] for at in range(0, len(text), ROW_CHARACTERS)]
    random.Random(1).shuffle(rows)
    return rows


@job(short={"megabytes": 20}, smoke={"megabytes": 0.1}, downloads=[GPT2])
def tokenize(bench: Bench, megabytes: float = 100) -> Iterator[Figure]:
    """Prose and code, on all threads. Theirs is the fastest call, without offsets. Reading and
    writing JSON count only on our side."""
    folder, count = download(GPT2), round(megabytes * 1e6 / ROW_CHARACTERS)
    texts = list(itertools.islice(itertools.cycle(mixed_rows()), count))
    path = write_texts(bench.folder / "texts.jsonl", texts)

    def ours(*words: object) -> Run:
        run = bench.measure(bench.program("overspill"), "tokenize", folder, *words)
        return run | {"seconds": run["wall"]}

    def their_seconds() -> float:
        reference = Tokenizer.from_file(str(folder / "tokenizer.json"))  # with an empty cache
        start = time.perf_counter()
        for at in range(0, len(texts), BATCH_ROWS):
            reference.encode_batch_fast(texts[at : at + BATCH_ROWS])
        return time.perf_counter() - start

    timed = {"text": partial(ours, "--input", path, "--output", "/dev/null")}
    runs = bench.take_turns(timed, {"theirs": their_seconds})

    sample = texts[:BATCH_ROWS]
    lines = ours("--input", write_texts(path, sample))["stdout"].splitlines()
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(sample)
    for line, theirs in zip(lines, expected, strict=True):
        if json.loads(line)["input_ids"][: len(theirs.ids)] != theirs.ids:  # ours end with EOS
            raise Failed("our ids are not those of tokenizers")
    run, total = runs["text"], sum(len(text.encode()) for text in texts)
    what = f"Tokenizing {megabytes} MB with GPT-2's tokenizer"
    measured = f"{total / 1e6 / run['seconds']:.0f} MB/s in {size(run['peak'])}"
    yield Figure(what, measured, "`tokenizers`", runs["theirs"] / run["seconds"], 1, decimals=1)


@job(short={}, smoke={})
def import_time(bench: Bench) -> Iterator[Figure]:
    """In a fresh interpreter. The engine loads on first use."""

    def load(name: str) -> Run:
        program = f"import time; at = time.monotonic(); import {name}; print(time.monotonic() - at)"
        path = f"PYTHONPATH={bench.program('python')}"
        return {
            "seconds": float(bench.measure("env", path, sys.executable, "-c", program)["stdout"])
        }

    ours = {name: partial(load, name) for name in ("overspill", "overspill.engine")}
    runs = bench.take_turns(ours, {"numpy": partial(load, "numpy")})
    package, engine, numpy = (run["seconds"] for run in runs.values())
    measured, against = f"{package:.2f} s; {engine:.2f} s with the engine", f"NumPy: {numpy:.2f} s"
    yield Figure("`import overspill`", measured, against, package, at_most=0.2, unit=" s")
