"""The same rows, saved in each of the ways that Overspill reads."""

import contextlib
import gzip
import importlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.support.harness import ROOT

SHARD_ROWS = 1000


def save_every_way(lines: Path, folder: Path) -> dict[str, Path]:
    """The Parquet file has one row group, as pandas would write it."""
    datasets, parquet = map(importlib.import_module, ("datasets", "pyarrow.parquet"))
    datasets.disable_progress_bars()
    table = importlib.import_module("pyarrow.json").read_json(lines)
    names = {"a folder": "shards", "gzip": "rows.jsonl.gz", "zstd": "rows.jsonl.zst"}
    names |= {"Parquet": "rows.parquet", "save_to_disk": "saved"}
    paths = {kind: folder / name for kind, name in names.items()}
    paths["a folder"].mkdir(parents=True)
    rows = lines.read_bytes().splitlines(keepends=True)
    for first in range(0, len(rows), SHARD_ROWS):
        shard = paths["a folder"] / f"{first}.jsonl"
        shard.write_bytes(b"".join(rows[first : first + SHARD_ROWS]))
    paths["gzip"].write_bytes(gzip.compress(lines.read_bytes(), 1))
    subprocess.run(["zstd", "-q", lines, "-o", paths["zstd"]], check=True)
    parquet.write_table(table, paths["Parquet"])
    datasets.Dataset(table).save_to_disk(paths["save_to_disk"])
    return paths


@contextlib.contextmanager
def hub_of(files: dict[str, Path], home: Path) -> Iterator[list[str]]:
    """Serves each Parquet file as owner/ITS_KEY. Gives the arguments of `env` that lead there."""
    sys.path.append(str(ROOT / "tests/support"))
    repositories = {name: {"train.parquet": path.read_bytes()} for name, path in files.items()}
    hub = importlib.import_module("mock_hub").DatasetHub(repositories)
    changes = hub.environment(home)
    try:
        yield [f"--unset={name}" for name in changes] + [
            f"{name}={value}" for name, value in changes.items() if value is not None
        ]
    finally:
        hub.close()
