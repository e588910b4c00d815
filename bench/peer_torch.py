"""The side of PyTorch, transformers and accelerate. See peers.py for how it is called."""

import resource
import statistics
import time

import peers
import torch
from harness import HAS_BF16, ROW_TOKENS, THREADS, ample_memory

torch.set_num_threads(THREADS)


def seconds_of(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def product_seconds(tokens, dtype, laps):
    x, weight = torch.randn(tokens, 4096).to(dtype), torch.randn(4096, 4096).to(dtype)
    return statistics.median(seconds_of(torch.nn.functional.linear, x, weight) for _ in range(laps))


def matrix_rate():
    dtype = torch.bfloat16 if HAS_BF16 else torch.float32
    return 2 * 1024 * 4096**2 / product_seconds(1024, dtype, 9)


def load(folder, dtype, **settings):
    import transformers  # matrix_rate is spared its seconds

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **settings)


@torch.inference_mode()
def pass_seconds(model, rows, length, passes):
    ids, cache = torch.randint(3, model.config.vocab_size, (rows, length)), None
    times = []
    for _ in range(passes):
        start = time.perf_counter()
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def generate(folder, cases):
    """The seconds of a pass, for each case of rows, their length and passes, in the faster type.
    Without instructions for it, bf16 is tried only on a few tokens."""
    best = [float("inf")] * len(cases)
    for dtype in [torch.bfloat16, torch.float32]:
        model = load(folder, dtype)
        pass_seconds(model, 1, 1, 1)
        for index, (rows, length, passes) in enumerate(cases):
            if dtype == torch.float32 or HAS_BF16 or rows * length <= 32:
                best[index] = min(best[index], pass_seconds(model, rows, length, min(passes, 3)))
        del model
    return best


def generate_offloaded(folder, cases, scratch):
    """accelerate keeps what fits in RAM, and maps the rest from the model's file."""
    limit = {"cpu": ample_memory() * 4 // 5}
    model = load(
        folder, torch.bfloat16, device_map="auto", max_memory=limit, offload_folder=scratch
    )
    pass_seconds(model, 1, 1, 1)
    return [pass_seconds(model, *case) for case in cases]


def step_ids(model, tokens):
    rows = -(-tokens // ROW_TOKENS)
    return torch.randint(model.config.vocab_size, (rows, tokens // rows))


def train(folder, tokens):
    """The seconds of a step with fused AdamW: the faster of a row at a time and all at once. Also
    the peak memory of the former, which is the lower."""
    model = load(folder, torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)

    def step(parts):
        for ids in parts:
            with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
                loss = model(ids, labels=ids, use_cache=False).loss
            (loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    ids = step_ids(model, tokens)
    step([ids[:1]])
    by_rows = seconds_of(step, ids.split(1))
    lean_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return min(by_rows, seconds_of(step, [ids])), lean_peak


if __name__ == "__main__":
    peers.serve(globals())
