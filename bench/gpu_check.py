"""The CUDA back end and overspill.torch on a real GPU: ops, small jobs, budgets, and speed."""

import argparse
import concurrent.futures
import functools
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.peers import gpu as peers
from bench.support import cores, shapes
from bench.support.checklist import Check, Checklist
from bench.support.harness import BUILD, ROW_TOKENS, Bench, Failed, Skipped
from bench.support.machine import MIB, THREADS, ample_memory, description

CUDA = {"device": "cuda"}
# With a loss scale that skips no step.
F16 = {"dtype": "f16", "deepspeed": json.dumps({"fp16": {"enabled": True, "loss_scale": 256}})}
CLOSING_SECONDS = 15  # to start, and to delete the last model
OP_SECONDS, OP_RESTARTS = 30, 20
CORE_TOKENS = 32  # few, since one core has to multiply them twice: alone, and in the replay

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=8, help="that all of it may take")
parser.add_argument("--only", default="", help="the checks whose names have this in them")
parser.add_argument("--smoke", action="store_true", help="toy models, to see that it runs")
parser.add_argument("--scratch", default=BUILD, help="a folder for the models")
options = parser.parse_args()

FIRST_OPS = 14 if options.smoke else 0  # the last groups are quick
PROBE_BYTES = 1 << (20 if options.smoke else 30)  # that time the bus and RAM
STEP_TOKENS, LONG_CONTEXT, MANY_ROWS, DECODED = (
    (64, 130, 2, 2) if options.smoke else (16384, 8192, 64, 24)
)

checklist = Checklist(60 * options.minutes - CLOSING_SECONDS)
note, require, aim, attempt = checklist.note, checklist.require, checklist.aim, checklist.attempt
scratch = tempfile.TemporaryDirectory(prefix="bench-", dir=options.scratch)
bench = Bench(Path(scratch.name), repeats=1)
bench.checks_budgets = False  # within_budgets does, where the card's memory is not the host's

# ---- The machine


def find_libraries():
    """The bundle's own, the cuBLAS that came with PyTorch, and that of any toolkit."""
    nvidia = Path(torch.__file__).parent.parent / "nvidia"
    folders = [BUILD.parent / "libraries", *(f.parent for f in nvidia.glob("*/lib/libcublas.so.*"))]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    folders += Path("/usr/local").glob("cuda*/lib64")
    os.environ["LD_LIBRARY_PATH"] = ":".join(map(str, folders))


def write(shape):
    """In a smoke test, a toy of its kind."""
    if options.smoke:
        shape = shapes.SHAPES["toy mixture" if shape.experts else "toy"]
    return shapes.write_model(Path(tempfile.mkdtemp(dir=bench.folder), "model"), shape)


@functools.cache
def defaults(device):
    """The report of a dry run that is given no budget."""
    return generate(write(shapes.SHAPES["toy"]), device=device, dry_run="true")


def free_ram():
    """The default budget is four fifths of what is free, and knows a container's limit."""
    return min(ample_memory(), int(defaults("cpu")["memory_budget_bytes"] / 0.8 * 0.95))


def largest_that_fits(candidates, disk, ram=0, gpu=0):
    """Its name and its model, for so many bytes of each kind for a parameter."""
    room = [(disk, bench.free_disk_bytes()), (ram, free_ram())]
    room += [(gpu, defaults("cuda")["gpu_memory_budget_bytes"])] if gpu else []
    for name, shape in candidates.items():
        if options.smoke or all(each * shape.parameters <= free for each, free in room):
            return name, write(shape)
    needs = (f"{each * shape.parameters / 1e9:.0f}" for each in (disk, ram, gpu))
    raise Skipped("needs {} GB of disk, {} of RAM and {} of the card".format(*needs))


def named(*names):
    return {name: shapes.SHAPES[name] for name in names}


def check_card(name):
    """Without one, every check would fail for the same reason. PyTorch may still find it."""
    try:
        free = defaults("cuda")["gpu_memory_budget_bytes"]
    except Failed as failure:
        cause = str(failure).strip().splitlines()[-1]
        return note(name, cause, "FAILED" if peers.has_card() else "STOPPED")
    if options.smoke:
        note("a smoke test", "every model is a toy, whatever its row calls it")
    seen = torch.cuda.get_device_name() if peers.has_card() else "not seen by PyTorch"
    note(name, f"{seen}, with {free / 1e9:.1f} GB free; PyTorch {torch.__version__}")
    return note("the host", f"{description()}; {free_ram() / 1e9:.0f} GB for us")


