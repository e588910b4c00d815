"""The rows of the comparison. Each job yields its figures as it gets them."""

import shutil
from functools import partial

import peers
import shapes
from harness import BUILD, MIB, THREADS, ample_memory

GIB = 1024 * MIB


def figure(job, measured, against, ratio, at_least=None, at_most=None):
    return {
        "job": job,
        "measured": measured,
        "against": against,
        "ratio": ratio,
        "at_least": at_least,
        "at_most": at_most,
    }


def size(count):
    return f"{count / GIB:.3g} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"


def rate(tokens, seconds):
    return f"{tokens / seconds:.3g} tokens/s"


def within_budget(run):
    if run["peak"] > run["memory_budget_bytes"]:
        raise SystemExit(f"a peak of {run['peak']} bytes broke the budget")
    return run


def against_peer(job, tokens, seconds, name, theirs, at_least, case=None):
    """`theirs` is from peers.run. Its result is seconds, or has them for each case."""
    if not theirs:
        return figure(job, rate(tokens, seconds), f"{name} failed", None, at_least)
    their_seconds = theirs["result"] if case is None else theirs["result"][case]
    held = size(theirs["peak"])
    if "cached" in theirs:
        held += f", page cache {size(theirs['cached'])}"
    against = f"{name}: {rate(tokens, their_seconds)}, peak {held}"
    return figure(job, rate(tokens, seconds), against, their_seconds / seconds, at_least)


def use_model(bench, name, **changes):
    """Makes bench.model that shape, or the one that --shape names. One is on disk at a time."""
    shape = shapes.SHAPES[bench.flags.shape or name]._replace(**changes)
    folder = bench.folder / "model"
    if shape != bench.shape or not folder.exists():
        shutil.rmtree(folder, ignore_errors=True)
        bench.shape, bench.model = shape, shapes.write_model(folder, shape)
    shapes.drop_from_page_cache(*bench.weights)


def run_llama(bench, cases, in_memory):
    path = bench.folder / "model.gguf"
    written = peers.run(bench, "llama", "write_gguf", path, bench.shape)
    run = written and peers.run(bench, "llama", "generate", path, cases, in_memory)
    if run and not in_memory:
        run["cached"] = bench.cached_bytes(path)
    path.unlink(missing_ok=True)
    return run


def matrix_rate(bench):
    ours = bench.measure(BUILD / "bench/bench_ops", THREADS, "bf16", "sustained")["stdout"]
    theirs = peers.run(bench, "torch", "matrix_rate")
    if not theirs:
        raise SystemExit("the matrix rate needs PyTorch")
    return max(1e9 * float(ours.split()[-2]), theirs["result"])


def against_matrix_rate(job, operations, seconds, flops, at_least):
    measured, against = operations / seconds, f"the matrix rate: {flops / 1e9:.0f} GFLOP/s"
    return figure(job, f"{measured / 1e9:.0f} GFLOP/s", against, measured / flops, at_least)


def generate(bench, prompts, length, new_tokens, memory, **flags):
    job = {"input": bench.rows(prompts, length), "max_new_tokens": new_tokens, "draft": "none"}
    run = bench.overspill("generate", bench.model, "--ignore-eos", memory=memory, **job, **flags)
    return within_budget(run)


def decode(bench, prompts, steps, memory):
    return within_budget(bench.decode_step(bench.model, prompts, steps, memory))


def train(bench, tokens, memory, steps=3):
    run = within_budget(bench.train_steps(tokens, steps, memory=memory))
    shutil.rmtree(bench.tuned)
    return run


