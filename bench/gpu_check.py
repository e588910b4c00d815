"""The CUDA back end and overspill.torch on a real GPU: ops, small jobs, budgets, and speed."""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.peers import gpu as peers
from bench.support import shapes
from bench.support.harness import BUILD, ROW_TOKENS, Bench, Failed, Skipped
from bench.support.machine import MIB, ample_memory

START, LAST_START_SECONDS = time.monotonic(), 480
CUDA = {"device": "cuda"}
# With a loss scale that skips no step.
F16 = {"dtype": "f16", "deepspeed": json.dumps({"fp16": {"enabled": True, "loss_scale": 256}})}
DECODED_TOKENS = 25
HALF = str(peers.HALF).removeprefix("torch.")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--small", choices=shapes.SHAPES, default="tiny", help="checked against the CPU"
)
parser.add_argument("--shape", choices=shapes.SHAPES, default="3B", help="the model to train")
parser.add_argument("--decoded", choices=shapes.SHAPES, default="13B", help="the model to decode")
parser.add_argument("--tokens", type=int, default=16384, help="of a training step")
parser.add_argument("--probe", type=int, default=1 << 30, help="bytes that time the bus and RAM")
parser.add_argument("--scratch", default=BUILD, help="a folder for the models")
options = parser.parse_args()

scratch = tempfile.TemporaryDirectory(prefix="bench-", dir=options.scratch)
bench = Bench(Path(scratch.name), repeats=1)
bench.checks_budgets = False  # within_budgets does, where the card's memory is not the host's
small = shapes.write_model(bench.folder / "small", shapes.SHAPES[options.small]).path
table = []


def note(name, result, verdict=""):
    table.append((name, result, verdict))
    print(f"{time.monotonic() - START:4.0f} s  {name}: {result} {verdict}", file=sys.stderr)


def require(name, value, at_most):
    note(name, f"{value:.3g}, at most {at_most:g}", "ok" if value <= at_most else "FAILED")


def aim(name, value, at_least):
    note(name, f"{value:.2f}, target {at_least}", "met" if value >= at_least else "MISSED")


def attempt(name, check, *arguments):
    try:
        if time.monotonic() - START > LAST_START_SECONDS:
            raise Skipped("out of time")
        check(name, *arguments)
    except (Skipped, ImportError, torch.OutOfMemoryError) as cause:
        note(name, str(cause).split(". ")[0], "skipped")
    except Failed as failure:
        print(failure, file=sys.stderr)
        note(name, str(failure).strip().splitlines()[-1][:80], "FAILED")


def find_libraries():
    """The bundle's own, and the cuBLAS that came with PyTorch."""
    nvidia = Path(torch.__file__).parent.parent / "nvidia"
    folders = [BUILD.parent / "libraries", *(f.parent for f in nvidia.glob("*/lib/libcublas.so.*"))]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    os.environ["LD_LIBRARY_PATH"] = ":".join(map(str, folders))


def require_a_card():
    """Or every check would fail, each for the same reason. PyTorch may still find one."""
    try:
        generate(**CUDA, dry_run="true")
    except Failed as failure:
        if peers.DEVICE != "cuda":
            sys.exit(str(failure).strip().splitlines()[-1])


def within_budgets(name, job, *arguments, **flags):
    """Runs a job, and checks its memory by the kernel's and the driver's own accounts."""
    if peers.DEVICE != "cuda":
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


def check_ops(_):
    for line in bench.measure(BUILD / "check_gpu_ops")["stdout"].splitlines():
        note(*f"ops, {line}".split(": "), "ok")


def generate(**flags):
    flags |= {"input": bench.rows(3, 70, 1000), "max_new_tokens": 6}
    run = bench.overspill("generate", small, "--ignore-eos", **flags)
    rows = [] if "dry_run" in flags else map(json.loads, run["stdout"].splitlines())
    return run | {"figures": [sum(row["logprobs"]) for row in rows]}


def train(**flags):
    flags |= {"data": bench.rows(6, 70, 1000), "per_device_train_batch_size": 2, "max_steps": 3}
    if "dry_run" in flags:
        return bench.overspill("train", small, **flags)
    run = bench.train(small, learning_rate=1e-3, **flags)
    return run | {"figures": [row[key] for row in run["log"] for key in ("loss", "grad_norm")]}


def check_job(name, job, tolerance, flags):
    """With the least memory of both kinds, twice, and with all there is, against the CPU."""
    dry = CUDA | flags | {"dry_run": "true"}
    least = {"gpu_memory": job(**dry)["minimum_gpu_memory_bytes"]}
    least["memory"] = job(**dry | least)["minimum_memory_bytes"]
    tight = within_budgets(name, job, **CUDA | flags | least)
    again, ample, cpu = job(**CUDA | flags | least), job(**CUDA | flags), job(**flags)
    pairs = zip(tight["figures"] + ample["figures"], 2 * cpu["figures"], strict=True)
    require(f"{name}: off the CPU by", max(abs(a / b - 1) for a, b in pairs), tolerance)
    note(
        f"{name}: repeats",
        "bit for bit",
        "ok" if again["figures"] == tight["figures"] else "FAILED",
    )


@contextlib.contextmanager
def large_model(shape, ram_bytes, disk_bytes):
    if ample_memory() < ram_bytes or bench.free_disk_bytes() < disk_bytes:
        raise Skipped(f"needs {ram_bytes / 1e9:.0f} GB of RAM and {disk_bytes / 1e9:.0f} of disk")
    try:
        yield shapes.write_model(bench.folder / "model", shape)
    finally:
        shutil.rmtree(bench.folder / "model", ignore_errors=True)