def within_budgets(name, job, *arguments, **flags):
    """Runs a job, and checks its memory by the kernel's and the driver's own accounts."""
    if not peers.has_card():
        note(f"{name}: memory", "PyTorch sees no GPU", "skipped")
        return job(*arguments, **flags)
    torch.cuda.empty_cache()
    free = [torch.cuda.mem_get_info()[0]]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = pool.submit(job, *arguments, **flags)
        while not concurrent.futures.wait([running], 0.01).done:
            free.append(torch.cuda.mem_get_info()[0])
    run, taken = running.result(), free[0] - min(free)
    require(f"{name}: GPU memory / planned", taken / run["peak_gpu_memory_bytes"], 1)
    require(f"{name}: RAM / budget", run["peak"] / run["memory_budget_bytes"], 1)
    return run


# ---- Results


def check_ops(name):
    """A group that spoils the context, crashes or hangs ends the program, which then goes on from
    the next."""
    timeout = "timeout", "--foreground", "-sKILL", str(OP_SECONDS * options.minutes / 8)
    first = FIRST_OPS
    for _ in range(OP_RESTARTS):
        line = [*timeout, BUILD / "check_gpu_ops", str(first)]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as trial:
            for told in trial.stdout:
                group, result = told.strip().split(": ", 1)
                checklist.confirm(
                    f"{name}, {group}", result.removeprefix("FAILED "), "FAILED" not in result
                )
                first += 1
        if trial.returncode in (0, 1):
            return
        if trial.returncode != 2:
            note(f"{name}, group {first}", f"ended with status {trial.returncode}", "FAILED")
            first += 1


def generate(model, length=70, **flags):
    flags |= {"input": bench.rows(3, length, 1000), "max_new_tokens": 6}
    run = bench.overspill("generate", model.path, "--ignore-eos", **flags)
    rows = [] if "dry_run" in flags else map(json.loads, run["stdout"].splitlines())
    return run | {"figures": [sum(row["logprobs"]) for row in rows]}


def train(model, length=70, rate=1e-3, **flags):
    flags |= {"data": bench.rows(6, length, 1000), "per_device_train_batch_size": 2, "max_steps": 3}
    if "dry_run" in flags:
        return bench.overspill("train", model.path, **flags)
    run = bench.train(model.path, learning_rate=rate, save_strategy="no", **flags)
    return run | {"figures": [row[key] for row in run["log"] for key in ("loss", "grad_norm")]}


def require_close(name, ours, theirs, tolerance):
    """A figure that is not finite is logged as null."""
    pairs = zip(ours, theirs, strict=True)
    gaps = [abs(a / b - 1) if a is not None and math.isfinite(a) else math.inf for a, b in pairs]
    require(name, max(gaps), tolerance)


def check_job(shape, job, tolerance, flags, name):
    """With the least memory of both kinds, twice, and with all there is, against the CPU."""
    job = partial(job, write(shapes.SHAPES[shape]), 8 if options.smoke else 70, **flags)
    dry = CUDA | {"dry_run": "true"}
    least = {"gpu_memory": job(**dry)["minimum_gpu_memory_bytes"]}
    least["memory"] = job(**dry | least)["minimum_memory_bytes"]
    tight = within_budgets(name, job, **CUDA | least)["figures"]
    again, ample, cpu = (job(**each)["figures"] for each in (CUDA | least, CUDA, {}))
    require_close(f"{name}: off the CPU by", tight + ample, 2 * cpu, tolerance)
    checklist.confirm(f"{name}: repeats", "bit for bit", again == tight)


def check_wide_jobs(name):
    """Real widths, and a context that attention splits, take other kernels than small ones."""
    layers = {"1B": shapes.changed("1B", num_hidden_layers=2)}
    _, model = largest_that_fits(layers, disk=5, ram=17)

    def compare(name, job, length, tolerance, dtype):
        runs = (job(model, 8 if options.smoke else length, dtype=dtype, **on) for on in (CUDA, {}))
        require_close(name, *(run["figures"] for run in runs), tolerance)

    attempt(f"{name}: generate f32, off by", compare, generate, 400, 1e-3, "f32")
    attempt(f"{name}: train bf16, off by", compare, partial(train, rate=1e-4), 70, 0.03, "bf16")


# ---- PyTorch's path


