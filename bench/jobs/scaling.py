"""Larger jobs."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial

from bench.peers.catalog import PYTORCH
from bench.support import row_sources
from bench.support.figure import Figure, size
from bench.support.harness import Bench, Run
from bench.support.job import job
from bench.support.yardsticks import against_matrix_rate, matrix_rate


@job(
    short={"rows": 8, "prompts": 30, "deep_shape": "135M"},
    smoke={"shape": "toy", "rows": 1, "prompts": 1, "deep_shape": "toy"},
    disk_gb=5,
)
def tenfold(
    bench: Bench, shape: str = "tiny", rows: int = 32, prompts: int = 100, deep_shape: str = "1B"
) -> Iterator[Figure]:
    """Rows and prompts go through a model of 4M parameters. The layers are those of 1B, under so
    small a budget that three of them, too, are streamed."""
    model = bench.model(shape)
    deep = {n: bench.model(deep_shape, num_hidden_layers=n, vocab_size=4096) for n in (3, 30)}

    def epoch(count: int) -> Run:
        data = bench.rows(count, 64, model.shape.vocab_size)
        return bench.train(
            model.path, data=data, num_train_epochs=1, save_strategy="no", memory="128MiB"
        )

    def replies(count: int) -> Run:
        return bench.generate(model, count, 32, 16, memory="128MiB")

    def layers(count: int) -> Run:
        return bench.generate(deep[count], 4, 8, 2, memory="48MiB")

    kinds: list[tuple[str, str, Callable[[int], Run], int]] = [
        ("Fine-tune on {} in 128 MiB", "rows", epoch, rows),
        ("{} in 128 MiB", "prompts", replies, prompts),
        ("Generate with {} in 48 MiB", "layers", layers, 3),
    ]
    runs = bench.take_turns(
        {f"{n} {unit}": partial(run, n) for _, unit, run, few in kinds for n in (few, 10 * few)}
    )
    for what, unit, _, few in kinds:
        many = f"{10 * few} {unit}"
        small, large = runs[f"{few} {unit}"]["seconds"], runs[many]["seconds"]
        against = f"a tenth of them: {small:.2f} s"
        yield Figure(what.format(many), f"{large:.2f} s", against, large / small, at_most=11)


@job(short={"rows": 2000}, smoke={"shape": "toy", "rows": 20})
def dataset_size(bench: Bench, shape: str = "tiny", rows: int = 10000) -> Iterator[Figure]:
    """One step of training in 64 MiB, on 100,000 rows of 100 tokens, and on a tenth. The sources
    other than a plain file are run once, so their peaks may differ by more. They go through the
    command that pip installs, and the hub is a mock on loopback. The reader is the process in which
    `datasets` runs, beside the budget."""
    model, counts = bench.model(shape), (rows, 10 * rows)
    files = {count: bench.rows(count, 100, model.shape.vocab_size) for count in counts}

    def start(count: int) -> Run:
        run = bench.train(model.path, data=files[count], max_steps=1, memory="64MiB")
        return run | {"seconds": run["wall"]}

    def start_from(data: object, environment: list[str]) -> Run:
        shutil.rmtree(bench.tuned, ignore_errors=True)
        report = bench.folder / "report.json"
        program = ["env", *environment, f"PYTHONPATH={bench.build / 'python'}", sys.executable]
        words = ["train", model.path, f"--data={data}", "--max-steps=1", "--memory=64MiB"]
        words += [f"--output-dir={bench.tuned}", f"--offload-dir={bench.folder}"]
        run = bench.measure(*program, "-m", "overspill", *words, f"--report={report}")
        own = json.loads(report.read_text())["peak_memory_bytes"]
        return {"seconds": run["wall"], "peak": own, "peak with children": run["peak"]}

    def compare(source: str, small: Run, large: Run, noise: float = 0.05) -> Iterator[Figure]:
        what, ratio = f"Ten times the rows, from {source}", large["seconds"] / small["seconds"]
        against = f"a tenth: {small['seconds']:.2f} s"
        yield Figure(what, f"{large['seconds']:.2f} s", against, ratio, at_most=11, decimals=1)
        peaks = {"the peak": "peak", "the reader's peak": "peak with children"}
        has_reader = source in ("Parquet", "save_to_disk", "the hub")
        for name, key in list(peaks.items())[: 1 + has_reader]:
            against, ratio = f"a tenth: {size(small[key])}", large[key] / small[key]
            yield Figure(f"{what}: {name}", size(large[key]), against, ratio, at_most=1 + noise)

    runs = bench.take_turns({f"{n} rows": partial(start, n) for n in counts})
    yield from compare("a plain file", *runs.values(), noise=0.02)
    saved = [row_sources.save_every_way(files[n], bench.folder / f"sources-{n}") for n in counts]
    on_hub = {"few": saved[0]["Parquet"], "many": saved[1]["Parquet"]}
    sources = {name: [each[name] for each in saved] for name in saved[0]}
    with row_sources.hub_of(on_hub, bench.folder / "hub") as environment:
        for name, both in (sources | {"the hub": [f"owner/{key}" for key in on_hub]}).items():
            small, large = (start_from(data, environment) for data in both)
            yield from compare(name, small, large)


@job(short={"length": 384}, smoke={"shape": "toy", "length": 32}, peers=[PYTORCH])
def context(bench: Bench, shape: str = "135M", length: int = 1024) -> Iterator[Figure]:
    """The time that one long row takes over ten short ones, which differ from it only in attention,
    on two layers of 135M. It counts the pairs that the mask keeps: two products forward and five
    backward."""
    model = bench.model(shape, num_hidden_layers=2, vocab_size=1024)

    def prompt(rows: int, tokens: int) -> Run:
        return bench.generate(model, rows, tokens, 1, memory="512MiB")

    def step(rows: int, tokens: int) -> Run:
        flags = {"max_steps": 1, "per_device_train_batch_size": rows, "max_length": tokens}
        run = bench.train(model.path, data=bench.rows(rows, tokens, 1024), memory="512MiB", **flags)
        return {"seconds": run["log"][0]["seconds"]}

    kinds = [("prompt", prompt, 2), ("training row", step, 7)]
    ours = {}
    for name, run, _ in kinds:
        ours[f"ten short {name}s"] = partial(run, 10, length)
        ours[f"a long {name}"] = partial(run, 1, 10 * length)
    runs = bench.take_turns(ours, {"cores": partial(matrix_rate, bench)})
    more_pairs = ((10 * length) ** 2 - 10 * length**2) / 2
    product = 2 * more_pairs * model.shape.hidden_size * model.shape.num_hidden_layers
    for name, _, products in kinds:
        seconds = runs[f"a long {name}"]["seconds"] - runs[f"ten short {name}s"]["seconds"]
        what = f"Attention in a {name} of {10 * length} tokens, in 512 MiB"
        yield against_matrix_rate(what, products * product / seconds, runs["cores"], 0.6)