def compare_with_accelerate(name, folder, ours):
    theirs = peers.accelerate_token_seconds(folder, 4096 * MIB, ample_memory())
    aim(f"{name} ({theirs:.2f} s)", theirs / ours, 2)


def check_decoding(name):
    shape = shapes.SHAPES[options.decoded]
    flags = CUDA | {"gpu_memory": "4GiB", "input": bench.rows(1, 4, 1000), "draft": "none"}
    flags["memory"] = ample_memory()
    with large_model(shape, 2.3 * shape.parameters, 2.1 * shape.parameters) as model:
        words = ("generate", model.path, "--ignore-eos")
        run = within_budgets(name, bench.overspill, *words, max_new_tokens=DECODED_TOKENS, **flags)
        seconds = run["decode_seconds"] / run["decode_passes"]  # after the one that loads
        kept = run["gpu_state"]["weights"]["resident_bytes"]
        sent = max(run["gpu_uploaded_bytes"] - kept, 0) / DECODED_TOKENS
        rate = peers.bus_rate(options.probe)
        note(name, f"{seconds:.3f} s and {sent / 1e9:.2f} GB a token; bus {rate / 1e9:.1f} GB/s")
        aim(f"{name}: share of the bus", sent / seconds / rate, 0.9)
        attempt(f"{name}: times accelerate", compare_with_accelerate, model.path, seconds)


def compare_with_pytorch(name, ours):
    rows = -(-options.tokens // ROW_TOKENS)
    theirs = peers.resident_step_seconds(shapes.SHAPES[options.shape], rows, options.tokens // rows)
    note(name, f"{theirs:.2f} s a step; we take {ours / theirs:.2f} times that")


def check_training(name):
    shape = shapes.SHAPES[options.shape]
    count, tokens, probe = shape.parameters, options.tokens, options.probe
    flags = CUDA | {"gpu_memory": "8GiB", "memory": ample_memory()}
    flags |= F16 if peers.IS_TURING else {}
    with large_model(shape, 17 * count, 5 * count) as model:
        run = within_budgets(name, bench.train_step, model, tokens, 5, **flags)
    # A weight goes up twice. An update reads 14 bytes and writes 12, and the copies touch 6.
    bounds = {
        "GPU": 6 * count * tokens / peers.product_rate(round((probe / 16) ** 0.5)),
        "bus": 4 * count / peers.bus_rate(probe),
        "RAM": 32 * count / peers.memory_rate(probe),
    }
    shown = ", ".join(f"{part} {seconds:.2f}" for part, seconds in bounds.items())
    note(name, f"{run['seconds']:.2f} s a step; bounds: {shown}")
    aim(f"{name}: share of the bound", max(bounds.values()) / run["seconds"], 0.8)
    attempt(f"{name}: PyTorch, all resident", compare_with_pytorch, run["seconds"])


def run_offloaded(function, *arguments, **budgets):
    if peers.DEVICE != "cuda":
        raise Skipped("PyTorch sees no GPU")
    if not importlib.util.find_spec("cffi"):
        raise Skipped("needs the package cffi")
    budgets["offload_dir"] = bench.folder
    function = f"bench.support.offloaded_gpu:{function}"
    return bench.python(function, "cuda", *arguments, budgets, wrapper=("timeout", 120))["result"]


def check_offloaded_training(name, half, tolerance):
    """The weights take 336 MiB, and the head is cut in pieces."""
    plain, ample, tight = run_offloaded(
        "train_all", 2048, 16, half, memory="512MiB", gpu_memory="192MiB"
    )
    pairs = zip(tight["figures"], plain["figures"], strict=True)
    require(f"{name}: off PyTorch by", max(abs(a / b - 1) for a, b in pairs), tolerance)
    same = tight["figures"] == ample["figures"]
    note(f"{name}: two budgets", "bit for bit", "ok" if same else "FAILED")
    require(f"{name}: GPU memory / budget", tight["held"] / tight["gpu_memory_budget_bytes"], 1)


def check_offloaded_streaming(name):
    run = run_offloaded("stream", 4096, 64, memory="3GiB", gpu_memory="256MiB")
    rate, ours = peers.bus_rate(options.probe), run["sent"] / run["seconds"]
    note(name, f"{ours / 1e9:.1f} GB/s; bus {rate / 1e9:.1f} GB/s")
    aim(f"{name}: share sent ahead", run["ahead"] / run["sent"], 0.95)


find_libraries()
require_a_card()
attempt("ops", check_ops)
attempt("generate f32", check_job, generate, 1e-4, {"dtype": "f32"})
attempt("generate int4 bf16", check_job, generate, 0.05, {"quantize": "int4"})
attempt("train f32", check_job, train, 1e-3, {"dtype": "f32"})
attempt("train bf16", check_job, train, 0.03, {"dtype": "bf16"})
attempt("train f16", check_job, train, 0.03, F16)
attempt("LoRA bf16", check_job, train, 0.03, {"dtype": "bf16", "lora_rank": 8})
attempt("overspill.torch f32", check_offloaded_training, "", 1e-3)
attempt("overspill.torch autocast", check_offloaded_training, HALF, 0.03)
attempt("overspill.torch streaming", check_offloaded_streaming)
attempt(f"decode {options.decoded}", check_decoding)
attempt(f"train {options.shape}", check_training)

print(f"\nOn {torch.cuda.get_device_name() if peers.DEVICE == 'cuda' else 'no GPU'}:")
widths = [max(len(row[column]) for row in table) for column in (0, 1)]
for name, result, verdict in table:
    print(f"{name:{widths[0]}}  {result:{widths[1]}}  {verdict}")
sys.exit(any(verdict == "FAILED" for *_, verdict in table))
