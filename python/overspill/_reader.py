"""Reads Parquet, Arrow, saved and hub datasets for the library, through `datasets`.

It is a process of its own. src/formats/dataset_reader.h describes what the two exchange.
"""

import contextlib
import glob
import importlib
import itertools
import json
import os
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ._rows import json_rows
from .errors import InputError

Rows = Iterator[dict[str, Any]]

_LEAST_VERSION = (4, 2)  # before 4, a dataset's script could be run
_BATCH_ROWS = 256
_CHOICE = re.compile(
    r"(?:(?P<config>[^:\[]+):)?(?P<split>[^:\[]*)(?:\[(?P<start>\d*):(?P<stop>\d*)\])?"
)
_ARROW_ENDINGS = (b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0")  # of a file, and of a stream


def command() -> str:
    """The value of --dataset-reader. With -P, the working folder holds no module."""
    start = "import sys; sys.path += sys.argv[1:]; import overspill._reader as r; r.serve()"
    words = [sys.executable or "python3", "-Pc", start, str(Path(__file__).parent.parent)]
    return "exec " + shlex.join(words)


def _import_datasets() -> Any:
    os.environ.update(USE_TORCH="0", USE_TF="0", USE_JAX="0")  # or it imports those that it finds
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # the others keep what is freed
    wanted = "datasets>={}.{}".format(*_LEAST_VERSION)
    advice = shlex.join([sys.executable, "-m", "pip", "install", wanted])
    try:
        datasets = importlib.import_module("datasets")
        if tuple(map(int, datasets.__version__.split(".")[:2])) >= _LEAST_VERSION:
            # Each would call a server beside the hub, the first even for a local file.
            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
            return datasets
    except ModuleNotFoundError:
        pass
    raise InputError(f"reading this needs the datasets package; run `{advice}`")


def _builder(name: str, *config: str | None, **choices: Any) -> Any:
    with tempfile.TemporaryDirectory() as cache:  # a stream keeps only a lock there
        return _import_datasets().load_dataset_builder(name, *config, cache_dir=cache, **choices)


def _leave_media(feature: Any) -> None:
    """Decoding an image or a sound takes more packages, and opens whatever the row names."""
    if isinstance(feature, dict):
        for each in feature.values():
            _leave_media(each)
    elif hasattr(feature, "feature"):  # a list
        _leave_media(feature.feature)
    elif hasattr(feature, "decode") and type(feature).__name__ != "Json":
        feature.decode = False


def _each_row(tables: Iterable[Any]) -> Rows:
    describe = _import_datasets().Features.from_arrow_schema
    for table in tables:
        features = describe(table.schema)
        _leave_media(features)
        batch = features.decode_batch(table.to_pydict())
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _streamed(builder: Any, split: str) -> Rows:
    return _each_row(builder.as_streaming_dataset(split).with_format("arrow").iter(_BATCH_ROWS))


def _parquet(file: BinaryIO) -> Rows:
    """A stream of `datasets` would hold a whole row group, and pandas writes a million rows as one.
    The pyarrow beneath it can read one in parts."""
    _import_datasets()  # first, to say what is missing
    table = importlib.import_module("pyarrow.parquet").ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    return _each_row(table.iter_batches(_BATCH_ROWS, use_threads=False))


def _table(path: Path) -> Rows:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
        file.seek(max(path.stat().st_size - 8, 0))
        # Arrow takes a stream that was cut between two batches for a whole one.
        if not file.read().endswith(b"PAR1" if is_parquet else _ARROW_ENDINGS):
            raise InputError("the file is truncated, or is neither Parquet nor Arrow")
        if is_parquet:
            yield from _parquet(file)
        else:
            pattern = glob.escape(str(path.absolute()))
            yield from _streamed(_builder("arrow", data_files=pattern), "train")


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Says which of a dataset's files is at fault."""
    try:
        yield
    except Exception as failure:
        raise InputError(f"{name}: {failure}") from failure


def _choose(splits: Collection[str], split: str, location: str) -> str:
    if split in splits or (not split and len(splits) == 1):
        return split or next(iter(splits))
    problem = f'there is no split "{split}"' if split else "there are several splits"
    raise InputError(
        f"{problem}; choose among {', '.join(splits)}, as in {location}:{next(iter(splits))}"
    )


def _saved(location: str, split: str) -> Rows:
    """File by file, since load_from_disk maps them all, and what is read then stays resident."""
    folder = Path(location)
    if (index := folder / "dataset_dict.json").exists():
        folder /= _choose(json.loads(index.read_bytes())["splits"], split, location)
    elif split:
        raise InputError(f"this dataset has no splits; name it as {location}")
    for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]:
        with _naming(entry["filename"]):
            yield from _table(folder / entry["filename"])


def _hub_builder(location: str, config: str | None, split: str) -> Any:
    name, _, revision = location.partition("@")
    try:
        return _builder(name, config, revision=revision or None)
    except ValueError:
        configs = _import_datasets().get_dataset_config_names(name, revision or None)
        if config or len(configs) < 2:
            raise
        raise InputError(
            f"there are several configurations; choose among {', '.join(configs)}, as in "
            f"{location}:{configs[0]}:{split or 'train'}"
        ) from None


def _hub(location: str, config: str | None, split: str) -> Rows:
    builder = _hub_builder(location, config, split)
    how = builder.config
    files = {str(name): urls for name, urls in how.data_files.items()}
    split = _choose(files, split, f"{location}:{config}" if config else location)
    if builder.name != "parquet" or how.columns or how.filters:  # as the dataset's card may ask
        yield from _streamed(builder, split)
        return
    for url in files[split]:
        system, path = importlib.import_module("fsspec").url_to_fs(url)
        # Columns are read in turn, so what was fetched ahead would be fetched again.
        with _naming(url), system.open(path, cache_type="none") as file:
            yield from _parquet(file)


def _rows(place: str, location: str, choice: str) -> Rows:
    if place == "table":
        return _table(Path(location))
    parts = _CHOICE.fullmatch(choice)
    if not parts or (parts["config"] and place != "hub"):
        raise InputError(f"{choice} is no choice of rows, such as train or train[100:200]")
    config, split, start, stop = parts.groups()
    rows = _hub(location, config, split) if place == "hub" else _saved(location, split)
    return itertools.islice(rows, int(start or 0), int(stop) if stop else None)


def _read_text(requests: BinaryIO) -> str:
    return os.fsdecode(b"".join(itertools.takewhile(bool, iter(lambda: requests.read(1), b"\0"))))


def _answer(request: list[str], answers: BinaryIO) -> None:
    try:
        answers.writelines(row + b"\n" for row in json_rows(_rows(*request), "text"))
        answers.write(b"end\n")
    except Exception as failure:
        message = " ".join(str(failure).split()) or type(failure).__name__
        answers.write(f"error {message}\n".encode(errors="replace"))
    answers.flush()


def serve() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # so that what a package prints is no row
        while (request := [_read_text(requests) for _ in range(3)])[0]:
            _answer(request, answers)
