"""How long `import overspill` takes in a fresh interpreter, beside `import numpy`."""

import os
import sys

from harness import BUILD, Bench, verdict

bench = Bench(__doc__, shape="tiny")
os.environ["PYTHONPATH"] = str(BUILD / "python")


def seconds_to_import(name):
    program = f"import time; at = time.monotonic(); import {name}; print(time.monotonic() - at)"
    return float(bench.measure(sys.executable, "-c", program)["stdout"])


runs = bench.interleave(
    overspill=lambda: seconds_to_import("overspill"),
    engine=lambda: seconds_to_import("overspill.engine"),
    numpy=lambda: seconds_to_import("numpy"),
)
print(f"overspill: {runs.overspill:.3f} s, with the engine: {runs.engine:.3f} s")
print(f"numpy: {runs.numpy:.3f} s")
verdict("seconds to import", runs.overspill, at_most=0.2)
