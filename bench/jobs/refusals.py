"""Refusals."""

import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.support.figure import Figure
from bench.support.harness import ROOT, Bench, Failed
from bench.support.job import job


def inputs_past_limits() -> dict[str, Any]:
    sys.path.append(str(ROOT / "tests/support"))
    return dict(importlib.import_module("limits").CASES)


@job(smoke={"stride": 20})
def refusals(bench: Bench, stride: int = 1) -> Iterator[Figure]:
    """Inputs that are past a [limit](limits.md), or made to be slow. Each is timed once, from the
    command's start, with its files in the page cache."""
    seconds = {}
    for name, case in list(inputs_past_limits().items())[::stride]:
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            line = [bench.program("overspill"), *case.prepare(Path(folder))]
            start = time.perf_counter()
            done = subprocess.run(line, capture_output=True, text=True, check=False)
            seconds[name] = time.perf_counter() - start
        if case.message not in done.stderr:
            raise Failed(f"{name} was not refused as it should be: {done.stderr}")
    name, slowest = max(seconds.items(), key=lambda item: item[1])
    what = f"The slowest of {len(seconds)} refusals"
    yield Figure(what, f"{slowest:.1f} s, for {name}", "", slowest, at_most=1, unit=" s")
