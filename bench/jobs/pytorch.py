"""Any PyTorch model."""

import collections
from collections.abc import Iterator

from bench.support.figure import Figure
from bench.support.harness import Bench
from bench.support.job import job


@job(short={"every": 20}, smoke={"every": 1000})
def architectures(bench: Bench, every: int = 1) -> Iterator[Figure]:
    """A tiny model of each causal, masked and sequence-to-sequence architecture in transformers
    generates and takes a training step, offloaded and not. Agreeing means to 1e-4 of each result's
    norm, with ops whole and cut, and bit for bit between two budgets."""
    run = bench.python("bench.support.architectures:outcomes", bench.folder, every)
    names = collections.defaultdict(list)
    for name, outcome in run["result"].items():
        names[outcome].append(name)
    tried = len(run["result"]) - len(names["untried"])
    agree, wrong = len(names["exact"]) + len(names["close"]), names["wrong"]
    measured = f"{agree}, {len(names['exact'])} of them bit for bit"
    against = f"{tried} that run in plain PyTorch, of {len(run['result'])}"
    yield Figure("Architectures that agree", measured, against, agree / tried, at_least=0.95)
    raising = names["refused"] + names["failed"]
    yield Figure("Those that raise", ", ".join(raising) or "none", "", len(raising), unit=" ")
    yield Figure("Those that differ", ", ".join(wrong) or "none", "", len(wrong), None, 0, " ")
