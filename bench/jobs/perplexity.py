"""What quantization costs."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from bench.peers.catalog import LLAMA, LLAMA_CONVERTER
from bench.support.figure import Figure
from bench.support.harness import Bench
from bench.support.job import GPT2, GRANITE, SMOLLM, download, job
from bench.support.texts import english, write_texts

MODELS = {"SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M", "GPT-2": GPT2}
INSTRUCT = {"SmolLM2-135M": SMOLLM, "Granite 3.1 1B-A400M": GRANITE}
FILES = (
    *(("SmolLM2-135M", kind) for kind in ("Q4_K_M", "Q8_0", "IQ4_XS")),
    ("Granite 3.1 1B-A400M", "Q4_K_M"),
)
LICENSES = Path("/usr/share/common-licenses")
ROW_CHARACTERS = 2000


def prose(characters: int) -> list[str]:
    """Rows from all over Python's reference and some licenses."""
    licenses = [(LICENSES / name).read_text() for name in ("GPL-3", "GFDL-1.3", "MPL-2.0")]
    text = " ".join(" ".join(english() + licenses).split())
    step = max(len(text) * ROW_CHARACTERS // characters, ROW_CHARACTERS)
    return [text[at : at + ROW_CHARACTERS] for at in range(0, len(text) - ROW_CHARACTERS, step)]


@job(
    smoke={"models": ("GPT-2",), "characters": 1},
    disk_gb=2,
    downloads=list(MODELS.values()),
    peers=[LLAMA],
)
def perplexity(
    bench: Bench, models: tuple[str, ...] = tuple(MODELS), characters: int = 16000
) -> Iterator[Figure]:
    """About 3,500 tokens of Python's reference and of licenses. llama.cpp makes the Q4_0 weights by
    its default rules, without an importance matrix, and Overspill scores them."""
    data = write_texts(bench.folder / "prose.jsonl", prose(characters))

    def score(folder: Path, kind: str) -> float:
        run = bench.overspill("eval", folder, data=data, dtype="bf16", quantize=kind)
        return float(json.loads(run["stdout"])["perplexity"])

    def figure(what: str, ours: float, name: str, theirs: float, at_most: float) -> Figure:
        against = f"{name}: {theirs:.2f}"
        return Figure(what, f"{ours:.2f}", against, ours / theirs, at_most=at_most, decimals=3)

    for name in models:
        source, rounded = download(MODELS[name]), bench.folder / "q4_0"
        bf16, int8, int4 = (score(source, kind) for kind in ("none", "int8", "int4"))
        yield figure(f"{name}'s perplexity in `int8`", int8, "bf16", bf16, 1.01)
        # Our scoring favours Q4_0 a little: llama.cpp also rounds activations, as int4 does.
        LLAMA.run(bench, "bench.peers.q4_0:copy_rounded", source, rounded)
        q4_0 = score(rounded, "none")
        yield figure(f"{name}'s perplexity in `int4`", int4, "llama.cpp's Q4_0", q4_0, 1)
        shutil.rmtree(rounded)


@job(
    smoke={"files": FILES[:1], "characters": 1},
    disk_gb=5,
    downloads=list(INSTRUCT.values()),
    peers=[LLAMA, LLAMA_CONVERTER],
)
def gguf_perplexity(
    bench: Bench, files: tuple[tuple[str, str], ...] = FILES, characters: int = 16000
) -> Iterator[Figure]:
    """The same text, in files that llama.cpp converts and quantizes from the instruct models. Each
    program scores the same tokens with its defaults."""
    file, data = bench.folder / "quantized.gguf", bench.folder / "tokens.jsonl"
    exact = {name: bench.folder / f"{name}.gguf" for name, _ in files}
    for name, path in exact.items():
        LLAMA_CONVERTER.run(bench, "convert", download(INSTRUCT[name]), path)
    for name, kind in files:
        LLAMA_CONVERTER.run(bench, "quantize", exact[name], file, kind)
        theirs, rows = LLAMA_CONVERTER.run(bench, "score", file, prose(characters))["result"]
        data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
        ours = json.loads(bench.overspill("eval", file, data=data)["stdout"])["perplexity"]
        what, against = f"{name}'s perplexity in {kind}", f"llama.cpp: {theirs:.2f}"
        yield Figure(what, f"{ours:.2f}", against, ours / theirs, at_most=1.01, decimals=3)
    for path in (file, *exact.values()):
        path.unlink()
