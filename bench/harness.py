"""What the benchmarks share: flags, a scratch folder, measured runs, and the lines they print."""

import argparse
import functools
import json
import os
import pydoc_data.topics
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import shapes

BUILD = Path(os.environ.get("OVERSPILL_BUILD", Path(__file__).resolve().parent.parent / "build"))
MIB = 1 << 20
CPU_INFO = Path("/proc/cpuinfo").read_text()
HAS_BF16 = "avx512_bf16" in CPU_INFO
ROW_TOKENS = 512
THREADS = len(os.sched_getaffinity(0))


class Bench:
    """Each keyword becomes a flag with that default. The scratch folder goes with the process."""

    def __init__(self, description, shape, **defaults):
        parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        parser.add_argument("--shape", choices=shapes.SHAPES, default=shape, help="of the model")
        parser.add_argument("--repeats", type=int, default=3, help="medians are reported")
        parser.add_argument("--scratch", default=BUILD, help="a folder on the disk to measure")
        parser.add_argument("--keep", help="a folder in which the model stays for later runs")
        for name, default in defaults.items():
            kind = {"action": "store_true"} if default is False else {"type": type(default)}
            parser.add_argument("--" + name, default=default, help=" ", **kind)
        self.flags = parser.parse_args()
        self.shape = shapes.SHAPES.get(self.flags.shape)
        self._scratch = tempfile.TemporaryDirectory(prefix="bench-", dir=self.flags.scratch)
        self.folder = Path(self._scratch.name)
        self.tuned = self.folder / "tuned"
        print(f"{THREADS} cores, AVX-512 BF16: {HAS_BF16}, {vars(self.flags)}")

    @functools.cached_property
    def model(self):
        folder = Path(self.flags.keep or self.folder) / self.flags.shape
        return folder if folder.exists() else shapes.write_model(folder, self.shape)

    @property
    def weights(self):
        return sorted(self.model.glob("*.safetensors"))

    @property
    def weight_bytes(self):
        return sum(path.stat().st_size for path in self.weights)

    def rows(self, count, length, vocabulary=None):
        """A file of random `input_ids` rows."""
        path = self.folder / f"rows-{count}x{length}.jsonl"
        random = np.random.default_rng(1)
        with path.open("w") as file:
            for _ in range(count):
                ids = random.integers(3, vocabulary or self.shape.vocab_size, length).tolist()
                print(json.dumps({"input_ids": ids}), file=file)
        return path

    def measure(self, *words):
        """Runs a program under GNU time, which unlike our own child does not inherit our peak."""
        usage = self.folder / "usage"
        line = [str(word) for word in ["time", "--format=%M %e", f"--output={usage}", *words]]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{' '.join(line[3:])}\n{done.stdout}{done.stderr}")
        kibibytes, seconds = usage.read_text().split()
        return {"peak": int(kibibytes) * 1024, "wall": float(seconds), "stdout": done.stdout}

    def overspill(self, *words, **flags):
        """The command's report, with the kernel's `peak` and the bytes `moved` to and from disk."""
        report = self.folder / "report.json"
        flags |= {"report": report, "offload_dir": self.folder}
        named = [f"--{name}={value}" for name, value in flags.items()]
        run = self.measure(BUILD / "overspill", *words, *named) | json.loads(report.read_text())
        return run | {"moved": run.get("disk_read_bytes", 0) + run.get("disk_written_bytes", 0)}

    def decode_step(self, model, prompts, steps, memory, **flags):
        """`seconds` and `moved` are of one decoding step, without guesses."""
        job = {"input": self.rows(prompts, 2), "max_new_tokens": 1 + steps, "draft": "none"}
        run = self.overspill("generate", model, "--ignore-eos", memory=memory, **job, **flags)
        return run | {
            "seconds": run["decode_seconds"] / run["decode_passes"],
            "moved": run["planned_read_bytes_per_pass"],
        }

    def train(self, model, *words, **flags):
        """A run into a fresh `self.tuned`; `log` holds its steps."""
        shutil.rmtree(self.tuned, ignore_errors=True)
        run = self.overspill("train", model, *words, output_dir=self.tuned, **flags)
        lines = (self.tuned / "log.jsonl").read_text().splitlines()
        return run | {"log": [json.loads(line) for line in lines]}

    def train_steps(self, tokens, steps, **flags):
        """Adds `step_seconds`. The first two steps have less state to read, so they are left out,
        and their rows are short."""
        count = -(-tokens // ROW_TOKENS)
        data = self.folder / "steps.jsonl"
        # The plan goes by the usual row, so the file has many more than the run takes.
        parts = [self.rows(2 * count, 4), self.rows(20 * count * steps, tokens // count)]
        data.write_text("".join(part.read_text() for part in parts))
        flags = {"save_strategy": "no", "per_device_train_batch_size": count} | flags
        run = self.train(self.model, "--no-shuffle", data=data, max_steps=steps, **flags)
        return run | {"step_seconds": statistics.median(row["seconds"] for row in run["log"][2:])}

    def disk_seconds(self, copy=False):
        """A plain direct read, or copy, of the model's weights."""
        target, seconds = self.folder / "copy", 0
        for path in self.weights:
            run = self.measure(BUILD / "bench/bench_disk", path, *([target] if copy else []))
            target.unlink(missing_ok=True)
            seconds += float(run["stdout"])
        return seconds

    def cached_bytes(self, *paths):
        run = self.measure("fincore", "--bytes", "--noheadings", "-o", "RES", *paths)
        return sum(map(int, run["stdout"].split()))

    def interleave(self, repeats=None, **jobs):
        """Takes turns, since a disk's rate drifts. Gives the median of each job's figures."""
        runs = {name: [] for name in jobs}
        for _ in range(min(repeats or self.flags.repeats, self.flags.repeats)):
            for name, job in jobs.items():
                runs[name].append(job())
        return argparse.Namespace(**{name: medians(results) for name, results in runs.items()})

    def moved_per_parameter(self, run):
        return run["last_step_state_bytes"] / self.shape.parameters


def medians(results):
    if not isinstance(results[0], dict):
        return statistics.median(results)
    numbers = [key for key, value in results[0].items() if isinstance(value, int | float)]
    return {key: statistics.median(result[key] for result in results) for key in numbers}


def ample_memory():
    fields = Path("/proc/meminfo").read_text().split()
    return int(fields[fields.index("MemAvailable:") + 1]) * 1024 * 95 // 100


def english():
    """Paragraphs of real prose that every Python has: its language reference."""
    text = "\n\n".join(pydoc_data.topics.topics.values())
    return [" ".join(part.split()) for part in dict.fromkeys(text.split("\n\n")) if len(part) > 200]


def write_texts(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def show_training(name, tokens, run):
    seconds, peak = run["step_seconds"], run["peak"] / MIB
    print(f"{name}: {seconds:.2f} s a step, {tokens / seconds:.1f} tokens/s, peak {peak:.0f} MiB")


def verdict(name, value, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"  {name}: {value:.3f} (target {target}: {'met' if met else 'MISSED'})", flush=True)


def check_budget(run):
    verdict("peak memory against the budget", run["peak"] / run["memory_budget_bytes"], at_most=1)