def generate_13b(bench):
    use_model(bench, "13B")
    batches = {1: "1 prompt", 8: "8 prompts"}
    tight = bench.interleave(
        repeats=2,
        one=partial(decode, bench, 1, 2, "512MiB"),
        read=bench.disk_seconds,
        eight=partial(decode, bench, 8, 2, "512MiB"),
    )
    disk = bench.weight_bytes / tight.read
    for run, name in zip([tight.one, tight.eight], batches.values(), strict=True):
        bound = max(2 * bench.shape.multiplied - 512 * MIB, 0) / disk
        against = f"the disk's bound at {disk / 1e9:.2f} GB/s: {bound:.2f} s"
        measured = f"{run['seconds']:.2f} s a step"
        yield figure(f"13B in 512 MiB, {name}", measured, against, bound / run["seconds"], 0.95)

    memory = ample_memory()
    ours = [decode(bench, prompts, 4, memory)["seconds"] for prompts in batches]
    cases = [(prompts, 1, 2) for prompts in batches]
    theirs = peers.run(
        bench, "torch", "generate_offloaded", bench.model, cases, peers.scratch(bench)
    )
    runs = {"accelerate": theirs and theirs | {"cached": bench.cached_bytes(*bench.weights)}}
    shutil.rmtree(bench.model)
    runs["llama.cpp"] = run_llama(bench, cases, in_memory=False)
    for case, (prompts, name) in enumerate(batches.items()):
        for peer, run in runs.items():
            job = f"13B in {size(memory)}, {name}"
            yield against_peer(job, prompts, ours[case], peer, run, 3, case)


def balanced_step_tokens(bench, flops):
    """As many as take three times as long to compute as their 30 bytes a parameter take to move."""
    disk = 2 * bench.weight_bytes / bench.disk_seconds(copy=True)
    tokens = 3 * 30 / disk * 0.8 * flops / 6
    return max(round(tokens / 512), 1) * 512


def train_1b(bench):
    use_model(bench, "1B")
    tokens = bench.flags.tokens or balanced_step_tokens(bench, matrix_rate(bench))
    bench.flags.tokens = tokens
    job = f"Fine-tune 1B in 1 GiB, {tokens} tokens a step"
    runs = bench.interleave(
        tight=partial(train, bench, tokens, "1GiB"),
        flops=partial(matrix_rate, bench),
        ample=lambda: train(bench, tokens, ample_memory()),
    )
    tight, ample = runs.tight, runs.ample
    seconds, operations = tight["step_seconds"], 6 * bench.shape.parameters * tokens
    against = f"ourselves in {size(ample['peak'])}: {rate(tokens, ample['step_seconds'])}"
    yield figure(job, rate(tokens, seconds), against, ample["step_seconds"] / seconds, 0.9)
    moved = bench.moved_per_parameter(tight)
    yield figure(job, f"{moved:.1f} bytes of state a parameter", "30", moved / 30, at_most=1)
    theirs = peers.run(bench, "deepspeed", "train", bench.model, tokens, peers.scratch(bench), True)
    yield from either(
        against_peer(job, tokens, seconds, "DeepSpeed stage 3 on NVMe", theirs, 2),
        against_matrix_rate(job, operations, seconds, runs.flops, 0.8),
    )


def either(*figures):
    """Of these targets, only the lowest binds."""
    known = [each for each in figures if each["ratio"]]
    lowest = max(known, key=lambda each: each["ratio"] / each["at_least"])
    return [each | {"binds": each is lowest} for each in figures]


def train_3b(bench):
    if not bench.flags.tokens:
        use_model(bench, "1B")
        bench.flags.tokens = balanced_step_tokens(bench, matrix_rate(bench))
    shutil.rmtree(bench.folder / "model", ignore_errors=True)
    tokens, shape = bench.flags.tokens, shapes.SHAPES[bench.flags.shape or "3B"]
    # The model, 14 bytes of state, and the export.
    while 18 * shape.parameters + 2 * GIB > shutil.disk_usage(bench.folder).free:
        shape = shape._replace(num_hidden_layers=shape.num_hidden_layers - 1)
        if not shape.num_hidden_layers:
            raise SystemExit("the disk is too full")
    use_model(bench, "3B", num_hidden_layers=shape.num_hidden_layers)
    flops, seconds = matrix_rate(bench), train(bench, tokens, "2GiB")["step_seconds"]
    job = f"Fine-tune {shape.parameters / 1e9:.1f}B in 2 GiB, {tokens} tokens a step"
    yield against_matrix_rate(job, 6 * shape.parameters * tokens, seconds, flops, 0.7)


