"""Any PyTorch model."""

import collections
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench.jobs.generation import cached_bytes, streamed_bytes
from bench.peers.catalog import DEEPSPEED_OPS, PYTORCH
from bench.support import shapes
from bench.support.figure import Figure, against_peer, rate, size
from bench.support.harness import ROOT, Bench, Failed, Run, Skipped
from bench.support.job import GRANITE, download, job
from bench.support.machine import GIB, MIB, ample_memory
from bench.support.t5 import T5_SHAPES
from bench.support.yardsticks import disk_read_rate

SCRIPTS = "bench.peers.offloaded"


def script(bench: Bench, function: str, *arguments: object) -> Run:
    """Our side. A result that is a number is its `seconds`."""
    if not (bench.build / "python/overspill/torch/_loading.py").exists():
        raise Skipped(f"{bench.build} cannot offload a PyTorch model")
    run = bench.python(f"{SCRIPTS}:{function}", *arguments)
    return run | (run["result"] if isinstance(run["result"], dict) else {"seconds": run["result"]})


def accelerate(bench: Bench, *arguments: object, **settings: Any) -> Run:
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        run = PYTORCH.run(bench, f"{SCRIPTS}:accelerate_token", *arguments, scratch, settings)
    return run | {"seconds": run["result"]}


@job(short={"every": 20}, smoke={"every": 1000})
def architectures(bench: Bench, every: int = 1) -> Iterator[Figure]:
    """A tiny model of each causal, masked and sequence-to-sequence architecture in transformers
    generates and takes a training step, offloaded and not. Agreeing means to 1e-4 of each result's
    norm, with ops whole and cut, and bit for bit between two budgets."""
    sweep = "bench.support.architectures:outcomes"
    run = bench.python(sweep, bench.folder, every, wrapper=("HF_HUB_OFFLINE=1",))
    names = collections.defaultdict(list)
    for name, outcome in run["result"].items():
        names[outcome].append(name)
    tried = len(run["result"]) - len(names["untried"])
    agree, wrong = len(names["exact"]) + len(names["close"]), names["wrong"]
    share = 100 * agree / tried
    measured = f"{agree}, or {share:.0f}%; {len(names['exact'])} of them bit for bit"
    against = f"{tried} that run in plain PyTorch, of {len(run['result'])}"
    yield Figure("Architectures that agree", measured, against, share, at_least=95, unit="%")
    raising = names["refused"] + names["failed"]
    yield Figure("Those that raise", ", ".join(raising) or "none", "", len(raising), unit=" ")
    yield Figure(
        "Those that differ", ", ".join(wrong) or "none", "", len(wrong), at_most=0, unit=" "
    )