def run_offloaded(function, *arguments, **budgets):
    if not peers.has_card():
        raise Skipped("PyTorch sees no GPU")
    if not importlib.util.find_spec("cffi"):
        raise Skipped("needs the package cffi")
    budgets["offload_dir"] = bench.folder
    return bench.python(f"bench.support.offloaded_gpu:{function}", "cuda", *arguments, budgets)[
        "result"
    ]


def check_offloaded_training(autocast, tolerance, name):
    """The weights take 336 MiB, and the head is cut in pieces."""
    half = str(peers.half()).removeprefix("torch.") if autocast else ""
    plain, ample, tight = run_offloaded(
        "train_all", 2048, 16, half, memory="512MiB", gpu_memory="192MiB"
    )
    require_close(f"{name}: off PyTorch by", tight["figures"], plain["figures"], tolerance)
    checklist.confirm(f"{name}: two budgets", "bit for bit", tight["figures"] == ample["figures"])
    require(f"{name}: GPU memory / budget", tight["held"] / tight["gpu_memory_budget_bytes"], 1)


def check_offloaded_streaming(name):
    run = run_offloaded("stream", 4096, 64, memory="3GiB", gpu_memory="256MiB")
    rate, ours = peers.bus_rate(PROBE_BYTES), run["sent"] / run["seconds"]
    note(name, f"{ours / 1e9:.1f} GB/s; bus {rate / 1e9:.1f} GB/s")
    aim(f"{name}: share sent ahead", run["ahead"] / run["sent"], 0.95)


# ---- Speed


def time_decoding(name, model, rows, length, flags):
    run = bench.generate(model, rows, length, 1 + DECODED, memory=free_ram(), **CUDA | flags)
    seconds = run["decode_seconds"] / run["decode_passes"]
    rate = run["decode_tokens"] / run["decode_seconds"]
    note(name, f"{1000 * seconds:.1f} ms a step, {rate:.0f} tokens/s, in {run['dtype']}")


def check_resident(name):
    size, model = largest_that_fits(named("7B", "3B", "1B"), disk=2.8, gpu=2.9)
    read = 2 * model.shape.multiplied / peers.card_memory_rate(PROBE_BYTES)
    note(f"{name} {size}: to read its weights", f"{1000 * read:.1f} ms")
    for what, rows, length, flags in [
        ("one row", 1, 2, {}),
        (f"{MANY_ROWS} rows", MANY_ROWS, 2, {}),
        (f"after {LONG_CONTEXT} tokens", 1, LONG_CONTEXT, {}),
        ("int4", 1, 2, {"quantize": "int4"}),
        ("int4, 8 rows", 8, 2, {"quantize": "int4"}),
    ]:
        attempt(f"{name} {size}: {what}", time_decoding, model, rows, length, flags)


def check_mixture(name):
    size, model = largest_that_fits(named("Granite"), disk=2.1, ram=2.3, gpu=2.9)
    in_ram = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}
    for what, flags in {"resident": {}, "from RAM": {"deepspeed": json.dumps(in_ram)}}.items():
        attempt(f"{name} {size}: {what}", time_decoding, model, 1, 2, flags)


def compare_with_accelerate(name, folder, ours):
    theirs = peers.accelerate_token_seconds(folder, 4096 * MIB, free_ram())
    aim(f"{name} ({theirs:.2f} s)", theirs / ours, 2)


