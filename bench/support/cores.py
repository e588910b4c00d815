"""The jobs by which gpu_check.py times one core against many. Each gives seconds."""

from typing import Any

from bench.support.harness import Bench
from bench.support.shapes import SHAPES, Model, Shape

# One layer of each, with a small vocabulary.
LAYERS = {
    "7B": SHAPES["7B"]._replace(num_hidden_layers=1, vocab_size=4096),
    "30B mixture": Shape(2048, 768, 1, 32, 4, 4096, False, 128, 8),
    "70B": Shape(8192, 28672, 1, 64, 8, 4096, False),
}
TOKENS = 128


def prompt(bench: Bench, model: Model, **flags: Any) -> float:
    """What each further one adds, so that loading is left out. More threads get more of them."""
    more = flags["threads"]
    one, many = (bench.generate(model, n, TOKENS, 1, batch_size=1, **flags) for n in (1, 1 + more))
    waited = many["disk_wait_seconds"] - one["disk_wait_seconds"]
    return (many["seconds"] - one["seconds"] - waited) / more


def decode_one(bench: Bench, model: Model, **flags: Any) -> float:
    return bench.decode_step(model, 1, 8, **flags)["seconds"]


def decode_many(bench: Bench, model: Model, **flags: Any) -> float:
    return bench.decode_step(model, 32, 2, **flags)["seconds"]


def train(bench: Bench, model: Model, **flags: Any) -> float:
    return bench.train_step(model, TOKENS, **flags)["seconds"]


JOBS = {"decoding": decode_one, "32 rows": decode_many, "a prompt": prompt, "a step": train}
