"""Mixtures of experts and hybrid models."""

import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bench.jobs import training
from bench.peers.catalog import LLAMA, PYTORCH
from bench.support import shapes
from bench.support.figure import Figure, against_peer, rate, size
from bench.support.harness import Bench, Run
from bench.support.job import GRANITE, download, job
from bench.support.machine import GIB, MIB, ample_memory
from bench.support.shapes import Model
from bench.support.texts import english
from bench.support.yardsticks import read_rates

SAMPLED = {"temperature": 1, "seed": 1}  # greedy tokens of random weights would loop
QUESTIONS = [
    "Explain how vaccines train the immune system.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell me a short story about a lighthouse keeper.",
    "What caused the French Revolution?",
]
Ids = list[list[int]]


def open_model(bench: Bench, name: str) -> Model:
    """The real Granite, or random weights of any other shape."""
    return Model(download(GRANITE), shapes.SHAPES[name]) if name == "Granite" else bench.model(name)


def prompt_ids(model: Model, rows: int, length: int, first_paragraph: int = 0) -> Ids:
    """Prose if the model is real, since that decides how many experts a batch shares."""
    path = model.path / "tokenizer.json"
    if not path.exists():
        random = np.random.default_rng(first_paragraph)
        return list(random.integers(3, model.shape.vocab_size, (rows, length)).tolist())
    tokenizer, paragraphs = Tokenizer.from_file(str(path)), english()[first_paragraph:]
    texts = (" ".join(paragraphs[40 * row :][:40]) for row in range(rows))
    return [tokenizer.encode(text).ids[:length] for text in texts]


def second_call(folder: str, first: Ids, second: Ids, steps: int, options: dict[str, Any]) -> Run:
    """In a process of its own. The first call reads the weights, and the second is timed."""
    import overspill

    options |= {"max_new_tokens": 1 + steps, "ignore_eos": True, "draft": "none"}
    with overspill.init_inference(folder, progress=False, **options) as engine:
        engine.generate(first)
        before, start = engine.report(), time.perf_counter()
        answers = engine.generate(second)
        seconds, after = time.perf_counter() - start, engine.report()
    added = {key: after[key] - before[key] for key in after if key.startswith(("decode", "expert"))}
    decoding = added["decode_seconds"]
    added["tokens"] = answers[0]["token_ids"]
    return added | {"prompt": seconds - decoding, "seconds": decoding / added["decode_passes"]}


def warm_run(bench: Bench, model: Model, first: Ids, second: Ids, steps: int, **flags: Any) -> Run:
    """The seconds of the `prompt` and of the mean step, with the report's counts of experts."""
    options = {"memory": ample_memory()} | flags
    run = bench.python(f"{__name__}:second_call", model.path, first, second, steps, options)
    return dict(run["result"])


def missed_share(run: Run) -> float:
    """Of the experts that a `warm_run` used, those that had to be read."""
    return (run["expert_tile_reads"] - run["expert_tile_vain_reads"]) / run["expert_tile_uses"]


