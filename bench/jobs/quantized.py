"""Quantized models as they are published."""

from collections.abc import Iterator
from functools import partial

from bench.jobs.mixtures import SAMPLED, against_peers, missed_share, prompt_ids, warm_run
from bench.jobs.training import against_ample_memory, tight_and_ample
from bench.peers.catalog import LLAMA
from bench.support import published, shapes
from bench.support.figure import Figure, against_peer, rate, size
from bench.support.harness import Bench, Run
from bench.support.job import job
from bench.support.machine import MIB, ample_memory
from bench.support.published import PUBLISHED, Written
from bench.support.yardsticks import read_rates


def gguf_file(bench: Bench, shape: str) -> tuple[Written, str]:
    """And what to call it."""
    bench.delete_models()
    file = published.write_gguf(bench.folder / "model.gguf", shape)
    return file, f"{shape}, {file.model.weight_bytes / 1e9:.2g} GB of {PUBLISHED[shape].mix},"


def against_bound(what: str, file: Written, run: Run, limits: Run) -> Figure:
    read, disk, memory = missed_share(run) * file.experts, limits["disk"], limits["memory"]
    seconds = max(read / disk, (file.experts + file.others) / memory)
    against = f"the bound of {read / 1e6:.0f} MB at {disk / 1e9:.2g} GB/s"
    against += f", and memory at {memory / 1e9:.0f} GB/s: {rate(1, seconds)}"
    return Figure(what, rate(1, run["seconds"]), against, seconds / run["seconds"], 0.8)


@job(
    smoke={"shape": "toy mixture", "memory_mib": 80, "length": 8, "steps": 4},
    disk_gb=19,
    peers=[LLAMA],
)
def gguf_30b(
    bench: Bench,
    shape: str = "Qwen3-30B-A3B",
    memory_mib: int = 4096,
    length: int = 256,
    steps: int = 64,
) -> Iterator[Figure]:
    """The second of two prompts of random ids, and its sampled answer. Tokens choose experts at
    random, so a cache helps less than on real text. The bound is that of `generate-35b`. llama.cpp
    is fed the same tokens, of which it takes a quarter in the small budget. There it maps the file,
    and its own process holds the rest of the machine's memory. With all memory, the answer comes
    twice, and llama.cpp has the faster of mapped and repacked weights."""
    (file, name), memory = gguf_file(bench, shape), memory_mib * MIB
    model = file.model
    first, second = (prompt_ids(model, 1, length, index) for index in range(2))
    answer = partial(warm_run, bench, model, steps=steps, **SAMPLED)
    tight = partial(answer, first, second, memory=memory)
    runs = bench.take_turns({"tight": tight}, read_rates(bench, file.model), repeats=1)
    ours, what = runs["tight"], f"{name} in {size(memory)}"
    yield against_bound(f"{what}, decoding", file, ours, runs)

    def llama(prompts: list[list[int]], tokens: list[int], repack: bool, room: int) -> Run:
        shapes.drop_from_page_cache(model.path)
        run = LLAMA.run(bench, "follow", model.path, prompts, tokens, repack, room)
        prompt, seconds, ballast = run["result"]
        return {"prompt": prompt, "seconds": seconds, "peak": run["peak"] - ballast}

    theirs = llama(first + second, ours["tokens"][: steps // 4], False, memory)
    figure = against_peer(f"{what}, decoding", 1, ours["seconds"], "llama.cpp", theirs, 6)
    yield figure._replace(headline=True)
    theirs["seconds"], what = theirs["prompt"], f"{what}, a prompt of {length} tokens"
    yield against_peer(what, length, ours["prompt"], "llama.cpp", theirs, 2)

    short = [second[0][:2]]
    ours = answer(short, short, memory=ample_memory())
    both = (llama(short, ours["tokens"], repack, 0) for repack in (False, True))
    theirs = min(both, key=lambda run: run["seconds"])
    yield against_peer(f"{name} in memory, decoding", 1, ours["seconds"], "llama.cpp", theirs, 1)


@job(smoke={"shape": "toy mixture", "memory_mib": 80, "tokens": 16}, disk_gb=20)
def lora_30b(
    bench: Bench, shape: str = "Qwen3-30B-A3B", memory_mib: int = 4096, tokens: int = 512
) -> Iterator[Figure]:
    """Rank 16, on the default targets. One run each."""
    (file, name), memory = gguf_file(bench, shape), memory_mib * MIB
    step = partial(bench.train_step, file.model, tokens, lora_rank=16)
    runs = bench.take_turns(tight_and_ample(step, memory), repeats=1)
    what = f"LoRA on {name} in {size(memory)}, {tokens} tokens a step"
    yield against_ample_memory(what, tokens, runs, 0.8)._replace(headline=True)


@job(smoke={"shape": "toy gpt-oss", "memory_mib": 80, "steps": 4}, disk_gb=27)
def mxfp4_20b(
    bench: Bench, shape: str = "gpt-oss-20b", memory_mib: int = 3072, steps: int = 32
) -> Iterator[Figure]:
    """As `generate-35b`. All but the experts is Q8_0 in the GGUF file, and bf16 in safetensors."""
    files = {
        "GGUF": gguf_file(bench, shape)[0],
        "safetensors": published.write_gpt_oss_folder(bench.folder / "model", shape),
    }
    memory = memory_mib * MIB
    for kind, file in files.items():
        prompts = [prompt_ids(file.model, 1, 1, index) for index in range(2)]
        step = partial(warm_run, bench, file.model, *prompts, steps, memory=memory, **SAMPLED)
        runs = bench.take_turns({kind: step}, read_rates(bench, file.model), repeats=1)
        what = f"{shape} in MXFP4, {file.model.weight_bytes / 1e9:.2g} GB of {kind},"
        yield against_bound(f"{what} in {size(memory)}", file, runs[kind], runs)


@job(
    short={"length": 128, "steps": 8},
    smoke={"shape": "toy", "length": 16, "steps": 2},
    disk_gb=2,
    peers=[LLAMA],
)
def gguf_in_memory(
    bench: Bench, shape: str = "SmolLM2-1.7B", length: int = 512, steps: int = 32
) -> Iterator[Figure]:
    """As `generate-granite`, with random weights and ids. llama.cpp repacks its weights."""
    file, name = gguf_file(bench, shape)
    yield from against_peers(bench, file.model, name, length, steps, 1.4, {1: 1.05, 8: 2})
