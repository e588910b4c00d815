"""Fuzzes each target for some minutes of CPU time, and exits with 1 if it finds a fault."""

import argparse
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import seeds

PREPARING = threading.Lock()  # transformers patches PyTorch for all threads while it loads a model


def fuzz_parser(target, home, arguments):
    (home / "corpus").mkdir(parents=True, exist_ok=True)
    (home / "dictionary").write_text(seeds.dictionary(target))
    # In RAM, since every input is written out as files.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, open(home / "log", "w") as log:
        Path(folder, "spill").symlink_to(home)  # an engine refuses to spill into RAM
        with PREPARING:
            prepared = seeds.prepare(Path(folder), arguments.program.resolve())
        for i, seed in enumerate(prepared[target]):
            (home / f"corpus/seed-{i}").write_bytes(seed)
        # The target has a timeout of its own.
        limits = ["-max_len=12288", "-malloc_limit_mb=256", "-print_funcs=0", "-timeout=0"]
        process = subprocess.Popen(
            [
                arguments.fuzzer.resolve(),
                *limits,
                f"-dict={home}/dictionary",
                f"-artifact_prefix={home}/",
                home / "corpus",
            ],
            cwd=folder,
            env=os.environ | {"FUZZ_TARGET": target},
            stderr=log,
        )
        seconds = round(60 * arguments.minutes)
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (seconds, seconds + 9))
        _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status) == -signal.SIGXCPU, usage


def fuzz_torch(_target, home, arguments):
    """Each run starts at another seed. The log ends with the seed of a fault, or of a crash."""
    home.mkdir(parents=True, exist_ok=True)
    build, support = arguments.program.resolve().parent, seeds.ROOT / "tests/support"
    line = [support / "programs.py", random.randrange(10**9), "--seconds", 60 * arguments.minutes]
    with open(home / "log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, line)],
            env=os.environ | {"OVERSPILL_BUILD": build, "PYTHONPATH": build / "python"},
            stdout=log,
            stderr=log,
        )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        print("torch:", (home / "log").read_text().splitlines()[-1], flush=True)
    return not status, usage


def fuzz(target, arguments):
    home = arguments.corpus.resolve() / target
    sound, usage = (fuzz_torch if target == "torch" else fuzz_parser)(target, home, arguments)
    verdict = "no fault" if sound else f"FAULT, see {home}/log"
    print(f"{target}: {(usage.ru_utime + usage.ru_stime) / 60:.1f} minutes, {verdict}", flush=True)
    return sound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=[*seeds.SOURCES, "torch"])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--corpus", type=Path, default=seeds.ROOT / "build-fuzz/targets")
    parser.add_argument("--fuzzer", type=Path, default=seeds.ROOT / "build-fuzz/tests/fuzz/fuzzer")
    parser.add_argument("--program", type=Path, default=seeds.ROOT / "build/overspill")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        sound = list(pool.map(lambda target: fuzz(target, arguments), arguments.targets))
    sys.exit(not all(sound))


if __name__ == "__main__":
    main()
