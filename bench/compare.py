"""Overspill beside its peers and the machine's limits: the table and chart of docs/performance.md.

--jobs is a list with commas, or `all`; --short leaves out the three that need tens of gigabytes.
Figures accumulate in --results, so a run can be done in pieces: `--jobs none` only writes the page.
With --shape, every job runs on that shape, to try it, and the page is left alone.
"""

import json
import shutil
import sys
import time
import traceback
from pathlib import Path

import page
from harness import BUILD, Bench
from jobs import JOBS, LONG_JOBS

bench = Bench(
    f"{__doc__}\nJobs: {', '.join(JOBS)}.",
    shape=None,
    jobs="all",
    short=False,
    tokens=0,
    results=str(BUILD / "comparison.json"),
)
flags = bench.flags
chosen = {"all": set(JOBS), "none": set()}.get(flags.jobs, set(flags.jobs.split(",")))
if unknown := chosen - set(JOBS):
    sys.exit(f"no job is called {', '.join(unknown)}: there are {', '.join(JOBS)}")
if flags.short:
    chosen -= LONG_JOBS
    flags.repeats = min(flags.repeats, 2)

path = Path(flags.results)
if flags.shape:
    path = path.with_stem(f"{path.stem}-{flags.shape}")
results = json.loads(path.read_text()) if path.exists() else {}
if results.get("machine") != page.machine():
    results = {"machine": page.machine(), "jobs": {}}
flags.tokens = flags.tokens or results.get("tokens", 0)  # of a step, for both large models

failed = []
for name in (name for name in JOBS if name in chosen):
    start, figures = time.monotonic(), []
    try:
        for figure in JOBS[name](bench):
            print(page.table_line(figure), flush=True)
            figures.append(figure)
    except (Exception, SystemExit):
        traceback.print_exc()
        shutil.rmtree(bench.folder / "model", ignore_errors=True)
        failed.append(name)
    if any(figure["ratio"] is None for figure in figures):
        failed.append(f"a peer in {name}")
    print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    if figures:
        results["jobs"][name] = figures
    path.write_text(json.dumps(results | {"tokens": flags.tokens}, indent=1))

figures = [figure for name in JOBS for figure in results["jobs"].get(name, [])]
docs = Path(__file__).resolve().parent.parent / "docs"
if figures:
    page.write_chart(path.with_suffix(".svg") if flags.shape else docs / page.CHART, figures)
if figures and not flags.shape:
    page.write_table(docs / "performance.md", results["machine"], figures)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
