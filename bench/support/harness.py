"""What a job measures with: scratch models and rows, runs of the command, and taking turns."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bench.support import shapes
from bench.support.shapes import Model

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("OVERSPILL_BUILD", ROOT / "build")).resolve()
ROW_TOKENS = 512
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
ONE_HOST = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]

Run = dict[str, Any]  # what one run of a program showed
Cases = Mapping[str, Callable[[], Any]]


class Skipped(Exception):
    """The machine lacks something that the job needs."""


class Failed(Exception):
    """A program failed, or did what makes its figure worthless."""


class Bench:
    """Owns the empty folder `scratch`. A job may write what it likes into `self.folder`."""

    checks_budgets = True
    command = "overspill"

    def __init__(self, scratch: Path, repeats: int) -> None:
        self.build, self.repeats = BUILD, repeats
        self.folder = scratch / "job"
        self.tuned = self.folder / "tuned"
        self._models = scratch / "models"
        self._models_in_use: set[Path] = set()
        self.clear()

    def clear(self) -> None:
        """Deletes a job's files. Its models stay, in case the next job wants the same."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self._models_in_use.clear()

    def free_disk_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def model(self, name: str, **changes: int) -> Model:
        """Random weights of a shape in shapes.SHAPES, on disk and not in the page cache."""
        shape = shapes.changed(name, **changes)
        model = Model(self._models / "-".join(map(str, shape)), shape)
        self._models_in_use.add(model.path)
        for unused in set(self._models.glob("*")) - self._models_in_use:
            shutil.rmtree(unused)
        if not model.path.exists():
            # The next job must not find half a model, if the disk fills up.
            self._models.mkdir(exist_ok=True)
            shapes.write_model(self.folder / "unfinished", shape).path.rename(model.path)
        shapes.drop_from_page_cache(*model.weights)
        return model

    def delete_models(self) -> None:
        shutil.rmtree(self._models, ignore_errors=True)

    def rows(self, count: int, length: int, vocabulary: int) -> Path:
        """A file of random `input_ids` rows."""
        path = self.folder / f"rows-{count}x{length}-of-{vocabulary}.jsonl"
        random = np.random.default_rng(1)
        with path.open("w") as file:
            for _ in range(count):
                ids = random.integers(3, vocabulary, length).tolist()
                print(json.dumps({"input_ids": ids}), file=file)
        return path

    def program(self, name: str) -> Path:
        """A file of the build that is being measured."""
        if not (self.build / name).exists():
            raise Skipped(f"{self.build / name} has not been built")
        return self.build / name

    def measure(self, *words: object, on_ranks: int = 1) -> Run:
        """A program's `stdout`, `wall` seconds and resident `peak`; of ranks, the largest. It runs
        under GNU time, since a child of ours would inherit our peak."""
        usage = self.folder / "usage"
        usage.write_text("")
        line = ["time", "--format=%M %e", "--append", f"--output={usage}", *map(str, words)]
        if on_ranks > 1:
            if not shutil.which("mpirun"):
                raise Skipped("mpirun is not installed")
            self.program("liboverspill-mpi.so")
            line = [*MPIRUN, *ONE_HOST, "-n", str(on_ranks), *line]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        if done.returncode:
            output = (done.stdout + done.stderr)[-3000:]
            raise Failed(f"{' '.join(map(str, words))}\n{output.rstrip()}")
        kibibytes, seconds = np.loadtxt(usage, ndmin=2).max(axis=0)
        return {"peak": int(kibibytes) * 1024, "wall": float(seconds), "stdout": done.stdout}

    def python(self, function: str, *arguments: object, wrapper: tuple[object, ...] = ()) -> Run:
        """Calls `module:function` in a fresh process, which can import the build's package.
        The arguments, and the `result` that is added to the run, travel as JSON."""
        path = f"PYTHONPATH={ROOT}:{self.build / 'python'}"
        call = [sys.executable, "-m", "bench.support.call", function]
        run = self.measure("env", path, *wrapper, *call, json.dumps(arguments, default=str))
        return run | {"result": json.loads(run["stdout"].splitlines()[-1])}

    def overspill(self, *words: object, on_ranks: int = 1, **flags: object) -> Run:
        """A run of the command, with the fields of its --report."""
        report = self.folder / "report.json"
        # Two builds that shared a folder might each replace the other's quantized cache.
        offload = self.folder / f"offload-{hash(self.build):x}"
        offload.mkdir(exist_ok=True)
        flags |= {"report": report, "offload_dir": offload}
        named = [f"--{name}={value}" for name, value in flags.items()]
        run = self.measure(self.program(self.command), *words, *named, on_ranks=on_ranks)
        run |= json.loads(report.read_text())
        if self.checks_budgets and run["peak"] > run["memory_budget_bytes"]:
            raise Failed(f"a peak of {run['peak']} bytes broke {run['memory_budget_bytes']}")
        return run

    def generate(self, model: Model, prompts: int, length: int, tokens: int, **flags: Any) -> Run:
        """Exactly so many new tokens for each prompt, without draft tokens."""
        flags |= {"input": self.rows(prompts, length, model.shape.vocab_size), "draft": "none"}
        return self.overspill(
            "generate", model.path, "--ignore-eos", max_new_tokens=tokens, **flags
        )

    def decode_step(self, model: Model, prompts: int, steps: int, **flags: Any) -> Run:
        """`seconds` are those of the mean step."""
        run = self.generate(model, prompts, 2, 1 + steps, **flags)
        return run | {"seconds": run["decode_seconds"] / run["decode_passes"]}

    def train(self, folder: Path, *words: object, **flags: Any) -> Run:
        """A run into a fresh `self.tuned`. `log` holds its steps."""
        shutil.rmtree(self.tuned, ignore_errors=True)
        run = self.overspill("train", folder, *words, output_dir=self.tuned, **flags)
        lines = (self.tuned / "log.jsonl").read_text().splitlines()
        return run | {"log": [json.loads(line) for line in lines]}

    def train_step(self, model: Model, tokens: int, steps: int = 3, **flags: Any) -> Run:
        """`seconds` are those of the median step. The first two have less state to read, so they
        are left out, and their rows are short."""
        count, vocabulary = -(-tokens // ROW_TOKENS), model.shape.vocab_size
        short = self.rows(2 * count, 4, vocabulary).read_text()
        # The plan goes by the usual row, so the file has many more than the run takes.
        usual = self.rows(20 * count * steps, tokens // count, vocabulary).read_text()
        data = self.folder / "steps.jsonl"
        data.write_text(short + usual)
        flags |= {"save_strategy": "no", "per_device_train_batch_size": count}
        run = self.train(model.path, "--no-shuffle", data=data, max_steps=steps, **flags)
        shutil.rmtree(self.tuned)
        return run | {"seconds": statistics.median(row["seconds"] for row in run["log"][2:])}

    def take_turns(self, ours: Cases, beside: Cases | None = None, repeats: int = 0) -> Run:
        """Runs the cases in rounds, since a machine's speed drifts, and gives each one's median.
        Each of `ours` returns a run with `seconds`. `beside` are the yardsticks and peers, which
        --against leaves out. Slow cases ask for fewer `repeats` than usual."""
        cases = {**ours, **(beside or {})}
        results: dict[str, list[Any]] = {name: [] for name in cases}
        for _ in range(min(repeats or self.repeats, self.repeats)):
            for name, case in cases.items():
                results[name].append(case())
        return {name: median(each) for name, each in results.items()}


def median(results: list[Any]) -> Any:
    """Of numbers, or of each number in some runs."""
    last = results[-1]
    if isinstance(last, dict):
        return {key: median([each[key] for each in results]) for key in last}
    return statistics.median(results) if isinstance(last, int | float) else last
