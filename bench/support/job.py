"""A job: a function in a file of bench/jobs/ that measures, and yields figures."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from bench.peers.catalog import Peer
from bench.support.figure import Figure
from bench.support.harness import ROOT, Bench, Skipped

GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

Size = dict[str, Any]  # keyword arguments of a job's function
Measure = Callable[..., Iterator[Figure]]


@dataclasses.dataclass
class Job:
    measure: Measure
    smoke: Size
    short: Size | None
    disk_gb: int
    downloads: Sequence[str]
    peers: Sequence[Peer]

    @property
    def name(self) -> str:
        return self.measure.__name__.replace("_", "-")

    @property
    def table(self) -> str:
        """The jobs of a file share a table, which has the file's name."""
        return self.measure.__module__.rpartition(".")[2]

    @property
    def title(self) -> str:
        """Of the table: the first line of the file's docstring."""
        text = inspect.getdoc(sys.modules[self.measure.__module__]) or self.table
        return text.splitlines()[0].removesuffix(".")

    @property
    def method(self) -> str:
        return " ".join((self.measure.__doc__ or "").split())

    @property
    def full(self) -> Size:
        _, *parameters = inspect.signature(self.measure).parameters.values()
        return {each.name: each.default for each in parameters}

    def check_needs(self, bench: Bench) -> None:
        """So that a long job is skipped at its start."""
        for peer in self.peers:
            peer.require()
        if bench.free_disk_bytes() < self.disk_gb * 1e9:
            bench.delete_models()
        if bench.free_disk_bytes() < self.disk_gb * 1e9:
            raise Skipped(f"it needs {self.disk_gb} GB of free disk")
        for name in self.downloads:
            download(name)


def job(
    *,
    smoke: Size,
    short: Size | None = None,
    disk_gb: int = 1,
    downloads: Sequence[str] = (),
    peers: Sequence[Peer] = (),
) -> Callable[[Measure], Job]:
    """Makes a job of `def its_name(bench, ...)`, whose docstring is its method in the docs.

    Its defaults are its full size, which `smoke` and `short` change. The smoke size takes seconds.
    The short one is for --short, and --against compares the first `bench.take_turns` of it, so keep
    a round of that to a few seconds. `disk_gb` is what the full size needs, models included.
    """
    return lambda measure: Job(measure, smoke, short, disk_gb, downloads, peers)


def all_jobs() -> list[Job]:
    files = sorted((ROOT / "bench/jobs").glob("*.py"))
    modules = [importlib.import_module(f"bench.jobs.{file.stem}") for file in files]
    return [each for module in modules for each in vars(module).values() if isinstance(each, Job)]


def download(name: str) -> Path:
    """The folder of a model from the hub."""
    wanted = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=wanted, ignore_patterns="*/*"
        )
    except OSError as error:
        raise Skipped(f"{name} cannot be downloaded: {str(error).splitlines()[0]}") from error
    return Path(folder)
