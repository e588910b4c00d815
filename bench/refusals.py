"""How long the command takes to refuse each input of tests/support/limits.py."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BUILD, verdict

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))
import limits

seconds = {}
for name, case in limits.CASES.items():
    with tempfile.TemporaryDirectory(prefix="bench-", dir=BUILD) as folder:
        line = [BUILD / "overspill", *case.prepare(Path(folder))]
        start = time.perf_counter()
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        seconds[name] = time.perf_counter() - start
    if case.message not in done.stderr:
        sys.exit(f"{name} was not refused as it should be: {done.stderr}")

for name in sorted(seconds, key=seconds.get):
    print(f"{seconds[name]:.3f} s  {name}")
verdict("seconds for the slowest refusal", max(seconds.values()), at_most=1)
