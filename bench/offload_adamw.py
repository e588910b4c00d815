"""OffloadAdamW's step: in RAM against DeepSpeed's CPU Adam and PyTorch's fused AdamW, or under
--memory against a plain direct rewrite of a file. DeepSpeed compiles its op at first use."""

import os
import re
import sys
import time
from pathlib import Path

import torch
from harness import BUILD, MIB, Bench, verdict
from shapes import drop_from_page_cache

sys.path.insert(0, str(BUILD / "python"))
from overspill.torch import OffloadAdamW

PLAIN_FILE_BYTES = 4 << 30

bench = Bench(__doc__, shape="135M", memory="")


def parameters(dtype):
    noise = (0.02 * torch.randn(bench.shape.hidden_size * bench.shape.intermediate_size)).to(dtype)

    def like_noise(sizes):
        tensor = torch.empty(sizes, dtype=dtype)
        for run in tensor.view(-1).split(len(noise)):
            run.copy_(noise[: len(run)])
        return tensor

    made = [torch.nn.Parameter(like_noise(sizes)) for _, sizes in bench.shape.tensors()]
    for each in made:
        each.grad = like_noise(each.shape)
    return made


def timed(step):
    """The first step, which makes the state, is left out."""

    def lap():
        time.sleep(0.05)  # for the threads of the one before to stop spinning
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    step()
    return lap


def through_masters(step, masters, halves):
    """What mixed precision takes with an optimizer that keeps no master weights."""

    @torch.no_grad()
    def whole_step():
        for master, half in zip(masters, halves, strict=True):
            master.grad.copy_(half.grad)
        step()
        for master, half in zip(masters, halves, strict=True):
            half.copy_(master)

    return whole_step


def in_ram():
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    singles, halves = parameters(torch.float32), parameters(torch.bfloat16)
    peers = {
        "DeepSpeed": DeepSpeedCPUAdam(singles, lr=1e-5, weight_decay=0.01).step,
        "PyTorch": torch.optim.AdamW(singles, lr=1e-5, fused=True).step,
    }
    mixed = {name: through_masters(step, singles, halves) for name, step in peers.items()}
    for kind, weights, others in [("f32", singles, peers), ("bf16", halves, mixed)]:
        with OffloadAdamW(weights, lr=1e-5, memory=16 * bench.shape.parameters + 64 * MIB) as ours:
            steps = {"ours": ours.step} | others
            runs = vars(bench.interleave(**{name: timed(step) for name, step in steps.items()}))
        print(f"{kind}:", ", ".join(f"{name} {1e3 * lap:.1f} ms" for name, lap in runs.items()))
        for name in others:
            verdict(f"speed against {name}", runs[name] / runs["ours"], at_least=1)


def kibibytes(field):
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])


def on_disk():
    plain = bench.folder / "plain"
    with plain.open("wb") as file:
        block = os.urandom(4 * MIB)  # a virtual disk may take zeros faster
        for _ in range(0, min(PLAIN_FILE_BYTES, 16 * bench.shape.parameters), len(block)):
            file.write(block)
    drop_from_page_cache(plain)

    def rewrite_rate():
        seconds = float(bench.measure(BUILD / "bench/bench_disk", plain, plain)["stdout"])
        return 2 * plain.stat().st_size / seconds

    def moved():
        return ours.usage()["disk_read_bytes"] + ours.usage()["disk_written_bytes"]

    def step():
        before, seconds = moved(), lap()
        return {"seconds": seconds, "moved": moved() - before}

    weights = parameters(torch.bfloat16)
    ours = OffloadAdamW(weights, lr=1e-5, memory=bench.flags.memory, offload_dir=bench.folder)
    before = kibibytes("VmRSS")
    lap = timed(ours.step)
    runs = bench.interleave(ours=step, plain=rewrite_rate)
    seconds, total = runs.ours["seconds"], runs.ours["moved"]
    print(f"plain rewrite: {runs.plain / 1e9:.2f} GB/s, read and written")
    print(f"step: {total / 1e9:.1f} GB in {seconds:.1f} s, {total / seconds / 1e9:.2f} GB/s")
    verdict("speed against the disk", total / seconds / runs.plain, at_least=0.85)
    added = 1024 * (kibibytes("VmHWM") - before)
    verdict("memory added against the budget", added / ours.usage()["budget_bytes"], at_most=1)


if bench.flags.memory:
    on_disk()
else:
    in_ram()