def against_peers(
    bench: Bench,
    model: Model,
    name: str,
    length: int,
    steps: int,
    prompt_target: float,
    batches: dict[int, float],
) -> Iterator[Figure]:
    """`batches` has a target for each size. The faster peer sets it. Only a mixture meets
    transformers."""
    gguf = model.path if model.path.is_file() else bench.folder / "model.gguf"
    prompts = [prompt_ids(model, rows, length // rows) for rows in batches]
    ours = {
        f"decoding at batch {rows}": partial(
            warm_run, bench, model, prompt_ids(model, rows, length // rows, 20), ids, steps
        )
        for rows, ids in zip(batches, prompts, strict=True)
    }

    def by_index(run: Run) -> Run:
        """Only a run's own numbers get their median taken."""
        return run | {str(i): seconds for i, seconds in enumerate(run["result"])}

    def llama() -> Run:
        if not gguf.exists():
            writer = "bench.peers.gguf_files:write_from_folder"
            LLAMA.run(bench, writer, gguf, model.shape, model.path)
        return by_index(LLAMA.run(bench, "continue_rows", gguf, prompts, steps))

    runs = bench.take_turns(ours, {"llama.cpp": llama}, repeats=2)
    peers = {"llama.cpp": runs["llama.cpp"]}
    if model.shape.experts:
        peers["transformers"] = by_index(PYTORCH.run(bench, "continue_rows", model.path, prompts))
    cases = [(f"a prompt of {length} tokens", length, runs[next(iter(ours))]["prompt"], "0")]
    for i, (what, rows) in enumerate(zip(ours, batches, strict=True)):
        cases.append((what, rows, runs[what]["seconds"], str(2 * i + 1)))
    targets = [prompt_target, *batches.values()]
    for (what, tokens, seconds, index), target in zip(cases, targets, strict=True):
        for place, (peer, run) in enumerate(sorted(peers.items(), key=lambda x: x[1][index])):
            theirs = run | {"seconds": run[index]}
            figure = against_peer(
                f"{name} in memory, {what}", tokens, seconds, peer, theirs, target
            )
            yield figure._replace(at_least=None) if place else figure


@job(short={"questions": 1, "tokens": 16}, smoke={"questions": 1, "tokens": 2}, downloads=[GRANITE])
def expert_cache(bench: Bench, questions: int = 4, tokens: int = 96) -> Iterator[Figure]:
    """The real model answers four questions, one after the other. The figure is of decoding: a run
    that stops at each answer's first token is subtracted."""
    folder, path = download(GRANITE), bench.folder / "questions.jsonl"
    rows = [{"messages": [{"role": "user", "content": text}]} for text in QUESTIONS[:questions]]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    generate = partial(
        bench.overspill, "generate", folder, input=path, batch_size=1, draft="none", ignore_eos=True
    )
    plan = generate(max_new_tokens=1 + tokens, memory=4 * GIB, dry_run=True)
    memory = plan["planned_memory_bytes"] - plan["state"]["experts"]["bytes"] // 2

    def answer(count: int) -> Run:
        run = generate(max_new_tokens=count, memory=memory)
        return run | {"seconds": run["wall"]}

    run = bench.take_turns({"answers": partial(answer, 1 + tokens)}, repeats=1)["answers"]
    prompts = answer(1)
    reads, uses = (run[key] - prompts[key] for key in ("expert_tile_reads", "expert_tile_uses"))
    held = run["state"]["experts"]["resident_bytes"] / run["state"]["experts"]["bytes"]
    what = f"Granite in {size(memory)}, with room for {held:.0%} of its experts"
    speed = rate(run["decode_tokens"], run["decode_seconds"])
    measured = f"reads {reads / uses:.1%} of those that it uses, at {speed}"
    yield Figure(what, measured, "", 100 * reads / uses, at_most=30, unit="%")


@job(
    short={"length": 64, "steps": 8},
    smoke={"shape": "toy mixture", "length": 16, "steps": 2},
    disk_gb=3,
    downloads=[GRANITE],
    peers=[LLAMA, PYTORCH],
)
def generate_granite(
    bench: Bench, shape: str = "Granite", length: int = 512, steps: int = 32
) -> Iterator[Figure]:
    """The real model continues the same prose on each side: one prompt, and eight of an eighth of
    its length. Each side has its weights loaded. Our time for the prompt is that of a whole call,
    less its decoding. transformers has its faster type, and eager or grouped experts."""
    model = open_model(bench, shape)
    yield from against_peers(bench, model, shape, length, steps, 1.2, {1: 1.2, 8: 1.2})


@job(
    short={"length": 64, "steps": 8},
    smoke={"shape": "toy hybrid", "length": 16, "steps": 2},
    disk_gb=4,
    peers=[LLAMA],
)
def generate_hybrid(
    bench: Bench, shape: str = "Qwen3.5-0.8B", length: int = 512, steps: int = 32
) -> Iterator[Figure]:
    """As `generate-granite`, with random weights and ids."""
    yield from against_peers(bench, bench.model(shape), shape, length, steps, 1, {1: 1})


@job(smoke={"shape": "toy hybrid mixture", "memory_mib": 96, "steps": 4}, disk_gb=12)
def generate_35b(
    bench: Bench,
    shape: str = "Qwen3.5-35B-A3B",
    memory_mib: int = 6144,
    steps: int = 48,
) -> Iterator[Figure]:
    """The second of two sampled answers, from as many layers as the disk holds. The bound is
    the longer of two times: the disk's for the experts that the cache lacked, and the memory's for
    all weights that a token meets. The next token's experts are unknown until the head is done,
    so the second row adds the head's time to the disk's."""
    bench.delete_models()
    room = bench.free_disk_bytes() - 4 * GIB
    layers = shapes.SHAPES[shape].num_hidden_layers
    while 2 * shapes.changed(shape, num_hidden_layers=layers).parameters > room:
        layers -= shapes.ATTENTION_INTERVAL
    model, memory = bench.model(shape, num_hidden_layers=layers), memory_mib * MIB
    prompts = [prompt_ids(model, 1, 1, index) for index in range(2)]
    step = partial(warm_run, bench, model, *prompts, steps, memory=memory, **SAMPLED)
    runs = bench.take_turns({"decoding": step}, read_rates(bench, model), repeats=2)
    run = runs["decoding"]
    read = missed_share(run) * 2 * model.shape.experts_per_token * model.shape.expert_parameters
    on_disk, in_memory = read / runs["disk"], 2 * model.shape.multiplied / runs["memory"]
    in_head = 2 * model.shape.vocab_size * model.shape.hidden_size / runs["memory"]
    limits = f"{read / 1e6:.0f} MB at {runs['disk'] / 1e9:.2g} GB/s"
    limits += f", and memory at {runs['memory'] / 1e9:.0f} GB/s"
    what = f"{shape} with {layers} layers, {size(model.weight_bytes)}, in {size(memory)}"
    for name, seconds, target in [
        (f"the bound of {limits}", max(on_disk, in_memory), 0.8),
        ("with no reads during the head", max(on_disk + in_head, in_memory), None),
    ]:
        against = f"{name}: {rate(1, seconds)}"
        yield Figure(what, rate(1, run["seconds"]), against, seconds / run["seconds"], target)


@job(short={"layers": 2, "steps": 32}, smoke={"shape": "toy mixture", "steps": 2}, disk_gb=8)
def many_experts(
    bench: Bench, shape: str = "Granite", layers: int = 6, steps: int = 128
) -> Iterator[Figure]:
    """A few layers of random weights, with a small vocabulary so that they take most of the time.
    The same answer is sampled twice, so the second time finds all of its experts in memory."""
    few = shapes.SHAPES[shape].experts
    ours = {}
    for experts in (few, 10 * few):
        model = bench.model(shape, num_hidden_layers=layers, vocab_size=4096, experts=experts)
        ids = prompt_ids(model, 1, 2)
        ours[f"{experts} experts"] = partial(warm_run, bench, model, ids, ids, steps, **SAMPLED)
    small, large = (run["seconds"] for run in bench.take_turns(ours).values())
    what = f"{layers} layers of {shape}'s shape with {10 * few} experts, in memory"
    against = f"with {few}: {1e3 * small:.1f} ms"
    yield Figure(what, f"{1e3 * large:.1f} ms a token", against, large / small, at_most=1.2)


@job(
    short={"tokens": 128},
    smoke={"shape": "toy mixture", "tokens": 16},
    downloads=[GRANITE],
    peers=[PYTORCH],
)
def lora_granite(bench: Bench, shape: str = "Granite", tokens: int = 1024) -> Iterator[Figure]:
    """Rank 16, on attention's four projections. One run each. Ours is the fourth step, and theirs
    the fastest of a row at a time and all at once, with eager and with grouped experts."""
    model = open_model(bench, shape)
    step = partial(training.fourth_step, bench, model, tokens, lora_rank=16)
    seconds = bench.take_turns({"in memory": step}, repeats=1)["in memory"]["seconds"]
    theirs = PYTORCH.run(bench, "train_mixture", model.path, tokens, 16)
    what = f"LoRA on {shape} in memory, {tokens} tokens a step"
    yield against_peer(what, tokens, seconds, "PEFT", theirs | {"seconds": theirs["result"]}, 1.3)


@job(smoke={"shape": "toy mixture", "tokens": 16}, disk_gb=25, downloads=[GRANITE], peers=[PYTORCH])
def train_granite(
    bench: Bench, shape: str = "Granite", memory_mib: int = 1024, tokens: int = 0
) -> Iterator[Figure]:
    """One run each, with the tokens a step chosen as in `train-1b`. State that moves once is read
    and written once: 30 bytes a parameter."""
    model, memory = open_model(bench, shape), memory_mib * MIB
    tokens = tokens or training.balanced_step_tokens(bench, model)
    step = partial(bench.train_step, model, tokens)
    runs = bench.take_turns(training.tight_and_ample(step, memory), repeats=1)
    what = f"Fine-tune {shape} in {size(memory)}, {tokens} tokens a step"
    yield training.against_ample_memory(what, tokens, runs, 0.8)
    yield training.state_moved(what, model, runs["tight"])