def train_135m(bench, tokens=2048):
    use_model(bench, "135M")
    job = f"Fine-tune 135M in memory, {tokens} tokens a step"
    pytorch = peers.run(bench, "torch", "train", bench.model, tokens)
    # The first full step also waits for the kernel to clear its memory.
    flops, ours = matrix_rate(bench), train(bench, tokens, ample_memory(), steps=4)
    seconds = ours["log"][-1]["seconds"]
    deepspeed = peers.run(
        bench, "deepspeed", "train", bench.model, tokens, peers.scratch(bench), False
    )
    faster, slower = by_speed(
        against_peer(job, tokens, seconds, "PyTorch", pytorch, 1.3, case=0),
        against_peer(job, tokens, seconds, "DeepSpeed stage 1", deepspeed, 1.3),
    )
    yield from either(
        faster, against_matrix_rate(job, 6 * bench.shape.parameters * tokens, seconds, flops, 0.8)
    )
    yield slower | {"at_least": None}
    if pytorch:
        half = pytorch["result"][1] // 2
        job = f"Fine-tune 135M in {size(half)}, half of PyTorch's least"
        seconds = train(bench, tokens, half)["step_seconds"]
        yield against_peer(job, tokens, seconds, "PyTorch", pytorch, 1, case=0)


def by_speed(*figures):
    """From the fastest peer to the slowest, and then those that failed."""
    return sorted(figures, key=lambda each: each["ratio"] or float("inf"))


def memory_rate(bench):
    return float(bench.measure(BUILD / "bench/bench_memory", THREADS)["stdout"])


def generate_1b(bench):
    use_model(bench, "1B")
    memory, steps = ample_memory(), {1: 32, 8: 16, 32: 6}
    ours = bench.interleave(
        prompt=lambda: generate(bench, 1, 512, 1, memory),
        memory=partial(memory_rate, bench),
        **{f"batch{n}": partial(decode, bench, n, count, memory) for n, count in steps.items()},
    )
    cases = [(1, 512, 1), *((batch, 1, count) for batch, count in steps.items())]
    runs = {
        "llama.cpp": run_llama(bench, cases, in_memory=True),
        "transformers": peers.run(bench, "torch", "generate", bench.model, cases),
    }
    lines = [("a prompt of 512 tokens", 512, ours.prompt["seconds"], 1)] + [
        (f"decoding at batch {n}", n, vars(ours)[f"batch{n}"]["seconds"], 1 if n == 1 else 1.3)
        for n in steps
    ]
    for case, (name, tokens, seconds, target) in enumerate(lines):
        for peer, run in runs.items():
            yield against_peer(f"1B in memory, {name}", tokens, seconds, peer, run, target, case)
    read = 2 * bench.shape.multiplied / ours.batch1["seconds"]
    against = f"the memory's read rate: {ours.memory / 1e9:.1f} GB/s"
    job = "1B in memory, decoding at batch 1"
    yield figure(job, f"{read / 1e9:.1f} GB/s", against, read / ours.memory, 0.9)


def first_token(bench):
    use_model(bench, "1B")

    def seconds(new_tokens):
        run = generate(bench, 1, 8, new_tokens, ample_memory())
        return run["wall"] - run["decode_seconds"]

    runs = bench.interleave(
        only=partial(seconds, 1), read=bench.disk_seconds, first=partial(seconds, 4)
    )
    against = f"one direct read: {runs.read:.2f} s"
    for name, ours in [("the only token", runs.only), ("the first of several", runs.first)]:
        job = f"1B, cold cache, start to {name}"
        yield figure(job, f"{ours:.2f} s", against, ours / runs.read, at_most=1.2)


def tenfold(job, small, large):
    measured, against = f"{large['seconds']:.2f} s", f"a tenth of them: {small['seconds']:.2f} s"
    return figure(job, measured, against, large["seconds"] / small["seconds"], at_most=11)


