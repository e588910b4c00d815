"""One pass of a few layers, timed on real cores or replayed on simulated ones."""

import json
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from bench.support.harness import Bench, Run, median
from bench.support.shapes import Model, Shape

# Each vocabulary is cut down as the layers are, so that the head and sampling keep their share.
LAYERS = {
    "toy": Shape(128, 352, 1, 2, 1, 1024, False),
    "7B": Shape(4096, 11008, 2, 32, 32, 2000, False),
    "70B": Shape(8192, 28672, 1, 64, 8, 1600, False),
    "30B mixture": Shape(2048, 768, 2, 32, 4, 6330, False, 128, 8, head_dim=128),
}
Case = Callable[..., int]  # runs a job, and says how many of its last passes count


def prompt(bench: Bench, model: Model, tokens: int, **flags: Any) -> int:
    """A mixture goes on reading experts, as they are first chosen, for several prompts."""
    count = 14 if model.shape.experts else 3
    bench.generate(model, count, tokens, 1, batch_size=1, **flags)
    return count // 2 + 1


def decode_one(bench: Bench, model: Model, tokens: int, **flags: Any) -> int:
    bench.generate(model, 1, tokens, 24, **flags)
    return 15


def decode_many(bench: Bench, model: Model, tokens: int, **flags: Any) -> int:
    bench.generate(model, 32, max(tokens // 16, 1), 12, batch_size=32, **flags)
    return 7


def train(bench: Bench, model: Model, tokens: int, **flags: Any) -> int:
    bench.train_step(model, 2 * tokens, steps=4, **flags)
    return 1


CASES: dict[str, Case] = {
    "a prompt": prompt,
    "decoding at batch 1": decode_one,
    "decoding at batch 32": decode_many,
    "a training step": train,
}


def time_pass(
    bench: Bench, model: Model, case: Case, tokens: int, replayed: bool, **flags: Any
) -> Run:
    """The median of what replay/simulated_cores.c says of the passes that count."""
    times = bench.folder / "passes.jsonl"
    times.unlink(missing_ok=True)
    settings = {"PASS_TIMES": str(times)} | ({"REPLAY": "1"} if replayed else {})
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(bench, "command", "timed_overspill"),
    ):
        count = case(bench, model, tokens, **flags)
    return median([json.loads(line) for line in times.read_text().splitlines()[-count:]])