@job(
    short={"shape": "1B", "memory_mib": 512},
    smoke={"shape": "toy", "steps": 1},
    disk_gb=27,
    peers=[PYTORCH],
)
def torch_generate(
    bench: Bench, shape: str = "13B", memory_mib: int = 2048, steps: int = 3
) -> Iterator[Figure]:
    """One run each of `generate` in bf16: the mean of three tokens, after the first. With all
    memory the second is left out too, since both sides are still filling RAM. accelerate keeps
    three quarters of the memory, and maps the rest from the model's files."""
    model, memory = bench.model(shape), memory_mib * MIB
    token = partial(script, bench, "our_token", model.path, steps)
    runs = bench.take_turns(
        {"tight": partial(token, 1, memory, bench.folder)},
        {"disk": partial(disk_read_rate, bench, model)},
        repeats=1,
    )
    seconds, bound = runs["tight"]["seconds"], streamed_bytes(model, memory) / runs["disk"]
    measured = f"{seconds:.2f} s a token, peak {size(runs['tight']['peak'])}"
    against = f"the disk's bound at {runs['disk'] / 1e9:.2f} GB/s: {bound:.2f} s"
    yield Figure(
        f"`generate` on {shape} in {size(memory)}", measured, against, bound / seconds, 0.85
    )

    memory = ample_memory()
    seconds = token(2, memory - GIB, bench.folder)["seconds"]  # the imports are outside the budget
    theirs = accelerate(bench, model.path, steps, 2, memory * 4 // 5)
    theirs["cached"] = cached_bytes(bench, *model.weights)
    what = f"`generate` on {shape} in {size(memory)}"
    yield against_peer(what, 1, seconds, "accelerate", theirs, 1)


@job(
    short={"shape": "135M", "memory_mib": 256, "tokens": 128},
    smoke={"shape": "toy", "tokens": 16},
    disk_gb=25,
    peers=[DEEPSPEED_OPS],
)
def torch_train(
    bench: Bench, shape: str = "1B", memory_mib: int = 2048, tokens: int = 1024
) -> Iterator[Figure]:
    """One step each in f32, a row of 512 tokens at a time, after short ones that make the state.
    Ours applies the update of the step before it. The peaks are those of the whole processes."""
    model, memory = bench.model(shape), memory_mib * MIB
    step = partial(script, bench, "our_step", model.path, tokens, memory, bench.folder)
    ours = bench.take_turns({"tight": step}, repeats=1)["tight"]
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        theirs = DEEPSPEED_OPS.run(bench, "train", model.path, tokens, scratch, True, False)
    theirs["seconds"] = theirs["result"]
    what = f"Fine-tune {shape} in {size(memory)}, {tokens} tokens a step"
    yield against_peer(what, tokens, ours["seconds"], "DeepSpeed stage 3 on NVMe", theirs, 1.4)
    measured, against = f"peak {size(ours['peak'])}", f"DeepSpeed: {size(theirs['peak'])}"
    yield Figure(what, measured, against, ours["peak"] / theirs["peak"], at_most=0.2)


@job(
    short={"decoded": "135M", "tokens": 128, "rounds": 1},
    smoke={"trained": "toy", "decoded": "toy", "tokens": 16, "steps": 2, "rounds": 1},
    disk_gb=3,
    peers=[PYTORCH],
)
def torch_resident(
    bench: Bench,
    trained: str = "135M",
    decoded: str = "1B",
    tokens: int = 1024,
    steps: int = 12,
    rounds: int = 3,
) -> Iterator[Figure]:
    """Both sides alternate in one process, three times. Training is in f32, against fused AdamW.
    Decoding is twelve tokens of `generate` in bf16."""
    rest = rounds, ample_memory() // 2, bench.folder
    cases = {
        f"Fine-tune {trained} resident, {tokens} tokens a step": partial(
            script, bench, "resident_steps", bench.model(trained).path, tokens, *rest
        ),
        f"`generate` on {decoded} resident": partial(
            script, bench, "resident_tokens", bench.model(decoded).path, steps, *rest
        ),
    }
    runs = bench.take_turns(cases, repeats=1)
    for (what, run), count, target in zip(runs.items(), (tokens, 1), (0.9, 0.85), strict=True):
        measured, against = rate(count, run["seconds"]), f"PyTorch: {rate(count, run['theirs'])}"
        yield Figure(what, measured, against, run["theirs"] / run["seconds"], target)


@job(
    short={"steps": 8},
    smoke={"layers": 4, "steps": 2},
    disk_gb=6,
    downloads=[GRANITE],
    peers=[PYTORCH],
)
def torch_experts(bench: Bench, layers: int = 24, steps: int = 24) -> Iterator[Figure]:
    """The real Granite 3.1 1B-A400M samples 24 tokens in bf16. The first pass starts with nothing
    in RAM, so it also reads what is no expert. accelerate gets the same budget, and beyond it the
    page cache."""
    folder, settings = download(GRANITE), {"num_hidden_layers": layers}
    decode = partial(script, bench, "routed_tokens", folder, steps, bench.folder, settings)
    run = bench.take_turns({"half": decode}, repeats=1)["half"]
    what = f"Granite in {size(run['memory'])}, half its size"
    for name, read, against, routed, most in [
        ("the first token", run["first"], "its experts and all else", run["needs"], 1.02),
        ("a later token", run["later"], "its experts", run["experts"], 1),
    ]:
        shown = f"{size(read)} read", f"{against}: {size(routed)}"
        yield Figure(f"{what}, {name}", *shown, read / routed, at_most=most)
    theirs = accelerate(bench, folder, min(steps, 6), 1, run["memory"], **settings)
    yield against_peer(what, 1, run["seconds"], "accelerate", theirs, 1)._replace(at_least=None)


@job(short={"layers": 1}, smoke={"shape": "toy", "ranks": 2}, disk_gb=15, peers=[PYTORCH])
def torch_ranks(
    bench: Bench, shape: str = "3B", layers: int = 24, ranks: int = 4, memory_mib: int = 640
) -> Iterator[Figure]:
    """A T5 with an added layer under Lightning, in f32, with 640 MiB and 16 tokens a rank: the
    start, and one step with its update. With less than 60 GB of free disk, it gets fewer layers.
    Lightning's DeepSpeed strategy needs a GPU, so the peer is the size of plain PyTorch's state."""
    bench.delete_models()
    room = (bench.free_disk_bytes() - 2 * GIB) / 20  # the model, 16 bytes of state, and slack
    t5 = T5_SHAPES[shape]._replace(num_layers=min(layers, T5_SHAPES[shape].num_layers))
    while t5.num_layers > 1 and t5.parameters > room:
        t5 = t5._replace(num_layers=t5.num_layers - 1)
    folder = shapes.write_model(bench.folder / "t5", t5).path
    settings = f"PYTHONPATH={ROOT}:{bench.program('python')}", "GLOO_SOCKET_IFNAME=lo"
    program = "env", *settings, sys.executable, "-m", "bench.peers.t5_ranks"
    bench.measure(*program, folder, ranks, memory_mib * MIB, bench.folder)
    runs = [json.loads((bench.folder / f"rank-{i}.json").read_text()) for i in range(ranks)]
    if not all(math.isfinite(run["loss"]) for run in runs):
        raise Failed("a rank's loss is not finite")
    added, start, step = (max(run[key] for run in runs) for key in ("added", "start", "step"))
    times = f"{start:.0f} s to start, {step:.0f} s a step"
    what = f"T5 of {t5.parameters / 1e9:.2g}B on {ranks} ranks: {times}"
    measured = f"{size(added)} a rank, above {size(runs[0]['imports'])} of imports"
    against = f"PyTorch would hold {size(16 * t5.parameters)} a rank"
    yield Figure(what, measured, against, added / MIB, at_most=1024, unit=" MiB")