def scaling(bench, memory="128MiB"):
    def train_epoch(rows):
        flags = {"num_train_epochs": 1, "save_strategy": "no", "memory": memory}
        return within_budget(bench.train(bench.model, data=bench.rows(rows, 64), **flags))

    def compare(job, run, count):
        runs = bench.interleave(small=partial(run, count), large=partial(run, 10 * count))
        return tenfold(job, runs.small, runs.large)

    def with_layers(layers):
        """Under so small a budget that the shallow model, too, streams nearly all its weights."""
        bench.model = bench.folder / f"layers-{layers}"
        if not bench.model.exists():
            shape = shapes.SHAPES[bench.flags.shape or "1B"]
            shapes.write_model(
                bench.model, shape._replace(num_hidden_layers=layers, vocab_size=4096)
            )
        return generate(bench, 4, 8, 2, "48MiB")

    use_model(bench, "tiny")
    yield compare("Fine-tune on 320 rows in 128 MiB", train_epoch, 32)
    yield compare("1000 prompts in 128 MiB", lambda n: generate(bench, n, 32, 16, memory), 100)
    yield compare("Generate with 30 layers in 48 MiB", with_layers, 3)
    for folder in [*bench.folder.glob("layers-*"), bench.folder / "model"]:
        shutil.rmtree(folder)


def long_context(bench, short=1024):
    """Ten short rows and one long one have the same tokens, so they differ only in attention."""
    use_model(bench, "135M", num_hidden_layers=2, vocab_size=1024)
    flops = matrix_rate(bench)

    def prompt(rows, length):
        return generate(bench, rows, length, 1, "512MiB")["seconds"]

    def step(rows, length):
        flags = {"max_steps": 1, "per_device_train_batch_size": rows, "max_length": length}
        run = bench.train(bench.model, data=bench.rows(rows, length), memory="512MiB", **flags)
        return within_budget(run)["log"][0]["seconds"]

    more_pairs = ((10 * short) ** 2 - 10 * short**2) / 2
    product = 2 * more_pairs * bench.shape.hidden_size * bench.shape.num_hidden_layers
    for name, run, products in [("a prompt", prompt, 2), ("a training row", step, 7)]:
        runs = bench.interleave(short=partial(run, 10, short), long=partial(run, 1, 10 * short))
        job = f"Attention in {name} of {10 * short} tokens, in 512 MiB"
        yield against_matrix_rate(job, products * product, runs.long - runs.short, flops, 0.6)


def budget_curve(bench, job, tokens, seconds, budgets, repeats=None):
    jobs = {str(budget): partial(seconds, budget * MIB) for budget in budgets}
    rates = [tokens / each for each in vars(bench.interleave(repeats, **jobs)).values()]
    worst = min(rates[i] / max(rates[:i]) for i in range(1, len(rates)))
    measured = f"{rates[0]:.3g} to {rates[-1]:.3g} tokens/s"
    against = "at worst, the fastest smaller budget"
    return figure(job, measured, against, worst, 1) | {"budgets": budgets, "rates": rates}


def generate_budgets(bench):
    use_model(bench, "1B")
    yield budget_curve(
        bench,
        "1B, decoding at batch 1, by budget",
        1,
        lambda memory: decode(bench, 1, 3, memory)["seconds"],
        [128, 512, 1024, 1536, 2048, 3072],
    )


def train_budgets(bench, tokens=128):
    use_model(bench, "135M")
    yield budget_curve(
        bench,
        f"Fine-tune 135M, {tokens} tokens a step, by budget",
        tokens,
        lambda memory: train(bench, tokens, memory, steps=5)["step_seconds"],
        [128, 512, 1024, 1536, 2560],
        repeats=2,
    )


# In this order, jobs of one shape share their model.
JOBS = {
    "generate-1b": generate_1b,
    "first-token": first_token,
    "generate-budgets": generate_budgets,
    "train-1b": train_1b,
    "train-135m": train_135m,
    "train-budgets": train_budgets,
    "scaling": scaling,
    "context": long_context,
    "generate-13b": generate_13b,
    "train-3b": train_3b,
}
LONG_JOBS = {"train-1b", "generate-13b", "train-3b"}
