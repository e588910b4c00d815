"""Measures Overspill beside its peers and the machine's limits, and writes the figures in the docs.

Only a job that ran to its end at its full size is written. The others keep their figures.
"""

import argparse
import ast
import contextlib
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.peers import catalog
from bench.support import machine, pages
from bench.support.against import Compared, TwoBuilds
from bench.support.figure import Figure
from bench.support.harness import BUILD, ROOT, Bench, Failed, Skipped
from bench.support.job import Job, Size, all_jobs


def parse_flags(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, sizes = parser.add_argument, parser.add_mutually_exclusive_group()
    add(
        "--jobs",
        default="all",
        help="jobs, or files of bench/jobs/, with commas; `none` only writes",
    )
    add("--list", action="store_true", help="show the jobs, their needs and sizes, and stop")
    sizes.add_argument("--short", action="store_true", help="the jobs that have a short size")
    sizes.add_argument("--smoke", action="store_true", help="tiny models, to see that jobs run")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="change a part of a size")
    add("--against", type=Path, metavar="BUILD", help="take turns with that build, without peers")
    add("--repeats", type=int, help="rounds of turns; 3, or 1 with --smoke")
    add("--scratch", type=Path, default=BUILD, help="a folder on the disk to measure")
    add("--install", action="store_true", help="compile missing peers, unless --smoke or --against")
    flags = parser.parse_args(words)
    if flags.repeats is None:
        flags.repeats = 1 if flags.smoke else 3
    if flags.repeats < 1:
        parser.error("--repeats must be at least 1")
    if flags.against and not (flags.against / "overspill").is_file():
        parser.error(f"{flags.against} is not a build folder: it has no overspill")
    if not flags.scratch.is_dir():
        parser.error(f"{flags.scratch} is not a folder; build first, or give --scratch")
    return flags


def choose(jobs: list[Job], flags: argparse.Namespace) -> list[Job]:
    if flags.jobs == "all":
        return [job for job in jobs if job.short is not None or not flags.short]
    names = set(flags.jobs.split(",")) - {"none"}
    if unknown := names - {name for job in jobs for name in (job.name, job.table)}:
        sys.exit(f"no job is called {', '.join(sorted(unknown))}; --list shows them")
    return [job for job in jobs if names & {job.name, job.table}]


def changes_of(settings: list[str], jobs: list[Job]) -> Size:
    changes: Size = {}
    for name, _, text in (setting.partition("=") for setting in settings):
        if not any(name in job.full for job in jobs):
            sys.exit(f"no chosen job has a size called {name}; --list shows them")
        changes[name] = text
        with contextlib.suppress(ValueError, SyntaxError):  # it is a word, such as 7B
            changes[name] = ast.literal_eval(text)
    return changes


def size_of(job: Job, flags: argparse.Namespace, changes: Size) -> Size:
    smaller = job.smoke if flags.smoke else job.short if flags.short else {}
    if smaller is None:
        raise Skipped("it has no short size")
    return job.full | smaller | {name: changes[name] for name in changes if name in job.full}


def describe(job: Job) -> str:
    needs = [f"{job.disk_gb} GB of disk", *job.downloads, *(peer.name for peer in job.peers)]
    short = "none" if job.short is None else job.short or "the same"
    lines = [f"needs: {', '.join(needs)}", f"full:  {job.full}", f"short: {short}"]
    return "\n  ".join([f"{job.name}, in {job.table}", *lines])


def measure(job: Job, size: Size, bench: Bench) -> list[Figure]:
    figures = []
    try:
        for figure in job.measure(bench, **size):
            if isinstance(bench, TwoBuilds):
                raise Skipped("it has no turns to compare")
            print("  " + " | ".join(figure.cells()))
            figures.append(figure)
    except Compared:
        pass
    finally:
        bench.clear()
    return figures


def run(jobs: list[Job], flags: argparse.Namespace, bench: Bench, root: Path) -> bool:
    """Whether no job failed. The docs are written after each, since a run takes long."""
    chosen = choose(jobs, flags)
    changes = changes_of(flags.set, chosen)
    is_trial = flags.smoke or flags.against
    skipped, failed = [], []
    for job in chosen:
        print(job.name)
        start = time.monotonic()
        try:
            size = size_of(job, flags, changes)
            if flags.install and not is_trial:
                for peer in job.peers:
                    peer.install()
            is_recorded = size == job.full and not is_trial
            if is_recorded:
                job.check_needs(bench)
            figures = measure(job, size, bench)
            if is_recorded:
                where = f"{machine.description()}. Peers: {catalog.versions()}."
                pages.write(root, jobs, {job.name: pages.Result(where, figures)})
            print(f"  took {time.monotonic() - start:.0f} s{'; written' if is_recorded else ''}")
        except Skipped as cause:
            print(f"  skipped: {cause}")
            skipped.append(job.name)
        except Exception as cause:
            print(f"  failed: {cause if isinstance(cause, Failed) else traceback.format_exc()}")
            failed.append(job.name)
    if not chosen:
        pages.write(root, jobs, {})
    for outcome, names in [("Skipped", skipped), ("Failed", failed)]:
        if names:
            print(f"{outcome}: {', '.join(names)}")
    return not failed


def main(words: list[str], jobs: list[Job], root: Path = ROOT) -> int:
    flags = parse_flags(words)
    if flags.list:
        print("\n".join(map(describe, choose(jobs, flags))))
        return 0
    with tempfile.TemporaryDirectory(prefix="bench-", dir=flags.scratch.resolve()) as scratch:
        if not flags.against:
            return 0 if run(jobs, flags, Bench(Path(scratch), flags.repeats), root) else 1
        print(f"The speed of {BUILD} over that of {flags.against}: median (least to most)")
        bench = TwoBuilds(Path(scratch), flags.repeats, flags.against.resolve())
        passed = run(jobs, flags, bench, root)
        if bench.ratios:
            mean = statistics.geometric_mean(bench.ratios)
            print(f"Geometric mean of {len(bench.ratios)} ratios: {mean:.3f}")
        return 0 if passed else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:], all_jobs()))