def check_streaming(name):
    size, model = largest_that_fits(named("13B", "7B", "3B"), disk=2.1, ram=2.3)
    name, flags = f"{name} {size}", CUDA | {"gpu_memory": "4GiB", "memory": free_ram()}
    run = within_budgets(name, bench.decode_step, model, 1, DECODED // 2, **flags)
    kept, seconds = run["gpu_state"]["weights"]["resident_bytes"], run["seconds"]
    sent = max(run["gpu_uploaded_bytes"] - kept, 0) / (1 + DECODED // 2)
    rate = peers.bus_rate(PROBE_BYTES)
    note(name, f"{seconds:.3f} s and {sent / 1e9:.2f} GB a token; bus {rate / 1e9:.1f} GB/s")
    aim(f"{name}: share of the bus", sent / seconds / rate, 0.9)
    attempt(f"{name}: times accelerate", compare_with_accelerate, model.path, seconds)


def compare_with_pytorch(name, shape, ours):
    rows = -(-STEP_TOKENS // ROW_TOKENS)
    try:
        theirs = peers.resident_step_seconds(shape, rows, STEP_TOKENS // rows)
    except torch.OutOfMemoryError:
        raise Skipped("does not fit the card") from None
    note(name, f"{theirs:.2f} s a step; we take {ours / theirs:.2f} times that")


def check_training(name):
    size, model = largest_that_fits(named("3B", "1B"), disk=5, ram=17)
    name, count = f"{name} {size}", model.shape.parameters
    flags = CUDA | {"gpu_memory": "8GiB", "memory": free_ram()}
    flags |= F16 if peers.half() == torch.float16 else {}
    run = within_budgets(name, bench.train_step, model, STEP_TOKENS, 4, **flags)
    note(name, f"{run['seconds']:.2f} s a step")
    # A weight goes up twice. An update reads 14 bytes and writes 12, and the copies touch 6.
    bounds = {
        "GPU": 6 * count * STEP_TOKENS / peers.product_rate(round((PROBE_BYTES / 16) ** 0.5)),
        "bus": 4 * count / peers.bus_rate(PROBE_BYTES),
        "RAM": 32 * count / peers.memory_rate(PROBE_BYTES),
    }
    note(
        f"{name}: bounds", ", ".join(f"{part} {seconds:.2f} s" for part, seconds in bounds.items())
    )
    aim(f"{name}: share of the bound", max(bounds.values()) / run["seconds"], 0.8)
    attempt(f"{name}: PyTorch, all resident", compare_with_pytorch, model.shape, run["seconds"])


def check_cores(size, name):
    """All the cores, and also the default number if a container's quota makes that fewer."""
    _, model = largest_that_fits(
        {size: cores.LAYERS[size]._replace(num_hidden_layers=1)}, disk=5, ram=17
    )

    def compare(name, case):
        def seconds(threads, replayed=False):
            flags = {"threads": threads, "memory": free_ram()}
            return cores.time_pass(bench, model, case, CORE_TOKENS, replayed, **flags)["seconds"]

        one = seconds(1)
        for threads in sorted({THREADS, defaults("cpu")["threads"]}):
            real, replay = (one / seconds(threads, replayed) for replayed in (False, True))
            gains = f"{real:.1f} times as fast on {threads}, and {replay:.1f} in the replay"
            note(name, f"{one:.3f} s on one; {gains}")

    for what, case in cores.CASES.items():
        attempt(f"{name}: {what}", compare, case)


# ---- All of it. The shares are about the seconds that each should take.

F32, BF16 = {"dtype": "f32"}, {"dtype": "bf16"}
CHECKS = [
    Check("ops", 30, check_ops),
    Check("generate f32", 10, partial(check_job, "tiny", generate, 1e-4, F32)),
    Check("generate int4", 10, partial(check_job, "tiny", generate, 0.05, {"quantize": "int4"})),
    Check("train f32", 10, partial(check_job, "tiny", train, 1e-3, F32)),
    Check("train bf16", 10, partial(check_job, "tiny", train, 0.03, BF16)),
    Check("train f16", 10, partial(check_job, "tiny", train, 0.03, F16)),
    Check("LoRA bf16", 10, partial(check_job, "tiny", train, 0.03, BF16 | {"lora_rank": 8})),
    Check("mixture, generate", 10, partial(check_job, "toy mixture", generate, 1e-4, F32)),
    Check("mixture, train", 10, partial(check_job, "toy mixture", train, 1e-3, F32)),
    Check("two layers of 1B", 25, check_wide_jobs),
    Check("overspill.torch f32", 20, partial(check_offloaded_training, False, 1e-3)),
    Check("overspill.torch autocast", 20, partial(check_offloaded_training, True, 0.03)),
    Check("overspill.torch streaming", 15, check_offloaded_streaming),
    Check("decode", 15, check_mixture),
    Check("decode resident", 65, check_resident),
    Check("cores, a layer of 7B", 25, partial(check_cores, "7B")),
    Check("cores, a layer of a 30B mixture", 25, partial(check_cores, "30B mixture")),
    Check("train", 60, check_training),
    Check("decode streamed", 60, check_streaming),
    Check("cores, a layer of 70B", 40, partial(check_cores, "70B")),
]


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    find_libraries()
    checks = [check for check in CHECKS if options.only in check.name]
    checks.insert(0, Check("the card", 20, check_card))
    try:
        for index, check in enumerate(checks):
            checklist.run(check, sum(later.share for later in checks[index + 1 :]))
            if checklist.rows[0][2] == "STOPPED":
                return 1
            bench.clear()
    except KeyboardInterrupt:
        note(check.name, "interrupted", "FAILED")
    print(checklist.table(), flush=True)
    return checklist.has_failed()


with scratch:
    sys.exit(main())
