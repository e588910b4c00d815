"""What gpu_check.py compares with: a machine's own rates, and the same jobs in PyTorch."""

import statistics
import time

import torch
from torch.nn import functional


# These are functions because asking begins to use CUDA, after which a process cannot fork.
def has_card():
    return torch.cuda.is_available()


def device():
    """Without a card, as when the check itself is tested, PyTorch stays on the CPU."""
    return "cuda" if has_card() else "cpu"


def half():
    """Whichever type has tensor cores."""
    is_turing = has_card() and torch.cuda.get_device_capability() < (8, 0)
    return torch.float16 if is_turing else torch.bfloat16


def seconds(work, repeats=5):
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if has_card():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def bus_rate(size):
    """Bytes a second from pinned memory to the card."""
    source = torch.ones(size, dtype=torch.uint8, pin_memory=has_card())
    target = torch.empty_like(source, device=device())
    return size / seconds(lambda: target.copy_(source, non_blocking=True))


def memory_rate(size):
    """Bytes a second that all cores read and write in RAM."""
    values = torch.ones(size // 4)
    return 2 * size / seconds(lambda: values.mul_(1.5))


def card_memory_rate(size):
    """The same in the card's own memory."""
    values = torch.ones(size // 4, device=device())
    return 2 * size / seconds(lambda: values.mul_(1.5))


def product_rate(side):
    square = torch.randn(side, side, device=device(), dtype=half())
    return 2 * side**3 / seconds(lambda: square @ square)


def llama_loss(weights, shape, ids):
    head_size = shape.hidden_size // shape.num_attention_heads
    frequencies = 1e4 ** -(torch.arange(0, head_size, 2, device=device()) / head_size)
    angles = torch.outer(torch.arange(ids.shape[1], device=device()), frequencies).repeat(1, 2)

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[f"model.{name}.weight"], 1e-6)

    def project(x, name):
        return functional.linear(x, weights[f"model.{name}_proj.weight"])

    def turn(x):
        low, high = x.chunk(2, -1)
        return (x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()).to(x.dtype)

    table = weights["model.embed_tokens.weight"]
    stream = functional.embedding(ids, table)
    for layer in (f"layers.{index}" for index in range(shape.num_hidden_layers)):
        x = norm(stream, f"{layer}.input_layernorm")
        q, k, v = (
            project(x, f"{layer}.self_attn.{part}").unflatten(-1, (-1, head_size)).transpose(1, 2)
            for part in "qkv"
        )
        x = functional.scaled_dot_product_attention(
            turn(q), turn(k), v, is_causal=True, enable_gqa=True
        )
        stream = stream + project(x.transpose(1, 2).flatten(2), f"{layer}.self_attn.o")
        x = norm(stream, f"{layer}.post_attention_layernorm")
        x = functional.silu(project(x, f"{layer}.mlp.gate")) * project(x, f"{layer}.mlp.up")
        stream = stream + project(x, f"{layer}.mlp.down")
    logits = functional.linear(norm(stream, "norm"), weights.get("lm_head.weight", table))
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def resident_step_seconds(shape, rows, length):
    """A step in mixed precision with everything on the card, four rows at a time."""
    weights = {
        name: (0.02 * torch.randn(sizes, device=device())).requires_grad_()
        for name, sizes in shape.tensors()
    }
    optimizer = torch.optim.AdamW(weights.values(), lr=5e-5, weight_decay=0, fused=True)

    def step():
        for ids in torch.randint(shape.vocab_size, (rows, length), device=device()).split(4):
            with torch.autocast(device(), half()):
                loss = llama_loss(weights, shape, ids)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return seconds(step, 2)


def accelerate_token_seconds(folder, gpu_bytes, ram_bytes):
    import accelerate  # noqa: F401 (transformers would name its absence less plainly)
    import transformers

    limits = {"cpu": ram_bytes} | ({0: gpu_bytes} if has_card() else {})
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    kind = {"dtype" if version >= (4, 56) else "torch_dtype": half()}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="auto", max_memory=limits, **kind
    )
    ids = torch.full((1, 1), 5, device=device())
    with torch.inference_mode():
        return seconds(lambda: model(ids), 3)
